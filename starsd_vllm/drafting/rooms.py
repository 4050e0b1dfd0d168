"""Shares a device's memory out among histories' indices. All sizes are powers of two, in tokens."""

from __future__ import annotations

from collections import defaultdict

from starsd_vllm.drafting.index import (
    MAX_HISTORY_TOKENS,
    MIN_HISTORY_TOKENS,
    history_capacity,
    power_of_two,
)

# At 18 bytes a token: for a home of each slot's own, and for the histories that outgrow theirs.
HOME_TOKENS = 8 << 20
SHARED_TOKENS = 16 << 20


class Rooms:
    def __init__(self, num_slots: int, max_model_len: int) -> None:
        self._most = min(max(power_of_two(max_model_len), MIN_HISTORY_TOKENS), MAX_HISTORY_TOKENS)
        self.home = min(max(HOME_TOKENS // power_of_two(num_slots), MIN_HISTORY_TOKENS), self._most)
        shared = min(SHARED_TOKENS, power_of_two(num_slots) * self._most) * (self.home < self._most)
        self.size = shared + num_slots * self.home
        self._shared = shared
        self._free: defaultdict[int, set[int]] = defaultdict(set, {shared: {0}})  # by size
        self._taken: dict[int, tuple[int, int]] = {}

    def of(self, slot: int) -> tuple[int, int]:
        """The start and the size of the room that this slot's history has."""
        return self._taken.get(slot, (self._shared + slot * self.home, self.home))

    def fit(self, slot: int, length: int) -> bool:
        """Move it to a room that suits this length, or the largest free one. Return if it moved."""
        wanted = history_capacity(length, self.home, self._most)
        largest = self._free_sizes()[-1]
        if (wanted := min(wanted, largest)) <= self.of(slot)[1]:
            return False
        size = next(size for size in self._free_sizes() if size >= wanted)
        start = min(self._free[size])
        self._free[size].remove(start)
        while size > wanted:
            size //= 2
            self._free[size].add(start + size)
        self.go_home(slot)
        self._taken[slot] = start, size
        return True

    def go_home(self, slot: int) -> None:
        if slot in self._taken:
            start, size = self._taken.pop(slot)
            while start ^ size in self._free[size]:
                self._free[size].remove(start ^ size)
                start = start & ~size
                size = 2 * size
            self._free[size].add(start)

    def _free_sizes(self) -> list[int]:
        return sorted([0, *(size for size, starts in self._free.items() if starts)])
