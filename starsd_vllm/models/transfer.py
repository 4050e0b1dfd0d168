"""Copies between the host and a model's device. On a GPU they join the stream, and don't block."""

from __future__ import annotations

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """On a CPU, the tensor shares the array's memory."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class Download:
    def __init__(self, *tensors: Tensor) -> None:
        # torch makes these copies in pinned memory.
        self._tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._event = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def is_done(self) -> bool:
        return self._event is None or bool(self._event.query())

    def arrays(self) -> list[NDArray[Any]]:
        """Waits, if the device has not finished."""
        if self._event is not None:
            self._event.synchronize()
        return [tensor.numpy() for tensor in self._tensors]
