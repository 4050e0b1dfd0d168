"""What engines ask of the service, and their shares of it. The source serves by those shares."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.recent import RecentSum, kept_after
from starsd_vllm.service.registry import Engine
from starsd_vllm.sources.estimate import Estimate
from starsd_vllm.sources.ledger import MAX_ENGINES, Ledger, Slots

# An engine whose drafts would take this many times its share is told not to wait.
OVERLOAD = 1.5


class Fairness:
    def __init__(self, ledger: Ledger, cost: Estimate) -> None:
        self._shares, self._cost = ledger.shares, cost
        self._weights, self._usage = ledger.shares["weight"], ledger.shares["usage"]
        self._contexts = ledger.windows["length"]
        self._mean_contexts = [0.0] * MAX_ENGINES  # of each engine's last step
        # What full drafts for every step would have taken. This and each engine's demand count
        # drafted tokens without context, in full passes. A long row counts as several of those.
        self._demand = RecentSum()
        self._read_work = RecentSum()
        self._loop_s = RecentSum()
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

    def note_loop(self, seconds: float, now: float) -> None:
        """The loop's time outside passes."""
        self._loop_s.add(seconds, now)

    def fade(self, now: float) -> None:
        self._usage *= kept_after(now - self._faded_at)
        self._faded_at = now

    def load(self, now: float) -> float:
        """The part of the service's time that all prompts, and full drafts, would take.

        The loop works beside a device, so it counts only where it is the busier of the two.
        """
        demand = self._demand.per_second(now)
        num_passes = demand / self._cost.full_rows
        device_s = self._cost.seconds(num_passes, demand, self._read_work.per_second(now))
        return max(float(device_s), self._loop_s.per_second(now))

    def pass_s(self, engine: Engine) -> float:
        """The time of a pass that drafts one token for one of the engine's sessions."""
        return self._cost.pass_s(self._cost.draft_work(self._mean_contexts[engine.index]))

    def is_overloaded(self, engine: Engine, busy: NDArray[np.bool_], now: float) -> bool:
        """Prompts don't count here, since they yield to the drafts that engines wait for."""
        token_s = self._drafted_s()
        if self._demand.per_second(now) * token_s <= OVERLOAD:
            return False
        rivals = self._weights[: len(busy)] @ busy
        weights = rivals + engine.weight * (not busy[engine.index : engine.index + 1].any())
        return bool(engine.demand.per_second(now) * token_s * weights > OVERLOAD * engine.weight)

    def _drafted_s(self) -> float:
        """The time of one drafted token without context, with its part of a full pass."""
        num_rows = self._cost.full_rows
        return self._cost.pass_s(num_rows) / num_rows
