"""Runs the service's loop and each engine's courier on a timeline, and charges for their CPU time.

Their work takes the times that are stated below, so that a simulation gives the same result on a
fast machine and on a busy one. Each also measures what its work really takes on this machine, and
`benchmarks.draft_model_pace` compares the two. The constants are round figures near that
benchmark's times on one core of an AMD EPYC.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from starsd_vllm.evaluate.simulator.device import (
    RecordedModel,
    RecordedSource,
    ReplicaSpec,
    SimulatedGpu,
)
from starsd_vllm.evaluate.simulator.engine import SimulatedEngine
from starsd_vllm.evaluate.simulator.network import OneWire, SimulatedService, Wire
from starsd_vllm.evaluate.simulator.timeline import Alarm, Process, Timeline
from starsd_vllm.mailbox.__main__ import courier_of
from starsd_vllm.mailbox.host import Mailbox
from starsd_vllm.protocol.tokens import TOKEN_BYTES
from starsd_vllm.service.core import Core
from starsd_vllm.service.options import ServiceOptions

# The service's time between two passes, while its GPU is idle: a fixed time, and one for each row.
PASS_S = 100e-6
ROW_S = 1.5e-6
# A row takes this much longer if its candidates are ranked with the target's noise.
SEEDED_ROW_S = 0.5e-6
# The service's time to receive or send a message: a fixed time, and one for each session of an
# average engine.
MESSAGE_S = 100e-6
SESSION_S = 3e-6
# The service's time to enter one token of a new session's history in its index.
INDEXED_TOKEN_S = 60e-9
# Translation adds this fraction to MESSAGE_S, SESSION_S and INDEXED_TOKEN_S.
TRANSLATION_SHARE = 0.25
# A courier's time for a step, for each request in it, and for passing on a reply.
STEP_S = 400e-6
REQUEST_S = 10e-6
REPLY_S = 150e-6

# A service or a courier that has nothing to do still takes a turn this often.
_IDLE_S = 0.05
# An engine's GPU checks this often whether its wait is over.
_DEVICE_POLL_S = 100e-6


@dataclass
class HostTime:
    """A process's CPU time: what the simulation has charged, and what it took on this machine."""

    stated_s: float = 0.0
    measured_s: float = 0.0


class TimedService(SimulatedService):
    """A service on a timeline. With no `replica`, it has no draft model."""

    def __init__(
        self, timeline: Timeline, model: RecordedModel, replica: ReplicaSpec | None
    ) -> None:
        super().__init__()
        self.host_time = HostTime()
        self._timeline = timeline
        self._alarm = Alarm(timeline, self._take_turn)
        self._free_at = timeline.now  # when the host will have done its last turn's work
        translates = replica and model.own_vocabulary
        self._slowdown = 1 + TRANSLATION_SHARE if translates else 1.0
        self._gpu = None
        if replica:
            options = ServiceOptions(
                model="recorded", max_num_seqs=replica.max_num_seqs, lookahead=replica.looks_ahead
            )
            self._gpu = SimulatedGpu(model, replica, timeline.monotonic)
            self.core = Core({"recorded": RecordedSource(self._gpu, options)}, options)
        else:
            options = ServiceOptions(memory_only=True)
            self.core = Core({}, options)

    def monotonic(self) -> float:
        return self._timeline.now

    def expect(self, at: float) -> None:
        self._alarm.set(max(at, self._free_at))

    def _take_turn(self) -> None:
        """Run one round of the loop, charge for its work, and set the alarm for the next."""
        core = self.core
        now = self._timeline.now
        backlog_before = self._backlog()
        bytes_before = core.totals.received_bytes
        started = self._cpu_time()
        self.turn()
        self.host_time.measured_s += self._cpu_time() - started

        num_messages = backlog_before - self._backlog()
        busy_s = num_messages * (MESSAGE_S + SESSION_S * core.device.num_sessions / len(self.wires))
        busy_s += (core.totals.received_bytes - bytes_before) / TOKEN_BYTES * INDEXED_TOKEN_S
        busy_s *= self._slowdown
        due_at = min(self.next_arrival_at(), now + _IDLE_S)
        if self._gpu and core.launched_at is not None:
            if (
                core.launched_at == now
            ):  # This turn launched the pass, which the host's work delays.
                between_s = PASS_S + ROW_S * self._gpu.num_rows
                between_s += SEEDED_ROW_S * self._gpu.num_seeded_rows
                self._gpu.done_at += between_s
                busy_s += between_s
            due_at = min(due_at, self._gpu.done_at)
        self.host_time.stated_s += busy_s
        self._free_at = now + busy_s
        self.expect(due_at)

    def _backlog(self) -> int:
        """A count that falls by one for each message that the service receives or sends."""
        return sum(len(wire.up) - len(wire.down) for wire in self.wires)

    def _cpu_time(self) -> float:
        """This thread's CPU time, without the time that it has spent standing in for a GPU."""
        return time.thread_time() - (self._gpu.simulating_s if self._gpu else 0.0)


class TimedCourier:
    """An engine's real courier on a timeline. It polls, so it notices a step `poll_s` late."""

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
        """Sleep for the timeout. With any transport, a reply or a new step ends the sleep early."""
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
    """Make the `wait` of a `SimulatedEngine` that runs in this process. It polls, as a GPU does."""

    def wait(limit_s: float, is_over: Callable[[], bool]) -> None:
        deadline = process.timeline.now + limit_s
        while not is_over() and process.timeline.now < deadline:
            process.sleep(_DEVICE_POLL_S)

    return wait
