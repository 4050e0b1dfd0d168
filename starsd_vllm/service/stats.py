"""The line of statistics that the service logs while it works."""

from __future__ import annotations

import logging

from starsd_vllm.service.core import Core

logger = logging.getLogger(__name__)

INTERVAL_S = 10.0  # as vLLM's own


class StatsLog:
    def __init__(self, core: Core, now: float) -> None:
        self._core = core
        self._last, self._last_at = core.all_totals(), now
        self._was_busy = False

    def note(self, now: float) -> None:
        if (seconds := now - self._last_at) < INTERVAL_S:
            return
        core, last = self._core, self._last
        totals, engines = core.all_totals(), core.registry.real_engines()
        new = {name: total - last[name] for name, total in totals.items()}
        is_busy = new["received_bytes"] > 0
        if is_busy or self._was_busy:  # the last line shows that it has gone idle
            logger.info(
                "Engines heard: %d of %d, Sessions: %d, Avg prompt throughput: %.1f tokens/s, "
                "Avg draft throughput: %.1f tokens/s, Load: %.0f%%, KV cache usage: %.1f%%, "
                "Declined drafts: %d",
                sum(engine.heard_at > self._last_at for engine in engines),
                len(engines),
                len(core.sessions),
                new["prefill_tokens"] / seconds,
                new["draft_tokens"] / seconds,
                100 * core.fairness.load(now),
                100 * core.source.report().kv_cache_usage_perc,
                new["declined_drafts"],
            )
        self._last, self._last_at, self._was_busy = totals, now, is_busy
