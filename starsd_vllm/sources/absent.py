"""What stands in a draft model's place under `--memory-only`."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.cost import Cost
from starsd_vllm.protocol.messages import Hello, Refusal
from starsd_vllm.sources.interface import TOTALS, Report
from starsd_vllm.sources.ledger import Ledger
from starsd_vllm.sources.options import SourceOptions

DEFAULT_MAX_LEN = 8192


class NoModel:
    """It refuses every engine, so it never has a session, and needs no more of `Source`."""

    wants_states = overlaps = False
    learning = None

    def __init__(self, options: SourceOptions) -> None:
        self.cost = Cost(1e-9, 1e-9, max_rows=1, max_tokens=1)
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

    def launch(self, now: float) -> int:
        return 0

    def report(self) -> Report:
        return Report(0, 0.0, dict.fromkeys(TOTALS, 0))
