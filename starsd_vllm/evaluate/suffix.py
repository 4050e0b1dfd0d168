"""vLLM 0.35's `suffix` method at its defaults, for one engine. Its own kernels need a GPU.

tests/engine/test_overlap.py checks it against them, draft for draft. Only its hash differs.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from starsd_vllm.client.answers import HASH_SHIFT, MULTIPLIERS
from starsd_vllm.client.history import last_end
from starsd_vllm.client.matching import common_suffix
from starsd_vllm.protocol.tokens import TOKEN_BYTES, pack, unpack
from starsd_vllm.sources.ledger import preallocate

DEPTH, LEAD_IN, CORPUS_TOKENS = 24, 3, 1 << 20
# A bucket holds the places that followed a key, one for each of the last WAYS answers.
WAYS, KEY_LENGTHS, NUM_BUCKETS = 8, (2, 4), 1 << 19

_END = b"\xff" * TOKEN_BYTES  # of an answer


class Suffix:
    def __init__(self) -> None:
        self._requests: dict[int, tuple[bytearray, int]] = {}
        self._corpus, self._num_dropped, self._num_answers = bytearray(_END), 0, 0
        self._buckets = preallocate((NUM_BUCKETS, WAYS), np.uint32)

    def open(self, tag: int, prompt: list[int], /, **options: Any) -> None:
        """It knows no scopes, and no request can stay out of it."""
        self._requests[tag] = bytearray(pack(prompt)), len(prompt)

    def release(self, tag: int) -> None:
        history, prompt_len = self._requests.pop(tag)
        text = history[max(0, prompt_len - LEAD_IN) * TOKEN_BYTES :]
        tokens = np.frombuffer(text, "<u4").astype(np.int64)
        first = self._num_dropped + len(self._corpus) // TOKEN_BYTES
        hashes, places = np.zeros_like(tokens), np.arange(first, first + len(tokens))
        for n, multiplier in enumerate(MULTIPLIERS[: max(KEY_LENGTHS)], 1):
            hashes[n:] += (tokens[:-n] + 1) * multiplier
            if n in KEY_LENGTHS:
                buckets = hashes[n:] >> HASH_SHIFT & NUM_BUCKETS - 1
                self._buckets[buckets, self._num_answers % WAYS] = places[n:]
        self._num_answers += 1
        self._corpus += text + _END
        excess = max(0, len(self._corpus) // TOKEN_BYTES - CORPUS_TOKENS)
        del self._corpus[: excess * TOKEN_BYTES]
        self._num_dropped += excess

    def propose(self, new_tokens: Mapping[int, list[int]], k: int) -> dict[int, list[int]]:
        drafts = {}
        for tag, tokens in new_tokens.items():
            history = self._requests[tag][0]
            history += pack(tokens)
            tail = history[-DEPTH * TOKEN_BYTES :]
            length, draft = _longest_match(history, tail, k)
            if (found := self._matches(tail, k)) and max(found)[0] > length:
                voted_length, voted = _vote(found)
                draft = voted if voted_length > length else draft
            drafts[tag] = draft + unpack(tail[-TOKEN_BYTES:]) * (k - len(draft))
        return drafts

    def confidences(self, tag: int) -> list[float]:
        return []

    def _matches(self, tail: bytearray, k: int) -> list[tuple[int, bytes]]:
        """Each one's length and what followed it, the newest first."""
        last, corpus, places = unpack(tail[-max(KEY_LENGTHS) * TOKEN_BYTES :]), self._corpus, set()
        terms = list(map(operator.mul, [token + 1 for token in reversed(last)], MULTIPLIERS))
        for n in KEY_LENGTHS:
            places.update(self._buckets[sum(terms[:n]) >> HASH_SHIFT & NUM_BUCKETS - 1].tolist())
        found = []
        for place in sorted(places, reverse=True):
            end = (place - self._num_dropped) * TOKEN_BYTES
            if end > 0 and (length := common_suffix(tail, corpus, end)) >= min(KEY_LENGTHS):
                following = corpus[end : end + k * TOKEN_BYTES]
                stop = following.find(_END)
                found.append(
                    (length, bytes(following if stop < 0 else following[: stop - stop % 4]))
                )
        return found


def _vote(found: list[tuple[int, bytes]]) -> tuple[int, list[int]]:
    """For each least length, the matches that reach it vote token by token. Most agreement wins."""
    texts = [(length, unpack(following)) for length, following in found]
    best: tuple[float, int, list[int]] = (0, 0, [])
    for least in {length for length, _ in texts}:
        voters = [tokens for length, tokens in texts if length >= least]
        at, num_votes, num_voters = 0, 0, len(voters)
        while voters.count(voters[0]) < len(voters):
            votes = [tokens[at] for tokens in voters if len(tokens) > at]
            winner = [max(votes, key=votes.count)]
            voters = [tokens for tokens in voters if tokens[at : at + 1] == winner]
            at, num_votes = at + 1, num_votes + len(voters)
        num_votes += len(voters) * (len(voters[0]) - at)
        best = max(best, (num_votes / num_voters, least, voters[0]))
    return best[1:]


def _longest_match(history: bytearray, tail: bytearray, k: int) -> tuple[int, list[int]]:
    length, end = 0, len(history)
    while length * TOKEN_BYTES < len(tail) and (
        found := last_end(history, tail[-(length + 1) * TOKEN_BYTES :], 0, end)
    ):
        length, end = common_suffix(tail, history, found), found
    return length, unpack(history[end : end + k * TOKEN_BYTES])
