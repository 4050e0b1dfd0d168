"""What `starsd eval` has found, as JSON. Nothing in it quotes the logs, but for models' names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from starsd_vllm.evaluate.costs import ENOUGH_TOKENS
from starsd_vllm.evaluate.evaluation import ONE_ENGINE, Evaluation
from starsd_vllm.evaluate.logs.privacy import SEEDED
from starsd_vllm.evaluate.logs.reader import NOTABLE, Logs
from starsd_vllm.evaluate.options import DEFAULT_ENGINES
from starsd_vllm.evaluate.rival import Fleet
from starsd_vllm.evaluate.spool import Spool
from starsd_vllm.evaluate.verdict import (
    HEAD,
    MIX,
    NOTHING,
    PLAIN,
    WITH_HEAD,
    Case,
    briefly,
    gpus_saved,
    text_of,
)

Json = dict[str, Any]

FORMAT_VERSION = 1
NOT_REPLAYED = PLAIN, HEAD, *WITH_HEAD
_LOAD_FIELDS = "name", "step_ms", "token_ms", "batch_size"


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
    if (count := logs.missed.total()) <= NOTABLE * (total := logs.num_records):
        return []
    return [
        f"Skipped {count / total:.0%} of the records ({count:,} of {total:,}), most often because "
        f"{logs.missed.most_common(1)[0][0]}. This is the verdict on the rest."
    ]


def of_model(found: Evaluation, warnings: list[str]) -> Json:
    traffic, main, fleet = found.traffic, found.main, found.fleets[0]
    replayed = {name: each for name, each in found.of(fleet).items() if name not in NOT_REPLAYED}

    def rates(k: int = found.k, fleet: Fleet = fleet) -> dict[str, float]:
        return {name: found.of(fleet)[name].by_k[k] for name in replayed}

    sizes = sorted(
        each for each in found.suffix if each.routing == fleet.routing or each == ONE_ENGINE
    )
    head = found.head and dict(
        zip(("k", "tokens_per_step", "estimated_gain"), found.head, strict=True)
    )
    return {
        "num_turns": traffic.num_turns,
        "num_answer_tokens": traffic.num_answer_tokens,
        "prompt_ratio": traffic.prompt_ratio,
        "k": found.k,
        "tokens_per_step": rates(),
        **_of_case(main, traffic),
        "head": head,
        "verdict": " ".join([*warnings, *_unprompted(traffic), text_of(main), *_remarks(found)]),
        "cases": [
            {"tokens_per_step": rates(fleet=each), **_of_case(found.case(each, load), traffic)}
            for each in found.fleets
            for load in found.loads
        ],
        "by_engines": {str(each.num_engines): rates(fleet=each) for each in sizes},
        "by_k": {str(k): rates(k) for k in found.suffix[fleet].by_k},
        "by_tokens_seen": {name: each.by_tokens_seen for name, each in replayed.items()},
    }


def _of_case(case: Case, traffic: Spool) -> Json:
    gain, speeds = case.gain(case.ours), case.speeds.items()
    return {
        "engines": case.num_engines,
        "routing": case.routing,
        "load": {name: getattr(case.load, name) for name in _LOAD_FIELDS},
        "tokens_per_second": {name: each.over_plain for name, each in speeds},
        "best": {
            name: {"k": each.k, "adaptive": each.is_adaptive}
            | ({"head_tokens": each.head_tokens} if name in WITH_HEAD else {})
            for name, each in speeds
        },
        "gain": {
            "of": case.ours,
            "over": case.rival,
            "ratio": gain,
            "with_prompts": case.gain_with_prompts(case.ours, case.rival, traffic.prompt_ratio),
            "interval": case.interval,
            "gpus_saved": gpus_saved(gain),
        },
        "setup": case.setup,
        "advised": case.advised,
    }


def _unprompted(traffic: Spool) -> list[str]:
    if (share := traffic.num_unprompted_tokens / traffic.num_answer_tokens) <= NOTABLE:
        return []
    return [
        f"The log lacks the prompts of {share:.0%} of the answers. Every contender drafts from "
        "prompts, so this flatters memory. Run vLLM with VLLM_LOGGING_LEVEL=DEBUG to log them."
    ]


def _remarks(found: Evaluation) -> list[str]:
    traffic, main, remarks = found.traffic, found.main, []
    whole = main.gain_with_prompts(main.ours, main.rival, traffic.prompt_ratio)
    if main.setup != NOTHING and round(whole, 2) < round(main.gain(main.ours), 2):
        remarks.append(f"With the time that engines spend on prompts, it is {whole:.2f} times.")
    for cause, count in traffic.kept_tokens.most_common():
        if (share := count / traffic.num_answer_tokens) > NOTABLE:
            remarks.append(
                f"{share:.0%} of the tokens answer requests that {cause}. Those stay in their "
                "engines, so no service can draft for them."
                + " Drop the seeds where you can."
                * (cause == SEEDED)
            )
    if main.setup == NOTHING and MIX not in main.speeds and not remarks:
        remarks.append("A draft model may do better: add --draft to starsd eval.")
    for fleet in found.fleets[1:]:
        if fleet == ONE_ENGINE:
            remarks.append(f"Without --engines, this assumes {DEFAULT_ENGINES}.")
        remarks.append(briefly(found.case(fleet, main.load)))
    if traffic.num_answer_tokens < ENOUGH_TOKENS:
        remarks.append(
            f"These logs have only {traffic.num_answer_tokens:,} tokens of answers, and a memory "
            "gains with more. Try a longer log."
        )
    return remarks
