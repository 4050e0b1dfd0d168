"""Copies between the host and a model's device.

On a GPU, the copies are queued on the current stream, and the host does not wait for them.
"""

from __future__ import annotations

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy an array to the device. On a CPU nothing is copied: the tensor shares its memory."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class Download:
    """A copy of some tensors to the host, which may still be under way."""

    def __init__(self, *tensors: Tensor) -> None:
        # torch allocates pinned memory for a non-blocking copy from a GPU.
        self._tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._event = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def is_done(self) -> bool:
        return self._event is None or bool(self._event.query())

    def arrays(self) -> list[NDArray[Any]]:
        """Return the copies, after waiting for the device if it has not finished."""
        if self._event is not None:
            self._event.synchronize()
        return [tensor.numpy() for tensor in self._tensors]
