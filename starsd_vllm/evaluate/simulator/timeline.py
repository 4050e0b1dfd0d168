"""A simulated clock, on which a fleet's processes take turns.

Only one process runs at a time, and the clock stands still while it runs. When the process sleeps,
the clock jumps to the next alarm that is due. Alarms for the same time ring in the order in which
they were set, so the order of events does not depend on how the threads are scheduled.

A courier or a target waits in the middle of its own code, so each is a thread: a `Process`. A
thread that goes to sleep hands the turn to the next one itself. A service never waits, so it is
only a function that an `Alarm` calls.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import math
import threading
from collections.abc import Callable


class Alarm:
    """Calls `ring` once, at the earliest time that it has been set for since it last rang."""

    def __init__(self, timeline: Timeline, ring: Callable[[], None] | None) -> None:
        self.timeline = timeline
        self.ring = ring
        self.due_at = math.inf

    def set(self, at: float) -> None:
        if at < self.due_at:
            self.due_at = at
            self.timeline.enqueue(self)


class _Closed(BaseException):
    """Ends a process's thread. The product's own handlers of exceptions do not catch it."""


class Process(Alarm):
    """A thread that runs when its alarm rings."""

    def __init__(self, timeline: Timeline) -> None:
        super().__init__(timeline, None)
        self.turn = threading.Semaphore(0)  # Releasing this lets the thread run.
        self._may_be_woken = False

    def sleep(self, seconds: float, *, may_be_woken: bool = False) -> None:
        """Let the others run for this long. With `may_be_woken`, `wake` can end the sleep early."""
        timeline = self.timeline
        self._may_be_woken = may_be_woken
        self.set(timeline.now + seconds)
        following = timeline.next_process()
        if following is not self:
            following.turn.release()
            self.wait_for_turn()

    def wake(self, at: float) -> None:
        if self._may_be_woken:
            self.set(at)

    def wait_for_turn(self) -> None:
        self.turn.acquire()
        if self.timeline.is_closed:
            raise _Closed


class Timeline:
    """The clock, with its queue of alarms. Call `close` at the end, which ends the threads."""

    def __init__(self) -> None:
        self.now = 1000.0
        self.is_closed = False
        # A heap of each alarm's time, the order in which it was set, and the alarm.
        self._queue: list[tuple[float, int, Alarm]] = []
        self._order = itertools.count()
        self._threads: dict[Process, threading.Thread] = {}
        self._caller = Process(self)  # stands for the thread that calls `run`
        self._error: Exception | None = None

    def monotonic(self) -> float:
        return self.now

    def start(self, process: Process, run: Callable[[], None]) -> None:
        """Start the process's thread, which calls `run`. That function must never return."""

        def main() -> None:
            try:
                with contextlib.suppress(_Closed):
                    process.wait_for_turn()
                    run()
            except Exception as error:
                self._error = error
                self._caller.turn.release()

        self._threads[process] = threading.Thread(target=main, daemon=True)
        self._threads[process].start()
        process.set(self.now)

    def run(self, seconds: float) -> None:
        """Let this much time pass. Raises what any process has raised."""
        self._caller.sleep(seconds)
        if self._error:
            raise self._error

    def close(self) -> None:
        self.is_closed = True
        for process, thread in self._threads.items():
            process.turn.release()
            thread.join()

    def enqueue(self, alarm: Alarm) -> None:
        heapq.heappush(self._queue, (alarm.due_at, next(self._order), alarm))

    def next_process(self) -> Process:
        """Advance the clock and ring the alarms in order, until a process is due. Return it."""
        while not self.is_closed:
            at, _, alarm = heapq.heappop(self._queue)
            if at != alarm.due_at:  # This entry is stale: the alarm was then set to ring earlier.
                continue
            self.now = max(self.now, at)
            alarm.due_at = math.inf
            if isinstance(alarm, Process):
                return alarm
            assert alarm.ring
            alarm.ring()
        raise _Closed
