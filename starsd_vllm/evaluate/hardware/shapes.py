"""The sizes in a model's config.json that its cost depends on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from starsd_vllm.errors import StarSDError


class UnknownShape(StarSDError):
    """We can't model this config. The message names the cause."""


@dataclass(frozen=True)
class Shape:
    num_layers: int
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    weight_bytes: float

    @staticmethod
    def of(config: dict[str, Any]) -> Shape:
        if config.get("model_type") not in ("llama", "qwen2", "qwen3"):
            raise UnknownShape(f"there is no model of cost for {config.get('model_type')!r}")
        try:
            layers = config["num_hidden_layers"]
            hidden = config["hidden_size"]
            heads = config["num_attention_heads"]
            kv_heads = config.get("num_key_value_heads") or heads
            head_dim = config.get("head_dim") or hidden // heads
            layer = hidden * (2 * (heads + kv_heads) * head_dim + 3 * config["intermediate_size"])
            tables = config["vocab_size"] * hidden * (1 if config.get("tie_word_embeddings") else 2)
        except KeyError as error:
            raise UnknownShape(f"its config.json has no {error}") from None
        return Shape(layers, hidden, heads, kv_heads, head_dim, 2 * (layers * layer + tables))

    def request_bytes(self, context: float, tensor_parallel_size: int, k: int = 0) -> float:
        kv_heads = max(self.num_kv_heads, tensor_parallel_size)
        return context * self.num_layers * kv_heads * self.head_dim * 4
