"""The gated delta rule (Yang, Kautz and Hatamizadeh, arXiv 2412.06464), in torch.

Each head has a state S of [key_dim, value_dim]. For each token in turn:

    update = beta * (value - key @ (decay * S))
    S      = decay * S + outer(key, update)
    output = query @ S

A text is processed in *chunks* of STATE_INTERVAL tokens, whose inputs come from the slot's ring. A
token's output needs only its chunk's inputs and the state before that chunk. So there are two kinds
of work. A *read* computes the outputs of the pass's tokens in a chunk. A *fold* computes the state
at a chunk's end, and is done only if a later chunk needs that state or it is to be saved.

Within a chunk, each token's update depends on the earlier updates. With S as the state before the
chunk, and with a row for each token, the updates are the solution of a triangular system:

    (I + overlaps) @ updates = betas * (values - (decay since the chunk's start) * keys @ S)
    overlaps[i, j] = beta[i] * (key[i] @ key[j]) * (decay from token j to token i), for j < i

`kernels/recurrent.py` has the same computation in Triton.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import softplus

from starsd_vllm.models.batch import CELLS_PER_RING, STATE_INTERVAL, Batch
from starsd_vllm.models.ops import DeltaRule
from starsd_vllm.models.transfer import upload

# Queries and keys are scaled to length 1. This is added to their squared lengths first.
L2_NORM_EPS = 1e-6


class _StateId(NamedTuple):
    """Identifies the state after a text's first `length` tokens.

    Up to its fork a branch has the trunk's ids, so a state that they share is computed once.
    """

    slot: int
    length: int
    fork: int
    shift: int


class _Fold(NamedTuple):
    """A whole chunk, which leads from one state to the next."""

    before: _StateId
    cells: NDArray[np.intp]  # [STATE_INTERVAL]: the chunk's entries in the rings
    after: _StateId


class _Read(NamedTuple):
    """A chunk that has some of the pass's tokens, whose outputs are wanted."""

    before: _StateId
    cells: NDArray[np.intp]  # [STATE_INTERVAL]: the chunk's entries in the rings
    tokens: NDArray[np.intp]  # [num_queries]: where those tokens are in the batch
    offsets: NDArray[np.intp]  # [num_queries]: where they are in the chunk


class DeltaPass:
    """The folds and reads of one batch, which are planned once and then run for every layer."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        # The states that are loaded from their slots and saved to them, each with its side.
        self._loads: dict[_StateId, int] = {}
        self._saves: dict[_StateId, int] = {}
        # Round n has every span's nth fold, by the state that it leads to. A round's folds run
        # together, and start from the states that the round before it computed.
        self._rounds = defaultdict[int, dict[_StateId, _Fold]](dict)
        # Reads that have the same number of queries run together.
        self._reads_by_length = defaultdict[int, list[_Read]](list)
        for span in range(len(batch.slots)):
            self._plan_span(batch, span)

        def stacked(rows: list[NDArray[np.intp]]) -> Tensor:
            return upload(np.stack(rows), device)

        self._folds = [
            (list(folds.values()), stacked([fold.cells for fold in folds.values()]))
            for _, folds in sorted(self._rounds.items())
        ]
        self._reads = [
            (
                [read.before for read in reads],
                stacked([read.cells for read in reads]),
                stacked([read.tokens for read in reads]),
                stacked([read.offsets for read in reads]),
            )
            for reads in self._reads_by_length.values()
        ]

    def run(
        self,
        query: Tensor,  # [num_tokens, num_key_heads * key_dim]
        rings: Tensor,  # [num_rings * CELLS_PER_RING, width], with this pass's tokens already
        saved: Tensor,  # [num_rings, STATES_PER_SLOT, num_heads, key_dim, value_dim]
        layer: DeltaRule,
    ) -> Tensor:
        """Save one layer's new states, and return its output.

        The output is [num_tokens, num_heads, value_dim].
        """
        shape = saved.shape[2:]
        num_heads, key_dim, value_dim = shape
        states = {
            state_id: saved[state_id.slot, side] if state_id.length else saved.new_zeros(shape)
            for state_id, side in self._loads.items()
        }
        for folds, cells in self._folds:
            chunks = _Chunks(rings, cells, [states[fold.before] for fold in folds], layer)
            states.update(zip([fold.after for fold in folds], chunks.fold(), strict=True))
        for state_id, side in self._saves.items():
            saved[state_id.slot, side] = states[state_id]

        queries = _normalized_heads(query.float(), layer.num_key_heads, num_heads) * key_dim**-0.5
        output: Tensor = queries.new_empty((len(query), num_heads, value_dim))
        for state_ids, cells, tokens, offsets in self._reads:
            chunks = _Chunks(rings, cells, [states[state_id] for state_id in state_ids], layer)
            output[tokens] = chunks.read(queries[tokens].transpose(1, 2), offsets).transpose(1, 2)
        return output.to(query.dtype)

    def _plan_span(self, batch: Batch, span: int) -> None:
        """Add the folds and reads that lead from a span's loaded state to its last token."""
        slot = int(batch.slots[span])
        fork = int(batch.forks[span])
        shift = int(batch.shifts[span])
        side = int(batch.sides[span])
        loaded_at = int(batch.loaded_at[span])
        saved_at = int(batch.saved_at[span])
        first_token = int(batch.span_starts[span])
        # The span has its text's tokens from `start` to `end`.
        start = int(batch.indices[first_token])
        end = start + int(batch.span_starts[span + 1]) - first_token

        def state_after(length: int) -> _StateId:
            if length <= fork:
                return _StateId(slot, length, fork=0, shift=0)
            return _StateId(slot, length, fork, shift)

        self._loads[state_after(loaded_at)] = side
        if saved_at > loaded_at:
            self._saves[state_after(saved_at)] = 1 - side
        for round_number, chunk_start in enumerate(range(loaded_at, end, STATE_INTERVAL)):
            chunk_end = chunk_start + STATE_INTERVAL
            before = state_after(chunk_start)
            # Past the span's end the ring has stale inputs, so its last token is repeated there.
            indices = np.minimum(np.arange(chunk_start, chunk_end), end - 1)
            in_slot = np.where(indices < fork, indices, indices + shift)
            cells = slot * CELLS_PER_RING + in_slot % CELLS_PER_RING
            if chunk_end < end or chunk_end == saved_at:
                after = state_after(chunk_end)
                self._rounds[round_number][after] = _Fold(before, cells, after)
            new_indices = np.arange(max(start, chunk_start), min(end, chunk_end))
            if len(new_indices):
                tokens = first_token + new_indices - start
                read = _Read(before, cells, tokens, offsets=new_indices - chunk_start)
                self._reads_by_length[len(new_indices)].append(read)


class _Chunks:
    """Several chunks, each with the state before it, that are folded or read together.

    Unless a comment says otherwise, a tensor here is [num_chunks, num_heads, STATE_INTERVAL, ...].
    No token affects an earlier one, so the padding at a chunk's end changes no output.
    """

    def __init__(
        self,
        rings: Tensor,  # [num_rings * CELLS_PER_RING, width]
        cells: Tensor,  # [num_chunks, STATE_INTERVAL]: the chunks' entries in `rings`
        states: list[Tensor],  # for each chunk, [num_heads, key_dim, value_dim]
        layer: DeltaRule,
    ) -> None:
        num_heads, key_dim, value_dim = states[0].shape
        sizes = [layer.num_key_heads * key_dim, num_heads * value_dim, num_heads, num_heads]
        # [num_chunks, STATE_INTERVAL, width]
        rows = rings.index_select(0, cells.flatten()).unflatten(0, cells.shape)
        keys, values, write_gates, decay_gates = rows.float().split(sizes, 2)
        keys = _normalized_heads(keys, layer.num_key_heads, num_heads)
        self._states = states
        self._keys = keys.transpose(1, 2).contiguous()  # [..., key_dim]
        self._values: Tensor = values.unflatten(2, (num_heads, -1)).transpose(1, 2)
        self._betas = write_gates.sigmoid().mT[..., None]  # [..., 1]
        token_log_decays = -layer.rates * softplus(decay_gates + layer.biases)
        # [..., 1]: the logarithm of the decay from the chunk's start through each token
        self._log_decays = token_log_decays.cumsum(1).mT[..., None]
        # [..., STATE_INTERVAL]: how much of each earlier token's update a token's own takes back.
        # Only the part below the diagonal is used.
        decays = self._decays_to(self._log_decays)
        self._overlaps = self._betas * (self._keys @ self._keys.mT) * decays

    def fold(self) -> list[Tensor]:
        """Return the state after each chunk."""
        # The values that the state before the chunk, once decayed, holds for the chunk's keys.
        recalled = self._log_decays.exp() * self._times_states(self._keys)
        updates = self._solve(self._betas * (self._values - recalled), left=True)
        chunk_log_decay = self._log_decays[:, :, -1:]
        decayed_keys = (self._keys * (chunk_log_decay - self._log_decays).exp()).mT
        return [
            (state * chunk_log_decay[chunk].exp()).baddbmm_(decayed_keys[chunk], updates[chunk])
            for chunk, state in enumerate(self._states)
        ]

    def read(
        self,
        queries: Tensor,  # [num_chunks, num_heads, num_queries, key_dim]
        offsets: Tensor,  # [num_chunks, num_queries]: where the queries' tokens are in their chunks
    ) -> Tensor:
        """Return the queries' outputs: [num_chunks, num_heads, num_queries, value_dim].

        An output is (decayed query) @ S + scores @ updates. The triangular system is solved for the
        scores, so the updates are never formed, and each query costs one product with the state.
        """
        offsets = offsets[:, None, :, None]
        log_decays = self._log_decays.take_along_dim(offsets, 2)
        is_later = torch.arange(STATE_INTERVAL, device=offsets.device) > offsets
        scores = (queries @ self._keys.mT * self._decays_to(log_decays)).masked_fill_(is_later, 0)
        # How much of each token's value is in each query's output.
        weights: Tensor = self._solve(scores, left=False) * self._betas.mT
        # The part of each query that those values have replaced no longer reads the old state.
        replaced = (weights * self._log_decays.exp().mT) @ self._keys
        state_queries: Tensor = queries * log_decays.exp() - replaced
        return weights @ self._values + self._times_states(state_queries)

    def _decays_to(self, log_decays: Tensor) -> Tensor:
        """Return the decay from each of the chunk's tokens to each token that has `log_decays`.

        The result is [num_chunks, num_heads, num_given_tokens, STATE_INTERVAL]. The decay from a
        later token to an earlier one is given as 1, and must be masked.
        """
        return (log_decays - self._log_decays.mT).clamp_max_(0).exp_()

    def _solve(self, x: Tensor, *, left: bool) -> Tensor:
        """Multiply `x` by the inverse of I + overlaps, from the left or from the right."""
        solved: Tensor = solve_triangular(
            self._overlaps, x, upper=False, left=left, unitriangular=True
        )
        return solved

    def _times_states(self, x: Tensor) -> Tensor:
        """Multiply each chunk's rows by its state. A batched product would copy the states."""
        return torch.stack([x[chunk] @ state for chunk, state in enumerate(self._states)])


def _normalized_heads(x: Tensor, num_key_heads: int, num_heads: int) -> Tensor:
    """Turn [..., num_key_heads * key_dim] into [..., num_heads, key_dim], with heads of length 1.

    A key head is repeated for each of the value heads that share it.
    """
    heads: Tensor = x.unflatten(-1, (num_key_heads, -1))
    squared_lengths = torch.linalg.vector_norm(heads, dim=-1, keepdim=True) ** 2
    heads = heads * (squared_lengths + L2_NORM_EPS).rsqrt()
    if num_heads > num_key_heads:
        return heads.repeat_interleave(num_heads // num_key_heads, -2)
    return heads
