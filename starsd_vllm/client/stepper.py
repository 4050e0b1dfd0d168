"""An engine's step: commit, take guesses, choose, wait if that pays, and report."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from starsd_vllm.client.choice import Rules, choose
from starsd_vllm.client.counters import EngineCounters, StatsLog
from starsd_vllm.client.live_gain import GainSampler
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.client.pacing import NO_WAIT, Pacing, WaitRule
from starsd_vllm.client.pool import Groups, Pool
from starsd_vllm.client.replica import Replica
from starsd_vllm.client.session import Access, Origin, Session, Spelling
from starsd_vllm.drafting.host import AnswerIndex, Drafter
from starsd_vllm.protocol.messages import MAX_DRAFT_LEN, Step
from starsd_vllm.protocol.tokens import TOKEN_BYTES, num_common

# A wait looks at the connection's health at least this often.
_MAX_POLL_S = 0.25


class _Share(NamedTuple):
    """One replica's part in a step."""

    replica: Replica | None
    sessions: list[Session]
    missing: list[Session]  # those with no whole draft at hand


class Stepper:
    """`step` is the blocking step. A courier calls its parts, and leaves the choice to the device.

    It has no socket or clock of its own, so tests can run it against services in memory.
    """

    def __init__(
        self,
        options: ClientOptions,
        pool: Pool,
        clock: Callable[[], float],
        *,
        drafter: Drafter | None = None,
        num_in_lockstep: int = 1,
        comparison: GainSampler | None = None,
        spelling: Spelling | None = None,
        has_endpoint: bool = True,
    ) -> None:
        self._spelling = spelling or Spelling()
        self._has_endpoint = has_endpoint
        self._sessions: set[Session] = set()
        self._counters = EngineCounters()
        self._comparison = comparison or GainSampler(0)
        self.counters = self._counters.totals
        self.pool = pool
        self._options = options
        self._clock = clock
        self._drafter = drafter  # a courier has none
        self._num_erasures = 0
        self._pacing = Pacing(options, num_in_lockstep)
        self._stats = StatsLog()
        self._began_at = self._last_step_end = 0.0
        self._num_welcomes = 0
        self._k = 1
        self._rules: dict[Replica | None, Rules] = {}  # of this step
        # Between `wait` and `report`:
        self._untold: dict[Replica | None, _Share] = {}
        self._waits: dict[Replica | None, Wait] = {}

    def open(self, session: Session) -> None:
        request = session.admission
        if not self._has_endpoint:
            session.remote = False
        elif not session.remote:  # its answer would leave the engine with the log
            session.admission = request.unwritten()
        if request.prediction is not None:
            self.count({"predictions": 1, "refused_predictions": not request.prediction})
        self._sessions.add(session)
        self._find_ends([session])
        self.pool.open(session, self._clock())
        if self._drafter:
            index = self.pool.local_log and self.pool.local_log.indexer.index
            assert isinstance(index, AnswerIndex | None)
            answers = index if Access.READS_ANSWERS in request.access else None
            tokens = bytes(session.history)
            ngram = self._options.ngram
            session.slot = self._drafter.open(tokens, ngram, answers, request.owner)
        if self.pool.local_log:
            self.pool.local_log.note_tokens([session])
        self._comparison.begin(session)

    def release(self, sessions: Collection[Session]) -> None:
        self._sessions.difference_update(sessions)
        for session in sessions:
            self._counters.add(self._comparison.end(session))
            if self._drafter:
                self._drafter.close(session.slot)
        self._counters.place(self.pool.replicas)
        self.pool.release(sessions, self._clock())
        if self.pool.local_log:
            self.pool.poll(self._clock())
            self._publish(sessions)

    def erase(self) -> None:
        """Erase the scope's answers on closing, since no later `forget` could reach them."""
        if self.pool.local_log:
            self.pool.local_log.clear()
        if alone := self._comparison.alone:
            alone.follow([], -math.inf, is_erased=True)

    def count(self, counts: Mapping[str, float]) -> None:
        """Add to the counters of these names, for the engine as a whole."""
        self._counters.add(counts)

    def note_kept(self, num_requests: int) -> None:
        """Count requests that stay in the engine, and report at once, since it may go idle."""
        self._counters.add({"kept_requests": num_requests})
        if replica := self._counters.place(self.pool.replicas):
            replica.report(self._clock())

    def step(self, new_tokens: dict[Session, bytes], k: int) -> None:
        """Commit each session's new tokens, and set its `draft` to at most k more."""
        self.commit(new_tokens, k)
        if k and self._comparison.alone:
            self.count(self._comparison.weigh(new_tokens))
        self.take_guesses()
        self.pool.take_in(self._began_at)
        waited_s = 0.0
        if k and new_tokens:
            groups = self.pool.assign(new_tokens, self._began_at)
            for replica, sessions in groups.items():
                self.choose(sessions, replica)
            waited_s = self.wait(groups, len(new_tokens), self.wait_rule(len(new_tokens)))
        self.report(waited_s)

    def commit(self, new_tokens: dict[Session, bytes], k: int) -> None:
        """Begin a step whose drafts have at most k tokens."""
        now = self._began_at = self._clock()
        if self._options.timeout_ms == "auto":
            self._observe_gain(new_tokens)
        self._k = min(k, MAX_DRAFT_LEN)
        self._untold = {}
        self._waits = {}
        self._rules = {}
        # Each has a count for the fallbacks, and one for the complete drafts.
        accepted = [0, 0]
        drafts = [0, 0]
        by_origin: dict[tuple[str, Origin], int] = defaultdict(int)
        for session, tokens in new_tokens.items():
            if tokens:
                session.history += tokens
                if session.prediction:
                    right, wrong = session.prediction.follow(session.history)
                    self.count({"predicted_tokens": right, "mispredicted_tokens": wrong})
                complete = session.complete
                drafted = tokens[:-TOKEN_BYTES]
                drafts[complete] += 1
                if drafted and (session.draft.startswith(drafted) or session.is_drawn):
                    count = len(drafted) // TOKEN_BYTES
                    accepted[complete] += count
                    by_origin[session.placed_at, session.origin] += count
            session.draft = session.confidences = b""
            session.complete = session.declined = session.is_drawn = False
        if self._drafter:
            self._drafter.append([session.slot for session in new_tokens], [*new_tokens.values()])
        if self.pool.local_log:
            self._find_ends(new_tokens)
            self.pool.local_log.note_tokens(new_tokens)
        for replica in self.pool.replicas:
            replica.begin_step()
        self._pacing.pass_s = min([replica.pass_s for replica in self.pool.replicas], default=0)
        up = [replica for replica in self.pool.replicas if replica.link.is_up]
        self._pacing.load = min([replica.load for replica in up], default=0)
        self._pacing.looks_ahead = all(replica.looks_ahead for replica in up if replica.has_model)
        self._pacing.fallback.observe(accepted[False], drafts[False])
        self._pacing.complete.observe(accepted[True], drafts[True])
        self._counters.note_accepted(by_origin, self.pool.replicas)
        if self._last_step_end and any(drafts):
            self._pacing.observe_step(now - self._last_step_end)

    def take_guesses(self) -> dict[Replica | None, set[Session]]:
        """Take in what the replicas have sent. Return the sessions that have new tables."""
        self.pool.poll(self._clock())
        emptied = self._drop_doubted()
        num_welcomes = sum([replica.num_welcomes for replica in self.pool.replicas])
        if self._num_welcomes != num_welcomes:
            self._num_welcomes = num_welcomes
            self._pacing.reset()
        return self.pool.take_guessed() | ({None: emptied} if emptied else {})

    def tend(self) -> bool:
        """Between steps, after `take_guesses`. Return whether there is more to do."""
        self.pool.take_in(self._clock())
        self._publish(is_step=False)
        return self.pool.is_behind

    def rules(self, replica: Replica | None) -> Rules:
        """A replica's limit and pass time apply to its own sessions only."""
        if (rules := self._rules.get(replica)) is None:
            rules = self._rules[replica] = Rules(
                self._max_len(replica),
                self._pacing.min_confidence(replica.pass_s if replica else 0),
                trims=self._options.min_confidence not in ("auto", 0),
            )
        return rules

    def choose(self, sessions: Iterable[Session], replica: Replica | None) -> None:
        choose(sessions, self._k, self.rules(replica), self._drafter)

    def wait(self, groups: Groups, batch_size: int, wait_rule: WaitRule) -> float:
        """Wait for the incomplete drafts, if the terms are met. Return how long that took."""
        shares = self._untold = {
            replica: _Share(
                replica, group, [s for s in group if not s.complete and self._max_len(replica)]
            )
            for replica, group in groups.items()
        }
        self.counters.steps += 1
        num_missing = sum([len(share.missing) for share in shares.values() if share.replica])
        self._pacing.observe_batch(batch_size, num_missing)
        if not wait_rule.limit_s:
            return 0.0
        waits = [
            Wait(replica, share.sessions, share.missing)
            for replica in self._awaitable()
            if (share := shares.get(replica)) and share.missing
        ]
        if sum([len(wait.wanted) for wait in waits]) < wait_rule.min_missing:
            return 0.0
        self._waits = {wait.replica: wait for wait in waits}
        for replica in shares.keys() - self._waits.keys():  # their look-ahead begins at once
            self._tell(shares.pop(replica), 0.0)
        return self._wait(waits, self._began_at + wait_rule.limit_s)

    def report(self, waited_s: float, timed_out: bool = False) -> None:
        """End a step that held the engine this long. Say which drafts are being verified."""
        waits = self._waits.values()
        num_completed = sum([session.complete for wait in waits for session in wait.wanted])
        if num_completed or waited_s:
            timed_out = timed_out or any(wait.awaited for wait in waits)
            self._pacing.observe_wait(waited_s, num_completed, timed_out)
            if retry_s := min([wait.retry_s for wait in waits], default=0):
                self._pacing.retry_within(retry_s)
        self.counters.wait_seconds += waited_s
        for share in self._untold.values():
            self._tell(share, waited_s)
        self._counters.add(self._comparison.follow(self._k))  # while the service looks ahead
        self._counters.add({"step_seconds": self._pacing.step_s})
        self._counters.place(self.pool.replicas)
        self._publish()
        now = self._last_step_end = self._clock()
        self.pool.keep_in_touch(now)
        self._stats.note(self.counters, self.pool.replicas if self._has_endpoint else None, now)

    def wait_rule(self, batch_size: int) -> WaitRule:
        """The terms for the next `wait`, whether the blocking step or a device applies them."""
        replicas = self._awaitable()
        if not replicas:
            return NO_WAIT
        return self._pacing.wait_rule(
            batch_size,
            responsive=any(replica.link.responsive for replica in replicas),
            overloaded=all(replica.overloaded for replica in replicas),
        )

    def _find_ends(self, sessions: Iterable[Session]) -> None:
        if self.pool.retention:
            for session in sessions:
                session.end.read(session.history, self._spelling)

    def _max_len(self, replica: Replica | None) -> int:
        """The longest guess that this replica sends, or 0 if it is up and has no model for us."""
        if replica is None:
            return MAX_DRAFT_LEN * self._has_endpoint
        return replica.max_draft_len if replica.link.is_up else MAX_DRAFT_LEN

    def _publish(self, ended: Collection[Session] | None = None, *, is_step: bool = True) -> None:
        if (local_log := self.pool.local_log) is None:
            return
        chunks = local_log.publish(ended)
        now = self._clock()
        self.pool.sync(chunks, now, is_step=is_step and ended is None)
        if alone := self._comparison.alone:
            is_erased = self._num_erasures != local_log.num_erasures
            self._num_erasures = local_log.num_erasures
            alone.follow(chunks, local_log.retention.lease.horizon(now), is_erased)

    def _drop_doubted(self) -> set[Session]:
        """Drop the guesses that may have forgotten text. Return their sessions."""
        if not ((retention := self.pool.retention) and (names := self.pool.doubted)):
            return set()
        self.pool.doubted = set()
        readers = {
            session
            for session in self._sessions
            if session.remote
            and not names.isdisjoint(session.admission.owner.names_in(retention.name))
        }
        for session in readers:
            self.pool.start_over(session)
        return readers

    def _observe_gain(self, new_tokens: dict[Session, bytes]) -> None:
        """Compare the drafts that the last wait brought with those that they replaced."""
        gains = [
            num_common(session.draft, tokens) - num_common(replaced, tokens)
            for wait in self._waits.values()
            for session, replaced in zip(wait.wanted, wait.fallbacks, strict=True)
            if session.complete and (tokens := new_tokens.get(session))
        ]
        self._pacing.gain.observe(sum(gains), len(gains))

    def _awaitable(self) -> list[Replica]:
        """A wait leaves out a silent or overloaded replica, which would spoil it for the others."""
        up = [replica for replica in self.pool.replicas if replica.link.is_up and replica.has_model]
        responsive = [replica for replica in up if replica.link.responsive] or up
        if self._options.timeout_ms != "auto":
            return responsive
        return [replica for replica in responsive if not replica.overloaded] or responsive

    def _wait(self, waits: list[Wait], deadline: float) -> float:
        """Wait once, for all replicas together. Return how long that took."""
        started = now = self._clock()
        while now < deadline and (going := [wait for wait in waits if wait.goes_on]):
            if asking := [wait for wait in going if wait.has_question]:
                for wait in asking:
                    wait.ask(self._message(wait.replica, deadline - now), now)
                continue
            transports = [wait.replica.link.transport for wait in going]
            self.pool.network.wait(transports, min(deadline - now, _MAX_POLL_S))
            now = self._clock()
            for wait in going:
                wait.receive(now, self.choose)
            num_awaited = sum(len(wait.awaited) for wait in going)
            deadline = min(deadline, now + self._pacing.patience_s(num_awaited))
        return now - started

    def _tell(self, share: _Share, waited_s: float) -> None:
        replica, sessions, missing = share
        paused = any(each.link.paused and each.link.is_reachable for each in self.pool.replicas)
        self._counters.note_drafts(replica, sessions, missing, paused)
        self._counters.place(self.pool.replicas)
        if replica:
            replica.counters.steps += 1
            replica.counters.wait_seconds += waited_s
        if replica and replica.has_model:
            message = self._message(replica, self._pacing.step_s)
            message.waited_s = waited_s
            wait = self._waits.get(replica)
            untold = wait.untold() if wait else sessions
            replica.send(message, untold, (), self._clock())

    def _message(self, replica: Replica, due_s: float) -> Step:
        max_len, min_confidence, *_ = self.rules(replica)
        return Step(k=max(min(self._k, max_len), 1), min_confidence=min_confidence, due_s=due_s)


class Wait:
    """One replica's part in a step's wait."""

    def __init__(self, replica: Replica, sessions: list[Session], wanted: list[Session]) -> None:
        self.replica = replica
        self.wanted = wanted
        self.fallbacks = [session.draft for session in wanted]
        self.awaited = set(wanted)  # those that may still come
        self.retry_s = 0.0  # as in `StepReply`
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
        guessed, declined = self.replica.poll(now)
        arrived = self.awaited.intersection(guessed)
        choose(arrived, self.replica)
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
