"""The service's one loop, which gives `Core` its I/O and its clock.

Each round receives messages, collects the running pass if it is done, launches the next, and sends
replies. While a GPU runs a pass, the loop sends the last pass's guesses, takes in steps and queues
their work. So between two passes, it only has to store the tokens of one and pick the rows of the
next. On a CPU, and for a head, a pass runs in the loop's own thread, and messages wait for it.

Under `--learn`, a slice of training may run instead of a pass. `Core.next_learning` says when.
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

# How long an idle loop waits for a message before it does its upkeep.
IDLE_POLL_S = 0.1
# How often the `--keys` folder is checked for new and revoked keys.
RESCAN_S = 0.5
# A round stops receiving after this long, so that a flood of messages cannot keep passes out.
MAX_RECEIVE_S = 0.02
# /health fails if a round or a pass takes this long, or after this many failed passes in a row.
STALL_S = 30.0
MAX_FAILED_PASSES = 8
STATS_INTERVAL_S = 10.0  # the same as vLLM's

_UNKNOWN_KEY = Refusal("revoked", "its key_file is not in --keys, or has been revoked.")

Result = TypeVar("Result")


class Loop:
    """Runs a core on a router's messages."""

    def __init__(self, core: Core, router: Router) -> None:
        self.core = core
        self._router = router
        self._progress_at = clock.now()  # the last time that a round found no pass running
        self._stop_at = math.inf
        self._scan_at = 0.0
        self._stats = StatsLog(core, self._progress_at)

    def run(self) -> None:
        """Serve until `stop` has been called and the sessions have drained."""
        core = self.core
        has_work = False
        while self._should_run():
            # A poll may oversleep. So it waits for only half of what remains of a running pass, and
            # the loop spins through the pass's last moments.
            is_busy = has_work or core.has_chores
            self._receive(core.remaining_s(clock.now()) / 2 if is_busy else IDLE_POLL_S)
            now = clock.now()
            core.collect(now)
            if core.launched_at is None:
                self._progress_at = now
                if not core.device.overlaps:
                    self._send()  # The pass will block the loop, and these replies need not wait.
                has_work = self._train() or core.launch(clock.now())
                core.collect(clock.now())
            if core.saver:
                core.saver.turn(now)
                core.totals.failed_saves = core.saver.num_failures
            self._send()
            self._timed(core.keep_up, now)
            self._stats.log_if_due(now)

    def stop(self, within_s: float) -> None:
        """Drain, and stop within this time. A signal handler or any thread may call this."""
        self._stop_at = min(self._stop_at, clock.now() + within_s)

    def state(self) -> str:
        """The word that /health answers with. Only "ready" is healthy."""
        if clock.now() - self._progress_at > STALL_S:
            return "stalled"
        if self.core.device.num_failures >= MAX_FAILED_PASSES:
            return "failing"
        return "ready" if self._stop_at == math.inf else "draining"

    def _should_run(self) -> bool:
        """Whether to run another round. The first call after `stop` begins the draining."""
        if self._stop_at == math.inf:
            return True
        if not self.core.registry.draining:
            logger.info("Draining %d sessions.", self.core.device.num_sessions)
            self.core.drain()
        now = clock.now()
        return now < self._stop_at and self.core.has_live_sessions(now)

    def _receive(self, timeout_s: float) -> None:
        """Give the core the messages that have arrived, waiting this long for the first."""
        if self._router.tenants:
            self._rescan_keys(self._router.tenants, clock.now())
        deadline = None
        num_refused_keys = self._router.num_refused_keys
        for peer, tenant, frames in self._router.receive(timeout_s):
            now = clock.now()
            self._timed(self.core.receive, peer, tenant, frames, now)
            deadline = deadline or now + MAX_RECEIVE_S
            if clock.now() > deadline:
                break
        if self._router.num_refused_keys > num_refused_keys:
            self.core.registry.note_refused(UNNAMED, _UNKNOWN_KEY, clock.now())

    def _rescan_keys(self, tenants: Tenants, now: float) -> None:
        """If that is due, tell the core which tenants have keys, and which have lost one."""
        if now >= self._scan_at:
            self._scan_at = now + RESCAN_S
            for tenant in tenants.refresh():
                self.core.revoke(tenant)
            if tenants.names is not None:
                self.core.forgetting.note_tenants(tenants.names, tenants.identity, now)

    def _train(self) -> bool:
        """Run one slice of training if the core allows it. Return whether one ran."""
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
        """Call the function, and count its time toward the service's load."""
        started = clock.now()
        result = function(*arguments)
        self.core.device.note_loop(clock.now() - started, started)
        return result


class StatsLog:
    """Logs a line of statistics at intervals, for as long as messages keep arriving."""

    def __init__(self, core: Core, now: float) -> None:
        self._core = core
        self._last_totals = core.all_totals()
        self._last_at = now
        self._was_busy = False

    def log_if_due(self, now: float) -> None:
        seconds = now - self._last_at
        if seconds < STATS_INTERVAL_S:
            return
        core = self._core
        totals = core.all_totals()
        engines = core.registry.real_engines()
        new = {name: total - self._last_totals[name] for name, total in totals.items()}
        is_busy = new["received_bytes"] > 0
        if is_busy or self._was_busy:  # One more line shows that the service has gone idle.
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
        self._last_totals = totals
        self._last_at = now
        self._was_busy = is_busy
