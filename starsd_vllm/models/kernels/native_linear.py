"""Linear layers in the layout of linear.h, for the pass in C and for passes in torch."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from starsd_vllm.models.cache import host_zeros
from starsd_vllm.models.kernels import native
from starsd_vllm.models.kernels.int8 import quantize_rows


def padded(size: int) -> int:
    return size + -size % native.GROUP


class Packed:
    """It owns all that its `struct` points to."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, room: Tensor, padding_bias: float = 0
    ) -> None:
        """`weight` is [sections, outputs, inputs], and each section is padded by itself.

        The int8 values go to the start of `room`.
        """
        bias = torch.zeros(weight.shape[:2]) if bias is None else bias.float().view(len(weight), -1)
        more_outputs, more_inputs = (-size % native.GROUP for size in weight.shape[1:])
        weight = pad(weight.float(), (0, more_inputs, 0, more_outputs)).flatten(0, 1)
        values, self._scale = quantize_rows(weight)
        outputs, inputs = values.shape
        self.values = room[: values.numel()]
        panels = values.view(torch.uint8).view(-1, native.PANEL, inputs // 4, 4).transpose(1, 2)
        self.values.view(panels.shape).copy_(panels ^ 128)
        self._bias = pad(bias, (0, more_outputs), value=padding_bias).contiguous()
        pointers = (tensor.data_ptr() for tensor in (self.values, self._scale, self._bias))
        self.struct = native.Linear(*pointers, inputs, outputs)


class NativeLinear(torch.nn.Module):
    """It is far more precise than torch's int8, which gives a row's activations a single scale."""

    def __init__(self, isa: str, threads: int, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._project = native.build(isa).project
        self._threads = threads
        self._num_outputs, num_inputs = weight.shape
        room = host_zeros((padded(self._num_outputs) * padded(num_inputs),), torch.uint8)
        self._packed = Packed(weight[None], bias, room)

    def forward(self, x: Tensor) -> Tensor:
        layer = self._packed.struct
        rows = pad(x, (0, layer.inputs - x.shape[-1])).contiguous()
        count = rows.numel() // layer.inputs
        y = x.new_empty((*x.shape[:-1], layer.outputs))
        groups = x.new_empty(count * layer.inputs // native.GROUP * native.GROUP_BYTES // 4)
        self._project(layer, rows.data_ptr(), count, groups.data_ptr(), y.data_ptr(), self._threads)
        return y[..., : self._num_outputs]
