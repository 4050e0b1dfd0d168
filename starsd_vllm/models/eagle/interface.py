"""What a source asks of a head. This imports no torch."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

from starsd_vllm.models.batch import Batch
from starsd_vllm.models.interface import Candidates, Profile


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
