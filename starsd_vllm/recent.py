"""A sum that forgets."""

import math

MEMORY_S = 1.5


def kept_after(seconds: float) -> float:
    """The part of an amount that is still remembered."""
    return math.exp(-max(0, seconds) / MEMORY_S)


class RecentSum:
    def __init__(self) -> None:
        self._sum = 0.0
        self._at = 0.0

    def add(self, amount: float, now: float) -> None:
        self._sum = self.value(now) + amount
        self._at = now

    def value(self, now: float) -> float:
        return self._sum * kept_after(now - self._at)

    def per_second(self, now: float) -> float:
        return self.value(now) / MEMORY_S
