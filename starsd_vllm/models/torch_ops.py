"""`Ops` in plain torch. It runs on any device, and its tensors' shapes follow the batch.

Most of this module is attention under the tree mask that `batch.py` shows. torch's attention cannot
read slots in place, so `GatherAttention` copies each session's cells into a dense tensor, once for
all of the session's tokens. It copies *blocks* of CELL_ALIGNMENT cells, and leaves out the whole
blocks in the gap between the trunk and the branches. Sessions of similar sizes form a *group*,
which is padded to one shape and attends in one call.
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

# A group of several sessions copies at most this many blocks, which bounds the copy's size.
MAX_GROUP_BLOCKS = 1024
# Sessions with no more blocks than this count as equally long, since padding them costs less than
# another call.
FEW_BLOCKS = 16
# A layer without a sliding window is treated as having one that no text fills.
_UNLIMITED_WINDOW = 1 << 30

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu_pytorch_tanh": functools.partial(gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "identity": lambda x: x,
}


class TorchOps:
    """The `Ops` of one pass. `ops.py` describes each method and its tensors."""

    def __init__(self, batch: Batch, cache: Cache) -> None:
        self._batch = batch
        self._cache = cache
        self.token_ids = upload(batch.token_ids, cache.device)
        self.positions = upload(batch.positions, cache.device)
        cells = batch.indices + (batch.first_cells + batch.shifts)[batch.spans]
        self._cells = upload(cells, cache.device).long()  # [num_tokens], in the whole cache
        self._attention = GatherAttention(batch, cache.device)
        # Layers that have the same `Rotary` share its sines and cosines.
        self._rotations: dict[Rotary, Callable[[Tensor], Tensor]] = {}

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rms_norm(x, x.shape[-1:], None, norm.eps).mul_(norm.weight)

    def add_norm(
        self, residual: Tensor, x: Tensor, before: Norm | None, scale: float, after: Norm | None
    ) -> tuple[Tensor, Tensor]:
        if before:
            x = self.norm(x, before)
        total = residual + x
        if scale != 1:
            total.mul_(scale)
        normed = self.norm(total, after) if after else total
        return total, normed

    def gated(self, activation: str, gate: Tensor, x: Tensor) -> Tensor:
        return _ACTIVATIONS[activation](gate) * x

    def attend(self, heads: Tensor, layer: Attention) -> Tensor:
        kv_cache = self._cache[layer.slab]  # [2 * num_kv_heads, num_cells, head_dim]
        if layer.norm:
            normed = heads[:, : len(layer.norm.weight)]
            normed.copy_(self.norm(normed, layer.norm))
        if layer.rotary:
            if layer.rotary not in self._rotations:
                self._rotations[layer.rotary] = layer.rotary.at(self.positions, heads.dtype)
            queries_and_keys = heads[:, : layer.num_heads + len(kv_cache) // 2]
            queries_and_keys.copy_(self._rotations[layer.rotary](queries_and_keys))
        query, new_kv = heads.tensor_split((layer.num_heads,), 1)
        if new_kv.numel():
            # A mask does not hide a NaN, so one in the cache would spoil the slot's later sessions.
            new_kv.nan_to_num_(nan=0, posinf=0, neginf=0)
            kv_cache.index_copy_(1, self._cells, new_kv.transpose(0, 1))
        return self._attention(query, kv_cache, layer.scale, layer.sliding_window)

    def convolve(self, x: Tensor, layer: Convolution) -> Tensor:
        cells = self._ring_cells[: len(layer.weight)]  # [num_taps, num_tokens]
        rings = self._store_in_rings(layer.slab, x)
        taps = rings[cells].masked_fill_(cells[:, :, None] < 0, 0)  # [num_taps, num_tokens, width]
        total = taps.mul_(layer.weight[:, None]).sum(0)
        if layer.bias is not None:
            total = total + layer.bias
        return _ACTIVATIONS[layer.activation](total)

    def delta_rule(self, qkv: Tensor, gates: Tensor, layer: DeltaRule) -> Tensor:
        # [num_rings, STATES_PER_SLOT, num_heads, key_dim, value_dim]
        states = self._cache[layer.state_slab][0]
        key_dim = states.shape[3]
        query, kv = qkv.tensor_split((layer.num_key_heads * key_dim,), 1)
        rings = self._store_in_rings(layer.inputs_slab, torch.cat((kv, gates), 1))
        return self._delta_pass.run(query, rings, states, layer)

    def _store_in_rings(self, slab: int, x: Tensor) -> Tensor:
        """Store each token's row, and return all rings: [num_rings * CELLS_PER_RING, width]."""
        return self._cache[slab].flatten(0, 2).index_copy_(0, self._ring_cells[0], x)

    @functools.cached_property
    def _ring_cells(self) -> Tensor:
        return upload(self._batch.ring_cells(), self._cache.device).long()

    @functools.cached_property
    def _delta_pass(self) -> DeltaPass:
        return DeltaPass(self._batch, self._cache.device)


def best_candidates(logits: Tensor, scales: Tensor) -> Tensor:
    """Find each row's likeliest tokens, and their probabilities under softmax(logits * scale).

    `logits` is [num_rows, vocab_size], and `scales` is [num_rows]. The result is an int32 tensor of
    [2, num_rows, NUM_TOP_TOKENS]: the ids, and then the bits of their float32 probabilities.
    """
    logits = logits.float()
    scales = scales[:, None]
    best, ids = logits.topk(NUM_TOP_TOKENS)
    probs = (best * scales - (logits * scales).logsumexp(1, keepdim=True)).exp()
    return torch.stack((ids.int(), probs.view(torch.int32)))


class GatherAttention:
    """The attention of one batch, which is planned once and then called for every layer.

    Sessions share a group if their numbers of tokens round up to the same power of two, and their
    numbers of blocks do too. So none is padded to more than twice its tokens, and none that has
    more than FEW_BLOCKS blocks to more than twice its context.
    """

    def __init__(self, batch: Batch, device: torch.device) -> None:
        sessions = _sessions_of(batch)
        sessions_by_size = defaultdict(list)
        sizes = zip(sessions.num_tokens.tolist(), sessions.num_blocks.tolist(), strict=True)
        for session, (num_tokens, num_blocks) in enumerate(sizes):
            log2_tokens = (num_tokens - 1).bit_length()
            log2_blocks = (max(num_blocks, FEW_BLOCKS) - 1).bit_length()
            sessions_by_size[log2_tokens, log2_blocks].append(session)
        self._groups = []
        for (_, log2_blocks), similar in sessions_by_size.items():
            group_size = max(1, MAX_GROUP_BLOCKS >> log2_blocks)
            for start in range(0, len(similar), group_size):
                members = similar[start : start + group_size]
                self._groups.append(_Group(batch, sessions, members, device))

    def __call__(
        self,
        query: Tensor,  # [num_tokens, num_heads, head_dim], as is the result
        kv_cache: Tensor,  # [2 * num_kv_heads, num_cells, head_dim]
        scale: float,
        sliding_window: int,
    ) -> Tensor:
        # A single group without padding has the batch's tokens in their order.
        if len(self._groups) == 1 and len(self._groups[0].tokens) == len(query):
            return self._groups[0].attend(query, kv_cache, scale, sliding_window)
        output = torch.empty_like(query)
        for group in self._groups:
            tokens = group.tokens
            output[tokens] = group.attend(query[tokens], kv_cache, scale, sliding_window)
        return output


class _Sessions(NamedTuple):
    """The tokens of each session in a batch, and the blocks that they read.

    Each field is [num_sessions].
    """

    first_tokens: NDArray[np.int32]  # where the session's tokens begin in the batch
    num_tokens: NDArray[np.int32]
    first_blocks: NDArray[np.int32]  # where its slot begins in the cache
    num_blocks: NDArray[np.int32]  # how many blocks are read, which excludes the gap
    gap_starts: NDArray[np.int32]  # the gap's first block, counted from the slot's start
    gap_lens: NDArray[np.int32]  # in blocks


def _sessions_of(batch: Batch) -> _Sessions:
    starts = batch.session_starts
    firsts = starts[:-1]
    # These four are [num_tokens].
    spans = batch.spans
    forks = batch.forks[spans]
    shifts = batch.shifts[spans]
    is_branch = shifts > 0
    # These three are [num_sessions], in cells. A session reads the cells before its `trunk_end`,
    # and those from its `branch_start` to its `end`. Without a branch, the second range is empty.
    ends = np.maximum.reduceat(batch.indices + shifts, firsts) + 1
    trunk_ends = np.maximum.reduceat(np.where(is_branch, forks, batch.indices + 1), firsts)
    branch_starts = np.minimum.reduceat(np.where(is_branch, forks + shifts, ends.max()), firsts)
    gap_starts = _num_blocks_for(trunk_ends)
    gap_ends = np.minimum(branch_starts, ends) // CELL_ALIGNMENT
    gap_lens = np.maximum(gap_ends - gap_starts, 0)
    return _Sessions(
        first_tokens=firsts,
        num_tokens=np.diff(starts),
        first_blocks=batch.first_cells[spans[firsts]] // CELL_ALIGNMENT,
        num_blocks=_num_blocks_for(ends) - gap_lens,
        gap_starts=gap_starts,
        gap_lens=gap_lens,
    )


def _num_blocks_for(num_cells: NDArray[np.int32]) -> NDArray[np.int32]:
    """Divide cells into blocks, rounding up."""
    return -(-num_cells // CELL_ALIGNMENT)


class _Group:
    """Sessions with similar numbers of tokens and of blocks, which attend in one call.

    Each session is padded to the group's most tokens and most blocks, by repeating its last one. In
    the shapes below, `num_sessions`, `num_tokens`, `num_blocks` and `num_cells` are the group's,
    and the last three are those of one padded session.
    """

    def __init__(
        self, batch: Batch, sessions: _Sessions, members: list[int], device: torch.device
    ) -> None:
        group = _Sessions._make(field[members, None] for field in sessions)  # [num_sessions, 1]
        offsets = np.minimum(np.arange(group.num_tokens.max()), group.num_tokens - 1)
        tokens = group.first_tokens + offsets  # [num_sessions, num_tokens], in the batch
        self.shape = tokens.shape
        self.tokens = upload(tokens.ravel(), device)

        numbers = np.arange(group.num_blocks.max(), dtype=np.int32)
        is_past_gap = numbers >= group.gap_starts
        blocks = numbers + group.gap_lens * is_past_gap  # [num_sessions, num_blocks], in the slot
        last_blocks = group.num_blocks + group.gap_lens - 1
        copied_blocks = group.first_blocks + np.minimum(blocks, last_blocks)
        self._blocks = upload(copied_blocks.ravel(), device)

        # In `blocks`, a block of padding has a number beyond the session's last. So its cells come
        # after every token, and no token sees them.
        cells = blocks[:, :, None] * CELL_ALIGNMENT + np.arange(CELL_ALIGNMENT, dtype=np.int32)
        cells = cells.reshape(len(members), 1, -1)  # [num_sessions, 1, num_cells]
        spans = batch.spans[tokens, None]  # [num_sessions, num_tokens, 1]
        forks = batch.forks[spans]
        # In a token's text, a cell before the fork has its own number as its index, and a later
        # cell has this index. The cells from the fork to fork + shift are not in the text at all.
        shifted_indices = cells - batch.shifts[spans]
        distances = batch.indices[tokens, None] - np.where(cells < forks, cells, shifted_indices)
        distances[(cells >= forks) & (shifted_indices < forks)] = -1
        # [num_sessions, num_tokens, num_cells]: how far back in a token's text a cell is. The
        # distance is negative for a cell that the token must not see.
        self._distances = upload(distances, device)
        self._masks: dict[int, Tensor] = {}  # by the length of the sliding window

    def attend(self, query: Tensor, kv_cache: Tensor, scale: float, sliding_window: int) -> Tensor:
        """`query` and the result are [num_sessions * num_tokens, num_heads, head_dim]."""
        num_sessions, num_tokens = self.shape
        num_kv_heads = len(kv_cache) // 2
        head_dim = kv_cache.shape[2]
        # The query heads that share a KV head are treated as further queries of that head:
        # [num_kv_heads, num_sessions, num_tokens * heads_per_kv_head, head_dim]
        q = query.reshape(num_sessions, num_tokens, num_kv_heads, -1).permute(2, 0, 1, 3)
        q = q.reshape(num_kv_heads, num_sessions, -1, head_dim)
        by_block = kv_cache.view(len(kv_cache), -1, CELL_ALIGNMENT * head_dim)
        copied = by_block.index_select(1, self._blocks)
        # Each is [num_kv_heads, num_sessions, num_cells, head_dim].
        keys, values = copied.view(2, num_kv_heads, num_sessions, -1, head_dim)
        if sliding_window not in self._masks:
            is_too_old = self._distances >= (sliding_window or _UNLIMITED_WINDOW)
            is_masked = (self._distances < 0) | is_too_old
            mask = torch.zeros_like(is_masked, dtype=q.dtype).masked_fill_(is_masked, -torch.inf)
            heads_per_kv_head = q.shape[2] // num_tokens
            self._masks[sliding_window] = mask.repeat_interleave(heads_per_kv_head, dim=1)[None]
        mask = self._masks[sliding_window]
        output = scaled_dot_product_attention(q, keys, values, mask, scale=scale)
        output = output.reshape(num_kv_heads, num_sessions, num_tokens, -1).permute(1, 2, 0, 3)
        return output.reshape(query.shape)
