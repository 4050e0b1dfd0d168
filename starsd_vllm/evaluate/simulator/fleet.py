"""Runs the engines of one replica, with replayed targets, and reports each step that they took."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.client.options import ClientOptions
from starsd_vllm.evaluate.replay import ReplayBatch
from starsd_vllm.evaluate.simulator.device import RecordedModel, Replica
from starsd_vllm.evaluate.simulator.engine import DEVICE_S, SimulatedEngine
from starsd_vllm.evaluate.simulator.hosts import TimedCourier, TimedService, waiting_in
from starsd_vllm.evaluate.simulator.network import Wire
from starsd_vllm.evaluate.simulator.timeline import Process, Timeline
from starsd_vllm.evaluate.simulator.traffic import Request, Traffic
from starsd_vllm.mailbox.__main__ import POLL_SHARE
from starsd_vllm.protocol.messages import MAX_UPDATE_TOKENS
from starsd_vllm.protocol.vocabulary import Vocabulary

# A round trip between two machines, with the sockets' own time.
ROUND_TRIP_S = 0.000_3
# Before the first step, the service may read the histories for this many rounds of so many steps.
MAX_READING_ROUNDS = 40
READING_STEPS = 10
# Then this part of a run's length passes unmeasured, in which engines learn whether waits pay.
WARM_UP = 0.5


class Fleet(NamedTuple):
    num_engines: int
    num_requests: int  # in each engine
    k: int
    step_s: float  # without prompts
    prompt_token_s: float = 0.0
    link_s: float = 0.0  # what the network adds to a round trip
    options: ClientOptions = ClientOptions()


class Run(NamedTuple):
    """The arrays have an entry for each step of each request."""

    places: NDArray[np.int64]  # of the first token that it committed
    num_tokens: NDArray[np.int64]
    gaps_s: NDArray[np.float64]  # its whole time
    waits_s: NDArray[np.float64]  # the part of that which the engine spent on drafts
    totals: dict[str, float]  # of the service and its engines, over the measured time


class Family(NamedTuple):
    """Engines with one target."""

    fleet: Fleet
    traffic: Traffic
    vocabulary: Vocabulary


def simulate(
    fleet: Fleet, traffic: Traffic, model: RecordedModel, replica: Replica | None, num_steps: int
) -> Run:
    """Measure for the time of about this many steps. With no `replica`, the engines draft alone."""
    return simulate_mixed([Family(fleet, traffic, model.vocabulary)], model, replica, num_steps)[0]


def simulate_mixed(
    families: Sequence[Family], model: RecordedModel, replica: Replica | None, num_steps: int
) -> list[Run]:
    """All families share the replica. Each gets a run of its own, with the totals of all."""
    with contextlib.ExitStack() as stack:
        timeline = Timeline()
        service = TimedService(timeline, model, replica)
        by_family: list[list[_Target]] = []
        couriers = []
        for fleet, traffic, vocabulary in families:
            by_family.append([])
            for number in range(fleet.num_engines):
                engine = SimulatedEngine(
                    vocabulary, fleet.k, fleet.options, fleet.num_requests, timeline.monotonic
                )
                stack.callback(engine.memory.close)
                wire = Wire(service, delay_s=(ROUND_TRIP_S + fleet.link_s) / 2)
                poll_s = POLL_SHARE * fleet.step_s / 2
                couriers.append(TimedCourier(timeline, engine, wire, poll_s))
                target = _Target(timeline, fleet, engine, traffic, number, model.window)
                by_family[-1].append(target)
        targets = list(itertools.chain.from_iterable(by_family))
        slowest = max((family.fleet for family in families), key=lambda each: each.step_s)
        stack.callback(timeline.close)

        def totals() -> dict[str, float]:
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

        _let_it_read(timeline, service, slowest)
        for target in targets:
            target.is_held = False
        _run_steps(timeline, slowest, targets, round(WARM_UP * num_steps))
        before = totals()
        for target in targets:
            target.steps.clear()
        _run_steps(timeline, slowest, targets, num_steps)
        change = {name: total - before[name] for name, total in totals().items()}
    return [_run_of(own, change) for own in by_family]


def _run_of(targets: list[_Target], totals: dict[str, float]) -> Run:
    steps = [step for target in targets for step in target.steps]
    places, num_tokens, gaps_s, waits_s = np.reshape(steps, (-1, 4)).T
    return Run(places.astype(np.int64), num_tokens.astype(np.int64), gaps_s, waits_s, totals)


def _let_it_read(timeline: Timeline, service: TimedService, fleet: Fleet) -> None:
    """A real service reads an answer as it is written. These answers began before the run did."""
    num_read = 0.0
    timeline.run(fleet.link_s * 4 + 3 * READING_STEPS * fleet.step_s)
    for _ in range(MAX_READING_ROUNDS):
        num_read_before = num_read
        num_read = service.core.all_totals()["prefill_tokens"]
        if num_read == num_read_before:
            return
        timeline.run(READING_STEPS * fleet.step_s)


def _run_steps(timeline: Timeline, fleet: Fleet, targets: list[_Target], count: int) -> None:
    end = sum(each.engine.num_steps for each in targets) + count * len(targets)
    while sum(each.engine.num_steps for each in targets) < end:
        timeline.run(fleet.step_s)


class _Target:
    """One engine's. It verifies all k positions of each request, and pays for new prompts."""

    def __init__(
        self,
        timeline: Timeline,
        fleet: Fleet,
        engine: SimulatedEngine,
        traffic: Traffic,
        number: int,
        window: int,
    ) -> None:
        self.engine = engine
        self.is_held = True  # It has its first requests, and commits no tokens yet.
        self.steps: list[tuple[int, int, float, float]] = []  # as the arrays of `Run`
        self._fleet = fleet
        self._phase = number / fleet.num_engines
        self._batch = ReplayBatch(engine, fleet.k)
        count = fleet.num_engines * fleet.num_requests
        self._idle_lanes = [traffic.lane(n, count) for n in range(number, count, fleet.num_engines)]
        self._lanes: dict[int, Iterator[Request]] = {}  # by the tag of each one's running request
        self._places: dict[int, int] = {}  # by tag, of the next token
        self._window = window
        self._unsaid: dict[int, list[int]] = {}  # by tag: see `_admit`
        self._tags = itertools.count()
        self._process = Process(timeline)
        engine.wait = waiting_in(self._process)
        timeline.start(self._process, self._run)

    def _run(self) -> None:
        fleet = self._fleet
        # The courier has met the service by then.
        self._process.sleep(fleet.link_s * 4 + READING_STEPS * fleet.step_s)
        self._admit()
        while self.is_held or any(self._unsaid.values()):
            said = {tag: tokens[:MAX_UPDATE_TOKENS] for tag, tokens in self._unsaid.items()}
            self._unsaid = {tag: tokens[MAX_UPDATE_TOKENS:] for tag, tokens in self._unsaid.items()}
            self.engine.propose(said, fleet.k)
            self._process.sleep(READING_STEPS * fleet.step_s)
        self._process.sleep(self._phase * fleet.step_s)
        while True:
            self._step()

    def _step(self) -> None:
        fleet = self._fleet
        timeline = self._process.timeline
        started = timeline.now
        self._process.sleep(fleet.step_s + self._admit() * fleet.prompt_token_s)
        verified_at = timeline.now
        self._process.sleep(DEVICE_S)
        verified = self._batch.verify()
        ended = self._batch.propose()
        for _, tag, _, tokens in verified:
            step = (
                self._places[tag],
                len(tokens),
                timeline.now - started,
                timeline.now - verified_at,
            )
            self.steps.append(step)
            self._places[tag] += len(tokens)
        for tag in ended:
            self._idle_lanes.append(self._lanes.pop(tag))
            del self._places[tag]

    def _admit(self) -> int:
        """Fill the batch. Return the number of prompt tokens that the prefix cache lacks."""
        num_tokens = 0
        while self._idle_lanes:
            tag = next(self._tags)
            self._lanes[tag] = self._idle_lanes.pop()
            request = next(self._lanes[tag])
            # An answer that began before the run has partly filled its window since that last slid.
            # If all windows began half full, a short run would see no slide, or all at once.
            num_opened = len(request.prompt) - request.num_done % (self._window // 2)
            if self.is_held:
                self._unsaid[tag] = request.prompt[num_opened:]
            self._batch.add(tag, request.prompt[:num_opened], request.output, **request.options)
            self._places[tag] = request.first_place
            num_tokens += len(request.prompt) - request.options["num_cached_tokens"]
        return num_tokens
