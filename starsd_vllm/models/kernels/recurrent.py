"""Triton kernels for convolutions and for the gated delta rule.

These layers hold each slot's latest inputs in a ring, as `models/batch.py` describes. A layer first
writes the pass's inputs to the rings with `store`, and its kernel then reads both those and the
earlier ones from there. `models/delta_rule.py` explains the delta rule and its chunks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from starsd_vllm.models.batch import CELLS_PER_RING, STATE_INTERVAL, STATES_PER_SLOT
from starsd_vllm.models.delta_rule import L2_NORM_EPS
from starsd_vllm.models.inputs import Inputs, Row
from starsd_vllm.models.kernels.rowwise import COLUMNS_PER_PROGRAM, activate
from starsd_vllm.models.ops import Convolution, DeltaRule

# A CUDA graph must allow for one span per token, but even programs that find no span take a GPU's
# time. So the delta rule's grid has at most this many programs for the spans, which loop over them.
MAX_PROGRAMS = 128
_CHUNK = tl.constexpr(STATE_INTERVAL)
_LOG2_CHUNK = tl.constexpr(STATE_INTERVAL.bit_length() - 1)
_CELLS_PER_RING = tl.constexpr(CELLS_PER_RING)
_STATES_PER_SLOT = tl.constexpr(STATES_PER_SLOT)
_L2_NORM_EPS = tl.constexpr(L2_NORM_EPS)


@triton.jit
def store_kernel(
    rings: tl.tensor,  # out: [num_rings * CELLS_PER_RING, at least WIDTH]
    rows: tl.tensor,  # [num_tokens, WIDTH], with rows that are `row_stride` apart
    cells: tl.tensor,  # [num_tokens]: each token's entry in `rings`, and -1 for padding
    rings_stride: tl.int64,
    row_stride: tl.int64,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program copies BLOCK columns of one token's row to its entry in the rings."""
    token = tl.program_id(0).to(tl.int64)
    d = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    cell = tl.load(cells + token).to(tl.int64)
    if cell >= 0:
        x = tl.load(rows + token * row_stride + d, d < WIDTH)
        tl.store(rings + cell * rings_stride + d, x, d < WIDTH)


def store(x: Tensor, rings: Tensor, inputs: Inputs) -> None:
    """Write each token's row to the first columns of its entry in the rings."""
    num_tokens, width = x.shape
    store_kernel[num_tokens, triton.cdiv(width, COLUMNS_PER_PROGRAM)](
        rings, x, inputs.ring_cells, rings.stride(0), x.stride(0), width, COLUMNS_PER_PROGRAM
    )


@triton.jit(do_not_specialize=["cells_stride"])
def convolve_kernel(
    output: tl.tensor,  # [num_tokens, WIDTH]
    rings: tl.tensor,  # [num_rings * CELLS_PER_RING, WIDTH]
    weight: tl.tensor,  # [TAPS, WIDTH]
    bias: tl.tensor,  # [WIDTH], or None
    # [at least TAPS, num_tokens]: in row n, the entry in `rings` of the token that is n before each
    # token, or -1 if there is none
    ring_cells: tl.tensor,
    cells_stride: tl.int64,  # from one row of `ring_cells` to the next
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program computes BLOCK channels of one token's convolution, and its activation."""
    token = tl.program_id(0).to(tl.int64)
    d = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    if bias is not None:
        total += tl.load(bias + d, d < WIDTH, 0.0).to(tl.float32)
    for tap in tl.static_range(TAPS):
        cell = tl.load(ring_cells + tap * cells_stride + token).to(tl.int64)
        x = tl.load(rings + cell * WIDTH + d, (d < WIDTH) & (cell >= 0), 0.0).to(tl.float32)
        total += x * tl.load(weight + tap * WIDTH + d, d < WIDTH, 0.0).to(tl.float32)
    tl.store(output + token * WIDTH + d, activate(total, ACTIVATION), d < WIDTH)


def convolve(rings: Tensor, inputs: Inputs, layer: Convolution) -> Tensor:
    """Return [num_tokens, width]. The rings must have this pass's tokens already."""
    taps, width = layer.weight.shape
    output = rings.new_empty((inputs.num_tokens, width))
    convolve_kernel[inputs.num_tokens, triton.cdiv(width, COLUMNS_PER_PROGRAM)](
        output,
        rings,
        layer.weight,
        layer.bias,
        inputs.ring_cells,
        inputs.ring_cells.stride(0),
        WIDTH=width,
        TAPS=taps,
        ACTIVATION=layer.activation,
        BLOCK=COLUMNS_PER_PROGRAM,
    )
    return output


@triton.jit
def _l2_norm(x: tl.tensor) -> tl.tensor:
    """Scale each row to length 1, in float32."""
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + _L2_NORM_EPS)


@triton.jit
def _inverse(overlaps: tl.tensor) -> tl.tensor:
    """Invert I + L, where L is the part of `overlaps` below the diagonal. Both are square.

    The inverse is built from blocks on the diagonal, which start at size 2 and double. If A and B
    are the inverses of two adjacent blocks, and C is the part of L that joins them, the inverse of
    the larger block has -B @ C @ A in C's corner. A series of powers of L would be as short, but
    loses all precision when a token repeats.
    """
    i = tl.arange(0, _CHUNK)[:, None]
    j = tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i % 2 == 1) & (j == i - 1), -overlaps, 0.0))
    for bits in tl.static_range(1, _LOG2_CHUNK):
        # The blocks have size 2**bits. C has an odd block's rows and the previous block's columns.
        joins = ((i >> bits) % 2 == 1) & (j >> bits == (i >> bits) - 1)
        half = tl.dot(inverse, tl.where(joins, overlaps, 0.0), input_precision="ieee")
        inverse -= tl.dot(half, inverse, input_precision="ieee")
    return inverse


@triton.jit
def delta_rule_kernel(
    output: tl.tensor,  # [num_tokens, HEADS, VALUE_DIM]
    query: tl.tensor,  # [num_tokens, KEY_HEADS * KEY_DIM], with rows that are `query_stride` apart
    # [num_rings * CELLS_PER_RING, width]. An entry has KEY_HEADS * KEY_DIM for the keys,
    # HEADS * VALUE_DIM for the values, HEADS write gates, and HEADS decay gates.
    rings: tl.tensor,
    states: tl.tensor,  # [num_rings, STATES_PER_SLOT, HEADS, KEY_DIM, VALUE_DIM]
    rates: tl.tensor,  # [HEADS]: see `DeltaRule`
    biases: tl.tensor,  # [HEADS]
    indices: tl.tensor,  # [num_tokens]: each token's index in its text
    forks: tl.tensor,  # [num_tokens]: the fork of its text
    shifts: tl.tensor,  # [num_tokens]: the shift of its text
    spans: tl.tensor,  # [1 + num_spans + 1]: their number, each one's first token, and the end
    slots: tl.tensor,  # [num_spans]: each span's slot, which is also the number of its ring
    sides: tl.tensor,  # [num_spans]: which of the slot's states the span starts from
    loaded_at: tl.tensor,  # [num_spans]: how many tokens that state includes
    saved_at: tl.tensor,  # [num_spans]: after how many tokens to save a state to the other side
    query_stride: tl.int64,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,  # at least KEY_DIM
    BLOCK_V: tl.constexpr,
    PRECISION: tl.constexpr,  # of the matrix products, except those that solve for the updates
) -> None:
    """Program (v, h, s) advances block v of the columns of head h's state through span s's text.

    It goes chunk by chunk from the loaded state, and writes the outputs of the span's tokens. If
    there are more spans than programs, it goes on with every num_programs(2)th span.
    """
    head = tl.program_id(1)
    t = tl.arange(0, _CHUNK)
    dk = tl.arange(0, BLOCK_K)
    dv = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    in_key = dk[None, :] < KEY_DIM
    in_value = dv[None, :] < VALUE_DIM
    in_state = (dk[:, None] < KEY_DIM) & in_value
    state_offsets = (head * KEY_DIM + dk[:, None]) * VALUE_DIM + dv[None, :]
    key_columns = head // (HEADS // KEY_HEADS) * KEY_DIM + dk[None, :]
    value_columns = head * VALUE_DIM + dv[None, :]
    gates_start: tl.constexpr = KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    state_size: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    rate = tl.load(rates + head)
    bias = tl.load(biases + head)

    for span in range(tl.program_id(2), tl.load(spans), tl.num_programs(2)):
        first_token = tl.load(spans + 1 + span)
        # The span has its text's tokens from `start` to `end`.
        start = tl.load(indices + first_token)
        end = start + tl.load(spans + 2 + span) - first_token
        fork = tl.load(forks + first_token)
        shift = tl.load(shifts + first_token)
        slot = tl.load(slots + span).to(tl.int64)
        side = tl.load(sides + span)
        loaded_len = tl.load(loaded_at + span)
        saved_len = tl.load(saved_at + span)
        ring = rings + slot * (_CELLS_PER_RING * (gates_start + 2 * HEADS))
        loaded = states + (slot * _STATES_PER_SLOT + side) * state_size
        saved = states + (slot * _STATES_PER_SLOT + 1 - side) * state_size
        state = tl.load(loaded + state_offsets, in_state & (loaded_len > 0), 0.0)

        for chunk_start in range(loaded_len, end, _CHUNK):
            index = chunk_start + t
            exists = index < end
            cell = tl.where(index < fork, index, index + shift) % _CELLS_PER_RING
            rows = ring + cell * (gates_start + 2 * HEADS)
            keys = _l2_norm(tl.load(rows[:, None] + key_columns, exists[:, None] & in_key, 0.0))
            value_pointers = rows[:, None] + KEY_HEADS * KEY_DIM + value_columns
            values = tl.load(value_pointers, exists[:, None] & in_value, 0.0).to(tl.float32)
            write_gates = tl.load(rows + gates_start + head, exists, 0.0).to(tl.float32)
            betas = tl.sigmoid(write_gates)[:, None]
            # g is the logarithm of each token's decay: -rate * softplus(decay gate + bias).
            g = tl.load(rows + gates_start + HEADS + head, exists, 0.0).to(tl.float32) + bias
            g = -rate * (tl.maximum(g, 0.0) + tl.log(1 + tl.exp(-tl.abs(g))))
            log_decays = tl.cumsum(g, 0)[:, None]
            # [_CHUNK, _CHUNK]: the decay from token j to token i, and 0 where j comes after i
            decays = tl.exp(tl.minimum(log_decays - tl.trans(log_decays), 0.0))
            decays = tl.where(t[:, None] >= t[None, :], decays, 0.0)

            overlaps = betas * decays * tl.dot(keys, tl.trans(keys), input_precision=PRECISION)
            recalled = tl.exp(log_decays) * tl.dot(keys, state, input_precision=PRECISION)
            updates = tl.dot(
                _inverse(overlaps), betas * (values - recalled), input_precision="ieee"
            )
            chunk_end = chunk_start + _CHUNK
            # Read: write the outputs, if the chunk has some of the span's own tokens.
            if chunk_end > start:
                token = (first_token + index - start)[:, None]
                is_new = (exists & (index >= start))[:, None]
                queries = tl.load(query + token * query_stride + key_columns, is_new & in_key, 0.0)
                queries = _l2_norm(queries)
                scores = decays * tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
                out = tl.exp(log_decays) * tl.dot(queries, state, input_precision=PRECISION)
                out = (out + tl.dot(scores, updates, input_precision=PRECISION)) * KEY_DIM**-0.5
                output_pointers = output + token * (HEADS * VALUE_DIM) + value_columns
                tl.store(output_pointers, out, is_new & in_value)
            # Fold: compute the state after the chunk, if a later chunk needs it or it is saved.
            if (chunk_end < end) | (chunk_end == saved_len):
                chunk_log_decay = tl.sum(g)
                decayed_keys = tl.trans(keys * tl.exp(chunk_log_decay - log_decays))
                written = tl.dot(decayed_keys, updates, input_precision=PRECISION)
                state = state * tl.exp(chunk_log_decay) + written
                if chunk_end == saved_len:
                    tl.store(saved + state_offsets, state, in_state)


def delta_rule(
    query: Tensor, rings: Tensor, states: Tensor, inputs: Inputs, layer: DeltaRule
) -> Tensor:
    """The Triton form of `DeltaPass.run`. The rings must have this pass's tokens already."""
    num_heads, key_dim, value_dim = states.shape[2:]
    output = query.new_empty((len(query), num_heads, value_dim))
    block_v = min(64, max(16, triton.next_power_of_2(value_dim)))
    delta_rule_kernel[triton.cdiv(value_dim, block_v), num_heads, min(len(query), MAX_PROGRAMS)](
        output,
        query,
        rings,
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
        num_warps=8,  # With fewer warps, the kernel runs out of registers.
        num_stages=1,
    )
    return output
