"""Trials, samples and places, which need no model."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from starsd_vllm.learning import samples as sampling
from starsd_vllm.learning.training import TRIAL_TOKENS, Trial, Variant
from starsd_vllm.memory.scopes import Key
from starsd_vllm.models.interface import Candidates
from starsd_vllm.sources.learner import EvictionCandidate, choose_eviction

PLAIN, SERVING, CANDIDATE = Variant


def winner(*right, is_successor):
    (trial := Trial()).add(*right)
    return trial.winner(is_successor=is_successor)


@given(st.permutations([0.5, 0.7, 0.9]), st.booleans(), st.integers(0, 99))
def test_the_best_of_three_wins(rates, is_successor, seed):
    right = np.random.default_rng(seed).random((3, TRIAL_TOKENS)) < np.array(rates)[:, None]
    assert winner(*right, is_successor=is_successor) == np.argmax(rates)


@pytest.mark.parametrize(("rate", "most"), [(0.0001, 0), (0.005, 0), (0.5, 30)])
def test_luck_seldom_displaces_the_plain_model(rate, most):
    pairs = np.random.default_rng(0).random((2000, 2, TRIAL_TOKENS)) < rate
    winners = Counter(winner(plain, plain, lucky, is_successor=False) for plain, lucky in pairs)
    assert winners[CANDIDATE] <= most


def test_one_token_is_lead_enough_only_over_an_earlier_candidate():
    right = np.arange(TRIAL_TOKENS) < [[200], [400], [401]]
    assert (winner(*right, is_successor=True), winner(*right, is_successor=False)) == (
        CANDIDATE,
        SERVING,
    )


def numbered(start, count):
    """Each sample's token is its number."""
    numbers = np.arange(start, start + count)
    unconfirmed = sampling.Unconfirmed(1)
    unconfirmed.add(numbers, np.ones((count, 1)), Candidates(0, 0), 0)
    return unconfirmed.confirm(numbers, numbers)[1]


@given(st.lists(st.tuples(st.sampled_from(["add", "take"]), st.integers(1, 9000)), max_size=12))
def test_a_trial_sees_only_samples_that_training_has_not(events):
    samples = sampling.Samples(1)
    end = 1
    newest_seen = 0
    for event, size in events:
        if event == "add":
            samples.add(numbered(end, size))
            end += size
        elif len(taken := samples.take_fresh(size % 100)["token"]):
            assert taken[0] > newest_seen
            assert taken[0] >= end - sampling.MAX_FRESH
            newest_seen = taken[-1]
        if len(drawn := samples.draw(50)["token"]):
            assert drawn.min() >= max(end - sampling.CAPACITY, 1)
            newest_seen = max(newest_seen, drawn.max())


def key(tenant, name, narrowed=""):
    return Key(tenant, b"", name.encode(), b"", narrowed.encode())


@given(
    st.lists(
        st.builds(
            key, st.sampled_from("ab"), st.sampled_from("uvwxyz"), st.sampled_from(["", "c"])
        ),
        min_size=5,
        unique=True,
    )
)
def test_busy_scopes_settle_into_fair_places_and_then_keep_them(keys):
    holders = [EvictionCandidate(each, 0, True) for each in keys[:4]]
    for _ in range(6):
        for newcomer in keys:
            if newcomer not in [h.key for h in holders] and (
                gone := choose_eviction(holders, newcomer)
            ):
                holders[holders.index(gone)] = EvictionCandidate(newcomer, 0, True)
    counts = Counter(holder.key.tenant for holder in holders)
    for left in set(keys) - {holder.key for holder in holders}:
        assert choose_eviction(holders, left) is None
        assert counts[left.tenant] >= 2
        assert left.narrowed or not any(
            h.key.narrowed for h in holders if h.key.tenant == left.tenant
        )


def test_silence_costs_a_place_sooner_if_no_adapter_has_won():
    idle = EvictionCandidate(key("a", "x"), 3600, False)
    useful = EvictionCandidate(key("a", "y"), 3600, True)
    assert choose_eviction([useful, idle], key("a", "z", "c")) == idle
    assert choose_eviction([useful], key("a", "z")) is None
    assert choose_eviction([old := useful._replace(silent_s=2 * 86400)], key("a", "z")) == old
