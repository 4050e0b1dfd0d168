"""Indexes a scope's shared answers in a draft model's tokens. The log stays in the target's.

An answer arrives in chunks of a few tokens. Each chunk adds to the index only the model's tokens
that settle with it, so a word enters the index once, and whole.

The index needs the CONTEXT_LEN tokens before each token that it enters. A chunk brings *leading*
tokens for that purpose, but once they are translated and the loose ones are taken off, they are too
few for the index's longest matches. So the index holds a *tail* of each answer that is being
written: its last settled tokens, and then its loose ones. A chunk's leading tokens are used only if
its answer has no tail.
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
from starsd_vllm.sources.translation.encoder import Record, Text, Tokens, length_of, spell
from starsd_vllm.sources.translation.pair import (
    MAX_TAIL_BYTES,
    TAIL,
    Pair,
    Tails,
    encode_for_model,
    entry,
    inner,
    spell_all,
    text_len,
)

# An index has one tail for every so many tokens of its capacity, up to MAX_TAILS. An answer's id
# picks its tail, so two answers may collide. Each then overwrites the other's tail.
TOKENS_PER_TAIL = 16
MAX_TAILS = 1 << 14
# The columns of the array that describes chunks to `_translate_chunks`. The first three are as in
# TAIL, START and NUM_LEADING are as in `Chunk`, and NUM_TOKENS includes the leading tokens.
ANSWER, OWNER_KEY, SECOND, START, NUM_LEADING, NUM_TOKENS = range(6)


@inner
def _extend(
    pair: Pair,
    tail: Record,  # in and out: one TAIL
    new: Tokens,  # [any number], the target's
    text: Text,  # scratch space: [MAX_TAIL_BYTES + text_len(len(new))]
    out: Tokens,  # out: [as long as `text`], the model's
) -> tuple[int, int]:
    """Translate an answer's new tokens, and move its tail on to their end.

    `out` gets the tail's settled tokens, and then those that have just settled. Return how many of
    its first tokens are only context, and how many it has in all.
    """
    first_loose = tail.length - tail.num_loose
    size = 0
    for i in range(tail.length):
        out[i] = tail.tokens[i]
        if i >= first_loose:
            size = spell(pair.model, tail.tokens[i], pair.model, text, size)
    size = spell_all(pair, new, text, size)[0]
    count, num_settled = encode_for_model(pair, text, size, out[first_loose:])
    settled_end = first_loose + num_settled
    end = first_loose + count

    # A token with any byte of the prompt may serve as context, but must never become a draft.
    num_leading = first_loose
    while num_leading < settled_end and tail.num_prompt_bytes > 0:
        tail.num_prompt_bytes -= length_of(pair.model, out[num_leading])
        num_leading += 1

    tail_start = max(settled_end - CONTEXT_LEN, 0)
    tail.length = end - tail_start
    tail.num_loose = end - settled_end
    for i in range(tail.length):
        tail.tokens[i] = out[tail_start + i]
    return num_leading, settled_end


@entry
def _translate_chunks(
    pair: Pair,
    tails: Tails,  # in and out: [any number] of TAIL
    chunks: NDArray[np.int64],  # in and out: [chunks, 6]
    tokens: Tokens,  # [the sum of NUM_TOKENS]: the chunks' tokens, joined
    text: Text,  # scratch space: [capacity]
    translated: Tokens,  # out: [capacity], the same in the model's tokens
) -> None:
    """Translate the chunks, and make their NUM_LEADING and NUM_TOKENS count in `translated`."""
    num_read = 0
    num_written = 0
    for chunk in chunks:
        leading = tokens[num_read : num_read + chunk[NUM_LEADING]]
        new = tokens[num_read + len(leading) : num_read + chunk[NUM_TOKENS]]
        num_read += chunk[NUM_TOKENS]
        out = translated[num_written:]
        tail = tails[chunk[ANSWER] % len(tails)]
        is_same_answer = tail.answer == chunk[ANSWER] and tail.owner_key == chunk[OWNER_KEY]
        if not (is_same_answer and tail.end == chunk[START]):
            # No tail ends where this chunk starts, so make one of the chunk's leading tokens.
            tail.answer = chunk[ANSWER]
            tail.owner_key = chunk[OWNER_KEY]
            tail.second = chunk[SECOND]
            tail.length = 0
            tail.num_loose = 0
            prompt = leading[: max(len(leading) - chunk[START], 0)]
            tail.num_prompt_bytes = spell_all(pair, prompt, text, 0)[0]
            _extend(pair, tail, leading, text, out)
        tail.end = chunk[START] + len(new)
        chunk[NUM_LEADING], chunk[NUM_TOKENS] = _extend(pair, tail, new, text, out)
        num_written += chunk[NUM_TOKENS]


class TranslatedIndex(AnswerIndex):
    """An index of shared answers that is given the target's tokens, and enters the model's."""

    def __init__(self, pair: Pair, capacity: int, labels: Labels) -> None:
        self._pair = pair
        super().__init__(capacity, labels)

    def clear(self, capacity: int) -> None:
        super().clear(capacity)
        num_tails = min(capacity // TOKENS_PER_TAIL + 1, MAX_TAILS)
        self._tails = preallocate((num_tails,), TAIL)

    def expire(self, horizon: float) -> None:
        """Erase the text of the requests that began before the horizon, in the tails too."""
        super().expire(horizon)
        first_second = self.labels.first_allowed(horizon)
        if first_second > 1:  # Otherwise no text can be too old.
            seconds = self._tails["second"]
            is_expired = (seconds > 0) & (seconds < first_second)
            self._tails[is_expired] = 0

    def add(self, chunks: Sequence[Chunk]) -> None:
        if chunks:
            super().add(self._translate(chunks))

    def _translate(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        """The same chunks, with the model's tokens that settle with each."""
        rows = np.array([self._row_of(chunk) for chunk in chunks], np.int64)
        joined = b"".join([chunk.tokens for chunk in chunks])
        tokens = np.frombuffer(joined, "<u4").astype(np.uint32)
        # A chunk's leading tokens and its new ones are spelled apart, after the bytes of a tail.
        capacity = text_len(len(tokens), num_calls=2 * len(chunks)) + len(chunks) * MAX_TAIL_BYTES
        text = np.empty(capacity, np.uint8)
        translated = np.empty(capacity, np.uint32)
        _translate_chunks(self._pair, self._tails, rows, tokens, text, translated)

        data = translated[: rows[:, NUM_TOKENS].sum()].tobytes()
        model_chunks = []
        end = 0
        for chunk, (num_leading, count) in zip(chunks, rows[:, NUM_LEADING:].tolist(), strict=True):
            start = end
            end += count * TOKEN_BYTES
            model_chunks.append(replace(chunk, num_leading=num_leading, tokens=data[start:end]))
        return model_chunks

    def _row_of(self, chunk: Chunk) -> tuple[int, ...]:
        """The chunk's columns, from ANSWER to NUM_TOKENS."""
        owner_key = self.labels.owner_key(chunk.owner)
        second = self.labels.second(chunk.time)
        num_tokens = len(chunk.tokens) // TOKEN_BYTES
        return chunk.answer, owner_key, second, chunk.start, chunk.num_leading, num_tokens
