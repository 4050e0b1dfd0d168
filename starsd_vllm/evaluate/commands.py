"""The lines that `starsd eval` prints for the set-up that it advises."""

from __future__ import annotations

import json
import shlex
from typing import Any

from starsd_vllm.client.options import unshared_name
from starsd_vllm.engine import versions
from starsd_vllm.engine.draft_length import within_graphs
from starsd_vllm.evaluate.options import EvalOptions
from starsd_vllm.evaluate.verdict import (
    DRAFT_MODEL,
    HEAD,
    MEMORY,
    MIX,
    MODEL,
    PLAIN,
    SERVED,
    SUFFIX,
    WITH_DRAFT_MODEL,
    WITH_HEAD,
)
from starsd_vllm.models.options import OWN_GPU_SHARE

Json = dict[str, Any]

ENDPOINT = "tcp://127.0.0.1:7400"
_WITH_SCOPE = MEMORY, MIX, WITH_HEAD[1], WITH_DRAFT_MODEL[1]


def lines_to_run(options: EvalOptions, results: Json) -> list[str]:
    setup = results["advised"]
    best = results["best"][setup]
    if setup == PLAIN:
        return []
    if setup == HEAD:
        return [f'# Give your head "num_speculative_tokens": {best["k"]}.']

    scope = (options.scope or unshared_name()) if setup in _WITH_SCOPE else None
    lines = _service_lines(options, setup, best)
    if setup in WITH_HEAD:
        lines += [
            '# Keep your head\'s settings, and put "starsd+" before its own method.',
            "# That k is for a fixed length. `starsd check` prints one for adaptive verification.",
        ]
    lines.append(_engine_line(options, setup, best, scope))
    if best["adaptive"]:
        lines.append(
            "# If vLLM refuses adaptive verification, ask again with --no-adaptive-verification."
        )
    if setup == DRAFT_MODEL:
        beside = WITH_DRAFT_MODEL[0]
        speeds = results["tokens_per_second_per_gpu"]
        lines += [
            "# Or with our drafter beside it, which needs no service. At a fixed k, expect "
            f"{speeds[beside] / speeds[setup]:.2f} times as much.",
            _engine_line(options, beside, results["best"][beside], scope=None),
        ]
    elif setup != SUFFIX:
        lines.append(f"# The engines' live gain should then be about {_live_gain(results):+.0%}.")
    if scope:
        lines.append("# Users of one scope can learn of each other's answers by timing.")
    return lines


def _service_lines(options: EvalOptions, setup: str, best: Json) -> list[str]:
    state = ["--state-dir", options.state_dir] if options.state_dir and setup != MODEL else []
    if setup not in SERVED:
        serve = ["starsd", "serve", "--memory-only", *state]
        return [shlex.join(serve)] if setup in _WITH_SCOPE else []
    serve = ["starsd", "serve", str(options.draft), *options.for_another_model().vllm_flags()]
    serve += ["--gpu-memory-utilization", str(OWN_GPU_SHARE), *state]
    where = "# Give the service a GPU of its own."
    if best["replicas"] > 1:
        where = (
            f"# Run {best['replicas']} replicas, each on a GPU of its own, and give the engines "
            "all of their endpoints."
        )
    return [where, shlex.join(serve)]


def _engine_line(options: EvalOptions, setup: str, best: Json, scope: str | None) -> str:
    words = ["vllm", "serve", str(options.target), *options.vllm_flags()]
    if options.tensor_parallel_size > 1:
        words += ["--tensor-parallel-size", str(options.tensor_parallel_size)]
    if options.chat_template:
        words += ["--chat-template", options.chat_template]
    return shlex.join([*words, "--speculative-config", _config(options, setup, best, scope)])


def _config(options: EvalOptions, setup: str, best: Json, scope: str | None) -> str:
    k = best["k"]
    more: Json = {"enable_adaptive_verification": True}
    if not best["adaptive"]:
        more = within_graphs(k, best.get("head_tokens"))
    if setup in (DRAFT_MODEL, *WITH_DRAFT_MODEL):
        more = {"model": options.draft, **more}
    if setup in (SUFFIX, DRAFT_MODEL):
        return json.dumps({"method": setup, "num_speculative_tokens": k, **more})
    if "head_tokens" in best:
        method = "mtp" if setup in WITH_HEAD else DRAFT_MODEL
        ours = {"head_tokens": best["head_tokens"], "endpoint": scope and ENDPOINT, "scope": scope}
        return versions.selection_beside(method, k, ours, **more)
    if scope:
        more["speculator_options"] = {"scope": scope}
    _, config = versions.selection(versions.NEWEST_TESTED, ENDPOINT, k, **more)
    return config


def _live_gain(results: Json) -> float:
    """It compares decoding with that of an engine alone, which is about like `suffix`."""
    setup = results["setup"]
    if setup == MEMORY:  # It compares whole drafts of one length.
        best_k = results["best"][setup]["k"]
        rates = results["by_k"][str(max(k for k in map(int, results["by_k"]) if k <= best_k))]
        return float(rates[MEMORY] / rates[SUFFIX] - 1)
    alone = HEAD if setup in WITH_HEAD else DRAFT_MODEL if setup in WITH_DRAFT_MODEL else SUFFIX
    speeds = results["tokens_per_second"]
    return float(speeds[setup] / speeds[alone] - 1)
