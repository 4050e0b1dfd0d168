"""The drafter on the host: for `DraftClient`, the blocking step, replays and a model's passes."""

from __future__ import annotations

import itertools
import mmap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.drafting import index, loops, mixer
from starsd_vllm.drafting.index import LAST_SECOND, MAX_PLACES, WAYS, Labels
from starsd_vllm.drafting.loops import ADDRESS, ANSWERS, CAPACITY, HEAD, Ints, Rows
from starsd_vllm.protocol.messages import Chunk
from starsd_vllm.protocol.scopes import Owner
from starsd_vllm.protocol.tokens import NO_TOKEN, TOKEN_BYTES


class Drafted(NamedTuple):
    tokens: bytes  # packed
    confidences: bytes  # out of 255
    origin: int  # such as `loops.FROM_GUESS`


def entries_of(chunks: Sequence[Chunk], labels: Labels, capacity: int) -> Rows:
    """What these chunks add to an index of answers, in either form."""
    seed, second = labels.seed, labels.second
    rows = np.array(
        [(seed(c.owner), second(c.time), c.num_leading, len(c.tokens) >> 2) for c in chunks],
        np.int64,
    ).reshape(-1, 4)
    tokens = np.frombuffer(b"".join([chunk.tokens for chunk in chunks]), np.uint32)
    entries = np.empty((len(tokens) - rows[:, 2].sum(), loops.ENTRY_WORDS), np.int64)
    scratch = np.empty(loops.SCRATCH_SHAPE, np.int64)
    loops.describe(rows, tokens, index.num_buckets(capacity), entries, scratch)
    return entries


class Answers:
    """The index of a scope's answers. New text overwrites the oldest."""

    def __init__(self, capacity: int, labels: Labels) -> None:
        self.labels, self.words = labels, np.zeros(4, np.int64)
        self.clear(capacity)

    @property
    def capacity(self) -> int:
        return self.words.item(CAPACITY)

    def clear(self, capacity: int = 0) -> None:
        capacity = capacity or self.capacity
        # The system's own pages, which take no memory until they are used.
        memory = mmap.mmap(-1, 8 * (_num_words(capacity) + capacity), flags=mmap.MAP_PRIVATE)
        words = np.frombuffer(memory, np.int64)
        self.words[:] = words.ctypes.data, capacity, 1, 1
        self._records, buckets, self._labels = np.split(words, [capacity, -capacity])
        self._buckets, self._oldest = buckets.view(np.int32), LAST_SECOND + 1

    def add(self, chunks: Sequence[Chunk]) -> None:
        if not chunks:
            return
        if (head := self.words.item(HEAD)) > MAX_PLACES:
            shift = (head // self.capacity - 1) * self.capacity
            np.maximum(self._buckets - shift, 0, out=self._buckets)
            self.words[HEAD] -= shift
        self._oldest = min(self._oldest, self.labels.second(min([c.time for c in chunks])))
        loops.enter(self.words, entries_of(chunks, self.labels, self.capacity))

    def expire(self, horizon: float) -> None:
        """Erase the text of the requests that began before then."""
        if (first := self.labels.first_allowed(horizon)) <= self._oldest:
            return
        used = slice(self.words.item(HEAD))
        seconds = self._labels[used] & LAST_SECOND
        gone = np.flatnonzero((seconds < first) & (seconds > 0))
        self._records[gone] = self._labels[gone] = 0
        self._oldest = int(seconds.min(initial=LAST_SECOND + 1, where=seconds >= first))


class Drafter:
    """It has a slot for each open history. A slot's drafts depend on nothing but what it reads."""

    def __init__(self, vocab_size: int) -> None:
        self.readers = np.zeros((0, loops.READER_WORDS), np.int64)
        self._vocab_size = vocab_size
        # What the readers' addresses point to.
        self._histories: dict[int, Ints] = {}
        self._answers: dict[int, Answers] = {}
        self._free: list[int] = []
        self._scratch = np.zeros(loops.SCRATCH_SHAPE, np.int64)
        self._spare = np.zeros((1, loops.MAX_CANDIDATES), np.float32)

    def open(
        self, tokens: bytes, reads_history: bool, answers: Answers | None, owner: Owner
    ) -> int:
        """Return its slot."""
        if not self._free:
            count = len(self.readers)
            self.readers = np.pad(self.readers, ((0, count + 16), (0, 0)))
            self._free = list(range(len(self.readers) - 1, count - 1, -1))
        slot = self._free.pop()
        self.readers[slot, loops.READS_HISTORY] = reads_history
        if answers:
            self._answers[slot] = answers
            self.readers[slot, ANSWERS:] = answers.words.ctypes.data, *answers.labels.read_by(owner)
        self._build(slot, np.frombuffer(tokens, np.uint32), 0)
        return slot

    def close(self, slot: int) -> None:
        self.readers[slot] = 0
        del self._histories[slot]
        self._answers.pop(slot, None)
        self._free.append(slot)

    def append(self, slots: Sequence[int], tokens: Sequence[bytes | bytearray]) -> None:
        counts = [len(each) // TOKEN_BYTES for each in tokens]
        joined = np.frombuffer(b"".join(tokens), np.uint32)
        self.append_joined(np.array(slots, np.int64), np.array(counts, np.int64), joined)

    def append_joined(self, slots: Ints, counts: Ints, tokens: NDArray[np.uint32]) -> None:
        """An index grows as a function of its own history alone, so drafts can be repeated."""
        lengths, capacities = self.readers[slots, HEAD] + counts, self.readers[slots, CAPACITY]
        for row in index.outgrows(lengths, capacities).nonzero()[0].tolist():
            slot = slots.item(row)
            held = self._histories[slot][: self.readers[slot, HEAD]] & NO_TOKEN
            self._build(slot, held.astype(np.uint32), counts.item(row))
        loops.append(self.readers, slots, counts, tokens, self._scratch)

    def draft(
        self, slots: Sequence[int], k: int, guesses: Sequence[tuple[bytes, bytes]] = ()
    ) -> list[Drafted]:
        """Each guess has the tokens and the confidences that a service expects to follow."""
        count = len(slots)
        tokens, chances = zip(*guesses, strict=True) if guesses else ((), ())
        lengths = np.array(list(map(len, chances)) or [0] * count, np.int64)
        drafts, outcomes = np.empty((count, k), np.uint32), np.empty((count, 2), np.int64)
        confidences = np.empty((count, k), np.uint8)
        loops.draft(
            *(self.readers, np.array(slots, np.int64), lengths),
            *(np.frombuffer(b"".join(tokens), np.uint32), np.frombuffer(b"".join(chances), "u1")),
            *(self._vocab_size, mixer.ALONE, drafts, confidences, outcomes, self._scratch),
        )
        ids, sure = drafts.tobytes(), confidences.tobytes()
        return [
            Drafted(ids[4 * at : 4 * (at + length)], sure[at : at + length], origin)
            for at, (length, origin) in zip(itertools.count(0, k), outcomes.tolist())
        ]

    def blend(self, slots: Ints, tails: Rows, ids: loops.Ids, probs: loops.Probs) -> None:
        """Mix a model's likeliest tokens after each tail with what the indices say, in place."""
        loops.blend(
            *(self.readers, slots, tails, self._vocab_size, mixer.WITH_MODEL),
            *(ids, probs, self._spare, self._scratch),
        )

    def _build(self, slot: int, tokens: NDArray[np.uint32], num_coming: int) -> None:
        reader = self.readers[slot]
        capacity = index.history_capacity(len(tokens) + num_coming)
        words = self._histories[slot] = np.zeros(_num_words(capacity), np.int64)
        tokens = tokens[-capacity:]
        reader[[ADDRESS, CAPACITY, HEAD]] = words.ctypes.data, capacity, 0
        loops.append(self.readers, np.array([slot]), np.array([len(tokens)]), tokens, self._scratch)


def _num_words(capacity: int) -> int:
    """Of the records and the buckets."""
    return capacity + index.num_buckets(capacity) * WAYS // 2
