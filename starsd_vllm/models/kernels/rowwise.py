"""Triton kernels for what lies between a layer's matrix products. Each computes in float32.

Each row's best tokens and their chances, in Triton, with one reading of the logits.

The best n logits lie in the n blocks with the highest peaks, so only those are read again.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from starsd_vllm.models.inputs import Inputs, Row
from starsd_vllm.models.interface import NUM_TOP_TOKENS
from starsd_vllm.models.ops import Attention, Norm

COLUMNS = 1024  # of a row, for one program
_TURN = tl.constexpr(2 * math.pi)
_MAX_HALF = tl.constexpr(torch.finfo(torch.float16).max)


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu_pytorch_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    return x


@triton.jit
def add_norm_kernel(
    totals: tl.tensor,
    normed: tl.tensor,
    residual: tl.tensor,
    rows: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    row_stride: tl.int64,
    scale: float,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    d = tl.arange(0, BLOCK)
    exists = d < WIDTH
    x = tl.load(rows + row * row_stride + d, exists, 0.0).to(tl.float32)
    if before is not None:
        x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * tl.load(before + d, exists, 0.0)
    if residual is not None:
        x = (x + tl.load(residual + row * WIDTH + d, exists, 0.0).to(tl.float32)) * scale
        tl.store(totals + row * WIDTH + d, x, exists)
    if after is not None:
        x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * tl.load(after + d, exists, 0.0)
        tl.store(normed + row * WIDTH + d, x, exists)


def add_norm(
    residual: Tensor | None, x: Tensor, before: Norm | None, scale: float, after: Norm | None
) -> tuple[Tensor, Tensor]:
    """A model's norms all have one eps."""
    totals = x if residual is None else torch.empty_like(residual)
    normed = x.new_empty(x.shape) if after else totals
    block = triton.next_power_of_2(x.shape[1])
    add_norm_kernel[(len(x),)](
        None if residual is None else totals,
        normed if after else None,
        residual,
        x,
        before and before.weight,
        after and after.weight,
        x.stride(0),
        float(scale),
        next((norm.eps for norm in (before, after) if norm), 0.0),
        x.shape[1],
        block,
        num_warps=min(8, max(1, block // 256)),
    )
    return totals, normed


@triton.jit
def gated_kernel(
    output: tl.tensor,
    gates: tl.tensor,
    rows: tl.tensor,
    gate_stride: tl.int64,
    row_stride: tl.int64,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    d = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gates + row * gate_stride + d, d < WIDTH, 0.0).to(tl.float32)
    x = tl.load(rows + row * row_stride + d, d < WIDTH, 0.0).to(tl.float32)
    tl.store(output + row * WIDTH + d, activate(gate, ACTIVATION) * x, d < WIDTH)


def gated(activation: str, gate: Tensor, x: Tensor) -> Tensor:
    output = x.new_empty(x.shape)
    (count, width) = x.shape
    gated_kernel[count, triton.cdiv(width, COLUMNS)](
        output, gate, x, gate.stride(0), x.stride(0), width, activation, COLUMNS
    )
    return output


@triton.jit
def rotate_and_store_kernel(
    queries: tl.tensor,
    kv: tl.tensor,  # [2 * kv_heads, cells, head_dim]
    heads: tl.tensor,
    norms: tl.tensor,
    frequencies: tl.tensor,
    positions: tl.tensor,
    cells: tl.tensor,  # [tokens]
    token_stride: tl.int64,
    cache_head_stride: tl.int64,
    eps: float,
    rope_scale: float,
    NUM_QUERIES: tl.constexpr,
    NUM_ROTATED: tl.constexpr,
    NUM_NORMED: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    d = tl.arange(0, BLOCK_D)[None, :]
    exists = (head < NUM_HEADS) & (d < HEAD_DIM)
    turns = d < ROTARY_DIM
    partner = tl.where(d < ROTARY_DIM // 2, d + ROTARY_DIM // 2, d - ROTARY_DIM // 2)
    own = heads + token * token_stride + head * HEAD_DIM
    x = tl.load(own + d, exists, 0.0).to(tl.float32)
    y = tl.load(own + partner, exists & turns, 0.0).to(tl.float32)
    if norms is not None:
        is_normed = exists & (head < NUM_NORMED)
        size = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + eps)
        size = tl.where(head < NUM_NORMED, size, 1.0)
        x *= size * tl.load(norms + head * HEAD_DIM + d, is_normed, 1.0)
        y *= size * tl.load(norms + head * HEAD_DIM + partner, is_normed & turns, 1.0)
    if frequencies is not None:
        # In float64 until the whole turns are gone, as positions reach the millions.
        angle = tl.load(positions + token).to(tl.float64) * tl.load(frequencies + d, turns, 0.0)
        turn = tl.full([], _TURN, tl.float64)
        angle = (angle - tl.floor(angle / turn) * turn).to(tl.float32)
        rotated = (x * tl.cos(angle) + y * tl.sin(angle)) * rope_scale
        x = tl.where((head < NUM_ROTATED) & turns, rotated, x)
    is_query = head < NUM_QUERIES
    tl.store(queries + (token * NUM_QUERIES + head) * HEAD_DIM + d, x, exists & is_query)
    cell = tl.load(cells + token).to(tl.int64)
    if cell >= 0:
        # No mask hides a NaN, so one in the cache would spoil its slot's later sessions.
        x = tl.where(tl.abs(x) <= _MAX_HALF, x, 0.0)
        at = (head - NUM_QUERIES).to(tl.int64) * cache_head_stride + cell * HEAD_DIM + d
        tl.store(kv + at, x, exists & (head >= NUM_QUERIES))


def rotate_and_store(heads: Tensor, kv: Tensor, inputs: Inputs, layer: Attention) -> Tensor:
    """Norm and rotate the heads, and keep their keys and values. Return the queries."""
    num_tokens, num_heads, head_dim = heads.shape
    assert heads.stride()[1:] == (head_dim, 1)
    queries = heads.new_empty((num_tokens, layer.num_heads, head_dim))
    norm = layer.norm
    rotary = layer.rotary
    block_d = triton.next_power_of_2(head_dim)
    block_h = min(triton.next_power_of_2(num_heads), max(1, COLUMNS // block_d))
    rotate_and_store_kernel[num_tokens, triton.cdiv(num_heads, block_h)](
        queries,
        kv,
        heads,
        norm and norm.weight,
        rotary and rotary.frequencies,
        inputs.positions,
        inputs[Row.CELLS],
        heads.stride(0),
        kv.stride(0),
        norm.eps if norm else 0.0,
        float(rotary.scale) if rotary else 1.0,
        NUM_QUERIES=layer.num_heads,
        NUM_ROTATED=layer.num_heads + len(kv) // 2,
        NUM_NORMED=len(norm.weight) if norm else 0,
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        ROTARY_DIM=len(rotary.frequencies) if rotary else 0,
        BLOCK_H=block_h,
        BLOCK_D=block_d,
    )
    return queries


BLOCK = 128
BLOCKS_AT_ONCE = 32
_BLOCK, _BLOCKS_AT_ONCE, _COUNT = map(tl.constexpr, (BLOCK, BLOCKS_AT_ONCE, NUM_TOP_TOKENS))
_LOWEST = tl.constexpr(-1e30)


@triton.jit
def summarize_kernel(
    summaries: tl.tensor,  # [rows, 2, blocks]: each one's peak, and its total relative to that
    logits: tl.tensor,
    scales: tl.tensor,
    VOCAB: tl.constexpr,
    NUM_BLOCKS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1) * _BLOCKS_AT_ONCE + tl.arange(0, _BLOCKS_AT_ONCE)
    token = block[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    x = tl.load(logits + row * VOCAB + token, token < VOCAB, 0.0).to(tl.float32)
    x = tl.where(token < VOCAB, tl.maximum(x, _LOWEST), _LOWEST)
    peak = tl.max(x, 1)
    odds = tl.where(token < VOCAB, tl.exp((x - peak[:, None]) * tl.load(scales + row)), 0.0)
    own = summaries + row * 2 * NUM_BLOCKS + block
    tl.store(own, peak, block < NUM_BLOCKS)
    tl.store(own + NUM_BLOCKS, tl.sum(odds, 1), block < NUM_BLOCKS)


@triton.jit
def _best(x: tl.tensor, labels: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The highest values and their labels, best first. Of equals, the lowest label is first."""
    ranks = tl.arange(0, _COUNT)
    values = tl.zeros([_COUNT], tl.float32)
    found = tl.zeros([_COUNT], tl.int32)
    for rank in range(_COUNT):
        value = tl.max(x)
        label = tl.min(tl.where(x == value, labels, 1 << 23))
        values = tl.where(ranks == rank, value, values)
        found = tl.where(ranks == rank, label, found)
        x = tl.where(labels == label, float("-inf"), x)
    return values, found


@triton.jit
def choose_kernel(
    ids: tl.tensor,
    probs: tl.tensor,
    summaries: tl.tensor,
    logits: tl.tensor,
    scales: tl.tensor,
    VOCAB: tl.constexpr,
    NUM_BLOCKS: tl.constexpr,
    ALL_BLOCKS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    block = tl.arange(0, ALL_BLOCKS)
    own = summaries + row * 2 * NUM_BLOCKS + block
    scale = tl.load(scales + row)
    peaks = tl.load(own, block < NUM_BLOCKS, _LOWEST)
    totals = tl.load(own + NUM_BLOCKS, block < NUM_BLOCKS, 0.0)
    peak = tl.max(peaks)
    total = tl.sum(totals * tl.exp((peaks - peak) * scale))
    token = _best(peaks, block)[1][:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    x = tl.load(logits + row * VOCAB + token, token < VOCAB, float("-inf")).to(tl.float32)
    values, found = _best(x, token)
    at = row * _COUNT + tl.arange(0, _COUNT)
    tl.store(ids + at, tl.minimum(found, VOCAB - 1))  # NaN equals nothing
    tl.store(probs + at, tl.exp((values - peak) * scale) / total)


def best_candidates(logits: Tensor, scales: Tensor) -> Tensor:
    """As in `torch_ops`."""
    logits = logits.contiguous()
    num_rows, vocab_size = logits.shape
    num_blocks = triton.cdiv(vocab_size, BLOCK)
    summaries = scales.new_empty((num_rows, 2, num_blocks))
    candidates = scales.new_empty((2, num_rows, NUM_TOP_TOKENS), dtype=torch.int32)
    shared = summaries, logits, scales, vocab_size, num_blocks
    summarize_kernel[num_rows, triton.cdiv(num_blocks, BLOCKS_AT_ONCE)](*shared)
    all_blocks = triton.next_power_of_2(max(num_blocks, NUM_TOP_TOKENS))
    choose_kernel[(num_rows,)](
        candidates[0], candidates[1].view(torch.float32), *shared, all_blocks
    )
    return candidates
