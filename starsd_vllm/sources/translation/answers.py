"""A scope's answers, indexed in a draft model's tokens. The scope's log stays in the target's.

An answer arrives in chunks of a few tokens. Each chunk adds the model's tokens that it settles, so
a word enters the index once, and whole. A chunk brings the tokens that came before it, but those
are too few for the index's longest matches once the loose ones are taken off. So the index keeps a
*tail* of each answer that is being written, and falls back on the chunk's own if it has none.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from starsd_vllm.drafting.host import AnswerIndex
from starsd_vllm.drafting.index import Labels
from starsd_vllm.protocol.chunks import Chunk
from starsd_vllm.protocol.scopes import CONTEXT_LEN
from starsd_vllm.protocol.tokens import TOKEN_BYTES
from starsd_vllm.sources.interface import preallocate
from starsd_vllm.sources.translation.encoder import Record, Text, Tokens, encode, length_of, spell
from starsd_vllm.sources.translation.pair import (
    MAX_LOOSE,
    MAX_TAIL_BYTES,
    TAIL,
    Pair,
    Tails,
    entry,
    inner,
    spell_all,
    text_len,
)

# An answer's id picks its tail among these. Answers that collide take turns at losing theirs.
TOKENS_PER_TAIL = 16
MAX_TAILS = 1 << 14
# The columns of the array that `_translate` takes. It changes the last two.
ANSWER, SEED, SECOND, START, NUM_LEADING, NUM_TOKENS = range(6)


@inner
def _extend(pair: Pair, tail: Record, new: Tokens, text: Text, out: Tokens) -> tuple[int, int]:
    """Fill `out` with the tail and the tokens that settle. Return how many lead in, and of all."""
    first = tail.length - tail.num_loose
    size = 0
    for at in range(tail.length):
        out[at] = tail.tokens[at]
        if at >= first:
            size = spell(pair.model, tail.tokens[at], pair.model, text, size)
    size = spell_all(pair, new, text, size)[0]
    count, num_settled = encode(pair.model, text, size, out[first:])
    end = first + max(num_settled, count - MAX_LOOSE)

    # A token with any byte of the prompt may lead in, but must never become a draft.
    num_leading = first
    while num_leading < end and tail.num_prompt_bytes > 0:
        tail.num_prompt_bytes -= length_of(pair.model, out[num_leading])
        num_leading += 1

    start = max(end - CONTEXT_LEN, 0)
    tail.length = first + count - start
    tail.num_loose = first + count - end
    for at in range(tail.length):
        tail.tokens[at] = out[start + at]
    return num_leading, end


@entry
def _translate(
    pair: Pair,
    tails: Tails,
    chunks: NDArray[np.int64],  # in and out: [chunks, 6]
    tokens: Tokens,  # the chunks', joined
    text: Text,  # scratch space
    translated: Tokens,  # out: as `tokens`
) -> None:
    first = 0
    total = 0
    for chunk in chunks:
        leading = tokens[first : first + chunk[NUM_LEADING]]
        new = tokens[first + len(leading) : first + chunk[NUM_TOKENS]]
        first += chunk[NUM_TOKENS]
        out = translated[total:]
        tail = tails[chunk[ANSWER] % len(tails)]
        is_own = tail.answer == chunk[ANSWER] and tail.seed == chunk[SEED]
        if not (is_own and tail.end == chunk[START]):
            tail.answer = chunk[ANSWER]
            tail.seed = chunk[SEED]
            tail.second = chunk[SECOND]
            tail.length = 0
            tail.num_loose = 0
            prompt = leading[: max(len(leading) - chunk[START], 0)]
            tail.num_prompt_bytes = spell_all(pair, prompt, text, 0)[0]
            _extend(pair, tail, leading, text, out)
        tail.end = chunk[START] + len(new)
        chunk[NUM_LEADING], chunk[NUM_TOKENS] = _extend(pair, tail, new, text, out)
        total += chunk[NUM_TOKENS]


class TranslatedIndex(AnswerIndex):
    def __init__(self, pair: Pair, capacity: int, labels: Labels) -> None:
        self._pair = pair
        super().__init__(capacity, labels)

    def clear(self, capacity: int) -> None:
        super().clear(capacity)
        self._tails = preallocate((min(capacity // TOKENS_PER_TAIL + 1, MAX_TAILS),), TAIL)

    def expire(self, horizon: float) -> None:
        super().expire(horizon)
        first_second = self.labels.first_allowed(horizon)
        if first_second > 1:
            seconds = self._tails["second"]
            self._tails[(seconds > 0) & (seconds < first_second)] = 0

    def add(self, chunks: Sequence[Chunk]) -> None:
        if not chunks:
            return
        rows = np.array(list(map(self._row_of, chunks)), np.int64)
        tokens = np.frombuffer(b"".join([each.tokens for each in chunks]), "<u4").astype(np.uint32)
        # Each chunk is spelled in two parts, after the bytes of a tail.
        size = text_len(len(tokens), num_parts=2 * len(chunks)) + len(chunks) * MAX_TAIL_BYTES
        translated = np.empty(size, np.uint32)
        _translate(self._pair, self._tails, rows, tokens, np.empty(size, np.uint8), translated)

        data = translated[: rows[:, NUM_TOKENS].sum()].tobytes()
        own = []
        end = 0
        for chunk, (num_leading, count) in zip(chunks, rows[:, NUM_LEADING:].tolist(), strict=True):
            start = end
            end += count * TOKEN_BYTES
            own.append(replace(chunk, num_leading=num_leading, tokens=data[start:end]))
        super().add(own)

    def _row_of(self, chunk: Chunk) -> tuple[int, ...]:
        seed = self.labels.seed(chunk.owner)
        second = self.labels.second(chunk.time)
        count = len(chunk.tokens) // TOKEN_BYTES
        return chunk.answer, seed, second, chunk.start, chunk.num_leading, count
