"""What `starsd bench` finds besides its fleets' runs, and how it shows those runs.

`calibrate` measures the service's acceptance and the time of its passes, which `starsd plan` needs.
`judge` runs `starsd eval`'s code at the bench's load, with the service's draft model. `rows` and
`plot` show the runs as a table and as a figure.
"""

from __future__ import annotations

import functools
import itertools
import math
import statistics
import time
from collections.abc import Mapping
from typing import Any

from starsd_vllm.client.draft_client import DraftClient
from starsd_vllm.cost import Cost
from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.bench.fleet import (
    NGRAM_MODE,
    PLAIN_MODE,
    SERVICE_MODE,
    Bench,
    ReplayEngine,
    local_requests,
)
from starsd_vllm.evaluate.contenders import model_starts, without_model
from starsd_vllm.evaluate.conversation import Progress, Trace
from starsd_vllm.evaluate.costs import Costs
from starsd_vllm.evaluate.engine_model import EngineModel
from starsd_vllm.evaluate.evaluation import NewBar, evaluate
from starsd_vllm.evaluate.logs.reader import Logs
from starsd_vllm.evaluate.options import BenchOptions, EvalOptions
from starsd_vllm.evaluate.results import Json, of_model, skip_warnings
from starsd_vllm.evaluate.verdict import MIN_GAIN, MIX, MODEL, NOTHING, SERVED, percent

# With these options, a client gives the draft model's own drafts, whole, however long they take.
PATIENT: dict[str, Any] = {
    "ngram": False,
    "min_confidence": 0,
    "timeout_ms": 60_000,
    "name": "bench-calibration",
}
# Acceptance is measured on up to this many answers, and on this many tokens of each.
MAX_TRACES = 24
MAX_TOKENS = 128
# A service on a CPU reads about a thousand tokens a second, so only each prompt's end is given.
MAX_PROMPT_TOKENS = 512
# Passes are timed for one request and for MANY_ROWS of them, with histories of CONTEXT tokens.
MANY_ROWS = 24
CONTEXT = 128
# The longest log, prompts included, that a draft model replays. On a CPU, that takes it minutes.
MAX_MODEL_TOKENS = 100_000

# The modes as people read them, in the order of the table's rows.
MODE_LABELS = {PLAIN_MODE: "plain decoding", NGRAM_MODE: "n-gram alone", SERVICE_MODE: "starsd"}


def calibrate(bench: Bench, progress: Progress = lambda part: None) -> Json:
    """Measures the tokens per step on a few short answers, and the time of the service's passes."""
    stride = math.ceil(len(bench.traces) / MAX_TRACES)
    sample = [
        Trace(prompt[-MAX_PROMPT_TOKENS:], output[:MAX_TOKENS])
        for prompt, output in bench.traces[::stride]
    ]
    with bench.connect(**PATIENT) as client:
        model_rate = _tokens_per_step(client, sample, bench.k, is_local=False, progress=progress)
    with bench.connect(ngram=True) as client:
        ngram_rate = _tokens_per_step(client, sample, bench.k, is_local=True)
    num_prompt_tokens = sum(len(trace.prompt) for trace in bench.traces)
    num_output_tokens = sum(len(trace.output) for trace in bench.traces)
    return {
        "num_turns": len(sample),
        "tokens_per_step": model_rate,
        "ngram_tokens_per_step": ngram_rate,
        "prompt_ratio": num_prompt_tokens / num_output_tokens,
        **_time_passes(bench),
    }


def _tokens_per_step(
    client: DraftClient,
    traces: list[Trace],
    k: int,
    *,
    is_local: bool,
    progress: Progress = lambda part: None,
) -> float:
    """Replays each trace once, with a target that takes no time."""
    options = local_requests() if is_local else None
    instant = EngineModel(Cost(fixed_s=0, token_s=0), batch_size=12)
    engine = ReplayEngine(instant, iter(traces), client, k, options)
    num_tokens = sum(len(trace.output) for trace in traces)
    while engine.step():
        progress(engine.totals.tokens / num_tokens)
    return max(1, engine.totals.decoded_tokens / max(engine.totals.drafts, 1))


def _time_passes(bench: Bench) -> dict[str, float]:
    """Times a pass from the engine's side, as the difference between a long and a short draft.

    Each further token of a draft takes the service one more pass, and no more round trips.
    """
    with bench.connect(**PATIENT) as client:
        one_short_s = _draft_seconds(client, bench.traces[:1], num_rows=1, k=1)
        one_long_s = _draft_seconds(client, bench.traces[:1], num_rows=1, k=9)
        many_short_s = _draft_seconds(client, bench.traces[:4], num_rows=MANY_ROWS, k=1)
        many_long_s = _draft_seconds(client, bench.traces[:4], num_rows=MANY_ROWS, k=3)
    # Noise can make these differences negative, so each time is held to at least a microsecond.
    pass_s = max((one_long_s - one_short_s) / 8, 1e-6)
    many_pass_s = (many_long_s - many_short_s) / 2
    row_s = max((many_pass_s - pass_s) / (MANY_ROWS - 1), 1e-6)
    return {
        "pass_ms": 1000 * pass_s,
        "row_ms": 1000 * min(row_s, pass_s),
        "round_trip_ms": 1000 * max(one_short_s - pass_s, 0),
    }


def _draft_seconds(client: DraftClient, traces: list[Trace], num_rows: int, k: int) -> float:
    """The median wait for drafts at an idle service, for histories that it has read already."""
    # A short trace is repeated, to make it long enough.
    texts = [(prompt + output)[:CONTEXT] * CONTEXT for prompt, output in traces]
    times: list[float] = []
    for _ in range(7):
        for tag, text in zip(range(num_rows), itertools.cycle(texts), strict=False):
            client.open(tag, text[: CONTEXT + 1], num_cached_tokens=CONTEXT)
        time.sleep(0.03)  # Let the pass end that the last round's look-ahead began.
        started = time.monotonic()
        client.propose({tag: [] for tag in range(num_rows)}, k)
        times.append(time.monotonic() - started)
        for tag in range(num_rows):
            client.release(tag)
    return statistics.median(times[2:])  # The first two rounds only warm up.


def judge(
    bench: Bench,
    options: BenchOptions,
    logs: Logs,
    calibration: Mapping[str, Any] | None,
    new_bar: NewBar,
) -> Json | None:
    """The results of `starsd eval` for the bench's largest fleet, at its engines' mean load.

    `calibration` is None if the service has no draft model. If the log is too long for the model to
    replay, there are no results, since a part of the log could mislead.
    """
    traffic = logs.main
    contenders = without_model(bench.vocabulary)
    pass_ms = None
    row_ms = None
    if calibration:
        if traffic.num_answer_tokens + traffic.num_new_prompt_tokens > MAX_MODEL_TOKENS:
            return None
        connect = functools.partial(bench.connect, **PATIENT, share_prefixes=True)
        scopes = {MIX if bench.scope else MODEL: bench.scope}
        connect_local = None if bench.welcome().translates else connect
        contenders.starts.update(model_starts(connect, scopes, connect_local))
        # The calibration's pass includes one row, and the fixed time in `Costs` does not.
        row_ms = calibration["row_ms"]
        pass_ms = calibration["pass_ms"] - row_ms
    costs = Costs(
        num_gpus=options.tensor_parallel_size,
        step_ms=statistics.mean(options.verify_ms),
        token_ms=statistics.mean(options.verify_ms_per_token),
        pass_ms=pass_ms,
        row_ms=row_ms,
    )
    as_in_eval = EvalOptions(
        engines=max(options.engines),
        batch_size=(round(statistics.mean(options.concurrency)),),
        num_speculative_tokens=bench.k,
        link_ms=statistics.mean(options.link_ms),
    )
    evaluation = evaluate(as_in_eval, traffic, contenders, costs, new_bar=new_bar)
    return of_model(evaluation, skip_warnings(logs))


def measured_objection(runs: list[Json]) -> str:
    """A verdict against a shared draft model if it gained too little in every real run, or ""."""
    gain = max(run[SERVICE_MODE]["tokens_per_s"] / run[NGRAM_MODE]["tokens_per_s"] for run in runs)
    if gain >= MIN_GAIN:
        return ""
    return (
        "Do not deploy starsd: in the bench's own runs, the service's best gain over n-gram drafts "
        f"alone was {percent(gain)}."
    )


def held_to(runs: list[Json], judged: Json) -> Json:
    """The results of `judge`, less any advice for a shared draft model that the runs contradict."""
    objection = measured_objection(runs) if judged["setup"] in SERVED else ""
    if not objection:
        return judged
    return judged | {"verdict": objection, "setup": NOTHING, "advised": judged["gain"]["over"]}


ROWS_LEGEND = (
    "Tokens a second are the whole fleet's. The wait is the time that a step spends on getting its "
    'drafts, and "at hand" is the share of steps whose drafts had all arrived already. The gap is '
    "the time between a request's outputs."
)


def rows(runs: list[Json]) -> list[list[str]]:
    """A table with a row for each fleet in each mode. The first row has the columns' titles."""
    titles = ["engines", "drafts", "tokens\na second", "over\nplain", "tokens\nper step"]
    titles += ["wait\nms", "at\nhand", "p99 gap\nms"]
    table = [titles]
    for run in runs:
        for mode, label in MODE_LABELS.items():
            figures = run[mode]
            row = [
                str(run["engines"]),
                label,
                f"{figures['tokens_per_s']:.1f}",
                f"{figures['tokens_per_s'] / run[PLAIN_MODE]['tokens_per_s']:.2f}x",
                f"{figures['tokens_per_step']:.2f}",
                f"{figures['wait_ms']:.1f}",
                f"{figures['hit_rate']:.0%}" if mode == SERVICE_MODE else "",
                f"{figures['p99_token_gap_ms']:.0f}",
            ]
            table.append(row)
    return table


def plot(path: str, runs: list[Json]) -> None:
    """Plots each mode's tokens a second by fleet size, for the whole fleet and for each engine."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle("Replayed targets on one service")
    whole_fleet, each_engine = figure.subplots(1, 2)
    sizes = [run["engines"] for run in runs]
    for mode, label in reversed(MODE_LABELS.items()):
        rates = [run[mode]["tokens_per_s"] for run in runs]
        whole_fleet.plot(sizes, rates, "o-", label=label)
        each_engine.plot(
            sizes, [rate / size for rate, size in zip(rates, sizes, strict=True)], "o-"
        )
    each_engine.set_xscale("log", base=2)
    each_engine.set_xticks(sizes, [str(size) for size in sizes])
    for axes, whose in ((whole_fleet, "whole fleet"), (each_engine, "each engine")):
        axes.set(xlabel="engines", ylabel=f"tokens/s, {whose}", ylim=(0, None))
        axes.grid(alpha=0.3)
    whole_fleet.legend()
    try:
        figure.savefig(path, dpi=90)
    except (OSError, ValueError) as error:
        raise StarSDError(f"cannot write {path}: {error}") from None
