"""A draft model that learns, as a source."""

from __future__ import annotations

from starsd_vllm.learning.school import School
from starsd_vllm.models.batch import Batch, Ints
from starsd_vllm.models.interface import Pass
from starsd_vllm.models.paged_model import PagedModel
from starsd_vllm.protocol.vocabulary import Vocabulary
from starsd_vllm.sources.interface import Counts
from starsd_vllm.sources.learner import Learner
from starsd_vllm.sources.model import ModelSource
from starsd_vllm.sources.options import SourceOptions


class LearningSource(ModelSource):
    def __init__(
        self, model: PagedModel, vocabulary: Vocabulary, school: School, options: SourceOptions
    ) -> None:
        super().__init__(model, vocabulary, options)
        self.learning = self._learner = Learner(model, school, options.memory_max_age)

    def _run(self, batch: Batch, slots: Ints, tails: Counts) -> Pass:
        return self._learner.launch(batch, slots[: len(batch.logit_scales)].astype("int64"), tails)
