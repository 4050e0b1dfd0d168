"""Decides whether a step waits for its missing drafts, and for how long.

`Pacing.wait_rule` is the only rule. A device must know it before its step begins, so it gives `WaitRule`
that hold for any number of missing drafts. The blocking step and the device only apply them.

A wait stalls the whole batch. It breaks even when the drafts that it brings add as many tokens as
the batch would have made meanwhile. A long wait also stretches the gap between every request's
tokens, and its drafts take the time of everyone's look-ahead. So a large batch waits only briefly,
and so does any batch for a service that is full. That leaves out a service that does not look
ahead, such as a head's, since all of its drafts come from waits.

Two things stop a wait: a forecast that it would take longer than it is worth, and a record of waits
that did not pay, which covers slow links, overload and silence alike. Only a wait can correct
either, so both fade with the steps that pass.
"""

from __future__ import annotations

import bisect
import math
from collections import deque
from typing import NamedTuple

from starsd_vllm.client.options import ClientOptions

FIRST_STEP_S = 0.1  # assumed until a step has been measured
MAX_AUTO_WAIT_S = 1.0
# A wait is short up to this part of a step. With the time that it takes to end one, the gap between
# tokens then grows by less than 10%.
SHORT_WAIT = 0.08
# Waits are kept short for a batch of this size, and for a service with this load. In the simulator,
# longer ones add less than a tenth to the tokens there, and can double the slowest steps.
LARGE_BATCH = 8
FULL_LOAD = 0.9
# A strike is a wait that did not pay. From this many on, each is followed by steps without waits.
STRIKES_TO_PAUSE = 3
# The lengths of those pauses, in steps. With `auto`, waits that never pay soon come in only 0.2% of
# the steps, which is too few to move the 99th percentile of the gaps. An operator who has set a
# timeout has asked for waits, and gets them back sooner.
AUTO_PAUSES = (4, 16, 64, 256, 512)
FIXED_PAUSES = (4, 8, 16, 32, 64, 128)
# The usual chance that a draft's next token is accepted, if those before it were.
TYPICAL_CONFIDENCE = 0.75
# The measured latency shrinks by this factor in each step that lacks a draft, so that it is
# measured again some day. It shrinks slowly, since each new try may cost a slow step.
LATENCY_KEPT = 0.997


class WaitRule(NamedTuple):
    """A step waits, for at most `limit_s`, if it lacks at least `min_missing` drafts."""

    min_missing: int
    limit_s: float


NO_WAIT = WaitRule(0, 0.0)


class _Acceptance:
    """Accepted tokens per draft. With little recent evidence it returns to its prior."""

    def __init__(self, prior: float, kept_without_news: float = 0.997) -> None:
        self._prior = prior
        self._kept_without_news = kept_without_news
        self._tokens = self._drafts = 0.0
        self.mean = prior

    def observe(self, tokens: int, drafts: int) -> None:
        kept = 0.98 if drafts else self._kept_without_news
        self._tokens = kept * self._tokens + tokens
        self._drafts = kept * self._drafts + drafts
        self.mean = (self._tokens + 3 * self._prior) / (self._drafts + 3)


class Pacing:
    """What an engine has measured of its steps and waits, and the terms that follow."""

    def __init__(self, options: ClientOptions, num_in_lockstep: int = 1) -> None:
        """`num_in_lockstep` engines, with batches like this one's, stall while this one waits."""
        self._num_in_lockstep = num_in_lockstep
        self._timeout_ms = options.timeout_ms
        self._min_confidence = options.min_confidence
        self.complete = _Acceptance(1.7)  # of the service's full drafts
        self.fallback = _Acceptance(0.2)  # of what an engine has without waiting
        # What a wait adds to a draft. Only waits show it, so a low figure is soon tested again.
        self.gain = _Acceptance(1.5, kept_without_news=0.99)
        self.step_s = FIRST_STEP_S
        # The service reports these three.
        self.looks_ahead = True
        self.pass_s = 0.0
        self.load = 0.0
        self._recent_steps: deque[float] = deque(maxlen=5)
        self._batch_size = 1
        self._missing_share = 1.0  # of a batch's drafts, before any wait
        self._latency_s = 0.0
        self._strikes = 0
        self._pause_steps = 0
        self._was_reading = False

    def wait_rule(self, batch_size: int, *, responsive: bool, overloaded: bool) -> WaitRule:
        """The next step's terms. `responsive`: the service has answered since the last wait."""
        if self._pause_steps or (self._strikes >= STRIKES_TO_PAUSE and not responsive):
            return NO_WAIT
        if self._timeout_ms != "auto":
            return WaitRule(1, self._timeout_ms / 1000)
        if overloaded:
            return NO_WAIT
        min_missing = bisect.bisect(
            range(batch_size + 1),
            self._forecast_s(),
            key=lambda count: self._worth_s(count, batch_size),
        )
        if min_missing > batch_size:
            return NO_WAIT
        # One limit serves for any number of missing drafts, so it is set for the likeliest.
        num_expected = max(min_missing, self._missing_share * batch_size)
        return WaitRule(min_missing, self._worth_s(num_expected, batch_size))

    def patience_s(self, num_awaited: int) -> float:
        """How much longer a wait that has begun may go on, if only these drafts can still come."""
        if self._timeout_ms != "auto":
            return math.inf
        return num_awaited * self._draft_s(self._batch_size)

    def min_confidence(self, pass_s: float) -> float:
        """The chance of a draft so far, below which one more pass costs more than it gains."""
        if self._min_confidence != "auto":
            return self._min_confidence
        rate = (1 + self.complete.mean) / (self.step_s + self._latency_s)
        return min(rate * pass_s / TYPICAL_CONFIDENCE, 0.7)

    def reset(self) -> None:
        """Forget the record of waits, for a service that has just welcomed us."""
        self._strikes = 0
        self._pause_steps = 0
        self._latency_s = 0.0

    def observe_step(self, seconds: float) -> None:
        # The lower median, which an idle gap or a long prefill does not move.
        self._recent_steps.append(seconds)
        self.step_s = max(sorted(self._recent_steps)[(len(self._recent_steps) - 1) // 2], 1e-6)

    def observe_batch(self, batch_size: int, num_missing: int) -> None:
        """Call this in each step that drafts, whether or not it waits."""
        self._batch_size = batch_size
        self._missing_share += 0.1 * (num_missing / batch_size - self._missing_share)
        if self._pause_steps:
            self._pause_steps -= 1
        elif num_missing:
            self._latency_s *= LATENCY_KEPT

    def observe_wait(self, seconds: float, num_completed: int, timed_out: bool) -> None:
        if num_completed or timed_out:
            self._latency_s += 0.3 * (seconds * (1.5 if timed_out else 1) - self._latency_s)
        if self._was_reading and num_completed:  # the cause of the strikes has passed
            self._strikes = 0
        self._was_reading = False
        if self._timeout_ms == "auto":
            paid = seconds <= self._worth_s(num_completed, self._batch_size)
        else:
            paid = not timed_out
        if paid:
            self._strikes //= 2
            return
        pauses = AUTO_PAUSES if self._timeout_ms == "auto" else FIXED_PAUSES
        self._strikes = min(self._strikes + 1, STRIKES_TO_PAUSE + len(pauses) - 1)
        if self._strikes >= STRIKES_TO_PAUSE:
            self._pause_steps = pauses[self._strikes - STRIKES_TO_PAUSE]

    def retry_within(self, seconds: float) -> None:
        """The wait failed only because the service is reading prompts, for about this long."""
        self._was_reading = True
        self._pause_steps = min(self._pause_steps, int(seconds / self.step_s))

    def _forecast_s(self) -> float:
        """A wait's expected time: one pass for each token that will be accepted, and one more."""
        return max(self._latency_s, (1 + self.complete.mean) * self.pass_s)

    def _draft_s(self, batch_size: int) -> float:
        """How long an engine that never waits takes to make the tokens that one draft adds."""
        lost = self._missing_share * (self.complete.mean - self.fallback.mean)
        tokens_per_step = self._num_in_lockstep * batch_size * (1 + self.complete.mean - lost)
        return max(self.gain.mean, 0.0) * self.step_s / tokens_per_step

    def _worth_s(self, num_drafts: float, batch_size: int) -> float:
        """The longest wait that is worth making for this many drafts."""
        longest_s = MAX_AUTO_WAIT_S
        if self.looks_ahead and (batch_size >= LARGE_BATCH or self.load >= FULL_LOAD):
            longest_s = min(SHORT_WAIT * self.step_s, longest_s)
        return min(num_drafts * self._draft_s(batch_size), longest_s)
