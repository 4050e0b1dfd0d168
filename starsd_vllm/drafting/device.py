"""Shares a device's memory out among histories' indices. All sizes are powers of two, in tokens.

The drafter's tensors on a device. Each call joins the device's stream, and nothing waits.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from starsd_vllm.drafting import index, kernels
from starsd_vllm.drafting.index import (
    LAST_SECOND,
    MAX_FILL,
    MAX_HISTORY_TOKENS,
    MIN_HISTORY_TOKENS,
    Labels,
    Sweep,
    history_capacity,
    power_of_two,
)
from starsd_vllm.drafting.launcher import Launcher
from starsd_vllm.drafting.prediction import FULL_RUN
from starsd_vllm.models.transfer import upload
from starsd_vllm.protocol.messages import MAX_DRAFT_LEN
from starsd_vllm.protocol.scopes import Owner

# At 18 bytes a token: for a home of each slot's own, and for the histories that outgrow theirs.
HOME_TOKENS = 8 << 20
SHARED_TOKENS = 16 << 20


class BuddyAllocator:
    def __init__(self, num_slots: int, max_model_len: int) -> None:
        self._most = min(max(power_of_two(max_model_len), MIN_HISTORY_TOKENS), MAX_HISTORY_TOKENS)
        self.home = min(max(HOME_TOKENS // power_of_two(num_slots), MIN_HISTORY_TOKENS), self._most)
        shared = min(SHARED_TOKENS, power_of_two(num_slots) * self._most) * (self.home < self._most)
        self.size = shared + num_slots * self.home
        self._shared = shared
        self._free: defaultdict[int, set[int]] = defaultdict(set, {shared: {0}})  # by size
        self._taken: dict[int, tuple[int, int]] = {}

    def of(self, slot: int) -> tuple[int, int]:
        """The start and the size of the room that this slot's history has."""
        return self._taken.get(slot, (self._shared + slot * self.home, self.home))

    def fit(self, slot: int, length: int) -> bool:
        """Move it to a room that suits this length, or the largest free one. Return if it moved."""
        wanted = history_capacity(length, self.home, self._most)
        largest = self._free_sizes()[-1]
        if (wanted := min(wanted, largest)) <= self.of(slot)[1]:
            return False
        size = next(size for size in self._free_sizes() if size >= wanted)
        start = min(self._free[size])
        self._free[size].remove(start)
        while size > wanted:
            size //= 2
            self._free[size].add(start + size)
        self.free(slot)
        self._taken[slot] = start, size
        return True

    def free(self, slot: int) -> None:
        if slot in self._taken:
            start, size = self._taken.pop(slot)
            while start ^ size in self._free[size]:
                self._free[size].remove(start ^ size)
                start = start & ~size
                size = 2 * size
            self._free[size].add(start)

    def _free_sizes(self) -> list[int]:
        return sorted([0, *(size for size, starts in self._free.items() if starts)])


# The tokens that a block enters at once.
BLOCK = 128
# In a step that brings a long history, each has this many blocks, or the batch has that many.
MIN_PARTS = 8
MAX_BLOCKS = 8192


@dataclass(frozen=True, slots=True)
class TokenTable:
    """The engine's own record of its requests."""

    tokens: Tensor  # [slots, max_model_len]
    lengths: Tensor  # [slots]

    def __post_init__(self) -> None:
        if not (self.tokens.dtype == self.lengths.dtype == torch.int32):
            raise TypeError("the engine's token table is not int32")


class OwnAnswer(NamedTuple):
    """One that the device remembers by itself. The places are in its history."""

    owner: Owner
    start: int
    end: int  # at the latest
    stop_ids: frozenset[int]


class DeviceDrafter:
    def __init__(
        self,
        drafts: Tensor,
        max_model_len: int,
        reads_history: bool,
        capacity: int,
        labels: Labels,
        feed: Tensor | None,
    ) -> None:
        """`capacity` is for answers, or 0. They come from the `feed`, or else are its own."""
        (num_slots, k) = drafts.shape
        device = drafts.device
        self.labels = labels
        self.capacity = capacity
        self.remembers = capacity > 0 and feed is None
        self.rooms = BuddyAllocator(num_slots, max_model_len)
        self._first_room = -(-(index.num_words(capacity) + capacity) // 16) * 16
        self._fixed: set[int] = set()  # the slots that stay at home
        self._predictions: dict[int, Tensor] = {}  # which the readers point to
        self._longest_new = 0  # of the histories that the next step enters whole

        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self.words = zeros(self._first_room + index.num_history_words(self.rooms.size))
        self._readers = zeros(num_slots, kernels.READER_WORDS.value)
        self._cursors = zeros(2, dtype=torch.int32) + 1
        self._turn = 0
        self._num_entered = 0  # of answers' tokens, at most. 0 if there are none.
        self.sweep = Sweep(labels)
        # For `kernels.draft`, and its constants.
        self.tensors = self.words, torch.tensor(kernels.constants(), device=device), self._readers
        self.constants = reads_history, capacity
        self._span = power_of_two(min(k, MAX_DRAFT_LEN) + 2) * self.remembers
        own = *self.tensors, self._cursors, zeros(num_slots, dtype=torch.int32)
        feed_len = len(feed) if feed is not None and capacity else 0
        self._enter = Launcher(kernels.enter_kernel, num_warps=4)
        self._remember = Launcher(kernels.remember_kernel, num_warps=1)
        self._enter_arguments = (
            feed if feed_len else self.words,
            *own,
            reads_history,
            capacity,
            feed_len,
            self._span,
            BLOCK,
        )
        self._remember_arguments = *own, capacity, self._span, max(2, power_of_two(num_slots))
        self._readers[:, kernels.ADDRESS.value] = self._first_room  # a slot that is never begun
        self._readers[:, kernels.CAPACITY.value] = self.rooms.home

    def begin(
        self,
        slot: int,
        num_tokens: int,
        reads: Owner | None,
        writes: OwnAnswer | None,
        is_fixed: bool,
        prediction: tuple[bytes, int] | None = None,
    ) -> None:
        """The drafts of one that `is_fixed` do not depend on how much room the others leave.

        A `prediction` has its tokens, and the length of the prompt that they follow.
        """
        self.end(slot)
        (self._fixed.add if is_fixed else self._fixed.discard)(slot)
        if not is_fixed:
            self.rooms.fit(slot, num_tokens)
        reader = np.zeros(kernels.READER_WORDS.value, np.int64)
        reader[: kernels.NUM_SEEDS.value] = self._empty_room(slot, num_tokens)
        if reads is not None and self.capacity:
            seeds = list(filter(None, self.labels.read_by(reads)))
            reader[kernels.NUM_SEEDS.value :][: 1 + len(seeds)] = len(seeds), *seeds
        stops = reader[kernels.MAX_STOP_IDS.value : kernels.PREDICTION.value]
        stops[:] = -1
        if writes and self.remembers and len(writes.stop_ids) <= len(stops):
            owner, start, end, stop_ids = writes
            # After a preemption, all but a first token has been remembered.
            remembered = num_tokens if num_tokens > start + 1 else start
            writer = self.labels.seed(owner), self.labels.second(self.labels.now)
            reader[kernels.WRITER.value : kernels.END.value + 1] = *writer, start, remembered, end
            stops[: len(stop_ids)] = list(stop_ids)
        if prediction:
            ids = np.frombuffer(prediction[0], np.int32).copy()
            text = self._predictions[slot] = upload(ids, self.words.device)
            fields = text.data_ptr(), len(text), prediction[1], FULL_RUN
            reader[kernels.PREDICTION.value : kernels.RUN.value + 1] = fields
        self._readers[slot] = upload(reader, self.words.device)

    def end(self, slot: int) -> None:
        if self._predictions.pop(slot, None) is not None:
            self._readers[slot, kernels.PREDICTION_LEN.value].zero_()
        self.rooms.free(slot)

    def grow(self, lengths: dict[int, int]) -> None:
        """Move the histories that are running out of room. `lengths` are by slot."""
        for slot, length in lengths.items():
            is_full = length > MAX_FILL * self.rooms.of(slot)[1] and slot not in self._fixed
            if is_full and self.rooms.fit(slot, length):
                room = np.array(self._empty_room(slot, length))
                self._readers[slot, : len(room)] = upload(room, self.words.device)

    def enter(
        self, histories: TokenTable, slots: Tensor, n: int, first_fed: int, num_fed: int
    ) -> None:
        """A step's first launch. The kernel after it must set each reader's ENTERED."""
        num_parts = 1
        tokens = histories.tokens
        if self._longest_new:
            num_parts = min(-(-self._longest_new // BLOCK), max(MIN_PARTS, MAX_BLOCKS // n))
            self._longest_new = 0
        self._enter(
            n * num_parts - -num_fed // BLOCK,
            (slots.dtype,),
            tokens,
            tokens.stride(0),
            histories.lengths,
            slots,
            n,
            num_parts,
            first_fed,
            num_fed,
            self._turn,
            *self._enter_arguments,
        )
        if num_fed:
            self._note_entered(num_fed)

    def remember(self, slots: Tensor, n: int) -> None:
        """A step's last launch, if it `remembers`."""
        self._remember(n, (slots.dtype,), slots, n, self._turn, *self._remember_arguments)
        self._note_entered(n * self._span)

    def expire(self, horizon: float) -> None:
        """Erase the text of the requests that began before then, as `AnswerIndex.expire` does."""
        for part in self.sweep.advance(horizon, self.capacity):
            if self._num_entered:
                first = index.num_words(self.capacity)
                labels = self.words[first : first + self.capacity][part]
                is_gone = labels & LAST_SECOND < self.sweep.first_second
                self.words[: self.capacity][part].masked_fill_(is_gone, 0)
                labels.masked_fill_(is_gone, 0)

    def clear(self) -> None:
        """Erase the answers. With none it does nothing, and so cannot spoil a graph's capture."""
        if self._num_entered:
            self.words[: self._first_room].zero_()
            self._cursors.fill_(1)
        self._num_entered = 0
        self.sweep = Sweep(self.labels)

    def _empty_room(self, slot: int, length: int) -> tuple[int, int, int]:
        """Return the first three words of its reader."""
        start, size = self.rooms.of(slot)
        address = self._first_room + index.num_history_words(start)
        self.words[address + size : address + index.num_history_words(size)].zero_()
        self._longest_new = max(self._longest_new, min(length, size))
        return address, size, 0

    def _note_entered(self, count: int) -> None:
        self._turn = 1 - self._turn
        self._num_entered = self._num_entered + count
        if self._num_entered > index.MAX_PLACES:
            cursor = self._cursors[self._turn]
            capacity = self.capacity
            shift = (cursor // capacity - 1).clamp(min=0) * capacity
            buckets = self.words[capacity : index.num_words(capacity)].view(torch.int32)
            buckets.sub_(shift).clamp_(min=0)
            cursor.sub_(shift)
            self._num_entered = 2 * capacity
