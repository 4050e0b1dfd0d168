"""Memory, as the service sees it: a source whose guesses take no passes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable

import numpy as np

from starsd_vllm.protocol.generations import Entries
from starsd_vllm.protocol.messages import Open, Passage
from starsd_vllm.protocol.scopes import CONTEXT_LEN, Owner
from starsd_vllm.protocol.tokens import pack
from starsd_vllm.sources.interface import Verifying
from starsd_vllm.sources.learning import Learning
from starsd_vllm.sources.ledger import NO_TOKEN, Ledger, Slots
from starsd_vllm.sources.memory import drafting
from starsd_vllm.sources.memory.archive import BATCH_TOKENS, Archive, Piece, in_batches
from starsd_vllm.sources.memory.blending import Blender
from starsd_vllm.sources.memory.erasures import Erasure, Erasures
from starsd_vllm.sources.memory.options import MemoryOptions
from starsd_vllm.sources.memory.readers import Readers
from starsd_vllm.sources.memory.store import Contents
from starsd_vllm.sources.memory.writers import Writers
from starsd_vllm.sources.scopes import KEYLESS, NO_SCOPE, Key, Scopes

# Text is erased this much before its time. A scope whose text is overdue is not read meanwhile.
EARLY_S = 0.5


class Memory:
    """It is told the service's time, and keeps the calendar's, which is `offset_s` later."""

    def __init__(
        self, ledger: Ledger, options: MemoryOptions, offset_s: float, learning: Learning | None
    ) -> None:
        self._scopes, self._learning = Scopes(), learning
        self.archive = Archive(self._scopes, options.memory_tokens)
        self._readers = Readers(ledger, self.archive)
        self.blender = Blender(self._readers)
        self._writers = Writers(ledger, self._readers, self.blender, self.archive, learning)
        self.erasures = Erasures()
        # The tenants that have had a key, each with the digest of the service's own key then.
        self.keyed: dict[str, bytes] = {}
        # It is told a tenant and a name, or None for all names, whose files must go.
        self.on_erasure: Callable[[str, bytes | None], None] = lambda tenant, name: None
        # It must make the engines of this scope leave.
        self.on_eviction: Callable[[int], None] = lambda scope: None
        self.max_age_s, self.offset_s = options.memory_max_age, offset_s
        self.num_tokens = 0  # as of the last time that room was made. Any thread may read it.
        if learning:
            learning.start(self._scopes, self.join)

    def join(self, key: Key) -> int:
        """Hold a scope, and return its number, or NO_SCOPE if there is no room for it."""
        scope = self._scopes.numbers.get(key, NO_SCOPE)
        if not scope:
            if crowded_out := self._scopes.yielding_number(key):
                self._evict(crowded_out)
            if scope := self._scopes.add(key):
                self._start(scope)
        return self._scopes.hold(scope)

    def leave(self, scope: int) -> None:
        self._scopes.release(scope)

    def open(
        self, slot: int, opening: Open, scope: int, reads_history: bool, sent_at: float
    ) -> None:
        """`scope` is its engine's."""
        read, keeping = self._join_within(scope, opening.owner, opening.generations)
        self._readers.open(slot, read, reads_history)
        self.blender.open(slot)
        if self._learning:
            # An adapter for each salt would crowd out the others, so salted text trains none.
            shared, narrowed, _ = read
            trains = bool(keeping) and not opening.owner.salt
            self._learning.assign(slot, shared, narrowed or shared, trains)
        time = self.time(sent_at) - opening.age_s
        keeping *= time >= self.archive.oldest_allowed
        num_answered = min(opening.num_answered, opening.history_len)
        self._writers.open(slot, keeping, opening.history_len, num_answered, time)

    def close(self, slot: int) -> None:
        self._writers.close(slot)
        for scope in self._readers.close(slot):
            self.leave(scope)
        if self._learning:
            self._learning.assign(slot, NO_SCOPE, NO_SCOPE, trains=False)

    def end(self, slot: int, history_len: int) -> None:
        """What follows these tokens is not kept."""
        self._writers.end(slot, history_len)

    def commit(self, slots: Slots) -> None:
        self._writers.commit(slots)
        self._settle_if_due()

    def before_slide(self, slot: int) -> None:
        self._writers.commit(np.array([slot]), at_once=True)
        self._writers.file(slot)

    def add(self, scope: int, passage: Passage, sent_at: float) -> None:
        """Text that none of this replica's sessions has committed."""
        read, keeping = self._join_within(scope, passage.owner, passage.generations)
        time = self.time(sent_at) - passage.age_s
        if keeping and time >= self.archive.oldest_allowed:
            tokens = pack([NO_TOKEN] * (CONTEXT_LEN - passage.start)) + passage.tokens
            self._add(keeping, [Piece(time, self.archive.new_stamp(keeping), tokens)])
        for each in read:
            self.leave(each)

    def draft(self, slots: Slots, k: int) -> drafting.Guessed:
        return drafting.draft(self._readers, slots, k)

    def look_ahead(self, slots: Slots, k: int, verifying: Verifying) -> drafting.Guessed:
        return drafting.look_ahead(self._readers, slots, k, verifying)

    def settle(self) -> None:
        """Count what has been committed, for all engines at once, and make room for it."""
        self.archive.settle()
        self.archive.make_room(self._writers.file_all)
        self.num_tokens = self.archive.num_tokens

    def keep_up(self, now: float) -> None:
        time = self.time(now)
        if self.max_age_s:
            self.archive.oldest_allowed = time - self.max_age_s
            before = time - self.max_age_s + min(EARLY_S, self.max_age_s / 4)
            self._writers.expire(before)
            self.archive.expire(before, 2 * BATCH_TOKENS)
        if self._learning:
            self._learning.keep_up(time)

    def advance(self, tenant: str, entries: Entries, now: float) -> list[Erasure]:
        """Erase the scopes whose generations are news. Return what was done about each."""
        table, erasures = self.erasures.tables[tenant], []
        # What a service saved before it had keys is nobody's now, so it goes by its name alone.
        tenants = [tenant, KEYLESS] if tenant in self.keyed else [tenant]
        for name in table.merge(entries):
            last, is_known = self.erasures.get(tenant, name), self.knows(name).intersection(tenants)
            counts = [self.erase(each, name) for each in tenants]
            knows_scope = bool(is_known or (last and last.knows_scope))
            record = table[name], self.time(now), sum(counts), sum(counts[1:]), knows_scope
            erasures.append(Erasure(tenant, name, *record))
        if erasures:
            self.erasures.add(erasures)
        return erasures

    def knows(self, name: bytes) -> set[str]:
        """The tenants that have a scope of this name."""
        return {key.tenant for key in self._scopes.numbers if name in (key.name, key.narrowed)}

    def erase(self, tenant: str, name: bytes | None) -> int:
        """The tenant's scopes of this name or of any, and those within. Return their tokens."""
        self.on_erasure(tenant, name)
        return self._clear(
            lambda key: key.tenant == tenant and name in (None, key.name, key.narrowed)
        )

    def time(self, now: float) -> float:
        """On the calendar."""
        return now + self.offset_s

    def contents(self) -> Contents:
        """A copy, which another thread may read."""
        self._writers.file_all()
        keys, pieces = self._scopes.keys, self.archive.pieces
        texts = [(keys[scope], list(each)) for scope, each in pieces.items()]
        return Contents(texts, self.erasures.all(), dict(self.keyed))

    def restore(self, contents: Contents, now: float) -> None:
        self.erasures.restore(contents.erasures)
        self.keyed |= contents.keyed
        oldest = self.time(now) - (self.max_age_s or math.inf)
        for key, pieces in contents.texts:
            outer = self.join(key.outer)
            if scope := outer and self.join(key):
                stamp = functools.partial(self.archive.new_stamp, scope)
                kept = (Piece(p.time, stamp(), p.tokens) for p in pieces if p.time >= oldest)
                self._add(scope, kept)
                self.leave(scope)
            self.leave(outer)
        self.settle()

    def _join_within(
        self, scope: int, owner: Owner, generations: tuple[int, int] | None
    ) -> tuple[tuple[int, int, int], int]:
        """Hold the scopes that a request reads, the widest first. Also return the one it writes."""
        if not scope:
            return (NO_SCOPE, NO_SCOPE, NO_SCOPE), NO_SCOPE
        key = self._scopes.keys[scope]._replace(**owner._asdict())
        shared = self.join(key._replace(narrowed=b"", salt=b""))
        narrowed = self.join(key._replace(salt=b"")) if key.narrowed else NO_SCOPE
        salted = self.join(key) if key.salt else NO_SCOPE
        own = salted if key.salt else narrowed if key.narrowed else shared
        is_current = self.erasures.are_current(key, generations)
        return (shared, narrowed, salted), own if is_current else NO_SCOPE

    def _start(self, scope: int) -> None:
        """A request's own scope starts from the weights of the one that it reads beside it."""
        wider = self._scopes.keys[scope].wider
        self._writers.start(scope, like=self._scopes.numbers.get(wider, 0) if wider else NO_SCOPE)

    def _clear(self, is_named: Callable[[Key], bool]) -> int:
        """Their sessions go on, but keep nothing more. Return how many tokens they had."""
        named = [self._scopes.hold(s) for s, key in self._scopes.keys.items() if is_named(key)]
        if not named:
            return 0
        num_tokens = sum(map(self.archive.clear, named))
        self._writers.stop(named)
        if self._learning:
            self._learning.forget(named)
        for scope in named:
            self._writers.start(scope, like=NO_SCOPE)
            self.leave(scope)
        self.settle()
        return num_tokens

    def _evict(self, scope: int) -> None:
        """Free its number, with those of any scopes within it."""
        key = self._scopes.keys[scope]
        self._clear(lambda other: key in (other, other.outer))
        if key == key.outer:
            self.on_eviction(scope)
        for _ in range(self._readers.detach(scope)):
            self.leave(scope)

    def _add(self, scope: int, pieces: Iterable[Piece]) -> None:
        for batch in in_batches(pieces):
            self.archive.add(scope, batch)
            self._settle_if_due()

    def _settle_if_due(self) -> None:
        if self.archive.num_uncounted >= BATCH_TOKENS:
            self.settle()
