"""How hidden states reach a head, in memory."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from starsd_vllm.client.head_client import INLINE_BYTES, MAX_CHUNK_BYTES, MAX_IN_FLIGHT
from starsd_vllm.client.replica import MAX_REOPEN_DELAY_STEPS
from starsd_vllm.protocol import codec, target
from starsd_vllm.protocol.messages import States, Step
from starsd_vllm.protocol.tokens import pack
from starsd_vllm.sources import eagle
from tests.support import simulation, toy
from tests.support.simulation import EXACT
from tests.support.toy_head import STATE_BYTES, TARGET, Engine, World

BIG = {"num_slots": 16, "max_len": 8192, "check": False}


def test_each_committed_state_is_sent_once_and_nothing_is_drafted_ahead():
    engine = Engine(world := World(), **EXACT)
    engine.open(0, 20)
    for _ in range(30):
        engine.step()
        assert engine.has_exact_drafts()
        world.sleep(0.3)
    sent = sum(len(part) for parts in engine.wire.parts.values() for part in parts)
    assert sent == (len(engine.histories[0]) - 1) * STATE_BYTES
    assert world.totals.draft_tokens == 30 * 4
    assert world.totals.prefill_tokens == 20


def test_a_long_prompt_travels_in_chunks_after_the_drafts_of_others():
    engine = Engine(world := World(model=BIG, token_s=1e-6), **EXACT)
    engine.open("short", 20)
    engine.open("long", 5000)
    for step in range(12):
        engine.step()
        assert len(engine.drafts["short"]) == 4
        assert step or not engine.drafts["long"]
        world.sleep(0.1)
    assert engine.has_exact_drafts()
    assert world.totals.prefill_tokens == 5020
    for frame, parts in engine.wire.parts.items():
        limit = (
            INLINE_BYTES if parts and codec.decode_from_engine(frame).updates else MAX_CHUNK_BYTES
        )
        assert sum(map(len, parts)) <= limit + 10 * STATE_BYTES


def test_states_that_are_sent_while_k_is_0_are_used():
    engine = Engine(world := World(model=BIG), **EXACT)
    engine.open(0, 20)
    engine.rate(verify_s=0.01, steps=300, k=0)
    engine.step()
    assert engine.has_exact_drafts()
    sent = sum(len(part) for parts in engine.wire.parts.values() for part in parts)
    assert sent == world.source.state.windows["length"][0] * STATE_BYTES


def test_states_do_not_pile_up_in_the_queue_to_a_silent_service():
    engine = Engine(world := World(model=BIG), timeout_ms=0)
    engine.open(0, 20)
    engine.open(1, 5000)
    world.paused = True
    engine.rate(verify_s=0.01, steps=100)
    assert sum(map(bool, engine.wire.parts.values())) == MAX_IN_FLIGHT


@pytest.mark.parametrize("loss", ["prefix hit", "restart", "eviction", "lost frame", "no room"])
def test_drafting_goes_on_from_the_states_that_there_are(loss, monkeypatch):
    engine = Engine(world := World(model={"num_slots": 1}), **{**EXACT, "timeout_ms": 500})
    if loss == "no room":
        monkeypatch.setattr(eagle, "MAX_UNREAD_BYTES", 0)
    engine.open(0, 50, num_cached=48 * (loss == "prefix hit"))
    engine.rate(verify_s=0.1, steps=2)
    if loss == "restart":
        world.restart()
    elif loss == "eviction":
        world.sleep(3)
        other = Engine(world, **EXACT)
        other.open(0, 250)
        other.rate(verify_s=0.1, steps=4)
        other.release(0)
        world.sleep(0.1)
        assert world.totals.evictions == 1
    elif loss == "lost frame":
        engine.wire.faults.append("lost")
    engine.rate(verify_s=0.1, steps=2)
    assert engine.has_exact_drafts()
    assert world.source.state.windows["length"][0] < 25
    world.check_accounts()


def test_a_frame_of_the_wrong_size_is_refused():
    engine = Engine(world := World(), **EXACT)
    engine.open(0, 20)
    for parts in ([], [bytes(STATE_BYTES + 1)], [bytes(STATE_BYTES)] * 2):
        engine.wire.send(codec.encode(Step(states=[States(1, 0, pack([5]))])), parts)
        world.sleep(0.1)
    assert world.totals.refusals == 3
    world.check_accounts()


def test_an_engine_without_states_is_told_which_vllm_has_them():
    assert "vLLM 0.34 and later" in simulation.Engine(World()).replica.link.refusal


@pytest.mark.parametrize(
    ("offered", "wanted", "message"),
    [
        ({"hidden_size": 64}, {}, "1 layers of 64 against 1 layers of 1024"),
        ({"sample": pack([2**30] * 32)}, {"sample": bytes(128)}, "their embeddings differ"),
        ({}, {"aux_layers": [2, 16, 29]}, 'Add "speculator_options": {"aux_layers": [2, 16, 29]}'),
        ({"aux_layers": [1]}, {}, "Remove aux_layers"),
    ],
)
def test_the_handshake_names_a_mismatch(offered, wanted, message):
    offered = replace(TARGET, **offered)
    wanted = replace(TARGET, **wanted)
    assert message in target.check(offered, wanted).message
    assert target.check(replace(wanted, name="a copy", dtype="float16"), wanted) is None


@pytest.mark.slow
@given(st.integers())
def test_drafts_stay_true_and_accounts_balance_through_any_faults(monkeypatch, seed):
    monkeypatch.undo()
    rng = random.Random(seed)
    world = World(
        model={"num_slots": rng.choice([1, 2, 8]), "max_len": rng.choice([64, 96])},
        max_num_batched_tokens=rng.choice([7, 128]),
        token_s=1e-5,
    )
    engine = Engine(world, **{**EXACT, "timeout_ms": 200})
    for _ in range(40):
        event = rng.randrange(12)
        if event == 0:
            world.restart()
            monkeypatch.setattr(eagle, "MAX_UNREAD_BYTES", rng.choice([20 * STATE_BYTES, 1 << 30]))
        elif event == 1:
            engine.wire.faults.extend(rng.choices(["lost", "late", "repeated", None], k=4))
        elif event < 5:
            engine.open(rng.randrange(4), rng.randint(2, 200), num_cached=rng.randrange(60))
        engine.step(rng.randint(0, 8))
        for tag, draft in engine.drafts.items():
            assert draft == toy.continuation(engine.histories[tag], len(draft))
        world.sleep(rng.choice([0, 0.0003, 0.05]))
        world.check_accounts()
    engine.wire.faults.clear()
    for tag in list(engine.sessions):
        engine.release(tag)
    engine.open(0, 30)
    engine.rate(verify_s=0.1, steps=40 + MAX_REOPEN_DELAY_STEPS)
    assert engine.has_exact_drafts()
    world.sleep(100)
    world.sleep(1)
    assert world.source.num_unread_bytes == world.source.report().kv_cache_usage_perc == 0
