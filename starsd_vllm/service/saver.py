"""Saves the memory and the adapters in `--state-dir`, on a thread beside the loop."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from starsd_vllm.sources.memory.source import Memory
from starsd_vllm.sources.memory.store import Store

logger = logging.getLogger(__name__)

# Saves are this far apart, or further, so that they take at most this part of the time.
MIN_INTERVAL_S, MAX_BUSY = 5.0, 0.01
RETRY_S = 60.0

# It is told why the disk may still hold erased text, or else nothing.
Waiter = Callable[[str], None]


class Adapters(Protocol):
    def has_news(self) -> bool: ...

    def saving(self) -> Callable[[], None]:
        """Another thread may run it."""


class Saver:
    def __init__(self, memory: Memory, store: Store, adapters: Adapters | None = None) -> None:
        """It begins by restoring what was saved."""
        self._memory, self._store = memory, store
        self._adapters = adapters
        memory.restore(contents := store.read(), time.monotonic())
        num_saved = sum(len(piece) for _, pieces in contents.texts for piece in pieces)
        logger.info("Restored %d of %d saved tokens.", memory.archive.num_tokens, num_saved)
        self._thread = ThreadPoolExecutor(1, "starsd-saver")
        self._running: tuple[Future[float], list[Waiter]] | None = None
        self._waiters: list[Waiter] = []
        self._erasures: list[tuple[str, bytes]] = []  # one for each of those
        # What was too old or too much must leave the disk too.
        is_whole = memory.archive.num_tokens == num_saved
        self._num_saved_changes, self._due_at = memory.archive.num_changes - (not is_whole), 0.0

    def after_erasure(self, tenant: str, name: bytes, waiter: Waiter) -> None:
        """Save at once. A save that is running began too early to count."""
        self._waiters.append(waiter)
        self._erasures.append((tenant, name))

    def turn(self, now: float) -> None:
        if self._running and self._running[0].done():
            self._end(now)
        if not self._running and (self._waiters or (now >= self._due_at and self._has_news())):
            self._begin(now)

    def close(self) -> None:
        """Save what is new, and wait for that."""
        self._end(now := time.monotonic())
        if self._waiters or self._has_news():
            self._begin(now)
            self._end(now)
        self._thread.shutdown()

    def _has_news(self) -> bool:
        has_text = self._num_saved_changes != self._memory.archive.num_changes
        return has_text or bool(self._adapters and self._adapters.has_news())

    def _begin(self, now: float) -> None:
        writes: list[Callable[[], None]] = [
            functools.partial(self._store.erase, *each) for each in self._erasures
        ]
        writes.append(functools.partial(self._store.write, self._memory.contents(now)))
        writes += [self._adapters.saving()] if self._adapters else []
        saving, self._erasures = self._thread.submit(_save, writes), []
        self._running, self._waiters = (saving, self._waiters), []
        self._num_saved_changes = self._memory.archive.num_changes

    def _end(self, now: float) -> None:
        if self._running is None:
            return
        (saving, waiters), self._running = self._running, None
        try:
            problem, self._due_at = "", now + max(MIN_INTERVAL_S, saving.result() / MAX_BUSY)
        except OSError as error:
            problem = f"it cannot write to {self._store.folder}: {error.strerror}."
            logger.error("The last saved memory stays, since %s", problem)
            self._num_saved_changes, self._due_at = -1, now + RETRY_S
        for waiter in waiters:
            waiter(problem)


def _save(writes: Sequence[Callable[[], None]]) -> float:
    """Return how long it took."""
    started = time.monotonic()
    for write in writes:
        write()
    return time.monotonic() - started
