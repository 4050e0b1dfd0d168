"""The line of statistics that an engine logs while it steps."""

from __future__ import annotations

import copy
import logging
from collections.abc import Sequence

from msgspec.structs import astuple

from starsd_vllm.client.replica import Replica
from starsd_vllm.protocol.gain import live_gain
from starsd_vllm.protocol.messages import Counters

logger = logging.getLogger(__name__)

INTERVAL_S = 10.0  # as vLLM's own


class StatsLog:
    def __init__(self) -> None:
        self._last = Counters()
        self._due_at: float | None = None

    def note(self, totals: Counters, replicas: Sequence[Replica] | None, now: float) -> None:
        """An engine with no endpoint has None for its replicas."""
        self._due_at = self._due_at or now + INTERVAL_S
        if now < self._due_at or totals.drafts == self._last.drafts:
            return
        new = Counters(*(a - b for a, b in zip(astuple(totals), astuple(self._last), strict=True)))
        self._last, self._due_at = copy.copy(totals), now + INTERVAL_S
        rate = 1 + new.accepted_tokens / new.drafts
        parts = [f"Tokens per step: {rate:.2f}"]
        if gain := live_gain(new):
            parts += [f"Gain: {gain.ratio - 1:+.0%}"]
        elif replicas is None:
            parts += [f"Gain: {rate - 1:+.0%} over plain decoding"]
        if replicas is not None:
            num_up = sum(replica.link.is_up for replica in replicas)
            parts.insert(0, f"Draft replicas up: {num_up} of {len(replicas)}")
            parts += [f"Avg wait: {1000 * new.wait_seconds / new.steps:.1f} ms"]
            parts += [f"Drafts at hand: {new.hits / new.drafts:.0%}"]
            parts += [f"Missed: {new.misses / new.drafts:.0%}"]
        if num_followed := new.predicted_tokens + new.mispredicted_tokens:
            parts += [f"Predictions right: {new.predicted_tokens / num_followed:.0%} of tokens"]
        if new.refused_predictions:
            parts += [f"Predictions refused: {new.refused_predictions}"]
        logger.info("%s", ", ".join(parts))
