"""The service's records of one draft model's sessions. Each session has a fixed slot in them.

`Sessions` knows which engine each slot belongs to, and whether that engine waits for its draft.
`Histories` holds each session's window of committed tokens, which `models/window.py` defines.
`FreeSlots` chooses the slot for a new session. All three work on the `SessionArrays`, which the
source reads.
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

# A session that matches no closed session's slot takes one that was never used. It overwrites the
# oldest closed session's instead, once there are more of those than this, and more than there are
# open sessions. A CPU commits the KV cache's memory as it is first used, so that memory follows the
# number of sessions.
MIN_CACHED_SLOTS = 16
# A new window is compared with this many of the newest free slots that begin like it.
MAX_COMPARED = 32
# It takes such a slot only if it reuses this fraction of the old window, since it overwrites the
# rest.
MIN_REUSED_SHARE = 0.25


class Window(NamedTuple):
    """The part of a history that the model reads: its sink, and then its tail."""

    tokens: NDArray[np.uint32]
    num_skipped: int  # the tokens between the sink and the tail


class Histories:
    """Each session's window, and the length of its whole history."""

    def __init__(self, session_arrays: SessionArrays, max_len: int) -> None:
        self._tokens = session_arrays.tokens
        self._lengths = session_arrays.windows["length"]
        self._num_skipped = session_arrays.windows["num_skipped"]
        self._num_committed = session_arrays.windows["num_committed"]
        self._num_loose = session_arrays.windows["num_loose"]
        self._max_len = max_len

    def check(self, opening: Open, max_opening_len: int) -> None:
        """Raise ProtocolError if the opening breaks a limit."""
        num_tokens, odd_bytes = divmod(len(opening.tokens), TOKEN_BYTES)
        if odd_bytes or not 0 < num_tokens <= max_opening_len:
            raise ProtocolError("an opening must have from 1 to max_opening_len whole tokens")
        if opening.num_skipped and num_tokens < self._max_len:
            raise ProtocolError("an opening that skips tokens must fill a window")
        if opening.history_len > MAX_HISTORY_LEN:
            raise ProtocolError(f"a history may have {MAX_HISTORY_LEN} tokens at most")

    def window_of(self, opening: Open) -> Window:
        """A new session's first window, which leaves space for one more token."""
        tokens = np.frombuffer(opening.tokens, "<u4")
        headroom = 1
        count = num_skipped(opening.history_len, self._max_len, headroom)
        # The engine has already left out `opening.num_skipped` of those tokens.
        tail = tokens[SINK_LEN + count - opening.num_skipped :]
        return Window(np.concatenate([tokens[:SINK_LEN], tail]), num_skipped=count)

    def open(self, slot: int, window: Window, num_committed: int, num_loose: int) -> None:
        """Put a new session's window in its slot. The two counts are as in `WINDOW`."""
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
        """Add each session's new tokens to its window. Return all of those tokens, joined."""
        tokens, counts, ends = commits
        self._num_committed[slots] += counts
        new_lengths = self._lengths[slots] + counts
        # For each new token: its session's index in `slots`, and its negative offset from the end
        # of that session's tokens. The counts [2, 1] give [0, 0, 1] and [-2, -1, -1].
        rows = np.arange(len(slots)).repeat(counts)
        from_end = np.arange(len(rows)) - counts.cumsum()[rows]
        added: NDArray[np.uint32] = tokens[ends[rows] + from_end]
        self._tokens[slots[rows], new_lengths[rows] + from_end] = added
        self._lengths[slots] = new_lengths
        return added

    def too_long(self, slots: Slots, headroom: int) -> list[int]:
        """Those of the slots whose windows could not take `headroom` more tokens."""
        full: list[int] = slots[self._lengths[slots] > self._max_len - headroom].tolist()
        return full

    def slide(self, slot: int, headroom: int) -> None:
        """Drop the older part of a full window's tail."""
        tokens = self._tokens[slot]
        length = self._lengths.item(slot)
        skipped_before = self._num_skipped.item(slot)
        count = num_skipped(length + skipped_before, self._max_len, headroom) - skipped_before
        tokens[SINK_LEN : length - count] = tokens[SINK_LEN + count : length]
        self._lengths[slot] -= count
        self._num_skipped[slot] += count


class _Key(NamedTuple):
    """What a new window must have in common with a free slot's, to be compared with it."""

    tenant: str
    owner: Owner
    start: bytes  # the window's sink, and as many tokens of its tail


class FreeSlots:
    """The slots that no session holds. The object is true while there is one.

    A free slot's KV cache still holds its last window, and a new session takes the slot whose
    window begins most like its own. So a prompt with a common preamble reads only what is new, and
    so does a chat's next turn while the chat fits in a window. The model reads every window from
    position 0, so equal tokens mean equal keys and values.

    How soon a draft comes could tell one user what another has asked. So a window is reused only
    within a tenant and an owner, and no further than the engine's own prefix cache hit, which
    honours salts.
    """

    def __init__(self, session_arrays: SessionArrays) -> None:
        self._tokens = session_arrays.tokens
        self._lengths = session_arrays.windows["length"]
        self._num_slots = len(session_arrays.windows)
        self._first_unused = 0  # The slots from this one on have never had a session.
        self._in_use: dict[int, tuple[str, Owner]] = {}  # each one's tenant and owner, by slot
        # The free slots that have a window, by slot and by key. Both have the oldest first, and the
        # inner dictionaries serve as ordered sets.
        self._free: OrderedDict[int, _Key] = OrderedDict()
        self._by_key: dict[_Key, dict[int, None]] = {}

    def __bool__(self) -> bool:
        return len(self._in_use) < self._num_slots

    def take(self, tenant: str, owner: Owner, window: Window, num_cached: int) -> tuple[int, int]:
        """Take a slot. Return it, and how many of the window's first tokens it already has.

        The engine had the history's first `num_cached` tokens in its own prefix cache.
        """
        max_cached_slots = max(MIN_CACHED_SLOTS, len(self._in_use))
        if match := self._best_match(tenant, owner, window, num_cached):
            slot, num_reusable = match
        elif self._first_unused < self._num_slots and len(self._free) <= max_cached_slots:
            slot = self._first_unused
            num_reusable = 0
            self._first_unused += 1
        else:
            slot = next(iter(self._free))
            num_reusable = 0

        if key := self._free.pop(slot, None):
            del self._by_key[key][slot]
            if not self._by_key[key]:
                del self._by_key[key]
        self._in_use[slot] = tenant, owner
        return slot, num_reusable

    def put(self, slot: int) -> None:
        """Give back a closed session's slot, whose window stays for a later session to reuse."""
        tenant, owner = self._in_use.pop(slot)
        start = self._tokens[slot, : min(2 * SINK_LEN, self._lengths[slot])]
        key = _Key(tenant, owner, start.tobytes())
        self._free[slot] = key
        self._by_key.setdefault(key, {})[slot] = None

    def _best_match(
        self, tenant: str, owner: Owner, window: Window, num_cached: int
    ) -> tuple[int, int] | None:
        """The free slot with the longest prefix in common with the window, and that length."""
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


class Sessions:
    """The open sessions. Only this class changes a session's status:

        open()               closed  -> open
        wait()               open    -> awaited
        complete(), hear()   awaited -> open
        close()              either  -> closed

    Closing an awaited session ends the wait too. The status is kept in two forms that must agree:
    in `SessionArrays.statuses` for the source, and in the `Engine`'s `slots` and `awaited`.
    """

    def __init__(self, session_arrays: SessionArrays) -> None:
        self.engine_by_slot: dict[int, Engine] = {}
        # By slot, the number that the session's engine gave it.
        self.numbers = np.zeros(len(session_arrays.statuses), "<u8")
        self.waiting: set[Engine] = set()  # the engines that have awaited sessions
        self._statuses = session_arrays.statuses
        self._heard_at = session_arrays.statuses["heard_at"]
        self._awaited = session_arrays.statuses["awaited"]
        self._heard_at[:] = math.nan  # A closed slot has NaN, so `silent_since` never finds it.

    def __len__(self) -> int:
        return len(self.engine_by_slot)

    def open(self, slot: int, engine: Engine, number: int, now: float) -> None:
        engine.slots[number] = slot
        self.engine_by_slot[slot] = engine
        self.numbers[slot] = number
        self._statuses[slot] = (now, engine.index, False)

    def close(self, slot: int) -> None:
        engine = self.engine_by_slot.pop(slot)
        del engine.slots[self.numbers.item(slot)]
        self._heard_at[slot] = math.nan
        self._awaited[slot] = False
        self._stop_waiting(engine, [slot])

    def hear(self, engine: Engine, slots: Slots, now: float) -> None:
        """Note a message about these sessions, which ends any earlier wait for them."""
        self._heard_at[slots] = now
        if engine.awaited:
            self.complete(engine, slots.tolist())

    def wait(self, engine: Engine, slots: Slots) -> None:
        """Note that the engine waits for these sessions' drafts."""
        if len(slots):
            self._awaited[slots] = True
            engine.awaited.update(slots.tolist())
            self.waiting.add(engine)

    def complete(self, engine: Engine, slots: list[int]) -> None:
        """End the wait for these sessions' drafts."""
        self._awaited[slots] = False
        self._stop_waiting(engine, slots)

    def by_engine(self, slots: Slots) -> dict[Engine, list[int]]:
        """Group these slots by their engines."""
        groups: dict[Engine, list[int]] = {}
        for engine, run in itertools.groupby(slots.tolist(), self.engine_by_slot.__getitem__):
            groups.setdefault(engine, []).extend(run)
        return groups

    def heard_at(self, slot: int) -> float:
        return float(self._heard_at[slot])

    def silent_since(self, time: float) -> list[int]:
        """The slots of the sessions that no message has mentioned since this time."""
        slots: list[int] = np.flatnonzero(self._heard_at <= time).tolist()
        return slots

    def _stop_waiting(self, engine: Engine, slots: list[int]) -> None:
        engine.awaited.difference_update(slots)
        if not engine.awaited:
            self.waiting.discard(engine)
