"""A causal language model with its KV cache."""

from __future__ import annotations

from starsd_vllm.models.batch import Batch
from starsd_vllm.models.interface import Pass, Profile
from starsd_vllm.models.runner import Predictions, Runner, copy_pages


class PagedModel:
    def __init__(self, runner: Runner, profile: Profile) -> None:
        self.runner = runner
        self.profile = profile

    def launch(self, batch: Batch) -> Pass:
        copy_pages(self.runner.kv, batch.copies)
        return self.runner.launch(batch)

    def predict(self, batch: Batch) -> Predictions:
        copy_pages(self.runner.kv, batch.copies)
        return self.runner.predict(batch)
