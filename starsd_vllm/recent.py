"""A sum whose terms decay exponentially, which measures recent loads and rates."""

import math

# The decay's time constant. After this long, an amount counts for 1/e of its value.
DECAY_TIME_S = 1.5


def decay_factor(seconds: float) -> float:
    """Return the fraction of an amount that still counts after this long."""
    return math.exp(-max(0, seconds) / DECAY_TIME_S)


class RecentSum:
    """A decaying sum. The caller passes in the time, in seconds."""

    def __init__(self) -> None:
        self._sum = 0.0
        self._updated_at = 0.0

    def add(self, amount: float, now: float) -> None:
        self._sum = self.value(now) + amount
        self._updated_at = now

    def value(self, now: float) -> float:
        return self._sum * decay_factor(now - self._updated_at)

    def per_second(self, now: float) -> float:
        """Return the recent rate. A steady rate r makes the sum settle at r * `DECAY_TIME_S`."""
        return self.value(now) / DECAY_TIME_S
