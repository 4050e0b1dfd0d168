"""What a source asks of a draft model or a head. This imports no torch."""

from __future__ import annotations

import bisect
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.cost import Cost
from starsd_vllm.models.batch import Batch

# The layers have a graph for each of these numbers of tokens. A large pass pays for every token of
# padding, so from 256 tokens on, padding is less than a fifth of a pass.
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
# The output layer has graphs of its own, of the same sizes up to this, for rows that want logits.
MAX_GRAPH_LOGITS = 1024


def graph_size(num_tokens: int) -> int:
    """The size that a pass runs at. Past the largest graph, it runs as it is and has no graph."""
    if num_tokens > GRAPH_SIZES[-1]:
        return num_tokens
    return GRAPH_SIZES[bisect.bisect_left(GRAPH_SIZES, num_tokens)]


# The tokens that count at each position: those that are mixed with the n-gram index, that an
# adapter ranks, and at which branches may start.
NUM_CANDIDATES = 8
# A model gives this many, since a sampler's noise often lifts one of the others to the top. At
# temperature 1, that adds 1.5% to the tokens per step. Greedy drafts would gain nothing from them.
NUM_TOP_TOKENS = 16


class Candidates(NamedTuple):
    """For each span that wants logits, the likeliest next tokens, best first."""

    ids: NDArray[np.int32]  # [spans, from NUM_CANDIDATES to NUM_TOP_TOKENS]
    probs: NDArray[np.float32]

    def is_done(self) -> bool:
        """A pass that ran on the calling thread is its own result."""
        return True

    def result(self) -> Candidates:
        return self


@dataclass(frozen=True)
class Profile:
    """What start-up has learned of a model on this machine."""

    num_slots: int  # the sessions that its cache holds
    max_len: int  # of a window, with its trunk's guess
    vocab_size: int
    cost: Cost
    device: str  # "cpu" or "cuda"
    path: str  # the name of the forward pass in use
    # Whether it has convolutions or recurrent layers, which keep only their latest inputs.
    is_recurrent: bool = False


class Pass(Protocol):
    def is_done(self) -> bool: ...

    def result(self) -> Candidates:
        """Waits, if the device has not finished."""


class DraftModel(Protocol):
    profile: Profile

    def launch(self, batch: Batch) -> Pass:
        """On a GPU this returns at once. One pass runs at a time."""


class HiddenStates(NamedTuple):
    """The target's hidden states, as an engine sent them."""

    data: bytearray
    dtype: str


class DraftHead(Protocol):
    profile: Profile

    def run(self, batch: Batch, inputs: list[HiddenStates | Any]) -> tuple[Candidates, list[Any]]:
        """Each span has one input: its tokens' states, or else one earlier output.

        There is a new output for each of `batch.logit_spans`.
        """

    def drop_oldest(self, slot: int, count: int, num_kept: int) -> None:
        """Move the slot's cells [count, count + num_kept) to its start.

        Their keys stay rotated as they were, so later `batch.positions` must count the dropped too.
        """
