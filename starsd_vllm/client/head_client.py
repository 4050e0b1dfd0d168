"""The client of an engine that can send its target's hidden states to a head in the service."""

from __future__ import annotations

import time
from collections.abc import Hashable, Sequence
from typing import Any

from msgspec.structs import replace

from starsd_vllm.client.engine_client import EngineClient
from starsd_vllm.client.states import StateOutbox, wants_states
from starsd_vllm.protocol.messages import Hello, Target
from starsd_vllm.protocol.target import state_bytes
from starsd_vllm.protocol.vocabulary import Vocabulary


class HeadClient(EngineClient):
    """In each step: `add_states`, `propose` and then `send_prompts`, if `wants_states`."""

    def __init__(
        self,
        endpoint: str | Sequence[str] | None,
        tokenizer: Any,
        target: Target | None,
        **options: Any,
    ) -> None:
        """With no `target`, the engine has no states, and a service with a head refuses it."""
        self._target = target
        self._outbox = StateOutbox(state_bytes(target) if target else 0)
        self._attachments_for = self._outbox.sender_for
        super().__init__(endpoint, tokenizer, **options)

    @property
    def wants_states(self) -> bool:
        return self._target is not None and wants_states(self._pool.replicas)

    def add_states(self, tag: Hashable, start: int, states: memoryview) -> None:
        """The raw states of committed tokens, from position `start` on."""
        session = self._sessions[tag]
        self._outbox.add(session, self._pool.replica_of(session), start, states)

    def send_prompts(self) -> None:
        with self._keeper:
            now = time.monotonic()
            self._pool.poll(now)
            self._outbox.send_prompts(self._pool.replicas, now)

    def _hello(self, vocabulary: Vocabulary) -> Hello:
        return replace(super()._hello(vocabulary), target=self._target)
