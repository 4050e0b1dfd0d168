"""An engine's step: look for drafts, wait if that pays, and fill what is still missing."""

from __future__ import annotations

from collections.abc import Callable

from starsd_vllm.client.options import ClientOptions
from starsd_vllm.client.pacing import Pacing
from starsd_vllm.client.replica import Replica
from starsd_vllm.client.session import Session
from starsd_vllm.protocol.guesses import confidence_byte, is_complete, num_confident
from starsd_vllm.protocol.messages import MAX_DRAFT_LEN, Counters, Step
from starsd_vllm.protocol.tokens import TOKEN_BYTES

_LONG_MATCH_CONFIDENCE = bytes([confidence_byte(0.85)])
_SHORT_MATCH_CONFIDENCE = bytes([confidence_byte(0.25)])
# A wait looks at the connection's health at least this often.
_MAX_POLL_S = 0.25


class Stepper:
    """It has no socket or clock of its own, so tests can run it against a service in memory."""

    def __init__(self, options: ClientOptions, replica: Replica, clock: Callable[[], float]):
        self.counters = Counters()
        self.replica = replica
        self._options = options
        self._clock = clock
        self._pacing = Pacing(options)
        self._last_step_end = 0.0
        self._num_welcomes = 0
        self._k = 1
        self._min_confidence = 0.0

    def step(self, new_tokens: dict[Session, bytes], k: int) -> None:
        """Commit each session's new tokens, and set its `draft` to at most k more."""
        now = self._clock()
        self._commit(new_tokens, now)
        self.replica.begin_step()
        self.replica.poll(now)
        if self._num_welcomes != self.replica.num_welcomes:
            self._num_welcomes = self.replica.num_welcomes
            self._pacing.reset()
        if k:
            self._k = min(k, self.replica.max_draft_len)
            self._min_confidence = self._pacing.min_confidence(self.replica.pass_s)
            self._draft(list(new_tokens), min(k, MAX_DRAFT_LEN), now)
        self._last_step_end = self._clock()

    def _commit(self, new_tokens: dict[Session, bytes], now: float) -> None:
        accepted, drafts = [0, 0], [0, 0]  # of fallbacks, and of complete drafts
        for session, tokens in new_tokens.items():
            session.history.data += tokens
            if tokens:
                drafts[session.complete] += 1
                # The last new token is the target's own.
                if session.draft.startswith(tokens[:-TOKEN_BYTES]):
                    accepted[session.complete] += len(tokens) // TOKEN_BYTES - 1
            session.draft = session.confidences = b""
            session.complete = False
        self._pacing.fallback.observe(accepted[False], drafts[False])
        self._pacing.complete.observe(accepted[True], drafts[True])
        self.counters.accepted_tokens += sum(accepted)
        if self._last_step_end and any(drafts):
            self._pacing.observe_step(now - self._last_step_end)

    def _draft(self, sessions: list[Session], k: int, now: float) -> None:
        missing = []
        for session in sessions:
            if self._options.ngram and (match := session.history.long_match(k)):
                session.draft, session.complete = match, True
                session.confidences = _LONG_MATCH_CONFIDENCE * k
            elif not self._take_guess(session):
                missing.append(session)
        remote = [session for session in sessions if session.remote]
        wanted = {session for session in missing if session.remote}
        counters, link = self.counters, self.replica.link
        counters.hits += len(sessions) - len(missing)
        if wanted and (link.limits or link.expects_welcome):
            budget_s = self._pacing.budget_s(
                len(sessions),
                len(wanted),
                responsive=link.responsive,
                overloaded=self.replica.overloaded,
            )
            if budget_s > 0:
                remote = self._wait(remote, wanted, now + budget_s)
        for session in missing:
            counters.misses += session.remote and not session.complete
            if self._options.ngram and not (session.draft or session.complete):
                session.draft = session.history.short_match(k)
                session.confidences = _SHORT_MATCH_CONFIDENCE * (len(session.draft) // TOKEN_BYTES)
        counters.steps += 1
        counters.drafts += len(sessions)
        counters.draft_tokens += sum([len(session.draft) for session in sessions]) // TOKEN_BYTES
        self._send({s: s.draft for s in remote}, self._pacing.step_s, self._clock())

    def _take_guess(self, session: Session) -> bool:
        """Set the session's draft from its table, and say whether that draft is complete."""
        tokens, confidences = session.guess(self._k)
        session.complete = is_complete(confidences, self._k, self._min_confidence)
        if self._min_confidence and self._options.min_confidence != "auto":
            count = num_confident(confidences, self._min_confidence)
            tokens, confidences = tokens[: count * TOKEN_BYTES], confidences[:count]
        session.draft, session.confidences = tokens, confidences
        return session.complete

    def _wait(
        self, sessions: list[Session], wanted: set[Session], deadline: float
    ) -> list[Session]:
        """Ask for the wanted drafts. Return the sessions whose drafts the service has not heard."""
        replica, link = self.replica, self.replica.link
        started = now = self._clock()
        waiting, unsent = set(wanted), sessions
        while waiting and now < deadline and (link.limits or link.expects_welcome):
            if link.limits and unsent:
                drafts = {s: None if s in waiting else s.draft for s in unsent}
                waiting -= set(unsent).difference(self._send(drafts, deadline - now, now))
                unsent, link.responsive = [], link.responsive and not waiting
                continue
            link.transport.wait(min(deadline - now, _MAX_POLL_S))
            now, num_welcomes = self._clock(), replica.num_welcomes
            answered, declined = replica.poll(now)
            waiting -= {s for s in answered if s in waiting and self._take_guess(s)}
            waiting.difference_update(declined)
            deadline = min(deadline, now + self._pacing.patience_s(len(waiting)))
            # A service that has lost a session, or all of them, gets it again within the wait.
            greeted = num_welcomes != replica.num_welcomes
            unsent = [s for s in (sessions if greeted else waiting) if greeted or not s.number]
        num_completed = sum(session.complete for session in wanted)
        if num_completed or now > started:
            self._pacing.observe_wait(now - started, num_completed, timed_out=bool(waiting))
            self.counters.wait_seconds += now - started
        untold = wanted.union(unsent)
        return [session for session in sessions if session in untold]

    def _send(self, drafts: dict[Session, bytes | None], due_s: float, now: float) -> list[Session]:
        step = Step(
            k=self._k, min_confidence=self._min_confidence, due_s=due_s, counters=self.counters
        )
        return self.replica.send(step, drafts, now)
