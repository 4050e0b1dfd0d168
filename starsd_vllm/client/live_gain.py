"""The live gain: how a sample of requests would have run without the service.

A target says the same text whatever it is given to verify, so that text judges any other draft.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping

from starsd_vllm.client.options import ClientOptions
from starsd_vllm.client.session import Session
from starsd_vllm.drafting.host import AnswerIndex, Drafter
from starsd_vllm.drafting.index import Labels
from starsd_vllm.protocol.chunks import Chunk
from starsd_vllm.protocol.tokens import TOKEN_BYTES, num_common

# The requests that are followed at once. Each costs about one more draft in a step,
# which is the engine's time in the blocking step, and only the courier's with the mailbox.
BLOCKING_SAMPLE = 4
MAILBOX_SAMPLE = 16
# The most that is kept of the engine's own answers, which it would draft from alone.
MAX_OWN_TOKENS = 1 << 20

NamedCounts = Counter[str]


class Alone:
    """The drafter that the engine would have with no endpoint."""

    def __init__(self, options: ClientOptions, vocab_size: int, now: float) -> None:
        self.drafter = Drafter(vocab_size)
        self._reads_history = options.ngram
        capacity = min(options.memory_tokens, MAX_OWN_TOKENS)
        self.answers = AnswerIndex(capacity, Labels(now)) if options.scope else None

    def open(self, session: Session) -> int:
        tokens = bytes(session.history)
        return self.drafter.open(tokens, self._reads_history, self.answers, session.admission.owner)

    def follow(self, chunks: list[Chunk], horizon: float, is_erased: bool) -> None:
        """Remember the engine's own new text, as it would with a scope and no service."""
        if self.answers:
            if is_erased:
                self.answers.clear(self.answers.capacity)
            self.answers.expire(horizon)
            self.answers.add(chunks)


class GainSampler:
    """It takes the next request whenever it has room, so long ones are no likelier than short.

    Beside a head there is nothing to follow, since the device judges the head's own tokens.
    """

    def __init__(self, sample_size: int, alone: Alone | None = None) -> None:
        self.alone = alone
        self._sample_size = sample_size
        self._copies: dict[Session, _Copy] = {}

    def begin(self, session: Session) -> None:
        has_room = len(self._copies) < self._sample_size
        if self.alone and has_room and _is_aided(session):
            self._copies[session] = _Copy(session, self.alone)

    def weigh(self, new_tokens: Mapping[Session, bytes]) -> NamedCounts:
        """Count the part of a step that the sample stands for, and the rest.

        A courier does not see the requests that stay in the engine, so its device counts these.
        """
        stepped = [session for session, tokens in new_tokens.items() if tokens]
        unaided = [len(new_tokens[session]) for session in stepped if not _is_aided(session)]
        return NamedCounts(
            aided_drafts=len(stepped) - len(unaided),
            unaided_drafts=len(unaided),
            unaided_accepted_tokens=sum(unaided) // TOKEN_BYTES - len(unaided),
        )

    def follow(self, k: int) -> NamedCounts:
        """Count a step's outcome for the sample. Call it once the step has its new drafts."""
        counts = NamedCounts()
        for copy in self._copies.values():
            copy.follow(k, counts)
        _catch_up(self._copies.values(), counts, is_final=False)
        return counts

    def end(self, session: Session) -> NamedCounts:
        counts = NamedCounts()
        if copy := self._copies.pop(session, None):
            copy.end(counts)
            copy.drafter.close(copy.slot)
        return counts


def _is_aided(session: Session) -> bool:
    return session.remote and not session.has_prediction


class _Copy:
    """Alone, a request's steps would have begun at other tokens. So this takes steps of its own."""

    def __init__(self, session: Session, alone: Alone) -> None:
        self.drafter = alone.drafter
        self.slot = alone.open(session)
        self._session = session
        self._data = session.history
        # The real draft, and the tokens of a step that adaptive verification has cut into several.
        self._real_draft = b""
        self._num_cut = 0
        self.num_bytes = self._seen = len(self._data)  # of its own history, and of the real one
        self.k = 0
        self.draft = b""

    def follow(self, k: int, counts: NamedCounts) -> None:
        if not (num_new := (len(self._data) - self._seen) // TOKEN_BYTES):
            return
        is_cut = self._real_draft.startswith(self._data[self._seen :])
        self._seen = len(self._data)
        self._real_draft = self._session.draft
        counts["compared_drafts"] += k > 0
        if self.k and num_new <= self.k + 1:
            # The copy's drafts are verified whole, so the real ones count as if they were too.
            num_steps, rest = divmod(self._num_cut + num_new, self.k + 1)
            num_steps = num_steps + bool(rest and not is_cut)
            self._num_cut = rest * is_cut
            counts["compared_drafts"] += num_steps - 1
            counts["compared_accepted_tokens"] += num_new - num_steps
            if not k:
                _catch_up([self], counts, is_final=True)
                counts["alone_drafts"] -= 1  # its last one is never verified
            self.k = k
        else:  # these tokens verified no draft, and may be any number
            self.k = k
            _commit({self: self._data[self.num_bytes :]})
            counts["alone_drafts"] += k > 0

    def end(self, counts: NamedCounts) -> None:
        _catch_up([self], counts, is_final=True)
        if self._num_cut:  # by the answer's end, so no later step will count this one
            counts["compared_drafts"] += 1
            counts["compared_accepted_tokens"] -= 1

    def verify(self, is_final: bool) -> bytearray:
        """The tokens that its step would commit, or none until the real text reaches that far."""
        ahead = self._data[self.num_bytes : self.num_bytes + len(self.draft) + TOKEN_BYTES]
        size = (num_common(self.draft, ahead) + 1) * TOKEN_BYTES
        return ahead[: size if is_final or size <= len(ahead) else 0]


def _catch_up(copies: Collection[_Copy], counts: NamedCounts, is_final: bool) -> None:
    """They take their steps together, as far as the text shows where each ends."""
    while steps := {c: said for c in copies if c.k and (said := c.verify(is_final))}:
        num_tokens = sum(map(len, steps.values())) // TOKEN_BYTES
        counts["alone_drafts"] += len(steps)
        counts["alone_accepted_tokens"] += num_tokens - len(steps)
        _commit(steps)
        copies = steps


def _commit(steps: dict[_Copy, bytearray]) -> None:
    drafter = next(iter(steps)).drafter
    slots = [copy.slot for copy in steps]
    drafter.append(slots, [*steps.values()])
    drafts = drafter.draft(slots, max(copy.k for copy in steps))
    for (copy, tokens), (draft, _, _) in zip(steps.items(), drafts, strict=True):
        copy.num_bytes += len(tokens)
        copy.draft = draft[: copy.k * TOKEN_BYTES]
