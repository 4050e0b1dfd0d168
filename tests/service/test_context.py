"""A row with a long history takes longer, and the service counts with that. Time is simulated."""

from typing import NamedTuple

import pytest

from starsd_vllm.protocol.messages import Step
from starsd_vllm.recent import DECAY_TIME_S
from tests.support.simulation import EXACT, Engine, World

MODEL = {"num_slots": 256, "max_len": 4096, "check": False}
TOKEN_S = 1e-5
FIXED_S = 100 * TOKEN_S
LONG = 3000
SHORT = 10
# A long row's history takes as long to read as 30 tokens take.
CONTEXT_S = 1e-7


class Pass(NamedTuple):
    seconds: float
    contexts: list[int]


class TimedWorld(World):
    def __init__(self, **options):
        self.timed = []
        defaults = {"token_s": TOKEN_S, "break_even": 100, "context_s": CONTEXT_S}
        super().__init__(model=MODEL, max_num_batched_tokens=2048, **(defaults | options))

    def note_pass(self, slots, lengths, contexts):
        super().note_pass(slots, lengths, contexts)
        self.timed.append(Pass(self.pass_ends_at - self.now, contexts.tolist()))


def engine_with(world, contexts, **options):
    """Its sessions' prompts have been read, so long ago that they add nothing to the load."""
    engine = Engine(world, **{"ngram": False, "min_confidence": 0, **options})
    for tag, context in enumerate(contexts):
        engine.open(tag, context)
    world.sleep(15)
    world.timed.clear()
    return engine


def ask_without_waiting(engine):
    sessions = list(engine.sessions.values())
    engine.replica.send(Step(k=4, due_s=1000), sessions, set(sessions), engine.world.now)


def test_a_running_pass_is_due_when_it_really_ends():
    world = TimedWorld(pair_s=CONTEXT_S / 8, overlaps=True, lookahead=False)
    engine = engine_with(world, [LONG] * 8 + [SHORT] * 8, **EXACT)
    engine.open("prompt", LONG)
    ask_without_waiting(engine)
    world.sleep(0.001)
    while world.core.launched_at is not None:
        # A `Cost` rounds the corner between reading and computing, and this world does not.
        left_s = pytest.approx(world.pass_ends_at - world.now, rel=0.002)
        assert world.core.remaining_s(world.now) == left_s
        world.run_until(world.pass_ends_at)
    assert len(world.timed) > 8


class TestTheTimeOfAPassThatEnginesAreTold:
    def test_is_that_of_their_own_contexts(self):
        world = TimedWorld(lookahead=False)
        short = engine_with(world, [SHORT], **EXACT)
        long = engine_with(world, [LONG] * 16, **EXACT)
        long.rate(verify_s=0.01, steps=10)
        short.step()
        assert short.replica.pass_s == pytest.approx(FIXED_S + TOKEN_S, rel=0.01)
        assert long.replica.pass_s == pytest.approx(FIXED_S + 31 * TOKEN_S, rel=0.01)

    @pytest.mark.parametrize("error", [0.5, 2])
    def test_stays_right_for_short_ones_if_start_up_misjudged_long_ones(self, error):
        world = TimedWorld(lookahead=False)
        world.context_s *= error
        short = engine_with(world, [SHORT], **EXACT)
        long = engine_with(world, [LONG] * 16, **EXACT)
        for _ in range(10):
            short.rate(verify_s=0.01, steps=2)
            long.rate(verify_s=0.01, steps=5)
        short.step()
        assert short.replica.pass_s == pytest.approx(FIXED_S + TOKEN_S, rel=0.05)
        assert long.replica.pass_s == pytest.approx(FIXED_S + 30 * error * TOKEN_S, rel=0.05)


class TestAdmission:
    @staticmethod
    def num_finished(engine):
        return engine.counters.drafts - engine.counters.hits - engine.counters.misses

    def test_the_long_drafts_that_are_admitted_finish_in_time(self):
        world = TimedWorld(lookahead=False)
        engine = engine_with(world, [LONG] * 32, timeout_ms=20)
        engine_with(world, [SHORT], **EXACT).rate(verify_s=0.01, steps=10)
        before = world.totals.awaited_drafts
        engine.step()
        num_admitted = world.totals.awaited_drafts - before
        # Four passes of 12 such rows take 19 ms.
        assert 8 <= num_admitted <= 12
        assert self.num_finished(engine) == num_admitted

    def test_short_drafts_go_before_long_ones(self):
        world = TimedWorld(lookahead=False)
        engine = engine_with(world, [LONG] * 16 + [SHORT] * 16, timeout_ms=10)
        engine.step()
        assert all(len(engine.drafts[tag]) == 4 for tag in range(16, 32))

    @pytest.mark.parametrize(("context", "is_admitted"), [(SHORT, True), (LONG, False)])
    def test_counts_the_contexts_of_the_other_rows_in_its_passes(self, context, is_admitted):
        world = TimedWorld(lookahead=False, overlaps=True)
        rival = engine_with(world, [context] * 16, **EXACT)
        engine = engine_with(world, [SHORT], timeout_ms=15)
        ask_without_waiting(rival)
        engine.step()
        assert world.totals.declined_drafts == (not is_admitted)
        assert self.num_finished(engine) == is_admitted


class TestLoad:
    """The load is a rate, so a single burst adds its time over `DECAY_TIME_S`."""

    def test_counts_the_time_that_long_drafts_take(self):
        world = TimedWorld(lookahead=False, max_num_seqs=16)
        engine_with(world, [LONG] * 16, **EXACT).step()
        seconds = sum(each.seconds for each in world.timed)
        assert world.core.device.load(world.now) == pytest.approx(seconds / DECAY_TIME_S, rel=0.05)

    def test_counts_the_time_that_a_long_prompt_will_take(self):
        world = TimedWorld(pair_s=CONTEXT_S / 8)
        engine_with(world, []).open(0, LONG)
        world.sleep(0.001)
        load = world.core.device.load(world.now)
        world.sleep(1)
        seconds = sum(each.seconds for each in world.timed)
        assert load == pytest.approx(seconds / DECAY_TIME_S, rel=0.05)

    def test_only_the_engine_with_long_histories_is_told_that_it_asks_too_much(self):
        world = TimedWorld()
        engines = [engine_with(world, [context] * 16, timeout_ms=0) for context in (SHORT, LONG)]
        for _ in range(250):
            for engine in engines:
                engine.rate(verify_s=0.004, steps=1)
        assert [engine.replica.overloaded for engine in engines] == [False, True]


def test_engines_share_the_services_time_and_not_its_rows():
    world = TimedWorld(break_even=10, max_num_seqs=8)
    engines = [engine_with(world, [context] * 32, timeout_ms=0) for context in (SHORT, LONG)]
    for _ in range(30):
        for engine in engines:
            engine.rate(verify_s=0.004, steps=1)
    seconds = {False: 0, True: 0}
    for each in world.timed:
        for context in each.contexts:
            seconds[context >= LONG] += TOKEN_S + context * CONTEXT_S
    assert seconds[True] < 2 * seconds[False]


class TestTheSizeOfAPass:
    def test_long_look_ahead_hardly_delays_an_awaited_draft(self):
        world = TimedWorld()
        ahead = engine_with(world, [LONG] * 32, timeout_ms=0)
        waiting = engine_with(world, [SHORT], **EXACT)
        ahead.step()
        ask_without_waiting(waiting)
        world.sleep(0.1)
        shared = [each.seconds for each in world.timed if min(each.contexts) < LONG]
        assert max(shared[:4]) < 1.6 * FIXED_S

    def test_long_look_ahead_keeps_nobody_waiting_for_long(self):
        world = TimedWorld()
        engine_with(world, [LONG] * 32, timeout_ms=0).rate(verify_s=0.05, steps=3)
        assert 2 * FIXED_S < max(each.seconds for each in world.timed) < 3.5 * FIXED_S

    def test_a_prompts_late_chunks_take_no_longer_than_its_first(self):
        world = TimedWorld(pair_s=CONTEXT_S / 8)
        engine_with(world, []).open(0, LONG)
        world.sleep(1)
        assert world.totals.prefill_tokens >= LONG - 1
        assert max(each.seconds for each in world.timed) <= world.timed[0].seconds


def test_an_engines_short_sessions_look_ahead_before_its_long_ones():
    world = TimedWorld(max_num_seqs=4)
    engine = engine_with(world, [SHORT] * 16 + [LONG] * 16, timeout_ms=0)
    engine.rate(verify_s=0.02, steps=20)
    is_long = [context >= LONG for each in world.timed for context in each.contexts]
    assert sum(is_long) < 0.1 * len(is_long)


@pytest.mark.parametrize(("pair_s", "is_read"), [(0, True), (CONTEXT_S, False)])
def test_a_busy_service_reads_a_prompt_only_if_answers_are_worth_its_attention(pair_s, is_read):
    world = TimedWorld(pair_s=pair_s, max_num_seqs=4)
    engine = engine_with(world, [5], timeout_ms=0)
    engine.rate(verify_s=0.001, steps=300)
    engine.release(0)
    other = engine_with(world, [3] * 32, timeout_ms=0)
    other.rate(verify_s=0.004, steps=10)
    engine.open(0, 1000)
    other.rate(verify_s=0.004, steps=60)
    assert (world.totals.prefill_tokens > 1000) == is_read
