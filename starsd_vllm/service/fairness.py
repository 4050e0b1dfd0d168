"""What engines ask of the service, and their shares of it. The source serves by those shares."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.recent import RecentSum, kept_after
from starsd_vllm.service.registry import Engine
from starsd_vllm.sources.estimate import Estimate
from starsd_vllm.sources.ledger import Ledger

# An engine whose drafts would take this many times its share is told not to wait.
OVERLOAD = 1.5


class Fairness:
    def __init__(self, ledger: Ledger, cost: Estimate) -> None:
        self._shares, self._cost = ledger.shares, cost
        self._weights, self._usage = ledger.shares["weight"], ledger.shares["usage"]
        # The tokens that full drafts for every step would have drafted, and read.
        self._num_drafted, self._num_read = RecentSum(), RecentSum()
        self._loop_s = RecentSum()
        self._faded_at = 0.0

    def join(self, engine: Engine) -> None:
        self._shares[engine.index] = (engine.weight, 0)

    def note_prompt(self, num_tokens: int, now: float) -> None:
        self._num_read.add(num_tokens, now)

    def note_step(self, engine: Engine, num_drafts: int, k: int, now: float) -> None:
        """A draft begins by reading the target's own token."""
        engine.demand.add(num_drafts * k, now)
        self._num_drafted.add(num_drafts * k, now)
        self._num_read.add(num_drafts, now)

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
        rates = self._num_drafted.per_second(now), self._num_read.per_second(now)
        return max(float(self._cost.seconds(*rates)), self._loop_s.per_second(now))

    def is_overloaded(self, engine: Engine, busy: NDArray[np.bool_], now: float) -> bool:
        """Prompts don't count here, since they yield to the drafts that engines wait for."""
        token_s = float(self._cost.seconds(1, 0))
        if self._num_drafted.per_second(now) * token_s <= OVERLOAD:
            return False
        rivals = self._weights[: len(busy)] @ busy
        weights = rivals + engine.weight * (not busy[engine.index : engine.index + 1].any())
        return bool(engine.demand.per_second(now) * token_s * weights > OVERLOAD * engine.weight)
