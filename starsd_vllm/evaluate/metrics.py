"""What a running engine's /metrics say of its steps and of its head."""

from __future__ import annotations

import http.client
import math
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.options import STEP_MS, TOKEN_MS
from starsd_vllm.logs import plain
from starsd_vllm.protocol.messages import MAX_DRAFT_LEN
from starsd_vllm.web import open_url

MAX_METRICS_BYTES = 32 << 20
_SPECULATION, _GAPS = "vllm:spec_decode_num", "vllm:inter_token_latency_seconds"
_STEPS = "vllm:iteration_tokens_total"


class MeanStep(NamedTuple):
    step_ms: float
    token_ms: float
    batch_size: int


def read_head_rates(source: str) -> tuple[float, ...]:
    totals = _totals(source, "--head-metrics")
    accepted = f"{_SPECULATION}_accepted_tokens_per_pos_total"
    positions = sorted(at for name, at in totals if name == accepted)
    if not (positions and (num_drafts := totals[f"{_SPECULATION}_drafts_total", 0]) > 0):
        raise StarSDError(
            f"{source} counts no drafts. Give the /metrics of an engine that has used its head."
        )
    return tuple(totals[accepted, at] / num_drafts for at in positions[:MAX_DRAFT_LEN])


def read_load(source: str, token_ms: float | None, batch_size: int | None) -> MeanStep:
    """Its mean step since it started. That does not show what one more token costs."""
    totals = _totals(source, "--engine-metrics")
    num_steps, num_gaps = totals[f"{_STEPS}_count", 0], totals[f"{_GAPS}_count", 0]
    if not (num_steps > 0 and num_gaps > 0 and totals[f"{_GAPS}_sum", 0] > 0):
        raise StarSDError(
            f"{source} counts no steps. Give the /metrics of an engine that has served requests."
        )
    # A gap is one request's step. The steps' count has the prompts' tokens, and not rejected ones.
    mean_ms, rejected = 1000 * totals[f"{_GAPS}_sum", 0] / num_gaps, 0.0
    for name, sign in (("draft", 1), ("accepted", -1)):
        rejected += sign * totals[f"{_SPECULATION}_{name}_tokens_total", 0]
    num_tokens = (totals[f"{_STEPS}_sum", 0] + rejected) / num_steps
    if token_ms is None:
        token_ms = mean_ms / (STEP_MS / TOKEN_MS + num_tokens)
    if (step_ms := mean_ms - token_ms * num_tokens) <= 0:
        raise StarSDError(
            f"--token-ms is too high for {source}, whose steps take {mean_ms:.3g} ms for "
            f"{num_tokens:.0f} tokens."
        )
    return MeanStep(step_ms, token_ms, batch_size or min(max(1, round(num_gaps / num_steps)), 4096))


def _totals(source: str, flag: str) -> dict[tuple[str, int], float]:
    """From a URL or a file, by name and position. All of an engine's ranks are added up."""
    from prometheus_client.parser import text_string_to_metric_families

    totals: dict[tuple[str, int], float] = defaultdict(float)
    try:
        is_url = source.startswith(("http://", "https://"))
        with open_url(source, 10) if is_url else Path(source).expanduser().open("rb") as file:
            lines = file.read(MAX_METRICS_BYTES).decode("utf-8-sig").splitlines()
        ours = "\n".join(line for line in lines if line.startswith((_SPECULATION, _GAPS, _STEPS)))
        for family in text_string_to_metric_families(ours):
            for sample in family.samples:
                if math.isfinite(sample.value):
                    totals[sample.name, int(sample.labels.get("position", 0))] += sample.value
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise StarSDError(f"cannot read {flag} {source}: {plain(str(error), 120)}") from None
    return totals
