"""A causal language model with its KV cache."""

from __future__ import annotations

from starsd_vllm.models.batch import Batch
from starsd_vllm.models.interface import Pass, Profile
from starsd_vllm.models.runner import Predictions, Runner


class PagedModel:
    def __init__(self, runner: Runner, profile: Profile) -> None:
        self.runner = runner
        self.profile = profile

    def launch(self, batch: Batch) -> Pass:
        return self.runner.launch(batch)

    def predict(self, batch: Batch) -> Predictions:
        return self.runner.predict(batch)
