"""The first rank's side of a step beside a head. Each call launches kernels and returns."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from starsd_vllm.drafting import mixer
from starsd_vllm.drafting.device import TokenTable
from starsd_vllm.drafting.index import power_of_two
from starsd_vllm.drafting.kernels import NUM_VOTERS
from starsd_vllm.drafting.launcher import Launcher
from starsd_vllm.mailbox import head_kernels as kernels
from starsd_vllm.mailbox.device import Device
from starsd_vllm.mailbox.edits import Edits


class HeadTraits(NamedTuple):
    num_tokens: int  # that it drafts
    vocab_size: int  # of the ids that both it and the target have
    mixes: bool  # it shows us each place's logits, and goes on from the token that they give
    may_swap: bool = True  # else it keeps a state that only its own tokens fit
    samples: bool = False  # above temperature 0, it draws its drafts from its distribution
    shows_seeds: bool = True  # else any request above temperature 0 may be a seeded one
    watermarks: bool = False  # which only its own drafts carry


class BesideHead:
    """A step is `begin`, a `mix` for each of the head's places if it `mixes`, and `finish`."""

    def __init__(self, device: Device, head: HeadTraits, edits: Edits) -> None:
        self.device = device
        self.head = head
        self.edits = edits
        (num_slots, k) = edits.words.shape
        where = edits.words.device
        lanes = device.offers.shape[1]
        num_features = kernels.NUM_FEATURES.value

        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=where)

        first = mixer.HEAD_WEIGHTS
        squares = (mixer.FIRST_SQUARES,) * num_features
        self.weights = torch.tensor([first, first, squares], device=where)
        self._teachers = zeros(mixer.NUM_TEACHERS, 3, dtype=torch.int64)
        shape = mixer.NUM_TEACHERS, lanes, NUM_VOTERS.value
        lessons = zeros(*shape, dtype=torch.int32), zeros(*shape, num_features), zeros(*shape)
        parts = self._parts = -(-head.vocab_size // kernels.SUM_BLOCK.value)
        self._sums = zeros(num_slots, 3, parts)
        self.mixed = zeros(num_slots, 3, lanes, dtype=torch.int32) - 1
        words, _, readers = device.drafter.tensors
        shared = (
            self.mixed,
            device.claims,
            device.notes,
            device.offers,
            *device.drafter.tensors,
            lanes,
            *device.drafter.constants,
            head.vocab_size,
            head.shows_seeds,
            head.watermarks,
        )
        self._mix_arguments = (
            self._sums,
            self.weights,
            *lessons,
            edits.logits,
            *shared,
            parts,
            max(2, power_of_two(parts)),
        )
        min_swap = mixer.MIN_SWAP if head.may_swap else 256  # which no confidence reaches
        self._finish_arguments = (
            self._teachers,
            edits.words,
            device.head_choices,
            *shared,
            k,
            head.num_tokens,
            head.mixes,
            min_swap,
            head.samples,
        )
        self._learn_arguments = (
            self._teachers,
            self.weights,
            *lessons,
            device.claims,
            words,
            readers,
            lanes,
        )
        self._sum = Launcher(kernels.sum_kernel, 4)
        self._mix = Launcher(kernels.mix_kernel, 1)
        self._finish = Launcher(kernels.finish_kernel, num_warps=1)
        self._learn = Launcher(kernels.learn_kernel, num_warps=8)

    def begin(self, histories: TokenTable, slots: Tensor, sampled: Tensor, n: int, k: int) -> None:
        self.device.propose(histories, slots, sampled, n, k, beside_head=True)
        if self.head.mixes:
            self._learn(1, (), *self._learn_arguments)

    def skip(self) -> None:
        """In place of `begin`, so that the head's graphs find nothing to mix."""
        self.device.notes.zero_()

    def mix(
        self, logits: Tensor, slots: Tensor, drafts: Tensor, temperatures: Tensor, place: Tensor
    ) -> None:
        """A CUDA graph may record this, so all that changes between steps is on the device."""
        n = len(logits)
        stride = logits.stride(0)
        form = (logits.dtype, stride, slots.dtype)
        given = (logits, stride, slots)
        self._sum(n * self._parts, form, *given, self._sums, self.head.vocab_size, self._parts)
        self._mix(
            n,
            form,
            *given,
            drafts,
            drafts.stride(0),
            temperatures,
            place,
            *self._mix_arguments,
        )

    def finish(self, slots: Tensor, n: int, drafts: Tensor, temperatures: Tensor) -> None:
        self._finish(
            n,
            (slots.dtype,),
            slots,
            drafts,
            drafts.stride(0),
            temperatures,
            *self.device.record,
            *self._finish_arguments,
        )
