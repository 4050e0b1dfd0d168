"""The source for an ordinary draft model, which reads the windows that the service keeps."""

from __future__ import annotations

from collections.abc import Generator
from weakref import WeakSet

from starsd_vllm.models.batch import Batch
from starsd_vllm.models.interface import Candidates, DraftModel, Pass
from starsd_vllm.protocol.messages import Open, TokenBytes
from starsd_vllm.protocol.vocabulary import Vocabulary
from starsd_vllm.sources.interface import Counts, Slots, Translator
from starsd_vllm.sources.options import SourceOptions
from starsd_vllm.sources.translation.pair import ModelSide, build_pair
from starsd_vllm.sources.translation.translator import TreeTranslator
from starsd_vllm.sources.trees import sessions
from starsd_vllm.sources.trees.source import TreeSource


class ModelSource(TreeSource):
    """A `Source` that runs a draft model, and can translate its guesses for other tokenizers."""

    def __init__(self, model: DraftModel, vocabulary: Vocabulary, options: SourceOptions) -> None:
        super().__init__(model.profile, vocabulary, options)
        self.overlaps = model.profile.device != "cpu"
        self.looks_ahead = options.lookahead
        self._model = model
        self._reader = ModelSide.of(vocabulary)  # None if the vocabulary cannot be translated
        self._translators = WeakSet[TreeTranslator]()
        self.untranslatable = vocabulary.untranslatable

    def prepare(self, token_bytes: TokenBytes) -> Generator[None, None, Translator]:
        assert self._reader is not None
        pair = yield from build_pair(token_bytes, self._reader)
        translator = TreeTranslator(self, pair)
        self._translators.add(translator)
        return translator

    def open(self, slot: int, opening: Open, num_reusable: int) -> int:
        return self._begin(slot, num_reusable, opening.temperature, opening.seed)

    def commit(self, slots: Slots, counts: Counts) -> None:
        sessions.commit(self.state, slots, counts)

    def slide(self, slot: int) -> int:
        return sessions.slide(self.state, slot)

    def _run(self, batch: Batch, tails: Counts) -> Pass:
        return self._model.launch(batch)

    def _note_candidates(self, mixed: Candidates, own: Candidates) -> None:
        """Let each translator map the candidates to its target's ids, which the noise goes by."""
        for translator in self._translators:
            translator.write_noise_keys(mixed.ids, own.ids)
