"""The results of `starsd eval` as rows of text, for the terminal and for the page.

The results of `starsd eval` as one HTML page, which loads nothing from anywhere.
"""

from __future__ import annotations

import io
import re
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


_TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>starsd eval</title>
<style>
body { font: 15px/1.4 system-ui, sans-serif; max-width: 62rem; margin: 1rem auto; padding: 0 1rem }
h1 { font-size: 1.6rem; margin: 0.2rem 0 }
h2 { font-size: 1.05rem; margin: 0.9rem 0 0.3rem }
p { margin: 0.4rem 0 }
table { border-collapse: collapse; display: block; overflow-x: auto }
th, td { padding: 0.1rem 0.8rem; text-align: left; white-space: nowrap }
th { border-bottom: 1px solid #999; white-space: pre }
pre { background: #f3f3f3; margin: 0; padding: 0.6rem }
pre { white-space: pre-wrap; overflow-wrap: anywhere }
svg { max-width: 100%; height: auto }
.main { background: #e6f0ff; font-weight: 600 }
.warning { background: #fff3cd; padding: 0.4rem 0.6rem }
.aside { color: #555 }
</style>
{% macro table(rows, marked=none) -%}
<table><tr>{% for title in rows[0] %}<th>{{ title }}{% endfor %}
{% for row in rows[1:] -%}
<tr{% if loop.index0 == marked %} class="main"{% endif %}>
{%- for cell in row %}<td>{{ cell }}{% endfor %}
{% endfor -%}
</table>
{%- endmacro %}
{% if warnings %}<p class="warning">{{ warnings }}</p>{% endif %}
<h1>{{ headline }}</h1>
<p>{% if several %}For {{ results.model or "the records without a model" }}. {% endif %}
{{ rest }}</p>
{% if lines %}<h2>What to type</h2><pre>{{ lines | join("\n") }}</pre>{% endif %}
<h2>At your load</h2>
{{ table(by_case(results), main) }}
<p class="aside">A load is the requests in an engine's step. {{ method(results) }}</p>
<h2>Each contender</h2>
{{ table(by_contender(results)) }}
<p class="aside">{{ LEGEND }}</p>
{% for reason, count in results.skipped.items() -%}
<p>Records skipped because {{ reason }}: {{ count }}.</p>
{% endfor -%}
{% for title, svg in plots.items() %}<h2>{{ title }}</h2>{{ svg | safe }}{% endfor %}
{% for name, other in results.by_model.items() if name != (results.model or "") -%}
<h2>For {{ name or "the records without a model" }}</h2>
<p>{{ other.verdict }}</p>
{{ table(by_case(other)) }}
{% endfor %}
</html>
"""


def render(results: dict[str, Any], lines: list[str]) -> str:
    from jinja2 import Template

    def curves(by: str) -> dict[str, list[tuple[int, float]]]:
        points = results[by].items()
        return {
            name: [(int(x), rates[name]) for x, rates in points]
            for name in results["tokens_per_step"]
        }

    plots = {
        "By fleet size": _plot(curves("by_engines"), "engines", is_doubling=True),
        "By draft length": _plot(curves("by_k"), "k", is_doubling=True),
        "By tokens seen": _plot(results["by_tokens_seen"], "tokens of answers", is_doubling=False),
    }
    warnings, headline, rest = re.split(
        r"((?:Deploy |Do not deploy)[^.]*)\. ", results["verdict"], maxsplit=1
    )
    if results["setup"] != "nothing":
        headline += f": {results['gain']['ratio'] - 1:.0%} more tokens a second for each GPU"
    page = Template(_TEMPLATE, autoescape=True).render(
        results=results,
        by_case=by_case,
        by_contender=by_contender,
        method=method,
        LEGEND=LEGEND,
        lines=lines,
        plots=plots,
        warnings=warnings,
        headline=headline,
        rest=rest,
        main=[each["load"] for each in results["cases"]].index(results["load"]),
        several=len(results["by_model"]) > 1,
    )
    return str(page)


def _plot(curves: dict[str, list[tuple[int, float]]], label: str, *, is_doubling: bool) -> str:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        places = [x for x, _ in points]
        axes.plot(places, [y for _, y in points], "o-", label=name)
    if is_doubling:
        axes.set_xscale("log", base=2)
        axes.set_xticks(places, [str(x) for x in places])
    axes.set(xlabel=label, ylabel="tokens per step", ylim=(1, 1.05 * axes.get_ylim()[1]))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper")
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata=no_metadata)
    return "<svg" + svg.getvalue().partition("<svg")[2]
