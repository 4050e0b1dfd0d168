"""The service's loop and an engine's courier, on a timeline.

Their computing takes stated times, so that a simulation gives the same result on a fast machine and
on a busy one. Each also measures what it really takes here, and `benchmarks.draft_model_pace` sets
the two side by side. The constants are round figures near its times on one core of an AMD EPYC.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from starsd_vllm.evaluate.simulator.device import Device, RecordedModel, RecordedSource, Replica
from starsd_vllm.evaluate.simulator.engine import SimulatedEngine
from starsd_vllm.evaluate.simulator.network import OneWire, SimulatedService, Wire
from starsd_vllm.evaluate.simulator.timeline import Alarm, Process, Timeline
from starsd_vllm.mailbox.__main__ import courier_of
from starsd_vllm.mailbox.host import Mailbox
from starsd_vllm.protocol.tokens import TOKEN_BYTES
from starsd_vllm.service.core import Core
from starsd_vllm.service.options import ServiceOptions

# Between two passes, while the device is idle: a fixed time, and a time for each row.
PASS_S = 100e-6
ROW_S = 1.5e-6
# What ranking its candidates with the target's noise adds to a row.
SEEDED_ROW_S = 0.5e-6
# To take in a message or to send one: a fixed time, and a time for each session of its engine.
MESSAGE_S = 100e-6
SESSION_S = 3e-6
# To enter one token of a new session's history in its index.
INDEXED_TOKEN_S = 60e-9
# What translation adds to the last three, as a part of each.
TRANSLATION_SHARE = 0.25
# A courier's time for a step, for each request in it, and for passing on a reply.
STEP_S = 400e-6
REQUEST_S = 10e-6
REPLY_S = 150e-6

_IDLE_S = 0.05
_DEVICE_POLL_S = 100e-6


@dataclass
class HostTime:
    stated_s: float = 0.0
    measured_s: float = 0.0


class TimedService(SimulatedService):
    """With no `replica`, it has no draft model."""

    def __init__(self, timeline: Timeline, model: RecordedModel, replica: Replica | None) -> None:
        super().__init__()
        self.host_time = HostTime()
        self._timeline = timeline
        self._alarm = Alarm(timeline, self._ring)
        self._free_at = timeline.now
        self._slowdown = 1 + TRANSLATION_SHARE * bool(replica and model.own_vocabulary)
        self._device = None
        if replica:
            options = ServiceOptions(
                model="recorded", max_num_seqs=replica.max_num_seqs, lookahead=replica.looks_ahead
            )
            self._device = Device(model, replica, timeline.monotonic)
            self.core = Core({"recorded": RecordedSource(self._device, options)}, options)
        else:
            options = ServiceOptions(memory_only=True)
            self.core = Core({}, options)

    def monotonic(self) -> float:
        return self._timeline.now

    def expect(self, at: float) -> None:
        self._alarm.set(max(at, self._free_at))

    def _own_time(self) -> float:
        return time.thread_time() - (self._device.simulating_s if self._device else 0.0)

    def _ring(self) -> None:
        core = self.core
        now = self._timeline.now
        before = [(len(wire.up), len(wire.down)) for wire in self.wires]
        num_bytes = core.totals.received_bytes
        started = self._own_time()
        self.turn()
        self.host_time.measured_s += self._own_time() - started

        num_messages = sum(
            num_up - len(wire.up) + len(wire.down) - num_down
            for wire, (num_up, num_down) in zip(self.wires, before, strict=True)
        )
        busy_s = num_messages * (MESSAGE_S + SESSION_S * core.device.num_sessions / len(self.wires))
        busy_s += (core.totals.received_bytes - num_bytes) / TOKEN_BYTES * INDEXED_TOKEN_S
        busy_s *= self._slowdown
        due_at = min(self.next_arrival_at(), now + _IDLE_S)
        if self._device and core.launched_at is not None:
            if core.launched_at == now:
                between_s = PASS_S + ROW_S * self._device.num_rows
                between_s += SEEDED_ROW_S * self._device.num_seeded_rows
                self._device.done_at += between_s
                busy_s += between_s
            due_at = min(due_at, self._device.done_at)
        self.host_time.stated_s += busy_s
        self._free_at = now + busy_s
        self.expect(due_at)


class TimedCourier:
    """An engine's real courier, which notices a step `poll_s` late."""

    def __init__(
        self, timeline: Timeline, engine: SimulatedEngine, wire: Wire, poll_s: float
    ) -> None:
        self.host_time = HostTime()
        self._timeline = timeline
        self._engine = engine
        self._wire = wire
        self._process = Process(timeline)
        wire.on_reply = self._process.wake
        engine.wake = lambda: self._process.wake(timeline.now + poll_s)
        timeline.start(self._process, self._run)

    def _run(self) -> None:
        engine = self._engine
        arrays = engine.memory.arrays
        courier = courier_of(
            engine.courier_config("simulated"),
            engine.options,
            arrays,
            Mailbox(arrays),
            OneWire(self._wire, self._wait),
            self._timeline.monotonic,
        )
        while True:
            if courier.has_step:
                self._compute(STEP_S + REQUEST_S * engine.memory.layout.num_slots)
            started = time.thread_time()
            courier.turn()
            self.host_time.measured_s += time.thread_time() - started
            if not courier.has_step:
                self._wait([self._wire], _IDLE_S)

    def _wait(self, transports: list[Any], timeout_s: float) -> None:
        if not transports:
            self._process.sleep(timeout_s)
            return
        reply_in_s = max(self._wire.next_reply_at() - self._timeline.now, 0)
        # A clock that stood still would never reach a deadline that is a rounding error away.
        self._process.sleep(max(min(timeout_s, reply_in_s), 1e-6), may_be_woken=True)
        if self._wire.has_frame():
            self._compute(REPLY_S)

    def _compute(self, seconds: float) -> None:
        self.host_time.stated_s += seconds
        self._process.sleep(seconds)


def waiting_in(process: Process) -> Callable[[float, Callable[[], bool]], None]:
    """How an engine's device waits for its courier."""

    def wait(limit_s: float, is_over: Callable[[], bool]) -> None:
        deadline = process.timeline.now + limit_s
        while not is_over() and process.timeline.now < deadline:
            process.sleep(_DEVICE_POLL_S)

    return wait
