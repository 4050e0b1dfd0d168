"""Applies an engine's step: releases, openings, states and updates, in that order."""

from __future__ import annotations

import functools
import itertools

import numpy as np

from starsd_vllm.memory.shelves import Memory
from starsd_vllm.protocol.codec import ProtocolError
from starsd_vllm.protocol.columns import UpdateArrays
from starsd_vllm.protocol.messages import Open, Step
from starsd_vllm.service.deadlines import Deadlines
from starsd_vllm.service.fairness import Fairness
from starsd_vllm.service.histories import Histories
from starsd_vllm.service.lessons import Lessons
from starsd_vllm.service.outbox import Outbox
from starsd_vllm.service.registry import Engine
from starsd_vllm.service.sessions import Sessions
from starsd_vllm.service.totals import Totals
from starsd_vllm.sources.interface import Source, Verifying, Wanted
from starsd_vllm.sources.ledger import Ledger, Slots


class Intake:
    def __init__(self, source: Source, memory: Memory, ledger: Ledger, totals: Totals) -> None:
        self.sessions = Sessions(ledger)
        self.fairness = Fairness(ledger, source.cost)
        self.deadlines = Deadlines(source.cost)
        self.outbox = Outbox()
        self.histories = Histories(ledger, source.max_len)
        self._lessons = source.learning and Lessons(ledger, memory, source.learning)
        self._source, self._memory, self._totals = source, memory, totals

    def prepare(
        self, engine: Engine, step: Step, parts: list[bytes], sent_at: float, now: float
    ) -> None:
        """All but the updates. `sent_at` is on the calendar."""
        for number in step.releases:
            if number in engine.slots:
                self.close(engine.slots[number])
        for opening in step.opens if engine.has_model else ():
            self._open(engine, opening, sent_at, now)
        for number, history_len in step.ends:
            if self._lessons and number in engine.slots:
                self._lessons.end(engine.slots[number], history_len)
        if step.states and len(step.states) != len(parts):
            raise ProtocolError("each record of states must have a frame")
        for record, states in zip(step.states, parts, strict=False):
            if (slot := engine.slots.get(record.session)) is not None:
                self.sessions.hear(engine, np.array([slot]), now)
                self._source.add_states(slot, record, states)

    def update(
        self, engine: Engine, updates: UpdateArrays, wanted: Wanted, due_s: float, now: float
    ) -> None:
        """An update is for a session that is lost, or is further on already, or else it counts."""
        source, histories = self._source, self.histories
        found = map(engine.slots.get, updates.sessions, itertools.repeat(-1))
        slots = np.fromiter(found, np.int64, len(updates.sessions))
        known_lengths = histories.lengths(slots)
        counts = updates.starts + updates.lengths - known_lengths
        ends, draft_lengths = updates.lengths.cumsum(), updates.draft_lengths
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
        if num_drafts := int(np.count_nonzero(counts)):
            added = histories.append(slots, counts, updates.tokens, ends)
            self.fairness.note_step(engine, slots, num_drafts, wanted.k, now)
            source.commit(slots, counts)
            if engine.mixes:
                source.blender.commit(slots, counts, added)
            if self._lessons and engine.scope:
                self._lessons.commit(slots, now)
        # Look-ahead reaches past the engine's draft and the target's own token, by another draft.
        for slot in histories.too_long(slots, room := 2 * wanted.k + 1):
            histories.slide(slot, room)
            source.slide(slot)
        if len(waiting := slots[draft_lengths < 0]):
            self._admit(engine, waiting, wanted, due_s)
        source.ask(slots, wanted, Verifying(updates.drafts, draft_starts, draft_lengths))

    def close(self, slot: int) -> None:
        self._source.close(slot)
        self._source.blender.close(slot)
        if self._lessons:
            self._lessons.close(slot)
        self.outbox.withdraw(self.sessions.owners[slot], slot)
        self.sessions.close(slot)

    def close_all(self, engine: Engine) -> None:
        for slot in list(engine.slots.values()):
            self.close(slot)

    def lose(self, engine: Engine, numbers: list[int]) -> None:
        """Close these sessions, and tell their engine to open them again."""
        for number in numbers:
            if number in engine.slots:
                self.close(engine.slots[number])
            self.outbox.news(engine).lost.add(number)

    def _open(self, engine: Engine, opening: Open, sent_at: float, now: float) -> None:
        """If there is no room, its first update reports it lost, and the engine backs off."""
        self.histories.check(opening)
        if opening.session in engine.slots:
            self.close(engine.slots[opening.session])
        if (slot := self.sessions.open(engine, opening.session, now)) is None:
            return
        self.histories.open(slot, opening)
        source, memory, scope = self._source, self._memory, engine.scope
        if engine.mixes:
            make = functools.partial(source.blender.new_index, memory.time(now))
            index = memory.index_of(scope, make) if scope else None
            source.blender.open(slot, opening.tokens, engine.ngram, index, opening.owner)
        if self._lessons and scope:
            self._lessons.open(slot, opening, scope, sent_at)
        self.fairness.note_prompt(slot, source.open(slot, opening, engine.target), now)

    def _admit(self, engine: Engine, slots: Slots, wanted: Wanted, due_s: float) -> None:
        quote = self._source.quote(slots, wanted)
        admitted, retry_s = self.deadlines.decide(
            engine, quote, self.sessions.waiting, due_s, may_end_early=wanted.min_confidence > 0
        )
        self.sessions.wait(engine, slots[admitted])
        is_complete = quote.num_drafted == 0
        declined = slots[~(admitted | is_complete)]
        if complete := slots[is_complete].tolist():
            self.outbox.hurry(engine, complete)
        self._totals.awaited_drafts += len(slots) - len(declined)
        self._totals.declined_drafts += len(declined)
        if len(declined):
            news = self.outbox.news(engine)
            news.declined.update(self.sessions.numbers[declined].tolist())
            news.retry_s = retry_s
