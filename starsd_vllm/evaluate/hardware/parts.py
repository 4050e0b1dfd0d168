"""The parts that a model is made of, with the sizes that their cost depends on.

Every size is for the whole model, before tensor parallelism splits it.
"""

from __future__ import annotations

from dataclasses import dataclass

# These are bytes for a value. vLLM runs a float16 or float32 checkpoint in 16 bits as well.
BF16 = 2.0
FP8 = 1.0
MXFP4 = 17 / 32  # 32 values of four bits share a scale of one byte.


@dataclass(frozen=True)
class Matrix:
    """One matrix product. vLLM fuses those that share an input, such as Q, K and V."""

    inputs: int
    outputs: int
    value_bytes: float = BF16
    is_split: bool = True  # If not, every GPU has all of it.

    @property
    def weight_bytes(self) -> float:
        return self.inputs * self.outputs * self.value_bytes


@dataclass(frozen=True)
class Attention:
    """One layer's attention, without its projections. MLA has one KV head, which is its latent."""

    num_heads: int
    num_kv_heads: int
    head_values: int  # in one token's key and value, for one KV head
    value_bytes: float
    pair_flops: int  # for one token to attend to one other, in one head
    prompt_pair_flops: int  # which is less under MLA, since a prompt's latents are expanded first
    window: int = 0  # It sees all tokens if this is 0.
    has_own_cache: bool = True  # If not, it reads an earlier layer's.

    @property
    def head_bytes(self) -> float:
        return self.head_values * self.value_bytes

    def kv_heads_on_each(self, num_gpus: int) -> float:
        """A KV head is never split, so it is replicated if there are more GPUs than heads."""
        return max(self.num_kv_heads / num_gpus, 1)


@dataclass(frozen=True)
class Recurrence:
    """One layer's gated delta rule or short convolution, without its projections."""

    num_heads: int
    state_bytes: float  # of the convolution's last inputs, and of the delta rule's matrices
    has_delta_rule: bool = True


@dataclass(frozen=True)
class Experts:
    """One layer's routed experts. Each is a gated MLP, which is split over all the GPUs."""

    num_experts: int
    num_active: int
    hidden_size: int
    width: int
    value_bytes: float = BF16

    @property
    def weights_of_one(self) -> int:
        return 3 * self.hidden_size * self.width

    @property
    def weight_bytes(self) -> float:
        return self.num_experts * self.weights_of_one * self.value_bytes


Part = Matrix | Attention | Recurrence | Experts
