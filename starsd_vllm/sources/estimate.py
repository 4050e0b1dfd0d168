"""What drafting costs. Admission, `starsd:load` and `starsd plan` all count with this."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

# A pass with nothing urgent in it may take this many times its fixed cost for its tokens.
SPARE_PASSES = 4
# Each pass moves the estimate this far toward its own time.
LEARNING_RATE = 0.1
# A pass counts as at most this many times its estimate, so that one stall declines no drafts.
MAX_SURPRISE = 4


@dataclass
class Estimate:
    """A pass takes a fixed time, and a further time for each token. A row drafts one token."""

    fixed_s: float
    token_s: float
    max_rows: int
    max_tokens: int

    @property
    def break_even(self) -> int:
        """The number of tokens that cost as much as the fixed part of a pass."""
        return max(round(self.fixed_s / self.token_s), 2)

    @property
    def full_rows(self) -> int:
        return min(self.max_rows, self.max_tokens)

    def pass_s(self, num_tokens: float) -> float:
        return self.fixed_s + num_tokens * self.token_s

    def seconds(self, num_drafted: Any, num_read: Any, num_passes: Any = None) -> Any:
        """The time to draft so many tokens and to read so many more. Arrays work too.

        The drafts fill their passes, unless `num_passes` says how many they take.
        """
        if num_passes is None:
            num_passes = num_drafted / self.full_rows
        num_chunks = num_read / min(self.max_tokens, SPARE_PASSES * self.break_even)
        return (num_passes + num_chunks) * self.fixed_s + (num_drafted + num_read) * self.token_s

    def observe(self, num_tokens: int, seconds: float) -> None:
        """Follow the machine's speed. The two times keep the ratio that start-up measured."""
        ratio = min(max(seconds, 1e-6) / self.pass_s(num_tokens), MAX_SURPRISE)
        factor = 1 + LEARNING_RATE * (ratio - 1)
        self.fixed_s *= factor
        self.token_s *= factor
