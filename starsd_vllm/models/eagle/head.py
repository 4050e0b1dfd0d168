"""A head's forward pass, as plain functions of its weights. It can be trained, too."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear, rms_norm, silu
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from starsd_vllm.models.kernels.int8 import int8_linear
from starsd_vllm.models.ops import Attend, Rotary

# States come from peers. A huge key in the cache would spoil the attention of a later session.
MAX_ACTIVATION = 1e4


def weight_shapes(config: Any, *, eagle3: bool, num_aux: int) -> dict[str, tuple[int, ...]]:
    """All that a head of this configuration needs, less its embedding and output weights."""
    hidden = config.hidden_size
    inner = config.intermediate_size
    head_dim = config.head_dim
    queries = config.num_attention_heads * head_dim
    keys = config.num_key_value_heads * head_dim
    width = getattr(config, "target_hidden_size", None) or hidden
    shapes: dict[str, tuple[int, ...]] = {"norm": (hidden,)} if eagle3 else {}
    if num_aux or not eagle3:
        shapes["fc"] = (hidden, num_aux * width if eagle3 else 2 * hidden)
    if num_aux and getattr(config, "norm_before_fc", False):
        shapes["input_norm"] = (num_aux * width,)
    if getattr(config, "fc_norm", False):
        shapes |= {f"fc_norm.{index}": (width,) for index in range(num_aux)}
    for index in range(config.num_hidden_layers):
        inputs = 2 * hidden if eagle3 and not index else hidden
        layer = {
            "self_attn.q_proj": (queries, inputs),
            "self_attn.k_proj": (keys, inputs),
            "self_attn.v_proj": (keys, inputs),
            "self_attn.o_proj": (hidden, queries),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }
        if eagle3 or index:
            layer["input_layernorm"] = (hidden,)
        if eagle3 and not index:
            layer["hidden_norm"] = (hidden,)
        if config.model_type == "qwen3":
            layer |= {"self_attn.q_norm": (head_dim,), "self_attn.k_norm": (head_dim,)}
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


class Head:
    """At each position it reads a feature and the next token, and predicts the token after.

    A feature is made from the target's states, or in a draft's later steps, from its own output.
    """

    def __init__(self, config: Any, weights: Mapping[str, Tensor], *, int8: bool = False) -> None:
        self.config = config
        self._is_eagle3 = "layers.0.hidden_norm.weight" in weights
        self._embedding = weights["embed_tokens.weight"]
        self.vocab_size = len(self._embedding)
        self._norms: dict[str, Tensor] = {}
        self._linears: dict[str, Callable[[Tensor], Tensor]] = {}
        for key, weight in weights.items():
            name, _, kind = key.rpartition(".")
            if kind == "weight" and weight.ndim == 1:
                self._norms[name] = weight
            elif kind == "weight" and name != "embed_tokens":
                bias = weights.get(f"{name}.bias")
                plain = functools.partial(linear, weight=weight, bias=bias)
                # A few of the target's states are huge, and would blur the rest in 8 bits.
                quantized = int8 and name != "fc"
                self._linears[name] = int8_linear(weight, bias).forward if quantized else plain
        rotary = LlamaRotaryEmbedding(config)
        self._rotary = Rotary(rotary.inv_freq, rotary.attention_scaling, self._embedding.device)

    def features(self, states: Tensor) -> Tensor:
        """[tokens, layers * the target's width] to [tokens, hidden]."""
        if not (self._is_eagle3 and "fc" in self._linears):
            return states
        states = self._norm("input_norm", states)
        if num_norms := sum(name.startswith("fc_norm.") for name in self._norms):
            layers = enumerate(states.chunk(num_norms, -1))
            states = torch.cat([self._norm(f"fc_norm.{i}", layer) for i, layer in layers], -1)
        return self._linears["fc"](states)

    def forward(
        self, token_ids: Tensor, positions: Tensor, features: Tensor, attend: Attend
    ) -> Tensor:
        """The next features: [tokens, hidden]."""
        config = self.config
        embedded = embedding(token_ids, self._embedding)
        rotate = self._rotary.at(positions, features.dtype)
        x = features
        if not self._is_eagle3:
            x = self._linears["fc"](torch.cat((embedded, features), -1))
        for index in range(config.num_hidden_layers):
            layer = f"layers.{index}"
            if self._is_eagle3 and not index:
                normed = self._norm(f"{layer}.hidden_norm", x)
                x = normed if getattr(config, "norm_before_residual", False) else x
                inputs = torch.cat((self._norm(f"{layer}.input_layernorm", embedded), normed), -1)
            else:
                inputs = self._norm(f"{layer}.input_layernorm", x)
            q, k, v = (self._heads(f"{layer}.self_attn.{name}", inputs) for name in "qkv")
            scale = config.head_dim**-0.5
            window = self._window(index)
            attended = attend(index, rotate(q), rotate(k), v, scale, window)
            x = x + self._linears[f"{layer}.self_attn.o_proj"](attended.flatten(1))
            inputs = self._norm(f"{layer}.post_attention_layernorm", x)
            gate, up = (self._linears[f"{layer}.mlp.{n}_proj"](inputs) for n in ("gate", "up"))
            x = x + self._linears[f"{layer}.mlp.down_proj"](silu(gate) * up)
        return self._norm("norm", x) if getattr(config, "norm_output", False) else x

    def logits(self, features: Tensor) -> Tensor:
        """They cover the head's own vocabulary, which may be smaller than the target's."""
        normed = getattr(self.config, "norm_output", False)
        return self._linears["lm_head"](features if normed else self._norm("norm", features))

    def _heads(self, name: str, inputs: Tensor) -> Tensor:
        heads = self._linears[f"{name}_proj"](inputs).unflatten(1, (-1, self.config.head_dim))
        return self._norm(f"{name}_norm", heads).nan_to_num().clamp(-MAX_ACTIVATION, MAX_ACTIVATION)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        """Heads differ in which norms they have."""
        weight = self._norms.get(name)
        return x if weight is None else rms_norm(x, x.shape[-1:], weight, self.config.rms_norm_eps)

    def _window(self, index: int) -> int:
        kinds = getattr(self.config, "layer_types", None)
        return self.config.sliding_window if kinds and kinds[index] == "sliding_attention" else 0
