"""What the first tensor-parallel rank has decided beside a head, and how every rank applies it."""

# Triton reads annotations as it compiles, so these are not postponed.
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from starsd_vllm.drafting.index import power_of_two
from starsd_vllm.drafting.kernels import ID_BITS, ID_MASK, NUM_VOTERS, for_budget
from starsd_vllm.drafting.launcher import Launcher

# A place's word is KEEP, or our confidence (8 bits) and token (22). With DRAWN above those, the
# head drew the token from logits that we had set, and only the confidence is ours.
KEEP = tl.constexpr(-1)
DRAWN = tl.constexpr(1 << 30)
LOGITS_BLOCK = tl.constexpr(8192)


class Sampled(NamedTuple):
    """The distributions of sampled drafts, which vLLM's rejection sampler reads."""

    logits: Tensor  # [rows, k, vocabulary]
    heads: Tensor  # where the head writes its own: the same tensor, or a narrower one
    rows: Tensor | None = None  # [slots]: -1 if another rank has it. None: the slot.
    candidates: Tensor | None = None  # [rows, head_tokens, n]: the only logits that the head clears


class Edits:
    def __init__(self, num_slots: int, k: int, head_tokens: int, device: torch.device) -> None:
        # For the place at hand: -1, or a token (32 bits) and its new logit, as a float32.
        self.logits = torch.full((num_slots, NUM_VOTERS.value), -1, device=device)
        self.words = torch.zeros((num_slots, k), dtype=torch.int32, device=device)
        self._k = k
        self._head_tokens = head_tokens
        self._edit = Launcher(edit_kernel, 1)
        self._apply = Launcher(apply_kernel, 1)
        self._write_rows = Launcher(rows_kernel, num_warps=4)
        self.clear()

    def clear(self) -> None:
        """The head's tokens stand, and the places after them are empty."""
        self.words[:, : self._head_tokens] = KEEP.value
        self.words[:, self._head_tokens :] = 0

    def edit(self, logits: Tensor) -> None:
        self._edit(len(logits), (logits.dtype,), logits, logits.stride(0), self.logits)

    def apply(
        self,
        slots: Tensor,
        n: int,
        head: tuple[Tensor, Tensor],
        out: tuple[Tensor, Tensor],
        predictions: Tensor | None,
    ) -> None:
        """Both pairs are tokens and confidences. vLLM grades its estimator by `predictions`."""
        widths = head[0].shape[1], 0 if predictions is None else predictions.shape[1]
        self._apply(
            n,
            (slots.dtype, widths),
            slots,
            self.words,
            *head,
            *out,
            predictions,
            self._k,
            max(2, power_of_two(self._k)),
            *widths,
        )

    def write_rows(self, slots: Tensor, n: int, temperatures: Tensor, sampled: Sampled) -> None:
        logits, heads, rows, candidates = sampled
        size = logits.shape[2]
        count = 0 if candidates is None else candidates.shape[2]
        parts = -(-size // LOGITS_BLOCK.value)
        self._write_rows(
            n * self._k * parts,
            (slots.dtype,),
            slots,
            temperatures,
            self.words,
            logits,
            heads,
            rows,
            candidates,
            self._k,
            heads.shape[1],
            size,
            parts,
            count,
        )


@triton.jit
def edit_logits(logits: tl.tensor, edits: tl.tensor) -> None:
    values = edits.to(tl.uint32).to(tl.float32, bitcast=True)
    tl.store(logits + (edits >> 32), values, edits >= 0)


@triton.jit(do_not_specialize=["stride"])
def edit_kernel(logits: tl.tensor, stride: tl.tensor, edits: tl.tensor) -> None:
    row = tl.program_id(0).to(tl.int64)
    edit_logits(logits + row * stride, tl.load(edits + row * NUM_VOTERS + tl.arange(0, NUM_VOTERS)))


@triton.jit(do_not_specialize_on_alignment=["slots"])
def apply_kernel(
    slots: tl.tensor,
    words: tl.tensor,
    head_drafts: tl.tensor,  # [requests, HEAD_WIDTH]
    head_confidences: tl.tensor,  # the same
    drafts: tl.tensor,  # out: [requests, K]
    confidences: tl.tensor,  # out: the same
    predictions: tl.tensor,  # out: [slots, NUM_PREDICTED]
    K: tl.constexpr,
    LANES: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    NUM_PREDICTED: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    lanes = tl.arange(0, LANES)
    at = row * K + lanes
    heads = row * HEAD_WIDTH + lanes
    word = tl.load(words + at, lanes < K, other=0)
    is_ours = word & DRAWN == 0
    is_kept = word == KEEP
    tokens = tl.where(is_ours, word & ID_MASK, tl.load(head_drafts + heads, ~is_ours))
    tl.store(drafts + at, tokens, lanes < K)
    chances = tl.where(
        is_kept, tl.load(head_confidences + heads, is_kept), (word >> ID_BITS & 255) / 255
    )
    tl.store(confidences + at, for_budget(chances, lanes), lanes < K)
    if predictions is not None:
        own = predictions + tl.load(slots + row) * NUM_PREDICTED + lanes
        tl.store(own, chances, ~is_kept & (lanes < NUM_PREDICTED))


@triton.jit(do_not_specialize_on_alignment=["slots", "temperatures"])
def rows_kernel(
    slots: tl.tensor,
    temperatures: tl.tensor,  # [slots]. At 0, the sampler reads no row.
    words: tl.tensor,
    logits: tl.tensor,  # these four are `Sampled`
    heads: tl.tensor,
    rows: tl.tensor,
    candidates: tl.tensor,
    K: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    PARTS: tl.constexpr,
    NUM_CANDIDATES: tl.constexpr,
) -> None:
    """A token of ours was certain. Each row is written whole, since sleep may have lost it."""
    at = tl.program_id(0) // PARTS
    part = tl.program_id(0) % PARTS
    slot = tl.load(slots + at // K)
    place = at % K
    word = tl.load(words + at)
    row = (slot if rows is None else tl.load(rows + slot)).to(tl.int64)
    if (row >= 0) & (tl.load(temperatures + slot) > 0):
        ids = part * LOGITS_BLOCK + tl.arange(0, LOGITS_BLOCK)
        out = logits + (row * K + place) * VOCAB_SIZE + ids
        heads_row = row * HEAD_WIDTH + place
        if word & DRAWN == 0:
            tl.store(out, tl.where(ids == word & ID_MASK, 0.0, -math.inf), ids < VOCAB_SIZE)
            if candidates is not None:
                tl.store(candidates + heads_row * NUM_CANDIDATES, word & ID_MASK, part == 0)
        elif HEAD_WIDTH < K:
            own = tl.load(heads + heads_row * VOCAB_SIZE + ids, ids < VOCAB_SIZE)
            tl.store(out, own, ids < VOCAB_SIZE)
