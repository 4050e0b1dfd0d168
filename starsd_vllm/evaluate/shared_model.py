"""How much of a draft model's gain a replica delivers in time, as the simulator finds it.

A replay gives two bounds for every part of a log: the steps that it takes if each draft of the
model is there in time, and the steps that engines take alone. A short simulation then shows how
far between the two a replica gets. It is compared with both bounds on the very tokens that it ran,
so it matters little which tokens those were.

The speed of engines that share a draft model, at their best k and number of replicas.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from starsd_vllm.evaluate.engine_model import EngineModel
from starsd_vllm.evaluate.replay import RECORDED_K, Ints, Recording, steps_of_runs
from starsd_vllm.evaluate.simulator.device import RecordedModel, Replica
from starsd_vllm.evaluate.simulator.fleet import Fleet, Run, simulate
from starsd_vllm.evaluate.simulator.traffic import Traffic
from starsd_vllm.evaluate.speed import Speed, at_each_k, fastest, score

# A run takes about this many requests' steps, where an engine's step counts as so many more.
REQUEST_STEPS = 40_000
ENGINE_OVERHEAD = 8
MIN_STEPS = 60
MAX_STEPS = 240


class Pace(NamedTuple):
    share: float  # of the steps that the model could save. Below 0, its guesses do harm.
    wait_s: float  # what an engine spends on drafts in a step, on average


class Pacer(NamedTuple):
    traffic: Traffic
    model: RecordedModel
    # As in a `Recording`: with all of the model's drafts, and with none.
    full_run_ends: Ints
    own_run_ends: Ints

    def run(self, fleet: Fleet, replica: Replica | None) -> Run:
        affordable = REQUEST_STEPS // (fleet.num_engines * (ENGINE_OVERHEAD + fleet.num_requests))
        # More steps would only go over the same text again.
        useful = self.traffic.num_places // (fleet.num_engines * fleet.num_requests)
        num_steps = min(max(min(affordable, useful), MIN_STEPS), MAX_STEPS)
        return simulate(fleet, self.traffic, self.model, replica, num_steps)

    def pace_of(self, run: Run, k: int) -> Pace:
        if not len(run.places):  # Nearly all of its answers have one token.
            return Pace(0.0, 0.0)
        full = _steps_over(run, self.full_run_ends, k)
        own = _steps_over(run, self.own_run_ends, k)
        share = (own - len(run.places)) / (own - full) if own > full else 0.0
        return Pace(min(max(share, -1.0), 1.0), float(run.waits_s.mean()))


def _steps_over(run: Run, run_ends: Ints, k: int) -> float:
    """The steps that a recording takes for the tokens that the simulation committed."""
    places = np.append(0, run_ends)
    num_steps = np.append(0, steps_of_runs(np.diff(places), k).cumsum())
    before = np.interp(run.places, places, num_steps)
    after = np.interp(run.places + run.num_tokens, places, num_steps)
    return float((after - before).sum())


# The search for the number of replicas starts with this many sessions on each, and never gives one
# more than the second figure, which would take all of its host thread's time.
FIRST_SESSIONS = 128
MAX_SESSIONS = 1024
# Nor does it give one more engines than this, each of which takes two threads to simulate.
MAX_ENGINES = 128
# Each token of a draft costs a pass, so a short k can pay under adaptive verification too.
ADAPTIVE_KS = (2, 4, RECORDED_K)
# The search for k starts where it would be best at this pace, and goes on to shorter ones.
FIRST_PACE = Pace(0.6, 0.0)
PERFECT_PACE = Pace(1.0, 0.0)


class Bounds(NamedTuple):
    """One way to verify drafts, with all of the model's drafts and with none."""

    full: Speed
    own: Speed


def bounds_of(
    full: Recording, own: Recording, engine: EngineModel, *, may_adapt: bool
) -> list[Bounds]:
    adaptive_ks = ADAPTIVE_KS if may_adapt else ()
    pairs = map(Bounds, at_each_k(full, engine, adaptive_ks), at_each_k(own, engine, adaptive_ks))
    return [each for each in pairs if each.full.k <= RECORDED_K]


@dataclass
class Service:
    pacer: Pacer
    replica: Replica
    cost: float  # of a replica's hardware, counted in engines
    link_s: float = 0.0
    sync_s: float = 0.0  # what an engine loses in each step, if it blocks
    max_sessions: float = MAX_SESSIONS
    _paces: dict[object, Pace] = field(default_factory=dict)

    def best(self, choices: Sequence[Bounds], num_engines: int) -> Speed:
        """Each speed takes a simulation, so this climbs: first over k, and then over replicas."""
        choice = min(
            choices, key=lambda each: score(self.speed_at(each, FIRST_PACE, num_engines, 1))
        )
        engine = choice.full.engine
        fewest = self.fewest_replicas(engine, num_engines)
        count = max(fewest, math.ceil(num_engines * engine.batch_size / FIRST_SESSIONS))
        found = self.speed(choice, num_engines, count)
        while shorter := [each for each in choices if each.full.k < choice.full.k]:
            pace = self.pace(choice, num_engines, count)
            other = min(
                shorter, key=lambda each: score(self.speed_at(each, pace, num_engines, count))
            )
            better = self._if_better(found, other, num_engines, count)
            if better is found:
                break
            choice = other
            found = better

        for factor in (2, 0.5):
            while True:
                other_count = max(fewest, math.ceil(found.num_replicas * factor))
                better = self._if_better(found, choice, num_engines, other_count)
                if better is found:
                    break
                found = better
            if found.num_replicas != count:
                break
        return found

    def fewest_replicas(self, engine: EngineModel, num_engines: int) -> int:
        """The fewest whose memory holds a session for every running request."""
        most = max(min(self.replica.num_slots, self.max_sessions), 1)
        return math.ceil(num_engines / min(most / engine.batch_size, MAX_ENGINES) - 1e-9)

    def speed(self, choice: Bounds, num_engines: int, count: int) -> Speed:
        """With `count` replicas."""
        return self.speed_at(choice, self.pace(choice, num_engines, count), num_engines, count)

    def pace(self, choice: Bounds, num_engines: int, count: int) -> Pace:
        """It is simulated with no scope, and taken to be the same with one."""
        if not self.pacer.traffic.num_places:
            return Pace(0.0, 0.0)
        fleet = self.fleet_of(choice, num_engines, count)
        size = choice.full.engine.batch_size
        key = fleet.num_engines, fleet.num_requests, size, fleet.k, choice.full.is_adaptive
        if key not in self._paces:
            self._paces[key] = self.pacer.pace_of(self.pacer.run(fleet, self.replica), fleet.k)
        return self._paces[key]

    def fleet_of(self, choice: Bounds, num_engines: int, count: int) -> Fleet:
        """One replica's part of the fleet. Replicas know nothing of each other."""
        full = choice.full
        engine = full.engine
        own_engines = math.ceil(num_engines / count)
        num_requests = math.ceil(num_engines * engine.batch_size / (count * own_engines))
        return Fleet(
            num_engines=own_engines,
            num_requests=num_requests,
            k=full.k,
            step_s=float(full.ms.sum() / full.num_steps.sum()) / 1000 + self.sync_s,
            # The requests of other replicas hold up the engine with their prompts too.
            prompt_token_s=engine.prompt_token_ms / 1000 * engine.batch_size / num_requests,
            link_s=self.link_s,
        )

    def _if_better(self, found: Speed, choice: Bounds, num_engines: int, count: int) -> Speed:
        if score(self.speed_at(choice, PERFECT_PACE, num_engines, count)) >= score(found):
            return found
        return fastest([found, self.speed(choice, num_engines, count)])

    def speed_at(self, choice: Bounds, pace: Pace, num_engines: int, count: int) -> Speed:
        full, own = choice
        num_steps = own.num_steps + pace.share * (full.num_steps - own.num_steps)
        ms = own.ms + pace.share * (full.ms - own.ms)
        return full._replace(
            num_steps=num_steps,
            ms=ms + num_steps * 1000 * (pace.wait_s + self.sync_s),
            num_replicas=count,
            service_share=count * self.cost / num_engines,
        )
