"""The options of `starsd bench`."""

from __future__ import annotations

from dataclasses import dataclass

from starsd_vllm.client.options import scope_option
from starsd_vllm.evaluate.options import chat_template_option, tensor_parallel_option
from starsd_vllm.hub import HubOptions
from starsd_vllm.options import number, option, several, text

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
