"""Reads a head's checkpoint into the one form that `Head` takes.

Heads are published in the original EAGLE layout or in that of `speculators`. The two differ in
their configs and in the names of their weights. A checkpoint may also be quantized, and may leave
out the embedding or the output layer, which the head then shares with its target.

A weight that is missing, or that we would not use, is an error, because a head that is run wrongly
would still draft, only badly.
"""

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
# The ends of the names of tensors that a checkpoint may have, and that `Head` does not need.
_IGNORED_SUFFIXES = (
    "d2t",  # This and the next map between the head's vocabulary and the target's.
    "t2d",
    "rotary_emb.inv_freq",  # The config gives the frequencies too.
    "mask_hidden",  # Only parallel drafting uses this.
    "fc.weight",  # This merges inner states, and is unused in a head that reads none.
)
# These are scales for activations and for the KV cache, neither of which we quantize.
_ACTIVATION_SCALES = ("input_scale", "k_scale", "v_scale", "q_scale", "kv_scale")
# The rows and columns that share a scale, if the config gives no `weight_block_size`.
_DEFAULT_BLOCK_SIZE = (128, 128)


class Checkpoint(NamedTuple):
    config: Any  # a `transformers` config of Llama or Qwen3
    weights: dict[str, Tensor]  # as `Head` takes them
    aux_layers: list[int]  # the target's layers that the head reads, or none for the final state
    token_ids: Tensor  # [draft_vocab_size]: the target's id for each row of the output layer


def read_checkpoint(
    name: str, config_json: dict[str, Any], target: str, target_config: Any, options: HubOptions
) -> Checkpoint:
    """Read the head `name`, whose config.json is given, and check that it fits its target."""
    weights = _read_weights(name, config_json, options)
    config = _head_config(config_json, has_qk_norm="layers.0.self_attn.q_norm.weight" in weights)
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

    # `d2t` holds what to add to each of the head's ids to get the target's id.
    id_offsets = weights.get("d2t")
    shapes = weight_shapes(config, eagle3=eagle3, num_aux=len(aux_layers))
    weights = _needed_weights(name, weights, shapes)
    hub = options.for_another_model().hub()
    if EMBEDDING not in weights:
        weights[EMBEDDING] = _target_weight(target, EMBEDDING, hub)
    if OUTPUT not in weights:
        is_tied = getattr(target_config, "tie_word_embeddings", False)
        weights[OUTPUT] = _target_weight(target, EMBEDDING if is_tied else OUTPUT, hub)
    token_ids = torch.arange(len(weights[OUTPUT]))
    if id_offsets is not None and len(id_offsets) == len(token_ids):
        token_ids += id_offsets
    elif len(token_ids) < config.vocab_size:
        raise StarSDError(f"the head {name} has a reduced vocabulary, but no d2t to map it.")
    return Checkpoint(config, weights, aux_layers, token_ids)


def _head_config(config_json: dict[str, Any], *, has_qk_norm: bool) -> Any:
    """Turn a config.json of either layout into a `transformers` config for the head's layers."""
    fields = _flatten_speculators_config(config_json)
    eagle_config = dict(fields.get("eagle_config") or {})
    # SpecForge nests its layer ids here, and names a layer's output where vLLM names its input. Its
    # first id is 1 where vLLM's is 2, so nested ids that begin at 1 are all raised by one.
    nested_ids = eagle_config.pop(_LAYER_IDS, None)
    if nested_ids and not fields.get(_LAYER_IDS):
        offset = 1 if min(nested_ids) == 1 else 0
        eagle_config[_LAYER_IDS] = [id_ + offset for id_ in nested_ids]
    _check_layers(fields)
    fields = {**fields, **eagle_config, "model_type": "qwen3" if has_qk_norm else "llama"}
    for key in ("rope_scaling", "rope_parameters"):
        if fields.get(key):
            fields[key] = _without_mrope(fields[key])

    # `transformers` demands that a Llama's number of heads divides its hidden size, even if
    # `head_dim` is given. So it is shown a hidden size that passes, and the true one is set after.
    hidden_size = fields["hidden_size"]
    num_heads = fields["num_attention_heads"]
    head_dim = fields.get("head_dim") or hidden_size // num_heads
    fields |= {"head_dim": head_dim, "hidden_size": num_heads * head_dim}
    config = transformers.AutoConfig.for_model(**fields)
    config.hidden_size = hidden_size
    if config.hidden_act != "silu" or not has_static_rope(config):
        raise StarSDError("a head must use SiLU, and rotary positions that ignore the length.")
    return config


def _flatten_speculators_config(config_json: dict[str, Any]) -> dict[str, Any]:
    """Rewrite a `speculators` config in the original layout. Any other is returned as it is."""
    kind = config_json.get("speculators_model_type")
    if not kind:
        return config_json
    if kind != "eagle3":
        raise StarSDError(f"of the `speculators` formats, we serve eagle3, not {kind}.")
    outer_keys = ("target_hidden_size", "norm_before_fc", "fc_norm", "norm_output", _LAYER_IDS)
    return {
        **config_json["transformer_layer_config"],
        **{key: config_json[key] for key in outer_keys if config_json.get(key)},
        "norm_before_residual": config_json.get("norm_before_residual", True),
    }


def _without_mrope(rope: dict[str, Any]) -> dict[str, Any]:
    """Replace M-RoPE by plain RoPE. They agree on text, which has one position on every axis."""
    plain = {key: value for key, value in rope.items() if not key.startswith("mrope")}
    for key in ("type", "rope_type"):
        if plain.get(key) == "mrope":
            plain[key] = "default"
    return plain


def _check_layers(fields: dict[str, Any]) -> None:
    """Refuse a head whose layers are neither Llama's nor Qwen3's.

    `model_type` is often just the target's, so the architecture's name counts too, as in vLLM.
    """
    kind = fields.get("model_type", "llama")
    architectures = " ".join(fields.get("architectures") or ())
    if kind not in ("llama", "qwen3") and not re.search("Llama|Qwen3For", architectures):
        raise StarSDError(f"a head's layers must be Llama's or Qwen3's, not {kind}.")


def _aux_layers(config: Any, num_layers: int) -> list[int]:
    """Return the target's layers that an EAGLE-3 head reads, by default the same ones as vLLM.

    Layer n's state is the input of the target's nth layer, counted from 0.
    """
    if not getattr(config, "use_aux_hidden_state", True):
        return []
    named = getattr(config, _LAYER_IDS, None) or getattr(config, "layer_ids", None)
    return sorted(set(named or (2, num_layers // 2, num_layers - 3)))


def _read_weights(name: str, config_json: dict[str, Any], options: HubOptions) -> dict[str, Tensor]:
    """Read all of a head's tensors, dequantized, and under the names that `Head` uses."""
    weights = {
        key.removeprefix("model.").replace("midlayer.", "layers.0."): weight
        for path in weights_files(name, **options.hub())
        for key, weight in _read_tensors(path, lambda key: True).items()
    }
    quantization = config_json.get("quantization_config") or {}
    return _dequantized(weights, quantization.get("weight_block_size"))


def _needed_weights(
    name: str, weights: dict[str, Tensor], shapes: dict[str, tuple[int, ...]]
) -> dict[str, Tensor]:
    """Check the weights against the shapes that the head needs, and drop those that it ignores."""
    for key, shape in shapes.items():
        if key not in weights or weights[key].shape != shape:
            raise StarSDError(f"cannot run the head {name}: it has no {key} of shape {shape}.")
    biases = [key.replace(".weight", ".bias") for key in shapes]
    used = {*shapes, *biases, EMBEDDING, OUTPUT}
    unknown = [key for key in weights if key not in used and not key.endswith(_IGNORED_SUFFIXES)]
    if unknown:
        raise StarSDError(f"cannot run the head {name}: we have no use for its {unknown[0]}.")
    return {key: weight for key, weight in weights.items() if key in used}


def _target_weight(target: str, suffix: str, hub: dict[str, Any]) -> Tensor:
    """Read the target's tensor whose name ends in `suffix`, or the shortest-named of several.

    Only the file that has the tensor is downloaded, and the file's other tensors are not read.
    """
    found = _read_tensors(weights_file(target, suffix, **hub), lambda key: key.endswith(suffix))
    weight = found[min(found, key=len)] if found else None
    if weight is None or weight.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise StarSDError(f"{target} has no unquantized {suffix}, which the head shares.")
    return weight


def _read_tensors(path: Path, wanted: Callable[[str], bool]) -> dict[str, Tensor]:
    if path.suffix == ".bin":
        everything = torch.load(path, "cpu", weights_only=True, mmap=True)
        return {key: tensor for key, tensor in everything.items() if wanted(key)}
    with safe_open(path, "pt") as file:
        return {key: file.get_tensor(key) for key in file.keys() if wanted(key)}  # noqa: SIM118


def _dequantized(tensors: dict[str, Tensor], block_size: list[int] | None) -> dict[str, Tensor]:
    """Multiply each quantized weight by its scales, and remove the scales."""
    tensors = {
        key: tensor
        for key, tensor in tensors.items()
        if key.split(".")[-1] not in _ACTIVATION_SCALES
    }
    for key in [key for key in tensors if key.endswith(".weight")]:
        weight = tensors[key]
        # Despite its name, a `weight_scale_inv` multiplies the weight too.
        scale_inv = tensors.pop(f"{key}_scale_inv", None)
        scale = tensors.pop(f"{key}_scale", scale_inv)
        if scale is not None:
            tensors[key] = weight.float() * _expand_scale(scale.float(), weight.shape, block_size)
        elif weight.dtype.itemsize == 1:
            raise StarSDError(f"the head's {key} is quantized, and has no weight_scale.")
    return tensors


def _expand_scale(scale: Tensor, shape: torch.Size, block_size: list[int] | None) -> Tensor:
    """Repeat a weight's scales until they broadcast to the weight's `shape`.

    A weight may have a single scale, one for each row, or one for each block.
    """
    if scale.ndim < 2:
        scale = scale.reshape(-1, 1)
    block_lens = block_size or _DEFAULT_BLOCK_SIZE
    for dim, (size, block_len) in enumerate(zip(shape, block_lens, strict=True)):
        num_scales = scale.shape[dim]
        if num_scales in (1, size):
            continue
        # If blocks of this length would not give that many scales, the scales divide it evenly.
        num_blocks = -(-size // block_len)
        repeats = block_len if num_scales == num_blocks else size // num_scales
        scale = scale.repeat_interleave(repeats, dim).narrow(dim, 0, size)
    return scale
