"""Each row's best tokens and their chances, in Triton, with one reading of the logits.

The best n logits lie in the n blocks with the highest peaks, so only those are read again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from starsd_vllm.models.interface import NUM_TOP_TOKENS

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
