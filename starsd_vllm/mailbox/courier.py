"""The courier, which carries an engine's steps from the mailbox to the service, and replies back.

The courier is a client like the blocking step's, and uses the same `Stepper`. The difference is
that it chooses no drafts, and does not apply the wait rule. It posts that rule before a step, and
the device applies it. The courier reports the device's decisions to the service, ends a wait once
no more drafts are worth waiting for, and posts what comes back: tables of guesses (`Courier`), and
the scope's shared answers (`Feed`).

A courier may be replaced at any time. A new one finds the running requests in the mailbox, and
reads their histories from the start. The device posts again any that no longer fit their rings.
This module has no socket or clock of its own, so the simulator and the tests run it too. `__main__`
is the real process.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from starsd_vllm.client.pacing import NO_WAIT, WaitRule
from starsd_vllm.client.retention import Lease
from starsd_vllm.client.session import ORIGINS, Session
from starsd_vllm.client.stepper import Stepper
from starsd_vllm.drafting.host import entries_of
from starsd_vllm.drafting.index import ENTRY_BUCKETS, ENTRY_LABEL, LAST_SECOND, Labels
from starsd_vllm.mailbox.host import Description, Mailbox, PostedDrafts, PostedStep
from starsd_vllm.mailbox.layout import FED, FIELDS_MASK, NUM_STEPS, STAMP_SHIFT, TAKEN, Words, stamp
from starsd_vllm.protocol.chunks import Chunk
from starsd_vllm.protocol.tokens import TOKEN_BYTES

# A device posts its final drafts within microseconds of its release, or within milliseconds if a
# head runs first. Under Triton's interpreter, it can take a second.
FINAL_DRAFTS_TIMEOUT_S = 2.0
_POLL_S = 0.0001
# The device's counts of these are not passed on, because the stepper counts them for each replica.
_COUNTED_BY_STEPPER = {"drafts", "accepted_tokens"}
_NO_SECOND = LAST_SECOND + 1  # later than any label's


@dataclass(slots=True)
class _Request:
    session: Session
    # The history's length when the request took its slot. The session opens at the service once
    # that many tokens have arrived.
    opening_len: int


class Courier:
    """Follows the steps in a mailbox. It knows only the requests that may leave the engine."""

    def __init__(self, mailbox: Mailbox, stepper: Stepper, clock: Callable[[], float]) -> None:
        self.pool = stepper.pool
        self.is_behind = False  # whether it has yet to catch up with its scope's log
        self._mailbox = mailbox
        self._stepper = stepper
        self._clock = clock
        self._started_at = clock()
        self._requests: dict[int, _Request] = {}  # by slot
        self._slots: dict[Session, int] = {}
        self._generations = np.zeros_like(mailbox.generations())  # of `_requests`, or else 0
        self._last_number = mailbox.launched  # of the last step that it has handled
        self._batch_size = 1
        # The mailbox has running totals, and the stepper is told what they have grown by.
        self._num_local_requests = mailbox.num_local_requests
        self._counters = mailbox.counters()
        mailbox.forget_tokens()
        mailbox.forget_guesses()

    @property
    def is_idle(self) -> bool:
        return not self._requests

    @property
    def has_step(self) -> bool:
        """Whether the host has launched a step that the courier has not handled."""
        return self._last_number < self._mailbox.launched

    def turn(self) -> bool:
        """Do all that is due, without waiting for new steps. Return whether it handled a step."""
        mailbox = self._mailbox
        stepper = self._stepper
        launched = mailbox.launched
        first = max(self._last_number, launched - NUM_STEPS) + 1
        steps = [step for step in map(mailbox.read_step, range(first, launched + 1)) if step]
        for step in steps:
            self._follow_slots(next_step=step)
            self._handle(step, is_current=step is steps[-1])
        self._follow_slots()
        self._post_guesses()

        num_new_local = mailbox.num_local_requests - self._num_local_requests
        if num_new_local:
            self._num_local_requests += num_new_local
            stepper.note_local(num_new_local)
        has_model = any(replica.has_model for replica in stepper.pool.replicas)
        wait_rule = stepper.wait_rule(self._batch_size)
        mailbox.post_wait_rule(self._last_number + 1, wait_rule, has_model)
        self.is_behind = stepper.tend()
        return bool(steps)

    def close(self) -> None:
        self._stepper.release(self._slots)
        self._stepper.pool.close(self._clock)

    def _follow_slots(self, next_step: PostedStep | None = None) -> None:
        """Release the sessions of requests that have left their slots, and make the new ones'.

        The host is ahead of the device. So a request that has left stays as long as it is in
        `next_step`, which may have its last tokens.
        """
        generations = self._mailbox.generations()
        has_changed = generations != self._generations
        if not np.count_nonzero(has_changed):
            return
        if next_step:
            is_known = next_step.generations == self._generations[next_step.slots]
            has_changed[next_step.slots[is_known]] = False
        ended = []
        for slot in np.flatnonzero(has_changed).tolist():
            if request := self._requests.pop(slot, None):
                ended.append(request.session)
                del self._slots[request.session]
            generation = generations.item(slot)
            description = self._mailbox.description(slot, generation) if generation else None
            if description:
                self._generations[slot] = generation
                self._add_request(slot, description)
            else:  # The slot is free, or the next call reads its description again.
                self._generations[slot] = 0
        if ended:
            self._stepper.release(ended)

    def _add_request(self, slot: int, description: Description) -> None:
        admission = description.admission
        if admission.began_at < self._started_at:
            # This request began before the courier restarted and may have missed a `forget`, so its
            # answer is not stored.
            admission = admission.unwritten()
        session = Session(bytearray(), admission)
        session.has_prediction = description.has_prediction
        self._requests[slot] = _Request(session, opening_len=description.num_tokens)
        self._slots[session] = slot

    def _handle(self, step: PostedStep, is_current: bool) -> None:
        """Pass one step on to the stepper, and serve the device's wait if the step has one.

        A step is not current if the device has already posted a later one. Such a step's tokens
        are committed and counted, but it is too late to ask the service for its drafts.
        """
        stepper = self._stepper
        seen_at = self._clock()
        self._last_number = step.number
        self._batch_size = len(step.slots)
        rows = self._commit(step)
        _set_drafts(step.first_drafts, rows.items())

        awaited: dict[Session, int] = {}
        if step.limit_s:
            awaited = {session: row for session, row in rows.items() if not session.complete}
        # If the final drafts are there already, the device's deadline has passed.
        too_late = bool(awaited) and self._take_final_drafts(step, awaited, timeout_s=0)
        if is_current and step.k and rows:
            self._post_guesses()
            # The device has applied the wait rule, so the courier waits as long as the device may.
            wait_rule = NO_WAIT
            if awaited and not too_late:
                wait_rule = WaitRule(min_missing=1, limit_s=step.limit_s)
            groups = stepper.pool.assign(rows, seen_at)
            stepper.wait(groups, int(step.sampled.sum()), wait_rule)

        stalled_s = 0.0
        if step.limit_s:
            self._post_guesses()
            self._mailbox.release(step.number)
            stalled_s = step.limit_s if too_late else min(self._clock() - seen_at, step.limit_s)
        if step.limit_s or step.beside_head:
            # The report below must tell the service which drafts the target really verifies.
            redrafted = rows if step.beside_head else awaited
            timeout_s = FINAL_DRAFTS_TIMEOUT_S if is_current else 0.0
            self._take_final_drafts(step, redrafted, timeout_s)
        self._pass_on_counters()
        stepper.report(stalled_s, timed_out=0 < step.limit_s <= stalled_s)

    def _commit(self, step: PostedStep) -> dict[Session, int]:
        """Add the tokens that have arrived to their sessions, and open the sessions that are ready.

        Return the sessions that have their whole history and a draft, each with its row.
        """
        is_known = (step.generations == self._generations[step.slots]) & (step.generations > 0)
        slots = step.slots[is_known]
        lengths = step.lengths[is_known]
        requests = [self._requests[slot] for slot in slots.tolist()]
        starts = np.array([request.session.num_tokens for request in requests], np.int64)
        arrived = self._mailbox.take_tokens(slots, step.generations[is_known], starts, lengths)
        new_tokens = {}
        for request, tokens in zip(requests, arrived, strict=True):
            session = request.session
            if session.num_tokens >= request.opening_len:  # The session is open.
                new_tokens[session] = tokens
            else:
                session.history += tokens
                if session.num_tokens >= request.opening_len:
                    self._stepper.open(session)
        self._stepper.commit(new_tokens, step.k)

        stops = starts + [len(tokens) // TOKEN_BYTES for tokens in arrived]
        has_drafts = ((stops == lengths) & step.sampled[is_known]).tolist()
        rows = zip(requests, np.flatnonzero(is_known).tolist(), has_drafts, strict=True)
        return {request.session: row for request, row, has_draft in rows if has_draft}

    def _take_final_drafts(
        self, step: PostedStep, rows: dict[Session, int], timeout_s: float
    ) -> bool:
        """Give these sessions their final drafts. Return False if those do not arrive in time."""
        deadline = self._clock() + timeout_s
        wanted = list(rows.values())
        while (drafts := self._mailbox.read_final_drafts(step.number, wanted)) is None:
            if self._clock() >= deadline:
                return False
            self._stepper.pool.network.wait([], _POLL_S)
            self._post_guesses()
        _set_drafts(drafts, zip(rows, itertools.count()))
        if step.beside_head:
            # The device leaves out the tokens of a draft that the head drew at random.
            for session in rows:
                session.is_drawn = not session.draft
        return True

    def _post_guesses(self) -> None:
        """Take in the replicas' replies, and post their new guesses and the scope's lease."""
        for replica, sessions in self._stepper.take_guesses().items():
            slots = np.array([self._slots[session] for session in sessions])
            tables = [session.table for session in sessions]
            rules = self._stepper.rules(replica)
            self._mailbox.write_guesses(slots, self._generations[slots], tables, rules)
        if retention := self._stepper.pool.retention:
            self._mailbox.post_lease(retention.lease)

    def _pass_on_counters(self) -> None:
        before = self._counters
        self._counters = self._mailbox.counters()
        names = before.keys() - _COUNTED_BY_STEPPER
        self._stepper.count({name: self._counters[name] - before[name] for name in names})


def _set_drafts(posted: PostedDrafts, rows: Iterable[tuple[Session, int]]) -> None:
    """Give each session the draft in its row of `posted`."""
    drafts, complete, origins = posted
    for session, row in rows:
        session.draft = drafts[row]
        session.complete = complete[row]
        session.origin = ORIGINS[origins[row]]


class Feed:
    """The courier's end of the *feed*: the ring through which shared answers reach the GPU's index.

    The courier's log uses this as its `Index`. The courier hashes each token into an entry, writes
    that to the ring, and advances the control word FED. A step's first kernel enters what is new,
    and the device then advances TAKEN, which frees those rows.

    An index cannot erase text by name. So an erasure begins a new *epoch*, whose stamp is in FED.
    When the worker sees a new epoch, it empties the GPU's index, and the log feeds it again.
    """

    def __init__(
        self, arrays: Mapping[str, Words], capacity: int, labels: Labels, lease: Lease
    ) -> None:
        """`capacity` and `labels` must be those of the GPU's index."""
        self.capacity = capacity
        self._mailbox = Mailbox(arrays)
        self._control = arrays["control"]
        self._ring = arrays["feed"]
        self._labels = labels
        self._lease = lease
        self._oldest_second = _NO_SECOND  # of the entries in the ring
        # A new courier starts a new epoch, since the last one may have missed an erasure.
        self.clear(capacity)

    @property
    def free_space(self) -> int:
        """How many more entries fit without overwriting any that the device has yet to take."""
        fed = self._control.item(FED)
        taken = self._control.item(TAKEN)
        is_same_epoch = fed >> STAMP_SHIFT == taken >> STAMP_SHIFT
        num_waiting = fed - taken if is_same_epoch else fed & FIELDS_MASK
        return len(self._ring) - num_waiting

    def add(self, chunks: Sequence[Chunk]) -> None:
        entries = entries_of(chunks, self._labels, self.capacity)
        fed = self._control.item(FED)
        rows = ((fed & FIELDS_MASK) + np.arange(len(entries))) % len(self._ring)
        self._ring[rows] = entries
        self._control[FED] = fed + len(entries)
        seconds = entries[:, ENTRY_LABEL] & LAST_SECOND
        self._oldest_second = min(self._oldest_second, int(seconds.min()))

    def expire(self, horizon: float) -> None:
        """Erase expired text in the ring. The worker does so in the GPU's index, by the lease."""
        first_second = self._labels.first_allowed(horizon)
        if first_second > self._oldest_second:
            seconds = self._ring[:, ENTRY_LABEL] & LAST_SECOND
            is_expired = (seconds < first_second) & (seconds > 0)
            self._ring[is_expired, :ENTRY_BUCKETS] = 0  # the record and the label
            oldest = seconds.min(initial=_NO_SECOND, where=seconds >= first_second)
            self._oldest_second = int(oldest)

    def clear(self, capacity: int) -> None:
        """Begin a new epoch. `capacity` is ignored, since the GPU's index has a fixed size."""
        # Post the lease before the epoch, or the worker would apply an old lapse to the new epoch's
        # text. If the worker saw the two in the other order, that would cost only drafts.
        self._mailbox.post_lease(self._lease)
        fed = self._control.item(FED)
        if fed & FIELDS_MASK:
            self._ring[:] = 0
        next_epoch = stamp(fed >> STAMP_SHIFT)  # The stamp of a stamp is the next one.
        self._control[FED] = next_epoch << STAMP_SHIFT
        self._oldest_second = _NO_SECOND
