"""Reads a running engine's load and its head's acceptance rates from the engine's /metrics.

These are the sources of `--engine-metrics` and `--head-metrics`. vLLM exports its metrics in three
ways, which all have to be understood:

- One API server has a plain registry.
- Several API servers add their counts up through prometheus_client's multiprocess mode. That is the
  default under data parallelism.
- Ray renames every metric, leaves out the counters that are 0, and lists a whole node's models.
"""

from __future__ import annotations

import http.client
import logging
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.options import STEP_MS, TOKEN_MS
from starsd_vllm.logs import plain
from starsd_vllm.protocol.messages import MAX_DRAFT_LEN
from starsd_vllm.web import open_url

logger = logging.getLogger(__name__)

MAX_METRICS_BYTES = 32 << 20
MAX_BATCH_SIZE = 4096
_TIMEOUT_S = 10
# If a smaller part of the drafts was verified, the operator is told that the rates are uncertain.
_MOSTLY_VERIFIED = 0.9

# The names of the metrics that are read begin with these, after vLLM's prefix.
_SPECULATION = "spec_decode_num"
# A gap is the time between two outputs of one request, which is one of its steps.
_GAPS = "inter_token_latency_seconds"
# An iteration is the part of a step that reached one API server.
_ITERATIONS = "iteration_tokens_total"
_RUNNING = "num_requests_running"
# Group 1 is Ray's prefix, and group 2 is the line without any prefix. Ray and OpenTelemetry's
# collector both turn the colon of "vllm:" into an underscore.
_OUR_LINE = re.compile(rf"(ray_)?vllm[:_]((?:{_SPECULATION}|{_GAPS}|{_ITERATIONS}|{_RUNNING}).*)")


@dataclass
class _Metrics:
    """One model's metrics without their prefix, added up over its ranks and replicas."""

    # By name and draft position, in the order of the lines. A metric without positions is at 0.
    totals: dict[tuple[str, int], float] = field(default_factory=dict)
    running: list[float] = field(default_factory=list)  # each rank's requests at the scrape
    is_from_ray: bool = False

    def total(self, name: str, position: int = 0) -> float:
        return self.totals.get((name, position), 0.0)

    def by_position(self, name: str) -> list[float]:
        positions = [position for each, position in self.totals if each == name]
        length = min(max(positions, default=-1) + 1, MAX_DRAFT_LEN)
        return [self.total(name, position) for position in range(length)]

    @property
    def is_multiprocess(self) -> bool:
        """Whether several API servers wrote these metrics.

        No metric says so, but only that mode lists a histogram as sum, buckets, count. vLLM's Rust
        front end has the sum first too, but its buckets come last.
        """
        order = [name.removeprefix(_GAPS) for name, _ in self.totals if name.startswith(_GAPS)]
        return order == ["_sum", "_bucket", "_count"]


class MeanStep(NamedTuple):
    """An engine's mean step, as the values of `--step-ms`, `--token-ms` and `--batch-size`."""

    step_ms: float
    token_ms: float
    batch_size: int


def read_head_rates(source: str) -> tuple[float, ...]:
    """For each position, the part of all drafts that would pass it if they were verified whole."""
    metrics = _read(source, "--head-metrics")
    num_drafts = metrics.total(f"{_SPECULATION}_drafts_total")
    accepted = metrics.by_position(f"{_SPECULATION}_accepted_tokens_per_pos_total")
    verified = metrics.by_position(f"{_SPECULATION}_verified_tokens_per_pos_total")
    if not (accepted and num_drafts > 0):
        raise StarSDError(
            f"{source} counts no drafts. Give the /metrics of an engine that has used its head."
        )
    if not any(verified):  # An older vLLM does not count them.
        verified = [num_drafts] * len(accepted)

    # Adaptive verification cuts drafts short, and a token that it cut was not rejected. So each
    # position is judged only on the tokens that were *tried*: verified, after all earlier ones had
    # passed. vLLM does not count those. But the drafts that it verifies furthest are the likeliest
    # to pass, so we assume that as many tokens were tried as the counts allow.
    rates = []
    rate = 1.0
    num_passed = num_drafts
    for position, num_verified in enumerate(verified):
        if num_verified <= 0:
            break
        num_tried = min(num_passed, num_verified)
        num_passed = accepted[position] if position < len(accepted) else 0.0
        rate *= min(num_passed / num_tried, 1.0) if num_tried > 0 else 0.0
        rates.append(round(rate, 12))
    num_drafted = metrics.total(f"{_SPECULATION}_draft_tokens_total")
    if sum(verified) < _MOSTLY_VERIFIED * num_drafted:
        logger.warning(
            "This engine verified only %.0f%% of its draft tokens, so its head's rates are a rough "
            "estimate. An engine without adaptive verification gives the true ones.",
            100 * sum(verified) / num_drafted,
        )
    return tuple(rates)


def read_load(source: str, token_ms: float | None, batch_size: int | None) -> MeanStep:
    """Read the engine's mean step since it started. A given `token_ms` or `batch_size` stands.

    A mean does not show what one more token costs. So without `token_ms`, a token is taken to cost
    the same part of the fixed time as by default.
    """
    metrics = _read(source, "--engine-metrics")
    num_gaps = metrics.total(f"{_GAPS}_count")
    gaps_s = metrics.total(f"{_GAPS}_sum")
    if not (metrics.total(f"{_ITERATIONS}_count") > 0 and num_gaps > 0 and gaps_s > 0):
        raise StarSDError(
            f"{source} counts no steps. Give the /metrics of an engine that has served requests."
        )
    if metrics.is_from_ray:
        logger.warning(
            "Ray may round each step's time to the middle of its histogram's bucket, so that time "
            "is rough. If you know it, give --step-ms and --batch-size instead."
        )
    mean_ms = 1000 * gaps_s / num_gaps
    mean_batch_size = _mean_batch_size(metrics)
    num_steps = num_gaps / mean_batch_size
    # The iterations' sum has the prompts' tokens and the accepted ones, but no rejected ones.
    num_tokens = (metrics.total(f"{_ITERATIONS}_sum") + _num_rejected(metrics)) / num_steps
    if token_ms is None:
        token_ms = mean_ms / (STEP_MS / TOKEN_MS + num_tokens)
    step_ms = mean_ms - token_ms * num_tokens
    if step_ms <= 0:
        raise StarSDError(
            f"--token-ms is too high for {source}, whose steps take {mean_ms:.3g} ms for "
            f"{num_tokens:.0f} tokens."
        )
    if batch_size is None:
        batch_size = min(max(1, round(mean_batch_size)), MAX_BATCH_SIZE)
        if metrics.is_multiprocess:
            logger.warning(
                "This engine has several API servers, and vLLM does not count its steps. So its "
                "batch of %d is an estimate. If you know better, add --batch-size.",
                batch_size,
            )
    return MeanStep(step_ms, token_ms, batch_size)


def _num_rejected(metrics: _Metrics) -> float:
    """The draft tokens that the target verified but did not accept.

    Under adaptive verification, many drafted tokens never reach the target, and cost nothing.
    """
    name = f"{_SPECULATION}_verified_tokens_total"
    if (name, 0) not in metrics.totals:  # An older vLLM does not count them.
        name = f"{_SPECULATION}_draft_tokens_total"
    return max(metrics.total(name) - metrics.total(f"{_SPECULATION}_accepted_tokens_total"), 0.0)


def _mean_batch_size(metrics: _Metrics) -> float:
    """The mean number of requests in a step of one rank.

    With one API server, that is the gaps for each iteration. With several, each server counts an
    iteration for every step in which it has a request, and the number of servers is not exported
    (vllm-project/vllm, pull request 51329). The gauge of running requests is the engine's own, so
    it is used unless it was scraped in a lull. In that case we assume vLLM's default of one server
    for each rank, and at least two servers.
    """
    per_iteration = metrics.total(f"{_GAPS}_count") / metrics.total(f"{_ITERATIONS}_count")
    if not metrics.is_multiprocess:
        return per_iteration
    num_ranks = max(len(metrics.running), 1)
    num_running = sum(metrics.running) / num_ranks
    if num_running > per_iteration:
        return num_running
    num_servers = max(num_ranks, 2)
    batch_size = per_iteration
    # The estimate rises to the batch size that would give iterations of this size.
    for _ in range(100):
        # Requests fall on the servers at random, so a small batch reaches only some of them.
        num_reached = num_servers * (1 - (1 - 1 / num_servers) ** batch_size)
        batch_size = per_iteration * max(num_reached, 1.0)
    return batch_size


def _read(source: str, flag: str) -> _Metrics:
    """Read the metrics of the one model that has been used, from a URL or a file.

    `flag` is the flag that gave the source, for the error messages.
    """
    try:
        is_url = source.startswith(("http://", "https://"))
        opened = open_url(source, _TIMEOUT_S) if is_url else Path(source).expanduser().open("rb")
        with opened as file:
            data = file.read(MAX_METRICS_BYTES + 1)
        if len(data) > MAX_METRICS_BYTES:
            raise ValueError(f"it is over {MAX_METRICS_BYTES >> 20} MiB. Keep only vLLM's lines.")
        by_model = _parsed(data.decode("utf-8-sig"))
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise StarSDError(f"cannot read {flag} {source}: {plain(str(error), 120)}") from None
    used = {name: each for name, each in by_model.items() if any(each.totals.values())}
    if len(used) > 1:
        names = plain(", ".join(map(repr, sorted(used))), 200)
        raise StarSDError(
            f"{source} has the metrics of {names}. Save the lines with your target's "
            f"model_name to a file, and give that to {flag}."
        )
    return next(iter(used.values()), _Metrics())


def _parsed(text: str) -> dict[str, _Metrics]:
    """Parse the lines that we use of a scrape. The result is by `model_name`."""
    from prometheus_client.parser import text_string_to_metric_families

    matches = list(filter(None, map(_OUR_LINE.match, text.splitlines())))
    is_from_ray = any(match[1] for match in matches)
    by_model: dict[str, _Metrics] = {}
    for family in text_string_to_metric_families("\n".join(match[2] for match in matches)):
        for sample in family.samples:
            if not math.isfinite(sample.value) or sample.name.endswith("_created"):
                continue
            model = sample.labels.get("model_name", "")
            metrics = by_model.setdefault(model, _Metrics(is_from_ray=is_from_ray))
            if sample.name == _RUNNING:
                metrics.running.append(sample.value)
            else:
                position = int(sample.labels.get("position", 0))
                total = metrics.total(sample.name, position)
                metrics.totals[sample.name, position] = total + sample.value
    return by_model
