"""Estimates what memory adds to an engine's own head, from that head's acceptance rates alone.

The head is not run. It is assumed to do better than its average where memory is surer. An engine
takes memory's draft in the steps where that goes further.
"""

from __future__ import annotations

import bisect
import operator

import numpy as np

from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.recording import Floats, Recording
from starsd_vllm.protocol.messages import MAX_DRAFT_LEN

NUM_BINS = 32
# How far the head's log-odds follow memory's. docs/eval.md says how well this assumption does.
CORRELATION = 0.3
MAX_STEPS = 1 << 18  # that the estimate looks at


def rates_beside(memory: Recording, rates: tuple[float, ...]) -> Floats:
    """By group: the tokens per step of a head with these rates, and memory beside it."""
    k, alone = len(rates), 1 + sum(rates)
    places = memory.step_places(k)
    if not len(places := places[:: len(places) // MAX_STEPS + 1]):
        return np.full_like(memory.num_tokens, alone)
    # Memory's steps, by the part of a draft that it expected to pass.
    expected = memory.confidences_at(places, k).cumprod(axis=1).mean(axis=1)
    bins = np.minimum((expected * NUM_BINS).astype(np.int64), NUM_BINS - 1)
    shares, middles = (
        np.bincount(bins, None, NUM_BINS) / len(bins),
        np.arange(0.5, NUM_BINS) / NUM_BINS,
    )
    odds = (middles / (1 - middles)) ** CORRELATION

    def heads(level: int) -> Floats:
        """What it accepts in each bin. The level that gives its real average is sought."""
        return np.asarray(k / (1 + np.exp(20 - level / 1000) / odds))

    head = heads(
        bisect.bisect(range(40_000), sum(rates), key=lambda at: float(shares @ heads(at)))
    )[bins]
    both = np.where(middles[bins] * k > head, np.minimum(memory.num_right(places), k), head)
    ours, theirs = memory.by_group(places, 1 + both), memory.by_group(places, 1 + head)
    gains = np.divide(ours, theirs, out=np.ones_like(ours), where=theirs > 0)
    return np.asarray(alone * gains)


def checked_rates(rates: tuple[float, ...]) -> tuple[float, ...]:
    if len(rates) > MAX_DRAFT_LEN or any(map(operator.lt, rates, rates[1:])):
        raise StarSDError(
            f"--head-acceptance takes up to {MAX_DRAFT_LEN} rates that never rise. Each is the "
            'part of all drafts that passed a position: vLLM\'s "Per-position acceptance rate".'
        )
    return rates
