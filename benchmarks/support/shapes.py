"""The shape of each family's smallest published model, and models with random weights in them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SHAPES = {
    "llama-3.2-1b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    "lfm2-350m": {
        "model_type": "lfm2",
        "vocab_size": 65536,
        "hidden_size": 1024,
        "intermediate_size": 6656,  # which the model cuts to 4,608
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
    "gemma-4-e2b": {
        "model_type": "gemma4_text",
        "vocab_size": 262144,
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_hidden_layers": 35,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 20,
        "layer_types": [*["sliding_attention"] * 4, "full_attention"] * 7,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
        "vocab_size_per_layer_input": 1,  # see `random_model`
    },
}


def random_model(name, device, dtype, **changes):
    torch.manual_seed(0)
    common = {"max_position_embeddings": 8192, "tie_word_embeddings": True}
    config = AutoConfig.for_model(**common | SHAPES[name] | changes)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    table = getattr(model.model, "embed_tokens_per_layer", None)
    if table is not None:
        # A pass only looks rows up in these 2.3B weights, so one row stands for them all.
        row = torch.randn_like(table.weight) * config.initializer_range
        table.weight = torch.nn.Parameter(row.expand(config.vocab_size, -1))
        for layer in model.model.layers:
            # Without smaller queries, the random scores would make attention chaotic.
            layer.self_attn.q_norm.weight.data /= 16
    return model
