"""Renders the tables of docs/reference.md from their declarations. `make docs` runs this."""

import dataclasses
import re
from pathlib import Path

from starsd_vllm.cli.check import CheckOptions
from starsd_vllm.cli.control import ControlOptions
from starsd_vllm.cli.flags import flag_of
from starsd_vllm.cli.top import TopOptions
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.evaluate.options import BenchOptions, EvalOptions, PlanOptions
from starsd_vllm.hub import HubOptions
from starsd_vllm.service import metrics
from starsd_vllm.service.options import ServiceOptions

PAGE = Path(__file__).parent.parent / "docs/reference.md"


def _fields(cls):
    return [each for each in dataclasses.fields(cls) if each not in dataclasses.fields(HubOptions)]


def _options(cls, spell):
    yield from ("| Option | Default | Meaning |", "|---|---|---|")
    for field in _fields(cls):
        default, help = field.metadata["shown_default"], field.metadata["help"]
        yield f"| `{spell(field.name)}` | {default} | {help} |"


def _metrics():
    yield from ("| Metric | Meaning |", "|---|---|")
    for pattern, helps in (
        ("{}", metrics.GAUGES),
        ("{}_total", metrics.COUNTERS),
        ("{}_bucket", metrics.HISTOGRAMS),
        ("model_{}", metrics.MODEL_GAUGES),
        ("model_{}_total", metrics.MODEL_COUNTERS),
        ("engine_{}", metrics.ENGINE_GAUGES),
        ("engine_{}_total", metrics.ENGINE_COUNTERS),
        (
            "engine_{}_total",
            {name: each[-1] for name, each in metrics.SPLIT_ENGINE_COUNTERS.items()},
        ),
    ):
        yield from (f"| `starsd:{pattern.format(name)}` | {help} |" for name, help in helps.items())


def rendered():
    tables = {
        "engine": _options(ClientOptions, str),
        "service": _options(ServiceOptions, flag_of),
        "eval": _options(EvalOptions, flag_of),
        "check": _options(CheckOptions, flag_of),
        "control": _options(ControlOptions, flag_of),
        "top": _options(TopOptions, flag_of),
        "bench": _options(BenchOptions, flag_of),
        "plan": _options(PlanOptions, flag_of),
        "metrics": _metrics(),
    }
    return re.sub(
        r"(<!-- table: (\w+) -->\n)(\|.*\n)*",
        lambda match: match[1] + "\n".join(tables[match[2]]) + "\n",
        PAGE.read_text(),
    )


if __name__ == "__main__":
    PAGE.write_text(rendered())
