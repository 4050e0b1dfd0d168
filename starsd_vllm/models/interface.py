"""The interface through which a source runs a draft model or a head.

This module imports no torch, so the scheduler and the simulator can import it freely.
"""

from __future__ import annotations

import bisect
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.cost import Cost
from starsd_vllm.models.batch import Batch

# The layers have a CUDA graph for each of these numbers of tokens, and a pass is padded to the next
# size. A large pass pays for every token of padding, so from 256 tokens on, the sizes are close
# enough that padding is less than a fifth of a pass.
GRAPH_SIZES = (
    1,
    2,
    4,
    8,
    16,
    32,
    48,
    64,
    96,
    128,
    192,
    *range(256, 1024, 64),
    *range(1024, 2048 + 1, 128),
)
# The output layer runs only on the tokens that want logits, so it has CUDA graphs of its own. They
# have the same sizes, up to this one.
MAX_GRAPH_LOGITS = 1024


def graph_size(num_tokens: int) -> int:
    """Return the size that a pass is padded to. A pass beyond the largest graph is not padded."""
    if num_tokens > GRAPH_SIZES[-1]:
        return num_tokens
    return GRAPH_SIZES[bisect.bisect_left(GRAPH_SIZES, num_tokens)]


# The service works with this many of the likeliest tokens at each position. It mixes them with the
# n-gram index's votes, an adapter ranks them, and a branch may start at any of them.
NUM_CANDIDATES = 8
# A model returns more tokens than that, because a sampler's noise often lifts a less likely token
# to the top. At temperature 1, the extra tokens add 1.5% to the tokens per step. Greedy drafts
# would gain nothing from them.
NUM_TOP_TOKENS = 16


class Candidates(NamedTuple):
    """The likeliest next tokens of each span that wants logits, best first.

    A pass that ran on the calling thread has already ended, so its `Candidates` is also its `Pass`.
    """

    # [num_logits, width], where the width is from NUM_CANDIDATES to NUM_TOP_TOKENS
    ids: NDArray[np.int32]
    probs: NDArray[np.float32]

    def is_done(self) -> bool:
        return True

    def result(self) -> Candidates:
        return self


@dataclass(frozen=True)
class Profile:
    """A model's sizes and speed on this machine, as start-up found them."""

    num_slots: int  # how many sessions the KV cache holds
    max_len: int  # the most tokens in a window, including the trunk's guess
    vocab_size: int
    cost: Cost
    device: str  # "cpu" or "cuda"
    path: str  # the name of the forward pass in use, such as "fused Triton graph"
    # Whether the model has convolutions or recurrent layers, which retain only their latest inputs.
    is_recurrent: bool = False


class Pass(Protocol):
    """A forward pass that has been launched, and may still be running on the device."""

    def is_done(self) -> bool: ...

    def result(self) -> Candidates:
        """Return the candidates, after waiting for the device if it has not finished."""


class DraftModel(Protocol):
    """A causal language model with its KV cache."""

    profile: Profile

    def launch(self, batch: Batch) -> Pass:
        """Start a pass, which on a GPU returns at once. Only one pass may run at a time."""


class HiddenStates(NamedTuple):
    """The target's hidden states for consecutive tokens, in the bytes that an engine sent."""

    data: bytearray
    dtype: str  # the name of a torch dtype, such as "bfloat16"


class DraftHead(Protocol):
    """An EAGLE head with its KV cache. It reads a hidden state along with each token."""

    profile: Profile

    def run(self, batch: Batch, inputs: list[HiddenStates | Any]) -> tuple[Candidates, list[Any]]:
        """Run a pass, and return the candidates and an output for each of `batch.logit_spans`.

        `inputs` has an entry for each span. That is either the target's states for the span's
        tokens, or an output of an earlier pass, which stands in for a drafted token's state.
        """

    def drop_oldest(self, slot: int, count: int, num_kept: int) -> None:
        """Drop a slot's first `count` cells, and move the next `num_kept` to the slot's start.

        The moved keys stay rotated for their old positions, so `batch.positions` in later passes
        must still count the dropped tokens.
        """
