"""Small models with random weights, and a comparison of our passes with `transformers`."""

import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from starsd_vllm.models.batch import Span, make_batch
from starsd_vllm.models.cache import CacheSize

VOCAB_SIZE = 211
_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MIXED = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama": {"rope_parameters": _LLAMA3_ROPE, "tie_word_embeddings": True, "head_dim": 80},
    "mistral": {"sliding_window": 21},
    "qwen2": {"use_sliding_window": True, **_MIXED},
    "qwen3": {"head_dim": 32},
    "gemma3_text": {"head_dim": 32, "query_pre_attn_scalar": 20, **_MIXED},
    "gpt2": {},
    "qwen3_5_text": {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 24,
        "linear_value_head_dim": 20,
    },
    "lfm2": {
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "conv_bias": True,
        "block_auto_adjust_ff_dim": False,
    },
    "gemma4_text": {
        "num_hidden_layers": 5,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", *_MIXED["layer_types"] * 2],
        "sliding_window": 21,
        "head_dim": 16,
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 24,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 3.0,
    },
}
HYBRIDS = ("qwen3_5_text", "lfm2", "gemma4_text")
LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3")


def tiny_model(family, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **{**_COMMON, **FAMILIES.get(family, {}), **changes})
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:  # norms and biases start at values that would hide mistakes
                weight += 0.2 * torch.randn_like(weight)
        for name, tensor in model.state_dict().items():
            if name.endswith("A_log"):  # a state should outlast many pages
                tensor.uniform_(-7, -1)
            elif name.endswith("layer_scalar"):
                tensor.uniform_(0.6, 1.4)
            elif family == "gemma4_text" and name.endswith("q_norm.weight"):
                tensor *= 0.25  # its scores have no other scale
    return model


def allocate(runner):
    """Return scattered pages for each of four texts."""
    runner.allocate(CacheSize(40, 256, num_carries=40))
    for tensor in runner.cache.tensors.values():
        tensor.normal_()  # what a page held before must not matter
    return [list(range(39 - text, -1, -4)) for text in range(4)]


@torch.no_grad()
def logit_error(model, runner, lengths=(150, 37, 3, 70)):
    """The worst relative error over mixed batches of chunks and single tokens."""
    pages, rng, errors = allocate(runner), random.Random(0), []
    texts = [[rng.randrange(VOCAB_SIZE) for _ in range(length)] for length in lengths]
    expected = [model(torch.tensor([text])).logits[0] for text in texts]
    spans = {i: Span(text, pages[i], 0, 0) for i, text in enumerate(texts)}
    while spans := {
        i: s._replace(start=s.end, end=min(len(s.text), s.end + rng.choice([1, 1, 2, 5, 41])))
        for i, s in spans.items()
        if s.end < len(s.text)
    }:
        logits = runner.logits(make_batch(list(spans.values())))
        for (i, span), found in zip(spans.items(), logits, strict=True):
            wanted = expected[i][span.end - 1]
            errors.append((found.cpu() - wanted).norm() / wanted.norm())
    return torch.stack(errors).max().item()


@torch.no_grad()
def several_passes(model, runner):
    """Draft for three texts beside a chunk of a prompt. Yield candidates, and the true softmax."""
    pages, texts = allocate(runner), [list(range(3 + i, 18 + 2 * i)) for i in range(3)]
    for step in range(3):
        spans = [Span(t, pages[i], len(t) - 1 if step else 0, len(t)) for i, t in enumerate(texts)]
        batch = make_batch([*spans, Span(range(50), pages[3], 5 * step, 5 * step + 5)])
        batch.logit_scales = batch.logit_scales[:-1]
        for text, ids, chances in zip(texts, *runner.launch(batch).result(), strict=True):
            yield (
                ids.tolist(),
                chances.tolist(),
                model(torch.tensor([text])).logits[0, -1].softmax(0),
            )
            text.append(int(ids[0]))
