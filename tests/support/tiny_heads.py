"""A tiny target of eight layers, and heads that are overfitted to the test prompts."""

import json

import torch
from safetensors.torch import save_file
from transformers import (
    AutoModelForCausalLM,
    Qwen2Config,
    Qwen2ForCausalLM,
    Qwen3Config,
    Qwen3Model,
)

from examples.train_eagle_head import fit, head_config, record, save
from starsd_vllm.models.self_check import SAMPLE_TEXT
from tests.engine.tiny import K, prompt
from tests.support.tiny_target import HIDDEN, tiny_llama, tiny_tokenizer

PROMPTS = [prompt(length) for length in (3, 30, 60, 150)]
NUM_TOKENS = 40
AUX_LAYERS = [2, 4, 5]
SIZES = """vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads
head_dim max_position_embeddings"""
# By name: whether it is EAGLE-3, its layout, and its configuration.
HEADS = {
    "eagle": (False, "original", {}),
    "eagle3": (True, "original", {}),
    "speculators": (True, "speculators", {"norm_before_residual": True, "fc_norm": True}),
}


def save_heads(folder):
    """Fitted so briefly that drafts are often right, and often wrong."""
    torch.set_num_threads(1)  # at this size, more only wait for each other
    tiny_llama(num_hidden_layers=8).save_pretrained(folder / "target", max_shard_size="1MB")
    tiny_tokenizer(SAMPLE_TEXT).save_pretrained(folder / "target")
    target = AutoModelForCausalLM.from_pretrained(folder / "target", dtype=torch.float32)
    samples = record(target, PROMPTS, NUM_TOKENS)
    for name, (eagle3, layout, changes) in HEADS.items():
        config = head_config(target, **changes)
        options = {"eagle3": eagle3, "epochs": 80, "vocab_size": 280 if eagle3 else None}
        weights = fit(target, samples, config, log=lambda line: None, **options)
        save(folder / name, target, config, weights, layout)
    sizes = {name: getattr(target.config, name) for name in SIZES.split()}
    _save_dflash(folder / "dflash", sizes)
    tiny_llama(num_hidden_layers=1).save_pretrained(folder / "draft_model")
    for name, num_modules in (("mtp", 1), ("mtp-modules", K)):
        _save_target_with_mtp(folder / name, sizes, num_modules)


def _save_dflash(folder, sizes):
    """A random one. It shares the target's embeddings and output layer."""
    config = Qwen3Config(num_hidden_layers=1, initializer_range=0.2, **sizes)
    weights = Qwen3Model(config).state_dict()
    del weights["embed_tokens.weight"]
    weights["fc.weight"] = 0.1 * torch.randn(HIDDEN, 2 * HIDDEN)
    weights["hidden_norm.weight"] = torch.ones(HIDDEN)
    described = {"dflash_config": {"mask_token_id": 0, "target_layer_ids": [1, 4]}}
    _save(folder, config, weights, architectures=["DFlashDraftModel"], **described)
    markov = {f"markov_head.markov_w{n}.weight": torch.randn(config.vocab_size, 8) for n in (1, 2)}
    more = {"architectures": ["Qwen3DSparkModel"], "markov_rank": 8, **described["dflash_config"]}
    _save(folder.with_name("dspark"), config, weights | markov, **more)
    # DFlash2 needs `"load_format": "dummy"`.
    described["dflash_config"] |= {"conv_kernel_size": 2, "conv_group_size": 16}
    described["dflash_config"] |= {"selector_rank": 16, "selector_top_k": 4}
    _save(folder.with_name("dflash2"), config, {}, architectures=["DFlash2DraftModel"], **described)


def _save_target_with_mtp(folder, sizes, num_modules):
    """A random MiMo, which is a Qwen2 with further layers. `transformers` reads it as a Qwen2."""
    # vLLM mixes up the modules' weights if there are fewer layers than modules.
    config = Qwen2Config(num_hidden_layers=max(2, num_modules), initializer_range=0.2, **sizes)
    weights = Qwen2ForCausalLM(config).state_dict()
    layer = {name: w for name, w in weights.items() if name.startswith("model.layers.0.")}
    for module in range(num_modules):
        own = f"model.mtp_layers.{module}."
        weights |= {name.replace("model.layers.0.", own): w.clone() for name, w in layer.items()}
        weights[f"{own}input_proj.weight"] = 0.1 * torch.randn(HIDDEN, 2 * HIDDEN)
        for norm in ("token", "hidden", "final"):
            weights[f"{own}{norm}_layernorm.weight"] = torch.ones(HIDDEN)
    described = {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": num_modules}
    _save(folder, config, weights, **described)
    tiny_tokenizer(SAMPLE_TEXT).save_pretrained(folder)


def _save(folder, config, weights, **described):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config.to_dict() | described))
    save_file(weights, folder / "model.safetensors")
