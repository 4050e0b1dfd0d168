"""A running estimate of what a draft model's passes cost.

The scheduler, admission, fairness and `starsd:load` all count in *work*. One unit of work is the
time that a pass takes for one more token that has nothing to attend to. A row's work is its tokens,
plus more for its *context*, which is the part of its history that it attends to. A pass takes a
fixed time, plus the time for its rows' work. Note that `Cost` means something else by a row: one
reading of a slot, which several of these rows may share.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from starsd_vllm.cost import Cost

# The work of a pass that nobody waits for may take this many times the pass's fixed time.
SPARE_PASSES = 4
# Each pass moves the estimate this fraction of the way toward its own time.
LEARNING_RATE = 0.1
# A pass counts as at most this many times its estimate, so that one stall cannot make the service
# decline many drafts.
MAX_SURPRISE = 4
# The work for context stays within this factor of what start-up measured. Short histories say
# little about it, and it would otherwise absorb whatever else a pass of many rows costs.
MAX_CONTEXT_DRIFT = 3


class Estimate:
    """A cost that `models.timing` measured, which then follows the times of the real passes."""

    def __init__(self, cost: Cost, max_rows: int, max_tokens: int) -> None:
        """`max_rows` and `max_tokens` are the limits of one pass."""
        self.cost = cost
        self.max_rows = max_rows
        self.max_tokens = max_tokens
        # The work that takes as long as a pass's fixed time.
        self.break_even = max(round(cost.fixed_s / cost.token_s), 2)
        # The usual size of a pass that reads prompts.
        self._prompt_chunk = min(max_tokens, SPARE_PASSES * self.break_even)
        self._context_drift = 1.0  # the work for context, as a multiple of start-up's
        # What each token of context adds to the work of a drafted token, and of a prompt's token.
        self.draft_context_work = self._context_work(1)
        self.read_context_work = self._context_work(self._prompt_chunk)

    @property
    def full_rows(self) -> int:
        """The rows of a full pass that drafts one token in each."""
        return min(self.max_rows, self.max_tokens)

    def pass_s(self, work: float) -> float:
        """The time of one pass with this much work."""
        return float(self.cost.pass_s(work))

    def draft_work(self, context: Any) -> Any:
        """The work of drafting one token. This and the next two methods also take arrays."""
        return 1 + context * self.draft_context_work

    def read_work(self, num_tokens: Any, context: Any) -> Any:
        """The work of reading tokens of a prompt, which on average have this much context."""
        return num_tokens * (1 + context * self.read_context_work)

    def seconds(self, num_passes: Any, draft_work: Any, read_work: Any) -> Any:
        """The time to do `draft_work` in `num_passes` passes, and `read_work` in further ones."""
        num_passes = num_passes + read_work / self._prompt_chunk
        # The sum is one pass with all of the work, and the fixed time of each other pass.
        return self.cost.pass_s(draft_work + read_work) + (num_passes - 1) * self.cost.fixed_s

    def observe(self, num_tokens: int, work: float, seconds: float) -> None:
        """Correct the estimate by a finished pass's time.

        The estimate has two parts: the times for context, and the rest, which is the fixed time and
        a token's time. Each part takes a share of the error by its share of this pass. Within a
        part, the times keep the ratio that start-up measured.
        """
        cost = self.cost
        expected_s = self.pass_s(work)
        ratio = min(max(seconds, 1e-6) / expected_s, MAX_SURPRISE)
        context_share = (work - num_tokens) * cost.token_s / expected_s
        other_share = 1 - context_share
        # Scaling each part by 1 + step * its share is the smallest change that moves the estimate
        # for this pass by LEARNING_RATE of the error.
        step = LEARNING_RATE * (ratio - 1) / (context_share**2 + other_share**2)
        factor = 1 + step * other_share
        # Work is measured in a token's time, so the work for context changes relative to `factor`.
        drift = self._context_drift * (1 + step * context_share) / factor
        drift = min(max(drift, 1 / MAX_CONTEXT_DRIFT), MAX_CONTEXT_DRIFT)
        context_factor = drift / self._context_drift
        self._context_drift = drift
        self.draft_context_work *= context_factor
        self.read_context_work *= context_factor
        self.cost = dataclasses.replace(
            cost,
            fixed_s=cost.fixed_s * factor,
            token_s=cost.token_s * factor,
            context_s=cost.context_s * factor * context_factor,
            pair_s=cost.pair_s * factor * context_factor,
        )

    def _context_work(self, num_tokens: int) -> float:
        """What one token of context adds to the work of each token in a row of this length."""
        added_s = self.cost.pass_s(num_tokens, 1, 1) - self.cost.pass_s(num_tokens)
        return float(added_s / (num_tokens * self.cost.token_s))
