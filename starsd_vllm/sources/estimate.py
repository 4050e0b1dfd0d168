"""What drafting costs now. The scheduler, admission, fairness and `starsd:load` count with this.

They count in *work*. Its unit is the time of one token that has no history to attend to. A row's
work is its tokens, and more for its *context*, which is the part of its history that it reads.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from starsd_vllm.cost import Cost

# A pass with nothing urgent in it may take this many times its fixed cost for its work.
SPARE_PASSES = 4
# Each pass moves the estimate this far toward its own time.
LEARNING_RATE = 0.1
# A pass counts as at most this many times its estimate, so that one stall declines no drafts.
MAX_SURPRISE = 4
# The work for context stays within this factor of start-up's. Short histories say little about
# it, and it would otherwise take the blame for whatever else a pass of many rows costs.
MAX_CONTEXT_DRIFT = 3


class Estimate:
    """A cost that `models.timing` measured, which then follows the times of the real passes."""

    def __init__(self, cost: Cost, max_rows: int, max_tokens: int) -> None:
        self.cost = cost
        self.max_rows = max_rows
        self.max_tokens = max_tokens
        # The work that is as much as the fixed part of a pass.
        self.break_even = max(round(cost.fixed_s / cost.token_s), 2)
        self._chunk = min(max_tokens, SPARE_PASSES * self.break_even)
        self._context_drift = 1.0
        # What each token of context adds to the work of a drafted token, and of a prompt's token.
        self.draft_context_work = self._context_work(1)
        self.read_context_work = self._context_work(self._chunk)

    @property
    def full_rows(self) -> int:
        return min(self.max_rows, self.max_tokens)

    def pass_s(self, work: float) -> float:
        return float(self.cost.pass_s(work))

    def draft_work(self, context: Any) -> Any:
        """The work of drafting one token. Arrays work too, here and in the next two."""
        return 1 + context * self.draft_context_work

    def read_work(self, num_tokens: Any, context: Any) -> Any:
        """The work of reading so many tokens in chunks. They follow `context` others on average."""
        return num_tokens * (1 + context * self.read_context_work)

    def seconds(self, num_passes: Any, draft_work: Any, read_work: Any) -> Any:
        """The time of drafts that take so many passes, and of reading in passes of its own."""
        num_passes = num_passes + read_work / self._chunk
        # All passes but one add only their fixed time.
        return self.cost.pass_s(draft_work + read_work) + (num_passes - 1) * self.cost.fixed_s

    def observe(self, num_tokens: int, work: float, seconds: float) -> None:
        """Follow the machine's speed.

        The times for context take their part of the error, by their part of the pass. The fixed
        time and a token's take the rest, and keep the ratio that start-up measured.
        """
        cost = self.cost
        expected_s = self.pass_s(work)
        ratio = min(max(seconds, 1e-6) / expected_s, MAX_SURPRISE)
        context_share = (work - num_tokens) * cost.token_s / expected_s
        other_share = 1 - context_share
        # This is the smallest change of the two that moves this pass's estimate far enough.
        step = LEARNING_RATE * (ratio - 1) / (context_share**2 + other_share**2)
        factor = 1 + step * other_share
        drift = self._context_drift * (1 + step * context_share) / factor
        drift = min(max(drift, 1 / MAX_CONTEXT_DRIFT), MAX_CONTEXT_DRIFT)
        change = drift / self._context_drift
        self._context_drift = drift
        self.draft_context_work *= change
        self.read_context_work *= change
        self.cost = dataclasses.replace(
            cost,
            fixed_s=cost.fixed_s * factor,
            token_s=cost.token_s * factor,
            context_s=cost.context_s * factor * change,
            pair_s=cost.pair_s * factor * change,
        )

    def _context_work(self, num_tokens: int) -> float:
        """What one token of context adds to the work of each token in a row of this length."""
        added_s = self.cost.pass_s(num_tokens, 1, 1) - self.cost.pass_s(num_tokens)
        return float(added_s / (num_tokens * self.cost.token_s))
