"""The worker's side of a step. Each call launches kernels and returns: nothing here waits."""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from starsd_vllm.client import answers
from starsd_vllm.client.access import Access, Admission, joins_answers
from starsd_vllm.client.keeper import Keeper
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.client.retention import Ages, Lease
from starsd_vllm.client.suspension import Suspension
from starsd_vllm.mailbox.box import Mailbox
from starsd_vllm.mailbox.exchange_kernels import exchange_kernel, wait_kernel
from starsd_vllm.mailbox.floor_kernels import (
    ACCESS_SHIFT,
    MAX_STOP_IDS,
    SAMPLES,
    match_kernel,
    remember_kernel,
)
from starsd_vllm.mailbox.launcher import Launcher
from starsd_vllm.mailbox.layout import NUM_STEPS, STAMP_SHIFT, power_of_two, stamp
from starsd_vllm.mailbox.memory import SharedMemory
from starsd_vllm.models.transfer import upload
from starsd_vllm.protocol.generations import LEASE_S
from starsd_vllm.protocol.messages import MAX_DRAFT_LEN

# For the copies of all histories: 64k tokens of each at 1,024 requests. Older ones are not matched.
COPIES_BYTES = 128 << 20
SCAN_BLOCK, REMEMBER_BLOCK = 4096, 1024
_PORTABLE_AND_MAPPED = 3  # cudaHostRegister's flags


@dataclass(frozen=True, slots=True)
class Histories:
    """The engine's own record of its requests."""

    tokens: Tensor  # [slots, max_model_len]
    lengths: Tensor  # [slots]

    def __post_init__(self) -> None:
        if not (self.tokens.dtype == self.lengths.dtype == torch.int32):
            raise TypeError("the engine's token table is not int32")


class Posted(NamedTuple):
    """A step whose outcome is on its way to the courier, as the kernels that pick again need it."""

    n: int
    dtypes: tuple[torch.dtype, ...]
    step: tuple[Any, ...]
    records: Tensor
    may_wait: bool


class DeviceFloor:
    def __init__(
        self, options: ClientOptions, drafts: Tensor, max_model_len: int, capacity: int
    ) -> None:
        (num_slots, k), device = drafts.shape, drafts.device
        share = COPIES_BYTES // 2 // power_of_two(num_slots)
        self._window = min(share, power_of_two(max_model_len)) if options.ngram else 0
        self._match = Launcher(match_kernel, num_warps=8)
        self._remember = Launcher(remember_kernel, num_warps=8)
        self._capacity = capacity if options.scope else 0
        self._block = min(SCAN_BLOCK, max(self._window, 16))
        self.lanes = max(2, power_of_two(k))

        def zeros(size: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(max(size, 1), dtype=dtype, device=device)

        self._copies = zeros(num_slots * self._window, torch.int16)
        self._text, self._text_head = zeros(self._capacity), zeros(1)
        self._ages, self._seconds = Ages(), zeros(self._capacity)  # by token
        self._stream: torch.cuda.Stream | None = None  # that of the last answer
        self._index = zeros(self._capacity * len(answers.CONTEXT_LENGTHS))
        self._multipliers = torch.tensor(answers.MULTIPLIERS, device=device)
        self.matches, self.match_lens = zeros(num_slots * self.lanes), zeros(num_slots)

    def match(
        self, histories: Histories, slots: Tensor, num_sampled: Tensor, n: int, claims: Tensor
    ) -> None:
        tokens, lengths = histories.tokens, histories.lengths
        self._match(
            *(n, (slots.dtype, num_sampled.dtype)),
            *(tokens, tokens.stride(0), lengths, slots, num_sampled, claims),
            *(self._copies, self._text, self._index, self._multipliers),
            *(self.matches, self.match_lens, self._window, self._capacity, self.lanes, self._block),
        )

    def expire(self, horizon: float) -> None:
        """As `Answers.expire`. Any thread may call it."""
        if (oldest := self._ages.expire(horizon)) is not None:
            with torch.inference_mode(), torch.cuda.stream(self._stream):
                if oldest == math.inf:
                    self._text.fill_(-1)
                    self._index.zero_()
                else:
                    self._text.masked_fill_(self._seconds < int(oldest), -1)

    def remember(self, histories: Histories, slot: int, request: Admission) -> None:
        """The device cannot find a stop string, so a request that has any stays out."""
        max_len, stop_ids, stops, _ = request.ending
        joins = joins_answers(request.access, request.owner) and not stops
        if not (self._capacity and joins and len(stop_ids) <= MAX_STOP_IDS.value):
            return
        tokens, lengths, device = histories.tokens, histories.lengths, self._text.device
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        padded = np.array([*stop_ids, *[-1] * (MAX_STOP_IDS.value - len(stop_ids))], np.int32)
        second = self._ages.add(min(request.began_at, time.monotonic()))
        self._remember(
            *(1, (), tokens, tokens.stride(0), lengths, slot, request.prompt_len),
            *(max_len, upload(padded, device), second, self._seconds),
            *(self._text, self._text_head, self._index, self._multipliers),
            *(self._capacity, REMEMBER_BLOCK),
        )


class Device:
    def __init__(
        self,
        memory: SharedMemory,
        options: ClientOptions,
        drafts: Tensor,  # out: [slots, k], int64, in the batch's order
        confidences: Tensor,  # out: the same, float32
        vocab_size: int,
        max_model_len: int,
        capacity: int = answers.CAPACITY,
    ) -> None:
        layout, device = memory.layout, drafts.device
        self.mailbox = Mailbox(memory.arrays)
        self.drafts = drafts
        self._floor = DeviceFloor(options, drafts, max_model_len, capacity)
        self._generations = [0] * layout.num_slots
        self._claims = torch.zeros((layout.num_slots, 2), dtype=torch.int64, device=device)
        self._missing = torch.zeros(layout.num_slots, dtype=torch.int32, device=device)
        self._num_rows = max(2, power_of_two(layout.num_slots))
        self._number, self._stepped_at = 0, math.inf
        self._suspension, self._woke_at = Suspension(), -math.inf
        self.mailbox.post_lease(Lease())
        self._keeper = Keeper(self._expire if options.scope else None)
        self._exchange = Launcher(exchange_kernel, num_warps=1)
        self._wait = Launcher(wait_kernel, num_warps=1)

        shared = {name: torch.from_numpy(array) for name, array in memory.arrays.items()}
        self._control = shared["control"]
        self._records, self._verdicts = list(shared["records"]), list(shared["verdicts"][:, None])
        self._exchange_arguments = (
            *(self._control, shared["tokens"], shared["acks"], shared["guesses"], self._claims),
            *(self._floor.matches, self._floor.match_lens, self._missing, drafts, confidences),
            *(layout.k, self._floor.lanes, layout.ring_len, layout.guess_len, vocab_size),
        )
        self.pick_arguments = (
            *(self._control, shared["guesses"], self._claims),
            *(self._floor.matches, self._floor.match_lens, self._missing),
            *(layout.k, self._floor.lanes, layout.guess_len),
        )
        self._pinned = (
            _pin(torch.from_numpy(memory.words), device) if self._claims.is_cuda else None
        )

    def begin(self, slot: int, request: Admission, num_tokens: int) -> None:
        """Give a slot to a request, which has this many tokens."""
        self.mailbox.vacate(slot)
        self._generations[slot] += 1
        generation = stamp(self._generations[slot])
        # In the stream's order, since the device may still be running the slot's last request.
        flags = int(request.access) | SAMPLES.value * (request.temperature > 0)
        self._claims[slot].fill_(generation << STAMP_SHIFT | flags << ACCESS_SHIFT.value)
        if Access.SERVICE in request.access:
            self.mailbox.describe(slot, generation, request, num_tokens)

    def end(self, slot: int, request: Admission, histories: Histories) -> None:
        self.mailbox.vacate(slot)
        with self._keeper:
            if request.began_at >= self._expire():
                self._floor.remember(histories, slot, request)

    def propose(
        self, histories: Histories, slots: Tensor, num_sampled: Tensor, n: int, k: int
    ) -> None:
        """Fill the first n rows of `drafts`, each with at most k tokens."""
        _, dtypes, step, records, may_wait = self.post(histories, slots, num_sampled, n, k)
        if may_wait:
            verdict, stamped = self._verdicts[self._number % NUM_STEPS], stamp(self._number)
            self._wait(1, (), self._control, verdict, self._missing, stamped, n, self._num_rows)
            self._exchange(n, dtypes, *step, 1, records, *self._exchange_arguments)

    def post(
        self,
        histories: Histories,
        slots: Tensor,
        num_sampled: Tensor,
        n: int,
        k: int,
        beside_head: bool = False,
    ) -> Posted:
        """As `propose`, up to its wait."""
        with self._keeper:
            self._expire()
        # Guesses that a frozen engine finds may be from a scope that has been forgotten since.
        if (now := time.monotonic()) > self._stepped_at + LEASE_S:
            self.mailbox.forget_guesses()
        self._stepped_at = now
        number = self._number = self._number + 1
        k = min(k, MAX_DRAFT_LEN)
        may_wait = self.mailbox.announce(number, n, k, beside_head)
        if k:
            self._floor.match(histories, slots, num_sampled, n, self._claims)
        tokens, lengths = histories.tokens, histories.lengths
        step = (tokens, tokens.stride(0), lengths, slots, num_sampled, stamp(number), k)
        dtypes, records = (slots.dtype, num_sampled.dtype), self._records[number % NUM_STEPS]
        self._exchange(n, dtypes, *step, 0, records, *self._exchange_arguments)
        return Posted(n, dtypes, step, records, may_wait)

    def close(self) -> None:
        self._keeper.close()
        if (pinned := self._pinned) is not None:
            self._pinned = None
            torch.cuda.synchronize(self._claims.device)
            torch.cuda.cudart().cudaHostUnregister(pinned.data_ptr())

    def _expire(self) -> float:
        """Return the lease's horizon."""
        now = time.monotonic()
        if self._suspension.has_happened():
            self._woke_at = now
            self.mailbox.forget_guesses()
        self._floor.expire(horizon := max(self.mailbox.lease().advance(now), self._woke_at))
        return horizon


def _pin(words: Tensor, device: torch.device) -> Tensor:
    """Let kernels read and write this host memory in place."""
    cudart = torch.cuda.cudart()
    status = cudart.cudaHostRegister(words.data_ptr(), words.nbytes, _PORTABLE_AND_MAPPED)
    if int(status):
        with contextlib.suppress(RuntimeError):  # else the engine's next launch would report it
            torch.ones(1, device=device)
        raise OSError(f"cudaHostRegister: {cudart.cudaGetErrorString(status)}")
    return words
