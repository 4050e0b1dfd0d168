"""The results of `starsd eval` as one HTML page, which loads nothing from anywhere."""

from __future__ import annotations

import io
from typing import Any

_TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>starsd eval</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 46rem; margin: 2rem auto; padding: 0 1rem }
th, td { padding: 0.2rem 1.5rem 0.2rem 0; text-align: left }
pre { background: #f3f3f3; padding: 0.8rem; white-space: pre-wrap }
svg { max-width: 100%; height: auto }
</style>
<h1>starsd eval</h1>
<p><strong>{{ verdict }}</strong></p>
{% if lines %}<pre>{{ lines | join("\n") }}</pre>{% endif %}
<table>
<tr><th>Drafts from<th>Tokens per step<th>Over suffix
{% for name, rate in tokens_per_step.items() -%}
<tr><td>{{ name }}<td>{{ "%.2f" % rate }}<td>{{ "%.2f" % (rate / tokens_per_step.suffix) }}
{% endfor -%}
</table>
<p>{{ num_turns }} answers of {{ num_answer_tokens }} tokens were replayed at k={{ k }}, as on
{{ engines }} engines, and the second half of them was counted. No target ran, so these figures say
nothing of time.</p>
{% for reason, count in skipped.items() -%}
<p>Records skipped because {{ reason }}: {{ count }}.</p>
{% endfor -%}
{% for title, svg in plots.items() %}<h2>{{ title }}</h2>{{ svg | safe }}{% endfor %}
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
    return str(Template(_TEMPLATE, autoescape=True).render(results, lines=lines, plots=plots))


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
    axes.set(xlabel=label, ylabel="tokens per step", ylim=(1, None))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper")
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(svg := io.StringIO(), format="svg", metadata=no_metadata)
    return "<svg" + svg.getvalue().partition("<svg")[2]
