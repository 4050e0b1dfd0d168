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
from starsd_vllm.service import metrics, totals
from starsd_vllm.service.options import ServiceOptions

PAGE = Path(__file__).parent.parent / "docs/reference.md"


def _option_rows(options_class, spell):
    """The rows of a table of options. `spell` writes a field's name as a user would."""
    yield "| Option | Default | Meaning |"
    yield "|---|---|---|"
    for field in dataclasses.fields(options_class):
        if field in dataclasses.fields(HubOptions):  # The page lists these once, for all commands.
            continue
        default = field.metadata["shown_default"]
        meaning = field.metadata["help"]
        yield f"| `{spell(field.name)}` | {default} | {meaning} |"


def _metric_rows():
    """The rows of the table of metrics, with each name as Prometheus shows it."""
    yield "| Metric | Meaning |"
    yield "|---|---|"
    split_counters = {
        name: split.description for name, split in metrics.SPLIT_ENGINE_COUNTERS.items()
    }
    for pattern, descriptions in (
        ("{}", metrics.GAUGES),
        ("{}_total", totals.COUNTERS),
        ("{}_bucket", metrics.HISTOGRAMS),
        ("model_{}", metrics.MODEL_GAUGES),
        ("model_{}_total", metrics.MODEL_COUNTERS),
        ("engine_{}", metrics.ENGINE_GAUGES),
        ("engine_{}_total", metrics.ENGINE_COUNTERS),
        ("engine_{}_total", split_counters),
    ):
        for name, description in descriptions.items():
            yield f"| `starsd:{pattern.format(name)}` | {description} |"


def rendered():
    """The page, with a fresh table after each `<!-- table: NAME -->`."""
    tables = {
        "engine": _option_rows(ClientOptions, str),
        "service": _option_rows(ServiceOptions, flag_of),
        "eval": _option_rows(EvalOptions, flag_of),
        "check": _option_rows(CheckOptions, flag_of),
        "control": _option_rows(ControlOptions, flag_of),
        "top": _option_rows(TopOptions, flag_of),
        "bench": _option_rows(BenchOptions, flag_of),
        "plan": _option_rows(PlanOptions, flag_of),
        "metrics": _metric_rows(),
    }
    return re.sub(
        r"(<!-- table: (\w+) -->\n)(\|.*\n)*",
        lambda match: match[1] + "\n".join(tables[match[2]]) + "\n",
        PAGE.read_text(),
    )


if __name__ == "__main__":
    PAGE.write_text(rendered())
