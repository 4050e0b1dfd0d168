"""Decides which of a scope's answers an engine may still retain or pass on.

Every engine and replica of a scope holds a copy of its answers. `starsd control forget` reaches
only the replicas, and must still erase every copy, even in an engine that is cut off. All of the
rules below go by when an answer's *request began*. All times are on the engine's monotonic clock.

**Cutoffs.** An order to forget leaves a *cutoff* for a name, which is that of an engine's scope, a
request's own scope or a cache salt. That name's answers from before the cutoff must go, wherever
and whenever they turn up. Later answers stay. Each order has a number, and for each name the
highest number wins. An engine merges the tables of cutoffs of all its replicas, and passes the
result back to them (see `protocol/cutoffs.py`). A checksum of the names and numbers tells whether
two ends know the same orders.

**The lease.** An engine that hears nothing cannot know that nothing was forgotten. So it may retain
old answers only while it holds a *lease*, which lasts `LEASE_S` (60 s). A `Renewal` from any
replica extends the lease, and brings that replica's cutoffs with it. A new engine starts with a
lapsed lease. An engine without an endpoint has a lease that never ends.

**The horizon.** Answers from before the *horizon* must go, whatever their names. While the lease
holds, the horizon is `--memory-max-age` ago, if any replica has that flag. While the lease has
lapsed, the horizon is at most one lease's length ago.

For example, `forget` reaches every replica at time 0:

- An engine that is connected gets the cutoff at once, and erases that name's earlier answers.
- An engine that was cut off at time -10 has its lease until 50. Its horizon then jumps to -10, and
  passes 0 at time 60. By then the forgotten answers are gone, along with all others of their age.
  That is why `forget` waits a little over a lease before it exits (`WAIT_S` in `control.py`).
- When that engine reaches a replica again, it gets the cutoff with its lease, and then fetches the
  answers that may still be retained.

The monotonic clock stops while a machine is suspended, so a lease could outlast its 60 s unnoticed.
An engine therefore watches for the wall clock to jump ahead, and then drops all of its answers.

This module only decides. `LocalLog.keep_up` erases the log and its index, `Pool` and `Stepper` drop
the service's guesses, and `log_sync.py` renews the lease and drops the text that is in transit. In
the mailbox step, `mailbox/device.py` erases the GPU's index, by the lease and the epoch that the
courier posts.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from starsd_vllm.protocol.cutoffs import LEASE_S, Cutoffs, unpack_cutoffs
from starsd_vllm.protocol.messages import MAX_FOLDERS, MAX_TEXT_LEN, Folder, Renewal
from starsd_vllm.protocol.scopes import Owner, digest

# A wall clock that is only being corrected moves by less than this.
MIN_JUMP_S = 1.0


@dataclass(slots=True)
class Lease:
    """An engine's permission to retain answers that are older than `length_s`."""

    # When the engine asked for its last renewal. The lease counts from the request and not from the
    # reply, because a reply may have lain unread for any length of time.
    renewed_at: float = -math.inf
    max_age_s: float = math.inf  # the smallest `--memory-max-age` among the replicas
    length_s: float = LEASE_S

    @property
    def can_lapse(self) -> bool:
        return self.length_s < math.inf

    def has_lapsed(self, now: float) -> bool:
        return self.renewed_at < now - self.length_s

    def horizon(self, now: float) -> float:
        """The answers of requests that began before this time must go."""
        if self.has_lapsed(now):
            return now - min(self.max_age_s, self.length_s)
        return now - self.max_age_s


@dataclass(slots=True)
class Changes:
    """What has happened since the last `Retention.take_changes`. The engine must act on it."""

    horizon: float = -math.inf  # the latest horizon in that time
    forgotten: set[bytes] = field(default_factory=set)  # the names that have new cutoffs
    has_woken: bool = False  # The machine was suspended for an unknown time, so all text must go.
    has_lapsed: bool = False  # The lease ran out.
    has_resumed: bool = False  # The lease was renewed after a lapse, or for the first time.


class Retention:
    """The lease and the cutoffs of an engine that has a scope, merged from all of its replicas."""

    def __init__(self, scope: str, lease: Lease, wall_clock: WallClock | None = None) -> None:
        self.name = digest(scope)
        self.lease = lease
        self.cutoffs = Cutoffs()
        self._wall_clock = wall_clock or WallClock()
        # The lease's horizon moves back when a lapse ends, but this one never does. A running
        # request that has once fallen behind the horizon may have missed a `forget`.
        self._latest_horizon = -math.inf
        self._max_ages: dict[str, float] = {}  # each replica's `--memory-max-age`, by its label
        # For each state folder's identity: its replica's label, and when that was last heard.
        self._folders: dict[bytes, tuple[str, float]] = {}
        self._changes = Changes()
        self._is_lapsed = lease.can_lapse  # as of the last `advance`
        self._woke_at = -math.inf  # when the engine last noticed that it had been suspended

    def allows(self, began_at: float, owner: Owner) -> bool:
        """Whether the answer of one of this engine's own requests may be stored."""
        return began_at >= max(self._latest_horizon, self.cutoffs.time_for(self.name, owner))

    @property
    def may_lack_cutoffs(self) -> bool:
        """Whether the engine is new or cut off, so that it may not know of the latest orders."""
        return self._is_lapsed or not self._max_ages

    @property
    def num_folders(self) -> int:
        return len(self._folders)

    def folders(self, now: float) -> list[Folder]:
        """The replicas' state folders that may hold this engine's text.

        The engine reports these to every replica, so that `forget` can tell if it has missed a
        replica that is stopped (see `memory/erasures.py`).
        """
        return [
            Folder(identity, label[:MAX_TEXT_LEN], silent_s=max(now - heard_at, 0.0))
            for identity, (label, heard_at) in self._folders.items()
        ]

    def advance(self, now: float) -> None:
        """Move the horizon on, and record a suspension, a lapse or the end of a lapse."""
        changes = self._changes
        lease = self.lease
        if self._wall_clock.has_jumped() and lease.can_lapse:
            self._latest_horizon = now
            self._woke_at = now
            lease.renewed_at = -math.inf
            changes.has_woken = True
        changes.horizon = max(changes.horizon, lease.horizon(now))
        self._latest_horizon = max(self._latest_horizon, changes.horizon)

        was_lapsed = self._is_lapsed
        self._is_lapsed = lease.has_lapsed(now)
        if self._is_lapsed and not was_lapsed:
            changes.has_lapsed = True
        elif was_lapsed and not self._is_lapsed:
            changes.has_resumed = True

    def renew(self, label: str, renewal: Renewal, min_offset_s: float, now: float) -> None:
        """Take in a renewal from the replica with this label: its cutoffs, and then the lease.

        That replica's clock is at least `min_offset_s` ahead of ours.
        """
        # A lapse must take effect before the renewal ends it. A replica that has restarted may have
        # lost an order that was given while this engine was cut off.
        self.advance(now)
        cutoffs = unpack_cutoffs(renewal.cutoffs, min_offset_s)
        names = self.cutoffs.merge(cutoffs, now, unix_now=now + self._wall_clock.offset_s)
        self._changes.forgotten.update(names)
        self._note_folders(label, renewal)
        # A renewal that was asked for before a suspension is of unknown age, and does not count.
        if self._woke_at <= renewal.asked_at <= now:
            self.lease.renewed_at = max(self.lease.renewed_at, renewal.asked_at)
        self._max_ages[label] = renewal.max_age_s or math.inf
        self.lease.max_age_s = min(self._max_ages.values())
        self.advance(now)

    def remove_replica(self, label: str) -> None:
        """Stop applying this replica's `--memory-max-age`, from the next renewal on."""
        self._max_ages.pop(label, None)

    def take_changes(self) -> Changes:
        changes = self._changes
        self._changes = Changes()
        return changes

    def _note_folders(self, label: str, renewal: Renewal) -> None:
        """Record the replica's own state folder, and drop those that the operator has deleted."""
        for identity in renewal.gone:
            self._folders.pop(identity, None)
        is_known = renewal.folder in self._folders
        if renewal.folder and (is_known or self.num_folders < MAX_FOLDERS):
            self._folders[renewal.folder] = label, renewal.asked_at


def _wall_clock_offset_s() -> float:
    return time.time() - time.monotonic()


class WallClock:
    """Tracks how far the wall clock is ahead of the monotonic clock."""

    def __init__(self, read_offset_s: Callable[[], float] = _wall_clock_offset_s) -> None:
        self._read_offset_s = read_offset_s
        self.offset_s = read_offset_s()

    def has_jumped(self) -> bool:
        """Whether the wall clock has jumped ahead since the last call.

        That happens when the machine wakes, because a suspension stops only the monotonic clock.
        """
        before = self.offset_s
        self.offset_s = self._read_offset_s()
        return self.offset_s > before + MIN_JUMP_S
