"""The one file that changes a session's status.

    closed -- open --> open -- wait --> awaited
    closed <- close -- open <- complete, or hear -- awaited

A session's status is kept in two forms that must agree: in the ledger, for the source, and in its
engine's record. Closing an awaited session ends the wait too.
"""

from __future__ import annotations

import itertools
import math

import numpy as np

from starsd_vllm.service.registry import Engine
from starsd_vllm.sources.ledger import Ledger, Slots


class Sessions:
    def __init__(self, ledger: Ledger) -> None:
        self.owners: dict[int, Engine] = {}  # by slot
        self.numbers = np.zeros(len(ledger.statuses), "<u8")  # that their engines gave them
        self.waiting: set[Engine] = set()  # with awaited sessions
        self._statuses = ledger.statuses
        self._heard_at = ledger.statuses["heard_at"]
        self._awaited = ledger.statuses["awaited"]
        self._heard_at[:] = math.nan  # as for any slot that is closed

    def __len__(self) -> int:
        return len(self.owners)

    def open(self, slot: int, engine: Engine, number: int, now: float) -> None:
        engine.slots[number] = slot
        self.owners[slot] = engine
        self.numbers[slot] = number
        self._statuses[slot] = (now, engine.index, False)

    def close(self, slot: int) -> None:
        engine = self.owners.pop(slot)
        del engine.slots[self.numbers.item(slot)]
        self._heard_at[slot] = math.nan
        self._awaited[slot] = False
        self._stop_waiting(engine, [slot])

    def hear(self, engine: Engine, slots: Slots, now: float) -> None:
        """News of a session supersedes any wait for it."""
        self._heard_at[slots] = now
        if engine.awaited:
            self.complete(engine, slots.tolist())

    def wait(self, engine: Engine, slots: Slots) -> None:
        if len(slots):
            self._awaited[slots] = True
            engine.awaited.update(slots.tolist())
            self.waiting.add(engine)

    def complete(self, engine: Engine, slots: list[int]) -> None:
        self._awaited[slots] = False
        self._stop_waiting(engine, slots)

    def by_engine(self, slots: Slots) -> dict[Engine, list[int]]:
        groups: dict[Engine, list[int]] = {}
        for engine, run in itertools.groupby(slots.tolist(), self.owners.__getitem__):
            groups.setdefault(engine, []).extend(run)
        return groups

    def heard_at(self, slot: int) -> float:
        return float(self._heard_at[slot])

    def silent_since(self, time: float) -> list[int]:
        slots: list[int] = np.flatnonzero(self._heard_at <= time).tolist()
        return slots

    def _stop_waiting(self, engine: Engine, slots: list[int]) -> None:
        engine.awaited.difference_update(slots)
        if not engine.awaited:
            self.waiting.discard(engine)
