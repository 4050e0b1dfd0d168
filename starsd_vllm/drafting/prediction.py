"""Follows an answer through its *prediction*, the text that the client expects the answer to be.

A client that asks for an edit of a file, for example, sends the old file as the prediction. While
the answer copies that text, the text's next tokens are a good guess for the drafter. The hard part
is to find the right position again after the answer has inserted, dropped or changed something.

Three numbers describe where an answer is:

- The *cursor* is the position in the prediction that the answer has reached.
- The *run* is how many tokens before the cursor agree with the end of the history. The longer the
  run, the more confident the guess.
- The *anchor* is where the answer last left the prediction after a good run.

When the answer differs from the prediction, a search moves the cursor to the position that best
combines a long run with a short distance from the anchor. The search is repeated in each step until
the run is *full*, which means that it has FULL_RUN tokens.

`prediction_kernels` is the GPU's form of the same rule.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from starsd_vllm.protocol.tokens import TOKEN_BYTES, num_common, pack

MAX_TOKENS = 1 << 15
# A guessed token's confidence, out of 255, by the length of the run before it.
RUN_CONFIDENCES = (20, 50, 100, 150, 200, 220, 235, 245, 250)
FULL_RUN = len(RUN_CONFIDENCES) - 1
# From this run on, the prediction's guess replaces the service's.
TRUSTED_RUN = 3
# When a full run ends, the anchor moves there only if that is less than NEAR tokens forward. When a
# run of LONG_RUN tokens ends, the anchor moves there from anywhere.
NEAR = 256
LONG_RUN = 32
# In a search, each token of a run makes up for this many doublings of the distance from the anchor.
TOKEN_WORTH = 5
# A distance backward from the anchor counts this many times.
BACKWARD_COST = 4
# More new tokens than this cannot come from one step. They are the answer so far of a request that
# was preempted, and so are not counted as predicted or mispredicted.
MAX_STEP_TOKENS = 64
# A search ranks each position by one integer. Its score is in the top bits. Below the score, and so
# breaking ties, come its closeness to the anchor and then the position itself, in 20 bits each.
SCORE_SHIFT = 40
CLOSENESS_SHIFT = 20
MAX_DISTANCE = (1 << 20) - 1


def packed(token_ids: Any, vocab_size: int) -> bytes:
    """A prediction's packed tokens, or empty if they are malformed or too many."""
    try:
        fits = len(token_ids) <= MAX_TOKENS and max(token_ids) < vocab_size
        return pack(token_ids) if fits else b""
    except (TypeError, ValueError, struct.error):
        return b""


def in_both_line_endings(text: str, encode: Callable[[str], list[int]]) -> list[int]:
    """Tokenize a prediction, so that it serves whichever line endings the answer uses.

    The text comes first with LF, which is what most models write. If it was given with CRLF, it
    then follows as it was given, provided that both copies fit. A search finds the second copy if
    the answer has CRLF too.
    """
    tokens = encode(text.replace("\r\n", "\n"))
    if "\r\n" in text:
        as_given = encode(text)
        if len(tokens) + len(as_given) <= MAX_TOKENS:
            return tokens + as_given
    return tokens


class Prediction:
    """One request's prediction, and where its answer is in it."""

    def __init__(self, tokens: bytes, prompt_len: int) -> None:
        self.run = FULL_RUN  # The answer is trusted to begin as the prediction does.
        self._tokens = tokens
        self._num_followed = prompt_len  # the history's length at the last `follow`
        self._cursor = 0
        self._anchor = 0

    def follow(self, history: bytearray) -> tuple[int, int]:
        """Take in the history's new tokens. Return how many were predicted, and how many not."""
        new = history[self._num_followed * TOKEN_BYTES :]
        num_new = len(new) // TOKEN_BYTES
        if not num_new:
            return 0, 0
        num_agreed = num_common(self._ahead(min(num_new, MAX_STEP_TOKENS)), new)
        self._num_followed += num_new
        self._cursor += num_agreed
        self.run += num_agreed
        if num_agreed < num_new or self.run < FULL_RUN:
            is_near = 0 <= self._cursor - self._anchor < NEAR
            if (is_near and self.run >= FULL_RUN) or self.run >= LONG_RUN:
                self._anchor = self._cursor
            self._search(np.frombuffer(history[-FULL_RUN * TOKEN_BYTES :], np.uint32).tolist())
        if num_new > MAX_STEP_TOKENS:
            return 0, 0
        return num_agreed, num_new - num_agreed

    def guess(self, k: int) -> tuple[bytes, bytes]:
        """Up to k packed tokens from the cursor on, and their confidences."""
        tokens = self._ahead(k)
        runs = range(self.run, self.run + len(tokens) // TOKEN_BYTES)
        return tokens, bytes([RUN_CONFIDENCES[min(run, FULL_RUN)] for run in runs])

    def _ahead(self, count: int) -> bytes:
        return self._tokens[self._cursor * TOKEN_BYTES : (self._cursor + count) * TOKEN_BYTES]

    def _search(self, last_tokens: list[int]) -> None:
        """Move the cursor to the best position for a history that ends with these tokens."""
        text = np.frombuffer(self._tokens, np.uint32)
        positions = np.arange(len(text) + 1)
        runs = np.zeros_like(positions)
        matching = positions
        for back, token in enumerate(reversed(last_tokens), 1):
            matching = matching[matching >= back]
            matching = matching[text[matching - back] == token]
            runs[matching] = back
        distances = np.maximum(positions - self._anchor, BACKWARD_COST * (self._anchor - positions))
        _, distance_bits = np.frexp(distances)  # An integer's exponent is its bit length.
        scores = TOKEN_WORTH * runs - distance_bits
        ranks = scores << SCORE_SHIFT | (MAX_DISTANCE - distances) << CLOSENESS_SHIFT | positions
        self._cursor = int(ranks.argmax())
        self.run = runs.item(self._cursor)
