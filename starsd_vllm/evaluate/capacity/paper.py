"""The StarSD paper's model: one request at a time, and each target waits for every draft."""

from __future__ import annotations

import math
from typing import NamedTuple


class Round(NamedTuple):
    """One step of one engine."""

    service_s: float  # the paper's S: the service drafts for this engine
    away_s: float  # the paper's Z: the engine verifies, and its messages travel
    num_tokens: float

    @property
    def n_full(self) -> int:
        """The fewest engines that leave the service no idle time."""
        return math.ceil(self.away_s / self.service_s) + 1

    def throughput(self, num_engines: int) -> float:
        """The tokens a second of the whole fleet."""
        seconds = max(num_engines * self.service_s, self.service_s + self.away_s)
        return num_engines * self.num_tokens / seconds
