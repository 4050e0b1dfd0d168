"""Tree attention in plain torch, on a gathered copy of the cells. It runs on any device.

A session's cells are copied once for all of its tokens. They are copied in *blocks* of
CELL_ALIGNMENT, and the unused blocks between its trunk and its branches are left out.

`Ops` in plain torch. It runs on any device, and its shapes follow the batch.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import gelu, rms_norm, scaled_dot_product_attention, silu

from starsd_vllm.models.batch import CELL_ALIGNMENT, Batch
from starsd_vllm.models.cache import Cache
from starsd_vllm.models.delta_rule import DeltaPass
from starsd_vllm.models.interface import NUM_TOP_TOKENS
from starsd_vllm.models.ops import Attention, Convolution, DeltaRule, Norm, Rotary
from starsd_vllm.models.transfer import upload

# Bounds the copy that one group makes.
MAX_GROUP_BLOCKS = 1024
# Sessions with no more blocks than this are all similar, as padding costs less than another call.
FEW_BLOCKS = 16


class _Sessions(NamedTuple):
    """Each field is [sessions]."""

    first_tokens: NDArray[np.int32]
    num_tokens: NDArray[np.int32]
    first_blocks: NDArray[np.int32]  # of their slots
    num_blocks: NDArray[np.int32]  # that are read
    gap_starts: NDArray[np.int32]  # the first block in a slot that is left out
    gap_lens: NDArray[np.int32]


def _sessions_of(batch: Batch) -> _Sessions:
    starts = batch.session_starts
    firsts = starts[:-1]
    spans = batch.spans
    forks = batch.forks[spans]
    shifts = batch.shifts[spans]
    is_branch = shifts > 0
    ends = np.maximum.reduceat(batch.indices + shifts, firsts) + 1
    trunk_ends = np.maximum.reduceat(np.where(is_branch, forks, batch.indices + 1), firsts)
    branch_starts = np.minimum.reduceat(np.where(is_branch, forks + shifts, ends.max()), firsts)
    gap_starts = -(-trunk_ends // CELL_ALIGNMENT)
    gap_lens = np.maximum(np.minimum(branch_starts, ends) // CELL_ALIGNMENT - gap_starts, 0)
    return _Sessions(
        first_tokens=firsts,
        num_tokens=np.diff(starts),
        first_blocks=batch.first_cells[spans[firsts]] // CELL_ALIGNMENT,
        num_blocks=-(-ends // CELL_ALIGNMENT) - gap_lens,
        gap_starts=gap_starts,
        gap_lens=gap_lens,
    )


class _Group:
    """Sessions with similar numbers of tokens and of blocks, which attend in one call."""

    def __init__(
        self, batch: Batch, sessions: _Sessions, members: list[int], device: torch.device
    ) -> None:
        own = _Sessions._make(field[members, None] for field in sessions)
        # A session with fewer tokens or blocks than the others repeats its last.
        offsets = np.minimum(np.arange(own.num_tokens.max()), own.num_tokens - 1)
        tokens = own.first_tokens + offsets  # [sessions, tokens]
        numbers = np.arange(own.num_blocks.max(), dtype=np.int32)
        blocks = numbers + own.gap_lens * (numbers >= own.gap_starts)  # [sessions, blocks]
        last_blocks = own.num_blocks + own.gap_lens - 1
        self.shape = tokens.shape
        self.tokens = upload(tokens.ravel(), device)
        self._blocks = upload((own.first_blocks + np.minimum(blocks, last_blocks)).ravel(), device)

        # A repeated block counts as a later one here, so no token sees it.
        cells = blocks[:, :, None] * CELL_ALIGNMENT + np.arange(CELL_ALIGNMENT, dtype=np.int32)
        cells = cells.reshape(len(members), 1, -1)
        spans = batch.spans[tokens, None]
        forks = batch.forks[spans]
        own_indices = cells - batch.shifts[spans]
        distances = batch.indices[tokens, None] - np.where(cells < forks, cells, own_indices)
        distances[(cells >= forks) & (own_indices < forks)] = -1
        # [sessions, tokens, cells]: how far back in a token's text a cell is. Negative if unseen.
        self._distances = upload(distances, device)
        self._masks: dict[int, Tensor] = {}

    def attend(self, query: Tensor, kv: Tensor, scale: float, window: int) -> Tensor:
        num_sessions, length = self.shape
        num_kv_heads = len(kv) // 2
        head_dim = kv.shape[2]
        # [kv_heads, sessions, length * sharing, head_dim]: heads that share keys count as queries.
        q = query.reshape(num_sessions, length, num_kv_heads, -1).permute(2, 0, 1, 3)
        q = q.reshape(num_kv_heads, num_sessions, -1, head_dim)
        copied = kv.view(len(kv), -1, CELL_ALIGNMENT * head_dim).index_select(1, self._blocks)
        keys, values = copied.view(2, num_kv_heads, num_sessions, -1, head_dim)
        if window not in self._masks:
            hidden = (self._distances < 0) | (self._distances >= (window or 1 << 30))
            mask = torch.zeros_like(hidden, dtype=q.dtype).masked_fill_(hidden, -torch.inf)
            self._masks[window] = mask.repeat_interleave(q.shape[2] // length, dim=1)[None]
        out = scaled_dot_product_attention(q, keys, values, self._masks[window], scale=scale)
        out = out.reshape(num_kv_heads, num_sessions, length, -1).permute(1, 2, 0, 3)
        return out.reshape(query.shape)


class GatherAttention:
    """One batch's attention. No session is padded to more than twice its tokens or its context."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        sessions = _sessions_of(batch)
        similar = defaultdict(list)
        sizes = zip(sessions.num_tokens.tolist(), sessions.num_blocks.tolist(), strict=True)
        for session, (num_tokens, num_blocks) in enumerate(sizes):
            token_bits = (num_tokens - 1).bit_length()
            block_bits = (max(num_blocks, FEW_BLOCKS) - 1).bit_length()
            similar[token_bits, block_bits].append(session)
        self._groups = []
        for (_, block_bits), members in similar.items():
            size = max(1, MAX_GROUP_BLOCKS >> block_bits)
            for start in range(0, len(members), size):
                self._groups.append(_Group(batch, sessions, members[start : start + size], device))

    def __call__(self, query: Tensor, kv: Tensor, scale: float, window: int) -> Tensor:
        """query is [tokens, heads, head_dim], and kv is one layer's slab."""
        if len(self._groups) == 1 and len(self._groups[0].tokens) == len(query):
            return self._groups[0].attend(query, kv, scale, window)
        output = torch.empty_like(query)
        for group in self._groups:
            output[group.tokens] = group.attend(query[group.tokens], kv, scale, window)
        return output


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu_pytorch_tanh": functools.partial(gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "identity": lambda x: x,
}


class TorchOps:
    def __init__(self, batch: Batch, cache: Cache) -> None:
        self._batch = batch
        self._cache = cache
        self.token_ids = upload(batch.token_ids, cache.device)
        self.positions = upload(batch.positions, cache.device)
        cells = batch.indices + (batch.first_cells + batch.shifts)[batch.spans]
        self._cells = upload(cells, cache.device).long()
        self._attention = GatherAttention(batch, cache.device)
        self._rotations: dict[Rotary, Callable[[Tensor], Tensor]] = {}

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rms_norm(x, x.shape[-1:], None, norm.eps).mul_(norm.weight)

    def add_norm(
        self, residual: Tensor, x: Tensor, before: Norm | None, scale: float, after: Norm | None
    ) -> tuple[Tensor, Tensor]:
        total = residual + (self.norm(x, before) if before else x)
        total = total if scale == 1 else total.mul_(scale)
        return total, self.norm(total, after) if after else total

    def gated(self, activation: str, gate: Tensor, x: Tensor) -> Tensor:
        return _ACTIVATIONS[activation](gate) * x

    def attend(self, heads: Tensor, layer: Attention) -> Tensor:
        kv = self._cache[layer.slab]
        if layer.norm:
            normed = heads[:, : len(layer.norm.weight)]
            normed.copy_(self.norm(normed, layer.norm))
        if layer.rotary:
            if layer.rotary not in self._rotations:
                self._rotations[layer.rotary] = layer.rotary.at(self.positions, heads.dtype)
            rotated = heads[:, : layer.num_heads + len(kv) // 2]
            rotated.copy_(self._rotations[layer.rotary](rotated))
        query, kept = heads.tensor_split((layer.num_heads,), 1)
        if kept.numel():
            # No mask hides a NaN, so one in the cache would spoil its slot's later sessions.
            kv.index_copy_(1, self._cells, kept.nan_to_num_(0, 0, 0).transpose(0, 1))
        return self._attention(query, kv, layer.scale, layer.window)

    def convolve(self, x: Tensor, layer: Convolution) -> Tensor:
        cells = self._recent_cells[: len(layer.weight)]
        log = self._log(layer.slab, x)
        recent = log[cells].masked_fill_(cells[:, :, None] < 0, 0)  # [taps, tokens, width]
        total = recent.mul_(layer.weight[:, None]).sum(0)
        return _ACTIVATIONS[layer.activation](total if layer.bias is None else total + layer.bias)

    def delta_rule(self, qkv: Tensor, gates: Tensor, layer: DeltaRule) -> Tensor:
        states = self._cache[layer.state_slab][0]
        query, kv = qkv.tensor_split((layer.num_key_heads * states.shape[3],), 1)
        log = self._log(layer.log_slab, torch.cat((kv, gates), 1))
        return self._delta_pass.run(query, log, states, layer)

    def _log(self, slab: int, x: Tensor) -> Tensor:
        return self._cache[slab].flatten(0, 2).index_copy_(0, self._recent_cells[0], x)

    @functools.cached_property
    def _recent_cells(self) -> Tensor:
        return upload(self._batch.recent_cells(), self._cache.device).long()

    @functools.cached_property
    def _delta_pass(self) -> DeltaPass:
        return DeltaPass(self._batch, self._cache.device)


def best_candidates(logits: Tensor, scales: Tensor) -> Tensor:
    """[2, rows, NUM_TOP_TOKENS]: columns, and the bits of their float32 probabilities.

    Those are of the softmax once each row is scaled.
    """
    logits = logits.float()
    scales = scales[:, None]
    best, ids = logits.topk(NUM_TOP_TOKENS)
    probs = (best * scales - (logits * scales).logsumexp(1, keepdim=True)).exp()
    return torch.stack((ids.int(), probs.view(torch.int32)))
