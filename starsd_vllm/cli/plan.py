"""Say which fleets a shared draft model pays for, and how many replicas each needs.

It simulates a service and its engines on invented text, which takes a few seconds for each size of
fleet. It takes the acceptance rate and the costs from the file of `starsd bench --json`, or from
flags, which override that file. If you have logs, `starsd eval` tells you more.
"""

from __future__ import annotations

import argparse
import json
import logging
import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from starsd_vllm.cli.bench import FORMAT_VERSION
from starsd_vllm.cli.flags import add_flags, flag_of, from_flags
from starsd_vllm.cli.output import Page, new_console, progress_bars
from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.options import PlanOptions
from starsd_vllm.hub import HubOptions
from starsd_vllm.options import from_mapping

if TYPE_CHECKING:
    from starsd_vllm.evaluate.costs import Costs
    from starsd_vllm.evaluate.plan import Plan, Round

Json = dict[str, Any]

# A bench's own verdict still holds if only these options differ from the bench's.
_SAME_LOAD = {"engines", "draft_model", "target", "kv_cache_memory_bytes", "gpu_price"}

_EXAMPLES = """\
For example:

  starsd plan bench.json --engines 8,32,128
  starsd plan --gpu h100 --target TARGET --draft-model DRAFT_MODEL \\
    --acceptance 0.7 --concurrency 16 --context-tokens 4000 --engines 8,32
"""


class Benched(NamedTuple):
    """What `plan` takes from a bench's file."""

    options: dict[str, Any]  # for `PlanOptions`. Engines that differed count as their mean.
    judged: Json  # the bench's results from `starsd eval`'s code, or empty if it has none
    has_model: bool = True
    objection: str = ""  # what the bench's real runs say against a shared draft model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [FILE] [options]"
    parser.epilog = _EXAMPLES
    parser.add_argument(
        "bench",
        nargs="?",
        metavar="FILE",
        help="The file from starsd bench --json. Without it, give --acceptance, and either --gpu "
        "with both models, or --verify-ms and --pass-ms.",
    )
    add_flags(parser, PlanOptions)


def run(args: argparse.Namespace) -> None:
    from starsd_vllm.evaluate.plan import Plan
    from starsd_vllm.evaluate.results import price_remarks
    from starsd_vllm.evaluate.verdict import SERVED

    benched = read_bench(args.bench) if args.bench else Benched(options={}, judged={})
    flags = from_flags(PlanOptions, args)
    options = PlanOptions(**benched.options | flags)
    measured = PlanOptions(**benched.options)
    changed = {name for name in flags if flags[name] != getattr(measured, name)} - _SAME_LOAD
    page = Page(new_console())
    if not benched.has_model:
        if changed - {"service_cost"}:
            raise StarSDError("that bench had no draft model. For another load, use starsd eval.")
        page.paragraphs(*_without_model(benched.judged))
        page.print()
        return

    # The simulated fleets are real clients and services, whose logs would only confuse.
    logging.getLogger("starsd_vllm").setLevel(logging.ERROR)
    costs = _costs(options)
    plan = Plan(options, float(options.acceptance or 0), costs)
    cases = _cases(plan, options.engines, judged={} if changed else benched.judged)

    papers = plan.papers_round()
    page.table(_rows([cases[size] for size in options.engines], papers))
    page.paragraphs(_ROWS_LEGEND, _on_the_papers_model(papers))
    if options.state_bytes:
        page.paragraphs(
            f"Hidden states take {1000 * plan.states_s:.2f} ms of each step, on a link of "
            f"{options.link_gbps:g} Gbit/s."
        )
    page.paragraphs(_on_gpu_memory(options, costs))
    largest = cases[max(options.engines)]
    if benched.objection and not changed and largest["setup"] in SERVED:
        page.paragraphs(benched.objection)
    else:
        page.paragraphs(largest["verdict"], *price_remarks(largest, options.gpu_price))
    page.print()


def _without_model(judged: Json) -> list[str]:
    """The paragraphs for a bench of a memory-only service, which leaves nothing to simulate."""
    from starsd_vllm.evaluate.verdict import NOTHING

    if judged["setup"] == NOTHING:
        return [judged["verdict"]]
    return [judged["verdict"], "One replica, on one core, passes on the answers of 256 engines."]


def _cases(plan: Plan, sizes: tuple[int, ...], judged: Json) -> dict[int, Json]:
    """The results and the verdict for each number of engines."""
    from starsd_vllm.evaluate.results import of_case
    from starsd_vllm.evaluate.verdict import verdict_on

    cases: dict[int, Json] = {}
    # The bench has judged its own fleet from the whole log, so that verdict stands. A file from
    # before 0.5.0 lacks this key, and its verdict is not used, since it left out the service's GPU.
    if "tokens_per_second_per_gpu" in judged:
        cases[judged["engines"]] = judged
    with progress_bars() as new_bar:
        bar = new_bar("Simulating")
        for number, size in enumerate(sizes):
            bar(number / len(sizes))
            if size not in cases:
                case = plan.case(size)
                cases[size] = {**of_case(case), "verdict": verdict_on(case).text}
    return cases


_ROWS_LEGEND = (
    "The three ratios are throughputs, over that of plain decoding: with a shared draft model on "
    "that many replicas, with a local one in each engine, and with vLLM's suffix decoding."
)


def _rows(cases: list[Json], papers: Round) -> list[list[str]]:
    from starsd_vllm.evaluate.verdict import DRAFT_MODEL, LABELS, MIX, MODEL, SUFFIX

    titles = ["engines", "replicas", "shared\nmodel", "local\nmodel", "suffix", "what to run"]
    rows = [[*titles, "paper's\ntokens/s"]]
    for case in cases:
        speeds = case["tokens_per_second_per_gpu"]
        shared = MIX if MIX in speeds else MODEL
        ratios = [
            f"{speeds[name]:.2f}x" if name in speeds else "-"
            for name in (shared, DRAFT_MODEL, SUFFIX)
        ]
        row = [
            f"{case['engines']:,}",
            f"{case['best'][shared]['replicas']:,}",
            *ratios,
            # The longer labels would not fit, and only a bench's own verdict can advise those.
            LABELS[case["advised"]].replace(" with ", "\nwith "),
            f"{papers.throughput(case['engines']):,.0f}",
        ]
        rows.append(row)
    return rows


def _on_the_papers_model(papers: Round) -> str:
    return (
        "The last column is the whole fleet's speed in the StarSD paper's model, where one replica "
        "drafts for one engine at a time. Drafting takes S and verifying takes Z, so a round of N "
        f"engines takes max(N*S, S + Z). Here S = {1000 * papers.service_s:.3g} ms and Z = "
        f"{1000 * papers.away_s:.3g} ms, so N_full = {papers.n_full} engines saturate the replica."
    )


def _on_gpu_memory(options: PlanOptions, costs: Costs) -> str:
    """Says how much GPU memory an engine gains by having no draft model of its own."""
    from starsd_vllm.evaluate.costs import read_shape
    from starsd_vllm.evaluate.hardware.gpus import GPUS
    from starsd_vllm.evaluate.hardware.passes import kv_capacity_bytes

    if not (options.draft_model and options.target):
        return "Add --draft-model and --target to see the GPU memory that each engine gains."
    hub = HubOptions()
    try:
        draft = costs.draft or read_shape(options.draft_model, hub, "another --draft-model")
        target = costs.target or read_shape(options.target, hub, "another --target")
    except StarSDError as error:
        return f"The GPU memory that each engine gains is unknown: {error}"
    context = options.context_tokens
    draft_token_bytes = draft.request_bytes(context, options.tensor_parallel_size) / context
    target_token_bytes = target.request_bytes(context, options.tensor_parallel_size) / context
    free_bytes: float = options.kv_cache_memory_bytes
    if costs.gpu:
        free_bytes = kv_capacity_bytes(GPUS[costs.gpu], costs.num_gpus, target.weight_bytes)
    tokens_without_draft = free_bytes / target_token_bytes
    left_bytes = max(free_bytes - draft.weight_bytes, 0)
    tokens_with_draft = left_bytes / (target_token_bytes + draft_token_bytes)
    return (
        f"With no local draft model, each engine gains {draft.weight_bytes / 2**20:,.0f} MiB of "
        f"weights, and {draft_token_bytes / 1024:.1f} KiB a token of KV cache. Its free "
        f"{free_bytes / 2**30:.3g} GiB then hold {tokens_without_draft:,.0f} tokens instead of "
        f"{tokens_with_draft:,.0f}."
    )


def _costs(options: PlanOptions) -> Costs:
    from starsd_vllm.evaluate.costs import Costs, read_shape

    if not options.gpu:
        needed = ["verify_ms", "pass_ms", "acceptance"]
    elif options.pass_ms is None:
        needed = ["acceptance", "target", "draft_model"]
    else:
        needed = ["acceptance", "target"]
    missing = [flag_of(name) for name in needed if getattr(options, name) is None]
    if missing:
        raise StarSDError(f"give the file from `starsd bench --json`, or {', '.join(missing)}.")

    target = None
    token_ms = options.verify_ms_per_token
    if options.gpu:
        target = read_shape(str(options.target), HubOptions(), "--verify-ms in place of --gpu")
    else:
        token_ms = token_ms or 0.0
    pass_ms = None
    row_ms = options.row_ms
    if options.pass_ms is not None:
        row_ms = row_ms or options.pass_ms / 16
        # --pass-ms includes one row, and the fixed time in `Costs` does not.
        pass_ms = max(options.pass_ms - row_ms, 0)
    costs = Costs(
        gpu=options.gpu,
        num_gpus=options.tensor_parallel_size,
        target=target,
        step_ms=options.verify_ms,
        token_ms=token_ms,
        prompt_token_ms=options.prompt_ms_per_token,
        pass_ms=pass_ms,
        row_ms=row_ms,
    )
    if options.gpu and options.draft_model:
        return costs.and_draft_model(options.draft_model, options.target, HubOptions())
    return costs


def read_bench(path: str) -> Benched:
    """Reads the file of `starsd bench --json`."""
    from starsd_vllm.evaluate.bench.results import measured_objection

    try:
        results = json.loads(Path(path).read_bytes())
        if results["version"] != FORMAT_VERSION:
            raise StarSDError(f"{path} is from a newer release. This one reads version 1.")
        judged = results.get("eval") or {}
        if judged and not judged.keys() >= {"verdict", "setup", "engines"}:
            raise KeyError
        values = _options_in(results["options"], results["calibration"], judged)
        objection = measured_objection(results["runs"])
    except OSError as error:
        raise StarSDError(f"cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, ZeroDivisionError):
        raise StarSDError(f"{path} is not a file from `starsd bench --json`.") from None
    options = from_mapping(PlanOptions, values, f"{path}: ")
    return Benched(options, judged, results.get("has_model", True), objection)


def _options_in(bench_options: Json, calibration: Json, judged: Json) -> dict[str, Any]:
    """The options of `plan` that follow from these three parts of a bench's file."""
    from starsd_vllm.evaluate.synthetic import acceptance_of

    k = bench_options["num_speculative_tokens"]
    values = {
        "acceptance": acceptance_of(calibration["tokens_per_step"], k),
        "num_speculative_tokens": k,
        "target": bench_options["target"],
        "tensor_parallel_size": bench_options.get("tensor_parallel_size"),
        "concurrency": round(statistics.mean(bench_options["concurrency"])),
        "link_ms": statistics.mean(bench_options["link_ms"]) + calibration["round_trip_ms"],
        "verify_ms": statistics.mean(bench_options["verify_ms"]),
        "verify_ms_per_token": statistics.mean(bench_options["verify_ms_per_token"]),
    }
    for name in ("pass_ms", "row_ms", "ngram_tokens_per_step", "prompt_ratio", "draft_model"):
        values[name] = calibration[name]
    # The verdict's figures are from the whole log, and the calibration's from a few short pieces.
    rates = judged.get("tokens_per_step", {})
    if "draft_model" in rates:
        values["acceptance"] = acceptance_of(rates["draft_model"], k)
        values["ngram_tokens_per_step"] = rates["suffix"]
    if "prompt_ratio" in judged:
        values["prompt_ratio"] = min(judged["prompt_ratio"], 10_000)  # the option's limit
    return values
