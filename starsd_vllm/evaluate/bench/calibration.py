"""Measures what `starsd plan` needs to know of a service and a workload."""

from __future__ import annotations

import itertools
import statistics
import time
from typing import Any

from starsd_vllm.client.draft_client import DraftClient
from starsd_vllm.cost import Cost
from starsd_vllm.evaluate.bench.fleet import Bench
from starsd_vllm.evaluate.bench.replay import ReplayEngine, RunTotals, in_the_engine
from starsd_vllm.evaluate.conversation import Trace
from starsd_vllm.evaluate.engine_model import EngineModel
from starsd_vllm.evaluate.spool import Progress

# With these the client gives the draft model's own drafts, whole, however long they take.
PATIENT: dict[str, Any] = {
    "ngram": False,
    "min_confidence": 0,
    "timeout_ms": 60_000,
    "name": "bench-calibration",
}
MAX_TRACES = 24
MAX_TOKENS = 128
# A service on a CPU reads about a thousand tokens a second, so only each prompt's end is given.
MAX_PROMPT_TOKENS = 512
MANY_ROWS = 24
CONTEXT = 128


def replay_all(
    client: DraftClient,
    traces: list[Trace],
    k: int,
    remote: bool = True,
    progress: Progress = lambda part: None,
) -> RunTotals:
    options = None if remote else in_the_engine()
    free = EngineModel(Cost(fixed_s=0, token_s=0), batch_size=12)
    engine = ReplayEngine(free, iter(traces), client, k, options)
    total = sum(len(trace.output) for trace in traces)
    while engine.step():
        progress(engine.totals.tokens / total)
    return engine.totals


def calibrate(bench: Bench, progress: Progress = lambda part: None) -> dict[str, Any]:
    spread = bench.traces[:: -(-len(bench.traces) // MAX_TRACES)]
    sample = [Trace(prompt[-MAX_PROMPT_TOKENS:], output[:MAX_TOKENS]) for prompt, output in spread]
    with bench.connect(**PATIENT) as client:
        model = replay_all(client, sample, bench.k, progress=progress)
    with bench.connect(ngram=True) as client:
        ngram = replay_all(client, sample, bench.k, remote=False)
    lengths = [sum(len(trace[part]) for trace in bench.traces) for part in (0, 1)]
    return {
        "num_turns": len(sample),
        "tokens_per_step": max(1, model.drafted_tokens / max(model.drafts, 1)),
        "ngram_tokens_per_step": max(1, ngram.drafted_tokens / max(ngram.drafts, 1)),
        "prompt_ratio": lengths[0] / lengths[1],
        **time_passes(bench),
    }


def time_passes(bench: Bench) -> dict[str, float]:
    with bench.connect(**PATIENT) as client:
        one = [_draft_seconds(client, bench.traces[:1], 1, k) for k in (1, 9)]
        many = [_draft_seconds(client, bench.traces[:4], MANY_ROWS, k) for k in (1, 3)]
    # Further tokens take further passes, and no more round trips.
    pass_s = max(one[1] - one[0], 8e-6) / 8
    many_s = (many[1] - many[0]) / 2
    return {
        "pass_ms": 1000 * pass_s,
        "row_ms": 1000 * min(max((many_s - pass_s) / (MANY_ROWS - 1), 1e-6), pass_s),
        "round_trip_ms": 1000 * max(one[0] - pass_s, 0),
    }


def _draft_seconds(client: DraftClient, traces: list[Trace], rows: int, k: int) -> float:
    """The wait for drafts at an idle service, for histories that it has read already."""
    texts = [(prompt + output)[:CONTEXT] * CONTEXT for prompt, output in traces]
    times: list[float] = []
    for _ in range(7):
        for tag, text in zip(range(rows), itertools.cycle(texts), strict=False):
            client.open(tag, text[: CONTEXT + 1], num_cached_tokens=CONTEXT)
        time.sleep(0.03)  # for the pass that the last round's look-ahead began
        started = time.monotonic()
        client.propose({tag: [] for tag in range(rows)}, k)
        times.append(time.monotonic() - started)
        for tag in range(rows):
            client.release(tag)
    return statistics.median(times[2:])
