"""Reads a raw config.json: which families we know, what they leave unsaid, and their precision."""

from __future__ import annotations

import copy
import re
from dataclasses import dataclass
from typing import Any

from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.hardware.parts import BF16, FP8, MXFP4


class UnknownShape(StarSDError):
    """We can't model this config. The message names the cause."""


# No published model comes near these, so a larger number is a mistake.
MAX_SIZE = 1 << 24
MAX_LAYERS = 1024

_TIED = {"tie_word_embeddings": True}
_GEMMA = _TIED | {"head_dim": 256}
_GEMMA_3_AND_4 = _GEMMA | {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "full_attention_interval": 6,
}
_MOE = {"has_experts": True}
_DELTA_RULE = {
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
    "qwen3_5_moe_text": _MOE | _DELTA_RULE,
    "qwen3_5_text": _DELTA_RULE,
    "qwen3_moe": _MOE | _QWEN,
    "qwen3_next": _MOE | _DELTA_RULE,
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
    """The fields of a text model. Each is checked as it is read, since a user supplied them."""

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
        """transformers saves the heads of Gemma 4's global layers under those layers' numbers."""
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
        """A field with a default of 0 is optional. Any other must be positive."""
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
    """The bytes for each value. Embeddings, routers and the head are always in 16 bits."""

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
        # vLLM keeps the KV cache in FP8 if the checkpoint has scales for it.
        has_kv_scales = fields.get("kv_cache_scheme") or fields.get("kv_cache_quant_algo")
        return Precision(
            mixers=BF16 if _SKIPS_ATTENTION.search(skipped) else FP8,
            mlps=FP8,
            experts=FP8,
            kv_cache=FP8 if has_kv_scales else BF16,
        )


_LISTS_OF_SKIPPED_MODULES = ("ignore", "ignored_layers", "modules_to_not_convert")
# This matches a text model's whole attention or its queries' projection, and not a norm within it.
_SKIPS_ATTENTION = re.compile(r"'(?![^']*vis)[^']*self_attn(\.q_proj|\.?\*)?'")


def _is_fp8(fields: dict[str, Any]) -> bool:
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
