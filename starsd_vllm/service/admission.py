"""What engines ask of one draft model, and their shares. The source serves by those shares.

Decides which of the drafts that an engine waits for can be ready in time.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.recent import RecentSum, kept_after
from starsd_vllm.service.registry import Engine
from starsd_vllm.sources.estimate import LEARNING_RATE, Estimate
from starsd_vllm.sources.interface import (
    MAX_CATCH_UP,
    MAX_ENGINES,
    Counts,
    PassResult,
    Quote,
    SessionArrays,
    Slots,
)


class Fairness:
    def __init__(self, session_arrays: SessionArrays, cost: Estimate) -> None:
        self._shares = session_arrays.shares
        self._cost = cost
        self._weights = session_arrays.shares["weight"]
        self._usage = session_arrays.shares["usage"]
        self._contexts = session_arrays.windows["length"]
        self._mean_contexts = [0.0] * MAX_ENGINES  # of each engine's last step
        # What full drafts for every step would have taken. This and each engine's demand count
        # drafted tokens without context, in full passes. A long row counts as several of those.
        self._demand = RecentSum()
        self._read_work = RecentSum()
        # Of its passes.
        self._done_work = RecentSum()
        self._done_s = RecentSum()
        self._faded_at = 0.0

    def join(self, engine: Engine) -> None:
        self._shares[engine.index] = (engine.weight, 0)
        self._mean_contexts[engine.index] = 0.0

    def note_prompt(self, slot: int, num_tokens: int, now: float) -> None:
        """The session's last `num_tokens` tokens must be read."""
        mean_context = max(int(self._contexts[slot]) - num_tokens / 2, 0)
        self._read_work.add(self._cost.read_work(num_tokens, mean_context), now)

    def note_step(self, engine: Engine, slots: Slots, num_drafts: int, k: int, now: float) -> None:
        """`num_drafts` of the sessions need a draft, which first reads the target's own token."""
        estimate = self._cost
        context = sum(self._contexts[slots].tolist()) / len(slots)
        self._mean_contexts[engine.index] = context
        context_s = (estimate.draft_work(context) - 1) * estimate.cost.token_s
        demand = num_drafts * k * (1 + context_s / self._drafted_s())
        engine.demand.add(demand, now)
        self._demand.add(demand, now)
        self._read_work.add(estimate.read_work(num_drafts, context), now)

    def note_pass(self, work: float, seconds: float, now: float) -> None:
        self._done_work.add(work, now)
        self._done_s.add(seconds, now)

    def work_s(self, now: float) -> float:
        """The time that a unit of work has lately taken, with its part of the fixed time."""
        num_usual = self._cost.break_even
        seconds = self._done_s.value(now) + self._cost.pass_s(num_usual)
        return seconds / (self._done_work.value(now) + num_usual)

    def fade(self, now: float) -> None:
        self._usage *= kept_after(now - self._faded_at)
        self._faded_at = now

    def load(self, now: float) -> float:
        """The part of the device's time that all prompts, and full drafts, would take."""
        demand = self._demand.per_second(now)
        num_passes = demand / self._cost.full_rows
        return float(self._cost.seconds(num_passes, demand, self._read_work.per_second(now)))

    def draft_load(self, now: float, engine: Engine | None = None) -> float:
        """The same for the drafts alone: this engine's, or else all."""
        demand = engine.demand if engine else self._demand
        return demand.per_second(now) * self._drafted_s()

    def pass_s(self, engine: Engine) -> float:
        """The time of a pass that drafts one token for one of the engine's sessions."""
        return self._cost.pass_s(self._cost.draft_work(self._mean_contexts[engine.index]))

    def weight_of_others(self, engine: Engine, busy: NDArray[np.bool_]) -> float:
        """Of the engines that have work here, less this one."""
        is_busy = busy[engine.index : engine.index + 1].any()
        return float(self._weights[: len(busy)] @ busy - engine.weight * is_busy)

    def _drafted_s(self) -> float:
        """The time of one drafted token without context, with its part of a full pass."""
        num_rows = self._cost.full_rows
        return self._cost.pass_s(num_rows) / num_rows


# The part of a wait that drafts may take. The rest is for the link, and for slow passes.
USABLE = 0.85


class Decision(NamedTuple):
    admitted: NDArray[np.bool_]
    retry_s: float  # as in `StepReply`


class Deadlines:
    def __init__(self, cost: Estimate) -> None:
        self._cost = cost
        self._spare_work = 0.0  # that nobody waits for, in a pass with awaited drafts
        # By an engine's index, the mean context of the drafts that it waits for.
        self._contexts = [0.0] * MAX_ENGINES

    def observe(self, outcome: PassResult) -> None:
        if outcome.awaited_work:
            spare_work = outcome.work - outcome.awaited_work
            self._spare_work += LEARNING_RATE * (spare_work - self._spare_work)

    def decide(
        self,
        engine: Engine,
        quote: Quote,
        waiting: Collection[Engine],
        due_s: float,
        may_end_early: bool,
    ) -> Decision:
        """The cheapest go first. `due_s` counts from the start of the next pass."""
        num_unread = quote.num_read
        candidates = np.flatnonzero(quote.num_drafted > 0)
        admitted = np.zeros(len(num_unread), np.bool_)
        if not len(candidates):
            return Decision(admitted, 0.0)
        row_work = self._cost.draft_work(quote.context)
        work = quote.num_drafted * row_work + self._read_work(num_unread, quote.context)
        order = candidates[work[candidates].argsort(kind="stable")]
        ready_s = self._ready_s(engine, Quote(*(each[order] for each in quote)), waiting)
        count = int(ready_s.searchsorted(USABLE * due_s, "right"))
        are_reading = num_unread[order[0]] > MAX_CATCH_UP
        # A draft that may end early is worth a try, if the engine has nothing else to wait for.
        if may_end_early and not (count or are_reading or engine.awaited):
            count = int(self._cost.pass_s(row_work[order[0]]) < USABLE * due_s)
        admitted[order[:count]] = True
        if count:
            self._note_contexts(engine, quote.context[order[:count]].tolist())
        retry_s = float(ready_s[len(order) // 2]) if are_reading and not count else 0.0
        return Decision(admitted, retry_s)

    def _note_contexts(self, engine: Engine, admitted: list[int]) -> None:
        total = self._contexts[engine.index] * len(engine.awaited) + sum(admitted)
        self._contexts[engine.index] = total / (len(engine.awaited) + len(admitted))

    def _read_work(self, num_tokens: Counts, context: Counts) -> NDArray[np.float64]:
        """The tokens are a window's last."""
        mean_context = context - num_tokens / 2
        work: NDArray[np.float64] = self._cost.read_work(num_tokens, mean_context)
        return work

    def _ready_s(
        self, engine: Engine, quote: Quote, waiting: Collection[Engine]
    ) -> NDArray[np.float64]:
        """For each n, the time that the first n drafts would take."""
        cost = self._cost
        most = np.maximum.accumulate
        depth = most(quote.num_drafted)
        num_rows = np.arange(1, len(depth) + 1) + len(engine.awaited)
        num_drafted = quote.num_drafted.cumsum()
        draft_work = (quote.num_drafted * cost.draft_work(quote.context)).cumsum()
        if engine.awaited:
            num_earlier = len(engine.awaited) * depth
            num_drafted += num_earlier
            draft_work += num_earlier * cost.draft_work(self._contexts[engine.index])
        read_work = self._read_work(quote.num_read, quote.context).cumsum()
        # Meanwhile the other waiting engines get their shares, as far as they have drafts to make.
        rivals = [other for other in waiting if other is not engine]
        num_awaited = sum([len(rival.awaited) for rival in rivals])
        if num_awaited:
            share = sum([rival.weight for rival in rivals]) / engine.weight
            total = sum([self._contexts[rival.index] * len(rival.awaited) for rival in rivals])
            row_work = cost.draft_work(total / num_awaited)
            num_rows = num_rows + np.minimum(num_awaited, share * num_rows)
            num_theirs = np.minimum(
                num_awaited * depth, share * (draft_work + read_work) / row_work
            )
            # Whatever their share, their rows join a pass that has room, and read their contexts.
            num_free = np.ceil(num_rows / cost.full_rows) * depth * cost.full_rows - num_drafted
            num_joining = np.minimum(num_awaited * depth, np.maximum(num_theirs, num_free))
            num_drafted = num_drafted + num_theirs
            draft_work += num_theirs + num_joining * (row_work - 1)
        # A draft's tokens follow one another, so a few drafts need passes that they cannot fill.
        num_passes = np.ceil(num_rows / cost.full_rows) * depth
        draft_work += num_passes * self._spare_work
        num_passes = np.maximum(num_passes, num_drafted / cost.full_rows)
        ready_s: NDArray[np.float64] = cost.seconds(num_passes, draft_work, read_work)
        return ready_s
