"""The service without its I/O: messages and a time go in, passes and messages come out."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import os
from collections.abc import Callable, Mapping

import numpy as np
from msgspec.structs import replace

from starsd_vllm.errors import without_text
from starsd_vllm.learning.interface import TOTALS as LEARNING_TOTALS
from starsd_vllm.learning.interface import Learning
from starsd_vllm.logs import plain
from starsd_vllm.memory.scope_logs import Memory
from starsd_vllm.protocol import columns, messages
from starsd_vllm.protocol.codec import ProtocolError, VersionError, decode_from_engine
from starsd_vllm.protocol.messages import Hello, Refusal, ServiceMessage, Step, StepReply
from starsd_vllm.security.keys import OPERATOR
from starsd_vllm.security.users import is_guest
from starsd_vllm.service.catalog import Catalog
from starsd_vllm.service.device import Device
from starsd_vllm.service.log_sync import sync
from starsd_vllm.service.options import ServiceOptions
from starsd_vllm.service.orders import OPERATORS_KEY, Forgetting, Pausing, list_scopes
from starsd_vllm.service.outbox import News, Outbox
from starsd_vllm.service.registry import OTHER_USER, UNNAMED, Engine, Registry
from starsd_vllm.service.saver import Saver
from starsd_vllm.service.served_model import ServedModel
from starsd_vllm.service.totals import EngineTotals, Histogram, Totals
from starsd_vllm.sources.interface import MAX_TABLES, TOTALS, Source, Wanted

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
LEARNING_SHARE = 0.1
BUSY_LEARNING_SHARE = 0.02

_ROUTINE_REFUSALS = messages.UNKNOWN_ENGINE, messages.UNKNOWN_TOKENS
_TOO_LARGE = (
    f"a message may have {messages.MAX_SESSIONS_PER_ENGINE} frames of hidden states at most, with "
    f"{messages.MAX_STATES_BYTES >> 20} MiB in all"
)


class Core:
    def __init__(
        self, sources: Mapping[str, Source], options: ServiceOptions, offset_s: float = 0.0
    ) -> None:
        """`sources` are by name. The calendar is `offset_s` later than the times it is told."""
        self.memory = memory = Memory(options, offset_s)
        self._catalog = Catalog(sources)
        self.registry = registry = Registry(self._catalog, memory, os.urandom(8))
        self.forgetting = Forgetting(memory, registry, self._reply)
        self.pausing = Pausing(memory, registry.all_engines, self._follow_pause)
        self.saver: Saver | None = None  # under --state-dir
        self.waits = Histogram()
        self.log_lags = Histogram()
        memory.on_eviction = lambda scope: self._dismiss(lambda engine: engine.scope == scope)
        self.totals = Totals()
        self.engine_totals = EngineTotals(registry.all_engines)
        self._outbox = Outbox()
        self.device = Device(
            {
                name: ServedModel(source, memory, registry, self._outbox, self.totals)
                for name, source in sources.items()
            }
        )
        self._learnings = list(self.device.learnings)  # The next is first.
        self._running: ServedModel | None = None  # the model of the newest pass
        self.launched_at: float | None = None  # of the running pass
        self._session_timeout_s = options.session_timeout_s
        self._replies: list[tuple[bytes, ServiceMessage]] = []
        self._due_at = self._upkeep_at = 0.0
        self._inbox_delay_s = (
            0.0  # how long a pass may have held up the messages that are now arriving
        )
        self._slice_s = self._passes_s = 0.0  # of learning's last slice, and of the passes since

    @property
    def has_chores(self) -> bool:
        """Whether `keep_up` has more to do at once."""
        return self.memory.has_work or self._catalog.has_work

    def all_totals(self) -> dict[str, float]:
        totals = dataclasses.asdict(self.totals) | dict.fromkeys(TOTALS + LEARNING_TOTALS, 0)
        parts = [source.report().totals for source in self.device.sources]
        for part in parts + [dict(learning.totals) for learning in self.device.learnings]:
            for name, count in part.items():
                totals[name] += count
        return totals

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
            refusal = Refusal("version", f"{error}.")
            self._reply(peer, refusal)
            self.registry.log_refusal(UNNAMED, refusal, now)
            self.registry.note_refused(UNNAMED, refusal, now)
        except ProtocolError as error:
            self._reply(peer, Refusal("protocol", f"{error}."))

    def launch(self, now: float) -> bool:
        """Start the next pass. Return whether there was any work."""
        self._inbox_delay_s = 0.0
        for model in self.device.in_turn(now):
            self._running = model
            try:
                work = model.source.launch(now)
            except Exception as error:
                self._fail(model, error)
                return True
            if work:
                self.launched_at = now
                self._due_at = now + model.source.cost.pass_s(work)
                return True
        return False

    def next_learning(self) -> Learning | None:
        """The one that may run a slice now. They take turns. Ask while no pass is running."""
        device = self.device
        learning = next((each for each in self._learnings if each.has_work()), None)
        if learning is None:
            return None
        is_busy = any(source.has_likely_work() for source in device.sources)
        share = BUSY_LEARNING_SHARE if is_busy else LEARNING_SHARE
        if share * self._passes_s <= self._slice_s and device.busy().any():
            return None
        self._learnings.remove(learning)
        self._learnings.append(learning)
        return learning

    def note_slice(self, seconds: float) -> None:
        """Record a slice of learning, which has held up the steps that arrived meanwhile."""
        self._inbox_delay_s = seconds
        self._slice_s = seconds
        self._passes_s = 0.0

    def remaining_s(self, now: float) -> float:
        """How much longer the running pass should take, by the model of costs."""
        return 0 if self.launched_at is None else max(0, self._due_at - now)

    def collect(self, now: float) -> None:
        """End the running pass, if it is done."""
        model = self._running
        if self.launched_at is None or model is None:
            return
        try:
            if not model.source.is_done():
                return
            outcome = model.source.collect()
        except Exception as error:
            self._fail(model, error)
            return
        totals = self.totals
        seconds = now - self.launched_at
        self.launched_at = None
        model.num_failures = 0
        self._inbox_delay_s = 0.0 if model.source.overlaps else seconds
        self._passes_s += seconds
        model.source.cost.observe(outcome.num_tokens, outcome.work, seconds)
        model.deadlines.observe(outcome)
        model.fairness.note_pass(outcome.work, seconds, now)
        model.pass_seconds += seconds
        totals.passes += 1
        totals.shared_passes += outcome.num_engines > 1
        totals.pass_seconds += seconds
        totals.pass_seconds_squared += seconds**2
        for engine, slots in model.sessions.by_engine(outcome.guessed).items():
            self._outbox.hold(engine, slots)
        for engine, slots in model.sessions.by_engine(outcome.completed).items():
            model.sessions.complete(engine, slots)
            self._outbox.hurry(engine, slots)

    def take_messages(self, now: float) -> list[tuple[bytes, ServiceMessage]]:
        replies = self._replies
        self._replies = []
        if not self._outbox:
            return replies
        device = self.device
        next_guess_s = self.remaining_s(now) or device.shortest_pass_s()
        if due := self._outbox.take(device.busy(), next_guess_s, now):
            load = device.load(now)
            overloaded = device.overloaded(due, now)
            draining = self.registry.draining
            for engine, news in due.items():
                model = device.model_of(engine)
                pass_s = model.fairness.pass_s(engine) if model else 0.0
                for reply in self._step_replies(engine, news):
                    reply.pass_s = pass_s
                    reply.load = load
                    reply.overloaded = engine in overloaded
                    reply.draining = draining
                    reply.serial = engine.serial
                    reply.pauses = self.pausing.of(engine.tenant)
                    replies.append((engine.peer, reply))
        return replies

    def keep_up(self, now: float) -> None:
        """What can wait until the replies have gone: new text and vocabularies, and old text."""
        self.memory.work()
        self._prepare_translators(now)
        if now < self._upkeep_at:
            return
        self._upkeep_at = now + UPKEEP_INTERVAL_S
        timeout_s = self._session_timeout_s
        self.memory.keep_up(now)
        for learning in self.device.learnings:
            learning.keep_up(self.memory.time(now))
        for model in self.device.models.values():
            model.fairness.fade(now)
            for slot in model.sessions.silent_since(now - timeout_s):
                engine = model.sessions.owners[slot]
                self.totals.expired_sessions += 1
                model.close(slot)
                if not engine.slots and engine.heard_at <= now - timeout_s:
                    logger.info("Engine %s fell silent, and its sessions expired.", engine.name)
        self.registry.expire(now - ENGINE_TIMEOUT_FACTOR * timeout_s)

    def revoke(self, tenant: str) -> None:
        """End the tenant's sessions. An engine with another key of that tenant rebuilds its own."""
        self._catalog.abandon(tenant)
        self._dismiss(lambda engine: engine.tenant == tenant)

    def drain(self) -> None:
        """Tell every engine to open new sessions elsewhere."""
        self.registry.draining = True
        for engine in self.registry.all_engines():
            self._outbox.news(engine)

    def has_live_sessions(self, now: float) -> bool:
        models = self.device.models.values()
        num_quiet = sum(len(model.sessions.silent_since(now - QUIET_S)) for model in models)
        return num_quiet < self.device.num_sessions

    def _reply(self, peer: bytes, message: ServiceMessage) -> None:
        if isinstance(message, Refusal) and message.code not in _ROUTINE_REFUSALS:
            self.totals.refusals += 1
        self._replies.append((peer, message))

    def _greet(self, peer: bytes, tenant: str, hello: Hello, now: float) -> None:
        reply = self.registry.greet(peer, tenant, hello, now)
        if reply is None:
            return
        self._reply(peer, reply)
        if isinstance(reply, Refusal):
            return
        reply.pauses = self.pausing.of(tenant)
        if not reply.resumed and (engine := self.registry.find(peer, tenant, now)):
            self.engine_totals.join(engine)
            if model := self.device.model_of(engine):
                model.fairness.join(engine)
                model.source.join(engine.index)

    def _prepare_translators(self, now: float) -> None:
        if prepared := self._catalog.work():
            for peer, tenant, hello in prepared.greetings:
                if prepared.refusal:
                    self._reply(peer, prepared.refusal)
                else:
                    self._greet(peer, tenant, hello, now)

    def _close_all(self, engine: Engine) -> None:
        if model := self.device.model_of(engine):
            model.close_all(engine)

    def _dismiss(self, is_named: Callable[[Engine], bool]) -> None:
        """End these engines' sessions and records, so that they must say hello again."""
        for engine in filter(is_named, self.registry.all_engines()):
            self._close_all(engine)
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
            self._close_all(engine)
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
        model = self.device.model_of(engine)
        if model is None:
            if updates:
                self._outbox.news(engine).lost.update(updates.sessions)
            return
        time = self.memory.time(now)
        sent_at = time if step.time is None else min(step.time, time)
        try:
            model.prepare(engine, step, parts, sent_at, now)
            if updates:
                wanted = Wanted(min(step.k, engine.limits.max_draft_len), step.min_confidence)
                due_s = step.due_s - self._inbox_delay_s - self.remaining_s(now)
                model.update(engine, updates, wanted, due_s * self.device.share_for(engine), now)
        except ProtocolError:
            raise
        except Exception as error:
            logger.error("A step of engine %s failed with %s", engine.name, without_text(error))
            named = [each.session for each in step.opens] + [each.session for each in step.states]
            model.lose(engine, named + (updates.sessions if updates else []))

    def _on_sync(self, engine: Engine, message: messages.Sync, now: float) -> None:
        is_paused = self.pausing.of(engine.tenant).is_paused
        journal = self.memory.scope_logs[engine.scope].journal
        time = self.memory.time(now)
        if message.cursor is not None and (lag_s := journal.lag_s(message.cursor, time)):
            self.log_lags.observe(lag_s)
        reply = sync(self.memory, engine, message, self.registry, now, is_paused=is_paused)
        if message.serial:
            self._reply(engine.peer, reply)

    def _fail(self, model: ServedModel, error: Exception) -> None:
        logger.error("A pass failed with %s", without_text(error))
        self.totals.failed_passes += 1
        self.launched_at = None
        model.num_failures += 1
        for engine, slots in model.sessions.by_engine(model.source.abandon()).items():
            model.lose(engine, model.sessions.numbers[slots].tolist())

    def _step_replies(self, engine: Engine, news: News) -> list[StepReply]:
        """Tables are spread over several replies, so that each fits in a frame."""
        declined, lost, no_room = (
            list(itertools.islice(numbers, messages.MAX_SESSIONS_PER_ENGINE))
            for numbers in (news.declined, news.lost, news.no_room)
        )
        slots = np.fromiter(news.guessed, np.int64, len(news.guessed))
        found = []
        if model := self.device.model_of(engine):
            try:
                for first in range(0, len(slots), MAX_TABLES):
                    found.append(model.tables(engine, slots[first : first + MAX_TABLES]))
            except Exception as error:
                failure = without_text(error)
                logger.error("A reply to engine %s failed with %s", engine.name, failure)
                model.lose(engine, model.sessions.numbers[slots].tolist())
        *_, last = replies = list(map(StepReply, found)) or [StepReply()]
        last.declined = declined
        last.lost = lost
        last.no_room = no_room
        last.retry_s = news.retry_s
        return replies
