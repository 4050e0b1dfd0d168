"""A scope's answers on their way from the courier to the device's index.

The courier works out each token's entry, and puts it in a ring. A step's first kernel takes what
is there. An erasure begins a new *epoch*, for which the worker empties the index.

Carries an engine's steps from the mailbox to the service, and its guesses and text back.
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
from starsd_vllm.drafting.index import LAST_SECOND, Labels
from starsd_vllm.mailbox.host import Mailbox, Picks, PostedStep
from starsd_vllm.mailbox.layout import FED, FIELDS_MASK, NUM_STEPS, STAMP_SHIFT, TAKEN, Words, stamp
from starsd_vllm.protocol.chunks import Chunk
from starsd_vllm.protocol.tokens import TOKEN_BYTES


class Feed:
    """The courier's `Index`. It starts empty, since its predecessor may have missed an erasure."""

    def __init__(
        self, arrays: Mapping[str, Words], capacity: int, labels: Labels, lease: Lease
    ) -> None:
        self._mailbox = Mailbox(arrays)
        self._control = arrays["control"]
        self._ring = arrays["feed"]
        self.capacity = capacity
        self._labels = labels
        self._lease = lease
        self._oldest = LAST_SECOND + 1  # of the seconds in the ring
        self.clear(capacity)

    @property
    def room(self) -> int:
        fed = self._control.item(FED)
        taken = self._control.item(TAKEN)
        is_current = fed >> STAMP_SHIFT == taken >> STAMP_SHIFT
        return len(self._ring) - (fed - taken if is_current else fed & FIELDS_MASK)

    def add(self, chunks: Sequence[Chunk]) -> None:
        entries = entries_of(chunks, self._labels, self.capacity)
        fed = self._control.item(FED)
        self._ring[((fed & FIELDS_MASK) + np.arange(len(entries))) % len(self._ring)] = entries
        self._control[FED] = fed + len(entries)
        self._oldest = min(self._oldest, int((entries[:, 1] & LAST_SECOND).min()))

    def expire(self, horizon: float) -> None:
        """The worker does the same for the device, by the lease."""
        if (first := self._labels.first_allowed(horizon)) > self._oldest:
            seconds = self._ring[:, 1] & LAST_SECOND
            self._ring[(seconds < first) & (seconds > 0), :2] = 0
            self._oldest = int(seconds.min(initial=LAST_SECOND + 1, where=seconds >= first))

    def clear(self, capacity: int) -> None:
        self._mailbox.post_lease(self._lease)  # or an old lapse would hold for the new epoch
        if self._control.item(FED) & FIELDS_MASK:
            self._ring[:] = 0
        self._control[FED] = stamp(self._control.item(FED) >> STAMP_SHIFT) << STAMP_SHIFT
        self._oldest = LAST_SECOND + 1


# A device picks again within microseconds of its release, or milliseconds if a head runs first.
# Under Triton's interpreter, that can be a second.
SECOND_PICK_TIMEOUT_S = 2.0
_POLL_S = 0.0001
# The stepper counts these tallies itself, for each replica.
_OURS = {"drafts", "accepted_tokens"}


@dataclass(slots=True)
class _Request:
    session: Session
    num_tokens: int  # that it came with. The service hears of it once they have all arrived.


class Courier:
    """It knows only the requests that may leave the engine, and can be replaced at any time."""

    def __init__(self, mailbox: Mailbox, stepper: Stepper, clock: Callable[[], float]) -> None:
        self._mailbox = mailbox
        self._stepper = stepper
        self._clock = clock
        self.pool = stepper.pool
        self._requests: dict[int, _Request] = {}  # by slot
        self._slots: dict[Session, int] = {}
        self._generations = np.zeros_like(mailbox.generations())
        self._number = mailbox.launched  # of the last step handled
        self._batch_size = 1
        self.is_behind = False  # with its scope's log
        self._started_at = clock()
        self._num_kept = mailbox.num_kept
        self._tallies = mailbox.tallies()
        mailbox.forget_tokens()
        mailbox.forget_guesses()

    @property
    def is_idle(self) -> bool:
        return not self._requests

    @property
    def has_step(self) -> bool:
        """Whether one has been launched that it has not handled."""
        return self._number < self._mailbox.launched

    def turn(self) -> bool:
        """Do what there is to do. Return whether that included a step."""
        mailbox = self._mailbox
        stepper = self._stepper
        launched = self._mailbox.launched
        numbers = range(max(self._number, launched - NUM_STEPS) + 1, launched + 1)
        steps = [step for step in map(mailbox.read_step, numbers) if step]
        for step in steps:
            self._follow_slots(before=step)
            self._handle(step, is_current=step is steps[-1])
        self._follow_slots()
        self._pass_on_guesses()
        if num_kept := mailbox.num_kept - self._num_kept:
            self._num_kept += num_kept
            stepper.note_kept(num_kept)
        has_model = any(replica.has_model for replica in stepper.pool.replicas)
        mailbox.post_wait_rule(self._number + 1, stepper.wait_rule(self._batch_size), has_model)
        self.is_behind = stepper.tend()
        return bool(steps)

    def close(self) -> None:
        self._stepper.release(self._slots)
        self._stepper.pool.close(self._clock)

    def _follow_slots(self, before: PostedStep | None = None) -> None:
        """A request that has ended stays for a step that has its last tokens."""
        generations = self._mailbox.generations()
        ended = []
        has_changed = generations != self._generations
        if not np.count_nonzero(has_changed):
            return
        if before:
            has_changed[before.slots[before.generations == self._generations[before.slots]]] = False
        for slot in np.flatnonzero(has_changed).tolist():
            if request := self._requests.pop(slot, None):
                ended.append(request.session)
                del self._slots[request.session]
            generation = generations.item(slot)
            described = self._mailbox.description(slot, generation) if generation else None
            self._generations[slot] = generation if described else 0
            if described:
                admission, num_tokens, has_prediction = described
                # This request began before the courier restarted and may have missed a `forget`,
                # so its answer is not kept.
                if admission.began_at < self._started_at:
                    admission = admission.unwritten()
                session = Session(bytearray(), admission)
                session.has_prediction = has_prediction
                self._requests[slot] = _Request(session, num_tokens)
                self._slots[session] = slot
        if ended:
            self._stepper.release(ended)

    def _handle(self, step: PostedStep, is_current: bool) -> None:
        """A step that another has followed already is only committed."""
        stepper = self._stepper
        seen_at = self._clock()
        self._number = step.number
        self._batch_size = len(step.slots)
        rows = self._commit(step)
        _adopt(step.picks, rows.items())
        missing = {s: row for s, row in rows.items() if step.limit_s and not s.complete}
        too_late = bool(missing) and self._take_second_picks(step, missing, timeout_s=0)
        if is_current and step.k and rows:
            self._pass_on_guesses()
            # The device has applied the terms, so a wait here lasts as long as its own may.
            verdict = WaitRule(1, step.limit_s) if missing and not too_late else NO_WAIT
            groups = stepper.pool.assign(rows, seen_at)
            stepper.wait(groups, int(step.sampled.sum()), verdict)
        stalled_s = 0.0
        if step.limit_s:
            self._pass_on_guesses()
            self._mailbox.release(step.number)
            stalled_s = step.limit_s if too_late else min(self._clock() - seen_at, step.limit_s)
        if step.limit_s or step.beside_head:
            picked = rows if step.beside_head else missing
            self._take_second_picks(step, picked, SECOND_PICK_TIMEOUT_S * is_current)
        before = self._tallies
        self._tallies = self._mailbox.tallies()
        stepper.count({name: self._tallies[name] - before[name] for name in before.keys() - _OURS})
        stepper.report(stalled_s, timed_out=0 < step.limit_s <= stalled_s)

    def _commit(self, step: PostedStep) -> dict[Session, int]:
        """Return the sessions that have a whole history and a draft, each with its row."""
        ours = (step.generations == self._generations[step.slots]) & (step.generations > 0)
        slots = step.slots[ours]
        lengths = step.lengths[ours]
        requests = [self._requests[slot] for slot in slots.tolist()]
        starts = np.array([request.session.num_tokens for request in requests], np.int64)
        arrived = self._mailbox.take_tokens(slots, step.generations[ours], starts, lengths)
        new_tokens = {}
        for request, tokens in zip(requests, arrived, strict=True):
            session = request.session
            if session.num_tokens >= request.num_tokens:
                new_tokens[session] = tokens
            else:
                session.history += tokens
                if session.num_tokens >= request.num_tokens:
                    self._stepper.open(session)
        self._stepper.commit(new_tokens, step.k)
        stops = starts + [len(tokens) // TOKEN_BYTES for tokens in arrived]
        drafted = ((stops == lengths) & step.sampled[ours]).tolist()
        rows = zip(requests, np.flatnonzero(ours).tolist(), drafted, strict=True)
        return {request.session: row for request, row, has_draft in rows if has_draft}

    def _take_second_picks(
        self, step: PostedStep, rows: dict[Session, int], timeout_s: float
    ) -> bool:
        deadline = self._clock() + timeout_s
        wanted = list(rows.values())
        while (picks := self._mailbox.read_second_picks(step.number, wanted)) is None:
            if self._clock() >= deadline:
                return False
            self._stepper.pool.network.wait([], _POLL_S)
            self._pass_on_guesses()
        _adopt(picks, zip(rows, itertools.count()))
        if step.beside_head:
            for session in rows:
                session.is_drawn = not session.draft
        return True

    def _pass_on_guesses(self) -> None:
        for replica, sessions in self._stepper.take_guesses().items():
            slots = np.array([self._slots[session] for session in sessions])
            tables = [session.table for session in sessions]
            rules = self._stepper.rules(replica)
            self._mailbox.write_guesses(slots, self._generations[slots], tables, rules)
        if retention := self._stepper.pool.retention:
            self._mailbox.post_lease(retention.lease)


def _adopt(picks: Picks, rows: Iterable[tuple[Session, int]]) -> None:
    drafts, complete, origins = picks
    for session, row in rows:
        session.draft = drafts[row]
        session.complete = complete[row]
        session.origin = ORIGINS[origins[row]]
