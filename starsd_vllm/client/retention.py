"""Which answers an engine may still keep or pass on. All times are on its own clock."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from starsd_vllm.protocol.cutoffs import LEASE_S, Cutoffs, unpack_cutoffs
from starsd_vllm.protocol.messages import MAX_FOLDERS, MAX_TEXT_LEN, Folder, Renewal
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
    has_woken: bool = False  # after a suspension of unknown length, so all of its text must go
    has_lapsed: bool = False
    has_resumed: bool = False  # after a lapse


class Retention:
    """What the replicas have told an engine that has a scope."""

    def __init__(self, scope: str, lease: Lease, wall_clock: WallClock | None = None) -> None:
        self.name = digest(scope)
        self.lease = lease
        self.cutoffs = Cutoffs()
        self._wall_clock = wall_clock or WallClock()
        self._horizon = -math.inf  # the latest that there has been
        self._max_ages: dict[str, float] = {}  # by replica
        # By each state folder's identity: its replica's label, and when that was last heard.
        self._folders: dict[bytes, tuple[str, float]] = {}
        self._changes = Changes()
        self._had_lapsed = lease.length_s < math.inf
        self._woke_at = -math.inf

    def allows(self, began_at: float, owner: Owner) -> bool:
        """Whether the answer of a request of the engine's own may be kept."""
        return began_at >= max(self._horizon, self.cutoffs.time_for(self.name, owner))

    @property
    def num_folders(self) -> int:
        return len(self._folders)

    def folders(self, now: float) -> list[Folder]:
        """The state folders that may hold this engine's text, so that `forget` can ask for them."""
        return [
            Folder(identity, label[:MAX_TEXT_LEN], silent_s=max(now - heard_at, 0.0))
            for identity, (label, heard_at) in self._folders.items()
        ]

    @property
    def is_unsure(self) -> bool:
        """It is new, or was cut off, so a replica may know of erasures that it does not."""
        return self._had_lapsed or not self._max_ages

    def advance(self, now: float) -> None:
        changes = self._changes
        lease = self.lease
        if self._wall_clock.has_jumped() and lease.length_s < math.inf:
            self._horizon = now
            self._woke_at = now
            lease.renewed_at = -math.inf
            changes.has_woken = True
        changes.horizon = max(changes.horizon, lease.horizon(now))
        self._horizon = max(self._horizon, changes.horizon)
        if lease.has_lapsed(now) != self._had_lapsed:
            self._had_lapsed = not self._had_lapsed
            changes.has_lapsed |= self._had_lapsed
            changes.has_resumed |= not self._had_lapsed

    def renew(self, label: str, renewal: Renewal, least_offset_s: float, now: float) -> None:
        """The replica's calendar is at least `least_offset_s` ahead of our clock."""
        # A lapse counts first, since a replica that has restarted may know of no erasure.
        self.advance(now)
        cutoffs = unpack_cutoffs(renewal.cutoffs, least_offset_s)
        names = self.cutoffs.merge(cutoffs, now, unix_now=now + self._wall_clock.offset_s)
        self._changes.forgotten.update(names)
        for identity in renewal.gone:
            self._folders.pop(identity, None)
        if renewal.folder in self._folders or (renewal.folder and self.num_folders < MAX_FOLDERS):
            self._folders[renewal.folder] = label, renewal.asked_at
        if self._woke_at <= renewal.asked_at <= now:
            self.lease.renewed_at = max(self.lease.renewed_at, renewal.asked_at)
        self._max_ages[label] = renewal.max_age_s or math.inf
        self.lease.max_age_s = min(self._max_ages.values())
        self.advance(now)

    def unlist(self, label: str) -> None:
        self._max_ages.pop(label, None)

    def take_changes(self) -> Changes:
        changes = self._changes
        self._changes = Changes()
        return changes


def _wall_clocks_offset_s() -> float:
    return time.time() - time.monotonic()


class WallClock:
    """Follows how far the wall clock is ahead of the monotonic one."""

    def __init__(self, read_offset_s: Callable[[], float] = _wall_clocks_offset_s) -> None:
        self._read_offset_s = read_offset_s
        self.offset_s = read_offset_s()

    def has_jumped(self) -> bool:
        """Whether it has jumped ahead since the last call.

        It does so after the machine was suspended, since that stops the monotonic clock only.
        """
        before = self.offset_s
        self.offset_s = self._read_offset_s()
        return self.offset_s > before + MIN_JUMP_S
