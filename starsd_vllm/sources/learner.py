"""Connects sessions to their scopes' adapters, and gives those their lessons in turn."""

from __future__ import annotations

import contextlib
import logging
import math
import secrets
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.errors import without_text
from starsd_vllm.learning.bank import PLAIN, adapt
from starsd_vllm.learning.interface import TOTALS, AdapterStatus, Saved, context_keys
from starsd_vllm.learning.samples import Unconfirmed
from starsd_vllm.learning.trainer import Workspace
from starsd_vllm.learning.training import Training
from starsd_vllm.memory.scopes import NO_SCOPE, NUM_SCOPES, Key, Scopes
from starsd_vllm.models.batch import Batch
from starsd_vllm.models.interface import Pass
from starsd_vllm.models.runner import CachedModel
from starsd_vllm.protocol.scopes import CONTEXT_LEN
from starsd_vllm.protocol.vocabulary import Vocabulary
from starsd_vllm.sources.interface import MAX_SESSIONS, Counts, Slots, preallocate
from starsd_vllm.sources.model import ModelSource
from starsd_vllm.sources.options import SourceOptions

logger = logging.getLogger(__name__)


# A scope keeps its place through this much silence: if its adapter serves, and if it does not.
SERVING_GRACE_S = 86400.0
TRAINING_GRACE_S = 600.0


@dataclass(slots=True)
class _Seat:
    key: Key
    training: Training
    heard_at: float
    learned_since: float  # as in `Saved`. Weights cannot unlearn, so then they all expire.
    saved: Saved | None = None


class Learner:
    def __init__(self, model: CachedModel, workspace: Workspace, max_age_s: float | None) -> None:
        self.base = workspace.base
        self.totals = dict.fromkeys(TOTALS, 0)
        self.num_changes = 0
        self._model = model
        self._workspace = workspace
        self._max_age_s = max_age_s or math.inf
        self._seats: dict[int, _Seat] = {}  # by scope, whose number they hold. The next is first.
        self._free = list(reversed(range(workspace.num_places)))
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
        self._scopes = scopes
        self._join = join

    def assign(self, slot: int, shared: int, own: int, trains: bool) -> None:
        self._shared[slot] = shared
        self._own[slot] = own
        self._nonces[slot] = secrets.randbits(62) * trains

    def launch(self, batch: Batch, slots: Slots, tails: Counts) -> Pass:
        """The last two are for the spans that want logits."""
        if not (shared := self._shared[slots]).any():
            return self._model.launch(batch)
        plain = self._model.launch_on_device(batch)
        own = self._own[slots]
        places = self._serving[own]
        places = np.where(places == PLAIN, self._serving[shared], places)
        nonces = self._nonces[slots]
        keys = (context_keys(tails[-CONTEXT_LEN:]) + nonces) * (nonces != 0)
        bank = self._workspace.bank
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
                with self._following(scope) as training:
                    training.add(samples[scopes == scope])

    def forget(self, scopes: list[int]) -> None:
        """Erase these scopes' adapters, and let go of their numbers, which others may then get."""
        self._nonces[np.isin(self._own, scopes)] = 0
        for by_slot in (self._own, self._shared):
            by_slot[np.isin(by_slot, scopes)] = NO_SCOPE
        self._erase(scopes)

    def keep_up(self, time: float) -> None:
        self._time = time
        oldest = time - self._max_age_s
        if expired := [scope for scope, seat in self._seats.items() if seat.learned_since < oldest]:
            self._erase(expired)

    def has_work(self) -> bool:
        return bool(self._lesson) or any(seat.training.has_lesson for seat in self._seats.values())

    def run_slice(self) -> None:
        if self._lesson is None:
            scope = next(scope for scope, seat in self._seats.items() if seat.training.has_lesson)
            seat = self._seats[scope] = self._seats.pop(scope)
            self._lesson = scope, seat.training.lesson(self._fallback(seat.key))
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
                    seat.training.restore(saved.weights)
                    seat.saved = saved
                    seat.heard_at = saved.time
                    seat.learned_since = saved.learned_since
                    self._serving[scope] = seat.training.place
                self._scopes.release(scope)
            self._scopes.release(outer)

    def statuses(self) -> list[AdapterStatus]:
        trainings = [(seat.key, seat.training) for seat in list(self._seats.values())]
        return [
            AdapterStatus(
                key, bool(each.serving), each.num_learned, each.num_swaps, each.shares_right
            )
            for key, each in trainings
        ]

    @contextlib.contextmanager
    def _following(self, scope: int) -> Iterator[Training]:
        """Count what the training does meanwhile, and let the winner of a trial serve."""
        seat = self._seats[scope]
        training = seat.training
        num_learned = training.num_learned
        num_swaps = training.num_swaps
        try:
            yield training
        finally:
            self.totals["learned_tokens"] += training.num_learned - num_learned
            if training.num_swaps > num_swaps:
                self.totals["adapter_swaps"] += training.num_swaps - num_swaps
                self.num_changes += 1
                self._serving[scope] = training.place if training.serving else PLAIN
                times = self._time, seat.learned_since
                seat.saved = Saved(seat.key, *times, training.serving) if training.serving else None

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
        since = [seat.learned_since for seat in self._seats.values() if seat.training.place == like]
        training = Training(self._workspace, self._free.pop(), like)
        seat = _Seat(key, training, self._time, min(since, default=self._time))
        self._seats[self._scopes.hold(scope)] = seat
        return seat

    def _erase(self, scopes: list[int]) -> None:
        self._unconfirmed = Unconfirmed(self.base.hidden_size)  # which does not say whose rows are
        for scope in self._seats.keys() & scopes:
            self._remove(scope)

    def _remove(self, scope: int) -> None:
        if self._lesson and self._lesson[0] == scope:
            self._lesson = None
        training = self._seats.pop(scope).training
        self.num_changes += bool(training.serving)
        training.erase()
        self._free.append(training.place)
        self._serving[scope] = PLAIN
        self._scopes.release(scope)


class Holder(NamedTuple):
    key: Key
    silent_s: float
    is_serving: bool


def yielding(holders: list[Holder], newcomer: Key) -> Holder | None:
    """Tenants share the places equally, and an engine's scope comes before a request's.

    Among equals the first to come stays, since scopes that took turns would learn nothing.
    """
    counts = Counter(holder.key.tenant for holder in holders)

    def must_yield(holder: Holder) -> bool:
        if holder.silent_s > (SERVING_GRACE_S if holder.is_serving else TRAINING_GRACE_S):
            return True
        if holder.key.tenant == newcomer.tenant:
            return bool(holder.key.narrowed and not newcomer.narrowed)
        return counts[holder.key.tenant] > counts[newcomer.tenant] + 1

    def worth(holder: Holder) -> tuple[bool, bool, float]:
        return not holder.key.narrowed, holder.is_serving, -holder.silent_s

    return min(filter(must_yield, holders), key=worth, default=None)


class LearningSource(ModelSource):
    """The draft model under `--learn`."""

    def __init__(
        self,
        model: CachedModel,
        vocabulary: Vocabulary,
        workspace: Workspace,
        options: SourceOptions,
    ) -> None:
        super().__init__(model, vocabulary, options)
        self.learning = self._learner = Learner(model, workspace, options.memory_max_age)

    def _run(self, batch: Batch, tails: Counts) -> Pass:
        slots = batch.slots[batch.logit_spans].astype(np.int64)
        return self._learner.launch(batch, slots, tails)
