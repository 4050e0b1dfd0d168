"""A head with its KV cache."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from starsd_vllm.models.batch import Batch, slot_len
from starsd_vllm.models.cache import Cache, kv_slab
from starsd_vllm.models.eagle.checkpoint import Checkpoint
from starsd_vllm.models.eagle.head import Head
from starsd_vllm.models.eagle.interface import HiddenStates
from starsd_vllm.models.interface import NUM_TOP_TOKENS, Candidates
from starsd_vllm.models.ops import attend_with
from starsd_vllm.models.paths import Settings, cache_size, max_len_of, measure_profile
from starsd_vllm.models.torch_ops import TorchOps, best_candidates
from starsd_vllm.models.transfer import upload


class CachedHead:
    def __init__(self, checkpoint: Checkpoint, settings: Settings, state_bytes: int) -> None:
        """`state_bytes` is the size of one token's states in float32."""
        config, weights, _, token_ids = checkpoint
        self._device = settings.device
        self._dtype = settings.dtype
        weights = {name: weight.to(self._device, self._dtype) for name, weight in weights.items()}
        self._head = Head(config, weights, int8=settings.int8)
        self._token_ids = token_ids.to(self._device, torch.int32)
        slab = kv_slab(config.num_key_value_heads, config.head_dim, self._dtype)
        slabs = [slab] * config.num_hidden_layers
        longest = max_len_of(config, settings.max_model_len)
        self._cache = Cache(slabs, cache_size(slabs, longest, settings), self._device)

        def run(batch: Batch) -> None:
            lengths = np.diff(batch.span_starts).tolist()
            states = [HiddenStates(bytearray(each * state_bytes), "float32") for each in lengths]
            self.run(batch, states)

        self.profile = measure_profile(
            run,
            self._cache,
            settings,
            longest=longest,
            vocab_size=self._head.vocab_size,
            path="eagle int8" if settings.int8 else "eagle",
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
            shape = (0, NUM_TOP_TOKENS)
            return Candidates(np.zeros(shape, np.int32), np.zeros(shape, np.float32)), []
        scales = upload(batch.logit_scales, self._device)
        ranks, bits = best_candidates(self._head.logits(outputs), scales)
        probs = bits.view(torch.float32)
        candidates = Candidates(self._token_ids[ranks].cpu().numpy(), probs.cpu().numpy())
        return candidates, [output[None].clone() for output in outputs]

    def drop_oldest(self, slot: int, count: int, num_kept: int) -> None:
        first_cell = slot * slot_len(self.profile.max_len)
        for tensor in self._cache.tensors.values():
            own = tensor[:, first_cell:]
            # The two ranges may overlap, so the kept cells are copied out first.
            own[:, :num_kept] = own[:, count : count + num_kept].clone()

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
