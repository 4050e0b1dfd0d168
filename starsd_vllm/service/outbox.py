"""What each engine is yet to be told, and when."""

from __future__ import annotations

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.protocol.messages import ACKNOWLEDGE_S
from starsd_vllm.service.registry import Engine

# Look-ahead goes out by this part of an engine's step, which leaves time for a slow link.
PUSH_AFTER = 0.5
# It is renewed once more shortly before the step ends. Each time, both ends must handle all of it.
PUSH_INTERVAL = 0.38


@dataclass(slots=True)
class News:
    """What one engine's next reply will say."""

    guessed: set[int] = field(default_factory=set)  # slots
    # Sessions' numbers:
    declined: set[int] = field(default_factory=set)
    lost: set[int] = field(default_factory=set)
    no_room: set[int] = field(default_factory=set)
    retry_s: float = 0.0


@dataclass(slots=True)
class _Timing:
    push_at: float = 0.0
    interval_s: float = 0.0
    replied_at: float = 0.0


class Outbox:
    """Look-ahead is held back until it is finished or nearly due. All else goes out at once."""

    def __init__(self) -> None:
        self._news: dict[Engine, News] = {}
        self._held: dict[Engine, set[int]] = {}
        self._timings: WeakKeyDictionary[Engine, _Timing] = WeakKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._news or self._held)

    def news(self, engine: Engine) -> News:
        """The engine will get a reply, even if this stays empty."""
        return self._news.get(engine) or self._news.setdefault(engine, News())

    def note_step(self, engine: Engine, due_s: float | None, now: float) -> None:
        """`due_s` is None for a message without updates."""
        timing = self._timing(engine)
        if due_s is not None:
            timing.push_at = now + PUSH_AFTER * due_s
            timing.interval_s = PUSH_INTERVAL * due_s
        if now > timing.replied_at + ACKNOWLEDGE_S:
            self.news(engine)

    def hold(self, engine: Engine, slots: list[int]) -> None:
        self._held.setdefault(engine, set()).update(slots)

    def hurry(self, engine: Engine, slots: list[int]) -> None:
        self.news(engine).guessed.update(slots)
        if held := self._held.get(engine):
            held.difference_update(slots)

    def withdraw(self, engine: Engine, slot: int) -> None:
        """The slot may go to another engine's session."""
        if held := self._held.get(engine):
            held.discard(slot)
        if news := self._news.get(engine):
            news.guessed.discard(slot)

    def take(self, busy: NDArray[np.bool_], pass_s: float, now: float) -> dict[Engine, News]:
        """No guess can be added for `pass_s`."""
        for engine, held in list(self._held.items()):
            timing = self._timing(engine)
            if not (held and busy[engine.index] and now + pass_s < timing.push_at):
                del self._held[engine]
                if held:
                    self.news(engine).guessed |= held
                    timing.push_at = max(timing.push_at, now) + timing.interval_s
        news = self._news
        self._news = {}
        for engine in news:
            self._timing(engine).replied_at = now
        return news

    def _timing(self, engine: Engine) -> _Timing:
        return self._timings.get(engine) or self._timings.setdefault(engine, _Timing())
