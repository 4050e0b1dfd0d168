"""Memory, as the service sees it: a source whose guesses take no passes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

import numpy as np

from starsd_vllm.protocol.messages import Open, Passage
from starsd_vllm.protocol.scopes import CONTEXT_LEN, UNKEPT
from starsd_vllm.protocol.tokens import pack
from starsd_vllm.sources.interface import Verifying
from starsd_vllm.sources.learning import Learning
from starsd_vllm.sources.ledger import NO_TOKEN, Ledger, Slots
from starsd_vllm.sources.memory import drafting
from starsd_vllm.sources.memory.archive import BATCH_TOKENS, Archive, Piece, in_batches
from starsd_vllm.sources.memory.blending import Blender
from starsd_vllm.sources.memory.options import MemoryOptions
from starsd_vllm.sources.memory.readers import Readers
from starsd_vllm.sources.memory.store import Contents
from starsd_vllm.sources.memory.writers import Writers
from starsd_vllm.sources.scopes import NO_SCOPE, Key, Scopes

MAX_ERASURES = 4096  # that are known, so that late news of an erased answer is dropped
# Answers in flight are filed at least this often, and age from then on.
FILE_INTERVAL_S = 10.0


class Memory:
    """It is told the service's time, and keeps the calendar's, which is `offset_s` later."""

    def __init__(
        self, ledger: Ledger, options: MemoryOptions, offset_s: float, learning: Learning | None
    ) -> None:
        self._scopes, self._learning = Scopes(), learning
        self.archive = Archive(self._scopes, options.memory_tokens)
        self._readers = Readers(ledger, self.archive.counts)
        self.blender = Blender(self._readers)
        self._writers = Writers(ledger, self._readers, self.blender, self.archive, learning)
        self._erasures: dict[tuple[str, bytes], float] = {}  # by tenant and name, the oldest first
        self._max_age_s, self._offset_s = options.memory_max_age or math.inf, offset_s
        self._file_at = 0.0
        self.num_tokens = 0  # as of the last time that room was made. Any thread may read it.
        if learning:
            learning.start(self._scopes, self.join)

    def join(self, key: Key) -> int:
        """Hold a scope, and return its number, or NO_SCOPE if there is no room for it."""
        scope = self._scopes.numbers.get(key, NO_SCOPE)
        if not scope and (scope := self._scopes.add(key)):
            self._start(scope)
        return self._scopes.hold(scope)

    def leave(self, scope: int) -> None:
        self._scopes.release(scope)

    def open(self, slot: int, opening: Open, scope: int, reads_history: bool) -> None:
        """`scope` is its engine's."""
        shared, narrowed, keeping = self._join_within(scope, opening.adapter, opening.narrowed)
        self._readers.open(slot, shared, narrowed, reads_history)
        self.blender.open(slot)
        if self._learning:
            self._learning.assign(slot, shared, keeping)
        num_answered = min(opening.num_answered, opening.history_len)
        self._writers.open(slot, keeping, opening.history_len, num_answered)

    def close(self, slot: int, now: float) -> None:
        self._writers.close(slot, now + self._offset_s)
        for scopes in (self._readers.narrowed, self._readers.shared):
            self.leave(scopes.item(slot))
            scopes[slot] = NO_SCOPE
        self._readers.reads_history[slot] = False
        if self._learning:
            self._learning.assign(slot, NO_SCOPE, NO_SCOPE)

    def commit(self, slots: Slots, now: float) -> None:
        self._writers.commit(slots)
        self._settle_if_due(now)

    def before_slide(self, slot: int, now: float) -> None:
        self._writers.commit(np.array([slot]), at_once=True)
        self._writers.file(slot, now + self._offset_s)

    def add(self, scope: int, passage: Passage, now: float) -> None:
        """Text that none of this replica's sessions has committed."""
        shared, narrowed, keeping = self._join_within(scope, passage.adapter, passage.narrowed)
        time = now + self._offset_s
        if keeping and self._erased_at(self._scopes.keys[keeping]) < time - passage.age_s:
            tokens = pack([NO_TOKEN] * (CONTEXT_LEN - passage.start)) + passage.tokens
            piece = Piece(time, self.archive.new_stamp(keeping), tokens)
            self._add(keeping, [piece], now)
        self.leave(narrowed)
        self.leave(shared)

    def draft(self, slots: Slots, k: int) -> drafting.Guessed:
        return drafting.draft(self._readers, slots, k)

    def look_ahead(self, slots: Slots, k: int, verifying: Verifying) -> drafting.Guessed:
        return drafting.look_ahead(self._readers, slots, k, verifying)

    def settle(self, now: float) -> None:
        """Count what has been committed, for all engines at once, and make room for it."""
        self.archive.settle()
        self.archive.make_room(functools.partial(self._writers.file_all, now + self._offset_s))
        self.num_tokens = self.archive.num_tokens

    def keep_up(self, now: float) -> None:
        time = now + self._offset_s
        if self._max_age_s < math.inf and now >= self._file_at:
            self._file_at = now + min(FILE_INTERVAL_S, self._max_age_s / 4)
            self._writers.file_all(time)
        self.archive.expire(time - self._max_age_s, 2 * BATCH_TOKENS)
        if self._learning:
            self._learning.keep_up(time)

    def forget(self, tenant: str, name: bytes, now: float) -> int:
        """Erase the tenant's scopes of this name, and all within them. Return their tokens."""
        self._erasures.pop((tenant, name), None)
        self._erasures[tenant, name] = now + self._offset_s
        if len(self._erasures) > MAX_ERASURES:
            del self._erasures[next(iter(self._erasures))]
        named = [
            self._scopes.hold(scope)
            for scope, key in sorted(self._scopes.keys.items())
            if key.tenant == tenant and name in (key.name, key.narrowed)
        ]
        num_tokens = sum(map(self.archive.clear, named))
        for scope in named:
            self._writers.stop(scope)
            self._writers.start(scope, like=NO_SCOPE)
            if self._learning:
                self._learning.forget(scope)
            self.leave(scope)
        self.settle(now)
        return num_tokens

    def erased_at(self, scope: int) -> float:
        """When it was last forgotten, or 0."""
        return self._erased_at(self._scopes.keys[scope]) if scope and self._erasures else 0.0

    def contents(self, now: float) -> Contents:
        """A copy, which another thread may read."""
        self._writers.file_all(now + self._offset_s)
        keys, pieces = self._scopes.keys, self.archive.pieces
        texts = [(keys[scope], list(each)) for scope, each in pieces.items()]
        return Contents(texts, [(*name, time) for name, time in self._erasures.items()])

    def restore(self, contents: Contents, now: float) -> None:
        self._erasures = {(tenant, name): time for tenant, name, time in contents.erasures}
        for key, pieces in contents.texts:
            outer = self.join(key.outer)
            if scope := outer and self.join(key):
                oldest = now + self._offset_s - self._max_age_s
                stamp = functools.partial(self.archive.new_stamp, scope)
                kept = (Piece(p.time, stamp(), p.tokens) for p in pieces if p.time >= oldest)
                self._add(scope, kept, now)
                self.leave(scope)
            self.leave(outer)
        self.settle(now)

    def _join_within(self, scope: int, adapter: bytes, narrowed: bytes) -> tuple[int, int, int]:
        """Hold the two scopes that a request reads. The third number is the one that it writes."""
        if not scope:
            return NO_SCOPE, NO_SCOPE, NO_SCOPE
        key = self._scopes.keys[scope]._replace(adapter=adapter)
        shared = self.join(key)
        if not narrowed:
            return shared, NO_SCOPE, shared
        own = NO_SCOPE if narrowed == UNKEPT else self.join(key._replace(narrowed=narrowed))
        return shared, own, own

    def _start(self, scope: int) -> None:
        """A request's own scope starts from the weights of the one that it reads beside it."""
        key = self._scopes.keys[scope]
        read = self._scopes.numbers.get(key._replace(narrowed=b"")) if key.narrowed else None
        self._writers.start(scope, like=read or NO_SCOPE)

    def _erased_at(self, key: Key) -> float:
        return max(self._erasures.get((key.tenant, name), 0.0) for name in (key.name, key.narrowed))

    def _add(self, scope: int, pieces: Iterable[Piece], now: float) -> None:
        for batch in in_batches(pieces):
            self.archive.add(scope, batch)
            self._settle_if_due(now)

    def _settle_if_due(self, now: float) -> None:
        if self.archive.num_uncounted >= BATCH_TOKENS:
            self.settle(now)
