"""The worker's one record of each request, and the table that owns those records.

vLLM 0.34 and later tell a speculator only that a request was added to a slot, and that it has
finished. From those two calls, a record has this life cycle:

1. Admitted. `add` makes the record. The verification may then draw a seed for the request, and
   `Steps` gives it an admission.
2. Preempted. vLLM frees the slot without telling us, so nothing changes here. The record loses its
   slot only when another request is added to that slot.
3. Resumed. vLLM adds the same id again, to any slot, and `add` returns the same record. So the
   request keeps its seed, and its earlier admission is there to go on from. Streaming input adds
   an id again in the same way.
4. Finished. `finish` removes the record, whether the request was running or preempted. A later
   request with the same id starts afresh.

Every tensor-parallel rank has a table, because all ranks must sample with the same seeds. Only the
first rank has a `Steps`, so the other ranks' records never get an admission.

`add` and `finish` run outside the guard that keeps our faults out of the engine, so that no fault
in a step can leave one rank with other seeds than the rest. They must therefore never raise, and
they call nothing but dicts and sets.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from starsd_vllm.client.session import Admission


@dataclass(slots=True, eq=False)
class Request:
    """What the worker knows of one request, from its first admission until it finishes."""

    req_id: str
    # Its slot in vLLM's RequestState. None means that it was preempted, and the slot was reused.
    slot: int | None = None
    # The slot that it still held when it was last added, which the mailbox step must then release.
    previous_slot: int | None = None
    # The seed that we drew for it, if it samples and came without one.
    drawn_seed: int | None = None
    # Set this with `RequestTable.set_admission`.
    admission: Admission | None = None
    # How many of its tokens the blocking step's client has. At 0, the next step opens its session.
    num_client_tokens: int = 0


class RequestTable:
    """The records of all unfinished requests. At most one of them holds each slot."""

    def __init__(self) -> None:
        self._by_id: dict[str, Request] = {}
        self._by_slot: dict[int, Request] = {}
        self._local_slots: set[int] = set()

    def __iter__(self) -> Iterator[Request]:
        return iter(self._by_id.values())

    def get(self, req_id: str) -> Request | None:
        return self._by_id.get(req_id)

    @property
    def num_local(self) -> int:
        """How many slots are held by local requests, which the service never sees."""
        return len(self._local_slots)

    def add(self, req_id: str, slot: int) -> Request:
        """Give a slot to a new or resumed request, and return the request's record."""
        request = self._by_id.get(req_id)
        if request is None:
            request = self._by_id[req_id] = Request(req_id)
        request.previous_slot = request.slot
        self._vacate(request.slot)

        preempted = self._vacate(slot)
        if preempted is not None:
            preempted.slot = None
        request.slot = slot
        self._by_slot[slot] = request
        return request

    def set_admission(self, request: Request, admission: Admission) -> None:
        request.admission = admission
        if request.slot is None:
            return
        if admission.is_local:
            self._local_slots.add(request.slot)
        else:
            self._local_slots.discard(request.slot)

    def finish(self, req_ids: Iterable[str]) -> list[Request]:
        """Remove these requests, and return their records, which still name their slots.

        An unknown id is ignored, since a request may be aborted before it reaches the worker.
        """
        finished = []
        for req_id in req_ids:
            request = self._by_id.pop(req_id, None)
            if request is not None:
                self._vacate(request.slot)
                finished.append(request)
        return finished

    def _vacate(self, slot: int | None) -> Request | None:
        """Mark a slot as free, and return the request that held it."""
        if slot is None:
            return None
        self._local_slots.discard(slot)
        return self._by_slot.pop(slot, None)
