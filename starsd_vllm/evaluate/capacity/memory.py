"""What an engine gains by not hosting the draft model."""

from __future__ import annotations

from typing import Any, NamedTuple

from starsd_vllm.errors import StarSDError, first_line
from starsd_vllm.model_files import model_config

BYTES_PER_VALUE = 2  # engines run in 16 bits


class Footprint(NamedTuple):
    weight_bytes: int
    kv_bytes_per_token: int

    @classmethod
    def of(cls, config: dict[str, Any]) -> Footprint:
        """An estimate from a dense, Llama-like model's config.json."""
        tied = config.get("tie_word_embeddings", False)
        config = config.get("text_config", config)
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        head_dim = config.get("head_dim") or hidden // heads
        kv = 2 * (config.get("num_key_value_heads") or heads) * head_dim
        layer = hidden * (2 * heads * head_dim + kv + 3 * config["intermediate_size"])
        embeddings = config["vocab_size"] * hidden * (1 if tied else 2)
        layers = config["num_hidden_layers"]
        return cls(BYTES_PER_VALUE * (layers * layer + embeddings), BYTES_PER_VALUE * layers * kv)


def load_footprint(model: str) -> Footprint:
    try:
        return Footprint.of(model_config(model))
    except KeyError as error:
        raise StarSDError(f"cannot size {model}: its config.json has no {error}.") from None
    except Exception as error:  # the hub has many kinds
        raise StarSDError(f"cannot read the config.json of {model}: {first_line(error)}") from None


def context_tokens(free_bytes: int, target: Footprint, draft: Footprint | None) -> int:
    """The tokens that fit in what the target's weights leave free."""
    draft = draft or Footprint(0, 0)
    per_token = target.kv_bytes_per_token + draft.kv_bytes_per_token
    return max(0, free_bytes - draft.weight_bytes) // per_token
