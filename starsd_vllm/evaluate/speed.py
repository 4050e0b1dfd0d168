"""Turns a replay's steps into time, and compares two contenders' times."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from starsd_vllm.evaluate import adaptive
from starsd_vllm.evaluate.capacity import batched
from starsd_vllm.evaluate.capacity.deployment import Deployment
from starsd_vllm.evaluate.costs import ENGINES_PER_REPLICA, ROUND_TRIP_MS, Load
from starsd_vllm.evaluate.options import EvalOptions
from starsd_vllm.evaluate.recording import RECORDED_K, Floats, Recording

FIXED_KS = (1, 2, 3, 4, 5, 6, 8, 12, 16)
NUM_RESAMPLES, MIN_GROUPS = 1000, 5
# Adaptive verification needs more of an engine, so it is chosen only for more than this.
MIN_ADAPTIVE_GAIN = 1.005
ADAPTIVE_KS = (2, 4, RECORDED_K)


class Speed(NamedTuple):
    """How fast one contender is at one load."""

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
    ks = list(filter(load.allows, FIXED_KS))
    fixed = [at_fixed_k(recording.num_tokens, recording.num_steps(k), load, k) for k in ks]
    if load.is_hybrid:
        adaptive_ks = sorted({min(k, max(ks)) for k in adaptive_ks})
    return fixed + [adapting(recording, load, k) for k in adaptive_ks if len(recording.ends)]


def fastest(speeds: Iterable[Speed]) -> Speed:
    return max(speeds, key=lambda each: each.over_plain / MIN_ADAPTIVE_GAIN**each.is_adaptive)


def best(recording: Recording, load: Load, *, may_adapt: bool) -> Speed:
    """Drafting longer is free, so an adaptive budget decides how far it pays."""
    return fastest(at_each_k(recording, load, [RECORDED_K] * may_adapt))


def interval(ours: Speed, rival: Speed) -> tuple[float, float] | None:
    """Where 95% of the resampled logs put our tokens a second over the rival's."""
    pairs = np.array([rival.ms, ours.ms])[:, ours.ms > 0]
    if (count := pairs.shape[1]) < MIN_GROUPS:
        return None
    drawn = np.random.default_rng(0).integers(count, size=(NUM_RESAMPLES, count))
    theirs, own = pairs[:, drawn].sum(2)
    low, high = np.percentile(theirs / own, [2.5, 97.5])
    return float(low), float(high)


class Served(NamedTuple):
    """The speed of engines that share a draft model. It counts as `starsd plan` does."""

    with_model: Recording  # in which every step has the model's whole draft
    own: Recording  # of the same engines without it
    options: EvalOptions
    num_engines: int
    prompt_ratio: float

    def best(self, load: Load, *, may_adapt: bool) -> Speed:
        ks = ADAPTIVE_KS * may_adapt
        full, own = (at_each_k(each, load, ks) for each in (self.with_model, self.own))
        if not len(self.own.ends):
            return own[0]
        pairs = zip(full, own, strict=True)
        return fastest(each for pair in pairs for each in self._at_each_pace(load, *pair))

    def _at_each_pace(self, load: Load, full: Speed, own: Speed) -> Iterator[Speed]:
        options, num_tokens = self.options, self.own.num_tokens
        deployment = Deployment(
            k=full.k,
            tokens_per_step=num_tokens.sum() / full.num_steps.sum(),
            ngram_tokens_per_step=num_tokens.sum() / own.num_steps.sum(),
            pass_s=max(options.pass_ms + options.row_ms, 2e-6) / 1000,
            row_s=max(options.row_ms, 1e-6) / 1000,
            verify_s=full.ms.sum() / full.num_steps.sum() / 1000,
            link_s=(ROUND_TRIP_MS + options.link_ms) / 1000,
            concurrency=load.batch_size,
            prompt_ratio=self.prompt_ratio,
            prompt_s_per_token=load.token_ms / 1000,
        )
        for share, wait_s in batched.paces(deployment, min(self.num_engines, ENGINES_PER_REPLICA)):
            num_steps = _mixed(full.num_steps, own.num_steps, share)
            ms = _mixed(full.ms, own.ms, share) + num_steps * 1000 * wait_s
            yield speed_of(num_tokens, num_steps, ms, load, full.k, full.is_adaptive)


def _mixed(first: Floats, second: Floats, share: float) -> Floats:
    """What a text takes, if this share of that goes at the first's rate."""
    weights = share * second + (1 - share) * first
    return np.asarray(first * second / np.where(weights > 0, weights, 1))
