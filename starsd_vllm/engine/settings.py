"""Reads and checks an engine's endpoint and options.

They come from three sources. The speculative config wins over `--additional-config`, which wins
over the `STARSD_*` environment variables. Each check raises a StarSDError that names the fix.

Some checks run early, while vLLM builds its speculative config, so that a mistake is reported
before any model loads. `--additional-config` cannot be seen at that time. Each worker later reads
all three sources with `read_settings`.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from starsd_vllm.client.endpoint import parse_endpoints
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.engine.versions import (
    FIRST_TO_CONTINUE_MODULES,
    FIRST_WITH_REQUEST_FIELDS,
    FIRST_WITH_SPECULATORS,
    HEAD_METHODS,
)
from starsd_vllm.errors import StarSDError
from starsd_vllm.options import from_environment, from_mapping

# These methods accept tokens that the target would not have sampled, so drafts change the output.
LOSSY_REJECTION_METHODS = ("fly", "synthetic")
# The value of the speculative config's `model` field when that field names no endpoint.
NO_ENDPOINT = "starsd"
NAME_THE_SERVICE = (
    'Name the draft service in "speculator_options": {"endpoint": "tcp://HOST:7400"}.'
)


def check_speculative_config(spec: Any) -> dict[str, Any]:
    """Run the early checks of a speculative config, and return the options known by then."""
    method = getattr(spec, "rejection_sample_method", None)
    if method in LOSSY_REJECTION_METHODS:
        raise StarSDError(
            f"rejection_sample_method {method!r} lets drafts change the output. Leave it out."
        )
    if not spec.num_speculative_tokens:
        raise StarSDError('Set "num_speculative_tokens" in the speculative config, such as 4.')
    _, options = _merge_sources(spec, section=None)
    return options


def check_head(spec: Any) -> int | None:
    """Check a `starsd+METHOD` config before vLLM looks for its head. Return `head_tokens`."""
    if re.match("(tcp|ipc)://", spec.model or ""):
        raise StarSDError(f'Beside a head, "model" names the head. {NAME_THE_SERVICE}')
    _, options = _merge_sources(spec, section=None)
    if options.get("aux_layers"):
        raise StarSDError("aux_layers is for a head that the service runs. Leave it out.")
    head_tokens: int | None = options.get("head_tokens")
    if (head_tokens or 0) > (spec.num_speculative_tokens or 0):
        raise StarSDError(
            f'head_tokens is {head_tokens}, so "num_speculative_tokens" must be at least that. It '
            "is the whole draft's length, of which the head drafts the start."
        )
    return head_tokens


def check_modules(spec: Any, head_tokens: int | None, version: tuple[int, int]) -> None:
    """Refuse a k above `head_tokens` where this vLLM's MTP head of several modules cannot take it.

    Call this once vLLM has found the head.
    """
    extends_head = head_tokens and head_tokens < spec.num_speculative_tokens
    if extends_head and version < FIRST_TO_CONTINUE_MODULES and spec.use_multi_module_mtp():
        raise StarSDError(
            "This vLLM cannot go on past an MTP head of several modules. Use vLLM 0.35 or later, "
            f'or set "num_speculative_tokens" to {head_tokens}, as head_tokens is.'
        )


def verifies_drafts(spec: Any) -> bool:
    """Whether the engine verifies drafts. One that only prefills for others may be told not to."""
    names = ("prefill_skip_draft_verification", "prefill_context_kv_only")
    return not any(getattr(spec, name, False) for name in names)


def check_pipeline(vllm_config: Any) -> None:
    """Refuse pipeline parallelism without async scheduling.

    On vLLM 0.35, the first stage of such an engine fails an assertion on the scheduled tokens.
    """
    pipelined = vllm_config.parallel_config.pipeline_parallel_size > 1
    if pipelined and not vllm_config.scheduler_config.async_scheduling:
        raise StarSDError(
            "With pipeline parallelism, vLLM needs --async-scheduling to verify drafts."
        )


def check_version(options: Mapping[str, Any], version: tuple[int, int], has_lora: bool) -> None:
    """Refuse the options that this version of vLLM cannot honour safely."""
    if options.get("overlap") is True and version < FIRST_WITH_SPECULATORS:
        raise StarSDError('overlap needs vLLM 0.34 or later. Leave it out, or set it to "auto".')
    if not options.get("scope"):
        return
    if version >= FIRST_WITH_REQUEST_FIELDS:
        # `vllm serve` sets this variable once it has chosen its frontend. The offline `LLM` has no
        # frontend, so the variable means nothing there.
        is_rust = os.environ.get("VLLM_USE_RUST_FRONTEND") == "1" and "serve" in sys.argv
        if is_rust and not options.get("scope_all_requests"):
            raise StarSDError(
                "vLLM's Rust frontend hides `store` from us, so a scope would keep the answers "
                "that ask not to be. Set VLLM_USE_RUST_FRONTEND=0, or accept that by setting "
                "scope_all_requests."
            )
        return
    if has_lora:
        raise StarSDError(
            "This vLLM hides each request's LoRA adapter from us, so a scope would mix their "
            "answers. Use vLLM 0.35 or later, or leave out scope or --enable-lora."
        )
    if not options.get("scope_all_requests"):
        raise StarSDError(
            "This vLLM hides cache_salt, store, vllm_xargs and seeds from us, so no request could "
            "stay out of the scope. Use vLLM 0.35 or later, or accept that by setting "
            "scope_all_requests."
        )


def read_settings(spec: Any, additional_config: Any) -> tuple[str | None, dict[str, Any]]:
    """Return the endpoint and the options that are set. With no endpoint, we draft alone."""
    early_options = check_speculative_config(spec)
    section = additional_config.get("starsd") if isinstance(additional_config, Mapping) else None
    endpoint, options = _merge_sources(spec, section)
    for name in ("required", "aux_layers"):
        if options.get(name) and not endpoint:
            raise StarSDError(f"{name} needs a draft service: set STARSD_ENDPOINT=tcp://HOST:7400.")
    if options.get("aux_layers") and spec.method == "custom_class":
        raise StarSDError("aux_layers is for EAGLE heads, which need vLLM 0.34 or later.")
    if options.get("head_tokens") and spec.method not in HEAD_METHODS:
        raise StarSDError('head_tokens needs a head: use a method such as "starsd+mtp".')
    for name in ("aux_layers", "head_tokens"):
        if options.get(name) != early_options.get(name):
            raise StarSDError(f'vLLM needs {name} early: put it in "speculator_options".')
    return endpoint or None, options


def _merge_sources(spec: Any, section: Any) -> tuple[str | None, dict[str, Any]]:
    """Return the endpoint and the options. `section` is our part of `--additional-config`."""
    endpoint = os.environ.get("STARSD_ENDPOINT")
    options = from_environment(ClientOptions, os.environ)
    for source, given in (
        ("--additional-config", section),
        ("speculator_options", getattr(spec, "speculator_options", None)),
    ):
        if not isinstance(given, Mapping | None):
            raise StarSDError(f'{source}: starsd takes an object, such as {{"timeout_ms": 20}}.')
        given = dict(given or {})
        endpoint = given.pop("endpoint", endpoint)
        options |= from_mapping(ClientOptions, given, f"{source}: ")
    # Under the other methods, `model` names our proposer's class or the head's checkpoint.
    model_is_endpoint = spec.method not in ("custom_class", *HEAD_METHODS)
    if model_is_endpoint and spec.model not in (None, NO_ENDPOINT):
        endpoint = spec.model
    if endpoint:
        parse_endpoints(endpoint)
    return endpoint, options
