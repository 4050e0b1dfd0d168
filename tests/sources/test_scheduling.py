"""What the service spends its passes on. Time is simulated, so nothing here depends on speed."""

from collections import Counter

import pytest
from msgspec.structs import replace

from starsd_vllm.client.replica import REBUILD_BYTES
from starsd_vllm.protocol.messages import Step
from tests.support import toy
from tests.support.simulation import EXACT, Engine, World

BIG = {"num_slots": 2048, "max_len": 4096, "check": False}


def ask_without_waiting(engine):
    """Send the message of a step that waits, so that several engines can wait at once."""
    step = Step(k=4, due_s=1000)
    sessions = list(engine.sessions.values())
    engine.replica.send(step, sessions, set(sessions), engine.world.now)


def test_a_pass_holds_the_rows_of_all_waiting_engines():
    world = World(lookahead=False)
    engines = [Engine(world, **EXACT) for _ in range(3)]
    for engine in engines:
        engine.open("same tag", 10)
    world.sleep(1)
    world.passes.clear()
    for engine in engines:
        ask_without_waiting(engine)
    world.sleep(1)
    assert [len(rows) for rows in world.passes] == [3, 3, 3, 3]


def test_a_long_prompt_is_read_in_chunks_beside_drafts():
    world = World(model=BIG, lookahead=False)
    quick = Engine(world, **EXACT)
    slow = Engine(world, **EXACT)
    quick.open(0, 10)
    quick.step()
    slow.open(0, 4000)
    world.sleep(0.001)
    world.passes.clear()
    quick.step()
    assert quick.has_exact_drafts()
    assert len(world.passes) <= 5
    assert 0 < world.totals.prefill_tokens < 200


@pytest.mark.parametrize("max_num_seqs", [1, 64])
def test_prompts_do_not_starve_behind_awaited_drafts(max_num_seqs):
    world = World(model=BIG, max_num_seqs=max_num_seqs, lookahead=False)
    busy = Engine(world, **EXACT)
    other = Engine(world, **EXACT)
    for tag in range(200):
        busy.open(tag, 2)
    other.open(0, 100)
    while world.totals.passes < 300:
        busy.step()
    assert world.source.state.sessions["num_computed"][200] >= 99


def test_engines_get_shares_by_weight_not_by_number_of_sessions():
    world = World(model=BIG, max_num_seqs=8, lookahead=False)
    heavy = Engine(world, weight=3, **EXACT)
    flood = Engine(world, weight=1, **EXACT)
    for engine, count in ((heavy, 400), (flood, 1200)):
        for tag in range(count):
            engine.open(tag, 1)
    world.sleep(1)
    for engine in (flood, heavy):
        ask_without_waiting(engine)
    world.sleep(1.5)
    rows = Counter(engine.weight for rows in world.passes for engine in rows)
    assert rows[3] / rows[1] == pytest.approx(3, rel=0.15)


def test_lookahead_removes_most_waits_and_changes_no_draft():
    counters = {}
    for lookahead in (True, False):
        world = World(lookahead=lookahead)
        engine = Engine(world, **EXACT)
        engine.open(0, 20)
        for _ in range(200):
            engine.step()
            assert engine.has_exact_drafts()
            world.sleep(0.3)
        counters[lookahead] = engine.counters
    assert counters[False].hits == 0
    assert counters[True].hits > 0.7 * 200
    assert counters[True].wait_seconds < 0.35 * counters[False].wait_seconds


def test_lookahead_gets_no_rows_while_awaited_drafts_fill_the_passes():
    world = World(model=BIG, max_num_seqs=8)
    busy = Engine(world, **EXACT)
    verifying = Engine(world, **EXACT)
    for tag in range(80):
        busy.open(tag, 1)
    verifying.open(0, 5)
    verifying.step()
    ask_without_waiting(busy)
    world.sleep(0.01)
    world.passes.clear()
    world.sleep(0.2)
    assert len(world.passes) > 10
    assert all(len(engine.slots) == 80 for rows in world.passes for engine in rows)


def test_under_overload_some_sessions_get_whole_drafts_in_time():
    world = World(model=BIG, lookahead=False)
    engine = Engine(world, ngram=False, min_confidence=0, timeout_ms=150)
    for tag in range(400):
        engine.open(tag, 2)
    world.sleep(2)
    engine.step()
    lengths = Counter(len(draft) for draft in engine.drafts.values())
    assert lengths[4] >= 30
    assert lengths[0] >= 250


def test_a_hopeless_wait_for_a_long_prompt_is_declined():
    world = World(model=BIG)
    engine = Engine(world, ngram=False, timeout_ms=200)
    engine.open(0, 4000)
    world.sleep(0.1)
    engine.step()
    assert engine.counters.wait_seconds < 0.05
    engine.rate(verify_s=0.3, steps=12)
    assert engine.drafts[0]


def test_a_thousand_long_sessions_are_rebuilt_within_a_budget_per_step():
    world = World(model={**BIG, "max_len": 2048})
    engine = Engine(world, ngram=False)
    for tag in range(1000):
        engine.open(tag, [tag] * 3000)
    world.restart()
    for _ in range(40):
        sent = engine.wire.bytes_sent
        engine.step()
        world.sleep(0.05)
        assert engine.wire.bytes_sent - sent < REBUILD_BYTES + 2048 * 4 + 1000 * 100
    assert len(world.sessions) == 1000


def test_a_request_that_copies_leaves_the_passes_to_one_that_needs_them():
    engine = Engine(world := World(model=BIG, max_num_seqs=1), timeout_ms=0)
    text = [1, 2, 3, *toy.continuation([1, 2, 3], 400)]
    engine.open("copying", text + text[:20])
    engine.open("needy", text[:20])
    world.sleep(5)
    rows = Counter()
    note_pass = world.note_pass
    world.note_pass = lambda slots, *sizes: (rows.update(slots), note_pass(slots, *sizes))
    for at in range(20, 120, 5):
        engine.say_each(dict.fromkeys(engine.sessions, text[at : at + 5]))
        world.sleep(0.06)
    assert engine.drafts["copying"] == text[120:124]
    assert rows[1] > 4 * rows[0]


@pytest.mark.parametrize(("answer_steps", "is_read"), [(3, False), (300, True)])
def test_a_busy_service_reads_a_long_prompt_only_if_answers_are_worth_that(answer_steps, is_read):
    world = World(model=BIG, max_num_seqs=4)
    engine, other = (Engine(world, timeout_ms=0, ngram=False) for _ in range(2))
    engine.open(0, 5)
    engine.rate(0.001, answer_steps)
    engine.release(0)
    for tag in range(32):
        other.open(tag, 3)
    other.rate(0.02, 10)
    engine.open(0, 1000)
    other.rate(0.02, 100)
    assert (world.totals.prefill_tokens > 1000) == is_read
    world.sleep(60)
    assert world.totals.prefill_tokens > 1000  # once it has nothing better to do


def test_the_drafter_goes_on_past_a_short_guess():
    engine = Engine(World(model=BIG), timeout_ms=60_000, min_confidence=0)
    welcome = engine.replica.welcome
    engine.replica.welcome = replace(welcome, limits=replace(welcome.limits, max_draft_len=4))
    guess = toy.continuation([1, 2, 3], 4)
    engine.open(0, [9, *guess, *range(20, 40), 1, 2])
    assert engine.say(0, [3], k=12) == [*guess, *range(20, 28)]
