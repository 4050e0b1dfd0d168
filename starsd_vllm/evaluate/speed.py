"""A model of vLLM's adaptive verification, which gives each request's draft a length of its own.

tests/engine/test_overlap.py checks `lengths` against vLLM's budget code and its kernel.

Turns a replay's steps into time, and compares two contenders' times.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from starsd_vllm.drafting.mixer import for_budget
from starsd_vllm.evaluate.engine_model import EngineModel, Workload
from starsd_vllm.evaluate.replay import RECORDED_K, Floats, Ints, Recording

# The requests that are simulated at once, in as many engines as that takes.
NUM_LANES = 1024


def adaptive_lengths(stale: Floats, fresh: Floats, engine: EngineModel) -> Ints:
    """How much of each draft is verified. The confidences are [engines, requests, k].

    The previous step's set an engine's budget, and this step's only divide it.
    """
    num_engines, batch_size, k = fresh.shape
    chances = np.sort(stale.cumprod(axis=2, dtype=np.float64).reshape(num_engines, -1))[:, ::-1]
    expected = batch_size + np.pad(chances.cumsum(axis=1), ((0, 0), (1, 0)))
    budgets = (expected / engine.step_ms(np.arange(batch_size * k + 1))).argmax(axis=1)
    chances = fresh.cumprod(axis=2).reshape(num_engines, -1)
    ranked = np.sort(chances)[:, ::-1]
    least = np.take_along_axis(ranked, np.maximum(budgets - 1, 0)[:, None], axis=1)
    above = chances > least
    tied = chances == least
    taken = above | tied & (tied.cumsum(axis=1) <= (budgets - above.sum(axis=1))[:, None])
    return np.asarray(taken.reshape(fresh.shape).sum(axis=2))


def simulate_adaptive(recording: Recording, engine: EngineModel, k: int) -> tuple[Floats, Floats]:
    """The steps that each group of conversations takes, and the target's time in them.

    The answers are dealt out to full batches. A request that has done its share goes on with
    another's, uncounted, so that its batch stays full.
    """
    shape = max(1, NUM_LANES // engine.batch_size), engine.batch_size, k
    count = shape[0] * shape[1]
    total = recording.ends[-1]
    runs = np.linspace(0, len(recording.run_ends), count + 1).astype(np.int64)
    bounds = np.append(0, recording.run_ends)[runs]
    lanes = np.random.default_rng(0).permutation(count)
    places = bounds[lanes]
    ends = bounds[lanes + 1]
    is_start = np.zeros(total, np.bool_)
    is_start[recording.answer_starts()] = True
    before = recording.drafts_at((places - 1) % total)
    stale = _told(recording, np.append(0, recording.ends)[before], k)
    num_steps, ms = np.zeros((2, len(recording.num_tokens)))
    while (counts := places < ends).any():
        here = places % total
        fresh = _told(recording, here, k)
        stale[is_start[here]] = 1  # as vLLM has it for a new request
        verified = adaptive_lengths(stale.reshape(shape), fresh.reshape(shape), engine)
        step_ms = np.repeat(engine.step_ms(verified.sum(axis=1)), engine.batch_size)
        num_steps += recording.by_group(here, counts)
        ms += recording.by_group(here, counts * step_ms)
        places += np.minimum(verified.ravel(), recording.num_right(here)) + 1
        stale = fresh
    return num_steps, ms


def _told(recording: Recording, places: Ints, k: int) -> Floats:
    confidences = recording.confidences_at(places, k)
    return for_budget(confidences) if recording.is_ours else confidences


FIXED_KS = (1, 2, 3, 4, 5, 6, 8, 12, 16)
NUM_RESAMPLES = 1000
MIN_GROUPS = 5
# Adaptive verification needs more of an engine, so it is chosen only for more than this.
MIN_ADAPTIVE_GAIN = 1.005


class Speed(NamedTuple):
    """How long one contender takes at one load. Arrays are by group of conversations."""

    engine: EngineModel  # at this k
    k: int
    num_steps: Floats
    ms: Floats  # the time that its requests spend in steps
    is_adaptive: bool = False
    head_tokens: int | None = None
    num_replicas: int = 0  # of a service with a draft model
    service_share: float = 0.0  # their GPUs, for each of the engines'

    def with_prompts_of(self, workload: Workload) -> Speed:
        """The same steps behind another router, whose engines' prefix caches hit elsewhere."""
        return self._replace(engine=replace(self.engine, workload=workload))

    @property
    def decoding_ms(self) -> Floats:
        """An engine's time in steps, which all the requests of a batch share."""
        return self.ms / self.engine.batch_size

    @property
    def engine_ms(self) -> Floats:
        """An engine's whole time, with the prompts."""
        return self.decoding_ms + self.engine.workload.prompt_tokens * self.engine.prompt_token_ms

    @property
    def gpu_ms(self) -> Floats:
        """The time of all GPUs, the service's included."""
        return self.engine_ms * self.engine.num_gpus * (1 + self.service_share)


def at_fixed_k(
    num_steps: Floats, engine: EngineModel, k: int, head_tokens: int | None = None
) -> Speed:
    """A position without a draft costs as much as any other, as in vLLM from 0.34 on."""
    engine = engine.at(k, head_tokens)
    ms = num_steps * engine.step_ms(engine.batch_size * k)
    return Speed(engine, k, num_steps, ms, head_tokens=head_tokens)


def adapting(recording: Recording, engine: EngineModel, k: int) -> Speed:
    engine = engine.at(k)
    num_steps, ms = simulate_adaptive(recording, engine, k)
    return Speed(engine, k, num_steps, ms, is_adaptive=True)


def at_each_k(recording: Recording, engine: EngineModel, adaptive_ks: Iterable[int]) -> list[Speed]:
    ks = list(filter(engine.allows, FIXED_KS))
    fixed = [at_fixed_k(recording.num_steps(k), engine, k) for k in ks]
    if engine.is_hybrid:
        adaptive_ks = sorted({min(k, max(ks)) for k in adaptive_ks})
    return fixed + [adapting(recording, engine, k) for k in adaptive_ks if len(recording.ends)]


def score(speed: Speed) -> float:
    """Of two ways to run one contender, the one with less is better."""
    return float(speed.gpu_ms.sum() * MIN_ADAPTIVE_GAIN**speed.is_adaptive)


def fastest(speeds: Iterable[Speed]) -> Speed:
    return min(speeds, key=score)


def best(recording: Recording, engine: EngineModel, *, may_adapt: bool) -> Speed:
    """Where drafting longer is free, an adaptive budget alone decides how far it pays."""
    adaptive_ks = [k for k in FIXED_KS if k <= RECORDED_K] if engine.drafter else [RECORDED_K]
    return fastest(at_each_k(recording, engine, adaptive_ks if may_adapt else ()))


def ratio(ours_ms: Floats, rivals_ms: Floats) -> float:
    """How many times as fast as the rival we are."""
    return float(rivals_ms.sum() / ours_ms.sum()) if ours_ms.any() else 1.0


def interval(ours: Speed, rival: Speed) -> tuple[float, float] | None:
    """Where 95% of the resampled logs put our tokens a second for each GPU, over the rival's."""
    pairs = np.array([rival.gpu_ms, ours.gpu_ms])[:, ours.gpu_ms > 0]
    count = pairs.shape[1]
    if count < MIN_GROUPS:
        return None
    drawn = np.random.default_rng(0).integers(count, size=(NUM_RESAMPLES, count))
    theirs, own = pairs[:, drawn].sum(2)
    low, high = np.percentile(theirs / own, [2.5, 97.5])
    return float(low), float(high)
