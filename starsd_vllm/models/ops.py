"""The operations that a model performs between its matrix products.

A model's layers are written once, in terms of `Ops`. `torch_ops.py` implements those in plain
torch, and `triton_runner.py` with our Triton kernels. An `Ops` belongs to one pass, and knows its
batch and the cache, so the layers know nothing of slots or cells. The named tuples here hold the
constants that an operation needs of a layer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from starsd_vllm.models.cache import Slab

ACTIVATIONS = ("silu", "gelu_pytorch_tanh", "sigmoid", "identity")


class Rotary:
    """A rotary position embedding, which rotates a head's first 2 * len(inv_freq) dimensions.

    As in GPT-NeoX, each of the first half of those dimensions is paired with one of the second.
    """

    def __init__(self, inv_freq: Tensor, scale: float, device: torch.device) -> None:
        # [rotary_dim]. The first half is negated, so that a rotation is
        # x * cos + (x with its halves swapped) * sin.
        self.frequencies = torch.cat((-inv_freq, inv_freq)).to(device, torch.float64)
        self.scale = scale

    def at(self, positions: Tensor, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        """Return a function that rotates [num_tokens, num_heads, head_dim] to these positions."""
        angles = positions[:, None, None] * self.frequencies  # [num_tokens, 1, rotary_dim]
        rotary_dim = len(self.frequencies)
        cos = (angles.cos() * self.scale).to(dtype)
        sin = (angles.sin() * self.scale).to(dtype)

        def rotate(x: Tensor) -> Tensor:
            if x.shape[2] > rotary_dim:
                return torch.cat((rotate(x[..., :rotary_dim]), x[..., rotary_dim:]), 2)
            return torch.addcmul(x * cos, x.roll(rotary_dim // 2, 2), sin)

        return rotate


class Norm(NamedTuple):
    """An RMS norm over the last dimension."""

    weight: Tensor  # [width], in float32
    eps: float


class Attention(NamedTuple):
    """An attention layer, without its projections."""

    slab: int  # the number of the slab with its keys and values, which may be an earlier layer's
    num_heads: int  # the number of query heads
    scale: float
    sliding_window: int  # 0 for none
    # This norm's weight is [num_normed_heads, head_dim]. It applies to that many of the first
    # heads, in the order of queries, keys and values.
    norm: Norm | None = None
    rotary: Rotary | None = None


class Convolution(NamedTuple):
    """A causal convolution over tokens, for each channel by itself."""

    slab: int  # the number of the slab with the rings of its inputs
    weight: Tensor  # [num_taps, width]: row n multiplies the token that is n before the current one
    bias: Tensor | None  # [width]
    activation: str


class DeltaRule(NamedTuple):
    """A recurrent layer that follows the gated delta rule, which `delta_rule.py` explains."""

    inputs_slab: int  # the number of the slab with the rings of its keys, values and gates
    # The number of the slab with its saved states. For each slot, those are
    # [STATES_PER_SLOT, num_heads, key_dim, value_dim] in float32.
    state_slab: int
    num_key_heads: int
    # A token's decay is exp(-rate * softplus(its decay gate + bias)).
    rates: Tensor  # [num_heads]
    biases: Tensor  # [num_heads]


class Ops(Protocol):
    """The operations of one pass.

    Every tensor has a row for each token, and must be contiguous in its last dimension.
    """

    token_ids: Tensor  # [num_tokens]
    positions: Tensor  # [num_tokens]

    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def add_norm(
        self, residual: Tensor, x: Tensor, before: Norm | None, scale: float, after: Norm | None
    ) -> tuple[Tensor, Tensor]:
        """Return total = (residual + before(x)) * scale, and after(total).

        All four tensors are [num_tokens, hidden_size]. A norm that is None is left out.
        """

    def gated(self, activation: str, gate: Tensor, x: Tensor) -> Tensor:
        """Return activation(gate) * x. All three tensors are [num_tokens, width]."""

    def attend(self, heads: Tensor, layer: Attention) -> Tensor:
        """Norm and rotate the heads, store their keys and values, and attend under the tree mask.

        `heads` is [num_tokens, num_heads + 2 * num_kv_heads, head_dim], with the queries, the keys
        and the values, and may be overwritten. If the layer reads an earlier layer's keys and
        values, `heads` has only the queries. The result is [num_tokens, num_heads, head_dim].
        """

    def convolve(self, x: Tensor, layer: Convolution) -> Tensor:
        """Store `x` in the rings, and convolve it. It and the result are [num_tokens, width]."""

    def delta_rule(self, qkv: Tensor, gates: Tensor, layer: DeltaRule) -> Tensor:
        """Store the keys, values and gates in the rings, and apply the gated delta rule.

        `qkv` is [num_tokens, 2 * num_key_heads * key_dim + num_heads * value_dim]. `gates` is
        [num_tokens, 2 * num_heads], with each head's write gate and then each head's decay gate.
        The result is [num_tokens, num_heads, value_dim].
        """


class TorchModel(Protocol):
    """A model whose layers are written in terms of `Ops`."""

    slabs: Sequence[Slab]  # what its layers store in the cache
    device: torch.device

    def forward(self, ops: Ops) -> Tensor:
        """Run the layers, and return the output layer's input: [num_tokens, hidden_size]."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Run the output layer, from [num_rows, hidden_size] to [num_rows, vocab_size]."""


# (layer index, query, key, value, scale, sliding window) -> output. The query and the output are
# [num_tokens, num_heads, head_dim], and the key and the value [num_tokens, num_kv_heads, head_dim].
Attend = Callable[[int, Tensor, Tensor, Tensor, float, int], Tensor]


def attend_with(ops: Ops) -> Attend:
    """Return the attention for a model that rotates its own heads and has one slab per layer."""

    def attend(
        index: int, query: Tensor, key: Tensor, value: Tensor, scale: float, sliding_window: int
    ) -> Tensor:
        layer = Attention(
            slab=index, num_heads=query.shape[1], scale=scale, sliding_window=sliding_window
        )
        return ops.attend(torch.cat((query, key, value), 1), layer)

    return attend
