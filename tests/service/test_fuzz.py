"""Both ends, fed real conversations with some values or bytes replaced."""

from types import SimpleNamespace

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from starsd_vllm.client import link
from starsd_vllm.service import core
from tests.service.test_memory import TEXT, recalls, scoped
from tests.support import simulation, toy, toy_head
from tests.support.simulation import EXACT, Engine, World

pytestmark = pytest.mark.slow

EDGES = [0, 1, -1, 15, 16, 17, 255, 257, 2**20, 2**30, 2**31, 2**32, 2**53, 2**64 - 1, -(2**63)]
values = st.recursive(
    st.one_of(
        st.sampled_from(EDGES),
        st.integers(0, 64),
        st.none(),
        st.booleans(),
        st.floats(),
        st.text(max_size=5),
        st.binary(max_size=12),
        st.builds(lambda n, byte: bytes([byte]) * 4 * n, st.integers(0, 300), st.integers(0, 255)),
    ),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=3,
)


@pytest.fixture(autouse=True)
def fixed_ids(monkeypatch):
    """A spoiled frame may be read from within a random id, and Hypothesis needs runs to repeat."""
    monkeypatch.setattr(core, "os", SimpleNamespace(urandom=bytes))
    monkeypatch.setattr(link, "os", SimpleNamespace(urandom=bytes, getpid=int))


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def spoil(engine, direction, data):
    carry = engine.wire.carry

    def spoiling(queue, frames):
        frame, *parts = frames
        if queue is getattr(engine.wire, direction):
            how = data.draw(st.sampled_from(["intact", "value", "value", "bytes"]))
            if how == "value":
                message = msgpack.unpackb(frame)
                node, key = data.draw(st.sampled_from(list(places(message))))
                node[key] = data.draw(values)
                frame = msgpack.packb(message)
            elif how == "bytes":
                at = data.draw(st.integers(0, len(frame)))
                frame = frame[:at] + data.draw(st.binary(max_size=4)) + frame[at + 1 :]
        carry(queue, [frame, *parts])

    engine.wire.carry = spoiling


def converse(engine, steps=6):
    for step in range(steps):
        if step % 2 == 0:
            engine.open(step, 20 + 100 * step, num_cached=64)
        if step == 3:
            engine.wire.reset()  # which brings another handshake
        started = engine.world.now
        engine.step()
        assert engine.world.now - started <= 0.2 + 1e-6
        assert all(len(draft) <= 4 for draft in engine.drafts.values())
        engine.world.sleep(1.1)


@pytest.mark.parametrize("kind", [simulation, toy_head], ids=["model", "head"])
@settings(max_examples=3 * settings().max_examples // 2)
@given(data=st.data())
def test_a_hostile_engine_costs_the_others_nothing(kind, data):
    world = kind.World(token_s=1e-5, model={"check": False})
    hostile = kind.Engine(world, timeout_ms=200)
    honest = kind.Engine(world, seed=1, tenant="b", **EXACT)
    honest.open(0, 20)
    spoil(hostile, "up", data)
    converse(hostile)
    honest.step()
    assert honest.drafts[0] == toy.continuation(honest.histories[0], 4)
    world.check_accounts()


@pytest.mark.parametrize("memory_only", [True, False])
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_a_hostile_engine_cannot_change_another_scopes_memory(memory_only, data):
    world = World(token_s=1e-5, model={"check": False}, memory_only=memory_only)
    hostile = Engine(world, timeout_ms=200, scope="a")
    honest = scoped(world, tenant="b")
    honest.answer(TEXT)
    spoil(hostile, "up", data)
    hostile.answer(range(300), scope="customer", lora="sql")  # too long for an update
    converse(hostile, steps=4)
    assert recalls(honest)


@settings(max_examples=3 * settings().max_examples // 2)
@given(st.data())
def test_a_hostile_service_cannot_make_a_step_raise_or_overrun(data):
    engine = Engine(World(token_s=1e-5, model={"check": False}), timeout_ms=200, scope="a")
    spoil(engine, "down", data)
    converse(engine)
