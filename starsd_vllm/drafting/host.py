"""The drafter on the host: it owns the indexes' memory, and calls the compiled `loops` on it.

`DraftClient`, the blocking step and the replays draft with it. The service uses it to blend the
indexes' votes into a draft model's passes.
"""

from __future__ import annotations

import itertools
import mmap
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.drafting import index, loops, mixer
from starsd_vllm.drafting.index import ENTRY_WORDS, LAST_SECOND, MAX_POSITIONS, Labels, Sweep
from starsd_vllm.drafting.loops import ADDRESS, CAPACITY, ENTERED, FIRST_SECOND, Ints, Rows
from starsd_vllm.protocol.chunks import Chunk
from starsd_vllm.protocol.scopes import Owner
from starsd_vllm.protocol.tokens import NO_TOKEN, TOKEN_BYTES

# A draft's packed tokens, their confidences out of 255, and its origin, such as `index.FROM_GUESS`.
Drafted = tuple[bytes, bytes, int]


def entries_of(chunks: Sequence[Chunk], labels: Labels, capacity: int) -> Rows:
    """The entries that these chunks add to an index of answers, on the host or on a GPU."""
    key_of = labels.owner_key
    second_of = labels.second
    described = [
        (key_of(c.owner), second_of(c.time), c.num_leading, len(c.tokens) // TOKEN_BYTES)
        for c in chunks
    ]
    rows = np.array(described, np.int64).reshape(-1, 4)
    tokens = np.frombuffer(b"".join([chunk.tokens for chunk in chunks]), np.uint32)
    num_leading = rows[:, 2].sum()
    entries = np.empty((len(tokens) - num_leading, ENTRY_WORDS), np.int64)
    scratch = np.empty(loops.SCRATCH_SHAPE, np.int64)
    loops.make_entries(rows, tokens, index.num_buckets(capacity), entries, scratch)
    return entries


class AnswerIndex:
    """The index of a scope's shared answers. Once it is full, new text overwrites the oldest."""

    # The log asks an `Index` how many tokens it can take now. This one can take any number.
    free_space = 1 << 62

    def __init__(self, capacity: int, labels: Labels) -> None:
        self.labels = labels
        # The index's header. Drafters hold its address, so it is only ever changed in place.
        self.words = np.zeros(loops.ANSWERS_HEADER_WORDS, np.int64)
        self.clear(capacity)

    @property
    def capacity(self) -> int:
        return self.words.item(CAPACITY)

    def clear(self, capacity: int) -> None:
        """Drop all text, and start again with this capacity."""
        # Anonymous pages take no memory until they are written.
        memory = mmap.mmap(-1, 8 * index.num_answers_words(capacity), flags=mmap.MAP_PRIVATE)
        words = np.frombuffer(memory, np.int64)
        self.words[ADDRESS] = words.ctypes.data
        self.words[CAPACITY] = capacity
        self.words[ENTERED] = 1  # In a bucket, position 0 means an empty entry.
        self.words[FIRST_SECOND] = 1
        records, buckets, labels = np.split(words, [capacity, -capacity])
        self._text = records, labels
        self._buckets = buckets.view(np.int32)
        self._sweep = Sweep(self.labels)

    def add(self, chunks: Sequence[Chunk]) -> None:
        if not chunks:
            return
        next_position = self.words.item(ENTERED)
        if next_position > MAX_POSITIONS:
            # Subtracting whole laps leaves each position at the same record.
            shift = (next_position // self.capacity - 1) * self.capacity
            np.maximum(self._buckets - shift, 0, out=self._buckets)
            self.words[ENTERED] -= shift
        loops.enter(self.words, entries_of(chunks, self.labels, self.capacity))

    def expire(self, horizon: float) -> None:
        """Stop the text of requests that began before `horizon` from voting, and erase some of it.

        Later calls erase the rest: see `Sweep`.
        """
        for part in self._sweep.advance(horizon, self.capacity):
            records, labels = (each[: self.words[ENTERED]][part] for each in self._text)
            is_expired = (labels & LAST_SECOND < self._sweep.first_second) & (labels != 0)
            records[is_expired] = 0
            labels[is_expired] = 0
        self.words[FIRST_SECOND] = self._sweep.first_second


class Drafter:
    """Drafts for many histories, each of which has a slot and an index of its own.

    A slot's drafts depend only on its own history and on the answers that it reads. Even the size
    of its index depends on that history alone, so drafts are reproducible.
    """

    def __init__(
        self,
        vocab_size: int,
        capacities: tuple[int, int] = (index.MIN_HISTORY_TOKENS, index.MAX_HISTORY_TOKENS),
    ) -> None:
        """`capacities` are the smallest and the largest for a history's index, as powers of two."""
        self.states = np.zeros((0, loops.STATE_WORDS), np.int64)  # each slot's state
        self._vocab_size = vocab_size
        self._min_capacity, self._max_capacity = capacities
        # The states hold raw addresses. These two keep the memory at those addresses alive.
        self._histories: dict[int, Ints] = {}
        self._answers: dict[int, AnswerIndex] = {}
        self._free_slots: list[int] = []
        self._scratch = np.zeros(loops.SCRATCH_SHAPE, np.int64)
        self._float_scratch = np.zeros((1, loops.MAX_CANDIDATES), np.float32)

    def open(
        self, tokens: bytes, reads_history: bool, answers: AnswerIndex | None, owner: Owner
    ) -> int:
        """Index a new history, and return its slot. It reads the `answers` that `owner` may."""
        if not self._free_slots:
            num_slots = len(self.states)
            self.states = np.pad(self.states, ((0, num_slots + 16), (0, 0)))
            self._free_slots = list(reversed(range(num_slots, len(self.states))))
        slot = self._free_slots.pop()
        self.states[slot, loops.READS_HISTORY] = reads_history
        if answers is not None:
            self._answers[slot] = answers
            self.states[slot, loops.ANSWERS] = answers.words.ctypes.data
            self.states[slot, loops.READ_KEYS :] = answers.labels.keys_read_by(owner)
        self._build_index(slot, np.frombuffer(tokens, np.uint32), num_coming=0)
        return slot

    def close(self, slot: int) -> None:
        self.states[slot] = 0
        del self._histories[slot]
        self._answers.pop(slot, None)
        self._free_slots.append(slot)

    def append(self, slots: Sequence[int], tokens: Sequence[bytes | bytearray]) -> None:
        """Add each slot's new packed tokens to its history."""
        counts = [len(each) // TOKEN_BYTES for each in tokens]
        joined = np.frombuffer(b"".join(tokens), np.uint32)
        self.append_joined(np.array(slots, np.int64), np.array(counts, np.int64), joined)

    def append_joined(self, slots: Ints, counts: Ints, tokens: NDArray[np.uint32]) -> None:
        """As `append`, with all tokens in one array. `counts` says how many each slot has."""
        while True:
            full_row = loops.append(
                self.states, slots, counts, tokens, self._max_capacity, self._scratch
            )
            if full_row < 0:
                return
            slot = slots.item(full_row)
            history = self._histories[slot][: self.states[slot, ENTERED]] & NO_TOKEN
            self._build_index(slot, history.astype(np.uint32), num_coming=counts.item(full_row))

    def draft(
        self, slots: Sequence[int], k: int, guesses: Sequence[tuple[bytes, bytes]] = ()
    ) -> list[Drafted]:
        """Draft up to k tokens for each slot.

        `guesses` is empty, or has for each slot the packed tokens that are expected to follow its
        history, and their confidences.
        """
        drafts, confidences, outcomes = self._draft(np.array(slots, np.int64), k, guesses)
        packed_drafts = drafts.tobytes()
        packed_confidences = confidences.tobytes()
        return [
            (
                packed_drafts[TOKEN_BYTES * start : TOKEN_BYTES * (start + length)],
                packed_confidences[start : start + length],
                origin,
            )
            for start, (length, origin) in zip(itertools.count(0, k), outcomes.tolist())
        ]

    def chances(self, slots: Ints, k: int) -> NDArray[np.float32]:
        """For each slot, the chance that its next draft has k tokens and all of them are right."""
        _, confidences, outcomes = self._draft(slots, k, ())
        is_full = outcomes[:, loops.DRAFT_LEN] == k
        return np.asarray((confidences / np.float32(255)).prod(1) * is_full)

    def blend(self, slots: Ints, tails: Rows, ids: loops.Ids, probs: loops.Probs) -> None:
        """Blend the indexes' votes into a model's likeliest tokens, in place.

        `tails` are the contexts that the tokens follow. `loops.blend` gives the arrays' shapes.
        """
        assert len(tails) == index.LONG_MATCH, "the loop does not check its indices"
        loops.blend(
            self.states,
            slots,
            tails,
            self._vocab_size,
            mixer.WITH_MODEL,
            ids,
            probs,
            self._float_scratch,
            self._scratch,
        )

    def _draft(
        self, slots: Ints, k: int, guesses: Sequence[tuple[bytes, bytes]]
    ) -> tuple[NDArray[np.uint32], NDArray[np.uint8], Rows]:
        """Return the three arrays that `loops.draft` fills."""
        count = len(slots)
        if guesses:
            guess_tokens, guess_confidences = zip(*guesses, strict=True)
            guess_lens = np.array(list(map(len, guess_confidences)), np.int64)
        else:
            guess_tokens = guess_confidences = ()
            guess_lens = np.zeros(count, np.int64)
        drafts = np.empty((count, k), np.uint32)
        confidences = np.empty((count, k), np.uint8)
        outcomes = np.empty((count, 2), np.int64)
        loops.draft(
            self.states,
            slots,
            guess_lens,
            np.frombuffer(b"".join(guess_tokens), np.uint32),
            np.frombuffer(b"".join(guess_confidences), np.uint8),
            self._vocab_size,
            mixer.ALONE,
            drafts,
            confidences,
            outcomes,
            self._scratch,
        )
        return drafts, confidences, outcomes

    def _build_index(self, slot: int, tokens: NDArray[np.uint32], num_coming: int) -> None:
        """Give the slot a new index of `tokens`, sized for `num_coming` more."""
        length = len(tokens) + num_coming
        capacity = index.history_capacity(length, self._min_capacity, self._max_capacity)
        words = np.zeros(index.num_history_words(capacity), np.int64)
        self._histories[slot] = words
        self.states[slot, : ENTERED + 1] = words.ctypes.data, capacity, 0
        # The ring holds only the last `capacity` tokens, and the first of them needs its context.
        tokens = tokens[-(capacity + index.LONG_MATCH) :]
        slots = np.array([slot])
        counts = np.array([len(tokens)])
        max_capacity = 0  # so that the loop never asks for a larger index
        loops.append(self.states, slots, counts, tokens, max_capacity, self._scratch)
