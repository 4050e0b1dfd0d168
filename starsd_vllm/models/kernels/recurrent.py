"""Triton kernels for the layers that keep their latest inputs in a ring, and perhaps a state."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from starsd_vllm.models.batch import RECENT_CELLS, STATE_INTERVAL, STATES_PER_SLOT
from starsd_vllm.models.delta_rule import UNIT_EPS
from starsd_vllm.models.inputs import Inputs, Row
from starsd_vllm.models.kernels.rowwise import COLUMNS, activate
from starsd_vllm.models.ops import Convolution, DeltaRule

# A graph must allow for a span for every token. Programs that only start and stop would take a
# GPU's time too, so spans beyond this many wait for an earlier program.
MAX_PROGRAMS = 128
_CHUNK = tl.constexpr(STATE_INTERVAL)
_CHUNK_BITS = tl.constexpr(STATE_INTERVAL.bit_length() - 1)
_RECENT_CELLS = tl.constexpr(RECENT_CELLS)
_STATES_PER_SLOT = tl.constexpr(STATES_PER_SLOT)
_UNIT_EPS = tl.constexpr(UNIT_EPS)


@triton.jit
def store_kernel(
    log: tl.tensor,  # [rings * RECENT_CELLS, at least WIDTH]
    rows: tl.tensor,  # [tokens, WIDTH]
    cells: tl.tensor,  # [tokens]
    log_stride: tl.int64,
    row_stride: tl.int64,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    d = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    cell = tl.load(cells + token).to(tl.int64)
    if cell >= 0:
        x = tl.load(rows + token * row_stride + d, d < WIDTH)
        tl.store(log + cell * log_stride + d, x, d < WIDTH)


def store(x: Tensor, log: Tensor, inputs: Inputs) -> None:
    """Write each token's row to the first columns of its cell in the rings."""
    count, width = x.shape
    store_kernel[count, triton.cdiv(width, COLUMNS)](
        log, x, inputs.recent_cells, log.stride(0), x.stride(0), width, COLUMNS
    )


@triton.jit(do_not_specialize=["cells_stride"])
def convolve_kernel(
    output: tl.tensor,  # [tokens, WIDTH]
    log: tl.tensor,  # [rings * RECENT_CELLS, WIDTH]
    weight: tl.tensor,  # [TAPS, WIDTH]
    bias: tl.tensor,  # [WIDTH], or None
    recent_cells: tl.tensor,  # [at least TAPS, tokens]
    cells_stride: tl.int64,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    d = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    if bias is not None:
        total += tl.load(bias + d, d < WIDTH, 0.0).to(tl.float32)
    for tap in tl.static_range(TAPS):
        cell = tl.load(recent_cells + tap * cells_stride + token).to(tl.int64)
        x = tl.load(log + cell * WIDTH + d, (d < WIDTH) & (cell >= 0), 0.0).to(tl.float32)
        total += x * tl.load(weight + tap * WIDTH + d, d < WIDTH, 0.0).to(tl.float32)
    tl.store(output + token * WIDTH + d, activate(total, ACTIVATION), d < WIDTH)


def convolve(log: Tensor, inputs: Inputs, layer: Convolution) -> Tensor:
    taps, width = layer.weight.shape
    output = log.new_empty((inputs.num_tokens, width))
    convolve_kernel[inputs.num_tokens, triton.cdiv(width, COLUMNS)](
        output,
        log,
        layer.weight,
        layer.bias,
        inputs.recent_cells,
        inputs.recent_cells.stride(0),
        WIDTH=width,
        TAPS=taps,
        ACTIVATION=layer.activation,
        BLOCK=COLUMNS,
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
    i = tl.arange(0, _CHUNK)[:, None]
    j = tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i % 2 == 1) & (j == i - 1), -overlaps, 0.0))
    for bits in tl.static_range(1, _CHUNK_BITS):
        joins = ((i >> bits) % 2 == 1) & (j >> bits == (i >> bits) - 1)
        half = tl.dot(inverse, tl.where(joins, overlaps, 0.0), input_precision="ieee")
        inverse -= tl.dot(half, inverse, input_precision="ieee")
    return inverse


@triton.jit
def delta_rule_kernel(
    output: tl.tensor,  # [tokens, heads, value_dim]
    query: tl.tensor,  # [tokens, key_heads * key_dim]
    log: tl.tensor,  # [rings * RECENT_CELLS, keys + values + gates]
    states: tl.tensor,  # [rings, STATES_PER_SLOT, heads, key_dim, value_dim]
    rates: tl.tensor,  # [heads]
    biases: tl.tensor,  # [heads]
    indices: tl.tensor,  # [tokens]
    forks: tl.tensor,  # [tokens]
    shifts: tl.tensor,  # [tokens]
    spans: tl.tensor,  # [1 + spans + 1]
    slots: tl.tensor,  # [spans]
    sides: tl.tensor,  # [spans]
    loaded_at: tl.tensor,  # [spans]
    saved_at: tl.tensor,  # [spans]
    query_stride: tl.int64,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One program takes some columns of a head's state through a span's text, chunk by chunk."""
    head = tl.program_id(1)
    t = tl.arange(0, _CHUNK)
    dk = tl.arange(0, BLOCK_K)
    dv = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    in_key = dk[None, :] < KEY_DIM
    in_value = dv[None, :] < VALUE_DIM
    in_state = (dk[:, None] < KEY_DIM) & in_value
    own_state = (head * KEY_DIM + dk[:, None]) * VALUE_DIM + dv[None, :]
    key_columns = head // (HEADS // KEY_HEADS) * KEY_DIM + dk[None, :]
    value_columns = head * VALUE_DIM + dv[None, :]
    first_gate: tl.constexpr = KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    state_size: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    rate = tl.load(rates + head)
    bias = tl.load(biases + head)

    for span in range(tl.program_id(2), tl.load(spans), tl.num_programs(2)):
        first_token = tl.load(spans + 1 + span)
        start = tl.load(indices + first_token)
        end = start + tl.load(spans + 2 + span) - first_token
        fork = tl.load(forks + first_token)
        shift = tl.load(shifts + first_token)
        slot = tl.load(slots + span).to(tl.int64)
        side = tl.load(sides + span)
        loaded_len = tl.load(loaded_at + span)
        saved_len = tl.load(saved_at + span)
        ring = log + slot * (_RECENT_CELLS * (first_gate + 2 * HEADS))
        loaded = states + (slot * _STATES_PER_SLOT + side) * state_size
        saved = states + (slot * _STATES_PER_SLOT + 1 - side) * state_size
        state = tl.load(loaded + own_state, in_state & (loaded_len > 0), 0.0)

        for chunk_start in range(loaded_len, end, _CHUNK):
            index = chunk_start + t
            exists = index < end
            cell = tl.where(index < fork, index, index + shift) % _RECENT_CELLS
            rows = ring + cell * (first_gate + 2 * HEADS)
            keys = _unit(tl.load(rows[:, None] + key_columns, exists[:, None] & in_key, 0.0))
            at = rows[:, None] + KEY_HEADS * KEY_DIM + value_columns
            values = tl.load(at, exists[:, None] & in_value, 0.0).to(tl.float32)
            writing = tl.load(rows + first_gate + head, exists, 0.0).to(tl.float32)
            betas = tl.sigmoid(writing)[:, None]
            fading = tl.load(rows + first_gate + HEADS + head, exists, 0.0).to(tl.float32) + bias
            fading = -rate * (tl.maximum(fading, 0.0) + tl.log(1 + tl.exp(-tl.abs(fading))))
            faded = tl.cumsum(fading, 0)[:, None]
            decays = tl.exp(tl.minimum(faded - tl.trans(faded), 0.0))
            decays = tl.where(t[:, None] >= t[None, :], decays, 0.0)

            overlaps = betas * decays * tl.dot(keys, tl.trans(keys), input_precision=PRECISION)
            known = tl.exp(faded) * tl.dot(keys, state, input_precision=PRECISION)
            updates = tl.dot(_inverse(overlaps), betas * (values - known), input_precision="ieee")
            chunk_end = chunk_start + _CHUNK
            if chunk_end > start:
                token = (first_token + index - start)[:, None]
                is_new = (exists & (index >= start))[:, None]
                queries = tl.load(query + token * query_stride + key_columns, is_new & in_key, 0.0)
                queries = _unit(queries)
                scores = decays * tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
                mixed = tl.exp(faded) * tl.dot(queries, state, input_precision=PRECISION)
                mixed = (mixed + tl.dot(scores, updates, input_precision=PRECISION)) * KEY_DIM**-0.5
                own_output = output + token * (HEADS * VALUE_DIM) + value_columns
                tl.store(own_output, mixed, is_new & in_value)
            if (chunk_end < end) | (chunk_end == saved_len):
                whole = tl.sum(fading)
                faded_keys = tl.trans(keys * tl.exp(whole - faded))
                written = tl.dot(faded_keys, updates, input_precision=PRECISION)
                state = state * tl.exp(whole) + written
                if chunk_end == saved_len:
                    tl.store(saved + own_state, state, in_state)


def delta_rule(
    query: Tensor, log: Tensor, states: Tensor, inputs: Inputs, layer: DeltaRule
) -> Tensor:
    """As in `models.delta_rule`. `log` has this pass's tokens already."""
    num_heads, key_dim, value_dim = states.shape[2:]
    output = query.new_empty((len(query), num_heads, value_dim))
    block_v = min(64, max(16, triton.next_power_of_2(value_dim)))
    delta_rule_kernel[triton.cdiv(value_dim, block_v), num_heads, min(len(query), MAX_PROGRAMS)](
        output,
        query,
        log,
        states,
        layer.rates,
        layer.biases,
        inputs[Row.INDICES],
        inputs[Row.FORKS],
        inputs[Row.SHIFTS],
        inputs[Row.SPANS],
        inputs[Row.SLOTS],
        inputs[Row.SIDES],
        inputs[Row.LOADED_AT],
        inputs[Row.SAVED_AT],
        query.stride(0),
        HEADS=num_heads,
        KEY_HEADS=layer.num_key_heads,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        BLOCK_K=max(16, triton.next_power_of_2(key_dim)),
        BLOCK_V=block_v,
        PRECISION="ieee" if query.dtype == torch.float32 else "tf32",
        num_warps=8,  # with fewer, it runs out of registers
        num_stages=1,
    )
    return output
