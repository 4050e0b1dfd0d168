"""Saves the shared answers, the orders and the adapters in `--state-dir`.

The loop takes a copy of the state, and a thread writes it, so the disk never holds up a
pass. One save runs at a time. Ordinary changes are saved at intervals. An erasure is saved at once,
and so is whatever an order of `starsd control` waits for.
"""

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

# Saves are at least this far apart. If saving is slow they are further apart, so that it takes at
# most MAX_SAVING_SHARE of the time.
MIN_INTERVAL_S = 5.0
MAX_SAVING_SHARE = 0.01
# The time from a failed save to the next try.
RETRY_S = 60.0
# Two readings of the offset between the same two clocks differ by less than this. A larger
# difference means that the system clock has been set.
MIN_CLOCK_STEP_S = 0.1

# A callback for the end of a save. It gets the reason if saving has failed, or an empty string.
Waiter = Callable[[str], None]
# Pairs of a tenant and a name that was erased, or None for all names, as `Store.erase` takes them.
Names = set[tuple[str, bytes | None]]


class Adapters(Protocol):
    """The files of one draft model's adapters."""

    def has_news(self) -> bool:
        """Whether an adapter has changed since the last save."""

    def saving(self) -> Callable[[], None]:
        """Return a function that saves the adapters as they are now. Any thread may run it."""


class _Save(NamedTuple):
    """A save that the thread is running."""

    seconds: Future[float]  # how long it took
    erased: Names  # the erasures that it carries out on the disk
    waiters: list[Waiter]


class Saver:
    """Keeps the state folder up to date. Call it only from the loop's thread."""

    def __init__(
        self,
        memory: Memory,
        store: Store,
        adapters: Sequence[Adapters] = (),
        *,
        may_trim: bool = False,
    ) -> None:
        """Restore what the store has.

        If the saved answers no longer fit, this raises StarSDError, unless it `may_trim` them.
        """
        self._memory = memory
        self._store = store
        self._adapters = adapters
        contents = store.read()
        memory.restore(contents, clock.now())
        memory.on_erasure = self._note_erasure
        num_saved = sum(chunk.size for _, chunks in contents.texts for chunk in chunks)
        # A log also limits its number of answers, and a running service may exceed that limit a
        # little. So restoring very short answers may trim some, although no flag is wrong.
        is_capacity_too_low = memory.capacity < max(num_saved, contents.capacity)
        if memory.has_overflowed and is_capacity_too_low and not may_trim:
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
        self._erased: Names = set()  # erased from the logs, but not yet from the disk
        self._waiters: list[Waiter] = []  # those that wait for the next save
        self._due_at = 0.0  # when the next save may begin
        # When to next delete the files that are older than `--memory-max-age`.
        self._sweep_at = 0.0 if memory.max_age_s else math.inf
        # The `Memory.num_changes` that the disk has. Any other number means that a save is needed.
        self._num_saved_changes = memory.num_changes
        # Text that was too old or too much must leave the disk too, and so must future times.
        has_future_times = contents.newest_time() > memory.time(clock.now())
        if memory.num_tokens != num_saved or has_future_times:
            self._num_saved_changes -= 1

    def when_saved(self, waiter: Waiter, *, only_erasures: bool) -> None:
        """Call `waiter` once the disk has everything that the service holds now.

        With `only_erasures`, it is enough that the disk has all erasures. `forget` repeats its
        order every second, and the repeats must not each cost a save.
        """
        if self._erased or not only_erasures:
            self._waiters.append(waiter)
        elif self._running and self._running.erased:
            self._running.waiters.append(waiter)
        else:
            waiter("")

    def turn(self, now: float) -> None:
        """Finish the running save if it is done, and begin the next if one is due."""
        if self._running and self._running.seconds.done():
            self._end(now)
        if self._running:
            return
        if self._waiters or (now >= self._due_at and self._has_changes()):
            self._begin()
        if now >= self._sweep_at:
            self._sweep_at = now + MIN_INTERVAL_S
            oldest = self._memory.time(self._sweep_at) - (self._memory.max_age_s or math.inf)
            self._thread.submit(self._store.expire, oldest)

    def close(self) -> None:
        """Save what is new, and wait for that. Raises StarSDError if the disk refuses."""
        now = clock.now()
        problem = self._end(now)
        if self._has_changes():
            self._begin()
            problem = self._end(now)
        self._thread.shutdown()
        if problem:
            raise StarSDError(f"the newest answers and orders are not saved, since {problem}")

    def _note_erasure(self, tenant: str, name: bytes | None) -> None:
        """Make a save due at once. One that is already running began too early to count."""
        self._erased.add((tenant, name))
        self._due_at = 0.0

    def _has_changes(self) -> bool:
        """Whether the disk lacks anything."""
        has_log_changes = self._num_saved_changes != self._memory.num_changes
        if has_log_changes or self._erased:
            return True
        return any(each.has_news() for each in self._adapters)

    def _begin(self) -> None:
        """Copy what must be saved, and hand it to the thread."""
        # If the system clock has been set back since the start, our times are this far ahead of it.
        ahead_s = self._memory.offset_s - clock.unix_offset_s()
        writes: list[Callable[[], None]] = [
            functools.partial(self._store.erase, self._erased),
            functools.partial(self._write, self._memory.contents(), ahead_s),
            *(each.saving() for each in self._adapters),
        ]
        self._running = _Save(self._thread.submit(_save, writes), self._erased, self._waiters)
        self._erased = set()
        self._waiters = []
        self._num_saved_changes = self._memory.num_changes

    def _write(self, contents: Contents, ahead_s: float) -> None:
        self._store.write(contents.set_back(ahead_s) if ahead_s > MIN_CLOCK_STEP_S else contents)

    def _end(self, now: float) -> str:
        """Wait for the running save, and tell its waiters. Return why it failed, if it did."""
        if self._running is None:
            return ""
        seconds, erased, waiters = self._running
        self._running = None
        problem = ""
        try:
            interval_s = self._interval_after(seconds.result())
            self._due_at = now if self._erased else now + interval_s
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

    def _interval_after(self, save_s: float) -> float:
        """The time from a save that took this long to the next."""
        # Expired text must not stay on the disk for long, even if saving is slow. So the interval
        # is at most a hundredth of `--memory-max-age`.
        longest_s = (self._memory.max_age_s or math.inf) / 100
        return max(MIN_INTERVAL_S, min(save_s / MAX_SAVING_SHARE, longest_s))


def _save(writes: Sequence[Callable[[], None]]) -> float:
    """Run the writes in order. Return how long they took."""
    started = time.monotonic()
    for write in writes:
        write()
    return time.monotonic() - started
