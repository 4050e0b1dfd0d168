"""What the service has counted since it started. No count ever falls."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import astuple

from starsd_vllm.protocol.counters import Counters
from starsd_vllm.service.registry import Engine

# Beyond this many names at once, engines share one label.
MAX_ENGINE_LABELS = 512
OTHER_ENGINES = "(others)"


@dataclass
class Totals:
    passes: int = 0
    shared_passes: int = 0
    pass_seconds: float = 0.0
    pass_seconds_squared: float = 0.0
    failed_passes: int = 0
    awaited_drafts: int = 0
    declined_drafts: int = 0
    sessions_without_room: int = 0
    evictions: int = 0
    expired_sessions: int = 0
    refusals: int = 0
    received_bytes: int = 0
    failed_saves: int = 0


class Histogram:
    BOUNDS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, math.inf)

    def __init__(self) -> None:
        self.counts = [0] * len(self.BOUNDS_S)
        self.sum_s = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(self.BOUNDS_S, seconds)] += 1
        self.sum_s += seconds


class EngineTotals:
    """Engines of one name are added up, and the sums outlive them."""

    def __init__(self, all_engines: Callable[[], list[Engine]]) -> None:
        self.by_label = {OTHER_ENGINES: Counters()}
        self._all_engines = all_engines

    def join(self, engine: Engine) -> None:
        if engine.name not in self.by_label and len(self.by_label) > MAX_ENGINE_LABELS:
            in_use = {OTHER_ENGINES, *(other.label for other in self._all_engines())}
            self.by_label = {name: sums for name, sums in self.by_label.items() if name in in_use}
        if len(self.by_label) <= MAX_ENGINE_LABELS:
            self.by_label.setdefault(engine.name, Counters())
        engine.label = engine.name if engine.name in self.by_label else OTHER_ENGINES

    def add(self, engine: Engine, counters: Counters) -> None:
        """An engine reports its totals, and what has grown since its last report is added."""
        each = astuple(self.by_label[engine.label]), astuple(engine.counters), astuple(counters)
        sums = [total + max(new - old, 0) for total, old, new in zip(*each, strict=True)]
        self.by_label[engine.label] = Counters(*sums)
        engine.counters = counters
