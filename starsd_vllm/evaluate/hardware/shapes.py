"""A model's shape: the parts of its layers, as its config.json describes them.

A layer is a mixer (attention or a recurrence) and then an MLP or experts. Norms, biases and
convolutions' weights are left out, since they are under 1% of any model. So is a vision tower.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from starsd_vllm.evaluate.hardware.config import MAX_LAYERS, Config, Precision, UnknownShape
from starsd_vllm.evaluate.hardware.parts import BF16, Attention, Experts, Matrix, Part, Recurrence

__all__ = ["Shape", "UnknownShape"]

FULL = "full_attention"
SLIDING = "sliding_attention"
CHUNKED = "chunked_attention"
DELTA_RULE = "linear_attention"
CONVOLUTION = "conv"


@dataclass(frozen=True)
class Shape:
    num_layers: int
    hidden_size: int
    parts: tuple[Part, ...]  # of all the layers together
    head: Matrix  # which makes the logits
    table_bytes: float  # of the embeddings that are only looked up, which a tied one is not

    @staticmethod
    def of(config: dict[str, Any]) -> Shape:
        """The shape that a raw config.json describes. Raises UnknownShape if we can't model it."""
        return _Reader(Config(config)).shape()

    @cached_property
    def weight_bytes(self) -> float:
        layers = sum(part.weight_bytes for part in self.parts if isinstance(part, Matrix | Experts))
        return layers + self.head.weight_bytes + self.table_bytes

    def request_bytes(self, context: float, tensor_parallel_size: int, k: int = 0) -> float:
        """The KV cache and recurrent states that a request holds, on all the GPUs together."""
        total = 0.0
        for part in self.parts:
            if isinstance(part, Attention) and part.has_own_cache:
                num_tokens = min(context, part.window) if part.window else context
                num_heads = part.kv_heads_on_each(tensor_parallel_size) * tensor_parallel_size
                total += num_tokens * num_heads * part.head_bytes
            elif isinstance(part, Recurrence):
                # vLLM keeps the state after each draft token, since any of them may be rejected.
                total += (k + 1) * part.state_bytes
        return total


class _Reader:
    """Turns a config's fields into parts."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._precision = Precision.of(config)
        self._hidden = config.size("hidden_size")
        self._num_layers = config.size("num_hidden_layers", most=MAX_LAYERS)
        # Gemma 4's last layers read the KV cache of earlier ones.
        num_sharing = config.size("num_kv_shared_layers", 0, most=self._num_layers - 1)
        self._first_sharing = self._num_layers - num_sharing

    def shape(self) -> Shape:
        config = self._config
        head = Matrix(self._hidden, config.size("vocab_size"))
        table_bytes = 0.0 if config.get("tie_word_embeddings") else head.weight_bytes
        parts: list[Part] = []
        for layer, kind in enumerate(self._layer_types()):
            parts += self._mixer(layer, kind)
            parts += self._feed_forward(layer)
        # The small Gemma 4 models give every layer an embedding of its own.
        if width := config.size("hidden_size_per_layer_input", 0):
            all_widths = self._num_layers * width
            num_rows = config.size("vocab_size_per_layer_input", head.outputs)
            table_bytes += num_rows * all_widths * BF16
            parts.append(Matrix(self._hidden, all_widths))
            parts += [Matrix(self._hidden, width, is_split=False)] * 2 * self._num_layers
        return Shape(self._num_layers, self._hidden, tuple(parts), head, table_bytes)

    def _layer_types(self) -> list[Any]:
        config = self._config
        layers = range(self._num_layers)
        if listed := config.items("layer_types"):
            if len(listed) != self._num_layers:
                raise UnknownShape(f"it has {len(listed)} layer_types for {len(layers)} layers")
            return listed
        if config.family == "lfm2" and (full := config.items("full_attn_idxs")):
            return [FULL if layer in full else CONVOLUTION for layer in layers]
        if interval := config.size("full_attention_interval", 0):
            other = SLIDING
            if config.get("linear_key_head_dim"):
                other = DELTA_RULE
            elif config.get("attention_chunk_size"):
                other = CHUNKED
            return [other if (layer + 1) % interval else FULL for layer in layers]
        if config.get("use_sliding_window", True) and config.size("sliding_window", 0):
            first_sliding = config.size("max_window_layers", 0)
            return [FULL if layer < first_sliding else SLIDING for layer in layers]
        return [FULL for _ in layers]

    def _mixer(self, layer: int, kind: Any) -> list[Part]:
        config = self._config
        if kind == DELTA_RULE:
            return self._delta_rule()
        if kind == CONVOLUTION:
            return self._convolution()
        if kind == SLIDING:
            return self._attention(layer, window=config.size("sliding_window"))
        if kind == CHUNKED:
            return self._attention(layer, window=config.size("attention_chunk_size"))
        if kind != FULL:
            raise UnknownShape(f"we have no model of cost for its layers of type {kind!r:.60}")
        if config.family in ("deepseek_v2", "deepseek_v3", "kimi_k2"):
            return self._latent_attention()
        return self._attention(layer, window=0)

    def _attention(self, layer: int, window: int) -> list[Part]:
        config = self._config.for_layer(layer)
        num_heads = config.size("num_attention_heads")
        num_kv_heads = config.size("num_key_value_heads", num_heads)
        head_dim = config.size("head_dim", max(self._hidden // num_heads, 1))
        num_kv_projections = 2
        if config.family == "gemma4_text" and not window:
            if not config.get("per_layer_config"):
                head_dim = config.size("global_head_dim")
            if config.get("attention_k_eq_v"):
                num_kv_heads = config.size("num_global_key_value_heads", num_kv_heads)
                num_kv_projections = 1
        if num_heads % num_kv_heads:
            raise UnknownShape(f"its {num_heads} heads can't share {num_kv_heads} KV heads evenly")
        has_own_cache = layer < self._first_sharing
        projected_heads = num_heads * (2 if config.get("attn_output_gate") else 1)
        if has_own_cache:
            projected_heads += num_kv_projections * num_kv_heads
        attention = Attention(
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_values=2 * head_dim,
            value_bytes=self._precision.kv_cache,
            pair_flops=4 * head_dim,
            prompt_pair_flops=4 * head_dim,
            window=window,
            has_own_cache=has_own_cache,
        )
        return self._projected(attention, projected_heads * head_dim, num_heads * head_dim)

    def _latent_attention(self) -> list[Part]:
        config = self._config
        value_bytes = self._precision.mixers
        num_heads = config.size("num_attention_heads")
        kv_rank = config.size("kv_lora_rank")
        query_rank = config.size("q_lora_rank", 0)
        rope_dim = config.size("qk_rope_head_dim")
        key_dim = config.size("qk_nope_head_dim")
        value_dim = config.size("v_head_dim")
        latent = kv_rank + rope_dim
        return [
            Matrix(self._hidden, query_rank + latent, value_bytes, is_split=False),
            Matrix(query_rank or self._hidden, num_heads * (key_dim + rope_dim), value_bytes),
            Matrix(kv_rank, num_heads * key_dim, value_bytes),
            Attention(
                num_heads=num_heads,
                num_kv_heads=1,
                head_values=latent,
                value_bytes=self._precision.kv_cache,
                pair_flops=2 * (latent + kv_rank),
                prompt_pair_flops=2 * (key_dim + rope_dim + value_dim),
            ),
            Matrix(kv_rank, num_heads * value_dim, value_bytes),
            Matrix(num_heads * value_dim, self._hidden, value_bytes),
        ]

    def _delta_rule(self) -> list[Part]:
        config = self._config
        num_key_heads = config.size("linear_num_key_heads")
        num_value_heads = config.size("linear_num_value_heads")
        key_dim = config.size("linear_key_head_dim")
        values = num_value_heads * config.size("linear_value_head_dim")
        convolved = 2 * num_key_heads * key_dim + values
        past_inputs = convolved * (config.size("linear_conv_kernel_dim") - 1)
        state_values = values * key_dim
        state_value_bytes = 4 if config.get("mamba_ssm_dtype") == "float32" else BF16
        recurrence = Recurrence(
            num_heads=math.gcd(num_key_heads, num_value_heads),
            state_bytes=state_values * state_value_bytes + past_inputs * BF16,
        )
        gates = Matrix(self._hidden, 2 * num_value_heads)
        return [gates, *self._projected(recurrence, convolved + values, values)]

    def _convolution(self) -> list[Part]:
        past_inputs = self._hidden * (self._config.size("conv_L_cache") - 1)
        recurrence = Recurrence(self._hidden, state_bytes=past_inputs * BF16, has_delta_rule=False)
        return self._projected(recurrence, 3 * self._hidden, self._hidden)

    def _projected(self, mixer: Part, inputs: int, outputs: int) -> list[Part]:
        """A mixer, between the projections that make its inputs and take its outputs."""
        value_bytes = self._precision.mixers
        before = Matrix(self._hidden, inputs, value_bytes)
        after = Matrix(outputs, self._hidden, value_bytes)
        return [before, mixer, after]

    def _feed_forward(self, layer: int) -> list[Part]:
        config = self._config
        if not self._has_experts(layer):
            return self._mlp(self._dense_width(layer))
        num_experts = config.size("num_experts")
        width_field = "moe_intermediate_size"
        if config.get(width_field) is None:
            width_field = "intermediate_size"
        experts = Experts(
            num_experts=num_experts,
            num_active=config.size("num_experts_per_tok", most=num_experts),
            hidden_size=self._hidden,
            width=config.size(width_field),
            value_bytes=self._precision.experts,
        )
        router = Matrix(self._hidden, num_experts, is_split=False)
        shared_width = config.size("shared_expert_intermediate_size", 0)
        shared_width += config.size("n_shared_experts", 0) * experts.width
        if config.family in ("gemma4_text", "llama4_text"):
            shared_width = config.size("intermediate_size")
        shared = self._mlp(shared_width) if shared_width else []
        return [router, experts, *shared]

    def _has_experts(self, layer: int) -> bool:
        config = self._config
        if config.family == "gemma4_text":
            return bool(config.get("enable_moe_block"))
        if not config.get("has_experts") and not config.get("num_experts"):
            return False
        return (
            layer >= config.size("first_k_dense_replace", 0)
            and layer % config.size("moe_layer_freq", 1) == 0
            and (layer + 1) % config.size("decoder_sparse_step", 1) == 0
            and layer not in config.items("mlp_only_layers")
        )

    def _dense_width(self, layer: int) -> int:
        config = self._config
        if config.family == "gpt2":
            return config.size("intermediate_size", 4 * self._hidden)
        if config.family == "llama4_text":
            return config.size("intermediate_size_mlp")
        width = config.size("intermediate_size")
        if config.get("block_auto_adjust_ff_dim"):
            if config.get("block_ffn_dim_multiplier", 1) != 1:
                raise UnknownShape("its block_ffn_dim_multiplier is not 1")
            multiple = config.size("block_multiple_of", 256)
            return multiple * math.ceil(2 * width // 3 / multiple)
        if config.get("use_double_wide_mlp") and layer >= self._first_sharing:
            return 2 * width
        return width

    def _mlp(self, width: int) -> list[Part]:
        num_projections = 2 if self._config.get("has_gated_mlp", True) else 1
        up = Matrix(self._hidden, num_projections * width, self._precision.mlps)
        down = Matrix(width, self._hidden, self._precision.mlps)
        return [up, down]
