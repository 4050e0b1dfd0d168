"""Forgetting goes by generation: `forget` starts a new one for a scope's name.

Text carries the generations that its scopes had when its request began, and whoever holds or
receives text of an older one drops it. Engines and replicas exchange whole tables, and keep the
newer generation of each name, so the order of messages does not matter.
"""

from __future__ import annotations

import hashlib
import heapq
import struct
from collections.abc import Iterable, Iterator

from starsd_vllm.protocol.scopes import DIGEST_BYTES

# An engine that has heard from no replica for this long may have missed a new generation.
LEASE_S = 60.0
# A tenant's table has this many names at most. Past that, the oldest generations are dropped.
MAX_NAMES = 4096
# A generation is a Unix time in nanoseconds, or a little more than the one before it.
MAX_GENERATION = (1 << 63) - 1

ENTRY = struct.Struct(f"<{DIGEST_BYTES}sq")
Entries = Iterable[tuple[bytes, int]]  # of a name's digest and its generation


class Generations:
    """A tenant's. A name that has never been forgotten has the generation 0."""

    def __init__(self) -> None:
        self.by_name: dict[bytes, int] = {}
        self.packed = self.checksum = b""

    def __getitem__(self, name: bytes) -> int:
        return self.by_name.get(name, 0)

    def merge(self, entries: Entries) -> list[bytes]:
        """Return the names that now have a newer generation."""
        newer = {name: number for name, number in sorted(entries) if number > self[name]}
        if newer:
            merged = self.by_name | newer
            kept = heapq.nlargest(MAX_NAMES, zip(merged.values(), merged, strict=True))
            self.by_name = {name: number for number, name in kept}
            self.packed = b"".join(ENTRY.pack(*entry) for entry in self.by_name.items())
            self.checksum = hashlib.blake2b(self.packed, digest_size=8).digest()
        return [name for name in newer if name in self.by_name]


def unpack_entries(packed: bytes) -> Iterator[tuple[bytes, int]]:
    return ENTRY.iter_unpack(packed[: len(packed) // ENTRY.size * ENTRY.size])
