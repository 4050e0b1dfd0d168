"""Translates a whole history, when its session opens.

A coding agent sends tens of thousands of tokens for each short answer, so this has to be quick. The
history is cut into *segments*, at the places where the model's tokenizer splits whatever comes
before or after. Most segments are one word, and a long text repeats most of its words. So each is
encoded once, and is then found again by its tokens. That table ends with the call.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.drafting.index import MIXER, power_of_two
from starsd_vllm.sources.translation.encoder import Text, Tokens, encode, length_of, spell
from starsd_vllm.sources.translation.pair import (
    MAX_LOOSE,
    Pair,
    always_splits,
    entry,
    inner,
    text_len,
)

# Of a longer history, only the end is translated. This much holds the service up for a few
# milliseconds if it is English, and for up to 50 if it is Chinese, which takes many merges.
MAX_HISTORY_BYTES = 1 << 19
# The last segment has at least this many tokens, so that all the loose ones are in it.
LAST_SEGMENT_LEN = 4
# The table has a row for so many tokens of the history. A row has a segment's hash, and where its
# translation starts and ends.
TOKENS_PER_ROW = 4
HASH, START, END = range(3)

_widened: Any = np.int64


def translate_history(
    pair: Pair, history: Tokens, num_cached: int
) -> tuple[NDArray[np.uint32], int, int]:
    """Return the model's tokens, how many are loose, and how many stand for the cached ones."""
    size = min(text_len(len(history)), MAX_HISTORY_BYTES)
    tokens = np.empty(1 + size, np.uint32)
    tokens[0] = pair.start_id
    text = np.empty(size, np.uint8)
    seen = np.zeros((power_of_two(len(history) // TOKENS_PER_ROW + 1), 3), np.int64)
    count, num_loose, num_cached = _translate(pair, history, num_cached, text, seen, tokens[1:])
    return tokens[: 1 + count], num_loose, 1 + num_cached


@inner
def _encode(pair: Pair, segment: Tokens, text: Text, out: Tokens) -> tuple[int, int]:
    size = 0
    for token in segment:
        size = spell(pair.target, token, pair.model, text, size)
    return encode(pair.model, text, size, out)


@entry
def _translate(
    pair: Pair,
    history: Tokens,
    num_cached: int,
    text: Text,  # scratch space. Of a history that would not fit, only the end is translated.
    seen: NDArray[np.int64],  # zeroed scratch space
    tokens: Tokens,  # out
) -> tuple[int, int, int]:
    first = len(history)
    size = 0
    while first and size + length_of(pair.target, history[first - 1]) < len(text):
        first -= 1
        size += length_of(pair.target, history[first])

    count = 0
    num_within = 0
    hashed = 0
    for end in range(first + 1, len(history) + 1 - LAST_SEGMENT_LEN):
        hashed = (hashed + _widened(history[end - 1]) + 1) * MIXER
        hashed ^= hashed >> 32
        if not always_splits(pair, history[end - 1], history[end]):
            continue
        row = seen[hashed & len(seen) - 1]
        if row[HASH] == hashed:
            for at in range(row[START], row[END]):
                tokens[count] = tokens[at]
                count += 1
        else:
            row[HASH] = hashed
            row[START] = count
            count += _encode(pair, history[first:end], text, tokens[count:])[0]
            row[END] = count
        if end < num_cached:  # The next token has decided where this segment ends.
            num_within = count
        first = end
        hashed = 0

    num_last, num_settled = _encode(pair, history[first:], text, tokens[count:])
    return count + num_last, min(num_last - num_settled, MAX_LOOSE), num_within
