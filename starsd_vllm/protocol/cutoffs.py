"""What `forget` leaves behind: for each forgotten name, the time before which its text must go.

A name is that of an engine's scope, of a request's own scope, or a cache salt. Every engine and
replica holds a table of cutoffs. They exchange whole tables and keep the newest order for each
name, so the order of messages does not matter. Text passes only between ends whose tables agree.

Each holder has its times on its own clock, and a message's delay makes every conversion inexact.
Text is always converted to the earliest time that is possible, and a cutoff to the latest. So old
text can never slip past a cutoff, and newer text is lost only if it began within a round trip.
"""

from __future__ import annotations

import hashlib
import heapq
import math
import struct
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from starsd_vllm.protocol.scopes import DIGEST_BYTES, Owner

# An engine that has heard from no replica for this long may have missed an order.
LEASE_S = 60.0
# A tenant's table has this many names at most. Past that, the oldest orders are dropped.
MAX_NAMES = 4096
MAX_ORDER_NUMBER = (1 << 63) - 1

ENTRY = struct.Struct(f"<{DIGEST_BYTES}sqd")


class Cutoff(NamedTuple):
    name: bytes  # its digest
    # The order's Unix time in nanoseconds, on the clock of the machine that gave it. It is raised
    # if an earlier order for that name had a higher one. It is the same at every holder.
    number: int
    time: float  # on its holder's clock


class Cutoffs:
    """A tenant's table."""

    def __init__(self) -> None:
        self.by_name: dict[bytes, Cutoff] = {}  # It is replaced, and never changed.
        self.checksum = b""

    def number_of(self, name: bytes) -> int:
        """The number of the name's newest order, or 0 if it has never been forgotten."""
        cutoff = self.by_name.get(name)
        return cutoff.number if cutoff else 0

    def time_for(self, scope: bytes, owner: Owner, among: Container[bytes] | None = None) -> float:
        """This owner's text in that engine's scope must go if its request began earlier.

        With `among`, only the orders for those names count.
        """
        time = -math.inf
        for name in owner.names_in(scope):
            if name in self.by_name and (among is None or name in among):
                time = max(time, self.by_name[name].time)
        return time

    @property
    def complete_since(self) -> float:
        """A full table may have dropped orders that were given before this time."""
        if len(self.by_name) < MAX_NAMES:
            return -math.inf
        return min(cutoff.time for cutoff in self.by_name.values())

    def merge(self, cutoffs: Iterable[Cutoff], now: float, unix_now: float) -> list[bytes]:
        """Take the orders that are news, and return their names.

        An order's number is a second reading of its time. The later reading counts, so that one
        wrong clock on the order's way can erase too much, but never too little.
        """
        news: dict[bytes, Cutoff] = {}
        for name, number, time in sorted(cutoffs):
            if number <= self.number_of(name):
                continue
            time = max(time, now - (unix_now - number / 1e9))
            if name in self.by_name:
                time = max(time, self.by_name[name].time)
            news[name] = Cutoff(name, number, time if time < now else now)
        if news:
            merged = (self.by_name | news).values()
            newest = heapq.nlargest(MAX_NAMES, merged, key=lambda each: (each.number, each.name))
            self.by_name = {cutoff.name: cutoff for cutoff in newest}
            orders = b"".join(ENTRY.pack(name, number, 0) for name, number, _ in newest)
            self.checksum = hashlib.blake2b(orders, digest_size=8).digest()
        return [name for name in news if name in self.by_name]

    def pack(self, offset_s: float = 0.0) -> bytes:
        """The table as it travels, which is on the replica's clock. That is `offset_s` ahead."""
        return b"".join(
            ENTRY.pack(name, number, time + offset_s)
            for name, number, time in self.by_name.values()
        )


def unpack_cutoffs(packed: bytes, offset_s: float = 0.0) -> Iterator[Cutoff]:
    """The reverse of `Cutoffs.pack`."""
    whole = packed[: len(packed) // ENTRY.size * ENTRY.size]
    for name, number, time in ENTRY.iter_unpack(whole):
        yield Cutoff(name, number, time - offset_s)
