"""The drafts of a fleet of engines that share a scope. They all have the same log."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from starsd_vllm.client.access import Access, admitted
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.client.session import Session
from starsd_vllm.drafting.host import AnswerIndex, Drafter
from starsd_vllm.drafting.index import Labels
from starsd_vllm.protocol.chunks import Chunk
from starsd_vllm.protocol.tokens import pack, pack_each, unpack_each

# A step's tokens are drafted from this many steps later, even on their own engine.
LAG_STEPS = 2
_FRACTIONS = [byte / 255 for byte in range(256)]


class Engines:
    def __init__(self, vocab_size: int, *, has_scope: bool = True) -> None:
        self.drafter = Drafter(vocab_size)
        self._answers = None
        if has_scope:  # with a fixed key, so that a replay can be repeated
            self._answers = AnswerIndex(ClientOptions().memory_tokens, Labels(0, b"replay"))
        self._sessions: dict[int, Session] = {}
        self.on_the_way = deque[list[Chunk]]([] for _ in range(LAG_STEPS))

    def open(self, tag: int, prompt: Sequence[int], /, **options: Any) -> None:
        request = admitted(len(prompt), **options)
        tokens = pack(prompt)
        session = self._sessions[tag] = Session(bytearray(tokens), request)
        answers = self._answers if Access.READS_ANSWERS in request.access else None
        session.slot = self.drafter.open(tokens, True, answers, request.owner)

    def propose(self, new_tokens: Mapping[int, list[int]], k: int, /) -> dict[int, list[int]]:
        sessions = [self._sessions[tag] for tag in new_tokens]
        packed = pack_each(new_tokens.values())
        slots = [session.slot for session in sessions]
        self.drafter.append(slots, packed)
        if self._answers:
            self._answers.add(self.on_the_way.popleft())
            chunks = list[Chunk]()
            self.on_the_way.append(chunks)
            for session, tokens in zip(sessions, packed, strict=True):
                if Access.WRITES in session.admission.access:
                    session.history += tokens
                    chunks += session.take_chunks()
        for session, drafted in zip(sessions, self.drafter.draft(slots, k), strict=True):
            session.draft, session.confidences, _ = drafted
        return dict(zip(new_tokens, unpack_each([s.draft for s in sessions]), strict=True))

    def confidences(self, tag: int, /) -> list[float]:
        return [_FRACTIONS[byte] for byte in self._sessions[tag].confidences]

    def release(self, tag: int, /) -> None:
        self.drafter.close(self._sessions.pop(tag).slot)
