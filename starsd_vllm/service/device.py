"""The one device that the draft models share. A pass runs one model, and one pass runs at a time.

Each row of work has a value, and its engine has a weight and a recent usage. A pass takes awaited
drafts, then prompts, then look-ahead, and each kind in the order of value * weight / usage. The
next pass goes to the model whose best row has the highest such figure. For that choice, all awaited
rows have one fixed value, and usage is counted in the device's seconds. So an engine's share of a
busy device follows from its weight, whichever model it uses.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.learning.interface import Learning
from starsd_vllm.recent import RecentSum
from starsd_vllm.service.registry import Engine
from starsd_vllm.service.served_model import ServedModel

# An engine whose drafts would take this many times its share of the device is told not to wait.
OVERLOAD = 1.5


class Device:
    """All of the service's draft models, by name, and what is true of them together."""

    def __init__(self, models: Mapping[str, ServedModel]) -> None:
        self.models = models
        self.sources = [model.source for model in models.values()]
        self.learnings: list[Learning] = [each.learning for each in self.sources if each.learning]
        # Whether the loop goes on while a pass runs, as it does for a draft model on a GPU.
        self.overlaps = any(source.overlaps for source in self.sources)
        self._loop_s = RecentSum()  # the loop's recent time outside passes

    @property
    def num_sessions(self) -> int:
        return sum(len(model.sessions) for model in self.models.values())

    @property
    def num_failures(self) -> int:
        """The most passes that any one model has failed in a row."""
        return max((model.num_failures for model in self.models.values()), default=0)

    def kv_cache_usage(self) -> float:
        """The usage of the fullest cache, since one model's sessions cannot use another's."""
        return max((source.report().kv_cache_usage_perc for source in self.sources), default=0.0)

    def model_of(self, engine: Engine) -> ServedModel | None:
        """The model that drafts for this engine, if any does."""
        return None if engine.model is None else self.models[engine.model]

    def models_by_priority(self, now: float) -> list[ServedModel]:
        """The models, starting with the one that should run the next pass."""
        models = list(self.models.values())
        if len(models) > 1:
            models.sort(key=lambda each: -each.source.urgency() / each.fairness.work_s(now))
        return models

    def busy(self) -> NDArray[np.bool_]:
        """For each engine's index, whether that engine has work queued or running at any model."""
        by_source = [source.busy() for source in self.sources]
        if len(by_source) == 1:
            return by_source[0]
        merged = np.zeros(max(map(len, by_source), default=0), np.bool_)
        for busy in by_source:
            merged[: len(busy)] |= busy
        return merged

    def shortest_pass_s(self) -> float:
        """The time that the fastest model takes for a pass of one token."""
        return min((source.cost.pass_s(1) for source in self.sources), default=0.0)

    def note_loop(self, seconds: float, now: float) -> None:
        """Record time that the loop has spent outside passes."""
        self._loop_s.add(seconds, now)

    def load(self, now: float) -> float:
        """The fraction of the service's time that all prompts and full-length drafts would take.

        The loop works beside the device, so its time counts only if it is the busier of the two.
        """
        device_load = sum(model.fairness.load(now) for model in self.models.values())
        return max(device_load, self._loop_s.per_second(now))

    def overloaded(self, engines: Iterable[Engine], now: float) -> set[Engine]:
        """Those of these engines that ask for far more drafts than their shares allow.

        Prompts don't count here, since they yield to the drafts that engines wait for.
        """
        models = self.models.values()
        if sum(model.fairness.draft_load(now) for model in models) <= OVERLOAD:
            return set()
        busy_by_model = [(model.fairness, model.source.busy()) for model in models]
        overloaded = set()
        for engine in engines:
            model = self.model_of(engine)
            load = model.fairness.draft_load(now, engine) if model else 0.0
            other_weight = sum(
                fairness.weight_of_others(engine, busy) for fairness, busy in busy_by_model
            )
            # The engine's share is weight / (weight + other_weight).
            if load * (engine.weight + other_weight) > OVERLOAD * engine.weight:
                overloaded.add(engine)
        return overloaded

    def share_for(self, engine: Engine) -> float:
        """The fraction of the device that the engine's model gets, if the engine now waits too."""
        if len(self.models) < 2:
            return 1.0
        waiting = (model.sessions.waiting for model in self.models.values())
        engines = {engine, *itertools.chain.from_iterable(waiting)}
        own_weight = sum(each.weight for each in engines if each.model == engine.model)
        return own_weight / sum(each.weight for each in engines)
