"""Which answers an engine may still keep, queue or pass on. All times are on its own clock."""

from __future__ import annotations

import math
from dataclasses import dataclass

from starsd_vllm.client.suspension import Suspension
from starsd_vllm.protocol.generations import LEASE_S, Generations, unpack_entries
from starsd_vllm.protocol.messages import Renewal
from starsd_vllm.protocol.scopes import Owner, digest


@dataclass(slots=True)
class Lease:
    horizon: float = -math.inf  # the answer of a request that began before it must go
    # When the engine asked for its last renewal. The reply may have lain unread for any time.
    renewed_at: float = -math.inf
    max_age_s: float = math.inf  # the replicas' `--memory-max-age`
    length_s: float = LEASE_S

    def has_lapsed(self, now: float) -> bool:
        return self.renewed_at < now - self.length_s

    def advance(self, now: float) -> float:
        """Return the horizon. Once the lease has lapsed, it is at most one lease ago."""
        max_age_s = min(self.max_age_s, self.length_s) if self.has_lapsed(now) else self.max_age_s
        self.horizon = max(self.horizon, now - max_age_s)
        return self.horizon


class Retention:
    """What the replicas have told an engine that has a scope."""

    def __init__(self, scope: str, lease: Lease) -> None:
        self.name, self.lease = digest(scope), lease
        self.generations = Generations()
        self._heard_at: dict[bytes, float] = {}  # of each name's generation
        self._max_ages: dict[str, float] = {}  # by replica
        self._doubted: set[bytes] = set()
        self._had_lapsed = True
        self._suspension, self._woke_at = Suspension(), -math.inf

    def allows(self, began_at: float, owner: Owner) -> bool:
        """A request that began before we heard of a generation belongs to an older one."""
        return began_at >= max(self.lease.horizon, self._heard_at.get(owner.narrowed, -math.inf))

    def generations_of(self, owner: Owner) -> tuple[int, int]:
        """For a request that is allowed, these are still what they were when it began."""
        return self.generations[self.name], self.generations[owner.narrowed]

    @property
    def is_unsure(self) -> bool:
        """It is new, or was cut off, so a replica may know of erasures that it does not."""
        return self._had_lapsed or not self._max_ages

    def advance(self, now: float) -> None:
        if self._suspension.has_happened():  # for any time at all
            self.lease.horizon, self.lease.renewed_at, self._woke_at = now, -math.inf, now
        self.lease.advance(now)
        if self.lease.has_lapsed(now) and not self._had_lapsed:
            self._doubted.add(self.name)
        self._had_lapsed = self.lease.has_lapsed(now)

    def renew(self, label: str, renewal: Renewal, now: float) -> None:
        """A lapse counts first, since a replica that has restarted may know of no erasure."""
        self.advance(now)
        if names := self.generations.merge(unpack_entries(renewal.generations)):
            self._doubted.update(names)
            self._heard_at = {
                name: self._heard_at.get(name, now) for name in self.generations.by_name
            } | dict.fromkeys(names, now)
        if self.name in names:
            self.lease.horizon = now
        if self._woke_at <= renewal.asked_at <= now:
            self.lease.renewed_at = max(self.lease.renewed_at, renewal.asked_at)
        self._max_ages[label] = renewal.max_age_s or math.inf
        self.lease.max_age_s = min(self._max_ages.values())
        self.advance(now)

    def unlist(self, label: str) -> None:
        self._max_ages.pop(label, None)

    def take_doubted(self) -> set[bytes]:
        """The names whose scopes have been forgotten since the last call, or may have been."""
        doubted, self._doubted = self._doubted, set()
        return doubted


class Ages:
    """Says when a store of answers must be swept. It is swept at most once a second."""

    def __init__(self) -> None:
        self._oldest, self._newest = math.inf, -math.inf

    def add(self, began_at: float) -> int:
        """Return the second to keep beside the answer."""
        self._oldest, self._newest = min(self._oldest, began_at), max(self._newest, began_at)
        return math.floor(began_at)

    def expire(self, horizon: float) -> float | None:
        """The answers whose seconds are below the result must go now. Infinity means all."""
        if self._oldest >= horizon:
            return None
        self._oldest = math.floor(min(horizon, self._newest)) + 1
        if self._newest < self._oldest:
            self._oldest, self._newest = math.inf, -math.inf
        return self._oldest
