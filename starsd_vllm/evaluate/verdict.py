"""Says what to run, from each contender's speed. `bench` and `plan` go by this too."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from starsd_vllm.evaluate.costs import ENGINES_PER_REPLICA, MIN_GAIN, Load
from starsd_vllm.evaluate.routing import PREFIX
from starsd_vllm.evaluate.speed import Speed, interval

PLAIN, SUFFIX, HEAD = RIVALS = "plain", "suffix", "head"
MEMORY, BESIDE_HEAD, MODEL, MIX = "memory", "memory beside the head", "model", "model+memory"
NO_SCOPE_BESIDE_HEAD, NOTHING = "history beside the head", "nothing"
WITH_HEAD = NO_SCOPE_BESIDE_HEAD, BESIDE_HEAD

# A scope lets users learn of each other's answers, and a draft model takes an accelerator. So of
# the set-ups that pass, the first here is advised, unless a later one is this much faster.
SIMPLEST_FIRST, MIN_LEAD = (*WITH_HEAD, MEMORY, MODEL, MIX), 1.02

NAMES = {
    PLAIN: "plain decoding",
    SUFFIX: "vLLM's suffix",
    HEAD: "your head",
    MEMORY: "memory alone",
    NO_SCOPE_BESIDE_HEAD: "the drafter beside your head",
    BESIDE_HEAD: "memory beside your head",
    MODEL: "the draft model with no scope",
    MIX: "the draft model with memory",
}


class Case(NamedTuple):
    """A fleet at a load, with each contender at its best."""

    num_engines: int
    routing: str
    load: Load
    speeds: Mapping[str, Speed]

    @property
    def rival(self) -> str:
        """The strongest that needs no service."""
        return max((name for name in RIVALS if name in self.speeds), key=self._over_plain)

    @property
    def ours(self) -> str:
        """The set-up of ours to advise, or else the one that comes closest."""
        names = [name for name in SIMPLEST_FIRST if name in self.speeds]
        fastest = max(names, key=self._over_plain)
        least = max(MIN_GAIN, self.gain(fastest) / MIN_LEAD)
        return next((name for name in names if self.gain(name) >= least), fastest)

    @property
    def advised(self) -> str:
        if self.gain(self.ours) >= MIN_GAIN:
            return self.ours
        return self.rival if self._over_plain(self.rival) >= MIN_GAIN else PLAIN

    @property
    def setup(self) -> str:
        return NOTHING if self.advised in RIVALS else self.advised

    @property
    def interval(self) -> tuple[float, float] | None:
        return interval(self.speeds[self.ours], self.speeds[self.rival])

    def gain(self, name: str) -> float:
        return self._over_plain(name) / self._over_plain(self.rival)

    def gain_with_prompts(self, name: str, over: str, prompt_ratio: float) -> float:
        """The gain once the time for prompts is counted, which no draft shortens."""
        load = self.load
        plain_ms, prompt_ms = load.verify_ms(0) / load.batch_size, prompt_ratio * load.token_ms
        ours, theirs = (plain_ms / self._over_plain(each) + prompt_ms for each in (name, over))
        return float(theirs / ours)

    def _over_plain(self, name: str) -> float:
        return self.speeds[name].over_plain


def gpus_saved(gain: float) -> float:
    """How many of a hundred decoding GPUs this gain would free."""
    return 100 * (1 - 1 / gain)


def text_of(case: Case) -> str:
    gain, ours, rival = case.gain(case.ours), NAMES[case.ours], NAMES[case.rival]
    ratios = savings = ""
    if bounds := case.interval:
        ratios = " ({:.2f} to {:.2f})".format(*bounds)
        savings = " ({:.0f} to {:.0f})".format(*map(gpus_saved, bounds))
    compared = f"{gain:.2f} times{ratios} the tokens a second of {rival}"
    compared += ", by an estimate" * (case.ours in WITH_HEAD)
    size = case.load.batch_size
    where = f"At {size} request{'s' * (size > 1)} an engine, {fleet_of(case)}"
    if case.setup != NOTHING:
        count = math.ceil(case.num_engines / ENGINES_PER_REPLICA)
        gpu = f"takes {f'{count} GPUs' if count > 1 else 'a GPU'} of its own"
        gpu = gpu if case.ours in (MODEL, MIX) else "needs no GPU"
        needs = "it needs no service" if case.ours == WITH_HEAD[0] else f"the service {gpu}"
        return (
            f"Deploy {ours}. {where}, expect {compared}. That saves {gpus_saved(gain):.0f} GPUs in "
            f"a hundred{savings}, and {needs}."
        )
    advice = "Do not deploy, and do not speculate at this load."
    if case.advised != PLAIN:
        advice = (
            f"Do not deploy. {'Keep' if case.rival == HEAD else 'Use'} {rival}, which makes "
            f"{case.speeds[case.rival].over_plain:.2f} times the tokens a second of plain decoding."
        )
    return f"{advice} {where}, {ours} makes {compared}. We advise it from {MIN_GAIN:.2f}."


def fleet_of(case: Case) -> str:
    if case.num_engines == 1:
        return "on one engine"
    router = "prefix-aware" if case.routing == PREFIX else case.routing
    return f"on {case.num_engines} engines behind a {router} router"


def briefly(case: Case) -> str:
    """One sentence on a case beside the main one."""
    outcome = "which does not pay" if case.setup == NOTHING else "which pays"
    fleet = fleet_of(case).removeprefix(f"on {case.num_engines} engines ")
    return (
        f"{fleet.capitalize()}, {NAMES[case.ours]} makes {case.gain(case.ours):.2f} times the "
        f"tokens a second of {NAMES[case.rival]}, {outcome}."
    )
