"""Measures what `starsd plan` needs to know of a service and a workload.

The verdict of `starsd eval`, for a bench's load and with its service's draft model.

A bench's results as a table and as a plot.
"""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

from starsd_vllm.client.draft_client import DraftClient
from starsd_vllm.cost import Cost
from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.bench.fleet import Bench, ReplayEngine, RunTotals, in_the_engine
from starsd_vllm.evaluate.contenders import model_starts, without_model
from starsd_vllm.evaluate.conversation import Progress, Trace
from starsd_vllm.evaluate.costs import Costs
from starsd_vllm.evaluate.engine_model import EngineModel
from starsd_vllm.evaluate.evaluation import NewBar, evaluate
from starsd_vllm.evaluate.logs.reader import Logs
from starsd_vllm.evaluate.options import BenchOptions, EvalOptions
from starsd_vllm.evaluate.results import Json, of_model, skipped_first
from starsd_vllm.evaluate.verdict import MIN_GAIN, MIX, MODEL, NOTHING, SERVED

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


# The most that a draft model replays, prompts included. On a CPU, these take it minutes.
MAX_MODEL_TOKENS = 100_000


def measured_objection(runs: list[Json]) -> str:
    """A draft model that gained nothing in a real run is not advised, whatever was simulated."""
    gain = max(run["starsd"]["tokens_per_s"] / run["ngram"]["tokens_per_s"] for run in runs)
    if gain >= MIN_GAIN:
        return ""
    return f"Do not deploy: the bench ran at best {gain:.2f} times as fast as with n-gram drafts."


def held_to(runs: list[Json], found: Json) -> Json:
    objection = measured_objection(runs) if found["setup"] in SERVED else ""
    if not objection:
        return found
    return found | {"verdict": objection, "setup": NOTHING, "advised": found["gain"]["over"]}


def verdict_of(
    bench: Bench,
    options: BenchOptions,
    logs: Logs,
    calibration: Mapping[str, Any] | None,
    new_bar: NewBar,
) -> Json | None:
    """`calibration` is a draft model's. A part of the log could mislead, so it is all or none."""
    traffic = logs.main
    contenders = without_model(bench.vocabulary)
    if calibration:
        if traffic.num_answer_tokens + traffic.num_new_prompt_tokens > MAX_MODEL_TOKENS:
            return None
        connect = functools.partial(bench.connect, **PATIENT, share_prefixes=True)
        scopes = {MIX if bench.scope else MODEL: bench.scope}
        connect_local = None if bench.welcome().translates else connect
        contenders.starts.update(model_starts(connect, scopes, connect_local))
    costs = Costs(
        num_gpus=options.tensor_parallel_size,
        step_ms=statistics.mean(options.verify_ms),
        token_ms=statistics.mean(options.verify_ms_per_token),
        pass_ms=calibration["pass_ms"] - calibration["row_ms"] if calibration else None,
        row_ms=calibration["row_ms"] if calibration else None,
    )
    as_in_eval = EvalOptions(
        engines=max(options.engines),
        batch_size=(round(statistics.mean(options.concurrency)),),
        num_speculative_tokens=bench.k,
        link_ms=statistics.mean(options.link_ms),
    )
    found = evaluate(as_in_eval, traffic, contenders, costs, new_bar=new_bar)
    return of_model(found, skipped_first(logs))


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
