"""Turns the models into advice, and says what memory an engine gains with no draft model."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from starsd_vllm.errors import StarSDError, first_line
from starsd_vllm.evaluate.capacity import batched, paper
from starsd_vllm.evaluate.capacity.deployment import Deployment
from starsd_vllm.evaluate.costs import MIN_GAIN
from starsd_vllm.hub import model_config

MAX_ENGINES = 100_000
# A replica carries as many engines as keep this part of the gain that one has alone.
KEPT_GAIN = 0.8
BYTES_PER_VALUE = 2  # engines run in 16 bits


class Forecast(NamedTuple):
    """Tokens a second, for the whole fleet."""

    engines: int
    plain: float
    paper: float
    batched: float
    replicas: int
    with_replicas: float
    local: float  # if the replicas' hardware were engines too, and all drafted for themselves


def _largest(holds: Callable[[int], bool]) -> int:
    """The largest fleet for which it holds, given that it holds for all smaller ones."""
    return bisect.bisect_left(range(1, MAX_ENGINES + 1), True, key=lambda n: not holds(n))


def most_engines_above(
    rate: float, throughput: Callable[[Deployment, int], float], d: Deployment
) -> int:
    """The largest fleet in which each engine still makes more than `rate` tokens a second."""
    return _largest(lambda n: throughput(d, n) > n * rate * (1 + 1e-9))


def reason_against(d: Deployment, measured_gain: float | None) -> str:
    """Why no service would pay, if none would. `measured_gain` is a bench's, over n-gram drafts."""
    if d.tokens_per_step < MIN_GAIN * d.ngram_tokens_per_step:
        return (
            f"the service's drafts make {d.tokens_per_step:.2f} tokens per step, and n-gram drafts "
            f"{d.ngram_tokens_per_step:.2f} without it"
        )
    alone = batched.throughput(d, 1)
    if alone < MIN_GAIN * d.plain_rate():
        return "verifying drafts costs this target more time than they save"
    if alone < MIN_GAIN * d.ngram_rate():
        return "even an idle service's drafts would come too late to add to n-gram drafts"
    if measured_gain is not None and measured_gain < MIN_GAIN:
        return f"the bench ran at best {measured_gain:.2f} times as fast as with n-gram drafts"
    return ""


def engines_per_replica(d: Deployment) -> int:
    floor = max(d.plain_rate(), d.ngram_rate())
    gain = batched.throughput(d, 1) - floor
    if gain <= 0:  # more replicas would not help
        return MAX_ENGINES
    return max(1, most_engines_above(floor + KEPT_GAIN * gain, batched.throughput, d))


def forecast(d: Deployment, n: int, service_cost: float) -> Forecast:
    replicas = math.ceil(n / engines_per_replica(d))
    each = math.ceil(n / replicas)
    return Forecast(
        engines=n,
        plain=n * d.plain_rate(),
        paper=paper.throughput(d, n),
        batched=batched.throughput(d, n),
        replicas=replicas,
        with_replicas=n * batched.throughput(d, each) / each,
        local=(n + replicas * service_cost) * d.local_rate(),
    )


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
