"""Measures tokens a second for each GPU, as a ratio to the stronger of `suffix` and `draft_model`.

These are `starsd eval`'s figures, for each log and each pair of a target and a draft model. Targets
are replayed, and every GPU is a simulated H100. Only the costs are those of the pair's models: the
drafts are SmolLM2-135M-Instruct's. The two rivals' own figures are ratios to plain decoding.
"""

import logging

from benchmarks.support.common import save, show
from benchmarks.support.pairs import PAIRS, pair_arguments, sample
from starsd_vllm.evaluate.evaluation import evaluate
from starsd_vllm.evaluate.options import EvalOptions
from starsd_vllm.evaluate.results import of_model
from starsd_vllm.evaluate.routing import PREFIX, ROUND_ROBIN
from starsd_vllm.evaluate.verdict import DRAFT_MODEL, MEMORY, MIX, MODEL, SUFFIX, WITH_DRAFT_MODEL

RIVALS = SUFFIX, DRAFT_MODEL
OURS = MODEL, MIX, MEMORY, WITH_DRAFT_MODEL[1]


def row_of(case):
    """Format one case. The rivals are ratios to plain decoding, and ours to the stronger rival."""
    speeds = case["tokens_per_second_per_gpu"]
    strongest = max(speeds[name] for name in RIVALS)
    cells = [f"{speeds[name]:.2f}" for name in RIVALS]
    for name in OURS:
        ratio = round(speeds[name] / strongest, 2)
        cells.append(f"**{ratio:.2f}**" if ratio < 1 else f"{ratio:.2f}")
    running = " and ".join(str(case["running_requests"][name]) for name in RIVALS)
    return [str(case["load"]["batch_size"]), running, *cells, str(case["best"][MIX]["replicas"])]


def table(results):
    """Format the results as a Markdown table, with each loss in bold."""
    titles = ["Pair", "Workload", "Requests", "Running", *RIVALS, *OURS, "Replicas"]
    rows = [titles, ["---"] * len(titles)]
    for pair, by_workload in results.items():
        for workload, found in by_workload.items():
            rows += [[pair, workload, *row_of(case)] for case in found["cases"]]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main():
    parser = pair_arguments(__doc__)
    parser.add_argument("--routing", choices=(ROUND_ROBIN, PREFIX), default=ROUND_ROBIN)
    parser.add_argument("--fixed-k", action="store_true", help="do not use adaptive verification")
    args = parser.parse_args()
    logging.getLogger("starsd_vllm").setLevel(logging.ERROR)
    options = EvalOptions(
        engines=args.engines,
        routing=args.routing,
        batch_size=tuple(args.batch_sizes),
        adaptive_verification=not args.fixed_k,
    )
    results = {pair: {} for pair in args.pairs}
    for given in args.files:
        with sample(given, args) as log:
            for pair in args.pairs:
                costs = PAIRS[pair].costs()
                contenders = log.contenders(args.window or costs.window())
                evaluation = evaluate(options, log.traffic, contenders, costs)
                found = of_model(evaluation, [])
                results[pair][log.name] = found
                show(f"{log.name}, {pair}", [row_of(case) for case in found["cases"]])
    print(table(results))
    save(args, "scoreboard", results)


if __name__ == "__main__":
    main()
