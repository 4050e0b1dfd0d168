"""Under `--learn`: whose adapter each session uses, and which of its tokens may train that."""

from __future__ import annotations

import numpy as np

from starsd_vllm.learning.interface import Learning, context_keys
from starsd_vllm.memory.scopes import NO_SCOPE
from starsd_vllm.memory.shelves import Memory
from starsd_vllm.protocol.messages import MAX_HISTORY_LEN, Open
from starsd_vllm.protocol.scopes import CONTEXT_LEN, Owner
from starsd_vllm.protocol.tokens import NO_TOKEN
from starsd_vllm.sources.ledger import MAX_SESSIONS, Ledger, Slots, preallocate

_BACK = np.arange(-CONTEXT_LEN, 0)[:, None]


class Lessons:
    def __init__(self, ledger: Ledger, memory: Memory, learning: Learning) -> None:
        self._tokens = ledger.tokens
        self._memory = memory
        self._learning = learning
        self._lengths = ledger.windows["length"]
        self._num_skipped = ledger.windows["num_skipped"]
        self._num_loose = ledger.windows["num_loose"]
        # By slot: the scopes that it holds, which are its engine's or its LoRA's, and its own.
        self._scopes = preallocate((MAX_SESSIONS, 2), np.int64)
        self._times = preallocate((MAX_SESSIONS,), np.float64)  # when its request began
        # In each whole history: its answer's start, how far that has been taught, and its end.
        self._starts, self._taught, self._ends = preallocate((3, MAX_SESSIONS), np.int64)
        learning.start(memory.scopes, memory.join)
        memory.on_clearing.append(self._forget)

    def open(self, slot: int, opening: Open, scope: int, sent_at: float) -> None:
        """`scope` is its engine's, and `sent_at` is on the calendar."""
        memory = self._memory
        (adapter, narrowed, salt) = opening.owner
        key = memory.scopes.keys[scope].within(Owner(adapter, narrowed))
        self._scopes[slot, 0] = memory.join(key._replace(narrowed=b""))
        own = self._scopes[slot, 1] = memory.join(key)
        shared = self._scopes.item(slot, 0)  # which may just have been evicted
        began_at = sent_at - opening.age_s
        cutoff = memory.erasures.tables[key.tenant].time_for(key.name, opening.owner)
        # An adapter for each salt would crowd out the others, so salted text trains none.
        trains = opening.may_train and bool(own) and not salt and began_at >= cutoff
        self._learning.assign(slot, shared, own or shared, trains)
        num_answered = min(opening.num_answered, opening.history_len)
        self._times[slot] = began_at
        # A translated prompt's loose tokens may yet be split into more, and must not be taught.
        length = opening.history_len + self._num_loose.item(slot)
        self._starts[slot] = length - num_answered
        self._taught[slot] = length - (num_answered == 1)
        self._ends[slot] = MAX_HISTORY_LEN * trains

    def end(self, slot: int, history_len: int) -> None:
        """What follows these tokens teaches nothing, and neither does an answer of one token."""
        end = history_len if history_len > self._starts[slot] + 1 else 0
        self._ends[slot] = min(self._ends[slot], end)

    def close(self, slot: int) -> None:
        for scope in self._scopes[slot].tolist():
            self._memory.leave(scope)
        self._scopes[slot] = self._ends[slot] = NO_SCOPE
        self._learning.assign(slot, NO_SCOPE, NO_SCOPE, trains=False)

    def commit(self, slots: Slots, now: float) -> None:
        """A first token waits for the second."""
        num_skipped = self._num_skipped[slots]
        taught = self._taught[slots]
        num_settled = self._lengths[slots] - self._num_loose[slots] + num_skipped
        lengths = np.minimum(num_settled, self._ends[slots])
        is_kept = (lengths - self._starts[slots] > 1) & (
            self._times[slots] >= self._memory.horizon(now)
        )
        counts = np.maximum(lengths - taught, 0) * is_kept
        if not len(owners := np.arange(len(slots)).repeat(counts)):
            return
        self._taught[slots] += counts
        places = np.arange(len(owners)) + (taught - num_skipped + counts - counts.cumsum())[owners]
        slots = slots[owners]
        before = places + _BACK
        tails = np.where(before >= 0, self._tokens[slots, before], NO_TOKEN).astype(np.int64)
        tokens = self._tokens[slots, places].astype(np.int64)
        self._learning.commit(slots, context_keys(tails), tokens, self._times[slots])

    def _forget(self, scopes: list[int]) -> None:
        """Drop these scopes' adapters. Their sessions go on without them."""
        self._learning.forget(scopes)
        is_named = np.isin(self._scopes, scopes)
        self._ends[is_named[:, 1]] = 0
        for scope in self._scopes[is_named].tolist():
            self._memory.leave(scope)
        self._scopes[is_named] = NO_SCOPE
