"""The options of `starsd serve` that its source takes."""

from __future__ import annotations

from dataclasses import dataclass

from starsd_vllm.memory.options import MemoryOptions
from starsd_vllm.models.options import ModelOptions
from starsd_vllm.options import boolean, number, option


@dataclass(frozen=True)
class LearningOptions:
    learn: bool = option(
        False, boolean, "Fit an adapter of the draft model to each scope's answers, in idle time."
    )
    max_adapters: int = option(
        16, number(1, 256, whole=True), "Under `--learn`, the most scopes that have an adapter."
    )


@dataclass(frozen=True)
class SourceOptions(LearningOptions, MemoryOptions, ModelOptions):
    max_num_seqs: int | None = option(
        None,
        number(1, 4096, whole=True),
        "The most rows in a pass.",
        shown_default="64 on a CPU, 1024 on a GPU",
    )
    max_num_batched_tokens: int | None = option(
        None,
        number(1, 65536, whole=True),
        "The most tokens in a pass.",
        shown_default="128 on a CPU, 2048 on a GPU",
    )
    lookahead: bool = option(
        True, boolean, "Draft the next round with spare capacity while a target verifies."
    )
