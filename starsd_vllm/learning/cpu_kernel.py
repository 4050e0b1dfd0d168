"""Computes what `Bank.rerank` does, as one compiled loop for CPUs.

A pass leaves the CPU's caches cold, and torch's few dozen small operations would then add a tenth
to its time. `adapter.score` explains the scores.
"""

from __future__ import annotations

import math
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from starsd_vllm.learning.adapter import MIN_PROBABILITY

Floats = NDArray[np.float32]

# A softmax's sum leaves out the scores that are this far below the best.
_NEGLIGIBLE = -12

_compiled: Any = numba.njit(fastmath={"reassoc", "contract"}, error_model="numpy")


@_compiled
def _dot(a: Floats, b: Floats) -> Any:
    """The dot product of two vectors of one length, in float32."""
    total = np.float32(0)
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@_compiled
def _widen(out: Floats, bfloat16: NDArray[np.uint16]) -> Floats:
    """Convert a vector from bfloat16, which is the top 16 bits of a float32. Return `out`."""
    for i in range(len(out)):
        out[i] = np.uint32(bfloat16[i] << 16).view(np.float32)
    return out


@_compiled
def _matmul(x: Floats, matrix: Floats) -> Floats:
    """Multiply [rows, n] by [n, m].

    It takes four of the matrix's rows at a time, which stay in the nearest cache for all of x's.
    """
    out = np.zeros((len(x), matrix.shape[1]), np.float32)
    num_in_fours = len(matrix) - len(matrix) % 4
    for i in range(0, num_in_fours, 4):
        for row in range(len(x)):
            a = x[row, i]
            b = x[row, i + 1]
            c = x[row, i + 2]
            d = x[row, i + 3]
            for j in range(out.shape[1]):
                first_two = a * matrix[i, j] + b * matrix[i + 1, j]
                out[row, j] += first_two + c * matrix[i + 2, j] + d * matrix[i + 3, j]
    for i in range(num_in_fours, len(matrix)):
        for row in range(len(x)):
            for j in range(out.shape[1]):
                out[row, j] += x[row, i] * matrix[i, j]
    return out


@_compiled
def _softmax_top(
    tokens: NDArray[np.int32],  # [scored]
    scores: Floats,  # [scored]
    other_score: float,  # the score of any other token
    ids: NDArray[np.int32],  # out: [candidates]
    probs: Floats,  # out: [candidates]
) -> None:
    """Write the best tokens, best first, with their chances in a softmax over all the scores."""
    # An insertion sort keeps the best scores in `probs`, until the last loop makes chances of them.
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
    total = math.exp(other_score - peak)
    for score in scores:
        if score - peak > _NEGLIGIBLE:
            total += math.exp(score - peak)
    for rank, score in enumerate(probs):
        probs[rank] = math.exp(score - peak) / total


@_compiled
def rerank(
    hidden: Floats,  # [rows, hidden], as in `PlainRows`
    ids: NDArray[np.int32],  # in and out: [rows, candidates], the best first
    probs: Floats,  # in and out: [rows, candidates]
    bank_indices: NDArray[np.int64],  # [rows]. A row with PLAIN stays as it is.
    output: NDArray[np.uint16],  # [vocabulary, hidden]: the output layer's weights, in bfloat16
    down: Floats,  # [adapters, hidden, RANK]
    bias: Floats,  # [adapters, RANK]
    up: Floats,  # [adapters, RANK, hidden]
    favourites: NDArray[np.int64],  # [adapters, favourites]
    vectors: NDArray[np.uint16],  # [adapters, favourites, hidden]: those tokens' rows of `output`
) -> None:
    """Replace each row's candidates with its adapter's, for one adapter's rows at a time."""
    num_candidates = ids.shape[1]
    vector = np.empty(hidden.shape[1], np.float32)  # one token's row of `output`
    tokens = np.empty(num_candidates + favourites.shape[1], np.int32)  # the ones that are scored
    for adapter in range(bank_indices.max() + 1):
        rows = np.flatnonzero(bank_indices == adapter)
        if not len(rows):
            continue

        # Correct the hidden states.
        states = hidden[rows]
        activations = _matmul(states, down[adapter])
        for member in range(len(rows)):
            for i in range(activations.shape[1]):
                x = activations[member, i] + bias[adapter, i]
                activations[member, i] = x * (1 + math.erf(x / math.sqrt(2))) / 2  # GELU
        corrections = _matmul(activations, up[adapter])
        states += corrections

        # Compute the favourites' logits.
        scores = np.empty((len(rows), len(tokens)), np.float32)
        for i in range(favourites.shape[1]):
            tokens[num_candidates + i] = favourites[adapter, i]
            _widen(vector, vectors[adapter, i])
            for member in range(len(rows)):
                scores[member, num_candidates + i] = _dot(states[member], vector)

        for member, row in enumerate(rows):
            # Score the candidates. This goes backwards, so that `vector` and `log_prob` end up as
            # those of the best one.
            row_scores = scores[member]
            other_prob = 1.0
            for rank in range(num_candidates - 1, -1, -1):
                token = ids[row, rank]
                other_prob = other_prob - probs[row, rank]
                log_prob = math.log(max(probs[row, rank], MIN_PROBABILITY))
                _widen(vector, output[token])
                row_scores[rank] = log_prob + _dot(corrections[member], vector)
                tokens[rank] = token

            # Turn the favourites' logits into scores, and rule out those that are candidates too.
            shift = np.float32(log_prob - _dot(hidden[row], vector))
            for i in range(num_candidates, len(tokens)):
                row_scores[i] += shift
            for token in ids[row]:
                for i in range(num_candidates, len(tokens)):
                    row_scores[i] = -np.inf if tokens[i] == token else row_scores[i]

            other_score = math.log(max(other_prob, MIN_PROBABILITY))
            _softmax_top(tokens, row_scores, other_score, ids[row], probs[row])
