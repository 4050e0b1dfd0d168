"""The kernels of verification by equality, which replace vLLM's `rejection_sample`.

Each position of a draft is sampled by vLLM's own function, exactly as plain decoding would sample
it, and the draft is accepted for as long as it has those tokens. A request with n draft tokens has
n + 1 rows of logits. A row's *offset* counts from the request's first row, so the row at offset i
decides draft token i, and the last row gives the bonus token.

Computing the noise of a whole vocabulary costs more than reading its logits, and the rows after a
rejection are not needed. So each program of `sample_kernel` searches one block of the vocabulary
in one row. A program that finds a better token than the draft's records its offset, and the
programs of later offsets then return at once. A GPU starts programs roughly in order, so in a large
batch most of them see the record. The result does not depend on which of them do, since a row is
skipped only if an earlier one is certain to be rejected. `accept_kernel` then combines the blocks.
"""

# Triton reads annotations as it compiles, so this file must not postpone their evaluation.
import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax

BLOCK = 4096  # The number of the vocabulary's tokens that one program searches.
NUM_WARPS = 8


def verify_by_equality(
    logits: Tensor,  # [rows, vocabulary], after the penalties, the temperature and top-p
    draft_logits: Any,  # Unused, since only a ratio test needs the draft's logits.
    inputs: Tensor,  # [rows]: each request's last committed token, and then its draft
    first_rows: Tensor,  # [requests + 1]: each request's first row, and then the number of rows
    positions: Tensor,  # [rows]: each input's position in its history
    slots: Tensor,  # [requests], unused
    row_slots: Tensor,  # [rows]: the slot of each row's request
    row_offsets: Tensor,  # [rows], unused
    temperatures: Tensor,  # [slots]
    seeds: Tensor,  # [slots]
    k: int,
    *unused: Any,
    use_fp64: bool = False,
    **also_unused: Any,
) -> tuple[Tensor, Tensor]:
    """Return the tokens to commit, as [requests, k + 1], and how many of them each request has.

    The parameters are those of `rejection_sample`, in its order.
    """
    num_requests = len(first_rows) - 1
    num_rows, vocab_size = logits.shape
    num_blocks = triton.cdiv(vocab_size, BLOCK)
    score_dtype = torch.float64 if use_fp64 else torch.float32
    best_scores = logits.new_empty((num_rows, num_blocks), dtype=score_dtype)
    best_tokens = logits.new_empty((num_rows, num_blocks), dtype=torch.int32)
    last_needed = logits.new_full((num_requests,), k, dtype=torch.int32)
    sample_kernel[(num_blocks, num_requests, k + 1)](
        logits,
        logits.stride(0),
        inputs,
        first_rows,
        positions,
        row_slots,
        temperatures,
        seeds,
        best_scores,
        best_tokens,
        last_needed,
        VOCAB_SIZE=vocab_size,
        BLOCK=BLOCK,
        USE_FP64=use_fp64,
        num_warps=NUM_WARPS,
    )

    sampled = logits.new_empty((num_requests, k + 1), dtype=torch.int64)
    num_sampled = logits.new_empty(num_requests, dtype=torch.int32)
    accept_kernel[(num_requests,)](
        inputs,
        first_rows,
        best_scores,
        best_tokens,
        last_needed,
        sampled,
        num_sampled,
        K=k,
        NUM_BLOCKS=num_blocks,
        PADDED_OFFSETS=triton.next_power_of_2(k + 1),
        PADDED_BLOCKS=triton.next_power_of_2(num_blocks),
    )
    return sampled, num_sampled


# vLLM passes slices of these four tensors, so they may begin at any address.
@triton.jit(do_not_specialize_on_alignment=["inputs", "first_rows", "positions", "row_slots"])
def sample_kernel(
    logits: tl.tensor,  # [rows, vocabulary]
    stride: tl.tensor,  # The distance between two rows of `logits`.
    inputs: tl.tensor,  # [rows]. This and the next five are as in `verify_by_equality`.
    first_rows: tl.tensor,  # [requests + 1]
    positions: tl.tensor,  # [rows]
    row_slots: tl.tensor,  # [rows]
    temperatures: tl.tensor,  # [slots]
    seeds: tl.tensor,  # [slots]
    best_scores: tl.tensor,  # out: [rows, blocks]: each block's highest logit plus noise
    best_tokens: tl.tensor,  # out: [rows, blocks]: the token that has that score
    last_needed: tl.tensor,  # in and out: [requests]: the lowest offset known to be rejected, or k
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_FP64: tl.constexpr,
) -> None:
    """One program finds the best token in one block of the vocabulary, in one row of a request."""
    block = tl.program_id(0)
    request = tl.program_id(1)
    offset = tl.program_id(2)
    row = tl.load(first_rows + request).to(tl.int64) + offset
    end = tl.load(first_rows + request + 1)
    # With a plain load, this program's threads could see different values and branch apart.
    limit = tl.atomic_add(last_needed + request, 0, sem="relaxed")
    if (row < end) & (offset <= limit):
        slot = tl.load(row_slots + row)
        temperature = tl.load(temperatures + slot, slot >= 0, other=0).to(tl.float32)
        seed = tl.load(seeds + slot, slot >= 0, other=0)
        position = tl.load(positions + row)
        row_logits = logits + row * stride

        tokens = block * BLOCK + tl.arange(0, BLOCK)
        score, index = _best_of(
            row_logits, tokens, seed, position, temperature, VOCAB_SIZE, USE_FP64
        )
        token = tl.minimum(block * BLOCK + index, VOCAB_SIZE - 1)
        tl.store(best_scores + row * tl.num_programs(0) + block, score)
        tl.store(best_tokens + row * tl.num_programs(0) + block, token)

        # If this block has a better token than the drafted one, the draft is rejected here.
        drafted = tl.load(inputs + row + 1, row + 1 < end, other=-1)
        drafted_only = drafted + tl.arange(0, 1)
        to_beat, _ = _best_of(
            row_logits, drafted_only, seed, position, temperature, VOCAB_SIZE, USE_FP64
        )
        if (score > to_beat) & (token != drafted):
            tl.atomic_min(last_needed + request, offset, sem="relaxed")


@triton.jit
def _best_of(
    logits: tl.tensor,  # [vocabulary]: one row
    tokens: tl.tensor,  # The token ids to compare. Those outside the vocabulary are masked.
    seed: tl.tensor,
    position: tl.tensor,
    temperature: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    USE_FP64: tl.constexpr,
) -> Any:
    """Return the highest logit plus noise among these tokens, and its index among them."""
    exists = (tokens >= 0) & (tokens < VOCAB_SIZE)
    values = tl.load(logits + tokens, exists, other=-math.inf).to(tl.float32)
    return gumbel_noised_argmax(
        values,
        tokens,
        exists,
        seed,
        position,
        temperature,
        IS_DRAFTING=False,
        USE_FP64=USE_FP64,
        APPLY_TEMPERATURE=False,
    )


@triton.jit(do_not_specialize_on_alignment=["inputs", "first_rows"])
def accept_kernel(
    inputs: tl.tensor,  # [rows]. This and the next four are as in `sample_kernel`.
    first_rows: tl.tensor,  # [requests + 1]
    best_scores: tl.tensor,  # [rows, blocks]
    best_tokens: tl.tensor,  # [rows, blocks]
    last_needed: tl.tensor,  # [requests]
    sampled: tl.tensor,  # out: [requests, K + 1]: the sampled tokens
    num_sampled: tl.tensor,  # out: [requests]: how many of those are committed
    K: tl.constexpr,
    NUM_BLOCKS: tl.constexpr,
    PADDED_OFFSETS: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
) -> None:
    """One program commits one request's samples, up to the first that differs from its draft."""
    request = tl.program_id(0)
    offsets = tl.arange(0, PADDED_OFFSETS)
    blocks = tl.arange(0, PADDED_BLOCKS)[None, :]
    first_row = tl.load(first_rows + request).to(tl.int64)
    num_drafted = tl.load(first_rows + request + 1) - first_row - 1
    last = tl.minimum(tl.load(last_needed + request), num_drafted)
    rows = first_row + offsets

    is_computed = (offsets <= last)[:, None] & (blocks < NUM_BLOCKS)
    scores = tl.load(
        best_scores + rows[:, None] * NUM_BLOCKS + blocks, is_computed, other=-math.inf
    )
    # As in vLLM's sampler, the first NaN wins, or else the first of the highest scores.
    winners = tl.argmax(tl.where(scores == scores, scores, math.inf), 1)
    tokens = tl.load(best_tokens + rows * NUM_BLOCKS + winners, offsets <= last, other=0)

    drafted = tl.load(inputs + rows + 1, offsets < last, other=-1)
    num_accepted = tl.min(tl.where(tokens == drafted, last, offsets))
    tl.store(sampled + request * (K + 1) + offsets, tokens, offsets <= K)
    tl.store(num_sampled + request, num_accepted + 1)
