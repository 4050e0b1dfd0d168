"""The StarSD paper's model: one request at a time, and each target waits for every draft."""

from __future__ import annotations

import math

from starsd_vllm.evaluate.capacity.deployment import Deployment


def _service_and_away(d: Deployment) -> tuple[float, float]:
    """The paper's S and Z. S also counts the reading of prompts, which the paper leaves out."""
    service = d.k * d.pass_s + d.read_tokens * d.row_s
    return d.concurrency * service, d.round_trip_s + d.step_s + d.sync_s


def n_full(d: Deployment) -> int:
    """The fewest engines that leave the service no idle time."""
    service, away = _service_and_away(d)
    return math.ceil(away / service) + 1


def throughput(d: Deployment, n: int) -> float:
    service, away = _service_and_away(d)
    idle = max(0, away - (n - 1) * service)
    return n * d.concurrency * d.tokens_per_step / (n * service + idle)
