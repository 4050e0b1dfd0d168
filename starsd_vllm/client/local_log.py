"""An engine's copy of its scope's log, and the index that it drafts from."""

from __future__ import annotations

import math
from collections.abc import Iterable

from starsd_vllm.client.retention import Changes, Retention
from starsd_vllm.client.session import Session
from starsd_vllm.memory.log import CutoffOf, Index, Indexer, Log, room_for
from starsd_vllm.protocol.chunks import Chunk

# The most that one step indexes, which takes the host about 2 ms. Only a new engine has so much.
STEP_TOKENS = 1 << 15
# A step publishes the tokens of this many requests at most. They take turns.
STEP_CHUNKS = 32
# An index on the engine's host grows from this. One that just fits its log loses 2% to collisions.
FIRST_CAPACITY = 1 << 20
# The most answers in flight whose progress is remembered, so that repeated chunks are dropped.
MAX_FOLLOWED = 1 << 16


class LocalLog:
    def __init__(self, retention: Retention, index: Index, capacity: int) -> None:
        self.retention = retention
        self.log = Log()
        self.capacity = capacity
        self.indexer = Indexer(self.log, index, capacity)
        self.num_erasures = 0  # After each, any other copy of the log's text must be dropped.
        self.has_overflowed = False  # whether it has lacked room since then
        self._unpublished: dict[Session, None] = {}  # the longest waiting first
        # How far each has come. In a busy fleet, a long answer may outlast its place in the log.
        self._followed: dict[int, int] = {}

    def note_tokens(self, sessions: Iterable[Session]) -> None:
        """Queue these sessions for `publish`, since they have new tokens."""
        self._unpublished.update(dict.fromkeys(sessions))

    def publish(self, ended: Iterable[Session] | None = None) -> list[Chunk]:
        """Enter the new tokens of those that have ended, or else of those whose turn it is."""
        chunks = []
        for session in list(self._unpublished)[:STEP_CHUNKS] if ended is None else ended:
            self._unpublished.pop(session, None)
            if session.may_write(self.retention):
                chunks += session.take_chunks()
        self.add_live(chunks)
        return chunks

    def add_live(self, chunks: list[Chunk]) -> None:
        if len(followed := self._followed) > MAX_FOLLOWED:
            followed.clear()
        chunks = [chunk for chunk in chunks if followed.get(chunk.answer) != chunk.end]
        followed.update([(chunk.answer, chunk.end) for chunk in chunks])
        self.indexer.add(self.log.add(chunks))
        self._make_room()

    def add_backlog(self, chunks: list[Chunk]) -> bool:
        """Return whether any was news, for which it has room."""
        news = self.log.add(chunks)
        if self._make_room():
            news = list(filter(self.log.has, news))
        self.indexer.add(sorted(news, key=lambda chunk: chunk.position))
        return bool(news)

    def keep_up(self, now: float) -> Changes:
        """Erase what may no longer be kept."""
        retention = self.retention
        retention.advance(now)
        changes = retention.take_changes()
        self.log.expire(changes.horizon)
        if changes.has_woken:
            self.clear()
        elif changes.forgotten:
            time_for = retention.cutoffs.time_for
            self._erase(lambda owner: time_for(retention.name, owner, changes.forgotten))
        if changes.has_resumed:
            self._start_over()
        self.indexer.expire(retention.lease.horizon(now))
        return changes

    def clear(self) -> None:
        self._erase(lambda owner: math.inf)

    def _erase(self, cutoff_of: CutoffOf) -> None:
        self.log.erase(cutoff_of)
        if self.log.outdates_copies(cutoff_of):
            self._start_over()

    def _start_over(self) -> None:
        """An index cannot erase by name, and may have text that the log no longer has."""
        self.num_erasures += 1
        self.has_overflowed = False
        self._followed.clear()
        self.indexer.rebuild()

    def _make_room(self) -> bool:
        size = self.log.num_tokens
        excess = size - room_for(self.capacity, size, self.log.num_answers)
        if excess > 0:
            self.has_overflowed = True
            self.log.trim(excess + self.capacity // 4096)  # so that not every chunk must erase
        return excess > 0
