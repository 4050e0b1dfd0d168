"""Shares one draft model's time among engines, and admits the drafts that can be ready in time.

`Fairness` measures what the engines ask for, which gives the service's load. It also maintains each
engine's weight and recent usage, by which the source orders its rows.

`Deadlines` handles the drafts that an engine waits for. A wait stalls the engine's whole batch, so
a draft that would come too late is declined at once. The forecast takes the cheapest drafts first,
and allows for the shares of the other engines that are waiting.

Both count in *work* and *context*, which `sources/estimate.py` defines.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.recent import RecentSum, decay_factor
from starsd_vllm.service.registry import Engine
from starsd_vllm.sources.estimate import LEARNING_RATE, Estimate
from starsd_vllm.sources.interface import (
    MAX_CATCH_UP,
    MAX_ENGINES,
    Counts,
    PassResult,
    RemainingTokens,
    SessionArrays,
    Slots,
)

# The fraction of a wait that drafting may take. The rest is for the network, and for slow passes.
USABLE_WAIT = 0.85


class Fairness:
    """The engines' shares of one draft model, and their recent demand for its time."""

    def __init__(self, session_arrays: SessionArrays, cost: Estimate) -> None:
        self._shares = session_arrays.shares
        self._cost = cost
        self._weights = session_arrays.shares["weight"]
        self._usage = session_arrays.shares["usage"]
        self._window_lens = session_arrays.windows["length"]
        # By an engine's index, the mean context of the sessions in its last step.
        self._mean_contexts = [0.0] * MAX_ENGINES
        # What full-length drafts for every step would have taken. Its unit, as for `Engine.demand`,
        # is one drafted token without context in a full pass. One with context counts as several.
        self._demand = RecentSum()
        # The work of reading prompts, and of reading the target's own token in each step.
        self._read_work = RecentSum()
        # The work and the time of the model's passes.
        self._done_work = RecentSum()
        self._done_s = RecentSum()
        self._faded_at = 0.0

    def join(self, engine: Engine) -> None:
        """Give a new engine its weight, and no usage."""
        self._shares[engine.index] = (engine.weight, 0)
        self._mean_contexts[engine.index] = 0.0

    def note_prompt(self, slot: int, num_tokens: int, now: float) -> None:
        """Count the work of reading the last `num_tokens` tokens of a session's window."""
        mean_context = max(int(self._window_lens[slot]) - num_tokens / 2, 0)
        self._read_work.add(self._cost.read_work(num_tokens, mean_context), now)

    def note_step(self, engine: Engine, slots: Slots, num_drafts: int, k: int, now: float) -> None:
        """Count a step's demand: `num_drafts` of these sessions each need a draft of k tokens.

        Each of those drafts first has to read one token, which is the target's own.
        """
        estimate = self._cost
        context = sum(self._window_lens[slots].tolist()) / len(slots)
        self._mean_contexts[engine.index] = context
        context_s = (estimate.draft_work(context) - 1) * estimate.cost.token_s
        demand = num_drafts * k * (1 + context_s / self._demand_unit_s())
        engine.demand.add(demand, now)
        self._demand.add(demand, now)
        self._read_work.add(estimate.read_work(num_drafts, context), now)

    def note_pass(self, work: float, seconds: float, now: float) -> None:
        self._done_work.add(work, now)
        self._done_s.add(seconds, now)

    def work_s(self, now: float) -> float:
        """The time that a unit of work has lately taken, with its part of the fixed time."""
        # One imagined pass is added, so that the result is sensible when there have been none.
        prior_work = self._cost.break_even
        seconds = self._done_s.value(now) + self._cost.pass_s(prior_work)
        return seconds / (self._done_work.value(now) + prior_work)

    def fade(self, now: float) -> None:
        """Let all engines' usage decay for the time since the last call."""
        self._usage *= decay_factor(now - self._faded_at)
        self._faded_at = now

    def load(self, now: float) -> float:
        """The fraction of the device's time that all prompts and full-length drafts would take."""
        demand = self._demand.per_second(now)
        num_passes = demand / self._cost.full_rows
        return float(self._cost.seconds(num_passes, demand, self._read_work.per_second(now)))

    def draft_load(self, now: float, engine: Engine | None = None) -> float:
        """The load of the drafts without the prompts: of one engine's, or of all engines'."""
        demand = engine.demand if engine else self._demand
        return demand.per_second(now) * self._demand_unit_s()

    def pass_s(self, engine: Engine) -> float:
        """The time of a pass that drafts one token for one of the engine's sessions."""
        return self._cost.pass_s(self._cost.draft_work(self._mean_contexts[engine.index]))

    def weight_of_others(self, engine: Engine, busy: NDArray[np.bool_]) -> float:
        """The total weight of the other engines that have work. `busy` is from `Source.busy`."""
        # The array may end before the index of an engine that has had no sessions.
        is_busy = busy[engine.index : engine.index + 1].any()
        return float(self._weights[: len(busy)] @ busy - engine.weight * is_busy)

    def _demand_unit_s(self) -> float:
        """The time of one drafted token without context, with its part of a full pass."""
        num_rows = self._cost.full_rows
        return self._cost.pass_s(num_rows) / num_rows


class Decision(NamedTuple):
    """What `Deadlines.decide` has made of the drafts that an engine wants to wait for."""

    # For each session, whether its draft is now awaited, and so goes first. It is False for a
    # complete draft too. A declined one is still queued, but only as work that nobody waits for.
    admitted: NDArray[np.bool_]
    retry_s: float  # as in `StepReply`


class Deadlines:
    """Forecasts when one model could have an engine's awaited drafts ready."""

    def __init__(self, cost: Estimate) -> None:
        self._cost = cost
        # A moving average of the work that nobody waits for, in the passes with awaited drafts.
        self._spare_work = 0.0
        # By an engine's index, the mean context of the drafts that it waits for.
        self._awaited_contexts = [0.0] * MAX_ENGINES

    def observe(self, result: PassResult) -> None:
        """Learn from a finished pass how much other work delays awaited drafts."""
        if result.awaited_work:
            spare_work = result.work - result.awaited_work
            self._spare_work += LEARNING_RATE * (spare_work - self._spare_work)

    def decide(
        self,
        engine: Engine,
        remaining: RemainingTokens,
        waiting: Collection[Engine],
        due_s: float,
        may_end_early: bool,
    ) -> Decision:
        """Admit as many of the engine's drafts as can be ready in time, the cheapest first.

        `waiting` has all engines with awaited drafts at this model. `due_s` counts from the start
        of the next pass. `may_end_early` says that a draft is complete once it becomes unlikely.
        """
        num_unread = remaining.num_to_read
        candidates = np.flatnonzero(remaining.num_to_draft > 0)
        admitted = np.zeros(len(num_unread), np.bool_)
        if not len(candidates):
            return Decision(admitted, retry_s=0.0)

        row_work = self._cost.draft_work(remaining.context)
        work = remaining.num_to_draft * row_work + self._read_work(num_unread, remaining.context)
        order = candidates[work[candidates].argsort(kind="stable")]
        cheapest_first = RemainingTokens._make(column[order] for column in remaining)
        ready_s = self._ready_s(engine, cheapest_first, waiting)
        usable_s = USABLE_WAIT * due_s
        num_admitted = int(ready_s.searchsorted(usable_s, "right"))

        # Whether even the cheapest draft has a prompt to read first.
        is_reading_prompts = num_unread[order[0]] > MAX_CATCH_UP
        # A draft that may end after one token is worth a try, if the engine awaits nothing else.
        if may_end_early and not (num_admitted or is_reading_prompts or engine.awaited):
            num_admitted = int(self._cost.pass_s(row_work[order[0]]) < usable_s)
        admitted[order[:num_admitted]] = True

        retry_s = 0.0
        if num_admitted:
            self._note_contexts(engine, remaining.context[order[:num_admitted]].tolist())
        elif is_reading_prompts:
            retry_s = float(ready_s[len(order) // 2])
        return Decision(admitted, retry_s)

    def _note_contexts(self, engine: Engine, contexts: list[int]) -> None:
        """Add newly admitted drafts' contexts to the mean of those that the engine awaits."""
        total = self._awaited_contexts[engine.index] * len(engine.awaited) + sum(contexts)
        self._awaited_contexts[engine.index] = total / (len(engine.awaited) + len(contexts))

    def _read_work(self, num_tokens: Counts, window_lens: Counts) -> NDArray[np.float64]:
        """For each window, the work of reading its last `num_tokens` tokens."""
        mean_context = window_lens - num_tokens / 2
        work: NDArray[np.float64] = self._cost.read_work(num_tokens, mean_context)
        return work

    def _ready_s(
        self, engine: Engine, remaining: RemainingTokens, waiting: Collection[Engine]
    ) -> NDArray[np.float64]:
        """For each n, the time until the first n drafts are ready, if only those are admitted.

        The arrays below have an entry for each n too.
        """
        cost = self._cost
        contexts = self._awaited_contexts
        # A draft gains one token in each pass, so the longest draft sets the rounds of passes.
        depth = np.maximum.accumulate(remaining.num_to_draft)
        num_rows = np.arange(1, len(depth) + 1) + len(engine.awaited)
        num_tokens = remaining.num_to_draft.cumsum()
        draft_work = (remaining.num_to_draft * cost.draft_work(remaining.context)).cumsum()
        if engine.awaited:  # The drafts that were admitted earlier are taken to be as long.
            num_earlier = len(engine.awaited) * depth
            num_tokens += num_earlier
            draft_work += num_earlier * cost.draft_work(contexts[engine.index])
        read_work = self._read_work(remaining.num_to_read, remaining.context).cumsum()

        # Meanwhile the other waiting engines get their shares, as far as they have drafts to make.
        others = [other for other in waiting if other is not engine]
        num_other_drafts = sum([len(other.awaited) for other in others])
        if num_other_drafts:
            weight_ratio = sum([other.weight for other in others]) / engine.weight
            total_context = sum([contexts[other.index] * len(other.awaited) for other in others])
            other_row_work = cost.draft_work(total_context / num_other_drafts)
            num_rows = num_rows + np.minimum(num_other_drafts, weight_ratio * num_rows)
            max_other_tokens = num_other_drafts * depth
            num_other_tokens = np.minimum(
                max_other_tokens, weight_ratio * (draft_work + read_work) / other_row_work
            )
            # A pass that is not full takes the other engines' rows even beyond their share. Such
            # rows are charged only for reading their contexts.
            num_free = np.ceil(num_rows / cost.full_rows) * depth * cost.full_rows - num_tokens
            num_joining = np.minimum(max_other_tokens, np.maximum(num_other_tokens, num_free))
            num_tokens = num_tokens + num_other_tokens
            draft_work += num_other_tokens + num_joining * (other_row_work - 1)

        # A draft's tokens follow one another, so a few drafts need passes that they cannot fill.
        num_passes = np.ceil(num_rows / cost.full_rows) * depth
        draft_work += num_passes * self._spare_work
        num_passes = np.maximum(num_passes, num_tokens / cost.full_rows)
        ready_s: NDArray[np.float64] = cost.seconds(num_passes, draft_work, read_work)
        return ready_s
