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
def _dot(a: Floats, b: Floats) -> Any:
    total = np.float32(0)
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@_compiled
def _widen(out: Floats, bfloat16: NDArray[np.uint16]) -> Floats:
    for i in range(len(out)):
        out[i] = np.uint32(bfloat16[i] << 16).view(np.float32)
    return out


@_compiled
def _times(x: Floats, matrix: Floats) -> Floats:
    """Four of the matrix's rows at a time, which stay in the nearest cache for all of x's."""
    out = np.zeros((len(x), matrix.shape[1]), np.float32)
    whole = len(matrix) - len(matrix) % 4
    for i in range(0, whole, 4):
        for row in range(len(x)):
            a = x[row, i]
            b = x[row, i + 1]
            c = x[row, i + 2]
            d = x[row, i + 3]
            for j in range(out.shape[1]):
                first = a * matrix[i, j] + b * matrix[i + 1, j]
                out[row, j] += first + c * matrix[i + 2, j] + d * matrix[i + 3, j]
    for i in range(whole, len(matrix)):
        for row in range(len(x)):
            for j in range(out.shape[1]):
                out[row, j] += x[row, i] * matrix[i, j]
    return out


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
                ids[rank] = ids[rank - 1]
                probs[rank] = probs[rank - 1]
                rank -= 1
            ids[rank] = tokens[i]
            probs[rank] = score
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
    vectors: NDArray[np.uint16],  # the favourites' rows of `output`
) -> None:
    num_own = ids.shape[1]
    vector = np.empty(hidden.shape[1], np.float32)
    tokens = np.empty(num_own + favourites.shape[1], np.int32)
    for place in range(places.max() + 1):
        rows = np.flatnonzero(places == place)
        if not len(rows):
            continue
        states = hidden[rows]
        inner = _times(states, down[place])
        for at in range(len(rows)):
            for i in range(inner.shape[1]):
                x = inner[at, i] + bias[place, i]
                inner[at, i] = x * (1 + math.erf(x / math.sqrt(2))) / 2
        corrections = _times(inner, up[place])
        states += corrections

        scores = np.empty((len(rows), len(tokens)), np.float32)
        for i in range(favourites.shape[1]):
            tokens[num_own + i] = favourites[place, i]
            _widen(vector, vectors[place, i])
            for at in range(len(rows)):
                scores[at, num_own + i] = _dot(states[at], vector)
        for at, row in enumerate(rows):
            own = scores[at]
            others = 1.0
            for rank in range(num_own - 1, -1, -1):  # so that `vector` ends as the best one's
                token = ids[row, rank]
                others = others - probs[row, rank]
                log_prob = math.log(max(probs[row, rank], MIN_PROBABILITY))
                own[rank] = log_prob + _dot(corrections[at], _widen(vector, output[token]))
                tokens[rank] = token
            shift = np.float32(log_prob - _dot(hidden[row], vector))
            for i in range(num_own, len(tokens)):
                own[i] += shift
            for token in ids[row]:
                for i in range(num_own, len(tokens)):
                    own[i] = -np.inf if tokens[i] == token else own[i]
            _keep_best(tokens, own, math.log(max(others, MIN_PROBABILITY)), ids[row], probs[row])
