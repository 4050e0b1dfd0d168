"""The worker's side of a step beside a head. Each call launches kernels and returns."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from starsd_vllm.drafting.device import Histories
from starsd_vllm.drafting.launcher import Launcher
from starsd_vllm.mailbox import choice_kernels as rule
from starsd_vllm.mailbox.device import Device, Posted
from starsd_vllm.mailbox.sketch import Sketches
from starsd_vllm.mailbox.swaps import Swaps


class Head(NamedTuple):
    samples: bool  # above temperature 0, it draws its drafts from its distribution
    shows_seeds: bool  # else any request above temperature 0 may be a seeded one
    vocab_size: int  # of the ids that both it and the target have


class Chooser:
    """`post` comes before the head runs, so that the service has that time to answer."""

    def __init__(self, device: Device, histories: Histories, head: Head, swaps: Swaps) -> None:
        self._device, self._histories, self._swaps = device, histories, swaps
        (num_slots, k), where = swaps.words.shape, swaps.words.device
        self._first_weights = torch.tensor(rule.FIRST_WEIGHTS, device=where)
        self.weights = self._first_weights.clone()
        self.acceptance = torch.zeros(1, device=where)
        self.sketches = Sketches(num_slots, k, where)
        choices = torch.zeros(num_slots, dtype=torch.int64, device=where)
        rivals = torch.zeros((num_slots, 2, k), dtype=torch.int32, device=where)
        features = torch.zeros((num_slots, rule.NUM_FEATURES.value), device=where)
        self._arguments = (
            *(self.sketches.log_probs, self.sketches.ids),
            *(self.weights, self.acceptance, choices, rivals, features, swaps.words),
            *(*device.pick_tensors, *device.pick_constants),
            *(head.vocab_size, head.samples, head.shows_seeds),
        )
        self._launch = Launcher(rule.choose_kernel, num_warps=1)
        self._posted: Posted | None = None
        # An empty step compiles the kernel, so that no request waits for that.
        nothing = torch.zeros(1, dtype=torch.int64, device=where)
        self.post(nothing, nothing.int(), 1, k)
        self.choose(nothing.float(), None)

    def reset(self) -> None:
        self.weights.copy_(self._first_weights)
        self.acceptance.zero_()

    def post(self, slots: Tensor, num_sampled: Tensor, n: int, k: int) -> None:
        self._posted = None
        self._posted = self._device.post(self._histories, slots, num_sampled, n, k, True)

    def choose(self, temperatures: Tensor, head_drafts: Tensor | None) -> None:
        """Fill the swaps. `head_drafts` is None if the head has yet to run."""
        if (posted := self._posted) is None:
            self._swaps.clear()
            return
        has_run = head_drafts is not None
        drafts = self._swaps.words if head_drafts is None else head_drafts  # which is not read
        self._launch(
            posted.n,
            (*posted.dtypes, drafts.dtype),
            *posted.step,
            *(int(posted.may_wait), temperatures, drafts, drafts.stride(0), int(has_run)),
            *self._arguments,
        )
