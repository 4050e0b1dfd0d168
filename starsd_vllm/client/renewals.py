"""An engine's lease with one replica, over which the two also exchange their generations."""

from __future__ import annotations

import math

from starsd_vllm.client.link import Link
from starsd_vllm.client.retention import Retention
from starsd_vllm.protocol.messages import Renew, Renewal

RENEW_S = 1.0


class Renewals:
    def __init__(self, link: Link, retention: Retention) -> None:
        self.retention = retention
        self.renewed_at = -math.inf
        self._link = link
        self.restart()

    @property
    def agree(self) -> bool:
        """Whether the replica has carried out all the erasures that the engine knows of."""
        return self._theirs == self.retention.generations.checksum

    def restart(self) -> None:
        """After a welcome, which may be another process's."""
        self._theirs: bytes | None = None  # the checksum of its generations
        self._told: bytes | None = None  # that of ours, when we last asked
        self._due_at = -math.inf
        # Its calendar is between this much later than our clock. Times are converted with whichever
        # makes text older, so that no text gets younger by being passed on.
        self.least_offset_s, self.most_offset_s = -math.inf, math.inf

    def replica_time(self, now: float) -> float | None:
        """On the replica's calendar, or a little earlier."""
        return max(now + self.least_offset_s, 0.0) if self._theirs is not None else None

    def hear(self, renewal: Renewal, now: float) -> None:
        self.retention.renew(self._link.label, renewal, now)
        self._theirs, self.renewed_at = renewal.checksum, renewal.asked_at
        least, most = renewal.time - now, renewal.time - min(renewal.asked_at, now)
        if least <= self.most_offset_s and self.least_offset_s <= most:  # or a clock has moved
            least, most = max(least, self.least_offset_s), min(most, self.most_offset_s)
        self.least_offset_s, self.most_offset_s = least, most

    def ask_if_due(self, now: float) -> None:
        ours = self.retention.generations
        has_news = not self.agree and self._told != ours.checksum
        if self._link.limits is not None and (has_news or now >= self._due_at):
            renew = Renew(now, ours.checksum, b"" if self.agree else ours.packed)
            if self._link.send(renew, (), now):
                self._told, self._due_at = ours.checksum, now + RENEW_S
