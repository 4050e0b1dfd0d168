"""The live gain: how a sample of requests would have run without the service.

A target says the same text whatever it is given to verify, so that text judges any other draft.
"""

from __future__ import annotations

import abc
from collections import Counter, deque
from collections.abc import Sequence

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
        self._drafter, self._slots = alone.drafter, [alone.open(session)]
        self._k, self._draft, self._num_bytes = 0, b"", len(self._data)  # of the copy's history

    def _step(self, num_new: int, k: int, counts: Counts) -> None:
        if self._k and num_new <= self._k + 1:
            counts["compared_accepted_tokens"] += num_new - 1
            self._catch_up(counts, is_final=not k)
            counts["alone_drafts"] -= not k  # its last one is never verified
        else:  # these tokens verified no draft, and may be any number
            self._commit(self._data[self._num_bytes :], k)
            counts["alone_drafts"] += k > 0
        counts["compared_drafts"] += k > 0
        self._k = k

    def end(self, counts: Counts) -> None:
        if self._k:
            self._catch_up(counts, is_final=True)
        self._drafter.close(*self._slots)

    def _catch_up(self, counts: Counts, is_final: bool) -> None:
        while ahead := self._data[self._num_bytes :][: len(self._draft) + TOKEN_BYTES]:
            num_accepted = num_common(self._draft, ahead)
            if num_accepted * TOKEN_BYTES == len(ahead):  # the text does not show its end yet
                if not is_final:
                    return
                num_accepted -= 1
            self._commit(ahead[: (num_accepted + 1) * TOKEN_BYTES], self._k)
            counts["alone_accepted_tokens"] += num_accepted
            counts["alone_drafts"] += 1

    def _commit(self, tokens: bytearray, k: int) -> None:
        self._num_bytes += len(tokens)
        self._drafter.append(self._slots, [tokens])
        [(self._draft, _, _)] = self._drafter.draft(self._slots, k)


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
