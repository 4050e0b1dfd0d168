"""A session's committed tokens, and drafts made by matching them against themselves."""

from __future__ import annotations

import struct

import numpy as np

from starsd_vllm.protocol.tokens import TOKEN_BYTES

# A repeat of this many tokens predicts as well as a draft model. It is found at any distance.
LONG_MATCH = 6
# Shorter ones are a last resort, and are sought among the most recent tokens only.
SHORT_MATCHES = (3, 2, 1)
SHORT_MATCH_RANGE = 2048
# Tokens enter the index of long matches in bulk. Until then they are searched directly.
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

    def long_match(self, k: int) -> bytes:
        """What followed the last time that the history's last LONG_MATCH tokens occurred."""
        data = self.data
        if len(data) // TOKEN_BYTES - self._num_indexed > MAX_UNINDEXED:
            self._index()
        tail = data[-_LONG_BYTES:]
        end = self._search(tail, self._num_indexed - LONG_MATCH)
        if not end and self._num_indexed:
            a, b, c = _WORDS.unpack(tail)
            end = (
                self._ends[((a * _A + b * _B + c * _C) & (2**64 - 1)) >> self._shift] * TOKEN_BYTES
            )
            if not data.endswith(tail, 0, end):
                return b""
        return self._continuation(end, k) if end else b""

    def short_match(self, k: int) -> bytes:
        for length in SHORT_MATCHES:
            if end := self._search(
                self.data[-length * TOKEN_BYTES :], len(self) - SHORT_MATCH_RANGE
            ):
                return self._continuation(end, k)
        return b""

    def _search(self, tail: bytearray, first_token: int) -> int:
        """The byte at which the latest earlier occurrence of `tail` ends, or 0."""
        start = first_token * TOKEN_BYTES if first_token > 0 else 0
        at = self.data.rfind(tail, start, -TOKEN_BYTES)
        while at > 0 and at % TOKEN_BYTES:
            at = self.data.rfind(tail, start, at + len(tail) - 1)
        return at + len(tail) if at >= 0 else 0

    def _continuation(self, end: int, k: int) -> bytes:
        # A match that reaches the end of the history is a cycle, and goes round again.
        following = bytes(self.data[end : end + k * TOKEN_BYTES])
        return (following * k)[: k * TOKEN_BYTES]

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
