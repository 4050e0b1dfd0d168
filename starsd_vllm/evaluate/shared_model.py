"""Finds the speed of engines that share a draft model, at their best k and number of replicas.

A replay waits for every draft, but a real engine does not. So replays give two bounds for every
part of a log: the steps that it takes if all of the model's drafts come in time, and the steps that
engines take with none of them. A short simulation of one replica then shows how far between the two
a real service gets. That is the replica's `Pace`, and it is applied to the whole log.

For example, if some tokens take 100 steps without the model, 60 with all of its drafts and 70 in
the simulation, the replica delivers a share of 0.75. The simulation is compared with both bounds on
the very tokens that it ran, so it matters little which tokens those were.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from starsd_vllm.evaluate.engine_model import EngineModel
from starsd_vllm.evaluate.replay import RECORDED_K, Ints, Recording, steps_of_runs
from starsd_vllm.evaluate.simulator.device import RecordedModel, ReplicaSpec
from starsd_vllm.evaluate.simulator.fleet import Run, SimulatedFleet, simulate
from starsd_vllm.evaluate.simulator.traffic import Traffic
from starsd_vllm.evaluate.speed import Speed, at_each_k, score

# A simulation may take about as long as this many steps of single requests. Beyond its requests,
# each step of an engine counts as ENGINE_OVERHEAD more.
REQUEST_STEPS = 40_000
ENGINE_OVERHEAD = 8
# Whatever that allows, each engine takes a number of measured steps between these two.
MIN_STEPS = 60
MAX_STEPS = 240

# The search for the number of replicas starts with this many sessions on each.
FIRST_SESSIONS = 128
# A replica never gets more sessions than this, which would take all of its host thread's time.
MAX_SESSIONS = 1024
# Nor does it get more engines than this, since each engine takes two threads to simulate.
MAX_ENGINES = 128
# Each token of a draft costs a pass, so a short k can pay under adaptive verification too.
ADAPTIVE_KS = (2, 4, RECORDED_K)


class Pace(NamedTuple):
    """How well a replica keeps up with its engines."""

    # The steps that it saves, over those that all of the model's drafts would save. Below 0, its
    # guesses do harm.
    share: float
    wait_s: float  # the mean time that an engine spends on drafts in a step


# The search for k starts at the k that would be best at this pace.
FIRST_PACE = Pace(share=0.6, wait_s=0.0)
PERFECT_PACE = Pace(share=1.0, wait_s=0.0)
# The pace where there is no step to measure, since nearly all answers have only one token.
_NO_PACE = Pace(share=0.0, wait_s=0.0)


class Pacer(NamedTuple):
    """Simulates a replica on some traffic, and measures its pace."""

    traffic: Traffic
    model: RecordedModel
    # The `run_ends` of two recordings of the same traffic: with all of the model's drafts, and with
    # only the engines' own.
    full_run_ends: Ints
    own_run_ends: Ints

    def run(self, fleet: SimulatedFleet, replica: ReplicaSpec | None) -> Run:
        """Simulate the fleet for as many steps as are affordable and useful."""
        affordable = REQUEST_STEPS // (fleet.num_engines * (ENGINE_OVERHEAD + fleet.num_requests))
        # More steps would only go over the same text again.
        useful = self.traffic.num_positions // (fleet.num_engines * fleet.num_requests)
        num_steps = min(max(min(affordable, useful), MIN_STEPS), MAX_STEPS)
        return simulate(fleet, self.traffic, self.model, replica, num_steps)

    def pace_of(self, run: Run, k: int) -> Pace:
        num_steps = len(run.positions)
        if not num_steps:
            return _NO_PACE
        full = _steps_for_same_tokens(run, self.full_run_ends, k)
        own = _steps_for_same_tokens(run, self.own_run_ends, k)
        share = (own - num_steps) / (own - full) if own > full else 0.0
        return Pace(share=min(max(share, -1.0), 1.0), wait_s=float(run.waits_s.mean()))


def _steps_for_same_tokens(run: Run, run_ends: Ints, k: int) -> float:
    """The steps that a recording takes for the tokens that the simulation committed.

    The recording's steps are spread evenly over the tokens between two of its `run_ends`.
    """
    bounds = np.append(0, run_ends)
    steps_so_far = np.append(0, steps_of_runs(np.diff(bounds), k).cumsum())
    before = np.interp(run.positions, bounds, steps_so_far)
    after = np.interp(run.positions + run.num_tokens, bounds, steps_so_far)
    return float((after - before).sum())


class Bounds(NamedTuple):
    """The two extreme speeds at one setting: one k, with or without adaptive verification."""

    full: Speed  # if all of the model's drafts come in time
    own: Speed  # if the engines have only their own drafts


def bounds_of(
    full: Recording, own: Recording, engine: EngineModel, *, may_adapt: bool
) -> list[Bounds]:
    """The bounds for each setting that the engine allows, up to the k that was recorded."""
    adaptive_ks = ADAPTIVE_KS if may_adapt else ()
    pairs = map(Bounds, at_each_k(full, engine, adaptive_ks), at_each_k(own, engine, adaptive_ks))
    return [each for each in pairs if each.full.k <= RECORDED_K]


@dataclass
class ServicePlanner:
    """Searches for the setting and the number of replicas at which a shared model pays best.

    In these methods, a `choice` is the bounds of one setting, and `count` is a number of replicas.
    """

    pacer: Pacer
    replica: ReplicaSpec
    cost: float  # of a replica's hardware, counted in engines
    link_s: float = 0.0  # what the network adds to a round trip
    sync_s: float = 0.0  # what an engine loses in each step, if it blocks
    max_sessions: float = MAX_SESSIONS  # of one replica
    _paces: dict[object, Pace] = field(default_factory=dict)  # that have been simulated

    def best(self, choices: Sequence[Bounds], num_engines: int) -> Speed:
        """The best speed that a local search finds: first over k, and then over replicas.

        Trying everything would be too slow, since each speed takes a simulation.
        """
        choice = self._best_at(FIRST_PACE, choices, num_engines, count=1)
        engine = choice.full.engine
        fewest = self.fewest_replicas(engine, num_engines)
        count = max(fewest, math.ceil(num_engines * engine.batch_size / FIRST_SESSIONS))
        best = self.speed(choice, num_engines, count)

        # Shorten k for as long as that helps.
        while shorter := [each for each in choices if each.full.k < choice.full.k]:
            pace = self.pace(choice, num_engines, count)
            other = self._best_at(pace, shorter, num_engines, count)
            better = self._faster_than(best, other, num_engines, count)
            if better is None:
                break
            choice = other
            best = better

        # Double the replicas for as long as that helps. If it never does, halve them likewise.
        for factor in (2, 0.5):
            while True:
                other_count = max(fewest, math.ceil(best.num_replicas * factor))
                better = self._faster_than(best, choice, num_engines, other_count)
                if better is None:
                    break
                best = better
            if best.num_replicas != count:
                break
        return best

    def fewest_replicas(self, engine: EngineModel, num_engines: int) -> int:
        """The fewest replicas that have a session for every running request."""
        sessions_each = max(min(self.replica.num_slots, self.max_sessions), 1)
        engines_each = min(sessions_each / engine.batch_size, MAX_ENGINES)
        # A rounding error in a whole quotient must not add a replica.
        return math.ceil(num_engines / engines_each - 1e-9)

    def speed(self, choice: Bounds, num_engines: int, count: int) -> Speed:
        """The speed at the pace that the simulator finds."""
        return self.speed_at(choice, self.pace(choice, num_engines, count), num_engines, count)

    def speed_at(self, choice: Bounds, pace: Pace, num_engines: int, count: int) -> Speed:
        """The speed at a given pace, between the two bounds, with the replicas' GPUs counted."""
        full, own = choice
        num_steps = own.num_steps + pace.share * (full.num_steps - own.num_steps)
        ms = own.ms + pace.share * (full.ms - own.ms)
        return full._replace(
            num_steps=num_steps,
            ms=ms + num_steps * 1000 * (pace.wait_s + self.sync_s),
            num_replicas=count,
            service_share=count * self.cost / num_engines,
        )

    def pace(self, choice: Bounds, num_engines: int, count: int) -> Pace:
        """Simulate one replica. That is done with no scope, which is taken not to change a pace."""
        if not self.pacer.traffic.num_positions:
            return _NO_PACE
        fleet = self.fleet_of(choice, num_engines, count)
        batch_size = choice.full.engine.batch_size
        key = fleet.num_engines, fleet.num_requests, batch_size, fleet.k, choice.full.is_adaptive
        if key not in self._paces:
            run = self.pacer.run(fleet, self.replica)
            self._paces[key] = self.pacer.pace_of(run, fleet.k)
        return self._paces[key]

    def fleet_of(self, choice: Bounds, num_engines: int, count: int) -> SimulatedFleet:
        """One replica's part of the fleet. That is enough, as replicas know nothing of each other.

        The part may have only some of each engine's requests.
        """
        full = choice.full
        engine = full.engine
        own_engines = math.ceil(num_engines / count)
        num_requests = math.ceil(num_engines * engine.batch_size / (count * own_engines))
        return SimulatedFleet(
            num_engines=own_engines,
            num_requests=num_requests,
            k=full.k,
            step_s=float(full.ms.sum() / full.num_steps.sum()) / 1000 + self.sync_s,
            # The requests of other replicas hold up the engine with their prompts too.
            prompt_token_s=engine.prompt_token_ms / 1000 * engine.batch_size / num_requests,
            link_s=self.link_s,
        )

    def _best_at(
        self, pace: Pace, choices: Sequence[Bounds], num_engines: int, count: int
    ) -> Bounds:
        """The choice that would be fastest if all of them had this pace."""
        return min(choices, key=lambda each: score(self.speed_at(each, pace, num_engines, count)))

    def _faster_than(
        self, best: Speed, choice: Bounds, num_engines: int, count: int
    ) -> Speed | None:
        """This choice's speed, if it beats `best`. It is not simulated if no pace would do so."""
        if score(self.speed_at(choice, PERFECT_PACE, num_engines, count)) >= score(best):
            return None
        speed = self.speed(choice, num_engines, count)
        return speed if score(speed) < score(best) else None
