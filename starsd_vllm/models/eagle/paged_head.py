"""A head with its KV cache."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from starsd_vllm.models.batch import Batch
from starsd_vllm.models.cache import Cache, kv_slab
from starsd_vllm.models.eagle.checkpoint import Checkpoint
from starsd_vllm.models.eagle.head import Head
from starsd_vllm.models.interface import NUM_CANDIDATES, Candidates, HiddenStates, Profile
from starsd_vllm.models.ops import attend_with
from starsd_vllm.models.paths import Settings, cache_size
from starsd_vllm.models.runner import time_passes
from starsd_vllm.models.torch_ops import TorchOps, best_candidates
from starsd_vllm.models.transfer import upload


class PagedHead:
    def __init__(self, checkpoint: Checkpoint, settings: Settings, state_bytes: int) -> None:
        """`state_bytes` is the size of one token's states in float32."""
        config, weights, _, token_ids = checkpoint
        self._device, self._dtype = settings.device, settings.dtype
        weights = {name: weight.to(self._device, self._dtype) for name, weight in weights.items()}
        self._head = Head(config, weights, int8=settings.int8)
        self._token_ids = token_ids.to(self._device, torch.int32)
        slab = kv_slab(config.num_key_value_heads, config.head_dim, self._dtype)
        slabs = [slab] * config.num_hidden_layers
        num_pages, max_len, _ = size = cache_size(slabs, config, settings)
        self._cache = Cache(slabs, size, self._device)

        def run(batch: Batch) -> None:
            lengths = np.diff(batch.span_starts).tolist()
            states = [HiddenStates(bytearray(each * state_bytes), "float32") for each in lengths]
            self.run(batch, states)

        cost = time_passes(run, self._cache, size)
        path = f"eagle{' int8' * settings.int8}"
        self.profile = Profile(
            num_pages, max_len, self._head.vocab_size, True, cost, self._device.type, path
        )

    @torch.no_grad()
    def run(self, batch: Batch, inputs: list[HiddenStates | Any]) -> tuple[Candidates, list[Any]]:
        ops = TorchOps(batch, self._cache)
        features = self._features(inputs, np.diff(batch.span_starts).tolist())
        outputs = self._head.forward(ops.token_ids, ops.positions, features, attend_with(ops))
        outputs = outputs[upload(batch.logit_indices, self._device)]
        if not len(outputs):
            if outputs.is_cuda:
                torch.cuda.synchronize()  # passes must not queue up
            shape = (0, NUM_CANDIDATES)
            return Candidates(np.zeros(shape, np.int32), np.zeros(shape, np.float32)), []
        scales = upload(batch.logit_scales, self._device)
        ranks, bits = best_candidates(self._head.logits(outputs), scales)
        probs = bits.view(torch.float32)
        candidates = Candidates(self._token_ids[ranks].cpu().numpy(), probs.cpu().numpy())
        return candidates, [output[None].clone() for output in outputs]

    def _features(self, inputs: list[HiddenStates | Any], lengths: list[int]) -> Tensor:
        states = [
            torch.frombuffer(each.data, dtype=getattr(torch, each.dtype))
            .view(length, -1)
            .to(self._dtype)
            for each, length in zip(inputs, lengths, strict=True)
            if isinstance(each, HiddenStates)
        ]
        fresh: Iterator[Tensor] = iter(())
        if states:
            features = self._head.features(torch.cat(states).to(self._device))
            fresh = iter(features.split([len(each) for each in states]))
        return torch.cat(
            [next(fresh) if isinstance(each, HiddenStates) else each for each in inputs]
        )
