"""A draft model as a source. It reads the service's own histories."""

from __future__ import annotations

from starsd_vllm.models.batch import Batch
from starsd_vllm.models.interface import DraftModel, Pass
from starsd_vllm.protocol.messages import Open
from starsd_vllm.protocol.vocabulary import Vocabulary
from starsd_vllm.sources.interface import Counts
from starsd_vllm.sources.ledger import Slots
from starsd_vllm.sources.options import SourceOptions
from starsd_vllm.sources.trees import sessions
from starsd_vllm.sources.trees.source import TreeSource


class ModelSource(TreeSource):
    def __init__(self, model: DraftModel, vocabulary: Vocabulary, options: SourceOptions) -> None:
        super().__init__(model.profile, vocabulary, options)
        self.overlaps = model.profile.device != "cpu"
        self._model = model
        self.looks_ahead = options.lookahead

    def open(self, slot: int, opening: Open, num_reusable: int) -> int:
        return self._begin(slot, num_reusable, opening.temperature, opening.seed)

    def commit(self, slots: Slots, counts: Counts) -> None:
        sessions.commit(self.state, slots, counts)

    def slide(self, slot: int) -> int:
        return sessions.slide(self.state, slot)

    def _run(self, batch: Batch, tails: Counts) -> Pass:
        return self._model.launch(batch)
