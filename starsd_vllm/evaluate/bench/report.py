"""A bench's results as a table and as a plot."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from starsd_vllm.errors import StarSDError

LABELS = {"starsd": "starsd", "ngram": "n-gram alone", "plain": "plain decoding"}


def rows(runs: list[dict[str, Any]]) -> list[list[str]]:
    """The first has the titles."""
    titles = ["engines", "drafts", "tokens/s", "vs plain", "tokens a step", "wait ms", "hits"]
    return [[*titles, "p99 gap ms"]] + [
        [
            str(run["engines"]),
            LABELS[mode],
            f"{run[mode]['tokens_per_s']:.1f}",
            f"{run[mode]['tokens_per_s'] / run['plain']['tokens_per_s']:.2f}x",
            f"{run[mode]['tokens_per_step']:.2f}",
            f"{run[mode]['wait_ms']:.1f}",
            f"{run[mode]['hit_rate']:.0%}" if mode == "starsd" else "",
            f"{run[mode]['p99_token_gap_ms']:.0f}",
        ]
        for run in runs
        for mode in reversed(LABELS)
    ]


def plot(
    path: str, sizes: Sequence[int], curves: Mapping[str, Sequence[float]], title: str
) -> None:
    """Throughput by fleet size, in all and for each engine."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title)
    total, each = figure.subplots(1, 2)
    for label, rates in curves.items():
        total.plot(sizes, rates, "o-", label=label)
        each.plot(sizes, [rate / size for rate, size in zip(rates, sizes, strict=True)], "o-")
    each.set_xscale("log", base=2)
    each.set_xticks(sizes, [str(size) for size in sizes])
    for axes, unit in ((total, "tokens/s, whole fleet"), (each, "tokens/s, each engine")):
        axes.set(xlabel="engines", ylabel=unit, ylim=(0, None))
        axes.grid(alpha=0.3)
    total.legend()
    try:
        figure.savefig(path, dpi=90)
    except (OSError, ValueError) as error:
        raise StarSDError(f"cannot write {path}: {error}") from None
