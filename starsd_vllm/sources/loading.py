"""Makes the source that `starsd serve` was asked for."""

from __future__ import annotations

from typing import cast

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.cost import Cost
from starsd_vllm.errors import StarSDError
from starsd_vllm.protocol.messages import Hello, Refusal
from starsd_vllm.sources.estimate import Estimate
from starsd_vllm.sources.interface import TOTALS, Report, Source
from starsd_vllm.sources.ledger import Ledger
from starsd_vllm.sources.options import SourceOptions

DEFAULT_MAX_LEN = 8192


def load_source(options: SourceOptions) -> Source:
    """torch and the compiled loops take seconds to import, and so come after the ports."""
    if options.memory_only:
        return cast(Source, NoModel(options))
    if options.learn:
        return _load_learning(options)
    from starsd_vllm.models.loading import LoadedHead, load_model

    loaded = load_model(options)
    if isinstance(loaded, LoadedHead):
        from starsd_vllm.sources.eagle import EagleSource

        return EagleSource(*loaded, options)
    from starsd_vllm.sources.model import ModelSource

    return ModelSource(*loaded, options)


def _load_learning(options: SourceOptions) -> Source:
    from starsd_vllm.learning.workspace import Workspace
    from starsd_vllm.models.loading import LoadedHead, load_model
    from starsd_vllm.sources.learner import LearningSource

    workspaces, count = list[Workspace](), options.max_adapters
    loaded = load_model(options, lambda lm, on: workspaces.append(Workspace(lm, on, count)))
    if isinstance(loaded, LoadedHead):
        raise StarSDError(f"--learn needs a draft model, and {options.model} is an EAGLE head.")
    return LearningSource(*loaded, workspaces[0], options)


class NoModel:
    """For `--memory-only`. It never has a session, and so needs no more of `Source` than this."""

    wants_states = overlaps = False
    learning = None

    def __init__(self, options: SourceOptions) -> None:
        self.cost = Estimate(Cost(1e-9, 1e-9), max_rows=1, max_tokens=1)
        self.max_len = options.max_model_len or DEFAULT_MAX_LEN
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
