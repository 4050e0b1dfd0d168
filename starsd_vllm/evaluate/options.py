"""The options of `starsd eval`, `bench` and `plan`, and the costs that they assume by default.

Each option's help text is its entry in `--help` and in docs/reference.md. Every `starsd` command
imports this module, so it must import nothing heavy, such as NumPy.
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
# These are the names of the loads in the JSON files. A GIVEN load is one that the user has stated.
LIGHT = "light"
MEDIUM = "medium"
HEAVY = "heavy"
GIVEN = "given"
# The requests in flight on each engine, at each of the default loads.
BATCH_SIZES = {LIGHT: 16, MEDIUM: 64, HEAVY: 256}
# Without --gpu, a target's step takes STEP_MS, plus TOKEN_MS for each of its tokens.
STEP_MS = 25.0
TOKEN_MS = 0.06
# Without --gpu, the draft model's costs are derived for this GPU.
DEFAULT_GPU = "h100"
# A draft model's pass takes a fixed time, plus a time for each token. If the user states only one
# of the two, the other has its value from here.
PASS_MS = 2.0
ROW_MS = 0.004
# The time for each token that an engine's own head drafts. On an H100, EAGLE-3 takes 2.14 ms for 3.
HEAD_MS = 0.7
# A log or a scope with fewer tokens of answers says little of what sharing answers would gain.
ENOUGH_TOKENS = 10_000

_MS = number(0, 60_000)


def _chat_template_option() -> Any:
    return option(
        None,
        text,
        "A Jinja file with the chat template, if you give `vllm serve` one.",
        shown_default="the target's own template",
    )


def _gpu_option() -> Any:
    return option(
        None,
        choice(*GPUS),
        f"The engines' GPU: {', '.join(GPUS)}. With it, the time of a step and the size of the KV "
        "cache are derived from each model's config.json.",
    )


def _tensor_parallel_option() -> Any:
    return option(1, number(1, 64, whole=True), "How many GPUs each engine has.")


def _gpu_price_option() -> Any:
    return option(
        None,
        number(0, 1e9),
        "What one GPU costs for an hour, in any currency. With it, the verdict also gives the cost "
        "of a million output tokens.",
    )


@dataclass(frozen=True)
class EvalOptions(HubOptions):
    """The options of `starsd eval`."""

    target: str | None = option(
        None,
        text,
        "The model that wrote the answers, as you give it to `vllm serve`. It is required, but its "
        "weights are not loaded.",
    )
    chat_template: str | None = _chat_template_option()
    draft: str | None = option(
        None,
        text,
        "A draft model to try too, both shared and inside each engine. It really runs, so this is "
        "slow, and needs torch.",
    )
    served_model_name: str | None = option(
        None,
        text,
        "Read only the records whose `model` has this name. Put commas between several names.",
        shown_default="a verdict for each model in the log",
    )
    engines: int | None = option(
        None,
        number(1, 256, whole=True),
        "How many engines shared this traffic.",
        shown_default=f"a verdict for {DEFAULT_ENGINES}, with figures for one engine too",
    )
    routing: str | None = option(
        None,
        choice(ROUND_ROBIN, PREFIX),
        "How your router spreads conversations over the engines: in turn (`round-robin`), or by "
        "the start of their prompts (`prefix`).",
        shown_default="a verdict for `round-robin`, with figures for `prefix` too",
    )
    gpu: str | None = _gpu_option()
    tensor_parallel_size: int = _tensor_parallel_option()
    gpu_price: float | None = _gpu_price_option()
    step_ms: float | None = option(
        None,
        number(0.1, 60_000),
        "The fixed time of the target's step, which includes reading the KV cache.",
        shown_default=f"derived from `--gpu`, or else {STEP_MS:g}",
    )
    token_ms: float | None = option(
        None,
        _MS,
        "The time that each token of a draft or a prompt adds to a step.",
        shown_default=(
            f"derived from `--gpu`, or else {TOKEN_MS:g} for every {STEP_MS:g} ms of `--step-ms`"
        ),
    )
    batch_size: tuple[int, ...] | None = option(
        None,
        several(number(1, 4096, whole=True)),
        "How many requests each engine has in flight. If you give several numbers, the verdict is "
        "for the first.",
        shown_default="a verdict for 64, with figures for 16 and 256 too",
    )
    engine_metrics: str | None = option(
        None,
        text,
        "Take the time of a step and the batch size from a running engine. Give the URL of its "
        "/metrics, or a saved copy, in place of `--step-ms` and `--batch-size`.",
    )
    adaptive_verification: bool = option(
        True,
        boolean,
        "Assume that your engines can use vLLM's adaptive verification. It needs an H100 or later, "
        "full CUDA graphs, and no LoRA or pipeline parallelism.",
    )
    link_ms: float = option(
        0, _MS, "The time that the network adds to a round trip to a shared draft model."
    )
    pass_ms: float | None = option(
        None,
        _MS,
        "The fixed time of the draft model's forward pass. If you give this or `--row-ms`, long "
        "contexts add nothing to a pass.",
        shown_default=f"derived for `--gpu` or an H100, or {PASS_MS:g} if you give `--row-ms`",
    )
    row_ms: float | None = option(
        None,
        _MS,
        "The time that each token adds to the draft model's forward pass.",
        shown_default=f"derived for `--gpu` or an H100, or {ROW_MS:g} if you give `--pass-ms`",
    )
    num_speculative_tokens: int = option(
        4,
        number(1, 32, whole=True),
        "The draft length for which tokens per step are shown. The verdict does not depend on it, "
        "since each set-up runs at its best length.",
    )
    concurrency: int | None = option(
        None,
        number(1, 1024, whole=True),
        "How many of the log's conversations are replayed at once.",
        shown_default="16, or 128 for a long log",
    )
    max_turns: int | None = option(
        None,
        number(1, 10**12, whole=True),
        "Stop reading the logs after the record that brings the count of answers to this number.",
        shown_default="read them all",
    )
    head_acceptance: tuple[float, ...] | None = option(
        None,
        several(number(0, 1)),
        "If you run a head such as MTP or EAGLE-3, give its acceptance rate at each position, as "
        "vLLM logs them: `0.8,0.6,0.45`.",
    )
    head_metrics: str | None = option(
        None,
        text,
        "Take your head's acceptance rates from a running engine. Give the URL of its /metrics, or "
        "a saved copy, in place of `--head-acceptance`.",
    )
    head_ms: float = option(HEAD_MS, _MS, "The time that your head takes to draft each token.")
    json: str | None = option(
        None, text, "Write all figures to this JSON file, or with `-` to standard output."
    )
    report: str | None = option(
        None, text, "Write the verdict to this HTML file, with fuller tables and with plots."
    )
    state_dir: str | None = option(
        None,
        text,
        "Add the answers of the log's most used model to this folder, so that a service with the "
        "same `--state-dir` starts with them. This needs `--scope`.",
    )
    scope: str | None = scope_option(
        "The name under which engines share their answers. It goes into the printed commands, and "
        "into `--state-dir`.",
        shown_default="a new random name",
    )
    scope_all_requests: bool = option(
        False,
        boolean,
        "Add answers to `--state-dir` even if their logger leaves out `cache_salt` and "
        "`vllm_xargs`. Give this only if no request had those fields.",
    )
    tenant: str | None = option(
        None,
        text,
        "The tenant that owns the answers in `--state-dir`, if the service has `--keys`.",
    )


_IN_TURN = " If you give several values, the engines take them in turn."


@dataclass(frozen=True)
class BenchOptions(HubOptions):
    """The options of `starsd bench`."""

    target: str = option(
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        text,
        "The model that wrote the answers. Only its tokenizer and chat template are loaded.",
        shown_default="SmolLM2-360M-Instruct",
    )
    requests: str | None = option(
        None,
        text,
        "A log of requests with their answers, in any format that `starsd eval` reads.",
        shown_default="a few built-in chats",
    )
    traces: str | None = option(
        None,
        text,
        "A file of JSON lines with `prompt_token_ids` and `output_token_ids`, to replay in place "
        "of `--requests`.",
    )
    chat_template: str | None = _chat_template_option()
    engines: tuple[int, ...] = option(
        (1, 4),
        several(number(1, 256, whole=True)),
        "The numbers of engines to run, one fleet after another. The verdict is for the largest.",
        shown_default="1,4",
    )
    num_speculative_tokens: int = option(
        4, number(1, 32, whole=True), "The draft length that the engines use."
    )
    concurrency: tuple[int, ...] = option(
        (1,),
        several(number(1, 4096, whole=True)),
        "How many requests each engine has in flight." + _IN_TURN,
        shown_default="1",
    )
    verify_ms: tuple[float, ...] = option(
        (50.0,),
        several(number(0.1, 60_000)),
        "The fixed time of the target's step, for which an engine sleeps." + _IN_TURN,
        shown_default="50",
    )
    verify_ms_per_token: tuple[float, ...] = option(
        (0.0,),
        several(number(0, 10_000)),
        "The time that each verified token adds to a step." + _IN_TURN,
        shown_default="0",
    )
    tensor_parallel_size: int = _tensor_parallel_option()
    link_ms: tuple[float, ...] = option(
        (0.0,),
        several(number(0, 10_000)),
        "A delay to add to each round trip to the service, as a slower network would." + _IN_TURN,
        shown_default="0",
    )
    scope: str | None = scope_option(
        "Give any name to make the engines share their answers. The bench does not touch that "
        "scope: it makes a new one, and erases it afterwards.",
        shown_default="answers are shared only if the service has no draft model",
    )
    duration_s: float = option(10, number(0.1, 86400), "How long each run is measured.")
    status_url: str | None = option(
        None,
        text,
        "The URL of the service's /status. With it, the bench also reports the service's idle "
        "time, and how long its drafts queue and its passes take.",
    )
    json: str | None = option(
        None,
        text,
        "Write the results to this JSON file for `starsd plan`, or with `-` to standard output.",
    )
    plot: str | None = option(
        None, text, "Plot the throughput of each fleet size in this PNG or SVG file."
    )


_PLAN_MS = number(0, 600_000)
_POSITIVE_MS = number(0.001, 600_000)


@dataclass(frozen=True)
class PlanOptions:
    """The options of `starsd plan`. A bench's file supplies many, and flags override those."""

    engines: tuple[int, ...] = option(
        (1, 2, 4, 8, 16, 32, 64),
        several(number(1, 100_000, whole=True)),
        "The numbers of engines to simulate. The verdict is for the largest.",
        shown_default="1,2,4,8,16,32,64",
    )
    gpu: str | None = _gpu_option()
    tensor_parallel_size: int = _tensor_parallel_option()
    gpu_price: float | None = _gpu_price_option()
    context_tokens: int = option(
        1024,
        number(1, 10**7, whole=True),
        "The mean length of a request's prompt and answer so far. With `--gpu`, longer contexts "
        "make slower steps.",
    )
    verify_ms: float | None = option(
        None,
        _POSITIVE_MS,
        "The fixed time of the target's step.",
        shown_default="derived from `--gpu`",
    )
    verify_ms_per_token: float | None = option(
        None,
        _PLAN_MS,
        "The time that each verified token adds to a step.",
        shown_default="derived from `--gpu`, or else 0",
    )
    prompt_ms_per_token: float | None = option(
        None,
        _PLAN_MS,
        "The time that the target takes to prefill each token of a prompt.",
        shown_default="the same as for a verified token, or derived from `--gpu`",
    )
    pass_ms: float | None = option(
        None,
        _POSITIVE_MS,
        "The time of the draft model's forward pass on one token.",
        shown_default="derived from `--gpu`",
    )
    row_ms: float | None = option(
        None,
        _POSITIVE_MS,
        "The time that each further token adds to the draft model's forward pass.",
        shown_default="a sixteenth of `--pass-ms`",
    )
    max_num_seqs: int = option(
        1024, number(1, 4096, whole=True), "The `--max-num-seqs` that the service runs with."
    )
    acceptance: float | None = option(
        None,
        number(0, 1),
        "The chance that the target accepts a token of the draft model's, if it has accepted those "
        "before it. Without a bench's file, this is required.",
    )
    ngram_tokens_per_step: float = option(
        1.2, number(1, 33), "The tokens per step that n-gram drafts give with no draft model."
    )
    num_speculative_tokens: int = option(
        4,
        number(1, 32, whole=True),
        "The draft length of the shared draft model. vLLM's own methods run at their best lengths.",
    )
    concurrency: int = option(
        1, number(1, 4096, whole=True), "How many requests each engine has in flight."
    )
    prompt_ratio: float = option(
        1,
        number(0, 10_000),
        "How many prompt tokens miss the prefix cache, for each output token.",
    )
    link_ms: float = option(0, _PLAN_MS, "The time of a round trip to the service.")
    state_bytes: int = option(
        0,
        number(0, 1 << 24, whole=True),
        "If the service runs an EAGLE head, give the size of one token's hidden states, which the "
        "engines must send to it.",
    )
    link_gbps: float = option(
        10,
        number(0.001, 10_000),
        "The bandwidth of a replica's network link. It matters only with `--state-bytes`.",
    )
    sync_ms: float = option(
        0,
        _PLAN_MS,
        "The time that an engine loses in each step if it uses the blocking step. On a GPU, we "
        "guess that this is 1 ms.",
    )
    service_cost: float | None = option(
        None,
        number(0, 1000),
        "What a replica's hardware costs, as a multiple of an engine's.",
        shown_default="the cost of one of an engine's GPUs",
    )
    draft_model: str | None = option(
        None, text, "The draft model. Only its config.json is read, for its costs and its size."
    )
    target: str | None = option(
        None, text, "The target model. Only its config.json is read, for its costs and its size."
    )
    kv_cache_memory_bytes: int = option(
        16 << 30,
        size,
        "The GPU memory that the target's weights leave free in an engine. With `--gpu`, that is "
        "derived instead.",
        shown_default="16G",
    )
