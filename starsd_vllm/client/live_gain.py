"""Measures the live gain, by replaying a sample of requests as if there were no service.

A target writes the same text whatever drafts it is given. So a request's real text shows how much
of any other draft would have been accepted, without running the target again. Each sampled request
has a `_Replay`, which drafts as the engine would alone, and is verified against that text.

The results are counts, which `protocol/counters.py` declares and turns into a gain. `compared_*`
are the sampled requests' real steps, and `alone_*` are their replays' steps. `aided_*` and
`unaided_*` say what part of all traffic the sample stands for.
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

# How many requests are replayed at once. Each costs about one more draft in a step. That is the
# engine's own time in the blocking step, but only the courier's in the mailbox step.
BLOCKING_SAMPLE = 4
MAILBOX_SAMPLE = 16
# The most tokens of the engine's own answers that the replays draft from.
MAX_OWN_TOKENS = 1 << 20

# Amounts to add to the fields of `Counters`, by name.
NamedCounts = Counter[str]


class Alone:
    """The drafter that the engine would have with no endpoint.

    If the engine has a scope, this drafter has an index of the engine's own answers only.
    """

    def __init__(self, options: ClientOptions, vocab_size: int, now: float) -> None:
        self.drafter = Drafter(vocab_size)
        self._reads_history = options.ngram
        capacity = min(options.memory_tokens, MAX_OWN_TOKENS)
        self.answers = AnswerIndex(capacity, Labels(now)) if options.scope else None

    def open(self, session: Session) -> int:
        """Give the drafter the session's history so far, and return its slot there."""
        tokens = bytes(session.history)
        return self.drafter.open(tokens, self._reads_history, self.answers, session.admission.owner)

    def update_answers(self, chunks: list[Chunk], horizon: float, is_erased: bool) -> None:
        """Index the engine's own new text, after dropping what the engine's log has dropped.

        `is_erased` says that the log has been reset. All earlier text then goes.
        """
        if self.answers:
            if is_erased:
                self.answers.clear(self.answers.capacity)
            self.answers.expire(horizon)
            self.answers.add(chunks)


class GainSampler:
    """Chooses the requests to replay, and returns the counts of their real and replayed steps.

    Whenever the sample is not full, the next request to begin joins it. So long requests are no
    likelier to be chosen than short ones. An engine with its own head has no `alone` and replays
    nothing, since its GPU judges the head's own tokens.
    """

    def __init__(self, sample_size: int, alone: Alone | None = None) -> None:
        self.alone = alone
        self._sample_size = sample_size
        self._replays: dict[Session, _Replay] = {}

    def begin(self, session: Session) -> None:
        is_full = len(self._replays) >= self._sample_size
        if self.alone and not is_full and _is_aided(session):
            self._replays[session] = _Replay(session, self.alone)

    def count_aided(self, new_tokens: Mapping[Session, bytes]) -> NamedCounts:
        """Count a step's drafts that the sample stands for, and the others with their tokens.

        Only the blocking step calls this. A courier does not see local requests, so its GPU counts.
        """
        stepped = [session for session, tokens in new_tokens.items() if tokens]
        unaided_bytes = [len(new_tokens[session]) for session in stepped if not _is_aided(session)]
        num_unaided = len(unaided_bytes)
        return NamedCounts(
            aided_drafts=len(stepped) - num_unaided,
            unaided_drafts=num_unaided,
            unaided_accepted_tokens=sum(unaided_bytes) // TOKEN_BYTES - num_unaided,
        )

    def follow(self, k: int) -> NamedCounts:
        """Count a step of the sampled requests. Call this once the step has its new drafts."""
        counts = NamedCounts()
        for replay in self._replays.values():
            replay.count_real_step(k, counts)
        _catch_up(self._replays.values(), counts, is_final=False)
        return counts

    def end(self, session: Session) -> NamedCounts:
        """Finish the session's replay, if it has one, and return its last counts."""
        counts = NamedCounts()
        if replay := self._replays.pop(session, None):
            replay.end(counts)
            replay.drafter.close(replay.slot)
        return counts


def _is_aided(session: Session) -> bool:
    """Whether the service can help this request, so that the sample stands for it."""
    return session.remote and not session.has_prediction


class _Replay:
    """One request as it would have run without the service.

    With other drafts, the request's steps would have begun at other tokens. So a replay takes steps
    of its own, a little behind the real history. On both sides, a draft is counted when it is made.
    """

    def __init__(self, session: Session, alone: Alone) -> None:
        self.drafter = alone.drafter
        self.slot = alone.open(session)
        self.num_bytes = len(session.history)  # how much of the real history it has committed
        self.k = 0  # of the last real step
        self.draft = b""  # the replay's own, which follows those bytes

        self._session = session
        self._history = session.history
        self._num_counted_bytes = len(session.history)  # as of the last real step
        self._real_draft = b""  # from the last real step
        # The tokens so far of a real step that adaptive verification has cut into several.
        self._num_cut = 0

    def count_real_step(self, k: int, counts: NamedCounts) -> None:
        """Count the real request's new tokens, and its new draft of up to k tokens."""
        num_new = (len(self._history) - self._num_counted_bytes) // TOKEN_BYTES
        if not num_new:
            return
        # If even the target's own last token is in the draft, only a part of that was verified.
        is_cut = self._real_draft.startswith(self._history[self._num_counted_bytes :])
        self._num_counted_bytes = len(self._history)
        self._real_draft = self._session.draft
        if k:
            counts["compared_drafts"] += 1
        if self.k and num_new <= self.k + 1:
            self._count_verified(num_new, is_cut, counts)
            if not k:
                _catch_up([self], counts, is_final=True)
                counts["alone_drafts"] -= 1  # The replay's last draft is never verified.
            self.k = k
        else:
            # These tokens verified no draft, and may be any number. The replay just takes them.
            self.k = k
            _commit({self: self._history[self.num_bytes :]})
            if k:
                counts["alone_drafts"] += 1

    def _count_verified(self, num_new: int, is_cut: bool, counts: NamedCounts) -> None:
        """Count a real step's tokens as if its draft had been verified whole, as a replay's is."""
        num_steps, rest = divmod(self._num_cut + num_new, self.k + 1)
        if rest and not is_cut:
            num_steps += 1
        self._num_cut = rest if is_cut else 0
        counts["compared_drafts"] += num_steps - 1  # One was counted when the draft was made.
        counts["compared_accepted_tokens"] += num_new - num_steps

    def end(self, counts: NamedCounts) -> None:
        _catch_up([self], counts, is_final=True)
        if self._num_cut:  # The answer's end cut this step, so no later step will count it.
            counts["compared_drafts"] += 1
            counts["compared_accepted_tokens"] -= 1

    def verify(self, is_final: bool) -> bytearray:
        """The tokens that the replay's next step commits: the accepted ones, and one more.

        The result is empty until the real text reaches that far. With `is_final`, the step takes
        whatever text there is.
        """
        ahead = self._history[self.num_bytes : self.num_bytes + len(self.draft) + TOKEN_BYTES]
        size = (num_common(self.draft, ahead) + 1) * TOKEN_BYTES
        if size > len(ahead) and not is_final:
            return bytearray()
        return ahead[:size]


def _catch_up(replays: Collection[_Replay], counts: NamedCounts, is_final: bool) -> None:
    """Step the replays as one batch, for as long as the real text shows where each step ends."""
    while True:
        steps = {each: tokens for each in replays if each.k and (tokens := each.verify(is_final))}
        if not steps:
            return
        num_tokens = sum(map(len, steps.values())) // TOKEN_BYTES
        counts["alone_drafts"] += len(steps)
        counts["alone_accepted_tokens"] += num_tokens - len(steps)
        _commit(steps)
        replays = steps


def _commit(steps: dict[_Replay, bytearray]) -> None:
    """Append these tokens to each replay, and make its next draft."""
    drafter = next(iter(steps)).drafter
    slots = [replay.slot for replay in steps]
    drafter.append(slots, [*steps.values()])
    drafts = drafter.draft(slots, max(replay.k for replay in steps))
    for (replay, tokens), (draft, _, _) in zip(steps.items(), drafts, strict=True):
        replay.num_bytes += len(tokens)
        replay.draft = draft[: replay.k * TOKEN_BYTES]
