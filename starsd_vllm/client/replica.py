"""Keeps a service's copy of an engine's sessions in step with the engine's own."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Protocol

from starsd_vllm.client.link import Link
from starsd_vllm.client.local_log import LocalLog
from starsd_vllm.client.log_sync import LogSync, Renewals
from starsd_vllm.client.session import Session
from starsd_vllm.protocol import columns
from starsd_vllm.protocol.counters import Counters
from starsd_vllm.protocol.messages import (
    MAX_DRAFT_LEN,
    MAX_SESSIONS_PER_ENGINE,
    MAX_UPDATE_TOKENS,
    NEVER_PAUSED,
    Pauses,
    Renewal,
    Step,
    StepReply,
    Synced,
    Welcome,
)
from starsd_vllm.protocol.tokens import TOKEN_BYTES
from starsd_vllm.recent import RecentSum

logger = logging.getLogger(__name__)

# Bounds the histories that one step sends, so that a restart causes no storm.
REBUILD_BYTES = 256 << 10
MAX_REOPEN_DELAY_STEPS = 64
# A session that finds the service full backs off as if it had been lost this often already.
NO_ROOM_LOSSES = 3
# Sessions then go to the other replicas, if there are any, for this long.
FULL_S = 2.0
# After this many releases between two steps, they travel this many at a time, or queues would fill.
RELEASE_BURST = 64

_MAX_UPDATE_BYTES = MAX_UPDATE_TOKENS * TOKEN_BYTES


@dataclass(slots=True)
class KnownPauses:
    """The orders to pause or resume that the engine has heard from any of its replicas."""

    newest: Pauses = NEVER_PAUSED


class Attachments(Protocol):
    """What a replica needs beside a session's tokens. It travels in frames after a step."""

    acknowledged: int  # the serial of the last step that the replica has received

    def add(self, session: Session) -> bool:
        """Attach its data to the next step. Return whether the replica can then draft for it."""

    def seal(self, step: Step) -> list[bytes]:
        """Describe the attached data in the step, and return the frames that follow it."""


# It is asked at each welcome, and gives None if that replica needs only tokens.
AttachmentsFor = Callable[[Welcome], Attachments | None]


class Replica:
    """One replica as an engine sees it: the sessions that are open there, and its last news."""

    def __init__(
        self,
        link: Link,
        local_log: LocalLog | None,
        known: KnownPauses,
        attachments_for: AttachmentsFor | None,
    ) -> None:
        """Only an engine with a scope has a `local_log`."""
        self.link = link
        self._known = known
        self._pauses = NEVER_PAUSED  # as it knows them, or has been told
        self._retention = local_log.retention if local_log else None
        self.renewals = self.log_sync = None
        if local_log:
            self.renewals = Renewals(link, local_log.retention)
            self.log_sync = LogSync(link, self.renewals, local_log)
        self.is_held = False  # by the pool, which gives it no new text meanwhile
        self.sent_at = -math.inf  # its last step
        self.has_model = False
        self.looks_ahead = True
        self.pass_s = 0.0
        self.retry_s = 0.0
        self.overloaded = False
        self.load = 0.0
        self._turned_away_at = -math.inf  # when it last had no room for a session
        self.draining = False
        self.placed = RecentSum()  # the sessions that this engine has given it
        self.counters = Counters()  # of the sessions that it has had
        self.welcome: Welcome | None = None  # its last
        self.attachments: Attachments | None = None
        self._attachments_for = attachments_for
        self.guessed: set[Session] = set()  # those with a table that the pool has not taken
        self.num_welcomes = 0
        self.max_draft_len = MAX_DRAFT_LEN
        self._sessions: dict[int, Session] = {}
        self._numbers = itertools.count(1)
        self._releases: list[int] = []
        self._boot_id = b""
        self._is_flushed = True
        self._is_flushing = False
        self._step = self._num_released = 0
        self._rebuild_bytes = REBUILD_BYTES

    @property
    def is_in_use(self) -> bool:
        return self.link.is_up and bool(self._sessions)

    @property
    def takes_text(self) -> bool:
        """A replica that has missed an erasure must carry it out before it drafts for anyone."""
        is_informed = self.renewals is None or (self.renewals.agree and not self.is_held)
        return is_informed and self.link.limits is not None

    def is_full(self, now: float) -> bool:
        return now < self._turned_away_at + FULL_S

    def begin_step(self) -> None:
        self._step = self._step + 1
        self._num_released = 0
        self._rebuild_bytes = REBUILD_BYTES

    def poll(self, now: float) -> tuple[list[Session], list[Session]]:
        """Take in what has arrived. Return the sessions with new tables, and the declined ones."""
        guessed: list[Session] = []
        declined: list[Session] = []
        for message in self.link.poll(now):
            if isinstance(message, Welcome):
                self._on_welcome(message)
            elif isinstance(message, StepReply):
                self._on_reply(message, guessed, declined)
                if message.no_room:
                    self._turned_away_at = now
            elif self.renewals and isinstance(message, Renewal):
                self.renewals.hear(message, now)
            elif self.log_sync and isinstance(message, Synced):
                self.log_sync.hear(message)
        if self._pauses != self._known.newest:
            self._note_pauses(self._known.newest)
            self.report(now)
        return guessed, declined

    def release(self, session: Session) -> None:
        """The service hears of it with the next message."""
        if session.number and len(self._releases) < MAX_SESSIONS_PER_ENGINE:
            self._releases.append(session.number)
            self._num_released += 1
        self._forget(session)

    def send_releases(self, now: float) -> None:
        is_burst = self._num_released > RELEASE_BURST and self._sessions
        if not is_burst or len(self._releases) >= RELEASE_BURST:
            self.report(now)

    def flush(self, now: float) -> bool:
        """Return whether the service has confirmed all that was sent, or never will."""
        if not self._is_flushed and self.link.limits is not None and not self._is_flushing:
            self._is_flushing = self._deliver(Step(updates=columns.echo()), now)
        return self._is_flushed or not self.link.is_up

    def close(self) -> None:
        self._forget_all()
        self.link.close()

    def open(self, session: Session, now: float) -> None:
        """Send a new request's prompt at once, outside the budget for rebuilding."""
        step = Step()
        if self.link.limits is not None and self._open(session, step, now):
            self._deliver(step, now)

    def report(self, now: float) -> None:
        """Send the counters, and any releases."""
        if self.link.limits is not None:
            self._deliver(Step(), now)

    def send(
        self, step: Step, sessions: list[Session], awaited: Container[Session], now: float
    ) -> list[Session]:
        """Complete `step` with what the service lacks. Return the sessions it can draft for."""
        if self.link.limits is None or self.link.paused or not self.has_model:
            return []
        sessions = [
            s
            for s in sessions
            if (s.number and len(s.history) - s.num_sent_bytes <= _MAX_UPDATE_BYTES)
            or self._reopen(s, step, now)
        ]
        ready = sessions
        if self.attachments:
            ready = [session for session in sessions if self.attachments.add(session)]
            awaited = {session for session in ready if session in awaited}
        if sessions:
            self._add_updates(step, sessions, awaited)
        if not ((sessions or self._releases) and self._deliver(step, now)):
            return []
        for session in sessions:
            session.num_sent_bytes = len(session.history)
        return ready

    def _add_updates(
        self, step: Step, sessions: list[Session], awaited: Container[Session]
    ) -> None:
        step.updates = columns.write_updates(
            [s.number for s in sessions],
            [s.num_sent_bytes // TOKEN_BYTES for s in sessions],
            [s.history[s.num_sent_bytes :] for s in sessions],
            [None if s in awaited else s.draft for s in sessions],
        )
        if self._retention:
            step.ends = [(s.number, s.end.length) for s in sessions if s.end.length]

    def _reopen(self, session: Session, step: Step, now: float) -> bool:
        self.release(session)
        if self._rebuild_bytes <= 0 or not self._open(session, step, now):
            return False
        self._rebuild_bytes -= len(step.opens[-1].tokens)
        return True

    def _deliver(self, step: Step, now: float) -> bool:
        step.releases = self._releases
        step.counters = self.counters
        step.pauses = self._known.newest
        step.time = self.renewals.replica_time(now) if self.renewals else None
        parts = self.attachments.seal(step) if self.attachments else ()
        if sent := self.link.send(step, parts, now):
            self._releases = []
            self.sent_at = now
        else:
            for opening in step.opens:
                self._forget(self._sessions[opening.session])
        return sent

    def _open(self, session: Session, step: Step, now: float) -> bool:
        limits = self.link.limits
        assert limits is not None
        if (
            not (session.history and self.has_model)
            or self.link.paused
            or not self.takes_text
            or self._step < session.reopen_step
            or len(self._sessions) >= min(limits.max_sessions, MAX_SESSIONS_PER_ENGINE)
        ):
            return False
        session.number = next(self._numbers)
        session.num_sent_bytes = len(session.history)
        self._sessions[session.number] = session
        self._is_flushed = False
        step.opens.append(session.opening(session.number, limits, self._retention, now))
        return True

    def _forget(self, session: Session) -> None:
        self._sessions.pop(session.number, None)
        self.guessed.discard(session)
        session.number = 0

    def _forget_all(self) -> None:
        for session in list(self._sessions.values()):
            self._forget(session)
            session.num_sent_bytes = 0

    def _on_welcome(self, welcome: Welcome) -> None:
        self.num_welcomes += 1
        self.has_model = welcome.has_model
        self.looks_ahead = welcome.looks_ahead
        self.max_draft_len = min(welcome.limits.max_draft_len, MAX_DRAFT_LEN) * self.has_model
        if not welcome.resumed or welcome.boot_id != self._boot_id:
            self._forget_all()
            self._releases = []
            self.counters = Counters()
            self.load = 0.0
        self._boot_id = welcome.boot_id
        self._is_flushing = False
        if self.renewals and self.log_sync:
            self.renewals.restart()
            self.log_sync.restart()
            self._is_flushed = False
        self.welcome = welcome
        self.attachments = self._attachments_for(welcome) if self._attachments_for else None
        self._note_draining(welcome.draining)
        self._pauses = NEVER_PAUSED
        self._note_pauses(welcome.pauses)

    def _note_draining(self, draining: bool) -> None:
        if draining and not self.draining:
            logger.info("The draft service at %s is draining.", self.link.label)
        self.draining = draining

    def _note_pauses(self, pauses: Pauses) -> None:
        if any(pauses):
            self._pauses = self._pauses.merged(pauses)
            self._known.newest = self._known.newest.merged(pauses)
        if (paused := self._known.newest.is_paused) != self.link.paused:
            news = "is paused" if paused else "has resumed"
            logger.info("The draft service at %s %s.", self.link.label, news)
            self.link.paused = paused
            self.num_welcomes = self.num_welcomes + (not paused)
            for session in list(self._sessions.values()):
                self.release(session)

    def _on_reply(self, reply: StepReply, guessed: list[Session], declined: list[Session]) -> None:
        self.pass_s = reply.pass_s or self.pass_s
        self.overloaded = reply.overloaded
        self.load = reply.load
        self.retry_s = reply.retry_s
        if self.attachments:
            self.attachments.acknowledged = reply.serial
        self._note_draining(reply.draining)
        self._note_pauses(reply.pauses)
        first = len(guessed)
        find = self._sessions.get
        for table in columns.read_tables(reply.tables) if reply.tables else ():
            if (session := find(table[0])) is not None:
                session.table = table
                session.num_losses = 0
                session.has_no_room = False
                guessed.append(session)
        self.guessed.update(guessed[first:])
        self._is_flushed |= 0 in reply.lost
        for session in filter(None, map(find, reply.declined)):
            session.declined = True
            declined.append(session)
        for session in filter(None, map(find, reply.no_room)):
            session.has_no_room = True
            session.num_losses = max(session.num_losses, NO_ROOM_LOSSES)
            declined.append(session)
        for number in reply.no_room + reply.lost:
            if (session := self._sessions.get(number)) is not None:
                self._forget(session)
                delay = 2 ** min(session.num_losses, 16) - 1
                session.reopen_step = self._step + min(delay, MAX_REOPEN_DELAY_STEPS)
                session.num_losses += 1
