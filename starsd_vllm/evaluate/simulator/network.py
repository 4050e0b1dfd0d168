"""The real service's core and its clients, joined by queues in memory in place of sockets.

A client that waits for every draft, from a service whose passes take no time.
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
from starsd_vllm.evaluate.simulator.device import Device, RecordedModel, RecordedSource, Replica
from starsd_vllm.protocol import codec
from starsd_vllm.service.core import Core
from starsd_vllm.service.options import ServiceOptions

# Messages in the order in which they were sent, each with its time of arrival and its frames.
Queue = deque[tuple[float, Sequence[bytes]]]


class SimulatedService:
    """A subclass gives it a clock, and calls `turn` when there is something to do."""

    core: Core

    def __init__(self) -> None:
        self.wires: list[Wire] = []
        self.peers = itertools.count()

    def monotonic(self) -> float:
        raise NotImplementedError

    def expect(self, at: float) -> None:
        """A message has been sent to it, and arrives at this time."""

    def turn(self, *, may_launch: bool = True) -> None:
        """One round of `service.loop`. It launches a pass, unless one is running."""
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
            self._send()  # What needs no pass does not wait for one.
        if may_launch and core.launched_at is None:
            self.launch()
        core.keep_up(now)
        while core.has_chores:
            core.keep_up(now)
        self._send()

    def launch(self) -> bool:
        """Return whether there was any work."""
        return self.core.launch(self.monotonic())

    def next_arrival_at(self) -> float:
        return min((wire.up[0][0] for wire in self.wires if wire.up), default=math.inf)

    def _send(self) -> None:
        for peer, message in self.core.take_messages(self.monotonic()):
            for wire in self.wires:
                if wire.peer == peer:
                    wire.reply(codec.encode(message))


class Wire:
    """A client's `Transport`. Each message takes `delay_s`, in either direction."""

    def __init__(self, service: SimulatedService, delay_s: float = 0.0, tenant: str = "") -> None:
        self.service = service
        self.delay_s = delay_s
        self.tenant = tenant
        self.on_reply: Callable[[float], None] = lambda at: None  # It is told the time of arrival.
        self.reset()
        service.wires.append(self)

    def carry(self, queue: Queue, frames: Sequence[bytes]) -> None:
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
    """A client's `Network`, with one replica."""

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


# Each step waits for whole drafts, and a prompt that has been read is not read again.
_PATIENT = {"timeout_ms": 3_600_000, "min_confidence": 0, "share_prefixes": True}
# The service only sizes its passes by this.
_NOMINAL_COST = Cost(fixed_s=1e-3, token_s=1e-6)


class _InstantService(SimulatedService):
    """It does all of its work as soon as a message has been sent to it."""

    def __init__(self, model: RecordedModel) -> None:
        super().__init__()
        options = ServiceOptions(model="recorded", lookahead=False, session_timeout_s=86400)
        # The device's clock jumps a second whenever it is read, so each pass is done at once.
        device = Device(model, Replica(_NOMINAL_COST, model.window), itertools.count().__next__)
        source = RecordedSource(device, options)
        self.core = Core({"recorded": source}, options, time.time() - time.monotonic())

    def monotonic(self) -> float:
        return time.monotonic()

    def expect(self, at: float) -> None:
        self.turn()
        while self.core.launched_at is not None:
            self.turn()
        if self.core.device.num_failures:
            raise StarSDError("a pass of the draft model has failed, as logged above.")


class PatientClient(DraftClient):
    """It stands for a whole fleet, whose engines would all get the same from a shared service."""

    _sample_size = 0
    _lease_s = math.inf  # Nothing can forget behind its back.

    def __init__(self, model: RecordedModel, **options: Any) -> None:
        self._service = _InstantService(model)
        super().__init__("", model.vocabulary, **_PATIENT, **options)
        self.wait_ready()

    def _open_network(self, endpoint: str | Sequence[str] | None) -> Network:
        return OneWire(Wire(self._service), wait=lambda transports, timeout_s: None)
