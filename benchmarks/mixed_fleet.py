"""Measures what three families of targets gain from sharing one service.

The figures are tokens a second for each GPU, as a ratio to the family's best method without starsd.
They are given with one service for all families, and with a service for each.

Targets are replayed, and every GPU is simulated. The service has Llama-3.2-1B's costs. Its drafts
are SmolLM2-135M-Instruct's, translated for all three families, and so are the local draft models'.
"""

import contextlib
import logging
from pathlib import Path
from typing import NamedTuple

from benchmarks.support.common import arguments, save, show
from benchmarks.support.pairs import PAIRS, sample
from benchmarks.support.published_configs import CONFIGS
from starsd_vllm.evaluate import speed
from starsd_vllm.evaluate.bench.fleet import BUILT_IN_CHATS
from starsd_vllm.evaluate.contenders import with_model
from starsd_vllm.evaluate.costs import Costs
from starsd_vllm.evaluate.engine_model import workload_of
from starsd_vllm.evaluate.evaluation import pacer_of, replay_each
from starsd_vllm.evaluate.hardware.shapes import Shape
from starsd_vllm.evaluate.replay import AT_ONCE
from starsd_vllm.evaluate.routing import ROUND_ROBIN
from starsd_vllm.evaluate.shared_model import FIRST_PACE, MAX_STEPS, ServicePlanner, bounds_of
from starsd_vllm.evaluate.simulator.device import RecordedCandidates
from starsd_vllm.evaluate.simulator.fleet import Family, simulate_mixed
from starsd_vllm.evaluate.suffix import RoutedFleet, replaying_suffix
from starsd_vllm.evaluate.verdict import DRAFT_MODEL, MEMORY, MIX, SUFFIX
from starsd_vllm.models.interface import Candidates

SERVICE = PAIRS["llama"].costs()
# Each family's costs, by vocabulary. Mistral has no model that is small enough to be a draft model.
TARGETS = {
    "llama3": PAIRS["llama"].costs(),
    "qwen": PAIRS["qwen"].costs(),
    "tekken": Costs(gpu="h100", num_gpus=2, target=Shape.of(CONFIGS["mistral-small-24b"])),
}


class Replayed(NamedTuple):
    """One family's log, with every contender's drafts."""

    costs: Costs
    workload: object
    recordings: dict
    service: ServicePlanner


def replay_family(log, costs, num_engines):
    fleet = RoutedFleet(num_engines, ROUND_ROBIN)
    window = SERVICE.window()
    contenders = with_model(log.model(window), log.model(None) if costs.draft else None)
    with replaying_suffix(log.traffic, [fleet], AT_ONCE) as recording_of:
        recordings = replay_each(log.traffic, contenders, AT_ONCE, no_bar, beside_head=False)
        recordings[SUFFIX] = recording_of(fleet)
    workload = workload_of(log.traffic, fleet)
    pacer = pacer_of(log.traffic, fleet, workload, contenders, recordings, window)
    service = ServicePlanner(pacer, SERVICE.replica(window), cost=1 / costs.num_gpus)
    return Replayed(costs, workload, recordings, service)


def no_bar(label):
    return lambda part: None


def best_local(family, engine):
    """Return the name and the speed of the family's best method without starsd."""
    speeds = {SUFFIX: speed.best(family.recordings[SUFFIX], engine, may_adapt=True)}
    if DRAFT_MODEL in family.recordings:
        with_model = family.costs.with_draft_model(engine)
        speeds[DRAFT_MODEL] = speed.best(family.recordings[DRAFT_MODEL], with_model, may_adapt=True)
    return min(speeds.items(), key=lambda item: speed.score(item[1]))


def best_choice(family, engine, num_engines):
    """Choose the k, and whether verification is adaptive, that are fastest at a usual pace."""
    choices = bounds_of(family.recordings[MIX], family.recordings[MEMORY], engine, may_adapt=True)
    speed_at = family.service.speed_at
    return min(choices, key=lambda each: speed.score(speed_at(each, FIRST_PACE, num_engines, 1)))


def joined(models):
    """Return one recorded model that has the candidates of all the logs."""
    parts = [(each.candidates.keys, Candidates(*each.candidates[1:])) for each in models]
    return models[0]._replace(candidates=RecordedCandidates.of(parts))


def measure(families, batch_size, num_engines):
    """Simulate all families on one service, and yield each family's figures."""
    engines = [each.costs.engine(batch_size, each.workload) for each in families]
    choices = [
        best_choice(family, engine, num_engines)
        for family, engine in zip(families, engines, strict=True)
    ]
    pacers = [each.service.pacer for each in families]
    simulated = [
        Family(each.service.fleet_of(choice, num_engines, 1), pacer.traffic, pacer.model.vocabulary)
        for each, choice, pacer in zip(families, choices, pacers, strict=True)
    ]
    model = joined([pacer.model for pacer in pacers])
    runs = simulate_mixed(simulated, model, SERVICE.replica(model.window), MAX_STEPS)

    num_gpus = num_engines * sum(each.costs.num_gpus for each in families)
    for family, engine, choice, run in zip(families, engines, choices, runs, strict=True):
        service = family.service
        name, rival = best_local(family, engine)
        pace = service.pacer.pace_of(run, choice.full.k)
        shared = service.speed_at(choice, pace, num_engines, 1)._replace(service_share=1 / num_gpus)
        yield {
            "best_local": name,
            "one_service": speed.ratio(shared.gpu_ms, rival.gpu_ms),
            "a_service_each": speed.ratio(
                service.speed(choice, num_engines, 1).gpu_ms, rival.gpu_ms
            ),
            "share_of_saved_steps": pace.share,
        }


def main():
    parser = arguments(__doc__)
    for name in TARGETS:
        parser.add_argument(
            f"--{name}", metavar="LOG[:N]", help="this family's log (default: the built-in chats)"
        )
    parser.add_argument(
        "--max-turns", type=int, default=12, help="how many answers of the built-in chats to use"
    )
    parser.add_argument("--engines", type=int, default=3, help="how many engines each family has")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[16, 64])
    parser.add_argument("--recordings", type=Path, default=Path("build/recordings"))
    args = parser.parse_args()
    logging.getLogger("starsd_vllm").setLevel(logging.ERROR)
    results = {}
    with contextlib.ExitStack() as stack:
        families = []
        for name, costs in TARGETS.items():
            given = getattr(args, name) or f"{BUILT_IN_CHATS}:{args.max_turns}"
            log = stack.enter_context(sample(f"{given}@{name}", args))
            families.append(replay_family(log, costs, args.engines))
        for size in args.batch_sizes:
            for name, found in zip(TARGETS, measure(families, size, args.engines), strict=True):
                results[f"{name}, {size} requests"] = found
                show(f"{name}, {size} requests", found)
    save(args, "mixed_fleet", results)


if __name__ == "__main__":
    main()
