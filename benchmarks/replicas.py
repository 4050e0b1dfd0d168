"""The load that one replica and two carry, each on a core of its own.

The replayed engines share those cores, so they are made cheap: few, with many requests each.
"""

import contextlib
import os
import statistics

from benchmarks.common import CPUS, arguments, load_traces, running_service, save, show
from harness.launch import DRAFT_MODEL
from starsd_vllm.evaluate.bench.calibration import PATIENT
from starsd_vllm.evaluate.bench.fleet import Bench
from starsd_vllm.evaluate.bench.replay import EngineSpec
from starsd_vllm.protocol.tokenizer import load_vocabulary

ENGINE = EngineSpec(verify_s=0.3, concurrency=4)
ENGINES_PER_REPLICA = 16


def main():
    parser = arguments(__doc__, traces=True)
    parser.add_argument("--duration-s", type=float, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if len(CPUS) < 2:
        parser.error("this needs two cores")
    vocabulary, traces = load_vocabulary(DRAFT_MODEL), load_traces(args.traces)
    rates = {1: [], 2: []}
    with contextlib.ExitStack() as stack:
        services = [stack.enter_context(running_service(cpus=[cpu])) for cpu in CPUS[-2:]]
        os.sched_setaffinity(0, CPUS[:-2] or CPUS)
        for _ in range(args.rounds):
            for count, found in rates.items():
                endpoints = ",".join(service.endpoint for service in services[:count])
                # Every step waits for the model's whole draft, so the replicas set the pace.
                bench = Bench(endpoints, vocabulary, traces, client_options=PATIENT)
                specs = [ENGINE] * ENGINES_PER_REPLICA * count
                [run] = bench.run(specs, args.duration_s, ("starsd",))
                found.append(run["tokens_per_s"])
                show(f"{count} replicas", {n: run[n] for n in ("tokens_per_s", "wait_ms")})
    ratio = statistics.median(two / one for one, two in zip(*rates.values(), strict=True))
    show("two over one", ratio)
    save(args, "replicas", {"tokens_per_s": rates, "ratio": ratio})


if __name__ == "__main__":
    main()
