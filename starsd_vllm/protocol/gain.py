"""The live gain, from an engine's counters. Its log and `starsd top` show it."""

from __future__ import annotations

from typing import NamedTuple

from starsd_vllm.protocol.messages import Counters


class Gain(NamedTuple):
    """Tokens per step of all requests, and the part of the engine's time that it waited."""

    with_us: float
    without: float
    waiting: float

    @property
    def ratio(self) -> float:
        return self.with_us / self.without * (1 - self.waiting)


def live_gain(counters: Counters) -> Gain | None:
    """The sample gives the rates of the aided drafts. The others are the same on both sides."""
    if not (counters.compared_drafts and counters.alone_drafts):
        return None
    aided_rate = 1 + counters.compared_accepted_tokens / counters.compared_drafts
    alone_rate = 1 + counters.alone_accepted_tokens / counters.alone_drafts
    # A draft is counted in the sample a step earlier, so a short interval may have only those.
    num_aided = counters.aided_drafts or counters.compared_drafts
    aided_tokens = aided_rate * num_aided
    num_tokens = aided_tokens + counters.unaided_drafts + counters.unaided_accepted_tokens
    total_s = counters.wait_seconds + counters.step_seconds
    return Gain(
        with_us=num_tokens / (num_aided + counters.unaided_drafts),
        without=num_tokens / (aided_tokens / alone_rate + counters.unaided_drafts),
        waiting=counters.wait_seconds / total_s if counters.step_seconds else 0,
    )
