"""A Llama-like model's forward pass in torch, with fused projections."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear, rms_norm, silu

from starsd_vllm.models.inputs import Inputs
from starsd_vllm.models.kernels.int8 import int8_linear
from starsd_vllm.models.llama_weights import LlamaWeights, Projection
from starsd_vllm.models.rotary import Rotary
from starsd_vllm.models.runner import KVShape
from starsd_vllm.models.torch_runner import Attend

Linear = Callable[[Tensor], Tensor]


class _Layer(NamedTuple):
    qkv: Linear
    out: Linear
    gate_up: Linear
    down: Linear
    attention_norm: Tensor
    mlp_norm: Tensor
    qk_norm: Tensor | None
    window: int


class FusedModel:
    def __init__(
        self, weights: LlamaWeights, device: torch.device, dtype: torch.dtype, *, int8: bool
    ) -> None:
        def own(tensor: Tensor) -> Tensor:
            return tensor.to(device, dtype, copy=True)

        def project(projection: Projection) -> Linear:
            weight, bias = projection.weight, projection.bias
            if int8:
                return int8_linear(weight, bias).forward
            bias = None if bias is None else own(bias)
            return functools.partial(linear, weight=weight.to(device, dtype), bias=bias)

        self.device = device
        self.kv_shape = KVShape(len(weights.layers), weights.num_kv_heads, weights.head_dim, dtype)
        self._layers = [
            _Layer(
                project(layer.qkv),
                project(layer.out),
                project(layer.gate_up),
                project(layer.down),
                own(layer.attention_norm),
                own(layer.mlp_norm),
                None if layer.qk_norm is None else own(layer.qk_norm),
                layer.window,
            )
            for layer in weights.layers
        ]
        self._embedding = own(weights.embedding)
        self._final_norm = own(weights.final_norm)
        tied = weights.output.parts[0].weight.data_ptr() == weights.embedding.data_ptr()
        self._output = (
            functools.partial(linear, weight=self._embedding)
            if tied and not int8
            else project(weights.output)
        )
        self._rotary = Rotary(weights.inv_freq, weights.rope_scale, device)
        self._num_heads = weights.num_heads
        self._eps = weights.eps

    def forward(self, inputs: Inputs, attend: Attend) -> tuple[Tensor, Tensor]:
        _, num_kv_heads, head_dim, dtype = self.kv_shape
        num_rotated = self._num_heads + num_kv_heads
        rotate = self._rotary.at(inputs.positions, dtype)
        x = embedding(inputs.token_ids, self._embedding)  # [tokens, hidden]
        for index, layer in enumerate(self._layers):
            heads = layer.qkv(self._norm(x, layer.attention_norm)).unflatten(1, (-1, head_dim))
            qk, v = heads.split((num_rotated, num_kv_heads), dim=1)
            if layer.qk_norm is not None:
                qk = self._norm(qk, None) * layer.qk_norm
            q, k = rotate(qk).split((self._num_heads, num_kv_heads), dim=1)
            x = x + layer.out(attend(index, q, k, v, head_dim**-0.5, layer.window).flatten(1))
            gate, up = layer.gate_up(self._norm(x, layer.mlp_norm)).chunk(2, dim=1)
            x = x + layer.down(silu(gate).mul_(up))
        hidden = self._norm(x.index_select(0, inputs.logit_indices), self._final_norm)
        return hidden, self._output(hidden)

    def _norm(self, x: Tensor, weight: Tensor | None) -> Tensor:
        return rms_norm(x, x.shape[-1:], weight, self._eps)
