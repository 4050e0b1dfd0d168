"""Triton kernels for the layers that keep their inputs or a state, and for copying pages."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from starsd_vllm.models.batch import PAGE_SIZE
from starsd_vllm.models.delta_rule import UNIT_EPS
from starsd_vllm.models.inputs import SPAN_FIELDS, Inputs
from starsd_vllm.models.kernels.rowwise import COLUMNS, activate
from starsd_vllm.models.ops import Convolution, DeltaRule

_PAGE, _SPAN_FIELDS, _UNIT_EPS = map(tl.constexpr, (PAGE_SIZE, SPAN_FIELDS, UNIT_EPS))
_PAGE_BITS = tl.constexpr(PAGE_SIZE.bit_length() - 1)


@triton.jit(do_not_specialize=["num_copies"])
def copy_kernel(
    pages: tl.tensor,
    copies: tl.tensor,
    num_copies: int,
    depth_stride: tl.int64,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    copy, d = copies + tl.program_id(0), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    own = pages + tl.program_id(1).to(tl.int64) * depth_stride + d
    x = tl.load(own + tl.load(copy) * SIZE, d < SIZE)
    tl.store(own + tl.load(copy + num_copies) * SIZE, x, d < SIZE)


def copy_pages(tensor: Tensor, copies: Tensor) -> None:
    """In place. torch would gather them first, which for carries takes gigabytes."""
    count, size = copies.shape[1], tensor.stride(1)
    block = min(4 * COLUMNS, triton.next_power_of_2(size))
    grid = count, len(tensor), triton.cdiv(size, block)
    copy_kernel[grid](tensor, copies.contiguous(), count, tensor.stride(0), size, block)


@triton.jit
def store_kernel(
    log: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    log_stride: tl.int64,
    row_stride: tl.int64,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, d = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + token).to(tl.int64)
    if slot >= 0:
        x = tl.load(rows + token * row_stride + d, d < WIDTH)
        tl.store(log + slot * log_stride + d, x, d < WIDTH)


def store(x: Tensor, log: Tensor, inputs: Inputs) -> None:
    """Write each token's row to the first columns of its slot."""
    count, width = x.shape
    store_kernel[count, triton.cdiv(width, COLUMNS)](
        log, x, inputs.recent_slots, log.stride(0), x.stride(0), width, COLUMNS
    )


@triton.jit(do_not_specialize=["slots_stride"])
def convolve_kernel(
    output: tl.tensor,
    log: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    recent_slots: tl.tensor,
    slots_stride: tl.int64,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, d = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    if bias is not None:
        total += tl.load(bias + d, d < WIDTH, 0.0).to(tl.float32)
    for tap in tl.static_range(TAPS):
        slot = tl.load(recent_slots + tap * slots_stride + token).to(tl.int64)
        x = tl.load(log + slot * WIDTH + d, (d < WIDTH) & (slot >= 0), 0.0).to(tl.float32)
        total += x * tl.load(weight + tap * WIDTH + d, d < WIDTH, 0.0).to(tl.float32)
    tl.store(output + token * WIDTH + d, activate(total, ACTIVATION), d < WIDTH)


def convolve(log: Tensor, inputs: Inputs, layer: Convolution) -> Tensor:
    count, (taps, width), slots = len(inputs.token_ids), layer.weight.shape, inputs.recent_slots
    output = log.new_empty((count, width))
    convolve_kernel[count, triton.cdiv(width, COLUMNS)](
        *(output, log, layer.weight, layer.bias, slots, slots.stride(0)),
        *(width, taps, layer.activation, COLUMNS),
    )
    return output


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + _UNIT_EPS)


@triton.jit
def _inverse(overlaps: tl.tensor) -> tl.tensor:
    """Invert the identity plus what is below the diagonal, in blocks that double in size.

    A series of powers would be as short, and loses all precision when a token repeats.
    """
    i, j = tl.arange(0, _PAGE)[:, None], tl.arange(0, _PAGE)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i % 2 == 1) & (j == i - 1), -overlaps, 0.0))
    for bits in tl.static_range(1, _PAGE_BITS):
        joins = ((i >> bits) % 2 == 1) & (j >> bits == (i >> bits) - 1)
        half = tl.dot(inverse, tl.where(joins, overlaps, 0.0), input_precision="ieee")
        inverse -= tl.dot(half, inverse, input_precision="ieee")
    return inverse


@triton.jit
def delta_rule_kernel(
    output: tl.tensor,  # [tokens, heads, value_dim]
    query: tl.tensor,
    log: tl.tensor,  # [slots, keys + values + gates]
    states: tl.tensor,  # [carries, heads, key_dim, value_dim]
    rates: tl.tensor,
    biases: tl.tensor,
    carry_table: tl.tensor,
    spans: tl.tensor,
    query_stride: tl.int64,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One program takes some columns of a head's state through a span, a page at a time."""
    span, head = spans + tl.program_id(2) * _SPAN_FIELDS, tl.program_id(1)
    length = tl.load(span + 2)
    if length == 0:
        return
    first_token, start, carries = tl.load(span), tl.load(span + 1), carry_table + tl.load(span + 3)
    end, first_page = start + length, tl.maximum(start - 1, 0) // _PAGE
    t, dk = tl.arange(0, _PAGE), tl.arange(0, BLOCK_K)
    dv = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    in_key, in_value = dk[None, :] < KEY_DIM, dv[None, :] < VALUE_DIM
    in_state = (dk[:, None] < KEY_DIM) & in_value
    own_state = states + (head * KEY_DIM + dk[:, None]) * VALUE_DIM + dv[None, :]
    carry = tl.load(carries + first_page).to(tl.int64)
    state = tl.load(own_state + carry * (HEADS * KEY_DIM * VALUE_DIM), in_state & (start > 0), 0.0)
    key_columns = head // (HEADS // KEY_HEADS) * KEY_DIM + dk[None, :]
    value_columns = head * VALUE_DIM + dv[None, :]
    first_gate: tl.constexpr = KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    rate, bias = tl.load(rates + head), tl.load(biases + head)

    for page in range(first_page, tl.cdiv(end, _PAGE)):
        carry, index = tl.load(carries + page).to(tl.int64), t + page * _PAGE
        if start <= page * _PAGE:
            tl.store(own_state + carry * (HEADS * KEY_DIM * VALUE_DIM), state, in_state)
        rows, exists = log + (carry * _PAGE + t) * (first_gate + 2 * HEADS), index < end
        keys = _unit(tl.load(rows[:, None] + key_columns, exists[:, None] & in_key, 0.0))
        at = rows[:, None] + KEY_HEADS * KEY_DIM + value_columns
        values = tl.load(at, exists[:, None] & in_value, 0.0).to(tl.float32)
        betas = tl.sigmoid(tl.load(rows + first_gate + head, exists, 0.0).to(tl.float32))[:, None]
        fading = tl.load(rows + first_gate + HEADS + head, exists, 0.0).to(tl.float32) + bias
        fading = -rate * (tl.maximum(fading, 0.0) + tl.log(1 + tl.exp(-tl.abs(fading))))
        faded = tl.cumsum(fading, 0)[:, None]
        decays = tl.exp(tl.minimum(faded - tl.trans(faded), 0.0))
        decays = tl.where(t[:, None] >= t[None, :], decays, 0.0)

        overlaps = betas * decays * tl.dot(keys, tl.trans(keys), input_precision=PRECISION)
        known = tl.exp(faded) * tl.dot(keys, state, input_precision=PRECISION)
        updates = tl.dot(_inverse(overlaps), betas * (values - known), input_precision="ieee")
        token, is_new = (first_token + index - start)[:, None], (exists & (index >= start))[:, None]
        queries = _unit(tl.load(query + token * query_stride + key_columns, is_new & in_key, 0.0))
        scores = decays * tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
        mixed = tl.exp(faded) * tl.dot(queries, state, input_precision=PRECISION)
        mixed = (mixed + tl.dot(scores, updates, input_precision=PRECISION)) * KEY_DIM**-0.5
        tl.store(output + token * (HEADS * VALUE_DIM) + value_columns, mixed, is_new & in_value)
        if end > (page + 1) * _PAGE:
            whole = tl.sum(fading)
            faded_keys = tl.trans(keys * tl.exp(whole - faded))
            state = state * tl.exp(whole) + tl.dot(faded_keys, updates, input_precision=PRECISION)


def delta_rule(
    query: Tensor, log: Tensor, states: Tensor, inputs: Inputs, layer: DeltaRule
) -> Tensor:
    """As in `models.delta_rule`. `log` has this pass's tokens already."""
    _, num_heads, key_dim, value_dim = states.shape
    output = query.new_empty((len(query), num_heads, value_dim))
    block_k = max(16, triton.next_power_of_2(key_dim))
    block_v = min(64, max(16, triton.next_power_of_2(value_dim)))
    delta_rule_kernel[triton.cdiv(value_dim, block_v), num_heads, len(inputs.spans)](
        *(output, query, log, states, layer.rates, layer.biases, inputs.tables, inputs.spans),
        *(query.stride(0), num_heads, layer.num_key_heads, key_dim, value_dim, block_k, block_v),
        "ieee" if query.dtype == torch.float32 else "tf32",
        num_warps=8,  # with fewer, it runs out of registers
        num_stages=1,
    )
    return output
