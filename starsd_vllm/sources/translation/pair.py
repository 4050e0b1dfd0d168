"""What the compiled loops know of an engine's vocabulary and a draft model's."""

from __future__ import annotations

import itertools
from collections.abc import Generator
from typing import Any, NamedTuple, TypeVar

import numba
import numpy as np
from numpy.typing import NDArray

from starsd_vllm.compiling import Compiler, by_reference
from starsd_vllm.protocol.messages import MAX_TOKEN_LEN, MAX_UPDATE_TOKENS, TokenBytes
from starsd_vllm.protocol.scopes import CONTEXT_LEN
from starsd_vllm.protocol.vocabulary import Vocabulary
from starsd_vllm.sources.translation import encoder
from starsd_vllm.sources.translation.encoder import ABSENT, SLICE_TOKENS, Encoder, Text, Tokens
from starsd_vllm.sources.trees.state import MAX_GUESS_LEN
from starsd_vllm.sources.trees.state import SOURCES as TREE_SOURCES
from starsd_vllm.sources.trees.state import TYPES as TREE_TYPES

# A window ends in at most this many loose tokens, which the shortest window's tail has room for.
MAX_LOOSE = 16
# Tokens are translated only as far as they have this many bytes on average, and a few more in all.
# Real text has about four. So what an engine can make the service do follows from what it sends.
MEAN_TOKEN_LEN = 16
SPARE_LEN = 1024
MAX_TAIL_BYTES = CONTEXT_LEN + MAX_LOOSE * MAX_TOKEN_LEN
_SCRATCH_LEN = MAX_TAIL_BYTES + MAX_UPDATE_TOKENS * MEAN_TOKEN_LEN + SPARE_LEN + 1

# The end of one of a scope's answers, as in answers.py.
TAIL = np.dtype(
    [
        ("answer", "i8"),
        ("seed", "i8"),  # its owner's, in the index
        ("second", "i8"),  # as in the index's labels
        ("end", "i8"),  # in the target's tokens
        ("length", "i4"),
        ("num_loose", "i4"),
        ("num_prompt_bytes", "i4"),  # with which the loose tokens begin
        ("tokens", "u4", (CONTEXT_LEN + MAX_LOOSE,)),
    ],
    align=True,
)
Tails = Any

_numbers = itertools.count(1)


Result = TypeVar("Result")


def finished(slices: Generator[None, None, Result]) -> Result:
    """Do all of some work at once, where no engine can be waiting."""
    while True:
        try:
            next(slices)
        except StopIteration as stop:
            result: Result = stop.value
            return result


class Reader(NamedTuple):
    """A draft model's side of every pair."""

    encoder: Encoder
    start_id: int  # Many models fail on a text that lacks their own first token.

    @classmethod
    def of(cls, vocabulary: Vocabulary) -> Reader | None:
        if vocabulary.token_bytes is None:
            return None
        return cls(finished(encoder.building(vocabulary.token_bytes)), vocabulary.start_id)


class Pair(NamedTuple):
    number: int  # by which its sessions are known
    start_id: int  # as in `Reader`
    target: Encoder
    model: Encoder
    target_ids: NDArray[np.int32]  # of each of the model's tokens, or ABSENT
    # Scratch space. `text` and `tokens` hold what is being translated, and the spares a side check.
    text: Text
    tokens: Tokens
    spare_text: Text
    spare_tokens: Tokens
    token_starts: NDArray[np.int32]  # of a guess's tokens, in `text`

    @classmethod
    def of(cls, target: Encoder, reader: Reader) -> Pair:
        return cls(
            number=next(_numbers),
            start_id=reader.start_id,
            target=target,
            model=reader.encoder,
            target_ids=np.full(len(reader.encoder.starts) - 1, ABSENT, np.int32),
            text=np.zeros(_SCRATCH_LEN, np.uint8),
            tokens=np.zeros(_SCRATCH_LEN, np.uint32),
            spare_text=np.zeros(2 * MAX_TOKEN_LEN, np.uint8),
            spare_tokens=np.zeros(2 * MAX_TOKEN_LEN, np.uint32),
            token_starts=np.zeros(MAX_GUESS_LEN, np.int32),
        )


_EXAMPLE = Pair.of(Encoder.empty(1, 1), Reader(Encoder.empty(1, 1), start_id=0))
_TYPES = TREE_TYPES | encoder.TYPES
_TYPES |= {"Pair": by_reference(_EXAMPLE), "Tails": numba.from_dtype(TAIL)[::1]}
_COMPILER = Compiler(_TYPES, TREE_SOURCES + encoder.SOURCES, boundscheck=True)
inner = _COMPILER.inner
entry = _COMPILER.entry


def text_len(num_tokens: int, num_parts: int = 1) -> int:
    """The room that `spell_all` needs for so many tokens, in so many calls."""
    return num_tokens * MEAN_TOKEN_LEN + num_parts * SPARE_LEN + 1


@inner
def always_splits(pair: Pair, left: int, right: int) -> bool:
    """Whether the model's tokenizer splits between these tokens of the target's, in any text."""
    if not (encoder.length_of(pair.target, left) and encoder.length_of(pair.target, right)):
        return False
    last = pair.target.joined[pair.target.starts[left + 1] - 1]
    first = pair.target.joined[pair.target.starts[right]]
    return encoder.always_splits(pair.model, last, first)


@inner
def spell_all(pair: Pair, tokens: Tokens, text: Text, size: int) -> tuple[int, bool]:
    """Add the target's tokens to a text. Return its new size, and whether all of them fitted."""
    limit = size + len(tokens) * MEAN_TOKEN_LEN + SPARE_LEN
    for token in tokens:
        if size + encoder.length_of(pair.target, token) > limit:
            return size, False
        size = encoder.spell(pair.target, token, pair.model, text, size)
    return size, True


@entry
def _match_tokens(pair: Pair, first: int, stop: int) -> None:
    starts = pair.model.starts
    for token in range(first, stop):
        if starts[token] < starts[token + 1]:
            found = encoder.find(pair.target, pair.model.joined, starts[token], starts[token + 1])
            pair.target_ids[token] = found


def pairing(token_bytes: TokenBytes, reader: Reader) -> Generator[None, None, Pair]:
    """It yields after each slice of its work."""
    target = yield from encoder.building(token_bytes)
    pair = Pair.of(target, reader)
    num_tokens = len(pair.target_ids)
    for first in range(0, num_tokens, SLICE_TOKENS):
        yield
        _match_tokens(pair, first, min(first + SLICE_TOKENS, num_tokens))
    return pair
