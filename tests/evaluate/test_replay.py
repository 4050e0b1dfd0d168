"""The replay, and the steps and seconds that follow from it."""

import itertools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from starsd_vllm.cost import Cost
from starsd_vllm.drafting.mixer import for_budget
from starsd_vllm.evaluate import speed
from starsd_vllm.evaluate.conversation import (
    Conversation,
    ObjectFile,
    Spool,
    Trace,
    Turn,
    conversation_of,
)
from starsd_vllm.evaluate.costs import Costs
from starsd_vllm.evaluate.engine_model import EngineModel, Workload
from starsd_vllm.evaluate.head import HeadEstimate
from starsd_vllm.evaluate.replay import record, replay
from starsd_vllm.evaluate.routing import PREFIX, ROUND_ROBIN, router
from starsd_vllm.evaluate.speed import adaptive_lengths, simulate_adaptive
from starsd_vllm.protocol.tokens import pack


class Counter:
    """A drafter that counts upwards from the last token, and is sure of itself from 1000 on."""

    def __init__(self, confidence=None):
        self.last = {}
        self.batches = []
        self._confidence = confidence

    def open(self, tag, prompt, **options):
        self.last[tag] = prompt[-1]

    def propose(self, new_tokens, k):
        self.batches.append(set(new_tokens))
        self.last |= {tag: tokens[-1] for tag, tokens in new_tokens.items()}
        return {tag: [self.last[tag] + 1 + n for n in range(k)] for tag in new_tokens}

    def confidences(self, tag):
        return [self._confidence or (0.99 if self.last[tag] >= 1000 else 0.01)] * 9

    def release(self, tag):
        del self.last[tag]


def stated(step_ms, token_ms, batch_size, **more):
    return EngineModel(Cost(step_ms / 1000, token_ms / 1000), batch_size, **more)


def over_plain(found, recording):
    plain = speed.at_fixed_k(recording.num_tokens, found.engine, 0)
    return speed.ratio(found.gpu_ms, plain.gpu_ms)


def recording_of(conversations, at_once=4, **options):
    with ObjectFile.temporary() as objects:
        traffic = Spool(objects)
        for each in conversations:
            traffic.append(conversation_of(each))
        return record(traffic, [Counter(**options)], at_once, ROUND_ROBIN, lambda part: None)


def counting(rng, length, chance, start=0):
    """An answer in which `Counter` foresees each token with this chance."""
    steps = (1 if rng.random() < chance else 2 for _ in range(length))
    return Trace([rng.randrange(1 << 20)], list(itertools.accumulate(steps, initial=start)))


@settings(max_examples=60)
@given(st.randoms(use_true_random=True), st.integers(1, 20), st.integers(1, 9), st.floats(0, 1))
def test_one_replay_gives_the_steps_of_any_k_at_any_concurrency(rng, k, at_once, chance):
    conversations = [
        [counting(rng, rng.randrange(40), chance) for _ in range(rng.randint(1, 3))]
        for _ in range(rng.randint(1, 6))
    ]
    first = sum(map(len, conversations)) // 2
    real = replay(map(conversation_of, conversations), [Counter()], k)
    steps = [len(step.tokens) for step in sorted(real, key=lambda s: s.tag) if step.tag >= first]
    found = recording_of(conversations, at_once)
    assert found.num_steps(k).sum() == len(steps)
    assert found.num_tokens.sum() == sum(steps)


def test_choices_and_adjacent_samples_run_at_once_and_turns_one_after_another():
    def turn(prompt, count=1):
        return Turn(pack([prompt]), [pack([5, 5])] * count, {})

    turns = [[turn(1, 3), turn(9)], [turn(2)], [turn(2)], [turn(3)]]
    engine = Counter()
    list(replay(map(Conversation.of, turns), [engine], 4, at_once=1))
    assert [batch for batch, _ in itertools.groupby(engine.batches)] == [
        {0, 1, 2},
        {3},
        {4, 5},
        {6},
    ]


def test_a_prefix_aware_router_keeps_a_prefix_on_one_engine_unless_that_overloads_it():
    def engines(num_prefixes):
        rng = random.Random(0)
        route = router(PREFIX, 4)
        for _ in range(400):
            prefix = rng.randrange(num_prefixes)
            yield prefix, route(pack([prefix] * 100 + rng.choices(range(99), k=20)), 1)

    assert len(set(engines(8))) == 8
    counts = np.bincount([engine for _, engine in engines(1)])
    assert len(counts) >= 3
    assert counts.max() < 160


def test_a_speed_counts_the_verified_tokens_and_every_wait():
    found = recording_of([[Trace([n], list(range(61)))] for n in range(10)])
    assert speed.best(found, stated(10, 0, 4), may_adapt=False).k == 16
    at_4 = speed.at_fixed_k(found.num_steps(4), stated(10, 0.5, 4), 4)
    assert over_plain(at_4, found) == pytest.approx(5 * 12 / 20)
    with_head = stated(10, 0.5, 4, drafter=Cost(0.00175, 0))
    slower = speed.at_fixed_k(found.num_steps(4), with_head, 4)
    assert over_plain(slower, found) == pytest.approx(5 * 12 / 27)
    assert speed.interval(at_4, slower) == pytest.approx([27 / 20] * 2)


def test_adaptive_verification_spends_its_budget_on_the_drafts_that_pass():
    rng = random.Random(0)
    found = recording_of([[counting(rng, 180, n % 2, 1000 * (n % 2))] for n in range(80)])
    load = stated(10, 0.1, 64)
    fixed, adapting = (speed.best(found, load, may_adapt=each) for each in (False, True))
    num_steps, _ = simulate_adaptive(found, load, 8)
    assert num_steps.tolist() == pytest.approx([180, 20] * 20, rel=0.1)
    assert adapting.is_adaptive
    assert over_plain(fixed, found) < 1.05 < 1.3 < over_plain(adapting, found)


def test_the_previous_steps_confidences_set_the_budget():
    sure = np.ones((1, 1, 4))
    unsure = np.zeros((1, 1, 4))
    load = stated(10, 0.1, 1)
    assert adaptive_lengths(unsure, sure, load) == 0
    assert adaptive_lengths(sure, unsure, load) == 4


@pytest.mark.parametrize(("batch_size", "verified"), [(1, 8), (64, 0)])
def test_a_miss_leaves_the_next_draft_its_room_only_where_tokens_are_cheap(batch_size, verified):
    load = Costs().engine(batch_size, Workload())
    missed = for_budget(np.zeros((batch_size, 8)))[None]
    assert (adaptive_lengths(missed, np.ones_like(missed), load) == verified).all()


def test_the_interval_narrows_with_more_conversations():
    def width(count):
        rng = random.Random(0)
        load = stated(10, 0, 1)
        found = recording_of([[counting(rng, 30, rng.uniform(0.3, 0.7))] for _ in range(count)])
        ours = speed.best(found, load, may_adapt=False)
        plain = speed.at_fixed_k(found.num_tokens, load, 0)
        low, high = speed.interval(ours, plain)
        assert low < over_plain(ours, found) < high
        return high - low

    assert width(40) == pytest.approx(4 * width(640), rel=0.4)


@pytest.mark.parametrize(("ours", "head"), [(0.95, 0.3), (0.3, 0.8), (0.6, 0.5)])
def test_beside_a_head_the_estimate_overrules_where_we_are_sure_and_then_goes_on(ours, head):
    found = recording_of([[counting(random.Random(0), 20_000, ours)]], confidence=ours)
    rates = [
        found.num_tokens.sum() / each.sum()
        for each in HeadEstimate(found, [head]).num_steps(1, [1, 3])
    ]
    first = ours if ours > 0.9 else head
    assert rates == pytest.approx([1 + first, 1 + first * (1 + ours + ours**2)], rel=0.04)
