"""Keeps an index filled with a log's text, a little at a time."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from typing import Protocol

from starsd_vllm.memory.log import OLDEST, Log
from starsd_vllm.protocol.chunks import MAX_CHUNK_TOKENS, Chunk, take
from starsd_vllm.protocol.messages import Position
from starsd_vllm.protocol.tokens import TOKEN_BYTES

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
