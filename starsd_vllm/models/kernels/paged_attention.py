"""Causal attention in Triton that reads pages in place, and splits long histories."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from starsd_vllm.models.batch import PAGE_SIZE
from starsd_vllm.models.inputs import MERGE_FIELDS, PART_FIELDS, TILE_TOKENS, Inputs

# A program's float32 sums, which should stay in its registers.
MAX_SUMS = 16384
MERGED_COLUMNS = 256  # of a token's heads, for one program
_PAGE, _PART_FIELDS, _MERGE_FIELDS = map(tl.constexpr, (PAGE_SIZE, PART_FIELDS, MERGE_FIELDS))
_MERGED_AT_ONCE = tl.constexpr(16)


@triton.jit
def attention_kernel(
    output: tl.tensor,  # [tokens, heads, head_dim]
    partial_sums: tl.tensor,  # [parts, groups, BLOCK_M, BLOCK_D]
    partial_weights: tl.tensor,  # [parts, groups, BLOCK_M, 2]: the peak score, and the total
    query: tl.tensor,
    keys: tl.tensor,  # [kv_heads, slots, head_dim]
    values: tl.tensor,
    page_table: tl.tensor,
    parts: tl.tensor,
    cache_head_stride: tl.int64,
    scale: float,
    window: int,
    SHARING: tl.constexpr,  # query heads for each KV head
    GROUP: tl.constexpr,  # those of them that one program takes
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program takes a tile's tokens and a group of heads through one part of their history."""
    group, num_groups = tl.program_id(0), tl.num_programs(0)
    part = parts + tl.program_id(1) * _PART_FIELDS
    tile_len = tl.load(part + 2)
    if tile_len == 0:
        return
    first_token, first_index, num_parts = tl.load(part), tl.load(part + 1), tl.load(part + 5)
    pages = page_table + tl.load(part + 3)
    oldest, end = tl.maximum(first_index + 1 - window, 0), first_index + tile_len
    part_len = tl.cdiv(tl.cdiv(end - oldest, num_parts), BLOCK_N) * BLOCK_N
    begin = oldest + tl.load(part + 4) * part_len
    end = tl.minimum(end, begin + part_len)

    m, d = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
    # Spare rows repeat the tile's last token, and are not stored.
    token, is_row = tl.minimum(m // GROUP, tile_len - 1), m < tile_len * GROUP
    in_head = d[None, :] < HEAD_DIM
    at = (((first_token + token) * num_groups + group) * GROUP + m % GROUP) * HEAD_DIM
    q = tl.load(query + at[:, None] + d[None, :], in_head, 0.0)
    own_head = (group * GROUP // SHARING).to(tl.int64) * cache_head_stride

    peak = tl.full([BLOCK_M], -1e30, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    mixed = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for start in range(begin, end, BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        slot = tl.load(pages + n // _PAGE, n < end, 0).to(tl.int64) * _PAGE + n % _PAGE
        cached = own_head + slot[:, None] * HEAD_DIM + d[None, :]
        exists = (n[:, None] < end) & in_head
        k, v = tl.load(keys + cached, exists, 0.0), tl.load(values + cached, exists, 0.0)
        distance = (first_index + token)[:, None] - n[None, :]
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        mixed = mixed * fade[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        peak = new_peak

    is_stored = is_row[:, None] & in_head
    if num_parts == 1:
        tl.store(output + at[:, None] + d[None, :], mixed / total[:, None], is_stored)
    else:
        row = (tl.program_id(1) * num_groups + group) * BLOCK_M + m
        tl.store(partial_sums + row[:, None] * BLOCK_D + d[None, :], mixed, is_stored)
        tl.store(partial_weights + 2 * row, peak, is_row)
        tl.store(partial_weights + 2 * row + 1, total, is_row)


@triton.jit
def merge_kernel(
    output: tl.tensor,
    partial_sums: tl.tensor,
    partial_weights: tl.tensor,
    merges: tl.tensor,
    NUM_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program joins the parts of a token's history, for some columns of some heads."""
    token = tl.program_id(0)
    merge = merges + token * _MERGE_FIELDS
    first_part, place, num_parts = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2)
    if num_parts < 2:
        return
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    d = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    own_rows = head // GROUP * BLOCK_M + place * GROUP + head % GROUP
    peak, total = tl.full([HEADS], -1e30, tl.float32), tl.zeros([HEADS], tl.float32)
    mixed = tl.zeros([HEADS, COLUMNS], tl.float32)
    for start in range(0, num_parts, _MERGED_AT_ONCE):
        n = start + tl.arange(0, _MERGED_AT_ONCE)[:, None]
        row = (first_part + n) * (NUM_HEADS // GROUP * BLOCK_M) + own_rows[None, :]
        exists = (n < num_parts) & (head[None, :] < NUM_HEADS)
        at = row[:, :, None] * BLOCK_D + d[None, None, :]
        sums = tl.load(partial_sums + at, exists[:, :, None] & (d[None, None, :] < HEAD_DIM), 0.0)
        peaks = tl.load(partial_weights + 2 * row, exists, -1e30)
        totals = tl.load(partial_weights + 2 * row + 1, exists, 1.0)
        new_peak = tl.maximum(peak, tl.max(peaks, 0))
        weights, fade = tl.exp(peaks - new_peak[None, :]), tl.exp(peak - new_peak)
        total = total * fade + tl.sum(weights * totals, 0)
        mixed = mixed * fade[:, None] + tl.sum(weights[:, :, None] * sums, 0)
        peak = new_peak
    own = output + (token * NUM_HEADS + head[:, None]) * HEAD_DIM + d[None, :]
    tl.store(own, mixed / total[:, None], (head[:, None] < NUM_HEADS) & (d[None, :] < HEAD_DIM))


def paged_attention(query: Tensor, kv: Tensor, inputs: Inputs, scale: float, window: int) -> Tensor:
    """query is [tokens, heads, head_dim] without gaps, and kv is one layer's slab."""
    _, num_heads, head_dim = query.shape
    sharing, block_d = 2 * num_heads // len(kv), max(16, triton.next_power_of_2(head_dim))
    largest = max(1, MAX_SUMS // (TILE_TOKENS * block_d))
    group = next(size for size in range(largest, 0, -1) if sharing % size == 0)
    block_m, num_groups = max(16, triton.next_power_of_2(TILE_TOKENS * group)), num_heads // group
    blocks = {"GROUP": group, "HEAD_DIM": head_dim, "BLOCK_M": block_m, "BLOCK_D": block_d}
    output, rows = torch.empty_like(query), (2 * inputs.num_splits, num_groups, block_m)
    partials = [query.new_empty((*rows, size), dtype=torch.float32) for size in (block_d, 2)]
    attention_kernel[num_groups, len(inputs.parts)](
        output,
        *partials,
        query,
        *kv.chunk(2),
        inputs.tables,
        inputs.parts,
        kv.stride(0),
        float(scale),
        window or 1 << 30,
        sharing,
        **blocks,
        BLOCK_N=min(128, max(16, 16384 // (block_d * kv.itemsize))),
        num_warps=8 if 2 * block_m * block_d > MAX_SUMS else 4,
        num_stages=2,
    )
    columns = min(block_d, MERGED_COLUMNS)
    heads = MERGED_COLUMNS // columns
    merge_kernel[len(query), triton.cdiv(num_heads, heads), block_d // columns](
        output, *partials, inputs.merges, num_heads, **blocks, HEADS=heads, COLUMNS=columns
    )
    return output
