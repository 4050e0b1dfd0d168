"""A session's committed tokens, and drafts made by matching them against themselves."""

from __future__ import annotations

import struct

import numpy as np

from starsd_vllm.client.matching import LONG_MATCH, MAX_MATCH, NO_MATCH, Match, common_suffix
from starsd_vllm.protocol.tokens import TOKEN_BYTES

# This many recent tokens are searched directly. Further back, an index finds long matches only.
SEARCH_RANGE = 2048
# Tokens enter that index in bulk. Where only a long match will do, only the rest are searched.
MAX_UNINDEXED = 128

_LONG_BYTES = LONG_MATCH * TOKEN_BYTES
_WORDS = struct.Struct("<3Q")  # a long match's tokens, two to a word
_A, _B, _C = 0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93


class History:
    """A step costs the same at any length. Tokens go in and come out packed."""

    __slots__ = ("_ends", "_num_indexed", "_shift", "data")

    def __init__(self, tokens: bytes) -> None:
        self.data = bytearray(tokens)
        # A hash table, from a long match's tokens to where they last ended.
        self._ends = memoryview(b"")
        self._shift = 0
        self._num_indexed = 0

    def __len__(self) -> int:
        return len(self.data) // TOKEN_BYTES

    def match(self, k: int, at_least: int = 1) -> Match:
        """The longest earlier occurrence of the history's end, and the k tokens that followed."""
        data = self.data
        searched = SEARCH_RANGE if at_least < LONG_MATCH else MAX_UNINDEXED + LONG_MATCH
        tail, first = data[-MAX_MATCH * TOKEN_BYTES :], len(data) - searched * TOKEN_BYTES
        length, end = at_least - 1, len(data)
        # Each search goes on backwards, for one token more than the last one found.
        while length * TOKEN_BYTES < len(tail) and (
            found := self._search(tail[-(length + 1) * TOKEN_BYTES :], max(first, 0), end)
        ):
            length, end = common_suffix(tail, data, found), found
        if first > 0 and length < MAX_MATCH and (found := self._look_up()):
            far_length = common_suffix(tail, data, found)
            if far_length > length:
                length, end = far_length, found
        if end == len(data):
            return NO_MATCH
        # A match that reaches the end of the history is a cycle, and goes round again.
        following = bytes(data[end : end + k * TOKEN_BYTES])
        return Match(length, (following * k)[: k * TOKEN_BYTES])

    def _search(self, tokens: bytearray, start: int, before: int) -> int:
        """The last byte before `before` at which these tokens end, or 0."""
        at = self.data.rfind(tokens, start, before - TOKEN_BYTES)
        while at > 0 and at % TOKEN_BYTES:
            at = self.data.rfind(tokens, start, at + len(tokens) - 1)
        return at + len(tokens) if at >= 0 else 0

    def _look_up(self) -> int:
        """The byte at which the history's last LONG_MATCH tokens may have ended before, or 0."""
        if len(self) - self._num_indexed > MAX_UNINDEXED:
            self._index()
        a, b, c = _WORDS.unpack(self.data[-_LONG_BYTES:])
        end: int = self._ends[((a * _A + b * _B + c * _C) & (2**64 - 1)) >> self._shift]
        return end * TOKEN_BYTES

    def _index(self) -> None:
        """Add all occurrences but the newest, which is the one being looked up."""
        length = len(self) - 1
        if 2 * length > len(self._ends):
            bits = (4 * length).bit_length()
            self._ends, self._shift = np.zeros(1 << bits, np.int32).data, 64 - bits
            self._num_indexed = 0
        first = max(0, self._num_indexed - LONG_MATCH)
        count = length - first - LONG_MATCH + 1
        words = np.ndarray((3, count), "<u8", self.data[first * TOKEN_BYTES :], strides=(8, 4))
        hashes = words[0] * np.uint64(_A) + words[1] * np.uint64(_B) + words[2] * np.uint64(_C)
        ends = np.arange(first + LONG_MATCH, length + 1)
        np.asarray(self._ends)[(hashes >> np.uint64(self._shift)).astype(np.intp)] = ends
        self._num_indexed = length
