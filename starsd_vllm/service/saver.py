"""Saves the memory and the adapters in `--state-dir`, on a thread beside the loop."""

from __future__ import annotations

import functools
import logging
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Protocol

from starsd_vllm.errors import StarSDError
from starsd_vllm.memory.scope_logs import Memory
from starsd_vllm.memory.store import Contents, Store
from starsd_vllm.service import clock

logger = logging.getLogger(__name__)

# Saves are this far apart, or further, so that they take at most this part of the time.
MIN_INTERVAL_S = 5.0
MAX_BUSY = 0.01
RETRY_S = 60.0
# Two readings of the same clocks differ by less than this.
MIN_STEP_S = 0.1

# It is told why the disk may still hold erased text, or else nothing.
Waiter = Callable[[str], None]
Names = set[tuple[str, bytes | None]]  # as `Store.erase` takes them


class Adapters(Protocol):
    def has_news(self) -> bool: ...

    def saving(self) -> Callable[[], None]:
        """Another thread may run it."""


class _Save(NamedTuple):
    seconds: Future[float]
    erased: Names
    waiters: list[Waiter]


class Saver:
    def __init__(
        self,
        memory: Memory,
        store: Store,
        adapters: Sequence[Adapters] = (),
        *,
        may_trim: bool = False,
    ) -> None:
        """It begins by restoring what was saved."""
        self._memory = memory
        self._store = store
        self._adapters = adapters
        contents = store.read()
        memory.restore(contents, clock.now())
        memory.on_erasure = self._note_erasure
        num_saved = sum(chunk.size for _, chunks in contents.texts for chunk in chunks)
        # Very short answers are bounded by their number too, which a running service may exceed a
        # little. Trimming those is no sign of a wrong flag.
        has_less_room = memory.capacity < max(num_saved, contents.capacity)
        if memory.has_overflowed and has_less_room and not may_trim:
            raise StarSDError(
                f"the {num_saved:,} tokens that are saved in {store.folder} do not fit in "
                f"--memory-tokens {memory.capacity}. Raise that, or add --trim-state to erase the "
                "oldest answers for good."
            )
        logger.info("Restored %d of %d saved tokens.", memory.num_tokens, num_saved)
        if any(each.is_paused for each in memory.pauses.values()):
            logger.warning("Restored a pause. `starsd control ENDPOINT resume` ends it.")
        self._thread = ThreadPoolExecutor(1, "starsd-saver")
        self.num_failures = 0
        self._running: _Save | None = None
        self._erased: Names = set()  # and not yet from the disk
        self._waiters: list[Waiter] = []
        # What was too old or too much must leave the disk too, and so must times in the future.
        is_ahead = contents.newest_time() > memory.time(clock.now())
        is_whole = memory.num_tokens == num_saved and not is_ahead
        self._num_saved_changes = memory.num_changes - (not is_whole)
        self._due_at = 0.0
        self._sweep_at = 0.0 if memory.max_age_s else math.inf

    def when_saved(self, waiter: Waiter, *, only_erasures: bool) -> None:
        """Call it once all that is in memory now has reached the disk, or just the erasures.

        `forget` repeats its order every second, and the repeats must not each cost a save.
        """
        if self._erased or not only_erasures:
            self._waiters.append(waiter)
        elif self._running and self._running.erased:
            self._running.waiters.append(waiter)
        else:
            waiter("")

    def turn(self, now: float) -> None:
        if self._running and self._running.seconds.done():
            self._end(now)
        if self._running:
            return
        if self._waiters or (now >= self._due_at and self._has_news()):
            self._begin(now)
        if now >= self._sweep_at:
            self._sweep_at = now + MIN_INTERVAL_S
            oldest = self._memory.time(self._sweep_at) - (self._memory.max_age_s or math.inf)
            self._thread.submit(self._store.expire, oldest)

    def close(self) -> None:
        """Save what is new, and wait for that. Raises StarSDError if the disk refuses."""
        now = clock.now()
        problem = self._end(now)
        if self._has_news():
            self._begin(now)
            problem = self._end(now)
        self._thread.shutdown()
        if problem:
            raise StarSDError(f"the newest answers and orders are not saved, since {problem}")

    def _note_erasure(self, tenant: str, name: bytes | None) -> None:
        """Save at once. A save that is running began too early to count."""
        self._erased.add((tenant, name))
        self._due_at = 0.0

    def _has_news(self) -> bool:
        has_text = self._num_saved_changes != self._memory.num_changes
        return has_text or bool(self._erased) or any(each.has_news() for each in self._adapters)

    def _begin(self, now: float) -> None:
        writes: list[Callable[[], None]] = [functools.partial(self._store.erase, self._erased)]
        # If the wall clock has been set back since the start, our calendar is ahead of it.
        ahead_s = self._memory.offset_s - clock.unix_offset_s()
        writes.append(functools.partial(self._write, self._memory.contents(), ahead_s))
        writes += [each.saving() for each in self._adapters]
        self._running = _Save(self._thread.submit(_save, writes), self._erased, self._waiters)
        self._erased = set()
        self._waiters = []
        self._num_saved_changes = self._memory.num_changes

    def _write(self, contents: Contents, ahead_s: float) -> None:
        self._store.write(contents.set_back(ahead_s) if ahead_s > MIN_STEP_S else contents)

    def _end(self, now: float) -> str:
        """Wait for the running save. Return why it failed, or else nothing."""
        if self._running is None:
            return ""
        (seconds, erased, waiters) = self._running
        self._running = None
        try:
            pause_s = max(MIN_INTERVAL_S, seconds.result() / MAX_BUSY)
            problem = ""
            # Expired text must not stay on the disk for long, even if saving is slow.
            pause_s = min(pause_s, max(MIN_INTERVAL_S, (self._memory.max_age_s or math.inf) / 100))
            self._due_at = now if self._erased else now + pause_s
        except OSError as error:
            problem = f"it cannot write to {self._store.folder}: {error.strerror}."
            logger.error("The last saved memory stays, since %s", problem)
            self._erased |= erased
            self.num_failures += 1
            self._num_saved_changes = -1
            self._due_at = now + RETRY_S
        for waiter in waiters:
            waiter(problem)
        return problem


def _save(writes: Sequence[Callable[[], None]]) -> float:
    """Return how long it took."""
    started = time.monotonic()
    for write in writes:
        write()
    return time.monotonic() - started
