"""The live gain: how a sample of requests would have run without the service.

A target says the same text whatever it is given to verify, so that text judges any other draft.
"""

from __future__ import annotations

import abc
from collections import Counter, deque
from collections.abc import Collection, Sequence
from typing import cast

from starsd_vllm.client.options import ClientOptions
from starsd_vllm.client.session import Session
from starsd_vllm.drafting.host import Answers, Drafter
from starsd_vllm.drafting.index import Labels
from starsd_vllm.protocol.chunks import Chunk
from starsd_vllm.protocol.tokens import TOKEN_BYTES, num_common, unpack

# The requests that are followed at once. Each costs about one more draft in a step,
# which is the engine's time in the blocking step, and only the courier's with the mailbox.
BLOCKING_SAMPLE, MAILBOX_SAMPLE = 4, 16
# Of the engine's own answers, which it would draft from alone.
MAX_OWN_TOKENS = 1 << 20
# The mailbox has 14 bits for each of a head's tokens, and 0 stands for none.
NUM_HEAD_CODES = (1 << 14) - 1

Counts = Counter[str]


def head_code(token: int) -> int:
    return token % NUM_HEAD_CODES + 1


class Alone:
    """The drafter that the engine would have with no endpoint."""

    def __init__(self, options: ClientOptions, vocab_size: int, now: float) -> None:
        self.drafter, self._reads_history = Drafter(vocab_size), options.ngram
        capacity = min(options.memory_tokens, MAX_OWN_TOKENS)
        self.answers = Answers(capacity, Labels(now)) if options.scope else None

    def open(self, session: Session) -> int:
        tokens = bytes(session.history.data)
        return self.drafter.open(tokens, self._reads_history, self.answers, session.owner)

    def follow(self, chunks: list[Chunk], horizon: float, is_erased: bool) -> None:
        """The chunks are the engine's own."""
        if self.answers:
            if is_erased:
                self.answers.clear(self.answers.capacity)
            self.answers.expire(horizon)
            self.answers.add(chunks)


class Comparison:
    """It takes the next request whenever it has room, so long ones are no likelier than short."""

    def __init__(self, sample_size: int, alone: Alone | None = None) -> None:
        """Without `alone`, the engine would be alone with its head."""
        self.alone, self._sample_size = alone, sample_size
        self._followers: dict[Session, _Follower] = {}

    def begin(self, session: Session) -> None:
        if session.remote and len(self._followers) < self._sample_size:
            self._followers[session] = (
                _DrafterAlone(session, self.alone) if self.alone else _HeadAlone(session)
            )

    def follow(self, k: int) -> Counts:
        """After each step, once it has its drafts."""
        counts = Counts()
        for follower in self._followers.values():
            follower.follow(k, counts)
        if self.alone:
            copies = cast(Collection[_DrafterAlone], self._followers.values())
            _DrafterAlone.catch_up(copies, counts, is_final=False)
        return counts

    def end(self, session: Session) -> Counts:
        counts = Counts()
        if follower := self._followers.pop(session, None):
            follower.end(counts)
        return counts


class _Follower(abc.ABC):
    def __init__(self, session: Session) -> None:
        self._session, self._data = session, session.history.data
        self._seen = len(self._data)

    def follow(self, k: int, counts: Counts) -> None:
        if num_new := (len(self._data) - self._seen) // TOKEN_BYTES:
            self._seen = len(self._data)
            self._step(num_new, k, counts)

    @abc.abstractmethod
    def _step(self, num_new: int, k: int, counts: Counts) -> None: ...

    @abc.abstractmethod
    def end(self, counts: Counts) -> None: ...


class _DrafterAlone(_Follower):
    """Alone, its steps would have begun at other tokens. So a copy of it takes steps of its own."""

    def __init__(self, session: Session, alone: Alone) -> None:
        super().__init__(session)
        self._drafter, self._slot = alone.drafter, alone.open(session)
        self._k, self._draft, self._num_bytes = 0, b"", len(self._data)  # of the copy's history

    @staticmethod
    def catch_up(copies: Collection[_DrafterAlone], counts: Counts, is_final: bool) -> None:
        """They take their steps together, as far as the text shows where each ends."""
        while steps := {c: said for c in copies if c._k and (said := c._verify(is_final))}:
            counts["alone_drafts"] += len(steps)
            counts["alone_accepted_tokens"] += sum(map(len, steps.values())) // TOKEN_BYTES - len(
                steps
            )
            _DrafterAlone._commit(steps)
            copies = steps

    def _step(self, num_new: int, k: int, counts: Counts) -> None:
        counts["compared_drafts"] += k > 0
        if self._k and num_new <= self._k + 1:
            counts["compared_accepted_tokens"] += num_new - 1
            if not k:
                self.catch_up([self], counts, is_final=True)
                counts["alone_drafts"] -= 1  # its last one is never verified
            self._k = k
        else:  # these tokens verified no draft, and may be any number
            self._k = k
            self._commit({self: self._data[self._num_bytes :]})
            counts["alone_drafts"] += k > 0

    def end(self, counts: Counts) -> None:
        self.catch_up([self], counts, is_final=True)
        self._drafter.close(self._slot)

    def _verify(self, is_final: bool) -> bytearray:
        """What the copy's step commits, if that is known."""
        ahead = self._data[self._num_bytes : self._num_bytes + len(self._draft) + TOKEN_BYTES]
        size = (num_common(self._draft, ahead) + 1) * TOKEN_BYTES
        return ahead[: size if is_final or size <= len(ahead) else 0]

    @staticmethod
    def _commit(steps: dict[_DrafterAlone, bytearray]) -> None:
        drafter, slots = next(iter(steps))._drafter, [copy._slot for copy in steps]
        drafter.append(slots, [*steps.values()])
        drafts = drafter.draft(slots, max(copy._k for copy in steps))
        for (copy, tokens), (draft, _, _) in zip(steps.items(), drafts, strict=True):
            copy._num_bytes += len(tokens)
            copy._draft = draft[: copy._k * TOKEN_BYTES]


class _HeadAlone(_Follower):
    """A head drafts only where the real steps begin, so it is judged there."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._unjudged: deque[tuple[int, Sequence[int]]] = deque()  # each draft's first byte
        self._was_compared = False

    def _step(self, num_new: int, k: int, counts: Counts) -> None:
        if self._was_compared:
            counts["compared_drafts"] += 1
            counts["compared_accepted_tokens"] += num_new - 1
        self._judge(counts, is_final=False)
        draft, self._session.head_draft = self._session.head_draft[:k], ()
        self._was_compared = len(draft) > 0 and draft[0] > 0
        if self._was_compared:
            self._unjudged.append((self._seen, draft))

    def end(self, counts: Counts) -> None:
        self._judge(counts, is_final=True)

    def _judge(self, counts: Counts, is_final: bool) -> None:
        while self._unjudged:
            start, draft = self._unjudged[0]
            said = unpack(self._data[start : start + (len(draft) + 1) * TOKEN_BYTES])
            if not said or (len(said) <= len(draft) and not is_final):
                return
            agrees = [
                head_code(token) == code for token, code in zip(said[:-1], draft, strict=False)
            ]
            counts["alone_accepted_tokens"] += [*agrees, False].index(False)
            counts["alone_drafts"] += 1
            self._unjudged.popleft()
