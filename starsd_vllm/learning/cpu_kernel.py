"""What `Bank.rerank` computes, as one loop for CPUs.

A pass leaves the caches cold, and torch's few dozen small operations then add a tenth to its time.
"""

from __future__ import annotations

import math
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from starsd_vllm.learning.adapter import MIN_PROBABILITY

Floats = NDArray[np.float32]

_NEGLIGIBLE = -12  # a log-probability

_compiled: Any = numba.njit(fastmath={"reassoc", "contract"}, error_model="numpy")


@_compiled
def _dot_bfloat16(a: Floats, bits: NDArray[np.uint16]) -> Any:
    total = np.float32(0)
    for i in range(len(a)):
        total += a[i] * np.uint32(bits[i] << 16).view(np.float32)
    return total


@_compiled
def _add_product(out: Floats, x: Floats, matrix: Floats) -> None:
    """Four rows at a time, since storing the sums takes longer than making them."""
    whole = len(x) - len(x) % 4
    for i in range(0, whole, 4):
        a, b, c, d = x[i], x[i + 1], x[i + 2], x[i + 3]
        for j in range(len(out)):
            first = a * matrix[i, j] + b * matrix[i + 1, j]
            out[j] += first + c * matrix[i + 2, j] + d * matrix[i + 3, j]
    for i in range(whole, len(x)):
        out += x[i] * matrix[i]


@_compiled
def _keep_best(
    tokens: NDArray[np.int32], scores: Floats, other: float, ids: NDArray[np.int32], probs: Floats
) -> None:
    """The top of a softmax over `scores` and one `other`."""
    probs[:] = -math.inf
    for i, score in enumerate(scores):
        if score > probs[-1]:
            rank = len(ids) - 1
            while rank and score > probs[rank - 1]:
                ids[rank], probs[rank] = ids[rank - 1], probs[rank - 1]
                rank -= 1
            ids[rank], probs[rank] = tokens[i], score
    peak = probs[0]
    total = math.exp(other - peak)
    for score in scores:
        if score - peak > _NEGLIGIBLE:
            total += math.exp(score - peak)
    for rank, score in enumerate(probs):
        probs[rank] = math.exp(score - peak) / total


@_compiled
def rerank(
    hidden: Floats,
    ids: NDArray[np.int32],  # these two are changed, in each row that has a place
    probs: Floats,
    places: NDArray[np.int64],
    output: NDArray[np.uint16],  # the bits of the output layer
    down: Floats,  # the rest are stacks of `Adapter`'s fields
    bias: Floats,
    up: Floats,
    favourites: NDArray[np.int64],
) -> None:
    num_own = ids.shape[1]
    tokens = np.empty(num_own + favourites.shape[1], np.int32)
    scores = np.empty(len(tokens), np.float32)
    for row, place in enumerate(places):
        if place < 0:
            continue
        inner, correction = bias[place].copy(), np.zeros(hidden.shape[1], np.float32)
        _add_product(inner, hidden[row], down[place])
        for i, x in enumerate(inner):
            inner[i] = x * (1 + math.erf(x / math.sqrt(2))) / 2
        _add_product(correction, inner, up[place])

        others = 1.0
        for i in range(num_own):
            tokens[i], others = ids[row, i], others - probs[row, i]
            scores[i] = math.log(max(probs[row, i], MIN_PROBABILITY))
        shift = scores[0] - _dot_bfloat16(hidden[row], output[tokens[0]])
        for i in range(num_own):
            scores[i] += _dot_bfloat16(correction, output[tokens[i]])
        for i in range(len(correction)):
            correction[i] += hidden[row, i]
        for at, token in enumerate(favourites[place], num_own):
            tokens[at], scores[at] = token, shift + _dot_bfloat16(correction, output[token])
            for i in range(num_own):
                if token == tokens[i]:
                    scores[at] = -math.inf

        _keep_best(tokens, scores, math.log(max(others, MIN_PROBABILITY)), ids[row], probs[row])
