"""What a source asks of a draft model. This imports no torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.cost import Cost
from starsd_vllm.models.batch import Batch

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
