"""Replay your logs, and say whether a draft service would pay."""

from __future__ import annotations

import argparse
import contextlib
import logging
import shlex
from typing import TYPE_CHECKING, Any

from starsd_vllm.cli.flags import add_flags, from_flags, require, require_temporary_folder
from starsd_vllm.cli.output import check_writable, console_beside, progress_bars, write, write_json
from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.options import EvalOptions

if TYPE_CHECKING:
    from rich.table import Table

ENDPOINT = "tcp://127.0.0.1:7400"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "logs",
        nargs="+",
        metavar="LOG",
        help="Requests with their answers, as JSON, maybe gzipped.",
    )
    add_flags(parser, EvalOptions)


def run(args: argparse.Namespace) -> None:
    from starsd_vllm.evaluate import head, page

    options = _checked(EvalOptions(**from_flags(EvalOptions, args)), args.logs)
    logging.getLogger("starsd_vllm").setLevel(logging.ERROR)
    rates = options.head_acceptance and head.checked_rates(options.head_acceptance)
    rates = head.read_rates(options.head_metrics) if options.head_metrics else rates
    results, notes = _evaluate(options, args.logs, rates or None)
    lines, console = _lines_to_run(options, results), console_beside(options.json)
    console.print(
        f"Replayed {results['num_turns']:,} answers of {results['num_answer_tokens']:,} tokens at "
        f"k={results['k']}, and counted the second half.",
        *notes,
        sep="\n",
    )
    console.print(_table(results))
    console.print(results["verdict"])
    if lines:
        console.print("", *lines, sep="\n", soft_wrap=True)
    write_json(options.json, results)
    if options.report:
        write(options.report, page.render(results, lines))


def _checked(options: EvalOptions, logs: list[str]) -> EvalOptions:
    if not options.target:
        raise StarSDError("name the model that wrote the answers, with --target.")
    if options.head_acceptance and options.head_metrics:
        raise StarSDError("give --head-acceptance or --head-metrics, not both.")
    check_writable(options.json, options.report, inputs=logs)
    require_temporary_folder()
    require("bench", *["prometheus_client"] * bool(options.head_metrics))
    require("bench", *["jinja2", "matplotlib"] * bool(options.report))
    require("service", *["numba", "torch", "transformers"] * bool(options.draft))
    return options


def _evaluate(
    options: EvalOptions, paths: list[str], head_rates: tuple[float, ...] | None
) -> tuple[dict[str, Any], list[str]]:
    from starsd_vllm.evaluate.contenders import Contenders
    from starsd_vllm.evaluate.evaluation import evaluate
    from starsd_vllm.evaluate.logs import Logs
    from starsd_vllm.evaluate.rendering import Renderer
    from starsd_vllm.sources.memory.store import Store

    renderer = Renderer(str(options.target), options.chat_template, options)
    with contextlib.ExitStack() as stack:
        keep = None
        if options.state_dir:
            keep = stack.enter_context(contextlib.closing(Store(options.state_dir))).add
        new_bar = stack.enter_context(progress_bars())
        logs = stack.enter_context(contextlib.closing(Logs(renderer)))
        logs.read(paths, options.max_turns, new_bar("Reading"))
        contenders = Contenders(options, renderer.vocabulary())
        results = evaluate(options, logs, contenders, head_rates, keep, new_bar)
    return results, logs.notes()


def _table(results: dict[str, Any]) -> Table:
    from rich import box
    from rich.table import Table

    rates, table = dict(results["tokens_per_step"]), Table("drafts from", box=box.SIMPLE_HEAD)
    if head := results["head"]:
        rates[f"your head, at k={head['k']}"] = head["tokens_per_step"]
        rates["memory beside it (an estimate)"] = head["tokens_per_step"] * head["estimated_gain"]
    for title in ("tokens per step", "over suffix"):
        table.add_column(title, justify="right")
    for name, rate in rates.items():
        shown = f"suffix, in each of {results['engines']} engines" if name == "suffix" else name
        table.add_row(shown, f"{rate:.2f}", f"{rate / rates['suffix']:.2f}x")
    return table


def _lines_to_run(options: EvalOptions, results: dict[str, Any]) -> list[str]:
    from starsd_vllm.capacity.deployment import acceptance_of
    from starsd_vllm.engine import versions
    from starsd_vllm.evaluate.contenders import MIX, MODEL
    from starsd_vllm.evaluate.verdict import BESIDE_HEAD, NOTHING

    setup, k, target = results["setup"], results["k"], str(options.target)
    if setup == NOTHING:
        return []
    has_model, scope = setup in (MODEL, MIX), {"scope": options.scope} if setup != MODEL else {}
    serve = ["starsd", "serve", str(options.draft) if has_model else "--memory-only"]
    serve += options.for_another_model().vllm_flags() if has_model else []
    serve += ["--state-dir", options.state_dir] if options.state_dir and scope else []
    if setup == BESIDE_HEAD:
        config = versions.selection_beside("mtp", ENDPOINT, results["head"]["k"], **scope)
        remarks = ['# Keep your head\'s settings, and put "starsd+" before its own method.']
    else:
        more = {"speculator_options": scope} if scope else {}
        config, remarks = versions.selection(versions.NEWEST_TESTED, ENDPOINT, k, **more)[1], []
    engine = ["vllm", "serve", target, *options.vllm_flags(), "--speculative-config", config]
    engine += ["--chat-template", options.chat_template] if options.chat_template else []
    lines = [shlex.join(serve), *remarks, shlex.join(engine)]
    lines += ["# Users of one scope can learn of each other's answers by timing."] * bool(scope)
    if has_model:
        rates = results["tokens_per_step"]
        lines += [
            "# How many replicas? Put in your target's step and the draft model's pass:",
            f"starsd plan --verify-ms 25 --pass-ms 2 --engines {results['engines']} "
            f"--num-speculative-tokens {k} --acceptance {acceptance_of(rates[setup], k)} "
            f"--ngram-tokens-per-step {rates['suffix']:.2f} "
            f"--prompt-ratio {min(results['prompt_ratio'], 10_000):.1f}",
        ]
    return lines
