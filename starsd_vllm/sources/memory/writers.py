"""Enters sessions' answers as they are committed, and fits the mixer to them."""

from __future__ import annotations

import numpy as np

from starsd_vllm.protocol.scopes import LEAD_IN
from starsd_vllm.sources.learning import Learning
from starsd_vllm.sources.ledger import MAX_SESSIONS, NO_TOKEN, Ledger, Slots, preallocate
from starsd_vllm.sources.memory import contexts, mixer
from starsd_vllm.sources.memory.archive import Archive, Piece
from starsd_vllm.sources.memory.blending import Blender
from starsd_vllm.sources.memory.contexts import Ints
from starsd_vllm.sources.memory.readers import Readers
from starsd_vllm.sources.scopes import NO_SCOPE, NUM_SCOPES

# The mixer is fitted to all of a scope's first tokens, and then to one step in so many.
NUM_FIRST_LESSONS, LESSON_INTERVAL = 20_000, 8
# Without a scope only long matches count, and the last few tokens seldom hold one. So an engine's
# histories are entered once one of them is this far behind.
MAX_UNENTERED = 32


class Writers:
    def __init__(
        self,
        ledger: Ledger,
        readers: Readers,
        blender: Blender,
        archive: Archive,
        learning: Learning | None,
    ) -> None:
        self._readers, self._blender, self._archive = readers, blender, archive
        self._tokens, self._learning = ledger.tokens, learning
        self._lengths, self._num_skipped = ledger.windows["length"], ledger.windows["num_skipped"]
        # By slot: the scope that keeps its answer, and the stamp of its piece that is not filed.
        self._scopes, self._stamps = (preallocate((MAX_SESSIONS,), np.int64) for _ in range(2))
        # In each whole history: where its answer starts, and how far that is counted and filed.
        self._starts, self._counted, self._filed = (
            preallocate((MAX_SESSIONS,), np.int64) for _ in range(3)
        )
        self._lessons_left = np.zeros(NUM_SCOPES)

    def start(self, scope: int, like: int) -> None:
        """For a scope that is new or erased. It starts from another's weights."""
        self._archive.start(scope)
        self._readers.mixer.start(scope, like)
        self._lessons_left[scope] = NUM_FIRST_LESSONS

    def open(self, slot: int, scope: int, history_len: int, num_answered: int) -> None:
        self._scopes[slot], self._starts[slot] = scope, history_len - num_answered
        self._counted[slot] = self._filed[slot] = history_len
        self._stamps[slot] = self._archive.new_stamp(scope)

    def close(self, slot: int, now: float) -> None:
        self.file(slot, now)
        self._scopes[slot] = NO_SCOPE

    def commit(self, slots: Slots, *, at_once: bool = False) -> None:
        """A first token waits for the second, since scoring and beam search ask for just one."""
        readers, num_skipped = self._readers, self._num_skipped[slots]
        lengths, counted = self._lengths[slots] + num_skipped, self._counted[slots]
        counts = (lengths - counted) * (lengths - self._starts[slots] > 1)
        at_once = at_once or bool(readers.shared[slots].any())
        if counts.max() < (1 if at_once else MAX_UNENTERED):
            return
        owners, places = contexts.spread(counted - num_skipped, counts)
        self._counted[slots] = counted + counts
        slots = slots[owners]
        followers = contexts.as_followers(self._tokens[slots, places])
        hashes, scopes = contexts.hash_contexts(readers.tails(slots, places)), self._scopes[slots]
        if len(kept := scopes.nonzero()[0]):
            self._learn(slots, scopes, hashes, followers)
            keeping = slots[kept]
            shorter = contexts.hash_contexts(self._lead_ins(keeping, places[kept]))
            self._archive.count(scopes[kept], shorter, followers[kept], self._stamps[keeping])
            if self._learning:
                self._learning.commit(keeping, hashes[-1, kept], followers[kept])
        own = readers.reads_history[slots]
        readers.repeats.add(slots[own], hashes[:, own], followers[own])

    def file(self, slot: int, now: float) -> None:
        """Move what has been counted of its answer from its window to the archive."""
        scope, num_skipped = self._scopes.item(slot), self._num_skipped.item(slot)
        start, end = self._filed.item(slot) - num_skipped, self._counted.item(slot) - num_skipped
        if scope and start < end:
            lead_in = self._lead_ins(np.array([slot]), np.array([start]))
            tokens = np.append(lead_in, self._tokens[slot, start:end]).astype("<u4")
            self._archive.file(scope, Piece(now, self._stamps.item(slot), tokens.tobytes()))
            self._stamps[slot] = self._archive.new_stamp(scope)
        self._filed[slot] = self._counted[slot]

    def file_all(self, now: float, scope: int | None = None) -> None:
        slots = np.flatnonzero(self._scopes if scope is None else self._scopes == scope)
        for slot in slots[self._filed[slots] < self._counted[slots]].tolist():
            self.file(slot, now)

    def stop(self, scope: int) -> None:
        """Its answers in flight are not kept."""
        self._scopes[self._scopes == scope] = NO_SCOPE

    def _lead_ins(self, slots: Slots, places: Ints) -> Ints:
        """The tokens before each place, without those of the prompt that are not kept."""
        tails = self._readers.tails(slots, places)
        num_kept = places + self._num_skipped[slots] - self._starts[slots] + LEAD_IN
        tails[num_kept < np.arange(len(tails), 0, -1)[:, None]] = NO_TOKEN
        return tails

    def _learn(self, slots: Slots, scopes: Ints, hashes: Ints, followers: Ints) -> None:
        counts = np.bincount(scopes)
        left = self._lessons_left[: len(counts)]
        is_due = left > 0
        left += counts * (1 / LESSON_INTERVAL - is_due)
        if not (chosen := is_due[scopes] & (scopes > 0)).any():
            return
        readers, slots, hashes = self._readers, slots[chosen], hashes[:, chosen]
        scopes, followers = scopes[chosen], followers[chosen]
        witnesses = readers.of(slots).witnesses(hashes)
        readers.mixer.learn(scopes, witnesses, followers)
        found, candidates = self._blender.kept(slots, hashes)
        if found.any():
            beside = mixer.Witnesses(witnesses.tokens[:, found], witnesses.kinds[:, found])
            readers.mixer.learn(scopes[found], beside, followers[found], candidates)
