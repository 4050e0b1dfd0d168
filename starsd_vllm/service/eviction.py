"""Decides who gives up pages when the KV cache is full."""

from __future__ import annotations

from collections import OrderedDict

from starsd_vllm.drafters.kv_cache import KVCache
from starsd_vllm.service.session import Session

# A session that has been quiet for this long yields to any other.
STALE_S = 2.0


class Evictor:
    """Only an awaited draft takes pages from a live session.

    An engine is not kept waiting for a long history to be read again. So when the live sessions
    exceed the cache, those that are in it stay, and they do not evict each other in turn.
    """

    def __init__(self, cache: KVCache, sessions: OrderedDict[Session, None]) -> None:
        self._cache = cache
        self._sessions = sessions  # all of them, the longest silent first
        self.num_evictions = 0

    def make_room(
        self, session: Session, num_steps: int, running: set[Session], now: float
    ) -> bool:
        """Free enough pages for the session's main line, or else set the session aside."""
        sequence = session.sequence
        num_tokens = len(sequence.tokens) + max(num_steps - 1, 0)
        if not self._cache.shortfall(sequence, num_tokens):
            return True
        if session not in running:
            session.drop_branches()
        # Among awaited sessions the first to ask wins, so one of them always finishes.
        for take_awaited in (False, True) if session.awaited else (False,):
            for victim in self._sessions:
                if not self._cache.shortfall(sequence, num_tokens):
                    return True
                if not session.awaited and now - victim.heard_at < STALE_S:
                    break
                if victim is session or victim in running or not victim.sequence.pages:
                    continue
                if not victim.awaited or (take_awaited and victim.turn > session.turn):
                    self._evict(victim, session, num_tokens)
        if not self._cache.shortfall(sequence, num_tokens):
            return True
        if not session.awaited:
            session.engine.busy.pop(session, None)  # until its next update
        return False

    def _evict(self, victim: Session, session: Session, num_tokens: int) -> None:
        victim.drop_branches()
        if shortfall := self._cache.shortfall(session.sequence, num_tokens):
            self.num_evictions += 1
        # Pages that it shares with others free nothing, so this may take several rounds.
        while shortfall and victim.sequence.pages:
            victim.evict(max(0, len(victim.sequence.pages) - shortfall))
            shortfall = self._cache.shortfall(session.sequence, num_tokens)
        if not victim.awaited:
            victim.engine.busy.pop(victim, None)
