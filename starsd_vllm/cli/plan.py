"""Predict how many engines a service carries."""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from starsd_vllm.cli.bench import FORMAT_VERSION
from starsd_vllm.cli.flags import add_flags, flag_of, from_flags
from starsd_vllm.cli.output import console_beside, table_of
from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.capacity import batched, paper, plan
from starsd_vllm.evaluate.capacity.deployment import Deployment, acceptance_of, tokens_per_step
from starsd_vllm.evaluate.capacity.options import PlanOptions
from starsd_vllm.evaluate.capacity.plan import context_tokens, load_footprint
from starsd_vllm.options import from_mapping

_JUDGED = "verdict", "setup", "load"


class Benched(NamedTuple):
    options: dict[str, Any]  # in which engines that differed count as their mean
    gain: float | None = None  # the best of any run, over n-gram drafts
    judged: Mapping[str, Any] = {}  # as by `starsd eval`, if the bench could
    has_model: bool = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bench", nargs="?", metavar="FILE", help="From `starsd bench --json`.")
    add_flags(parser, PlanOptions)


def run(args: argparse.Namespace) -> None:
    from starsd_vllm.evaluate.verdict import MIX, MODEL

    measured, gain, found, has_model = read_bench(args.bench) if args.bench else Benched({})
    options = PlanOptions(**measured | (flags := from_flags(PlanOptions, args)))
    d = deployment_of(options)
    console = console_beside(None)
    is_as_measured = not flags.keys() - {"engines", "service_cost", "draft_model", "target"}
    if not has_model:
        console.print(*_for_memory(found, is_as_measured), sep="\n")
        return
    if found and is_as_measured:
        console.print(found["verdict"])
        if found["setup"] not in (MODEL, MIX):
            return
    elif reason := plan.reason_against(d, gain if is_as_measured else None):
        console.print(f"Do not deploy: {reason}. That is for a draft model, at a fixed k of {d.k}.")
        return

    titles = ["engines", "plain", "paper's model", "batched", "replicas", "with them", "local"]
    forecasts = [plan.forecast(d, n, options.service_cost) for n in options.engines]
    rows = [[f"{value:,.0f}" for value in forecast] for forecast in forecasts]
    console.print("Tokens a second, for the whole fleet:", table_of([titles, *rows]))
    for name, model in (("The paper's model", paper), ("The batched model", batched)):
        most = plan.most_engines_above(d.plain_rate(), model.throughput, d)
        reach = (
            "at any N" if most == plan.MAX_ENGINES else f"up to N = {most}" if most else "at no N"
        )
        console.print(
            f"{name}: N_full = {model.n_full(d)}. Each engine beats plain decoding {reach}."
        )
    console.print(
        f"With the replicas shown, each engine keeps {plan.KEPT_GAIN:.0%} of the gain over n-gram "
        "alone that it would have from a service of its own."
    )
    if losing := [str(each.engines) for each in forecasts if each.local > each.with_replicas]:
        console.print(
            f"At N = {', '.join(losing)}, it would serve better to spend the service's hardware "
            f"({options.service_cost:g} engine a replica) on engines, and let each draft locally: "
            'see "local".'
        )
    if d.state_bytes:
        console.print(
            f"Hidden states take {1000 * (d.round_trip_s - d.link_s):.2f} ms of each step, on a "
            f"link of {options.link_gbps:g} Gbit/s."
        )
    console.print(_memory(options))


def _for_memory(found: Mapping[str, Any], is_as_measured: bool) -> list[str]:
    from starsd_vllm.evaluate.verdict import NOTHING

    if not is_as_measured:
        raise StarSDError("that bench had no draft model. For another load, use starsd eval.")
    if found["setup"] == NOTHING:
        return [found["verdict"]]
    return [found["verdict"], "One replica, on one core, passes on the answers of 256 engines."]


def deployment_of(options: PlanOptions) -> Deployment:
    if options.verify_ms is None or options.pass_ms is None or options.acceptance is None:
        names = [n for n in ("verify_ms", "pass_ms", "acceptance") if getattr(options, n) is None]
        flags = ", ".join(map(flag_of, names))
        raise StarSDError(f"give the file from `starsd bench --json`, or {flags}.")
    return Deployment(
        k=options.num_speculative_tokens,
        tokens_per_step=tokens_per_step(options.acceptance, options.num_speculative_tokens),
        ngram_tokens_per_step=options.ngram_tokens_per_step,
        pass_s=options.pass_ms / 1000,
        row_s=(options.row_ms or options.pass_ms / 16) / 1000,
        verify_s=options.verify_ms / 1000,
        verify_s_per_token=options.verify_ms_per_token / 1000,
        prompt_s_per_token=options.prompt_ms_per_token / 1000,
        max_rows=options.max_num_seqs,
        link_s=options.link_ms / 1000,
        sync_s=options.sync_ms / 1000,
        concurrency=options.concurrency,
        prompt_ratio=options.prompt_ratio,
        state_bytes=options.state_bytes,
        link_bytes_per_s=options.link_gbps * 1e9 / 8,
    )


def read_bench(path: str) -> Benched:
    try:
        results = json.loads(Path(path).read_bytes())
        if results["version"] != FORMAT_VERSION:
            raise StarSDError(f"{path} is from a newer release. This one reads version 1.")
        ran, measured = results["options"], results["calibration"]
        k, found = ran["num_speculative_tokens"], measured["tokens_per_step"]
        gain = max(
            r["starsd"]["tokens_per_s"] / r["ngram"]["tokens_per_s"] for r in results["runs"]
        )
        values = {
            "acceptance": acceptance_of(found, k),
            "num_speculative_tokens": k,
            "target": ran["target"],
            "concurrency": round(statistics.mean(ran["concurrency"])),
            "link_ms": statistics.mean(ran["link_ms"]) + measured["round_trip_ms"],
        }
        values |= {
            name: statistics.mean(ran[name]) for name in ("verify_ms", "verify_ms_per_token")
        }
        kept = ("pass_ms", "row_ms", "ngram_tokens_per_step", "prompt_ratio", "draft_model")
        values |= {name: measured[name] for name in kept}
        judged = results.get("eval") and {name: results["eval"][name] for name in _JUDGED}
    except OSError as error:
        raise StarSDError(f"cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, ZeroDivisionError):
        raise StarSDError(f"{path} is not a file from `starsd bench --json`.") from None
    options = from_mapping(PlanOptions, values, f"{path}: ")
    return Benched(options, gain, judged or {}, results.get("has_model", True))


def _memory(options: PlanOptions) -> str:
    if not (options.draft_model and options.target):
        return "Add --draft-model and --target to see the memory that each engine gains."
    try:
        draft, target = load_footprint(options.draft_model), load_footprint(options.target)
    except StarSDError as error:
        return f"The memory gained is unknown: {error}"
    free = options.kv_cache_memory_bytes
    return (
        f"With no draft model, each engine gains {draft.weight_bytes / 2**20:,.0f} MiB of "
        f"weights and {draft.kv_bytes_per_token / 1024:.1f} KiB a token. "
        f"Its {free / 2**30:.3g} GiB hold {context_tokens(free, target, None):,} tokens, not "
        f"{context_tokens(free, target, draft):,}."
    )
