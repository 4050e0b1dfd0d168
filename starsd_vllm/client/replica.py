"""Keeps one replica's copy of an engine's sessions up to date.

The engine owns each history, and the replica's copy is only a cache. A session is opened at the
replica with its history, under a number that this `Replica` never uses again. After that, each
`Step` has only the tokens that are new. `Session.number` is 0 while the session is not open.

Every fault is repaired in the same way: the session is marked as not open, and the next `send`
opens it again under a new number. Late replies to the old number are then ignored. The causes are:

- The replica reports the session as `lost`, or turns it away with `no_room`.
- A welcome shows that the replica has restarted, or has dropped its record of this engine.
- The message that opened the session could not be sent.
- The session has more new tokens than one update may have.
- The service is paused or resumed.

Opening a session costs the replica a prefill, so reopening has two limits. One step resends about
`REBUILD_BYTES` of histories at most, and a session that is lost again and again backs off for 0, 1,
3, 7 and then more steps. Meanwhile the engine drafts for it without the service.

Every `Step` also carries the pending releases, the engine's counters, and the newest orders to
pause or resume, which engines pass from replica to replica.
"""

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

# One step reopens sessions until it has sent this much, so that a restart causes no storm.
REBUILD_BYTES = 256 << 10
MAX_REOPEN_DELAY_STEPS = 64
# A session that a full replica turns away backs off as if it had been lost this often already.
TURNED_AWAY_LOSSES = 3
# For this long after a replica has turned a session away, sessions go to the others if they can.
FULL_S = 2.0
# After this many releases between two steps, further ones are sent this many at a time. A message
# for each would fill the socket's queue.
RELEASE_BURST = 64

_MAX_UPDATE_BYTES = MAX_UPDATE_TOKENS * TOKEN_BYTES


@dataclass(slots=True)
class KnownPauses:
    """The newest orders to pause or resume from any replica. An engine's `Replica`s share one."""

    newest: Pauses = NEVER_PAUSED


class Attachments(Protocol):
    """Data that a replica needs beside a session's tokens, such as a head's hidden states.

    The data travels in frames that follow a `Step`.
    """

    acknowledged: int  # the serial of the last step that the replica has received

    def add(self, session: Session) -> bool:
        """Attach the session's data to the next step. Return whether the replica can then draft."""

    def seal(self, step: Step) -> list[bytes]:
        """Describe the attached data in the step, and return the frames that follow it."""


# Called at each welcome. It returns None if that replica needs only tokens.
AttachmentsFor = Callable[[Welcome], Attachments | None]


class Replica:
    """One replica as an engine sees it: the sessions that are open there, and its last reports."""

    def __init__(
        self,
        link: Link,
        local_log: LocalLog | None,
        known_pauses: KnownPauses,
        attachments_for: AttachmentsFor | None,
    ) -> None:
        """Only an engine with a scope has a `local_log`."""
        self.link = link
        self.counters = Counters()  # the engine's counts at this replica, which each step carries
        self.attachments: Attachments | None = None
        self._attachments_for = attachments_for
        self._known_pauses = known_pauses
        self._pauses = NEVER_PAUSED  # the orders that this replica has reported or been sent

        self._retention = local_log.retention if local_log else None
        self.renewals: Renewals | None = None
        self.log_sync: LogSync | None = None
        if local_log:
            self.renewals = Renewals(link, local_log.retention)
            self.log_sync = LogSync(link, self.renewals, local_log)

        # What the replica has last said of itself. `StepReply` describes the last five.
        self.welcome: Welcome | None = None
        self.pass_s = 0.0
        self.retry_s = 0.0
        self.overloaded = False
        self.load = 0.0
        self.draining = False
        # Counts its welcomes, and its resumptions after a pause. After either, the replica may have
        # lost our sessions.
        self.num_fresh_starts = 0
        self._turned_away_at = -math.inf  # when it last turned a session away

        # These are for the pool.
        self.is_held = False  # The pool is waiting for other replicas' cutoffs before it uses any.
        self.sent_at = -math.inf  # when the last `Step` was sent
        self.placed = RecentSum()  # the number of sessions that this engine has lately given it
        self.guessed: set[Session] = set()  # the sessions with a table that the pool has not taken

        self._sessions: dict[int, Session] = {}  # the open ones, by number
        self._numbers = itertools.count(1)
        self._releases: list[int] = []  # the numbers of ended sessions, for the next message
        self._is_flushed = True  # False if closing must first wait for the replica's confirmation
        self._is_flushing = False  # That confirmation has been asked for.
        self._step_count = 0
        # `begin_step` resets these two.
        self._num_released = 0
        self._rebuild_bytes_left = REBUILD_BYTES

    @property
    def has_model(self) -> bool:
        """Whether the replica has a draft model for this engine. False until its first welcome."""
        return self.welcome is not None and self.welcome.has_model

    @property
    def looks_ahead(self) -> bool:
        """Whether the replica guesses ahead, or else drafts only while an engine waits."""
        return self.welcome is None or self.welcome.looks_ahead

    @property
    def max_draft_len(self) -> int:
        """The longest guess that the replica sends, which is 0 if it has no model for us."""
        if self.welcome is None:
            return MAX_DRAFT_LEN
        return min(self.welcome.limits.max_draft_len, MAX_DRAFT_LEN) if self.has_model else 0

    @property
    def is_in_use(self) -> bool:
        return self.link.is_up and bool(self._sessions)

    @property
    def takes_text(self) -> bool:
        """Whether the engine may open sessions here, and exchange the scope's text.

        A replica whose cutoffs differ from ours gets no new session and no text until they agree.
        """
        has_cutoffs = self.renewals is None or (self.renewals.cutoffs_agree and not self.is_held)
        return has_cutoffs and self.link.limits is not None

    def is_full(self, now: float) -> bool:
        return now < self._turned_away_at + FULL_S

    # Sending.

    def begin_step(self) -> None:
        self._step_count += 1
        self._num_released = 0
        self._rebuild_bytes_left = REBUILD_BYTES

    def open(self, session: Session, now: float) -> None:
        """Send a new request's prompt at once. It does not count towards `REBUILD_BYTES`."""
        step = Step()
        if self.link.limits is not None and self._add_open(session, step, now):
            self._deliver(step, now)

    def send(
        self, step: Step, sessions: list[Session], awaited: Container[Session], now: float
    ) -> list[Session]:
        """Add what the replica lacks of these sessions to `step`, and send it.

        The engine is waiting for the drafts of the `awaited` sessions, and is verifying those of
        the others. Return the sessions that the replica can now draft for.
        """
        if self.link.limits is None or self.link.paused or not self.has_model:
            return []
        # An open session needs only an update, if its new tokens fit in one.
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
        elif not self._releases:
            return []
        if not self._deliver(step, now):
            return []
        for session in sessions:
            session.num_sent_bytes = len(session.history)
        return ready

    def report(self, now: float) -> None:
        """Send a step without updates, for the sake of what every step carries."""
        if self.link.limits is not None:
            self._deliver(Step(), now)

    def release(self, session: Session) -> None:
        """End the session here. The replica hears of that with the next message."""
        if session.number and len(self._releases) < MAX_SESSIONS_PER_ENGINE:
            self._releases.append(session.number)
            self._num_released += 1
        self._mark_closed(session)

    def send_releases(self, now: float) -> None:
        """Send the pending releases, unless they are part of a burst and more are likely."""
        is_burst = self._num_released > RELEASE_BURST and bool(self._sessions)
        if not is_burst or len(self._releases) >= RELEASE_BURST:
            self.report(now)

    def flush(self, now: float) -> bool:
        """Ask the replica to confirm all that was sent. Return whether it has, or never will.

        The request is an update of session 0, which the replica at once reports as lost.
        """
        if not self._is_flushed and self.link.limits is not None and not self._is_flushing:
            self._is_flushing = self._deliver(Step(updates=columns.echo()), now)
        return self._is_flushed or not self.link.is_up

    def close(self) -> None:
        self._mark_all_closed()
        self.link.close()

    def _add_open(self, session: Session, step: Step, now: float) -> bool:
        """Give the session a number, and put its history in `step`. Return False if it may not."""
        limits = self.link.limits
        assert limits is not None
        takes_sessions = self.has_model and self.takes_text and not self.link.paused
        is_at_limit = len(self._sessions) >= min(limits.max_sessions, MAX_SESSIONS_PER_ENGINE)
        is_backing_off = self._step_count < session.reopen_step
        if not (takes_sessions and session.history) or is_at_limit or is_backing_off:
            return False
        session.number = next(self._numbers)
        session.num_sent_bytes = len(session.history)
        self._sessions[session.number] = session
        self._is_flushed = False
        step.opens.append(session.opening(session.number, limits, self._retention, now))
        return True

    def _reopen(self, session: Session, step: Step, now: float) -> bool:
        """Open the session under a new number. Return False if it cannot open in this step."""
        self.release(session)
        if self._rebuild_bytes_left <= 0 or not self._add_open(session, step, now):
            return False
        self._rebuild_bytes_left -= len(step.opens[-1].tokens)
        return True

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

    def _deliver(self, step: Step, now: float) -> bool:
        """Add what every step carries, and send the step. Return whether it was sent."""
        step.releases = self._releases
        step.counters = self.counters
        step.pauses = self._known_pauses.newest
        step.time = self.renewals.replica_time(now) if self.renewals else None
        frames = self.attachments.seal(step) if self.attachments else ()
        if not self.link.send(step, frames, now):
            for opening in step.opens:
                self._mark_closed(self._sessions[opening.session])
            return False
        self._releases = []
        self.sent_at = now
        return True

    def _mark_closed(self, session: Session) -> None:
        """Record that the session is not open here, without telling the replica."""
        self._sessions.pop(session.number, None)
        self.guessed.discard(session)
        session.number = 0

    def _mark_all_closed(self) -> None:
        for session in list(self._sessions.values()):
            self._mark_closed(session)
            session.num_sent_bytes = 0

    # Receiving.

    def poll(self, now: float) -> tuple[list[Session], list[Session]]:
        """Handle all messages that have arrived.

        Return the sessions that have new tables, and those that were declined or turned away.
        """
        guessed: list[Session] = []
        declined: list[Session] = []
        for message in self.link.poll(now):
            if isinstance(message, Welcome):
                self._on_welcome(message)
            elif isinstance(message, StepReply):
                self._note_state(message, now)
                guessed += self._take_tables(message)
                declined += self._take_failures(message)
            elif self.renewals and isinstance(message, Renewal):
                self.renewals.on_renewal(message, now)
            elif self.log_sync and isinstance(message, Synced):
                self.log_sync.on_reply(message)
        if self._pauses != self._known_pauses.newest:  # Another replica knew a newer order.
            self._note_pauses(self._known_pauses.newest)
            self.report(now)
        return guessed, declined

    def _on_welcome(self, welcome: Welcome) -> None:
        is_same_process = self.welcome is not None and self.welcome.boot_id == welcome.boot_id
        self.welcome = welcome
        self.num_fresh_starts += 1
        if not (welcome.resumed and is_same_process):  # The replica has nothing of this engine's.
            self._mark_all_closed()
            self._releases = []
            self.counters = Counters()
            self.load = 0.0
        self._is_flushing = False
        if self.renewals and self.log_sync:
            self.renewals.restart()
            self.log_sync.restart()
            self._is_flushed = False  # The scope's text is sent even if no session opens here.
        self.attachments = self._attachments_for(welcome) if self._attachments_for else None
        self._note_draining(welcome.draining)
        self._pauses = NEVER_PAUSED
        self._note_pauses(welcome.pauses)

    def _note_state(self, reply: StepReply, now: float) -> None:
        """Record what a reply says of the replica as a whole."""
        self.pass_s = reply.pass_s or self.pass_s
        self.overloaded = reply.overloaded
        self.load = reply.load
        self.retry_s = reply.retry_s
        if reply.no_room:
            self._turned_away_at = now
        if 0 in reply.lost:  # This is the reply to `flush`.
            self._is_flushed = True
        if self.attachments:
            self.attachments.acknowledged = reply.serial
        self._note_draining(reply.draining)
        self._note_pauses(reply.pauses)

    def _note_draining(self, draining: bool) -> None:
        if draining and not self.draining:
            logger.info("The draft service at %s is draining.", self.link.label)
        self.draining = draining

    def _note_pauses(self, pauses: Pauses) -> None:
        """Merge these orders into those that are known, and pause or resume if the result says."""
        known = self._known_pauses
        if any(pauses):
            self._pauses = self._pauses.merged(pauses)
            known.newest = known.newest.merged(pauses)
        paused = known.newest.is_paused
        if paused == self.link.paused:
            return
        news = "is paused" if paused else "has resumed"
        logger.info("The draft service at %s %s.", self.link.label, news)
        self.link.paused = paused
        if not paused:
            self.num_fresh_starts += 1
        for session in list(self._sessions.values()):
            self.release(session)

    def _take_tables(self, reply: StepReply) -> list[Session]:
        """Give each session its new table of guesses, and return those sessions."""
        if not reply.tables:
            return []
        guessed = []
        find = self._sessions.get
        for table in columns.read_tables(reply.tables):
            session = find(table[0])  # A table begins with its session's number.
            if session is not None:
                session.table = table
                session.num_losses = 0
                session.was_turned_away = False
                guessed.append(session)
        self.guessed.update(guessed)
        return guessed

    def _take_failures(self, reply: StepReply) -> list[Session]:
        """Handle the sessions that were declined, turned away or lost. Return the first two kinds.

        A lost session is left out, because a wait that is running can still open it again.
        """
        declined = []
        find = self._sessions.get
        for session in filter(None, map(find, reply.declined)):
            session.declined = True
            declined.append(session)
        for session in filter(None, map(find, reply.no_room)):
            session.was_turned_away = True
            session.num_losses = max(session.num_losses, TURNED_AWAY_LOSSES)
            declined.append(session)
        for session in filter(None, map(find, reply.no_room + reply.lost)):
            self._mark_closed(session)
            delay_steps = 2 ** min(session.num_losses, 16) - 1
            session.reopen_step = self._step_count + min(delay_steps, MAX_REOPEN_DELAY_STEPS)
            session.num_losses += 1
        return declined
