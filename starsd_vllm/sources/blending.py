"""Mixes the candidates of a model's pass with what each session's history and scope say."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.drafting.host import AnswerIndex, Drafter
from starsd_vllm.drafting.index import MIN_HISTORY_TOKENS, Labels, power_of_two
from starsd_vllm.memory.indexer import Index
from starsd_vllm.models.interface import NUM_CANDIDATES, Candidates
from starsd_vllm.protocol.scopes import Owner
from starsd_vllm.sources.interface import Counts
from starsd_vllm.sources.ledger import Slots

# A request that copies this many more tokens has its next draft without the model.
COPIED_TOKENS = 6
# Indexing a history of this many tokens holds the service up for about 20 ms.
MAX_HISTORY_TOKENS = 1 << 18
# The indices of all slots together never have room for more tokens. Each takes 18 bytes.
MAX_TOTAL_TOKENS = 1 << 29


class Blender:
    def __init__(self, vocab_size: int, num_slots: int) -> None:
        self.max_history_len = min(MAX_HISTORY_TOKENS, MAX_TOTAL_TOKENS // power_of_two(num_slots))
        self._drafter = Drafter(vocab_size, (MIN_HISTORY_TOKENS, self.max_history_len))
        self._readers = np.full(num_slots, -1)  # each session's slot in the drafter

    def new_index(self, now: float, capacity: int) -> Index:
        return AnswerIndex(capacity, Labels(now))

    def open(
        self, slot: int, tokens: bytes, reads_history: bool, index: Index | None, owner: Owner
    ) -> None:
        assert isinstance(index, AnswerIndex | None)
        self._readers[slot] = self._drafter.open(tokens, reads_history, index, owner)

    def close(self, slot: int) -> None:
        if (reader := self._readers.item(slot)) >= 0:
            self._drafter.close(reader)
            self._readers[slot] = -1

    def commit(self, slots: Slots, counts: Counts, tokens: NDArray[np.uint32]) -> None:
        self._drafter.append_joined(self._readers[slots], counts, tokens)

    def needs(self, slots: Slots) -> NDArray[np.float64]:
        """For each session, how much a model could add to its engine's own drafts, out of 1.

        That takes the drafter to go wrong soon, and the model, which is mixed with it, to differ.
        """
        readers = self._readers[slots]
        reads = readers >= 0
        needs = np.ones(len(slots))
        if reads.any():
            needs[reads] -= self._drafter.chances(readers[reads], COPIED_TOKENS)
        return needs**2

    def blend(self, slots: NDArray[np.int32], tails: Counts, found: Candidates) -> Candidates:
        if (readers := self._readers[slots]).max(initial=-1) < 0:
            return found
        mixed = Candidates(
            found.ids[:, :NUM_CANDIDATES].copy(), found.probs[:, :NUM_CANDIDATES].copy()
        )
        self._drafter.blend(readers, tails, *mixed)
        return mixed
