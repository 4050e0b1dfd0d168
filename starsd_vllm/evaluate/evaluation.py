"""Replays one model's traffic for every contender, and finds each one's speed at each load."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from starsd_vllm.evaluate import speed
from starsd_vllm.evaluate.contenders import Contenders
from starsd_vllm.evaluate.costs import MEDIUM, Load
from starsd_vllm.evaluate.engines import Engines
from starsd_vllm.evaluate.head import Estimate
from starsd_vllm.evaluate.options import DEFAULT_ENGINES, EvalOptions
from starsd_vllm.evaluate.recording import Recording, record
from starsd_vllm.evaluate.replay import AT_ONCE
from starsd_vllm.evaluate.rival import Fleet, replaying_suffix
from starsd_vllm.evaluate.routing import PREFIX, ROUND_ROBIN
from starsd_vllm.evaluate.speed import Served, Speed
from starsd_vllm.evaluate.spool import Progress, Spool
from starsd_vllm.evaluate.verdict import (
    HEAD,
    MEMORY,
    MIX,
    MODEL,
    PLAIN,
    SUFFIX,
    WITH_HEAD,
    Case,
)
from starsd_vllm.protocol.tokens import NO_TOKEN

# For the report's plots, beside the values that were asked for.
FLEET_SIZES, DRAFT_LENGTHS = (1, 4, 16, 64), (1, 2, 4, 8, 16)
# A long log is replayed in larger batches, which is several times as fast.
LONG_LOG_TOKENS, LONG_LOG_AT_ONCE = 200_000, 128
ONE_ENGINE = Fleet(1, ROUND_ROBIN)


@dataclass
class Figures:
    """One contender's results on one fleet."""

    by_k: dict[int, float]  # tokens per step
    by_tokens_seen: list[tuple[int, float]]
    speeds: dict[Load, Speed]


@dataclass
class Evaluation:
    traffic: Spool
    k: int
    fleets: list[Fleet]  # that are judged. The first is the main one.
    loads: list[Load]
    ours: dict[str, Figures]  # which do not depend on the fleet
    suffix: dict[Fleet, Figures]
    # Beside a head: its tokens per step, and the gain in those, both at the head's own k.
    head: tuple[int, float, float] | None

    @property
    def main(self) -> Case:
        load = next((each for each in self.loads if each.name == MEDIUM), self.loads[0])
        return self.case(self.fleets[0], load)

    def case(self, fleet: Fleet, load: Load) -> Case:
        return Case(
            *fleet, load, {name: each.speeds[load] for name, each in self.of(fleet).items()}
        )

    def of(self, fleet: Fleet) -> dict[str, Figures]:
        return {PLAIN: self.ours[PLAIN], SUFFIX: self.suffix[fleet]} | self.ours


def evaluate(
    options: EvalOptions,
    traffic: Spool,
    contenders: Contenders,
    loads: list[Load],
    head_rates: tuple[float, ...] = (),
    new_bar: Callable[[str], Progress] = lambda label: lambda part: None,
) -> Evaluation:
    k, fleets = options.num_speculative_tokens, _fleets(options)
    plotted = [_fleet(size, fleets[0].routing) for size in FLEET_SIZES] * bool(options.report)
    replayed = list(dict.fromkeys(fleets + plotted))
    is_long = traffic.num_answer_tokens > LONG_LOG_TOKENS
    at_once = options.concurrency or (LONG_LOG_AT_ONCE if is_long else AT_ONCE)
    # A head's confidences are not known, so beside one nobody adapts.
    may_adapt = options.adaptive_verification and not head_rates
    figures_of = functools.partial(_figures, k=k, loads=loads, may_adapt=may_adapt)
    ours, suffix, head = dict[str, Figures](), dict[Fleet, Figures](), None
    *bars, rivals_bar = map(new_bar, [*contenders, SUFFIX])
    with replaying_suffix(traffic, replayed, at_once) as recording_of:
        recordings = {}
        for (name, start), bar in zip(contenders.items(), bars, strict=True):
            with start() as drafter:
                recordings[name] = record(traffic, [drafter], at_once, ROUND_ROBIN, bar)
        owns = {MIX: recordings[MEMORY]}
        if head_rates or MODEL in recordings:
            alone, bar = [Engines(NO_TOKEN, has_scope=False)], new_bar("no scope")
            owns[MODEL] = record(traffic, alone, at_once, ROUND_ROBIN, bar)
        for name, recording in recordings.items():
            fleet_of_model = options, fleets[0].num_engines, traffic.prompt_ratio
            served = Served(recording, owns[name], *fleet_of_model) if name in owns else None
            ours[name] = figures_of(recording, served)
        if head_rates:
            for setup, each in zip(WITH_HEAD, (owns[MODEL], owns[MIX]), strict=True):
                estimate = Estimate(each, head_rates)
                ours[setup] = _by_head(estimate, loads, options.head_ms, is_alone=False)
            ours[HEAD] = _by_head(estimate, loads, options.head_ms, is_alone=True)
            head = len(head_rates), 1 + sum(head_rates), estimate.gain()
        tokens = recording.num_tokens
        plain = {each: speed.at_fixed_k(tokens, tokens, each, 0) for each in loads}
        ours[PLAIN] = Figures({}, [], plain)
        for number, fleet in enumerate(reversed(replayed)):
            rivals_bar(number / len(replayed))
            needed = loads if fleet in fleets else []
            suffix[fleet] = figures_of(recording_of(fleet), None, loads=needed)
    return Evaluation(traffic, k, fleets, loads, ours, suffix, head)


def _fleets(options: EvalOptions) -> list[Fleet]:
    routings = [options.routing] if options.routing else [ROUND_ROBIN, PREFIX]
    fleets = [_fleet(options.engines or DEFAULT_ENGINES, routing) for routing in routings]
    return list(dict.fromkeys(fleets + [ONE_ENGINE] * (options.engines is None)))


def _fleet(num_engines: int, routing: str) -> Fleet:
    return Fleet(num_engines, routing) if num_engines > 1 else ONE_ENGINE


def _figures(
    recording: Recording, served: Served | None, *, k: int, loads: Sequence[Load], may_adapt: bool
) -> Figures:
    best = served.best if served else functools.partial(speed.best, recording)
    return Figures(
        {each: recording.tokens_per_step(each) for each in sorted({k, *DRAFT_LENGTHS})},
        recording.by_tokens_seen(k),
        {load: best(load, may_adapt=may_adapt) for load in loads},
    )


def _by_head(
    estimate: Estimate, loads: Sequence[Load], head_ms: float, *, is_alone: bool
) -> Figures:
    speeds = estimate.best(loads, head_ms, is_alone=is_alone)
    return Figures({}, [], dict(zip(loads, speeds, strict=True)))
