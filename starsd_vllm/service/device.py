"""The one device that the draft models share. A pass runs one model, and one pass runs at a time.

Within a pass, the next row is the one with the highest value * weight / usage of any engine. The
next pass goes to the model that has the highest such row, with usage counted in the device's
seconds. So an engine's share of a busy device follows from its weight, whichever model it uses.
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

# An engine whose drafts would take this many times its share is told not to wait.
OVERLOAD = 1.5


class Device:
    def __init__(self, models: Mapping[str, ServedModel]) -> None:
        self.models = models
        self.sources = [model.source for model in models.values()]
        self.learnings: list[Learning] = [each.learning for each in self.sources if each.learning]
        # Whether the loop goes on while a pass runs.
        self.overlaps = any(source.overlaps for source in self.sources)
        self._loop_s = RecentSum()

    @property
    def num_sessions(self) -> int:
        return sum(len(model.sessions) for model in self.models.values())

    @property
    def num_failures(self) -> int:
        """The most passes that any one model has failed in a row."""
        return max((model.num_failures for model in self.models.values()), default=0)

    def kv_cache_usage(self) -> float:
        """That of the fullest model, since one model's sessions cannot use another's cache."""
        return max((source.report().kv_cache_usage_perc for source in self.sources), default=0.0)

    def model_of(self, engine: Engine) -> ServedModel | None:
        return None if engine.model is None else self.models[engine.model]

    def in_turn(self, now: float) -> list[ServedModel]:
        """The models, with the one whose pass should come next first."""
        models = list(self.models.values())
        if len(models) > 1:
            models.sort(key=lambda each: -each.source.urgency() / each.fairness.work_s(now))
        return models

    def busy(self) -> NDArray[np.bool_]:
        """By an engine's index, whether it has work that is queued or running."""
        found = [source.busy() for source in self.sources]
        if len(found) == 1:
            return found[0]
        merged = np.zeros(max(map(len, found), default=0), np.bool_)
        for own in found:
            merged[: len(own)] |= own
        return merged

    def shortest_pass_s(self) -> float:
        return min((source.cost.pass_s(1) for source in self.sources), default=0.0)

    def note_loop(self, seconds: float, now: float) -> None:
        """The loop's time outside passes."""
        self._loop_s.add(seconds, now)

    def load(self, now: float) -> float:
        """The part of the service's time that all prompts, and full drafts, would take.

        The loop works beside a device, so it counts only where it is the busier of the two.
        """
        device_load = sum(model.fairness.load(now) for model in self.models.values())
        return max(device_load, self._loop_s.per_second(now))

    def overloaded(self, engines: Iterable[Engine], now: float) -> set[Engine]:
        """Prompts don't count here, since they yield to the drafts that engines wait for."""
        models = self.models.values()
        if sum(model.fairness.draft_load(now) for model in models) <= OVERLOAD:
            return set()
        busy = [(model.fairness, model.source.busy()) for model in models]
        found = set()
        for engine in engines:
            own = self.model_of(engine)
            load = own.fairness.draft_load(now, engine) if own else 0.0
            others = sum(fairness.weight_of_others(engine, each) for fairness, each in busy)
            if load * (engine.weight + others) > OVERLOAD * engine.weight:
                found.add(engine)
        return found

    def share_for(self, engine: Engine) -> float:
        """The part of the device that the engine's model gets, if the engine now waits too."""
        if len(self.models) < 2:
            return 1.0
        waiting = (model.sessions.waiting for model in self.models.values())
        engines = {engine, *itertools.chain.from_iterable(waiting)}
        own = sum(each.weight for each in engines if each.model == engine.model)
        return own / sum(each.weight for each in engines)
