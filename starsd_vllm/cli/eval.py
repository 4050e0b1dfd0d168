"""Replay your logs, and say whether a draft service would pay."""

from __future__ import annotations

import argparse
import contextlib
import functools
import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from starsd_vllm.cli.flags import add_flags, from_flags, require, require_temporary_folder
from starsd_vllm.cli.output import (
    check_writable,
    console_beside,
    progress_bars,
    table_of,
    write,
    write_json,
)
from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.options import EvalOptions

if TYPE_CHECKING:
    from rich.console import Console

    from starsd_vllm.evaluate.costs import Costs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "logs",
        nargs="+",
        metavar="LOG",
        help="Requests with their answers: a file, a folder, or - for standard input.",
    )
    add_flags(parser, EvalOptions)


def run(args: argparse.Namespace) -> None:
    from starsd_vllm.evaluate import report
    from starsd_vllm.evaluate.verdict import lines_to_run

    options = _checked(EvalOptions(**from_flags(EvalOptions, args)), args.logs)
    logging.getLogger("starsd_vllm").setLevel(logging.ERROR)  # for the simulated fleets
    logging.getLogger("starsd_vllm.evaluate").setLevel(logging.WARNING)
    results, notes = _evaluate(options, args.logs)
    lines = lines_to_run(options, results)
    console = console_beside(options.json)
    _show(console, results, notes)
    if lines:
        console.print("", *lines, sep="\n", soft_wrap=True)
    write_json(options.json, results)
    if options.report:
        write(options.report, report.render(results, lines))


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


def _costs(options: EvalOptions) -> Costs:
    from starsd_vllm.engine.draft_length import OwnHead, find_head, is_hybrid
    from starsd_vllm.evaluate.costs import Costs, read_shape

    target = str(options.target)
    costs = Costs(
        gpu=options.gpu,
        num_gpus=options.tensor_parallel_size,
        step_ms=options.step_ms,
        token_ms=options.token_ms,
        pass_ms=options.pass_ms,
        row_ms=options.row_ms,
        is_hybrid=is_hybrid(target, options),
        head=find_head(target, options) or OwnHead("mtp"),
    )
    if options.gpu:
        instead = "--step-ms and --token-ms, or --engine-metrics, in place of --gpu"
        costs = replace(costs, target=read_shape(target, options, instead))
    if options.draft:
        costs = costs.and_draft_model(options.draft, target, options)
    return costs


def _evaluate(options: EvalOptions, paths: list[str]) -> tuple[dict[str, Any], list[str]]:
    from starsd_vllm.evaluate import head, metrics
    from starsd_vllm.evaluate.contenders import DraftModel, with_model, without_model
    from starsd_vllm.evaluate.evaluation import evaluate
    from starsd_vllm.evaluate.logs.reader import read_logs
    from starsd_vllm.evaluate.logs.rendering import Renderer
    from starsd_vllm.evaluate.results import results_of
    from starsd_vllm.evaluate.seeding import Seeding
    from starsd_vllm.memory.store import Store

    rates = head.checked_rates(options.head_acceptance or ())
    if options.head_metrics:
        rates = metrics.read_head_rates(options.head_metrics)
    renderer = Renderer(str(options.target), options.chat_template, options)
    # It hashes every token, and is quicker once the log's reader has loaded the tokenizer.
    vocabulary = functools.cache(renderer.vocabulary)
    draft_model = None
    if options.draft:
        draft_model = DraftModel(options.draft, options.for_another_model(), vocabulary())
    costs = _costs(options)
    if options.engine_metrics:
        # The metrics do not show what a token costs. A GPU's name tells that better than a guess.
        token_ms = costs.busy_token_ms() if options.token_ms is None else options.token_ms
        given_size = options.batch_size[0] if options.batch_size else None
        step = metrics.read_load(options.engine_metrics, token_ms, given_size)
        token_ms = options.token_ms if options.gpu else step.token_ms
        costs = replace(costs, step_ms=step.step_ms, token_ms=token_ms)
        options = replace(options, batch_size=options.batch_size or (step.batch_size,))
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
        found = {}
        for name, traffic in logs.models.items():
            if draft_model:
                local = None
                if not draft_model.translates:
                    bar = new_bar("The draft model in an engine")
                    local = draft_model.record(traffic, None, bar)
                served = draft_model.record(traffic, costs.window(), new_bar("In the service"))
                contenders = with_model(served, local)
            else:
                contenders = without_model(vocabulary())
            found[name] = evaluate(options, traffic, contenders, costs, rates, new_bar)
        if store and seeding:
            seeding.add_to(store, options, vocabulary())
    return results_of(logs, found), logs.notes()


def _show(console: Console, results: dict[str, Any], notes: list[str]) -> None:
    """The most used model comes last, next to the lines that are for it."""
    from starsd_vllm.evaluate import report

    for note in notes:
        console.print(note)
    for name, found in reversed(results["by_model"].items()):
        if len(results["by_model"]) > 1:
            console.print(f"\nFor {name or 'the records without a model'}:")
        console.print(report.method(found), report.LEGEND)
        console.print(table_of(report.by_contender(found)))
        if len(found["cases"]) > 1:
            console.print(table_of(report.by_case(found)))
        console.print(found["verdict"])
