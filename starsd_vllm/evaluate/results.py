"""What `starsd eval` has found, as JSON. Nothing in it quotes the logs, but for models' names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from starsd_vllm.evaluate import speed
from starsd_vllm.evaluate.conversation import Spool
from starsd_vllm.evaluate.evaluation import ONE_ENGINE, Evaluation
from starsd_vllm.evaluate.logs.cuts import HAS_CUT
from starsd_vllm.evaluate.logs.exchange import HIGH_TEMPERATURE
from starsd_vllm.evaluate.logs.reader import NOTABLE, Logs
from starsd_vllm.evaluate.options import DEFAULT_ENGINES, ENOUGH_TOKENS
from starsd_vllm.evaluate.suffix import Fleet
from starsd_vllm.evaluate.verdict import (
    HEAD,
    NOTHING,
    PLAIN,
    SERVED,
    Case,
    briefly,
    gpus_saved,
    text_of,
)

Json = dict[str, Any]

FORMAT_VERSION = 1


def results_of(logs: Logs, evaluations: Mapping[str, Evaluation]) -> Json:
    """The top-level fields are those of the first model."""
    by_model = {name: of_model(each, skipped_first(logs)) for name, each in evaluations.items()}
    model, main = next(iter(by_model.items()))
    return {
        "version": FORMAT_VERSION,
        "model": model or None,
        **main,
        "num_skipped": logs.skipped.total(),
        "skipped": dict(logs.skipped),
        "by_model": by_model,
    }


def skipped_first(logs: Logs) -> list[str]:
    count = logs.missed.total()
    total = logs.num_records
    if count > NOTABLE * total:
        [(reason, _)] = logs.missed.most_common(1)
        return [
            f"Skipped {count / total:.0%} of the records ({count:,} of {total:,}), most often "
            f"because {reason}. This is the verdict on the rest."
        ]
    # Even a few of these can hold much of the text.
    num_cut = sum(number for reason, number in logs.missed.items() if HAS_CUT in reason)
    if num_cut:
        return [
            f"Skipped {num_cut:,} of {total:,} records, whose text the logger has cut. Those are "
            "the longest, so this is the verdict on the shorter ones."
        ]
    return []


def of_model(found: Evaluation, warnings: list[str]) -> Json:
    traffic = found.traffic
    main = found.main
    fleet = found.fleets[0]
    replayed = found.of(fleet)

    def rates(k: int = found.k, fleet: Fleet = fleet) -> dict[str, float]:
        return {name: found.of(fleet)[name].by_k[k] for name in replayed}

    sizes = sorted(
        each for each in found.suffix if each.routing == fleet.routing or each == ONE_ENGINE
    )
    head = found.head and dict(
        zip(("k", "tokens_per_step", "estimated_gain"), found.head, strict=True)
    )
    of_main = of_case(main)
    verdict = [text_of(main), *price_remarks(of_main, found.gpu_price), *_remarks(found)]
    return {
        "num_turns": traffic.num_turns,
        "num_answer_tokens": traffic.num_answer_tokens,
        "prompt_ratio": traffic.prompt_ratio,
        "k": found.k,
        "tokens_per_step": rates(),
        **of_main,
        "price_per_million_tokens": prices_of(of_main, found.gpu_price),
        "gpu": found.costs.gpu,
        "tensor_parallel_size": found.costs.num_gpus,
        "head": head,
        "verdict": " ".join([*warnings, *_unprompted(traffic), *verdict]),
        "cases": [
            {"tokens_per_step": rates(fleet=each), **of_case(found.cases[each, load])}
            for each in found.fleets
            for load in found.loads
        ],
        "by_engines": {str(each.num_engines): rates(fleet=each) for each in sizes},
        "by_k": {str(k): rates(k) for k in found.suffix[fleet].by_k},
        "by_tokens_seen": {name: each.by_tokens_seen for name, each in replayed.items()},
    }


def of_case(case: Case) -> Json:
    speeds = case.speeds
    ours = speeds[case.ours]
    rival = speeds[case.rival]
    plain = speeds[PLAIN]
    step_ms, token_ms = plain.engine.as_stated()
    plain_rate = case.request_rate(PLAIN) * plain.engine.batch_size / case.load.num_gpus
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
        "plain_tokens_per_second_per_gpu": plain_rate,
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


def prices_of(case: Json, gpu_price: float | None) -> dict[str, float] | None:
    """By contender, for a million tokens of answers, with the time for their prompts."""
    plain_rate = case["plain_tokens_per_second_per_gpu"]
    if gpu_price is None or not plain_rate:
        return None
    plain_price = gpu_price / 3600 / plain_rate * 1e6
    return {name: plain_price / each for name, each in case["tokens_per_second_per_gpu"].items()}


def price_remarks(case: Json, gpu_price: float | None) -> list[str]:
    prices = prices_of(case, gpu_price)
    if not prices:
        return []
    advised = case["advised"]
    baseline = PLAIN if case["setup"] == NOTHING else case["gain"]["over"]
    against = "" if advised == PLAIN else f", against {prices[baseline]:.3g}"
    return [
        f"At {gpu_price:g} for a GPU's hour, a million tokens cost {prices[advised]:.3g}{against}."
    ]


def _settings(name: str, found: speed.Speed) -> Json:
    settings: Json = {"k": found.k, "adaptive": found.is_adaptive}
    if found.head_tokens and name != HEAD:
        settings["head_tokens"] = found.head_tokens
    if found.num_replicas:
        settings["replicas"] = found.num_replicas
    return settings


def _unprompted(traffic: Spool) -> list[str]:
    if (share := traffic.num_unprompted_tokens / traffic.num_answer_tokens) <= NOTABLE:
        return []
    return [
        f"The log lacks the prompts of {share:.0%} of the answers. Every contender drafts from "
        "prompts, so this flatters memory. Run vLLM with VLLM_LOGGING_LEVEL=DEBUG to log them."
    ]


def _remarks(found: Evaluation) -> list[str]:
    traffic = found.traffic
    main = found.main
    remarks = []
    for cause, count in traffic.kept_tokens.most_common():
        if (share := count / traffic.num_answer_tokens) > NOTABLE:
            remarks.append(
                f"{share:.0%} of the tokens answer requests that {cause}. Those stay in their "
                "engines, so no service can draft for them."
            )
    has_model = any(name in found.others for name in SERVED)
    if main.setup == NOTHING and not has_model and not remarks:
        remarks.append("A draft model may do better: add --draft to starsd eval.")
    hot_share = traffic.num_hot_tokens / traffic.num_answer_tokens
    if has_model and hot_share > NOTABLE:
        remarks.append(
            f"{hot_share:.0%} of the tokens answer requests that have a temperature of "
            f"{HIGH_TEMPERATURE} or more, or state none. A log can only be replayed with greedy "
            "drafts, so at such a temperature the figures are low, both for the shared draft model "
            "and for vLLM's draft_model."
        )
    for fleet in found.fleets[1:]:
        if fleet == ONE_ENGINE:
            remarks.append(f"Without --engines, this assumes {DEFAULT_ENGINES}.")
        remarks.append(briefly(found.cases[fleet, main.load]))
    if traffic.num_answer_tokens < ENOUGH_TOKENS:
        remarks.append(
            f"These logs have only {traffic.num_answer_tokens:,} tokens of answers, and a memory "
            "gains with more. Try a longer log."
        )
    return remarks
