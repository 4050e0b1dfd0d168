"""The options of `starsd eval`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from starsd_vllm.client.options import scope_name
from starsd_vllm.hub import HubOptions
from starsd_vllm.options import number, option, several, text


def chat_template_option() -> Any:
    return option(
        None, text, "A Jinja file, as for `vllm serve`.", shown_default="the target's own"
    )


@dataclass(frozen=True)
class EvalOptions(HubOptions):
    target: str | None = option(
        None, text, "The target model, for its tokenizer and chat template only. Required."
    )
    chat_template: str | None = chat_template_option()
    draft: str | None = option(None, text, "A draft model to compare too. It needs torch.")
    engines: int = option(8, number(1, 256, whole=True), "The engines that shared this traffic.")
    num_speculative_tokens: int = option(4, number(1, 32, whole=True), "The draft length, k.")
    concurrency: int | None = option(
        None,
        number(1, 1024, whole=True),
        "The conversations in flight, in the whole fleet.",
        shown_default="16, and for memory on a long log 128",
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
    json: str | None = option(None, text, "Write the figures to this file. `-` is standard output.")
    report: str | None = option(None, text, "Write a page of plots to this HTML file.")
    state_dir: str | None = option(
        None, text, "Add the logs' answers to this folder, for `starsd serve --state-dir`."
    )
    scope: str = option(
        "default", scope_name, "The scope of those answers, and of the lines to run."
    )
    tenant: str | None = option(None, text, "Their tenant, if the service has `--keys`.")
