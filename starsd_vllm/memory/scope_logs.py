"""A scope's last seconds of text, in the batches that brought it. Engines read it from a cursor.

All that a service remembers: a log for each engines' scope, within one bound that they share.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from starsd_vllm.memory.erasures import Erasure, Erasures, KnownFolders
from starsd_vllm.memory.log import MIN_CAPACITY, Index, Indexer, Log, room_for
from starsd_vllm.memory.options import MemoryOptions
from starsd_vllm.memory.scopes import KEYLESS, NO_SCOPE, NUM_SCOPES, Key, Scopes
from starsd_vllm.memory.store import Contents
from starsd_vllm.protocol.chunks import Chunk
from starsd_vllm.protocol.cutoffs import Cutoff
from starsd_vllm.protocol.messages import Pauses
from starsd_vllm.protocol.scopes import Owner, digest

# An idle engine reads more often than this.
KEPT_S = 3.0
MAX_BYTES = 16 << 20
MAX_BATCHES = 4096


class _Entry(NamedTuple):
    number: int
    origin: int
    came_at: float
    oldest: float  # of its chunks' times
    batch: bytes


class Journal:
    def __init__(self) -> None:
        self.cursor = 0
        self._entries: deque[_Entry] = deque()
        self._num_bytes = 0

    def add(self, origin: int, batch: bytes, oldest: float, time: float) -> None:
        """`origin` is the number of the engine that sent it."""
        self.cursor += 1
        self._entries.append(_Entry(self.cursor, origin, time, oldest, batch))
        self._num_bytes += len(batch)
        while self._num_bytes > MAX_BYTES or len(self._entries) > MAX_BATCHES:
            self._num_bytes -= len(self._entries.popleft().batch)

    def read(self, reader: int, cursor: int, num_bytes: int) -> list[bytes]:
        """About that much of the other engines' batches, in their order.

        Where there is more, it takes those of the same few engines each time. So a reader gets
        some whole answers, and not a little of each.
        """
        ranked = []
        for number, origin, _, _, batch in reversed(self._entries):
            if number <= cursor:
                break
            if origin != reader:
                ranked.append((origin ^ reader, -number, batch))
        taken = []
        for _, recency, batch in sorted(ranked):
            if num_bytes <= 0:
                break
            taken.append((-recency, batch))
            num_bytes -= len(batch)
        return [batch for _, batch in sorted(taken)]

    def lag_s(self, cursor: int, time: float) -> float | None:
        """How long the first batch after that cursor has waited, if there is one."""
        back = min(self.cursor - cursor, len(self._entries))
        return time - self._entries[-back].came_at if back > 0 else None

    def expire(self, horizon: float, time: float) -> None:
        entries = self._entries
        while entries and entries[0].came_at < time - KEPT_S:
            self._num_bytes -= len(entries.popleft().batch)
        if any(entry.oldest < horizon for entry in entries):
            self._entries = deque(entry for entry in entries if entry.oldest >= horizon)
            self._num_bytes = sum(len(entry.batch) for entry in self._entries)

    def clear(self) -> None:
        self._entries = deque()
        self._num_bytes = 0


# Text is erased this much before its time, since upkeep does not run all the time.
EARLY_S = 0.5
# Text is trimmed and indexed this many tokens at a time, which takes under a millisecond.
BATCH_TOKENS = 8192


@dataclass(slots=True)
class ScopeLog:
    key: Key
    name: str = ""  # once an engine has said it
    log: Log = field(default_factory=Log)
    journal: Journal = field(default_factory=Journal)
    # One for each vocabulary in which a draft model reads it. None is the engines' own.
    indexers: dict[str | None, Indexer] = field(default_factory=dict)
    loaded_at: float | None = None  # when it last got text from a log


class Memory:
    """It is told the service's time, and keeps the calendar's, which is `offset_s` later."""

    def __init__(self, options: MemoryOptions, offset_s: float = 0.0) -> None:
        self.scopes = Scopes()
        self.erasures = Erasures()
        self.folders = KnownFolders()
        self.scope_logs: dict[int, ScopeLog] = {}  # by the numbers of engines' scopes
        # The tenants that have had a key, each with the digest of the service's own key then.
        self.keyed: dict[str, bytes] = {}
        self.pauses: dict[str, Pauses] = {}  # by tenant. They are here to be saved with the rest.
        # It is told a tenant and a name, or None for all names, whose files must go.
        self.on_erasure: Callable[[str, bytes | None], None] = lambda tenant, name: None
        # Each must drop what it has learned from these scopes, and let go of their numbers.
        self.on_clearing: list[Callable[[list[int]], None]] = []
        # It must make the engines of this scope leave.
        self.on_eviction: Callable[[int], None] = lambda scope: None
        self.max_age_s = options.memory_max_age
        self.offset_s = offset_s
        self.num_tokens = self.num_changes = 0  # any thread may read them
        self.capacity = options.memory_tokens
        self.has_overflowed = False  # whether it has ever erased text for lack of room
        # By the number of any scope. Text holds that number.
        self._sizes = np.zeros(NUM_SCOPES, np.int64)
        self._oldest = np.full(NUM_SCOPES, math.inf)
        self._num_answers = np.zeros(NUM_SCOPES, np.int64)
        self._indexing: dict[Indexer, None] = {}  # those that may have work, in turn

    def time(self, now: float) -> float:
        """`now` on the calendar."""
        return now + self.offset_s

    def horizon(self, now: float) -> float:
        """The calendar's time before which text is too old to keep."""
        age_s = self.max_age_s
        return self.time(now) - age_s + min(EARLY_S, age_s / 4) if age_s else -math.inf

    def join(self, key: Key, *, may_evict: bool = True) -> int:
        """Hold a scope, and return its number, or NO_SCOPE if there is no room for it."""
        if not (scope := self.scopes.numbers.get(key, NO_SCOPE)):
            if may_evict and (crowded_out := self.scopes.yielding_number(key)):
                self._evict(crowded_out)
            if (scope := self.scopes.add(key)) and key == key.outer:
                self.scope_logs[scope] = ScopeLog(key)
        return self.scopes.hold(scope)

    def leave(self, scope: int) -> None:
        self.scopes.release(scope)

    def add(self, scope: int, chunks: list[Chunk], *, may_evict: bool = True) -> list[Chunk]:
        """`scope` is their engine's. Return those that are new."""
        scope_log = self.scope_logs[scope]
        by_owner = dict[Owner, list[Chunk]]()
        news = []
        grown = set()
        for chunk in chunks:
            by_owner.setdefault(chunk.owner, []).append(chunk)
        for owner, own in by_owner.items():
            if inner := self.join(scope_log.key.within(owner), may_evict=may_evict):
                news += scope_log.log.add(own)
                self._recount(inner)
                grown.add(inner)
            self.leave(inner)
        self._make_room(grown)
        for indexer in scope_log.indexers.values():
            indexer.add(news)
            self._indexing[indexer] = None
        return news

    def index_of(self, scope: int, vocabulary: str | None, make: Callable[[int], Index]) -> Index:
        scope_log = self.scope_logs[scope]
        if vocabulary not in scope_log.indexers:
            index = make(min(MIN_CAPACITY, self.capacity))
            indexer = scope_log.indexers[vocabulary] = Indexer(scope_log.log, index, self.capacity)
            indexer.work(BATCH_TOKENS)
            self._indexing[indexer] = None
        return scope_log.indexers[vocabulary].index

    @property
    def has_work(self) -> bool:
        return bool(self._indexing)

    def work(self) -> None:
        """Index a little of one scope. They take turns."""
        if self._indexing:
            indexer = next(iter(self._indexing))
            del self._indexing[indexer]
            indexer.work(BATCH_TOKENS)
            if indexer.has_work:
                self._indexing[indexer] = None

    def keep_up(self, now: float) -> None:
        horizon = self.horizon(now)
        for scope, scope_log in list(self.scope_logs.items()):
            for owner in scope_log.log.expire(horizon):
                self._recount(self.scopes.numbers[scope_log.key.within(owner)])
            scope_log.journal.expire(horizon, self.time(now))
            for indexer in scope_log.indexers.values():
                indexer.expire(horizon)
                self._indexing[indexer] = None  # it may be due to shrink
            if scope not in self.scopes.keys:
                del self.scope_logs[scope]

    def forget(self, tenant: str, cutoffs: Iterable[Cutoff], now: float) -> list[Erasure]:
        """Carry out the orders that are news. Return what was done about each."""
        time = self.time(now)
        table = self.erasures.tables[tenant]
        # What a service saved before it had keys is nobody's now, so it goes by its name alone.
        tenants = [tenant, KEYLESS] if tenant in self.keyed else [tenant]
        erasures = []
        for name in table.merge(cutoffs, now=time, unix_now=time):
            cutoff = table.by_name[name]
            last = self.erasures.get(tenant, name)
            is_known = bool(self.knows(name).intersection(tenants))
            counts = [self._erase(each, name, before=cutoff.time) for each in tenants]
            erasure = Erasure(
                tenant,
                name,
                cutoff.number,
                heard_at=time,
                num_tokens=sum(counts),
                num_keyless_tokens=sum(counts[1:]),
                knows_scope=is_known or bool(last and last.knows_scope),
                delay_s=time - cutoff.time,
            )
            erasures.append(erasure)
        if erasures:
            self.erasures.add(erasures)
            names = {erasure.name for erasure in erasures}
            self._drop_copies(tenants, lambda key: table.time_for(key.name, key.owner, names))
        return erasures

    def knows(self, name: bytes) -> set[str]:
        """The tenants that have a scope or a salt of this name."""
        return {key.tenant for key in self.scopes.numbers if name in key.names}

    def erase_tenant(self, tenant: str) -> int:
        """Return how many tokens it had."""
        count = self._erase(tenant, None, before=math.inf)
        self._drop_copies([tenant], lambda key: math.inf)
        return count

    def contents(self) -> Contents:
        """A copy, which another thread may read."""
        texts = [
            (scope_log.key.within(owner), chunks)
            for scope_log in self.scope_logs.values()
            for owner, chunks in scope_log.log.by_owner().items()
        ]
        return Contents(
            texts,
            erasures=self.erasures.all(),
            keyed=dict(self.keyed),
            pauses=dict(self.pauses),
            names=[
                scope_log.name
                for scope_log in self.scope_logs.values()
                if scope_log.name and scope_log.log.parts
            ],
            folders=self.folders.all(),
            capacity=self.capacity,
        )

    def restore(self, contents: Contents, now: float) -> None:
        time = self.time(now)
        # If the wall clock has gone back, the newest text is taken to be from just now.
        contents = contents.set_back(contents.newest_time() - time)
        self.erasures.restore(contents.erasures, time)
        self.folders.restore(contents.folders)
        self.keyed |= contents.keyed
        self.pauses |= contents.pauses
        horizon = self.horizon(now)
        names = {digest(name): name for name in contents.names}
        for key, chunks in contents.texts:
            if scope := self.join(key.outer):
                scope_log = self.scope_logs[scope]
                scope_log.name = names.get(key.name, "")
                news = self.add(scope, [chunk for chunk in chunks if chunk.time >= horizon])
                if any(chunk.age_at_load_s is not None for chunk in news):
                    scope_log.loaded_at = time
            self.leave(scope)

    def _recount(self, scope: int) -> None:
        """Update a scope's counts after its text has changed. Having text holds its number."""
        log, owner = self._text_of(scope)
        size = log.parts[owner].num_tokens if owner in log.parts else 0
        if change := size - self._sizes.item(scope):
            self.num_tokens = self.num_tokens + change
            self.num_changes = self.num_changes + 1
            self._num_answers[scope] = len(log.parts[owner].order) if size else 0
            self._sizes[scope] = size
            self._oldest[scope] = log.oldest(owner) if size else math.inf
            if size == change:
                self.scopes.hold(scope)
            elif not size:
                self.scopes.release(scope)

    def _text_of(self, scope: int) -> tuple[Log, Owner]:
        return self.scope_logs[self.scopes.outer_of(scope)].log, self.scopes.keys[scope].owner

    def _make_room(self, grown: set[int]) -> None:
        capacity = room_for(self.capacity, self.num_tokens, int(self._num_answers.sum()))
        while (excess := self.num_tokens - capacity) > 0:
            self.has_overflowed = True
            scope, share = self.scopes.yielding(self._sizes, self._oldest, capacity)
            # A little more, so that not every message must erase. Only a scope's own new text may
            # take it below its share.
            count = excess + min(capacity // 256, BATCH_TOKENS)
            above = self._sizes.item(scope) - share
            log, owner = self._text_of(scope)
            log.trim(min(count, above + (count - excess) * (scope in grown)), owner)
            self._recount(scope)

    def _erase(self, tenant: str, name: bytes | None, before: float) -> int:
        """Erase the tenant's older text of this name, or of any. Return how many tokens it had."""
        self.on_erasure(tenant, name)
        return self._clear(
            lambda key: key.tenant == tenant and (name is None or name in key.names), before
        )

    def _drop_copies(self, tenants: Collection[str], cutoff_of: Callable[[Key], float]) -> None:
        """Empty these tenants' journals, and those of their indices that may have erased text."""

        def cutoff_within(outer: Key, owner: Owner) -> float:
            return cutoff_of(outer.within(owner))

        for scope_log in self.scope_logs.values():
            if scope_log.key.tenant not in tenants:
                continue
            scope_log.journal.clear()
            is_outdated = scope_log.log.outdates_copies(
                functools.partial(cutoff_within, scope_log.key)
            )
            for indexer in scope_log.indexers.values() if is_outdated else ():
                indexer.rebuild()
                self._indexing[indexer] = None

    def _clear(self, is_named: Callable[[Key], bool], before: float = math.inf) -> int:
        """Erase these scopes' text from before that time, and all that was learned from them."""
        named = [self.scopes.hold(s) for s, key in self.scopes.keys.items() if is_named(key)]
        num_tokens = self.num_tokens
        cutoffs: dict[Log, defaultdict[Owner, float]] = {}
        for log, owner in map(self._text_of, named):
            cutoffs.setdefault(log, defaultdict(lambda: -math.inf))[owner] = before
        for log, by_owner in cutoffs.items():
            log.erase(by_owner.__getitem__)
        for forget in self.on_clearing if named else ():
            forget(named)
        for scope in named:
            self._recount(scope)
        for scope in named:
            self.leave(scope)
        return num_tokens - self.num_tokens

    def _evict(self, scope: int) -> None:
        """Free its number, with those of any scopes within it."""
        key = self.scopes.keys[scope]
        self._clear(lambda other: key in (other, other.outer))
        if key == key.outer:
            self.on_eviction(scope)
