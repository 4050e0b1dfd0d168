"""A *pair* is all that the compiled loops know of one engine vocabulary and one draft model's.

This module builds pairs, and has the steps of translation that histories, updates and shared
answers have in common. Its `inner` and `entry` compile the functions that take a pair.
"""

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

# A window ends in at most this many loose tokens, which fit in the tail of the shortest window.
MAX_LOOSE = 16
# The target's tokens are translated only as far as they have MEAN_TOKEN_LEN bytes on average, plus
# SPARE_LEN in all. Real text has about four bytes a token. The limit keeps the work that an engine
# can cause in proportion to what it sends.
MEAN_TOKEN_LEN = 16
SPARE_LEN = 1024
# What an earlier text's end can add to a translation: CONTEXT_LEN settled tokens, and the bytes of
# its loose ones.
MAX_TAIL_BYTES = CONTEXT_LEN + MAX_LOOSE * MAX_TOKEN_LEN
_SCRATCH_LEN = MAX_TAIL_BYTES + MAX_UPDATE_TOKENS * MEAN_TOKEN_LEN + SPARE_LEN + 1

# The last tokens of a shared answer that is being written, in the model's tokens: see answers.py.
TAIL = np.dtype(
    [
        ("answer", "i8"),  # the answer's id
        ("owner_key", "i8"),  # the secret from which the index's hashes for its owner start
        ("second", "i8"),  # when its request began, as in the index's labels, or 0 if unused
        ("end", "i8"),  # the answer's length so far, in the target's tokens
        ("length", "i4"),  # how many of `tokens` are in use
        ("num_loose", "i4"),  # how many of those, at the end, are loose
        ("num_prompt_bytes", "i4"),  # If positive, the loose tokens begin with so much prompt.
        ("tokens", "u4", (CONTEXT_LEN + MAX_LOOSE,)),
    ],
    align=True,
)
Tails = Any  # an array of TAIL

Result = TypeVar("Result")

_pair_numbers = itertools.count(1)  # A session that is not translated has the number 0.


def run_all_slices(slices: Generator[None, None, Result]) -> Result:
    """Run all slices of some work at once, and return its result. No engine must be waiting."""
    while True:
        try:
            next(slices)
        except StopIteration as stop:
            result: Result = stop.value
            return result


class ModelSide(NamedTuple):
    """A draft model's side of translation, which all of that model's pairs share."""

    encoder: Encoder
    start_id: int  # Each window begins with this, since many models fail without their first token.

    @classmethod
    def of(cls, vocabulary: Vocabulary) -> ModelSide | None:
        """Build it at once. The result is None if the vocabulary cannot be translated."""
        if vocabulary.token_bytes is None:
            return None
        return cls(run_all_slices(encoder.build(vocabulary.token_bytes)), vocabulary.start_id)


class Pair(NamedTuple):
    """The encoders of a target and a draft model, and scratch space for translating."""

    number: int  # Its sessions have this as their `pair_number`.
    start_id: int  # as in `ModelSide`
    target: Encoder
    model: Encoder
    # For each of the model's tokens, the target's token with the same bytes, or ABSENT.
    target_ids: NDArray[np.int32]

    # The rest is scratch space. These two hold the text that is being translated, and its tokens.
    text: Text
    tokens: Tokens
    # These two are for `inbound._could_follow`, which runs while the first two are in use.
    spare_text: Text
    spare_tokens: Tokens
    token_starts: NDArray[np.int32]  # [MAX_GUESS_LEN]: where a guess's tokens begin in `text`

    @classmethod
    def of(cls, target: Encoder, model_side: ModelSide) -> Pair:
        """A pair whose `target_ids` are yet to be filled in."""
        num_model_tokens = len(model_side.encoder.starts) - 1
        return cls(
            number=next(_pair_numbers),
            start_id=model_side.start_id,
            target=target,
            model=model_side.encoder,
            target_ids=np.full(num_model_tokens, ABSENT, np.int32),
            text=np.zeros(_SCRATCH_LEN, np.uint8),
            tokens=np.zeros(_SCRATCH_LEN, np.uint32),
            spare_text=np.zeros(2 * MAX_TOKEN_LEN, np.uint8),
            spare_tokens=np.zeros(2 * MAX_TOKEN_LEN, np.uint32),
            token_starts=np.zeros(MAX_GUESS_LEN, np.int32),
        )


_EXAMPLE = Pair.of(Encoder.empty(1, 1), ModelSide(Encoder.empty(1, 1), start_id=0))
_TYPES = {
    **TREE_TYPES,
    **encoder.TYPES,
    "Pair": by_reference(_EXAMPLE),
    "Tails": numba.from_dtype(TAIL)[::1],
}
_COMPILER = Compiler(_TYPES, TREE_SOURCES + encoder.SOURCES, boundscheck=True)
inner = _COMPILER.inner
entry = _COMPILER.entry


@entry
def _match_tokens(pair: Pair, first: int, stop: int) -> None:
    """Fill `pair.target_ids` for the model's tokens from `first` up to `stop`."""
    starts = pair.model.starts
    for token in range(first, stop):
        if starts[token] < starts[token + 1]:
            found = encoder.find(pair.target, pair.model.joined, starts[token], starts[token + 1])
            pair.target_ids[token] = found


def build_pair(token_bytes: TokenBytes, model_side: ModelSide) -> Generator[None, None, Pair]:
    """Build the pair for a target with these tokens, and yield after each slice of the work."""
    target = yield from encoder.build(token_bytes)
    pair = Pair.of(target, model_side)
    num_tokens = len(pair.target_ids)
    for first in range(0, num_tokens, SLICE_TOKENS):
        yield
        _match_tokens(pair, first, min(first + SLICE_TOKENS, num_tokens))
    return pair


def text_len(num_tokens: int, num_calls: int = 1) -> int:
    """The capacity that a text needs if `spell_all` adds so many tokens in so many calls."""
    return num_tokens * MEAN_TOKEN_LEN + num_calls * SPARE_LEN + 1


@inner
def spell_all(
    pair: Pair,
    tokens: Tokens,  # [any number], the target's
    text: Text,  # in and out: [at least size + text_len(len(tokens))]
    size: int,
) -> tuple[int, bool]:
    """Append the tokens' bytes to a text that has `size` bytes, for the model to encode.

    Return the new size, and whether all tokens were within the limit that MEAN_TOKEN_LEN sets.
    """
    limit = size + len(tokens) * MEAN_TOKEN_LEN + SPARE_LEN
    for token in tokens:
        if size + encoder.length_of(pair.target, token) > limit:
            return size, False
        size = encoder.spell(pair.target, token, pair.model, text, size)
    return size, True


@inner
def encode_for_model(
    pair: Pair,
    text: Text,  # [at least size]
    size: int,
    tokens: Tokens,  # out: [at least size]
) -> tuple[int, int]:
    """Encode a text in the model's tokens. Return their number, and how many have settled.

    At most MAX_LOOSE stay loose. Any before those count as settled, even if more text could still
    change them.
    """
    count, num_settled = encoder.encode(pair.model, text, size, tokens)
    return count, max(num_settled, count - MAX_LOOSE)


@inner
def always_splits(pair: Pair, left: int, right: int) -> bool:
    """Whether the model's tokenizer splits between these two of the target's tokens in any text."""
    if not (encoder.length_of(pair.target, left) and encoder.length_of(pair.target, right)):
        return False
    last_byte = pair.target.joined[pair.target.starts[left + 1] - 1]
    first_byte = pair.target.joined[pair.target.starts[right]]
    return encoder.always_splits(pair.model, last_byte, first_byte)
