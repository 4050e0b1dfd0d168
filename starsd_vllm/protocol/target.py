"""Describes a target for the handshake, and tells whether a head was made for it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from starsd_vllm.hub import weights_file
from starsd_vllm.logs import plain
from starsd_vllm.protocol.messages import Refusal, Target

EMBEDDING = "embed_tokens.weight"
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
# The start of a common token's embedding tells models of one shape apart. Quantizing leaves it be.
SAMPLE_ROW = 279
SAMPLE_SIZE = 32


def describe(
    name: str, config: Mapping[str, Any], dtype: str, aux_layers: Sequence[int], **hub_options: Any
) -> Target:
    """`config` is the target's config.json. This downloads nothing."""
    config = config.get("text_config") or config
    try:
        sample = _read_sample(name, hub_options)
    except Exception:  # weights that are elsewhere, or in another format, go unchecked
        sample = b""
    # Some models have no such numbers. They match no head, and a draft model needs none.
    sizes = map(config.get, ("num_hidden_layers", "hidden_size"))
    depth, width = (size if isinstance(size, int) else 0 for size in sizes)
    return Target(name[-256:], depth, width, sorted(set(aux_layers)), dtype, sample)


def state_bytes(target: Target) -> int:
    return target.hidden_size * max(1, len(target.aux_layers)) * ITEM_BYTES[target.dtype]


def check(offered: Target | None, wanted: Target) -> Refusal | None:
    if offered is None or offered.dtype not in ITEM_BYTES:
        return Refusal(
            "states",
            "it serves an EAGLE head, which reads the target's hidden states. Only vLLM 0.34 and "
            "later supply those. Upgrade, or serve a draft model.",
        )
    shapes = [f"{each.num_layers} layers of {each.hidden_size}" for each in (offered, wanted)]
    if shapes[0] != shapes[1] or not _alike(offered.sample, wanted.sample):
        how = " against ".join(shapes) if shapes[0] != shapes[1] else "their embeddings differ"
        return Refusal(
            "target",
            f"the engine's target ({plain(offered.name, 256)}) is not the head's ({wanted.name}): "
            f"{how}. Serve a head for it, and name it in --target-model.",
        )
    if offered.aux_layers != wanted.aux_layers:
        option = json.dumps({"aux_layers": wanted.aux_layers})
        fix = (
            f'inner layers. Add "speculator_options": {option} to'
            if wanted.aux_layers
            else "last layer. Remove aux_layers from"
        )
        message = f"its head reads the target's {fix} --speculative-config."
        return Refusal("layers", message, wanted.aux_layers)
    return None


def _alike(first: bytes, second: bytes) -> bool:
    """To within the rounding between 16-bit formats. A missing sample is like any other."""
    if not len(first) == len(second) == 4 * SAMPLE_SIZE:
        return True
    a, b = (np.frombuffer(each, "<f4") for each in (first, second))
    with np.errstate(all="ignore"):
        return np.allclose(a, b, rtol=2**-7, atol=1e-7)


def _read_sample(model: str, hub_options: Mapping[str, Any]) -> bytes:
    """Read a bit of the embedding straight from its file: `safetensors` needs torch for that."""
    path = weights_file(model, EMBEDDING, local_files_only=True, **hub_options)
    if path.suffix != ".safetensors":
        return b""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        entry = header[min((name for name in header if name.endswith(EMBEDDING)), key=len)]
        dtype = np.dtype({"F32": "<f4", "F16": "<f2", "BF16": "<u2"}[entry["dtype"]])
        num_rows, width = entry["shape"]
        file.seek(entry["data_offsets"][0] + SAMPLE_ROW % num_rows * width * dtype.itemsize, 1)
        values = np.frombuffer(file.read(SAMPLE_SIZE * dtype.itemsize), dtype)
    return (values.astype("<u4") << 16 if dtype.kind == "u" else values.astype("<f4")).tobytes()
