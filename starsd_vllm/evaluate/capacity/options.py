"""The options of `starsd plan`. Those without a default come from a bench, or must be given."""

from __future__ import annotations

from dataclasses import dataclass

from starsd_vllm.evaluate.options import gpu_option, gpu_price_option, tensor_parallel_option
from starsd_vllm.options import number, option, several, size, text

_MS = number(0, 600_000)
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
        None, _MS, "The time for each verified token.", shown_default="from `--gpu`, or 0"
    )
    prompt_ms_per_token: float | None = option(
        None,
        _MS,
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
    link_ms: float = option(0, _MS, "The round trip to the service.")
    state_bytes: int = option(
        0,
        number(0, 1 << 24, whole=True),
        "For an EAGLE head: the bytes of one token's hidden states.",
    )
    link_gbps: float = option(10, number(0.001, 10_000), "A replica's link, for those states.")
    sync_ms: float = option(
        0, _MS, "What an engine loses in each step if it blocks. On a GPU, our guess is 1."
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
