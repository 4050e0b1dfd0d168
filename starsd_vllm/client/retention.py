"""Which answers an engine may still keep or pass on. All times are on its own clock."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, field

from starsd_vllm.protocol.generations import LEASE_S, Generations, unpack_entries
from starsd_vllm.protocol.messages import Renewal
from starsd_vllm.protocol.scopes import Owner, digest

# A calendar that is merely corrected moves by less.
MIN_JUMP_S = 1.0


@dataclass(slots=True)
class Lease:
    # When the engine asked for its last renewal. The reply may have lain unread for any time.
    renewed_at: float = -math.inf
    max_age_s: float = math.inf  # the replicas' `--memory-max-age`
    length_s: float = LEASE_S

    def has_lapsed(self, now: float) -> bool:
        return self.renewed_at < now - self.length_s

    def horizon(self, now: float) -> float:
        """An answer whose request began before it must go. After a lapse, it is a lease ago."""
        return now - min(self.max_age_s, self.length_s if self.has_lapsed(now) else math.inf)


@dataclass(slots=True)
class Changes:
    """What an engine has yet to act on."""

    horizon: float = -math.inf  # the latest that there has been
    forgotten: set[bytes] = field(default_factory=set)  # names
    has_lapsed: bool = False
    has_resumed: bool = False  # after a lapse


class Retention:
    """What the replicas have told an engine that has a scope."""

    def __init__(self, scope: str, lease: Lease) -> None:
        self.name, self.lease = digest(scope), lease
        self.generations = Generations()
        self._heard_at: dict[bytes, float] = {}  # of each name's generation
        self._cutoff = -math.inf  # the same for the whole scope, or any horizon since
        self._max_ages: dict[str, float] = {}  # by replica
        self._changes = Changes()
        self._had_lapsed = lease.length_s < math.inf
        self._suspension, self._woke_at = Suspension(), -math.inf

    def allows(self, began_at: float, owner: Owner) -> bool:
        """Our own request belongs to an older generation if it began before we heard of one."""
        return began_at >= max(self._cutoff, self._heard_at.get(owner.narrowed, -math.inf))

    def generations_of(self, owner: Owner) -> tuple[int, int]:
        """The generations of its two scopes, which have not changed if the request is allowed."""
        return self.generations[self.name], self.generations[owner.narrowed]

    @property
    def is_unsure(self) -> bool:
        """It is new, or was cut off, so a replica may know of erasures that it does not."""
        return self._had_lapsed or not self._max_ages

    def advance(self, now: float) -> None:
        changes, lease = self._changes, self.lease
        if self._suspension.has_happened() and lease.length_s < math.inf:  # for any time at all
            self._cutoff, lease.renewed_at, self._woke_at = now, -math.inf, now
            changes.forgotten.add(self.name)
        changes.horizon = max(changes.horizon, lease.horizon(now))
        self._cutoff = max(self._cutoff, changes.horizon)
        if lease.has_lapsed(now) != self._had_lapsed:
            self._had_lapsed = not self._had_lapsed
            changes.has_lapsed |= self._had_lapsed
            changes.has_resumed |= not self._had_lapsed

    def renew(self, label: str, renewal: Renewal, now: float) -> None:
        """A lapse counts first, since a replica that has restarted may know of no erasure."""
        self.advance(now)
        if names := self.generations.merge(unpack_entries(renewal.generations)):
            self._changes.forgotten.update(names)
            self._heard_at = {
                name: self._heard_at.get(name, now) for name in self.generations.by_name
            } | dict.fromkeys(names, now)
        if self.name in names:
            self._cutoff = now
        if self._woke_at <= renewal.asked_at <= now:
            self.lease.renewed_at = max(self.lease.renewed_at, renewal.asked_at)
        self._max_ages[label] = renewal.max_age_s or math.inf
        self.lease.max_age_s = min(self._max_ages.values())
        self.advance(now)

    def unlist(self, label: str) -> None:
        self._max_ages.pop(label, None)

    def take_changes(self) -> Changes:
        changes, self._changes = self._changes, Changes()
        return changes


class Suspension:
    """Notices that the machine was suspended, which stops the monotonic clock only."""

    def __init__(self) -> None:
        self._offset_s = time.time() - time.monotonic()

    def has_happened(self) -> bool:
        """Whether the machine was suspended since the last call."""
        before, self._offset_s = self._offset_s, time.time() - time.monotonic()
        return self._offset_s > before + MIN_JUMP_S
