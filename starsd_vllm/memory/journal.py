"""A scope's last seconds of text, in the batches that brought it. Engines read it from a cursor."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

# An idle engine reads more often than this.
KEPT_S = 3.0
MAX_BYTES = 16 << 20
MAX_BATCHES = 4096


class _Entry(NamedTuple):
    number: int
    origin: int
    came_at: float
    oldest: float  # of its chunks' times
    batch: bytes


class Journal:
    def __init__(self) -> None:
        self.cursor = 0
        self._entries: deque[_Entry] = deque()
        self._num_bytes = 0

    def add(self, origin: int, batch: bytes, oldest: float, time: float) -> None:
        """`origin` is the number of the engine that sent it."""
        self.cursor += 1
        self._entries.append(_Entry(self.cursor, origin, time, oldest, batch))
        self._num_bytes += len(batch)
        while self._num_bytes > MAX_BYTES or len(self._entries) > MAX_BATCHES:
            self._num_bytes -= len(self._entries.popleft().batch)

    def read(self, reader: int, cursor: int, num_bytes: int) -> list[bytes]:
        """About that much of the other engines' batches, in their order.

        Where there is more, it takes those of the same few engines each time. So a reader gets
        some whole answers, and not a little of each.
        """
        ranked = []
        for number, origin, _, _, batch in reversed(self._entries):
            if number <= cursor:
                break
            if origin != reader:
                ranked.append((origin ^ reader, -number, batch))
        taken = []
        for _, recency, batch in sorted(ranked):
            if num_bytes <= 0:
                break
            taken.append((-recency, batch))
            num_bytes -= len(batch)
        return [batch for _, batch in sorted(taken)]

    def lag_s(self, cursor: int, time: float) -> float | None:
        """How long the first batch after that cursor has waited, if there is one."""
        back = min(self.cursor - cursor, len(self._entries))
        return time - self._entries[-back].came_at if back > 0 else None

    def expire(self, horizon: float, time: float) -> None:
        entries = self._entries
        while entries and entries[0].came_at < time - KEPT_S:
            self._num_bytes -= len(entries.popleft().batch)
        if any(entry.oldest < horizon for entry in entries):
            self._entries = deque(entry for entry in entries if entry.oldest >= horizon)
            self._num_bytes = sum(len(entry.batch) for entry in self._entries)

    def clear(self) -> None:
        self._entries = deque()
        self._num_bytes = 0
