"""A scope's answers on their way from the courier to the device's index.

The courier works out each token's entry, and puts it in a ring. A step's first kernel takes what
is there. An erasure begins a new *epoch*, for which the worker empties the index.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from starsd_vllm.client.retention import Lease
from starsd_vllm.drafting.host import entries_of
from starsd_vllm.drafting.index import LAST_SECOND, Labels
from starsd_vllm.mailbox.box import Mailbox
from starsd_vllm.mailbox.layout import FED, FIELDS_MASK, STAMP_SHIFT, TAKEN, Words, stamp
from starsd_vllm.protocol.chunks import Chunk


class Feed:
    """The courier's `Index`. It starts empty, since its predecessor may have missed an erasure."""

    def __init__(
        self, arrays: Mapping[str, Words], capacity: int, labels: Labels, lease: Lease
    ) -> None:
        self._mailbox = Mailbox(arrays)
        self._control = arrays["control"]
        self._ring = arrays["feed"]
        self.capacity = capacity
        self._labels = labels
        self._lease = lease
        self._oldest = LAST_SECOND + 1  # of the seconds in the ring
        self.clear(capacity)

    @property
    def room(self) -> int:
        fed = self._control.item(FED)
        taken = self._control.item(TAKEN)
        is_current = fed >> STAMP_SHIFT == taken >> STAMP_SHIFT
        return len(self._ring) - (fed - taken if is_current else fed & FIELDS_MASK)

    def add(self, chunks: Sequence[Chunk]) -> None:
        entries = entries_of(chunks, self._labels, self.capacity)
        fed = self._control.item(FED)
        self._ring[((fed & FIELDS_MASK) + np.arange(len(entries))) % len(self._ring)] = entries
        self._control[FED] = fed + len(entries)
        self._oldest = min(self._oldest, int((entries[:, 1] & LAST_SECOND).min()))

    def expire(self, horizon: float) -> None:
        """The worker does the same for the device, by the lease."""
        if (first := self._labels.first_allowed(horizon)) > self._oldest:
            seconds = self._ring[:, 1] & LAST_SECOND
            self._ring[(seconds < first) & (seconds > 0), :2] = 0
            self._oldest = int(seconds.min(initial=LAST_SECOND + 1, where=seconds >= first))

    def clear(self, capacity: int) -> None:
        self._mailbox.post_lease(self._lease)  # or an old lapse would hold for the new epoch
        if self._control.item(FED) & FIELDS_MASK:
            self._ring[:] = 0
        self._control[FED] = stamp(self._control.item(FED) >> STAMP_SHIFT) << STAMP_SHIFT
        self._oldest = LAST_SECOND + 1
