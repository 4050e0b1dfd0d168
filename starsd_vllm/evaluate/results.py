"""Turns what `starsd eval` has found into its JSON file, and into a verdict for each model.

docs/reference.md lists the file's keys. People share the file and the verdict, so the only text in
them that comes from the logs is the models' names.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from starsd_vllm.evaluate import speed
from starsd_vllm.evaluate.conversation import Spool
from starsd_vllm.evaluate.evaluation import ONE_ENGINE, Evaluation
from starsd_vllm.evaluate.logs.cuts import HAS_CUT
from starsd_vllm.evaluate.logs.exchange import HIGH_TEMPERATURE
from starsd_vllm.evaluate.logs.reader import NOTABLE, Logs
from starsd_vllm.evaluate.options import ENOUGH_TOKENS
from starsd_vllm.evaluate.suffix import RoutedFleet
from starsd_vllm.evaluate.verdict import (
    HEAD,
    NOTHING,
    PLAIN,
    Case,
    Verdict,
    gpus_saved,
    has_shared_model,
    on_another_fleet,
    verdict_on,
)

Json = dict[str, Any]

FORMAT_VERSION = 1


def results_of(logs: Logs, evaluations: Mapping[str, Evaluation]) -> Json:
    """The whole JSON file. Its top level repeats the first model, which is the most used one."""
    warnings = skip_warnings(logs)
    by_model = {name: of_model(each, warnings) for name, each in evaluations.items()}
    model, main = next(iter(by_model.items()))
    return {
        "version": FORMAT_VERSION,
        "model": model or None,
        **main,
        "num_skipped": logs.skipped.total(),
        "skipped": dict(logs.skipped),
        "by_model": by_model,
    }


def of_model(evaluation: Evaluation, warnings: list[str]) -> Json:
    """The results for one model's traffic. Its verdict begins with the `warnings`."""
    traffic = evaluation.traffic
    main_fleet = evaluation.fleets[0]
    main_case = of_case(evaluation.main)
    figures = evaluation.of(main_fleet)

    def tokens_per_step(k: int = evaluation.k, fleet: RoutedFleet = main_fleet) -> dict[str, float]:
        return {name: evaluation.of(fleet)[name].by_k[k] for name in figures}

    plotted_fleets = sorted(
        fleet
        for fleet in evaluation.suffix
        if fleet.routing == main_fleet.routing or fleet == ONE_ENGINE
    )
    head = None
    if evaluation.head:
        head = dict(zip(("k", "tokens_per_step", "estimated_gain"), evaluation.head, strict=True))
    return {
        "num_turns": traffic.num_turns,
        "num_answer_tokens": traffic.num_answer_tokens,
        "prompt_ratio": traffic.prompt_ratio,
        "k": evaluation.k,
        "tokens_per_step": tokens_per_step(),
        **main_case,
        "price_per_million_tokens": prices_of(main_case, evaluation.gpu_price),
        "gpu": evaluation.costs.gpu,
        "tensor_parallel_size": evaluation.costs.num_gpus,
        "head": head,
        "verdict": verdict_on_log(evaluation, warnings).text,
        "cases": [
            {
                "tokens_per_step": tokens_per_step(fleet=fleet),
                **of_case(evaluation.cases[fleet, load]),
            }
            for fleet in evaluation.fleets
            for load in evaluation.loads
        ],
        "by_engines": {
            str(fleet.num_engines): tokens_per_step(fleet=fleet) for fleet in plotted_fleets
        },
        "by_k": {str(k): tokens_per_step(k) for k in evaluation.suffix[main_fleet].by_k},
        "by_tokens_seen": {name: each.by_tokens_seen for name, each in figures.items()},
    }


def of_case(case: Case) -> Json:
    """The results for one fleet at one load."""
    speeds = case.speeds
    ours = speeds[case.ours]
    rival = speeds[case.rival]
    plain = speeds[PLAIN]
    step_ms, token_ms = plain.engine.as_stated()
    plain_throughput = case.request_rate(PLAIN) * plain.engine.batch_size / case.load.num_gpus
    return {
        "engines": case.num_engines,
        "routing": case.routing,
        "load": {
            "name": case.load.name,
            "step_ms": round(step_ms, 9),
            "token_ms": round(token_ms, 9),
            "batch_size": case.load.batch_size,
            "plain_step_ms": round(float(plain.engine.step_ms(0)), 6),
            "context": round(case.load.workload.context),
        },
        "tokens_per_second": {
            name: speed.ratio(each.decoding_ms, plain.decoding_ms) for name, each in speeds.items()
        },
        "tokens_per_second_per_gpu": {name: case.over_plain(name) for name in speeds},
        "tokens_per_second_per_request": {name: case.request_rate(name) for name in speeds},
        "plain_tokens_per_second_per_gpu": plain_throughput,
        "running_requests": {name: each.engine.batch_size for name, each in speeds.items()},
        "best": {name: _settings(name, each) for name, each in speeds.items()},
        "gain": {
            "of": case.ours,
            "over": case.rival,
            "ratio": case.gain(case.ours),
            "with_prompts": speed.ratio(ours.engine_ms, rival.engine_ms),
            "decoding": speed.ratio(ours.decoding_ms, rival.decoding_ms),
            "interval": case.interval(case.ours),
            "gpus_saved": gpus_saved(case.gain(case.ours)),
        },
        "setup": case.setup,
        "advised": case.advised,
    }


def _settings(name: str, best: speed.Speed) -> Json:
    """The settings at which a contender was fastest."""
    settings: Json = {"k": best.k, "adaptive": best.is_adaptive}
    if best.head_tokens and name != HEAD:
        settings["head_tokens"] = best.head_tokens
    if best.num_replicas:
        settings["replicas"] = best.num_replicas
    return settings


def prices_of(case: Json, gpu_price: float | None) -> dict[str, float] | None:
    """What a million output tokens cost with each contender, their prefill included."""
    plain_throughput = case["plain_tokens_per_second_per_gpu"]
    if gpu_price is None or not plain_throughput:
        return None
    plain_price = gpu_price / 3600 / plain_throughput * 1e6
    return {name: plain_price / ratio for name, ratio in case["tokens_per_second_per_gpu"].items()}


def price_remarks(case: Json, gpu_price: float | None) -> list[str]:
    """A sentence on what tokens cost as advised, or none if the price is not known."""
    prices = prices_of(case, gpu_price)
    if not prices:
        return []
    advised = case["advised"]
    price = f"{prices[advised]:.3g}"
    if advised != PLAIN:
        baseline = PLAIN if case["setup"] == NOTHING else case["gain"]["over"]
        price += f" instead of {prices[baseline]:.3g}"
    return [f"At {gpu_price:g} for each GPU hour, a million output tokens cost {price}."]


def verdict_on_log(evaluation: Evaluation, warnings: list[str]) -> Verdict:
    """The verdict on the main case, with what the log and the other fleets add to it."""
    main = evaluation.main
    verdict = verdict_on(main)
    prices = price_remarks(of_case(main), evaluation.gpu_price)
    other_fleets = [
        on_another_fleet(evaluation.cases[fleet, main.load], main)
        for fleet in evaluation.fleets[1:]
    ]
    return verdict._replace(
        warnings=(*warnings, *_prompt_warnings(evaluation.traffic)),
        remarks=(*prices, *verdict.remarks, *_remarks(evaluation.traffic, main)),
        conditions=" ".join([verdict.conditions, *other_fleets]),
    )


def skip_warnings(logs: Logs) -> list[str]:
    """A warning if so much was skipped that the verdict may not hold for all of the traffic."""
    num_missed = logs.missed.total()
    num_records = logs.num_records
    if num_missed > NOTABLE * num_records:
        [(reason, _)] = logs.missed.most_common(1)
        return [
            f"Skipped {num_missed / num_records:.0%} of the records ({num_missed:,} of "
            f"{num_records:,}), most often because {reason}. This is the verdict on the rest."
        ]
    # Even a few records that the logger has cut can hold much of the text.
    num_cut = sum(count for reason, count in logs.missed.items() if HAS_CUT in reason)
    if num_cut:
        return [
            f"Skipped {num_cut:,} of {num_records:,} records, whose text the logger has cut. Those "
            "are the longest, so this is the verdict on the shorter ones."
        ]
    return []


def _prompt_warnings(traffic: Spool) -> list[str]:
    share = traffic.num_unprompted_tokens / traffic.num_answer_tokens
    if share <= NOTABLE:
        return []
    return [
        f"The log lacks the prompts of {share:.0%} of the answers. Every set-up drafts from "
        "prompts, so this flatters shared answers. Run vLLM with VLLM_LOGGING_LEVEL=DEBUG to log "
        "the prompts."
    ]


def _remarks(traffic: Spool, main: Case) -> list[str]:
    """What in the log holds the gain down, and what the user could try next."""
    num_tokens = traffic.num_answer_tokens
    remarks = []
    for cause, count in traffic.local_tokens.most_common():
        if count / num_tokens > NOTABLE:
            remarks.append(
                f"{count / num_tokens:.0%} of the tokens answer requests that {cause}. Those "
                "requests stay in their engines, so no service can draft for them."
            )
    has_many_local_requests = bool(remarks)

    if has_shared_model(main.speeds):
        hot_share = traffic.num_hot_tokens / num_tokens
        if hot_share > NOTABLE:
            remarks.append(
                f"{hot_share:.0%} of the tokens answer requests that have a temperature of "
                f"{HIGH_TEMPERATURE} or more, or state none. A log can only be replayed with "
                "greedy drafts, so at such a temperature the figures are low, both for a shared "
                "draft model and for a local one."
            )
    elif main.setup == NOTHING and not has_many_local_requests:
        remarks.append("A draft model may do better. To try one, give starsd eval --draft MODEL.")

    if num_tokens < ENOUGH_TOKENS:
        remarks.append(
            f"The log has only {num_tokens:,} output tokens, and shared answers gain with more. "
            "Try a longer log."
        )
    return remarks
