"""An EAGLE head as a source. It reads each of the target's hidden states with the next token."""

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
from starsd_vllm.sources.interface import Counts, Quote, SessionArrays, Slots, Verifying, Wanted
from starsd_vllm.sources.options import SourceOptions
from starsd_vllm.sources.trees import sessions
from starsd_vllm.sources.trees.source import TreeSource

# If all sessions' unread states would exceed this, the one that adds more keeps only its newest.
MAX_UNREAD_BYTES = 1 << 30
# A window slides by this part of its length at a time, since each slide moves all its cells.
STRIDES_PER_WINDOW = 8


@dataclass(slots=True)
class _States:
    dtype: str = ""
    size: int = 1  # of one, in bytes
    end: int = 0  # the position after that of the newest
    offset: int = 0  # the position of the window's first token
    newest: bytes = b""
    unread: bytearray = field(default_factory=bytearray)  # for the window's last tokens
    # The head's own last output, which stands in for the state before a drafted token.
    feedback: Any = None


class EagleSource(TreeSource):
    """It has windows of its own: a token for each state that has arrived, with gaps closed up.

    A state is read once and then discarded. So a window that slides cannot be read again, and the
    head moves its cells instead. They keep their positions.
    """

    overlaps = False

    def __init__(
        self, head: DraftHead, vocabulary: Vocabulary, target: Target, options: SourceOptions
    ) -> None:
        super().__init__(head.profile, vocabulary, options)
        self.state_reader = self
        self.num_unread_bytes = 0
        self._head = head
        self._target = target
        self._states: dict[int, _States] = {}

    def start(self, session_arrays: SessionArrays) -> None:
        own = SessionArrays.empty(self.num_slots, self.max_len)
        super().start(session_arrays._replace(tokens=own.tokens, windows=own.windows))
        self.state.common["reads_all_prompts"] = True  # Unread states take the host's memory.
        self._histories = session_arrays.windows
        self._lengths = own.windows["length"]

    def refusal(self, hello: Hello) -> Refusal | None:
        return super().refusal(hello) or targets.check(hello.target, self._target)

    def open(self, slot: int, opening: Open, num_reusable: int) -> int:
        self._states[slot] = _States()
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
        """Even accepted tokens are read again, when they come with the target's true states."""

    def slide(self, slot: int) -> int:
        """There is nothing to do, since a head's own windows slide as they fill."""
        return 0

    def add_states(self, slot: int, record: States, states: bytes, target: Target) -> None:
        own = self._states[slot]
        own.dtype = target.dtype
        own.size = targets.state_bytes(target)
        count, odd = divmod(len(record.tokens), TOKEN_BYTES)
        if odd or len(states) != count * own.size:
            raise ProtocolError("a frame of states must have one for each of its tokens")
        num_known = max(0, own.end - record.start)
        if num_known >= count:
            return
        own.end = record.start + count
        own.newest = states[-own.size :]
        old_length = int(self._lengths[slot])
        if self.num_unread_bytes + len(states) > MAX_UNREAD_BYTES:
            num_unread = len(own.unread) // own.size
            self._discard(own, num_unread)
            old_length -= num_unread
            num_known = count - 1
        self._keep(own, states[num_known * own.size :])
        self._restart(slot, old_length, np.frombuffer(record.tokens, "<u4")[num_known:], room=1)

    def quote(self, slots: Slots, wanted: Wanted) -> Quote:
        """A draft can start only from the state of the history's last token but one."""
        for slot in slots[self._lengths[slots] + wanted.k > self.max_len].tolist():
            self._restart(slot, int(self._lengths[slot]), (), room=wanted.k)
        quote = super().quote(slots, wanted)
        histories = self._histories[slots]
        ends = np.array([self._states[slot].end for slot in slots.tolist()])
        is_current = (ends > 0) & (ends + 1 == histories["length"] + histories["num_skipped"])
        quote.num_drafted[~is_current] = -1
        return quote

    def ask(self, slots: Slots, wanted: Wanted, verifying: Verifying) -> None:
        """A draft starts from the target's newest state, so only an awaited one is of any use."""
        is_awaited = self.state.statuses["awaited"][slots]
        for rows, k in ((is_awaited, wanted.k), (~is_awaited, 0)):
            part = Verifying(verifying.tokens, verifying.starts[rows], verifying.lengths[rows])
            super().ask(slots[rows], wanted._replace(k=k), part)

    def _run(self, batch: Batch, tails: Counts) -> Pass:
        owners = [self._states[slot] for slot in batch.slots.tolist()]
        lengths = np.diff(batch.span_starts)
        inputs = []
        for own, count in zip(owners, lengths.tolist(), strict=True):
            states = HiddenStates(own.unread[: count * own.size], own.dtype)
            inputs.append(states if states.data else own.feedback)
            self._discard(own, count)
        offsets = np.array([own.offset for own in owners], np.int32)
        batch.positions = batch.indices + offsets.repeat(lengths)
        candidates, outputs = self._head.run(batch, inputs)
        for span, output in zip(batch.logit_spans.tolist(), outputs, strict=True):
            owners[span].feedback = output
        return candidates

    def _restart(self, slot: int, old_length: int, new_tokens: Any, room: int) -> None:
        """Put new tokens after the first `old_length`, and forget the oldest that do not fit."""
        own = self._states[slot]
        tokens = self.state.tokens[slot]
        length = old_length + len(new_tokens)
        num_valid = min(int(self.state.sessions["num_computed"][slot]), old_length)
        num_dropped = max(0, length + room - self.max_len)
        num_dropped += -num_dropped % (self.max_len // STRIDES_PER_WINDOW)
        if num_dropped:
            length -= num_dropped
            tokens[:length] = np.append(tokens[:old_length], new_tokens)[-length:]
            self._discard(own, len(own.unread) // own.size - length)
            num_valid = max(0, num_valid - num_dropped)
            if num_valid:
                self._head.drop_oldest(slot, num_dropped, num_valid)
            own.offset += num_dropped
        else:
            tokens[old_length:length] = new_tokens
        if not own.unread:  # a draft has been withdrawn, so its first token needs the state again
            self._keep(own, own.newest)
            num_valid = min(num_valid, length - 1)
        self._lengths[slot] = length
        sessions.restart(self.state, slot, num_valid)

    def _keep(self, own: _States, states: bytes) -> None:
        own.unread += states
        self.num_unread_bytes += len(states)

    def _discard(self, own: _States, count: int) -> None:
        """The oldest unread states."""
        size = min(max(count, 0) * own.size, len(own.unread))
        del own.unread[:size]
        self.num_unread_bytes -= size
