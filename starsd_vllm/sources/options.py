"""Those options of `starsd serve` that a source reads."""

from __future__ import annotations

from dataclasses import dataclass

from starsd_vllm.memory.options import MemoryOptions
from starsd_vllm.models.options import ModelOptions
from starsd_vllm.options import boolean, number, option


@dataclass(frozen=True)
class LearningOptions:
    """The options for training adapters."""

    learn: bool = option(
        False,
        boolean,
        "Use idle time to train an adapter of the draft model on each scope's answers.",
    )
    max_adapters: int = option(
        16,
        number(1, 256, whole=True),
        "With `--learn`, at most this many scopes have an adapter at a time.",
    )


@dataclass(frozen=True)
class SourceOptions(LearningOptions, MemoryOptions, ModelOptions):
    """All that a source reads: the options of its base classes, and those for scheduling."""

    max_num_seqs: int | None = option(
        None,
        number(1, 4096, whole=True),
        "The most rows in one forward pass of the draft model. A row is one guess of one "
        "session, or a piece of its prompt.",
        shown_default="64 on a CPU, 1024 on a GPU",
    )
    max_num_batched_tokens: int | None = option(
        None,
        number(1, 65536, whole=True),
        "The most tokens in one forward pass of the draft model.",
        shown_default="128 on a CPU, 2048 on a GPU",
    )
    lookahead: bool = option(
        True,
        boolean,
        "While a target verifies a draft, use spare time to prepare the drafts that may "
        "follow it, so that the engine need not wait for them.",
    )
