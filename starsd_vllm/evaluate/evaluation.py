"""Replays one model's traffic for every contender, and finds each one's speed at each load.

`evaluate` drives the whole package, from a log that has been read to the cases that are judged. A
*load* is an `EngineModel` at one batch size, and a `Case` has every contender's best speed for one
fleet at one load.

The work is shared where it can be. Most contenders have the same steps in any fleet, so they are
replayed once. Only `suffix` is replayed for each fleet, and only a shared draft model is simulated
for each number of engines.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from starsd_vllm.cost import Cost
from starsd_vllm.engine.draft_length import USUAL_K
from starsd_vllm.evaluate import speed
from starsd_vllm.evaluate.contenders import Contenders, FleetDrafter
from starsd_vllm.evaluate.conversation import Progress, Spool
from starsd_vllm.evaluate.costs import Costs
from starsd_vllm.evaluate.engine_model import EngineModel, Workload, counted_answers, workload_of
from starsd_vllm.evaluate.head import BesideDraftModel, HeadEstimate
from starsd_vllm.evaluate.options import DEFAULT_ENGINES, MEDIUM, EvalOptions
from starsd_vllm.evaluate.replay import AT_ONCE, Recording, record
from starsd_vllm.evaluate.routing import PREFIX, ROUND_ROBIN
from starsd_vllm.evaluate.shared_model import Pacer, ServicePlanner, bounds_of
from starsd_vllm.evaluate.simulator.traffic import Traffic
from starsd_vllm.evaluate.speed import Speed
from starsd_vllm.evaluate.suffix import RoutedFleet, replaying_suffix
from starsd_vllm.evaluate.synthetic import acceptance_of, invented_pacer
from starsd_vllm.evaluate.verdict import (
    DRAFT_MODEL,
    HEAD,
    LABELS,
    MEMORY,
    MIX,
    MODEL,
    PLAIN,
    SERVED,
    SUFFIX,
    WITH_DRAFT_MODEL,
    WITH_HEAD,
    Case,
    has_shared_model,
)
from starsd_vllm.protocol.tokens import NO_TOKEN

# The report's plots show these values, beside those that were asked for.
FLEET_SIZES = (1, 4, 16, 64)
DRAFT_LENGTHS = (1, 2, 4, 8, 16)
# A log with more answer tokens than this is replayed in larger batches, which is several times as
# fast.
LONG_LOG_TOKENS = 200_000
LONG_LOG_AT_ONCE = 128
ONE_ENGINE = RoutedFleet(1, ROUND_ROBIN)
# Our drafter with no scope and no model. It is replayed only to build other contenders' figures on,
# and is never advised.
ALONE = "no scope"
# For each contender with a shared draft model: what its engines are without that model's drafts.
WITHOUT_MODEL = {MODEL: ALONE, MIX: MEMORY}
# Why vLLM's `draft_model` is left out, if the draft model was replayed only in the service.
NOT_LOCAL = "it has another tokenizer than the target, and vLLM does not translate"

# Takes a label, and starts a progress bar.
NewBar = Callable[[str], Progress]
# Speeds by load, and then by contender.
Speeds = dict[EngineModel, dict[str, Speed]]


@dataclass
class Figures:
    """One contender's tokens per step."""

    by_k: dict[int, float]
    by_tokens_seen: list[tuple[int, float]]  # see `Recording.by_tokens_seen`


class HeadFigures(NamedTuple):
    """The operator's head at its own k, and what our drafter adds to it there."""

    k: int
    tokens_per_step: float  # of the head alone
    estimated_gain: float  # the tokens per step with our drafter and a scope, over those


@dataclass
class Evaluation:
    """All that was found for one model's traffic."""

    traffic: Spool
    k: int  # at which the tokens per step are reported. Each speed has its own best k.
    fleets: list[RoutedFleet]  # that are judged. The first is the main one.
    loads: list[EngineModel]
    costs: Costs
    gpu_price: float | None
    cases: dict[tuple[RoutedFleet, EngineModel], Case]
    others: dict[str, Figures]  # of the contenders whose drafts do not depend on the fleet
    suffix: dict[RoutedFleet, Figures]  # for the fleets that are judged or plotted
    head: HeadFigures | None

    @property
    def main(self) -> Case:
        """The case that the verdict is for: the first fleet, at the medium or the first load."""
        load = next((each for each in self.loads if each.name == MEDIUM), self.loads[0])
        return self.cases[self.fleets[0], load]

    def of(self, fleet: RoutedFleet) -> dict[str, Figures]:
        """Every replayed contender's tokens per step in this fleet."""
        return {SUFFIX: self.suffix[fleet]} | self.others


def evaluate(
    options: EvalOptions,
    traffic: Spool,
    contenders: Contenders,
    costs: Costs,
    head_rates: tuple[float, ...] = (),
    new_bar: NewBar = lambda label: lambda part: None,
) -> Evaluation:
    """Compare the contenders, `suffix` and plain decoding on this traffic.

    `head_rates` has the acceptance rates of the operator's head, if the engines run one.
    """
    k = options.num_speculative_tokens
    fleets = _judged_fleets(options)
    main_fleet = fleets[0]
    plotted = [_fleet(size, main_fleet.routing) for size in FLEET_SIZES] if options.report else []
    suffix_fleets = list(dict.fromkeys(fleets + plotted))
    is_long = traffic.num_answer_tokens > LONG_LOG_TOKENS
    at_once = options.concurrency or (LONG_LOG_AT_ONCE if is_long else AT_ONCE)
    workload = workload_of(traffic, main_fleet)
    loads = costs.loads(options.batch_size, workload)
    modelless = [name for name in contenders.starts if name not in (DRAFT_MODEL, *SERVED)]
    # A head's confidences are not known, so with a head, every contender runs at a fixed k.
    may_adapt = options.adaptive_verification and not head_rates

    with replaying_suffix(traffic, suffix_fleets, at_once) as suffix_recording_of:
        recordings = replay_each(
            traffic, contenders, at_once, new_bar, beside_head=bool(head_rates)
        )

        # The contenders whose steps are the same in every fleet.
        speeds = {load: _modelless_speeds(recordings, modelless, load, may_adapt) for load in loads}
        head = None
        if head_rates:
            head = _add_head(speeds, recordings, head_rates, options.head_ms)

        # The draft model, in each engine and in a service.
        served: dict[int, Speeds] = {}
        no_local = ""
        if has_shared_model(recordings):
            no_local = costs.why_not_local(workload) if DRAFT_MODEL in recordings else NOT_LOCAL
            if not no_local:
                _add_local_draft_model(speeds, recordings, costs, may_adapt)
            pacer = pacer_of(traffic, main_fleet, workload, contenders, recordings, costs.window())
            planner = ServicePlanner(
                pacer,
                costs.replica(pacer.model.window),
                cost=1 / costs.num_gpus,
                link_s=options.link_ms / 1000,
            )
            sizes = list(dict.fromkeys(fleet.num_engines for fleet in fleets))
            bar = new_bar("Simulating")
            served = _served_speeds(planner, recordings, loads, sizes, may_adapt, bar)

        # `suffix` completes each fleet's cases. Its background replays start at the first fleet.
        suffix = {}
        cases = {}
        bar = new_bar(LABELS[SUFFIX])
        for number, fleet in enumerate(reversed(suffix_fleets)):
            bar(number / len(suffix_fleets))
            recording = suffix_recording_of(fleet)
            suffix[fleet] = _figures(recording, k)
            if fleet not in fleets:
                continue
            own_workload = workload if fleet == main_fleet else workload_of(traffic, fleet)
            for load in loads:
                found = {SUFFIX: speed.best(recording, load, may_adapt=may_adapt)} | speeds[load]
                if served:
                    found |= served[fleet.num_engines][load]
                found = {name: each.with_prompts_of(own_workload) for name, each in found.items()}
                cases[fleet, load] = Case(fleet.num_engines, fleet.routing, load, found, no_local)

    # A draft model has read only the counted half, so its drafts for the first half mean nothing.
    others = {
        name: _figures(recordings[name], k, only_counted=name not in modelless)
        for name in contenders.starts
    }
    return Evaluation(
        traffic=traffic,
        k=k,
        fleets=fleets,
        loads=loads,
        costs=costs,
        gpu_price=options.gpu_price,
        cases=cases,
        others=others,
        suffix=suffix,
        head=head,
    )


def replay_each(
    traffic: Spool, contenders: Contenders, at_once: int, new_bar: NewBar, *, beside_head: bool
) -> dict[str, Recording]:
    """Record each contender, and ALONE too if a head or a shared draft model needs it."""
    recordings = {}
    for name, start in contenders.starts.items():
        with start() as drafter:
            bar = new_bar(LABELS.get(name, name))  # A benchmark may add contenders of its own.
            recordings[name] = record(traffic, [drafter], at_once, ROUND_ROBIN, bar)
    if DRAFT_MODEL in recordings:
        recordings[DRAFT_MODEL].is_ours = False
    if beside_head or has_shared_model(recordings):
        alone = FleetDrafter(NO_TOKEN, has_scope=False)
        recordings[ALONE] = record(traffic, [alone], at_once, ROUND_ROBIN, new_bar("n-gram drafts"))
    return recordings


def pacer_of(
    traffic: Spool,
    fleet: RoutedFleet,
    workload: Workload,
    contenders: Contenders,
    recordings: Mapping[str, Recording],
    window: int,
) -> Pacer:
    """Prepare the simulation of the shared draft model.

    If the model's candidates were recorded, the simulation runs on the log itself. Otherwise it
    runs on invented text with the same acceptance rate, and only then is `window` used.
    """
    if contenders.model:
        return Pacer(
            traffic=Traffic(counted_answers(traffic, fleet)),
            model=contenders.model,
            full_run_ends=recordings[MODEL].run_ends,
            own_run_ends=recordings[ALONE].run_ends,
        )
    recording = recordings.get(DRAFT_MODEL) or recordings.get(MODEL) or recordings[MIX]
    return invented_pacer(
        acceptance=acceptance_of(recording.tokens_per_step(USUAL_K), USUAL_K),
        prompt_ratio=workload.prompt_tokens.sum() / max(recording.num_tokens.sum(), 1),
        context=workload.context,
        window=window,
    )


def _judged_fleets(options: EvalOptions) -> list[RoutedFleet]:
    """Without `--routing`, both routers are judged. Without `--engines`, one engine is too."""
    routings = [options.routing] if options.routing else [ROUND_ROBIN, PREFIX]
    fleets = [_fleet(options.engines or DEFAULT_ENGINES, routing) for routing in routings]
    if options.engines is None:
        fleets.append(ONE_ENGINE)
    return list(dict.fromkeys(fleets))


def _fleet(num_engines: int, routing: str) -> RoutedFleet:
    """With one engine the router makes no difference, so all such fleets are the same one."""
    return RoutedFleet(num_engines, routing) if num_engines > 1 else ONE_ENGINE


def _figures(recording: Recording, k: int, *, only_counted: bool = False) -> Figures:
    by_k = {each: recording.tokens_per_step(each) for each in sorted({k, *DRAFT_LENGTHS})}
    return Figures(by_k, recording.by_tokens_seen(k, only_counted=only_counted))


def _modelless_speeds(
    recordings: Mapping[str, Recording], names: list[str], load: EngineModel, may_adapt: bool
) -> dict[str, Speed]:
    """The speeds of plain decoding, and of the named contenders, whose drafts cost nothing."""
    speeds = {PLAIN: speed.at_fixed_k(recordings[MEMORY].num_tokens, load, 0)}
    for name in names:
        speeds[name] = speed.best(recordings[name], load, may_adapt=may_adapt)
    return speeds


def _add_head(
    speeds: Speeds, recordings: Mapping[str, Recording], rates: tuple[float, ...], head_ms: float
) -> HeadFigures:
    """Add the head's speeds: with our drafter, both without a scope and with one, and alone."""
    head_cost = Cost(fixed_s=head_ms / 1000, token_s=0)
    engines = [dataclasses.replace(load, drafter=head_cost) for load in speeds]
    name_without_scope, name_with_scope = WITH_HEAD
    _add_contender(speeds, name_without_scope, HeadEstimate(recordings[ALONE], rates).best(engines))
    with_scope = HeadEstimate(recordings[MEMORY], rates)
    _add_contender(speeds, name_with_scope, with_scope.best(engines))
    _add_contender(speeds, HEAD, with_scope.best(engines, is_alone=True))
    return HeadFigures(len(rates), 1 + sum(rates), with_scope.gain())


def _add_local_draft_model(
    speeds: Speeds, recordings: Mapping[str, Recording], costs: Costs, may_adapt: bool
) -> None:
    """Add the speeds of the draft model inside each engine: alone, and with our drafter."""
    local = recordings[DRAFT_MODEL]
    engines = [costs.with_draft_model(load) for load in speeds]
    alone = [speed.best(local, engine, may_adapt=may_adapt) for engine in engines]
    _add_contender(speeds, DRAFT_MODEL, alone)
    for name, drafter in zip(WITH_DRAFT_MODEL, (ALONE, MEMORY), strict=True):
        _add_contender(speeds, name, BesideDraftModel(recordings[drafter], local).best(engines))


def _add_contender(speeds: Speeds, name: str, at_each_load: list[Speed]) -> None:
    for by_contender, each in zip(speeds.values(), at_each_load, strict=True):
        by_contender[name] = each


def _served_speeds(
    planner: ServicePlanner,
    recordings: Mapping[str, Recording],
    loads: list[EngineModel],
    fleet_sizes: list[int],
    may_adapt: bool,
    progress: Progress,
) -> dict[int, Speeds]:
    """The speeds of the contenders with a shared draft model, by the number of engines."""
    names = [name for name in SERVED if name in recordings]
    speeds: dict[int, Speeds] = {size: {load: {} for load in loads} for size in fleet_sizes}
    for number, load in enumerate(loads):
        progress(number / len(loads))
        for name in names:
            own = recordings[WITHOUT_MODEL[name]]
            choices = bounds_of(recordings[name], own, load, may_adapt=may_adapt)
            for size in fleet_sizes:
                speeds[size][load][name] = planner.best(choices, size)
    return speeds
