"""`Ops` in Triton. Every launch has a fixed shape, so a CUDA graph can capture a pass."""

from __future__ import annotations

from torch import Tensor

from starsd_vllm.models.cache import Cache
from starsd_vllm.models.inputs import Inputs
from starsd_vllm.models.kernels import carried, paged_attention, rowwise
from starsd_vllm.models.ops import Attention, Convolution, DeltaRule, Norm


class TritonOps:
    def __init__(self, inputs: Inputs, cache: Cache) -> None:
        self._inputs, self._cache = inputs, cache
        self.token_ids, self.positions = inputs.token_ids, inputs.positions

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rowwise.add_norm(None, x.flatten(0, -2), None, 1.0, norm)[1].view(x.shape)

    def add_norm(
        self, residual: Tensor, x: Tensor, before: Norm | None, scale: float, after: Norm | None
    ) -> tuple[Tensor, Tensor]:
        return rowwise.add_norm(residual, x, before, scale, after)

    def gated(self, activation: str, gate: Tensor, x: Tensor) -> Tensor:
        return rowwise.gated(activation, gate, x)

    def attend(self, heads: Tensor, layer: Attention) -> Tensor:
        kv = self._cache[layer.slab]
        query = rowwise.rotate_and_store(heads, kv, self._inputs, layer)
        return paged_attention.paged_attention(query, kv, self._inputs, layer.scale, layer.window)

    def convolve(self, x: Tensor, layer: Convolution) -> Tensor:
        log = self._cache[layer.slab].flatten(0, 2)
        carried.store(x, log, self._inputs)
        return carried.convolve(log, self._inputs, layer)

    def delta_rule(self, qkv: Tensor, gates: Tensor, layer: DeltaRule) -> Tensor:
        log, states = self._cache[layer.log_slab].flatten(0, 2), self._cache[layer.state_slab][0]
        query, kv = qkv.tensor_split((layer.num_key_heads * states.shape[2],), 1)
        carried.store(kv, log, self._inputs)
        carried.store(gates, log[:, kv.shape[1] :], self._inputs)
        return carried.delta_rule(query, log, states, self._inputs, layer)
