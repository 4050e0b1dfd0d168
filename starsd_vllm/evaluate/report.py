"""Presents the results of `starsd eval` to people.

The first half of the module makes the tables and the paragraphs that stand around a verdict. The
terminal shows them in brief, and the HTML page in detail. The second half renders that page, which
is one file that loads nothing from anywhere.
"""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any, NamedTuple

from starsd_vllm.evaluate.options import EvalOptions
from starsd_vllm.evaluate.verdict import (
    HEAD,
    LABELS,
    MIN_GAIN,
    NOTHING,
    PLAIN,
    RIVALS,
    WITH_HEAD,
    Verdict,
    definitions,
    percent,
    routing_label,
)

Json = dict[str, Any]
# By contender, the points of its curve.
Curves = Mapping[str, list[tuple[int, float]]]


class Table(NamedTuple):
    title: str
    rows: list[list[str]]  # The first row has the columns' titles.
    legend: str
    main_row: int  # the index in `rows` of the row that the verdict is about


def title_of(model: str) -> str:
    """The heading for one model of a log that has several."""
    return f"For {model or 'the records without a model'}"


def assumptions(options: EvalOptions, results: Json, verdict: Verdict) -> list[str]:
    """Three paragraphs: on the fleet, on the target's speed, and on the replay."""
    replay = (
        f"The log stands for your traffic. Its {results['num_turns']:,} answers "
        f"({results['num_answer_tokens']:,} tokens) were replayed, and only the second half was "
        "measured. A draft counts as accepted as far as it equals the logged answer."
    )
    return [_fleet_assumed(options, verdict), _costs_assumed(options, results), replay]


def _fleet_assumed(options: EvalOptions, verdict: Verdict) -> str:
    is_known = {
        "--engines": options.engines,
        "--routing": options.routing or options.engines == 1,
        "--batch-size": options.batch_size or options.engine_metrics,
    }
    flags = [flag for flag, value in is_known.items() if not value]
    if not flags:
        return verdict.conditions
    listed = " and ".join(flags).replace(" and ", ", ", max(len(flags) - 2, 0))
    return f"{verdict.conditions} Describe your own fleet with {listed}."


def _costs_assumed(options: EvalOptions, results: Json) -> str:
    load = results["load"]
    if results["gpu"]:
        gpus = f"{results['tensor_parallel_size']} x {results['gpu'].upper()}"
        return (
            f"The target did not run. On {gpus}, at the log's mean context of "
            f"{load['context']:,} tokens, a step of plain decoding is taken to cost "
            f"{load['plain_step_ms']:.3g} ms."
        )
    costs = (
        f"The target did not run. A step is taken to cost {load['step_ms']:.3g} ms, plus "
        f"{load['token_ms']:.3g} ms for each token of a draft or a prompt."
    )
    if options.step_ms or options.engine_metrics:
        return costs
    return (
        f"{costs} For your own costs, give --gpu and --tensor-parallel-size, or --engine-metrics."
    )


def tables(results: Json, *, is_detailed: bool) -> list[Table]:
    """The table of contenders, and that of the other fleets and loads if there are any."""
    found = [_by_contender(results, is_detailed)]
    if len(results["cases"]) > 1:
        found.append(_by_case(results, is_detailed))
    return found


def _by_contender(results: Json, is_detailed: bool) -> Table:
    """A row for each contender, on the main fleet."""
    rates = {PLAIN: 1.0, **results["tokens_per_step"]}
    legend = [
        "Throughput is relative to plain decoding, which does not speculate. Each set-up runs at "
        f"its best draft length, but tokens per step are for drafts of {results['k']} tokens."
    ]
    head = results["head"]
    if head:
        rates[HEAD] = head["tokens_per_step"]
        rates[WITH_HEAD[1]] = head["tokens_per_step"] * head["estimated_gain"]
        legend.append(f"With your head, they are for its own {head['k']}.")
    names = [name for name in LABELS if name in results["best"]]
    explained = definitions([results["gain"]["of"], results["gain"]["over"]])  # by the verdict
    legend += [each for each in definitions(names) if each not in explained]

    titles = ["set-up", "from", "throughput", "tokens per step"]
    other_loads = []
    if is_detailed:
        legend.append(_SETTINGS_LEGEND)
        other_loads = [
            case
            for case in results["cases"]
            if _fleet(case) == _fleet(results) and case["load"] != results["load"]
        ]
        titles.append("best settings")
        titles += [f"throughput at {case['load']['batch_size']} requests" for case in other_loads]
    rows = [titles]
    for name in names:
        row = [
            LABELS[name],
            "vLLM" if name in RIVALS else "starsd",
            _throughput(results, name),
            f"{rates[name]:.2f}" if name in rates else "",
        ]
        if is_detailed:
            row.append(_settings(results, name))
            row += [_throughput(case, name) for case in other_loads]
        rows.append(row)
    return Table("What was compared", rows, " ".join(legend), 1 + names.index(results["advised"]))


def _by_case(results: Json, is_detailed: bool) -> Table:
    """A row for each fleet at each load."""
    titles = ["engines, router", "requests", "what to run", "gain"]
    if is_detailed:
        titles += ["95% interval", "GPUs freed", "best settings"]
    rows = [titles]
    legend = (
        "Requests are those in flight on each engine. The gain is that of starsd's best set-up, "
        "over the best without starsd."
    )
    for case in results["cases"]:
        gain = case["gain"]
        row = [
            _fleet(case),
            str(case["load"]["batch_size"]),
            LABELS[case["advised"]],
            percent(gain["ratio"]) + ("?" if _is_in_doubt(case) else ""),
        ]
        if is_detailed:
            row += [
                " to ".join(map(percent, gain["interval"] or ())),
                "" if case["setup"] == NOTHING else f"{gain['gpus_saved']:.0f}%",
                _settings(case, case["advised"]),
            ]
        rows.append(row)
    if any(map(_is_in_doubt, results["cases"])):
        legend += ' A "?" marks a gain that this log cannot tell from a loss.'
    # The main fleet's cases come first.
    main_index = [case["load"] for case in results["cases"]].index(results["load"])
    return Table("For other fleets and loads", rows, legend, 1 + main_index)


def _is_in_doubt(case: Json) -> bool:
    return bool(case["setup"] == NOTHING and case["gain"]["ratio"] >= MIN_GAIN)


def _fleet(case: Json) -> str:
    if case["engines"] == 1:
        return "1"
    return f"{case['engines']}, {routing_label(case['routing'])}"


def _throughput(case: Json, name: str) -> str:
    return f"{case['tokens_per_second_per_gpu'][name]:.2f}x"


_SETTINGS_LEGEND = (
    'In the settings, k is num_speculative_tokens, and "adaptive" is vLLM\'s adaptive verification.'
)


def _settings(case: Json, name: str) -> str:
    if name == PLAIN:
        return ""
    best = case["best"][name]
    parts = [f"k={best['k']}"]
    if best["adaptive"]:
        parts.append("adaptive")
    if "head_tokens" in best:
        parts.append(f"head_tokens={best['head_tokens']}")
    if "replicas" in best:
        parts.append("1 replica" if best["replicas"] == 1 else f"{best['replicas']} replicas")
    return ", ".join(parts)


# The page aligns the columns with these titles on the left, and all others on the right.
_TEXT_COLUMNS = "set-up", "from", "best settings", "engines, router", "what to run"
# Jinja escapes every value but the plots, which hold only numbers and our own labels.
_TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>starsd eval</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff }
body { max-width: 64rem; margin: 1.5rem auto; padding: 0 1rem }
h1 { font-size: clamp(1.25rem, 3.5vw, 1.7rem); line-height: 1.25; margin: 0.5rem 0 1rem }
h2 { font-size: 1.15rem; margin: 1.8rem 0 0.5rem }
h1, p, li, figcaption { overflow-wrap: break-word }
p, li, pre { max-width: 46rem }
p, li { margin: 0.6rem 0 }
ul { margin: 0; padding-left: 1.2rem }
hr { margin: 2.5rem 0 }
pre { background: #f3f3f3; font-size: 0.875rem; margin: 0; padding: 0.7rem; overflow-x: auto }
table { border-collapse: collapse; font-size: 0.94rem; font-variant-numeric: tabular-nums }
th, td { padding: 0.2rem 0.6rem; text-align: left }
th { border-bottom: 1px solid #999; line-height: 1.25; vertical-align: bottom }
figure { margin: 0 }
svg { width: 100%; max-width: 28rem; height: auto; display: block }
.scrolling { overflow-x: auto }
.number { text-align: right }
th.number { max-width: 7.5rem }
td:first-child { min-width: 5.5rem }
td.number, .flag { white-space: nowrap }
.main { background: #e6f0ff; font-weight: 600 }
.warning { background: #fff3cd; padding: 0.5rem 0.7rem }
.aside, figcaption { color: #555; font-size: 0.9rem }
.plots { display: grid; gap: 1.5rem; grid-template-columns: repeat(auto-fit, minmax(18rem, 1fr)) }
@media (max-width: 40rem) {
  table { font-size: 0.8rem }
  th, td { padding: 0.2rem 0.35rem }
  pre { font-size: 0.75rem; white-space: pre-wrap; overflow-wrap: anywhere }
}
</style>
{#- A browser would break a flag at its hyphens. #}
{% macro prose(text) -%}
{% for word in text.split(" ") -%}
{% if word.startswith("--") %}<span class="flag">{{ word }}</span>{% else %}{{ word }}{% endif %}
{{- " " if not loop.last }}
{%- endfor %}
{%- endmacro %}
{% for part in parts -%}
{% if not loop.first %}<hr>{% endif %}
{% if parts | length > 1 %}<p class="aside">{{ part.title }}:</p>{% endif %}
{% for text in part.verdict.warnings %}<p class="warning">{{ prose(text) }}</p>{% endfor %}
<h1>{{ part.verdict.advice }}</h1>
{% for text in part.verdict.reasons + part.verdict.remarks %}<p>{{ prose(text) }}</p>{% endfor %}
<h2>What was assumed</h2>
<ul>{% for text in part.assumptions %}<li>{{ prose(text) }}{% endfor %}</ul>
{% if loop.first and lines -%}
<h2>What to type</h2>
{% for line in lines -%}
{% if line.startswith("# ") -%}
<p>{{ prose(line.removeprefix("# ").replace("\\n# ", " ")) }}</p>
{% else -%}
<pre>{{ line }}</pre>
{% endif -%}
{% endfor -%}
{% endif -%}
{% for table in part.tables -%}
<h2>{{ table.title }}</h2>
<div class="scrolling"><table>
{% for row in table.rows -%}
{% set tag = "th" if loop.first else "td" -%}
<tr{% if loop.index0 == table.main_row %} class="main"{% endif %}>
{%- for cell in row -%}
{% set is_text = table.rows[0][loop.index0] in text_columns -%}
<{{ tag }}{% if not is_text %} class="number"{% endif %}>{{ cell }}
{%- endfor %}
{% endfor -%}
</table></div>
<p class="aside">{{ table.legend }}</p>
{% endfor -%}
{% if loop.first -%}
<h2>Tokens per step</h2>
<div class="plots">
{% for caption, svg in plots.items() -%}
<figure>{{ svg | safe }}<figcaption>{{ caption }}</figcaption></figure>
{% endfor -%}
</div>
{% if skipped -%}
<h2>Skipped records</h2>
<ul>{% for reason, count in skipped.items() -%}
<li>{{ "{:,}".format(count) }}, because {{ prose(reason) }}.
{% endfor %}</ul>
{% endif -%}
{% endif -%}
{% endfor %}
</html>
"""


def render(
    options: EvalOptions, results: Json, verdicts: Mapping[str, Verdict], lines: list[str]
) -> str:
    """The HTML page. The `lines` to run and the plots are for the most used model."""
    from jinja2 import Template

    parts = [
        {
            "title": title_of(model),
            "verdict": verdicts[model],
            "assumptions": assumptions(options, of_model, verdicts[model]),
            "tables": tables(of_model, is_detailed=True),
        }
        for model, of_model in results["by_model"].items()
    ]
    page = Template(_TEMPLATE, autoescape=True).render(
        parts=parts,
        lines=lines,
        plots=_plots(results),
        skipped=results["skipped"],
        text_columns=_TEXT_COLUMNS,
    )
    return str(page)


def _plots(results: Json) -> dict[str, str]:
    """Each plot's SVG, by its caption."""

    def curves(key: str) -> Curves:
        return {
            name: [(int(x), rates[name]) for x, rates in results[key].items()]
            for name in results["tokens_per_step"]
        }

    by_engines = (
        "As the same traffic is spread over more engines. vLLM's suffix decoding drafts only from "
        "its own engine's answers."
    )
    by_k = "As drafts get longer. Each further token also takes time to verify."
    by_tokens_seen = "As the replay goes on. If a curve still rises, a longer log may show more."
    return {
        by_engines: _plot(curves("by_engines"), "engines", is_doubling=True),
        by_k: _plot(curves("by_k"), "draft length", is_doubling=True),
        by_tokens_seen: _plot(results["by_tokens_seen"], "output tokens so far", is_doubling=False),
    }


def _plot(curves: Curves, x_label: str, *, is_doubling: bool) -> str:
    """Plots tokens per step. The figure is small, so that its text is legible on a phone."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    legend_inches = 0.22 * len(curves)
    figure = Figure(figsize=(3.8, 2.7 + legend_inches), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        xs = [x for x, _ in points]
        ys = [y for _, y in points]
        axes.plot(xs, ys, "o--" if name in RIVALS else "o-", markersize=4, label=LABELS[name])
    if is_doubling:
        axes.set_xscale("log", base=2)
        axes.set_xticks(xs, [str(x) for x in xs])
    else:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set(xlabel=x_label, ylabel="tokens per step", ylim=(1, 1.05 * axes.get_ylim()[1]))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper left", frameon=False)
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata=no_metadata)
    return "<svg" + svg.getvalue().partition("<svg")[2]
