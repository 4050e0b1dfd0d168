"""Replay your logs, and say whether starsd would pay, and how to run it.

It compares starsd with vLLM's own ways to speculate, by the output tokens a second that each makes
of a GPU. It needs no service and no GPU, since the logged answers stand in for the target model.
The more that you tell it about your fleet, the less it assumes.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from starsd_vllm.cli.flags import add_flags, from_flags, require, require_temporary_folder
from starsd_vllm.cli.output import (
    NewBar,
    Page,
    check_writable,
    new_console,
    progress_bars,
    write,
    write_json,
)
from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.options import EvalOptions
from starsd_vllm.logs import plain

if TYPE_CHECKING:
    from starsd_vllm.evaluate.contenders import Contenders, DraftModelRecorder
    from starsd_vllm.evaluate.conversation import Spool
    from starsd_vllm.evaluate.costs import Costs
    from starsd_vllm.evaluate.verdict import Verdict

_SECTIONS = {
    "your fleet": ("engines", "routing", "batch_size", "engine_metrics", "adaptive_verification"),
    "what your target costs": ("gpu", "tensor_parallel_size", "gpu_price", "step_ms", "token_ms"),
    "if you run a head": ("head_acceptance", "head_metrics", "head_ms"),
    "to try a draft model": ("draft", "link_ms", "pass_ms", "row_ms"),
    "the results": ("report", "json", "num_speculative_tokens", "scope"),
    "to start a service with the log's answers": ("state_dir", "scope_all_requests", "tenant"),
}
_EXAMPLES = """\
A log may have OpenAI or Anthropic requests with their responses, chats with their answers, or
vLLM's own log of requests and outputs. For example:

  starsd eval requests.jsonl --target Qwen/Qwen3-32B
  starsd eval requests.jsonl --target Qwen/Qwen3-32B --engines 8 \\
    --gpu h100 --tensor-parallel-size 2 --report report.html
  starsd eval requests.jsonl --target Qwen/Qwen3-32B \\
    --gpu h100 --draft Qwen/Qwen3-0.6B --max-turns 200
"""


class _Findings(NamedTuple):
    results: dict[str, Any]  # as the JSON file has them
    verdicts: Mapping[str, Verdict]  # by the name of the model in the log
    notes: list[str]  # on skipped records, which they may quote, so they are for the terminal only


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s LOG [LOG ...] --target MODEL [options]"
    parser.epilog = _EXAMPLES
    parser.add_argument(
        "logs",
        nargs="+",
        metavar="LOG",
        help="A file of requests with their answers, a folder of such files, or - for standard "
        "input.",
    )
    add_flags(parser, EvalOptions, sections=_SECTIONS)


def run(args: argparse.Namespace) -> None:
    from starsd_vllm.evaluate import report
    from starsd_vllm.evaluate.verdict import lines_to_run

    options = EvalOptions(**from_flags(EvalOptions, args))
    _check(options, args.logs)
    # The simulated fleets are real clients and services, whose logs would only confuse.
    logging.getLogger("starsd_vllm").setLevel(logging.ERROR)
    logging.getLogger("starsd_vllm.evaluate").setLevel(logging.WARNING)
    findings = _evaluate(options, args.logs)
    lines = lines_to_run(options, findings.results)
    _show(options, findings, lines)
    write_json(options.json, findings.results)
    if options.report:
        write(options.report, report.render(options, findings.results, findings.verdicts, lines))


def _check(options: EvalOptions, logs: list[str]) -> None:
    """Finds what mistakes it can before the replay, which may take minutes."""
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
    if options.head_metrics or options.engine_metrics:
        require("bench", "prometheus_client")
    if options.report:
        require("bench", "jinja2", "matplotlib")
    if options.draft:
        require("service", "torch", "transformers")


def _evaluate(options: EvalOptions, paths: list[str]) -> _Findings:
    """Replays each model's traffic, and adds the answers to `--state-dir` if there is one."""
    from starsd_vllm.evaluate import head, metrics
    from starsd_vllm.evaluate.contenders import DraftModelRecorder, without_model
    from starsd_vllm.evaluate.evaluation import evaluate
    from starsd_vllm.evaluate.logs.reader import read_logs
    from starsd_vllm.evaluate.logs.rendering import Renderer
    from starsd_vllm.evaluate.results import results_of, skip_warnings, verdict_on_log
    from starsd_vllm.evaluate.seeding import Seeding
    from starsd_vllm.memory.store import Store

    head_rates = head.checked_rates(options.head_acceptance or ())
    if options.head_metrics:
        head_rates = metrics.read_head_rates(options.head_metrics)
    renderer = Renderer(str(options.target), options.chat_template, options)
    # The vocabulary hashes every token, which is quicker once the log's reader has loaded the
    # tokenizer. So it is made at its first use.
    vocabulary = functools.cache(renderer.vocabulary)
    draft_model = None
    if options.draft:
        draft_model = DraftModelRecorder(options.draft, options.for_another_model(), vocabulary())
    costs = _costs(options)
    if options.engine_metrics:
        options, costs = _at_measured_load(options.engine_metrics, options, costs)

    with contextlib.ExitStack() as stack:
        store = None
        if options.state_dir:
            store = stack.enter_context(contextlib.closing(Store(options.state_dir)))
        new_bar = stack.enter_context(progress_bars())
        reading = read_logs(
            paths,
            renderer,
            model=options.served_model_name,
            max_turns=options.max_turns,
            progress=new_bar("Reading"),
        )
        logs = stack.enter_context(reading)
        # This refuses a log that may not enter a scope, so it comes before the replay.
        seeding = Seeding(logs, options) if store else None
        evaluations = {}
        for name, traffic in logs.models.items():
            if draft_model:
                contenders = _with_draft_model(draft_model, traffic, costs, new_bar)
            else:
                contenders = without_model(vocabulary())
            evaluations[name] = evaluate(options, traffic, contenders, costs, head_rates, new_bar)
        if store and seeding:
            seeding.add_to(store, options, vocabulary())
    warnings = skip_warnings(logs)
    verdicts = {name: verdict_on_log(each, warnings) for name, each in evaluations.items()}
    return _Findings(results_of(logs, evaluations), verdicts, logs.notes())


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


def _at_measured_load(source: str, options: EvalOptions, costs: Costs) -> tuple[EvalOptions, Costs]:
    """Takes the batch size and the time of a step from an engine's metrics."""
    from starsd_vllm.evaluate.metrics import read_load

    # The metrics do not show what a token costs. A GPU's name tells that better than a guess does.
    token_ms = costs.busy_token_ms() if options.token_ms is None else options.token_ms
    given_size = options.batch_size[0] if options.batch_size else None
    step = read_load(source, token_ms, given_size)
    options = replace(options, batch_size=options.batch_size or (step.batch_size,))
    costs = replace(
        costs, step_ms=step.step_ms, token_ms=options.token_ms if options.gpu else step.token_ms
    )
    return options, costs


def _with_draft_model(
    draft_model: DraftModelRecorder, traffic: Spool, costs: Costs, new_bar: NewBar
) -> Contenders:
    """Runs the draft model over the traffic, as an engine would and as the service would."""
    from starsd_vllm.evaluate.contenders import with_model

    local = None
    if not draft_model.translates:  # vLLM cannot run a draft model with another tokenizer.
        local = draft_model.record(traffic, None, new_bar("Running a local draft model"))
    shared = draft_model.record(traffic, costs.window(), new_bar("Running a shared draft model"))
    return with_model(shared, local)


def _show(options: EvalOptions, findings: _Findings, lines: list[str]) -> None:
    """Prints each model's verdict. The most used model comes last, since the `lines` are for it."""
    from starsd_vllm.evaluate import report

    page = Page(new_console(options.json))
    page.items(findings.notes)
    by_model = findings.results["by_model"]
    for model, results in reversed(by_model.items()):
        verdict = findings.verdicts[model]
        if len(by_model) > 1:
            page.heading(f"=== {plain(report.title_of(model))} ===")
        page.paragraphs(*verdict.warnings)
        page.heading(verdict.advice)
        page.paragraphs(*verdict.reasons, *verdict.remarks)
        page.heading("What was assumed:")
        page.items(report.assumptions(options, results, verdict), bullet="- ")
        for table in report.tables(results, is_detailed=False):
            page.heading(f"{table.title}:")
            page.table(table.rows)
            page.paragraphs(table.legend)
    # By this point, the verdict has scrolled off most terminals.
    advice = next(iter(findings.verdicts.values())).advice
    page.heading(f"In short, {advice[0].lower()}{advice[1:]}")
    if lines:
        page.heading("What to type:")
        page.lines(lines)
    page.print()
