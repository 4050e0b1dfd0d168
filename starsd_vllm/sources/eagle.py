"""The source for an EAGLE head, which drafts from the target's hidden states.

A head reads each of the target's states together with the token that followed it. To draft further,
it reads its own last output instead of a state. So it can start a draft only once the engine has
sent the newest state, and it cannot look ahead.

States may arrive later than their tokens, and some never do, such as those of a prefix that the
engine had cached. So the head does not read the service's windows. It has windows of its own, with
one token for each state that has arrived, and with any gaps closed up.

States are large, so each is discarded once it has been read. A window that slides therefore cannot
be read again, and the head moves its cells instead. They keep their positions.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from starsd_vllm.models.batch import Batch
from starsd_vllm.models.interface import DraftHead, HiddenStates, Pass
from starsd_vllm.protocol import target as targets
from starsd_vllm.protocol.codec import ProtocolError
from starsd_vllm.protocol.messages import Hello, Open, Refusal, States, Target
from starsd_vllm.protocol.tokens import TOKEN_BYTES
from starsd_vllm.protocol.vocabulary import Vocabulary
from starsd_vllm.sources.interface import (
    Counts,
    RemainingTokens,
    SessionArrays,
    Slots,
    Verifying,
    Wanted,
)
from starsd_vllm.sources.options import SourceOptions
from starsd_vllm.sources.trees import sessions
from starsd_vllm.sources.trees.source import TreeSource

# If a frame would take all sessions' unread states past this, its session keeps only the newest.
MAX_UNREAD_BYTES = 1 << 30
# A window slides by 1 / STRIDES_PER_WINDOW of its length at a time, since a slide moves every cell.
STRIDES_PER_WINDOW = 8


@dataclass(slots=True)
class _SessionStates:
    """What the source holds of one session's hidden states."""

    dtype: str = ""
    state_bytes: int = 1  # the size of one state
    end: int = 0  # the position in the history that follows the newest state's
    first_position: int = 0  # the position that the head gives the window's first token
    newest: bytes = b""  # the newest state, which stays after it has been read
    unread: bytearray = field(default_factory=bytearray)  # the states of the window's last tokens
    # The head's own last output, which stands in for the state before a drafted token.
    feedback: Any = None

    @property
    def num_unread(self) -> int:
        return len(self.unread) // self.state_bytes


class EagleSource(TreeSource):
    """A `Source` that runs an EAGLE head. It is its own `StateReader`."""

    overlaps = False

    def __init__(
        self, head: DraftHead, vocabulary: Vocabulary, target: Target, options: SourceOptions
    ) -> None:
        super().__init__(head.profile, vocabulary, options)
        self.state_reader = self
        self.num_unread_bytes = 0  # of all sessions together
        self._head = head
        self._target = target
        self._states: dict[int, _SessionStates] = {}  # by slot

    def start(self, session_arrays: SessionArrays) -> None:
        """Share the service's statuses and shares, but use windows of our own."""
        own = SessionArrays.empty(self.num_slots, self.max_len)
        super().start(session_arrays._replace(tokens=own.tokens, windows=own.windows))
        # Unread states take the host's memory, so no prompt is left unread for its low value.
        self.state.common["reads_all_prompts"] = True
        self._histories = session_arrays.windows
        self._lengths = own.windows["length"]

    def refusal(self, hello: Hello) -> Refusal | None:
        return super().refusal(hello) or targets.check(hello.target, self._target)

    def open(self, slot: int, opening: Open, num_reusable: int) -> int:
        """Begin with an empty window. Return how many of the prompt's states are to come."""
        self._states[slot] = _SessionStates()
        self._lengths[slot] = 0
        # A head is poorly calibrated, and no gain from the noise has been measured for one.
        self._begin(slot, 0, opening.temperature, seed=None)
        num_coming = max(0, min(opening.history_len - opening.num_cached, self.max_len))
        self.state.sessions["prompt_len"][slot] = num_coming
        return num_coming

    def close(self, slot: int) -> None:
        super().close(slot)
        if states := self._states.pop(slot, None):
            self.num_unread_bytes -= len(states.unread)

    def commit(self, slots: Slots, counts: Counts) -> None:
        """Do nothing. Even accepted tokens are read again, once their true states have come."""

    def slide(self, slot: int) -> int:
        """Do nothing, since the head's own windows slide as they fill."""
        return 0

    def add_states(self, slot: int, record: States, states: bytes, target: Target) -> None:
        """Add a frame's new states to those that are unread, and their tokens to the window."""
        session = self._states[slot]
        session.dtype = target.dtype
        session.state_bytes = targets.state_bytes(target)
        count, odd_bytes = divmod(len(record.tokens), TOKEN_BYTES)
        if odd_bytes or len(states) != count * session.state_bytes:
            raise ProtocolError("a frame of states must have one for each of its tokens")
        num_skipped = max(0, session.end - record.start)  # The frame may repeat earlier states.
        if num_skipped >= count:
            return
        session.end = record.start + count
        session.newest = states[-session.state_bytes :]
        old_length = int(self._lengths[slot])
        if self.num_unread_bytes + len(states) > MAX_UNREAD_BYTES:
            old_length -= session.num_unread
            self._drop_unread(session, session.num_unread)
            num_skipped = count - 1
        self._add_unread(session, states[num_skipped * session.state_bytes :])
        new_tokens = np.frombuffer(record.tokens, "<u4")[num_skipped:]
        self._extend_window(slot, old_length, new_tokens, headroom=1)

    def remaining_tokens(self, slots: Slots, wanted: Wanted) -> RemainingTokens:
        """What each draft still needs. This first slides the windows that have no space for one.

        A draft can start only from the state of the history's last token but one. A session that
        lacks that state can have no draft.
        """
        for slot in slots[self._lengths[slots] + wanted.k > self.max_len].tolist():
            self._extend_window(slot, int(self._lengths[slot]), new_tokens=(), headroom=wanted.k)
        remaining = super().remaining_tokens(slots, wanted)
        histories = self._histories[slots]
        history_lens = histories["length"] + histories["num_skipped"]
        ends = np.array([self._states[slot].end for slot in slots.tolist()])
        has_newest_state = (ends > 0) & (ends + 1 == history_lens)
        remaining.num_to_draft[~has_newest_state] = -1
        return remaining

    def ask(self, slots: Slots, wanted: Wanted, verifying: Verifying) -> None:
        """Queue drafts for the awaited sessions. The others only read their states.

        A draft starts from the target's newest state, so only an awaited one is of any use.
        """
        is_awaited = self.state.statuses["awaited"][slots]
        for rows, k in ((is_awaited, wanted.k), (~is_awaited, 0)):
            part = Verifying(verifying.tokens, verifying.starts[rows], verifying.lengths[rows])
            super().ask(slots[rows], wanted._replace(k=k), part)

    def _run(self, batch: Batch, tails: Counts) -> Pass:
        """Run the head. Each span reads its session's unread states, or else the last output."""
        span_sessions = [self._states[slot] for slot in batch.slots.tolist()]
        span_lens = np.diff(batch.span_starts)
        inputs = []
        for session, count in zip(span_sessions, span_lens.tolist(), strict=True):
            states = HiddenStates(session.unread[: count * session.state_bytes], session.dtype)
            inputs.append(states if states.data else session.feedback)
            self._drop_unread(session, count)
        first_positions = np.array([each.first_position for each in span_sessions], np.int32)
        batch.positions = batch.indices + first_positions.repeat(span_lens)
        candidates, outputs = self._head.run(batch, inputs)
        for span, output in zip(batch.logit_spans.tolist(), outputs, strict=True):
            span_sessions[span].feedback = output
        return candidates

    def _extend_window(self, slot: int, old_length: int, new_tokens: Any, headroom: int) -> None:
        """Put new tokens after the window's first `old_length`, and withdraw the session's guess.

        The window slides if it would not have space for `headroom` more tokens.
        """
        session = self._states[slot]
        tokens = self.state.tokens[slot]
        length = old_length + len(new_tokens)
        # How many of the slot's first cells still hold the window's tokens.
        num_valid = min(int(self.state.sessions["num_computed"][slot]), old_length)
        num_dropped = max(0, length + headroom - self.max_len)
        stride = self.max_len // STRIDES_PER_WINDOW
        num_dropped += -num_dropped % stride  # This rounds up to whole strides.
        if num_dropped:
            length -= num_dropped
            tokens[:length] = np.append(tokens[:old_length], new_tokens)[-length:]
            self._drop_unread(session, session.num_unread - length)
            num_valid = max(0, num_valid - num_dropped)
            if num_valid:
                self._head.drop_oldest(slot, num_dropped, num_valid)
            session.first_position += num_dropped
        else:
            tokens[old_length:length] = new_tokens
        if not session.unread:
            # The withdrawn guess has used up the newest state, which the next guess needs too.
            self._add_unread(session, session.newest)
            num_valid = min(num_valid, length - 1)
        self._lengths[slot] = length
        sessions.restart(self.state, slot, num_valid)

    def _add_unread(self, session: _SessionStates, states: bytes) -> None:
        session.unread += states
        self.num_unread_bytes += len(states)

    def _drop_unread(self, session: _SessionStates, count: int) -> None:
        """Discard up to `count` of the session's oldest unread states."""
        size = min(max(count, 0) * session.state_bytes, len(session.unread))
        del session.unread[:size]
        self.num_unread_bytes -= size
