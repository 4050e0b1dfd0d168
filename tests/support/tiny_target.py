"""A tiny random target with a tokenizer of its own, so that real engines step quickly."""

import json
import shutil

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from starsd_vllm.models.self_check import SAMPLE_TEXT
from tests.support.tiny_models import tiny_model

VOCAB_SIZE = 320
PADDING = 128
HIDDEN = 128
CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def tiny_tokenizer(text):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([text], trainer)
    assert tokenizer.get_vocab_size() == VOCAB_SIZE
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", bos_token="<s>", chat_template=CHAT_TEMPLATE
    )


@torch.no_grad()
def tiny_llama(**changes):
    model = tiny_model(
        "llama",
        vocab_size=VOCAB_SIZE,
        hidden_size=HIDDEN,
        intermediate_size=256,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        max_position_embeddings=1024,
        rope_parameters=None,
        tie_word_embeddings=False,
        **changes,
    )
    model.lm_head.weight *= 3
    return model


@torch.no_grad()
def save_models(folder):
    """Writes target, draft, each of them padded, a draft with another tokenizer, and a LoRA."""
    for role in ("target", "draft"):
        model = tiny_llama()
        if role == "draft":  # so that it is often right, and often wrong
            model.lm_head.weight += 0.05 * torch.randn_like(model.lm_head.weight)
        for name in (role, f"padded-{role}"):
            if name != role:
                model.resize_token_embeddings(VOCAB_SIZE + PADDING, mean_resizing=False)
                model.lm_head.weight[VOCAB_SIZE:] = 0
            model.save_pretrained(folder / name)
            tiny_tokenizer(SAMPLE_TEXT).save_pretrained(folder / name)
    shutil.copytree(folder / "draft", folder / "stranger")
    tiny_tokenizer(SAMPLE_TEXT[::-1]).save_pretrained(folder / "stranger")

    (folder / "lora").mkdir()
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (folder / "lora/adapter_config.json").write_text(json.dumps(config))
    prefix = "base_model.model.model.layers.0.self_attn.o_proj"
    weights = {
        f"{prefix}.lora_A.weight": 0.1 * torch.randn(8, HIDDEN),
        f"{prefix}.lora_B.weight": 0.1 * torch.randn(HIDDEN, 8),
    }
    save_file(weights, folder / "lora/adapter_model.safetensors")
