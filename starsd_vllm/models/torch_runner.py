"""Runs a torch model over the cache, one operation at a time."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from starsd_vllm.models.batch import Batch
from starsd_vllm.models.cache import Cache, CacheSize
from starsd_vllm.models.interface import NUM_TOP_TOKENS, Candidates
from starsd_vllm.models.ops import TorchModel
from starsd_vllm.models.runner import DeviceCandidates
from starsd_vllm.models.torch_ops import TorchOps, best_candidates
from starsd_vllm.models.transfer import Download, upload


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
