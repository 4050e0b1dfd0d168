"""An engine's step: look for drafts, wait if that pays, and fill what is still missing."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from starsd_vllm.client.options import ClientOptions
from starsd_vllm.client.pacing import Pacing
from starsd_vllm.client.pool import Pool
from starsd_vllm.client.replica import Replica
from starsd_vllm.client.session import Session
from starsd_vllm.client.stats import StatsLog
from starsd_vllm.client.wait import Wait
from starsd_vllm.protocol.guesses import confidence_byte, is_complete, num_confident
from starsd_vllm.protocol.messages import MAX_DRAFT_LEN, Counters, Step
from starsd_vllm.protocol.tokens import TOKEN_BYTES

_LONG_MATCH_CONFIDENCE = bytes([confidence_byte(0.85)])
_SHORT_MATCH_CONFIDENCE = bytes([confidence_byte(0.25)])
# A wait looks at the connection's health at least this often.
_MAX_POLL_S = 0.25


class _Share(NamedTuple):
    """One replica's part in a step."""

    replica: Replica | None
    sessions: list[Session]
    missing: list[Session]  # those with no whole draft at hand


class Stepper:
    """It has no socket or clock of its own, so tests can run it against services in memory."""

    def __init__(self, options: ClientOptions, pool: Pool, clock: Callable[[], float]) -> None:
        self.counters = Counters()
        self.pool = pool
        self._options = options
        self._clock = clock
        self._pacing = Pacing(options)
        self._stats = StatsLog()
        self._last_step_end = 0.0
        self._num_welcomes = 0
        self._k = 1
        self._min_confidence = 0.0

    def step(self, new_tokens: dict[Session, bytes], k: int) -> None:
        """Commit each session's new tokens, and set its `draft` to at most k more."""
        now, pool = self._clock(), self.pool
        self._commit(new_tokens, now)
        pool.poll(now)
        num_welcomes, pass_s, self._k = 0, 0.0, min(k, MAX_DRAFT_LEN)
        for replica in pool.replicas:
            replica.begin_step()
            num_welcomes += replica.num_welcomes
            pass_s, self._k = max(pass_s, replica.pass_s), min(self._k, replica.max_draft_len)
        if self._num_welcomes != num_welcomes:
            self._num_welcomes = num_welcomes
            self._pacing.reset()
        if k:
            self._min_confidence = self._pacing.min_confidence(pass_s)
            self._draft(new_tokens, min(k, MAX_DRAFT_LEN), now)
        now = self._last_step_end = self._clock()
        pool.keep_in_touch(now)
        self._stats.note(self.counters, pool.replicas, now)

    def _commit(self, new_tokens: dict[Session, bytes], now: float) -> None:
        accepted, drafts = [0, 0], [0, 0]  # of fallbacks, and of complete drafts
        for session, tokens in new_tokens.items():
            session.history.data += tokens
            if tokens:
                drafts[session.complete] += 1
                # The last new token is the target's own.
                if session.draft.startswith(tokens[:-TOKEN_BYTES]):
                    count = len(tokens) // TOKEN_BYTES - 1
                    accepted[session.complete] += count
                    if session.replica is not None:
                        session.replica.counters.accepted_tokens += count
            session.draft = session.confidences = b""
            session.complete = False
        self._pacing.fallback.observe(accepted[False], drafts[False])
        self._pacing.complete.observe(accepted[True], drafts[True])
        self.counters.accepted_tokens += sum(accepted)
        if self._last_step_end and any(drafts):
            self._pacing.observe_step(now - self._last_step_end)

    def _draft(self, sessions: Iterable[Session], k: int, now: float) -> None:
        shares = {
            replica: _Share(replica, group, [s for s in group if not self._take_at_hand(s, k)])
            for replica, group in self.pool.assign(sessions, now).items()
        }
        waits, budget_s = self._choose_waits(list(shares.values()))
        waiting = [shares.pop(wait.replica) for wait in waits]
        for share in shares.values():  # their look-ahead begins at once
            self._finish(share, share.sessions, k, 0.0)
        if waits:
            waited_s = self._wait(waits, now + budget_s)
            self.counters.wait_seconds += waited_s
            for share, wait in zip(waiting, waits, strict=True):
                self._finish(share, wait.untold(), k, waited_s)
        self.counters.steps += 1

    def _take_at_hand(self, session: Session, k: int) -> bool:
        if self._options.ngram and (match := session.history.long_match(k)):
            session.draft, session.complete = match, True
            session.confidences = _LONG_MATCH_CONFIDENCE * k
            return True
        return self._take_guess(session)

    def _take_guess(self, session: Session) -> bool:
        """Set the session's draft from its table, and say whether that draft is complete."""
        tokens, confidences = session.guess(self._k)
        session.complete = is_complete(confidences, self._k, self._min_confidence)
        if self._min_confidence and self._options.min_confidence != "auto":
            count = num_confident(confidences, self._min_confidence)
            tokens, confidences = tokens[: count * TOKEN_BYTES], confidences[:count]
        session.draft, session.confidences = tokens, confidences
        return session.complete

    def _choose_waits(self, shares: list[_Share]) -> tuple[list[Wait], float]:
        """The replicas to wait for, and for how long."""
        waits = [
            Wait(r, all_, missing) for r, all_, missing in shares if missing and r and r.link.is_up
        ]
        if not waits:
            return [], 0.0
        # One silent or overloaded replica must not spoil the wait for the others.
        responsive = [wait for wait in waits if wait.replica.link.responsive]
        waits = responsive or waits
        willing = [wait for wait in waits if not wait.replica.overloaded]
        if willing and self._options.timeout_ms == "auto":
            waits = willing
        budget_s = self._pacing.budget_s(
            sum(len(share.sessions) for share in shares),
            sum(len(wait.wanted) for wait in waits),
            responsive=bool(responsive),
            overloaded=not willing,
        )
        return waits if budget_s > 0 else [], budget_s

    def _wait(self, waits: list[Wait], deadline: float) -> float:
        """Wait once, for all replicas together. Return how long that took."""
        started = now = self._clock()
        while now < deadline and (going := [wait for wait in waits if wait.goes_on]):
            if asking := [wait for wait in going if wait.has_question]:
                for wait in asking:
                    wait.ask(self._message(deadline - now), now)
                continue
            transports = [wait.replica.link.transport for wait in going]
            self.pool.network.wait(transports, min(deadline - now, _MAX_POLL_S))
            now = self._clock()
            for wait in going:
                wait.receive(now, self._take_guess)
            num_awaited = sum(len(wait.awaited) for wait in going)
            deadline = min(deadline, now + self._pacing.patience_s(num_awaited))
        num_completed = sum(session.complete for wait in waits for session in wait.wanted)
        if num_completed or now > started:
            timed_out = any(wait.awaited for wait in waits)
            self._pacing.observe_wait(now - started, num_completed, timed_out)
        return now - started

    def _finish(self, share: _Share, untold: list[Session], k: int, waited_s: float) -> None:
        """Fill what is missing, count, and tell the replica which drafts are being verified."""
        replica, sessions, missing = share
        num_misses = 0
        for session in missing:
            num_misses += session.remote and not session.complete
            if self._options.ngram and not (session.draft or session.complete):
                session.draft = session.history.short_match(k)
                session.confidences = _SHORT_MATCH_CONFIDENCE * (len(session.draft) // TOKEN_BYTES)
        num_tokens = sum([len(session.draft) for session in sessions]) // TOKEN_BYTES
        for counters in (self.counters, replica.counters) if replica else (self.counters,):
            counters.drafts += len(sessions)
            counters.hits += len(sessions) - len(missing)
            counters.misses += num_misses
            counters.draft_tokens += num_tokens
        if replica:
            replica.counters.steps += 1
            replica.counters.wait_seconds += waited_s
            message = self._message(self._pacing.step_s)
            replica.send(message, {session: session.draft for session in untold}, self._clock())

    def _message(self, due_s: float) -> Step:
        return Step(k=self._k, min_confidence=self._min_confidence, due_s=due_s)
