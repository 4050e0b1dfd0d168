"""The service without its I/O: messages and a time go in, passes and messages come out."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import os
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from starsd_vllm.errors import without_text
from starsd_vllm.learning.interface import TOTALS as LEARNING_TOTALS
from starsd_vllm.logs import plain
from starsd_vllm.memory.shelves import Memory
from starsd_vllm.protocol import columns, messages
from starsd_vllm.protocol.codec import ProtocolError, VersionError, decode_from_engine
from starsd_vllm.protocol.messages import Hello, Refusal, ServiceMessage, Step, StepReply, Tables
from starsd_vllm.protocol.scopes import MEMORY_ONLY
from starsd_vllm.security.keys import OPERATOR
from starsd_vllm.security.users import is_guest
from starsd_vllm.service.forgetting import Forgetting
from starsd_vllm.service.intake import Intake
from starsd_vllm.service.options import ServiceOptions
from starsd_vllm.service.orders import OPERATORS_KEY, Pausing, list_scopes
from starsd_vllm.service.outbox import News
from starsd_vllm.service.registry import OTHER_USER, UNNAMED, Engine, Registry
from starsd_vllm.service.saver import Saver
from starsd_vllm.service.syncing import sync
from starsd_vllm.service.totals import EngineTotals, Histogram, Totals
from starsd_vllm.sources.interface import MAX_TABLES, Source, Wanted
from starsd_vllm.sources.ledger import Ledger, Slots

logger = logging.getLogger(__name__)

# An engine's record outlives its sessions by this factor.
ENGINE_TIMEOUT_FACTOR = 10
UPKEEP_INTERVAL_S = 0.05
# After a longer gap, as when the process was frozen, text may have expired. So upkeep comes first.
MAX_UPKEEP_DELAY_S = 1.0
# A draining service does not wait for sessions that have been quiet for this long.
QUIET_S = 2.0
# Learning may take this much time for each second of passes: while those look ahead for unlikely
# outcomes, which can fill any idle time, and while they have better work.
LEARNING_SHARE, BUSY_LEARNING_SHARE = 0.1, 0.02

_TOO_LARGE = (
    f"a message may have {messages.MAX_SESSIONS_PER_ENGINE} frames of hidden states at most, with "
    f"{messages.MAX_STATES_BYTES >> 20} MiB in all"
)


class Core:
    def __init__(self, source: Source, options: ServiceOptions, offset_s: float = 0.0) -> None:
        """The calendar's time is `offset_s` later than the times that this is told."""
        ledger = Ledger.empty(source.num_slots, source.max_len)
        self.source = source
        self.memory = memory = Memory(options, offset_s)
        source.start(ledger)
        self.registry = registry = Registry(
            options.model or MEMORY_ONLY, source, memory, os.urandom(8)
        )
        self.forgetting = Forgetting(memory, registry, self._reply)
        self.pausing = Pausing(memory, registry.all_engines, self._follow_pause)
        self.saver: Saver | None = None  # under --state-dir
        self.waits, self.log_lags = Histogram(), Histogram()
        memory.on_eviction = lambda scope: self._dismiss(lambda engine: engine.scope == scope)
        self.totals, self.engine_totals = Totals(), EngineTotals(registry.all_engines)
        self._intake = intake = Intake(source, memory, ledger, registry, self.totals)
        self.sessions, self.fairness, self._outbox = intake.sessions, intake.fairness, intake.outbox
        self.launched_at: float | None = None  # of the running pass
        self.num_failures = 0  # of passes, in a row
        self._session_timeout_s = options.session_timeout_s
        self._replies: list[tuple[bytes, ServiceMessage]] = []
        self._due_at = self._upkeep_at = 0.0
        self._deaf_s = 0.0  # how long a pass may have held up the messages that are now arriving
        self._slice_s = self._passes_s = 0.0  # of learning's last slice, and of the passes since

    def all_totals(self) -> dict[str, float]:
        learning = self.source.learning
        learned = learning.totals if learning else dict.fromkeys(LEARNING_TOTALS, 0)
        return {**dataclasses.asdict(self.totals), **self.source.report().totals, **learned}

    def receive(self, peer: bytes, tenant: str | None, frames: list[bytes], now: float) -> None:
        """A tenant of None is one whose key has been revoked. No frames stand for too many."""
        self.totals.received_bytes += sum(map(len, frames))
        if tenant is None:
            self._reply(peer, Refusal("revoked", "its key_file has been revoked."))
            return
        if now > self._upkeep_at + MAX_UPKEEP_DELAY_S:
            self.keep_up(now)
        try:
            if not frames:
                raise ProtocolError(_TOO_LARGE)
            message = decode_from_engine(frames[0])
            if tenant == OPERATOR and not isinstance(message, messages.Pause):
                self._reply(peer, OPERATORS_KEY)
            elif isinstance(message, Hello):
                self._greet(peer, tenant, message, now)
            elif isinstance(message, messages.Order):
                self._obey(peer, tenant, message, now)
            elif (engine := self.registry.find(peer, tenant, now)) is None:
                self._reply(peer, Refusal(messages.UNKNOWN_ENGINE, "say hello first."))
            elif isinstance(message, Step):
                self._on_step(engine, message, frames[1:], now)
            elif engine.scope and isinstance(message, messages.Renew):
                self.forgetting.renew(engine, message, now)
            elif engine.scope and isinstance(message, messages.Sync):
                self._on_sync(engine, message, now)
        except VersionError as error:
            self._reply(peer, refusal := Refusal("version", f"{error}."))
            self.registry.log_refusal(UNNAMED, refusal, now)
            self.registry.note_refused(UNNAMED, refusal, now)
        except ProtocolError as error:
            self._reply(peer, Refusal("protocol", f"{error}."))

    def launch(self, now: float) -> bool:
        """Start the next pass. Return whether there was any work."""
        self._deaf_s = 0.0
        try:
            work = self.source.launch(now)
            if not work:
                return False
            self.launched_at = now
            self._due_at = now + self.source.cost.pass_s(work)
        except Exception as error:
            self._fail(error)
        return True

    def may_learn(self) -> bool:
        """Ask while no pass is running."""
        source = self.source
        if not (source.learning and source.learning.has_work()):
            return False
        share = BUSY_LEARNING_SHARE if source.has_likely_work() else LEARNING_SHARE
        return share * self._passes_s > self._slice_s or not source.busy().any()

    def note_slice(self, seconds: float) -> None:
        """Record a slice of learning, which has held up the steps that arrived meanwhile."""
        self._deaf_s, self._slice_s, self._passes_s = seconds, seconds, 0.0

    def remaining_s(self, now: float) -> float:
        """How much longer the running pass should take, by the model of costs."""
        return 0 if self.launched_at is None else max(0, self._due_at - now)

    def collect(self, now: float) -> None:
        """End the running pass, if it is done."""
        if self.launched_at is None:
            return
        try:
            if not self.source.is_done():
                return
            outcome = self.source.collect()
        except Exception as error:
            self._fail(error)
            return
        totals, seconds = self.totals, now - self.launched_at
        self.launched_at, self.num_failures = None, 0
        self._deaf_s = 0.0 if self.source.overlaps else seconds
        self._passes_s += seconds
        self.source.cost.observe(outcome.num_tokens, outcome.work, seconds)
        self._intake.deadlines.observe(outcome)
        totals.passes += 1
        totals.shared_passes += outcome.num_engines > 1
        totals.pass_seconds += seconds
        totals.pass_seconds_squared += seconds**2
        for engine, slots in self.sessions.by_engine(outcome.guessed).items():
            self._outbox.hold(engine, slots)
        for engine, slots in self.sessions.by_engine(outcome.completed).items():
            self.sessions.complete(engine, slots)
            self._outbox.hurry(engine, slots)

    def take_messages(self, now: float) -> list[tuple[bytes, ServiceMessage]]:
        replies, self._replies = self._replies, []
        if not self._outbox:
            return replies
        busy = self.source.busy()
        if due := self._outbox.take(busy, self.remaining_s(now) or self.source.cost.pass_s(1), now):
            load, draining = self.fairness.load(now), self.registry.draining
            for engine, news in due.items():
                overloaded = self.fairness.is_overloaded(engine, busy, now)
                pass_s = self.fairness.pass_s(engine)
                for reply in self._step_replies(engine, news):
                    reply.pass_s, reply.load, reply.overloaded = pass_s, load, overloaded
                    reply.draining, reply.serial = draining, engine.serial
                    reply.pauses = self.pausing.of(engine.tenant)
                    replies.append((engine.peer, reply))
        return replies

    def keep_up(self, now: float) -> None:
        """What can wait until the replies have gone: indexing new text, and forgetting old."""
        self.memory.work()
        if now < self._upkeep_at:
            return
        self._upkeep_at, timeout_s = now + UPKEEP_INTERVAL_S, self._session_timeout_s
        self.fairness.fade(now)
        self.memory.keep_up(now)
        if learning := self.source.learning:
            learning.keep_up(self.memory.time(now))
        for slot in self.sessions.silent_since(now - timeout_s):
            engine = self.sessions.owners[slot]
            self.totals.expired_sessions += 1
            self._intake.close(slot)
            if not engine.slots and engine.heard_at <= now - timeout_s:
                logger.info("Engine %s fell silent, and its sessions expired.", engine.name)
        self.registry.expire(now - ENGINE_TIMEOUT_FACTOR * timeout_s)

    def revoke(self, tenant: str) -> None:
        """End the tenant's sessions. An engine with another key of that tenant rebuilds its own."""
        self._dismiss(lambda engine: engine.tenant == tenant)

    def drain(self) -> None:
        """Tell every engine to open new sessions elsewhere."""
        self.registry.draining = True
        for engine in self.registry.all_engines():
            self._outbox.news(engine)

    def has_live_sessions(self, now: float) -> bool:
        return len(self.sessions.silent_since(now - QUIET_S)) < len(self.sessions)

    def _reply(self, peer: bytes, message: ServiceMessage) -> None:
        if isinstance(message, Refusal) and message.code != messages.UNKNOWN_ENGINE:
            self.totals.refusals += 1
        self._replies.append((peer, message))

    def _greet(self, peer: bytes, tenant: str, hello: Hello, now: float) -> None:
        self._reply(peer, reply := self.registry.greet(peer, tenant, hello, now))
        if isinstance(reply, Refusal):
            return
        reply.pauses = self.pausing.of(tenant)
        if not reply.resumed and (engine := self.registry.find(peer, tenant, now)):
            self.fairness.join(engine)
            self.engine_totals.join(engine)
            if engine.has_model:
                self.source.join(engine.index)

    def _dismiss(self, is_named: Callable[[Engine], bool]) -> None:
        """End these engines' sessions and records, so that they must say hello again."""
        for engine in filter(is_named, self.registry.all_engines()):
            self._intake.close_all(engine)
            self.registry.remove(engine)

    def _obey(self, peer: bytes, tenant: str, order: messages.Order, now: float) -> None:
        if is_guest(tenant):
            self._reply(peer, OTHER_USER)
            self.registry.log_refusal(f"an order of {tenant}", OTHER_USER, now)
        elif isinstance(order, messages.ListScopes):
            engines = self.registry.real_engines()
            self._reply(peer, list_scopes(self.memory, engines, tenant, order, now))
        elif isinstance(order, messages.Forget):
            self._confirm(peer, self.forgetting.obey(tenant, order, now))
        elif isinstance(order, messages.Save):
            saved = messages.Saved(messages.VERSION, self.registry.boot_id, self.forgetting.folder)
            self._confirm(peer, saved)
        else:
            self._confirm(peer, self.pausing.obey(tenant, order))

    def _confirm(
        self, peer: bytes, reply: messages.Forgotten | messages.Saved | messages.Paused | Refusal
    ) -> None:
        """Reply to an order once a restart could no longer undo it."""
        if self.saver is None or isinstance(reply, Refusal):
            self._reply(peer, reply)
            return

        def send(problem: str) -> None:
            self._reply(peer, replace(reply, problem=plain(problem) or reply.problem))

        self.saver.when_saved(send, only_erasures=isinstance(reply, messages.Forgotten))

    def _follow_pause(self, engine: Engine) -> None:
        if self.pausing.of(engine.tenant).is_paused:
            self._intake.close_all(engine)
        self._outbox.news(engine)

    def _on_step(self, engine: Engine, step: Step, parts: list[bytes], now: float) -> None:
        updates = columns.read_updates(step.updates) if step.updates else None
        if step.counters is not None:
            self.engine_totals.add(engine, step.counters)
        if step.serial != engine.serial:
            engine.serial = step.serial
            self._outbox.news(engine)
        self._outbox.note_step(engine, step.due_s if updates else None, now)
        if step.waited_s:
            self.waits.observe(step.waited_s)
        if any(step.pauses):
            self.pausing.hear(engine.tenant, step.pauses)
        if self.pausing.of(engine.tenant).is_paused:
            self._outbox.news(engine)
            return
        time = self.memory.time(now)
        sent_at = time if step.time is None else min(step.time, time)
        try:
            self._intake.prepare(engine, step, parts, sent_at, now)
            if updates:
                wanted = Wanted(
                    min(step.k, self.registry.limits.max_draft_len), step.min_confidence
                )
                due_s = step.due_s - self._deaf_s - self.remaining_s(now)
                self._intake.update(engine, updates, wanted, due_s, now)
        except ProtocolError:
            raise
        except Exception as error:
            logger.error("A step of engine %s failed with %s", engine.name, without_text(error))
            named = [each.session for each in step.opens] + [each.session for each in step.states]
            self._intake.lose(engine, named + (updates.sessions if updates else []))

    def _on_sync(self, engine: Engine, message: messages.Sync, now: float) -> None:
        is_paused = self.pausing.of(engine.tenant).is_paused
        journal, time = self.memory.shelves[engine.scope].journal, self.memory.time(now)
        if message.cursor is not None and (lag_s := journal.lag_s(message.cursor, time)):
            self.log_lags.observe(lag_s)
        reply = sync(self.memory, engine, message, self.registry, now, is_paused=is_paused)
        if message.serial:
            self._reply(engine.peer, reply)

    def _fail(self, error: Exception) -> None:
        logger.error("A pass failed with %s", without_text(error))
        self.totals.failed_passes += 1
        self.launched_at, self.num_failures = None, self.num_failures + 1
        for engine, slots in self.sessions.by_engine(self.source.abandon()).items():
            self._intake.lose(engine, self.sessions.numbers[slots].tolist())

    def _step_replies(self, engine: Engine, news: News) -> list[StepReply]:
        """Tables are spread over several replies, so that each fits in a frame."""
        declined, lost, no_room = (
            list(itertools.islice(numbers, messages.MAX_SESSIONS_PER_ENGINE))
            for numbers in (news.declined, news.lost, news.no_room)
        )
        slots, found = np.fromiter(news.guessed, np.int64, len(news.guessed)), []
        try:
            for first in range(0, len(slots), MAX_TABLES):
                found.append(self._tables(slots[first : first + MAX_TABLES]))
        except Exception as error:
            logger.error("A reply to engine %s failed with %s", engine.name, without_text(error))
            self._intake.lose(engine, self.sessions.numbers[slots].tolist())
        *_, last = replies = list(map(StepReply, found)) or [StepReply()]
        last.declined = declined
        last.lost = lost
        last.no_room = no_room
        last.retry_s = news.retry_s
        return replies

    def _tables(self, slots: Slots) -> Tables:
        ends, tokens, confidences = self.source.guesses(slots)
        starts = self._intake.histories.lengths(slots)
        return columns.write_tables(self.sessions.numbers[slots], starts, ends, tokens, confidences)
