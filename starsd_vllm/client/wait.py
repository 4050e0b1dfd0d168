"""One replica's part in a step's wait."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from starsd_vllm.client.replica import Replica
from starsd_vllm.client.session import Session
from starsd_vllm.protocol.messages import Step


class Wait:
    def __init__(self, replica: Replica, sessions: list[Session], wanted: list[Session]) -> None:
        self.replica = replica
        self.wanted = wanted
        self.fallbacks = [session.draft for session in wanted]
        self.awaited = set(wanted)  # those that may still come
        self.retry_s = 0.0  # as in `Answer`
        self._sessions = self._unsent = sessions

    @property
    def goes_on(self) -> bool:
        return bool(self.awaited) and self.replica.link.is_up

    @property
    def has_question(self) -> bool:
        return bool(self._unsent) and self.replica.link.limits is not None

    def ask(self, step: Step, now: float) -> None:
        sent = self.replica.send(step, self._unsent, self.awaited, now)
        if len(sent) < len(self._unsent):
            self.awaited -= set(self._unsent).difference(sent)
        self._unsent = []
        if self.awaited:
            self.replica.link.responsive = False

    def receive(self, now: float, choose: Callable[[Iterable[Session], Replica], None]) -> None:
        num_welcomes = self.replica.num_welcomes
        answered, declined = self.replica.poll(now)
        choose(arrived := self.awaited.intersection(answered), self.replica)
        self.awaited.difference_update([s for s in arrived if s.complete], declined)
        if declined:
            self.retry_s = self.replica.retry_s
        # A service that has lost a session, or all of them, gets it again within the wait.
        if num_welcomes != self.replica.num_welcomes:
            self._unsent = self._sessions
        else:
            self._unsent = [s for s in self.wanted if not s.number and s in self.awaited]

    def untold(self) -> list[Session]:
        """The sessions whose drafts the replica has not heard."""
        untold = {*self.wanted, *self._unsent}
        return [session for session in self._sessions if session in untold]
