"""Connects sessions to their scopes' adapters, and gives those their lessons in turn."""

from __future__ import annotations

import contextlib
import logging
import math
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.errors import without_text
from starsd_vllm.learning.adapted_pass import adapt
from starsd_vllm.learning.bank import PLAIN
from starsd_vllm.learning.interface import TOTALS, Saved, Standing, context_keys
from starsd_vllm.learning.places import Holder, yielding
from starsd_vllm.learning.pupil import Pupil
from starsd_vllm.learning.samples import Unconfirmed
from starsd_vllm.learning.school import School
from starsd_vllm.memory.scopes import NO_SCOPE, NUM_SCOPES, Key, Scopes
from starsd_vllm.models.batch import Batch
from starsd_vllm.models.interface import Pass
from starsd_vllm.models.paged_model import PagedModel
from starsd_vllm.sources.interface import Counts
from starsd_vllm.sources.ledger import MAX_SESSIONS, Slots, preallocate

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Seat:
    key: Key
    pupil: Pupil
    heard_at: float
    learned_since: float  # as in `Saved`. Weights cannot unlearn, so then they all expire.
    saved: Saved | None = None


class Learner:
    def __init__(self, model: PagedModel, school: School, max_age_s: float | None) -> None:
        self.base, self.totals = school.base, dict.fromkeys(TOTALS, 0)
        self.num_changes = 0
        self._model, self._school, self._max_age_s = model, school, max_age_s or math.inf
        self._seats: dict[int, _Seat] = {}  # by scope, whose number they hold. The next is first.
        self._free = list(reversed(range(school.num_places)))
        self._serving = np.full(NUM_SCOPES, PLAIN)  # each scope's place
        # By slot. A nonce is part of each row's key, so that only its own session finds it. A
        # session that trains nothing has the nonce 0, and leaves no rows.
        self._shared, self._own, self._nonces = (
            preallocate((MAX_SESSIONS,), np.int64) for _ in range(3)
        )
        self._unconfirmed = Unconfirmed(self.base.hidden_size)
        self._lesson: tuple[int, Iterator[None]] | None = None  # with its scope
        self._time = 0.0

    def start(self, scopes: Scopes, join: Callable[[Key], int]) -> None:
        self._scopes, self._join = scopes, join

    def assign(self, slot: int, shared: int, own: int, trains: bool) -> None:
        self._shared[slot], self._own[slot] = shared, own
        self._nonces[slot] = secrets.randbits(62) * trains

    def launch(self, batch: Batch, slots: Slots, tails: Counts) -> Pass:
        """The last two are for the spans that want logits."""
        if not (shared := self._shared[slots]).any():
            return self._model.launch(batch)
        plain, own = self._model.predict(batch), self._own[slots]
        places = np.where((places := self._serving[own]) == PLAIN, self._serving[shared], places)
        keys = (context_keys(tails) + self._nonces[slots]) * (self._nonces[slots] != 0)
        bank = self._school.bank
        return adapt(plain, batch.logit_scales, bank, places, self._unconfirmed, keys)

    def commit(
        self, slots: Slots, hashes: Counts, tokens: Counts, times: NDArray[np.float64]
    ) -> None:
        found, samples = self._unconfirmed.confirm(hashes + self._nonces[slots], tokens)
        scopes = self._own[slots[found]]
        for scope in set(scopes.tolist()):
            if seat := self._seats.get(scope) or self._admit(scope):
                seat.heard_at = self._time
                seat.learned_since = min(
                    seat.learned_since, float(times[found][scopes == scope].min())
                )
                with self._following(scope) as pupil:
                    pupil.add(samples[scopes == scope])

    def forget(self, scopes: list[int]) -> None:
        """Their numbers may go to other scopes."""
        self._nonces[np.isin(self._own, scopes)] = 0
        for by_slot in (self._own, self._shared):
            by_slot[np.isin(by_slot, scopes)] = NO_SCOPE
        self._erase(scopes)

    def keep_up(self, time: float) -> None:
        self._time, oldest = time, time - self._max_age_s
        if expired := [scope for scope, seat in self._seats.items() if seat.learned_since < oldest]:
            self._erase(expired)

    def has_work(self) -> bool:
        return bool(self._lesson) or any(seat.pupil.has_lesson for seat in self._seats.values())

    def run_slice(self) -> None:
        if self._lesson is None:
            scope = next(scope for scope, seat in self._seats.items() if seat.pupil.has_lesson)
            seat = self._seats[scope] = self._seats.pop(scope)
            self._lesson = scope, seat.pupil.lesson(self._fallback(seat.key))
        scope, slices = self._lesson
        try:
            with self._following(scope):
                next(slices)
        except StopIteration:
            self._lesson = None
        except Exception as error:  # such as a device that is out of memory
            logger.error("A lesson failed with %s", without_text(error))
            self._lesson = None

    def contents(self) -> list[Saved]:
        return [seat.saved for seat in self._seats.values() if seat.saved]

    def restore(self, contents: list[Saved], time: float) -> None:
        self._time = time
        for saved in sorted(contents, key=lambda each: (bool(each.key.narrowed), -each.time)):
            outer = self._join(saved.key.outer)
            if scope := outer and self._join(saved.key):
                if self._free and (seat := self._admit(scope)):
                    seat.pupil.restore(saved.weights)
                    seat.saved, seat.heard_at = saved, saved.time
                    seat.learned_since = saved.learned_since
                    self._serving[scope] = seat.pupil.place
                self._scopes.release(scope)
            self._scopes.release(outer)

    def standings(self) -> list[Standing]:
        pupils = [(seat.key, seat.pupil) for seat in list(self._seats.values())]
        return [
            Standing(key, bool(p.serving), p.num_learned, p.num_swaps, p.shares_right)
            for key, p in pupils
        ]

    @contextlib.contextmanager
    def _following(self, scope: int) -> Iterator[Pupil]:
        """Count what the pupil does meanwhile, and let the winner of a trial serve."""
        seat = self._seats[scope]
        pupil = seat.pupil
        num_learned, num_swaps = pupil.num_learned, pupil.num_swaps
        try:
            yield pupil
        finally:
            self.totals["learned_tokens"] += pupil.num_learned - num_learned
            if pupil.num_swaps > num_swaps:
                self.totals["adapter_swaps"] += pupil.num_swaps - num_swaps
                self.num_changes += 1
                self._serving[scope] = pupil.place if pupil.serving else PLAIN
                times = self._time, seat.learned_since
                seat.saved = Saved(seat.key, *times, pupil.serving) if pupil.serving else None

    def _fallback(self, key: Key) -> int:
        """A request's own scope reads its engine's too."""
        wider = self._scopes.numbers.get(key.wider, NO_SCOPE) if key.wider else NO_SCOPE
        return int(self._serving[wider])

    def _admit(self, scope: int) -> _Seat | None:
        key = self._scopes.keys[scope]
        if not self._free:
            holders = [
                Holder(seat.key, self._time - seat.heard_at, bool(seat.saved))
                for seat in self._seats.values()
            ]
            if (holder := yielding(holders, key)) is None:
                return None
            self._remove(self._scopes.numbers[holder.key])
        like = self._fallback(key)
        since = [seat.learned_since for seat in self._seats.values() if seat.pupil.place == like]
        pupil = Pupil(self._school, self._free.pop(), like)
        seat = _Seat(key, pupil, self._time, min(since, default=self._time))
        self._seats[self._scopes.hold(scope)] = seat
        return seat

    def _erase(self, scopes: list[int]) -> None:
        self._unconfirmed = Unconfirmed(self.base.hidden_size)  # which does not say whose rows are
        for scope in self._seats.keys() & scopes:
            self._remove(scope)

    def _remove(self, scope: int) -> None:
        if self._lesson and self._lesson[0] == scope:
            self._lesson = None
        pupil = self._seats.pop(scope).pupil
        self.num_changes += bool(pupil.serving)
        pupil.erase()
        self._free.append(pupil.place)
        self._serving[scope] = PLAIN
        self._scopes.release(scope)
