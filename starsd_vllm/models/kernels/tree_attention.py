"""Attention under a tree mask in Triton, which reads a slot once for a whole tile of tokens.

A tile's tokens see some of their slot's trunk, and perhaps branches far beyond it. The cells
between the two are a *gap*, which is skipped. The cells that remain are numbered without it, as
*columns* of the scores. Each token sees two ranges of columns: one of the trunk, and its branch.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from starsd_vllm.models.batch import TILE_TOKENS
from starsd_vllm.models.inputs import Inputs, Row

# A program's float32 sums, which should stay in its registers.
MAX_SUMS = 16384
# A graph must allow for a tile for every token, and a busy pass has far fewer. Programs that only
# start and stop would take a GPU's time too, so tiles beyond this many wait for an earlier program.
MAX_PROGRAMS = 256
_FAR = tl.constexpr(1 << 30)


@triton.jit
def attention_kernel(
    output: tl.tensor,  # [tokens, heads, head_dim]
    query: tl.tensor,  # [tokens, heads, head_dim]
    keys: tl.tensor,  # [kv_heads, cells, head_dim]
    values: tl.tensor,  # [kv_heads, cells, head_dim]
    tiles: tl.tensor,  # [1 + tiles + 1]
    indices: tl.tensor,  # [tokens]
    forks: tl.tensor,  # [tokens]
    shifts: tl.tensor,  # [tokens]
    first_cells: tl.tensor,  # [tokens]
    cache_head_stride: tl.int64,
    scale: float,  # for powers of 2
    WINDOW: tl.constexpr,  # 0 for none
    SHARING: tl.constexpr,  # query heads for each KV head
    GROUP: tl.constexpr,  # those of them that one program takes
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program takes a tile's tokens and a group of heads through all that they see."""
    group = tl.program_id(0)
    own_head = (group * GROUP // SHARING).to(tl.int64) * cache_head_stride
    m = tl.arange(0, BLOCK_M)
    d = tl.arange(0, BLOCK_D)[None, :]
    for tile in range(tl.program_id(1), tl.load(tiles), tl.num_programs(1)):
        first_token = tl.load(tiles + 1 + tile)
        end_token = tl.load(tiles + 2 + tile)
        # Spare rows repeat the tile's last token, and are not stored.
        token = tl.minimum(first_token + m // GROUP, end_token - 1)
        is_row = first_token + m // GROUP < end_token
        at = ((token * tl.num_programs(0) + group) * GROUP + m % GROUP).to(tl.int64) * HEAD_DIM
        q = tl.load(query + at[:, None] + d, d < HEAD_DIM, 0.0)
        slot = own_head + tl.load(first_cells + first_token).to(tl.int64) * HEAD_DIM

        index = tl.load(indices + token)
        shift = tl.load(shifts + token)
        is_branch = shift > 0
        fork = tl.where(is_branch, tl.load(forks + token), index + 1)
        # A sliding window counts tokens of the text, and not cells.
        oldest = tl.maximum(index + 1 - (WINDOW or _FAR), 0)
        resume = tl.where(is_branch, tl.maximum(oldest, fork) + shift, _FAR)
        own_end = index + 1 + shift
        end = tl.max(own_end)
        begin = tl.min(tl.minimum(oldest, fork)) if WINDOW else 0
        gap_start = tl.max(fork)
        gap_len = tl.maximum(tl.minimum(tl.min(resume), end) - gap_start, 0)
        # These three lie beyond the gap, if there is one, and become columns.
        resume -= gap_len
        own_end -= gap_len
        end -= gap_len

        peak = tl.full([BLOCK_M], -1e30, tl.float32)
        total = tl.zeros([BLOCK_M], tl.float32)
        mixed = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
        for start in range(begin, end, BLOCK_N):
            column = start + tl.arange(0, BLOCK_N)
            cell = tl.where(column < gap_start, column, column + gap_len)
            # Only the slot's own offset needs 64 bits, as no slot has 2**31 numbers for one head.
            in_slot = cell[:, None] * HEAD_DIM + d
            exists = (column[:, None] < end) & (d < HEAD_DIM)
            k = tl.load(keys + slot + in_slot, exists, 0.0)
            v = tl.load(values + slot + in_slot, exists, 0.0)
            is_seen = column[None, :] < fork[:, None]
            if WINDOW:
                is_seen &= column[None, :] >= oldest[:, None]
            is_seen |= (column[None, :] >= resume[:, None]) & (column[None, :] < own_end[:, None])
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            scores = tl.where(is_seen, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights = tl.exp2(scores - new_peak[:, None])
            fade = tl.exp2(peak - new_peak)
            total = total * fade + tl.sum(weights, 1)
            mixed = mixed * fade[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
            peak = new_peak
        tl.store(output + at[:, None] + d, mixed / total[:, None], is_row[:, None] & (d < HEAD_DIM))


def tree_attention(query: Tensor, kv: Tensor, inputs: Inputs, scale: float, window: int) -> Tensor:
    """query is [tokens, heads, head_dim] without gaps, and kv is one layer's slab."""
    num_tokens, num_heads, head_dim = query.shape
    keys, values = kv.chunk(2)
    sharing = num_heads // len(keys)
    block_d = max(16, triton.next_power_of_2(head_dim))
    largest = max(1, MAX_SUMS // (TILE_TOKENS * block_d))
    group = next(size for size in range(largest, 0, -1) if sharing % size == 0)
    block_m = triton.next_power_of_2(TILE_TOKENS * group)
    # With larger blocks or fewer warps, ptxas spills registers for an A100 or an H100.
    is_tall = block_m > 64
    block_bytes = 8192 if is_tall else 16384
    block_n = min(64, max(16, block_bytes // (block_d * kv.itemsize)))
    num_warps = 8 if is_tall or 2 * block_m * block_d > MAX_SUMS else 4
    output = torch.empty_like(query)
    attention_kernel[num_heads // group, min(num_tokens, MAX_PROGRAMS)](
        output,
        query,
        keys,
        values,
        inputs[Row.TILES],
        inputs[Row.INDICES],
        inputs[Row.FORKS],
        inputs[Row.SHIFTS],
        inputs[Row.FIRST_CELLS],
        kv.stride(0),
        scale * math.log2(math.e),
        WINDOW=window,
        SHARING=sharing,
        GROUP=group,
        HEAD_DIM=head_dim,
        BLOCK_M=block_m,
        BLOCK_D=block_d,
        BLOCK_N=block_n,
        num_warps=num_warps,
        num_stages=2,
    )
    return output
