"""The worker's side of a step. Each call launches kernels and returns: nothing here waits."""

from __future__ import annotations

import contextlib
import math
import time

import torch
from torch import Tensor

from starsd_vllm.client.counters import StatsLog
from starsd_vllm.client.draft_client import IdlePoller
from starsd_vllm.client.local_log import STEP_TOKENS
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.client.retention import Lease, WallClock
from starsd_vllm.client.session import Access, Admission
from starsd_vllm.drafting.device import DeviceDrafter, OwnAnswer, TokenTable
from starsd_vllm.drafting.index import Labels, power_of_two
from starsd_vllm.drafting.launcher import Launcher
from starsd_vllm.mailbox.exchange_kernels import ACCESS_SHIFT, NOTE_WORDS, SAMPLES, exchange_kernel
from starsd_vllm.mailbox.host import Mailbox
from starsd_vllm.mailbox.layout import FIELDS_MASK, NUM_STEPS, STAMP_SHIFT, SharedMemory, stamp
from starsd_vllm.protocol.counters import Counters
from starsd_vllm.protocol.cutoffs import LEASE_S
from starsd_vllm.protocol.messages import MAX_DRAFT_LEN

# The lease is looked at this often, and the histories' lengths after this many steps.
LEASE_INTERVAL_S = 0.25
GROWTH_STEPS = 64
_PORTABLE_AND_MAPPED = 3  # cudaHostRegister's flags


class Device:
    def __init__(
        self,
        memory: SharedMemory,
        options: ClientOptions,
        drafts: Tensor,  # out: [slots, k], int64, in the batch's order
        confidences: Tensor,  # out: the same, float32
        vocab_size: int,
        max_model_len: int,
        has_courier: bool = True,
    ) -> None:
        layout = memory.layout
        device = drafts.device
        shared = {name: torch.from_numpy(array) for name, array in memory.arrays.items()}
        self.mailbox = Mailbox(memory.arrays)
        self.drafts = drafts
        self.confidences = confidences
        capacity = options.memory_tokens * bool(options.scope)
        labels = Labels(time.monotonic())
        feed = shared["feed"] if has_courier else None
        self.drafter = drafter = DeviceDrafter(
            drafts, max_model_len, options.ngram, capacity, labels, feed
        )
        self._has_courier = has_courier
        self._feed_len = layout.feed_len
        self._generations = [0] * layout.num_slots
        self.claims = torch.zeros(layout.num_slots, dtype=torch.int64, device=device)
        self._number = 0
        self._checked_at = -math.inf
        self._stepped_at = math.inf
        self._wall_clock = WallClock()
        self._woke_at = -math.inf
        # How far the feed has been taken, in FED's form. Nothing is taken until a request reads it.
        self._taken = 0
        self._has_reader = False
        self._stream = self._current_stream()
        self.mailbox.post_lease(Lease())
        self._is_fed = has_courier and capacity > 0
        self._idle_poller = IdlePoller(self._tend if self._is_fed else None)
        self._exchange = Launcher(exchange_kernel, num_warps=1)

        lanes = max(2, power_of_two(layout.k))
        # For the kernels that follow beside a head, too.
        self.notes, self.offers = (
            torch.zeros((layout.num_slots, width), dtype=torch.int32, device=device)
            for width in (NOTE_WORDS.value, lanes)
        )
        self.head_choices = torch.zeros_like(self.offers)
        self._tallies = shared["tallies"], torch.zeros_like(shared["tallies"], device=device)
        self._stats = None if has_courier else StatsLog()
        wait_rule = torch.zeros(2, dtype=torch.int64, device=device)
        self._records = list(shared["records"])
        self._exchange_arguments = [
            (
                shared["tokens"],
                shared["acks"],
                verdict,
                shared["control"],
                shared["guesses"],
                *self._tallies,
                self.head_choices,
                self.claims,
                self.notes,
                self.offers,
                *drafter.tensors,
                wait_rule,
                drafts,
                confidences,
                layout.k,
                lanes,
                layout.guess_len,
                *drafter.constants,
                vocab_size,
                layout.ring_len,
                max(2, power_of_two(layout.num_slots)),
            )
            for verdict in shared["verdicts"]
        ]
        self._pinned = _pin(torch.from_numpy(memory.words), device) if self.claims.is_cuda else None

    def begin(self, slot: int, request: Admission, num_tokens: int) -> None:
        """Give a slot to a request, which has this many tokens."""
        self.mailbox.vacate(slot)
        self._generations[slot] += 1
        generation = stamp(self._generations[slot])
        access = request.access
        # In the stream's order, since the device may still be running the slot's last request.
        flags = int(access) | SAMPLES.value * (request.temperature > 0)
        self.claims[slot].fill_(generation << STAMP_SHIFT | flags << ACCESS_SHIFT.value)
        reads = request.owner if Access.READS_ANSWERS in access else None
        max_len, stop_ids, stops, _ = request.ending
        writes = None
        if Access.WRITES in access and not stops:  # which the device cannot find
            writes = OwnAnswer(request.owner, request.prompt_len, max_len, stop_ids)
        may_be_seeded = request.temperature > 0 and not access
        prediction = request.prediction
        expected = (prediction, request.prompt_len) if prediction else None
        self.drafter.begin(slot, num_tokens, reads, writes, may_be_seeded, expected)
        if prediction is not None:
            self.mailbox.note_prediction(is_refused=not prediction)
        if reads is not None and self._is_fed:
            self._stream = self._current_stream()
            self._has_reader = True
        if Access.SERVICE in access and self._has_courier:
            self.mailbox.describe(slot, generation, request, num_tokens)

    def end(self, slot: int) -> None:
        self.mailbox.vacate(slot)
        self._generations[slot] += 1
        self.drafter.end(slot)

    @property
    def record(self) -> tuple[int, Tensor]:
        """The newest step's stamp, and its part of the mailbox."""
        return stamp(self._number), self._records[self._number % NUM_STEPS]

    def propose(
        self,
        histories: TokenTable,
        slots: Tensor,
        num_sampled: Tensor,
        n: int,
        k: int,
        beside_head: bool = False,
    ) -> None:
        """Fill the first n rows of `drafts` with up to k tokens, unless a head comes next."""
        drafter = self.drafter
        mailbox = self.mailbox
        tokens = histories.tokens
        number = self._number = self._number + 1
        if not number % GROWTH_STEPS:
            self._grow()
        k = min(k, MAX_DRAFT_LEN)
        index = number % NUM_STEPS
        with self._idle_poller:
            if not self._checked_at <= time.time() < self._checked_at + LEASE_INTERVAL_S:
                self._check_guesses()
                self._follow_lease()
                if self._stats:
                    self._stats.note(Counters(**mailbox.tallies()), None, time.monotonic())
            drafter.enter(histories, slots, n, *self._take_feed())
            has_model = mailbox.has_model
            may_wait = mailbox.announce(number, n, k, beside_head, has_model)
            step = (
                tokens,
                tokens.stride(0),
                histories.lengths,
                slots,
                num_sampled,
                stamp(number),
                k,
                has_model,
                drafter.sweep.first_second,
                self._records[index],
                int(beside_head),
            )
            dtypes = slots.dtype, num_sampled.dtype
            self._exchange(n, dtypes, *step, self._taken, 0, *self._exchange_arguments[index])
        if drafter.remembers:
            drafter.remember(slots, n)
        if may_wait:
            self._exchange(n, dtypes, *step, 0, 1, *self._exchange_arguments[index])

    def reset(self) -> None:
        """Erase what the start-up check has entered."""
        with self._idle_poller:
            self._has_reader = False
            self.drafter.clear()

    def close(self) -> None:
        self._idle_poller.close()
        if (pinned := self._pinned) is not None:
            self._pinned = None
            torch.cuda.synchronize(self.claims.device)
            torch.cuda.cudart().cudaHostUnregister(pinned.data_ptr())

    def _take_feed(self) -> tuple[int, int]:
        """Where this step's entries begin in the feed, and how many it takes."""
        if not self._has_reader:
            return 0, 0
        count = min(self._follow_epoch() - self._taken, STEP_TOKENS)
        first = (self._taken & FIELDS_MASK) % self._feed_len
        self._taken = self._taken + count
        return first, count

    def _follow_epoch(self) -> int:
        """Return the control word FED."""
        fed = self.mailbox.fed
        if (fed ^ self._taken) >> STAMP_SHIFT:
            self._taken = fed & ~FIELDS_MASK
            self._woke_at = -math.inf
            self.drafter.clear()
            self._follow_lease()
        return fed

    def _follow_lease(self) -> None:
        now = time.monotonic()
        if self._wall_clock.has_jumped():
            self._woke_at = now
            self.mailbox.forget_guesses()
        if self._is_fed:
            self.drafter.expire(max(self.mailbox.lease().horizon(now), self._woke_at))

    def _check_guesses(self) -> None:
        """Drop the guesses after a long freeze, since their scope may have been forgotten."""
        if (now := time.monotonic()) > self._stepped_at + LEASE_S:
            self.mailbox.forget_guesses()
        self._stepped_at = now
        self._checked_at = time.time()

    def _tend(self) -> None:
        """Carry out erasures while the engine is idle. This runs on the keeper's thread."""
        with torch.inference_mode():
            if self._stream is not None:
                # A new thread is on GPU 0. A context manager would go back there as it ends, and
                # so make a CUDA context on another rank's GPU.
                torch.cuda.set_device(self._stream.device)
                torch.cuda.set_stream(self._stream)
            self._follow_epoch()
            self._follow_lease()

    def _current_stream(self) -> torch.cuda.Stream | None:
        return torch.cuda.current_stream(self.claims.device) if self.claims.is_cuda else None

    def _grow(self) -> None:
        """The host knows no lengths, but the device has posted those of a recent step."""
        recent = map(self.mailbox.read_step, range(self._number - 1, self._number - NUM_STEPS, -1))
        if step := next(filter(None, recent), None):
            is_long = step.lengths > self.drafter.rooms.home // 2
            columns = step.slots, step.generations, step.lengths
            found = zip(*(each[is_long].tolist() for each in columns), strict=True)
            self.drafter.grow(
                {
                    slot: length
                    for slot, generation, length in found
                    if generation == stamp(self._generations[slot])
                }
            )


def _pin(words: Tensor, device: torch.device) -> Tensor:
    """Let kernels read and write this host memory in place."""
    cudart = torch.cuda.cudart()
    status = cudart.cudaHostRegister(words.data_ptr(), words.nbytes, _PORTABLE_AND_MAPPED)
    if int(status):
        with contextlib.suppress(RuntimeError):  # else the engine's next launch would report it
            torch.ones(1, device=device)
        raise OSError(f"cudaHostRegister: {cudart.cudaGetErrorString(status)}")
    return words
