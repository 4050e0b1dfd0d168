"""Joins the real service's core to its clients, with queues in memory in place of sockets.

A `SimulatedService` runs the core, and a `Wire` connects one client to it. The simulator gives both
a simulated clock, and the tests add faults to the wires.

The replay uses the same parts without a simulation. Its `PatientClient` has a service of its own,
whose passes take no time, and waits for every draft.
"""

from __future__ import annotations

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from starsd_vllm.client.connection import Network
from starsd_vllm.client.draft_client import DraftClient
from starsd_vllm.client.endpoint import Addresses
from starsd_vllm.cost import Cost
from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.simulator.device import (
    RecordedModel,
    RecordedSource,
    ReplicaSpec,
    SimulatedGpu,
)
from starsd_vllm.protocol import codec
from starsd_vllm.service.core import Core
from starsd_vllm.service.options import ServiceOptions

# Messages in the order in which they were sent, each with its time of arrival and its frames.
Queue = deque[tuple[float, Sequence[bytes]]]


# The options of a `PatientClient`. Each step waits for whole drafts, and a prompt that has been
# read is not read again.
_PATIENT = {"timeout_ms": 3_600_000, "min_confidence": 0, "share_prefixes": True}
# The cost of its service's passes, by which that service only chooses their size.
_NOMINAL_COST = Cost(fixed_s=1e-3, token_s=1e-6)


class SimulatedService:
    """A service's core, with wires in place of its socket.

    A subclass sets `core`, provides the clock, and calls `turn` when there is something to do.
    """

    core: Core

    def __init__(self) -> None:
        self.wires: list[Wire] = []
        self.peers = itertools.count()

    def monotonic(self) -> float:
        raise NotImplementedError

    def expect(self, at: float) -> None:
        """Called when a client has sent a message, which arrives at this time."""

    def turn(self, *, may_launch: bool = True) -> None:
        """Do one round of the real loop in `service.loop`. Launch a pass, unless one is running."""
        core = self.core
        now = self.monotonic()
        core.collect(now)
        if not core.device.overlaps:
            self._send()
        for wire in self.wires:
            while wire.up and wire.up[0][0] <= now:
                _, frames = wire.up.popleft()
                core.receive(wire.peer, wire.tenant, list(frames), now)
        if not core.device.overlaps:
            self._send()  # A reply that needs no pass does not wait for one.
        if may_launch and core.launched_at is None:
            self.launch()
        core.keep_up(now)
        while core.has_chores:
            core.keep_up(now)
        self._send()

    def launch(self) -> bool:
        """Launch a pass, and return whether there was any work for one."""
        return self.core.launch(self.monotonic())

    def next_arrival_at(self) -> float:
        return min((wire.up[0][0] for wire in self.wires if wire.up), default=math.inf)

    def _send(self) -> None:
        for peer, message in self.core.take_messages(self.monotonic()):
            for wire in self.wires:
                if wire.peer == peer:
                    wire.reply(codec.encode(message))


class Wire:
    """A client's `Transport` to a simulated service. Each message takes `delay_s`, either way.

    The queue `up` leads to the service, and `down` to the client.
    """

    def __init__(self, service: SimulatedService, delay_s: float = 0.0, tenant: str = "") -> None:
        self.service = service
        self.delay_s = delay_s
        self.tenant = tenant
        # Called as the service sends a reply, with the time at which that will arrive.
        self.on_reply: Callable[[float], None] = lambda at: None
        self.reset()
        service.wires.append(self)

    def carry(self, queue: Queue, frames: Sequence[bytes]) -> None:
        """Put a message on its way. The tests override this to lose, delay or repeat messages."""
        queue.append((self.service.monotonic() + self.delay_s, frames))

    def send(self, frame: bytes, parts: Sequence[bytes] = ()) -> bool:
        self.carry(self.up, [frame, *parts])
        self.service.expect(self.service.monotonic() + self.delay_s)
        return True

    def reply(self, frame: bytes) -> None:
        self.carry(self.down, [frame])
        self.on_reply(self.service.monotonic() + self.delay_s)

    def next_reply_at(self) -> float:
        return self.down[0][0] if self.down else math.inf

    def has_frame(self) -> bool:
        return self.next_reply_at() <= self.service.monotonic()

    def receive(self) -> bytes | None:
        if not self.has_frame():
            return None
        _, frames = self.down.popleft()
        return frames[0]

    def reset(self) -> None:
        """Start a new connection, which the service sees as another peer."""
        self.peer = b"%d" % next(self.service.peers)
        self.up: Queue = deque()
        self.down: Queue = deque()

    def is_connected(self) -> bool:
        return True

    def diagnosis(self) -> str:
        return "simulated"

    def close(self) -> None:
        self.service.wires.remove(self)


class OneWire:
    """A client's `Network` that has only one replica, at the other end of this wire."""

    problem = ""

    def __init__(self, wire: Wire, wait: Callable[[list[Any], float], None]) -> None:
        self.wait = wait
        self.unresolved: list[str] = []
        self._wire = wire
        self._addresses: Addresses = {"simulated": ()}

    def addresses(self, now: float) -> Addresses:
        return self._addresses

    def connect(self, addresses: object) -> Wire:
        return self._wire


class _InstantService(SimulatedService):
    """A service that does all of its work as soon as a message has been sent to it."""

    def __init__(self, model: RecordedModel) -> None:
        super().__init__()
        options = ServiceOptions(model="recorded", lookahead=False, session_timeout_s=86400)
        # The GPU's clock jumps a second whenever it is read, so each pass is done at once.
        clock = itertools.count().__next__
        gpu = SimulatedGpu(model, ReplicaSpec(_NOMINAL_COST, model.window), clock)
        wall_offset_s = time.time() - time.monotonic()
        self.core = Core({"recorded": RecordedSource(gpu, options)}, options, wall_offset_s)

    def monotonic(self) -> float:
        return time.monotonic()

    def expect(self, at: float) -> None:
        self.turn()
        while self.core.launched_at is not None:
            self.turn()
        if self.core.device.num_failures:
            raise StarSDError("a pass of the draft model has failed, as logged above.")


class PatientClient(DraftClient):
    """A client that gets every one of a recorded model's drafts, from a service of its own.

    It stands for a whole fleet, whose engines would all get the same drafts from a shared service.
    """

    _sample_size = 0  # It samples no requests to measure its live gain.
    _lease_s = math.inf  # No order to forget can reach its service, so it cannot miss one.

    def __init__(self, model: RecordedModel, **options: Any) -> None:
        self._service = _InstantService(model)
        super().__init__("", model.vocabulary, **_PATIENT, **options)
        self.wait_ready()

    def _open_network(self, endpoint: str | Sequence[str] | None) -> Network:
        return OneWire(Wire(self._service), wait=lambda transports, timeout_s: None)
