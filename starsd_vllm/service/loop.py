"""The service's one loop: receive, collect, launch, send.

A device runs its pass while the loop sends the last one's guesses, takes in steps, commits them and
queues their work. Between two passes, the loop only stores one's tokens and picks the other's rows.
Under `--learn`, a slice of training takes the place of a pass that has nothing likely to draft.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from typing import TypeVar

from starsd_vllm.protocol import codec
from starsd_vllm.protocol.messages import Refusal
from starsd_vllm.security.keys import Tenants
from starsd_vllm.service import clock
from starsd_vllm.service.core import Core
from starsd_vllm.service.registry import UNNAMED
from starsd_vllm.service.router import Router

logger = logging.getLogger(__name__)


IDLE_POLL_S = 0.1
RESCAN_S = 0.5  # of the keys
# A flood of messages must not keep the model from running.
MAX_RECEIVE_S = 0.02
STALL_S = 30.0
MAX_FAILED_PASSES = 8
STATS_INTERVAL_S = 10.0  # as vLLM's own

_UNKNOWN_KEY = Refusal("revoked", "its key_file is not in --keys, or has been revoked.")

Result = TypeVar("Result")


class Loop:
    def __init__(self, core: Core, router: Router) -> None:
        self.core = core
        self._router = router
        self._progress_at = clock.now()  # when no pass was last running
        self._stop_at = math.inf
        self._scan_at = 0.0
        self._stats = StatsLog(core, self._progress_at)

    def run(self) -> None:
        core = self.core
        has_work = False
        while self._goes_on():
            # A poll may oversleep, so the last of a running pass is spent spinning.
            is_busy = has_work or core.has_chores
            self._receive(core.remaining_s(clock.now()) / 2 if is_busy else IDLE_POLL_S)
            now = clock.now()
            core.collect(now)
            if core.launched_at is None:
                self._progress_at = now
                if not core.device.overlaps:
                    self._send()  # what needs no pass does not wait for one
                has_work = self._learn() or core.launch(clock.now())
                core.collect(clock.now())
            if core.saver:
                core.saver.turn(now)
                core.totals.failed_saves = core.saver.num_failures
            self._send()
            self._timed(core.keep_up, now)
            self._stats.note(now)

    def stop(self, within_s: float) -> None:
        """Drain for at most this long. A signal handler, or any thread, may call this."""
        self._stop_at = min(self._stop_at, clock.now() + within_s)

    def state(self) -> str:
        if clock.now() - self._progress_at > STALL_S:
            return "stalled"
        if self.core.device.num_failures >= MAX_FAILED_PASSES:
            return "failing"
        return "ready" if self._stop_at == math.inf else "draining"

    def _goes_on(self) -> bool:
        if self._stop_at == math.inf:
            return True
        if not self.core.registry.draining:
            logger.info("Draining %d sessions.", self.core.device.num_sessions)
            self.core.drain()
        now = clock.now()
        return now < self._stop_at and self.core.has_live_sessions(now)

    def _receive(self, timeout_s: float) -> None:
        if tenants := self._router.tenants:
            self._follow(tenants, clock.now())
        deadline = None
        num_refused_keys = self._router.num_refused_keys
        for peer, sender, frames in self._router.receive(timeout_s):
            now = clock.now()
            self._timed(self.core.receive, peer, sender, frames, now)
            deadline = deadline or now + MAX_RECEIVE_S
            if clock.now() > deadline:
                break
        if self._router.num_refused_keys > num_refused_keys:
            self.core.registry.note_refused(UNNAMED, _UNKNOWN_KEY, clock.now())

    def _follow(self, tenants: Tenants, now: float) -> None:
        if now >= self._scan_at:
            self._scan_at = now + RESCAN_S
            for tenant in tenants.refresh():
                self.core.revoke(tenant)
            if tenants.names is not None:
                self.core.forgetting.note_tenants(tenants.names, tenants.identity, now)

    def _learn(self) -> bool:
        """Run one slice, if there is time for it. Messages are read again before the next."""
        learning = self.core.next_learning()
        if learning is None:
            return False
        self._send()
        started = clock.now()
        learning.run_slice()
        self.core.note_slice(clock.now() - started)
        return True

    def _send(self) -> None:
        for peer, message in self._timed(self.core.take_messages, clock.now()):
            self._router.send(peer, codec.encode(message))

    def _timed(self, function: Callable[..., Result], *arguments: object) -> Result:
        started = clock.now()
        result = function(*arguments)
        self.core.device.note_loop(clock.now() - started, started)
        return result


class StatsLog:
    """The line of statistics that the service logs while it works."""

    def __init__(self, core: Core, now: float) -> None:
        self._core = core
        self._last = core.all_totals()
        self._last_at = now
        self._was_busy = False

    def note(self, now: float) -> None:
        if (seconds := now - self._last_at) < STATS_INTERVAL_S:
            return
        core = self._core
        last = self._last
        totals = core.all_totals()
        engines = core.registry.real_engines()
        new = {name: total - last[name] for name, total in totals.items()}
        is_busy = new["received_bytes"] > 0
        if is_busy or self._was_busy:  # the last line shows that it has gone idle
            logger.info(
                "Engines heard: %d of %d, Sessions: %d, Avg prompt throughput: %.1f tokens/s, "
                "Avg draft throughput: %.1f tokens/s, Load: %.0f%%, KV cache usage: %.1f%%, "
                "Declined drafts: %d",
                sum(engine.heard_at > self._last_at for engine in engines),
                len(engines),
                core.device.num_sessions,
                new["prefill_tokens"] / seconds,
                new["draft_tokens"] / seconds,
                100 * core.device.load(now),
                100 * core.device.kv_cache_usage(),
                new["declined_drafts"],
            )
        self._last = totals
        self._last_at = now
        self._was_busy = is_busy
