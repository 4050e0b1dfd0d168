"""Follows an answer through the text that its client expects. That gives the drafter a guess.

A *cursor* is the place in the prediction that the answer has reached, and its *run* is how many
tokens have agreed up to there. When they part, the cursor goes to the place that best combines a
long match with a short way from the *anchor*, which is where they last parted after a good run.
`prediction_kernels` has the device's form.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from starsd_vllm.protocol.tokens import TOKEN_BYTES, num_common, pack

MAX_TOKENS = 1 << 15
# Out of 255, by the run before a token. The last is for a *full* run, which ends the search.
CHANCES = (20, 50, 100, 150, 200, 220, 235, 245, 250)
FULL_RUN = len(CHANCES) - 1
# From this run on, a prediction takes the place of a service's guess.
TRUSTED_RUN = 3
# A full run moves the anchor this far forward at most, and a long one anywhere.
NEAR = 256
LONG_RUN = 32
# Each matching token is worth so many doublings of the way. A way back counts this many times.
TOKEN_WORTH = 5
BACK_COST = 4
# More new tokens than this are no step, but the answer so far of a request that was preempted.
MAX_STEP = 64


def packed(token_ids: Any, vocab_size: int) -> bytes:
    """A prediction's packed tokens, or empty if they are malformed or too many."""
    try:
        fits = len(token_ids) <= MAX_TOKENS and max(token_ids) < vocab_size
        return pack(token_ids) if fits else b""
    except (TypeError, ValueError, struct.error):
        return b""


def in_both_line_endings(text: str, encode: Callable[[str], list[int]]) -> list[int]:
    """A text's tokens. One with CRLF comes first with LF, which is what most models write.

    The text as it was given follows, if both fit. The cursor finds that if the answer has CRLF too.
    """
    tokens = encode(text.replace("\r\n", "\n"))
    if "\r\n" in text:
        as_given = encode(text)
        if len(tokens) + len(as_given) <= MAX_TOKENS:
            return tokens + as_given
    return tokens


class Prediction:
    def __init__(self, tokens: bytes, prompt_len: int) -> None:
        self.run = FULL_RUN
        self._tokens = tokens
        self._followed = prompt_len
        self._cursor = self._anchor = 0

    def follow(self, history: bytearray) -> tuple[int, int]:
        """Return how many of the new tokens it foresaw, and how many it did not."""
        new = history[self._followed * TOKEN_BYTES :]
        if not (num_new := len(new) // TOKEN_BYTES):
            return 0, 0
        agreed = num_common(self._ahead(min(num_new, MAX_STEP)), new)
        self._followed += num_new
        self._cursor += agreed
        self.run += agreed
        if agreed < num_new or self.run < FULL_RUN:
            is_near = self.run >= FULL_RUN and 0 <= self._cursor - self._anchor < NEAR
            if is_near or self.run >= LONG_RUN:
                self._anchor = self._cursor
            self._search(np.frombuffer(history[-FULL_RUN * TOKEN_BYTES :], np.uint32).tolist())
        return (agreed, num_new - agreed) if num_new <= MAX_STEP else (0, 0)

    def guess(self, k: int) -> tuple[bytes, bytes]:
        """Its next tokens, and their confidences."""
        tokens = self._ahead(k)
        runs = range(self.run, self.run + len(tokens) // TOKEN_BYTES)
        return tokens, bytes([CHANCES[min(run, FULL_RUN)] for run in runs])

    def _ahead(self, count: int) -> bytes:
        return self._tokens[self._cursor * TOKEN_BYTES : (self._cursor + count) * TOKEN_BYTES]

    def _search(self, tail: list[int]) -> None:
        text = np.frombuffer(self._tokens, np.uint32)
        places = np.arange(len(text) + 1)
        runs = np.zeros_like(places)
        matching = places
        for back, token in enumerate(reversed(tail), 1):
            matching = matching[matching >= back]
            matching = matching[text[matching - back] == token]
            runs[matching] = back
        ways = np.maximum(places - self._anchor, BACK_COST * (self._anchor - places))
        scores = TOKEN_WORTH * runs - np.frexp(ways)[1]
        self._cursor = int((scores << 40 | (1 << 20) - 1 - ways << 20 | places).argmax())
        self.run = runs.item(self._cursor)
