"""The options of `starsd eval`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from starsd_vllm.client.options import scope_option
from starsd_vllm.evaluate.hardware.gpus import GPUS
from starsd_vllm.evaluate.routing import PREFIX, ROUND_ROBIN
from starsd_vllm.hub import HubOptions
from starsd_vllm.options import boolean, choice, number, option, several, text

DEFAULT_ENGINES = 8
# The requests in flight on each engine, by the name of the load.
LIGHT = "light"
MEDIUM = "medium"
HEAVY = "heavy"
GIVEN = "given"
BATCH_SIZES = {LIGHT: 16, MEDIUM: 64, HEAVY: 256}
# Without --gpu, a target's step takes this fixed time, and this for each token.
STEP_MS = 25.0
TOKEN_MS = 0.06
# Without --gpu, a draft model runs on this one.
DEFAULT_GPU = "h100"
# If only one of a draft model's two times is stated, this is the other.
PASS_MS = 2.0
ROW_MS = 0.004
# For each token that an engine's own head drafts. EAGLE-3 takes 2.14 ms for three on an H100.
HEAD_MS = 0.7
# With fewer tokens of answers, a log or a scope says little of what a memory would gain.
ENOUGH_TOKENS = 10_000

_MS = number(0, 60_000)


def chat_template_option() -> Any:
    return option(
        None, text, "A Jinja file, as for `vllm serve`.", shown_default="the target's own"
    )


def gpu_option() -> Any:
    return option(
        None,
        choice(*GPUS),
        f"Derive the costs from each model's config.json, for this GPU: {', '.join(GPUS)}.",
    )


def tensor_parallel_option() -> Any:
    return option(1, number(1, 64, whole=True), "The GPUs of each engine.")


def gpu_price_option() -> Any:
    return option(
        None, number(0, 1e9), "What a GPU costs for an hour, to price a million tokens of answers."
    )


@dataclass(frozen=True)
class EvalOptions(HubOptions):
    target: str | None = option(
        None, text, "The target model. Its weights are not needed. Required."
    )
    chat_template: str | None = chat_template_option()
    draft: str | None = option(None, text, "A draft model to compare too. It needs torch.")
    served_model_name: str | None = option(
        None,
        text,
        "Read only the records whose `model` is this, or one of several names with commas between.",
        shown_default="each apart",
    )
    engines: int | None = option(
        None,
        number(1, 256, whole=True),
        "The engines that shared this traffic.",
        shown_default=f"{DEFAULT_ENGINES}, and 1 beside it",
    )
    routing: str | None = option(
        None,
        choice(ROUND_ROBIN, PREFIX),
        "How conversations are spread over them: `round-robin` or `prefix`.",
        shown_default="both",
    )
    gpu: str | None = gpu_option()
    tensor_parallel_size: int = tensor_parallel_option()
    gpu_price: float | None = gpu_price_option()
    step_ms: float | None = option(
        None,
        number(0.1, 60_000),
        "The fixed time of a step, with the reading of the KV cache.",
        shown_default=f"from `--gpu`, or {STEP_MS:g}",
    )
    token_ms: float | None = option(
        None,
        _MS,
        "What each token of a draft or a prompt adds to a step.",
        shown_default=f"from `--gpu`, or {TOKEN_MS:g} for every {STEP_MS:g} of `--step-ms`",
    )
    batch_size: tuple[int, ...] | None = option(
        None,
        several(number(1, 4096, whole=True)),
        "The requests in flight on each engine. Of several, the verdict is for the first.",
        shown_default="16,64,256, with the verdict for 64",
    )
    engine_metrics: str | None = option(
        None,
        text,
        "In place of `--step-ms` and `--batch-size`: an engine's /metrics, as a URL or a file.",
    )
    adaptive_verification: bool = option(
        True, boolean, "Whether your engines could use vLLM's adaptive verification."
    )
    link_ms: float = option(0, _MS, "What the network adds to a round trip to the draft model.")
    pass_ms: float | None = option(
        None,
        _MS,
        "The fixed time of the draft model's pass. With this or `--row-ms`, contexts cost nothing.",
        shown_default=f"from `--gpu` or an H100, or {PASS_MS:g} beside `--row-ms`",
    )
    row_ms: float | None = option(
        None,
        _MS,
        "What each token adds to that.",
        shown_default=f"likewise, or {ROW_MS:g} beside `--pass-ms`",
    )
    num_speculative_tokens: int = option(
        4, number(1, 32, whole=True), "The k of the tokens per step. Speeds are at the best k."
    )
    concurrency: int | None = option(
        None,
        number(1, 1024, whole=True),
        "The conversations that the replay has in flight.",
        shown_default="16, or on a long log 128",
    )
    max_turns: int | None = option(
        None,
        number(1, 10**12, whole=True),
        "Stop reading after the record that brings this many answers.",
        shown_default="all",
    )
    head_acceptance: tuple[float, ...] | None = option(
        None,
        several(number(0, 1)),
        "Your head's acceptance rate at each position, as vLLM logs them: `0.8,0.6,0.45`.",
    )
    head_metrics: str | None = option(
        None, text, "In place of those: the URL of an engine's /metrics, or a file that has them."
    )
    head_ms: float = option(HEAD_MS, _MS, "Your head's time for each token that it drafts.")
    json: str | None = option(None, text, "Write the figures to this file. `-` is standard output.")
    report: str | None = option(None, text, "Write the verdict and its plots to this HTML file.")
    state_dir: str | None = option(
        None,
        text,
        "Add the most used model's answers to this folder, for `starsd serve --state-dir`.",
    )
    scope: str | None = scope_option(
        "The scope of those answers, and of the lines to run. `--state-dir` needs it.",
        shown_default="a new name",
    )
    scope_all_requests: bool = option(
        False,
        boolean,
        "Add the answers even of a logger that leaves out `cache_salt` and `vllm_xargs`, since no "
        "request had those.",
    )
    tenant: str | None = option(None, text, "Their tenant, if the service has `--keys`.")
