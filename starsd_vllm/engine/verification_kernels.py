"""Verification by equality, which stands in the place of vLLM's `rejection_sample`.

Each position of a draft is sampled by vLLM's own function, exactly as plain decoding would sample
it, and the draft is accepted for as long as it has those tokens.

Computing the noise of a whole vocabulary costs more than reading its logits, and the positions
after a rejection are not needed. Each Triton program searches one block of the vocabulary, at one
*place*, which is a position counted from the draft's start. A program that finds a better token
than the draft's records its place, and programs of later places then return at once. A GPU starts
programs roughly in order, so in a large batch most of those see the record. The result does not
depend on which of them do: a place is skipped only if an earlier one is certain to be rejected.
"""

# Triton reads annotations as it compiles, so these are not postponed.
import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax

BLOCK = 4096
NUM_WARPS = 8


def verify_by_equality(
    logits: Tensor,  # [rows, vocabulary], after the penalties, the temperature and top-p
    draft_logits: Any,  # Only a ratio test needs these.
    inputs: Tensor,  # [rows]: a request's last committed token, and then its draft
    first_rows: Tensor,  # [requests + 1]
    positions: Tensor,  # [rows], of the inputs
    slots: Tensor,  # [requests]
    row_slots: Tensor,  # [rows]
    row_places: Tensor,  # [rows]
    temperatures: Tensor,  # [slots]
    seeds: Tensor,  # [slots]
    k: int,
    *unused: Any,
    use_fp64: bool = False,
    **also_unused: Any,
) -> tuple[Tensor, Tensor]:
    """Return the tokens to commit, which are [requests, k + 1], and how many each request has."""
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
        PADDED_PLACES=triton.next_power_of_2(k + 1),
        PADDED_BLOCKS=triton.next_power_of_2(num_blocks),
    )
    return sampled, num_sampled


# vLLM passes slices of these, so they may begin at any address.
@triton.jit(do_not_specialize_on_alignment=["inputs", "first_rows", "positions", "row_slots"])
def sample_kernel(
    logits: tl.tensor,  # These eight are as in `verify_by_equality`.
    stride: tl.tensor,
    inputs: tl.tensor,
    first_rows: tl.tensor,
    positions: tl.tensor,
    row_slots: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    best_scores: tl.tensor,  # out: [rows, blocks]
    best_tokens: tl.tensor,  # out: the same
    last_needed: tl.tensor,  # in and out: [requests]. No later place of its draft can count.
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_FP64: tl.constexpr,
) -> None:
    """Find the best token in one block of the vocabulary, at one place of a request's draft."""
    block = tl.program_id(0)
    request = tl.program_id(1)
    place = tl.program_id(2)
    row = tl.load(first_rows + request).to(tl.int64) + place
    end = tl.load(first_rows + request + 1)
    # With a plain load, this program's threads could see different values and branch apart.
    limit = tl.atomic_add(last_needed + request, 0, sem="relaxed")
    if (row < end) & (place <= limit):
        slot = tl.load(row_slots + row)
        temperature = tl.load(temperatures + slot, slot >= 0, other=0).to(tl.float32)
        seed = tl.load(seeds + slot, slot >= 0, other=0)
        position = tl.load(positions + row)
        own_logits = logits + row * stride

        tokens = block * BLOCK + tl.arange(0, BLOCK)
        score, at = _best(own_logits, tokens, seed, position, temperature, VOCAB_SIZE, USE_FP64)
        token = tl.minimum(block * BLOCK + at, VOCAB_SIZE - 1)
        tl.store(best_scores + row * tl.num_programs(0) + block, score)
        tl.store(best_tokens + row * tl.num_programs(0) + block, token)

        drafted = tl.load(inputs + row + 1, row + 1 < end, other=-1)
        alone = drafted + tl.arange(0, 1)
        to_beat, _ = _best(own_logits, alone, seed, position, temperature, VOCAB_SIZE, USE_FP64)
        if (score > to_beat) & (token != drafted):
            tl.atomic_min(last_needed + request, place, sem="relaxed")


@triton.jit
def _best(
    logits: tl.tensor,
    tokens: tl.tensor,
    seed: tl.tensor,
    position: tl.tensor,
    temperature: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    USE_FP64: tl.constexpr,
) -> Any:
    """The highest logit plus noise among these tokens, and its index among them."""
    exists = (tokens >= 0) & (tokens < VOCAB_SIZE)
    found = tl.load(logits + tokens, exists, other=-math.inf).to(tl.float32)
    return gumbel_noised_argmax(
        found,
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
    inputs: tl.tensor,  # These five are as in `sample_kernel`.
    first_rows: tl.tensor,
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    last_needed: tl.tensor,
    sampled: tl.tensor,  # out: [requests, K + 1]
    num_sampled: tl.tensor,  # out: [requests]
    K: tl.constexpr,
    NUM_BLOCKS: tl.constexpr,
    PADDED_PLACES: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
) -> None:
    """Commit one request's sampled tokens, up to the first that its draft does not have."""
    request = tl.program_id(0)
    places = tl.arange(0, PADDED_PLACES)
    blocks = tl.arange(0, PADDED_BLOCKS)[None, :]
    first_row = tl.load(first_rows + request).to(tl.int64)
    num_drafted = tl.load(first_rows + request + 1) - first_row - 1
    last = tl.minimum(tl.load(last_needed + request), num_drafted)
    rows = first_row + places

    is_computed = (places <= last)[:, None] & (blocks < NUM_BLOCKS)
    scores = tl.load(
        best_scores + rows[:, None] * NUM_BLOCKS + blocks, is_computed, other=-math.inf
    )
    # As in vLLM's sampler, the first NaN wins, or else the first of the highest scores.
    winners = tl.argmax(tl.where(scores == scores, scores, math.inf), 1)
    tokens = tl.load(best_tokens + rows * NUM_BLOCKS + winners, places <= last, other=0)

    drafted = tl.load(inputs + rows + 1, places < last, other=-1)
    num_accepted = tl.min(tl.where(tokens == drafted, last, places))
    tl.store(sampled + request * (K + 1) + places, tokens, places <= K)
    tl.store(num_sampled + request, num_accepted + 1)
