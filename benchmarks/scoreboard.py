"""Workloads by set-ups, as `starsd eval` finds them. Targets are replayed, and costs are stated."""

import contextlib
import json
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
from starsd_vllm.evaluate.verdict import MEMORY, RIVALS, SUFFIX

SIZES = list(costs.BATCH_SIZES.values())
NO_SCOPE = "no scope"


def measure(path, args):
    renderer = Renderer(args.target, args.chat_template)
    with read_logs([str(path)], renderer) as logs:
        options = EvalOptions(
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


def draw(results, paced, path):
    from matplotlib.figure import Figure

    def bars(name):
        return {
            workload: over_rival(found["cases"][1], name) for workload, found in results.items()
        }

    with_model = {name: each["over_suffix"] for name, each in paced.items() if name != "machine"}
    panels = {
        "A shared draft model,\nat 16 requests an engine": with_model,
        f"A scope and no model,\nat {SIZES[1]} requests an engine": bars(MEMORY),
        f"Neither,\nat {SIZES[1]} requests an engine": bars(NO_SCOPE),
    }
    panels = {title: ratios for title, ratios in panels.items() if ratios}
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    rows = figure.subplots(1, len(panels), sharex=True)
    for axes, (title, ratios) in zip(rows, panels.items(), strict=True):
        gains = [ratio - 1 for ratio in ratios.values()]
        colors = ["tab:red" if gain < 0 else "tab:blue" for gain in gains]
        drawn = axes.barh([name.replace("_", " ") for name in ratios], gains, left=1, color=colors)
        axes.bar_label(drawn, [f"{1 + gain:.2f}" for gain in gains], padding=2, fontsize="small")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(title)
        axes.use_sticky_edges = False
        axes.margins(x=0.25)
        axes.invert_yaxis()
    figure.supxlabel("tokens a second over vLLM's suffix (replayed targets, simulated devices)")
    figure.savefig(path, dpi=100)


def main():
    parser = arguments(__doc__)
    parser.add_argument("files", nargs="*", default=[BUILT_IN_CHATS], help="logs")
    parser.add_argument("--target", default=DRAFT_MODEL, help="for its tokenizer")
    parser.add_argument("--chat-template")
    parser.add_argument(
        "--paced", nargs="*", type=Path, default=[], help="draft_model_pace's JSON, for the picture"
    )
    parser.add_argument("--engines", type=int, default=8)
    parser.add_argument("--routing", choices=(ROUND_ROBIN, PREFIX), default=ROUND_ROBIN)
    parser.add_argument("--concurrency", type=int)
    parser.add_argument("--fixed-k", action="store_true", help="with no adaptive verification")
    args = parser.parse_args()
    results = {Path(path).name.partition(".")[0]: measure(path, args) for path in args.files}
    print(table(results))
    save(args, "scoreboard", results)
    paced = [each for path in args.paced for each in json.loads(path.read_text()).items()]
    draw(results, dict(paced), args.out / "scoreboard.png")


if __name__ == "__main__":
    main()
