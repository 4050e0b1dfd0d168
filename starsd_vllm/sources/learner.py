"""The source under `--learn`: a draft model with an adapter for each scope, trained as it serves.

Training needs no passes of its own through the model. Each pass leaves some of its rows' hidden
states in `Unconfirmed`, each under a key made from the tokens before it. When an engine commits a
token, the same key finds the row that predicted that position, and the two become a training sample
for the session's scope. The scopes that have enough samples take turns at training steps, which the
service runs in slices between its passes.

The bank of weights has space for `--max-adapters` scopes. A scope is admitted with its first
sample, and `choose_eviction` decides which other scope, if any, must leave for it.
"""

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
from starsd_vllm.learning.interface import AdapterStatus, Saved, context_keys
from starsd_vllm.learning.samples import Unconfirmed
from starsd_vllm.learning.trainer import Workspace
from starsd_vllm.learning.training import Training
from starsd_vllm.memory.scopes import NO_SCOPE, NUM_SCOPES, Key, Scopes
from starsd_vllm.models.batch import Batch
from starsd_vllm.models.interface import Pass
from starsd_vllm.models.runner import CachedModel
from starsd_vllm.protocol.scopes import CONTEXT_LEN
from starsd_vllm.protocol.vocabulary import Vocabulary
from starsd_vllm.sources.interface import LEARNING_TOTALS, MAX_SESSIONS, Counts, Slots, preallocate
from starsd_vllm.sources.model import ModelSource
from starsd_vllm.sources.options import SourceOptions

logger = logging.getLogger(__name__)

# A scope that has had no samples for this long may lose its adapter to any other scope. The first
# time applies if its adapter serves, and the second if that is still training.
SERVING_GRACE_S = 86400.0
TRAINING_GRACE_S = 600.0


@dataclass(slots=True)
class _ScopeAdapter:
    """The learner's record of one scope that has an adapter. Its times are Unix times."""

    key: Key
    training: Training
    heard_at: float  # when the scope last had a sample
    # The time of the oldest text that has shaped the weights. Weights cannot unlearn, so the whole
    # adapter expires with that text.
    learned_since: float
    saved: Saved | None = None  # the weights that serve, if any do


class Learner:
    """The `Learning` of one draft model: it applies the scopes' adapters, and trains them."""

    def __init__(self, model: CachedModel, workspace: Workspace, max_age_s: float | None) -> None:
        self.base = workspace.base
        self.totals = dict.fromkeys(LEARNING_TOTALS, 0)
        self.num_changes = 0
        self._model = model
        self._workspace = workspace
        self._max_age_s = max_age_s or math.inf
        # By scope, in the order of their next turns to train. Each holds its scope's number.
        self._adapters: dict[int, _ScopeAdapter] = {}
        self._free_indices = list(reversed(range(workspace.max_adapters)))  # in the bank
        # By scope, the index in the bank of the adapter that serves it, or PLAIN.
        self._serving = np.full(NUM_SCOPES, PLAIN)
        # By slot, the two scopes that `assign` was given.
        self._shared_scopes = preallocate((MAX_SESSIONS,), np.int64)
        self._own_scopes = preallocate((MAX_SESSIONS,), np.int64)
        # By slot, a random number that is part of each row's key, so that only the row's own
        # session finds it. A session that trains nothing has 0, and leaves no rows.
        self._nonces = preallocate((MAX_SESSIONS,), np.int64)
        self._unconfirmed = Unconfirmed(self.base.hidden_size)
        # The training step that is under way: its scope, and its remaining slices.
        self._running_step: tuple[int, Iterator[None]] | None = None
        self._time = 0.0  # the Unix time, as of the last `keep_up`

    def start(self, scopes: Scopes, join: Callable[[Key], int]) -> None:
        self._scopes = scopes
        self._join = join

    def assign(self, slot: int, shared: int, own: int, trains: bool) -> None:
        self._shared_scopes[slot] = shared
        self._own_scopes[slot] = own
        self._nonces[slot] = secrets.randbits(62) if trains else 0

    def launch(self, batch: Batch, slots: Slots, tails: Counts) -> Pass:
        """Start a pass in which each row uses its scope's adapter.

        `slots` and `tails` have each span that wants logits: its slot, and a column of its last
        tokens.
        """
        shared = self._shared_scopes[slots]
        if not shared.any():  # No row has a scope.
            return self._model.launch(batch)
        plain = self._model.launch_on_device(batch)
        # A row uses its own scope's adapter if that serves, and otherwise the shared scope's.
        own_indices = self._serving[self._own_scopes[slots]]
        bank_indices = np.where(own_indices == PLAIN, self._serving[shared], own_indices)
        nonces = self._nonces[slots]
        keys = (context_keys(tails[-CONTEXT_LEN:]) + nonces) * (nonces != 0)
        bank = self._workspace.bank
        return adapt(plain, batch.logit_scales, bank, bank_indices, self._unconfirmed, keys)

    def commit(
        self, slots: Slots, hashes: Counts, tokens: Counts, times: NDArray[np.float64]
    ) -> None:
        """Make a training sample of each token whose position a pass has predicted."""
        has_row, samples = self._unconfirmed.confirm(hashes + self._nonces[slots], tokens)
        scopes = self._own_scopes[slots[has_row]]
        for scope in set(scopes.tolist()):
            adapter = self._adapters.get(scope) or self._admit(scope)
            if adapter is None:
                continue
            is_own = scopes == scope
            adapter.heard_at = self._time
            oldest = float(times[has_row][is_own].min())
            adapter.learned_since = min(adapter.learned_since, oldest)
            with self._tracking(scope) as training:
                training.add(samples[is_own])

    def forget(self, scopes: list[int]) -> None:
        """Erase these scopes' adapters, and let go of their numbers, which others may then get."""
        self._nonces[np.isin(self._own_scopes, scopes)] = 0
        for by_slot in (self._own_scopes, self._shared_scopes):
            by_slot[np.isin(by_slot, scopes)] = NO_SCOPE
        self._erase(scopes)

    def keep_up(self, time: float) -> None:
        """Erase the adapters that have learned from text older than `--memory-max-age`."""
        self._time = time
        horizon = time - self._max_age_s
        expired = [scope for scope, each in self._adapters.items() if each.learned_since < horizon]
        if expired:
            self._erase(expired)

    def has_work(self) -> bool:
        if self._running_step:
            return True
        return any(each.training.has_fresh_batch for each in self._adapters.values())

    def run_slice(self) -> None:
        """Run one slice of the current training step, or of the next scope's if none is running."""
        if self._running_step is None:
            self._running_step = self._begin_step()
        scope, slices = self._running_step
        try:
            with self._tracking(scope):
                next(slices)
        except StopIteration:
            self._running_step = None
        except Exception as error:  # such as a device that is out of memory
            logger.error("A training step failed with %s", without_text(error))
            self._running_step = None

    def contents(self) -> list[Saved]:
        return [each.saved for each in self._adapters.values() if each.saved]

    def restore(self, contents: list[Saved], time: float) -> None:
        """Serve saved adapters, as many as fit: engines' scopes first, and the newest first."""
        self._time = time
        for saved in sorted(contents, key=lambda each: (bool(each.key.narrowed), -each.time)):
            # The engine's scope must be held before a scope within it can be.
            outer = self._join(saved.key.outer)
            scope = self._join(saved.key) if outer else NO_SCOPE
            if scope:
                self._restore_one(scope, saved)
                self._scopes.release(scope)
            self._scopes.release(outer)

    def statuses(self) -> list[AdapterStatus]:
        adapters = list(self._adapters.values())  # The copy is atomic, for other threads.
        return [
            AdapterStatus(
                each.key,
                bool(each.training.serving),
                each.training.num_learned,
                each.training.num_swaps,
                each.training.accuracies,
            )
            for each in adapters
        ]

    def _begin_step(self) -> tuple[int, Iterator[None]]:
        """Begin a training step for the first scope with enough samples, which then goes last."""
        scope = next(
            scope for scope, each in self._adapters.items() if each.training.has_fresh_batch
        )
        adapter = self._adapters.pop(scope)
        self._adapters[scope] = adapter
        return scope, adapter.training.training_step(self._fallback(adapter.key))

    def _restore_one(self, scope: int, saved: Saved) -> None:
        """Serve these weights for the scope, if the bank has free space."""
        adapter = self._admit(scope) if self._free_indices else None
        if adapter:
            adapter.training.restore(saved.weights)
            adapter.saved = saved
            adapter.heard_at = saved.time
            adapter.learned_since = saved.learned_since
            self._serving[scope] = adapter.training.bank_index

    @contextlib.contextmanager
    def _tracking(self, scope: int) -> Iterator[Training]:
        """Yield a scope's training. Then count what it has done, and follow a swap of weights."""
        adapter = self._adapters[scope]
        training = adapter.training
        num_learned = training.num_learned
        num_swaps = training.num_swaps
        try:
            yield training
        finally:
            self.totals["learned_tokens"] += training.num_learned - num_learned
            if training.num_swaps > num_swaps:
                self.totals["adapter_swaps"] += training.num_swaps - num_swaps
                self.num_changes += 1
                if training.serving:
                    self._serving[scope] = training.bank_index
                    adapter.saved = Saved(
                        adapter.key, self._time, adapter.learned_since, training.serving
                    )
                else:
                    self._serving[scope] = PLAIN
                    adapter.saved = None

    def _fallback(self, key: Key) -> int:
        """The index in the bank of what serves a scope while its own adapter does not.

        For a request's own scope, that is the adapter of the wider scope. Otherwise it is PLAIN.
        """
        wider = self._scopes.numbers.get(key.wider, NO_SCOPE) if key.wider else NO_SCOPE
        return int(self._serving[wider])

    def _admit(self, scope: int) -> _ScopeAdapter | None:
        """Give a scope an adapter. Return None if the bank is full and no other must leave."""
        key = self._scopes.keys[scope]
        if not self._free_indices:
            candidates = [
                EvictionCandidate(
                    each.key, silent_s=self._time - each.heard_at, is_serving=bool(each.saved)
                )
                for each in self._adapters.values()
            ]
            evicted = choose_eviction(candidates, newcomer=key)
            if evicted is None:
                return None
            self._remove(self._scopes.numbers[evicted.key])
        # Training starts from the fallback's weights, so the new adapter inherits their age.
        fallback = self._fallback(key)
        inherited_since = [
            each.learned_since
            for each in self._adapters.values()
            if each.training.bank_index == fallback
        ]
        adapter = _ScopeAdapter(
            key,
            Training(self._workspace, self._free_indices.pop(), fallback),
            heard_at=self._time,
            learned_since=min(inherited_since, default=self._time),
        )
        self._adapters[self._scopes.hold(scope)] = adapter
        return adapter

    def _erase(self, scopes: list[int]) -> None:
        """Remove these scopes' adapters, and all unconfirmed rows, whose scopes are not known."""
        self._unconfirmed = Unconfirmed(self.base.hidden_size)
        for scope in self._adapters.keys() & scopes:
            self._remove(scope)

    def _remove(self, scope: int) -> None:
        """Erase a scope's adapter, and free its index in the bank."""
        if self._running_step and self._running_step[0] == scope:
            self._running_step = None
        training = self._adapters.pop(scope).training
        if training.serving:
            self.num_changes += 1
        training.erase()
        self._free_indices.append(training.bank_index)
        self._serving[scope] = PLAIN
        self._scopes.release(scope)


class EvictionCandidate(NamedTuple):
    """A scope that has an adapter, and might have to give it up for another scope."""

    key: Key
    silent_s: float  # the time since its last sample
    is_serving: bool


def choose_eviction(candidates: list[EvictionCandidate], newcomer: Key) -> EvictionCandidate | None:
    """Choose the scope that must give up its adapter for a newcomer, or None if none must.

    A scope must if it has been silent for too long. Beyond that, tenants share the adapters
    equally, and within a tenant an engine's scope comes before a request's. Among equals the first
    to come stays, since scopes that took turns would learn nothing.
    """
    counts = Counter(each.key.tenant for each in candidates)

    def may_be_evicted(candidate: EvictionCandidate) -> bool:
        grace_s = SERVING_GRACE_S if candidate.is_serving else TRAINING_GRACE_S
        if candidate.silent_s > grace_s:
            return True
        if candidate.key.tenant == newcomer.tenant:
            return bool(candidate.key.narrowed and not newcomer.narrowed)
        return counts[candidate.key.tenant] > counts[newcomer.tenant] + 1

    def worth(candidate: EvictionCandidate) -> tuple[bool, bool, float]:
        return not candidate.key.narrowed, candidate.is_serving, -candidate.silent_s

    return min(filter(may_be_evicted, candidates), key=worth, default=None)


class LearningSource(ModelSource):
    """A `ModelSource` whose passes go through a `Learner`."""

    def __init__(
        self,
        model: CachedModel,
        vocabulary: Vocabulary,
        workspace: Workspace,
        options: SourceOptions,
    ) -> None:
        super().__init__(model, vocabulary, options)
        self._learner = Learner(model, workspace, options.memory_max_age)
        self.learning = self._learner

    def _run(self, batch: Batch, tails: Counts) -> Pass:
        slots = batch.slots[batch.logit_spans].astype(np.int64)
        return self._learner.launch(batch, slots, tails)
