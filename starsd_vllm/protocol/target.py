"""Describes a target for the handshake, and tells whether a head was made for it."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from starsd_vllm.hub import weights_file
from starsd_vllm.logs import plain
from starsd_vllm.protocol.messages import Refusal, Target

EMBEDDING = "embed_tokens.weight"
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
# The first weights of a common token's embedding tell models of the same shape apart. Quantizing a
# model leaves its embedding as it is.
SAMPLE_ROW = 279
SAMPLE_SIZE = 32


def describe(
    name: str, config: Mapping[str, Any], dtype: str, aux_layers: Sequence[int], **hub_options: Any
) -> Target:
    """Describe the target of this name, whose config.json is `config`. This downloads nothing."""
    config = config.get("text_config") or config
    try:
        sample = _read_sample(name, hub_options)
    except Exception:  # Weights that are elsewhere, or in another format, go unchecked.
        sample = b""
    return Target(
        name=name[-256:],
        num_layers=_size_in(config, "num_hidden_layers"),
        hidden_size=_size_in(config, "hidden_size"),
        aux_layers=sorted(set(aux_layers)),
        dtype=dtype,
        sample=sample,
    )


def state_bytes(target: Target) -> int:
    """The size of one position's hidden states, with all the layers that are sent."""
    return target.hidden_size * max(1, len(target.aux_layers)) * ITEM_BYTES[target.dtype]


def check(offered: Target | None, wanted: Target) -> Refusal | None:
    """Why a head that needs `wanted` cannot draft from an engine's states, or None if it can."""
    if offered is None or offered.dtype not in ITEM_BYTES:
        return Refusal(
            "states",
            "it serves an EAGLE head, which reads the target's hidden states. Only vLLM 0.34 and "
            "later supply those. Upgrade, or serve a draft model.",
        )
    difference = _difference(offered, wanted)
    if difference:
        return Refusal(
            "target",
            f"the engine's target ({plain(offered.name, 256)}) is not the head's ({wanted.name}): "
            f"{difference}. Serve a head for it, and name it in --target-model.",
        )
    if offered.aux_layers != wanted.aux_layers:
        if wanted.aux_layers:
            option = json.dumps({"aux_layers": wanted.aux_layers})
            message = (
                "its head reads the target's inner layers. "
                f'Add "speculator_options": {option} to --speculative-config.'
            )
        else:
            message = (
                "its head reads the target's last layer. "
                "Remove aux_layers from --speculative-config."
            )
        return Refusal("layers", message, aux_layers=wanted.aux_layers)
    return None


def _size_in(config: Mapping[str, Any], key: str) -> int:
    """A size, or 0 if the config lacks it. Such a target matches no head, but can use a model."""
    size = config.get(key)
    return size if isinstance(size, int) else 0


def _difference(offered: Target, wanted: Target) -> str:
    """What shows that these are two different models, or an empty string if nothing does."""
    offered_shape = f"{offered.num_layers} layers of {offered.hidden_size}"
    wanted_shape = f"{wanted.num_layers} layers of {wanted.hidden_size}"
    if offered_shape != wanted_shape:
        return f"{offered_shape} against {wanted_shape}"
    if not _samples_match(offered.sample, wanted.sample):
        return "their embeddings differ"
    return ""


def _samples_match(first: bytes, second: bytes) -> bool:
    """Compare to within the rounding between 16-bit formats. A missing sample matches any."""
    if not len(first) == len(second) == SAMPLE_SIZE * ITEM_BYTES["float32"]:
        return True
    first_weights = np.frombuffer(first, "<f4")
    second_weights = np.frombuffer(second, "<f4")
    with np.errstate(all="ignore"):
        return np.allclose(first_weights, second_weights, rtol=2**-7, atol=1e-7)


def _read_sample(model: str, hub_options: Mapping[str, Any]) -> bytes:
    """Read the sample straight from the weights' file, since `safetensors` would need torch."""
    path = weights_file(model, EMBEDDING, local_files_only=True, **hub_options)
    if path.suffix != ".safetensors":
        return b""
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_bytes))
        tensor_name = min((name for name in header if name.endswith(EMBEDDING)), key=len)
        entry = header[tensor_name]
        dtype = np.dtype({"F32": "<f4", "F16": "<f2", "BF16": "<u2"}[entry["dtype"]])
        num_rows, width = entry["shape"]
        row_offset = SAMPLE_ROW % num_rows * width * dtype.itemsize
        file.seek(entry["data_offsets"][0] + row_offset, os.SEEK_CUR)
        values = np.frombuffer(file.read(SAMPLE_SIZE * dtype.itemsize), dtype)
    if entry["dtype"] == "BF16":  # NumPy has no bfloat16, which is the upper half of a float32.
        values = (values.astype("<u4") << 16).view("<f4")
    return values.astype("<f4").tobytes()
