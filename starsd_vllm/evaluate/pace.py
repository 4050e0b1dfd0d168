"""How much of a draft model's gain a replica delivers in time, as the simulator finds it.

A replay gives two bounds for every part of a log: the steps that it takes if each draft of the
model is there in time, and the steps that engines take alone. A short simulation then shows how
far between the two a replica gets. It is compared with both bounds on the very tokens that it ran,
so it matters little which tokens those were.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from starsd_vllm.evaluate.recording import Ints, steps_of_runs
from starsd_vllm.evaluate.simulator.device import RecordedModel, Replica
from starsd_vllm.evaluate.simulator.fleet import Fleet, Run, simulate
from starsd_vllm.evaluate.simulator.traffic import Traffic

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
