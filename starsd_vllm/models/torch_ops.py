"""`Ops` in plain torch. It runs on any device, and its shapes follow the batch."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import gelu, rms_norm, silu

from starsd_vllm.models.batch import Batch
from starsd_vllm.models.cache import Cache
from starsd_vllm.models.delta_rule import DeltaPass
from starsd_vllm.models.gather_attention import GatherAttention
from starsd_vllm.models.interface import NUM_TOP_TOKENS
from starsd_vllm.models.ops import Attention, Convolution, DeltaRule, Norm, Rotary
from starsd_vllm.models.transfer import upload

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu_pytorch_tanh": functools.partial(gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "identity": lambda x: x,
}


class TorchOps:
    def __init__(self, batch: Batch, cache: Cache) -> None:
        self._batch = batch
        self._cache = cache
        self.token_ids = upload(batch.token_ids, cache.device)
        self.positions = upload(batch.positions, cache.device)
        cells = batch.indices + (batch.first_cells + batch.shifts)[batch.spans]
        self._cells = upload(cells, cache.device).long()
        self._attention = GatherAttention(batch, cache.device)
        self._rotations: dict[Rotary, Callable[[Tensor], Tensor]] = {}

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rms_norm(x, x.shape[-1:], None, norm.eps).mul_(norm.weight)

    def add_norm(
        self, residual: Tensor, x: Tensor, before: Norm | None, scale: float, after: Norm | None
    ) -> tuple[Tensor, Tensor]:
        total = residual + (self.norm(x, before) if before else x)
        total = total if scale == 1 else total.mul_(scale)
        return total, self.norm(total, after) if after else total

    def gated(self, activation: str, gate: Tensor, x: Tensor) -> Tensor:
        return _ACTIVATIONS[activation](gate) * x

    def attend(self, heads: Tensor, layer: Attention) -> Tensor:
        kv = self._cache[layer.slab]
        if layer.norm:
            normed = heads[:, : len(layer.norm.weight)]
            normed.copy_(self.norm(normed, layer.norm))
        if layer.rotary:
            if layer.rotary not in self._rotations:
                self._rotations[layer.rotary] = layer.rotary.at(self.positions, heads.dtype)
            rotated = heads[:, : layer.num_heads + len(kv) // 2]
            rotated.copy_(self._rotations[layer.rotary](rotated))
        query, kept = heads.tensor_split((layer.num_heads,), 1)
        if kept.numel():
            # No mask hides a NaN, so one in the cache would spoil its slot's later sessions.
            kv.index_copy_(1, self._cells, kept.nan_to_num_(0, 0, 0).transpose(0, 1))
        return self._attention(query, kv, layer.scale, layer.window)

    def convolve(self, x: Tensor, layer: Convolution) -> Tensor:
        cells = self._recent_cells[: len(layer.weight)]
        log = self._log(layer.slab, x)
        recent = log[cells].masked_fill_(cells[:, :, None] < 0, 0)  # [taps, tokens, width]
        total = recent.mul_(layer.weight[:, None]).sum(0)
        return _ACTIVATIONS[layer.activation](total if layer.bias is None else total + layer.bias)

    def delta_rule(self, qkv: Tensor, gates: Tensor, layer: DeltaRule) -> Tensor:
        states = self._cache[layer.state_slab][0]
        query, kv = qkv.tensor_split((layer.num_key_heads * states.shape[3],), 1)
        log = self._log(layer.log_slab, torch.cat((kv, gates), 1))
        return self._delta_pass.run(query, log, states, layer)

    def _log(self, slab: int, x: Tensor) -> Tensor:
        return self._cache[slab].flatten(0, 2).index_copy_(0, self._recent_cells[0], x)

    @functools.cached_property
    def _recent_cells(self) -> Tensor:
        return upload(self._batch.recent_cells(), self._cache.device).long()

    @functools.cached_property
    def _delta_pass(self) -> DeltaPass:
        return DeltaPass(self._batch, self._cache.device)


def best_candidates(logits: Tensor, scales: Tensor) -> Tensor:
    """[2, rows, NUM_TOP_TOKENS]: columns, and the bits of their float32 probabilities.

    Those are of the softmax once each row is scaled.
    """
    logits = logits.float()
    scales = scales[:, None]
    best, ids = logits.topk(NUM_TOP_TOKENS)
    probs = (best * scales - (logits * scales).logsumexp(1, keepdim=True)).exp()
    return torch.stack((ids.int(), probs.view(torch.int32)))
