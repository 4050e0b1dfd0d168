"""Triton kernels that treat each token's row by itself. Each computes in float32.

    add_norm           the residual sum, with the RMS norms before and after it
    gated              an activation times another tensor
    rotate_and_store   the heads' norms and RoPE, and the write to the KV cache
    best_candidates    the likeliest tokens of each row of logits, with their probabilities

An argument that is None turns its part of a kernel off when Triton compiles that kernel.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from starsd_vllm.models.inputs import Inputs, Row
from starsd_vllm.models.interface import NUM_TOP_TOKENS
from starsd_vllm.models.ops import Attention, Norm

# A row that need not be reduced is divided among programs, in parts of this many values.
COLUMNS_PER_PROGRAM = 1024
_TWO_PI = tl.constexpr(2 * math.pi)
_MAX_FLOAT16 = tl.constexpr(torch.finfo(torch.float16).max)


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Apply one of `ops.ACTIVATIONS`."""
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu_pytorch_tanh":
        # (1 + tanh(z)) / 2 is sigmoid(2 * z), so the first constant is 2 * sqrt(2 / pi).
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    return x


@triton.jit
def add_norm_kernel(
    totals: tl.tensor,  # out: [num_rows, WIDTH], or None without `residual`
    normed: tl.tensor,  # out: [num_rows, WIDTH], or None without `after`
    residual: tl.tensor,  # [num_rows, WIDTH], or None
    rows: tl.tensor,  # [num_rows, WIDTH], with rows that are `row_stride` apart
    before: tl.tensor,  # [WIDTH], or None: the weight of the norm of `rows`
    after: tl.tensor,  # [WIDTH], or None: the weight of the norm of `totals`
    row_stride: tl.int64,
    scale: float,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,  # at least WIDTH
) -> None:
    """One program computes a row's total = (residual + before(row)) * scale, and after(total)."""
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
    """See `Ops.add_norm`. Without a residual, this only norms `x`, and `scale` is not applied.

    The kernel takes one epsilon for both norms, since a layer's norms all have the same.
    """
    totals = x if residual is None else torch.empty_like(residual)
    normed = x.new_empty(x.shape) if after else totals
    block = triton.next_power_of_2(x.shape[1])
    add_norm_kernel[(len(x),)](
        None if residual is None else totals,
        normed if after else None,
        residual,
        x,
        before.weight if before else None,
        after.weight if after else None,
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
    output: tl.tensor,  # [num_tokens, WIDTH]
    gates: tl.tensor,  # [num_tokens, WIDTH], with rows that are `gate_stride` apart
    rows: tl.tensor,  # [num_tokens, WIDTH], with rows that are `row_stride` apart
    gate_stride: tl.int64,
    row_stride: tl.int64,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program computes activation(gate) * x for BLOCK columns of one token."""
    row = tl.program_id(0).to(tl.int64)
    d = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gates + row * gate_stride + d, d < WIDTH, 0.0).to(tl.float32)
    x = tl.load(rows + row * row_stride + d, d < WIDTH, 0.0).to(tl.float32)
    tl.store(output + row * WIDTH + d, activate(gate, ACTIVATION) * x, d < WIDTH)


def gated(activation: str, gate: Tensor, x: Tensor) -> Tensor:
    output = x.new_empty(x.shape)
    num_tokens, width = x.shape
    gated_kernel[num_tokens, triton.cdiv(width, COLUMNS_PER_PROGRAM)](
        output, gate, x, gate.stride(0), x.stride(0), width, activation, COLUMNS_PER_PROGRAM
    )
    return output


@triton.jit
def rotate_and_store_kernel(
    queries: tl.tensor,  # out: [num_tokens, NUM_QUERIES, HEAD_DIM]
    kv: tl.tensor,  # out: [2 * num_kv_heads, num_cells, HEAD_DIM], the layer's slab
    heads: tl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM]: queries, and then any keys and values
    norms: tl.tensor,  # [NUM_NORMED, HEAD_DIM], or None: the weights of the heads' norms
    frequencies: tl.tensor,  # [ROTARY_DIM] in float64, or None: see `Rotary`
    positions: tl.tensor,  # [num_tokens]
    cells: tl.tensor,  # [num_tokens]: each token's cell in the whole cache, and -1 for padding
    token_stride: tl.int64,  # from one token to the next, in `heads`
    cache_head_stride: tl.int64,  # from one head to the next, in `kv`
    eps: float,
    rope_scale: float,
    NUM_QUERIES: tl.constexpr,  # This many of the first heads are queries,
    NUM_ROTATED: tl.constexpr,  # this many of the first are rotated,
    NUM_NORMED: tl.constexpr,  # and this many of the first are normed.
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,  # at least HEAD_DIM
) -> None:
    """One program norms and rotates BLOCK_H heads of one token, and stores them.

    Queries go to `queries`, and keys and values to the token's cell in `kv`.
    """
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    d = tl.arange(0, BLOCK_D)[None, :]
    exists = (head < NUM_HEADS) & (d < HEAD_DIM)
    is_rotary = d < ROTARY_DIM
    # RoPE mixes each dimension, in x, with its partner in the other half, in y.
    partner = tl.where(d < ROTARY_DIM // 2, d + ROTARY_DIM // 2, d - ROTARY_DIM // 2)
    head_start = heads + token * token_stride + head * HEAD_DIM
    x = tl.load(head_start + d, exists, 0.0).to(tl.float32)
    y = tl.load(head_start + partner, exists & is_rotary, 0.0).to(tl.float32)
    if norms is not None:
        is_normed = exists & (head < NUM_NORMED)
        inv_rms = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + eps)
        inv_rms = tl.where(head < NUM_NORMED, inv_rms, 1.0)
        x *= inv_rms * tl.load(norms + head * HEAD_DIM + d, is_normed, 1.0)
        y *= inv_rms * tl.load(norms + head * HEAD_DIM + partner, is_normed & is_rotary, 1.0)
    if frequencies is not None:
        # Positions reach the millions, so the angle is in float64 until it is reduced modulo 2 pi.
        angle = tl.load(positions + token).to(tl.float64) * tl.load(frequencies + d, is_rotary, 0.0)
        two_pi = tl.full([], _TWO_PI, tl.float64)
        angle = (angle - tl.floor(angle / two_pi) * two_pi).to(tl.float32)
        rotated = (x * tl.cos(angle) + y * tl.sin(angle)) * rope_scale
        x = tl.where((head < NUM_ROTATED) & is_rotary, rotated, x)
    is_query = head < NUM_QUERIES
    tl.store(queries + (token * NUM_QUERIES + head) * HEAD_DIM + d, x, exists & is_query)
    cell = tl.load(cells + token).to(tl.int64)
    if cell >= 0:
        # A mask does not hide a NaN, so one in the cache would spoil the slot's later sessions.
        # Any value that is NaN, or too large for float16, is stored as 0.
        x = tl.where(tl.abs(x) <= _MAX_FLOAT16, x, 0.0)
        cache_offset = (head - NUM_QUERIES).to(tl.int64) * cache_head_stride + cell * HEAD_DIM + d
        tl.store(kv + cache_offset, x, exists & (head >= NUM_QUERIES))


def rotate_and_store(heads: Tensor, kv: Tensor, inputs: Inputs, layer: Attention) -> Tensor:
    """Do the first part of `Ops.attend`, up to storing the keys and values. Return the queries."""
    num_tokens, num_heads, head_dim = heads.shape
    assert heads.stride()[1:] == (head_dim, 1)
    queries = heads.new_empty((num_tokens, layer.num_heads, head_dim))
    norm = layer.norm
    rotary = layer.rotary
    block_d = triton.next_power_of_2(head_dim)
    block_h = min(triton.next_power_of_2(num_heads), max(1, COLUMNS_PER_PROGRAM // block_d))
    rotate_and_store_kernel[num_tokens, triton.cdiv(num_heads, block_h)](
        queries,
        kv,
        heads,
        norm.weight if norm else None,
        rotary.frequencies if rotary else None,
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


# The next two kernels find each row's best tokens, with one full reading of the logits. The first
# divides a row into blocks, and summarizes each. The best n logits lie in the n blocks with the
# highest peaks, so the second kernel reads only those blocks again.
LOGIT_BLOCK = 128
BLOCKS_PER_PROGRAM = 32
_LOGIT_BLOCK = tl.constexpr(LOGIT_BLOCK)
_BLOCKS_PER_PROGRAM = tl.constexpr(BLOCKS_PER_PROGRAM)
_NUM_TOP_TOKENS = tl.constexpr(NUM_TOP_TOKENS)
# Padding and logits of -inf count as this, since subtracting a peak of -inf would give NaN.
_LOWEST = tl.constexpr(-1e30)


@triton.jit
def summarize_kernel(
    summaries: tl.tensor,  # out: [num_rows, 2, NUM_BLOCKS], each block's peak and then its total
    logits: tl.tensor,  # [num_rows, VOCAB_SIZE]
    scales: tl.tensor,  # [num_rows]
    VOCAB_SIZE: tl.constexpr,
    NUM_BLOCKS: tl.constexpr,
) -> None:
    """One program summarizes BLOCKS_PER_PROGRAM blocks of one row.

    A block's peak is its highest logit, and its total is the sum of exp((logit - peak) * scale).
    """
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1) * _BLOCKS_PER_PROGRAM + tl.arange(0, _BLOCKS_PER_PROGRAM)
    token = block[:, None] * _LOGIT_BLOCK + tl.arange(0, _LOGIT_BLOCK)[None, :]
    x = tl.load(logits + row * VOCAB_SIZE + token, token < VOCAB_SIZE, 0.0).to(tl.float32)
    x = tl.where(token < VOCAB_SIZE, tl.maximum(x, _LOWEST), _LOWEST)
    peak = tl.max(x, 1)
    odds = tl.where(token < VOCAB_SIZE, tl.exp((x - peak[:, None]) * tl.load(scales + row)), 0.0)
    summary = summaries + row * 2 * NUM_BLOCKS + block
    tl.store(summary, peak, block < NUM_BLOCKS)
    tl.store(summary + NUM_BLOCKS, tl.sum(odds, 1), block < NUM_BLOCKS)


@triton.jit
def _top_k(x: tl.tensor, labels: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the NUM_TOP_TOKENS highest values of `x` and their labels, best first.

    `labels` has the shape of `x`. Of equal values, the one with the lowest label comes first.
    """
    ranks = tl.arange(0, _NUM_TOP_TOKENS)
    values = tl.zeros([_NUM_TOP_TOKENS], tl.float32)
    best_labels = tl.zeros([_NUM_TOP_TOKENS], tl.int32)
    for rank in range(_NUM_TOP_TOKENS):
        value = tl.max(x)
        # 1 << 23 is above every label. It is the result only if the value is NaN.
        label = tl.min(tl.where(x == value, labels, 1 << 23))
        values = tl.where(ranks == rank, value, values)
        best_labels = tl.where(ranks == rank, label, best_labels)
        x = tl.where(labels == label, float("-inf"), x)
    return values, best_labels


@triton.jit
def choose_kernel(
    ids: tl.tensor,  # out: [num_rows, NUM_TOP_TOKENS]
    probs: tl.tensor,  # out: [num_rows, NUM_TOP_TOKENS]
    summaries: tl.tensor,  # [num_rows, 2, NUM_BLOCKS], from `summarize_kernel`
    logits: tl.tensor,  # [num_rows, VOCAB_SIZE]
    scales: tl.tensor,  # [num_rows]
    VOCAB_SIZE: tl.constexpr,
    NUM_BLOCKS: tl.constexpr,
    PADDED_NUM_BLOCKS: tl.constexpr,  # a power of two, at least NUM_BLOCKS and NUM_TOP_TOKENS
) -> None:
    """One program finds one row's best tokens, and their probabilities under its softmax."""
    row = tl.program_id(0).to(tl.int64)
    block = tl.arange(0, PADDED_NUM_BLOCKS)
    summary = summaries + row * 2 * NUM_BLOCKS + block
    scale = tl.load(scales + row)
    peaks = tl.load(summary, block < NUM_BLOCKS, _LOWEST)
    totals = tl.load(summary + NUM_BLOCKS, block < NUM_BLOCKS, 0.0)
    peak = tl.max(peaks)
    total = tl.sum(totals * tl.exp((peaks - peak) * scale))
    # [NUM_TOP_TOKENS, LOGIT_BLOCK]: all tokens of the blocks with the highest peaks
    token = _top_k(peaks, block)[1][:, None] * _LOGIT_BLOCK + tl.arange(0, _LOGIT_BLOCK)[None, :]
    x = tl.load(logits + row * VOCAB_SIZE + token, token < VOCAB_SIZE, float("-inf")).to(tl.float32)
    values, best_ids = _top_k(x, token)
    offset = row * _NUM_TOP_TOKENS + tl.arange(0, _NUM_TOP_TOKENS)
    # Even logits of NaN, for which `_top_k` finds no label, must give ids of the vocabulary.
    tl.store(ids + offset, tl.minimum(best_ids, VOCAB_SIZE - 1))
    tl.store(probs + offset, tl.exp((values - peak) * scale) / total)


def best_candidates(logits: Tensor, scales: Tensor) -> Tensor:
    """The Triton form of `torch_ops.best_candidates`, with the same arguments and result."""
    logits = logits.contiguous()
    num_rows, vocab_size = logits.shape
    num_blocks = triton.cdiv(vocab_size, LOGIT_BLOCK)
    summaries = scales.new_empty((num_rows, 2, num_blocks))
    candidates = scales.new_empty((2, num_rows, NUM_TOP_TOKENS), dtype=torch.int32)
    summarize_kernel[num_rows, triton.cdiv(num_blocks, BLOCKS_PER_PROGRAM)](
        summaries, logits, scales, vocab_size, num_blocks
    )
    ids = candidates[0]
    probs = candidates[1].view(torch.float32)
    padded_num_blocks = triton.next_power_of_2(max(num_blocks, NUM_TOP_TOKENS))
    choose_kernel[(num_rows,)](
        ids, probs, summaries, logits, scales, vocab_size, num_blocks, padded_num_blocks
    )
    return candidates
