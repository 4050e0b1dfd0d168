"""Replayed fleets on one service with one core. Name the parts to run, or run them all."""

import dataclasses
import random
from collections import defaultdict

from benchmarks.common import arguments, load_traces, running_service, save, show
from harness.launch import DRAFT_MODEL
from starsd_vllm.evaluate.bench.calibration import PATIENT, calibrate, replay_all, time_passes
from starsd_vllm.evaluate.bench.fleet import Bench
from starsd_vllm.evaluate.bench.replay import EngineSpec
from starsd_vllm.evaluate.bench.report import plot
from starsd_vllm.evaluate.capacity import batched, paper
from starsd_vllm.evaluate.capacity.deployment import Deployment
from starsd_vllm.evaluate.conversation import Trace
from starsd_vllm.protocol.tokenizer import load_vocabulary

K = 4
ENGINE = EngineSpec(verify_s=0.3)
SIZES = (1, 2, 4, 8, 16, 32, 64)
PAPER_FLAGS = ("--max-num-seqs", "1", "--no-lookahead")


def bench_for(service, args, **client_options):
    vocabulary, traces = load_vocabulary(DRAFT_MODEL), load_traces(args.traces)
    return Bench(service.endpoint, vocabulary, traces, K, client_options, f"{service.url}/status")


def brief(run):
    ours = run["starsd"]
    return {
        **{name: ours[name] for name in ours if name != "tokens_per_s_by_engine"},
        "vs_ngram": ours["tokens_per_s"] / run["ngram"]["tokens_per_s"],
        "vs_plain": ours["tokens_per_s"] / run["plain"]["tokens_per_s"],
        "ngram_p99_token_gap_ms": run["ngram"]["p99_token_gap_ms"],
    }


def acceptance(args):
    """Tokens per step in mixed batches, and what a request's own history changes."""
    results = {}
    with running_service("--no-lookahead") as service:
        bench = bench_for(service, args)
        workloads = {"traces": bench.traces}
        if args.code_traces:
            workloads["code_traces"] = load_traces(args.code_traces)
        for name, traces in workloads.items():
            for ngram in (False, True):
                with bench.connect(**{**PATIENT, "ngram": ngram}) as client:
                    tally = replay_all(client, traces, K)
                    counters = client.stats()
                label = f"{name}, {'with' if ngram else 'without'} history"
                results[label] = {
                    "tokens_per_step": tally.drafted_tokens / tally.drafts,
                    # For an engine with one request, each draft that it waits for is k passes.
                    "awaited_passes": K * (counters["drafts"] - counters["hits"]),
                }
                show(label, results[label])
    return results


def lookahead(args):
    """One engine, with and without look-ahead."""
    results = {}
    for flag in ("--lookahead", "--no-lookahead"):
        with running_service(flag) as service:
            bench = bench_for(service, args, min_confidence=0)
            [results[flag]] = bench.run([ENGINE], 4 * args.duration_s, ("starsd",))
            show(flag, results[flag])
    return results


def curves(args):
    """Throughput by fleet size: ours, the paper's, and what `starsd plan` predicts for each."""
    results, lines = {}, defaultdict(list)
    with running_service() as batching, running_service(*PAPER_FLAGS) as one_by_one:
        ours, theirs = bench_for(batching, args), bench_for(one_by_one, args, **PATIENT)
        results["calibration"] = calibration = calibrate(ours)
        show("calibration", calibration)

        def predict(model, size):
            """The machine's speed drifts, so the passes are timed again before each run."""
            timed = time_passes(ours)
            if model is paper:  # its passes have one row, so they cannot show what a row adds
                timed["pass_ms"] = time_passes(theirs)["pass_ms"]
            deployment = Deployment.from_calibration(
                calibration | timed, k=K, verify_s=ENGINE.verify_s, max_rows=64
            )
            return {"predicted": model.throughput(deployment, size), "timed": timed}

        for size in args.sizes:
            # A small fleet takes longer to see a fair sample of the requests.
            specs, duration_s = [ENGINE] * size, args.duration_s * max(1, 4 / size)
            forecasts = [predict(batched, size)]
            [starsd] = ours.run(specs, duration_s, ("starsd",))
            forecasts.append(predict(paper, size))
            # The baselines only sleep, so they can run beside the paper's engines.
            plain, ngram, single = theirs.run(specs, duration_s, ("plain", "ngram", "starsd"))
            for label, run in {
                "starsd": starsd,
                "one request at a time, as in the paper": single,
                "n-gram alone": ngram,
                "plain decoding": plain,
            }.items():
                lines[label].append(run["tokens_per_s"])
                del run["tokens_per_s_by_engine"]
            results[size] = {
                "ours": brief({"starsd": starsd, "ngram": ngram, "plain": plain}) | forecasts[0],
                "paper": single | forecasts[1],
            }
            show(f"{size} engines", results[size])
    args.out.mkdir(parents=True, exist_ok=True)
    title = "One service on one CPU core; replayed targets that verify in 300 ms"
    plot(args.out / "fleet.png", args.sizes, lines, title)
    return results


def stress(args):
    """The cases in which a shared service could do harm."""
    results, like = {}, dataclasses.replace
    with running_service() as service:
        bench = bench_for(service, args)
        pass_s = time_passes(bench)["pass_ms"] / 1000
        show("pass_ms", 1000 * pass_s)
        rng, text = random.Random(0), [t for trace in bench.traces for t in trace.output] * 4
        starts = rng.sample(range(len(text) - 2000), len(bench.traces))
        long = [
            Trace(text[at : at + 2000], t.output)
            for at, t in zip(starts, bench.traces, strict=True)
        ]
        cases = {
            "4 engines, 8 requests each": [like(ENGINE, concurrency=8)] * 4,
            "verify in 3 passes": [EngineSpec(3 * pass_s)],
            "verify in 6 passes": [EngineSpec(6 * pass_s)],
            "50 ms link": [like(ENGINE, link_s=0.05)] * 4,
            "50 ms link, verify in 6 passes": [EngineSpec(6 * pass_s, link_s=0.05)],
            "beside a flood": [ENGINE, like(ENGINE, concurrency=64, traces=long)],
            "40 engines, 32 requests each": [like(ENGINE, concurrency=32)] * 40,
        }
        for label, specs in cases.items():
            run = bench.compare(specs, args.duration_s)
            results[label] = brief(run)
            if label == "beside a flood":
                ours, ngram = (
                    run[mode]["tokens_per_s_by_engine"][0] for mode in ("starsd", "ngram")
                )
                results[label]["light_engine_vs_ngram"] = ours / ngram
            show(label, results[label])
    return results


def main():
    parts = {part.__name__: part for part in (acceptance, lookahead, curves, stress)}
    parser = arguments(__doc__, traces=True)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--code-traces", help="a second workload for `acceptance`")
    parser.add_argument("--duration-s", type=float, default=12)
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no part is named {', '.join(unknown)}")
    for name in args.parts or parts:
        save(args, name, parts[name](args))


if __name__ == "__main__":
    main()
