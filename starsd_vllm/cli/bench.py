"""Replay a fleet against a running service."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import logging
import os
from typing import TYPE_CHECKING, Any

from starsd_vllm.bench.options import BenchOptions
from starsd_vllm.cli.flags import add_flags, from_flags, require, require_temporary_folder
from starsd_vllm.cli.output import check_writable, console_beside, progress_bars, write_json
from starsd_vllm.client.endpoint import parse_endpoints
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.errors import StarSDError
from starsd_vllm.options import from_environment

if TYPE_CHECKING:
    from starsd_vllm.bench.replay import EngineSpec
    from starsd_vllm.evaluate.conversation import Trace
    from starsd_vllm.evaluate.spool import Progress
    from starsd_vllm.protocol.vocabulary import Vocabulary

FORMAT_VERSION = 1
CLIENT_FLAGS = ("timeout_ms", "ngram", "min_confidence")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "endpoint", nargs="?", default="tcp://127.0.0.1:7400", help="(default: %(default)s)"
    )
    add_flags(parser, BenchOptions)
    add_flags(parser, ClientOptions, CLIENT_FLAGS)


def run(args: argparse.Namespace) -> None:
    from starsd_vllm.bench import report
    from starsd_vllm.bench.calibration import MAX_PROMPT_TOKENS, MAX_TOKENS, calibrate
    from starsd_vllm.bench.fleet import Bench

    options = BenchOptions(**from_flags(BenchOptions, args))
    parse_endpoints(args.endpoint)
    check_writable(options.json, options.plot, inputs=[options.traces or options.requests or ""])
    require_temporary_folder()
    if options.plot:
        require("bench", "matplotlib")
    logging.getLogger("starsd_vllm.client").setLevel(logging.WARNING)
    client_options = from_environment(ClientOptions, os.environ) | from_flags(ClientOptions, args)
    k, console = options.num_speculative_tokens, console_beside(options.json)
    with progress_bars() as new_bar:
        vocabulary, traces, notes = _workload(options, new_bar("Reading"))
        bench = Bench(args.endpoint, vocabulary, traces, k, client_options, options.status_url)
        bench.service_totals()
        calibration, runs = calibrate(bench, new_bar("Measuring acceptance and passes")), []
        for size in options.engines:
            bar = new_bar(f"Replaying a fleet of {size}")
            runs.append(bench.compare(_specs(options, size), options.duration_s, bar))

    console.print(*notes, sep="\n")
    console.print(
        f"{calibration['draft_model']} gives {calibration['tokens_per_step']:.2f} tokens per step "
        f"at k={k} on these requests, and n-gram alone {calibration['ngram_tokens_per_step']:.2f}. "
        f"That is from {calibration['num_turns']} answers: up to {MAX_TOKENS} tokens each, after "
        f"the last {MAX_PROMPT_TOKENS} of its prompt. "
        "The target is replayed: a sleep stands in for it."
    )
    console.print(report.table(runs))
    for each in runs:
        if service := each["starsd"].get("service"):
            console.print(
                f"{each['engines']} engines: the service idles {service['idle']:.0%}, a draft "
                f"queues {service['queue_ms']:.1f} ms, a pass takes {service['pass_ms']:.1f} ms."
            )
    results = {
        "version": FORMAT_VERSION,
        "options": {k: v for k, v in dataclasses.asdict(options).items() if k != "hf_token"},
        "calibration": calibration,
        "runs": runs,
    }
    write_json(options.json, results)
    if options.plot:
        curves = {
            label: [each[mode]["tokens_per_s"] for each in runs]
            for mode, label in report.LABELS.items()
        }
        report.plot(options.plot, options.engines, curves, "Replayed targets on one service")


def _specs(options: BenchOptions, size: int) -> list[EngineSpec]:
    from starsd_vllm.bench.replay import EngineSpec

    def nth(values: tuple[Any, ...], index: int) -> Any:
        return values[index % len(values)]

    return [
        EngineSpec(
            verify_s=nth(options.verify_ms, i) / 1000,
            verify_s_per_token=nth(options.verify_ms_per_token, i) / 1000,
            concurrency=nth(options.concurrency, i),
            link_s=nth(options.link_ms, i) / 1000,
        )
        for i in range(size)
    ]


def _workload(
    options: BenchOptions, progress: Progress
) -> tuple[Vocabulary, list[Trace], list[str]]:
    """The last are lines for the user."""
    from starsd_vllm.bench.workload import BUILT_IN_CHATS, sample
    from starsd_vllm.evaluate.logs import Logs
    from starsd_vllm.evaluate.rendering import Renderer

    if options.traces and options.requests:
        raise StarSDError("give --traces or --requests, not both.")
    renderer = Renderer(options.target, options.chat_template, options)
    with contextlib.closing(Logs(renderer)) as logs:
        logs.read([options.traces or options.requests or str(BUILT_IN_CHATS)], progress=progress)
        traces = sample(logs, logs.num_turns)
    drawn = f"The engines draw on {len(traces):,} of {logs.num_turns:,} answers."
    return renderer.vocabulary(), traces, [drawn, *logs.notes()]
