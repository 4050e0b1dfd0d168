"""Our changes to a head's draft, and how every tensor-parallel rank applies them.

Only the first rank has an index, but all ranks must go on with the same drafts, or the output would
change. So the first rank writes what it has decided to two small tensors, the engine broadcasts
those, and each rank applies them with the kernels here. See `beside_head` for the whole step.

`Edits.logits` has the logits to rewrite at the position that the head is drafting. Each *edit* is
-1 for none, or a token (32 bits) above its new logit (32 bits, a float32).

`Edits.words` has a *decision* for each position of the finished draft. It is one of these:

    KEEP                     The head's token and the head's confidence stand.
    DRAWN | a scored token   The head drew its token from logits that we had rewritten. That token
                             stands, and only the confidence is ours.
    a scored token           The token and the confidence are ours. 0 is an empty position.

A scored token is a confidence (8 bits) above a token's id (22 bits).
"""

# Triton reads annotations as it compiles, so these are not postponed.
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from starsd_vllm.drafting.device import vector_len
from starsd_vllm.drafting.kernels import ID_BITS, ID_MASK, MAX_MATCHES, for_budget
from starsd_vllm.drafting.launcher import Launcher

KEEP = tl.constexpr(-1)  # All of its bits are set, so a word without DRAWN is our token.
DRAWN = tl.constexpr(1 << 30)
EDIT_ID_SHIFT = tl.constexpr(32)
# The number of logits that one program of `rows_kernel` writes.
LOGITS_BLOCK = tl.constexpr(8192)


class Sampled(NamedTuple):
    """The logits from which drafts were sampled. vLLM's rejection sampler reads them."""

    logits: Tensor  # [rows, k, vocabulary]
    # Where the head writes its own logits: the same tensor, or one with fewer positions.
    heads: Tensor
    # [slots]: each slot's row, or -1 if another rank has it. With None, the row is the slot.
    rows: Tensor | None = None
    # [rows, head_tokens, n]: for a head that clears only some of its old logits, their tokens.
    candidates: Tensor | None = None


class Edits:
    """The two tensors of edits, and the launches that apply them. Every rank has one."""

    def __init__(self, num_slots: int, k: int, head_tokens: int, device: torch.device) -> None:
        self.logits = torch.full((num_slots, MAX_MATCHES.value), -1, device=device)
        self.words = torch.zeros((num_slots, k), dtype=torch.int32, device=device)
        self._k = k
        self._head_tokens = head_tokens
        self._edit = Launcher(edit_kernel, num_warps=1)
        self._apply = Launcher(apply_kernel, num_warps=1)
        self._write_rows = Launcher(rows_kernel, num_warps=4)
        self.clear()

    def clear(self) -> None:
        """Decide that the head's tokens stand, and that the positions after them are empty."""
        self.words[:, : self._head_tokens] = KEEP.value
        self.words[:, self._head_tokens :] = 0

    def edit(self, logits: Tensor) -> None:
        """Rewrite a head's [requests, vocabulary] logits, as the first rank did with its own."""
        self._edit(len(logits), (logits.dtype,), logits, logits.stride(0), self.logits)

    def apply(
        self,
        slots: Tensor,
        num_reqs: int,
        head: tuple[Tensor, Tensor],
        out: tuple[Tensor, Tensor],
        predictions: Tensor | None,
    ) -> None:
        """Combine the head's drafts with the decisions.

        `head` and `out` are each a pair of tokens and confidences. `predictions` are the chances
        from vLLM's estimator of acceptance, which vLLM later compares with what was accepted. A
        confidence of ours replaces the estimator's there too.
        """
        head_drafts, head_confidences = head
        drafts, confidences = out
        head_width = head_drafts.shape[1]
        num_predicted = 0 if predictions is None else predictions.shape[1]
        self._apply(
            num_reqs,
            (slots.dtype, head_width, num_predicted),
            slots,
            self.words,
            head_drafts,
            head_confidences,
            drafts,
            confidences,
            predictions,
            self._k,
            vector_len(self._k),
            head_width,
            num_predicted,
        )

    def write_rows(
        self, slots: Tensor, num_reqs: int, temperatures: Tensor, sampled: Sampled
    ) -> None:
        """Tell the rejection sampler the distribution from which each draft token came."""
        vocab_size = sampled.logits.shape[2]
        num_parts = -(-vocab_size // LOGITS_BLOCK.value)
        head_width = sampled.heads.shape[1]
        num_candidates = 0 if sampled.candidates is None else sampled.candidates.shape[2]
        self._write_rows(
            num_reqs * self._k * num_parts,
            (slots.dtype,),
            slots,
            temperatures,
            self.words,
            sampled.logits,
            sampled.heads,
            sampled.rows,
            sampled.candidates,
            self._k,
            head_width,
            vocab_size,
            num_parts,
            num_candidates,
        )


@triton.jit
def edit_logits(
    logits: tl.tensor,  # out: [vocabulary]: one request's
    edits: tl.tensor,  # [MAX_MATCHES]: the edits themselves, and not a pointer to them
) -> None:
    new_logits = edits.to(tl.uint32).to(tl.float32, bitcast=True)
    tl.store(logits + (edits >> EDIT_ID_SHIFT), new_logits, edits >= 0)


@triton.jit(do_not_specialize=["stride"])
def edit_kernel(
    logits: tl.tensor,  # out: [requests, stride]
    stride: tl.tensor,
    edits: tl.tensor,  # [requests, MAX_MATCHES]
) -> None:
    """Apply the edits to the head's logits. One program does one request."""
    row = tl.program_id(0).to(tl.int64)
    row_logits = logits + row * stride
    edit_logits(row_logits, tl.load(edits + row * MAX_MATCHES + tl.arange(0, MAX_MATCHES)))


@triton.jit(do_not_specialize_on_alignment=["slots"])
def apply_kernel(
    slots: tl.tensor,  # [requests]
    decisions: tl.tensor,  # [requests, K]
    head_drafts: tl.tensor,  # [requests, HEAD_WIDTH]
    head_confidences: tl.tensor,  # [requests, HEAD_WIDTH]
    drafts: tl.tensor,  # out: [requests, K]
    confidences: tl.tensor,  # out: [requests, K]
    predictions: tl.tensor,  # out: [slots, NUM_PREDICTED], or None
    K: tl.constexpr,
    LANES: tl.constexpr,  # K, rounded up to a power of two
    HEAD_WIDTH: tl.constexpr,
    NUM_PREDICTED: tl.constexpr,
) -> None:
    """Write the drafts that vLLM verifies. One program does one request."""
    row = tl.program_id(0)
    lanes = tl.arange(0, LANES)
    at = row * K + lanes
    head_at = row * HEAD_WIDTH + lanes
    decision = tl.load(decisions + at, lanes < K, other=0)
    is_our_token = decision & DRAWN == 0
    is_keep = decision == KEEP
    head_tokens = tl.load(head_drafts + head_at, ~is_our_token)
    tl.store(drafts + at, tl.where(is_our_token, decision & ID_MASK, head_tokens), lanes < K)
    head_chances = tl.load(head_confidences + head_at, is_keep)
    chances = tl.where(is_keep, head_chances, (decision >> ID_BITS & 255) / 255)
    tl.store(confidences + at, for_budget(chances, lanes), lanes < K)
    if predictions is not None:
        row_predictions = predictions + tl.load(slots + row) * NUM_PREDICTED + lanes
        tl.store(row_predictions, chances, ~is_keep & (lanes < NUM_PREDICTED))


@triton.jit(do_not_specialize_on_alignment=["slots", "temperatures"])
def rows_kernel(
    slots: tl.tensor,  # [requests]
    temperatures: tl.tensor,  # [slots]. At temperature 0, the sampler reads no logits of a draft.
    decisions: tl.tensor,  # [requests, K]
    logits: tl.tensor,  # out: [rows, K, VOCAB_SIZE]. This and the next three are as in `Sampled`.
    head_logits: tl.tensor,  # [rows, HEAD_WIDTH, VOCAB_SIZE]
    rows: tl.tensor,  # [slots], or None
    candidates: tl.tensor,  # out: [rows, HEAD_WIDTH, NUM_CANDIDATES], or None
    K: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    PARTS: tl.constexpr,  # the number of blocks in the vocabulary
    NUM_CANDIDATES: tl.constexpr,
) -> None:
    """Write the logits that the sampler reads. One program does one block of one position.

    A token of ours was not drawn at random, so it gets all of the probability. A token of the
    head's gets the head's logits, which need a copy only if the head has a tensor of its own. A
    position's logits are written whole, because an engine that has slept may have lost them.
    """
    at = tl.program_id(0) // PARTS
    part = tl.program_id(0) % PARTS
    slot = tl.load(slots + at // K)
    position = at % K
    decision = tl.load(decisions + at)
    row = (slot if rows is None else tl.load(rows + slot)).to(tl.int64)
    if (row >= 0) & (tl.load(temperatures + slot) > 0):
        ids = part * LOGITS_BLOCK + tl.arange(0, LOGITS_BLOCK)
        out = logits + (row * K + position) * VOCAB_SIZE + ids
        head_at = row * HEAD_WIDTH + position
        if decision & DRAWN == 0:
            token = decision & ID_MASK
            tl.store(out, tl.where(ids == token, 0.0, -math.inf), ids < VOCAB_SIZE)
            if candidates is not None:  # List our token, so that the head clears its logit.
                tl.store(candidates + head_at * NUM_CANDIDATES, token, part == 0)
        elif HEAD_WIDTH < K:
            copied = tl.load(head_logits + head_at * VOCAB_SIZE + ids, ids < VOCAB_SIZE)
            tl.store(out, copied, ids < VOCAB_SIZE)
