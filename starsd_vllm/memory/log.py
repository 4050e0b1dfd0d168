"""One scope's answers. A replica has such a log, and so has each engine."""

from __future__ import annotations

import bisect
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from sortedcontainers import SortedList

from starsd_vllm.protocol.chunks import Chunk, extend
from starsd_vllm.protocol.messages import Position
from starsd_vllm.protocol.scopes import Owner

OLDEST: Position = (-math.inf, 0, 0)
_START = operator.attrgetter("start")
# An answer takes about 600 bytes beside its tokens. So a log holds one for every so many tokens of
# its capacity, or else this many, and then takes under 60 bytes for each of those tokens.
TOKENS_PER_ANSWER, MIN_ANSWERS = 16, 4096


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
                chunk.time = last.time  # which may differ a little with the way that it came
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
            gone, count = min(first.size, count), count - first.size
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

    def erase(self, is_named: Callable[[Owner], bool]) -> None:
        if all(map(is_named, self.parts)):
            self.parts, self._all, self._answers = {}, OwnersText(), {}
        for part in [part for owner, part in self.parts.items() if is_named(owner)]:
            for _, answer in list(part.order):
                self._remove(answer)

    def _begin(self, chunk: Chunk) -> None:
        key, self._answers[chunk.answer] = (chunk.time, chunk.answer), [chunk]
        if chunk.owner not in self.parts:
            self.parts[chunk.owner] = OwnersText()
        self.parts[chunk.owner].order.add(key)
        self._all.order.add(key)

    def _fill(self, pieces: list[Chunk], chunk: Chunk) -> list[Chunk]:
        """Add those of its parts that fall between the pieces, or after them."""
        start, end, news = chunk.start, chunk.end, []
        at = bisect.bisect(pieces, start, key=_START)
        while (start := max(start, pieces[at - 1].end if at else 0)) < end:
            if start < (stop := min(end, pieces[at].start) if at < len(pieces) else end):
                pieces.insert(at, part := chunk.part(start, stop))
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
