"""The live gain, from an engine's counters. Its log and `starsd top` show it."""

from __future__ import annotations

from typing import NamedTuple

from starsd_vllm.protocol.messages import Counters


class Gain(NamedTuple):
    """Tokens per step of the same requests, and the part of the engine's time that it waited."""

    with_us: float
    without: float
    waiting: float

    @property
    def ratio(self) -> float:
        return self.with_us / self.without * (1 - self.waiting)


def live_gain(c: Counters) -> Gain | None:
    if not (c.compared_drafts and c.alone_drafts):
        return None
    return Gain(
        1 + c.compared_accepted_tokens / c.compared_drafts,
        1 + c.alone_accepted_tokens / c.alone_drafts,
        c.wait_seconds / (c.wait_seconds + c.step_seconds) if c.step_seconds else 0,
    )
