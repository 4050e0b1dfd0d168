"""The target's hidden states on their way to an EAGLE head that runs in the service.

The engine adds each committed token's state to its `StateOutbox`. Each replica that serves a head
has a `StateSender` as its `attachments`, which takes states from there as messages leave.

The client of an engine that can send its target's hidden states to a head in the service.
"""

from __future__ import annotations

import time
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from starsd_vllm.client.draft_client import EngineClient
from starsd_vllm.client.replica import Replica
from starsd_vllm.client.session import Session
from starsd_vllm.protocol.messages import (
    MAX_DRAFT_LEN,
    MAX_STATES_BYTES,
    Hello,
    States,
    Step,
    Target,
    Welcome,
)
from starsd_vllm.protocol.target import state_bytes
from starsd_vllm.protocol.tokens import TOKEN_BYTES
from starsd_vllm.protocol.vocabulary import Vocabulary

# What a step's own message may carry of prompts, so that a short one has its draft at once.
INLINE_BYTES = 256 << 10
MIN_CHUNK_BYTES = 64 << 10
MAX_CHUNK_BYTES = 4 << 20
# ZeroMQ would queue far more messages than there is memory for.
MAX_IN_FLIGHT = 8
# If all unsent states exceed this, the sessions that hold the most lose their oldest.
MAX_UNSENT_BYTES = 256 << 20


def wants_states(replicas: Iterable[Replica]) -> bool:
    """Whether one that is up serves a head."""
    return any(r.link.is_up and r.welcome and r.welcome.wants_states for r in replicas)


class UnsentStates:
    """A session's unsent states, for consecutive positions from `start` on."""

    def __init__(self, state_bytes: int) -> None:
        self.state_bytes = state_bytes
        self.start = 0
        self.data = bytearray()

    def __len__(self) -> int:
        return len(self.data) // self.state_bytes

    def add(self, start: int, data: memoryview) -> None:
        if start != self.start + len(self):
            self.start = start
            self.data = bytearray()
        self.data += data

    def drop(self, count: int) -> None:
        """Discard this many of the oldest states."""
        if count > 0:
            self.start += count
            del self.data[: count * self.state_bytes]


class StateOutbox:
    """All of an engine's unsent states. Those of a session go when the session does."""

    def __init__(self, state_bytes: int) -> None:
        self._state_bytes = state_bytes
        self._unsent: WeakKeyDictionary[Session, UnsentStates] = WeakKeyDictionary()

    def sender_for(self, welcome: Welcome) -> StateSender | None:
        return StateSender(self._unsent) if welcome.wants_states else None

    def add(
        self, session: Session, replica: Replica | None, start: int, states: memoryview
    ) -> None:
        """The raw states from position `start` on. `replica` has the session, if any does."""
        if not session.remote or (replica and not replica.attachments):
            return
        assert len(states) % self._state_bytes == 0
        if session not in self._unsent:
            self._unsent[session] = UnsentStates(self._state_bytes)
        unsent = self._unsent[session]
        unsent.add(start, states)
        if replica and replica.link.limits:
            unsent.drop(len(unsent) - replica.link.limits.max_model_len)

    def send_prompts(self, replicas: Iterable[Replica], now: float) -> None:
        """After a step, send each replica a chunk of the states that did not go with it."""
        for replica in replicas:
            if isinstance(replica.attachments, StateSender) and replica.link.limits:
                self._send_chunk(replica, replica.attachments, now)
        all_unsent = [unsent for unsent in self._unsent.values() if unsent]
        if sum(len(unsent.data) for unsent in all_unsent) > MAX_UNSENT_BYTES:
            share = MAX_UNSENT_BYTES // len(all_unsent) // self._state_bytes
            for unsent in all_unsent:
                unsent.drop(len(unsent) - share)

    def _send_chunk(self, replica: Replica, sender: StateSender, now: float) -> None:
        # A step with k=0 sends nothing, and states are of no use without their history.
        untold = [s for s in self._behind_at(replica) if s.num_sent_bytes < len(s.history)]
        if untold:
            replica.send(Step(), untold, (), now)
        if sender.add_chunk(self._behind_at(replica)):
            replica.report(now)

    def _behind_at(self, replica: Replica) -> list[Session]:
        """The sessions that are open there and have unsent states."""
        return [
            session
            for session, unsent in self._unsent.items()
            if unsent and session.number and session.placed_at == replica.link.label
        ]


class StateSender:
    """A step's states go with that step. A prompt's go after it, one chunk at a time.

    A chunk is as large as the link carries while the target verifies, so it delays no draft.
    """

    def __init__(self, unsent: Mapping[Session, UnsentStates]) -> None:
        self.acknowledged = 0
        self._unsent = unsent
        self._serial = 0
        self._chunk_serial = 0
        self._chunk_bytes = 8 * MIN_CHUNK_BYTES
        # For the next message: its records, and a frame for each.
        self._records: list[States] = []
        self._parts: list[bytes] = []
        self._num_bytes = 0  # in those
        self._inline_bytes = INLINE_BYTES

    def add(self, session: Session) -> bool:
        """Return whether the replica will then have all of the session's states."""
        if not (unsent := self._unsent.get(session)):
            return True
        if self._serial - self.acknowledged >= MAX_IN_FLIGHT:
            return False
        if self._num_bytes + len(unsent.data) > MAX_STATES_BYTES:
            return False
        if len(unsent) > MAX_DRAFT_LEN + 1:
            if len(unsent.data) > self._inline_bytes:
                return False
            self._inline_bytes -= len(unsent.data)
        self._take(session, len(unsent))
        return True

    def add_chunk(self, sessions: list[Session]) -> bool:
        """Return whether that gives the next message any states."""
        if not sessions:
            return False
        if self.acknowledged < self._chunk_serial:
            self._chunk_bytes = max(self._chunk_bytes // 2, MIN_CHUNK_BYTES)
            return False
        room = self._chunk_bytes
        for session in sessions:
            state_bytes = self._unsent[session].state_bytes
            room -= self._take(session, max(1, room // state_bytes))
            if room < state_bytes:
                self._chunk_bytes = min(2 * self._chunk_bytes, MAX_CHUNK_BYTES)
                break
        self._chunk_serial = self._serial + bool(self._parts)
        return bool(self._parts)

    def seal(self, step: Step) -> list[bytes]:
        parts = self._parts
        self._serial += bool(parts)
        step.serial = self._serial
        step.states = self._records
        self._records = []
        self._parts = []
        self._num_bytes = 0
        self._inline_bytes = INLINE_BYTES
        return parts

    def _take(self, session: Session, limit: int) -> int:
        """Each state travels with the token that came after it. Return the bytes taken."""
        unsent = self._unsent[session]
        first = unsent.start + 1
        count = min(limit, len(unsent), session.num_tokens - first)
        if count <= 0:
            return 0
        tokens = session.history[first * TOKEN_BYTES : (first + count) * TOKEN_BYTES]
        self._records.append(States(session.number, unsent.start, bytes(tokens)))
        self._parts.append(bytes(memoryview(unsent.data)[: count * unsent.state_bytes]))
        self._num_bytes += len(self._parts[-1])
        unsent.drop(count)
        return count * unsent.state_bytes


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
        with self._idle_poller:
            now = time.monotonic()
            self._pool.poll(now)
            self._outbox.send_prompts(self._pool.replicas, now)

    def _hello(self, vocabulary: Vocabulary) -> Hello:
        return replace(super()._hello(vocabulary), target=self._target)
