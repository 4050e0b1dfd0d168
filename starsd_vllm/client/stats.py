"""The line of statistics that an engine logs while it steps."""

from __future__ import annotations

import copy
import logging

from msgspec.structs import astuple

from starsd_vllm.client.replica import Replica
from starsd_vllm.protocol.messages import Counters

logger = logging.getLogger(__name__)

INTERVAL_S = 10.0  # as vLLM's own


class StatsLog:
    def __init__(self) -> None:
        self._last = Counters()
        self._due_at: float | None = None

    def note(self, totals: Counters, replicas: list[Replica], now: float) -> None:
        self._due_at = self._due_at or now + INTERVAL_S
        if now < self._due_at or totals.drafts == self._last.drafts:
            return
        new = Counters(*(a - b for a, b in zip(astuple(totals), astuple(self._last), strict=True)))
        self._last, self._due_at = copy.copy(totals), now + INTERVAL_S
        logger.info(
            "Draft replicas up: %d of %d, Tokens per step: %.2f, Avg wait: %.1f ms, "
            "Drafts at hand: %.0f%%, Missed: %.0f%%",
            sum(replica.link.is_up for replica in replicas),
            len(replicas),
            1 + new.accepted_tokens / new.drafts,
            1000 * new.wait_seconds / new.steps,
            100 * new.hits / new.drafts,
            100 * new.misses / new.drafts,
        )
