"""One scope's answers. A replica has such a log, and so has each engine.

Keeps an index filled with a log's text, a little at a time.
"""

from __future__ import annotations

import bisect
import math
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from sortedcontainers import SortedList

from starsd_vllm.protocol.chunks import MAX_CHUNK_TOKENS, Chunk, extend, take
from starsd_vllm.protocol.messages import Position
from starsd_vllm.protocol.scopes import Owner
from starsd_vllm.protocol.tokens import TOKEN_BYTES

OLDEST: Position = (-math.inf, 0, 0)
_START = operator.attrgetter("start")
# An answer takes about 600 bytes beside its tokens. So a log holds one for every so many tokens of
# its capacity, or else this many, and then takes under 60 bytes for each of those tokens.
TOKENS_PER_ANSWER = 16
MIN_ANSWERS = 4096
# A log remembers this many owners whose text it no longer has.
MAX_PAST_OWNERS = 1 << 16

# Gives the time before which an owner's requests began, if their answers must be erased.
CutoffOf = Callable[[Owner], float]


def room_for(capacity: int, num_tokens: int, num_answers: int) -> int:
    """How many of these tokens may stay."""
    max_answers = max(capacity // TOKENS_PER_ANSWER, MIN_ANSWERS)
    return min(capacity, num_tokens * max_answers // max(num_answers, 1))


@dataclass(slots=True)
class OwnersText:
    """One owner's answers."""

    num_tokens: int = 0
    order: SortedList = field(default_factory=SortedList)  # of their times and ids


class Log:
    """Chunks may come in any order and any number of times. It has each token once."""

    def __init__(self) -> None:
        self.parts: dict[Owner, OwnersText] = {}
        self._all = OwnersText()
        self._answers: dict[int, list[Chunk]] = {}  # whose chunks are replaced, and never changed
        # When each owner's earliest request began, even if that answer has left the log. An index
        # may still have it. None stands for too many owners to remember.
        self._earliest: dict[Owner, float] | None = {}

    @property
    def num_tokens(self) -> int:
        return self._all.num_tokens

    @property
    def num_answers(self) -> int:
        return len(self._answers)

    def oldest(self, owner: Owner | None = None) -> float:
        order = (self._all if owner is None else self.parts[owner]).order
        return float(order[0][0]) if order else math.inf

    def has(self, chunk: Chunk) -> bool:
        pieces = self._answers.get(chunk.answer, ())
        return any(piece.start < chunk.end and chunk.start < piece.end for piece in pieces)

    def add(self, chunks: Iterable[Chunk]) -> list[Chunk]:
        """Return what it did not have."""
        news: list[Chunk] = []
        for chunk in chunks:
            if (pieces := self._answers.get(chunk.answer)) is None:
                self._begin(chunk)
            elif (last := pieces[-1]).owner != chunk.owner:
                continue
            else:
                # The times may differ a little with the way that the chunk came.
                chunk.time = last.time
                chunk.age_at_load_s = last.age_at_load_s
                if chunk.start < last.end:
                    news += self._fill(pieces, chunk)
                    continue
                extend(pieces, chunk)
            self._count(chunk.owner, chunk.size)
            news.append(chunk)
        return news

    def newest_first(self, position: Position | None) -> Iterator[Chunk]:
        """From that position on. The chunks of one answer always come in their own order."""
        keys = self._all.order.irange(maximum=position and position[:2], reverse=True)
        return self._walk(keys, position or OLDEST)

    def oldest_first(self, position: Position = OLDEST) -> Iterator[Chunk]:
        return self._walk(self._all.order.irange(position[:2]), position)

    def by_owner(self) -> dict[Owner, list[Chunk]]:
        """A copy, which another thread may read."""
        return {
            owner: [chunk for _, answer in part.order for chunk in self._answers[answer]]
            for owner, part in self.parts.items()
        }

    def trim(self, count: int, owner: Owner | None = None) -> None:
        """Erase that many of the oldest tokens."""
        order = (self._all if owner is None else self.parts[owner]).order
        while count > 0 and order:
            first, *others = pieces = self._answers[order[0][1]]
            gone = min(first.size, count)
            count = count - first.size
            if count >= 0 and not others:
                self._remove(first.answer)
            else:
                pieces[:1] = [first.part(first.start + gone, first.end)] if count < 0 else []
                self._count(first.owner, -gone)

    def expire(self, horizon: float) -> set[Owner]:
        """Erase the answers of requests that began before then. Return whose they were."""
        owners = set()
        while self.oldest() < horizon:
            owners.add(self._remove(self._all.order[0][1]))
        return owners

    def erase(self, cutoff_of: CutoffOf) -> None:
        """Erase the answers whose requests began before their owners' cutoffs."""
        cutoffs = {owner: cutoff_of(owner) for owner in self.parts}
        if all(part.order[-1][0] < cutoffs[owner] for owner, part in self.parts.items()):
            self.parts = {}
            self._all = OwnersText()
            self._answers = {}
        for owner, part in list(self.parts.items()):
            if cutoffs[owner] == -math.inf:
                continue
            for _, answer in list(part.order):
                if self._answers[answer][0].began_at < cutoffs[owner]:
                    self._remove(answer)

    def outdates_copies(self, cutoff_of: CutoffOf) -> bool:
        """After `erase`: whether this log ever had text from before these cutoffs.

        If so, the caller must rebuild every index of the log, since an index cannot erase by name.
        """
        earliest = self._earliest
        if earliest is not None and all(time >= cutoff_of(o) for o, time in earliest.items()):
            return False
        self._earliest = {
            owner: max(earliest[owner] if earliest else -math.inf, cutoff_of(owner))
            for owner in self.parts
        }
        return True

    def _begin(self, chunk: Chunk) -> None:
        self._answers[chunk.answer] = [chunk]
        if chunk.owner not in self.parts:
            self.parts[chunk.owner] = OwnersText()
        key = chunk.time, chunk.answer
        self.parts[chunk.owner].order.add(key)
        self._all.order.add(key)
        if self._earliest is not None:
            earliest = self._earliest.get(chunk.owner, math.inf)
            self._earliest[chunk.owner] = min(earliest, chunk.began_at)
            if len(self._earliest) > len(self.parts) + MAX_PAST_OWNERS:
                self._earliest = None

    def _fill(self, pieces: list[Chunk], chunk: Chunk) -> list[Chunk]:
        """Add those of its parts that fall between the pieces, or after them."""
        start = chunk.start
        end = chunk.end
        news = []
        at = bisect.bisect(pieces, start, key=_START)
        while (start := max(start, pieces[at - 1].end if at else 0)) < end:
            if start < (stop := min(end, pieces[at].start) if at < len(pieces) else end):
                part = chunk.part(start, stop)
                pieces.insert(at, part)
                self._count(chunk.owner, stop - start)
                news.append(part)
            at += 1
        return news

    def _remove(self, answer: int) -> Owner:
        first, *_ = pieces = self._answers.pop(answer)
        self._count(first.owner, -sum(piece.size for piece in pieces))
        for part in (self._all, self.parts[first.owner]):
            part.order.remove((first.time, answer))
        if not self.parts[first.owner].order:
            del self.parts[first.owner]
        return first.owner

    def _count(self, owner: Owner, change: int) -> None:
        self.parts[owner].num_tokens += change
        self._all.num_tokens += change

    def _walk(self, keys: Iterable[tuple[float, int]], position: Position) -> Iterator[Chunk]:
        for key in keys:
            start = position[2] if key == position[:2] else 0
            for chunk in self._answers[key[1]]:
                if chunk.start >= start:
                    yield chunk
                elif chunk.end > start:
                    yield chunk.part(start, chunk.end)


# An index that has fallen further behind than this starts again from the log.
MAX_WAITING_CHUNKS = 1 << 15
# An index in the service starts with this, and grows with its log.
MIN_CAPACITY = 1 << 14


class Index(Protocol):
    """An index of answers: the host's own, or the feed that leads to a device's."""

    @property
    def capacity(self) -> int: ...

    @property
    def room(self) -> int:
        """How many tokens it can take now."""

    def add(self, chunks: Sequence[Chunk]) -> None: ...

    def expire(self, horizon: float) -> None: ...

    def clear(self, capacity: int) -> None: ...


class Indexer:
    def __init__(self, log: Log, index: Index, max_capacity: int) -> None:
        """The index grows with the log, from the capacity that it has now."""
        self.index = index
        self._log = log
        self._capacities = index.capacity, max_capacity
        self._waiting: deque[Chunk] = deque()
        self._oldest_waiting = math.inf
        self._position: Position | None = OLDEST  # from which the log has yet to be entered

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._position) and self.index.room >= MAX_CHUNK_TOKENS

    def add(self, news: list[Chunk]) -> None:
        """Queue chunks that are new to the log, unless a rebuild has yet to reach them."""
        if position := self._position:
            news = [chunk for chunk in news if chunk.position < position]
        if news:
            self._waiting += news
            self._oldest_waiting = min(self._oldest_waiting, min([chunk.time for chunk in news]))
        if len(self._waiting) > MAX_WAITING_CHUNKS:
            self.rebuild()

    def rebuild(self) -> None:
        """Erase the index at once. `work` then enters what the log still has."""
        self.index.clear(self._fitting_capacity())
        self._waiting.clear()
        self._position = OLDEST

    def expire(self, horizon: float) -> None:
        self.index.expire(horizon)
        if self._oldest_waiting < horizon:
            self._waiting = deque(chunk for chunk in self._waiting if chunk.time >= horizon)
            self._oldest_waiting = min((chunk.time for chunk in self._waiting), default=math.inf)

    def work(self, max_tokens: int) -> None:
        """Enter about that many tokens, after resizing the index if its log calls for that."""
        size = self._log.num_tokens
        capacity = self.index.capacity
        if not capacity // 4 <= size <= capacity and self._fitting_capacity() != capacity:
            self.rebuild()
        chunks = []
        room = min(max_tokens, self.index.room - MAX_CHUNK_TOKENS + 1)
        while self._waiting and room > 0:
            chunk = self._waiting.popleft()
            chunks.append(chunk)
            room -= chunk.size
        if self._position and room > 0:
            more, self._position = take(self._log.oldest_first(self._position), room * TOKEN_BYTES)
            chunks += more
        if not self._waiting:
            self._oldest_waiting = math.inf
        if chunks:
            self.index.add(chunks)

    def _fitting_capacity(self) -> int:
        least, most = self._capacities
        return min(max(1 << self._log.num_tokens.bit_length(), least), most)
