"""Times llama.cpp with Q8_0 weights, for comparison in `benchmarks.draft_pass`."""

import json
import shutil
import subprocess
from pathlib import Path

PROGRAM = "llama-batched-bench"
LAYER_TENSORS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def is_installed():
    return shutil.which(PROGRAM) is not None


def write_gguf(model, path: Path):
    """Write a Llama model as a GGUF file that is good only for timing.

    The file has no tokenizer, and keeps transformers' order of rotary pairs.
    """
    import gguf

    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("none")
    names = {"token_embd": "model.embed_tokens", "output_norm": "model.norm"}
    if not config.tie_word_embeddings:
        names["output"] = "lm_head"
    for i in range(config.num_hidden_layers):
        names |= {f"blk.{i}.{a}": f"model.layers.{i}.{b}" for a, b in LAYER_TENSORS.items()}
    q8 = gguf.GGMLQuantizationType.Q8_0
    for name, module in names.items():
        weight = model.get_submodule(module).weight.detach().float().numpy()
        if weight.ndim == 2:
            writer.add_tensor(f"{name}.weight", gguf.quantize(weight, q8), raw_dtype=q8)
        else:
            writer.add_tensor(f"{name}.weight", weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def step_seconds(path: Path, rows: int, context: int, threads: int, steps: int):
    """Return a decode step's mean seconds, with the faster of the two attention settings."""
    times = []
    for flash_attention in ("on", "off"):
        command = f"{PROGRAM} -m {path} -t {threads} -tb {threads} -fa {flash_attention}"
        command += f" -c {rows * 2 * (context + steps)} -npp {context} -ntg {steps} -npl {rows}"
        command += " -pps --output-format jsonl"  # -pps: the rows' prompt is read once
        result = subprocess.run(command.split(), capture_output=True, text=True, check=True)
        lines = [line for line in (result.stdout + result.stderr).splitlines() if '"t_tg"' in line]
        times.append(json.loads(lines[0][lines[0].index("{") :])["t_tg"] / steps)
    return min(times)
