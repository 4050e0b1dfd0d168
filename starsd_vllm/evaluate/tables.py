"""The results of `starsd eval` as rows of text, for the terminal and for the page."""

from __future__ import annotations

from typing import Any

from starsd_vllm.evaluate.costs import GIVEN
from starsd_vllm.evaluate.verdict import BESIDE_HEAD, HEAD, NO_SCOPE_BESIDE_HEAD, NOTHING, PLAIN

Json = dict[str, Any]
Rows = list[list[str]]  # the first has the titles

LEGEND = (
    'Tokens a second are over plain decoding, each at its best k. "a" is adaptive verification.'
)


def by_contender(results: Json) -> Rows:
    """A row for each contender, on the main fleet."""
    cases = results["cases"][: len({each["load"]["name"] for each in results["cases"]})]
    rates = {name: f"{rate:.2f}" for name, rate in results["tokens_per_step"].items()}
    if head := results["head"]:
        both = head["tokens_per_step"] * head["estimated_gain"]
        rates[HEAD] = f"{head['tokens_per_step']:.2f} (k={head['k']})"
        rates[NO_SCOPE_BESIDE_HEAD] = ""
        rates[BESIDE_HEAD] = f"{both:.2f} (k={head['k']})"
    titles = ["drafts from", f"tokens per step\nk={results['k']}"]
    rows = [titles + [f"tokens a second\n{_load(each)}" for each in cases]]
    for name, rate in rates.items():
        speeds = (f"{each['tokens_per_second'][name]:.2f}x ({_k(each, name)})" for each in cases)
        rows.append([name, rate, *speeds])
    return rows


def by_case(results: Json) -> Rows:
    rows = [["engines", "load", "run", "ours over rival", "GPUs saved"]]
    for case in results["cases"]:
        gain, advised, size = case["gain"], case["advised"], case["engines"]
        bounds = " ({:.2f}-{:.2f})".format(*gain["interval"]) if gain["interval"] else ""
        rows.append(
            [
                f"{size}, {case['routing']}" if size > 1 else "1",
                _load(case),
                "no speculation" if advised == PLAIN else f"{advised}, {_k(case, advised)}",
                f"{gain['ratio']:.2f}x{bounds}",
                "" if case["setup"] == NOTHING else f"{gain['gpus_saved']:.0f}%",
            ]
        )
    return rows


def method(results: Json) -> str:
    load = results["load"]
    return (
        f"Replayed {results['num_turns']:,} answers of {results['num_answer_tokens']:,} tokens, "
        "and counted the second half. No target ran: a step is taken to cost "
        f"{load['step_ms']:.3g} ms and {load['token_ms']:.3g} ms a token, and prompts are left "
        "out. Give your own load with --step-ms, --token-ms and --batch-size, or --engine-metrics."
    )


def _load(case: Json) -> str:
    name, size = case["load"]["name"], case["load"]["batch_size"]
    return f"batch of {size}" if name == GIVEN else f"{name} ({size})"


def _k(case: Json, name: str) -> str:
    best = case["best"][name]
    heads = f", head {best['head_tokens']}" if "head_tokens" in best else ""
    return f"k={best['k']}{'a' * best['adaptive']}{heads}"
