"""A session's committed tokens, and drafts made by matching them against themselves."""

from __future__ import annotations

import numpy as np

from starsd_vllm.client.matching import LONG_MATCH, MAX_MATCH, NO_MATCH, Match, common_suffix
from starsd_vllm.protocol.tokens import TOKEN_BYTES

# This many recent tokens are searched directly. Further back, an index finds long matches only.
SEARCH_RANGE = 2048
# Tokens enter that index in bulk. Where only a long match will do, only the rest are searched.
MAX_UNINDEXED = 128

_LONG_BYTES = LONG_MATCH * TOKEN_BYTES
_NEAR_BYTES = (MAX_UNINDEXED + LONG_MATCH) * TOKEN_BYTES
_MAX_INDEX_SIZE = 1 << 29  # so that a hash fits in 64 bits


class History:
    """A step costs the same at any length. Tokens go in and come out packed."""

    __slots__ = ("_ends", "_ends_until", "data")

    def __init__(self, tokens: bytes) -> None:
        self.data = bytearray(tokens)
        # A hash table, from a long match's tokens as one number to the token after them.
        self._ends = memoryview(b"")
        self._ends_until = 0  # the byte up to which it is filled

    def __len__(self) -> int:
        return len(self.data) // TOKEN_BYTES

    def has_long_match(self) -> bool:
        """A quick test, which rarely errs and then says yes."""
        data = self.data
        tail = data[-_LONG_BYTES:]
        return data.rfind(tail, -_NEAR_BYTES, -TOKEN_BYTES) >= 0 or (
            len(data) > _NEAR_BYTES and data.endswith(tail, 0, self._look_up(tail))
        )

    def match(self, k: int, at_least: int = 1) -> Match:
        """The longest earlier occurrence of the history's end, and the k tokens that followed."""
        data = self.data
        searched = SEARCH_RANGE if at_least < LONG_MATCH else MAX_UNINDEXED + LONG_MATCH
        tail, first = data[-MAX_MATCH * TOKEN_BYTES :], len(data) - searched * TOKEN_BYTES
        length, end = at_least - 1, len(data)
        # Each search goes on backwards, for one token more than the last one found.
        while length * TOKEN_BYTES < len(tail) and (
            found := last_end(data, tail[-(length + 1) * TOKEN_BYTES :], max(first, 0), end)
        ):
            length, end = common_suffix(tail, data, found), found
        if first > 0 and length < MAX_MATCH and (found := self._look_up(tail[-_LONG_BYTES:])):
            far_length = common_suffix(tail, data, found)
            if far_length > length:
                length, end = far_length, found
        if end == len(data):
            return NO_MATCH
        # A match that reaches the end of the history is a cycle, and goes round again.
        following = bytes(data[end : end + k * TOKEN_BYTES])
        return Match(length, (following * k)[: k * TOKEN_BYTES])

    def _look_up(self, tail: bytearray) -> int:
        """The byte at which these LONG_MATCH tokens may have ended before, or 0."""
        if len(self.data) - self._ends_until > MAX_UNINDEXED * TOKEN_BYTES:
            self._index()
        end: int = self._ends[int.from_bytes(tail, "little") % len(self._ends)]
        return end * TOKEN_BYTES

    def _index(self) -> None:
        """Add all occurrences but the newest, which is the one being looked up."""
        length, size = len(self) - 1, len(self._ends)
        if size < min(2 * length, _MAX_INDEX_SIZE - 1):
            size = min(6 * length + 1, _MAX_INDEX_SIZE - 1)
            self._ends, self._ends_until = np.zeros(size, np.int32).data, 0
        first = max(0, self._ends_until // TOKEN_BYTES - LONG_MATCH)
        tokens = np.frombuffer(self.data[first * TOKEN_BYTES : length * TOKEN_BYTES], "<u4")
        weights = np.array([pow(2, 32 * place, size) for place in range(LONG_MATCH)], np.int64)
        hashes = np.correlate(tokens, weights).view(np.uint64) % np.uint64(size)
        np.asarray(self._ends)[hashes.view(np.int64)] = np.arange(first + LONG_MATCH, length + 1)
        self._ends_until = length * TOKEN_BYTES


def last_end(data: bytearray, tokens: bytearray, start: int, before: int) -> int:
    """The last byte before `before` at which these tokens end, or 0."""
    at = data.rfind(tokens, start, before - TOKEN_BYTES)
    while at > 0 and at % TOKEN_BYTES:
        at = data.rfind(tokens, start, at + len(tokens) - 1)
    return at + len(tokens) if at >= 0 else 0
