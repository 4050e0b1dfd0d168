"""One scope's shared answers (`Log`), and the work of keeping an index of them (`Indexer`).

A replica has a log for each scope, and each engine has one for its own. Text comes in chunks, in
any order and any number of times, and a log has each token once. It stores an answer as a sorted
list of *pieces*: chunks that do not overlap, but may have gaps between them.

Answers are ordered by the time at which their requests began, and then by their ids. A
`LogPosition` is such a time and id, and the index of a token in that answer. It stays valid while
the log changes, so a walk through the log can stop at a position and go on later.

The log is the record, and an index is only a copy for drafting. An index can expire text by time,
but cannot erase it by name. So after a `forget`, it is emptied and filled again from the log.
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
from starsd_vllm.protocol.messages import LogPosition
from starsd_vllm.protocol.scopes import Owner
from starsd_vllm.protocol.tokens import TOKEN_BYTES

OLDEST: LogPosition = (-math.inf, 0, 0)  # comes before all text
_START = operator.attrgetter("start")
# An answer takes about 600 bytes of RAM beside its tokens, so their number is bounded too: one for
# every `TOKENS_PER_ANSWER` of a log's capacity, but at least `MIN_ANSWERS`. A log then takes under
# 60 bytes for each token of its capacity.
TOKENS_PER_ANSWER = 16
MIN_ANSWERS = 4096
# A log remembers this many owners whose text it no longer has. See `Log.outdates_copies`.
MAX_PAST_OWNERS = 1 << 16

# Gives an owner's cutoff. The answers of its requests that began before that time must be erased.
CutoffOf = Callable[[Owner], float]


def max_retained_tokens(capacity: int, num_tokens: int, num_answers: int) -> int:
    """How many tokens may stay in a log of this size, given the bounds on tokens and answers."""
    max_answers = max(capacity // TOKENS_PER_ANSWER, MIN_ANSWERS)
    return min(capacity, num_tokens * max_answers // max(num_answers, 1))


@dataclass(slots=True)
class OwnersText:
    """The size and the order of one owner's answers, or of all answers in a log."""

    num_tokens: int = 0
    order: SortedList = field(default_factory=SortedList)  # each answer's time and id


class Log:
    """A scope's answers. The caller bounds its size, with `trim`."""

    def __init__(self) -> None:
        self.parts: dict[Owner, OwnersText] = {}  # for each owner that has text
        self._all = OwnersText()
        # Each answer's pieces, by its id. A piece is replaced and never changed, so other threads
        # and queues may hold it.
        self._answers: dict[int, list[Chunk]] = {}
        # When each owner's earliest request began, even if that answer has left the log, since an
        # index may still have it. None means that there were too many owners to remember.
        self._earliest: dict[Owner, float] | None = {}

    @property
    def num_tokens(self) -> int:
        return self._all.num_tokens

    @property
    def num_answers(self) -> int:
        return len(self._answers)

    def oldest(self, owner: Owner | None = None) -> float:
        """The time of the oldest answer, or of this owner's. It is infinite for an empty log."""
        order = self._order_of(owner)
        return float(order[0][0]) if order else math.inf

    def has(self, chunk: Chunk) -> bool:
        """Whether the log has any of this chunk's tokens."""
        pieces = self._answers.get(chunk.answer, ())
        return any(piece.start < chunk.end and chunk.start < piece.end for piece in pieces)

    def add(self, chunks: Iterable[Chunk]) -> list[Chunk]:
        """Add these chunks, and return the parts of them that were new.

        A chunk of a known answer is given that answer's times. It is ignored if its owner differs.
        """
        news: list[Chunk] = []
        for chunk in chunks:
            pieces = self._answers.get(chunk.answer)
            if pieces is None:
                self._begin_answer(chunk)
            else:
                last = pieces[-1]
                if last.owner != chunk.owner:
                    continue
                # A chunk's time depends a little on the clocks through which it has come.
                chunk.time = last.time
                chunk.age_at_load_s = last.age_at_load_s
                if chunk.start < last.end:
                    news += self._fill_gaps(pieces, chunk)
                    continue
                extend(pieces, chunk)
            self._count(chunk.owner, chunk.size)
            news.append(chunk)
        return news

    def newest_first(self, position: LogPosition | None) -> Iterator[Chunk]:
        """Walk from this position, or from the newest answer, back to the oldest.

        The pieces of one answer still come in their own order.
        """
        newest_key = position[:2] if position else None
        keys = self._all.order.irange(maximum=newest_key, reverse=True)
        return self._walk(keys, position or OLDEST)

    def oldest_first(self, position: LogPosition = OLDEST) -> Iterator[Chunk]:
        """Walk from this position on to the newest answer."""
        return self._walk(self._all.order.irange(minimum=position[:2]), position)

    def by_owner(self) -> dict[Owner, list[Chunk]]:
        """A copy of each owner's text, oldest first, which another thread may read."""
        return {
            owner: [chunk for _, answer in part.order for chunk in self._answers[answer]]
            for owner, part in self.parts.items()
        }

    def trim(self, count: int, owner: Owner | None = None) -> None:
        """Erase this many of the oldest tokens, of one owner if that is given."""
        order = self._order_of(owner)
        while count > 0 and order:
            _, answer = order[0]
            pieces = self._answers[answer]
            first = pieces[0]
            if count < first.size:
                pieces[0] = first.part(first.start + count, first.end)
                self._count(first.owner, -count)
            elif len(pieces) > 1:
                del pieces[0]
                self._count(first.owner, -first.size)
            else:
                self._remove_answer(answer)
            count -= first.size

    def expire(self, horizon: float) -> set[Owner]:
        """Erase the answers whose times are before the horizon. Return their owners."""
        owners = set()
        while self.oldest() < horizon:
            _, answer = self._all.order[0]
            owners.add(self._remove_answer(answer))
        return owners

    def erase(self, cutoff_of: CutoffOf) -> None:
        """Erase the answers whose requests began before their owners' cutoffs."""
        cutoffs = {owner: cutoff_of(owner) for owner in self.parts}
        # If even each owner's newest answer must go, the whole log goes in one step.
        if all(part.order[-1][0] < cutoffs[owner] for owner, part in self.parts.items()):
            self.parts = {}
            self._all = OwnersText()
            self._answers = {}
            return
        for owner, part in list(self.parts.items()):
            if cutoffs[owner] == -math.inf:
                continue
            # A loaded answer began before its time in the order, so every answer is checked.
            for _, answer in list(part.order):
                if self._answers[answer][0].began_at < cutoffs[owner]:
                    self._remove_answer(answer)

    def outdates_copies(self, cutoff_of: CutoffOf) -> bool:
        """Whether an index of this log may have text from before these cutoffs. Call `erase` first.

        That is so if the log has ever had such text, even if it was trimmed long ago. The caller
        must then rebuild every index of the log, and later calls assume that it has.
        """
        earliest = self._earliest
        if earliest is not None and all(time >= cutoff_of(o) for o, time in earliest.items()):
            return False
        self._earliest = {
            owner: max(earliest[owner] if earliest else -math.inf, cutoff_of(owner))
            for owner in self.parts
        }
        return True

    def _order_of(self, owner: Owner | None) -> SortedList:
        return self._all.order if owner is None else self.parts[owner].order

    def _begin_answer(self, chunk: Chunk) -> None:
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

    def _fill_gaps(self, pieces: list[Chunk], chunk: Chunk) -> list[Chunk]:
        """Add the parts of the chunk that no piece of its answer covers, and return those parts."""
        start = chunk.start
        end = chunk.end
        news: list[Chunk] = []
        # Each turn fills the gap before `pieces[index]`, or the one after the last piece.
        index = bisect.bisect(pieces, start, key=_START)
        while True:
            if index:
                start = max(start, pieces[index - 1].end)
            if start >= end:
                return news
            gap_end = min(end, pieces[index].start) if index < len(pieces) else end
            if start < gap_end:
                part = chunk.part(start, gap_end)
                pieces.insert(index, part)
                self._count(chunk.owner, gap_end - start)
                news.append(part)
            index += 1

    def _remove_answer(self, answer: int) -> Owner:
        """Erase a whole answer, and return its owner."""
        pieces = self._answers.pop(answer)
        first = pieces[0]
        self._count(first.owner, -sum(piece.size for piece in pieces))
        for part in (self._all, self.parts[first.owner]):
            part.order.remove((first.time, answer))
        if not self.parts[first.owner].order:
            del self.parts[first.owner]
        return first.owner

    def _count(self, owner: Owner, change: int) -> None:
        self.parts[owner].num_tokens += change
        self._all.num_tokens += change

    def _walk(self, keys: Iterable[tuple[float, int]], position: LogPosition) -> Iterator[Chunk]:
        """Yield these answers' pieces. The answer that `position` is in starts at that token."""
        for key in keys:
            _, answer = key
            start = position[2] if key == position[:2] else 0
            for chunk in self._answers[answer]:
                if chunk.start >= start:
                    yield chunk
                elif chunk.end > start:
                    yield chunk.part(start, chunk.end)


# An index that is more than this many chunks behind its log is rebuilt from the log.
MAX_WAITING_CHUNKS = 1 << 15
# An index in the service starts with this capacity in tokens, and grows with its log.
MIN_CAPACITY = 1 << 14


class Index(Protocol):
    """An n-gram index of answers: one on the host, or the feed that leads to one on a GPU."""

    @property
    def capacity(self) -> int:
        """How many tokens it holds. Further ones replace the oldest."""

    @property
    def free_space(self) -> int:
        """How many tokens `add` can take right now."""

    def add(self, chunks: Sequence[Chunk]) -> None: ...

    def expire(self, horizon: float) -> None:
        """Stop drafting from the answers whose times are before the horizon."""

    def clear(self, capacity: int) -> None:
        """Erase all text, and take on this capacity."""


class Indexer:
    """Feeds a log's text to an index a little at a time, so that no step or pass waits long.

    New chunks wait in a queue. A *rebuild* empties the index, and then walks the whole log from its
    oldest answer on. A new indexer starts with such a walk.
    """

    def __init__(self, log: Log, index: Index, max_capacity: int) -> None:
        """The index is resized with the log, between its present capacity and `max_capacity`."""
        self.index = index
        self._log = log
        self._min_capacity = index.capacity
        self._max_capacity = max_capacity
        self._waiting: deque[Chunk] = deque()
        self._oldest_waiting = math.inf  # No waiting chunk has an earlier time.
        # Where the walk goes on. None once it is done.
        self._rebuild_at: LogPosition | None = OLDEST

    @property
    def has_work(self) -> bool:
        """Whether there is text to index, and the index can take a chunk of it."""
        return bool(self._waiting or self._rebuild_at) and self.index.free_space >= MAX_CHUNK_TOKENS

    def add(self, news: list[Chunk]) -> None:
        """Queue chunks that are new to the log, except those that a rebuild will still reach."""
        if rebuild_at := self._rebuild_at:
            news = [chunk for chunk in news if chunk.position < rebuild_at]
        if news:
            self._waiting += news
            self._oldest_waiting = min(self._oldest_waiting, min([chunk.time for chunk in news]))
        if len(self._waiting) > MAX_WAITING_CHUNKS:
            self.rebuild()

    def rebuild(self) -> None:
        """Empty the index at once. `work` then adds what the log still has."""
        self.index.clear(self._fitting_capacity())
        self._waiting.clear()
        self._rebuild_at = OLDEST

    def expire(self, horizon: float) -> None:
        """Drop the text from before the horizon, from both the index and the queue."""
        self.index.expire(horizon)
        if self._oldest_waiting < horizon:
            self._waiting = deque(chunk for chunk in self._waiting if chunk.time >= horizon)
            self._oldest_waiting = min((chunk.time for chunk in self._waiting), default=math.inf)

    def work(self, max_tokens: int) -> None:
        """Index about this many tokens. First resize the index, if the log calls for that."""
        capacity = self.index.capacity
        is_good_size = capacity // 4 <= self._log.num_tokens <= capacity
        if not is_good_size and self._fitting_capacity() != capacity:
            self.rebuild()
        chunks = []
        # The last chunk may go past the budget, and must still fit in the index.
        budget = min(max_tokens, self.index.free_space - MAX_CHUNK_TOKENS + 1)
        while self._waiting and budget > 0:
            chunk = self._waiting.popleft()
            chunks.append(chunk)
            budget -= chunk.size
        if self._rebuild_at and budget > 0:
            unindexed = self._log.oldest_first(self._rebuild_at)
            more, self._rebuild_at = take(unindexed, budget * TOKEN_BYTES)
            chunks += more
        if not self._waiting:
            self._oldest_waiting = math.inf
        if chunks:
            self.index.add(chunks)

    def _fitting_capacity(self) -> int:
        """The next power of two above the log's size, within the bounds on the capacity."""
        power_of_two = 1 << self._log.num_tokens.bit_length()
        return min(max(power_of_two, self._min_capacity), self._max_capacity)
