"""What every forward pass has in common.

Runs a torch model over the cache, one operation at a time.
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
    """A pass's results for the spans that want logits. The next pass may overwrite them."""

    hidden: Tensor  # [spans, hidden]: the output layer's input
    ids: Tensor  # [spans, NUM_TOP_TOKENS], as in `Candidates`
    probs: Tensor


class Runner(Protocol):
    """A model's forward pass over its cache."""

    slabs: Sequence[Slab]
    cache: Cache

    def allocate(self, size: CacheSize) -> None:
        """Make the cache. Nothing runs before this."""

    def logits(self, batch: Batch) -> Tensor:
        """[len(batch.logit_spans), vocabulary], from the same layers that `launch` runs."""

    def launch_on_device(self, batch: Batch) -> DeviceCandidates:
        """In place of `launch`, for a caller that has more work for the device."""

    def launch(self, batch: Batch) -> Pass: ...


class CachedModel:
    """A causal language model with its KV cache."""

    def __init__(self, runner: Runner, profile: Profile) -> None:
        self.runner = runner
        self.profile = profile

    def launch(self, batch: Batch) -> Pass:
        return self.runner.launch(batch)

    def launch_on_device(self, batch: Batch) -> DeviceCandidates:
        return self.runner.launch_on_device(batch)


class Outputs(NamedTuple):
    """A pass's tensors. With padding, they have more rows than want logits.

    The logits are not among them, since every CUDA graph would then keep memory for its own.
    """

    hidden: Tensor
    candidates: Tensor  # as from `best_candidates`

    @classmethod
    def none(cls, hidden: Tensor) -> Outputs:
        empty = hidden.new_empty((2, 0, NUM_TOP_TOKENS), dtype=torch.int32)
        return cls(hidden[:0], empty)


class CandidatesPass(Download):
    def result(self) -> Candidates:
        [(ids, bits)] = self.arrays()
        return Candidates(ids, bits.view(np.float32))


class TorchRunner:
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
        count = len(batch.logit_scales)
        ids, bits = outputs.candidates[:, :count]
        return DeviceCandidates(outputs.hidden[:count], ids, bits.view(torch.float32))

    @torch.no_grad()
    def launch(self, batch: Batch) -> CandidatesPass:
        candidates = self.step(batch).candidates
        return CandidatesPass(candidates[:, : len(batch.logit_scales)].contiguous())

    def step(self, batch: Batch) -> Outputs:
        hidden = self.model.forward(TorchOps(batch, self.cache))
        if not len(batch.logit_scales):
            return Outputs.none(hidden)
        hidden = hidden.index_select(0, upload(batch.logit_indices, hidden.device))
        scales = upload(batch.logit_scales, hidden.device)
        return Outputs(hidden, best_candidates(self.model.logits(hidden), scales))
