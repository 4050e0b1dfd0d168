"""An engine, as the service sees it."""

from __future__ import annotations

from dataclasses import dataclass, field

from starsd_vllm.protocol.messages import (
    ACKNOWLEDGE_S,
    MAX_SESSIONS_PER_ENGINE,
    Answer,
    Counters,
    Step,
    Target,
)
from starsd_vllm.recent import RecentSum
from starsd_vllm.service.session import Session

# Tables go out once more than this part of an engine's time has passed. The rest covers the link.
PUSH_AFTER = 0.5
# Then they are renewed at most this often, since the engine must unpack them all.
PUSH_INTERVAL = 0.25


@dataclass(eq=False)
class Engine:
    tenant: str
    tag: bytes
    name: str
    weight: float
    peer: bytes  # its connection's routing id
    met_at: float
    heard_at: float
    target: Target | None = None
    step: str = ""  # the kind that it uses
    serial: int = 0
    sessions: dict[int, Session] = field(default_factory=dict)
    counters: Counters = field(default_factory=Counters)

    # Dicts serve as ordered sets.
    busy: dict[Session, None] = field(default_factory=dict)  # with work to do
    awaited: dict[Session, None] = field(default_factory=dict)
    ready: dict[Session, None] = field(default_factory=dict)  # awaited, and now complete
    changed: dict[Session, None] = field(default_factory=dict)  # with other unsent guesses
    # Session numbers for the next answer.
    declined: set[int] = field(default_factory=set)
    lost: set[int] = field(default_factory=set)
    push_at: float = 0.0
    push_interval_s: float = 0.0
    answered_at: float = 0.0
    is_owed_answer: bool = False  # even an empty one

    # In tokens: what it has had lately, and what full drafts for all its steps would have taken.
    usage: RecentSum = field(default_factory=RecentSum)
    demand: RecentSum = field(default_factory=RecentSum)

    def on_step(self, step: Step, now: float) -> None:
        if step.counters is not None:
            self.counters = step.counters
        self.is_owed_answer |= step.serial != self.serial
        self.serial = step.serial
        if step.updates:
            self.push_at = now + PUSH_AFTER * step.due_s
            self.push_interval_s = PUSH_INTERVAL * step.due_s

    def review(self, session: Session) -> None:
        """After a change: answer if the session's awaited draft is ready, and note its work."""
        if session.awaited and session.has_draft:
            session.awaited = False
            self.changed.pop(session, None)
            self.ready[session] = None
        _include(self.awaited, session, session.awaited)
        _include(self.busy, session, session.has_work)

    def remove(self, session: Session) -> None:
        del self.sessions[session.number]
        for group in (self.busy, self.awaited, self.ready, self.changed):
            group.pop(session, None)

    def take_answer(self, now: float, pass_s: float) -> Answer | None:
        """Look-ahead is held back until it is finished or nearly due, to spare the engine."""
        if self.changed and (not self.busy or now + pass_s >= self.push_at):
            self.ready |= self.changed
            self.changed.clear()
            self.push_at = now + self.push_interval_s
        overdue = self.heard_at > self.answered_at + ACKNOWLEDGE_S
        if not (self.ready or self.declined or self.lost or overdue or self.is_owed_answer):
            return None
        self.is_owed_answer = False
        answer = Answer(
            [session.table() for session in self.ready],
            list(self.declined)[:MAX_SESSIONS_PER_ENGINE],
            list(self.lost)[:MAX_SESSIONS_PER_ENGINE],
            pass_s,
            serial=self.serial,
        )
        self.ready, self.declined, self.lost, self.answered_at = {}, set(), set(), now
        return answer


def _include(group: dict[Session, None], session: Session, included: bool) -> None:
    if included:
        group[session] = None
    else:
        group.pop(session, None)
