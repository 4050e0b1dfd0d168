"""The layers of `FusedModel`, each made from its counterpart in `transformers`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from starsd_vllm.models.batch import REACH, STATES_PER_SLOT
from starsd_vllm.models.cache import Slab, kv_slab, ring_slab
from starsd_vllm.models.kernels.int8 import Quantize
from starsd_vllm.models.llama_weights import Projection, window_of
from starsd_vllm.models.ops import Attention, Convolution, DeltaRule, Norm, Ops, Rotary

Linear = Callable[[Tensor], Tensor]
# Their checkpoints hold a norm's weights less one.
_ZERO_CENTRED = ("gemma3_text", "qwen3_5_text")


def first_of(module: Any, *names: str) -> Any:
    """Families have different names for the same part. None if it has no such part."""
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)


class Loader:
    """Brings weights to the device, and lists what the layers keep in the cache."""

    def __init__(
        self, config: Any, device: torch.device, dtype: torch.dtype, quantize: Quantize | None
    ) -> None:
        self.config = config
        self.device = device
        self.dtype = dtype
        self._quantize = quantize
        self.eps: float = first_of(config, "rms_norm_eps", "norm_eps")
        self.slabs: list[Slab] = []
        self.newest_kv: dict[int, int] = {}  # the slab of the last layer with each window

    def own(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return tensor.detach().to(self.device, dtype or self.dtype, copy=True).contiguous()

    def linear(self, *parts: Any, order: Tensor | slice = slice(None)) -> Linear:
        stacked = Projection(list(parts))
        weight = stacked.weight[order]
        bias = stacked.bias
        bias = None if bias is None else self.own(bias[order])
        if self._quantize:
            return self._quantize(weight, bias).forward
        return functools.partial(linear, weight=weight.to(self.device, self.dtype), bias=bias)

    def norm(self, module: Any) -> Norm:
        offset = self.config.model_type in _ZERO_CENTRED
        return Norm(self.own(module.weight, torch.float32) + offset, self.eps)

    def keep(self, slab: Slab) -> int:
        self.slabs.append(slab)
        return len(self.slabs) - 1

    def convolution(self, module: Any, activation: str) -> Convolution:
        weight = self.own(module.weight[:, 0].flip(1).T)
        if len(weight) > 1 + REACH:
            raise NotImplementedError(f"its convolutions span more than {1 + REACH} tokens")
        slab = self.keep(ring_slab(weight.shape[1], self.dtype))
        bias = None if module.bias is None else self.own(module.bias)
        return Convolution(slab, weight, bias, activation)


class SelfAttention:
    def __init__(self, module: Any, rotary: Rotary, load: Loader) -> None:
        num_heads = load.config.num_attention_heads
        dim = module.head_dim
        window = window_of(module)
        parts = [module.q_proj]
        norms = [(first_of(module, "q_norm", "q_layernorm"), num_heads)]
        # Gemma 4's later layers read the keys and values of the last earlier one of their kind.
        if not getattr(module, "is_kv_shared_layer", False):
            num_kv_heads = module.k_proj.out_features // dim
            load.newest_kv[window] = load.keep(kv_slab(num_kv_heads, dim, load.dtype))
            parts += [module.k_proj, module.v_proj or module.k_proj]
            norms.append((first_of(module, "k_norm", "k_layernorm"), num_kv_heads))
        weights = [load.norm(norm).weight.expand(count, -1) for norm, count in norms if norm]
        if hasattr(module, "v_norm"):
            weights.append(torch.ones_like(weights[-1]))
        norm = Norm(torch.cat(weights), load.eps) if weights else None
        self._layer = Attention(
            load.newest_kv[window], num_heads, module.scaling, window, norm, rotary
        )
        # In Qwen3.5 each query is followed by a gate for its output. Here the gates come last.
        rows = torch.arange(sum(part.out_features for part in parts))
        queries, kv = rows.tensor_split((module.q_proj.out_features,))
        queries = queries.view(num_heads, -1)
        order = torch.cat((queries[:, :dim].flatten(), kv, queries[:, dim:].flatten()))
        self._width = num_heads * dim + len(kv)
        self._head_dim = dim
        self._heads = load.linear(*parts, order=order)
        self._out = load.linear(first_of(module, "o_proj", "out_proj"))

    def __call__(self, x: Tensor, ops: Ops) -> Tensor:
        heads, gates = self._heads(x).tensor_split((self._width,), 1)
        mixed = ops.attend(heads.unflatten(1, (-1, self._head_dim)), self._layer).flatten(1)
        return self._out(ops.gated("sigmoid", gates, mixed) if gates.numel() else mixed)


class ShortConvolution:
    """LFM2's."""

    def __init__(self, module: Any, load: Loader) -> None:
        self._in = load.linear(module.in_proj)
        self._out = load.linear(module.out_proj)
        self._layer = load.convolution(module.conv, "identity")

    def __call__(self, x: Tensor, ops: Ops) -> Tensor:
        in_gate, out_gate, x = self._in(x).chunk(3, 1)
        mixed = ops.convolve(ops.gated("identity", in_gate, x), self._layer)
        return self._out(ops.gated("identity", out_gate, mixed))


class GatedDelta:
    """Qwen3.5's."""

    def __init__(self, module: Any, load: Loader) -> None:
        parts = module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a
        self._in = load.linear(*parts)
        self._out = load.linear(module.out_proj)
        self._sizes = [module.conv_dim, module.value_dim, 2 * module.num_v_heads]
        self._convolution = load.convolution(module.conv1d, module.activation)
        log_width = module.key_dim + sum(self._sizes[1:])
        states = (STATES_PER_SLOT, module.num_v_heads, module.head_k_dim, module.head_v_dim)
        self._layer = DeltaRule(
            load.keep(ring_slab(log_width, load.dtype)),
            load.keep(Slab(1, states, torch.float32, per_ring=True)),
            module.num_k_heads,
            load.own(module.A_log, torch.float32).exp(),
            load.own(module.dt_bias, torch.float32),
        )
        self._norm = Norm(load.own(module.norm.weight, torch.float32), load.eps)

    def __call__(self, x: Tensor, ops: Ops) -> Tensor:
        qkv, out_gate, gates = self._in(x).split(self._sizes, 1)
        mixed = ops.delta_rule(ops.convolve(qkv, self._convolution), gates, self._layer)
        return self._out(ops.gated("silu", out_gate, ops.norm(mixed, self._norm).flatten(1)))


class FeedForward:
    def __init__(self, module: Any, activation: str, load: Loader) -> None:
        gate = first_of(module, "gate_proj", "w1")
        up = first_of(module, "up_proj", "w3")
        self._gate_up = load.linear(gate, up)
        self._activation = activation
        self._down = load.linear(first_of(module, "down_proj", "w2"))

    def __call__(self, x: Tensor, ops: Ops) -> Tensor:
        return self._down(ops.gated(self._activation, *self._gate_up(x).chunk(2, 1)))


class LayerEmbeddings:
    """In Gemma 4, each layer has an embedding of the token for itself."""

    def __init__(self, body: Any, load: Loader) -> None:
        table = body.embed_tokens_per_layer
        # Not copied on a CPU, as it is half of the model, and most of it is never read.
        self._table = table.weight.detach().to(load.device, load.dtype)
        self._table_scale = float(table.embed_scale) * body.per_layer_input_scale
        self._project = load.linear(body.per_layer_model_projection)
        norm = load.norm(body.per_layer_projection_norm)
        # The scales before and after the norm are folded into it.
        eps = norm.eps / body.per_layer_model_projection_scale**2
        self._norm = Norm(norm.weight * body.per_layer_input_scale, eps)

    def __call__(self, embedded: Tensor, ops: Ops) -> Tensor:
        """[tokens, layers, width]"""
        projected = self._project(embedded).unflatten(1, (-1, len(self._norm.weight)))
        own = self._table.index_select(0, ops.token_ids).view(projected.shape)
        return ops.norm(projected, self._norm).add_(own, alpha=self._table_scale)
