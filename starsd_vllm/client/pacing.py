"""Decides whether a step waits for its missing drafts, and for how long."""

from __future__ import annotations

import bisect
import math
from collections import deque
from typing import NamedTuple

from starsd_vllm.client.options import ClientOptions

FIRST_STEP_S = 0.1  # assumed until a step has been measured
MAX_AUTO_WAIT_S = 1.0
MAX_STRIKES = 3
MAX_PAUSE_STEPS = 128
# The usual chance that a draft's next token is accepted, if those before it were.
TYPICAL_CONFIDENCE = 0.75
# The measured latency shrinks by this factor in each step that it rules a wait out, so that it is
# measured again some day. It shrinks slowly, since each new try may cost a slow step.
LATENCY_KEPT = 0.997


class Terms(NamedTuple):
    """A step may wait, for at most `limit_s`, if it lacks at least `min_missing` drafts."""

    min_missing: int
    limit_s: float


NO_WAIT = Terms(0, 0.0)


class _Acceptance:
    """Accepted tokens per draft. With little recent evidence it returns to its prior."""

    def __init__(self, prior: float, kept_without_news: float = 0.997) -> None:
        self._prior, self._kept_without_news = prior, kept_without_news
        self._tokens = self._drafts = 0.0
        self.mean = prior

    def observe(self, tokens: int, drafts: int) -> None:
        kept = 0.98 if drafts else self._kept_without_news
        self._tokens = kept * self._tokens + tokens
        self._drafts = kept * self._drafts + drafts
        self.mean = (self._tokens + 3 * self._prior) / (self._drafts + 3)


class Pacing:
    """Waiting stalls the whole batch. It pays if it gains more tokens than that time would yield.

    Two things stop a wait: a forecast that it would not pay, and a record of waits that did not.
    The record covers slow links, overload and silence alike.
    """

    def __init__(self, options: ClientOptions, num_in_lockstep: int = 1) -> None:
        """`num_in_lockstep` engines, with batches like this one's, stall while this one waits."""
        self._num_in_lockstep = num_in_lockstep
        self._timeout_ms = options.timeout_ms
        self._min_confidence = options.min_confidence
        self.complete = _Acceptance(1.7)  # of the service's full drafts
        self.fallback = _Acceptance(0.2)  # of what an engine has without waiting
        # What a wait adds to a draft. Only waits show it, so a low figure is soon tested again.
        self.gain = _Acceptance(1.5, kept_without_news=0.99)
        self.step_s, self.pass_s = FIRST_STEP_S, 0.0  # the second is the service's
        self._recent_steps: deque[float] = deque(maxlen=5)
        self._strikes = self._pause = 0
        self._was_reading = False
        self._latency_s = self._gain = self._rate = 0.0

    def reset(self) -> None:
        """Forget the record of waits, for a service that has just welcomed us."""
        self._strikes = self._pause = 0
        self._latency_s = 0.0

    def observe_step(self, seconds: float) -> None:
        # The lower median, which an idle gap or a long prefill does not move.
        self._recent_steps.append(seconds)
        self.step_s = max(sorted(self._recent_steps)[(len(self._recent_steps) - 1) // 2], 1e-6)

    def min_confidence(self, pass_s: float) -> float:
        """The chance of a draft so far, below which one more pass costs more than it gains."""
        if self._min_confidence != "auto":
            return self._min_confidence
        rate = (1 + self.complete.mean) / (self.step_s + self._latency_s)
        return min(rate * pass_s / TYPICAL_CONFIDENCE, 0.7)

    def budget_s(
        self, num_sessions: int, num_missing: int, *, responsive: bool, overloaded: bool
    ) -> float:
        """How long to wait in this step. `responsive`: the service has answered all we sent."""
        if self._is_paused(responsive):
            self._pause -= 1
            return 0.0
        if self._timeout_ms != "auto":
            return self._timeout_ms / 1000
        if overloaded:
            return 0.0
        self._gain = self.gain.mean
        self._rate = self._rate_without_waiting(num_sessions, num_missing)
        break_even_s = self._break_even_s(num_sessions, num_missing)
        if break_even_s <= self._forecast_s():
            self._latency_s *= LATENCY_KEPT
            return 0.0
        return break_even_s

    def terms(self, num_sessions: int, *, responsive: bool, overloaded: bool) -> Terms:
        """What `budget_s` would allow in the next step, for a device that must know beforehand."""
        if self._is_paused(responsive):
            return NO_WAIT
        if self._timeout_ms != "auto":
            return Terms(1, self._timeout_ms / 1000)
        if overloaded:
            return NO_WAIT
        counts = range(1, num_sessions + 1)
        index = bisect.bisect(
            counts, self._forecast_s(), key=lambda count: self._break_even_s(num_sessions, count)
        )
        if index == num_sessions:
            return NO_WAIT
        return Terms(counts[index], self._break_even_s(num_sessions, num_sessions))

    def patience_s(self, num_awaited: int) -> float:
        """How much longer a wait may go on, now that only these drafts can still come."""
        return num_awaited * self._gain / self._rate if self._timeout_ms == "auto" else math.inf

    def observe_wait(self, seconds: float, num_completed: int, timed_out: bool) -> None:
        if num_completed or timed_out:
            self._latency_s += 0.3 * (seconds * (1.5 if timed_out else 1) - self._latency_s)
        if self._was_reading and num_completed:  # the cause of the strikes has passed
            self._strikes = 0
        self._was_reading = False
        if self._timeout_ms == "auto":
            paid = num_completed * self._gain >= seconds * self._rate
        else:
            paid = not timed_out
        if paid:
            self._strikes = min(self._strikes, MAX_STRIKES) // 2
        else:
            self._strikes += 1
            self._pause = min(2 ** min(self._strikes - 1, 16), MAX_PAUSE_STEPS)

    def retry_within(self, seconds: float) -> None:
        """The wait failed only because the service is reading prompts, for about this long."""
        self._was_reading = True
        self._pause = min(self._pause, int(seconds / self.step_s))

    def _forecast_s(self) -> float:
        """A wait's expected time: one pass for each token that will be accepted, and one more."""
        return max(self._latency_s, (1 + self.complete.mean) * self.pass_s)

    def _is_paused(self, responsive: bool) -> bool:
        return self._strikes >= MAX_STRIKES and (self._pause > 0 or not responsive)

    def _rate_without_waiting(self, num_sessions: int, num_missing: int) -> float:
        """The tokens a second that a wait holds up."""
        tokens = num_sessions * (1 + self.complete.mean)
        tokens -= num_missing * (self.complete.mean - self.fallback.mean)
        return self._num_in_lockstep * tokens / self.step_s

    def _break_even_s(self, num_sessions: int, num_missing: int) -> float:
        gained = num_missing * self.gain.mean
        return min(gained / self._rate_without_waiting(num_sessions, num_missing), MAX_AUTO_WAIT_S)
