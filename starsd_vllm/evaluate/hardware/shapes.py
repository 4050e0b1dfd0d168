"""Reads a model's config.json into its `Shape`: the parts that it is made of, with their sizes.

A layer is a *mixer*, which is attention or a recurrence, and then an MLP or experts. Each of those
becomes a few parts, with the sizes that their cost depends on. Every size is for the whole model,
before tensor parallelism splits it. Norms, biases and the weights of convolutions are left out,
since they are under 1% of any model. A vision tower is left out too.

The file has the parts and the `Shape` first. Then come the model families that we know, `Config`,
which checks a raw config and fills in its family's defaults, and `Precision`. Last is
`_ShapeReader`, which turns a config into parts.
"""

from __future__ import annotations

import copy
import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from starsd_vllm.errors import StarSDError

# The bytes of one value. vLLM runs a float16 or float32 checkpoint in 16 bits as well.
BF16 = 2.0
FP8 = 1.0
MXFP4 = 17 / 32  # 32 values of four bits share a scale of one byte.


@dataclass(frozen=True)
class Matrix:
    """One matrix product. vLLM fuses those that share an input, such as Q, K and V."""

    inputs: int
    outputs: int
    value_bytes: float = BF16
    is_split: bool = True  # by tensor parallelism. If not, every GPU has the whole matrix.

    @property
    def weight_bytes(self) -> float:
        return self.inputs * self.outputs * self.value_bytes


@dataclass(frozen=True)
class Attention:
    """One layer's attention, without its projections. MLA has one KV head, which is its latent."""

    num_heads: int
    num_kv_heads: int
    head_values: int  # the values in one token's key and value together, for one KV head
    value_bytes: float  # in the KV cache
    pair_flops: int  # for one token to attend to one other, in one head
    # The same in a prefill. It is less under MLA, since a prompt's latents are expanded first.
    prompt_pair_flops: int
    window: int = 0  # the length of the sliding window, or 0 for full attention
    has_own_cache: bool = True  # If not, the layer reads an earlier layer's KV cache.

    @property
    def head_bytes(self) -> float:
        return self.head_values * self.value_bytes

    def kv_heads_on_each(self, num_gpus: int) -> float:
        """The KV heads on each GPU. With more GPUs than heads, the heads are replicated."""
        return max(self.num_kv_heads / num_gpus, 1)


@dataclass(frozen=True)
class Recurrence:
    """One layer's gated delta rule or short convolution, without its projections."""

    num_heads: int
    state_bytes: float  # of the convolution's last inputs, and of the delta rule's matrices
    has_delta_rule: bool = True


@dataclass(frozen=True)
class Experts:
    """One layer's routed experts. Each is a gated MLP, which is split over all the GPUs."""

    num_experts: int
    num_active: int
    hidden_size: int
    width: int
    value_bytes: float = BF16

    @property
    def weights_of_one(self) -> int:
        """The number of weights in one expert's gate, up and down projections."""
        return 3 * self.hidden_size * self.width

    @property
    def weight_bytes(self) -> float:
        return self.num_experts * self.weights_of_one * self.value_bytes


Part = Matrix | Attention | Recurrence | Experts


class UnknownShape(StarSDError):
    """We can't model this config. The message names the cause."""


@dataclass(frozen=True)
class Shape:
    """A whole model, as far as its time and its memory depend on it."""

    num_layers: int
    hidden_size: int
    parts: tuple[Part, ...]  # of all the layers together
    head: Matrix  # the output layer, which makes the logits
    table_bytes: float  # of the embeddings that are only looked up. A tied one is `head` instead.

    @staticmethod
    def of(config: dict[str, Any]) -> Shape:
        """The shape that a raw config.json describes. Raises UnknownShape if we can't model it."""
        return _ShapeReader(Config(config)).shape()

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
                # vLLM stores the state after each draft token, since any of them may be rejected.
                total += (k + 1) * part.state_bytes
        return total


# No published model comes near these, so a larger number is a mistake.
MAX_SIZE = 1 << 24
MAX_LAYERS = 1024

# The kinds of mixer, by their names in a config's `layer_types`.
FULL = "full_attention"
SLIDING = "sliding_attention"
CHUNKED = "chunked_attention"
DELTA_RULE = "linear_attention"
CONVOLUTION = "conv"

# Defaults that several families share. `has_experts` and `has_gated_mlp` are fields of our own.
_TIED = {"tie_word_embeddings": True}
_GEMMA = _TIED | {"head_dim": 256}
_GEMMA_3_AND_4 = _GEMMA | {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "full_attention_interval": 6,
}
_MOE = {"has_experts": True}
_DELTA_RULE_SIZES = {
    "head_dim": 256,
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
}
_QWEN = {"use_sliding_window": False}

# The model types that we know, each with the values that hold where its config.json is silent.
# An unknown type is refused, since its config can look dense when its layers are not.
FAMILIES: dict[str, dict[str, Any]] = {
    "deepseek_v2": _MOE,
    "deepseek_v3": _MOE,
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"full_attention_interval": 2, "sliding_window": 4096},
    "gemma3_text": _GEMMA_3_AND_4 | {"vocab_size": 262208, "sliding_window": 4096},
    "gemma4_text": _GEMMA_3_AND_4
    | {"global_head_dim": 512, "hidden_size_per_layer_input": 256, "sliding_window": 512},
    "glm4": {"head_dim": 128},
    "glm4_moe": _MOE,
    "gpt2": _TIED | {"has_gated_mlp": False},
    "gpt_neox": {"has_gated_mlp": False},
    "gpt_oss": _MOE | {"head_dim": 64, "full_attention_interval": 2, "sliding_window": 128},
    "granite": {},
    "kimi_k2": _MOE,
    "lfm2": _TIED | {"conv_L_cache": 3, "block_auto_adjust_ff_dim": True},
    "llama": {},
    "llama4_text": _MOE | {"full_attention_interval": 4, "attention_chunk_size": 8192},
    "minimax_m2": _MOE | {"head_dim": 128},
    "ministral": {},
    "ministral3": {"head_dim": 128},
    "mistral": {"num_key_value_heads": 8},
    "mixtral": _MOE | {"num_key_value_heads": 8},
    "olmo2": {},
    "olmo3": {"full_attention_interval": 4, "sliding_window": 4096},
    "olmoe": _MOE,
    "phi3": {},
    "qwen2": _QWEN,
    "qwen2_moe": _MOE | _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "qwen3_5_moe_text": _MOE | _DELTA_RULE_SIZES,
    "qwen3_5_text": _DELTA_RULE_SIZES,
    "qwen3_moe": _MOE | _QWEN,
    "qwen3_next": _MOE | _DELTA_RULE_SIZES,
    "qwen3_vl_moe_text": _MOE,
    "qwen3_vl_text": {"head_dim": 128},
    "smollm3": _TIED | _QWEN,
}

# Other families' names for a field, and the name that we read it by.
_ALIASES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "block_ff_dim": "intermediate_size",
    "tie_embedding": "tie_word_embeddings",
    "n_routed_experts": "num_experts",
    "num_local_experts": "num_experts",
    "top_k_experts": "num_experts_per_tok",
    "sliding_window_pattern": "full_attention_interval",
    "interleave_moe_layer_step": "decoder_sparse_step",
}


class Config:
    """The fields of a config.json's text model, over its family's defaults.

    A user supplied the fields, so each is checked as it is read.
    """

    def __init__(self, raw: Any) -> None:
        outer = _mapping(raw, "its config.json")
        text = _mapping(outer.get("text_config") or outer, "text_config")
        self.family = text.get("model_type")
        if not isinstance(self.family, str):
            raise UnknownShape("its config.json has no model_type")
        if self.family not in FAMILIES:
            raise UnknownShape(f"we have no model of cost for the model_type {self.family!r:.60}")
        inherited = {
            name: outer[name]
            for name in ("quantization_config", "tie_word_embeddings")
            if name in outer
        }
        given = {name: value for name, value in text.items() if value is not None}
        renamed = {ours: given[theirs] for theirs, ours in _ALIASES.items() if theirs in given}
        self._fields = FAMILIES[self.family] | inherited | given | renamed

    def for_layer(self, layer: int) -> Config:
        """This config with one layer's own fields from `per_layer_config`.

        transformers saves the sizes of the attention heads in Gemma 4's global layers there.
        """
        by_layer = _mapping(self.get("per_layer_config", {}), "per_layer_config")
        changes = {}
        for number, fields in by_layer.items():
            if str(number).lstrip("0") == str(layer).lstrip("0"):
                changes = _mapping(fields, "an entry of per_layer_config")
        if unknown := changes.keys() - {"head_dim", "num_key_value_heads"}:
            raise UnknownShape(f"its {min(unknown):.60} differs from layer to layer")
        config = copy.copy(self)
        config._fields = self._fields | changes
        return config

    def get(self, name: str, default: Any = None) -> Any:
        return self._fields.get(name, default)

    def size(self, name: str, default: int | None = None, most: int = MAX_SIZE) -> int:
        """Read a whole number. It must be positive, unless a default of 0 marks it as optional."""
        value = self._fields.get(name, default)
        if value is None:
            raise UnknownShape(f"its config.json has no {name}")
        least = 0 if default == 0 else 1
        if type(value) is not int or not least <= value <= most:
            raise UnknownShape(
                f"its {name} is {value!r:.60}, and must be a whole number from {least} to {most:,}"
            )
        return value

    def items(self, name: str) -> list[Any]:
        value = self._fields.get(name, [])
        if not isinstance(value, list | tuple):
            raise UnknownShape(f"its {name} is {value!r:.60}, and must be a list")
        return list(value)


@dataclass(frozen=True)
class Precision:
    """The bytes of one value in each kind of part.

    Embeddings, routers and the output layer are always in 16 bits.
    """

    mixers: float = BF16  # the projections around attention or a recurrence
    mlps: float = BF16
    experts: float = BF16
    kv_cache: float = BF16

    @staticmethod
    def of(config: Config) -> Precision:
        fields = _mapping(config.get("quantization_config") or {}, "quantization_config")
        if not fields:
            return Precision()
        if fields.get("quant_method") == "mxfp4" and config.family == "gpt_oss":
            return Precision(experts=MXFP4)
        if not _is_fp8(fields):
            method = fields.get("quant_algo") or fields.get("quant_method")
            raise UnknownShape(
                f"its quantization ({method!r:.60}) is neither FP8 nor gpt-oss's MXFP4"
            )
        skipped = str([fields.get(name) for name in _LISTS_OF_SKIPPED_MODULES])
        # vLLM stores the KV cache in FP8 if the checkpoint has scales for it.
        has_kv_scales = fields.get("kv_cache_scheme") or fields.get("kv_cache_quant_algo")
        return Precision(
            mixers=BF16 if _SKIPS_ATTENTION.search(skipped) else FP8,
            mlps=FP8,
            experts=FP8,
            kv_cache=FP8 if has_kv_scales else BF16,
        )


# A quantization config lists the modules that it leaves in 16 bits under one of these keys.
_LISTS_OF_SKIPPED_MODULES = ("ignore", "ignored_layers", "modules_to_not_convert")
# In the repr of such a list, this matches a whole attention module or its queries' projection. It
# matches neither a norm within that module, nor anything in a vision tower.
_SKIPS_ATTENTION = re.compile(r"'(?![^']*vis)[^']*self_attn(\.q_proj|\.?\*)?'")


def _is_fp8(fields: dict[str, Any]) -> bool:
    """Whether a quantization config, in any of three layouts, says that the weights are FP8."""
    if fields.get("quant_method") in ("fp8", "fbgemm_fp8"):
        return True
    if algorithm := fields.get("quant_algo"):
        return str(algorithm).startswith("FP8")
    groups = _mapping(fields.get("config_groups") or {}, "config_groups")
    for group in groups.values():
        weights = _mapping(_mapping(group, "a config group").get("weights"), "a group's weights")
        if weights.get("num_bits") != 8 or weights.get("type") != "float":
            return False
    return bool(groups)


def _mapping(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UnknownShape(f"{name} is not a JSON object")
    return value


class _ShapeReader:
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
        """The kind of each layer's mixer. Families state that in several ways."""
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
        """Multi-head or grouped-query attention, with its projections."""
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
        return self._projected(
            attention, inputs=projected_heads * head_dim, outputs=num_heads * head_dim
        )

    def _latent_attention(self) -> list[Part]:
        """MLA, with its projections."""
        config = self._config
        value_bytes = self._precision.mixers
        num_heads = config.size("num_attention_heads")
        kv_rank = config.size("kv_lora_rank")
        query_rank = config.size("q_lora_rank", 0)
        rope_dim = config.size("qk_rope_head_dim")
        key_dim = config.size("qk_nope_head_dim")
        value_dim = config.size("v_head_dim")
        latent = kv_rank + rope_dim
        down = Matrix(self._hidden, query_rank + latent, value_bytes, is_split=False)
        queries = Matrix(query_rank or self._hidden, num_heads * (key_dim + rope_dim), value_bytes)
        keys_up = Matrix(kv_rank, num_heads * key_dim, value_bytes)
        attention = Attention(
            num_heads=num_heads,
            num_kv_heads=1,
            head_values=latent,
            value_bytes=self._precision.kv_cache,
            pair_flops=2 * (latent + kv_rank),
            prompt_pair_flops=2 * (key_dim + rope_dim + value_dim),
        )
        values_up = Matrix(kv_rank, num_heads * value_dim, value_bytes)
        output = Matrix(num_heads * value_dim, self._hidden, value_bytes)
        return [down, queries, keys_up, attention, values_up, output]

    def _delta_rule(self) -> list[Part]:
        """A gated delta rule, with its gates and its projections."""
        config = self._config
        num_key_heads = config.size("linear_num_key_heads")
        num_value_heads = config.size("linear_num_value_heads")
        key_dim = config.size("linear_key_head_dim")
        values = num_value_heads * config.size("linear_value_head_dim")
        convolved = 2 * num_key_heads * key_dim + values  # the queries, keys and values
        past_inputs = convolved * (config.size("linear_conv_kernel_dim") - 1)
        state_values = values * key_dim
        state_value_bytes = 4 if config.get("mamba_ssm_dtype") == "float32" else BF16
        recurrence = Recurrence(
            num_heads=math.gcd(num_key_heads, num_value_heads),
            state_bytes=state_values * state_value_bytes + past_inputs * BF16,
        )
        gates = Matrix(self._hidden, 2 * num_value_heads)
        return [gates, *self._projected(recurrence, inputs=convolved + values, outputs=values)]

    def _convolution(self) -> list[Part]:
        """LFM2's short convolution, with its projections."""
        past_inputs = self._hidden * (self._config.size("conv_L_cache") - 1)
        recurrence = Recurrence(self._hidden, state_bytes=past_inputs * BF16, has_delta_rule=False)
        return self._projected(recurrence, inputs=3 * self._hidden, outputs=self._hidden)

    def _projected(self, mixer: Part, inputs: int, outputs: int) -> list[Part]:
        """A mixer, between the projections that make its inputs and take its outputs."""
        value_bytes = self._precision.mixers
        before = Matrix(self._hidden, inputs, value_bytes)
        after = Matrix(outputs, self._hidden, value_bytes)
        return [before, mixer, after]

    def _feed_forward(self, layer: int) -> list[Part]:
        """A dense MLP, or else a router with its experts and any shared ones."""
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
        """The intermediate size of this layer's dense MLP."""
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
