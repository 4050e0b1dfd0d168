"""All that a model does between its matrix products. torch and Triton each implement it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from starsd_vllm.models.cache import Slab

ACTIVATIONS = ("silu", "gelu_pytorch_tanh", "sigmoid", "identity")


class Rotary:
    """It turns a head's first 2 * len(inv_freq) dimensions."""

    def __init__(self, inv_freq: Tensor, scale: float, device: torch.device) -> None:
        # Signed, so that a rotation is x * cos + (x with its halves swapped) * sin.
        self.frequencies = torch.cat((-inv_freq, inv_freq)).to(device, torch.float64)
        self.scale = scale

    def at(self, positions: Tensor, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        """The rotation of [tokens, heads, head_dim], for tokens at these positions."""
        angles = positions[:, None, None] * self.frequencies
        size = len(self.frequencies)
        cos, sin = ((wave * self.scale).to(dtype) for wave in (angles.cos(), angles.sin()))

        def rotate(x: Tensor) -> Tensor:
            if x.shape[2] > size:
                return torch.cat((rotate(x[..., :size]), x[..., size:]), 2)
            return torch.addcmul(x * cos, x.roll(size // 2, 2), sin)

        return rotate


class Norm(NamedTuple):
    """An RMS norm over the last dimension."""

    weight: Tensor  # float32
    eps: float


class Attention(NamedTuple):
    slab: int  # which may be an earlier layer's
    num_heads: int
    scale: float
    window: int  # 0 for none
    norm: Norm | None = None  # a row of weights for each of the first heads
    rotary: Rotary | None = None


class Convolution(NamedTuple):
    slab: int  # of its inputs
    weight: Tensor  # [taps, width], from a token's own tap backwards
    bias: Tensor | None
    activation: str


class DeltaRule(NamedTuple):
    log_slab: int  # of its keys, values and gates
    state_slab: int  # [STATES_PER_SLOT, heads, key_dim, value_dim], in float32
    num_key_heads: int
    rates: Tensor  # [heads]: a token's decay is exp(-rate * softplus(its gate + bias))
    biases: Tensor


class Ops(Protocol):
    """One pass's operations. Tensors have a row for each token, and no gaps in the last axis."""

    token_ids: Tensor
    positions: Tensor

    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def add_norm(
        self, residual: Tensor, x: Tensor, before: Norm | None, scale: float, after: Norm | None
    ) -> tuple[Tensor, Tensor]:
        """(residual + before(x)) * scale, and the same through `after`."""

    def gated(self, activation: str, gate: Tensor, x: Tensor) -> Tensor:
        """activation(gate) * x"""

    def attend(self, heads: Tensor, layer: Attention) -> Tensor:
        """[tokens, heads, head_dim]: queries, and then any keys and values that are to be kept."""

    def convolve(self, x: Tensor, layer: Convolution) -> Tensor: ...

    def delta_rule(self, qkv: Tensor, gates: Tensor, layer: DeltaRule) -> Tensor:
        """`gates` has each head's gate for writing, and then each one's for decay.

        The result is [tokens, heads, value_dim].
        """


class TorchModel(Protocol):
    slabs: Sequence[Slab]
    device: torch.device

    def forward(self, ops: Ops) -> Tensor:
        """The output layer's input, for every token."""

    def logits(self, hidden: Tensor) -> Tensor: ...


# (layer, query, key, value, scale, window) -> output. Each tensor is [tokens, heads, head_dim].
Attend = Callable[[int, Tensor, Tensor, Tensor, float, int], Tensor]


def attend_with(ops: Ops) -> Attend:
    """Attention for a model that rotates its own heads, and has a slab for each layer."""
    return lambda layer, q, k, v, scale, window: ops.attend(
        torch.cat((q, k, v), 1), Attention(layer, q.shape[1], scale, window)
    )
