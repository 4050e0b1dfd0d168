"""The line of statistics that the service logs while it works."""

from __future__ import annotations

import copy
import logging

from starsd_vllm.service.core import Core

logger = logging.getLogger(__name__)

INTERVAL_S = 10.0  # as vLLM's own


class StatsLog:
    def __init__(self, core: Core, now: float) -> None:
        self._core = core
        self._last, self._last_at = copy.copy(core.totals), now
        self._was_busy = False

    def note(self, now: float) -> None:
        if (seconds := now - self._last_at) < INTERVAL_S:
            return
        core, last = self._core, self._last
        totals, engines = core.totals, core.registry.all_engines()
        is_busy = totals.received_bytes > last.received_bytes
        if is_busy or self._was_busy:  # the last line shows that it has gone idle
            logger.info(
                "Engines heard: %d of %d, Sessions: %d, Avg prompt throughput: %.1f tokens/s, "
                "Avg draft throughput: %.1f tokens/s, Load: %.0f%%, KV cache usage: %.1f%%, "
                "Declined drafts: %d",
                sum(engine.heard_at > self._last_at for engine in engines),
                len(engines),
                len(core.sessions),
                (totals.prefill_tokens - last.prefill_tokens) / seconds,
                (totals.draft_tokens - last.draft_tokens) / seconds,
                100 * core.load(now),
                100 * core.drafter.cache.usage,
                totals.declined_drafts - last.declined_drafts,
            )
        self._last, self._last_at, self._was_busy = copy.copy(totals), now, is_busy
