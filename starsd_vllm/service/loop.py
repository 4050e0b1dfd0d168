"""The service's one loop: receive, schedule, run, send."""

from __future__ import annotations

import logging
import math
import time

from starsd_vllm.errors import without_text
from starsd_vllm.protocol import codec
from starsd_vllm.service.core import Core
from starsd_vllm.service.port import Port
from starsd_vllm.service.scheduler import Work
from starsd_vllm.service.stats import StatsLog

logger = logging.getLogger(__name__)

IDLE_POLL_S = 0.1
# A flood of messages must not keep the model from running.
MAX_RECEIVE_S = 0.02
STALL_S = 30.0
MAX_FAILED_PASSES = 8


class Loop:
    def __init__(self, core: Core, port: Port) -> None:
        self.core = core
        self._port = port
        self._turned_at = time.monotonic()
        self._num_failures = 0  # in a row
        self._stop_at = math.inf
        self._stats = StatsLog(core, self._turned_at)

    def run(self) -> None:
        core = self.core
        while self._goes_on():
            self._receive(0 if core.has_work else IDLE_POLL_S)
            self._send()  # what needs no pass does not wait for one
            now = self._turned_at = time.monotonic()
            core.expire(now)
            if work := core.schedule(now):
                self._run(work)
                self._send()
            self._stats.note(now)

    def stop(self, within_s: float) -> None:
        """Drain for at most this long. A signal handler, or any thread, may call this."""
        self._stop_at = min(self._stop_at, time.monotonic() + within_s)

    def state(self) -> str:
        if time.monotonic() - self._turned_at > STALL_S:
            return "stalled"
        if self._num_failures >= MAX_FAILED_PASSES:
            return "failing"
        return "ready" if self._stop_at == math.inf else "draining"

    def _goes_on(self) -> bool:
        if self._stop_at == math.inf:
            return True
        if not self.core.registry.draining:
            logger.info("Draining %d sessions.", len(self.core.sessions))
            self.core.drain()
        now = time.monotonic()
        return now < self._stop_at and self.core.has_live_sessions(now)

    def _receive(self, timeout_s: float) -> None:
        for tenant in self._port.revoked_tenants(time.monotonic()):
            self.core.revoke(tenant)
        deadline = None
        for peer, sender, frames in self._port.receive(timeout_s):
            now = time.monotonic()
            self.core.receive(peer, sender, frames, now)
            deadline = deadline or now + MAX_RECEIVE_S
            if time.monotonic() > deadline:
                break

    def _run(self, work: list[Work]) -> None:
        started = time.monotonic()
        try:
            results = self.core.drafter.run([item.row for item in work])
        except Exception as error:
            logger.error("A pass failed with %s", without_text(error))
            self._num_failures += 1
            self.core.fail(work)
        else:
            self._num_failures = 0
            self.core.finish(work, results, started, time.monotonic())

    def _send(self) -> None:
        for peer, message in self.core.take_messages(time.monotonic()):
            self._port.send(peer, codec.encode(message))
