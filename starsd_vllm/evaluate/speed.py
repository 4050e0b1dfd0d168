"""Turns a contender's steps into time, finds its best k, and compares two contenders.

At a fixed k every step takes the same time, so a recording's count of steps is enough. Under vLLM's
*adaptive verification*, each draft is cut to a length of its own. That length depends on the
draft's confidences and on those of the whole batch, so `simulate_adaptive` runs the recording
through batches step by step.

tests/engine/test_overlap.py checks `adaptive_lengths` against vLLM's budget code and its kernel.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from starsd_vllm.drafting.mixer import for_budget
from starsd_vllm.evaluate.engine_model import EngineModel, Workload
from starsd_vllm.evaluate.replay import RECORDED_K, Floats, Ints, Recording

# The values of k that are tried for each contender.
FIXED_KS = (1, 2, 3, 4, 5, 6, 8, 12, 16)
# Adaptive verification asks more of an engine, so it is chosen only if it gains more than this.
MIN_ADAPTIVE_GAIN = 1.005
# `simulate_adaptive` runs about this many requests at once, in as many engines as that takes.
NUM_LANES = 1024
# An interval comes from this many resamplings, and needs at least MIN_GROUPS to draw from.
NUM_RESAMPLES = 1000
MIN_GROUPS = 5


class Speed(NamedTuple):
    """How long one contender takes for the counted answers, at one load and with one setting.

    Each array has an entry for each group of conversations.
    """

    engine: EngineModel  # at this k
    k: int
    num_steps: Floats  # summed over the requests
    ms: Floats  # the time that the requests spend in steps, summed over the requests
    is_adaptive: bool = False
    head_tokens: int | None = None
    num_replicas: int = 0  # of a service with a draft model
    service_share: float = 0.0  # the replicas' GPUs, divided by the engines' GPUs

    def with_prompts_of(self, workload: Workload) -> Speed:
        """The same steps in another fleet, whose engines' prefix caches have other hits."""
        return self._replace(engine=replace(self.engine, workload=workload))

    @property
    def decoding_ms(self) -> Floats:
        """The engines' time in steps. All the requests of a batch share each step."""
        return self.ms / self.engine.batch_size

    @property
    def engine_ms(self) -> Floats:
        """The engines' whole time, with prefill."""
        return self.decoding_ms + self.engine.workload.prompt_tokens * self.engine.prompt_token_ms

    @property
    def gpu_ms(self) -> Floats:
        """The time of all GPUs, the service's included. The verdict goes by this."""
        return self.engine_ms * self.engine.num_gpus * (1 + self.service_share)


def best(recording: Recording, engine: EngineModel, *, may_adapt: bool) -> Speed:
    """The contender's speed at its best k, with adaptive verification if that is allowed."""
    if not may_adapt:
        adaptive_ks = []
    elif engine.drafter:  # Each token of a draft costs a pass, even if it is not verified.
        adaptive_ks = [k for k in FIXED_KS if k <= RECORDED_K]
    else:  # A long draft is free, so the budget alone decides how much of it pays.
        adaptive_ks = [RECORDED_K]
    return fastest(at_each_k(recording, engine, adaptive_ks))


def at_each_k(recording: Recording, engine: EngineModel, adaptive_ks: Iterable[int]) -> list[Speed]:
    """The speeds at each fixed k that the engine allows, and then at each of `adaptive_ks`."""
    fixed_ks = list(filter(engine.allows, FIXED_KS))
    speeds = [at_fixed_k(recording.num_steps(k), engine, k) for k in fixed_ks]
    if engine.is_hybrid:
        adaptive_ks = sorted({min(k, max(fixed_ks)) for k in adaptive_ks})
    if len(recording.ends):
        speeds += [adapting(recording, engine, k) for k in adaptive_ks]
    return speeds


def at_fixed_k(
    num_steps: Floats, engine: EngineModel, k: int, head_tokens: int | None = None
) -> Speed:
    """The speed if every step verifies k positions for each request.

    A position without a draft token costs as much as any other, as in vLLM from 0.34 on.
    """
    engine = engine.at(k, head_tokens)
    ms = num_steps * engine.step_ms(engine.batch_size * k)
    return Speed(engine, k, num_steps, ms, head_tokens=head_tokens)


def adapting(recording: Recording, engine: EngineModel, k: int) -> Speed:
    """The speed under adaptive verification, with drafts of up to k tokens."""
    engine = engine.at(k)
    num_steps, ms = simulate_adaptive(recording, engine, k)
    return Speed(engine, k, num_steps, ms, is_adaptive=True)


def simulate_adaptive(recording: Recording, engine: EngineModel, k: int) -> tuple[Floats, Floats]:
    """Return each group's steps under adaptive verification, and its time in them in ms.

    A *lane* is one slot of one engine's batch. The recording's runs are cut into one stretch for
    each lane, and the stretches are shuffled over the lanes. A lane that has finished its stretch
    goes on into the next one, uncounted, so that its batch stays full.
    """
    num_engines = max(1, NUM_LANES // engine.batch_size)
    num_lanes = num_engines * engine.batch_size
    shape = num_engines, engine.batch_size, k
    num_positions = recording.ends[-1]

    first_runs = np.linspace(0, len(recording.run_ends), num_lanes + 1).astype(np.int64)
    stretch_bounds = np.append(0, recording.run_ends)[first_runs]
    stretches = np.random.default_rng(0).permutation(num_lanes)
    positions = stretch_bounds[stretches]  # [lanes]
    ends = stretch_bounds[stretches + 1]  # [lanes]
    is_answer_start = np.zeros(num_positions, np.bool_)
    is_answer_start[recording.answer_starts()] = True

    # A lane's first budget comes from the draft that was recorded just before its stretch.
    previous_drafts = recording.drafts_at((positions - 1) % num_positions)
    draft_starts = np.append(0, recording.ends)
    stale = _reported_confidences(recording, draft_starts[previous_drafts], k)

    num_steps = np.zeros(len(recording.num_tokens))
    ms = np.zeros(len(recording.num_tokens))
    while (is_counted := positions < ends).any():
        wrapped = positions % num_positions
        fresh = _reported_confidences(recording, wrapped, k)
        stale[is_answer_start[wrapped]] = 1  # vLLM starts a new request with confidences of 1.
        num_verified = adaptive_lengths(stale.reshape(shape), fresh.reshape(shape), engine)
        step_ms = np.repeat(engine.step_ms(num_verified.sum(axis=1)), engine.batch_size)
        num_steps += recording.by_group(wrapped, is_counted)
        ms += recording.by_group(wrapped, is_counted * step_ms)
        positions += np.minimum(num_verified.ravel(), recording.num_right(wrapped)) + 1
        stale = fresh
    return num_steps, ms


def adaptive_lengths(stale: Floats, fresh: Floats, engine: EngineModel) -> Ints:
    """[engines, requests]: how many tokens of each draft vLLM's adaptive verification verifies.

    `stale` has the previous step's confidences, and `fresh` has this step's. Both are
    [engines, requests, k]. A token's chance of acceptance is the product of the confidences up to
    it. The stale chances set each engine's budget of tokens, and the fresh ones only divide that
    budget among its requests.
    """
    num_engines, batch_size, k = fresh.shape

    # The budget is the number of draft tokens that gives the most expected tokens for the time.
    stale_chances = stale.cumprod(axis=2, dtype=np.float64).reshape(num_engines, -1)
    best_first = np.sort(stale_chances)[:, ::-1]
    expected_tokens = batch_size + np.pad(best_first.cumsum(axis=1), ((0, 0), (1, 0)))
    budgets = (expected_tokens / engine.step_ms(np.arange(batch_size * k + 1))).argmax(axis=1)

    # The likeliest tokens get the budget. Of those that tie at the threshold, the first ones do.
    chances = fresh.cumprod(axis=2).reshape(num_engines, -1)
    ranked = np.sort(chances)[:, ::-1]
    thresholds = np.take_along_axis(ranked, np.maximum(budgets - 1, 0)[:, None], axis=1)
    is_above = chances > thresholds
    is_tied = chances == thresholds
    left_for_ties = budgets - is_above.sum(axis=1)
    is_verified = is_above | (is_tied & (is_tied.cumsum(axis=1) <= left_for_ties[:, None]))
    return np.asarray(is_verified.reshape(fresh.shape).sum(axis=2))


def _reported_confidences(recording: Recording, positions: Ints, k: int) -> Floats:
    """[positions, k]: what the contender tells adaptive verification of a draft from there."""
    confidences = recording.confidences_at(positions, k)
    return for_budget(confidences) if recording.is_ours else confidences


def score(speed: Speed) -> float:
    """Rank the ways to run one contender. The lowest score is the best."""
    handicap = MIN_ADAPTIVE_GAIN if speed.is_adaptive else 1.0
    return float(speed.gpu_ms.sum() * handicap)


def fastest(speeds: Iterable[Speed]) -> Speed:
    return min(speeds, key=score)


def ratio(ours_ms: Floats, rivals_ms: Floats) -> float:
    """How many times as fast as the rival we are."""
    return float(rivals_ms.sum() / ours_ms.sum()) if ours_ms.any() else 1.0


def interval(ours: Speed, rival: Speed) -> tuple[float, float] | None:
    """The 95% bootstrap interval of our tokens a second for each GPU, over the rival's.

    The groups of conversations are resampled. With too few groups, there is no interval.
    """
    gpu_ms = np.array([rival.gpu_ms, ours.gpu_ms])[:, ours.gpu_ms > 0]  # [2, groups]
    num_groups = gpu_ms.shape[1]
    if num_groups < MIN_GROUPS:
        return None
    drawn = np.random.default_rng(0).integers(num_groups, size=(NUM_RESAMPLES, num_groups))
    rivals_ms, ours_ms = gpu_ms[:, drawn].sum(axis=2)
    low, high = np.percentile(rivals_ms / ours_ms, [2.5, 97.5])
    return float(low), float(high)
