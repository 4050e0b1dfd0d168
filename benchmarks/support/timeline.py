"""A simulated clock for a fleet's processes, each of which is a thread. Only one runs at a time.

So each process has a core of its own, however few this machine has. A host's computing is measured,
and passes on its clock. A simulated device's is free.
"""

import heapq
import itertools
import math
import threading
import time
from collections import deque

# One way, between two machines, with the sockets' own time.
LINK_S = 0.000_15


class Timeline:
    def __init__(self):
        self.now, self._queue, self._order = 1000.0, [], itertools.count()
        self._done, self._end, self.error = threading.Event(), math.inf, None

    def run(self, seconds):
        """Processes stay where they are afterwards."""
        self._end = self.now + seconds
        self._done.clear()
        self.pass_on()
        self._done.wait()
        if self.error:
            raise self.error

    def schedule(self, process, at):
        if at < process.due_at:
            process.due_at = at
            heapq.heappush(self._queue, (at, next(self._order), process))

    def pass_on(self):
        while self._queue and self._queue[0][0] < self._end and not self.error:
            at, _, process = heapq.heappop(self._queue)
            if at == process.due_at:
                self.now, process.due_at = max(self.now, at), math.inf
                process.turn.release()
                return
        self._done.set()


class Process:
    def __init__(self, timeline, run, is_host=True):
        self.timeline, self._is_host, self.due_at = timeline, is_host, math.inf
        self.turn, self._began_at, self._free_at = threading.Lock(), None, math.inf
        self.busy_s = 0.0
        self.turn.acquire()

        def main():
            self._resume()
            try:
                run()
            except Exception as error:
                timeline.error = error
            timeline.pass_on()

        threading.Thread(target=main, daemon=True).start()
        timeline.schedule(self, timeline.now)

    def monotonic(self):
        is_computing = self._is_host and self._began_at is not None
        return self.timeline.now + (time.thread_time() - self._began_at if is_computing else 0)

    def sleep(self, seconds, is_woken=False):
        """Others catch up with what it has computed. If it `is_woken`, they may end the sleep."""
        now, self._began_at = self.monotonic(), None
        self.busy_s += now - self.timeline.now
        self._free_at = now if is_woken else math.inf
        self.timeline.schedule(self, now + seconds)
        self.timeline.pass_on()
        self._resume()

    def wake(self, at):
        self.timeline.schedule(self, max(at, self._free_at))

    def _resume(self):
        self.turn.acquire()
        self._began_at, self._free_at = time.thread_time(), math.inf


class Wire:
    """An engine's network and its one transport. Each end sets its `process`."""

    def __init__(self, service):
        self.service, self.process, self.down = service, None, deque()
        self.peer, self._listed = b"%d" % len(service.wires), {"simulated": ()}
        service.wires[self.peer] = self

    def addresses(self, now):
        return self._listed

    def connect(self, addresses):
        return self

    def wait(self, transports, timeout_s):
        self.process.sleep(min(timeout_s, self.next_in_s()), is_woken=bool(transports))

    def next_in_s(self):
        return max(self.down[0][0] - self.process.monotonic(), 0) if self.down else math.inf

    def send(self, frame, parts=()):
        self.service.deliver(self.process.monotonic() + LINK_S, self.peer, frame)
        return True

    def receive(self):
        return self.down.popleft()[1] if self.next_in_s() == 0 else None

    def reset(self):
        self.down.clear()

    def diagnosis(self):
        return "simulated"
