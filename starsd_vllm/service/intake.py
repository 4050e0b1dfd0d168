"""Applies an engine's step: releases, passages, openings, states and updates, in that order."""

from __future__ import annotations

import itertools

import numpy as np

from starsd_vllm.protocol.codec import ProtocolError
from starsd_vllm.protocol.columns import UpdateArrays
from starsd_vllm.protocol.messages import MAX_PASSAGE_TOKENS, Open, Passage, Step
from starsd_vllm.protocol.tokens import TOKEN_BYTES
from starsd_vllm.service.admission import Admission
from starsd_vllm.service.engine import Engine
from starsd_vllm.service.fairness import Fairness
from starsd_vllm.service.histories import Histories
from starsd_vllm.service.outbox import Outbox
from starsd_vllm.service.recall import Recall
from starsd_vllm.service.sessions import Sessions
from starsd_vllm.service.totals import Totals
from starsd_vllm.sources.interface import Source, Verifying, Wanted
from starsd_vllm.sources.ledger import Ledger, Slots
from starsd_vllm.sources.memory.source import Memory


class Intake:
    def __init__(self, source: Source, memory: Memory, ledger: Ledger, totals: Totals) -> None:
        self.sessions = Sessions(ledger)
        self.fairness = Fairness(ledger, source.cost)
        self.admission = Admission(source.cost)
        self.outbox = Outbox()
        self.histories = Histories(ledger, source.max_len)
        self.recall = Recall(memory, self.sessions, self.histories, self.outbox)
        self._source, self._memory, self._totals = source, memory, totals

    def prepare(
        self, engine: Engine, step: Step, parts: list[bytes], sent_at: float, now: float
    ) -> None:
        """All but the updates."""
        for number in step.releases:
            if number in engine.slots:
                self.close(engine.slots[number])
        for passage in _checked(step.passages):
            self._memory.add(engine.scope, passage, sent_at)
        for opening in step.opens:
            self._open(engine, opening, sent_at, now)
        for number, history_len in step.ends:
            if engine.scope and number in engine.slots:
                self._memory.end(engine.slots[number], history_len)
        if step.states and len(step.states) != len(parts):
            raise ProtocolError("each record of states must have a frame")
        for record, states in zip(step.states, parts, strict=False):
            if engine.has_model and (slot := engine.slots.get(record.session)) is not None:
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
        self.sessions.hear(engine, slots, now)
        if num_drafts := int(np.count_nonzero(counts)):
            histories.append(slots, counts, updates.tokens, ends)
            if engine.has_model:
                self.fairness.note_step(engine, num_drafts, wanted.k, now)
                source.commit(slots, counts)
            if engine.mixes:
                self._memory.commit(slots)
        # Look-ahead reaches past the engine's draft and the target's own token, by another draft.
        for slot in histories.too_long(slots, room := 2 * wanted.k + 1):
            if engine.mixes:
                self._memory.before_slide(slot)
            histories.slide(slot, room)
            if engine.has_model:
                source.slide(slot)

        verifying = Verifying(updates.drafts, draft_starts, draft_lengths)
        if not wanted.k:
            verifying.lengths[:] = -1
        elif len(waiting := slots[draft_lengths < 0]):
            self._admit(engine, waiting, wanted, due_s, now)
        elif num_drafts and self._has_memory_only(engine, now) and self.fairness.loop_has_room(now):
            self.recall.look_ahead(engine, slots, wanted.k, verifying)
        if engine.has_model:
            source.ask(slots, wanted, verifying)

    def close(self, slot: int) -> None:
        engine = self.sessions.owners[slot]
        if engine.has_model:
            self._source.close(slot)
        if engine.mixes:
            self._memory.close(slot)
        self.recall.withdraw(engine, slot)
        self.outbox.withdraw(engine, slot)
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
        if (slot := self.sessions.open(engine, opening.session, now)) is not None:
            self.histories.open(slot, opening)
            if engine.mixes:
                self._memory.open(slot, opening, engine.scope, engine.ngram, sent_at)
            if engine.has_model:
                self.fairness.note_prompt(self._source.open(slot, opening, engine.target), now)

    def _has_memory_only(self, engine: Engine, now: float) -> bool:
        """An overloaded model would keep the engine waiting, for few of its drafts."""
        return bool(engine.scope) and (
            not engine.has_model or self.fairness.is_overloaded(engine, self._source.busy(), now)
        )

    def _admit(
        self, engine: Engine, slots: Slots, wanted: Wanted, due_s: float, now: float
    ) -> None:
        """Memory answers what the model declines."""
        declined, retry_s = slots, 0.0
        if engine.has_model and not self._has_memory_only(engine, now):
            quote = self._source.quote(slots, wanted)
            admitted, retry_s = self.admission.decide(
                engine, quote, self.sessions.waiting, due_s, may_end_early=wanted.min_confidence > 0
            )
            self.sessions.wait(engine, slots[admitted])
            is_complete = quote.num_drafted == 0
            declined = slots[~(admitted | is_complete)]
            if complete := slots[is_complete].tolist():
                self.outbox.hurry(engine, complete)
        self._totals.awaited_drafts += len(slots) - len(declined)
        self._totals.declined_drafts += len(declined) * engine.has_model
        if len(declined):
            news = self.outbox.news(engine)
            news.declined.update(self.sessions.numbers[declined].tolist())
            if engine.scope:
                self.recall.ask(engine, declined, wanted.k)
            else:
                news.retry_s = retry_s


def _checked(passages: list[Passage]) -> list[Passage]:
    if sum(len(passage.tokens) for passage in passages) > MAX_PASSAGE_TOKENS * TOKEN_BYTES:
        raise ProtocolError(f"a step's passages may have {MAX_PASSAGE_TOKENS} tokens at most")
    for passage in passages:
        if len(passage.tokens) % TOKEN_BYTES or len(passage.tokens) <= passage.start * TOKEN_BYTES:
            raise ProtocolError("a passage must have whole tokens, and some after its start")
    return passages
