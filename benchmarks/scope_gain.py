"""Measures what shared answers add to the speed of decoding, with no draft model.

Whole logs are replayed, so no target runs. A step takes the time that `starsd eval`'s default costs
give, and prefills take none. The table has tokens per step and tokens a second for `suffix`, for
our drafter alone, and for our drafter with shared answers. Our figures are ratios to `suffix`, and
the brackets give `suffix`'s ratio to plain decoding.
"""

import contextlib
from pathlib import Path

from benchmarks.support.common import DRAFT_MODEL, arguments, save
from starsd_vllm.evaluate.bench.fleet import BUILT_IN_CHATS
from starsd_vllm.evaluate.contenders import Contenders, FleetDrafter, without_model
from starsd_vllm.evaluate.costs import Costs
from starsd_vllm.evaluate.evaluation import ALONE, evaluate
from starsd_vllm.evaluate.logs.reader import read_logs
from starsd_vllm.evaluate.logs.rendering import Renderer
from starsd_vllm.evaluate.options import BATCH_SIZES, EvalOptions
from starsd_vllm.evaluate.results import of_model
from starsd_vllm.evaluate.routing import PREFIX, ROUND_ROBIN
from starsd_vllm.evaluate.verdict import RIVALS, SUFFIX

SIZES = list(BATCH_SIZES.values())


def measure(path, args):
    renderer = Renderer(args.target, args.chat_template)
    with read_logs([str(path)], renderer) as logs:
        options = EvalOptions(
            engines=args.engines,
            routing=args.routing,
            concurrency=args.concurrency,
            adaptive_verification=not args.fixed_k,
        )
        vocabulary = renderer.vocabulary()
        alone = {
            ALONE: lambda: contextlib.nullcontext(FleetDrafter(vocabulary.size, has_scope=False))
        }
        contenders = Contenders(alone | without_model(vocabulary).starts)
        # Prompts cost nothing here, so each contender has the k at which it decodes fastest.
        return of_model(evaluate(options, logs.main, contenders, Costs(prompt_token_ms=0)), [])


def over_rival(case, name):
    speeds = case["tokens_per_second"]
    return speeds[name] / max(speeds.get(each, 0) for each in RIVALS)


def table(results):
    """Format the results as a Markdown table, with each loss in bold."""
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
            rows.append([workload if name == SUFFIX else "", name, f"{rate:.2f}", *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main():
    parser = arguments(__doc__)
    parser.add_argument(
        "files", nargs="*", default=[BUILT_IN_CHATS], help="the request logs to replay"
    )
    parser.add_argument("--target", default=DRAFT_MODEL, help="the model whose tokenizer is used")
    parser.add_argument("--chat-template")
    parser.add_argument("--engines", type=int, default=8)
    parser.add_argument("--routing", choices=(ROUND_ROBIN, PREFIX), default=ROUND_ROBIN)
    parser.add_argument("--concurrency", type=int)
    parser.add_argument("--fixed-k", action="store_true", help="do not use adaptive verification")
    args = parser.parse_args()
    results = {Path(path).name.partition(".")[0]: measure(path, args) for path in args.files}
    print(table(results))
    save(args, "scope_gain", results)


if __name__ == "__main__":
    main()
