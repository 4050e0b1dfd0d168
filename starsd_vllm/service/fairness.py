"""What engines ask of one draft model, and their shares. The source serves by those shares."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.recent import RecentSum, kept_after
from starsd_vllm.service.registry import Engine
from starsd_vllm.sources.estimate import Estimate
from starsd_vllm.sources.ledger import MAX_ENGINES, Ledger, Slots


class Fairness:
    def __init__(self, ledger: Ledger, cost: Estimate) -> None:
        self._shares = ledger.shares
        self._cost = cost
        self._weights = ledger.shares["weight"]
        self._usage = ledger.shares["usage"]
        self._contexts = ledger.windows["length"]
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
