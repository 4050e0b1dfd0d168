"""The slots that no session holds, and which of them a new session gets.

A free slot's cache still holds its last window. A new session takes the one whose window begins
most like its own. So a prompt with a common preamble reads only what is new, and so does a chat's
next turn while the chat fits in a window. The model reads every window from position 0, so equal
tokens mean equal keys and values.

How soon a draft comes could tell one user what another has asked. So a slot is reused only within
a tenant and an owner, and no further than the engine's own prefix cache hit, which honours salts.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from starsd_vllm.models.window import SINK_LEN
from starsd_vllm.protocol.scopes import Owner
from starsd_vllm.service.histories import Window
from starsd_vllm.sources.ledger import Ledger

# A session that finds no match overwrites the oldest free slot, once more than this many are free
# and more than are in use. Until then it takes a new one. So the cache's memory, which on a CPU is
# committed as it is first used, follows the number of sessions.
MIN_KEPT = 16
# A session's window is compared with this many of the newest that begin alike.
MAX_COMPARED = 32
# It takes such a slot only for this part of the old window, since it overwrites the rest.
MIN_REUSED_SHARE = 0.25


class _Key(NamedTuple):
    tenant: str
    owner: Owner
    start: bytes  # the window's sink, and as many tokens of its tail


class FreeSlots:
    def __init__(self, ledger: Ledger) -> None:
        self._tokens = ledger.tokens
        self._lengths = ledger.windows["length"]
        self._num_slots = len(ledger.windows)
        self._num_used = 0  # The slots from this one on have never had a session.
        self._users: dict[int, tuple[str, Owner]] = {}  # of the slots in use
        # Both have the oldest first. The inner dictionaries serve as ordered sets.
        self._free: OrderedDict[int, _Key] = OrderedDict()
        self._by_key: dict[_Key, dict[int, None]] = {}

    def __bool__(self) -> bool:
        return len(self._users) < self._num_slots

    def take(self, tenant: str, owner: Owner, window: Window, num_cached: int) -> tuple[int, int]:
        """Return a slot, and how many of the window's first tokens need not be read there.

        The engine had the history's first `num_cached` tokens in its own prefix cache.
        """
        if match := self._match(tenant, owner, window, num_cached):
            slot, num_reusable = match
        elif self._num_used < self._num_slots and len(self._free) <= self._num_kept:
            slot = self._num_used
            num_reusable = 0
            self._num_used += 1
        else:
            slot = next(iter(self._free))
            num_reusable = 0

        if key := self._free.pop(slot, None):
            del self._by_key[key][slot]
            if not self._by_key[key]:
                del self._by_key[key]
        self._users[slot] = tenant, owner
        return slot, num_reusable

    def put(self, slot: int) -> None:
        tenant, owner = self._users.pop(slot)
        start = self._tokens[slot, : min(2 * SINK_LEN, self._lengths[slot])]
        key = self._free[slot] = _Key(tenant, owner, start.tobytes())
        self._by_key.setdefault(key, {})[slot] = None

    def _match(
        self, tenant: str, owner: Owner, window: Window, num_cached: int
    ) -> tuple[int, int] | None:
        # The last token is always read, for its logits.
        limit = min(num_cached - window.num_skipped, len(window.tokens) - 1)
        alike = self._by_key.get(_Key(tenant, owner, window.tokens[: 2 * SINK_LEN].tobytes()))
        if not alike or limit <= SINK_LEN:
            return None
        slots = np.array(list(itertools.islice(reversed(alike), MAX_COMPARED)))
        lengths = self._lengths[slots]
        is_same = self._tokens[slots, :limit] == window.tokens[:limit]
        num_same = np.minimum(np.logical_and.accumulate(is_same, axis=1).sum(axis=1), lengths)
        num_same[num_same < MIN_REUSED_SHARE * lengths] = 0
        best = num_same.argmax()
        return (int(slots[best]), int(num_same[best])) if num_same[best] else None

    @property
    def _num_kept(self) -> int:
        return max(MIN_KEPT, len(self._users))
