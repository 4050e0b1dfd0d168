"""The drafter on a GPU: it owns the indexes' tensors, and launches `kernels` on them.

Every call only queues work on the current stream, and none waits for the GPU. So the host never
reads the indexes, and does not know how long a history is unless it is told.

All indexes are in one tensor that is allocated at start-up: first the index of answers, and then
the histories', whose space a `BuddyAllocator` hands out.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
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

# The space for histories' indexes, which take 18 bytes a token. The first amount is divided evenly
# among the slots, and the second is for the histories that outgrow their slot's part.
RESERVED_TOKENS = 8 << 20
SHARED_TOKENS = 16 << 20
# The number of tokens that one program of `enter_kernel` enters at once.
BLOCK = 128
# In a step that brings a long history, each request gets several programs. It gets no more than
# the longest history needs, and no more than its share of MAX_PROGRAMS or else MIN_PARTS.
MIN_PARTS = 8
MAX_PROGRAMS = 8192
_ALIGNMENT_WORDS = 16


def vector_len(count: int) -> int:
    """The length of a Triton vector for this many items: a power of two, and at least 2."""
    return max(2, power_of_two(count))


class BuddyAllocator:
    """Hands out the space for histories' indexes, in blocks whose sizes are powers of two.

    Each slot has a *reserved* block of its own, so every request can always be indexed. A history
    that outgrows it gets a larger block from a shared pool, if one is free. Otherwise its ring
    overwrites its start. The pool comes first, and then the reserved blocks. All units are tokens.
    """

    def __init__(self, num_slots: int, max_model_len: int) -> None:
        longest = power_of_two(max_model_len)
        self._max_size = min(max(longest, MIN_HISTORY_TOKENS), MAX_HISTORY_TOKENS)
        share = RESERVED_TOKENS // power_of_two(num_slots)
        self.reserved_size = min(max(share, MIN_HISTORY_TOKENS), self._max_size)
        self._pool_size = 0
        if self.reserved_size < self._max_size:
            self._pool_size = min(SHARED_TOKENS, power_of_two(num_slots) * self._max_size)
        self.size = self._pool_size + num_slots * self.reserved_size
        self._free: defaultdict[int, set[int]] = defaultdict(set)  # the blocks' starts, by size
        self._free[self._pool_size].add(0)
        self._taken: dict[int, tuple[int, int]] = {}  # by slot: a start and a size in the pool

    def block_of(self, slot: int) -> tuple[int, int]:
        """The start and the size of the slot's present block."""
        reserved = self._pool_size + slot * self.reserved_size, self.reserved_size
        return self._taken.get(slot, reserved)

    def fit(self, slot: int, length: int) -> bool:
        """Give the slot a block that suits a history of this length, or else the largest free one.

        Return whether the slot has moved. It moves only to a block that is larger than its own.
        """
        free_sizes = [size for size, starts in self._free.items() if starts]
        suitable_size = history_capacity(length, self.reserved_size, self._max_size)
        wanted = min(suitable_size, max(free_sizes, default=0))
        _, present_size = self.block_of(slot)
        if wanted <= present_size:
            return False
        size = min(size for size in free_sizes if size >= wanted)
        start = min(self._free[size])
        self._free[size].remove(start)
        while size > wanted:
            size //= 2
            self._free[size].add(start + size)
        self.free(slot)
        self._taken[slot] = start, size
        return True

    def free(self, slot: int) -> None:
        """Return the slot to its reserved block, and its block from the pool to the pool."""
        if slot in self._taken:
            start, size = self._taken.pop(slot)
            while (buddy := start ^ size) in self._free[size]:
                self._free[size].remove(buddy)
                start = min(start, buddy)
                size = 2 * size
            self._free[size].add(start)


@dataclass(frozen=True, slots=True)
class TokenTable:
    """vLLM's own table of each request's history."""

    tokens: Tensor  # [slots, max_model_len]
    lengths: Tensor  # [slots]

    def __post_init__(self) -> None:
        if not (self.tokens.dtype == self.lengths.dtype == torch.int32):
            raise TypeError("the engine's token table is not int32")


class OwnAnswer(NamedTuple):
    """An answer that the GPU may remember by itself. `start` and `end` are history positions."""

    owner: Owner
    start: int
    end: int  # at the latest, since a stop token may end it sooner
    stop_ids: frozenset[int]


class DeviceDrafter:
    """Keeps the indexes on the GPU up to date. The mailbox's kernels draft from them.

    The index of answers gets its text in one of two ways. With a service, the courier sends it
    through the mailbox's feed. Without one, the drafter *remembers*: it copies the engine's own
    answers from their histories, on the GPU.
    """

    def __init__(
        self,
        drafts: Tensor,  # [slots, k]. Only its shape and its device are used.
        max_model_len: int,
        reads_history: bool,
        capacity: int,  # of the index of answers, in tokens, or 0 for none
        labels: Labels,
        feed: Tensor | None,  # [entries, ENTRY_WORDS]
    ) -> None:
        num_slots, k = drafts.shape
        device = drafts.device
        self.labels = labels
        self.reads_history = reads_history
        self.capacity = capacity
        self.remembers = capacity > 0 and feed is None
        self.sweep = Sweep(labels)
        self.allocator = BuddyAllocator(num_slots, max_model_len)
        self._fixed_slots: set[int] = set()  # which must stay in their reserved blocks
        self._predictions: dict[int, Tensor] = {}  # by slot, whose state has only their address
        self._longest_new = 0  # the longest history that the next step must enter from its start

        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        # The kernels know these three as `indexes`, `lookup` and `states`.
        answers_words = index.num_answers_words(capacity)
        self._histories_at = -(-answers_words // _ALIGNMENT_WORDS) * _ALIGNMENT_WORDS
        self.words = zeros(self._histories_at + index.num_history_words(self.allocator.size))
        self.lookup = torch.tensor(kernels.constants(), device=device)
        self.states = zeros(num_slots, kernels.STATE_WORDS.value)
        # A kernel may be given a slot that no request has begun, so each starts with a valid index.
        self.states[:, kernels.ADDRESS.value] = self._histories_at
        self.states[:, kernels.CAPACITY.value] = self.allocator.reserved_size

        # The next position in the index of answers is `_cursors[_parity]`. Positions start at 1.
        self._cursors = torch.ones(2, dtype=torch.int32, device=device)
        self._parity = 0
        # An upper bound on the tokens that the index of answers has counted. At 0, it is empty.
        self._num_entered = 0
        # A step commits up to k + 1 tokens, and an answer's first token may have waited for them.
        self._max_span = power_of_two(min(k, MAX_DRAFT_LEN) + 2) if self.remembers else 0
        spans = zeros(num_slots, dtype=torch.int32)

        # The kernels' last arguments, which are the same in every step.
        feed_len = len(feed) if feed is not None and capacity else 0
        tensors = self.words, self.lookup, self.states, self._cursors, spans
        self._enter = Launcher(kernels.enter_kernel, num_warps=4)
        self._enter_arguments = (
            feed if feed_len else self.words,  # Without a feed, any tensor will do.
            *tensors,
            reads_history,
            capacity,
            feed_len,
            self._max_span,
            BLOCK,
        )
        self._remember = Launcher(kernels.remember_kernel, num_warps=1)
        self._remember_arguments = *tensors, capacity, self._max_span, vector_len(num_slots)

    def begin(
        self,
        slot: int,
        num_tokens: int,
        *,
        reads_as: Owner | None,
        answer: OwnAnswer | None,
        has_fixed_block: bool,
        prediction: bytes | None,
        prompt_len: int,
    ) -> None:
        """Give the slot to a request whose history has `num_tokens`. The next step enters them.

        `reads_as` is the owner as whom the request reads answers, or None if it reads none.
        `answer` is None if its answer must not be stored. A request that `has_fixed_block` stays
        in its reserved block, so that its drafts do not depend on how much space the others leave.
        """
        self.end(slot)
        if has_fixed_block:
            self._fixed_slots.add(slot)
        else:
            self._fixed_slots.discard(slot)
            self.allocator.fit(slot, num_tokens)

        state = np.zeros(kernels.STATE_WORDS.value, np.int64)
        state[: kernels.ENTERED.value + 1] = self._new_index(slot, num_tokens)
        if reads_as is not None and self.capacity:
            keys = [key for key in self.labels.keys_read_by(reads_as) if key]
            state[kernels.NUM_READ_KEYS.value] = len(keys)
            state[kernels.READ_KEYS.value :][: len(keys)] = keys
        self._describe_answer(state, answer, num_tokens)
        if prediction:
            text = upload(np.frombuffer(prediction, np.int32).copy(), self.words.device)
            self._predictions[slot] = text
            state[kernels.PREDICTION.value] = text.data_ptr()
            state[kernels.PREDICTION_LEN.value] = len(text)
            state[kernels.NUM_FOLLOWED.value] = prompt_len
            state[kernels.RUN.value] = FULL_RUN
        self.states[slot] = upload(state, self.words.device)

    def end(self, slot: int) -> None:
        """Free the slot's prediction, and any block that it has from the shared pool."""
        if self._predictions.pop(slot, None) is not None:
            self.states[slot, kernels.PREDICTION_LEN.value].zero_()
        self.allocator.free(slot)

    def grow(self, lengths: dict[int, int]) -> None:
        """Move histories that have nearly filled their blocks to larger ones, given their lengths.

        `lengths` is by slot. The next step enters each moved history again from vLLM's table.
        """
        for slot, length in lengths.items():
            _, size = self.allocator.block_of(slot)
            must_move = length > MAX_FILL * size and slot not in self._fixed_slots
            if must_move and self.allocator.fit(slot, length):
                header = np.array(self._new_index(slot, length))
                self.states[slot, : len(header)] = upload(header, self.words.device)

    def enter(
        self, histories: TokenTable, slots: Tensor, num_reqs: int, first_fed: int, num_fed: int
    ) -> None:
        """Index the batch's new tokens, and `num_fed` entries of the feed from `first_fed` on.

        This is a step's first launch. The kernel after it must set ENTERED in each slot's state.
        """
        num_parts = 1
        if self._longest_new:
            num_blocks = -(-self._longest_new // BLOCK)
            num_parts = min(num_blocks, max(MIN_PARTS, MAX_PROGRAMS // num_reqs))
            self._longest_new = 0
        num_feed_programs = -(-num_fed // BLOCK)
        tokens = histories.tokens
        self._enter(
            num_reqs * num_parts + num_feed_programs,
            (slots.dtype,),
            tokens,
            tokens.stride(0),
            histories.lengths,
            slots,
            num_reqs,
            num_parts,
            first_fed,
            num_fed,
            self._parity,
            *self._enter_arguments,
        )
        if num_fed:
            self._note_entered(num_fed)

    def remember(self, slots: Tensor, num_reqs: int) -> None:
        """Add the batch's new tokens to the index of answers, after the step has drafted."""
        self._remember(
            num_reqs, (slots.dtype,), slots, num_reqs, self._parity, *self._remember_arguments
        )
        self._note_entered(num_reqs * self._max_span)

    def expire(self, horizon: float) -> None:
        """Expire the answers of requests that began before `horizon`, as `AnswerIndex` does."""
        for part in self.sweep.advance(horizon, self.capacity):
            if self._num_entered:
                labels_at = index.num_words(self.capacity)
                labels = self.words[labels_at : labels_at + self.capacity][part]
                is_expired = labels & LAST_SECOND < self.sweep.first_second
                self.words[: self.capacity][part].masked_fill_(is_expired, 0)
                labels.masked_fill_(is_expired, 0)

    def clear(self) -> None:
        """Erase the index of answers.

        If that is empty, nothing is launched. So the call cannot then spoil a CUDA graph's capture.
        """
        if self._num_entered:
            self.words[: self._histories_at].zero_()
            self._cursors.fill_(1)
        self._num_entered = 0
        self.sweep = Sweep(self.labels)

    def _new_index(self, slot: int, length: int) -> tuple[int, int, int]:
        """Start an empty index in the slot's block. Return its ADDRESS, CAPACITY and ENTERED."""
        start, size = self.allocator.block_of(slot)
        address = self._histories_at + index.num_history_words(start)
        # Only the buckets are cleared. No old record is read before it has been overwritten.
        self.words[address + size : address + index.num_history_words(size)].zero_()
        self._longest_new = max(self._longest_new, min(length, size))
        return address, size, 0

    def _describe_answer(
        self, state: NDArray[np.int64], answer: OwnAnswer | None, num_tokens: int
    ) -> None:
        """Fill the words of a new state that tell the kernels what to remember, if anything."""
        stop_ids = state[kernels.STOP_IDS.value :][: kernels.MAX_STOP_IDS.value]
        stop_ids[:] = -1
        if answer is None or not self.remembers or len(answer.stop_ids) > len(stop_ids):
            return
        stop_ids[: len(answer.stop_ids)] = list(answer.stop_ids)
        state[kernels.WRITE_KEY.value] = self.labels.owner_key(answer.owner)
        state[kernels.WRITE_SECOND.value] = self.labels.second(self.labels.now)
        state[kernels.ANSWER_START.value] = answer.start
        state[kernels.ANSWER_END.value] = answer.end
        # A preempted request returns with part of its answer. That part has been remembered,
        # unless it is a single token, which was still waiting for the second.
        is_remembered = num_tokens > answer.start + 1
        state[kernels.REMEMBERED.value] = num_tokens if is_remembered else answer.start

    def _note_entered(self, max_count: int) -> None:
        """Follow a launch that has added up to this many tokens to the index of answers."""
        self._parity = 1 - self._parity
        self._num_entered += max_count
        if self._num_entered > index.MAX_POSITIONS:
            # Subtracting whole laps leaves each position at the same record.
            cursor = self._cursors[self._parity]
            capacity = self.capacity
            shift = (cursor // capacity - 1).clamp(min=0) * capacity
            buckets = self.words[capacity : index.num_words(capacity)].view(torch.int32)
            buckets.sub_(shift).clamp_(min=0)
            cursor.sub_(shift)
            self._num_entered = 2 * capacity
