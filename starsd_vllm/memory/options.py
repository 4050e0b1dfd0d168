"""The options of `starsd serve` that concern shared answers and the state folder."""

from __future__ import annotations

from dataclasses import dataclass

from starsd_vllm.options import amount, boolean, duration, option, text


@dataclass(frozen=True)
class MemoryOptions:
    memory_only: bool = option(
        False,
        boolean,
        "Run without a draft model, and only pass shared answers between engines. Each engine must "
        "name a scope, and may have any tokenizer.",
    )
    memory_tokens: int = option(
        16 << 20,
        amount(1, 256 << 20),
        "The most tokens of shared answers that the replica holds, in all scopes together.",
        shown_default="16M",
    )
    memory_max_age: float | None = option(
        None, duration, "Erase answers that are older than this, such as `12h` or `7d`."
    )
    state_dir: str | None = option(
        None,
        text,
        "A folder in which shared answers and adapters are saved, so that they survive a restart. "
        "Each replica needs a folder of its own.",
    )
    trim_state: bool = option(
        False,
        boolean,
        "If the saved answers do not fit in `--memory-tokens`, erase the oldest of them. Without "
        "this flag, the service refuses to start in that case.",
    )
