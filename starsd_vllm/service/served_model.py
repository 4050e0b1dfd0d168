"""One draft model as the service serves it: its source, its sessions, and its engines' shares.

`ServedModel` applies engines' steps. It changes a session's window first, or has a translator do
so, and then tells the source. Only closing a session goes the other way round. A step may have
thousands of sessions, so its updates are applied in arrays, all at once. Under `--learn`,
`TrainingFeed` also passes the committed tokens on to the learner.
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
    PassResult,
    SessionArrays,
    Slots,
    Source,
    Verifying,
    Wanted,
    preallocate,
)

# When the KV cache is full, a session gives up its slot once it has been silent for this long, and
# also for this many of its engine's steps.
STALE_S = 2.0
STALE_STEPS = 3

# [CONTEXT_LEN, 1]: the offsets from a position to the tokens before it, the oldest first.
_CONTEXT_OFFSETS = np.arange(-CONTEXT_LEN, 0)[:, None]
# The columns of `TrainingFeed._scopes`.
_SHARED_SCOPE = 0
_OWN_SCOPE = 1


class ServedModel:
    """A source, with the service's records of the sessions that it drafts for."""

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
        self.num_failures = 0  # how many passes have failed in a row
        self._free_slots = FreeSlots(session_arrays)
        self._training_feed: TrainingFeed | None = None
        if source.learning:
            self._training_feed = TrainingFeed(session_arrays, memory, source.learning)
        self._memory = memory
        self._registry = registry
        self._outbox = outbox
        self._totals = totals

    def apply_all_but_updates(
        self, engine: Engine, step: Step, state_frames: list[bytes], sent_at: float, now: float
    ) -> None:
        """Apply a step's releases, opens, ends and states. `sent_at` is on the replica's clock."""
        if step.updates:
            engine.step_s = 0.0 if engine.stepped_at is None else now - engine.stepped_at
            engine.stepped_at = now
        for number in step.releases:
            if number in engine.slots:
                self.close(engine.slots[number])
        for opening in step.opens:
            self._open(engine, opening, sent_at, now)
        for number, history_len in step.ends:
            if self._training_feed and number in engine.slots:
                # A translated answer's end has no exact position in the model's tokens, so no more
                # of that answer is trained on.
                end = 0 if engine.translator else history_len
                self._training_feed.end(engine.slots[number], end)
        if step.states:
            self._add_states(engine, step, state_frames, now)

    def apply_updates(
        self, engine: Engine, updates: UpdateArrays, wanted: Wanted, due_s: float, now: float
    ) -> None:
        """Commit a step's new tokens, and queue each session's next work at the source.

        Awaited drafts are admitted if they can be ready `due_s` after the next pass starts.
        """
        source = self.source
        histories = self.histories
        slots, commits, verifying = self._usable_updates(engine, updates)
        if not len(slots):
            return
        self.sessions.hear(engine, slots, now)

        counts = commits.counts
        num_drafts = int(np.count_nonzero(counts))  # A session with new tokens needs a new draft.
        if engine.translator:  # After this, all tokens are the model's, and not the engine's.
            translated = engine.translator.update(slots, commits, verifying, wanted)
            if len(translated.failed):  # These were too long for an update, and must reopen.
                self.lose(engine, self.sessions.numbers[translated.failed].tolist())
            slots = translated.slots
            counts = translated.counts
            added = translated.tokens
            verifying = translated.verifying
            wanted = wanted._replace(k=min(translated.k, engine.limits.max_draft_len))
        elif num_drafts:
            added = histories.append(slots, commits)
            source.commit(slots, counts)
        if num_drafts and len(slots):
            self.fairness.note_step(engine, slots, num_drafts, wanted.k, now)
            if engine.uses_index:
                source.blender.commit(slots, counts, added)
            if self._training_feed and engine.scope:
                self._training_feed.commit(slots, now)

        # Look-ahead reaches past the engine's draft and the target's own token, by another draft.
        headroom = 2 * wanted.k + 1
        for slot in histories.too_long(slots, headroom):
            histories.slide(slot, headroom)
            num_to_reread = source.slide(slot)
            self.fairness.note_prompt(slot, num_to_reread, now)

        waiting = slots[verifying.lengths < 0]
        if len(waiting):
            self._admit(engine, waiting, wanted, due_s)
        source.ask(slots, wanted, verifying)

    def note_pass(self, result: PassResult, seconds: float, now: float) -> None:
        """Count a pass that has succeeded, and correct the estimates by its time."""
        self.num_failures = 0
        self.source.cost.observe(result.num_tokens, result.work, seconds)
        self.deadlines.observe(result)
        self.fairness.note_pass(result.work, seconds, now)
        self.pass_seconds += seconds
        totals = self._totals
        totals.passes += 1
        if result.num_engines > 1:
            totals.shared_passes += 1
        totals.pass_seconds += seconds
        totals.pass_seconds_squared += seconds**2

    def tables(self, engine: Engine, slots: Slots) -> Tables:
        """These sessions' guesses, in the engine's tokens."""
        guesser = engine.translator or self.source
        ends, tokens, confidences = guesser.guesses(slots)
        starts = self.histories.lengths(slots)
        return write_tables(self.sessions.numbers[slots], starts, ends, tokens, confidences)

    def close(self, slot: int) -> None:
        """Close a session and free its slot, without telling its engine."""
        self.source.close(slot)
        self.source.blender.close(slot)
        if self._training_feed:
            self._training_feed.close(slot)
        self._outbox.withdraw(self.sessions.engine_by_slot[slot], slot)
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
            self._outbox.reply_to(engine).lost.add(number)

    def _usable_updates(
        self, engine: Engine, updates: UpdateArrays
    ) -> tuple[Slots, Commits, Verifying]:
        """The slots, new tokens and drafts of the updates that can be applied.

        An update for an unknown session, or one that would leave a gap in its history, makes that
        session lost. An update that ends before the end of our history is outdated, and is ignored.
        """
        slots_or_missing = map(engine.slots.get, updates.sessions, itertools.repeat(-1))
        slots = np.fromiter(slots_or_missing, np.int64, len(updates.sessions))
        known_lengths = self.histories.lengths(slots)
        counts = updates.starts + updates.lengths - known_lengths  # the tokens that are new to us
        ends = updates.lengths.cumsum()
        draft_lengths = updates.draft_lengths
        draft_sizes = np.maximum(draft_lengths, 0)
        draft_starts = draft_sizes.cumsum() - draft_sizes
        is_lost = (slots < 0) | (updates.starts > known_lengths)
        is_ignored = is_lost | (counts < 0)
        if np.count_nonzero(is_ignored):
            self.lose(engine, list(itertools.compress(updates.sessions, is_lost)))
            is_usable = ~is_ignored
            slots = slots[is_usable]
            counts = counts[is_usable]
            ends = ends[is_usable]
            draft_starts = draft_starts[is_usable]
            draft_lengths = draft_lengths[is_usable]
        commits = Commits(updates.tokens, counts, ends)
        verifying = Verifying(updates.drafts, draft_starts, draft_lengths)
        return slots, commits, verifying

    def _open(self, engine: Engine, opening: Open, sent_at: float, now: float) -> None:
        """Open a session, or tell its engine that there is no slot for it."""
        self.histories.check(opening, engine.limits.max_opening_len)
        if opening.session in engine.slots:
            self.close(engine.slots[opening.session])
        if not self._ensure_free_slot(engine, now):
            self._totals.sessions_without_room += 1
            self._outbox.reply_to(engine).no_room.add(opening.session)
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

        if engine.uses_index:
            # An index cannot take tokens back, so it gets none that a translation may yet replace.
            settled = opening.tokens[: len(opening.tokens) - num_loose * TOKEN_BYTES]
            index = self._index_of(engine, now)
            self.source.blender.open(slot, settled, engine.ngram, index, opening.owner)
        if self._training_feed and engine.scope:
            self._training_feed.open(slot, opening, engine.scope, sent_at)
        num_unread = self.source.open(slot, opening, num_reusable)
        self.fairness.note_prompt(slot, num_unread, now)
        if engine.translator:
            engine.translator.adopt(slot)

    def _index_of(self, engine: Engine, now: float) -> Index | None:
        """The n-gram index of the engine's scope, in the model's tokens, made on first use."""
        if not engine.scope:
            return None
        index_maker = engine.translator or self.source.blender
        make_index = functools.partial(index_maker.new_index, self._memory.time(now))
        vocabulary = engine.model if engine.translator else None
        return self._memory.index_of(engine.scope, vocabulary, make_index)

    def _ensure_free_slot(self, engine: Engine, now: float) -> bool:
        """Return whether the engine may have a slot, after evicting a session if none is free.

        Sessions that took turns in a slot would spend the service's time on reading their windows
        again. So a live session keeps its slot, unless its engine has more than its share of slots.
        """
        if len(engine.slots) >= MAX_SESSIONS_PER_ENGINE:
            return False
        if self._free_slots:
            return True
        if self._evict_stale(now) or self._evict_over_share(engine):
            self._totals.evictions += 1
            return True
        return False

    def _evict_stale(self, now: float) -> bool:
        """Evict one session that has gone silent. Return whether there was one."""
        for slot in self.sessions.silent_since(now - STALE_S):
            silent_s = now - self.sessions.heard_at(slot)
            engine = self.sessions.engine_by_slot[slot]
            if silent_s >= STALE_STEPS * engine.step_s:
                self.lose(engine, [self.sessions.numbers.item(slot)])
                return True
        return False

    def _evict_over_share(self, newcomer: Engine) -> bool:
        """Evict the newest session of the engine that has the most slots for its weight.

        Return False, and evict none, if that engine would be left with a smaller share than the
        newcomer.
        """

        def share_after_eviction(engine: Engine) -> float:
            return (len(engine.slots) - 1) / engine.weight

        engines = [each for each in self._registry.all_engines() if each.model == newcomer.model]
        largest = max(engines, key=share_after_eviction)
        if share_after_eviction(largest) < (len(newcomer.slots) + 1) / newcomer.weight:
            return False
        newest_number = next(reversed(largest.slots))
        self.close(largest.slots[newest_number])
        self._outbox.reply_to(largest).no_room.add(newest_number)
        return True

    def _add_states(self, engine: Engine, step: Step, frames: list[bytes], now: float) -> None:
        """Give a head the hidden states that came with a step. Any other source ignores them."""
        if len(step.states) != len(frames):
            raise ProtocolError("each record of states must have a frame")
        reader = self.source.state_reader
        for record, states in zip(step.states, frames, strict=True):
            slot = engine.slots.get(record.session)
            if reader and engine.target and slot is not None:
                self.sessions.hear(engine, np.array([slot]), now)
                reader.add_states(slot, record, states, engine.target)

    def _admit(self, engine: Engine, slots: Slots, wanted: Wanted, due_s: float) -> None:
        """Handle the drafts that the engine waits for: send, await or decline each of them."""
        remaining = self.source.remaining_tokens(slots, wanted)
        admitted, retry_s = self.deadlines.decide(
            engine, remaining, self.sessions.waiting, due_s, may_end_early=wanted.min_confidence > 0
        )
        self.sessions.wait(engine, slots[admitted])
        is_complete = remaining.num_to_draft == 0  # Look-ahead has already made these drafts.
        declined = slots[~(admitted | is_complete)]
        if complete := slots[is_complete].tolist():
            self._outbox.send_now(engine, complete)
        self._totals.awaited_drafts += len(slots) - len(declined)
        self._totals.declined_drafts += len(declined)
        if len(declined):
            reply = self._outbox.reply_to(engine)
            reply.declined.update(self.sessions.numbers[declined].tolist())
            reply.retry_s = retry_s


class TrainingFeed:
    """Under `--learn`: says whose adapter each session uses, and which tokens may train that.

    An *adapter* here is one of `--learn`. Only `Owner.adapter` means a request's LoRA adapter. An
    adapter trains only on what the scope may store. That is the part of an answer that its user
    receives, unless it is too old or has been forgotten. The answer must also have two tokens at
    least, since scoring and beam search ask for just one.
    """

    def __init__(self, session_arrays: SessionArrays, memory: Memory, learning: Learning) -> None:
        self._tokens = session_arrays.tokens
        self._memory = memory
        self._learning = learning
        self._lengths = session_arrays.windows["length"]
        self._num_skipped = session_arrays.windows["num_skipped"]
        self._num_loose = session_arrays.windows["num_loose"]
        # The other arrays are by slot. Each session holds two scopes' numbers. The shared scope is
        # its engine's, or its LoRA adapter's within that. Its own is the scope that its request
        # names, or else the shared one again.
        self._scopes = preallocate((MAX_SESSIONS, 2), np.int64)
        self._began_at = preallocate((MAX_SESSIONS,), np.float64)  # when its request began
        # Positions in its whole history: where the answer starts, how far the learner has been
        # given its tokens, and where those that may train end.
        self._starts, self._fed, self._ends = preallocate((3, MAX_SESSIONS), np.int64)
        learning.start(memory.scopes, memory.join)
        memory.on_clearing.append(self._forget)

    def open(self, slot: int, opening: Open, engine_scope: int, sent_at: float) -> None:
        """Assign a new session its scopes. `sent_at` is on the replica's clock."""
        memory = self._memory
        adapter, narrowed, salt = opening.owner
        key = memory.scopes.keys[engine_scope].within(Owner(adapter, narrowed))
        self._scopes[slot, _SHARED_SCOPE] = memory.join(key._replace(narrowed=b""))
        own = memory.join(key)
        self._scopes[slot, _OWN_SCOPE] = own
        # The second join may have evicted the shared scope, which `_forget` has then cleared here.
        shared = self._scopes.item(slot, _SHARED_SCOPE)

        began_at = sent_at - opening.age_s
        cutoff = memory.erasures.tables[key.tenant].time_for(key.name, opening.owner)
        # An adapter for each salt would crowd out the others, so salted text trains none.
        trains = opening.may_train and bool(own) and not salt and began_at >= cutoff
        self._learning.assign(slot, shared, own or shared, trains)
        self._began_at[slot] = began_at

        # A translated prompt's loose tokens may yet be split into more, and none of those may be
        # trained on. So they count twice here.
        length = opening.history_len + self._num_loose.item(slot)
        num_answered = min(opening.num_answered, opening.history_len)
        self._starts[slot] = length - num_answered
        # A lone first token has been waiting for the second, so it is still to be fed.
        self._fed[slot] = length - 1 if num_answered == 1 else length
        self._ends[slot] = MAX_HISTORY_LEN if trains else 0

    def end(self, slot: int, history_len: int) -> None:
        """Train on no tokens after the first `history_len`, and on none of a one-token answer."""
        end = history_len if history_len > self._starts[slot] + 1 else 0
        self._ends[slot] = min(self._ends[slot], end)

    def close(self, slot: int) -> None:
        for scope in self._scopes[slot].tolist():
            self._memory.leave(scope)
        self._scopes[slot] = NO_SCOPE
        self._ends[slot] = 0
        self._learning.assign(slot, NO_SCOPE, NO_SCOPE, trains=False)

    def commit(self, slots: Slots, now: float) -> None:
        """Give the learner these sessions' new tokens. An answer's first waits for its second."""
        num_skipped = self._num_skipped[slots]
        fed = self._fed[slots]
        num_settled = self._lengths[slots] - self._num_loose[slots] + num_skipped
        ends = np.minimum(num_settled, self._ends[slots])
        has_two_tokens = ends - self._starts[slots] > 1
        is_recent = self._began_at[slots] >= self._memory.horizon(now)
        counts = np.maximum(ends - fed, 0) * (has_two_tokens & is_recent)
        # For each token, its session's index in `slots`.
        rows = np.arange(len(slots)).repeat(counts)
        if not len(rows):
            return
        self._fed[slots] += counts

        # A session's tokens begin at `counts.cumsum() - counts` among all of the tokens, and at
        # `fed - num_skipped` in its window.
        shifts = fed - num_skipped + counts - counts.cumsum()
        positions = np.arange(len(rows)) + shifts[rows]
        token_slots = slots[rows]
        before = positions + _CONTEXT_OFFSETS  # [CONTEXT_LEN, tokens]
        tails = np.where(before >= 0, self._tokens[token_slots, before], NO_TOKEN).astype(np.int64)
        tokens = self._tokens[token_slots, positions].astype(np.int64)
        self._learning.commit(token_slots, context_keys(tails), tokens, self._began_at[token_slots])

    def _forget(self, scopes: list[int]) -> None:
        """Drop these scopes' adapters. Their sessions go on without them."""
        self._learning.forget(scopes)
        is_forgotten = np.isin(self._scopes, scopes)
        self._ends[is_forgotten[:, _OWN_SCOPE]] = 0
        for scope in self._scopes[is_forgotten].tolist():
            self._memory.leave(scope)
        self._scopes[is_forgotten] = NO_SCOPE
