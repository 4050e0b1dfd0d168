"""Applies the scales of a quantized head's weights."""

from __future__ import annotations

import torch
from torch import Tensor

from starsd_vllm.errors import StarSDError

# We quantize neither activations nor the KV cache.
_NOT_OF_WEIGHTS = ("input_scale", "k_scale", "v_scale", "q_scale", "kv_scale")
_BLOCK = 128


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
