"""Runs an engine's step: from the tokens that the target has committed to the next drafts.

A step has five parts. `Stepper.step` is the blocking step, and calls them in this order:

1. `commit` appends each session's new tokens, and counts how much of its last draft was accepted.
2. `take_guesses` reads what the replicas have sent. A service that looks ahead has been guessing
   while the target verified, so the guess that this step needs may be here already.
3. `choose` gives each session its best draft at hand. A draft is *complete* if no wait could
   improve it, and *missing* otherwise.
4. `wait` asks the replicas for the missing drafts and waits for them, if the wait rule says so.
5. `report` tells each replica the new tokens and the drafts that are being verified, which is what
   it looks ahead from. It also publishes the new tokens to the scope's log.

In the mailbox step, the GPU chooses the drafts. The courier copies them into the sessions in place
of part 3, and calls the other parts itself.

**Whether a step waits** is decided in two stages. Before the step, `Stepper.wait_rule` gets a rule
from `Pacing.wait_rule`, if any replica can be waited for (see `pacing.py`). Once the missing drafts
are known, `Stepper._decide_waits` applies that rule. In the mailbox step a kernel applies it, and
the courier passes `wait` a rule that only repeats the kernel's decision.

The stepper has no socket or clock of its own, so tests can run it against services in one process.
"""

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

# A wait checks the health of its connections at least this often.
_MAX_POLL_S = 0.25


class _Share(NamedTuple):
    """One replica's sessions in a step. The replica is None for the sessions that have none."""

    replica: Replica | None
    sessions: list[Session]
    missing: list[Session]  # those that had no complete draft before any wait


class Stepper:
    """Opens, steps and releases an engine's sessions."""

    def __init__(
        self,
        options: ClientOptions,
        pool: Pool,
        clock: Callable[[], float],
        *,
        drafter: Drafter | None = None,
        num_in_lockstep: int = 1,
        gain_sampler: GainSampler | None = None,
        spelling: Spelling | None = None,
        has_endpoint: bool = True,
    ) -> None:
        """A courier passes no `drafter`, because its engine drafts on the GPU."""
        self.pool = pool
        self._options = options
        self._clock = clock
        self._drafter = drafter
        self._spelling = spelling or Spelling()
        self._has_endpoint = has_endpoint
        self._sessions: set[Session] = set()
        self._pacing = Pacing(options, num_in_lockstep)
        self._gain_sampler = gain_sampler or GainSampler(0)
        self._counters = EngineCounters()
        self.counters = self._counters.totals
        self._stats = StatsLog()
        self._last_step_end = 0.0
        # The last values seen of the log's `num_resets`, and of all replicas' `num_fresh_starts`.
        self._num_log_resets = 0
        self._num_fresh_starts = 0

        # The current step. `commit` sets or clears all of these.
        self._began_at = 0.0
        self._k = 1
        self._rules: dict[Replica | None, Rules] = {}
        self._unreported: dict[Replica | None, _Share] = {}  # set by `wait`, for `report`
        self._waits: dict[Replica | None, Wait] = {}  # empty unless the step waits

    def open(self, session: Session) -> None:
        """Start a session, and send its prompt to a replica if it may leave the engine."""
        request = session.admission
        if not self._has_endpoint:
            session.remote = False
        elif not session.remote:
            # A local request's answer must not be stored, or it would leave with the scope's log.
            session.admission = request.unwritten()
        if request.prediction is not None:
            self.count({"predictions": 1, "refused_predictions": not request.prediction})
        self._sessions.add(session)
        self._find_answer_ends([session])
        self.pool.open(session, self._clock())
        local_log = self.pool.local_log
        if self._drafter:
            index = local_log.indexer.index if local_log else None
            assert isinstance(index, AnswerIndex | None)
            answers = index if Access.READS_ANSWERS in request.access else None
            tokens = bytes(session.history)
            session.slot = self._drafter.open(tokens, self._options.ngram, answers, request.owner)
        if local_log:
            local_log.note_tokens([session])
        self._gain_sampler.begin(session)

    def release(self, sessions: Collection[Session]) -> None:
        """End these sessions, and publish the rest of their answers."""
        self._sessions.difference_update(sessions)
        for session in sessions:
            self._counters.add(self._gain_sampler.end(session))
            if self._drafter:
                self._drafter.close(session.slot)
        self._counters.hand_over(self.pool.replicas)
        self.pool.release(sessions, self._clock())
        if self.pool.local_log:
            self.pool.poll(self._clock())  # A `forget` may have come that covers these answers.
            self._publish(ended=sessions)

    def erase(self) -> None:
        """Erase the scope's answers on closing, since no later `forget` could reach them."""
        if self.pool.local_log:
            self.pool.local_log.clear()
        if alone := self._gain_sampler.alone:
            alone.update_answers([], horizon=-math.inf, is_erased=True)

    def count(self, counts: Mapping[str, float]) -> None:
        """Add to the counters of these names, for the engine as a whole."""
        self._counters.add(counts)

    def note_local(self, num_requests: int) -> None:
        """Count new local requests. The count is sent at once, since no step may follow."""
        self._counters.add({"kept_requests": num_requests})
        if replica := self._counters.hand_over(self.pool.replicas):
            replica.report(self._clock())

    def tend(self) -> bool:
        """Exchange the scope's text between steps. Return whether there is more to do at once.

        Call `take_guesses` first, which is what reads the replicas' messages.
        """
        self.pool.take_in(self._clock())
        self._publish(is_step=False)
        return self.pool.is_behind

    def step(self, new_tokens: dict[Session, bytes], k: int) -> None:
        """Commit each session's new tokens, and set its `draft` to at most k more."""
        self.commit(new_tokens, k)
        if k and self._gain_sampler.alone:
            self.count(self._gain_sampler.count_aided(new_tokens))
        self.take_guesses()
        self.pool.take_in(self._began_at)
        waited_s = 0.0
        if k and new_tokens:
            groups = self.pool.assign(new_tokens, self._began_at)
            for replica, sessions in groups.items():
                self.choose(sessions, replica)
            batch_size = len(new_tokens)
            waited_s = self.wait(groups, batch_size, self.wait_rule(batch_size))
        self.report(waited_s)

    # Part 1: commit the target's tokens.

    def commit(self, new_tokens: dict[Session, bytes], k: int) -> None:
        """Begin a step whose drafts have at most k tokens, and append each session's new tokens."""
        self._began_at = self._clock()
        if self._options.timeout_ms == "auto":
            self._observe_wait_gain(new_tokens)
        self._k = min(k, MAX_DRAFT_LEN)
        self._rules = {}
        self._unreported = {}
        self._waits = {}
        self._append_and_count(new_tokens)
        if self._drafter:
            self._drafter.append([session.slot for session in new_tokens], [*new_tokens.values()])
        if self.pool.local_log:
            self._find_answer_ends(new_tokens)
            self.pool.local_log.note_tokens(new_tokens)
        for replica in self.pool.replicas:
            replica.begin_step()
        self._observe_replicas()

    def _observe_wait_gain(self, new_tokens: dict[Session, bytes]) -> None:
        """Compare the drafts that the last step's wait brought with the fallbacks they replaced."""
        gains = [
            num_common(session.draft, tokens) - num_common(fallback, tokens)
            for wait in self._waits.values()
            for session, fallback in zip(wait.missing, wait.fallbacks, strict=True)
            if session.complete and (tokens := new_tokens.get(session))
        ]
        self._pacing.gain.observe(sum(gains), len(gains))

    def _append_and_count(self, new_tokens: dict[Session, bytes]) -> None:
        """Extend the histories, count what the target accepted, and clear the last drafts."""
        # Both are indexed by `Session.complete`: first the fallbacks, and then the complete drafts.
        num_accepted = [0, 0]
        num_drafts = [0, 0]
        by_origin: dict[tuple[str, Origin], int] = defaultdict(int)
        for session, tokens in new_tokens.items():
            if tokens:
                session.history += tokens
                if session.prediction:
                    right, wrong = session.prediction.follow(session.history)
                    self.count({"predicted_tokens": right, "mispredicted_tokens": wrong})
                complete = session.complete
                accepted = tokens[:-TOKEN_BYTES]  # The last token is the target's own.
                num_drafts[complete] += 1
                if accepted and (session.draft.startswith(accepted) or session.is_drawn):
                    count = len(accepted) // TOKEN_BYTES
                    num_accepted[complete] += count
                    by_origin[session.replica_label, session.origin] += count
            session.draft = b""
            session.confidences = b""
            session.complete = False
            session.declined = False
            session.is_drawn = False
        self._pacing.fallback.observe(num_accepted[False], num_drafts[False])
        self._pacing.complete.observe(num_accepted[True], num_drafts[True])
        self._counters.note_accepted(by_origin, self.pool.replicas)
        if self._last_step_end and any(num_drafts):
            self._pacing.observe_step(self._began_at - self._last_step_end)

    def _find_answer_ends(self, sessions: Iterable[Session]) -> None:
        """Look for the ends of these answers, which matter only to an engine with a scope."""
        if self.pool.retention:
            for session in sessions:
                session.end.read(session.history, self._spelling)

    def _observe_replicas(self) -> None:
        """Give `Pacing` what the replicas have last reported, taking the fastest and least busy."""
        replicas = self.pool.replicas
        up = [replica for replica in replicas if replica.link.is_up]
        self._pacing.pass_s = min([replica.pass_s for replica in replicas], default=0)
        self._pacing.load = min([replica.load for replica in up], default=0)
        self._pacing.looks_ahead = all(replica.looks_ahead for replica in up if replica.has_model)

    # Part 2: take in the service's guesses.

    def take_guesses(self) -> dict[Replica | None, set[Session]]:
        """Read what the replicas have sent. Return the sessions whose tables have changed.

        The sessions that have lost their tables are under None, and the others under their replica.
        """
        self.pool.poll(self._clock())
        emptied = self._drop_forgotten_guesses()
        num_fresh_starts = sum([replica.num_fresh_starts for replica in self.pool.replicas])
        if self._num_fresh_starts != num_fresh_starts:
            self._num_fresh_starts = num_fresh_starts
            self._pacing.reset()
        changed = self.pool.take_guessed()
        if emptied:
            changed[None] = emptied
        return changed

    def _drop_forgotten_guesses(self) -> set[Session]:
        """Drop the guesses that may have been copied from forgotten text. Return their sessions."""
        retention = self.pool.retention
        names = self.pool.maybe_forgotten
        if not (retention and names):
            return set()
        self.pool.maybe_forgotten = set()
        readers = {
            session
            for session in self._sessions
            if session.remote
            and not names.isdisjoint(session.admission.owner.names_in(retention.name))
        }
        for session in readers:
            self.pool.drop_guesses(session)
        return readers

    # Part 3: choose the drafts.

    def choose(self, sessions: Iterable[Session], replica: Replica | None) -> None:
        """Give each of this replica's sessions its best draft at hand."""
        choose(sessions, self._k, self.rules(replica), self._drafter)

    def rules(self, replica: Replica | None) -> Rules:
        """When a guess of this replica is complete in this step.

        Replicas may differ in their longest guess and in the time of a pass, so each has its rules.
        """
        rules = self._rules.get(replica)
        if rules is None:
            rules = Rules(
                max_len=self._max_guess_len(replica),
                min_confidence=self._pacing.min_confidence(replica.pass_s if replica else 0),
                trims=self._options.min_confidence not in ("auto", 0),
            )
            self._rules[replica] = rules
        return rules

    def _max_guess_len(self, replica: Replica | None) -> int:
        """The longest guess to expect. With 0, none is expected, and so no draft is missing.

        That is so without an endpoint, and for a replica that is up but has no model for us.
        """
        if replica is None:
            return MAX_DRAFT_LEN if self._has_endpoint else 0
        return replica.max_draft_len if replica.link.is_up else MAX_DRAFT_LEN

    # Part 4: decide whether to wait, and wait.

    def wait_rule(self, batch_size: int) -> WaitRule:
        """The rule for the next step's wait, whether the blocking step or a kernel applies it."""
        replicas = self._awaitable_replicas()
        if not replicas:
            return NO_WAIT
        return self._pacing.wait_rule(
            batch_size,
            responsive=any(replica.link.responsive for replica in replicas),
            overloaded=all(replica.overloaded for replica in replicas),
        )

    def wait(self, groups: Groups, batch_size: int, wait_rule: WaitRule) -> float:
        """Wait for the missing drafts if the rule says so. Return how long that took.

        Call this in every step that drafts, since it also records the groups for `report`.
        """
        shares = {replica: self._share_of(replica, group) for replica, group in groups.items()}
        self._unreported = shares
        self.counters.steps += 1
        num_missing = sum([len(share.missing) for share in shares.values() if share.replica])
        self._pacing.observe_batch(batch_size, num_missing)
        waits = self._decide_waits(shares, wait_rule)
        if not waits:
            return 0.0
        self._waits = {wait.replica: wait for wait in waits}
        # The replicas that are not waited for get their reports now, to start their look-ahead.
        for replica in shares.keys() - self._waits.keys():
            self._report_share(self._unreported.pop(replica), waited_s=0.0)
        return self._run_waits(waits, deadline=self._began_at + wait_rule.limit_s)

    def _decide_waits(
        self, shares: dict[Replica | None, _Share], wait_rule: WaitRule
    ) -> list[Wait]:
        """Make the wait decision. Return a `Wait` for each replica to wait for, or none at all."""
        if not wait_rule.limit_s:
            return []
        waits = []
        for replica in self._awaitable_replicas():
            share = shares.get(replica)
            if share and share.missing:
                waits.append(Wait(replica, share.sessions, share.missing))
        num_missing = sum([len(wait.missing) for wait in waits])
        return waits if num_missing >= wait_rule.min_missing else []

    def _awaitable_replicas(self) -> list[Replica]:
        """The replicas that a step may wait for.

        A silent replica would spoil a wait for the others, and so would an overloaded one, which
        counts only with `auto`. Each kind is left out unless there are no others.
        """
        up = [replica for replica in self.pool.replicas if replica.link.is_up and replica.has_model]
        responsive = [replica for replica in up if replica.link.responsive] or up
        if self._options.timeout_ms != "auto":
            return responsive
        return [replica for replica in responsive if not replica.overloaded] or responsive

    def _share_of(self, replica: Replica | None, sessions: list[Session]) -> _Share:
        if not self._max_guess_len(replica):
            return _Share(replica, sessions, missing=[])
        missing = [session for session in sessions if not session.complete]
        return _Share(replica, sessions, missing)

    def _run_waits(self, waits: list[Wait], deadline: float) -> float:
        """Wait for all of these replicas at the same time. Return how long that took."""
        started = self._clock()
        now = started
        while now < deadline:
            active = [wait for wait in waits if wait.is_active]
            if not active:
                break
            if asking := [wait for wait in active if wait.must_ask]:
                for wait in asking:
                    wait.ask(self._step_message(wait.replica, due_s=deadline - now), now)
                continue
            transports = [wait.replica.link.transport for wait in active]
            self.pool.network.wait(transports, min(deadline - now, _MAX_POLL_S))
            now = self._clock()
            for wait in active:
                wait.receive(now, self.choose)
            # The fewer drafts can still come, the less time they are worth.
            num_awaited = sum(len(wait.awaited) for wait in active)
            deadline = min(deadline, now + self._pacing.patience_s(num_awaited))
        return now - started

    # Part 5: report to the replicas.

    def report(self, waited_s: float, timed_out: bool = False) -> None:
        """End a step whose wait took this long, and tell the replicas what the target verifies."""
        self._observe_wait(waited_s, timed_out)
        self.counters.wait_seconds += waited_s
        for share in self._unreported.values():
            self._report_share(share, waited_s)
        # The rest comes after the reports, so that it runs while the service looks ahead.
        self._counters.add(self._gain_sampler.follow(self._k))
        self._counters.add({"step_seconds": self._pacing.step_s})
        self._counters.hand_over(self.pool.replicas)
        self._publish()
        now = self._clock()
        self._last_step_end = now
        self.pool.keep_in_touch(now)
        self._stats.note(self.counters, self.pool.replicas if self._has_endpoint else None, now)

    def _observe_wait(self, waited_s: float, timed_out: bool) -> None:
        """Tell `Pacing` how this step's wait went, if there was one."""
        waits = self._waits.values()
        num_completed = sum([session.complete for wait in waits for session in wait.missing])
        if not (num_completed or waited_s):
            return
        timed_out = timed_out or any(wait.awaited for wait in waits)
        self._pacing.observe_wait(waited_s, num_completed, timed_out)
        if retry_s := min([wait.retry_s for wait in waits], default=0):
            self._pacing.retry_within(retry_s)

    def _report_share(self, share: _Share, waited_s: float) -> None:
        """Count one replica's drafts, and send it those that it has not heard during a wait."""
        replica, sessions, missing = share
        paused = any(each.link.paused and each.link.is_reachable for each in self.pool.replicas)
        self._counters.note_drafts(replica, sessions, missing, paused)
        self._counters.hand_over(self.pool.replicas)
        if replica is None:
            return
        replica.counters.steps += 1
        replica.counters.wait_seconds += waited_s
        if replica.has_model:
            message = self._step_message(replica, due_s=self._pacing.step_s)
            message.waited_s = waited_s
            wait = self._waits.get(replica)
            unreported = wait.unreported() if wait else sessions
            replica.send(message, unreported, awaited=(), now=self._clock())

    def _step_message(self, replica: Replica, due_s: float) -> Step:
        """A `Step` that says what guesses are wanted and how soon, and has no sessions yet."""
        rules = self.rules(replica)
        k = max(min(self._k, rules.max_len), 1)
        return Step(k=k, min_confidence=rules.min_confidence, due_s=due_s)

    def _publish(self, ended: Collection[Session] | None = None, *, is_step: bool = True) -> None:
        """Add new tokens to the scope's log, and exchange text with the replicas.

        With `ended`, only those sessions' tokens are added, and the call does not count as a step.
        """
        local_log = self.pool.local_log
        if local_log is None:
            return
        chunks = local_log.publish(ended)
        now = self._clock()
        self.pool.sync(chunks, now, is_step=is_step and ended is None)
        if alone := self._gain_sampler.alone:
            is_erased = self._num_log_resets != local_log.num_resets
            self._num_log_resets = local_log.num_resets
            alone.update_answers(chunks, local_log.retention.lease.horizon(now), is_erased)


class Wait:
    """One replica's part in a step's wait."""

    def __init__(self, replica: Replica, sessions: list[Session], missing: list[Session]) -> None:
        """`sessions` are all that the replica has in this step, and `missing` are among them."""
        self.replica = replica
        self.missing = missing
        self.fallbacks = [session.draft for session in missing]  # their drafts before the wait
        self.awaited = set(missing)  # those whose drafts may still come
        self.retry_s = 0.0  # from the last `StepReply` that declined any drafts
        self._sessions = sessions
        self._unsent = sessions  # those that the next `ask` must send

    @property
    def is_active(self) -> bool:
        return bool(self.awaited) and self.replica.link.is_up

    @property
    def must_ask(self) -> bool:
        return bool(self._unsent) and self.replica.link.limits is not None

    def ask(self, step: Step, now: float) -> None:
        """Send the unsent sessions, and stop awaiting any that the replica cannot draft for."""
        sent = self.replica.send(step, self._unsent, self.awaited, now)
        if len(sent) < len(self._unsent):
            self.awaited -= set(self._unsent).difference(sent)
        self._unsent = []
        if self.awaited:
            self.replica.link.responsive = False  # until anything arrives

    def receive(self, now: float, choose: Callable[[Iterable[Session], Replica], None]) -> None:
        """Read the replica's messages, and `choose` again for the sessions with new guesses."""
        num_fresh_starts = self.replica.num_fresh_starts
        guessed, declined = self.replica.poll(now)
        arrived = self.awaited.intersection(guessed)
        choose(arrived, self.replica)
        self.awaited.difference_update([s for s in arrived if s.complete], declined)
        if declined:
            self.retry_s = self.replica.retry_s
        # A replica that has lost all of our sessions, or an awaited one, gets them again at once.
        if num_fresh_starts != self.replica.num_fresh_starts:
            self._unsent = self._sessions
        else:
            self._unsent = [s for s in self.missing if not s.number and s in self.awaited]

    def unreported(self) -> list[Session]:
        """The sessions whose drafts the replica has not heard. `ask` has sent the others'."""
        unreported = {*self.missing, *self._unsent}
        return [session for session in self._sessions if session in unreported]
