"""The gated delta rule (Yang, Kautz and Hatamizadeh, arXiv 2412.06464), in torch.

Each token turns a head's state S into decay * S + key x update, where its update is
beta * (value - key @ (decay * S)). Its output is query @ S.

A text is taken in *chunks* of STATE_INTERVAL tokens, whose inputs come from the slot's ring. A
token's output needs only its chunk's inputs and the state before that chunk. So a state is formed
only at a chunk's end, and only if a later chunk needs it or it is to be saved.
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

from starsd_vllm.models.batch import RECENT_CELLS, STATE_INTERVAL, Batch
from starsd_vllm.models.ops import DeltaRule
from starsd_vllm.models.transfer import upload

UNIT_EPS = 1e-6


class _State(NamedTuple):
    """Names the state after a text's first `length` tokens. Texts that share those share it."""

    slot: int
    length: int
    fork: int
    shift: int


class _Fold(NamedTuple):
    """A whole chunk, which leads from one state to the next."""

    before: _State
    cells: NDArray[np.intp]  # [STATE_INTERVAL] in the rings
    after: _State


class _Read(NamedTuple):
    """A chunk that has some of the pass's tokens."""

    before: _State
    cells: NDArray[np.intp]
    tokens: NDArray[np.intp]  # in the batch
    offsets: NDArray[np.intp]  # of the same tokens, in the chunk


class DeltaPass:
    """What one batch asks of every such layer."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        # These two give the side that a state is on.
        self._loads: dict[_State, int] = {}
        self._saves: dict[_State, int] = {}
        # Each round of folds starts from the states that the round before it formed.
        self._rounds = defaultdict[int, dict[_State, _Fold]](dict)
        self._reads_by_length = defaultdict[int, list[_Read]](list)
        for span in range(len(batch.slots)):
            self._plan(batch, span)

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

    def run(self, query: Tensor, log: Tensor, saved: Tensor, layer: DeltaRule) -> Tensor:
        """`log` is [rings * RECENT_CELLS, width], and has this pass's tokens already.

        `saved` is [rings, STATES_PER_SLOT, heads, key_dim, value_dim].
        """
        shape = saved.shape[2:]
        num_heads, key_dim, value_dim = shape
        states = {
            name: saved[name.slot, side] if name.length else saved.new_zeros(shape)
            for name, side in self._loads.items()
        }
        for folds, cells in self._folds:
            chunks = _Chunks(log, cells, [states[fold.before] for fold in folds], layer)
            states.update(zip([fold.after for fold in folds], chunks.fold(), strict=True))
        for name, side in self._saves.items():
            saved[name.slot, side] = states[name]
        queries = _unit_heads(query.float(), layer.num_key_heads, num_heads) * key_dim**-0.5
        output: Tensor = queries.new_empty((len(query), num_heads, value_dim))
        for names, cells, tokens, offsets in self._reads:
            chunks = _Chunks(log, cells, [states[name] for name in names], layer)
            output[tokens] = chunks.read(queries[tokens].transpose(1, 2), offsets).transpose(1, 2)
        return output.to(query.dtype)

    def _plan(self, batch: Batch, span: int) -> None:
        slot = int(batch.slots[span])
        fork = int(batch.forks[span])
        shift = int(batch.shifts[span])
        side = int(batch.sides[span])
        loaded_at = int(batch.loaded_at[span])
        saved_at = int(batch.saved_at[span])
        first_token = int(batch.span_starts[span])
        start = int(batch.indices[first_token])
        end = start + int(batch.span_starts[span + 1]) - first_token

        def state_after(length: int) -> _State:
            if length <= fork:
                return _State(slot, length, fork=0, shift=0)
            return _State(slot, length, fork, shift)

        self._loads[state_after(loaded_at)] = side
        if saved_at > loaded_at:
            self._saves[state_after(saved_at)] = 1 - side
        for number, chunk_start in enumerate(range(loaded_at, end, STATE_INTERVAL)):
            chunk_end = chunk_start + STATE_INTERVAL
            before = state_after(chunk_start)
            # The text's last token fills the rest of its chunk, where the ring has stale inputs.
            indices = np.minimum(np.arange(chunk_start, chunk_end), end - 1)
            in_slot = np.where(indices < fork, indices, indices + shift)
            cells = slot * RECENT_CELLS + in_slot % RECENT_CELLS
            if chunk_end < end or chunk_end == saved_at:
                after = state_after(chunk_end)
                self._rounds[number][after] = _Fold(before, cells, after)
            new = np.arange(max(start, chunk_start), min(end, chunk_end))
            if len(new):
                read = _Read(before, cells, first_token + new - start, offsets=new - chunk_start)
                self._reads_by_length[len(new)].append(read)


class _Chunks:
    """Tensors are [chunks, heads, STATE_INTERVAL, ...]. No token affects an earlier one."""

    def __init__(self, log: Tensor, cells: Tensor, states: list[Tensor], layer: DeltaRule) -> None:
        """`cells` is [chunks, STATE_INTERVAL], and `states` are those before the chunks."""
        num_heads, key_dim, value_dim = states[0].shape
        sizes = [layer.num_key_heads * key_dim, num_heads * value_dim, num_heads, num_heads]
        rows = log.index_select(0, cells.flatten()).unflatten(0, cells.shape)
        keys, values, writing, fading = rows.float().split(sizes, 2)
        self._states = states
        self._keys = _unit_heads(keys, layer.num_key_heads, num_heads).transpose(1, 2).contiguous()
        self._values: Tensor = values.unflatten(2, (num_heads, -1)).transpose(1, 2)
        self._betas = writing.sigmoid().mT[..., None]
        # The log of the decay from the chunk's start through each token.
        self._faded = (-layer.rates * softplus(fading + layer.biases)).cumsum(1).mT[..., None]
        # Below its diagonal, how much of each earlier update a token's own takes back.
        self._overlaps = self._betas * (self._keys @ self._keys.mT) * self._decays(self._faded)

    def fold(self) -> list[Tensor]:
        """The state after each chunk."""
        known = self._faded.exp() * self._times_states(self._keys)
        updates = self._solve(self._betas * (self._values - known), left=True)
        whole = self._faded[:, :, -1:]
        keys = (self._keys * (whole - self._faded).exp()).mT
        return [
            (state * whole[chunk].exp()).baddbmm_(keys[chunk], updates[chunk])
            for chunk, state in enumerate(self._states)
        ]

    def read(self, queries: Tensor, offsets: Tensor) -> Tensor:
        """The updates are never formed, so each query costs one product with the state."""
        offsets = offsets[:, None, :, None]
        faded = self._faded.take_along_dim(offsets, 2)
        is_later = torch.arange(STATE_INTERVAL, device=offsets.device) > offsets
        scores = (queries @ self._keys.mT * self._decays(faded)).masked_fill_(is_later, 0)
        weights: Tensor = self._solve(scores, left=False) * self._betas.mT
        unanswered: Tensor = queries * faded.exp() - (weights * self._faded.exp().mT) @ self._keys
        return weights @ self._values + self._times_states(unanswered)

    def _decays(self, faded: Tensor) -> Tensor:
        """The decay from each of the chunk's tokens up to the tokens that have faded so far."""
        return (faded - self._faded.mT).clamp_max_(0).exp_()

    def _solve(self, x: Tensor, *, left: bool) -> Tensor:
        solved: Tensor = solve_triangular(
            self._overlaps, x, upper=False, left=left, unitriangular=True
        )
        return solved

    def _times_states(self, x: Tensor) -> Tensor:
        """One by one, since gathering the states would copy them."""
        return torch.stack([x[chunk] @ state for chunk, state in enumerate(self._states)])


def _unit_heads(x: Tensor, num_key_heads: int, num_heads: int) -> Tensor:
    heads: Tensor = x.unflatten(-1, (num_key_heads, -1))
    heads = heads * (torch.linalg.vector_norm(heads, dim=-1, keepdim=True) ** 2 + UNIT_EPS).rsqrt()
    if num_heads > num_key_heads:
        return heads.repeat_interleave(num_heads // num_key_heads, -2)
    return heads
