"""Replay a fleet against a running service."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import logging
import os
from typing import TYPE_CHECKING, Any

from starsd_vllm.cli.flags import add_flags, from_flags, require, require_temporary_folder
from starsd_vllm.cli.output import (
    check_writable,
    console_beside,
    progress_bars,
    table_of,
    write_json,
)
from starsd_vllm.client.endpoint import parse_endpoints
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.options import BenchOptions
from starsd_vllm.logs import plain
from starsd_vllm.options import from_environment

if TYPE_CHECKING:
    from starsd_vllm.evaluate.bench.fleet import Member

FORMAT_VERSION = 1
CLIENT_FLAGS = ("timeout_ms", "ngram", "min_confidence", "draft_model")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "endpoint", nargs="?", default="tcp://127.0.0.1:7400", help="(default: %(default)s)"
    )
    add_flags(parser, BenchOptions)
    add_flags(parser, ClientOptions, CLIENT_FLAGS)


def run(args: argparse.Namespace) -> None:
    from starsd_vllm.evaluate.bench.fleet import Bench, sample
    from starsd_vllm.evaluate.bench.results import (
        LABELS,
        MAX_PROMPT_TOKENS,
        MAX_TOKENS,
        calibrate,
        held_to,
        plot,
        rows,
        verdict_of,
    )
    from starsd_vllm.evaluate.logs.reader import read_logs
    from starsd_vllm.evaluate.logs.rendering import Renderer

    options = BenchOptions(**from_flags(BenchOptions, args))
    parse_endpoints(args.endpoint)
    check_writable(options.json, options.plot, inputs=[options.traces or options.requests or ""])
    require_temporary_folder()
    if options.plot:
        require("bench", "matplotlib")
    logging.getLogger("starsd_vllm.client").setLevel(logging.WARNING)
    client_options = from_environment(ClientOptions, os.environ) | from_flags(ClientOptions, args)
    k = options.num_speculative_tokens
    console = console_beside(options.json)
    with contextlib.ExitStack() as stack:
        new_bar = stack.enter_context(progress_bars())
        renderer = Renderer(options.target, options.chat_template, options)
        logs = stack.enter_context(
            read_logs([_log_of(options)], renderer, progress=new_bar("Reading"))
        )
        traces = sample(logs.main, logs.main.num_turns)
        vocabulary = renderer.vocabulary()
        bench = Bench(args.endpoint, vocabulary, traces, k, client_options, options.status_url)
        bench.service_totals()
        welcome = bench.welcome()
        has_model = welcome.has_model
        has_scope = not has_model or bool(client_options.get("scope"))

        def scoped(is_wanted: bool) -> Bench:
            """Each stage has a scope of its own, so that none recalls another's answers."""
            return stack.enter_context(bench.in_new_scope()) if is_wanted else bench

        calibration = calibrate(scoped(not has_model), new_bar("Measuring acceptance and passes"))
        calibration["draft_model"] = plain(welcome.model)
        fleets = scoped(has_scope)
        runs = []
        if has_scope:
            fleets.warm_up()
        for size in options.engines:
            bar = new_bar(f"Replaying a fleet of {size}")
            runs.append(fleets.compare(_specs(options, size), options.duration_s, bar))
        of_model = calibration if has_model else None
        found = verdict_of(scoped(has_model and has_scope), options, logs, of_model, new_bar)
        found = found and held_to(runs, found)

    drawn = f"The engines draw on {len(fleets.traces):,} of {logs.main.num_turns:,} answers"
    drawn += f", those of {next(iter(logs.models)) or 'no model'}" * (len(logs.models) > 1)
    console.print(
        f"{drawn}. The target is replayed: a sleep stands in for it.", *logs.notes(), sep="\n"
    )
    if has_model:
        console.print(
            "{draft_model} gives {tokens_per_step:.2f} tokens per step at k={k} on these requests, "
            "and n-gram alone {ngram_tokens_per_step:.2f}. That is from {num_turns} answers: up to "
            "{0} tokens each, after the last {1} of its prompt.".format(
                MAX_TOKENS, MAX_PROMPT_TOKENS, k=k, **calibration
            )
        )
    console.print(table_of(rows(runs)))
    for each in runs:
        if service := each["starsd"].get("service"):
            console.print(
                f"{each['engines']} engines: the service idles {service['idle']:.0%}, a draft "
                f"queues {service['queue_ms']:.1f} ms, a pass takes {service['pass_ms']:.1f} ms."
            )
    console.print(
        found["verdict"] if found else "For a verdict on so long a log, use starsd eval --draft."
    )
    results = {
        "version": FORMAT_VERSION,
        "options": {k: v for k, v in dataclasses.asdict(options).items() if k != "hf_token"},
        "calibration": calibration,
        "runs": runs,
        "has_model": has_model,
        "eval": found,
    }
    write_json(options.json, results)
    if options.plot:
        curves = {
            label: [each[mode]["tokens_per_s"] for each in runs] for mode, label in LABELS.items()
        }
        plot(options.plot, options.engines, curves, "Replayed targets on one service")


def _specs(options: BenchOptions, size: int) -> list[Member]:
    from starsd_vllm.cost import Cost
    from starsd_vllm.evaluate.bench.fleet import Member
    from starsd_vllm.evaluate.engine_model import EngineModel

    def member(index: int) -> Member:
        def its(values: tuple[Any, ...]) -> Any:
            return values[index % len(values)]

        cost = Cost(its(options.verify_ms) / 1000, its(options.verify_ms_per_token) / 1000)
        return Member(EngineModel(cost, its(options.concurrency)), its(options.link_ms) / 1000)

    return [member(index) for index in range(size)]


def _log_of(options: BenchOptions) -> str:
    from starsd_vllm.evaluate.bench.fleet import BUILT_IN_CHATS

    if options.traces and options.requests:
        raise StarSDError("give --traces or --requests, not both.")
    return options.traces or options.requests or str(BUILT_IN_CHATS)
