"""Turns a replay's steps into time, and compares two contenders' times."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from starsd_vllm.evaluate import adaptive
from starsd_vllm.evaluate.engine_model import EngineModel
from starsd_vllm.evaluate.recording import RECORDED_K, Floats, Recording
from starsd_vllm.evaluate.workload import Workload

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
    num_steps, ms = adaptive.simulate(recording, engine, k)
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
