"""Rotary positions, for the passes that run in torch or Triton."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


class Rotary:
    """It turns a head's first 2 * len(inv_freq) dimensions."""

    def __init__(self, inv_freq: Tensor, scale: float, device: torch.device) -> None:
        # Signed, so that a rotation is x * cos + (x with its halves swapped) * sin.
        self.frequencies = torch.cat((-inv_freq, inv_freq)).to(device, torch.float64)
        self.scale = scale

    def at(self, positions: Tensor, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        """The rotation of [tokens, heads, head_dim], for tokens at these positions."""
        angles, size = positions[:, None, None] * self.frequencies, len(self.frequencies)
        cos, sin = ((wave * self.scale).to(dtype) for wave in (angles.cos(), angles.sin()))

        def rotate(x: Tensor) -> Tensor:
            if x.shape[2] > size:
                return torch.cat((rotate(x[..., :size]), x[..., size:]), 2)
            return torch.addcmul(x * cos, x.roll(size // 2, 2), sin)

        return rotate
