"""The service without its I/O: messages and a time go in, and passes and messages come out.

`Core` has no socket and reads no clock, so tests and the simulator run it just as `loop.py` does.
Its caller repeats these calls:

    receive         applies one message, which for a step queues work at the engine's source
    collect         ends the running pass, if it is done
    launch          starts the next pass, if none is running
    take_messages   returns the replies that are due
    keep_up         does the work that could wait until those replies had gone

A failure in a pass, or in one engine's step, does not stop the service. It closes the sessions that
were involved and reports them as lost, and their engines open them again.
"""

from __future__ import annotations

import dataclasses
import itertools
import logging
import os
from collections.abc import Callable, Mapping

import numpy as np
from msgspec.structs import replace

from starsd_vllm.errors import without_text
from starsd_vllm.learning.interface import Learning
from starsd_vllm.logs import plain
from starsd_vllm.memory.scope_logs import Memory
from starsd_vllm.protocol import columns, messages
from starsd_vllm.protocol.codec import ProtocolError, VersionError, decode_from_engine
from starsd_vllm.protocol.messages import Hello, Refusal, ServiceMessage, Step, StepReply, Tables
from starsd_vllm.security.keys import OPERATOR
from starsd_vllm.security.users import is_guest
from starsd_vllm.service.catalog import Catalog
from starsd_vllm.service.device import Device
from starsd_vllm.service.log_sync import sync
from starsd_vllm.service.options import ServiceOptions
from starsd_vllm.service.orders import OPERATORS_KEY, Forgetting, Pausing, list_scopes
from starsd_vllm.service.outbox import Outbox, PendingReply
from starsd_vllm.service.registry import OTHER_USER, UNNAMED, Engine, Registry
from starsd_vllm.service.saver import Saver
from starsd_vllm.service.served_model import ServedModel
from starsd_vllm.service.totals import EngineTotals, Histogram, Totals
from starsd_vllm.sources.interface import LEARNING_TOTALS, MAX_TABLES, TOTALS, Source, Wanted

logger = logging.getLogger(__name__)

# A silent engine's record is kept this many times as long as its sessions.
ENGINE_TIMEOUT_FACTOR = 10
# How often old text, silent sessions and silent engines are expired.
UPKEEP_INTERVAL_S = 0.05
# If upkeep is this much overdue, as after the process was frozen, it runs before the next message.
# Otherwise that message could be served from text that has expired.
MAX_UPKEEP_DELAY_S = 1.0
# A draining service does not wait for sessions that have been quiet for this long.
QUIET_S = 2.0
# While drafts are queued, training may take this much time for each second of passes. The first
# share applies if only look-ahead for unlikely outcomes is queued, which could fill any idle time.
# The second applies if there is better work.
LEARNING_SHARE = 0.1
BUSY_LEARNING_SHARE = 0.02

# These refusals are ordinary parts of a handshake, so `starsd:refusals` does not count them.
_ROUTINE_REFUSALS = messages.UNKNOWN_ENGINE, messages.UNKNOWN_TOKENS
_TOO_LARGE = (
    f"a message may have {messages.MAX_SESSIONS_PER_ENGINE} frames of hidden states at most, with "
    f"{messages.MAX_STATES_BYTES >> 20} MiB in all"
)


class Core:
    """One replica's whole state."""

    def __init__(
        self, sources: Mapping[str, Source], options: ServiceOptions, offset_s: float = 0.0
    ) -> None:
        """`sources` are by their models' names. The Unix time is `offset_s` ahead of each `now`."""
        memory = Memory(options, offset_s)
        memory.on_eviction = lambda scope: self._dismiss(lambda engine: engine.scope == scope)
        self.memory = memory
        self._catalog = Catalog(sources)
        registry = Registry(self._catalog, memory, boot_id=os.urandom(8))
        self.registry = registry
        self.forgetting = Forgetting(memory, registry, send=self._reply)
        self.pausing = Pausing(memory, registry.all_engines, on_change=self._on_pause_change)
        self.saver: Saver | None = None  # The server sets it under --state-dir.
        self.waits = Histogram()  # how long engines have waited for drafts
        self.log_lags = Histogram()  # how long live text has waited for engines to ask for it
        self.totals = Totals()
        self.engine_totals = EngineTotals(registry.all_engines)
        self._outbox = Outbox()
        self.device = Device(
            {
                name: ServedModel(source, memory, registry, self._outbox, self.totals)
                for name, source in sources.items()
            }
        )
        self._session_timeout_s = options.session_timeout_s
        self._replies: list[tuple[bytes, ServiceMessage]] = []  # all but the outbox's, with peers
        self._upkeep_at = 0.0

        self._running: ServedModel | None = None  # the model of the running pass, or of the last
        self.launched_at: float | None = None  # when the running pass began. None if none runs.
        self._pass_due_at = 0.0  # when the running pass should end
        # How long a pass or a slice of training may have held up the messages that are read next.
        self._inbox_delay_s = 0.0

        self._learnings = list(self.device.learnings)  # in the order of their next turns
        self._last_slice_s = 0.0  # the time of the last slice of training
        self._passes_since_slice_s = 0.0

    @property
    def has_chores(self) -> bool:
        """Whether `keep_up` has more to do at once."""
        return self.memory.has_work or self._catalog.has_work

    def all_totals(self) -> dict[str, float]:
        """All of the service's counters by name, with those of its sources added up."""
        totals = dataclasses.asdict(self.totals) | dict.fromkeys(TOTALS | LEARNING_TOTALS, 0)
        parts: list[Mapping[str, float]] = [each.report().totals for each in self.device.sources]
        parts += [dict(learning.totals) for learning in self.device.learnings]
        for part in parts:
            for name, count in part.items():
                totals[name] += count
        return totals

    def receive(self, peer: bytes, tenant: str | None, frames: list[bytes], now: float) -> None:
        """Apply one message. Any reply comes from `take_messages`.

        `tenant` is None if the sender's key has been revoked. `frames` is empty if the message was
        too large to take in.
        """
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
            self._dispatch(peer, tenant, message, frames[1:], now)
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
        for model in self.device.models_by_priority(now):
            self._running = model
            try:
                work = model.source.launch(now)
            except Exception as error:
                self._fail_pass(model, error)
                return True
            if work:
                self.launched_at = now
                self._pass_due_at = now + model.source.cost.pass_s(work)
                return True
        return False

    def next_learning(self) -> Learning | None:
        """The model's learner that may run a slice of training now, if any may.

        Call this only while no pass is running. The learners take turns. They may use all idle
        time, and otherwise only a small share of the time.
        """
        device = self.device
        learning = next((each for each in self._learnings if each.has_work()), None)
        if learning is None:
            return None
        has_likely_work = any(source.has_likely_work() for source in device.sources)
        share = BUSY_LEARNING_SHARE if has_likely_work else LEARNING_SHARE
        has_used_share = share * self._passes_since_slice_s <= self._last_slice_s
        if has_used_share and device.busy().any():
            return None
        self._learnings.remove(learning)
        self._learnings.append(learning)
        return learning

    def note_slice(self, seconds: float) -> None:
        """Record a slice of training, which has held up the steps that arrived meanwhile."""
        self._inbox_delay_s = seconds
        self._last_slice_s = seconds
        self._passes_since_slice_s = 0.0

    def remaining_s(self, now: float) -> float:
        """How much longer the running pass should take, by the model of costs."""
        return 0 if self.launched_at is None else max(0, self._pass_due_at - now)

    def collect(self, now: float) -> None:
        """If the running pass is done, end it, and queue its guesses for their engines."""
        model = self._running
        if self.launched_at is None or model is None:
            return
        try:
            if not model.source.is_done():
                return
            result = model.source.collect()
        except Exception as error:
            self._fail_pass(model, error)
            return
        seconds = now - self.launched_at
        self.launched_at = None
        self._inbox_delay_s = 0.0 if model.source.overlaps else seconds
        self._passes_since_slice_s += seconds
        model.note_pass(result, seconds, now)
        for engine, slots in model.sessions.by_engine(result.guessed).items():
            self._outbox.send_later(engine, slots)
        for engine, slots in model.sessions.by_engine(result.completed).items():
            model.sessions.complete(engine, slots)
            self._outbox.send_now(engine, slots)

    def take_messages(self, now: float) -> list[tuple[bytes, ServiceMessage]]:
        """Remove and return the messages that are due, each with the peer to send it to."""
        replies = self._replies
        self._replies = []
        if not self._outbox:
            return replies
        device = self.device
        next_guess_s = self.remaining_s(now) or device.shortest_pass_s()
        due = self._outbox.take(device.busy(), next_guess_s, now)
        if not due:
            return replies
        load = device.load(now)
        overloaded = device.overloaded(due, now)
        for engine, pending in due.items():
            model = device.model_of(engine)
            pass_s = model.fairness.pass_s(engine) if model else 0.0
            for reply in self._step_replies(engine, pending):
                reply.pass_s = pass_s
                reply.load = load
                reply.overloaded = engine in overloaded
                reply.draining = self.registry.draining
                reply.serial = engine.serial
                reply.pauses = self.pausing.of(engine.tenant)
                replies.append((engine.peer, reply))
        return replies

    def keep_up(self, now: float) -> None:
        """Do a slice of the work that no reply waits for.

        Each call indexes some new text and builds some of a translator. At intervals, a call also
        expires old text and adapters, and silent sessions and engines.
        """
        self.memory.work()
        self._prepare_translators(now)
        if now < self._upkeep_at:
            return
        self._upkeep_at = now + UPKEEP_INTERVAL_S
        self.memory.keep_up(now)
        for learning in self.device.learnings:
            learning.keep_up(self.memory.time(now))
        for model in self.device.models.values():
            model.fairness.fade(now)
            self._expire_sessions(model, silent_since=now - self._session_timeout_s)
        self.registry.expire(heard_before=now - ENGINE_TIMEOUT_FACTOR * self._session_timeout_s)

    def revoke(self, tenant: str) -> None:
        """Dismiss all of a tenant's engines, because one of its keys has been revoked.

        An engine that has another key of that tenant says hello again, and reopens its sessions.
        """
        self._catalog.abandon(tenant)
        self._dismiss(lambda engine: engine.tenant == tenant)

    def drain(self) -> None:
        """Tell every engine to open new sessions elsewhere."""
        self.registry.draining = True
        for engine in self.registry.all_engines():
            self._outbox.reply_to(engine)

    def has_live_sessions(self, now: float) -> bool:
        """Whether any session is still in use, so that a draining service should go on."""
        models = self.device.models.values()
        num_quiet = sum(len(model.sessions.silent_since(now - QUIET_S)) for model in models)
        return num_quiet < self.device.num_sessions

    def _reply(self, peer: bytes, message: ServiceMessage) -> None:
        """Queue a message for the next `take_messages`."""
        if isinstance(message, Refusal) and message.code not in _ROUTINE_REFUSALS:
            self.totals.refusals += 1
        self._replies.append((peer, message))

    def _dispatch(
        self,
        peer: bytes,
        tenant: str,
        message: messages.EngineMessage,
        state_frames: list[bytes],
        now: float,
    ) -> None:
        if tenant == OPERATOR and not isinstance(message, messages.Pause):
            self._reply(peer, OPERATORS_KEY)
        elif isinstance(message, Hello):
            self._on_hello(peer, tenant, message, now)
        elif isinstance(message, messages.Order):
            self._on_order(peer, tenant, message, now)
        else:
            engine = self.registry.hear_from(peer, tenant, now)
            if engine is None:
                self._reply(peer, Refusal(messages.UNKNOWN_ENGINE, "say hello first."))
            elif isinstance(message, Step):
                self._on_step(engine, message, state_frames, now)
            elif engine.scope and isinstance(message, messages.Renew):
                self.forgetting.renew(engine, message, now)
            elif engine.scope and isinstance(message, messages.Sync):
                self._on_sync(engine, message, now)

    def _on_hello(self, peer: bytes, tenant: str, hello: Hello, now: float) -> None:
        reply = self.registry.handshake(peer, tenant, hello, now)
        if reply is None:
            return
        self._reply(peer, reply)
        if isinstance(reply, Refusal):
            return
        reply.pauses = self.pausing.of(tenant)
        if reply.resumed:
            return
        engine = self.registry.hear_from(peer, tenant, now)
        assert engine is not None
        self.engine_totals.join(engine)
        if model := self.device.model_of(engine):
            model.fairness.join(engine)
            model.source.join(engine.index)

    def _prepare_translators(self, now: float) -> None:
        """Build a slice of a translator. If that finishes it, answer the hellos that waited."""
        prepared = self._catalog.work()
        if prepared is None:
            return
        for peer, tenant, hello in prepared.hellos:
            if prepared.refusal:
                self._reply(peer, prepared.refusal)
            else:
                self._on_hello(peer, tenant, hello, now)

    def _expire_sessions(self, model: ServedModel, silent_since: float) -> None:
        for slot in model.sessions.silent_since(silent_since):
            engine = model.sessions.engine_by_slot[slot]
            self.totals.expired_sessions += 1
            model.close(slot)
            if not engine.slots and engine.heard_at <= silent_since:
                logger.info("Engine %s fell silent, and its sessions expired.", engine.name)

    def _close_all(self, engine: Engine) -> None:
        if model := self.device.model_of(engine):
            model.close_all(engine)

    def _dismiss(self, matches: Callable[[Engine], bool]) -> None:
        """Drop the matching engines' sessions and records, so that they must say hello again."""
        for engine in filter(matches, self.registry.all_engines()):
            self._close_all(engine)
            self.registry.remove(engine)

    def _on_order(self, peer: bytes, tenant: str, order: messages.Order, now: float) -> None:
        if is_guest(tenant):
            self._reply(peer, OTHER_USER)
            self.registry.log_refusal(f"an order of {tenant}", OTHER_USER, now)
        elif isinstance(order, messages.ListScopes):
            engines = self.registry.real_engines()
            self._reply(peer, list_scopes(self.memory, engines, tenant, order, now))
        elif isinstance(order, messages.Forget):
            self._reply_when_saved(peer, self.forgetting.obey(tenant, order, now))
        elif isinstance(order, messages.Save):
            saved = messages.Saved(messages.VERSION, self.registry.boot_id, self.forgetting.folder)
            self._reply_when_saved(peer, saved)
        else:
            self._reply_when_saved(peer, self.pausing.obey(tenant, order))

    def _reply_when_saved(
        self, peer: bytes, reply: messages.Forgotten | messages.Saved | messages.Paused | Refusal
    ) -> None:
        """Reply to an order once a restart could no longer undo it, or saving has failed."""
        if self.saver is None or isinstance(reply, Refusal):
            self._reply(peer, reply)
            return

        def send(problem: str) -> None:
            self._reply(peer, replace(reply, problem=plain(problem) or reply.problem))

        self.saver.when_saved(send, only_erasures=isinstance(reply, messages.Forgotten))

    def _on_pause_change(self, engine: Engine) -> None:
        """Tell the engine of a new order to pause or resume. A pause closes its sessions."""
        if self.pausing.of(engine.tenant).is_paused:
            self._close_all(engine)
        self._outbox.reply_to(engine)

    def _on_step(self, engine: Engine, step: Step, state_frames: list[bytes], now: float) -> None:
        """Record a step's figures and pauses, and have the engine's model apply the rest."""
        updates = columns.read_updates(step.updates) if step.updates else None
        if step.counters is not None:
            self.engine_totals.add(engine, step.counters)
        if step.serial != engine.serial:
            engine.serial = step.serial
            self._outbox.reply_to(engine)
        self._outbox.note_step(engine, step.due_s if updates else None, now)
        if step.waited_s:
            self.waits.observe(step.waited_s)
        if step.pauses != messages.NEVER_PAUSED:
            self.pausing.hear(engine.tenant, step.pauses)

        if self.pausing.of(engine.tenant).is_paused:
            self._outbox.reply_to(engine)
            return
        model = self.device.model_of(engine)
        if model is None:
            if updates:
                self._outbox.reply_to(engine).lost.update(updates.sessions)
            return

        time = self.memory.time(now)
        sent_at = time if step.time is None else min(step.time, time)
        try:
            model.apply_all_but_updates(engine, step, state_frames, sent_at, now)
            if updates:
                wanted = Wanted(min(step.k, engine.limits.max_draft_len), step.min_confidence)
                # The step may have lain unread for a while, and its drafts cannot begin before the
                # running pass ends. After that, other models may take their shares of the device.
                left_s = step.due_s - self._inbox_delay_s - self.remaining_s(now)
                due_s = left_s * self.device.share_for(engine)
                model.apply_updates(engine, updates, wanted, due_s, now)
        except ProtocolError:
            raise
        except Exception as error:
            logger.error("A step of engine %s failed with %s", engine.name, without_text(error))
            involved = [opening.session for opening in step.opens]
            involved += [record.session for record in step.states]
            if updates:
                involved += updates.sessions
            model.lose(engine, involved)

    def _on_sync(self, engine: Engine, message: messages.Sync, now: float) -> None:
        is_paused = self.pausing.of(engine.tenant).is_paused
        if message.cursor is not None:
            journal = self.memory.scope_logs[engine.scope].journal
            if lag_s := journal.lag_s(message.cursor, self.memory.time(now)):
                self.log_lags.observe(lag_s)
        reply = sync(self.memory, engine, message, self.registry, now, is_paused=is_paused)
        if message.serial:
            self._reply(engine.peer, reply)

    def _fail_pass(self, model: ServedModel, error: Exception) -> None:
        """Give up on a pass that has raised, and report its sessions as lost."""
        logger.error("A pass failed with %s", without_text(error))
        self.totals.failed_passes += 1
        self.launched_at = None
        model.num_failures += 1
        for engine, slots in model.sessions.by_engine(model.source.abandon()).items():
            model.lose(engine, model.sessions.numbers[slots].tolist())

    def _step_replies(self, engine: Engine, pending: PendingReply) -> list[StepReply]:
        """One reply for each batch of tables. The last has `declined`, `lost` and `no_room`."""
        replies = [StepReply(tables) for tables in self._tables(engine, pending.guessed)]
        if not replies:
            replies.append(StepReply())
        last = replies[-1]
        last.declined = _within_limit(pending.declined)
        last.lost = _within_limit(pending.lost)
        last.no_room = _within_limit(pending.no_room)
        last.retry_s = pending.retry_s
        return replies

    def _tables(self, engine: Engine, guessed: set[int]) -> list[Tables]:
        """The tables of these slots, in batches that each fit in a frame."""
        model = self.device.model_of(engine)
        if model is None:
            return []
        slots = np.fromiter(guessed, np.int64, len(guessed))
        batches = []
        try:
            for first in range(0, len(slots), MAX_TABLES):
                batches.append(model.tables(engine, slots[first : first + MAX_TABLES]))
        except Exception as error:
            logger.error("A reply to engine %s failed with %s", engine.name, without_text(error))
            model.lose(engine, model.sessions.numbers[slots].tolist())
        return batches


def _within_limit(numbers: set[int]) -> list[int]:
    """As many of these sessions' numbers as one of a reply's lists may have."""
    return list(itertools.islice(numbers, messages.MAX_SESSIONS_PER_ENGINE))
