"""Replay a fleet against a running service."""

from __future__ import annotations

import argparse
import dataclasses
import json
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from starsd_vllm.bench.options import BenchOptions
from starsd_vllm.cli.flags import add_flags, check_writable, from_flags, require
from starsd_vllm.client.endpoint import parse_endpoints
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.errors import StarSDError, first_line
from starsd_vllm.options import from_environment

if TYPE_CHECKING:
    from starsd_vllm.bench.replay import EngineSpec
    from starsd_vllm.bench.workload import Trace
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
    from rich.console import Console
    from rich.progress import Progress

    from starsd_vllm.bench import report
    from starsd_vllm.bench.calibration import calibrate
    from starsd_vllm.bench.fleet import WARM_UP, Bench

    options = BenchOptions(**from_flags(BenchOptions, args))
    parse_endpoints(args.endpoint)
    check_writable(options.json, options.plot)
    if options.plot:
        require("bench", "matplotlib")
    logging.getLogger("starsd_vllm.client").setLevel(logging.WARNING)
    client_options = from_environment(ClientOptions, os.environ) | from_flags(ClientOptions, args)
    vocabulary, traces = _workload(options)
    k = options.num_speculative_tokens
    bench = Bench(args.endpoint, vocabulary, traces, k, client_options, options.status_url)
    bench.service_totals()

    with Progress(console=Console(stderr=True), transient=True, refresh_per_second=2) as progress:
        task = progress.add_task("Measuring acceptance and passes", total=None)
        calibration = calibrate(bench)
        total_s = 2 * (1 + WARM_UP) * options.duration_s * len(options.engines)
        bench.on_progress = lambda seconds: progress.advance(task, seconds)
        runs = []
        for size in options.engines:
            progress.update(task, description=f"Replaying a fleet of {size}", total=total_s)
            runs.append(bench.compare(_specs(options, size), options.duration_s))

    console = Console(stderr=options.json == "-", highlight=False, markup=False)
    console.print(
        f"{calibration['draft_model']} gives {calibration['tokens_per_step']:.2f} tokens per step "
        f"at k={k} on these requests, and n-gram alone {calibration['ngram_tokens_per_step']:.2f}. "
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
        "options": dataclasses.asdict(options),
        "calibration": calibration,
        "runs": runs,
    }
    if options.json == "-":
        print(json.dumps(results, indent=1))
    elif options.json:
        Path(options.json).write_text(json.dumps(results, indent=1) + "\n")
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


def _workload(options: BenchOptions) -> tuple[Vocabulary, list[Trace]]:
    from starsd_vllm.bench.workload import BUILT_IN_CHATS, read_chats, read_traces
    from starsd_vllm.client.tokenizer import load_vocabulary

    if options.traces and options.requests:
        raise StarSDError("give --traces or --requests, not both.")
    if options.traces:
        traces = read_traces(options.traces)
        return load_vocabulary(options.target), traces
    require("bench", "transformers", "jinja2")
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(options.target, trust_remote_code=False)
    except Exception as error:  # the hub and the file formats each have their own
        raise StarSDError(
            f"cannot load the tokenizer of --target {options.target}: {first_line(error)}"
        ) from None
    if not tokenizer.chat_template:
        raise StarSDError(f"--target {options.target} has no chat template. Use --traces.")
    return load_vocabulary(tokenizer), read_chats(options.requests or BUILT_IN_CHATS, tokenizer)
