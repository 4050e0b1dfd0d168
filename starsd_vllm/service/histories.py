"""Each session's window of committed tokens. `models/window.py` says what that is."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.models.window import SINK_LEN, num_skipped
from starsd_vllm.protocol.codec import ProtocolError
from starsd_vllm.protocol.messages import MAX_HISTORY_LEN, Open
from starsd_vllm.protocol.tokens import TOKEN_BYTES
from starsd_vllm.sources.interface import Commits, Counts
from starsd_vllm.sources.ledger import Ledger, Slots


class Window(NamedTuple):
    tokens: NDArray[np.uint32]
    num_skipped: int  # after the sink


class Histories:
    def __init__(self, ledger: Ledger, max_len: int) -> None:
        self._tokens = ledger.tokens
        self._lengths = ledger.windows["length"]
        self._num_skipped = ledger.windows["num_skipped"]
        self._num_committed = ledger.windows["num_committed"]
        self._num_loose = ledger.windows["num_loose"]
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
