"""Sends the target's hidden states to an EAGLE head that runs in the service.

Such a head needs the hidden state of every token that it reads, and states are far larger than
tokens. A `HeadClient` adds each committed token's state to its `StateOutbox`. Each replica that
serves a head has a `StateSender` as its `Replica.attachments`, which takes states from the outbox
as messages leave. A decode step's few states go with that step's message. A long prompt's states
follow between steps, in chunks, so that they do not hold up the other requests' drafts.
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

# A step's own message may carry this much of prompts' states, so a short prompt drafts at once.
INLINE_BYTES = 256 << 10
# The bounds on a chunk of prompts' states.
MIN_CHUNK_BYTES = 64 << 10
MAX_CHUNK_BYTES = 4 << 20
# No step gets states while this many messages with states are unacknowledged. ZeroMQ alone would
# queue far more of them than there is memory for.
MAX_IN_FLIGHT = 8
# If all unsent states exceed this, the sessions that hold the most lose their oldest.
MAX_UNSENT_BYTES = 256 << 20


def wants_states(replicas: Iterable[Replica]) -> bool:
    """Whether any replica that is up serves a head."""
    return any(r.link.is_up and r.welcome and r.welcome.wants_states for r in replicas)


class UnsentStates:
    """One session's unsent states, for consecutive positions from `start` on."""

    def __init__(self, state_bytes: int) -> None:
        self.state_bytes = state_bytes  # the size of one position's state
        self.start = 0
        self.data = bytearray()

    def __len__(self) -> int:
        return len(self.data) // self.state_bytes

    def add(self, start: int, data: memoryview) -> None:
        """Append states from position `start` on. After a gap, the earlier states are dropped."""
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
    """All of an engine's unsent states. A session's states are freed along with the session."""

    def __init__(self, state_bytes: int) -> None:
        self._state_bytes = state_bytes
        self._unsent: WeakKeyDictionary[Session, UnsentStates] = WeakKeyDictionary()

    def sender_for(self, welcome: Welcome) -> StateSender | None:
        return StateSender(self._unsent) if welcome.wants_states else None

    def add(
        self, session: Session, replica: Replica | None, start: int, states: memoryview
    ) -> None:
        """Queue raw states from position `start` on. `replica` is the session's, if it has one."""
        if not session.remote or (replica and not replica.attachments):
            return
        assert len(states) % self._state_bytes == 0
        if session not in self._unsent:
            self._unsent[session] = UnsentStates(self._state_bytes)
        unsent = self._unsent[session]
        unsent.add(start, states)
        if replica and replica.link.limits:  # The head has no use for states before its window.
            unsent.drop(len(unsent) - replica.link.limits.max_model_len)

    def send_prompts(self, replicas: Iterable[Replica], now: float) -> None:
        """After a step, send each replica a chunk of the states that did not go with it."""
        for replica in replicas:
            if isinstance(replica.attachments, StateSender) and replica.link.limits:
                self._send_chunk(replica, replica.attachments, now)
        self._drop_excess()

    def _drop_excess(self) -> None:
        all_unsent = [unsent for unsent in self._unsent.values() if unsent]
        if sum(len(unsent.data) for unsent in all_unsent) > MAX_UNSENT_BYTES:
            share = MAX_UNSENT_BYTES // len(all_unsent) // self._state_bytes
            for unsent in all_unsent:
                unsent.drop(len(unsent) - share)

    def _send_chunk(self, replica: Replica, sender: StateSender, now: float) -> None:
        # States are of no use without their history, which a step with k=0 has not sent.
        outdated = [s for s in self._behind_at(replica) if s.num_sent_bytes < len(s.history)]
        if outdated:
            replica.send(Step(), outdated, awaited=(), now=now)
        if sender.add_chunk(self._behind_at(replica)):
            replica.report(now)

    def _behind_at(self, replica: Replica) -> list[Session]:
        """The sessions that are open at this replica and have unsent states."""
        return [
            session
            for session, unsent in self._unsent.items()
            if unsent and session.number and session.replica_label == replica.link.label
        ]


class StateSender:
    """Attaches states to one replica's messages. It implements `Attachments`.

    A chunk of prompts' states should be as large as the link carries while the target verifies, so
    that it delays no draft. The size doubles after each full chunk, and halves whenever the last
    chunk has not been acknowledged by the time that the next is due.
    """

    def __init__(self, unsent: Mapping[Session, UnsentStates]) -> None:
        self._unsent = unsent
        # Messages with states are numbered. These are the serials of the last one that the replica
        # has received, the last one sent, and the one with the last chunk.
        self.acknowledged = 0
        self._serial = 0
        self._chunk_serial = 0
        self._chunk_bytes = 8 * MIN_CHUNK_BYTES
        # For the next message: its records, and a frame of states for each.
        self._records: list[States] = []
        self._frames: list[bytes] = []
        self._num_bytes = 0  # in those frames
        self._inline_bytes_left = INLINE_BYTES

    def add(self, session: Session) -> bool:
        """Attach all of the session's unsent states to the next step. Return False if they wait."""
        unsent = self._unsent.get(session)
        if not unsent:
            return True
        if self._serial - self.acknowledged >= MAX_IN_FLIGHT:
            return False
        if self._num_bytes + len(unsent.data) > MAX_STATES_BYTES:
            return False
        if len(unsent) > MAX_DRAFT_LEN + 1:  # more than a decode step commits, so like a prompt
            if len(unsent.data) > self._inline_bytes_left:
                return False
            self._inline_bytes_left -= len(unsent.data)
        self._attach(session, len(unsent))
        return True

    def add_chunk(self, sessions: list[Session]) -> bool:
        """Attach one chunk of these sessions' states. Return whether there is anything to send."""
        if not sessions:
            return False
        if self.acknowledged < self._chunk_serial:
            self._chunk_bytes = max(self._chunk_bytes // 2, MIN_CHUNK_BYTES)
            return False
        bytes_left = self._chunk_bytes
        for session in sessions:
            state_bytes = self._unsent[session].state_bytes
            bytes_left -= self._attach(session, max(1, bytes_left // state_bytes))
            if bytes_left < state_bytes:
                self._chunk_bytes = min(2 * self._chunk_bytes, MAX_CHUNK_BYTES)
                break
        self._chunk_serial = self._serial + 1 if self._frames else self._serial
        return bool(self._frames)

    def seal(self, step: Step) -> list[bytes]:
        frames = self._frames
        if frames:
            self._serial += 1
        step.serial = self._serial
        step.states = self._records
        self._records = []
        self._frames = []
        self._num_bytes = 0
        self._inline_bytes_left = INLINE_BYTES
        return frames

    def _attach(self, session: Session, max_states: int) -> int:
        """Move the session's oldest unsent states to the next message. Return their size in bytes.

        Each state travels with the token that came after it, so it waits until that is committed.
        """
        unsent = self._unsent[session]
        first = unsent.start + 1  # the position of the first of those tokens
        count = min(max_states, len(unsent), session.num_tokens - first)
        if count <= 0:
            return 0
        num_bytes = count * unsent.state_bytes
        tokens = session.history[first * TOKEN_BYTES : (first + count) * TOKEN_BYTES]
        self._records.append(States(session.number, unsent.start, bytes(tokens)))
        self._frames.append(bytes(memoryview(unsent.data)[:num_bytes]))
        self._num_bytes += num_bytes
        unsent.drop(count)
        return num_bytes


class HeadClient(EngineClient):
    """The client of an engine that can send its target's hidden states to the service.

    While `wants_states` is true, each step calls `add_states`, `propose` and then `send_prompts`.
    """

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
        """Queue the raw states of a session's committed tokens, from position `start` on."""
        session = self._sessions[tag]
        self._outbox.add(session, self._pool.replica_of(session), start, states)

    def send_prompts(self) -> None:
        """Send each replica the next chunk of the states that did not go with the last step."""
        with self._idle_poller:
            now = time.monotonic()
            self._pool.poll(now)
            self._outbox.send_prompts(self._pool.replicas, now)

    def _hello(self, vocabulary: Vocabulary) -> Hello:
        return replace(super()._hello(vocabulary), target=self._target)
