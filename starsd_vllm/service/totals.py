"""What the service has counted since it started. No count ever falls.

Each counter is declared once, with its description, where it is counted: the service's own in
`Totals`, and those of its sources in `sources/interface.py`. /status, /metrics and the manual's
table all follow from those declarations.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from msgspec.structs import astuple

from starsd_vllm.protocol.counters import Counters, descriptions
from starsd_vllm.service.registry import Engine
from starsd_vllm.sources.interface import LEARNING_TOTALS, TOTALS

# The metrics label an engine with its name. Beyond this many names, engines share OTHER_ENGINES.
MAX_ENGINE_LABELS = 512
OTHER_ENGINES = "(others)"


@dataclass
class Totals:
    """The counters that the service keeps itself. One without a description is only in /status."""

    passes: Annotated[int, "Forward passes of the draft models."] = 0
    shared_passes: Annotated[int, "Passes that served more than one engine."] = 0
    pass_seconds: Annotated[float, "Time spent in passes."] = 0.0
    pass_seconds_squared: float = 0.0  # `starsd bench` derives the passes' variance from it.
    failed_passes: Annotated[int, "Passes that raised an exception."] = 0
    awaited_drafts: Annotated[int, "Drafts that an engine waited for, less the declined ones."] = 0
    declined_drafts: Annotated[
        int, "Drafts that an engine would have waited for, but that could not be ready in time."
    ] = 0
    sessions_without_room: Annotated[
        int, "Times that a session was turned away because the KV cache was full."
    ] = 0
    evictions: Annotated[
        int, "Times that a session had to give its slot in the KV cache to another."
    ] = 0
    expired_sessions: Annotated[
        int, "Sessions that were closed after `--session-timeout-s` without a message."
    ] = 0
    refusals: Annotated[int, "Handshakes and messages that the service refused."] = 0
    received_bytes: Annotated[int, "Bytes received from engines."] = 0
    failed_saves: Annotated[int, "Times that `--state-dir` could not be written."] = 0


# The description of each counter in `Core.all_totals` that is exported as a metric.
COUNTERS = descriptions(Totals) | TOTALS | LEARNING_TOTALS


class Histogram:
    """Counts durations, each in the first bucket whose upper bound it does not exceed."""

    BOUNDS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, math.inf)

    def __init__(self) -> None:
        self.counts = [0] * len(self.BOUNDS_S)
        self.sum_s = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(self.BOUNDS_S, seconds)] += 1
        self.sum_s += seconds


class EngineTotals:
    """The counters that engines report, added up by their labels in the metrics.

    The sums outlive the engines, so a counter does not fall when an engine restarts.
    """

    def __init__(self, all_engines: Callable[[], list[Engine]]) -> None:
        self.by_label = {OTHER_ENGINES: Counters()}
        self._all_engines = all_engines

    def join(self, engine: Engine) -> None:
        """Give a new engine its label. At the limit, the labels that no engine has are dropped."""
        if engine.name not in self.by_label and len(self.by_label) > MAX_ENGINE_LABELS:
            in_use = {OTHER_ENGINES, *(other.label for other in self._all_engines())}
            self.by_label = {name: sums for name, sums in self.by_label.items() if name in in_use}
        if len(self.by_label) <= MAX_ENGINE_LABELS:
            self.by_label.setdefault(engine.name, Counters())
        engine.label = engine.name if engine.name in self.by_label else OTHER_ENGINES

    def add(self, engine: Engine, counters: Counters) -> None:
        """Take an engine's report of its totals, and add what has grown since its last report."""
        totals = astuple(self.by_label[engine.label])
        before = astuple(engine.counters)
        after = astuple(counters)
        sums = [
            total + max(new - old, 0) for total, old, new in zip(totals, before, after, strict=True)
        ]
        self.by_label[engine.label] = Counters(*sums)
        engine.counters = counters
