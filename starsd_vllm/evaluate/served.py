"""The speed of engines that share a draft model. It counts as `starsd plan` does."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from starsd_vllm.evaluate import speed
from starsd_vllm.evaluate.capacity import batched
from starsd_vllm.evaluate.capacity.deployment import Deployment
from starsd_vllm.evaluate.costs import ENGINES_PER_REPLICA, ROUND_TRIP_MS, Load
from starsd_vllm.evaluate.options import EvalOptions
from starsd_vllm.evaluate.recording import RECORDED_K, Floats, Recording
from starsd_vllm.evaluate.speed import Speed

ADAPTIVE_KS = (2, 4, RECORDED_K)


class Served(NamedTuple):
    with_model: Recording  # in which every step has the model's whole draft
    own: Recording  # of the same engines without it
    options: EvalOptions
    num_engines: int
    prompt_ratio: float

    def best(self, load: Load, *, may_adapt: bool) -> Speed:
        ks = ADAPTIVE_KS * may_adapt
        full, own = (speed.at_each_k(each, load, ks) for each in (self.with_model, self.own))
        if not len(self.own.ends):
            return own[0]
        pairs = zip(full, own, strict=True)
        return speed.fastest(each for pair in pairs for each in self._at_each_pace(load, *pair))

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
            yield speed.speed_of(num_tokens, num_steps, ms, load, full.k, full.is_adaptive)


def _mixed(first: Floats, second: Floats, share: float) -> Floats:
    """What a text takes, if this share of that goes at the first's rate."""
    weights = share * second + (1 - share) * first
    return np.asarray(first * second / np.where(weights > 0, weights, 1))
