"""The verdict of `starsd eval`, for a bench's load and with its service's draft model."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Mapping
from typing import Any

from starsd_vllm.evaluate.bench.calibration import PATIENT
from starsd_vllm.evaluate.bench.fleet import Bench
from starsd_vllm.evaluate.bench.options import BenchOptions
from starsd_vllm.evaluate.contenders import model_starts, without_model
from starsd_vllm.evaluate.costs import Costs
from starsd_vllm.evaluate.evaluation import NewBar, evaluate
from starsd_vllm.evaluate.logs.reader import Logs
from starsd_vllm.evaluate.options import EvalOptions
from starsd_vllm.evaluate.results import Json, of_model, skipped_first
from starsd_vllm.evaluate.verdict import MIN_GAIN, MIX, MODEL, NOTHING, SERVED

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
