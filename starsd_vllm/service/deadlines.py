"""Decides which of the drafts that an engine waits for can be ready in time."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.service.registry import Engine
from starsd_vllm.sources.estimate import LEARNING_RATE, Estimate
from starsd_vllm.sources.interface import MAX_CATCH_UP, PassResult, Quote

# The part of a wait that drafts may take. The rest is for the link, and for slow passes.
USABLE = 0.85


class Decision(NamedTuple):
    admitted: NDArray[np.bool_]
    retry_s: float  # as in `StepReply`


class Deadlines:
    def __init__(self, cost: Estimate) -> None:
        self._cost = cost
        self._num_spare = 0.0  # tokens that nobody waits for, in a pass with awaited drafts

    def observe(self, outcome: PassResult) -> None:
        if outcome.num_awaited_tokens:
            num_spare = outcome.num_tokens - outcome.num_awaited_tokens
            self._num_spare += LEARNING_RATE * (num_spare - self._num_spare)

    def decide(
        self,
        engine: Engine,
        quote: Quote,
        waiting: Collection[Engine],
        due_s: float,
        may_end_early: bool,
    ) -> Decision:
        """The cheapest go first. `due_s` counts from the start of the next pass."""
        num_unread = quote.num_read + quote.num_shared
        candidates = np.flatnonzero(quote.num_drafted > 0)
        admitted = np.zeros(len(num_unread), np.bool_)
        if not len(candidates):
            return Decision(admitted, 0.0)
        order = candidates[(quote.num_drafted + num_unread)[candidates].argsort(kind="stable")]
        ready_s = self._ready_s(engine, Quote(*(each[order] for each in quote)), waiting)
        count = int(ready_s.searchsorted(USABLE * due_s, "right"))
        are_reading = num_unread[order[0]] > MAX_CATCH_UP
        # A draft that may end early is worth a try, if the engine has nothing else to wait for.
        if may_end_early and not (count or are_reading or engine.awaited):
            count = int(self._cost.pass_s(1) < USABLE * due_s)
        admitted[order[:count]] = True
        retry_s = float(ready_s[len(order) // 2]) if are_reading and not count else 0.0
        return Decision(admitted, retry_s)

    def _ready_s(
        self, engine: Engine, quote: Quote, waiting: Collection[Engine]
    ) -> NDArray[np.float64]:
        """For each n, the time that the first n drafts would take."""
        cost, depth = self._cost, np.maximum.accumulate(quote.num_drafted)
        num_rows = np.arange(1, len(depth) + 1) + len(engine.awaited)
        num_drafted = quote.num_drafted.cumsum() + len(engine.awaited) * depth
        # Sessions that share a prompt wait for it together, and its reader may be among them.
        num_read = quote.num_read.cumsum()
        if np.count_nonzero(quote.num_shared):
            most = np.maximum.accumulate
            num_read += np.maximum(0, most(quote.num_shared) - most(quote.num_read))
        # Meanwhile the other waiting engines get their shares, as far as they have drafts to make.
        if rivals := [other for other in waiting if other is not engine]:
            share = sum([rival.weight for rival in rivals]) / engine.weight
            num_awaited = sum([len(rival.awaited) for rival in rivals])
            num_rows = num_rows + np.minimum(num_awaited, share * num_rows)
            num_drafted = num_drafted + np.minimum(
                num_awaited * depth, share * (num_drafted + num_read)
            )
        # A draft's tokens follow one another, so a few drafts need passes that they cannot fill.
        num_passes = np.ceil(num_rows / cost.full_rows) * depth
        spare_s = num_passes * self._num_spare * cost.token_s
        num_passes = np.maximum(num_passes, num_drafted / cost.full_rows)
        ready_s: NDArray[np.float64] = cost.seconds(num_drafted, num_read, num_passes) + spare_s
        return ready_s
