"""`starsd control forget`: starts a new generation, and waits until every lease has seen it.

An engine that misses the news gets no renewal of its lease either, once all replicas have the news.
So when each has had it for a whole lease, every engine has heard it or has dropped its old answers.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from starsd_vllm.client.connection import Network
from starsd_vllm.client.control import Orders
from starsd_vllm.drafting.index import SWEEP_S
from starsd_vllm.protocol.generations import LEASE_S, MAX_GENERATION
from starsd_vllm.protocol.messages import VERSION, Forget, Forgotten
from starsd_vllm.protocol.text import plain

# After a lapse, an engine goes round its index. An idle one takes a moment to begin, and clocks run
# at slightly different rates.
WAIT_S = LEASE_S + SWEEP_S + 2.0
INTERVAL_S = 1.0
# A replica that loses the generation starts the wait again. It may do so this often.
MAX_WAITS = 5


@dataclass
class Outcome:
    """Both are by replica."""

    erased: dict[str, Forgotten] = field(default_factory=dict)  # its first confirmation
    problems: dict[str, str] = field(default_factory=dict)


class Forgetting:
    def __init__(
        self, network: Network, name: bytes, generation: int, clock: Callable[[], float]
    ) -> None:
        """`generation` is the calendar's time in nanoseconds."""
        self.outcome = Outcome()
        self._network, self._clock = network, clock
        self._orders = Orders(network, Forgotten, clock)
        self._name, self._generation = name, generation
        self._listed: set[str] = set()
        self._done_at, self._latest = -math.inf, ""  # and the replica that is waited for

    def begin(self, timeout_s: float) -> Outcome:
        """Have each replica erase the scope."""
        for _ in range(MAX_WAITS):
            if self._tell(timeout_s):
                return self.outcome
        self.outcome.problems = dict.fromkeys(self._listed, "its generation keeps changing.")
        return self.outcome

    def wait(self, timeout_s: float, on_progress: Callable[[float], None]) -> Outcome:
        """After `begin`. A replica may be away meanwhile, but each must confirm at the end."""
        give_up_at = self._clock() + MAX_WAITS * WAIT_S
        while True:
            left_s = self._done_at - (asked_at := self._clock())
            on_progress(max(0.0, 1 - left_s / WAIT_S))
            self._tell(timeout_s if left_s <= 0 else min(timeout_s, INTERVAL_S))
            if asked_at >= self._done_at:
                return self.outcome
            if asked_at >= give_up_at:
                self.outcome.problems[self._latest] = "it keeps restarting, and losing the order."
                return self.outcome
            while (pause_s := min(asked_at + INTERVAL_S, self._done_at) - self._clock()) > 0:
                self._network.wait([], pause_s)

    def _tell(self, timeout_s: float) -> bool:
        """Return whether the generation can stand."""
        order = Forget(VERSION, self._name, self._generation)
        replies = self._orders.tell_all(order, timeout_s)
        now, problems = self._clock(), dict[str, str]()
        # One that has left the list may have restarted and renewed leases just before.
        for label in self._listed - replies.keys():
            self._postpone(label, now + WAIT_S)
        self._listed, newest = set(replies), self._generation
        for label, reply in replies.items():
            if isinstance(reply, str) or reply.problem:
                problems[label] = reply if isinstance(reply, str) else plain(reply.problem)
            elif not self._is_ours(reply.generation):
                newest = max(newest, reply.generation + 1)
            else:
                self.outcome.erased.setdefault(label, reply)
                if reply.known_s < WAIT_S:
                    self._postpone(label, now + WAIT_S - reply.known_s)
        self.outcome.problems = problems
        if newest == self._generation:
            return True
        self._generation = min(newest, MAX_GENERATION)
        self._postpone(next(iter(replies)), now + WAIT_S)
        return False

    def _is_ours(self, generation: int) -> bool:
        """Only a command that has seen ours makes the next one, so that is as good as ours.

        Any other that is higher may be an older one, from a clock that was ahead.
        """
        return generation in (self._generation, self._generation + 1)

    def _postpone(self, label: str, done_at: float) -> None:
        if done_at > self._done_at:
            self._done_at, self._latest = done_at, label
