"""The results of `starsd eval` as rows of text, for the terminal and for the page."""

from __future__ import annotations

from typing import Any

from starsd_vllm.evaluate.options import GIVEN
from starsd_vllm.evaluate.verdict import HEAD, NOTHING, PLAIN, WITH_HEAD

Json = dict[str, Any]
Rows = list[list[str]]  # the first has the titles

LEGEND = (
    "Speeds are tokens a second for each GPU, over plain decoding, each at its best k. "
    '"a" is adaptive verification.'
)


def by_contender(results: Json) -> Rows:
    """A row for each contender, on the main fleet."""
    cases = results["cases"][: len({each["load"]["batch_size"] for each in results["cases"]})]
    rates = {name: f"{rate:.2f}" for name, rate in results["tokens_per_step"].items()}
    if head := results["head"]:
        both = head["tokens_per_step"] * head["estimated_gain"]
        rates[HEAD] = f"{head['tokens_per_step']:.2f} (k={head['k']})"
        rates[WITH_HEAD[1]] = f"{both:.2f} (k={head['k']})"
    titles = ["drafts from", f"tokens per step\nk={results['k']}"]
    rows = [titles + [f"speed\n{_load(each)}" for each in cases]]
    for name in results["best"]:
        if name != PLAIN:
            speeds = [
                f"{each['tokens_per_second_per_gpu'][name]:.2f}x ({_settings(each, name)})"
                for each in cases
            ]
            rows.append([name, rates.get(name, ""), *speeds])
    return rows


def by_case(results: Json) -> Rows:
    rows = [["engines", "load", "run", "ours over rival", "GPUs saved"]]
    for case in results["cases"]:
        gain = case["gain"]
        advised = case["advised"]
        size = case["engines"]
        bounds = " ({:.2f}-{:.2f})".format(*gain["interval"]) if gain["interval"] else ""
        rows.append(
            [
                f"{size}, {case['routing']}" if size > 1 else "1",
                _load(case),
                "no speculation" if advised == PLAIN else f"{advised}, {_settings(case, advised)}",
                f"{gain['ratio']:.2f}x{bounds}",
                "" if case["setup"] == NOTHING else f"{gain['gpus_saved']:.0f}%",
            ]
        )
    return rows


def method(results: Json) -> str:
    load = results["load"]
    replayed = (
        f"Replayed {results['num_turns']:,} answers of {results['num_answer_tokens']:,} tokens, "
        "and counted the second half. No target ran:"
    )
    if results["gpu"]:
        return (
            f"{replayed} on {results['tensor_parallel_size']} {results['gpu']}, with contexts of "
            f"{load['context']:,} tokens, a plain step is taken to cost "
            f"{load['plain_step_ms']:.3g} ms."
        )
    return (
        f"{replayed} a step is taken to cost {load['step_ms']:.3g} ms, and "
        f"{load['token_ms']:.3g} ms for each token of a draft or a prompt. Give your own costs "
        "with --gpu and --tensor-parallel-size, or with --engine-metrics."
    )


def _load(case: Json) -> str:
    name = case["load"]["name"]
    size = case["load"]["batch_size"]
    return f"batch of {size}" if name == GIVEN else f"{name} ({size})"


def _settings(case: Json, name: str) -> str:
    best = case["best"][name]
    words = [f"k={best['k']}{'a' * best['adaptive']}"]
    if "head_tokens" in best:
        words.append(f"head {best['head_tokens']}")
    if "replicas" in best:
        words.append(f"{best['replicas']} replica{'s' * (best['replicas'] > 1)}")
    return ", ".join(words)
