"""The options of `starsd serve` that learning takes."""

from __future__ import annotations

from dataclasses import dataclass

from starsd_vllm.options import boolean, number, option


@dataclass(frozen=True)
class LearningOptions:
    learn: bool = option(
        False, boolean, "Fit an adapter of the draft model to each scope's answers, in idle time."
    )
    max_adapters: int = option(
        16, number(1, 256, whole=True), "Under `--learn`, the most scopes that have an adapter."
    )
