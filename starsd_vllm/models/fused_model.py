"""The layers of `FusedModel`, each made from its counterpart in `transformers`.

The forward pass of the families that we know, with stacked projections and fused operations.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from starsd_vllm.models import llama_weights
from starsd_vllm.models.batch import REACH, STATES_PER_SLOT
from starsd_vllm.models.cache import Slab, kv_slab, ring_slab
from starsd_vllm.models.kernels.int8 import Quantize
from starsd_vllm.models.llama_weights import Projection, window_of
from starsd_vllm.models.ops import ACTIVATIONS, Attention, Convolution, DeltaRule, Norm, Ops, Rotary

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


FAMILIES = (*llama_weights.FAMILIES, "gemma3_text", "gemma4_text", "lfm2", "qwen3_5_text")


def can_fuse(config: Any) -> bool:
    """`config` is that of the model's text."""
    return (
        config.model_type in FAMILIES
        and _activation(config) in ACTIVATIONS
        and llama_weights.has_static_rope(config)
        and not getattr(config, "enable_moe_block", False)
    )


def _activation(config: Any) -> str:
    return str(first_of(config, "hidden_activation", "hidden_act") or "silu")


class _Block:
    def __init__(self, layer: Any, rotary: Callable[[], Rotary], load: Loader) -> None:
        self._mixer: Callable[[Tensor, Ops], Tensor]
        if hasattr(layer, "linear_attn"):
            self._mixer = GatedDelta(layer.linear_attn, load)
        elif hasattr(layer, "conv"):
            self._mixer = ShortConvolution(layer.conv, load)
        else:
            self._mixer = SelfAttention(layer.self_attn, rotary(), load)
        self._activation = _activation(load.config)
        self._mlp = FeedForward(first_of(layer, "mlp", "feed_forward"), self._activation, load)
        self.first_norm = load.norm(first_of(layer, "input_layernorm", "operator_norm"))
        self._mlp_norm = load.norm(
            first_of(layer, "pre_feedforward_layernorm", "post_attention_layernorm", "ffn_norm")
        )
        self._after_mixer = self._after_mlp = None
        if hasattr(layer, "post_feedforward_layernorm"):  # Gemma norms their outputs too
            self._after_mixer = load.norm(layer.post_attention_layernorm)
            self._after_mlp = load.norm(layer.post_feedforward_layernorm)
        if hasattr(layer, "per_layer_projection"):
            self._own_gate = load.linear(layer.per_layer_input_gate)
            self._own_out = load.linear(layer.per_layer_projection)
            self._after_own = load.norm(layer.post_per_layer_input_norm)
        self._scale = float(getattr(layer, "layer_scalar", 1))

    def __call__(
        self, x: Tensor, normed: Tensor, own: Tensor | None, next_norm: Norm, ops: Ops
    ) -> tuple[Tensor, Tensor]:
        """Each sum is normed for its next reader at once. `own` is this layer's embedding."""
        x, normed = ops.add_norm(x, self._mixer(normed, ops), self._after_mixer, 1, self._mlp_norm)
        out = self._mlp(normed, ops)
        after = self._after_mlp
        if own is not None:
            x, _ = ops.add_norm(x, out, after, 1, None)
            out = self._own_out(ops.gated(self._activation, self._own_gate(x), own))
            after = self._after_own
        return ops.add_norm(x, out, after, self._scale, next_norm)


class FusedModel:
    def __init__(
        self, model: Any, device: torch.device, dtype: torch.dtype, quantize: Quantize | None = None
    ) -> None:
        """`model` is a `transformers` causal LM. Of a multimodal one, this is the text alone."""
        config = model.config.get_text_config()
        body = model.get_decoder()
        load = Loader(config, device, dtype, quantize)

        @functools.cache
        def rotary(prefix: str) -> Rotary:
            waves = body.rotary_emb
            scale = getattr(waves, f"{prefix}attention_scaling")
            return Rotary(getattr(waves, f"{prefix}inv_freq").float(), scale, device)

        is_one = hasattr(body.rotary_emb, "inv_freq")  # else there is one for each type of layer
        prefixes = ("" if is_one else f"{config.layer_types[i]}_" for i in range(len(body.layers)))
        self._blocks = [
            _Block(layer, functools.partial(rotary, prefix), load)
            for layer, prefix in zip(body.layers, prefixes, strict=True)
        ]
        self._norms = [block.first_norm for block in self._blocks]
        self._norms.append(load.norm(first_of(body, "norm", "embedding_norm")))
        self._embedding = load.own(body.embed_tokens.weight)
        self._embedding_scale = float(getattr(body.embed_tokens, "embed_scale", 1))
        has_own = hasattr(body, "embed_tokens_per_layer")
        self._layer_embeddings = LayerEmbeddings(body, load) if has_own else None
        output = model.get_output_embeddings()
        tied = output.weight is body.embed_tokens.weight and not quantize
        self._output = (
            functools.partial(linear, weight=self._embedding) if tied else load.linear(output)
        )
        self._cap = getattr(config, "final_logit_softcapping", None)
        self.device = device
        self.slabs: Sequence[Slab] = load.slabs

    def forward(self, ops: Ops) -> Tensor:
        x = self._embedding.index_select(0, ops.token_ids)  # [tokens, hidden]
        if self._embedding_scale != 1:
            x *= self._embedding_scale
        own = self._layer_embeddings(x, ops) if self._layer_embeddings else None
        normed = ops.norm(x, self._norms[0])
        for i, block in enumerate(self._blocks):
            x, normed = block(
                x, normed, None if own is None else own[:, i], self._norms[i + 1], ops
            )
        return normed

    def logits(self, hidden: Tensor) -> Tensor:
        if self._cap:
            return self._output(hidden / self._cap).tanh_().mul_(self._cap)
        return self._output(hidden)
