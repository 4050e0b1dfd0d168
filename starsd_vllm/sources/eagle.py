"""An EAGLE head as a source. It reads each of the target's hidden states with the next token."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from starsd_vllm.models import interface
from starsd_vllm.models.batch import PAGE_SIZE, Batch, Ints, pages_for
from starsd_vllm.protocol import target as targets
from starsd_vllm.protocol.codec import ProtocolError
from starsd_vllm.protocol.messages import Hello, Open, Refusal, States, Target
from starsd_vllm.protocol.tokens import TOKEN_BYTES
from starsd_vllm.protocol.vocabulary import Vocabulary
from starsd_vllm.sources.interface import Counts, Quote, Wanted
from starsd_vllm.sources.ledger import Ledger, Slots
from starsd_vllm.sources.options import SourceOptions
from starsd_vllm.sources.paged import sessions
from starsd_vllm.sources.paged.source import PagedSource
from starsd_vllm.sources.paged.state import NONE

# If all sessions' unread states would exceed this, the one that adds more keeps only its newest.
MAX_UNREAD_BYTES = 1 << 30


@dataclass(slots=True)
class _States:
    dtype: str
    size: int  # of one, in bytes
    end: int = 0  # the position after that of the newest
    newest: bytes = b""
    unread: bytearray = field(default_factory=bytearray)  # for the window's last tokens
    # The head's own last output, which stands in for the state before a drafted token.
    feedback: Any = None


class EagleSource(PagedSource):
    """It has windows of its own: a token for each state that has arrived, with gaps closed up."""

    wants_states = True
    overlaps = False

    def __init__(
        self,
        head: interface.DraftHead,
        vocabulary: Vocabulary,
        target: Target,
        options: SourceOptions,
    ) -> None:
        super().__init__(head.profile, vocabulary, options)
        self.num_unread_bytes = 0
        self._head, self._target = head, target
        self._states: dict[int, _States] = {}

    def start(self, ledger: Ledger) -> None:
        own = Ledger.empty(self.max_len)
        super().start(ledger._replace(tokens=own.tokens, windows=own.windows))
        self.state.common["needs_states"] = True
        self._histories, self._lengths = ledger.windows, own.windows["length"]

    def refusal(self, hello: Hello) -> Refusal | None:
        return super().refusal(hello) or targets.check(hello.target, self._target)

    def open(self, slot: int, opening: Open, target: Target | None) -> int:
        assert target is not None
        self._states[slot] = _States(target.dtype, targets.state_bytes(target))
        self.state.windows[slot] = (0, 0, 0)
        self._begin(slot, opening.history_len, 0, opening.temperature)
        return max(0, min(opening.history_len - opening.num_cached, self.max_len))

    def close(self, slot: int) -> None:
        super().close(slot)
        if states := self._states.pop(slot, None):
            self.num_unread_bytes -= len(states.unread)

    def commit(self, slots: Slots, counts: Counts) -> None:
        """Even accepted tokens are read again, when they come with the target's true states."""

    def slide(self, slot: int) -> None:
        """There is nothing to do, since a head's own windows slide as they fill."""

    def add_states(self, slot: int, record: States, states: bytes) -> None:
        own = self._states[slot]
        count, odd = divmod(len(record.tokens), TOKEN_BYTES)
        if odd or len(states) != count * own.size:
            raise ProtocolError("a frame of states must have one for each of its tokens")
        if (known := max(0, own.end - record.start)) >= count:
            return
        own.end, own.newest = record.start + count, states[-own.size :]
        old_length, num_unread = int(self._lengths[slot]), len(own.unread) // own.size
        if self.num_unread_bytes + len(states) > MAX_UNREAD_BYTES:
            self._discard(own, num_unread)
            old_length, known = old_length - num_unread, count - 1
        self._keep(own, states[known * own.size :])
        self.state.sessions["k"][slot] = 0
        self._restart(slot, old_length, np.frombuffer(record.tokens, "<u4")[known:], room=1)

    def quote(self, slots: Slots, wanted: Wanted) -> Quote:
        """A draft can start only from the state of the history's last token but one."""
        for slot in slots[self._lengths[slots] + wanted.k > self.max_len].tolist():
            self._restart(slot, int(self._lengths[slot]), (), room=wanted.k)
        quote, histories = super().quote(slots, wanted), self._histories[slots]
        ends = np.array([self._states[slot].end for slot in slots.tolist()])
        is_current = (ends > 0) & (ends + 1 == histories["length"] + histories["num_skipped"])
        quote.num_drafted[~is_current] = -1
        return quote

    def launch(self, now: float) -> float:
        try:
            return super().launch(now)
        finally:
            while (slot := sessions.next_evicted(self.state)) != NONE:
                self._start_anew(slot)

    def _run(self, batch: Batch, slots: Ints, tails: Counts) -> interface.Pass:
        owners, inputs = [self._states[slot] for slot in slots.tolist()], []
        for own, count in zip(owners, np.diff(batch.span_starts).tolist(), strict=True):
            states = interface.HiddenStates(own.unread[: count * own.size], own.dtype)
            inputs.append(states if states.data else own.feedback)
            self._discard(own, count)
        candidates, outputs = self._head.run(batch, inputs)
        for own, output in zip(owners, outputs, strict=False):
            own.feedback = output
        return candidates

    def _start_anew(self, slot: int) -> None:
        """What its pages held is gone for good, but for the newest state: a draft needs that."""
        own, length = self._states[slot], self._lengths[slot]
        if not own.unread:
            self._keep(own, own.newest)
        unread = self.state.tokens[slot, length - len(own.unread) // own.size : length].copy()
        self._restart(slot, 0, unread, room=1)

    def _restart(self, slot: int, old_length: int, new_tokens: Any, room: int) -> None:
        """Put new tokens after the first `old_length`, and forget the oldest that do not fit."""
        own, tokens = self._states[slot], self.state.tokens[slot]
        length = old_length + len(new_tokens)
        num_pages = max(0, pages_for(length + room - self.max_len))
        if num_pages:
            length -= num_pages * PAGE_SIZE
            tokens[:length] = np.append(tokens[:old_length], new_tokens)[-length:]
            self._discard(own, len(own.unread) // own.size - length)
        else:
            tokens[old_length:length] = new_tokens
        if not own.unread:  # a draft has been withdrawn, so its first token needs the state again
            self._keep(own, own.newest)
            old_length -= 1
        self.state.windows[slot] = (length, own.end - length, 0)
        sessions.restart(self.state, slot, old_length, num_pages)

    def _keep(self, own: _States, states: bytes) -> None:
        own.unread += states
        self.num_unread_bytes += len(states)

    def _discard(self, own: _States, count: int) -> None:
        """The oldest unread states."""
        size = min(max(count, 0) * own.size, len(own.unread))
        del own.unread[:size]
        self.num_unread_bytes -= size
