"""Under `--learn`: whose adapter each session uses, and which of its tokens may train that.

One draft model's sessions. It applies a step's releases, openings, states and updates.
"""

from __future__ import annotations

import functools
import itertools

import numpy as np

from starsd_vllm.learning.interface import Learning, context_keys
from starsd_vllm.memory.log import Index
from starsd_vllm.memory.scope_logs import Memory
from starsd_vllm.memory.scopes import NO_SCOPE
from starsd_vllm.protocol.codec import ProtocolError
from starsd_vllm.protocol.columns import UpdateArrays, write_tables
from starsd_vllm.protocol.messages import (
    MAX_HISTORY_LEN,
    MAX_SESSIONS_PER_ENGINE,
    Open,
    Step,
    Tables,
)
from starsd_vllm.protocol.scopes import CONTEXT_LEN, Owner
from starsd_vllm.protocol.tokens import NO_TOKEN, TOKEN_BYTES
from starsd_vllm.service.admission import Deadlines, Fairness
from starsd_vllm.service.outbox import Outbox
from starsd_vllm.service.registry import Engine, Registry
from starsd_vllm.service.sessions import FreeSlots, Histories, Sessions
from starsd_vllm.service.totals import Totals
from starsd_vllm.sources.interface import (
    MAX_SESSIONS,
    Commits,
    SessionArrays,
    Slots,
    Source,
    Verifying,
    Wanted,
    preallocate,
)

_BACK = np.arange(-CONTEXT_LEN, 0)[:, None]


class Lessons:
    def __init__(self, session_arrays: SessionArrays, memory: Memory, learning: Learning) -> None:
        self._tokens = session_arrays.tokens
        self._memory = memory
        self._learning = learning
        self._lengths = session_arrays.windows["length"]
        self._num_skipped = session_arrays.windows["num_skipped"]
        self._num_loose = session_arrays.windows["num_loose"]
        # By slot: the scopes that it holds, which are its engine's or its LoRA's, and its own.
        self._scopes = preallocate((MAX_SESSIONS, 2), np.int64)
        self._times = preallocate((MAX_SESSIONS,), np.float64)  # when its request began
        # In each whole history: its answer's start, how far that has been taught, and its end.
        self._starts, self._taught, self._ends = preallocate((3, MAX_SESSIONS), np.int64)
        learning.start(memory.scopes, memory.join)
        memory.on_clearing.append(self._forget)

    def open(self, slot: int, opening: Open, scope: int, sent_at: float) -> None:
        """`scope` is its engine's, and `sent_at` is on the calendar."""
        memory = self._memory
        (adapter, narrowed, salt) = opening.owner
        key = memory.scopes.keys[scope].within(Owner(adapter, narrowed))
        self._scopes[slot, 0] = memory.join(key._replace(narrowed=b""))
        own = self._scopes[slot, 1] = memory.join(key)
        shared = self._scopes.item(slot, 0)  # which may just have been evicted
        began_at = sent_at - opening.age_s
        cutoff = memory.erasures.tables[key.tenant].time_for(key.name, opening.owner)
        # An adapter for each salt would crowd out the others, so salted text trains none.
        trains = opening.may_train and bool(own) and not salt and began_at >= cutoff
        self._learning.assign(slot, shared, own or shared, trains)
        num_answered = min(opening.num_answered, opening.history_len)
        self._times[slot] = began_at
        # A translated prompt's loose tokens may yet be split into more, and must not be taught.
        length = opening.history_len + self._num_loose.item(slot)
        self._starts[slot] = length - num_answered
        self._taught[slot] = length - (num_answered == 1)
        self._ends[slot] = MAX_HISTORY_LEN * trains

    def end(self, slot: int, history_len: int) -> None:
        """What follows these tokens teaches nothing, and neither does an answer of one token."""
        end = history_len if history_len > self._starts[slot] + 1 else 0
        self._ends[slot] = min(self._ends[slot], end)

    def close(self, slot: int) -> None:
        for scope in self._scopes[slot].tolist():
            self._memory.leave(scope)
        self._scopes[slot] = self._ends[slot] = NO_SCOPE
        self._learning.assign(slot, NO_SCOPE, NO_SCOPE, trains=False)

    def commit(self, slots: Slots, now: float) -> None:
        """A first token waits for the second."""
        num_skipped = self._num_skipped[slots]
        taught = self._taught[slots]
        num_settled = self._lengths[slots] - self._num_loose[slots] + num_skipped
        lengths = np.minimum(num_settled, self._ends[slots])
        is_kept = (lengths - self._starts[slots] > 1) & (
            self._times[slots] >= self._memory.horizon(now)
        )
        counts = np.maximum(lengths - taught, 0) * is_kept
        if not len(owners := np.arange(len(slots)).repeat(counts)):
            return
        self._taught[slots] += counts
        places = np.arange(len(owners)) + (taught - num_skipped + counts - counts.cumsum())[owners]
        slots = slots[owners]
        before = places + _BACK
        tails = np.where(before >= 0, self._tokens[slots, before], NO_TOKEN).astype(np.int64)
        tokens = self._tokens[slots, places].astype(np.int64)
        self._learning.commit(slots, context_keys(tails), tokens, self._times[slots])

    def _forget(self, scopes: list[int]) -> None:
        """Drop these scopes' adapters. Their sessions go on without them."""
        self._learning.forget(scopes)
        is_named = np.isin(self._scopes, scopes)
        self._ends[is_named[:, 1]] = 0
        for scope in self._scopes[is_named].tolist():
            self._memory.leave(scope)
        self._scopes[is_named] = NO_SCOPE


# When the cache is full, a session gives up its slot once it has been silent for this long, and
# also for this many of its engine's steps.
STALE_S = 2.0
STALE_STEPS = 3


class ServedModel:
    def __init__(
        self, source: Source, memory: Memory, registry: Registry, outbox: Outbox, totals: Totals
    ) -> None:
        session_arrays = SessionArrays.empty(source.num_slots, source.max_len)
        source.start(session_arrays)
        self.source = source
        self.sessions = Sessions(session_arrays)
        self.fairness = Fairness(session_arrays, source.cost)
        self.deadlines = Deadlines(source.cost)
        self.histories = Histories(session_arrays, source.max_len)
        self.pass_seconds = 0.0
        self.num_failures = 0  # of passes, in a row
        self._free_slots = FreeSlots(session_arrays)
        self._lessons = source.learning and Lessons(session_arrays, memory, source.learning)
        self._memory = memory
        self._registry = registry
        self._outbox = outbox
        self._totals = totals

    def prepare(
        self, engine: Engine, step: Step, parts: list[bytes], sent_at: float, now: float
    ) -> None:
        """All but the updates. `sent_at` is on the calendar."""
        if step.updates:
            engine.step_s = 0.0 if engine.stepped_at is None else now - engine.stepped_at
            engine.stepped_at = now
        for number in step.releases:
            if number in engine.slots:
                self.close(engine.slots[number])
        for opening in step.opens:
            self._open(engine, opening, sent_at, now)
        for number, history_len in step.ends:
            if self._lessons and number in engine.slots:
                # A translated answer's end has no exact place, so it teaches nothing from now on.
                self._lessons.end(engine.slots[number], 0 if engine.translator else history_len)
        if step.states:
            self._add_states(engine, step, parts, now)

    def update(
        self, engine: Engine, updates: UpdateArrays, wanted: Wanted, due_s: float, now: float
    ) -> None:
        """An update is for a session that is lost, or is further on already, or else it counts."""
        source = self.source
        histories = self.histories
        found = map(engine.slots.get, updates.sessions, itertools.repeat(-1))
        slots = np.fromiter(found, np.int64, len(updates.sessions))
        known_lengths = histories.lengths(slots)
        counts = updates.starts + updates.lengths - known_lengths
        ends = updates.lengths.cumsum()
        draft_lengths = updates.draft_lengths
        draft_sizes = np.maximum(draft_lengths, 0)
        draft_starts = draft_sizes.cumsum() - draft_sizes
        is_lost = (slots < 0) | (updates.starts > known_lengths)
        if np.count_nonzero(is_ignored := is_lost | (counts < 0)):
            self.lose(engine, list(itertools.compress(updates.sessions, is_lost)))
            slots, counts, ends, draft_starts, draft_lengths = (
                each[~is_ignored] for each in (slots, counts, ends, draft_starts, draft_lengths)
            )
        if not len(slots):
            return
        self.sessions.hear(engine, slots, now)
        num_drafts = int(np.count_nonzero(counts))
        commits = Commits(updates.tokens, counts, ends)
        verifying = Verifying(updates.drafts, draft_starts, draft_lengths)
        if engine.translator:
            step = engine.translator.update(slots, commits, verifying, wanted)
            if len(step.failed):  # An opening has room for more.
                self.lose(engine, self.sessions.numbers[step.failed].tolist())
            slots, _, counts, added, verifying, k = step
            wanted = wanted._replace(k=min(k, engine.limits.max_draft_len))
        elif num_drafts:
            added = histories.append(slots, commits)
            source.commit(slots, counts)
        if num_drafts and len(slots):
            self.fairness.note_step(engine, slots, num_drafts, wanted.k, now)
            if engine.mixes:
                source.blender.commit(slots, counts, added)
            if self._lessons and engine.scope:
                self._lessons.commit(slots, now)
        # Look-ahead reaches past the engine's draft and the target's own token, by another draft.
        room = 2 * wanted.k + 1
        for slot in histories.too_long(slots, room):
            histories.slide(slot, room)
            self.fairness.note_prompt(slot, source.slide(slot), now)
        if len(waiting := slots[verifying.lengths < 0]):
            self._admit(engine, waiting, wanted, due_s)
        source.ask(slots, wanted, verifying)

    def tables(self, engine: Engine, slots: Slots) -> Tables:
        ends, tokens, confidences = (engine.translator or self.source).guesses(slots)
        starts = self.histories.lengths(slots)
        return write_tables(self.sessions.numbers[slots], starts, ends, tokens, confidences)

    def close(self, slot: int) -> None:
        self.source.close(slot)
        self.source.blender.close(slot)
        if self._lessons:
            self._lessons.close(slot)
        self._outbox.withdraw(self.sessions.owners[slot], slot)
        self.sessions.close(slot)
        self._free_slots.put(slot)

    def close_all(self, engine: Engine) -> None:
        for slot in list(engine.slots.values()):
            self.close(slot)

    def lose(self, engine: Engine, numbers: list[int]) -> None:
        """Close these sessions, and tell their engine to open them again."""
        for number in numbers:
            if number in engine.slots:
                self.close(engine.slots[number])
            self._outbox.news(engine).lost.add(number)

    def _open(self, engine: Engine, opening: Open, sent_at: float, now: float) -> None:
        self.histories.check(opening, engine.limits.max_opening_len)
        if opening.session in engine.slots:
            self.close(engine.slots[opening.session])
        if not self._make_room(engine, now):
            self._totals.sessions_without_room += 1
            self._outbox.news(engine).no_room.add(opening.session)
            return
        num_committed = opening.history_len
        num_loose = 0
        if engine.translator:
            opening, num_loose = engine.translator.translate_opening(opening)
        window = self.histories.window_of(opening)
        slot, num_reusable = self._free_slots.take(
            engine.tenant, opening.owner, window, opening.num_cached
        )
        self.sessions.open(slot, engine, opening.session, now)
        self.histories.open(slot, window, num_committed, num_loose)
        if engine.mixes:
            settled = opening.tokens[: len(opening.tokens) - num_loose * TOKEN_BYTES]
            index = self._index_of(engine, now)
            self.source.blender.open(slot, settled, engine.ngram, index, opening.owner)
        if self._lessons and engine.scope:
            self._lessons.open(slot, opening, engine.scope, sent_at)
        self.fairness.note_prompt(slot, self.source.open(slot, opening, num_reusable), now)
        if engine.translator:
            engine.translator.adopt(slot)

    def _index_of(self, engine: Engine, now: float) -> Index | None:
        """The answers of the engine's scope, in the model's tokens."""
        if not engine.scope:
            return None
        new_index = (engine.translator or self.source.blender).new_index
        make = functools.partial(new_index, self._memory.time(now))
        vocabulary = engine.model if engine.translator else None
        return self._memory.index_of(engine.scope, vocabulary, make)

    def _make_room(self, engine: Engine, now: float) -> bool:
        """Free a slot if none is, and if this engine may have one. Return whether there is one.

        Sessions that took turns would spend the service's time on reading their windows again. So
        a live one keeps its slot, unless its engine has more than its share of them.
        """
        if len(engine.slots) >= MAX_SESSIONS_PER_ENGINE:
            return False
        if self._free_slots:
            return True
        if (slot := self._stale_slot(now)) is not None:
            self.lose(self.sessions.owners[slot], [self.sessions.numbers.item(slot)])
        else:
            engines = [each for each in self._registry.all_engines() if each.model == engine.model]
            richest = max(engines, key=lambda each: (len(each.slots) - 1) / each.weight)
            if (len(richest.slots) - 1) / richest.weight < (len(engine.slots) + 1) / engine.weight:
                return False
            newest = next(reversed(richest.slots))
            self.close(richest.slots[newest])
            self._outbox.news(richest).no_room.add(newest)
        self._totals.evictions += 1
        return True

    def _stale_slot(self, now: float) -> int | None:
        for slot in self.sessions.silent_since(now - STALE_S):
            silent_s = now - self.sessions.heard_at(slot)
            if silent_s >= STALE_STEPS * self.sessions.owners[slot].step_s:
                return slot
        return None

    def _add_states(self, engine: Engine, step: Step, parts: list[bytes], now: float) -> None:
        if len(step.states) != len(parts):
            raise ProtocolError("each record of states must have a frame")
        reader = self.source.state_reader
        for record, states in zip(step.states, parts, strict=True):
            slot = engine.slots.get(record.session)
            if reader and engine.target and slot is not None:
                self.sessions.hear(engine, np.array([slot]), now)
                reader.add_states(slot, record, states, engine.target)

    def _admit(self, engine: Engine, slots: Slots, wanted: Wanted, due_s: float) -> None:
        quote = self.source.quote(slots, wanted)
        admitted, retry_s = self.deadlines.decide(
            engine, quote, self.sessions.waiting, due_s, may_end_early=wanted.min_confidence > 0
        )
        self.sessions.wait(engine, slots[admitted])
        is_complete = quote.num_drafted == 0
        declined = slots[~(admitted | is_complete)]
        if complete := slots[is_complete].tolist():
            self._outbox.hurry(engine, complete)
        self._totals.awaited_drafts += len(slots) - len(declined)
        self._totals.declined_drafts += len(declined)
        if len(declined):
            news = self._outbox.news(engine)
            news.declined.update(self.sessions.numbers[declined].tolist())
            news.retry_s = retry_s
