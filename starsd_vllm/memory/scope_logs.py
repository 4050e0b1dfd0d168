"""The shared answers that a replica holds, for all tenants and scopes.

`Memory` has a `ScopeLog` for each scope that engines name, and keeps all of them together within
`--memory-tokens`. A `ScopeLog` holds the same text in up to three forms:

- The `Log` is the record. It is what gets saved, and what a new engine fetches.
- The `Journal` has the last seconds of text, in the batches that brought it, for engines to follow.
- An index for each vocabulary lets a draft model mix the answers into its guesses.

An erasure must reach all three, and also what was learned from the text or saved of it. Other parts
of the service take care of those two through the hooks of `Memory`.

There are two clocks here. `now` is the service's monotonic clock. `time` is its *calendar*: `now`
plus an offset that is fixed at start-up, which makes a Unix time that never jumps. All times of
text and of orders are on the calendar.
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
from starsd_vllm.memory.log import MIN_CAPACITY, Index, Indexer, Log, max_retained_tokens
from starsd_vllm.memory.options import MemoryOptions
from starsd_vllm.memory.scopes import KEYLESS, NO_SCOPE, NUM_SCOPES, Key, Scopes
from starsd_vllm.memory.store import Contents
from starsd_vllm.protocol.chunks import Chunk
from starsd_vllm.protocol.cutoffs import Cutoff
from starsd_vllm.protocol.messages import Pauses
from starsd_vllm.protocol.scopes import Owner, digest

# A journal holds each batch for this long. Even an idle engine reads more often than that.
JOURNAL_RETAINED_S = 3.0
# A journal drops its oldest batches early to stay within these bounds.
MAX_BYTES = 16 << 20
MAX_BATCHES = 4096
# Text is erased this long before `--memory-max-age`, since upkeep runs only now and then.
EARLY_S = 0.5
# Text is trimmed and indexed this many tokens at a time, which takes under a millisecond.
BATCH_TOKENS = 8192


class _Entry(NamedTuple):
    """One batch in a journal."""

    number: int  # counts from 1
    sender: int  # the number of the engine that sent it
    came_at: float
    oldest: float  # the earliest of its chunks' times
    batch: bytes


class Journal:
    """A scope's last seconds of text, still encoded in the batches that brought it.

    Each engine remembers a *cursor*, which is the number of the last batch when it last read. So
    the journal has no state for its readers, and one that never reads costs nothing.
    """

    def __init__(self) -> None:
        self.cursor = 0  # the number of the newest batch
        self._entries: deque[_Entry] = deque()
        self._num_bytes = 0

    def add(self, origin: int, batch: bytes, oldest: float, time: float) -> None:
        """Append a batch from engine number `origin`. `oldest` is its chunks' earliest time."""
        self.cursor += 1
        self._entries.append(_Entry(self.cursor, origin, time, oldest, batch))
        self._num_bytes += len(batch)
        while self._num_bytes > MAX_BYTES or len(self._entries) > MAX_BATCHES:
            self._num_bytes -= len(self._entries.popleft().batch)

    def read(self, reader: int, cursor: int, num_bytes: int) -> list[bytes]:
        """About `num_bytes` of the other engines' batches after the cursor, oldest first.

        `reader` is the number of the engine that asks. If there is more than it can take, it gets
        the batches of the same few engines each time. So it gets some whole answers, and not a
        little of each.
        """
        ranked = []
        for number, sender, _, _, batch in reversed(self._entries):
            if number <= cursor:
                break
            if sender != reader:
                # The XOR gives each reader its own fixed order of senders. Newer batches go first.
                ranked.append((sender ^ reader, -number, batch))
        taken = []
        for _, negated_number, batch in sorted(ranked):
            if num_bytes <= 0:
                break
            taken.append((-negated_number, batch))
            num_bytes -= len(batch)
        return [batch for _, batch in sorted(taken)]

    def lag_s(self, cursor: int, time: float) -> float | None:
        """How long the first batch after that cursor has waited, if there is one."""
        num_unread = min(self.cursor - cursor, len(self._entries))
        return time - self._entries[-num_unread].came_at if num_unread > 0 else None

    def expire(self, horizon: float, time: float) -> None:
        """Drop the batches that are too old to retain, or have text from before the horizon."""
        entries = self._entries
        while entries and entries[0].came_at < time - JOURNAL_RETAINED_S:
            self._num_bytes -= len(entries.popleft().batch)
        if any(entry.oldest < horizon for entry in entries):
            self._entries = deque(entry for entry in entries if entry.oldest >= horizon)
            self._num_bytes = sum(len(entry.batch) for entry in self._entries)

    def clear(self) -> None:
        self._entries = deque()
        self._num_bytes = 0


@dataclass(slots=True)
class ScopeLog:
    """The text of one outer scope, with that of all inner scopes within it."""

    key: Key
    name: str = ""  # The key has only a digest, so this is empty until an engine has said it.
    log: Log = field(default_factory=Log)
    journal: Journal = field(default_factory=Journal)
    # One for each vocabulary in which a draft model reads the text. None is the engines' own.
    indexers: dict[str | None, Indexer] = field(default_factory=dict)
    loaded_at: float | None = None  # when it last got loaded text, as from `starsd control load`


class Memory:
    """All of a replica's shared answers, with the orders and settings that are saved beside them.

    Scopes are known by their numbers, which `scopes.py` explains.
    """

    def __init__(self, options: MemoryOptions, offset_s: float = 0.0) -> None:
        """The calendar is `offset_s` later than the `now` that methods are given."""
        self.offset_s = offset_s
        self.capacity = options.memory_tokens
        self.max_age_s = options.memory_max_age
        self.scopes = Scopes()
        self.scope_logs: dict[int, ScopeLog] = {}  # by the number of an outer scope
        self.erasures = Erasures()
        self.folders = KnownFolders()
        # The tenants that have had a key, each with the digest of the service's own key back then.
        self.keyed: dict[str, bytes] = {}
        self.pauses: dict[str, Pauses] = {}  # by tenant. They are here to be saved with the rest.

        # Called with a tenant and a name, or None for all of its names, whose files must be erased.
        self.on_erasure: Callable[[str, bytes | None], None] = lambda tenant, name: None
        # Each is called with scopes. It must drop what was learned from them, and release them.
        self.on_clearing: list[Callable[[list[int]], None]] = []
        # Called with an outer scope that must give up its number. It must dismiss its engines.
        self.on_eviction: Callable[[int], None] = lambda scope: None

        # Any thread may read these two. `num_changes` grows whenever there is something to save.
        self.num_tokens = 0
        self.num_changes = 0
        self.has_overflowed = False  # whether text has ever been erased for lack of capacity
        # Each scope's own text, by its number. An outer scope's does not include its inner scopes'.
        self._sizes = np.zeros(NUM_SCOPES, np.int64)
        self._oldest = np.full(NUM_SCOPES, math.inf)
        self._num_answers = np.zeros(NUM_SCOPES, np.int64)
        # The indexers that may have work, as an ordered set in which the next to work is first.
        self._indexing: dict[Indexer, None] = {}

    def time(self, now: float) -> float:
        """`now` on the calendar."""
        return now + self.offset_s

    def horizon(self, now: float) -> float:
        """The time on the calendar before which text is too old to retain."""
        if not self.max_age_s:
            return -math.inf
        return self.time(now) - self.max_age_s + min(EARLY_S, self.max_age_s / 4)

    # Scopes and their text.

    def join(self, key: Key, *, may_evict: bool = True) -> int:
        """Hold a scope until `leave`. Return its number, or NO_SCOPE if it cannot have one.

        With `may_evict`, a new scope may take the number of another, whose text is then erased.
        """
        scope = self.scopes.numbers.get(key, NO_SCOPE)
        if scope == NO_SCOPE:
            if may_evict and (evicted := self.scopes.scope_to_evict(key)):
                self._evict(evicted)
            scope = self.scopes.add(key)
            if scope and key == key.outer:
                self.scope_logs[scope] = ScopeLog(key)
        return self.scopes.hold(scope)

    def leave(self, scope: int) -> None:
        """Undo a `join`, whatever that returned."""
        self.scopes.release(scope)

    def add(self, scope: int, chunks: list[Chunk], *, may_evict: bool = True) -> list[Chunk]:
        """Add chunks to an outer scope's log and indices, and return the parts that were new.

        A chunk is dropped if its owner's inner scope can get no number. The caller adds to the
        journal.
        """
        scope_log = self.scope_logs[scope]
        by_owner: dict[Owner, list[Chunk]] = {}
        for chunk in chunks:
            by_owner.setdefault(chunk.owner, []).append(chunk)
        news = []
        grown = set()
        for owner, owned in by_owner.items():
            owners_scope = self.join(scope_log.key.within(owner), may_evict=may_evict)
            if owners_scope:
                news += scope_log.log.add(owned)
                self._recount(owners_scope)
                grown.add(owners_scope)
            self.leave(owners_scope)
        self._trim_to_capacity(grown)
        for indexer in scope_log.indexers.values():
            indexer.add(news)
            self._indexing[indexer] = None
        return news

    def index_of(self, scope: int, vocabulary: str | None, make: Callable[[int], Index]) -> Index:
        """An outer scope's index in this vocabulary. `make` makes a new one of a given capacity."""
        scope_log = self.scope_logs[scope]
        if vocabulary not in scope_log.indexers:
            index = make(min(MIN_CAPACITY, self.capacity))
            indexer = Indexer(scope_log.log, index, self.capacity)
            scope_log.indexers[vocabulary] = indexer
            indexer.work(BATCH_TOKENS)
            self._indexing[indexer] = None
        return scope_log.indexers[vocabulary].index

    @property
    def has_work(self) -> bool:
        return bool(self._indexing)

    def work(self) -> None:
        """Add a little text to one index. The indices take turns."""
        if self._indexing:
            indexer = next(iter(self._indexing))
            del self._indexing[indexer]
            indexer.work(BATCH_TOKENS)
            if indexer.has_work:
                self._indexing[indexer] = None

    def keep_up(self, now: float) -> None:
        """Erase the text that has expired, and drop the logs of scopes that nothing holds."""
        horizon = self.horizon(now)
        for scope, scope_log in list(self.scope_logs.items()):
            for owner in scope_log.log.expire(horizon):
                self._recount(self.scopes.numbers[scope_log.key.within(owner)])
            scope_log.journal.expire(horizon, self.time(now))
            for indexer in scope_log.indexers.values():
                indexer.expire(horizon)
                self._indexing[indexer] = None  # Its index may be due to shrink.
            if scope not in self.scopes.keys:
                del self.scope_logs[scope]

    def _text_of(self, scope: int) -> tuple[Log, Owner]:
        """The log that has this scope's text, and the owner under which it is there."""
        return self.scope_logs[self.scopes.outer_of(scope)].log, self.scopes.keys[scope].owner

    def _recount(self, scope: int) -> None:
        """Update a scope's counts after its text has changed. A scope with text holds itself."""
        log, owner = self._text_of(scope)
        part = log.parts.get(owner)
        size = part.num_tokens if part else 0
        old_size = self._sizes.item(scope)
        if size == old_size:
            return
        self.num_tokens += size - old_size
        self.num_changes += 1
        self._sizes[scope] = size
        self._num_answers[scope] = len(part.order) if part else 0
        self._oldest[scope] = log.oldest(owner) if part else math.inf
        if not old_size:
            self.scopes.hold(scope)
        elif not size:
            self.scopes.release(scope)

    def _trim_to_capacity(self, grown: set[int]) -> None:
        """Trim scopes above their shares until all text fits. `grown` have just got new text."""
        capacity = max_retained_tokens(self.capacity, self.num_tokens, int(self._num_answers.sum()))
        # A little more than the excess goes, so that not every message causes a trim.
        margin = min(capacity // 256, BATCH_TOKENS)
        while (excess := self.num_tokens - capacity) > 0:
            self.has_overflowed = True
            scope, share = self.scopes.scope_to_trim(self._sizes, self._oldest, capacity)
            max_count = self._sizes.item(scope) - share
            if scope in grown:  # Only a scope's own new text may take it below its share.
                max_count += margin
            log, owner = self._text_of(scope)
            log.trim(min(excess + margin, max_count), owner)
            self._recount(scope)

    # Erasing.

    def forget(self, tenant: str, cutoffs: Iterable[Cutoff], now: float) -> list[Erasure]:
        """Carry out those of the tenant's orders that are new here. Return a record of each."""
        time = self.time(now)
        table = self.erasures.tables[tenant]
        # Text that was saved before the service had keys belongs to no tenant. So any tenant's
        # order for its name erases it.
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
        """Erase all of a tenant's text, and return how many tokens that was."""
        count = self._erase(tenant, None, before=math.inf)
        self._drop_copies([tenant], lambda key: math.inf)
        return count

    def _erase(self, tenant: str, name: bytes | None, before: float) -> int:
        """Erase the tenant's earlier text of this name, or of any name for None.

        Return how many tokens that was. The caller must follow up with `_drop_copies`.
        """
        self.on_erasure(tenant, name)
        return self._clear(
            lambda key: key.tenant == tenant and (name is None or name in key.names), before
        )

    def _clear(self, is_chosen: Callable[[Key], bool], before: float = math.inf) -> int:
        """Erase the chosen scopes' text from before that time, and all that was learned from them.

        Return how many tokens were erased.
        """
        chosen = [scope for scope, key in self.scopes.keys.items() if is_chosen(key)]
        for scope in chosen:
            self.scopes.hold(scope)  # so that each has its number until the end
        num_tokens = self.num_tokens
        cutoffs: dict[Log, defaultdict[Owner, float]] = {}
        for log, owner in map(self._text_of, chosen):
            by_owner = cutoffs.setdefault(log, defaultdict(lambda: -math.inf))
            by_owner[owner] = before
        for log, by_owner in cutoffs.items():
            log.erase(by_owner.__getitem__)
        if chosen:
            for hook in self.on_clearing:
                hook(chosen)
        for scope in chosen:
            self._recount(scope)
        for scope in chosen:
            self.scopes.release(scope)
        return num_tokens - self.num_tokens

    def _drop_copies(self, tenants: Collection[str], cutoff_of: Callable[[Key], float]) -> None:
        """Empty these tenants' journals, and rebuild any of their indices that has erased text."""

        def cutoff_within(outer: Key, owner: Owner) -> float:
            return cutoff_of(outer.within(owner))

        for scope_log in self.scope_logs.values():
            if scope_log.key.tenant not in tenants:
                continue
            scope_log.journal.clear()
            if scope_log.log.outdates_copies(functools.partial(cutoff_within, scope_log.key)):
                for indexer in scope_log.indexers.values():
                    indexer.rebuild()
                    self._indexing[indexer] = None

    def _evict(self, scope: int) -> None:
        """Free the scope's number, along with those of any inner scopes within it."""
        key = self.scopes.keys[scope]
        self._clear(lambda other: key in (other, other.outer))
        if key == key.outer:
            self.on_eviction(scope)

    # Saving and restoring.

    def contents(self) -> Contents:
        """A copy of all that is saved, which another thread may read."""
        scope_logs = self.scope_logs.values()
        texts = [
            (scope_log.key.within(owner), chunks)
            for scope_log in scope_logs
            for owner, chunks in scope_log.log.by_owner().items()
        ]
        return Contents(
            texts,
            erasures=self.erasures.all(),
            keyed=dict(self.keyed),
            pauses=dict(self.pauses),
            names=[each.name for each in scope_logs if each.name and each.log.parts],
            folders=self.folders.all(),
            capacity=self.capacity,
        )

    def restore(self, contents: Contents, now: float) -> None:
        """Take in what was saved, except for text that has expired or does not fit."""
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
            scope = self.join(key.outer)
            if scope:
                scope_log = self.scope_logs[scope]
                scope_log.name = names.get(key.name, "")
                news = self.add(scope, [chunk for chunk in chunks if chunk.time >= horizon])
                if any(chunk.age_at_load_s is not None for chunk in news):
                    scope_log.loaded_at = time
            self.leave(scope)
