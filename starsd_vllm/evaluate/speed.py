"""Turns a replay's steps into time, and compares two contenders' times."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from starsd_vllm.evaluate import adaptive
from starsd_vllm.evaluate.costs import Load
from starsd_vllm.evaluate.recording import RECORDED_K, Floats, Recording

FIXED_KS = (1, 2, 3, 4, 5, 6, 8, 12, 16)
NUM_RESAMPLES, MIN_GROUPS = 1000, 5
# Adaptive verification needs more of an engine, so it is chosen only for more than this.
MIN_ADAPTIVE_GAIN = 1.005


class Speed(NamedTuple):
    """Of a contender, at one load."""

    k: int
    is_adaptive: bool
    num_steps: Floats  # by group
    ms: Floats  # by group: the time that its requests spend in steps
    over_plain: float  # in tokens a second
    head_tokens: int | None = None


def speed_of(
    num_tokens: Floats, num_steps: Floats, ms: Floats, load: Load, k: int, is_adaptive: bool
) -> Speed:
    over_plain = num_tokens.sum() * load.verify_ms(0) / ms.sum() if ms.any() else 1.0
    return Speed(k, is_adaptive, num_steps, ms, float(over_plain))


def at_fixed_k(
    num_tokens: Floats, num_steps: Floats, load: Load, k: int, drafting_ms: float = 0
) -> Speed:
    """A place without a draft costs as much as any other, as in vLLM from 0.34 on."""
    ms = num_steps * (load.verify_ms(load.batch_size * k) + drafting_ms)
    return speed_of(num_tokens, num_steps, ms, load, k, is_adaptive=False)


def adapting(recording: Recording, load: Load, k: int) -> Speed:
    found = adaptive.simulate(recording, load, k)
    return speed_of(recording.num_tokens, *found, load, k, is_adaptive=True)


def at_each_k(recording: Recording, load: Load, adaptive_ks: Iterable[int]) -> list[Speed]:
    fixed = [at_fixed_k(recording.num_tokens, recording.num_steps(k), load, k) for k in FIXED_KS]
    return fixed + [adapting(recording, load, k) for k in adaptive_ks if len(recording.ends)]


def fastest(speeds: Iterable[Speed]) -> Speed:
    return max(speeds, key=lambda each: each.over_plain / MIN_ADAPTIVE_GAIN**each.is_adaptive)


def best(recording: Recording, load: Load, *, may_adapt: bool) -> Speed:
    """Drafting longer is free, so an adaptive budget decides how far it pays."""
    return fastest(at_each_k(recording, load, [RECORDED_K] * may_adapt))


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
