"""Each session's committed tokens. Of a long history, only the sink and the tail are kept."""

from __future__ import annotations

import zlib

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.protocol.codec import ProtocolError
from starsd_vllm.protocol.messages import MAX_HISTORY_LEN, Open
from starsd_vllm.protocol.tokens import TOKEN_BYTES
from starsd_vllm.sources.interface import Counts
from starsd_vllm.sources.ledger import SINK_LEN, Ledger, Slots

# A window slides by about this part of its length, since each slide costs some reading.
STRIDE = 1 / 8


class Histories:
    def __init__(self, ledger: Ledger, max_len: int) -> None:
        self._tokens, self._windows, self._max_len = ledger.tokens, ledger.windows, max_len
        self._lengths, self._num_skipped = ledger.windows["length"], ledger.windows["num_skipped"]

    def check(self, opening: Open) -> None:
        num_tokens, odd = divmod(len(opening.tokens), TOKEN_BYTES)
        if odd or not 0 < num_tokens <= self._max_len:
            raise ProtocolError("an opening must have from 1 to max_model_len whole tokens")
        if opening.num_skipped % SINK_LEN or (opening.num_skipped and num_tokens <= SINK_LEN):
            raise ProtocolError("an opening may skip only a multiple of sink_len, before a tail")
        if opening.history_len > MAX_HISTORY_LEN:
            raise ProtocolError(f"a history may have {MAX_HISTORY_LEN} tokens at most")

    def open(self, slot: int, opening: Open) -> None:
        tokens = np.frombuffer(opening.tokens, "<u4")
        self._tokens[slot, : len(tokens)] = tokens
        self._windows[slot] = (len(tokens), opening.num_skipped, opening.checksum)
        if len(tokens) == self._max_len:
            self.slide(slot, room=1)

    def lengths(self, slots: Slots) -> Counts:
        """The lengths of the whole histories, with the tokens that their windows skip."""
        lengths: Counts = np.add(self._lengths[slots], self._num_skipped[slots], dtype=np.int64)
        return lengths

    def append(
        self, slots: Slots, counts: Counts, tokens: NDArray[np.uint32], ends: Counts
    ) -> NDArray[np.uint32]:
        """Each history gets the `count` tokens that come before its `end`. Return those."""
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
        tokens, (length, num_skipped, checksum) = self._tokens[slot], self._windows[slot].item()
        stride = max(1, int(STRIDE * self._max_len / SINK_LEN)) * SINK_LEN
        count = length + room - self._max_len
        count += -(count + num_skipped) % stride
        unsummed = tokens[SINK_LEN if num_skipped else 0 : SINK_LEN + count]
        checksum = zlib.crc32(unsummed.astype("<u4").tobytes(), checksum if num_skipped else 0)
        tokens[SINK_LEN : length - count] = tokens[SINK_LEN + count : length]
        self._windows[slot] = (length - count, num_skipped + count, checksum)
