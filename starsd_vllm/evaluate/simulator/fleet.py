"""Simulates one replica with its engines, and reports each step that their requests took.

The targets replay recorded answers. A simulation should look like a moment in the life of a busy
fleet, so it has three phases:

1. Reading. The engines open their first requests, mostly in the middle of an answer, and are then
   held until the service has read those histories.
2. Warm-up. The engines run unmeasured, and learn whether waits pay.
3. Measuring. Every step of every request goes into the `Run`.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.client.options import ClientOptions
from starsd_vllm.evaluate.replay import ReplayBatch
from starsd_vllm.evaluate.simulator.device import RecordedModel, ReplicaSpec
from starsd_vllm.evaluate.simulator.engine import DEVICE_S, SimulatedEngine
from starsd_vllm.evaluate.simulator.hosts import TimedCourier, TimedService, waiting_in
from starsd_vllm.evaluate.simulator.network import Wire
from starsd_vllm.evaluate.simulator.timeline import Process, Timeline
from starsd_vllm.evaluate.simulator.traffic import LaneRequest, Traffic
from starsd_vllm.mailbox.__main__ import POLL_SHARE
from starsd_vllm.protocol.messages import MAX_UPDATE_TOKENS
from starsd_vllm.protocol.vocabulary import Vocabulary

# A round trip between two machines, with the sockets' own time.
ROUND_TRIP_S = 0.000_3
# The reading goes on in rounds, each as long as READING_STEPS steps.
MAX_READING_ROUNDS = 40
READING_STEPS = 10
# The warm-up's steps, as a fraction of the measured ones.
WARM_UP = 0.5


class SimulatedFleet(NamedTuple):
    """Identical engines that share the simulated replica."""

    num_engines: int
    num_requests: int  # in each engine
    k: int
    step_s: float  # the time of a target's step, without prefill
    prompt_token_s: float = 0.0  # what each uncached token of a new prompt adds to a step
    link_s: float = 0.0  # what the network adds to a round trip
    options: ClientOptions = ClientOptions()


class Run(NamedTuple):
    """What a simulation has measured. Each array has an entry for each step of each request."""

    positions: NDArray[np.int64]  # in the traffic, of the step's first token
    num_tokens: NDArray[np.int64]  # that the step committed
    gaps_s: NDArray[np.float64]  # the step's whole time
    waits_s: NDArray[np.float64]  # the part of that time which the engine spent on drafts
    totals: dict[str, float]  # the counters of the service and its engines, over the measured time


class Family(NamedTuple):
    """The engines that run one target, with their traffic and that target's vocabulary."""

    fleet: SimulatedFleet
    traffic: Traffic
    vocabulary: Vocabulary


def simulate(
    fleet: SimulatedFleet,
    traffic: Traffic,
    model: RecordedModel,
    replica: ReplicaSpec | None,
    num_steps: int,
) -> Run:
    """Measure about `num_steps` steps of each engine. With no `replica`, they draft alone."""
    return simulate_mixed([Family(fleet, traffic, model.vocabulary)], model, replica, num_steps)[0]


def simulate_mixed(
    families: Sequence[Family], model: RecordedModel, replica: ReplicaSpec | None, num_steps: int
) -> list[Run]:
    """Simulate several families on one replica. Each gets its own run, with the totals of all."""
    with contextlib.ExitStack() as stack:
        timeline = Timeline()
        service = TimedService(timeline, model, replica)
        targets_by_family: list[list[_Target]] = []
        couriers = []
        for fleet, traffic, vocabulary in families:
            family_targets = []
            for number in range(fleet.num_engines):
                engine = SimulatedEngine(
                    vocabulary,
                    fleet.k,
                    fleet.options,
                    num_slots=fleet.num_requests,
                    clock=timeline.monotonic,
                )
                stack.callback(engine.memory.close)
                wire = Wire(service, delay_s=(ROUND_TRIP_S + fleet.link_s) / 2)
                # On average, a courier notices a step after half of its polling interval.
                poll_s = POLL_SHARE * fleet.step_s / 2
                couriers.append(TimedCourier(timeline, engine, wire, poll_s))
                target = _Target(timeline, fleet, engine, traffic, number, model.window)
                family_targets.append(target)
            targets_by_family.append(family_targets)
        targets = list(itertools.chain.from_iterable(targets_by_family))
        slowest = max((family.fleet for family in families), key=lambda each: each.step_s)
        stack.callback(timeline.close)

        _let_service_read(timeline, service, slowest)
        for target in targets:
            target.is_held = False
        _run_steps(timeline, slowest, targets, round(WARM_UP * num_steps))

        before = _totals(timeline, service, targets, couriers)
        for target in targets:
            target.steps.clear()
        _run_steps(timeline, slowest, targets, num_steps)
        after = _totals(timeline, service, targets, couriers)
    change = {name: total - before[name] for name, total in after.items()}
    return [_run_of(each, change) for each in targets_by_family]


def _totals(
    timeline: Timeline, service: TimedService, targets: list[_Target], couriers: list[TimedCourier]
) -> dict[str, float]:
    return service.core.all_totals() | {
        "seconds": timeline.now,
        "steps": sum(each.engine.num_steps for each in targets),
        "waits": sum(each.engine.num_waits for each in targets),
        "drafts": sum(each.engine.num_drafts for each in targets),
        "guessed": sum(each.engine.num_guessed for each in targets),
        "service_stated_s": service.host_time.stated_s,
        "service_measured_s": service.host_time.measured_s,
        "couriers_stated_s": sum(each.host_time.stated_s for each in couriers),
        "couriers_measured_s": sum(each.host_time.measured_s for each in couriers),
    }


def _run_of(targets: list[_Target], totals: dict[str, float]) -> Run:
    steps = [step for target in targets for step in target.steps]
    positions, num_tokens, gaps_s, waits_s = np.reshape(steps, (-1, 4)).T
    return Run(positions.astype(np.int64), num_tokens.astype(np.int64), gaps_s, waits_s, totals)


def _let_service_read(timeline: Timeline, service: TimedService, fleet: SimulatedFleet) -> None:
    """Let time pass until the service has stopped reading the first requests' histories.

    A real service would have read those answers as they were written, before the simulation began.
    """
    num_read = 0.0
    timeline.run(fleet.link_s * 4 + 3 * READING_STEPS * fleet.step_s)
    for _ in range(MAX_READING_ROUNDS):
        num_read_before = num_read
        num_read = service.core.all_totals()["prefill_tokens"]
        if num_read == num_read_before:
            return
        timeline.run(READING_STEPS * fleet.step_s)


def _run_steps(
    timeline: Timeline, fleet: SimulatedFleet, targets: list[_Target], count: int
) -> None:
    """Let time pass until the engines have taken `count` more steps on average."""
    end = sum(each.engine.num_steps for each in targets) + count * len(targets)
    while sum(each.engine.num_steps for each in targets) < end:
        timeline.run(fleet.step_s)


class _Target:
    """One engine's target, as a process that replays its lanes.

    A step takes the time of verifying all k positions of each request, and of new prompts' prefill.
    """

    def __init__(
        self,
        timeline: Timeline,
        fleet: SimulatedFleet,
        engine: SimulatedEngine,
        traffic: Traffic,
        number: int,
        window: int,
    ) -> None:
        """`number` is the engine's index in its fleet, and `window` is the draft model's."""
        self.engine = engine
        self.is_held = True  # While it is held, it opens its first requests but verifies nothing.
        self.steps: list[tuple[int, int, float, float]] = []  # an entry of each array of `Run`
        self._fleet = fleet
        self._window = window
        self._phase = number / fleet.num_engines  # The engines' steps start evenly staggered.
        self._batch = ReplayBatch(engine, fleet.k)
        num_lanes = fleet.num_engines * fleet.num_requests
        own_lanes = range(number, num_lanes, fleet.num_engines)
        self._idle_lanes = [traffic.lane(lane, num_lanes) for lane in own_lanes]
        # These three are by the tag of a running request.
        self._lanes: dict[int, Iterator[LaneRequest]] = {}
        self._positions: dict[int, int] = {}  # in the traffic, of its next token
        self._unsent: dict[int, list[int]] = {}  # its history's last tokens: see `_admit`
        self._tags = itertools.count()
        self._process = Process(timeline)
        engine.wait = waiting_in(self._process)
        timeline.start(self._process, self._run)

    def _run(self) -> None:
        fleet = self._fleet
        # Give the courier time to greet the service.
        self._process.sleep(fleet.link_s * 4 + READING_STEPS * fleet.step_s)
        self._admit()
        while self.is_held or any(self._unsent.values()):
            sent = {tag: tokens[:MAX_UPDATE_TOKENS] for tag, tokens in self._unsent.items()}
            self._unsent = {tag: tokens[MAX_UPDATE_TOKENS:] for tag, tokens in self._unsent.items()}
            self.engine.propose(sent, fleet.k)
            self._process.sleep(READING_STEPS * fleet.step_s)
        self._process.sleep(self._phase * fleet.step_s)
        while True:
            self._step()

    def _step(self) -> None:
        fleet = self._fleet
        timeline = self._process.timeline
        started = timeline.now
        num_prompt_tokens = self._admit()
        self._process.sleep(fleet.step_s + num_prompt_tokens * fleet.prompt_token_s)
        verified_at = timeline.now
        self._process.sleep(DEVICE_S)
        verified = self._batch.verify()
        ended = self._batch.propose()  # Time passes here if the engine waits for drafts.
        gap_s = timeline.now - started
        wait_s = timeline.now - verified_at
        for _, tag, _, tokens in verified:
            self.steps.append((self._positions[tag], len(tokens), gap_s, wait_s))
            self._positions[tag] += len(tokens)
        for tag in ended:
            self._idle_lanes.append(self._lanes.pop(tag))
            del self._positions[tag]

    def _admit(self) -> int:
        """Fill the batch. Return the number of prompt tokens that the prefix cache lacks.

        A session opens with half of a window, which then fills up and slides. If all the first
        requests began so, a short simulation would see no slide, or all slides at once. So a
        request that starts within an answer opens without its last tokens, and `_run` sends those
        as steps. Its window is then as full as if the answer had been running.
        """
        num_uncached = 0
        while self._idle_lanes:
            tag = next(self._tags)
            self._lanes[tag] = self._idle_lanes.pop()
            request = next(self._lanes[tag])
            num_since_slide = request.num_done % (self._window // 2)
            num_opened = len(request.prompt) - num_since_slide
            if self.is_held:
                self._unsent[tag] = request.prompt[num_opened:]
            self._batch.add(tag, request.prompt[:num_opened], request.output, **request.options)
            self._positions[tag] = request.first_position
            num_uncached += len(request.prompt) - request.options["num_cached_tokens"]
        return num_uncached
