"""The client of an engine that can supply its target's hidden states."""

from __future__ import annotations

import time
from collections.abc import Hashable, Sequence
from typing import Any

from msgspec.structs import replace

from starsd_vllm.client.access import Access, Admission
from starsd_vllm.client.draft_client import DraftClient
from starsd_vllm.client.ending import Ending, Spelling
from starsd_vllm.client.session import UnsentStates
from starsd_vllm.protocol.messages import Hello, Target
from starsd_vllm.protocol.target import state_bytes
from starsd_vllm.protocol.tokens import pack
from starsd_vllm.protocol.vocabulary import Vocabulary

# If all unsent states exceed this, the sessions that hold the most lose their oldest.
MAX_UNSENT_BYTES = 256 << 20


class HeadClient(DraftClient):
    """In each step: `add_states`, `propose` and then `send_prompts`, if `wants_states`."""

    _sends_states = True

    def __init__(
        self,
        endpoint: str | Sequence[str] | None,
        tokenizer: Any,
        target: Target | None,
        num_in_lockstep: int = 1,
        spelling: Spelling = DraftClient._spelling,
        ending: Ending = DraftClient._ending,
        **options: Any,
    ) -> None:
        self._spelling, self._ending = spelling, ending
        self._target, self._num_in_lockstep = target, num_in_lockstep
        super().__init__(endpoint, tokenizer, **options)

    @property
    def wants_states(self) -> bool:
        return self._pool.wants_states

    def admit(self, tag: Hashable, tokens: Sequence[int], request: Admission) -> None:
        """Start a session. After a preemption, the tokens include the start of the answer."""
        self._begin(tag, pack(tokens), request)

    def resume(self, tag: Hashable, tokens: Sequence[int], began_at: float) -> None:
        """Start a session for what may be the rest of a request that began at that time."""
        num_cached = len(tokens) * self._options.share_prefixes
        request = Admission(num_cached, 0.0, Access.ALL, len(tokens), ending=self._ending)
        self.admit(tag, tokens, request._replace(began_at=began_at))

    def add_states(self, tag: Hashable, start: int, states: memoryview) -> None:
        """The raw states of committed tokens, from position `start` on."""
        session = self._sessions[tag]
        replica = self._pool.replica_of(session)
        if not session.remote or self._target is None or (replica and not replica.state_sender):
            return
        if session.unsent_states is None:
            session.unsent_states = UnsentStates(state_bytes(self._target))
        unsent = session.unsent_states
        assert len(states) % unsent.state_bytes == 0
        unsent.add(start, states)
        if replica and replica.link.limits:
            unsent.drop(len(unsent) - replica.link.limits.max_model_len)

    def send_prompts(self) -> None:
        with self._keeper:
            self._pool.poll(now := time.monotonic())
            for replica in self._pool.replicas:
                replica.send_chunk(now)
        all_unsent = [s.unsent_states for s in self._sessions.values() if s.unsent_states]
        if sum(len(unsent.data) for unsent in all_unsent) > MAX_UNSENT_BYTES:
            for unsent in all_unsent:
                share = MAX_UNSENT_BYTES // len(all_unsent) // unsent.state_bytes
                unsent.drop(len(unsent) - share)

    def _hello(self, vocabulary: Vocabulary) -> Hello:
        return replace(super()._hello(vocabulary), target=self._target)
