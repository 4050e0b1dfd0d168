"""The noise with which vLLM samples, computed on the host.

Above temperature 0, vLLM picks the token with the largest logit plus Gumbel noise. That noise is a
MurmurHash3 of the request's seed, the position and the token, so it is known before the target has
run. A drafter that adds it to its own scores picks the target's token more often.

`engine/verification.py` checks at start-up that this is the noise of the engine's own sampler.
"""

from __future__ import annotations

import math
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from starsd_vllm.compiling import Compiler

_MASK = (1 << 32) - 1
# The hash takes in four 32-bit words: the seed's two halves, the position and the token.
_HASHED_BYTES = 16

_COMPILER = Compiler({"NDArray[np.float64]": numba.float64[::1]}, ["drafting/noise.py"])
_int64: Any = np.int64


@_COMPILER.inner
def _rotated(word: int, bits: int) -> int:
    """A 32-bit word, rotated to the left."""
    return (word << bits | word >> (32 - bits)) & _MASK


@_COMPILER.inner
def _mixed(state: int, word: int) -> int:
    """The state of the 32-bit MurmurHash3 after one round, which takes the word's low 32 bits."""
    word = _rotated(word * 0xCC9E2D51 & _MASK, 15) * 0x1B873593 & _MASK
    return (_rotated(state ^ word, 13) * 5 + 0xE6546B64) & _MASK


@_COMPILER.inner
def stream_of(seed: int, index: int) -> int:
    """The hash's state before it takes in the token. All candidates for one index share it.

    `index` is where the sampled token will stand in the history. vLLM hashes the position of the
    last token that it has read, which is one less.
    """
    return _mixed(_mixed(_mixed(0, seed), seed >> 32), index - 1)


@_COMPILER.inner
def uniform(stream: int, token: int) -> float:
    """The token's random number, from 0 to 1. The smaller it is, the more noise the token gets."""
    state = _mixed(stream, _int64(token)) ^ _HASHED_BYTES
    # The rest is MurmurHash3's finalizer.
    state = (state ^ state >> 16) * 0x85EBCA6B & _MASK
    state = (state ^ state >> 13) * 0xC2B2AE35 & _MASK
    return ((state ^ state >> 16) + 0.5) / (_MASK + 1)


@_COMPILER.inner
def gumbel(number: float) -> float:
    """The noise for a `uniform` number. vLLM adds it to a logit over the temperature."""
    return -math.log(-math.log(1 - number))


@_COMPILER.entry
def _fill(seed: int, index: int, out: NDArray[np.float64]) -> None:
    """Write each token's noise to `out`, which is [vocabulary]."""
    stream = stream_of(seed, index)
    for token in range(len(out)):
        out[token] = gumbel(uniform(stream, token))


def of_vocabulary(seed: int, index: int, vocab_size: int) -> NDArray[np.float64]:
    """The noise of every token in the vocabulary, when vLLM samples this index of a history."""
    noise = np.empty(vocab_size)
    _fill(seed, index, noise)
    return noise


def sample(logits: NDArray[np.floating[Any]], seed: int, index: int) -> int:
    """The token that vLLM samples at this index. `logits` must be divided by the temperature."""
    return int((logits + of_vocabulary(seed, index, len(logits))).argmax())
