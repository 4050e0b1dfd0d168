"""Chooses a session's replica: that of its chat's last turn, or else the least loaded."""

from __future__ import annotations

import random
import zlib
from collections import OrderedDict
from typing import Generic, TypeVar

from starsd_vllm.client.replica import Replica
from starsd_vllm.client.session import Session
from starsd_vllm.protocol.tokens import TOKEN_BYTES

# The load that a session is taken to add, until its replica's reports show it.
SESSION_LOAD = 0.02
# Engines see the same reports. Without some noise, they would all pick the same replica.
JITTER = 0.15
# A next turn goes back unless that replica is full, and this much busier than another.
MAX_EXTRA_LOAD = 0.5
# Some chat templates end a prompt with tokens that the next turn leaves out.
UNSTABLE_TOKENS = 4
MAX_TEXTS = 1024

Value = TypeVar("Value")


class Placement:
    """A turn is known by its whole prompt, and draws at most one later turn to its replica.

    So a system prompt that all share draws nobody.
    """

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._turns = Prefixes[Replica]()

    def choose(self, session: Session, replicas: list[Replica], now: float) -> Replica:
        loads = {r: r.load + SESSION_LOAD * (1 + r.placed.value(now)) for r in replicas}
        best = min(replicas, key=lambda r: loads[r] * self._rng.uniform(1 - JITTER, 1 + JITTER))
        with memoryview(session.history) as history:
            prompt = history[: session.admission.prompt_len * TOKEN_BYTES]
            last = self._turns.take_longest(prompt[: -(UNSTABLE_TOKENS + 1) * TOKEN_BYTES])
            if last in loads and loads[last] < max(1, loads[best] + MAX_EXTRA_LOAD):
                best = last
            if stable := prompt[: -UNSTABLE_TOKENS * TOKEN_BYTES]:
                self._turns.put(stable, best)
        best.placed.add(1, now)
        return best


class Prefixes(Generic[Value]):
    """Finds the earlier text that a new one goes on from. It keeps only lengths and checksums."""

    def __init__(self) -> None:
        self._values: OrderedDict[tuple[int, int], Value] = OrderedDict()

    def put(self, text: bytes | bytearray | memoryview, value: Value) -> None:
        self._values[len(text), zlib.crc32(text)] = value
        if len(self._values) > MAX_TEXTS:
            self._values.popitem(last=False)

    def take_longest(self, text: memoryview) -> Value | None:
        """Remove the longest text that this one begins with, and return its value."""
        found = None
        checksum = 0
        start = 0
        for size in sorted({size for size, _ in self._values if size <= len(text)}):
            checksum = zlib.crc32(text[start:size], checksum)
            start = size
            if (size, checksum) in self._values:
                found = size, checksum
        return self._values.pop(found) if found else None
