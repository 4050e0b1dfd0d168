"""Linear layers in int8 from torch's own operators, for CPUs that our C kernels do not serve.

The faster operator, fbgemm's, needs torch's quantized tensors, which are deprecated. No other file
uses those tensors. Where they or fbgemm are missing, `int8_linear` falls back to an operator that
quantizes only the weights.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

# A function that makes a quantized linear layer from a weight of [num_outputs, num_inputs] and a
# bias of [num_outputs].
Quantize = Callable[[Tensor, Tensor | None], torch.nn.Module]


def quantize_rows(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 values of the weight's shape, and the scale of each row: [num_outputs]."""
    scale = weight.abs().amax(1).clamp_min(1e-20) / 127
    return (weight / scale[:, None]).round_().to(torch.int8), scale


def int8_linear(weight: Tensor, bias: Tensor | None) -> torch.nn.Module:
    """A `Quantize` function, which uses the faster operator if this build of torch has it."""
    values, scale = quantize_rows(weight.float())
    bias = None if bias is None else bias.detach().float()
    if torch.backends.quantized.engine in ("x86", "fbgemm"):
        try:
            return FbgemmLinear(values, scale, bias)
        except (AttributeError, RuntimeError):
            pass
    return WeightOnlyLinear(values, scale, bias)


class FbgemmLinear(torch.nn.Module):
    """A linear layer with int8 weights, which also quantizes its activations on each call."""

    def __init__(self, values: Tensor, scale: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._bias = bias
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*deprecated")
            zeros = torch.zeros(len(scale), dtype=torch.long)
            weight = torch._make_per_channel_quantized_tensor(values, scale.double(), zeros, 0)
            self._packed = torch.ops.quantized.linear_prepack(weight, None)
        self._multiply = torch.ops.quantized.linear_dynamic.default

    def forward(self, x: Tensor) -> Tensor:
        # fbgemm quantizes all rows with one scale, so an outlier in one session would blur the
        # others. To avoid that, each row is divided by its own peak first.
        peak = x.abs().amax(-1, keepdim=True).clamp_min_(1e-20)
        # The last argument asks for 7-bit activations, whose sums cannot saturate on AVX2.
        y: Tensor = self._multiply(x / peak, self._packed, True).mul_(peak)
        return y if self._bias is None else y.add_(self._bias)


class WeightOnlyLinear(torch.nn.Module):
    """A linear layer with int8 weights and bfloat16 activations."""

    def __init__(self, values: Tensor, scale: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        # The operator reads whole vectors, so the inputs are padded to a multiple of 32.
        self._padding = (0, -values.shape[1] % 32)
        self._values = pad(values, self._padding)
        self._scale = scale.bfloat16()
        self._bias = bias

    def forward(self, x: Tensor) -> Tensor:
        rows = pad(x.flatten(0, -2).bfloat16(), self._padding).contiguous()
        y = torch._weight_int8pack_mm(rows, self._values, self._scale).float()
        y = y.view(*x.shape[:-1], len(self._scale))
        return y if self._bias is None else y.add_(self._bias)
