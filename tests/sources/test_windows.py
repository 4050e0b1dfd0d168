"""Windows and slots: what the model reads, what the index sees, and who gets room."""

import random
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from starsd_vllm.cost import Cost
from starsd_vllm.models.window import SINK_LEN, default_len, num_skipped
from starsd_vllm.recent import DECAY_TIME_S
from starsd_vllm.service.served_model import STALE_S
from tests.support import toy
from tests.support.simulation import EXACT, Engine, World


def tokens_read(engine, prompt, num_cached=0, **request):
    before = engine.world.totals.prefill_tokens
    engine.open(0, prompt, num_cached, **request)
    engine.step()
    assert engine.has_exact_drafts()
    engine.world.sleep(1)
    engine.release(0)
    return engine.world.totals.prefill_tokens - before


@given(history_len=st.integers(1, 10**6), max_len=st.integers(64, 9000), k=st.integers(0, 32))
def test_a_window_has_room_for_its_guesses_and_is_at_least_half_full(history_len, max_len, k):
    room = 2 * min(k, max_len // 8) + 1
    length = history_len - num_skipped(history_len, max_len, room)
    assert length + room <= max_len
    assert length == history_len or max_len // 2 <= length < 0.57 * max_len
    assert length == history_len or length > SINK_LEN


def test_the_default_window_is_shorter_where_a_token_takes_longer_to_read():
    lengths = [default_len(Cost(2e-3, 1e-6, each), "cuda") for each in (0, 2e-8, 4e-8, 1e-6)]
    assert lengths == sorted(set(lengths), reverse=True)
    assert default_len(Cost(2e-3, 1e-6), "cpu") < lengths[0]


def test_a_small_cache_gets_a_default_window_that_holds_an_engines_batch():
    assert default_len(Cost(2e-3, 1e-6), "cuda", lambda max_len: 50_000 // max_len) == 512


class TestALongHistory:
    @pytest.mark.parametrize("length", [300, 2000, 30_000, 100_000])
    def test_costs_the_model_about_half_a_window(self, length):
        engine = Engine(World(), **EXACT)
        hello_bytes = engine.wire.bytes_sent
        assert 128 <= tokens_read(engine, length) < 144
        assert engine.wire.bytes_sent - hello_bytes < 256 * 4 + 520  # the rest is the steps

    @pytest.mark.parametrize("is_recurrent", [False, True])
    @pytest.mark.parametrize(("max_len", "k"), [(64, 4), (256, 4), (256, 32)])
    def test_gets_the_models_own_drafts_through_every_slide(self, is_recurrent, max_len, k):
        world = World(model={"max_len": max_len, "is_recurrent": is_recurrent}, token_s=1e-5)
        engine = Engine(world, acceptance=0.9, **EXACT)
        engine.open(0, 10)
        while len(engine.histories[0]) < 1200:
            engine.step(k)
            assert engine.has_exact_drafts(k)
            world.sleep(0.02)
        assert engine.counters.hits > 0
        assert world.totals.prefill_tokens < 3 * 1200

    def test_adds_its_second_reading_to_the_load(self):
        world = World(token_s=0.001, lookahead=False)
        engine = Engine(world, timeout_ms=0, ngram=False)
        engine.open(0, 244)
        world.sleep(30)
        engine.say(0, [1] * 4)
        world.sleep(1)
        assert world.core.device.load(world.now) > 0.5 * 112 * 0.001 / DECAY_TIME_S

    def test_is_all_in_the_services_index(self):
        """The passage has the model's second choices, and the engine has no drafter."""
        rng = random.Random(0)
        passage = [901, 902, 903]
        while len(passage) < 40:
            passage.append(toy.candidates(passage)[1])
        history = [*rng.choices(range(500), k=100), *passage, *rng.choices(range(500), k=30_000)]
        engine = Engine(World(), has_drafter=False, **{**EXACT, "ngram": True})
        engine.open(0, history + passage[:30])
        assert engine.say(0, passage[30:31]) == passage[31:35]


def test_a_sessions_trunk_and_branches_share_their_passes():
    engine = Engine(world := World(token_s=1e-5, break_even=100), **EXACT)
    engine.open(0, 20)
    engine.rate(verify_s=0.05, steps=20)
    assert all(len(sessions) == 1 for sessions in world.passes)
    assert world.totals.draft_tokens > 3 * world.totals.passes


class TestAFreeSlotsWindow:
    @pytest.mark.parametrize(("num_cached", "expected"), [(0, 200), (64, 136), (200, 1)])
    def test_is_reused_as_far_as_the_engines_own_hit(self, num_cached, expected):
        engine = Engine(World(), **EXACT)
        prompt = list(range(200))
        assert tokens_read(engine, prompt) == 200
        assert tokens_read(engine, prompt, num_cached) == expected

    def test_is_reused_as_far_as_it_is_the_same(self):
        engine = Engine(World(), **EXACT)
        for ending in ([1] * 100, [2] * 100, [3] * 100):
            tokens_read(engine, list(range(100)) + ending)
        assert tokens_read(engine, list(range(100)) + [2] * 70 + [4] * 30, num_cached=200) == 30

    def test_is_reused_by_long_prompts_with_one_preamble(self):
        engine = Engine(World(), **EXACT)
        preamble = list(range(900))
        tokens_read(engine, preamble + [1] * 14)
        assert tokens_read(engine, preamble + [2] * 20, num_cached=900) == 20

    @pytest.mark.parametrize("request_", [{"salt": "s"}, {"scope": "s"}, {"lora": "l"}], ids=str)
    def test_is_not_reused_by_another_owner(self, request_):
        engine = Engine(World(), **EXACT)
        tokens_read(engine, list(range(200)), **request_)
        assert tokens_read(engine, list(range(200)), num_cached=200) == 200

    def test_is_not_reused_by_another_tenant(self):
        world = World()
        prompt = list(range(200))
        tokens_read(Engine(world, tenant="a", **EXACT), prompt)
        assert tokens_read(Engine(world, tenant="b", **EXACT), prompt, 200) == 200
        assert tokens_read(Engine(world, tenant="a", **EXACT), prompt, 200) == 1

    def test_is_not_reused_by_a_recurrent_model(self):
        engine = Engine(World(model={"is_recurrent": True}), **EXACT)
        tokens_read(engine, list(range(200)))
        assert tokens_read(engine, list(range(200)), num_cached=200) == 200

    def test_is_not_reused_where_its_pass_failed(self):
        world = World(survives=True, token_s=1e-5, break_even=100)
        engine = Engine(world, **{**EXACT, "timeout_ms": 100})
        engine.open(0, [*range(100), toy.POISON, 1])
        world.sleep(1)
        engine.release(0)
        assert tokens_read(engine, list(range(100)), num_cached=100) == 100

    def test_is_not_reused_after_another_tenants_opening_has_failed_there(self):
        world = World(model={"num_slots": 1}, survives=True)
        tokens_read(Engine(world, tenant="a", **EXACT), 200)
        engine = Engine(world, tenant="b", **{**EXACT, "ngram": True})
        with mock.patch.object(world.source.blender, "open", side_effect=MemoryError):
            engine.open(0, 200, num_cached=200)
            world.sleep(0.1)
        engine.step()
        assert len(engine.drafts[0]) == 4
        assert world.totals.reused_tokens == 0

    def test_is_not_overwritten_for_a_short_preamble(self):
        engine = Engine(World(), **EXACT)
        chat = list(range(200))
        tokens_read(engine, chat)
        tokens_read(engine, chat[:40] + [1] * 100, num_cached=40)
        assert tokens_read(engine, chat + [2] * 30, num_cached=200) == 30

    def test_is_overwritten_before_the_whole_cache_has_been_touched(self):
        engine = Engine(world := World(model={"num_slots": 500}), **EXACT)
        for _ in range(60):
            tokens_read(engine, 40)
        assert (world.source.state.windows["length"] > 0).sum() < 20


class TestMoreSessionsThanSlots:
    @staticmethod
    def full_world():
        world = World(model={"num_slots": 10, "max_len": 1024, "check": False}, token_s=1e-5)
        engine = Engine(world, ngram=False)
        for tag in range(30):
            engine.open(tag, 500)
        engine.rate(verify_s=0.05, steps=20)
        return world, engine

    def test_the_first_keep_their_slots_and_the_rest_draft_alone(self):
        world, engine = self.full_world()
        engine.rate(verify_s=0.05, steps=100)
        assert [tag for tag, draft in engine.drafts.items() if draft] == list(range(10))
        assert world.totals.prefill_tokens == 10 * 500
        assert engine.counters.outcome_no_room == pytest.approx(20 * 120, rel=0.05)
        assert world.totals.sessions_without_room < 20 * 8
        world.check_accounts()

    def test_the_others_get_the_slots_that_become_free(self):
        _, engine = self.full_world()
        for tag in range(10):
            engine.release(tag)
        engine.rate(verify_s=0.05, steps=70)
        assert sum(map(bool, engine.drafts.values())) == 10

    def test_a_later_engine_gets_its_share_and_then_nobody_is_evicted(self):
        world, first = self.full_world()
        second = Engine(world, ngram=False, weight=4)
        for tag in range(30):
            second.open(tag, 20)
        for _ in range(150):
            first.step()
            second.rate(verify_s=0.05, steps=1)
        assert [len(each.slots) for each in world.core.registry.all_engines()] == [2, 8]
        assert world.totals.evictions == 8
        world.check_accounts()

    def test_an_engine_with_slow_steps_keeps_its_slots(self):
        world, engine = self.full_world()
        engine.rate(verify_s=STALE_S + 0.1, steps=80)
        assert world.totals.evictions == 0

    def test_they_go_to_a_replica_that_has_room(self):
        small = World(model={"num_slots": 4}, token_s=1e-5)
        large = World(model={"num_slots": 60}, token_s=1e-5)
        engine = Engine(small, large, **EXACT)
        for tag in range(30):
            engine.open(tag, 20)
        engine.rate(verify_s=0.05, steps=4)
        assert engine.has_exact_drafts()
        assert (len(small.sessions), len(large.sessions)) == (4, 26)

    def test_a_silent_session_gives_up_its_slot_and_gets_one_again(self):
        engine = Engine(world := World(model={"num_slots": 1}), **EXACT)
        engine.open("silent", 20)
        world.sleep(STALE_S + 0.1)
        engine.open("new", 20)
        engine.step(tags=["new"])
        assert len(engine.drafts["new"]) == 4
        engine.release("new")
        engine.step()
        assert engine.has_exact_drafts()
