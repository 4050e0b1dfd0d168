"""The options of `starsd serve` that its memory takes."""

from __future__ import annotations

from dataclasses import dataclass

from starsd_vllm.options import amount, boolean, duration, option, text


@dataclass(frozen=True)
class MemoryOptions:
    memory_only: bool = option(
        False, boolean, "Serve with no draft model, to engines of any tokenizers that name a scope."
    )
    memory_tokens: int = option(
        16 << 20,
        amount(1, 256 << 20),
        "The most tokens of answers that are kept, in all scopes.",
        shown_default="16M",
    )
    memory_max_age: float | None = option(
        None, duration, "Erase answers that are older than this, such as `12h` or `7d`."
    )
    state_dir: str | None = option(
        None, text, "A folder that keeps memory and adapters across restarts. One for each replica."
    )
    trim_state: bool = option(
        False,
        boolean,
        "If the saved answers do not fit in `--memory-tokens`, erase the oldest of them. "
        "Without it, the service does not start.",
    )
