"""Measure a running service, with stand-ins for vLLM engines.

Each stand-in has starsd's real client, but replays logged answers, and sleeps for as long as the
target's step would take. The bench runs each fleet with plain decoding, with n-gram drafts alone
and with the service, and ends with the verdict of `starsd eval`.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import logging
from typing import TYPE_CHECKING, Any

from starsd_vllm.cli.flags import (
    add_flags,
    client_options_of,
    from_flags,
    require,
    require_temporary_folder,
)
from starsd_vllm.cli.output import (
    NewBar,
    Page,
    check_writable,
    counted,
    new_console,
    progress_bars,
    write_json,
)
from starsd_vllm.client.endpoint import parse_endpoints
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.options import BenchOptions
from starsd_vllm.logs import plain

if TYPE_CHECKING:
    from starsd_vllm.evaluate.bench.fleet import Bench, EngineSpec
    from starsd_vllm.evaluate.logs.reader import Logs

Json = dict[str, Any]

FORMAT_VERSION = 1  # of the --json file
DEFAULT_ENDPOINT = "tcp://127.0.0.1:7400"
# The options of an engine that the bench has flags for.
CLIENT_FLAGS = ("timeout_ms", "ngram", "min_confidence", "draft_model")

_EXAMPLES = """\
For example:

  starsd bench
  starsd bench tcp://127.0.0.1:7400 --target TARGET \\
    --requests requests.jsonl --engines 1,4 --verify-ms 30 --json bench.json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [ENDPOINT] [options]"
    parser.epilog = _EXAMPLES
    parser.add_argument(
        "endpoint",
        nargs="?",
        metavar="ENDPOINT",
        default=DEFAULT_ENDPOINT,
        help="The service's address, as you would give it to an engine. Default: %(default)s.",
    )
    add_flags(parser, BenchOptions)
    add_flags(parser, ClientOptions, CLIENT_FLAGS)


def run(args: argparse.Namespace) -> None:
    from starsd_vllm.evaluate.bench.fleet import Bench, sample
    from starsd_vllm.evaluate.bench.results import plot
    from starsd_vllm.evaluate.logs.reader import read_logs
    from starsd_vllm.evaluate.logs.rendering import Renderer

    options = BenchOptions(**from_flags(BenchOptions, args))
    parse_endpoints(args.endpoint)  # to find a mistake in it before the log is read
    check_writable(options.json, options.plot, inputs=[options.traces or options.requests or ""])
    require_temporary_folder()
    if options.plot:
        require("bench", "matplotlib")
    logging.getLogger("starsd_vllm.client").setLevel(logging.WARNING)
    client_options = client_options_of(args)
    with progress_bars() as new_bar:
        renderer = Renderer(options.target, options.chat_template, options)
        with read_logs([_log_of(options)], renderer, progress=new_bar("Reading")) as logs:
            bench = Bench(
                endpoint=args.endpoint,
                vocabulary=renderer.vocabulary(),
                traces=sample(logs.main, logs.main.num_turns),
                k=options.num_speculative_tokens,
                client_options=client_options,
                status_url=options.status_url,
            )
            results, num_replayed = _measure(bench, options, logs, new_bar)
    _show(options, logs, results, num_replayed)
    write_json(options.json, results)
    if options.plot:
        plot(options.plot, results["runs"])


def _log_of(options: BenchOptions) -> str:
    from starsd_vllm.evaluate.bench.fleet import BUILT_IN_CHATS

    if options.traces and options.requests:
        raise StarSDError("give --traces or --requests, not both.")
    return options.traces or options.requests or str(BUILT_IN_CHATS)


def _measure(bench: Bench, options: BenchOptions, logs: Logs, new_bar: NewBar) -> tuple[Json, int]:
    """Returns the contents of the JSON file, and how many answers the fleets drew on."""
    from starsd_vllm.evaluate.bench.results import calibrate, held_to, judge

    bench.service_totals()  # to find a wrong --status-url before the runs
    welcome = bench.welcome()
    has_model = welcome.has_model
    has_scope = not has_model or bool(bench.client_options.get("scope"))
    with contextlib.ExitStack() as stack:

        def stage(*, needs_scope: bool) -> Bench:
            """Each stage has a scope of its own, so that none recalls another's answers."""
            return stack.enter_context(bench.in_new_scope()) if needs_scope else bench

        bar = new_bar("Measuring acceptance and passes")
        calibration = calibrate(stage(needs_scope=not has_model), bar)
        calibration["draft_model"] = plain(welcome.model)

        fleets = stage(needs_scope=has_scope)
        if has_scope:
            fleets.fill_scope()
        runs = []
        for size in options.engines:
            bar = new_bar(f"Replaying a fleet of {size}")
            runs.append(fleets.compare(_specs(options, size), options.duration_s, bar))

        judging = stage(needs_scope=has_model and has_scope)
        judged = judge(judging, options, logs, calibration if has_model else None, new_bar)
    shown_options = dataclasses.asdict(options)
    del shown_options["hf_token"]  # which is a secret
    results = {
        "version": FORMAT_VERSION,
        "options": shown_options,
        "calibration": calibration,
        "runs": runs,
        "has_model": has_model,
        "eval": held_to(runs, judged) if judged else None,
    }
    return results, len(fleets.traces)


def _specs(options: BenchOptions, num_engines: int) -> list[EngineSpec]:
    """A fleet's engines, which take each option's values in turn."""
    from starsd_vllm.cost import Cost
    from starsd_vllm.evaluate.bench.fleet import EngineSpec
    from starsd_vllm.evaluate.engine_model import EngineModel

    def nth(values: tuple[Any, ...], index: int) -> Any:
        return values[index % len(values)]

    specs = []
    for index in range(num_engines):
        cost = Cost(
            fixed_s=nth(options.verify_ms, index) / 1000,
            token_s=nth(options.verify_ms_per_token, index) / 1000,
        )
        model = EngineModel(cost, batch_size=nth(options.concurrency, index))
        specs.append(EngineSpec(model, link_s=nth(options.link_ms, index) / 1000))
    return specs


def _show(options: BenchOptions, logs: Logs, results: Json, num_replayed: int) -> None:
    from starsd_vllm.evaluate.bench.results import MAX_PROMPT_TOKENS, MAX_TOKENS, ROWS_LEGEND, rows

    page = Page(new_console(options.json))
    page.items(logs.notes())
    answers = f"{num_replayed:,} of {logs.main.num_turns:,} answers"
    if len(logs.models) > 1:
        answers += f", those of {next(iter(logs.models)) or 'no model'}"
    page.paragraphs(f"The engines replayed {answers}. No target ran: a sleep stood in for it.")
    if results["has_model"]:
        calibration = results["calibration"]
        page.paragraphs(
            f"With drafts of {options.num_speculative_tokens} tokens, {calibration['draft_model']} "
            f"gives {calibration['tokens_per_step']:.2f} tokens per step on these requests, and "
            f"n-gram drafts alone give {calibration['ngram_tokens_per_step']:.2f}. That is from "
            f"{counted(calibration['num_turns'], 'answer')}: up to {MAX_TOKENS} tokens of each, "
            f"after the last {MAX_PROMPT_TOKENS} of its prompt."
        )
    page.table(rows(results["runs"]))
    page.paragraphs(ROWS_LEGEND)
    page.items([_service_line(run) for run in results["runs"] if "service" in run["starsd"]])
    if results["eval"]:
        page.paragraphs(results["eval"]["verdict"])
    else:
        page.paragraphs("For a verdict on so long a log, use starsd eval --draft.")
    page.print()


def _service_line(run: Json) -> str:
    service = run["starsd"]["service"]
    return (
        f"With {counted(run['engines'], 'engine')}, the service is idle {service['idle']:.0%} of "
        f"the time, a draft queues for {service['queue_ms']:.1f} ms, and a pass takes "
        f"{service['pass_ms']:.1f} ms."
    )
