"""The forward pass of an EAGLE or EAGLE-3 head, as plain functions of its weights.

A head is one or a few Llama layers. At each position it reads a *feature* and the next token, and
predicts the token after that. For a token that the target has processed, the feature is made from
the target's hidden states. In a draft's later steps, it is the head's own previous output.

    EAGLE    The feature is the target's final hidden state. `fc` merges it with the embedding.
    EAGLE-3  `fc` merges the states of several inner layers, the *aux layers*, into the feature. The
             first layer's attention reads the embedding and the feature side by side.

The caller supplies attention and the KV cache, as an `Attend` function. Gradients reach the
weights, so the same code can train a head, as examples/train_eagle_head.py does.
"""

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

# Queries, keys and values are clamped to this size. They are computed from states that a peer has
# sent, and a huge key in the cache would spoil the attention of the slot's later sessions.
MAX_ACTIVATION = 1e4


def weight_shapes(config: Any, *, eagle3: bool, num_aux: int) -> dict[str, tuple[int, ...]]:
    """Return the name and shape of each weight that a head needs.

    The embedding and the output layer are left out. `num_aux` is the number of the target's inner
    layers that the head reads, which is 0 if it reads the final state.
    """
    hidden_size = config.hidden_size
    intermediate_size = config.intermediate_size
    head_dim = config.head_dim
    q_size = config.num_attention_heads * head_dim
    kv_size = config.num_key_value_heads * head_dim
    target_size = getattr(config, "target_hidden_size", None) or hidden_size
    shapes: dict[str, tuple[int, ...]] = {}
    if eagle3:
        shapes["norm"] = (hidden_size,)
        if num_aux:
            shapes["fc"] = (hidden_size, num_aux * target_size)
    else:
        shapes["fc"] = (hidden_size, 2 * hidden_size)
    if num_aux and getattr(config, "norm_before_fc", False):
        shapes["input_norm"] = (num_aux * target_size,)
    if getattr(config, "fc_norm", False):
        shapes |= {f"fc_norm.{index}": (target_size,) for index in range(num_aux)}
    for index in range(config.num_hidden_layers):
        reads_embedding = eagle3 and index == 0
        input_size = 2 * hidden_size if reads_embedding else hidden_size
        layer = {
            "self_attn.q_proj": (q_size, input_size),
            "self_attn.k_proj": (kv_size, input_size),
            "self_attn.v_proj": (kv_size, input_size),
            "self_attn.o_proj": (hidden_size, q_size),
            "post_attention_layernorm": (hidden_size,),
            "mlp.gate_proj": (intermediate_size, hidden_size),
            "mlp.up_proj": (intermediate_size, hidden_size),
            "mlp.down_proj": (hidden_size, intermediate_size),
        }
        if eagle3 or index > 0:  # EAGLE's first layer does not norm its input.
            layer["input_layernorm"] = (hidden_size,)
        if reads_embedding:
            layer["hidden_norm"] = (hidden_size,)
        if config.model_type == "qwen3":
            layer |= {"self_attn.q_norm": (head_dim,), "self_attn.k_norm": (head_dim,)}
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


class Head:
    """A head's layers. The names of its weights tell whether it is EAGLE or EAGLE-3.

    `weights` has those of `weight_shapes` with any biases, `embed_tokens.weight` and
    `lm_head.weight`.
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
                # A few values in the target's states are huge, and in 8 bits they would blur the
                # rest. So `fc`, which reads those states, is never quantized.
                if int8 and name != "fc":
                    self._linears[name] = int8_linear(weight, bias).forward
                else:
                    self._linears[name] = functools.partial(linear, weight=weight, bias=bias)
        rotary = LlamaRotaryEmbedding(config)
        self._rotary = Rotary(rotary.inv_freq, rotary.attention_scaling, self._embedding.device)

    def features(self, states: Tensor) -> Tensor:
        """Turn the target's states into features: [num_tokens, hidden_size].

        `states` is [num_tokens, num_aux * the target's hidden size]. A head that reads the target's
        final state takes that as its feature, unchanged.
        """
        if not (self._is_eagle3 and "fc" in self._linears):
            return states
        states = self._norm("input_norm", states)
        num_norms = sum(name.startswith("fc_norm.") for name in self._norms)
        if num_norms:
            layers = enumerate(states.chunk(num_norms, -1))
            states = torch.cat([self._norm(f"fc_norm.{i}", layer) for i, layer in layers], -1)
        return self._linears["fc"](states)

    def forward(
        self,
        token_ids: Tensor,  # [num_tokens]
        positions: Tensor,  # [num_tokens]
        features: Tensor,  # [num_tokens, hidden_size]
        attend: Attend,
    ) -> Tensor:
        """Return the features for the next step of a draft: [num_tokens, hidden_size]."""
        config = self.config
        embedded = embedding(token_ids, self._embedding)
        rotate = self._rotary.at(positions, features.dtype)
        residual = features
        if not self._is_eagle3:
            residual = self._linears["fc"](torch.cat((embedded, features), -1))
        for index in range(config.num_hidden_layers):
            layer = f"layers.{index}"
            if self._is_eagle3 and index == 0:
                normed = self._norm(f"{layer}.hidden_norm", residual)
                if getattr(config, "norm_before_residual", False):
                    residual = normed
                inputs = torch.cat((self._norm(f"{layer}.input_layernorm", embedded), normed), -1)
            else:
                inputs = self._norm(f"{layer}.input_layernorm", residual)
            q = self._project_heads(f"{layer}.self_attn.q", inputs)
            k = self._project_heads(f"{layer}.self_attn.k", inputs)
            v = self._project_heads(f"{layer}.self_attn.v", inputs)
            scale = config.head_dim**-0.5
            attended = attend(index, rotate(q), rotate(k), v, scale, self._sliding_window(index))
            residual = residual + self._linears[f"{layer}.self_attn.o_proj"](attended.flatten(1))

            inputs = self._norm(f"{layer}.post_attention_layernorm", residual)
            gate = self._linears[f"{layer}.mlp.gate_proj"](inputs)
            up = self._linears[f"{layer}.mlp.up_proj"](inputs)
            residual = residual + self._linears[f"{layer}.mlp.down_proj"](silu(gate) * up)
        return self._norm("norm", residual) if getattr(config, "norm_output", False) else residual

    def logits(self, features: Tensor) -> Tensor:
        """Return the logits for rows of `forward`'s result: [num_rows, draft_vocab_size].

        They cover the head's own vocabulary, which may be smaller than the target's.
        """
        is_normed = getattr(self.config, "norm_output", False)
        return self._linears["lm_head"](features if is_normed else self._norm("norm", features))

    def _project_heads(self, name: str, inputs: Tensor) -> Tensor:
        """Return the queries, keys or values: [num_tokens, num_heads or num_kv_heads, head_dim]."""
        heads = self._linears[f"{name}_proj"](inputs).unflatten(1, (-1, self.config.head_dim))
        return self._norm(f"{name}_norm", heads).nan_to_num().clamp(-MAX_ACTIVATION, MAX_ACTIVATION)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        """Apply the named norm if the checkpoint has it. Checkpoints differ in which they have."""
        weight = self._norms.get(name)
        return x if weight is None else rms_norm(x, x.shape[-1:], weight, self.config.rms_norm_eps)

    def _sliding_window(self, index: int) -> int:
        """Return the length of a layer's sliding window, or 0 if it has none."""
        layer_types = getattr(self.config, "layer_types", None)
        is_sliding = layer_types and layer_types[index] == "sliding_attention"
        return self.config.sliding_window if is_sliding else 0
