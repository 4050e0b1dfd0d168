"""Starts a worker's client, and keeps our faults out of the engine."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from typing import Any

from starsd_vllm.client.head_client import HeadClient
from starsd_vllm.client.tokenizer import load_vocabulary
from starsd_vllm.engine.settings import read_settings
from starsd_vllm.engine.versions import (
    NEWEST_TESTED,
    has_speculators,
    refused_requests,
    vllm_version,
)
from starsd_vllm.errors import StarSDError, without_text
from starsd_vllm.protocol.messages import Target
from starsd_vllm.protocol.target import describe
from starsd_vllm.protocol.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

GREETING_TIMEOUT_S = 2.0
FAULT_LOG_INTERVAL_S = 60.0


def start_client(vllm_config: Any) -> tuple[HeadClient, bool]:
    """Return the client, and the `share_prefixes` option. Only the rank that talks calls this."""
    _log_through_vllm()
    endpoint, options = read_settings(vllm_config.speculative_config, vllm_config.additional_config)
    version = "{}.{}".format(*vllm_version())
    if vllm_version() > NEWEST_TESTED:
        logger.warning("starsd has not been tested with vLLM %s.", version)
    logger.warning(
        "With any speculation on, vLLM %s refuses requests that use %s.",
        version,
        refused_requests(),
    )
    target = _target(vllm_config, options.get("aux_layers", ())) if has_speculators() else None
    client = HeadClient(endpoint, _vocabulary(vllm_config.model_config), target, **options)
    try:
        client.wait_ready(GREETING_TIMEOUT_S)
    except StarSDError as error:
        logger.warning("Serving without model drafts, and trying again meanwhile: %s", error)
    return client, options.get("share_prefixes", False)


class FaultLog:
    """Reports an exception of ours that the engine has been spared."""

    def __init__(self) -> None:
        self._next_report = 0.0

    def report(self, error: Exception) -> None:
        if time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + FAULT_LOG_INTERVAL_S
            logger.error("Output is unaffected, but starsd failed with %s", without_text(error))


def _target(vllm_config: Any, aux_layers: Sequence[int]) -> Target:
    model = vllm_config.model_config
    config, dtype = model.hf_text_config.to_dict(), str(model.dtype).removeprefix("torch.")
    source = {"revision": model.revision, "cache_dir": vllm_config.load_config.download_dir}
    return describe(model.model, config, dtype, aux_layers, **source)


def _vocabulary(model_config: Any) -> Vocabulary:
    from vllm.tokenizers import cached_tokenizer_from_config

    tokenizer = cached_tokenizer_from_config(model_config)  # None with --skip-tokenizer-init
    if tokenizer is None:
        return load_vocabulary(model_config.tokenizer)
    return Vocabulary.of(tokenizer, model_config.tokenizer)


def _log_through_vllm() -> None:
    ours, theirs = logging.getLogger("starsd_vllm"), logging.getLogger("vllm")
    if theirs.handlers and not ours.handlers:
        ours.handlers, ours.propagate = list(theirs.handlers), False
        ours.setLevel(theirs.getEffectiveLevel())
