"""Cutoffs, which are what `starsd control forget` leaves behind.

A cutoff is a name and a time: text of that name must be erased if its request began before that
time. The name is that of an engine's scope, of a request's own scope, or a cache salt.

Every engine and every replica holds a table of cutoffs. They exchange whole tables and keep the
newest order for each name, so the order of messages does not matter. Text passes only between ends
whose tables agree.

Each end has its times on its own clock, and a message's delay makes every conversion inexact. The
time of a text is always converted to the earliest that is possible, and that of a cutoff to the
latest. So old text can never slip past a cutoff, and newer text is lost only if its request began
within a round trip of the cutoff.
"""

from __future__ import annotations

import hashlib
import heapq
import math
import struct
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from starsd_vllm.protocol.scopes import DIGEST_BYTES, Owner

# The length of a lease. An engine that has heard from no replica for this long may have missed an
# order.
LEASE_S = 60.0
# A tenant's table has this many names at most. Past that, the oldest orders are dropped.
MAX_NAMES = 4096
MAX_ORDER_NUMBER = (1 << 63) - 1

# One `Cutoff` as it travels.
ENTRY = struct.Struct(f"<{DIGEST_BYTES}sqd")


class Cutoff(NamedTuple):
    """The newest order to forget one name."""

    name: bytes  # the name's digest
    # The order's Unix time in nanoseconds, on the clock of the machine that gave it. It is raised
    # if an earlier order for that name had a higher number. Every end has the same number.
    number: int
    time: float  # when the order was given, on the clock of the end that has this cutoff


class Cutoffs:
    """One tenant's table of cutoffs."""

    def __init__(self) -> None:
        self.by_name: dict[bytes, Cutoff] = {}  # `merge` replaces it, and never changes it.
        # A hash of the names and numbers. It leaves out the times, which differ between ends.
        self.checksum = b""

    def number_of(self, name: bytes) -> int:
        """The number of the name's newest order, or 0 if it has never been forgotten."""
        cutoff = self.by_name.get(name)
        return cutoff.number if cutoff else 0

    def time_for(self, scope: bytes, owner: Owner, among: Container[bytes] | None = None) -> float:
        """The cutoff time for this owner's text in that engine's scope, or -inf if there is none.

        With `among`, only the orders for those names count.
        """
        time = -math.inf
        for name in owner.names_in(scope):
            if name in self.by_name and (among is None or name in among):
                time = max(time, self.by_name[name].time)
        return time

    @property
    def complete_since(self) -> float:
        """The table has every order since this time. A full one may have dropped older orders."""
        if len(self.by_name) < MAX_NAMES:
            return -math.inf
        return min(cutoff.time for cutoff in self.by_name.values())

    def merge(self, cutoffs: Iterable[Cutoff], now: float, unix_now: float) -> list[bytes]:
        """Take the orders that are newer than the table's, and return their names.

        `now` is on the clock of the cutoffs' times, and `unix_now` is the same moment in Unix time.
        An order's number is a second reading of its time. The later reading counts, so that one
        wrong clock on the order's way can erase too much, but never too little.
        """
        newer: dict[bytes, Cutoff] = {}
        for name, number, time in sorted(cutoffs):
            if number <= self.number_of(name):
                continue
            age_by_number_s = unix_now - number / 1e9
            time = max(time, now - age_by_number_s)
            if name in self.by_name:
                time = max(time, self.by_name[name].time)
            # A peer may send a time that is NaN, which this comparison also turns into `now`.
            newer[name] = Cutoff(name, number, time if time < now else now)
        if newer:
            merged = (self.by_name | newer).values()
            newest = heapq.nlargest(MAX_NAMES, merged, key=lambda each: (each.number, each.name))
            self.by_name = {cutoff.name: cutoff for cutoff in newest}
            orders = b"".join(ENTRY.pack(name, number, 0) for name, number, _ in newest)
            self.checksum = hashlib.blake2b(orders, digest_size=8).digest()
        return [name for name in newer if name in self.by_name]

    def pack(self, offset_s: float = 0.0) -> bytes:
        """The table as it travels: on the replica's clock, which is `offset_s` ahead of ours."""
        return b"".join(
            ENTRY.pack(name, number, time + offset_s)
            for name, number, time in self.by_name.values()
        )


def unpack_cutoffs(packed: bytes, offset_s: float = 0.0) -> Iterator[Cutoff]:
    """The reverse of `Cutoffs.pack`. A partial entry at the end is ignored."""
    whole = packed[: len(packed) // ENTRY.size * ENTRY.size]
    for name, number, time in ENTRY.iter_unpack(whole):
        yield Cutoff(name, number, time - offset_s)
