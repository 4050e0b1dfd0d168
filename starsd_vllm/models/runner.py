"""Defines a *runner*, which runs a model's passes over its cache, and has the plainest runner.

`TorchRunner` runs a torch model on any device, one operation at a time. The faster runners are in
`triton_runner.py` and `native_runner.py`, and `paths.py` chooses among the three.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from starsd_vllm.models.batch import Batch
from starsd_vllm.models.cache import Cache, CacheSize, Slab
from starsd_vllm.models.interface import NUM_TOP_TOKENS, Candidates, Pass, Profile
from starsd_vllm.models.ops import TorchModel
from starsd_vllm.models.torch_ops import TorchOps, best_candidates
from starsd_vllm.models.transfer import Download, upload


class DeviceCandidates(NamedTuple):
    """A pass's results for the spans that want logits, still on the device.

    The next pass may overwrite these tensors.
    """

    hidden: Tensor  # [num_logits, hidden_size]: the output layer's input
    ids: Tensor  # [num_logits, NUM_TOP_TOKENS], as in `Candidates`
    probs: Tensor  # [num_logits, NUM_TOP_TOKENS]


class Runner(Protocol):
    """Runs a model's forward passes over its cache."""

    slabs: Sequence[Slab]
    cache: Cache

    def allocate(self, size: CacheSize) -> None:
        """Allocate the cache. This must be called before any pass."""

    def logits(self, batch: Batch) -> Tensor:
        """Run a pass and return its logits on the host: [num_logits, vocab_size].

        This is for checking a runner, so it runs the same layers as `launch`.
        """

    def launch_on_device(self, batch: Batch) -> DeviceCandidates:
        """Like `launch`, but leave the results on the device, for more work on them there."""

    def launch(self, batch: Batch) -> Pass:
        """Start a pass, and the copy of its candidates to the host."""


class CachedModel:
    """A `DraftModel`: the runner that start-up chose, with the profile that it measured."""

    def __init__(self, runner: Runner, profile: Profile) -> None:
        self.runner = runner
        self.profile = profile

    def launch(self, batch: Batch) -> Pass:
        return self.runner.launch(batch)

    def launch_on_device(self, batch: Batch) -> DeviceCandidates:
        return self.runner.launch_on_device(batch)


class Outputs(NamedTuple):
    """The tensors that a pass produces. A padded pass has more rows than it has logits to give.

    The logits are not among them, since every CUDA graph would then hold memory for its own logits.
    """

    hidden: Tensor  # [num_rows, hidden_size]: the output layer's input
    candidates: Tensor  # [2, num_rows, NUM_TOP_TOKENS], from `best_candidates`

    @classmethod
    def empty(cls, hidden: Tensor) -> Outputs:
        """Return outputs of no rows, with the device and the width of `hidden`."""
        candidates = hidden.new_empty((2, 0, NUM_TOP_TOKENS), dtype=torch.int32)
        return cls(hidden[:0], candidates)


class CandidatesPass(Download):
    """A `Pass` that ends when the tensor from `best_candidates` has reached the host."""

    def result(self) -> Candidates:
        [(ids, prob_bits)] = self.arrays()
        return Candidates(ids, prob_bits.view(np.float32))


class TorchRunner:
    """A `Runner` in plain torch. A subclass overrides `step` to run the pass in another way."""

    cache: Cache

    def __init__(self, model: TorchModel) -> None:
        self.slabs = model.slabs
        self.model = model

    def allocate(self, size: CacheSize) -> None:
        self.cache = Cache(self.slabs, size, self.model.device)

    @torch.no_grad()
    def logits(self, batch: Batch) -> Tensor:
        hidden = self.step(batch).hidden[: len(batch.logit_scales)]
        return self.model.logits(hidden).to("cpu", torch.float32)

    @torch.no_grad()
    def launch_on_device(self, batch: Batch) -> DeviceCandidates:
        outputs = self.step(batch)
        num_logits = len(batch.logit_scales)
        ids, prob_bits = outputs.candidates[:, :num_logits]
        return DeviceCandidates(outputs.hidden[:num_logits], ids, prob_bits.view(torch.float32))

    @torch.no_grad()
    def launch(self, batch: Batch) -> CandidatesPass:
        candidates = self.step(batch).candidates
        return CandidatesPass(candidates[:, : len(batch.logit_scales)].contiguous())

    def step(self, batch: Batch) -> Outputs:
        """Run the layers on all tokens, and the output layer on the tokens that want logits."""
        hidden = self.model.forward(TorchOps(batch, self.cache))
        if not len(batch.logit_scales):
            return Outputs.empty(hidden)
        hidden = hidden.index_select(0, upload(batch.logit_indices, hidden.device))
        scales = upload(batch.logit_scales, hidden.device)
        return Outputs(hidden, best_candidates(self.model.logits(hidden), scales))
