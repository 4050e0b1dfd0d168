"""A fleet on a simulated clock: the real service core, couriers and mailboxes, and no sockets."""

import heapq
import itertools
import math
import random
from typing import NamedTuple

import numpy as np

from benchmarks.support import recorded_device
from benchmarks.support.simulated_device import DEVICE_S, SimulatedEngine
from benchmarks.support.timeline import LINK_S, Process, Timeline, Wire
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.evaluate.conversation import Trace
from starsd_vllm.evaluate.replay import ReplayBatch
from starsd_vllm.evaluate.suffix import Suffix
from starsd_vllm.mailbox.__main__ import POLL_SHARE, courier_of
from starsd_vllm.mailbox.box import Mailbox
from starsd_vllm.protocol import codec
from starsd_vllm.service.core import Core
from starsd_vllm.service.options import ServiceOptions
from starsd_vllm.sources.loading import NoModel
from starsd_vllm.sources.model import ModelSource

WARM_UP_S, IDLE_S = 2, 0.05


class Fleet(NamedTuple):
    engines: int
    requests: int
    step_s: float
    token_s: float


class Service:
    """Its turn is that of `service.loop`."""

    def __init__(self, timeline, recording):
        self.wires, self._inbox, self._order = {}, [], itertools.count()
        self.process = Process(timeline, self._run)
        options = ServiceOptions(model="recorded" if recording else None, memory_only=not recording)
        self._device = recording and recorded_device.RecordedDevice(
            recording, self.process.monotonic
        )
        vocabulary = recorded_device.vocabulary()
        source = ModelSource(self._device, vocabulary, options) if recording else NoModel(options)
        self.core = Core(source, options)

    def deliver(self, at, peer, frame):
        heapq.heappush(self._inbox, (at, next(self._order), peer, frame))
        self.process.wake(at)

    def _run(self):
        core, now = self.core, self.process.monotonic
        while True:
            while self._inbox and self._inbox[0][0] <= now():
                *_, peer, frame = heapq.heappop(self._inbox)
                core.receive(peer, "", [frame], now())
            core.collect(now())
            if core.launched_at is None:
                core.launch(now())
            for peer, message in core.take_messages(now()):
                wire, frame = self.wires[peer], codec.encode(message)
                wire.down.append((now() + LINK_S, frame))
                wire.process.wake(now() + LINK_S)
            core.keep_up(now())
            ends = [each[0] for each in self._inbox[:1]] + [
                now() + IDLE_S * (not core.memory.has_work)
            ]
            ends += [self._device.done_at] if core.launched_at else []
            self.process.sleep(max(min(ends) - now(), 0), is_woken=True)


class _SeenInTime(Mailbox):
    """The device must not see a word before its courier has computed it."""

    def __init__(self, arrays, process):
        super().__init__(arrays)
        self._process = process

    def write_guesses(self, *args):
        self._process.sleep(0)
        super().write_guesses(*args)

    def release(self, number):
        self._process.sleep(0)
        super().release(number)


def attach(engine, service, device, poll_s):
    """Start its courier, which sees a step `poll_s` late. Return that process."""

    def run():
        mailbox = _SeenInTime(engine.memory.arrays, process)
        orders = engine.orders("simulated")
        courier = courier_of(
            orders, engine.options, engine.memory.arrays, mailbox, wire, process.monotonic
        )
        while True:
            courier.turn()
            if not courier.has_step:
                wire.wait([wire], poll_s if courier.is_behind else IDLE_S)

    def wait(limit_s, is_released):
        deadline = device.monotonic() + limit_s
        while not is_released() and device.monotonic() < deadline:
            device.sleep(0.0001)

    wire = Wire(service)
    process = wire.process = Process(device.timeline, run)
    engine.wake, engine.wait = lambda: process.wake(device.monotonic() + poll_s), wait
    return process


def laps(traces, num_running):
    """Yield each request, and whether it is in the second half of its lap, and so counted.

    The first ones begin in mid-answer, as in a fleet that has run for a while.
    """
    rng = random.Random(0)
    for count, (lap, number) in enumerate(
        (n, i) for n in itertools.count() for i in range(len(traces))
    ):
        prompt, output = recorded_device.in_lap(traces, number, lap)
        cut = rng.randrange(len(output)) * (count < num_running)
        yield Trace(prompt + output[:cut], output[cut:]), number >= len(traces) // 2


class Target:
    """One engine's. It verifies all k places of a request, and pays for each token of a prompt."""

    def __init__(self, timeline, fleet, drafter, k, requests, extra_s=0.0, arrivals=None):
        """`requests` yields them. With `arrivals`, each waits for the next of those times."""
        self._fleet, self._k, self._requests, self._extra_s = fleet, k, requests, extra_s
        self._batch, self._counted, self._arrivals = ReplayBatch(drafter, k), {}, arrivals
        self.process, self.admissions = Process(timeline, self._run, is_host=False), []
        self.reset()

    def reset(self):
        self.gaps, self.tokens, self.drafts, self.seconds = [], 0, 0, 0.0

    def _run(self):
        batch, fleet, process, tags = self._batch, self._fleet, self.process, itertools.count()
        process.sleep(0.1 + fleet.step_s * random.Random(id(self)).random())
        while True:
            started, num_tokens = process.monotonic(), len(batch.requests) * (1 + self._k)
            while len(batch.requests) < fleet.requests and self._has_arrival(started):
                trace, self._counted[tag := next(tags)] = next(self._requests)
                batch.add(tag, *trace)
                num_tokens += len(trace.prompt)
                self.admissions.append(started)
            process.sleep(fleet.step_s + num_tokens * fleet.token_s + self._extra_s)
            if batch.requests:
                steps = [step for step in batch.verify() if self._counted[step.tag]]
                batch.propose()
                self.gaps += [gap_s := process.monotonic() - started] * len(steps)
                self.tokens += sum(len(step.tokens) for step in steps)
                self.drafts, self.seconds = (
                    self.drafts + len(steps),
                    self.seconds + gap_s * len(steps),
                )

    def _has_arrival(self, now):
        times = self._arrivals
        return times is None or [*times[len(self.admissions) :][:1], math.inf][0] <= now


def measure(timeline, fleet, targets, duration_s, reset=lambda: None):
    timeline.run(WARM_UP_S)
    for each in targets:
        each.reset()
    reset()
    timeline.run(duration_s)
    tokens, drafts, seconds = (
        sum(getattr(each, name) for each in targets) for name in ("tokens", "drafts", "seconds")
    )
    assert tokens, "no request of a lap's second half has run: give it more time"
    return {
        "tokens_per_s": fleet.engines * fleet.requests * tokens / seconds,
        "tokens_per_step": tokens / drafts,
        "p99_gap_ms": 1000 * float(np.percentile([s for each in targets for s in each.gaps], 99)),
        "counted_tokens": tokens,
    }


def with_suffix(fleet, traces, k, duration_s):
    """It takes no time. Return its figures, and when each engine admitted its requests."""
    timeline, requests = Timeline(), laps(traces, fleet.engines * fleet.requests)
    targets = [Target(timeline, fleet, Suffix(), k, requests) for _ in range(fleet.engines)]
    return measure(timeline, fleet, targets, duration_s), [each.admissions for each in targets]


def with_us(fleet, traces, recording, k, duration_s, arrivals=None, **options):
    """With no `recording`, the service has no model."""
    timeline, requests = Timeline(), laps(traces, fleet.engines * fleet.requests)
    service, vocabulary = Service(timeline, recording), recorded_device.vocabulary()
    engines, targets, couriers, before = [], [], [], {}
    for times in arrivals or [None] * fleet.engines:
        given = ClientOptions(**{"memory_tokens": 1 << 20, **options})
        engines.append(
            engine := SimulatedEngine(vocabulary, k, given, fleet.requests, lambda: timeline.now)
        )
        targets.append(target := Target(timeline, fleet, engine, k, requests, DEVICE_S, times))
        couriers.append(attach(engine, service, target.process, POLL_SHARE * fleet.step_s / 2))

    def totals():
        return service.core.all_totals() | {
            **{
                name: sum(getattr(each, name) for each in engines)
                for name in ("num_drafts", "num_guessed", "num_waits")
            },
            "steps": sum(each.num_steps for each in engines),
            "courier_s": sum(each.busy_s for each in couriers),
            "service_s": service.process.busy_s,
        }

    found = measure(timeline, fleet, targets, duration_s, lambda: before.update(totals()))
    new = {name: value - before[name] for name, value in totals().items()}
    return found | {
        "guessed": new["num_guessed"] / new["num_drafts"],
        "steps_that_wait": new["num_waits"] / new["steps"],
        "courier_ms": 1000 * new["courier_s"] / new["steps"],
        "service_host_busy": new["service_s"] / duration_s,
        "service_device_busy": new["pass_seconds"] / duration_s,
        "pass_ms": 1000 * new["pass_seconds"] / max(new["passes"], 1),
        "rows_per_draft": new["draft_tokens"] / new["num_drafts"],
    }
