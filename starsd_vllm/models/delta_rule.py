"""The gated delta rule (Yang, Kautz and Hatamizadeh, arXiv 2412.06464) over carries, in torch.

Each token turns a head's state S into decay * S + key x update, where its update is
beta * (value - key @ (decay * S)). Its output is query @ S. A carry holds S as it was before the
page, so only a page's first token writes a state, and the others just read it.
"""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import softplus

from starsd_vllm.models.batch import PAGE_SIZE, Batch, pages_for
from starsd_vllm.models.ops import DeltaRule

UNIT_EPS = 1e-6


class DeltaPass:
    """What one batch asks of every such layer."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        self._first_carries: list[int] = []
        # In each round, a span's next page gets its state from the one before.
        self._rounds = defaultdict[int, list[tuple[int, int]]](list)
        by_length = defaultdict[int, list[tuple[int, int, int]]](list)
        starts = batch.span_starts.tolist()
        for carries, first, last in zip(batch.carry_table, starts, starts[1:], strict=False):
            start = int(batch.indices[first])
            end = start + last - first
            for page in range(start // PAGE_SIZE, pages_for(end)):
                carry, index = int(carries[page]), max(start, page * PAGE_SIZE)
                length = min(end, (page + 1) * PAGE_SIZE) - index
                by_length[length].append((carry, first + index - start, index % PAGE_SIZE))
                if index == 0:
                    self._first_carries.append(carry)
                elif index % PAGE_SIZE == 0:
                    self._rounds[page - pages_for(start)].append((int(carries[page - 1]), carry))
        # Carries with equally many of the pass's tokens: those, and their places in the page.
        self._groups = []
        for length, runs in by_length.items():
            own, *firsts = zip(*runs, strict=True)
            tokens, places = (torch.tensor(firsts)[:, :, None] + torch.arange(length)).to(device)
            self._groups.append((list(own), tokens, places))

    def run(self, query: Tensor, log: Tensor, states: Tensor, layer: DeltaRule) -> Tensor:
        """`log` is [carries, PAGE_SIZE, width], and has this pass's tokens already."""
        _, num_heads, key_dim, value_dim = states.shape
        for carry in self._first_carries:
            states[carry] = 0
        for _, pairs in sorted(self._rounds.items()):
            _Pages(log, states, [source for source, _ in pairs], layer).fold(pairs)
        queries = _unit_heads(query.float(), layer.num_key_heads, num_heads) * key_dim**-0.5
        output: Tensor = queries.new_empty((len(query), num_heads, value_dim))
        for carries, tokens, places in self._groups:
            pages = _Pages(log, states, carries, layer)
            output[tokens] = pages.read(queries[tokens].transpose(1, 2), places).transpose(1, 2)
        return output.to(query.dtype)


class _Pages:
    """Tensors are [pages, heads, PAGE_SIZE, ...]. A page's unused places affect no earlier one."""

    def __init__(self, log: Tensor, states: Tensor, carries: list[int], layer: DeltaRule) -> None:
        _, num_heads, key_dim, value_dim = states.shape
        sizes = [layer.num_key_heads * key_dim, num_heads * value_dim, num_heads, num_heads]
        rows = log.index_select(0, torch.tensor(carries, device=log.device))
        keys, values, writing, fading = rows.float().split(sizes, 2)
        self._states, self._carries = states, carries
        self._keys = _unit_heads(keys, layer.num_key_heads, num_heads).transpose(1, 2).contiguous()
        self._values: Tensor = values.unflatten(2, (num_heads, -1)).transpose(1, 2)
        self._betas = writing.sigmoid().mT[..., None]
        # The log of the decay from the page's start through each token.
        self._faded = (-layer.rates * softplus(fading + layer.biases)).cumsum(1).mT[..., None]
        # Below its diagonal, how much of each earlier update a token's own takes back.
        self._overlaps = self._betas * (self._keys @ self._keys.mT) * self._decays(self._faded)

    def fold(self, pairs: list[tuple[int, int]]) -> None:
        """Write the state after each page to another carry."""
        known = self._faded.exp() * self._times_states(self._keys)
        updates = self._solve(self._betas * (self._values - known), left=True)
        whole = self._faded[:, :, -1:]
        keys = (self._keys * (whole - self._faded).exp()).mT
        for page, (source, target) in enumerate(pairs):
            state = torch.mul(self._states[source], whole[page].exp(), out=self._states[target])
            state.baddbmm_(keys[page], updates[page])

    def read(self, queries: Tensor, places: Tensor) -> Tensor:
        """The updates are never formed, so each query costs one product with the state."""
        places = places[:, None, :, None]
        faded = self._faded.take_along_dim(places, 2)
        is_later = torch.arange(PAGE_SIZE, device=places.device) > places
        scores = (queries @ self._keys.mT * self._decays(faded)).masked_fill_(is_later, 0)
        weights: Tensor = self._solve(scores, left=False) * self._betas.mT
        unanswered: Tensor = queries * faded.exp() - (weights * self._faded.exp().mT) @ self._keys
        return weights @ self._values + self._times_states(unanswered)

    def _decays(self, faded: Tensor) -> Tensor:
        """The decay from each of the page's tokens up to the places that have faded so far."""
        return (faded - self._faded.mT).clamp_max_(0).exp_()

    def _solve(self, x: Tensor, *, left: bool) -> Tensor:
        solved: Tensor = solve_triangular(
            self._overlaps, x, upper=False, left=left, unitriangular=True
        )
        return solved

    def _times_states(self, x: Tensor) -> Tensor:
        """One by one, since gathering the states would copy them."""
        return torch.stack([x[i] @ self._states[carry] for i, carry in enumerate(self._carries)])


def _unit_heads(x: Tensor, num_key_heads: int, num_heads: int) -> Tensor:
    heads: Tensor = x.unflatten(-1, (num_key_heads, -1))
    heads = heads * (torch.linalg.vector_norm(heads, dim=-1, keepdim=True) ** 2 + UNIT_EPS).rsqrt()
    if num_heads > num_key_heads:
        return heads.repeat_interleave(num_heads // num_key_heads, -2)
    return heads
