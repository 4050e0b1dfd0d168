"""Attention under the tree mask in Triton, which reads a slot once for a whole tile of tokens.

`models/batch.py` shows the mask. A tile's tokens see some of their slot's trunk, and perhaps
branches far beyond it. The cells between the two are a *gap*, which is skipped. The cells that
remain are numbered without the gap, as the *columns* of the scores:

              |      trunk      | gap |  branches |
    cell        0  1  2  3  4  5  6  7  8  9 10 11
    column      0  1  2  3  4  5        6  7  8  9

Each token sees two ranges of columns: one in the trunk, and its own branch. Apart from that, the
kernel is FlashAttention: it goes through the columns in blocks, with an online softmax.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from starsd_vllm.models.batch import TILE_TOKENS
from starsd_vllm.models.inputs import Inputs, Row

# A program accumulates at most this many float32 outputs, so that they stay in its registers.
MAX_ACCUMULATORS = 16384
# A CUDA graph must allow for one tile per token, but a busy pass has far fewer. Even programs that
# find no tile take a GPU's time. So a group of heads gets at most this many, which loop over tiles.
MAX_PROGRAMS = 256
# This is beyond every index and every cell of a slot.
_FAR = tl.constexpr(1 << 30)


@triton.jit
def attention_kernel(
    output: tl.tensor,  # [num_tokens, num_heads, HEAD_DIM]
    query: tl.tensor,  # [num_tokens, num_heads, HEAD_DIM]
    keys: tl.tensor,  # [num_kv_heads, num_cells, HEAD_DIM]
    values: tl.tensor,  # [num_kv_heads, num_cells, HEAD_DIM]
    tiles: tl.tensor,  # [1 + num_tiles + 1]: their number, each one's first token, and the end
    indices: tl.tensor,  # [num_tokens]: each token's index in its text
    forks: tl.tensor,  # [num_tokens]: the fork of its text
    shifts: tl.tensor,  # [num_tokens]: the shift of its text, which is 0 for a trunk
    first_cells: tl.tensor,  # [num_tokens]: where its slot begins in the cache
    cache_head_stride: tl.int64,  # from one KV head to the next, in `keys` and `values`
    scale: float,  # the softmax's scale times log2(e), since the kernel uses exp2
    SLIDING_WINDOW: tl.constexpr,  # 0 for none
    HEADS_PER_KV_HEAD: tl.constexpr,
    GROUP: tl.constexpr,  # the query heads in a group, which divides HEADS_PER_KV_HEAD
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,  # the rows of queries: at least TILE_TOKENS * GROUP
    BLOCK_D: tl.constexpr,  # at least HEAD_DIM
    BLOCK_N: tl.constexpr,  # the columns in each step of the loop
) -> None:
    """Program (g, p) attends for group g of the query heads, in tile p.

    If there are more tiles than programs, it goes on with every num_programs(1)th tile. Row m of
    its queries is head m % GROUP of the group, for token m // GROUP of the tile.
    """
    group = tl.program_id(0)
    kv_head_offset = (group * GROUP // HEADS_PER_KV_HEAD).to(tl.int64) * cache_head_stride
    m = tl.arange(0, BLOCK_M)
    d = tl.arange(0, BLOCK_D)[None, :]
    for tile in range(tl.program_id(1), tl.load(tiles), tl.num_programs(1)):
        first_token = tl.load(tiles + 1 + tile)
        end_token = tl.load(tiles + 2 + tile)
        # Spare rows repeat the tile's last token, and are not stored.
        token = tl.minimum(first_token + m // GROUP, end_token - 1)
        is_row = first_token + m // GROUP < end_token
        q_start = ((token * tl.num_programs(0) + group) * GROUP + m % GROUP).to(tl.int64) * HEAD_DIM
        q = tl.load(query + q_start[:, None] + d, d < HEAD_DIM, 0.0)
        slot_offset = kv_head_offset + tl.load(first_cells + first_token).to(tl.int64) * HEAD_DIM

        index = tl.load(indices + token)
        shift = tl.load(shifts + token)
        is_branch = shift > 0
        # A token sees the cells from `oldest` to `trunk_end`, and from `branch_start` to
        # `branch_end`. For a token of the trunk, the second range is empty.
        trunk_end = tl.where(is_branch, tl.load(forks + token), index + 1)
        # A sliding window counts tokens of the text, and not cells.
        oldest = tl.maximum(index + 1 - (SLIDING_WINDOW or _FAR), 0)
        branch_start = tl.where(is_branch, tl.maximum(oldest, trunk_end) + shift, _FAR)
        branch_end = index + 1 + shift
        # The tile as a whole reads from `begin` to `end`, except for the gap.
        end = tl.max(branch_end)
        begin = tl.min(tl.minimum(oldest, trunk_end)) if SLIDING_WINDOW else 0
        gap_start = tl.max(trunk_end)
        gap_len = tl.maximum(tl.minimum(tl.min(branch_start), end) - gap_start, 0)
        # These three cells lie beyond the gap, if there is one. Turn them into columns.
        branch_start -= gap_len
        branch_end -= gap_len
        end -= gap_len

        # The maximum starts finite, since a row may see nothing in a block, and -inf - -inf is NaN.
        max_score = tl.full([BLOCK_M], -1e30, tl.float32)
        total = tl.zeros([BLOCK_M], tl.float32)
        acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
        for start in range(begin, end, BLOCK_N):
            column = start + tl.arange(0, BLOCK_N)
            cell = tl.where(column < gap_start, column, column + gap_len)
            # Only `slot_offset` needs 64 bits, as one head's part of a slot is below 2**31 values.
            in_slot = cell[:, None] * HEAD_DIM + d
            exists = (column[:, None] < end) & (d < HEAD_DIM)
            k = tl.load(keys + slot_offset + in_slot, exists, 0.0)
            v = tl.load(values + slot_offset + in_slot, exists, 0.0)
            is_seen = column[None, :] < trunk_end[:, None]
            if SLIDING_WINDOW:
                is_seen &= column[None, :] >= oldest[:, None]
            is_seen |= (column[None, :] >= branch_start[:, None]) & (
                column[None, :] < branch_end[:, None]
            )
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            scores = tl.where(is_seen, scores, float("-inf"))
            new_max = tl.maximum(max_score, tl.max(scores, 1))
            weights = tl.exp2(scores - new_max[:, None])
            rescale = tl.exp2(max_score - new_max)
            total = total * rescale + tl.sum(weights, 1)
            acc = acc * rescale[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
            max_score = new_max
        tl.store(
            output + q_start[:, None] + d, acc / total[:, None], is_row[:, None] & (d < HEAD_DIM)
        )


def tree_attention(
    query: Tensor, kv: Tensor, inputs: Inputs, scale: float, sliding_window: int
) -> Tensor:
    """Attend for a batch whose keys and values are in the cache already.

    `query` is contiguous. It and the result are [num_tokens, num_heads, head_dim]. `kv` is the
    layer's slab: [2 * num_kv_heads, num_cells, head_dim].
    """
    num_tokens, num_heads, head_dim = query.shape
    keys, values = kv.chunk(2)
    heads_per_kv_head = num_heads // len(keys)
    block_d = max(16, triton.next_power_of_2(head_dim))
    max_group_size = max(1, MAX_ACCUMULATORS // (TILE_TOKENS * block_d))
    sizes = range(max_group_size, 0, -1)
    group_size = next(size for size in sizes if heads_per_kv_head % size == 0)
    block_m = triton.next_power_of_2(TILE_TOKENS * group_size)
    # With larger blocks or fewer warps, ptxas spills registers for an A100 or an H100.
    is_tall = block_m > 64
    block_bytes = 8192 if is_tall else 16384
    block_n = min(64, max(16, block_bytes // (block_d * kv.itemsize)))
    num_warps = 8 if is_tall or 2 * block_m * block_d > MAX_ACCUMULATORS else 4
    output = torch.empty_like(query)
    attention_kernel[num_heads // group_size, min(num_tokens, MAX_PROGRAMS)](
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
        SLIDING_WINDOW=sliding_window,
        HEADS_PER_KV_HEAD=heads_per_kv_head,
        GROUP=group_size,
        HEAD_DIM=head_dim,
        BLOCK_M=block_m,
        BLOCK_D=block_d,
        BLOCK_N=block_n,
        num_warps=num_warps,
        num_stages=2,
    )
    return output
