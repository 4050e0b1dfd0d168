"""Bursts, floods and failures, in simulated time."""

import pytest

from starsd_vllm.protocol.messages import MAX_FRAME_BYTES
from starsd_vllm.service.metrics import snapshot
from tests.support import toy
from tests.support.simulation import EXACT, Engine, Wire, World

BIG = {"num_slots": 512, "max_len": 8192, "check": False}


def test_prompts_that_fill_the_service_make_its_load_one_or_more():
    engine = Engine(world := World(model=BIG), timeout_ms=0)  # it reads 2,000 tokens a second
    for tag in range(8):
        engine.open(tag % 2, 3000)
        engine.rate(verify_s=0.25, steps=4)
    assert 1 <= engine.replica.load <= 2
    assert world.totals.pass_seconds > 0.9 * 8


@pytest.mark.parametrize("token_s", [0.0004, 0.0005, 0.0006])
def test_sessions_get_drafts_as_soon_as_their_prompts_have_been_read(token_s):
    engine = Engine(world := World(model=BIG, token_s=token_s, lookahead=False), ngram=False)
    for tag in range(30):
        engine.open(tag, 200)
    while world.totals.prefill_tokens < 30 * 200:
        engine.rate(verify_s=0.3, steps=1)
    assert engine.counters.steps > 8
    engine.rate(verify_s=0.3, steps=3)
    assert sum(map(bool, engine.drafts.values())) >= 25
    assert engine.rate(verify_s=0.3, steps=30) > 2.1 * 30 / 0.3


@pytest.mark.parametrize(
    ("token_s", "verify_s"), [(0.0001, 0.001), (0.0003, 0.001), (0.00045, 0.05)]
)
@pytest.mark.parametrize("min_confidence", [0, "auto"])
def test_the_drafts_that_are_admitted_finish_in_time(token_s, verify_s, min_confidence):
    world = World(model=BIG, token_s=token_s, lookahead=False)  # a fixed cost of up to 5.4 ms
    engine = Engine(world, ngram=False, min_confidence=min_confidence, timeout_ms=30)
    for tag in range(16):
        engine.open(tag, 10)
    world.sleep(1)
    for _ in range(40):
        engine.rate(verify_s, steps=1)
    counters = engine.counters
    assert world.totals.awaited_drafts >= 20
    assert counters.drafts - counters.hits - counters.misses >= 0.95 * world.totals.awaited_drafts


def test_lookahead_starts_no_branch_while_it_has_no_room():
    def most_branches(num_sessions):
        engine = Engine(world := World(model=BIG, token_s=0.00005), ngram=False, timeout_ms=0)
        for tag in range(num_sessions):
            engine.open(tag, 2)
        engine.rate(verify_s=0.03, steps=20)
        counts = []
        for _ in range(10):
            engine.rate(verify_s=0.03, steps=1)
            counts.append(world.source.state.sessions["num_branches"].sum() / num_sessions)
        return max(counts)

    assert most_branches(4) > 3
    assert most_branches(512) < 0.05


@pytest.mark.slow
def test_an_answer_too_large_for_a_frame_is_split(monkeypatch):
    sizes = []
    carry = Wire.carry
    monkeypatch.setattr(Wire, "carry", lambda *args: (sizes.append(len(args[2][0])), carry(*args)))
    model = {**BIG, "num_slots": 3200, "max_len": 256}
    world = World(
        model=model, token_s=1e-7, break_even=4800, max_num_seqs=4096, max_num_batched_tokens=65536
    )
    engine = Engine(world, **EXACT)
    for tag in range(3200):
        engine.open(tag, 2)
    for _ in range(3):
        engine.rate(verify_s=10, steps=1, k=32)
        assert engine.has_exact_drafts(k=32)
    assert sum(sizes) > 2 * MAX_FRAME_BYTES
    assert max(sizes) <= MAX_FRAME_BYTES


def test_a_replicas_window_limits_the_drafts_of_its_own_sessions_only():
    small = World(model={"max_len": 64})
    large = World()
    engine = Engine(small, large, **{**EXACT, "timeout_ms": 2000})
    for tag in range(8):
        engine.open(tag, 10)
    engine.step(k=16)
    assert {len(draft) for draft in engine.drafts.values()} == {8, 16}
    small.paused = True
    engine.rate(verify_s=1, steps=15, k=16)
    assert engine.has_exact_drafts(k=16)


def test_an_engines_counters_do_not_fall_when_its_predecessors_record_expires():
    world = World(session_timeout_s=1)
    for num_steps in (30, 5):
        engine = Engine(world, **EXACT)
        engine.open(0, 10)
        engine.rate(verify_s=0.01, steps=num_steps)
        engine.release(0)
        world.sleep(6)
    assert len(world.core.registry.all_engines()) == 1
    assert snapshot(world.core)["engines"]["sim"]["steps"] == 35


@pytest.mark.parametrize(
    "method", ["open", "commit", "remaining_tokens", "ask", "collect", "guesses"]
)
def test_an_exception_outside_the_model_loses_only_the_sessions_involved(method, caplog):
    world = World(survives=True, lookahead=False)
    bystander, victim = (Engine(world, **{**EXACT, "timeout_ms": 500}) for _ in range(2))
    bystander.open(0, 20)
    bystander.rate(verify_s=0.1, steps=2)

    def fail_once(*arguments):
        delattr(world.source, method)
        raise IndexError(toy.POISON)

    setattr(world.source, method, fail_once)
    victim.open(0, 20)
    victim.rate(verify_s=0.1, steps=4)
    bystander.step()
    assert victim.has_exact_drafts()
    assert bystander.has_exact_drafts()
    assert (bystander.sessions[0].number, victim.sessions[0].number) == (1, 2)  # one was reopened
    assert "IndexError" in caplog.text
    assert str(toy.POISON) not in caplog.text
    world.check_accounts()
