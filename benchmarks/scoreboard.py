"""Workloads by set-ups, as `starsd eval` finds them. Targets are replayed, and costs are stated."""

import contextlib
from pathlib import Path

from benchmarks.support.common import DRAFT_MODEL, arguments, save
from starsd_vllm.evaluate import costs
from starsd_vllm.evaluate.bench.replay import BUILT_IN_CHATS
from starsd_vllm.evaluate.contenders import in_this_process
from starsd_vllm.evaluate.engines import Engines
from starsd_vllm.evaluate.evaluation import evaluate
from starsd_vllm.evaluate.logs.reader import read_logs
from starsd_vllm.evaluate.logs.rendering import Renderer
from starsd_vllm.evaluate.options import EvalOptions
from starsd_vllm.evaluate.results import of_model
from starsd_vllm.evaluate.routing import PREFIX, ROUND_ROBIN
from starsd_vllm.evaluate.verdict import RIVALS, SUFFIX

SIZES = list(costs.BATCH_SIZES.values())
NO_SCOPE = "no scope"


def measure(path, args):
    renderer = Renderer(args.target, args.chat_template)
    with read_logs([str(path)], renderer) as logs:
        fits = logs.main.num_answer_tokens <= args.max_draft_tokens
        options = EvalOptions(
            draft=args.draft if fits else None,
            engines=args.engines,
            routing=args.routing,
            concurrency=args.concurrency,
            adaptive_verification=not args.fixed_k,
        )
        contenders = in_this_process(options, renderer.vocabulary())
        size = renderer.vocabulary().size
        alone = {NO_SCOPE: lambda: contextlib.nullcontext(Engines(size, has_scope=False))}
        contenders = alone | contenders
        return of_model(evaluate(options, logs.main, contenders, costs.loads(None, None, None)), [])


def over_rival(case, name):
    speeds = case["tokens_per_second"]
    return speeds[name] / max(speeds.get(each, 0) for each in RIVALS)


def table(results):
    """In Markdown. A loss is in bold."""
    titles = ["Workload", "Set-up", "Tokens per step", "Over `suffix`"]
    rows = [titles + [f"Tokens a second, at {size}" for size in SIZES], ["---"] * (4 + len(SIZES))]
    for workload, found in results.items():
        rates = found["tokens_per_step"]
        for name, rate in rates.items():
            if name == SUFFIX:
                speeds = (each["tokens_per_second"][name] for each in found["cases"])
                cells = ["", *(f"({speed:.2f})" for speed in speeds)]
            else:
                ratios = [
                    rate / rates[SUFFIX],
                    *(over_rival(each, name) for each in found["cases"]),
                ]
                cells = [f"**{x:.2f}×**" if round(x, 2) < 1 else f"{x:.2f}×" for x in ratios]  # noqa: RUF001
            rows.append([workload * (name == SUFFIX), name, f"{rate:.2f}", *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def draw(results, path):
    from matplotlib.figure import Figure

    bars = [(w, name) for w, found in results.items() for name in found["tokens_per_step"]]
    bars = [(workload, name) for workload, name in bars if name != SUFFIX]
    figure = Figure(figsize=(10, 1.3 + 0.3 * len(bars)), layout="constrained")
    panels = figure.subplots(1, len(SIZES), sharex=True, sharey=True)
    for at, (axes, size) in enumerate(zip(panels, SIZES, strict=True)):
        ratios = [over_rival(results[workload]["cases"][at], name) for workload, name in bars]
        colors = ["tab:red" if ratio < 1 else "tab:blue" for ratio in ratios]
        drawn = axes.barh(list(map(": ".join, bars)), [x - 1 for x in ratios], left=1, color=colors)
        axes.bar_label(drawn, [f"{ratio:.2f}" for ratio in ratios], padding=2, fontsize="small")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(f"{size} requests an engine")
        axes.use_sticky_edges = False
        axes.margins(x=0.2)
    panels[0].invert_yaxis()
    figure.supxlabel("tokens a second over the strongest rival (replayed, with stated costs)")
    figure.savefig(path, dpi=100)


def main():
    parser = arguments(__doc__)
    parser.add_argument("files", nargs="*", default=[BUILT_IN_CHATS], help="logs")
    parser.add_argument("--target", default=DRAFT_MODEL, help="for its tokenizer")
    parser.add_argument("--chat-template")
    parser.add_argument("--draft", help="a draft model")
    parser.add_argument(
        "--max-draft-tokens", type=int, default=50_000, help="of a file's answers, for that model"
    )
    parser.add_argument("--engines", type=int, default=8)
    parser.add_argument("--routing", choices=(ROUND_ROBIN, PREFIX), default=ROUND_ROBIN)
    parser.add_argument("--concurrency", type=int)
    parser.add_argument("--fixed-k", action="store_true", help="with no adaptive verification")
    args = parser.parse_args()
    results = {Path(path).name.partition(".")[0]: measure(path, args) for path in args.files}
    print(table(results))
    save(args, "scoreboard", results)
    draw(results, args.out / "scoreboard.png")


if __name__ == "__main__":
    main()
