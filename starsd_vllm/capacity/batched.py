"""Our service's model: shared passes, look-ahead with spare capacity, and shedding beyond it."""

from __future__ import annotations

import math

from starsd_vllm.capacity.deployment import Deployment

# The rows of a pass when the service is busy. Its fixed cost is spread over these.
BUSY_ROWS = 32
MAX_BRANCHES = 14


def _hit_rate(branches: float) -> float:
    """How often the next round starts on one of the branches. A fit to MT-Bench at k=4."""
    return 0.36 * branches if branches < 1 else 0.36 + 0.17 * math.log(branches)


def _tokens_per_draft(d: Deployment) -> float:
    """The service's work for one draft, with its share of the prompt."""
    return d.k + d.read_tokens


def _capacity(d: Deployment) -> float:
    """Tokens a second, as far as the passes and the service's link allow."""
    link_s = (d.tokens_per_step + d.read_tokens) * d.state_s / _tokens_per_draft(d)
    return 1 / max(d.batch_pass_s(BUSY_ROWS) / BUSY_ROWS, link_s)


def n_full(d: Deployment) -> int:
    """The fewest engines whose drafts alone, without look-ahead, fill the service."""
    demand = d.concurrency * _tokens_per_draft(d) / (d.step_s + d.sync_s)
    return math.ceil(_capacity(d) / demand)


def throughput(d: Deployment, n: int) -> float:
    """Engines wait if that pays. Otherwise they have n-gram drafts, and what is pushed in time."""
    requests = n * d.concurrency
    return requests * max(_waiting_rate(d, requests), _not_waiting_rate(d, requests))


def _hits(d: Deployment, requests: int, period_s: float) -> float:
    if d.state_bytes:  # a head cannot look ahead
        return 0
    spare = _capacity(d) * period_s / requests - _tokens_per_draft(d)
    # A branch takes k passes, after the one that finds the outcomes.
    in_time = min(1, max(0, d.step_s - d.link_s) / ((d.k + 1) * d.batch_pass_s(d.concurrency)))
    return _hit_rate(min(max(spare, 0) / d.k, MAX_BRANCHES)) * in_time**2


def _waiting_rate(d: Deployment, requests: int) -> float:
    """The step's period is where it equals the time that a step then takes."""

    def step_s(period_s: float) -> float:
        hits = _hits(d, requests, period_s)
        load = requests * _tokens_per_draft(d) / period_s / _capacity(d)
        if load >= 1:
            return math.inf
        missing = max(1, d.concurrency * (1 - hits))
        draft_s = (d.k + 1) * d.batch_pass_s(missing) / (1 - load * (1 - hits))
        return d.step_s + d.sync_s + (1 - hits**d.concurrency) * (d.round_trip_s + draft_s)

    low = high = d.step_s
    while step_s(high) > high:
        low, high = high, 2 * high
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if step_s(middle) > middle else (low, middle)
    return d.tokens_per_step / high


def _not_waiting_rate(d: Deployment, requests: int) -> float:
    period_s = d.step_s + d.sync_s
    hits = _hits(d, requests, period_s)
    gain = max(0, d.tokens_per_step - d.ngram_tokens_per_step)
    return (d.ngram_tokens_per_step + hits * gain) / period_s
