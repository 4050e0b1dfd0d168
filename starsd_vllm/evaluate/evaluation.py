"""All the replays of one `starsd eval`, and their results as JSON."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from starsd_vllm.evaluate.contenders import MEMORY, SUFFIX, Contenders, Run
from starsd_vllm.evaluate.head import Prospects
from starsd_vllm.evaluate.logs import Logs
from starsd_vllm.evaluate.options import EvalOptions
from starsd_vllm.evaluate.replay import AT_ONCE
from starsd_vllm.evaluate.rival import replaying_suffix
from starsd_vllm.evaluate.spool import Progress
from starsd_vllm.evaluate.verdict import judge
from starsd_vllm.sources.memory.store import Contents

FORMAT_VERSION = 1
# For the report's plots, beside the values that were asked for.
FLEET_SIZES, DRAFT_LENGTHS = (1, 4, 16, 64), (2, 4, 8)


def evaluate(
    options: EvalOptions,
    logs: Logs,
    contenders: Contenders,
    head_rates: tuple[float, ...] | None,
    keep: Callable[[Contents], None] | None,
    new_bar: Callable[[str], Progress],
) -> dict[str, Any]:
    """Nothing in the result quotes the logs."""
    k, size, names = options.num_speculative_tokens, options.engines, contenders.names
    lengths = sorted({k, *DRAFT_LENGTHS}) if options.report else [k]
    sizes = sorted({size, *FLEET_SIZES}) if options.report else [size]

    def run_of(name: str, k: int = k, size: int = size) -> Run:
        return Run(name, k, size if name == SUFFIX else 1)

    beside = Run(MEMORY, len(head_rates)) if head_rates else None
    prospects = {beside: Prospects(beside.k)} if beside else {}
    runs = [run_of(name, length) for length in lengths for name in names]
    runs = list(dict.fromkeys([*runs, *(run_of(SUFFIX, size=n) for n in sizes), *prospects]))
    found, rivals = {}, [run for run in runs if run.contender == SUFFIX]
    ours = [run for run in runs if run.contender != SUFFIX]
    *bars, rivals_bar = map(new_bar, [*(f"{run.contender}, k={run.k}" for run in ours), SUFFIX])
    fleets = [(run.k, run.num_engines, options.concurrency or AT_ONCE) for run in rivals]
    with replaying_suffix(logs, fleets) as next_figures:
        for run, bar in zip(ours, bars, strict=True):
            keeps = keep if run == run_of(MEMORY) else None
            found[run] = contenders.run(run, logs, bar, prospects.get(run), keeps)
        for number, run in enumerate(rivals):
            rivals_bar(number / len(rivals))
            found[run] = next_figures()

    def rates(**changes: int) -> dict[str, float]:
        return {name: found[run_of(name, **changes)].tokens_per_step for name in names}

    head = gain = None
    if head_rates and beside:
        gain = prospects[beside].gain_beside(head_rates)
        head = {"k": beside.k, "tokens_per_step": 1 + sum(head_rates), "estimated_gain": gain}
    verdict = judge(rates(), size, gain, logs.num_answer_tokens)
    return {
        "version": FORMAT_VERSION,
        "num_turns": logs.num_turns,
        "num_answer_tokens": logs.num_answer_tokens,
        "num_skipped": logs.skipped.total(),
        "skipped": dict(logs.skipped),
        "prompt_ratio": logs.num_new_prompt_tokens / logs.num_answer_tokens,
        "engines": size,
        "k": k,
        "tokens_per_step": rates(),
        "head": head,
        "setup": verdict.setup,
        "verdict": verdict.text,
        "by_engines": {str(n): rates(size=n) for n in sizes},
        "by_k": {str(length): rates(k=length) for length in lengths},
        "by_tokens_seen": {name: found[run_of(name)].by_tokens_seen for name in names},
    }
