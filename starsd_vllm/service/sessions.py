"""Each session's window of committed tokens. `models/window.py` says what that is.

The slots that no session holds, and which of them a new session gets.

A free slot's cache still holds its last window. A new session takes the one whose window begins
most like its own. So a prompt with a common preamble reads only what is new, and so does a chat's
next turn while the chat fits in a window. The model reads every window from position 0, so equal
tokens mean equal keys and values.

How soon a draft comes could tell one user what another has asked. So a slot is reused only within
a tenant and an owner, and no further than the engine's own prefix cache hit, which honours salts.

The one file that changes a session's status.

    closed -- open --> open -- wait --> awaited
    closed <- close -- open <- complete, or hear -- awaited

A session's status is kept in two forms that must agree: in the ledger, for the source, and in its
engine's record. Closing an awaited session ends the wait too.
"""

from __future__ import annotations

import itertools
import math
from collections import OrderedDict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.models.window import SINK_LEN, num_skipped
from starsd_vllm.protocol.codec import ProtocolError
from starsd_vllm.protocol.messages import MAX_HISTORY_LEN, Open
from starsd_vllm.protocol.scopes import Owner
from starsd_vllm.protocol.tokens import TOKEN_BYTES
from starsd_vllm.service.registry import Engine
from starsd_vllm.sources.interface import Commits, Counts, SessionArrays, Slots


class Window(NamedTuple):
    tokens: NDArray[np.uint32]
    num_skipped: int  # after the sink


class Histories:
    def __init__(self, session_arrays: SessionArrays, max_len: int) -> None:
        self._tokens = session_arrays.tokens
        self._lengths = session_arrays.windows["length"]
        self._num_skipped = session_arrays.windows["num_skipped"]
        self._num_committed = session_arrays.windows["num_committed"]
        self._num_loose = session_arrays.windows["num_loose"]
        self._max_len = max_len

    def check(self, opening: Open, max_opening_len: int) -> None:
        num_tokens, odd = divmod(len(opening.tokens), TOKEN_BYTES)
        if odd or not 0 < num_tokens <= max_opening_len:
            raise ProtocolError("an opening must have from 1 to max_opening_len whole tokens")
        if opening.num_skipped and num_tokens < self._max_len:
            raise ProtocolError("an opening that skips tokens must fill a window")
        if opening.history_len > MAX_HISTORY_LEN:
            raise ProtocolError(f"a history may have {MAX_HISTORY_LEN} tokens at most")

    def window_of(self, opening: Open) -> Window:
        tokens = np.frombuffer(opening.tokens, "<u4")
        count = num_skipped(opening.history_len, self._max_len, room=1)
        tail = tokens[SINK_LEN + count - opening.num_skipped :]
        return Window(np.concatenate([tokens[:SINK_LEN], tail]), count)

    def open(self, slot: int, window: Window, num_committed: int, num_loose: int) -> None:
        self._tokens[slot, : len(window.tokens)] = window.tokens
        self._lengths[slot] = len(window.tokens)
        self._num_skipped[slot] = window.num_skipped
        self._num_committed[slot] = num_committed
        self._num_loose[slot] = num_loose

    def lengths(self, slots: Slots) -> Counts:
        """The lengths of the whole histories, in their engines' tokens."""
        lengths: Counts = self._num_committed[slots].astype(np.int64)
        return lengths

    def append(self, slots: Slots, commits: Commits) -> NDArray[np.uint32]:
        """Return the tokens that were added, joined."""
        tokens, counts, ends = commits
        self._num_committed[slots] += counts
        new_lengths = self._lengths[slots] + counts
        owners = np.arange(len(slots)).repeat(counts)
        from_end = np.arange(len(owners)) - counts.cumsum()[owners]
        added: NDArray[np.uint32] = tokens[ends[owners] + from_end]
        self._tokens[slots[owners], new_lengths[owners] + from_end] = added
        self._lengths[slots] = new_lengths
        return added

    def too_long(self, slots: Slots, room: int) -> list[int]:
        """The windows that could not take `room` more tokens."""
        full: list[int] = slots[self._lengths[slots] > self._max_len - room].tolist()
        return full

    def slide(self, slot: int, room: int) -> None:
        tokens = self._tokens[slot]
        length = self._lengths.item(slot)
        before = self._num_skipped.item(slot)
        count = num_skipped(length + before, self._max_len, room) - before
        tokens[SINK_LEN : length - count] = tokens[SINK_LEN + count : length]
        self._lengths[slot] -= count
        self._num_skipped[slot] += count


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
    def __init__(self, session_arrays: SessionArrays) -> None:
        self._tokens = session_arrays.tokens
        self._lengths = session_arrays.windows["length"]
        self._num_slots = len(session_arrays.windows)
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


class Sessions:
    def __init__(self, session_arrays: SessionArrays) -> None:
        self.owners: dict[int, Engine] = {}  # by slot
        self.numbers = np.zeros(len(session_arrays.statuses), "<u8")  # that their engines gave them
        self.waiting: set[Engine] = set()  # with awaited sessions
        self._statuses = session_arrays.statuses
        self._heard_at = session_arrays.statuses["heard_at"]
        self._awaited = session_arrays.statuses["awaited"]
        self._heard_at[:] = math.nan  # as for any slot that is closed

    def __len__(self) -> int:
        return len(self.owners)

    def open(self, slot: int, engine: Engine, number: int, now: float) -> None:
        engine.slots[number] = slot
        self.owners[slot] = engine
        self.numbers[slot] = number
        self._statuses[slot] = (now, engine.index, False)

    def close(self, slot: int) -> None:
        engine = self.owners.pop(slot)
        del engine.slots[self.numbers.item(slot)]
        self._heard_at[slot] = math.nan
        self._awaited[slot] = False
        self._stop_waiting(engine, [slot])

    def hear(self, engine: Engine, slots: Slots, now: float) -> None:
        """News of a session supersedes any wait for it."""
        self._heard_at[slots] = now
        if engine.awaited:
            self.complete(engine, slots.tolist())

    def wait(self, engine: Engine, slots: Slots) -> None:
        if len(slots):
            self._awaited[slots] = True
            engine.awaited.update(slots.tolist())
            self.waiting.add(engine)

    def complete(self, engine: Engine, slots: list[int]) -> None:
        self._awaited[slots] = False
        self._stop_waiting(engine, slots)

    def by_engine(self, slots: Slots) -> dict[Engine, list[int]]:
        groups: dict[Engine, list[int]] = {}
        for engine, run in itertools.groupby(slots.tolist(), self.owners.__getitem__):
            groups.setdefault(engine, []).extend(run)
        return groups

    def heard_at(self, slot: int) -> float:
        return float(self._heard_at[slot])

    def silent_since(self, time: float) -> list[int]:
        slots: list[int] = np.flatnonzero(self._heard_at <= time).tolist()
        return slots

    def _stop_waiting(self, engine: Engine, slots: list[int]) -> None:
        engine.awaited.difference_update(slots)
        if not engine.awaited:
            self.waiting.discard(engine)
