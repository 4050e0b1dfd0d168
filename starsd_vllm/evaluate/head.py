"""Estimates what memory adds to an engine's own head, from that head's acceptance rates alone.

The head is not run. It is assumed to do better than its average where memory is surer. An engine
takes memory's draft in the steps where that goes further.
"""

from __future__ import annotations

import bisect
import http.client
import itertools
import operator
from collections import defaultdict
from pathlib import Path

import numpy as np

from starsd_vllm.errors import StarSDError
from starsd_vllm.protocol.messages import MAX_DRAFT_LEN
from starsd_vllm.protocol.text import plain
from starsd_vllm.web import open_url

NUM_BINS = 32
# How far the head's log-odds follow memory's. docs/eval.md says how well this assumption does.
CORRELATION = 0.3
MAX_METRICS_BYTES = 32 << 20
_DRAFTS, _ACCEPTED = "vllm:spec_decode_num_drafts", "vllm:spec_decode_num_accepted_tokens_per_pos"


class Prospects:
    """Memory's steps, by the part of a draft of k that it expected to pass."""

    def __init__(self, k: int) -> None:
        self.k = k
        self._num_steps, self._num_accepted = [0] * NUM_BINS, [0] * NUM_BINS

    def add(self, confidences: list[float], num_accepted: int) -> None:
        expected = sum(itertools.accumulate(confidences, operator.mul)) / self.k
        self._num_steps[at := min(int(expected * NUM_BINS), NUM_BINS - 1)] += 1
        self._num_accepted[at] += num_accepted

    def gain_beside(self, rates: tuple[float, ...]) -> float:
        """Tokens per step with memory, over those of the head alone."""
        if not sum(self._num_steps):
            return 1.0
        shares = np.divide(self._num_steps, sum(self._num_steps))
        expected = (np.arange(NUM_BINS) + 0.5) / NUM_BINS
        odds = (expected / (1 - expected)) ** CORRELATION

        def heads(level: int) -> np.ndarray:
            """What it accepts in each bin. The level that gives its real average is sought."""
            return np.asarray(self.k / (1 + np.exp(20 - level / 1000) / odds))

        head = heads(bisect.bisect(range(40_000), sum(rates), key=lambda at: shares @ heads(at)))
        ours = np.divide(self._num_accepted, np.maximum(self._num_steps, 1))
        both = np.where(expected * self.k > head, ours, head)
        return float((1 + shares @ both) / (1 + shares @ head))


def checked_rates(rates: tuple[float, ...]) -> tuple[float, ...]:
    if len(rates) > MAX_DRAFT_LEN or any(map(operator.lt, rates, rates[1:])):
        raise StarSDError(
            f"--head-acceptance takes up to {MAX_DRAFT_LEN} rates that never rise. Each is the "
            'part of all drafts that passed a position: vLLM\'s "Per-position acceptance rate".'
        )
    return rates


def read_rates(source: str) -> tuple[float, ...]:
    """From an engine's /metrics, or a file that holds them. All its ranks are added up."""
    from prometheus_client.parser import text_string_to_metric_families

    try:
        is_url = source.startswith(("http://", "https://"))
        with open_url(source, 10) if is_url else Path(source).expanduser().open("rb") as file:
            lines = file.read(MAX_METRICS_BYTES).decode("utf-8-sig").splitlines()
        ours = "\n".join(line for line in lines if line.startswith((_DRAFTS, _ACCEPTED)))
        totals: dict[tuple[str, int], float] = defaultdict(float)
        for family in text_string_to_metric_families(ours):
            for sample in family.samples:
                totals[sample.name, int(sample.labels.get("position", 0))] += sample.value
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise StarSDError(
            f"cannot read --head-metrics {source}: {plain(str(error), 120)}"
        ) from None
    positions = sorted(at for name, at in totals if name == f"{_ACCEPTED}_total")
    if not (positions and (num_drafts := totals[f"{_DRAFTS}_total", 0]) > 0):
        raise StarSDError(
            f"{source} counts no drafts. Give the /metrics of an engine that has used its head."
        )
    return tuple(totals[f"{_ACCEPTED}_total", at] / num_drafts for at in positions[:MAX_DRAFT_LEN])
