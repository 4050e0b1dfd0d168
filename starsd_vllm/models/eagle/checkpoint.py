"""Reads a head, in the original layout or that of `speculators`, and what it shares of a target."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import safe_open
from torch import Tensor

from starsd_vllm.errors import StarSDError
from starsd_vllm.hub import HubOptions, weights_file, weights_files
from starsd_vllm.models.eagle.head import weight_shapes
from starsd_vllm.models.llama_weights import has_static_rope
from starsd_vllm.protocol.target import EMBEDDING

OUTPUT = "lm_head.weight"
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
# The vocabulary's maps, what the config also gives, a part of parallel drafting, and the layer
# that joins inner states in a head that reads none.
_NEEDLESS = ("d2t", "t2d", "rotary_emb.inv_freq", "mask_hidden", "fc.weight")
# We quantize neither activations nor the KV cache.
_NOT_OF_WEIGHTS = ("input_scale", "k_scale", "v_scale", "q_scale", "kv_scale")
_BLOCK = 128


class Checkpoint(NamedTuple):
    config: Any
    weights: dict[str, Tensor]
    aux_layers: list[int]  # none, if it reads the target's last state
    token_ids: Tensor  # the target's id for each row of the output weights


def read_checkpoint(
    name: str, given: dict[str, Any], target: str, target_config: Any, options: HubOptions
) -> Checkpoint:
    """`given` is the head's config.json."""
    weights = {
        key.removeprefix("model.").replace("midlayer.", "layers.0."): weight
        for path in weights_files(name, **options.hub())
        for key, weight in _tensors(path, lambda key: True).items()
    }
    weights = dequantized(
        weights, (given.get("quantization_config") or {}).get("weight_block_size")
    )
    config = _config(given, "layers.0.self_attn.q_norm.weight" in weights)
    eagle3 = "layers.0.hidden_norm.weight" in weights
    if not (eagle3 or "fc.weight" in weights):
        raise StarSDError(f"{name} is no EAGLE head. For a draft model, leave out --target-model.")
    text_config = target_config.get_text_config()
    width = getattr(config, "target_hidden_size", None) or config.hidden_size
    if width != text_config.hidden_size:
        raise StarSDError(
            f"{name} is for a target of hidden size {width}, and {target} has "
            f"{text_config.hidden_size}. Check --target-model."
        )
    aux_layers = _aux_layers(config, text_config.num_hidden_layers) if eagle3 else []
    if not all(0 <= layer <= text_config.num_hidden_layers for layer in aux_layers):
        raise StarSDError(f"{name} reads layers {aux_layers}, which {target} does not all have.")
    shapes = weight_shapes(config, eagle3=eagle3, num_aux=len(aux_layers))
    for key, shape in shapes.items():
        if key not in weights or weights[key].shape != shape:
            raise StarSDError(f"cannot run the head {name}: it has no {key} of shape {shape}.")

    offsets = weights.get("d2t")
    biases = [key.replace(".weight", ".bias") for key in shapes]
    used = {*shapes, *biases, EMBEDDING, OUTPUT}
    hub = options.for_another_model().hub()
    if unused := [key for key in weights if key not in used and not key.endswith(_NEEDLESS)]:
        raise StarSDError(f"cannot run the head {name}: we have no use for its {unused[0]}.")
    weights = {key: weight for key, weight in weights.items() if key in used}
    if EMBEDDING not in weights:
        weights[EMBEDDING] = _shared(target, EMBEDDING, hub)
    if OUTPUT not in weights:
        tied = getattr(target_config, "tie_word_embeddings", False)
        weights[OUTPUT] = _shared(target, EMBEDDING if tied else OUTPUT, hub)
    token_ids = torch.arange(len(weights[OUTPUT]))
    if offsets is not None and len(offsets) == len(token_ids):
        token_ids += offsets
    elif len(token_ids) < config.vocab_size:
        raise StarSDError(f"the head {name} has a reduced vocabulary, but no d2t to map it.")
    return Checkpoint(config, weights, aux_layers, token_ids)


def _config(given: dict[str, Any], norms_heads: bool) -> Any:
    if kind := given.get("speculators_model_type"):
        if kind != "eagle3":
            raise StarSDError(f"of the `speculators` formats, we serve eagle3, not {kind}.")
        kept = ("target_hidden_size", "norm_before_fc", "fc_norm", "norm_output", _LAYER_IDS)
        given = {
            **given["transformer_layer_config"],
            **{key: given[key] for key in kept if given.get(key)},
            "norm_before_residual": given.get("norm_before_residual", True),
        }
    nested = dict(given.get("eagle_config") or {})
    # SpecForge nests its ids, and counts a layer's output. Its first is 1, where vLLM's is 2.
    if (ids := nested.pop(_LAYER_IDS, None)) and not given.get(_LAYER_IDS):
        nested[_LAYER_IDS] = [id_ + (min(ids) == 1) for id_ in ids]
    _check_layers(given)
    given = {**given, **nested, "model_type": "qwen3" if norms_heads else "llama"}
    for key in ("rope_scaling", "rope_parameters"):  # M-RoPE gives text one position on every axis
        if rope := given.get(key):
            kinds = {name: "default" for name in ("type", "rope_type") if rope.get(name) == "mrope"}
            given[key] = {k: v for k, v in rope.items() if not k.startswith("mrope")} | kinds
    # `transformers` wants a Llama's heads to divide its hidden size, even if their size is given.
    hidden = given["hidden_size"]
    num_heads = given["num_attention_heads"]
    head_dim = given.get("head_dim") or hidden // num_heads
    config = transformers.AutoConfig.for_model(
        **given | {"head_dim": head_dim, "hidden_size": num_heads * head_dim}
    )
    config.hidden_size = hidden
    if config.hidden_act != "silu" or not has_static_rope(config):
        raise StarSDError("a head must use SiLU, and rotary positions that ignore the length.")
    return config


def _check_layers(given: dict[str, Any]) -> None:
    """vLLM goes by the architecture, as `model_type` is often just the target's."""
    kind = given.get("model_type", "llama")
    architectures = " ".join(given.get("architectures") or ())
    if kind not in ("llama", "qwen3") and not re.search("Llama|Qwen3For", architectures):
        raise StarSDError(f"a head's layers must be Llama's or Qwen3's, not {kind}.")


def _aux_layers(config: Any, num_layers: int) -> list[int]:
    """Layer n's state is the input of the target's nth layer, counted from 0."""
    if not getattr(config, "use_aux_hidden_state", True):
        return []
    named = getattr(config, _LAYER_IDS, None) or getattr(config, "layer_ids", None)
    return sorted(set(named or (2, num_layers // 2, num_layers - 3)))


def _shared(target: str, suffix: str, hub: dict[str, Any]) -> Tensor:
    """Only the file that has it is fetched, and only this tensor is read."""
    found = _tensors(weights_file(target, suffix, **hub), lambda key: key.endswith(suffix))
    weight = found[min(found, key=len)] if found else None
    if weight is None or weight.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise StarSDError(f"{target} has no unquantized {suffix}, which the head shares.")
    return weight


def _tensors(path: Path, wanted: Callable[[str], bool]) -> dict[str, Tensor]:
    if path.suffix == ".bin":
        everything = torch.load(path, "cpu", weights_only=True, mmap=True)
        return {key: tensor for key, tensor in everything.items() if wanted(key)}
    with safe_open(path, "pt") as file:
        return {key: file.get_tensor(key) for key in file.keys() if wanted(key)}  # noqa: SIM118


def dequantized(tensors: dict[str, Tensor], block: list[int] | None) -> dict[str, Tensor]:
    """A weight may have one scale, one for each row, or one for each `block`."""
    tensors = {key: t for key, t in tensors.items() if key.split(".")[-1] not in _NOT_OF_WEIGHTS}
    for key in [key for key in tensors if key.endswith(".weight")]:
        weight = tensors[key]
        scale = tensors.pop(f"{key}_scale", tensors.pop(f"{key}_scale_inv", None))
        if scale is not None:
            tensors[key] = weight.float() * _spread(scale.float(), weight.shape, block)
        elif weight.dtype.itemsize == 1:
            raise StarSDError(f"the head's {key} is quantized, and has no weight_scale.")
    return tensors


def _spread(scale: Tensor, shape: torch.Size, block: list[int] | None) -> Tensor:
    scale = scale.reshape(-1, 1) if scale.ndim < 2 else scale
    for dim, (size, step) in enumerate(zip(shape, block or (_BLOCK, _BLOCK), strict=True)):
        if (count := scale.shape[dim]) not in (1, size):
            step = step if count == -(-size // step) else size // count
            scale = scale.repeat_interleave(step, dim).narrow(dim, 0, size)
    return scale
