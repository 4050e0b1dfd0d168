"""The drafter on the host: for `DraftClient`, the blocking step, replays and a model's passes."""

from __future__ import annotations

import itertools
import mmap
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.drafting import index, loops, mixer
from starsd_vllm.drafting.index import ENTRY_WORDS, LAST_SECOND, MAX_PLACES, Labels, Sweep
from starsd_vllm.drafting.loops import ANSWERS, CAPACITY, ENTERED, FIRST_SECOND, Ints, Rows
from starsd_vllm.protocol.chunks import Chunk
from starsd_vllm.protocol.scopes import Owner
from starsd_vllm.protocol.tokens import NO_TOKEN, TOKEN_BYTES

# Packed tokens, their confidences out of 255, and an origin such as `index.FROM_GUESS`.
Drafted = tuple[bytes, bytes, int]


def entries_of(chunks: Sequence[Chunk], labels: Labels, capacity: int) -> Rows:
    """What these chunks add to an index of answers, in either form."""
    seed = labels.seed
    second = labels.second
    rows = np.array(
        [(seed(c.owner), second(c.time), c.num_leading, len(c.tokens) >> 2) for c in chunks],
        np.int64,
    ).reshape(-1, 4)
    tokens = np.frombuffer(b"".join([chunk.tokens for chunk in chunks]), np.uint32)
    entries = np.empty((len(tokens) - rows[:, 2].sum(), ENTRY_WORDS), np.int64)
    scratch = np.empty(loops.SCRATCH_SHAPE, np.int64)
    loops.describe(rows, tokens, index.num_buckets(capacity), entries, scratch)
    return entries


class AnswerIndex:
    """The index of a scope's answers. New text overwrites the oldest."""

    room = 1 << 62  # as an `Index`

    def __init__(self, capacity: int, labels: Labels) -> None:
        self.labels = labels
        self.words = np.zeros(4, np.int64)
        self.clear(capacity)

    @property
    def capacity(self) -> int:
        return self.words.item(CAPACITY)

    def clear(self, capacity: int) -> None:
        # The system's own pages, which take no memory until they are used.
        memory = mmap.mmap(-1, 8 * (index.num_words(capacity) + capacity), flags=mmap.MAP_PRIVATE)
        words = np.frombuffer(memory, np.int64)
        self.words[:] = words.ctypes.data, capacity, 1, 1
        records, buckets, labels = np.split(words, [capacity, -capacity])
        self._text = records, labels
        self._buckets = buckets.view(np.int32)
        self._sweep = Sweep(self.labels)

    def add(self, chunks: Sequence[Chunk]) -> None:
        if not chunks:
            return
        if (entered := self.words.item(ENTERED)) > MAX_PLACES:
            shift = (entered // self.capacity - 1) * self.capacity
            np.maximum(self._buckets - shift, 0, out=self._buckets)
            self.words[ENTERED] -= shift
        loops.enter(self.words, entries_of(chunks, self.labels, self.capacity))

    def expire(self, horizon: float) -> None:
        """Erase the text of the requests that began before then."""
        for part in self._sweep.advance(horizon, self.capacity):
            records, labels = (each[: self.words[ENTERED]][part] for each in self._text)
            is_gone = (labels & LAST_SECOND < self._sweep.first_second) & (labels != 0)
            records[is_gone] = labels[is_gone] = 0
        self.words[FIRST_SECOND] = self._sweep.first_second


class Drafter:
    """It has a slot for each open history. A slot's drafts depend on nothing but what it reads."""

    def __init__(
        self,
        vocab_size: int,
        capacities: tuple[int, int] = (index.MIN_HISTORY_TOKENS, index.MAX_HISTORY_TOKENS),
    ) -> None:
        """`capacities` are the least and the most for a history: powers of two."""
        self.readers = np.zeros((0, loops.READER_WORDS), np.int64)
        self._vocab_size = vocab_size
        self._capacities = capacities
        # What the readers' addresses point to.
        self._histories: dict[int, Ints] = {}
        self._answers: dict[int, AnswerIndex] = {}
        self._free: list[int] = []
        self._scratch = np.zeros(loops.SCRATCH_SHAPE, np.int64)
        self._spare = np.zeros((1, loops.MAX_CANDIDATES), np.float32)

    def open(
        self, tokens: bytes, reads_history: bool, answers: AnswerIndex | None, owner: Owner
    ) -> int:
        """Return its slot."""
        if not self._free:
            count = len(self.readers)
            self.readers = np.pad(self.readers, ((0, count + 16), (0, 0)))
            self._free = list(range(len(self.readers) - 1, count - 1, -1))
        slot = self._free.pop()
        self.readers[slot, loops.READS_HISTORY] = reads_history
        if answers is not None:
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
        step = slots, counts, tokens, self._capacities[1], self._scratch
        while (row := loops.append(self.readers, *step)) >= 0:
            slot = slots.item(row)
            held = self._histories[slot][: self.readers[slot, ENTERED]] & NO_TOKEN
            self._build(slot, held.astype(np.uint32), counts.item(row))

    def draft(
        self, slots: Sequence[int], k: int, guesses: Sequence[tuple[bytes, bytes]] = ()
    ) -> list[Drafted]:
        """Each guess has the tokens and the confidences that a service expects to follow."""
        drafts, confidences, outcomes = self._draft(np.array(slots, np.int64), k, guesses)
        ids = drafts.tobytes()
        sure = confidences.tobytes()
        return [
            (ids[4 * at : 4 * (at + length)], sure[at : at + length], origin)
            for at, (length, origin) in zip(itertools.count(0, k), outcomes.tolist())
        ]

    def chances(self, slots: Ints, k: int) -> NDArray[np.float32]:
        """For each slot, the chance that its next draft has all k tokens right."""
        _, confidences, outcomes = self._draft(slots, k, ())
        return np.asarray((confidences / np.float32(255)).prod(1) * (outcomes[:, 0] == k))

    def blend(self, slots: Ints, tails: Rows, ids: loops.Ids, probs: loops.Probs) -> None:
        """Mix a model's likeliest tokens after each tail with what the indices say, in place."""
        assert len(tails) == index.LONG_MATCH, "the loop does not check its indices"
        loops.blend(
            self.readers,
            slots,
            tails,
            self._vocab_size,
            mixer.WITH_MODEL,
            ids,
            probs,
            self._spare,
            self._scratch,
        )

    def _draft(
        self, slots: Ints, k: int, guesses: Sequence[tuple[bytes, bytes]]
    ) -> tuple[NDArray[np.uint32], NDArray[np.uint8], Rows]:
        count = len(slots)
        tokens, chances = zip(*guesses, strict=True) if guesses else ((), ())
        lengths = np.array(list(map(len, chances)) or [0] * count, np.int64)
        drafts = np.empty((count, k), np.uint32)
        outcomes = np.empty((count, 2), np.int64)
        confidences = np.empty((count, k), np.uint8)
        guessed = np.frombuffer(b"".join(tokens), np.uint32), np.frombuffer(b"".join(chances), "u1")
        given = self.readers, slots, lengths, *guessed, self._vocab_size
        loops.draft(*given, mixer.ALONE, drafts, confidences, outcomes, self._scratch)
        return drafts, confidences, outcomes

    def _build(self, slot: int, tokens: NDArray[np.uint32], num_coming: int) -> None:
        capacity = index.history_capacity(len(tokens) + num_coming, *self._capacities)
        words = self._histories[slot] = np.zeros(index.num_history_words(capacity), np.int64)
        tokens = tokens[-capacity - index.LONG_MATCH :]
        self.readers[slot, : ENTERED + 1] = words.ctypes.data, capacity, 0
        step = np.array([slot]), np.array([len(tokens)]), tokens
        loops.append(self.readers, *step, 0, self._scratch)
