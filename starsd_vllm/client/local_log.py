"""An engine's copy of its scope's log, and the index of that log which the drafter reads.

Text comes from the engine's own requests (`publish`) and from the replicas (`add_live` and
`add_backlog`). It leaves when the log is full, and when `retention.py` says that it must.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from starsd_vllm.client.retention import Changes, Retention
from starsd_vllm.client.session import Session
from starsd_vllm.memory.log import CutoffOf, Index, Indexer, Log, max_retained_tokens
from starsd_vllm.protocol.chunks import Chunk

# The most tokens that one step indexes, which takes the host about 2 ms. Only a new engine has so
# many to index.
STEP_TOKENS = 1 << 15
# A step publishes the tokens of this many requests at most. In a larger batch, they take turns.
STEP_CHUNKS = 32
# An index on the engine's host starts with this capacity, and grows with its log. An index that
# only just fits its log loses 2% to collisions.
FIRST_CAPACITY = 1 << 20
# The most answers for which the end of the last live chunk is remembered.
MAX_LIVE_ANSWERS = 1 << 16


class LocalLog:
    """Holds the newest `capacity` tokens of a scope's answers, and feeds them to an index."""

    def __init__(self, retention: Retention, index: Index, capacity: int) -> None:
        self.retention = retention
        self.log = Log()
        self.capacity = capacity
        self.indexer = Indexer(self.log, index, capacity)
        # When this count changes, whoever holds another copy of the log's text must drop that copy.
        self.num_resets = 0
        self.has_overflowed = False  # whether the log has been full since the last reset
        # The sessions that have new tokens, as an ordered set with the longest waiting first.
        self._unpublished: dict[Session, None] = {}
        # Where each answer's last live chunk ended. The same chunk may come from two replicas, and
        # the log cannot always tell: in a busy fleet, it may trim a long answer that is running.
        self._live_ends: dict[int, int] = {}

    def note_tokens(self, sessions: Iterable[Session]) -> None:
        """Queue these sessions for `publish`, since they have new tokens."""
        self._unpublished.update(dict.fromkeys(sessions))

    def publish(self, ended: Iterable[Session] | None = None) -> list[Chunk]:
        """Add sessions' new tokens to the log, and return them for sending to the replicas.

        The sessions are the `ended` ones if those are given, or else the ones whose turn it is.
        """
        sessions = list(self._unpublished)[:STEP_CHUNKS] if ended is None else ended
        chunks = []
        for session in sessions:
            self._unpublished.pop(session, None)
            if session.may_write(self.retention):
                chunks += session.take_chunks()
        self.add_live(chunks)
        return chunks

    def add_live(self, chunks: list[Chunk]) -> None:
        """Add text that requests have just committed, in this engine or in another."""
        live_ends = self._live_ends
        if len(live_ends) > MAX_LIVE_ANSWERS:
            live_ends.clear()
        chunks = [chunk for chunk in chunks if live_ends.get(chunk.answer) != chunk.end]
        live_ends.update([(chunk.answer, chunk.end) for chunk in chunks])
        self.indexer.add(self.log.add(chunks))
        self._trim_to_capacity()

    def add_backlog(self, chunks: list[Chunk]) -> bool:
        """Add older text. Return whether any of it was new, and also fitted in the log."""
        news = self.log.add(chunks)
        if self._trim_to_capacity():
            news = list(filter(self.log.has, news))
        self.indexer.add(sorted(news, key=lambda chunk: chunk.position))
        return bool(news)

    def keep_up(self, now: float) -> Changes:
        """Erase what may no longer be retained. Return the changes, for the caller to act on."""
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
            # The horizon has moved back. The reset makes the engine fetch older text again, and
            # gives it an index that does not treat such text as expired.
            self._reset()
        self.indexer.expire(retention.lease.horizon(now))
        return changes

    def clear(self) -> None:
        self._erase(lambda owner: math.inf)

    def _erase(self, cutoff_of: CutoffOf) -> None:
        self.log.erase(cutoff_of)
        # An index cannot erase by name, and may have text that has already left the log.
        if self.log.outdates_copies(cutoff_of):
            self._reset()

    def _reset(self) -> None:
        """Refill the index from the log, and signal that all other copies of its text must go."""
        self.num_resets += 1
        self.has_overflowed = False
        self._live_ends.clear()
        self.indexer.rebuild()

    def _trim_to_capacity(self) -> bool:
        """Erase the oldest text if the log is too large. Return whether it was."""
        size = self.log.num_tokens
        excess = size - max_retained_tokens(self.capacity, size, self.log.num_answers)
        if excess <= 0:
            return False
        self.has_overflowed = True
        margin = self.capacity // 4096  # so that not every new chunk causes a trim
        self.log.trim(excess + margin)
        return True
