"""Replay your logs, and say whether a draft service would pay."""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import shlex
from typing import TYPE_CHECKING, Any

from starsd_vllm.cli.flags import add_flags, flag_of, from_flags, require, require_temporary_folder
from starsd_vllm.cli.output import (
    check_writable,
    console_beside,
    progress_bars,
    table_of,
    write,
    write_json,
)
from starsd_vllm.client.options import unshared_name
from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate import costs
from starsd_vllm.evaluate.options import EvalOptions
from starsd_vllm.options import from_mapping

if TYPE_CHECKING:
    from rich.console import Console

ENDPOINT = "tcp://127.0.0.1:7400"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "logs",
        nargs="+",
        metavar="LOG",
        help="Requests with their answers: a file, a folder, or - for standard input.",
    )
    add_flags(parser, EvalOptions)


def run(args: argparse.Namespace) -> None:
    from starsd_vllm.evaluate import page

    options = _checked(EvalOptions(**from_flags(EvalOptions, args)), args.logs)
    logging.getLogger("starsd_vllm").setLevel(logging.ERROR)
    results, notes = _evaluate(options, args.logs)
    lines, console = _lines_to_run(options, results), console_beside(options.json)
    _show(console, results, notes)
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
    if options.step_ms and options.engine_metrics:
        raise StarSDError("give --step-ms or --engine-metrics, not both.")
    if options.state_dir and not options.scope:
        raise StarSDError("name the scope that --state-dir keeps the answers for, with --scope.")
    check_writable(options.json, options.report, inputs=logs)
    require_temporary_folder()
    require("bench", *["prometheus_client"] * bool(options.head_metrics or options.engine_metrics))
    require("bench", *["jinja2", "matplotlib"] * bool(options.report))
    require("service", *["torch", "transformers"] * bool(options.draft))
    return options


def _evaluate(options: EvalOptions, paths: list[str]) -> tuple[dict[str, Any], list[str]]:
    from starsd_vllm.engine.target_traits import OwnHead, find_head, is_hybrid
    from starsd_vllm.evaluate import head, metrics
    from starsd_vllm.evaluate.contenders import in_this_process
    from starsd_vllm.evaluate.evaluation import evaluate
    from starsd_vllm.evaluate.logs.reader import read_logs
    from starsd_vllm.evaluate.logs.rendering import Renderer
    from starsd_vllm.evaluate.results import results_of
    from starsd_vllm.evaluate.seeding import Seeding
    from starsd_vllm.memory.store import Store

    rates = head.checked_rates(options.head_acceptance or ())
    if options.head_metrics:
        rates = metrics.read_head_rates(options.head_metrics)
    loads = costs.loads(options.step_ms, options.token_ms, options.batch_size)
    if options.engine_metrics:
        loads = [metrics.read_load(options.engine_metrics, options.token_ms, options.batch_size)]
    renderer = Renderer(str(options.target), options.chat_template, options)
    own_head = find_head(str(options.target), options) or OwnHead("mtp")
    has_states = is_hybrid(str(options.target), options)
    loads = [load._replace(is_hybrid=has_states, head=own_head) for load in loads]
    with contextlib.ExitStack() as stack:
        store = None
        if options.state_dir:
            store = stack.enter_context(contextlib.closing(Store(options.state_dir)))
        new_bar = stack.enter_context(progress_bars())
        which = {"model": options.served_model_name, "max_turns": options.max_turns}
        logs = stack.enter_context(read_logs(paths, renderer, progress=new_bar("Reading"), **which))  # type: ignore[arg-type]
        seeding = None
        if store:
            seeding = Seeding(logs, options)
        contenders = in_this_process(options, renderer.vocabulary())
        found = {
            name: evaluate(options, traffic, contenders, loads, rates, new_bar)
            for name, traffic in logs.models.items()
        }
        if store and seeding:
            seeding.add_to(store, options, renderer.vocabulary())
    return results_of(logs, found), logs.notes()


def _show(console: Console, results: dict[str, Any], notes: list[str]) -> None:
    """The most used model comes last, next to the lines that are for it."""
    from starsd_vllm.evaluate import tables

    for note in notes:
        console.print(note)
    for name, found in reversed(results["by_model"].items()):
        if len(results["by_model"]) > 1:
            console.print(f"\nFor {name or 'the records without a model'}:")
        console.print(tables.method(found), tables.LEGEND)
        console.print(table_of(tables.by_contender(found)))
        if len(found["cases"]) > 1:
            console.print(table_of(tables.by_case(found)))
        console.print(found["verdict"])


def _lines_to_run(options: EvalOptions, results: dict[str, Any]) -> list[str]:
    from starsd_vllm.engine import versions
    from starsd_vllm.engine.draft_length import within_graphs
    from starsd_vllm.evaluate.verdict import (
        HEAD,
        MIX,
        MODEL,
        NO_SCOPE_BESIDE_HEAD,
        PLAIN,
        SUFFIX,
        WITH_HEAD,
    )

    setup = results["advised"]
    k, is_adaptive, *head_tokens = results["best"][setup].values()
    if setup in (PLAIN, HEAD):
        return [f'# Give your head "num_speculative_tokens": {k}.'] * (setup == HEAD)
    has_model = setup in (MODEL, MIX)
    is_served = setup not in (SUFFIX, NO_SCOPE_BESIDE_HEAD)
    scope = {"scope": options.scope or unshared_name()} if is_served and setup != MODEL else {}
    serve = ["starsd", "serve", str(options.draft) if has_model else "--memory-only"]
    serve += options.for_another_model().vllm_flags() if has_model else []
    serve += ["--state-dir", options.state_dir] if options.state_dir and scope else []
    lines = [shlex.join(serve)] * is_served
    more: dict[str, Any] = {"enable_adaptive_verification": True}
    if not is_adaptive:
        more = within_graphs(k, head_tokens[0] if setup in WITH_HEAD else None)
    if setup == SUFFIX:
        config = json.dumps({"method": "suffix", "num_speculative_tokens": k, **more})
    elif setup in WITH_HEAD:
        given = {"head_tokens": head_tokens[0], "endpoint": ENDPOINT * is_served, **scope}
        config = versions.selection_beside("mtp", k, given, **more)
        lines += ['# Keep your head\'s settings, and put "starsd+" before its own method.']
        lines += [
            "# That k is for a fixed length. `starsd check` prints one for adaptive verification."
        ]
    else:
        more |= {"speculator_options": scope} if scope else {}
        config = versions.selection(versions.NEWEST_TESTED, ENDPOINT, k, **more)[1]
    engine = ["vllm", "serve", str(options.target), *options.vllm_flags()]
    engine += ["--chat-template", options.chat_template] if options.chat_template else []
    lines += [shlex.join([*engine, "--speculative-config", config])]
    if is_adaptive:
        lines += [
            "# If vLLM refuses adaptive verification, ask again with --no-adaptive-verification."
        ]
    if setup != SUFFIX:
        lines += [f"# The engines' live gain should then be about {_live_gain(results):+.0%}."]
    lines += ["# Users of one scope can learn of each other's answers by timing."] * bool(scope)
    return lines + (_plan_lines(options, results) if has_model else [])


def _live_gain(results: dict[str, Any]) -> float:
    """It compares whole drafts of one length, with an engine alone that is about like `suffix`."""
    if (setup := results["setup"]) != "memory":
        return float(results["gain"]["ratio"] - 1)
    rates = results["by_k"][str(_replayed_k(results))]
    return float(rates[setup] / rates["suffix"] - 1)


def _replayed_k(results: dict[str, Any]) -> int:
    best = results["best"][results["setup"]]["k"]
    return max(int(each) for each in results["by_k"] if int(each) <= best)


def _plan_lines(options: EvalOptions, results: dict[str, Any]) -> list[str]:
    """`plan` knows only a fixed k, so it has nothing to say where that would not pay."""
    from starsd_vllm.cli.plan import deployment_of
    from starsd_vllm.evaluate.capacity.deployment import acceptance_of
    from starsd_vllm.evaluate.capacity.options import PlanOptions
    from starsd_vllm.evaluate.capacity.plan import reason_against

    load, setup = results["load"], results["setup"]
    rates = results["by_k"][str(k := _replayed_k(results))]
    values = {
        "engines": results["engines"],
        "concurrency": load["batch_size"],
        "verify_ms": round(load["step_ms"], 3),
        "verify_ms_per_token": round(load["token_ms"], 5),
        "pass_ms": max(options.pass_ms, 0.001),
        "row_ms": max(options.row_ms, 0.001),
        "num_speculative_tokens": k,
        "acceptance": acceptance_of(rates[setup], k),
        "ngram_tokens_per_step": round(rates["suffix"], 2),
        "prompt_ratio": round(min(results["prompt_ratio"], 10_000), 1),
    }
    if reason_against(deployment_of(PlanOptions(**from_mapping(PlanOptions, values))), None):
        return []
    flags = " ".join(f"{flag_of(name)} {value}" for name, value in values.items())
    return ["# How many replicas?", f"starsd plan {flags}"]
