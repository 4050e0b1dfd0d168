"""Replays one model's traffic for every contender, and finds each one's speed at each load."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from starsd_vllm.cost import Cost
from starsd_vllm.engine.draft_length import USUAL_K
from starsd_vllm.evaluate import speed
from starsd_vllm.evaluate.contenders import Contenders, Engines
from starsd_vllm.evaluate.conversation import Progress, Spool
from starsd_vllm.evaluate.costs import Costs
from starsd_vllm.evaluate.engine_model import EngineModel, Workload, counted_answers, workload_of
from starsd_vllm.evaluate.head import BesideDraftModel, Estimate
from starsd_vllm.evaluate.options import DEFAULT_ENGINES, MEDIUM, EvalOptions
from starsd_vllm.evaluate.replay import AT_ONCE, Recording, record
from starsd_vllm.evaluate.routing import PREFIX, ROUND_ROBIN
from starsd_vllm.evaluate.shared_model import Pacer, Service, bounds_of
from starsd_vllm.evaluate.simulator.traffic import Traffic
from starsd_vllm.evaluate.speed import Speed
from starsd_vllm.evaluate.suffix import Fleet, replaying_suffix
from starsd_vllm.evaluate.synthetic import acceptance_of, invented_pacer
from starsd_vllm.evaluate.verdict import (
    DRAFT_MODEL,
    HEAD,
    MEMORY,
    MIX,
    MODEL,
    PLAIN,
    SERVED,
    SUFFIX,
    WITH_DRAFT_MODEL,
    WITH_HEAD,
    Case,
)
from starsd_vllm.protocol.tokens import NO_TOKEN

# For the report's plots, beside the values that were asked for.
FLEET_SIZES = (1, 4, 16, 64)
DRAFT_LENGTHS = (1, 2, 4, 8, 16)
# A long log is replayed in larger batches, which is several times as fast.
LONG_LOG_TOKENS = 200_000
LONG_LOG_AT_ONCE = 128
ONE_ENGINE = Fleet(1, ROUND_ROBIN)
# Our drafter with no scope and no model. It is the lower bound of others, and never advised.
ALONE = "no scope"
# By contender with a shared draft model: what its engines are like without that model's drafts.
WITHOUT_MODEL = {MODEL: ALONE, MIX: MEMORY}
NOT_LOCAL = "it has another tokenizer than the target, and vLLM does not translate"

NewBar = Callable[[str], Progress]
# By load, and then by contender.
Speeds = dict[EngineModel, dict[str, Speed]]


@dataclass
class Figures:
    """One contender's tokens per step."""

    by_k: dict[int, float]
    by_tokens_seen: list[tuple[int, float]]


@dataclass
class Evaluation:
    traffic: Spool
    k: int
    fleets: list[Fleet]  # that are judged. The first is the main one.
    loads: list[EngineModel]
    costs: Costs
    gpu_price: float | None
    cases: dict[tuple[Fleet, EngineModel], Case]
    others: dict[str, Figures]  # of the contenders whose drafts do not depend on the fleet
    suffix: dict[Fleet, Figures]
    # Beside a head: its k, its tokens per step, and the gain in those at that k.
    head: tuple[int, float, float] | None

    @property
    def main(self) -> Case:
        load = next((each for each in self.loads if each.name == MEDIUM), self.loads[0])
        return self.cases[self.fleets[0], load]

    def of(self, fleet: Fleet) -> dict[str, Figures]:
        return {SUFFIX: self.suffix[fleet]} | self.others


def evaluate(
    options: EvalOptions,
    traffic: Spool,
    contenders: Contenders,
    costs: Costs,
    head_rates: tuple[float, ...] = (),
    new_bar: NewBar = lambda label: lambda part: None,
) -> Evaluation:
    k = options.num_speculative_tokens
    fleets = _fleets(options)
    plotted = [_fleet(size, fleets[0].routing) for size in FLEET_SIZES] if options.report else []
    replayed = list(dict.fromkeys(fleets + plotted))
    is_long = traffic.num_answer_tokens > LONG_LOG_TOKENS
    at_once = options.concurrency or (LONG_LOG_AT_ONCE if is_long else AT_ONCE)
    workload = workload_of(traffic, fleets[0])
    loads = costs.loads(options.batch_size, workload)
    free = [name for name in contenders.starts if name not in (DRAFT_MODEL, *SERVED)]
    # A head's confidences are not known, so beside one nobody adapts.
    may_adapt = options.adaptive_verification and not head_rates

    with replaying_suffix(traffic, replayed, at_once) as recording_of:
        recordings = replay_each(
            traffic, contenders, at_once, new_bar, beside_head=bool(head_rates)
        )
        speeds = {load: _without_gpu(recordings, free, load, may_adapt) for load in loads}
        head = None
        if head_rates:
            head = _add_head(speeds, recordings, head_rates, options.head_ms)
        served: dict[int, Speeds] = {}
        no_local = ""
        if any(name in recordings for name in SERVED):
            no_local = costs.why_not_local(workload) if DRAFT_MODEL in recordings else NOT_LOCAL
            if not no_local:
                _add_draft_model(speeds, recordings, costs, may_adapt)
            pacer = pacer_of(traffic, fleets[0], workload, contenders, recordings, costs.window())
            replica = costs.replica(pacer.model.window)
            service = Service(pacer, replica, 1 / costs.num_gpus, options.link_ms / 1000)
            sizes = list(dict.fromkeys(fleet.num_engines for fleet in fleets))
            served = _served(service, recordings, loads, sizes, may_adapt, new_bar("Simulating"))

        suffix = {}
        cases = {}
        bar = new_bar(SUFFIX)
        for number, fleet in enumerate(reversed(replayed)):
            bar(number / len(replayed))
            recording = recording_of(fleet)
            suffix[fleet] = _figures(recording, k)
            if fleet not in fleets:
                continue
            prompts = workload if fleet == fleets[0] else workload_of(traffic, fleet)
            for load in loads:
                found = {SUFFIX: speed.best(recording, load, may_adapt=may_adapt)} | speeds[load]
                found |= served[fleet.num_engines][load] if served else {}
                found = {name: each.with_prompts_of(prompts) for name, each in found.items()}
                cases[fleet, load] = Case(*fleet, load, found, no_local)
    # A draft model has read only the counted half.
    others = {
        name: _figures(recordings[name], k, only_counted=name not in free)
        for name in contenders.starts
    }
    return Evaluation(
        traffic, k, fleets, loads, costs, options.gpu_price, cases, others, suffix, head
    )


def replay_each(
    traffic: Spool, contenders: Contenders, at_once: int, new_bar: NewBar, *, beside_head: bool
) -> dict[str, Recording]:
    recordings = {}
    for name, start in contenders.starts.items():
        with start() as drafter:
            recordings[name] = record(traffic, [drafter], at_once, ROUND_ROBIN, new_bar(name))
    if DRAFT_MODEL in recordings:
        recordings[DRAFT_MODEL].is_ours = False
    if beside_head or any(name in recordings for name in SERVED):
        alone = Engines(NO_TOKEN, has_scope=False)
        recordings[ALONE] = record(traffic, [alone], at_once, ROUND_ROBIN, new_bar(ALONE))
    return recordings


def pacer_of(
    traffic: Spool,
    fleet: Fleet,
    workload: Workload,
    contenders: Contenders,
    recordings: Mapping[str, Recording],
    window: int,
) -> Pacer:
    """`window` is for invented text. A recorded model has its own."""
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


def _fleets(options: EvalOptions) -> list[Fleet]:
    routings = [options.routing] if options.routing else [ROUND_ROBIN, PREFIX]
    fleets = [_fleet(options.engines or DEFAULT_ENGINES, routing) for routing in routings]
    return list(dict.fromkeys(fleets + [ONE_ENGINE] * (options.engines is None)))


def _fleet(num_engines: int, routing: str) -> Fleet:
    return Fleet(num_engines, routing) if num_engines > 1 else ONE_ENGINE


def _figures(recording: Recording, k: int, *, only_counted: bool = False) -> Figures:
    by_k = {each: recording.tokens_per_step(each) for each in sorted({k, *DRAFT_LENGTHS})}
    return Figures(by_k, recording.by_tokens_seen(k, only_counted=only_counted))


def _without_gpu(
    recordings: Mapping[str, Recording], names: list[str], load: EngineModel, may_adapt: bool
) -> dict[str, Speed]:
    """The contenders whose drafts cost nothing."""
    speeds = {PLAIN: speed.at_fixed_k(recordings[MEMORY].num_tokens, load, 0)}
    for name in names:
        speeds[name] = speed.best(recordings[name], load, may_adapt=may_adapt)
    return speeds


def _add_head(
    speeds: Speeds, recordings: Mapping[str, Recording], rates: tuple[float, ...], head_ms: float
) -> tuple[int, float, float]:
    head = Cost(fixed_s=head_ms / 1000, token_s=0)
    engines = [dataclasses.replace(load, drafter=head) for load in speeds]
    for name, own in zip(WITH_HEAD, (ALONE, MEMORY), strict=True):
        estimate = Estimate(recordings[own], rates)
        for found, each in zip(speeds.values(), estimate.best(engines), strict=True):
            found[name] = each
    for found, each in zip(speeds.values(), estimate.best(engines, is_alone=True), strict=True):
        found[HEAD] = each
    return len(rates), 1 + sum(rates), estimate.gain()


def _add_draft_model(
    speeds: Speeds, recordings: Mapping[str, Recording], costs: Costs, may_adapt: bool
) -> None:
    """The draft model inside each engine, alone and with our drafter beside it."""
    local = recordings[DRAFT_MODEL]
    engines = {load: costs.with_draft_model(load) for load in speeds}
    for load, engine in engines.items():
        speeds[load][DRAFT_MODEL] = speed.best(local, engine, may_adapt=may_adapt)
    for name, own in zip(WITH_DRAFT_MODEL, (ALONE, MEMORY), strict=True):
        found = BesideDraftModel(recordings[own], local).best(list(engines.values()))
        for load, each in zip(engines, found, strict=True):
            speeds[load][name] = each


def _served(
    service: Service,
    recordings: Mapping[str, Recording],
    loads: list[EngineModel],
    fleet_sizes: list[int],
    may_adapt: bool,
    progress: Progress,
) -> dict[int, Speeds]:
    """By the number of engines."""
    found: dict[int, Speeds] = {size: {load: {} for load in loads} for size in fleet_sizes}
    for number, load in enumerate(loads):
        progress(number / len(loads))
        for name in (each for each in SERVED if each in recordings):
            own = recordings[WITHOUT_MODEL[name]]
            choices = bounds_of(recordings[name], own, load, may_adapt=may_adapt)
            for size in fleet_sizes:
                found[size][load][name] = service.best(choices, size)
    return found
