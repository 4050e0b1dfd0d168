"""An engine's recent answers, indexed by the tokens that came before each place in them."""

from __future__ import annotations

import itertools
import math
import operator
import random

import numpy as np

from starsd_vllm.client.matching import MAX_MATCH, NO_MATCH, Match, common_suffix
from starsd_vllm.client.retention import Ages
from starsd_vllm.protocol.tokens import TOKEN_BYTES, unpack

# As many as vLLM's `suffix` keeps. With their index and their ages, they take 40 MiB.
CAPACITY = 1 << 20
# Of a longer answer only the end is kept, so that it cannot push out all the others.
MAX_ANSWER_SHARE = 16
# The end of the prompt is kept too, usually the chat template's, so that first words are found.
LEAD_IN = 3
# The index has one entry for each of these numbers of tokens before each place.
CONTEXT_LENGTHS = (1, 2, 3, 4, 6, 8, 12, MAX_MATCH)
# A context's hash is the sum of its tokens, the last one first, times these.
MULTIPLIERS = tuple(random.Random(n).getrandbits(63) | 1 for n in range(MAX_MATCH))
HASH_SHIFT = 32

_SEPARATOR = b"\xff" * TOKEN_BYTES


class Answers:
    """New answers overwrite the oldest. An entry of the index is only a hint, and is checked."""

    def __init__(self, capacity: int = CAPACITY) -> None:
        self._capacity = capacity
        self._text = bytearray(capacity * TOKEN_BYTES)
        self._head = 0
        self._ages, self._seconds = Ages(), np.zeros(capacity, np.int32)  # by token
        # From a context's hash to the place that last followed it, or 0. Filled now, so that no
        # step pays for a page's first use.
        self._places = np.full(capacity * len(CONTEXT_LENGTHS), 0, np.int32).data

    def add(self, history: bytes | bytearray, prompt_len: int, began_at: float) -> None:
        length = len(history) // TOKEN_BYTES
        if length - prompt_len <= 1:  # scoring and beam search ask for one token at a time
            return
        count = min(length - max(prompt_len - LEAD_IN, 0), self._capacity // MAX_ANSWER_SHARE)
        head = self._head if self._head + count < self._capacity else 0
        self._head, answer = head + count + 1, history[-count * TOKEN_BYTES :]
        self._text[head * TOKEN_BYTES : self._head * TOKEN_BYTES] = answer + _SEPARATOR
        self._seconds[head : self._head] = self._ages.add(began_at)

        tokens, hashes = np.frombuffer(answer, "<u4").astype(np.int64), np.zeros(count, np.int64)
        index, places = np.asarray(self._places), np.arange(head, head + count)
        for n, multiplier in enumerate(MULTIPLIERS, 1):
            hashes[n:] += tokens[:-n] * multiplier
            if n in CONTEXT_LENGTHS:
                index[hashes[n:] >> HASH_SHIFT & len(index) - 1] = places[n:]

    def expire(self, horizon: float) -> None:
        if (oldest := self._ages.expire(horizon)) is not None:
            np.frombuffer(self._text, np.int32)[self._seconds < oldest] = -1  # the separator
            if oldest == math.inf:
                np.asarray(self._places)[:] = 0

    def match(self, history: bytearray, k: int) -> Match:
        tail, text, places = history[-MAX_MATCH * TOKEN_BYTES :], self._text, self._places
        hashes = list(itertools.accumulate(map(operator.mul, reversed(unpack(tail)), MULTIPLIERS)))
        for n in reversed(CONTEXT_LENGTHS):
            if n <= len(hashes):
                end = places[hashes[n - 1] >> HASH_SHIFT & len(places) - 1] * TOKEN_BYTES
                if text.endswith(tail[-n * TOKEN_BYTES :], 0, end) and (
                    following := self._following(end, k)
                ):
                    return Match(common_suffix(tail, text, end), following)
        return NO_MATCH

    def _following(self, end: int, k: int) -> bytes:
        following = bytes(self._text[end : end + k * TOKEN_BYTES])
        # A real id's last byte is 0, so the separator's bytes occur nowhere else.
        stop = following.find(_SEPARATOR)
        return following if stop < 0 else following[: stop - stop % TOKEN_BYTES]
