"""Turns a replay's steps into time, and compares two contenders' times."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from starsd_vllm.evaluate import adaptive
from starsd_vllm.evaluate.costs import Drafting, Load
from starsd_vllm.evaluate.recording import RECORDED_K, Floats, Recording

FIXED_KS = (1, 2, 3, 4, 5, 6, 8, 12, 16)
NUM_RESAMPLES, MIN_GROUPS = 1000, 5
# Adaptive verification needs more of an engine, so it is chosen only for more than this.
MIN_ADAPTIVE_GAIN = 1.005


class Speed(NamedTuple):
    """Of a contender, at one load."""

    k: int
    is_adaptive: bool
    ms: Floats  # by group: the time that its requests spend in steps
    over_plain: float  # in tokens a second
    head_tokens: int | None = None


def speed_of(
    num_tokens: Floats, ms: Floats, load: Load, k: int, *, is_adaptive: bool = False
) -> Speed:
    over_plain = num_tokens.sum() * load.verify_ms(0) / ms.sum() if ms.any() else 1.0
    return Speed(k, is_adaptive, ms, float(over_plain))


def at_fixed_k(
    num_tokens: Floats, num_steps: Floats, load: Load, drafting: Drafting, k: int
) -> Speed:
    """A place without a draft costs as much as any other, as in vLLM from 0.34 on."""
    verify_ms = num_steps * load.verify_ms(load.batch_size * k)
    return speed_of(
        num_tokens, verify_ms + _waits(num_tokens, num_steps, load, drafting, k), load, k
    )


def adapting(recording: Recording, load: Load, drafting: Drafting, k: int) -> Speed:
    num_steps, ms = adaptive.simulate(recording, load, k)
    ms += _waits(recording.num_tokens, num_steps, load, drafting, k)
    return speed_of(recording.num_tokens, ms, load, k, is_adaptive=True)


def best(recording: Recording, load: Load, drafting: Drafting, *, may_adapt: bool) -> Speed:
    speeds = _speeds(recording, load, drafting, may_adapt and len(recording.ends) > 0)
    return max(speeds, key=lambda each: each.over_plain / MIN_ADAPTIVE_GAIN**each.is_adaptive)


def interval(ours: Speed, rival: Speed) -> tuple[float, float] | None:
    """Of the ratio of their tokens a second: where 95% of the resampled logs put it."""
    pairs = np.array([rival.ms, ours.ms])[:, ours.ms > 0]
    if (count := pairs.shape[1]) < MIN_GROUPS:
        return None
    theirs, own = pairs[
        :, np.random.default_rng(0).integers(count, size=(NUM_RESAMPLES, count))
    ].sum(2)
    low, high = np.percentile(theirs / own, [2.5, 97.5])
    return float(low), float(high)


def _speeds(recording: Recording, load: Load, drafting: Drafting, adapts: bool) -> Iterator[Speed]:
    num_tokens = recording.num_tokens
    for k in FIXED_KS:
        yield at_fixed_k(num_tokens, recording.num_steps(k), load, drafting, k)
    # Where drafting longer is free, the budget decides how far it pays.
    for k in ([2, 4, RECORDED_K] if drafting.per_place else [RECORDED_K]) * adapts:
        yield adapting(recording, load, drafting, k)


def _waits(num_tokens: Floats, num_steps: Floats, load: Load, drafting: Drafting, k: int) -> Floats:
    reading_ms = num_tokens * load.batch_size * drafting.per_committed  # which holds up the batch
    return num_steps * drafting.ms(load.batch_size, k) + reading_ms
