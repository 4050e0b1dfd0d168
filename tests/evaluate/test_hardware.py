"""Costs from a config.json, against transformers' own models and against published measurements."""

import copy
import random

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.support.published_configs import CONFIGS
from benchmarks.support.shapes import SHAPES
from starsd_vllm.cost import Cost
from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.hardware.gpus import GPUS
from starsd_vllm.evaluate.hardware.passes import cost_on, kv_capacity_bytes
from starsd_vllm.evaluate.hardware.shapes import FAMILIES, Shape, UnknownShape

KIB = 1 << 10
H100 = GPUS["h100"]
LLAMA = CONFIGS["llama-3.3-70b"]
FP8 = {"quantization_config": {"quant_method": "fp8"}}

# transformers has no defaults for these, or none that give the family's usual layers.
CHANGES = {
    "deepseek_v2": {"num_experts_per_tok": 6, "first_k_dense_replace": 1},
    "lfm2": {"full_attn_idxs": [2, 5]},
    "ministral": {"head_dim": 128},
    "qwen3_vl_text": {"tie_word_embeddings": False},
}
GEMMA_MOE = {
    "enable_moe_block": True,
    "num_experts": 16,
    "top_k_experts": 2,
    "moe_intermediate_size": 704,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
    "hidden_size_per_layer_input": 0,
}


def defaults(family, **changes):
    """transformers' defaults for a family are usually the sizes of its first published model."""
    return AutoConfig.for_model(family, **CHANGES.get(family, {}) | changes).to_dict()


def parameters_of(fields):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**copy.deepcopy(fields)))
    return sum(parameter.numel() for parameter in model.parameters())


def cost_of(config, num_gpus=1):
    return cost_on(Shape.of(config), H100, num_gpus)


# transformers has no causal model of these alone. They have the layers of families that it has.
@pytest.mark.parametrize(
    "family", sorted(FAMILIES.keys() - {"kimi_k2", "qwen3_vl_text", "qwen3_vl_moe_text"})
)
def test_each_family_weighs_what_transformers_builds(family):
    fields = defaults(family)
    # GPT-2's table of positions is 0.6% of it.
    tolerance = 0.01 if family == "gpt2" else 0.002
    assert Shape.of(fields).weight_bytes == pytest.approx(2 * parameters_of(fields), rel=tolerance)


@pytest.mark.parametrize(
    "fields",
    [
        *SHAPES.values(),
        SHAPES["gemma-4-e2b"] | GEMMA_MOE | {"num_kv_shared_layers": 0},
        defaults("gemma4_text", **GEMMA_MOE),
        {
            "model_type": "gemma3_text",
            "hidden_size": 2560,
            "intermediate_size": 10240,
            "num_hidden_layers": 34,
        },
    ],
    ids=lambda fields: fields["model_type"],
)
def test_what_a_config_leaves_unsaid_is_as_in_transformers(fields):
    assert Shape.of(fields).weight_bytes == pytest.approx(2 * parameters_of(fields), rel=0.002)


@pytest.mark.parametrize(
    ("name", "billions"),
    [("llama-3.3-70b", 70.6), ("llama-3.2-1b", 1.236), ("qwen3-32b", 32.8), ("qwen3-0.6b", 0.596)],
)
def test_the_published_configs_have_the_published_sizes(name, billions):
    assert Shape.of(CONFIGS[name]).weight_bytes == pytest.approx(2e9 * billions, rel=0.002)


@pytest.mark.parametrize(
    "quantization",
    [
        {"quant_method": "fp8", "modules_to_not_convert": ["model.layers.0.self_attn.q_norm"]},
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        {"config_groups": {"all": {"weights": {"num_bits": 8, "type": "float"}}}},
    ],
)
def test_an_fp8_model_weighs_what_its_files_do(quantization):
    nested = {"text_config": LLAMA, "quantization_config": quantization}
    assert Shape.of(nested).weight_bytes == pytest.approx(72.7e9, rel=0.002)


def test_attention_that_was_not_quantized_stays_in_16_bits():
    skipping = {"quantization_config": {"quant_method": "fp8", "ignore": ["re:.*self_attn.*"]}}
    added = Shape.of(LLAMA | skipping).weight_bytes - Shape.of(LLAMA | FP8).weight_bytes
    assert added == 80 * 8192 * (8192 + 1024 + 1024 + 8192)


def test_gpt_oss_weighs_what_its_files_do():
    fields = defaults("gpt_oss") | {"quantization_config": {"quant_method": "mxfp4"}}
    assert Shape.of(fields).weight_bytes == pytest.approx(60.8 * 2**30, rel=0.005)


def test_kv_heads_are_replicated_on_more_gpus_than_there_are_heads():
    llama = Shape.of(LLAMA)
    assert llama.request_bytes(1, 1) == llama.request_bytes(1, 8) == 320 * KIB
    assert Shape.of(LLAMA | {"num_key_value_heads": 2}).request_bytes(1, 8) == 320 * KIB


def test_every_gpu_holds_all_of_a_latent_cache():
    deepseek = Shape.of(defaults("deepseek_v3"))
    assert deepseek.request_bytes(1, 1) == 70_272
    assert deepseek.request_bytes(1, 8) == 8 * 70_272


def test_a_checkpoint_with_kv_scales_has_half_the_cache():
    scaled = {"quantization_config": {"quant_algo": "FP8", "kv_cache_scheme": "FP8"}}
    assert Shape.of(LLAMA | scaled).request_bytes(1, 1) == 160 * KIB
    assert Shape.of(LLAMA | FP8).request_bytes(1, 1) == 320 * KIB


TINY = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": 50,
    "sliding_window": 9,
}


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "mistral"},
        {"model_type": "qwen3"},
        {"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 2},
        {"model_type": "gemma2"},
        {"model_type": "gemma3_text"},
        {
            "model_type": "gemma4_text",
            "num_kv_shared_layers": 2,
            "layer_types": ["sliding_attention", "full_attention"] * 3,
            "vocab_size_per_layer_input": 50,
        },
    ],
    ids=lambda changes: changes["model_type"],
)
def test_a_request_holds_what_transformers_caches(changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**TINY | changes))
    cache = model(torch.ones(1, 30, dtype=torch.long), use_cache=True).past_key_values
    num_values = 0
    for layer in cache.layers:
        if layer.keys is None:
            continue
        # transformers keeps one token less than a window, since the next token completes it.
        num_tokens = layer.keys.shape[2] + layer.is_sliding
        num_values += 2 * num_tokens * layer.keys[0, :, 0].numel()
    assert Shape.of(TINY | changes).request_bytes(30, 1) == 2 * num_values


def test_a_hybrid_holds_a_state_for_each_draft_token():
    shape = Shape.of(SHAPES["qwen3.5-0.8b"] | {"mamba_ssm_dtype": "float32"})
    # Its 18 recurrent layers have 16 matrices of 128 by 128, and 3 past inputs of 6,144 values.
    state_bytes = 18 * (16 * 128 * 128 * 4 + 3 * 6144 * 2)
    assert shape.request_bytes(1000, 2, k=4) == 5 * state_bytes + 1000 * 12 * KIB


def test_the_room_for_kv_is_what_the_weights_leave():
    weight_bytes = Shape.of(LLAMA).weight_bytes
    assert kv_capacity_bytes(H100, 1, weight_bytes) < 0
    assert 150e9 < kv_capacity_bytes(H100, 4, weight_bytes) < 4 * 85e9 - weight_bytes


# These are sums of an H100's measured kernels, in milliseconds, plain and at k=4.
@pytest.mark.parametrize(
    ("name", "num_gpus", "num_rows", "context", "plain_ms", "verify_ms"),
    [
        ("llama-3.3-70b", 4, 16, 1024, 15.3, 16.4),
        ("llama-3.3-70b", 4, 16, 15000, 21.6, 22.7),
        ("llama-3.3-70b", 4, 64, 4096, 23.3, 30.7),
        ("qwen3-32b", 2, 16, 1024, 14.8, 14.3),
        ("qwen3-32b", 2, 16, 15000, 24.6, 24.1),
        ("qwen3-32b", 2, 64, 4096, 26.5, 29.6),
        ("llama-3.2-1b", 1, 256, 4096, 13.2, None),
        ("qwen3-0.6b", 1, 256, 4096, 39.8, None),
    ],
)
def test_a_step_takes_a_little_longer_than_its_large_kernels(
    name, num_gpus, num_rows, context, plain_ms, verify_ms
):
    cost = cost_of(CONFIGS[name], num_gpus)
    assert 1 < 1e3 * cost.pass_s(num_rows, num_rows, context) / plain_ms < 1.2
    if verify_ms:
        assert 1 < 1e3 * cost.pass_s(5 * num_rows, num_rows, context) / verify_ms < 1.2


@pytest.mark.parametrize(
    ("name", "bytes_per_s", "flops"),
    [
        ("a100", 2.04e12, 312e12),
        ("h100", 3.35e12, 989e12),
        ("h200", 4.8e12, 989e12),
        ("b200", 7.7e12, 2250e12),
    ],
)
def test_no_gpu_beats_its_data_sheet_or_falls_to_half_of_it(name, bytes_per_s, flops):
    cost = cost_on(Shape.of(LLAMA), GPUS[name], 1)
    assert 1 < cost.pass_s(1, 1, 1) / (139e9 / bytes_per_s) < 2
    assert 1 < cost.prompt_s(1) / (137e9 / flops) < 2


def test_a_prompt_pays_for_no_logits():
    small = CONFIGS["qwen3-0.6b"]
    assert cost_of(small).prompt_s(1000) == cost_of(small | {"vocab_size": 100}).prompt_s(1000)


def test_the_experts_that_are_read_are_those_that_a_skewed_router_picks():
    rng = np.random.default_rng(0)
    chances = rng.beta(1, 15, size=100_000)
    cost = Cost(0, 0, experts_s=1.0, expert_share=1 / 16)
    for num_tokens in (0, 1, 8, 64, 1024):
        picked = rng.binomial(num_tokens, chances) > 0
        assert cost.pass_s(num_tokens) == pytest.approx(picked.mean(), abs=0.005)


def test_one_token_reads_only_its_own_experts():
    cost = cost_of(defaults("mixtral"))
    # Mixtral-8x7B uses 12.9B of its 46.7B parameters for a token.
    assert 1 < cost.pass_s(1, 1, 1) / (2 * 12.9e9 / 3.35e12) < 1.7
    assert 1 < cost.pass_s(64, 64, 1) / (2 * 46.7e9 / 3.35e12) < 1.7


def test_context_past_a_window_is_free():
    full = cost_of(defaults("mistral", sliding_window=None))
    sliding = cost_of(defaults("mistral", sliding_window=4096))
    assert sliding.pass_s(8, 8, 1000) == pytest.approx(full.pass_s(8, 8, 1000))
    assert sliding.pass_s(8, 8, 30_000) == pytest.approx(full.pass_s(8, 8, 4096))


def test_a_stated_cost_is_linear():
    cost = Cost(0.016, 25e-6)
    assert cost.pass_s(80, 16, 4096) == 0.016 + 80 * 25e-6
    assert cost.prompt_s(1000, 4096) == pytest.approx(1000 * 25e-6)


def test_arrays_give_what_scalars_do():
    cost = cost_of(defaults("gpt_oss"), 2)
    loads = np.random.default_rng(0).integers(0, 3000, size=(20, 3))
    assert cost.pass_s(*loads.T) == pytest.approx([cost.pass_s(*each) for each in loads.tolist()])
    pairs = loads[:, :2]
    assert cost.prompt_s(*pairs.T) == pytest.approx([cost.prompt_s(*p) for p in pairs.tolist()])


@pytest.mark.parametrize(
    ("changes", "num_gpus", "cause"),
    [
        ({}, 0, "at least 1"),
        ({}, 3, "64 attention heads"),
        ({"num_attention_heads": 48}, 6, "8 KV heads"),
        ({"intermediate_size": 1001}, 2, "width 1001"),
        ({}, 16, "more than 8 GPUs"),
    ],
)
def test_a_split_that_cannot_run_is_refused(changes, num_gpus, cause):
    with pytest.raises(StarSDError, match=cause):
        cost_of(LLAMA | changes, num_gpus)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "nemotron_h"}, "nemotron_h"),
        ({"model_type": None}, "no model_type"),
        ({"hidden_size": None}, "no hidden_size"),
        ({"hidden_size": "8192"}, "hidden_size is '8192'"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_key_value_heads": 7}, "7 KV heads"),
        ({"layer_types": ["mamba"] * 80}, "mamba"),
        ({"layer_types": ["full_attention"]}, "1 layer_types for 80"),
        ({"per_layer_config": {"07": {"intermediate_size": 8}}}, "intermediate_size differs"),
        ({"num_local_experts": 8}, "no num_experts_per_tok"),
        ({"model_type": "mixtral"}, "no num_experts"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "NVFP4"),
        (
            {"quantization_config": {"config_groups": {"all": {"weights": {"num_bits": 4}}}}},
            "neither FP8",
        ),
    ],
)
def test_what_we_cannot_model_is_named(changes, cause):
    with pytest.raises(UnknownShape, match=cause):
        Shape.of(LLAMA | changes)


def test_a_damaged_config_gives_a_cost_or_an_error_of_ours():
    rng = random.Random(0)
    configs = [defaults(family) for family in sorted(FAMILIES.keys() - {"kimi_k2"})]
    junk = [None, 0, 1, -1, 1.5, True, "x", [], [[]], {}, {"x": 1}, 10**30, float("nan")]
    for _ in range(1500):
        config = rng.choice(configs)
        name = rng.choice([*config, "quantization_config", "text_config"])
        try:
            cost = cost_of(config | {name: rng.choice(junk)})
        except StarSDError:
            continue
        assert 0 < cost.pass_s(5, 1, 100) < 10
