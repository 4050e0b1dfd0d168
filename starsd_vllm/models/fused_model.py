"""The forward pass of the families that we know, with stacked projections and fused operations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from starsd_vllm.models import llama_weights
from starsd_vllm.models.cache import Slab
from starsd_vllm.models.fused_layers import (
    FeedForward,
    GatedDelta,
    LayerEmbeddings,
    Loader,
    SelfAttention,
    ShortConvolution,
    first_of,
)
from starsd_vllm.models.kernels.int8 import Quantize
from starsd_vllm.models.ops import ACTIVATIONS, Norm, Ops, Rotary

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
