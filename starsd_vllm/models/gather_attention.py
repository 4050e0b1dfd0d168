"""Tree attention in plain torch, on a gathered copy of the cells. It runs on any device.

A session's cells are copied once for all of its tokens. They are copied in *blocks* of
CELL_ALIGNMENT, and the unused blocks between its trunk and its branches are left out.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from starsd_vllm.models.batch import CELL_ALIGNMENT, Batch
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
