"""Decides whether a step waits for its missing drafts, and for how long.

A draft is *complete* if no wait could improve it. It is *missing* if it is not complete when the
step needs it, and the service could still supply it. The step can go on with a *fallback*, which is
whatever the engine can draft at once, or it can wait for the service.

**The policy is `Pacing.wait_rule`.** A GPU must know the policy before its step begins, when nobody
knows yet how many drafts will be missing. So the result is a `WaitRule`: "if at least n drafts are
missing, wait for at most t seconds". The blocking step applies that rule in `Stepper._decide_waits`
and the mailbox step applies it in `exchange_kernels._wait`. Besides the rule, `patience_s` can end
a wait early, and `min_confidence` decides which short guesses count as complete. The rest of
`Pacing` measures what these need.

With a number for `timeout_ms`, a step waits up to that long for any missing draft, unless the
engine is backing off or the service is silent (see below). With `auto`, it weighs the cost. A wait
stalls the whole batch, so it breaks even when the drafts that it brings add as many tokens as the
batch would have made meanwhile. For example, if 4 requests make 8 tokens in a step of 20 ms, and a
wait adds 1.5 tokens to a draft, then each missing draft is worth 3.75 ms. If waits take 5 ms, a
step waits only when at least 2 drafts are missing.

A long wait also stretches the gap between every request's tokens, and its drafts take the service's
time from everyone's look-ahead. So a large batch waits only briefly, and so does any batch when the
service is nearly at full load. That limit does not apply to a service that does not look ahead,
such as one with a head, since all of its drafts come from waits.

Two measurements can stop an engine's waits. One is the forecast that a wait would take longer than
it is worth. The other is a count of *strikes*, the waits that did not pay, which covers slow links,
overload and silence alike. After a few strikes, the engine backs off for some steps. Only a wait
can correct either measurement, so the measured latency fades as steps pass, and each back-off ends.
The service can stop waits too. After `STRIKES_TO_BACK_OFF` strikes, an engine does not wait until
the service has sent something. With `auto`, it does not wait while the service reports that it is
`overloaded`.
"""

from __future__ import annotations

import bisect
import math
from collections import deque
from typing import NamedTuple

from starsd_vllm.client.options import ClientOptions

FIRST_STEP_S = 0.1  # A step is assumed to take this long until one has been measured.
MAX_AUTO_WAIT_S = 1.0
# A short wait takes at most this part of a step. Even with the time that it takes to end the wait,
# the gap between tokens then grows by less than 10%.
SHORT_WAIT_SHARE = 0.08
# Waits are short from this batch size on, and from this load of the service on. In the simulator,
# longer waits add less than a tenth to the tokens there, and can double the slowest steps.
LARGE_BATCH = 8
FULL_LOAD = 0.9
# From this many strikes on, each strike is followed by a back-off: some steps without any wait.
STRIKES_TO_BACK_OFF = 3
# The lengths of successive back-offs, in steps. With `auto`, waits that never pay soon come in only
# 0.2% of the steps, which is too few to move the 99th percentile of the gaps between tokens. An
# operator who has set a timeout has asked for waits, and gets them back sooner.
AUTO_BACKOFF_STEPS = (4, 16, 64, 256, 512)
FIXED_BACKOFF_STEPS = (4, 8, 16, 32, 64, 128)
# The usual chance that a draft's next token is accepted, if those before it were.
TYPICAL_CONFIDENCE = 0.75
# With `min_confidence: auto`, the minimum is never higher than this.
MAX_AUTO_MIN_CONFIDENCE = 0.7
# The measured latency shrinks by this factor in each step that misses a draft, so that a wait is
# tried again some day. It shrinks slowly, since each new try may cost a slow step.
LATENCY_DECAY = 0.997


class WaitRule(NamedTuple):
    """A step waits, for at most `limit_s`, if at least `min_missing` drafts are missing."""

    min_missing: int
    limit_s: float


NO_WAIT = WaitRule(0, 0.0)


class _TokensPerDraft:
    """A moving mean of accepted tokens per draft, which returns to a prior without new evidence."""

    PRIOR_DRAFTS = 3  # The prior counts as this many drafts.
    DECAY = 0.98  # Earlier evidence shrinks by this factor in each step that brings more.

    def __init__(self, prior: float, idle_decay: float = 0.997) -> None:
        """Earlier evidence shrinks by `idle_decay` in each step that brings none."""
        self._prior = prior
        self._idle_decay = idle_decay
        self._tokens = 0.0
        self._drafts = 0.0
        self.mean = prior

    def observe(self, tokens: int, drafts: int) -> None:
        decay = self.DECAY if drafts else self._idle_decay
        self._tokens = decay * self._tokens + tokens
        self._drafts = decay * self._drafts + drafts
        prior_tokens = self.PRIOR_DRAFTS * self._prior
        self.mean = (self._tokens + prior_tokens) / (self._drafts + self.PRIOR_DRAFTS)


class Pacing:
    """What an engine has measured of its steps and waits, and the wait rule that follows."""

    def __init__(self, options: ClientOptions, num_in_lockstep: int = 1) -> None:
        """A wait stalls `num_in_lockstep` engines in all, which have batches like this one's."""
        self._num_in_lockstep = num_in_lockstep
        self._timeout_ms = options.timeout_ms
        self._min_confidence = options.min_confidence

        # The stepper updates these three in each step.
        self.complete = _TokensPerDraft(prior=1.7)  # accepted of a complete draft
        self.fallback = _TokensPerDraft(prior=0.2)  # accepted of any other draft
        # What a wait adds to a draft. Only waits can measure that, so the figure returns to its
        # prior quickly, and a low one is soon tested again.
        self.gain = _TokensPerDraft(prior=1.5, idle_decay=0.99)

        # The stepper sets these three from what the replicas report.
        self.looks_ahead = True
        self.pass_s = 0.0
        self.load = 0.0

        self.step_s = FIRST_STEP_S  # the time that a step takes without its wait
        self._recent_steps: deque[float] = deque(maxlen=5)
        self._batch_size = 1
        self._missing_share = 1.0  # the mean part of a batch's drafts that is missing before a wait
        self._latency_s = 0.0  # the mean time of a wait
        self._strikes = 0
        self._backoff_steps = 0  # the steps that remain of the current back-off
        self._was_prefilling = False  # The last wait failed because the service was in prefill.

    def wait_rule(self, batch_size: int, *, responsive: bool, overloaded: bool) -> WaitRule:
        """Decide under what condition the next step waits, and for how long.

        `responsive` says whether the service has sent anything since the last wait began, and
        `overloaded` whether it has reported that waiting would not pay for this engine.
        """
        is_silent = self._strikes >= STRIKES_TO_BACK_OFF and not responsive
        if self._backoff_steps or is_silent:
            return NO_WAIT
        if self._timeout_ms != "auto":
            return WaitRule(min_missing=1, limit_s=self._timeout_ms / 1000)
        if overloaded:
            return NO_WAIT
        # The fewest missing drafts that are worth more time than a wait is expected to take.
        min_missing = bisect.bisect(
            range(batch_size + 1),
            self._forecast_s(),
            key=lambda count: self._worth_s(count, batch_size),
        )
        if min_missing > batch_size:
            return NO_WAIT
        # One limit serves for any number of missing drafts, so it is set for the likeliest number.
        num_expected = max(min_missing, self._missing_share * batch_size)
        return WaitRule(min_missing, limit_s=self._worth_s(num_expected, batch_size))

    def patience_s(self, num_awaited: int) -> float:
        """How much longer a running wait may go on, if only this many drafts can still come."""
        if self._timeout_ms != "auto":
            return math.inf
        return num_awaited * self._one_draft_worth_s(self._batch_size)

    def min_confidence(self, pass_s: float) -> float:
        """The chance of accepting a whole draft, below which the draft is not worth extending.

        With `auto`, that is where one more pass of `pass_s` costs more tokens than it gains.
        """
        if self._min_confidence != "auto":
            return self._min_confidence
        tokens_per_s = (1 + self.complete.mean) / (self.step_s + self._latency_s)
        return min(tokens_per_s * pass_s / TYPICAL_CONFIDENCE, MAX_AUTO_MIN_CONFIDENCE)

    def reset(self) -> None:
        """Discard the record of waits, because a replica has just welcomed us or resumed."""
        self._strikes = 0
        self._backoff_steps = 0
        self._latency_s = 0.0

    def observe_step(self, seconds: float) -> None:
        """Record the time from the end of one step's drafting to the start of the next."""
        self._recent_steps.append(seconds)
        # An idle gap or a long prefill does not move the median.
        lower_median = sorted(self._recent_steps)[(len(self._recent_steps) - 1) // 2]
        self.step_s = max(lower_median, 1e-6)

    def observe_batch(self, batch_size: int, num_missing: int) -> None:
        """Record how many drafts are missing. Call this in each step that drafts, wait or not."""
        self._batch_size = batch_size
        self._missing_share += 0.1 * (num_missing / batch_size - self._missing_share)
        if self._backoff_steps:
            self._backoff_steps -= 1
        elif num_missing:
            self._latency_s *= LATENCY_DECAY

    def observe_wait(self, seconds: float, num_completed: int, timed_out: bool) -> None:
        """Record a wait that brought `num_completed` drafts. One that did not pay is a strike."""
        if num_completed or timed_out:
            # A wait that timed out would have taken longer, by an unknown amount.
            needed_s = 1.5 * seconds if timed_out else seconds
            self._latency_s += 0.3 * (needed_s - self._latency_s)
        if self._was_prefilling and num_completed:  # The cause of the strikes has passed.
            self._strikes = 0
        self._was_prefilling = False

        if self._timeout_ms == "auto":
            paid = seconds <= self._worth_s(num_completed, self._batch_size)
        else:
            paid = not timed_out
        if paid:
            self._strikes //= 2
        else:
            self._add_strike()

    def retry_within(self, seconds: float) -> None:
        """Shorten the back-off, since the service only needs this long to prefill our prompts."""
        self._was_prefilling = True
        self._backoff_steps = min(self._backoff_steps, int(seconds / self.step_s))

    def _add_strike(self) -> None:
        backoffs = AUTO_BACKOFF_STEPS if self._timeout_ms == "auto" else FIXED_BACKOFF_STEPS
        self._strikes = min(self._strikes + 1, STRIKES_TO_BACK_OFF + len(backoffs) - 1)
        if self._strikes >= STRIKES_TO_BACK_OFF:
            self._backoff_steps = backoffs[self._strikes - STRIKES_TO_BACK_OFF]

    def _forecast_s(self) -> float:
        """How long a wait is expected to take.

        That is as long as recent waits took, and at least one pass for each token that will be
        accepted, plus one.
        """
        return max(self._latency_s, (1 + self.complete.mean) * self.pass_s)

    def _one_draft_worth_s(self, batch_size: int) -> float:
        """How long an engine that never waits takes to make the tokens that one draft would add."""
        lost_per_draft = self._missing_share * (self.complete.mean - self.fallback.mean)
        tokens_per_request = 1 + self.complete.mean - lost_per_draft
        tokens_per_step = self._num_in_lockstep * batch_size * tokens_per_request
        return max(self.gain.mean, 0.0) * self.step_s / tokens_per_step

    def _worth_s(self, num_drafts: float, batch_size: int) -> float:
        """The longest wait that is worth making for this many drafts."""
        longest_s = MAX_AUTO_WAIT_S
        if self.looks_ahead and (batch_size >= LARGE_BATCH or self.load >= FULL_LOAD):
            longest_s = min(SHORT_WAIT_SHARE * self.step_s, longest_s)
        return min(num_drafts * self._one_draft_worth_s(batch_size), longest_s)
