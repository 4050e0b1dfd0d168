"""Our service's model: shared passes, look-ahead with spare capacity, and shedding beyond it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from starsd_vllm.evaluate.capacity.deployment import Deployment

# With n guesses for each step, look-ahead foresees BEST_HIT_RATE * n / (n + 1) of the outcomes.
# That is a fit to MT-Bench at k=4, on the first three fleets of `benchmarks.draft_model_pace`.
BEST_HIT_RATE = 0.93
MAX_GUESSES = 15


class Pace(NamedTuple):
    """One way for engines to take their steps."""

    share: float  # of the drafts, that are the model's. The others are the engine's own.
    wait_s: float  # in a step, on average


def n_full(d: Deployment) -> int:
    """The fewest engines whose drafts alone, without look-ahead, fill the service."""
    return math.ceil((d.step_s + d.sync_s) / (d.concurrency * _draft_s(d)))


def paces(d: Deployment, n: int) -> tuple[Pace, Pace]:
    """Engines wait for every draft, or take what look-ahead has ready. They do whichever pays."""
    requests = n * d.concurrency
    return Pace(1, _wait_s(d, requests)), Pace(_share_without_waiting(d, requests), 0)


def throughput(d: Deployment, n: int) -> float:
    def rate(pace: Pace) -> float:
        tokens = _tokens_per_step(d, pace.share)
        return tokens / (d.target_s(d.k + 1, tokens) + d.sync_s + pace.wait_s)

    return n * d.concurrency * max(map(rate, paces(d, n)))


def _tokens_per_step(d: Deployment, share: float) -> float:
    return d.ngram_tokens_per_step + share * max(0, d.tokens_per_step - d.ngram_tokens_per_step)


def _draft_s(d: Deployment) -> float:
    """What one draft, with its share of the prompt, takes of the service or of its link."""
    link_s = (d.tokens_per_step + d.read_tokens) * d.state_s
    return max(float(d.cost.seconds(d.k, d.read_tokens + 1)), link_s)


def _hit_rate(d: Deployment, requests: int, spare_s: float) -> float:
    """`spare_s` is the service's time for one request's look-ahead in one step."""
    if d.state_bytes:  # a head cannot look ahead
        return 0
    cost = d.cost
    num_guesses = min(max(spare_s, 0) / float(cost.seconds(d.k + 1, 0)), MAX_GUESSES)
    # A guess takes k + 1 passes, after the one that was running and the one that catches up.
    pass_s = cost.pass_s(min(requests, cost.break_even, cost.max_rows))
    in_time = min(1, max(0, d.step_s - d.link_s) / ((d.k + 3) * pass_s))
    return BEST_HIT_RATE * num_guesses / (num_guesses + 1) * in_time


def _wait_s(d: Deployment, requests: int) -> float:
    draft_s = _draft_s(d)

    def step_s(period_s: float) -> float:
        load = requests * draft_s / period_s
        if load >= 1:
            return math.inf
        hits = _hit_rate(d, requests, period_s / requests - draft_s)
        missing = max(1, d.concurrency * (1 - hits))
        wait_s = (d.k + 1) * d.cost.pass_s(missing) / (1 - load * (1 - hits))
        return d.step_s + d.sync_s + (1 - hits**d.concurrency) * (d.round_trip_s + wait_s)

    return _fixed_point(step_s, d.step_s) - d.step_s - d.sync_s


def _share_without_waiting(d: Deployment, requests: int) -> float:
    """Whatever it has drafted, the service must read each step's tokens, and the prompts."""
    read_s = float(d.cost.seconds(0, d.ngram_tokens_per_step * (1 + d.prompt_ratio)))
    return _hit_rate(d, requests, (d.step_s + d.sync_s) / requests - read_s)


def _fixed_point(function: Callable[[float], float], low: float) -> float:
    """Where a falling function meets its argument, from `low` on."""
    high = low
    while function(high) > high:
        low, high = high, 2 * high
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if function(middle) > middle else (low, middle)
    return high
