"""Makes the source that `starsd serve` was asked for."""

from __future__ import annotations

from typing import cast

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.cost import Cost
from starsd_vllm.errors import StarSDError
from starsd_vllm.models.window import DEFAULT_LENS
from starsd_vllm.protocol.messages import Hello, Refusal
from starsd_vllm.sources.estimate import Estimate
from starsd_vllm.sources.interface import TOTALS, Report, Source
from starsd_vllm.sources.ledger import Ledger
from starsd_vllm.sources.options import SourceOptions


def load_source(options: SourceOptions) -> Source:
    """torch and the compiled loops take seconds to import, and so come after the ports."""
    if options.memory_only:
        return cast(Source, NoModel(options))
    from starsd_vllm.models.eagle.loading import load_head, target_of
    from starsd_vllm.models.loading import load_model

    if target_of(options):
        if options.learn:
            raise StarSDError(f"--learn needs a draft model, and {options.model} is an EAGLE head.")
        from starsd_vllm.sources.eagle import EagleSource

        head, vocabulary, target = load_head(options)
        return EagleSource(head, vocabulary, target, options)
    if options.learn:
        return _load_learning(options)
    from starsd_vllm.sources.model import ModelSource

    model, vocabulary = load_model(options)
    return ModelSource(model, vocabulary, options)


def _load_learning(options: SourceOptions) -> Source:
    from starsd_vllm.learning.workspace import Workspace
    from starsd_vllm.models.loading import load_model
    from starsd_vllm.sources.learner import LearningSource

    workspaces = list[Workspace]()
    model, vocabulary = load_model(
        options, lambda lm, device: workspaces.append(Workspace(lm, device, options.max_adapters))
    )
    return LearningSource(model, vocabulary, workspaces[0], options)


class NoModel:
    """For `--memory-only`. It never has a session, and so needs no more of `Source` than this."""

    overlaps = False
    looks_ahead = False
    learning = None
    state_reader = None
    num_slots = 1

    def __init__(self, options: SourceOptions) -> None:
        self.cost = Estimate(Cost(1e-9, 1e-9), max_rows=1, max_tokens=1)
        self.max_len = options.max_model_len or DEFAULT_LENS[0]
        self.details = {"device": "cpu", "path": "memory"}

    def start(self, ledger: Ledger) -> None:
        """It reads nothing."""

    def refusal(self, hello: Hello) -> Refusal:
        return Refusal(
            "no_model", "it has no draft model, and passes on answers only within a `scope`."
        )

    def busy(self) -> NDArray[np.bool_]:
        return np.zeros(0, np.bool_)

    def launch(self, now: float) -> float:
        return 0

    def report(self) -> Report:
        return Report(0, 0.0, dict.fromkeys(TOTALS, 0))
