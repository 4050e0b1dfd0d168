"""Finds the weights and settings of a Llama-like model in its `transformers` modules.

The C pass is built from `LlamaWeights`. The functions that read a config serve other passes too.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# With these types of RoPE, a token's rotation depends only on its position, and not on the
# sequence's length.
STATIC_ROPE_TYPES = ("default", "linear", "llama3", "proportional", "yarn")


def rope_parameters(config: Any) -> list[dict[str, Any]]:
    """Return the model's one set of RoPE parameters, or its set for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [value for value in rope.values() if isinstance(value, dict)] or [rope]


def has_static_rope(config: Any) -> bool:
    return all(each.get("rope_type") in STATIC_ROPE_TYPES for each in rope_parameters(config))


def is_llama_like(config: Any) -> bool:
    return config.model_type in FAMILIES and config.hidden_act == "silu" and has_static_rope(config)


def sliding_window_of(attention: Any) -> int:
    """Return the length of an attention layer's sliding window, or 0 if it has none.

    Qwen sets the length on each layer, and Mistral in the model's config.
    """
    owner = attention if hasattr(attention, "sliding_window") else attention.config
    return getattr(owner, "sliding_window", None) or 0


@dataclass
class Projection:
    """Linear layers that read the same input. Each read of a property stacks a new copy."""

    parts: list[torch.nn.Linear]

    @property
    def weight(self) -> Tensor:  # [num_outputs, num_inputs]
        return torch.cat([part.weight.detach() for part in self.parts])

    @property
    def bias(self) -> Tensor | None:  # [num_outputs]
        biases = [part.bias.detach() for part in self.parts if part.bias is not None]
        return torch.cat(biases) if biases else None


class LayerWeights:
    """The weights of one decoder layer."""

    def __init__(self, layer: Any) -> None:
        attention = layer.self_attn
        mlp = layer.mlp
        self.qkv = Projection([attention.q_proj, attention.k_proj, attention.v_proj])
        self.out = Projection([attention.o_proj])
        self.gate_up = Projection([mlp.gate_proj, mlp.up_proj])
        self.down = Projection([mlp.down_proj])
        self.attention_norm: Tensor = layer.input_layernorm.weight.detach()  # [hidden_size]
        self.mlp_norm: Tensor = layer.post_attention_layernorm.weight.detach()
        # [num_heads + num_kv_heads, head_dim]. Only Qwen3 norms each query head and key head.
        self.qk_norm: Tensor | None = None
        if hasattr(attention, "q_norm"):
            queries = attention.q_norm.weight.expand(attention.config.num_attention_heads, -1)
            keys = attention.k_norm.weight.expand(attention.config.num_key_value_heads, -1)
            self.qk_norm = torch.cat([queries, keys]).detach()
        self.sliding_window = sliding_window_of(attention)


class LlamaWeights:
    """A view of a `transformers` model. A projection is copied only when its weight is read."""

    def __init__(self, model: Any) -> None:
        config = model.config
        decoder = model.model
        self.layers = [LayerWeights(layer) for layer in decoder.layers]
        self.embedding: Tensor = decoder.embed_tokens.weight.detach()  # [vocab_size, hidden_size]
        self.final_norm: Tensor = decoder.norm.weight.detach()
        self.output = Projection([model.lm_head])
        self.inv_freq: Tensor = decoder.rotary_emb.inv_freq.float()  # [head_dim / 2]
        self.rope_scale: float = decoder.rotary_emb.attention_scaling
        self.num_heads: int = config.num_attention_heads
        self.num_kv_heads: int = config.num_key_value_heads
        self.head_dim: int = decoder.layers[0].self_attn.head_dim
        self.eps: float = config.rms_norm_eps
