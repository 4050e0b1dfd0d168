"""Measures what limits a shared draft model in the scoreboard's fleets, and checks the simulator.

Targets are replayed, and every GPU is simulated. Each fleet runs at a fixed k, without shared
answers, on the fewest replicas that hold its sessions. For comparison, the same engines also run
with no draft model.

The gap between a request's tokens is the whole time of a step, prefills included. At a fixed k,
`suffix` would have the same steps without our time for drafts. So `p99_gap_over_suffix` compares a
run's gaps with the same gaps less that time.
"""

import logging

import numpy as np

from benchmarks.support.common import save, show
from benchmarks.support.pairs import PAIRS, pair_arguments, sample
from starsd_vllm.evaluate.contenders import FleetDrafter
from starsd_vllm.evaluate.engine_model import workload_of
from starsd_vllm.evaluate.evaluation import ALONE, pacer_of
from starsd_vllm.evaluate.replay import AT_ONCE, record
from starsd_vllm.evaluate.routing import ROUND_ROBIN
from starsd_vllm.evaluate.shared_model import Bounds, ServicePlanner
from starsd_vllm.evaluate.speed import at_fixed_k, ratio
from starsd_vllm.evaluate.suffix import RoutedFleet
from starsd_vllm.evaluate.verdict import MODEL


def measure(service, bounds, num_engines):
    """Simulate one fleet with the service and without it, and return its figures."""
    pacer = service.pacer
    num_replicas = service.fewest_replicas(bounds.full.engine, num_engines)
    fleet = service.fleet_of(bounds, num_engines, num_replicas)
    ours = pacer.run(fleet, service.replica)
    alone = pacer.run(fleet, None)
    totals = ours.totals
    suffix_gaps_s = ours.gaps_s - ours.waits_s
    simulated_speedup = tokens_per_s(ours) / tokens_per_s(alone)
    pace = pacer.pace_of(ours, fleet.k)
    judged = service.speed_at(bounds, pace, num_engines, num_replicas)
    verdict_speedup = ratio(judged.engine_ms, bounds.own.engine_ms)
    return {
        "replicas": num_replicas,
        "share_of_saved_steps": pace.share,
        "over_no_model": simulated_speedup,
        "verdict_over_simulated": verdict_speedup / simulated_speedup,
        "p99_gap_over_suffix": np.percentile(ours.gaps_s, 99) / np.percentile(suffix_gaps_s, 99),
        "guessed": totals["guessed"] / totals["drafts"],
        "steps_that_wait": totals["waits"] / totals["steps"],
        "rows_per_draft": totals["draft_tokens"] / totals["drafts"],
        "prompt_tokens_per_draft": totals["prefill_tokens"] / totals["drafts"],
        "pass_ms": 1000 * totals["pass_seconds"] / max(totals["passes"], 1),
        "service_device_busy": totals["pass_seconds"] / totals["seconds"],
        # The simulation charges the stated times. The measured ones are this machine's.
        "service_host_busy": host_times(totals, "service", 1 / totals["seconds"]),
        "courier_ms": host_times(totals, "couriers", 1000 / totals["steps"]),
    }


def tokens_per_s(run):
    return run.num_tokens.sum() / run.gaps_s.sum()


def host_times(totals, host, scale):
    """Return a host's total stated time and its total measured time, both multiplied by `scale`."""
    return {kind: scale * totals[f"{host}_{kind}_s"] for kind in ("stated", "measured")}


def measure_pair(log, costs, args):
    """Yield each batch size and its figures, for one log and one pair of models."""
    fleet = RoutedFleet(args.engines, ROUND_ROBIN)
    window = args.window or costs.window()
    contenders = log.contenders(window)
    with contenders.starts[MODEL]() as client:
        recordings = {MODEL: record(log.traffic, [client], AT_ONCE, ROUND_ROBIN, no_progress)}
    alone = FleetDrafter(log.vocabulary.size, has_scope=False)
    recordings[ALONE] = record(log.traffic, [alone], AT_ONCE, ROUND_ROBIN, no_progress)
    workload = workload_of(log.traffic, fleet)
    pacer = pacer_of(log.traffic, fleet, workload, contenders, recordings, window)
    service = ServicePlanner(pacer, costs.replica(window), 1 / costs.num_gpus)
    for engine in costs.loads(tuple(args.batch_sizes), workload):
        full = at_fixed_k(recordings[MODEL].num_steps(args.k), engine, args.k)
        own = at_fixed_k(recordings[ALONE].num_steps(args.k), engine, args.k)
        yield engine.batch_size, measure(service, Bounds(full, own), args.engines)


def no_progress(part):
    """Ignore a replay's progress, since these replays are short."""


def main():
    parser = pair_arguments(__doc__)
    parser.add_argument("-k", type=int, default=4)
    args = parser.parse_args()
    logging.getLogger("starsd_vllm").setLevel(logging.ERROR)
    results = {}
    for given in args.files:
        with sample(given, args) as log:
            for pair in args.pairs:
                for size, found in measure_pair(log, PAIRS[pair].costs(), args):
                    label = f"{log.name}, {pair}, {size} requests"
                    results[label] = found
                    show(label, found)
    save(args, "draft_model_pace", results)


if __name__ == "__main__":
    main()
