"""The target's hidden states on their way to a head."""

from __future__ import annotations

from collections.abc import Iterable

from starsd_vllm.client.session import Session, UnsentStates
from starsd_vllm.protocol.messages import MAX_DRAFT_LEN, MAX_STATES_BYTES, States, Step
from starsd_vllm.protocol.tokens import TOKEN_BYTES

# What a step's own message may carry of prompts, so that a short one has its draft at once.
INLINE_BYTES = 256 << 10
MIN_CHUNK_BYTES, MAX_CHUNK_BYTES = 64 << 10, 4 << 20
# ZeroMQ would queue far more messages than there is memory for.
MAX_IN_FLIGHT = 8


class StateSender:
    """A step's states go with that step. A prompt's go after it, one chunk at a time.

    A chunk is as large as the link carries while the target verifies, so it delays no draft.
    """

    def __init__(self) -> None:
        self.acknowledged = 0
        self._serial = self._chunk_serial = 0
        self._chunk_bytes = 8 * MIN_CHUNK_BYTES
        self._parts: list[bytes] = []
        self._num_bytes = 0  # in those
        self._inline_bytes = INLINE_BYTES

    def add_step(self, session: Session, step: Step) -> bool:
        """Return whether the replica will then have all of the session's states."""
        if not (unsent := session.unsent_states):
            return True
        if self._serial - self.acknowledged >= MAX_IN_FLIGHT:
            return False
        if self._num_bytes + len(unsent.data) > MAX_STATES_BYTES:
            return False
        if len(unsent) > MAX_DRAFT_LEN + 1:
            if len(unsent.data) > self._inline_bytes:
                return False
            self._inline_bytes -= len(unsent.data)
        self._add(session, unsent, len(unsent), step)
        return True

    def add_chunk(self, sessions: Iterable[Session], step: Step) -> None:
        behind = [(session, session.unsent_states) for session in sessions if session.unsent_states]
        if not behind:
            return
        if self.acknowledged < self._chunk_serial:
            self._chunk_bytes = max(self._chunk_bytes // 2, MIN_CHUNK_BYTES)
            return
        room = self._chunk_bytes
        for session, unsent in behind:
            room -= self._add(session, unsent, max(1, room // unsent.state_bytes), step)
            if room < unsent.state_bytes:
                self._chunk_bytes = min(2 * self._chunk_bytes, MAX_CHUNK_BYTES)
                break
        self._chunk_serial = self._serial + bool(step.states)

    def seal(self, step: Step) -> list[bytes]:
        """Number the message, and return the frames that follow it."""
        parts, self._parts, self._inline_bytes = self._parts, [], INLINE_BYTES
        self._num_bytes = 0
        self._serial += bool(parts)
        step.serial = self._serial
        return parts

    def _add(self, session: Session, unsent: UnsentStates, limit: int, step: Step) -> int:
        """Each state travels with the token that came after it. Return the bytes added."""
        first = unsent.start + 1
        count = min(limit, len(unsent), session.num_tokens - first)
        if count <= 0:
            return 0
        tokens = session.history[first * TOKEN_BYTES : (first + count) * TOKEN_BYTES]
        step.states.append(States(session.number, unsent.start, bytes(tokens)))
        self._parts.append(bytes(memoryview(unsent.data)[: count * unsent.state_bytes]))
        self._num_bytes += len(self._parts[-1])
        unsent.drop(count)
        return count * unsent.state_bytes
