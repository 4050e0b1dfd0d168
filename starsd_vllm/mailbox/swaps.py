"""Puts our drafts in the place of a head's, with all that vLLM's sampler reads beside them."""

# Triton reads annotations as it compiles, so these are not postponed.
import torch
import triton
import triton.language as tl
from torch import Tensor

from starsd_vllm.drafting.launcher import Launcher
from starsd_vllm.mailbox import layout

KEEP = tl.constexpr(-1)
ID_BITS = tl.constexpr(layout.ID_BITS)
ID_MASK = tl.constexpr(layout.ID_MASK)
LOGITS_BLOCK = tl.constexpr(4096)


class Swaps:
    """`words` is [requests, k]: KEEP, or our token's confidence (8 bits) and id (22)."""

    def __init__(self, drafts: Tensor) -> None:
        self.words = torch.full_like(drafts, KEEP.value)
        self._k = drafts.shape[1]

    def attach(
        self,
        *,
        confidences: Tensor | None = None,  # [requests, k], for adaptive verification
        predictions: Tensor | None = None,  # [slots, k]: what vLLM's estimator is graded on
        logits: Tensor | None = None,  # [rows, k, vocabulary], for probabilistic drafting
        logit_rows: Tensor | None = None,  # [slots]: -1 if another rank has it. None: the slot.
        candidates: Tensor | None = None,  # [rows, k, n]: all the logits that the head will clear
    ) -> None:
        """Name what else a swap must change. This comes before `apply`, and compiles its kernel."""
        self._launch = Launcher(swap_kernel, num_warps=4)
        sizes = (0 if each is None else each.shape[2] for each in (logits, candidates))
        tensors = (self.words, confidences, predictions, logits, logit_rows, candidates)
        self._arguments = (*tensors, self._k, *sizes)
        self.clear()
        self.apply(torch.zeros_like(self.words[0]), 1, torch.zeros_like(self.words))

    def clear(self) -> None:
        self.words.fill_(KEEP.value)

    def at(self, place: int, tokens: Tensor) -> Tensor:
        """The head's tokens for one place of each draft, with ours swapped in."""
        words = self.words[: len(tokens), place]
        return torch.where(words == KEEP.value, tokens, words & layout.ID_MASK)

    def apply(self, slots: Tensor, n: int, drafts: Tensor) -> None:
        dtypes = (slots.dtype, drafts.dtype)
        self._launch(n * self._k, dtypes, slots, drafts, drafts.stride(0), *self._arguments)


@triton.jit(do_not_specialize=["stride"], do_not_specialize_on_alignment=["slots", "drafts"])
def swap_kernel(
    slots: tl.tensor,
    drafts: tl.tensor,
    stride: tl.tensor,
    words: tl.tensor,
    confidences: tl.tensor,
    predictions: tl.tensor,
    logits: tl.tensor,
    logit_rows: tl.tensor,
    candidates: tl.tensor,
    K: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    NUM_CANDIDATES: tl.constexpr,
) -> None:
    at = tl.program_id(0)
    word = tl.load(words + at)
    if word != KEEP:
        row, place = at // K, at % K
        slot, token, chance = tl.load(slots + row), word & ID_MASK, (word >> ID_BITS) / 255
        tl.store(drafts + row * stride + place, token)
        if confidences is not None:
            tl.store(confidences + at, chance)
        if predictions is not None:
            tl.store(predictions + slot * K + place, chance)
        if logits is not None:
            logit_row = slot if logit_rows is None else tl.load(logit_rows + slot)
            if logit_row >= 0:
                index = logit_row.to(tl.int64) * K + place
                for start in range(0, VOCAB_SIZE, LOGITS_BLOCK):
                    ids = start + tl.arange(0, LOGITS_BLOCK)
                    one_hot = tl.where(ids == token, 0.0, float("-inf"))
                    tl.store(logits + index * VOCAB_SIZE + ids, one_hot, ids < VOCAB_SIZE)
                if candidates is not None:
                    tl.store(candidates + index * NUM_CANDIDATES, token)
