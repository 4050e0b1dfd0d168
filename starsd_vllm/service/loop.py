"""The service's one loop: receive, schedule, run, send."""

from __future__ import annotations

import logging
import threading
import time
import traceback

from starsd_vllm.protocol import codec
from starsd_vllm.service.core import Core
from starsd_vllm.service.port import Port
from starsd_vllm.service.scheduler import Work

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

    def run(self, stop: threading.Event) -> None:
        core = self.core
        while not stop.is_set():
            self._receive(0 if core.has_work else IDLE_POLL_S)
            self._send()  # what needs no pass does not wait for one
            now = self._turned_at = time.monotonic()
            core.expire(now)
            if work := core.schedule(now):
                self._run(work)
                self._send()

    def trouble(self) -> str | None:
        if time.monotonic() - self._turned_at > STALL_S:
            return "stalled"
        return "failing" if self._num_failures >= MAX_FAILED_PASSES else None

    def _receive(self, timeout_s: float) -> None:
        for tenant in self._port.revoked_tenants(time.monotonic()):
            self.core.revoke(tenant)
        deadline = None
        for peer, sender, frame in self._port.receive(timeout_s):
            now = time.monotonic()
            self.core.receive(peer, sender, frame, now)
            deadline = deadline or now + MAX_RECEIVE_S
            if time.monotonic() > deadline:
                break

    def _run(self, work: list[Work]) -> None:
        started = time.monotonic()
        try:
            results = self.core.drafter.run([item.row for item in work])
        except Exception as error:
            # Without the exception's text, which may quote token ids.
            where = "".join(traceback.format_tb(error.__traceback__))
            logger.error("A pass failed with %s:\n%s", type(error).__name__, where)
            self._num_failures += 1
            self.core.fail(work)
        else:
            self._num_failures = 0
            self.core.finish(work, results, started, time.monotonic())

    def _send(self) -> None:
        for peer, message in self.core.take_messages(time.monotonic()):
            self._port.send(peer, codec.encode(message))
