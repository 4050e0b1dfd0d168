"""The options of `starsd eval`.

The options of `starsd bench`.

The options of `starsd plan`. Those without a default come from a bench, or must be given.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from starsd_vllm.client.options import scope_option
from starsd_vllm.evaluate.hardware.gpus import GPUS
from starsd_vllm.evaluate.routing import PREFIX, ROUND_ROBIN
from starsd_vllm.hub import HubOptions
from starsd_vllm.options import boolean, choice, number, option, several, size, text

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


_EACH = " With several values, the engines take them in turn."


@dataclass(frozen=True)
class BenchOptions(HubOptions):
    target: str = option(
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        text,
        "The target model, for its tokenizer and chat template only.",
        shown_default="SmolLM2-360M-Instruct",
    )
    requests: str | None = option(
        None,
        text,
        "A log of requests with their answers, as for `starsd eval`.",
        shown_default="built in",
    )
    traces: str | None = option(
        None, text, "JSON lines with `prompt_token_ids` and `output_token_ids`."
    )
    chat_template: str | None = chat_template_option()
    engines: tuple[int, ...] = option(
        (1, 4),
        several(number(1, 256, whole=True)),
        "The fleet sizes to run.",
        shown_default="1,4",
    )
    num_speculative_tokens: int = option(4, number(1, 32, whole=True), "The draft length, k.")
    concurrency: tuple[int, ...] = option(
        (1,),
        several(number(1, 4096, whole=True)),
        "Requests in each engine." + _EACH,
        shown_default="1",
    )
    verify_ms: tuple[float, ...] = option(
        (50.0,),
        several(number(0.1, 60_000)),
        "The fixed time of a step." + _EACH,
        shown_default="50",
    )
    verify_ms_per_token: tuple[float, ...] = option(
        (0.0,),
        several(number(0, 10_000)),
        "The time for each verified token." + _EACH,
        shown_default="0",
    )
    tensor_parallel_size: int = tensor_parallel_option()
    link_ms: tuple[float, ...] = option(
        (0.0,),
        several(number(0, 10_000)),
        "Delay added to a round trip." + _EACH,
        shown_default="0",
    )
    scope: str | None = scope_option(
        "Any name says that your engines have a scope. The bench uses a new one, and erases it.",
        shown_default="one only if the service has no draft model",
    )
    duration_s: float = option(10, number(0.1, 86400), "How long each run is measured.")
    status_url: str | None = option(
        None, text, "The service's /status, to report its idle time, queueing and passes too."
    )
    json: str | None = option(None, text, "Write the results to this file. `-` is standard output.")
    plot: str | None = option(None, text, "Draw throughput by fleet size to this PNG or SVG file.")


_PLAN_MS = number(0, 600_000)
_POSITIVE_MS = number(0.001, 600_000)


@dataclass(frozen=True)
class PlanOptions:
    engines: tuple[int, ...] = option(
        (1, 2, 4, 8, 16, 32, 64),
        several(number(1, 100_000, whole=True)),
        "The fleet sizes to predict.",
        shown_default="1,2,4,8,16,32,64",
    )
    gpu: str | None = gpu_option()
    tensor_parallel_size: int = tensor_parallel_option()
    gpu_price: float | None = gpu_price_option()
    context_tokens: int = option(
        1024, number(1, 10**7, whole=True), "For `--gpu`: the mean length of a request's history."
    )
    verify_ms: float | None = option(
        None, _POSITIVE_MS, "The fixed time of a target's step.", shown_default="from `--gpu`"
    )
    verify_ms_per_token: float | None = option(
        None, _PLAN_MS, "The time for each verified token.", shown_default="from `--gpu`, or 0"
    )
    prompt_ms_per_token: float | None = option(
        None,
        _PLAN_MS,
        "The target's time for each token of a prompt.",
        shown_default="as for a verified token, or from `--gpu`",
    )
    pass_ms: float | None = option(
        None, _POSITIVE_MS, "The draft model's pass at one row.", shown_default="from `--gpu`"
    )
    row_ms: float | None = option(
        None, _POSITIVE_MS, "What each further row adds.", shown_default="a sixteenth of a pass"
    )
    max_num_seqs: int = option(1024, number(1, 4096, whole=True), "As the service has it.")
    acceptance: float | None = option(
        None, number(0, 1), "The chance that a draft token is accepted, if those before it were."
    )
    ngram_tokens_per_step: float = option(1.2, number(1, 33), "What n-gram matching gives alone.")
    num_speculative_tokens: int = option(
        4,
        number(1, 32, whole=True),
        "The k of the shared draft model. Each rival runs at its best.",
    )
    concurrency: int = option(1, number(1, 4096, whole=True), "Requests in each engine.")
    prompt_ratio: float = option(1, number(0, 10_000), "Uncached prompt tokens per output token.")
    link_ms: float = option(0, _PLAN_MS, "The round trip to the service.")
    state_bytes: int = option(
        0,
        number(0, 1 << 24, whole=True),
        "For an EAGLE head: the bytes of one token's hidden states.",
    )
    link_gbps: float = option(10, number(0.001, 10_000), "A replica's link, for those states.")
    sync_ms: float = option(
        0, _PLAN_MS, "What an engine loses in each step if it blocks. On a GPU, our guess is 1."
    )
    service_cost: float | None = option(
        None,
        number(0, 1000),
        "A replica's hardware, counted in engines.",
        shown_default="one of an engine's GPUs",
    )
    draft_model: str | None = option(None, text, "The draft model, for its config.json.")
    target: str | None = option(None, text, "The target model, for its config.json.")
    kv_cache_memory_bytes: int = option(
        16 << 30,
        size,
        "Without `--gpu`: what the target's weights leave free in an engine.",
        shown_default="16G",
    )
