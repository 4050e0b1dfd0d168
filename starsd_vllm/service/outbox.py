"""Collects what each engine's next `StepReply` will say, and decides when to send it.

Most things go out at once: a draft that an engine waits for, and sessions that were declined, lost
or turned away. Look-ahead is different, since it grows with every pass and each reply repeats a
session's whole table. So it is held back until the engine has no more work at the source, or half
of its step has passed. Whatever is added after that follows shortly before the step ends.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.protocol.messages import ACKNOWLEDGE_S
from starsd_vllm.service.registry import Engine

# Look-ahead is sent by this fraction of an engine's step, which leaves time for a slow link.
PUSH_AFTER = 0.5
# Newer look-ahead follows after this further fraction, which is shortly before the step ends. It is
# not sent more often, because both ends must handle the whole tables each time.
PUSH_INTERVAL = 0.38


@dataclass(slots=True)
class PendingReply:
    """What one engine's next reply will say."""

    guessed: set[int] = field(default_factory=set)  # the slots whose tables it will carry
    # The other fields are those of `StepReply`, so the sets have sessions' numbers, and not slots.
    declined: set[int] = field(default_factory=set)
    lost: set[int] = field(default_factory=set)
    no_room: set[int] = field(default_factory=set)
    retry_s: float = 0.0


@dataclass(slots=True)
class _Timing:
    """When one engine's replies are due."""

    push_at: float = 0.0  # when its look-ahead must go out
    interval_s: float = 0.0  # how much later newer look-ahead must follow
    replied_at: float = 0.0  # when it last got a reply


class Outbox:
    """The replies that engines are yet to get. It is true while anything is waiting in it."""

    def __init__(self) -> None:
        self._pending: dict[Engine, PendingReply] = {}
        self._held: dict[Engine, set[int]] = {}  # the slots whose look-ahead is held back
        self._timings: WeakKeyDictionary[Engine, _Timing] = WeakKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._pending or self._held)

    def reply_to(self, engine: Engine) -> PendingReply:
        """Schedule a reply, and return it for the caller to fill. It is sent even if empty."""
        return self._pending.get(engine) or self._pending.setdefault(engine, PendingReply())

    def note_step(self, engine: Engine, due_s: float | None, now: float) -> None:
        """Time the engine's replies by its new `Step`. `due_s` is None if that has no updates."""
        timing = self._timing(engine)
        if due_s is not None:
            timing.push_at = now + PUSH_AFTER * due_s
            timing.interval_s = PUSH_INTERVAL * due_s
        if now > timing.replied_at + ACKNOWLEDGE_S:
            self.reply_to(engine)

    def send_later(self, engine: Engine, slots: list[int]) -> None:
        """Send these sessions' tables when the engine's look-ahead is due."""
        self._held.setdefault(engine, set()).update(slots)

    def send_now(self, engine: Engine, slots: list[int]) -> None:
        """Send these sessions' tables with the next replies, because the engine waits for them."""
        self.reply_to(engine).guessed.update(slots)
        if held := self._held.get(engine):
            held.difference_update(slots)

    def withdraw(self, engine: Engine, slot: int) -> None:
        """Send no table for a session that is closing, since another engine may get its slot."""
        if held := self._held.get(engine):
            held.discard(slot)
        if pending := self._pending.get(engine):
            pending.guessed.discard(slot)

    def take(
        self, busy: NDArray[np.bool_], next_guess_s: float, now: float
    ) -> dict[Engine, PendingReply]:
        """Remove and return the replies that must go out now.

        `busy` says by an engine's index whether more guesses are coming for it. The next can come
        in `next_guess_s` at the earliest.
        """
        for engine, held in list(self._held.items()):
            timing = self._timing(engine)
            if held and busy[engine.index] and now + next_guess_s < timing.push_at:
                continue  # Another pass can still add to the tables in time.
            del self._held[engine]
            if held:
                self.reply_to(engine).guessed |= held
                timing.push_at = max(timing.push_at, now) + timing.interval_s
        due = self._pending
        self._pending = {}
        for engine in due:
            self._timing(engine).replied_at = now
        return due

    def _timing(self, engine: Engine) -> _Timing:
        return self._timings.get(engine) or self._timings.setdefault(engine, _Timing())
