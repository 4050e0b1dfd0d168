"""The host's side of a mailbox step: it launches the kernels, and never waits for them.

The package's docstring follows a step from start to end. Besides launching steps, this module makes
sure that the GPU stops drafting from shared answers that it is no longer allowed to hold. It does
that by itself, also when the courier hangs or the engine is idle:

- When the feed begins a new epoch, as after a `forget`, the whole index of answers is erased.
- Answers expire by the scope's `Lease`: when they are too old, or when no replica has been heard
  for so long that a `forget` may have been missed.
- After the process was frozen or the machine suspended, the posted guesses are dropped.
"""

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
from starsd_vllm.drafting.device import DeviceDrafter, OwnAnswer, TokenTable, vector_len
from starsd_vllm.drafting.index import Labels
from starsd_vllm.drafting.launcher import Launcher
from starsd_vllm.mailbox.exchange_kernels import FLAGS_SHIFT, NOTE_WORDS, SAMPLES, exchange_kernel
from starsd_vllm.mailbox.host import Mailbox, PostedStep
from starsd_vllm.mailbox.layout import FIELDS_MASK, NUM_STEPS, STAMP_SHIFT, SharedMemory, stamp
from starsd_vllm.protocol.counters import Counters
from starsd_vllm.protocol.cutoffs import LEASE_S
from starsd_vllm.protocol.messages import MAX_DRAFT_LEN

# A step checks the lease if this much time has passed since the last check.
LEASE_INTERVAL_S = 0.25
# Once in this many steps, histories that have outgrown their indexes move to larger ones.
GROWTH_STEPS = 64
_PORTABLE_AND_MAPPED = 3  # cudaHostRegister's flags
# The values of `exchange_kernel`'s `is_second_launch`.
_FIRST_LAUNCH, _SECOND_LAUNCH = range(2)


class Device:
    """The worker's handle on the GPU's part of the mailbox step."""

    def __init__(
        self,
        memory: SharedMemory,
        options: ClientOptions,
        drafts: Tensor,  # out: [slots, k], int64, in the batch's order
        confidences: Tensor,  # out: [slots, k], float32, in the batch's order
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
        capacity = options.memory_tokens if options.scope else 0
        self.drafter = DeviceDrafter(
            drafts,
            max_model_len,
            reads_history=options.ngram,
            capacity=capacity,
            labels=Labels(time.monotonic()),
            feed=shared["feed"] if has_courier else None,
        )
        self._has_courier = has_courier
        self._stats = None if has_courier else StatsLog()  # A courier would write this log.
        self._generations = [0] * layout.num_slots
        self._step_number = 0
        self._stream = self._current_stream()

        # The feed of shared answers.
        self._has_feed = has_courier and capacity > 0
        self._feed_len = layout.feed_len
        self._taken = 0  # the value of the control word TAKEN, once the queued kernels have run
        self._needs_answers = False  # Nothing is taken from the feed until a request may read it.

        # The lease, and what shows that time has passed unseen.
        self.mailbox.post_lease(Lease())
        self._wall_clock = WallClock()
        self._checked_at_wall = -math.inf  # when a step last checked, by the wall clock
        self._checked_at = math.inf  # the same, by the monotonic clock
        self._woke_at = -math.inf  # when the machine last woke from a suspension
        self._idle_poller = IdlePoller(self._tend if self._has_feed else None)

        # `exchange_kernel` describes these tensors. The kernels beside a head use them too.
        self.num_lanes = vector_len(layout.k)
        self.claims = torch.zeros(layout.num_slots, dtype=torch.int64, device=device)
        self.notes = self.claims.new_zeros((layout.num_slots, NOTE_WORDS.value), dtype=torch.int32)
        self.guesses = self.notes.new_zeros((layout.num_slots, self.num_lanes))
        self.head_choices = torch.zeros_like(self.guesses)
        counters = torch.zeros_like(shared["counters"], device=device)
        wait_snapshot = torch.zeros(2, dtype=torch.int64, device=device)

        # The kernel's last arguments are made only once, for each of the mailbox's NUM_STEPS rows.
        self._records = list(shared["records"])
        self._exchange = Launcher(exchange_kernel, num_warps=1)
        self._exchange_arguments = [
            (
                shared["tokens"],
                shared["acks"],
                wait_decision,
                shared["control"],
                shared["guesses"],
                shared["counters"],
                counters,
                self.head_choices,
                self.claims,
                self.notes,
                self.guesses,
                self.drafter.words,
                self.drafter.lookup,
                self.drafter.states,
                wait_snapshot,
                drafts,
                confidences,
                layout.k,
                self.num_lanes,
                layout.guess_len,
                self.drafter.reads_history,
                self.drafter.capacity,
                vocab_size,
                layout.ring_len,
                vector_len(layout.num_slots),
            )
            for wait_decision in shared["wait_decisions"]
        ]
        self._pinned = _pin(torch.from_numpy(memory.words), device) if drafts.is_cuda else None

    def begin(self, slot: int, request: Admission, num_tokens: int) -> None:
        """Give a slot to a request whose history has `num_tokens`."""
        self.mailbox.vacate(slot)
        self._generations[slot] += 1
        generation = stamp(self._generations[slot])
        access = request.access
        samples = request.temperature > 0
        flags = int(access) | (SAMPLES.value if samples else 0)
        # The claim is written in the stream's order, and not through the mailbox, because the
        # device may still be running a step of the slot's last request.
        self.claims[slot].fill_(generation << STAMP_SHIFT | flags << FLAGS_SHIFT.value)

        reads_answers = Access.READS_ANSWERS in access
        ending = request.ending
        answer = None
        if Access.WRITES in access and not ending.stops:  # The device cannot find stop strings.
            answer = OwnAnswer(
                request.owner,
                start=request.prompt_len,
                end=ending.max_len,
                stop_ids=ending.stop_ids,
            )
        # Under vLLM's own verifier a seeded request's output depends on its drafts, so no other
        # request may influence those. Such a request is admitted with no access.
        may_be_seeded = samples and not access
        self.drafter.begin(
            slot,
            num_tokens,
            reads_as=request.owner if reads_answers else None,
            answer=answer,
            has_fixed_block=may_be_seeded,
            prediction=request.prediction,
            prompt_len=request.prompt_len,
        )

        if request.prediction is not None:
            self.mailbox.note_prediction(is_refused=not request.prediction)
        if reads_answers and self._has_feed:
            self._stream = self._current_stream()
            self._needs_answers = True
        if Access.SERVICE in access and self._has_courier:
            self.mailbox.describe(slot, generation, request, num_tokens)

    def end(self, slot: int) -> None:
        """Take the slot from its request."""
        self.mailbox.vacate(slot)
        self._generations[slot] += 1
        self.drafter.end(slot)

    def newest_step(self) -> tuple[int, Tensor]:
        """The newest step's stamp, and its records in the mailbox."""
        return stamp(self._step_number), self._records[self._step_number % NUM_STEPS]

    def propose(
        self,
        histories: TokenTable,
        slots: Tensor,  # [requests]
        num_sampled: Tensor,  # [requests]: the tokens that the target has just added
        num_reqs: int,
        k: int,
        beside_head: bool = False,
    ) -> None:
        """Launch a step, which fills the first `num_reqs` rows of `drafts` with up to k tokens.

        Beside a head, the step drafts nothing yet, and only finds the guesses.
        """
        drafter = self.drafter
        mailbox = self.mailbox
        self._step_number += 1
        number = self._step_number
        if number % GROWTH_STEPS == 0:
            self._grow_indexes()
        k = min(k, MAX_DRAFT_LEN)
        index = number % NUM_STEPS
        tokens = histories.tokens
        dtypes = slots.dtype, num_sampled.dtype
        fixed_arguments = self._exchange_arguments[index]
        with self._idle_poller:  # which keeps `_tend` from running meanwhile
            # The wall clock also runs while the machine is suspended, and it can be set back.
            if not self._checked_at_wall <= time.time() < self._checked_at_wall + LEASE_INTERVAL_S:
                self._check_time()
            first_fed, num_fed = self._take_feed()
            drafter.enter(histories, slots, num_reqs, first_fed, num_fed)
            has_model = mailbox.has_model
            may_wait = mailbox.announce(number, num_reqs, k, beside_head, has_model)
            step_arguments = (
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
                self._taken,
            )
            self._exchange(num_reqs, dtypes, *step_arguments, _FIRST_LAUNCH, *fixed_arguments)
        if drafter.remembers:
            drafter.remember(slots, num_reqs)
        if may_wait:
            self._exchange(num_reqs, dtypes, *step_arguments, _SECOND_LAUNCH, *fixed_arguments)

    def reset(self) -> None:
        """Erase the answers that the start-up check has entered."""
        with self._idle_poller:
            self._needs_answers = False
            self.drafter.clear()

    def close(self) -> None:
        self._idle_poller.close()
        pinned = self._pinned
        if pinned is not None:
            self._pinned = None
            torch.cuda.synchronize(self.drafts.device)  # Queued kernels still use the memory.
            torch.cuda.cudart().cudaHostUnregister(pinned.data_ptr())

    def _grow_indexes(self) -> None:
        """Move long histories to larger indexes.

        The host knows no history's length, but the device has posted those of a recent step.
        """
        step = self._last_posted_step()
        if step is None:
            return
        is_long = step.lengths > self.drafter.allocator.reserved_size // 2
        long_requests = zip(
            step.slots[is_long].tolist(),
            step.generations[is_long].tolist(),
            step.lengths[is_long].tolist(),
            strict=True,
        )
        lengths = {
            slot: length
            for slot, generation, length in long_requests
            if generation == stamp(self._generations[slot])
        }
        self.drafter.grow(lengths)

    def _last_posted_step(self) -> PostedStep | None:
        for number in range(self._step_number - 1, self._step_number - NUM_STEPS, -1):
            if step := self.mailbox.read_step(number):
                return step
        return None

    def _take_feed(self) -> tuple[int, int]:
        """Claim the feed's entries for this step. Return the first one's row, and their number."""
        if not self._needs_answers:
            return 0, 0
        count = min(self._follow_epoch() - self._taken, STEP_TOKENS)
        first = (self._taken & FIELDS_MASK) % self._feed_len
        self._taken += count
        return first, count

    def _follow_epoch(self) -> int:
        """Erase the index of answers if the feed has a new epoch. Return the control word FED."""
        fed = self.mailbox.fed
        if fed >> STAMP_SHIFT != self._taken >> STAMP_SHIFT:
            self._taken = fed & ~FIELDS_MASK
            self._woke_at = -math.inf
            self.drafter.clear()
            self._follow_lease()
        return fed

    def _follow_lease(self) -> None:
        """Expire the answers that the lease no longer covers.

        The lease cannot tell how long a suspension was. So after one, all earlier answers expire,
        and the guesses are dropped.
        """
        now = time.monotonic()
        if self._wall_clock.has_jumped():
            self._woke_at = now
            self.mailbox.forget_guesses()
        if self._has_feed:
            self.drafter.expire(max(self.mailbox.lease().horizon(now), self._woke_at))

    def _check_time(self) -> None:
        """Do the part of a step that is due only once in LEASE_INTERVAL_S."""
        now = time.monotonic()
        if now > self._checked_at + LEASE_S:
            # After so long a freeze, the guesses may have text whose scope has been forgotten.
            self.mailbox.forget_guesses()
        self._checked_at = now
        self._checked_at_wall = time.time()
        self._follow_lease()
        if self._stats:
            self._stats.note(Counters(**self.mailbox.counters()), None, time.monotonic())

    def _tend(self) -> None:
        """Carry out erasures while the engine is idle. This runs on the `IdlePoller`'s thread."""
        with torch.inference_mode():
            if self._stream is not None:
                # A new thread is on GPU 0. A context manager would go back there as it ends, and
                # so make a CUDA context on another rank's GPU.
                torch.cuda.set_device(self._stream.device)
                torch.cuda.set_stream(self._stream)
            self._follow_epoch()
            self._follow_lease()

    def _current_stream(self) -> torch.cuda.Stream | None:
        return torch.cuda.current_stream(self.drafts.device) if self.drafts.is_cuda else None


def _pin(words: Tensor, device: torch.device) -> Tensor:
    """Let kernels read and write this host memory in place."""
    cudart = torch.cuda.cudart()
    status = cudart.cudaHostRegister(words.data_ptr(), words.nbytes, _PORTABLE_AND_MAPPED)
    if int(status):
        # Consume CUDA's pending error, or the engine's next launch would report it.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=device)
        raise OSError(f"cudaHostRegister: {cudart.cudaGetErrorString(status)}")
    return words
