"""Say which fleets a shared draft model pays for, and how many replicas each needs."""

from __future__ import annotations

import argparse
import json
import logging
import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from starsd_vllm.cli.bench import FORMAT_VERSION
from starsd_vllm.cli.flags import add_flags, flag_of, from_flags
from starsd_vllm.cli.output import console_beside, progress_bars, table_of
from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.options import PlanOptions
from starsd_vllm.hub import HubOptions
from starsd_vllm.options import from_mapping

if TYPE_CHECKING:
    from starsd_vllm.evaluate.costs import Costs
    from starsd_vllm.evaluate.plan import Round

Json = dict[str, Any]

# These flags leave a bench's own verdict as it is.
_SAME_LOAD = {"engines", "draft_model", "target", "kv_cache_memory_bytes", "gpu_price"}


class Benched(NamedTuple):
    options: dict[str, Any]  # in which engines that differed count as their mean
    judged: Json  # as by `starsd eval`, if the bench could
    has_model: bool = True
    objection: str = ""  # what its runs say against a draft model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bench", nargs="?", metavar="FILE", help="From `starsd bench --json`.")
    add_flags(parser, PlanOptions)


def run(args: argparse.Namespace) -> None:
    from starsd_vllm.evaluate.plan import Plan
    from starsd_vllm.evaluate.results import of_case, price_remarks
    from starsd_vllm.evaluate.verdict import SERVED, text_of

    benched = read_bench(args.bench) if args.bench else Benched({}, {})
    flags = from_flags(PlanOptions, args)
    options = PlanOptions(**benched.options | flags)
    measured = PlanOptions(**benched.options)
    changed = {name for name in flags if flags[name] != getattr(measured, name)} - _SAME_LOAD
    console = console_beside(None)
    if not benched.has_model:
        console.print(*_for_memory(benched.judged, changed <= {"service_cost"}), sep="\n")
        return

    logging.getLogger("starsd_vllm").setLevel(logging.ERROR)
    costs = _costs(options)
    plan = Plan(options, float(options.acceptance or 0), costs)
    found: dict[int, Json] = {}  # by the number of engines
    # The bench has judged its own fleet from the whole log, so that verdict stands. Before 0.5.0, a
    # bench's verdict left out the service's GPU.
    if not changed and "tokens_per_second_per_gpu" in benched.judged:
        found[benched.judged["engines"]] = benched.judged
    with progress_bars() as new_bar:
        bar = new_bar("Simulating")
        for number, size in enumerate(options.engines):
            bar(number / len(options.engines))
            if size not in found:
                case = plan.case(size)
                found[size] = {**of_case(case), "verdict": text_of(case)}

    papers = plan.papers_round()
    console.print("Speeds are tokens a second for each GPU, over plain decoding.")
    console.print(table_of(_rows([found[size] for size in options.engines], papers)))
    console.print(
        f"The paper's model serves one engine at a time. With S = {1000 * papers.service_s:.3g} ms "
        f"and Z = {1000 * papers.away_s:.3g} ms, a round takes max(N*S, S + Z), and N_full = "
        f"{papers.n_full}."
    )
    if options.state_bytes:
        console.print(
            f"Hidden states take {1000 * plan.states_s:.2f} ms of each step, on a link of "
            f"{options.link_gbps:g} Gbit/s."
        )
    console.print(_memory(options, costs))
    largest = found[max(options.engines)]
    if benched.objection and not changed and largest["setup"] in SERVED:
        console.print(benched.objection)
    else:
        console.print(largest["verdict"], *price_remarks(largest, options.gpu_price))


def _rows(cases: list[Json], papers: Round) -> list[list[str]]:
    from starsd_vllm.evaluate.verdict import DRAFT_MODEL, MIX, MODEL, SUFFIX

    titles = ["engines", "replicas", "shared", "local", "n-gram", "run", "paper's model\ntokens/s"]
    rows = [titles]
    for case in cases:
        speeds = case["tokens_per_second_per_gpu"]
        shared = MIX if MIX in speeds else MODEL
        names = shared, DRAFT_MODEL, SUFFIX
        rows.append(
            [
                f"{case['engines']:,}",
                f"{case['best'][shared]['replicas']:,}",
                *(f"{speeds[name]:.2f}x" if name in speeds else "" for name in names),
                case["advised"],
                f"{papers.throughput(case['engines']):,.0f}",
            ]
        )
    return rows


def _for_memory(found: Json, is_as_measured: bool) -> list[str]:
    from starsd_vllm.evaluate.verdict import NOTHING

    if not is_as_measured:
        raise StarSDError("that bench had no draft model. For another load, use starsd eval.")
    if found["setup"] == NOTHING:
        return [found["verdict"]]
    return [found["verdict"], "One replica, on one core, passes on the answers of 256 engines."]


def _costs(options: PlanOptions) -> Costs:
    from starsd_vllm.evaluate.costs import Costs, read_shape

    needed = ["acceptance"]
    if options.gpu:
        needed += ["target", "draft_model"] if options.pass_ms is None else ["target"]
    else:
        needed = ["verify_ms", "pass_ms", *needed]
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
    from starsd_vllm.evaluate.bench.results import measured_objection
    from starsd_vllm.evaluate.synthetic import acceptance_of

    try:
        results = json.loads(Path(path).read_bytes())
        if results["version"] != FORMAT_VERSION:
            raise StarSDError(f"{path} is from a newer release. This one reads version 1.")
        ran = results["options"]
        measured = results["calibration"]
        k = ran["num_speculative_tokens"]
        found = measured["tokens_per_step"]
        objection = measured_objection(results["runs"])
        values = {
            "acceptance": acceptance_of(found, k),
            "num_speculative_tokens": k,
            "target": ran["target"],
            "tensor_parallel_size": ran.get("tensor_parallel_size"),
            "concurrency": round(statistics.mean(ran["concurrency"])),
            "link_ms": statistics.mean(ran["link_ms"]) + measured["round_trip_ms"],
        }
        values |= {
            name: statistics.mean(ran[name]) for name in ("verify_ms", "verify_ms_per_token")
        }
        kept = ("pass_ms", "row_ms", "ngram_tokens_per_step", "prompt_ratio", "draft_model")
        values |= {name: measured[name] for name in kept}
        judged = results.get("eval") or {}
        if judged and not judged.keys() >= {"verdict", "setup", "engines"}:
            raise KeyError
        # Its verdict has these from the whole log, and the calibration from a few short pieces.
        rates = judged.get("tokens_per_step", {})
        if "draft_model" in rates:
            values["acceptance"] = acceptance_of(rates["draft_model"], k)
            values["ngram_tokens_per_step"] = rates["suffix"]
        if "prompt_ratio" in judged:
            values["prompt_ratio"] = min(judged["prompt_ratio"], 10_000)
    except OSError as error:
        raise StarSDError(f"cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, ZeroDivisionError):
        raise StarSDError(f"{path} is not a file from `starsd bench --json`.") from None
    options = from_mapping(PlanOptions, values, f"{path}: ")
    return Benched(options, judged, results.get("has_model", True), objection)


def _memory(options: PlanOptions, costs: Costs) -> str:
    """What an engine gains by having no draft model of its own."""
    from starsd_vllm.evaluate.costs import read_shape
    from starsd_vllm.evaluate.hardware.gpus import GPUS
    from starsd_vllm.evaluate.hardware.passes import kv_room_bytes

    if not (options.draft_model and options.target):
        return "Add --draft-model and --target to see the memory that each engine gains."
    try:
        draft = costs.draft or read_shape(
            options.draft_model, HubOptions(), "another --draft-model"
        )
        target = costs.target or read_shape(options.target, HubOptions(), "another --target")
    except StarSDError as error:
        return f"The memory gained is unknown: {error}"
    context = options.context_tokens
    draft_bytes = draft.request_bytes(context, options.tensor_parallel_size) / context
    target_bytes = target.request_bytes(context, options.tensor_parallel_size) / context
    free: float = options.kv_cache_memory_bytes
    if costs.gpu:
        free = kv_room_bytes(GPUS[costs.gpu], costs.num_gpus, target.weight_bytes)
    with_draft = max(free - draft.weight_bytes, 0) / (target_bytes + draft_bytes)
    return (
        f"With no draft model, each engine gains {draft.weight_bytes / 2**20:,.0f} MiB of "
        f"weights and {draft_bytes / 1024:.1f} KiB a token. Its {free / 2**30:.3g} GiB hold "
        f"{free / target_bytes:,.0f} tokens, not {with_draft:,.0f}."
    )
