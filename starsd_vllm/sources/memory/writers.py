"""Enters sessions' answers as they are committed, and fits the mixer to them."""

from __future__ import annotations

import numpy as np

from starsd_vllm.protocol.messages import MAX_HISTORY_LEN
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
        self._times = preallocate((MAX_SESSIONS,), np.float64)  # when its request began
        # In each whole history: its answer's start and end, and how far it is counted and filed.
        self._starts, self._ends, self._counted, self._filed = (
            preallocate((MAX_SESSIONS,), np.int64) for _ in range(4)
        )
        self._lessons_left = np.zeros(NUM_SCOPES)

    def start(self, scope: int, like: int) -> None:
        """For a scope that is new or erased. It starts from another's weights."""
        self._archive.start(scope)
        self._readers.mixer.start(scope, like)
        self._lessons_left[scope] = NUM_FIRST_LESSONS

    def open(self, slot: int, scope: int, history_len: int, num_answered: int, time: float) -> None:
        """What is answered already comes as a passage, unless it is a first token, which waits."""
        self._times[slot] = time
        self._scopes[slot], self._starts[slot] = scope, history_len - num_answered
        self._counted[slot] = self._filed[slot] = history_len - bool(scope and num_answered == 1)
        self._stamps[slot], self._ends[slot] = self._archive.new_stamp(scope), MAX_HISTORY_LEN

    def close(self, slot: int) -> None:
        self.file(slot)
        self._scopes[slot] = NO_SCOPE

    def end(self, slot: int, history_len: int) -> None:
        """An answer of one token is not kept. What has been counted already must still be filed."""
        end = history_len if history_len > self._starts[slot] + 1 else 0
        self._ends[slot] = min(self._ends[slot], max(end, self._counted[slot]))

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
        hashes = contexts.hash_contexts(readers.tails(slots, places))
        scopes = self._scopes[slots] * (places + num_skipped[owners] < self._ends[slots])
        if len(kept := scopes.nonzero()[0]):
            self._learn(slots, scopes, hashes, followers)
            keeping = slots[kept]
            shorter = contexts.hash_contexts(self._lead_ins(keeping, places[kept]))
            self._archive.count(scopes[kept], shorter, followers[kept], self._stamps[keeping])
            if self._learning:
                self._learning.commit(
                    keeping, hashes[-1, kept], followers[kept], self._times[keeping]
                )
        own = readers.reads_history[slots]
        readers.repeats.add(slots[own], hashes[:, own], followers[own])

    def file(self, slot: int) -> None:
        """Move what has been counted of its answer from its window to the archive."""
        scope, num_skipped = self._scopes.item(slot), self._num_skipped.item(slot)
        start = self._filed.item(slot) - num_skipped
        end = min(self._counted.item(slot), self._ends.item(slot)) - num_skipped
        if scope and start < end:
            lead_in = self._lead_ins(np.array([slot]), np.array([start]))
            tokens = np.append(lead_in, self._tokens[slot, start:end]).astype("<u4")
            self._archive.file(
                scope, Piece(self._times.item(slot), self._stamps.item(slot), tokens.tobytes())
            )
            self._stamps[slot] = self._archive.new_stamp(scope)
        self._filed[slot] = self._counted[slot]

    def file_all(self, scope: int | None = None) -> None:
        slots = np.flatnonzero(self._scopes if scope is None else self._scopes == scope)
        for slot in slots[self._filed[slots] < self._counted[slots]].tolist():
            self.file(slot)

    def expire(self, before: float) -> None:
        """Older requests keep nothing more, and their text is filed, so that it can be erased."""
        slots = np.flatnonzero(self._scopes)
        for slot in slots[self._times[slots] < before].tolist():
            self.close(slot)

    def stop(self, scopes: list[int]) -> None:
        """Their answers in flight are not kept."""
        self._scopes[np.isin(self._scopes, scopes)] = NO_SCOPE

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
