"""The verdict of `starsd eval`, for a bench's load and with its service's draft model."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

from starsd_vllm.evaluate import costs
from starsd_vllm.evaluate.bench.calibration import PATIENT
from starsd_vllm.evaluate.bench.fleet import Bench
from starsd_vllm.evaluate.bench.options import BenchOptions
from starsd_vllm.evaluate.contenders import in_this_process
from starsd_vllm.evaluate.evaluation import evaluate
from starsd_vllm.evaluate.logs.reader import Logs
from starsd_vllm.evaluate.options import EvalOptions
from starsd_vllm.evaluate.replay import Proposer
from starsd_vllm.evaluate.results import Json, of_model, skipped_first
from starsd_vllm.evaluate.spool import Progress
from starsd_vllm.evaluate.verdict import MIX, MODEL

# The most that a draft model replays, prompts included. On a CPU, these take it minutes.
MAX_MODEL_TOKENS = 100_000


def verdict_of(
    bench: Bench,
    options: BenchOptions,
    logs: Logs,
    calibration: Mapping[str, Any] | None,
    new_bar: Callable[[str], Progress],
) -> Json | None:
    """`calibration` is a draft model's. A part of the log could mislead, so it is all or none."""
    traffic, given = logs.main, dict[str, Any]()
    if calibration:
        if traffic.num_answer_tokens + traffic.num_new_prompt_tokens > MAX_MODEL_TOKENS:
            return None
        row_ms = calibration["row_ms"]
        given = {"pass_ms": calibration["pass_ms"] - row_ms, "row_ms": row_ms}
    as_in_eval = EvalOptions(
        engines=max(options.engines),
        num_speculative_tokens=bench.k,
        link_ms=statistics.mean(options.link_ms),
        **given,
    )

    @contextlib.contextmanager
    def served() -> Iterator[Proposer]:
        mixing: Json = {"ngram": True, "share_prefixes": True}
        with bench.connect(**PATIENT | mixing) as client:
            yield cast(Proposer, client)

    contenders = in_this_process(as_in_eval, bench.vocabulary)
    if calibration:
        contenders[MIX if bench.scope else MODEL] = served
    times = map(statistics.mean, (options.verify_ms, options.verify_ms_per_token))
    loads = costs.loads(next(times), next(times), round(statistics.mean(options.concurrency)))
    return of_model(
        evaluate(as_in_eval, traffic, contenders, loads, (), new_bar), skipped_first(logs)
    )
