"""Reads a worker's set-up from vLLM, starts its client, and keeps our faults out of the engine."""

from __future__ import annotations

import dataclasses
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from starsd_vllm.client.draft_client import warn_if_too_long
from starsd_vllm.client.head_client import HeadClient
from starsd_vllm.engine.settings import read_settings
from starsd_vllm.engine.setup import GREETING_TIMEOUT_S, SERVING_ALONE, Setup
from starsd_vllm.engine.tokenizer import read_tokenizer
from starsd_vllm.engine.versions import (
    HEAD_METHODS,
    NEWEST_TESTED,
    has_speculators,
    refused_requests,
    vllm_version,
)
from starsd_vllm.errors import StarSDError, without_text
from starsd_vllm.protocol.messages import Target
from starsd_vllm.protocol.target import describe

logger = logging.getLogger(__name__)

FAULT_LOG_INTERVAL_S = 60.0


def read_setup(vllm_config: Any) -> Setup:
    """Only the rank that talks to the service calls this."""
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
    if endpoint is None:
        logger.info("starsd has no endpoint, so this engine drafts alone.")
    warn_if_too_long(vllm_config.speculative_config.num_speculative_tokens)
    model = vllm_config.model_config
    vocabulary, spelling, ending = read_tokenizer(model, has_scope=bool(options.get("scope")))
    size = model.get_vocab_size()
    setup = Setup(endpoint, options, vocabulary, size, spelling=spelling, ending=ending)
    if not has_speculators():
        return setup
    from vllm.utils.platform_utils import is_uva_available

    return dataclasses.replace(
        setup,
        target=_target(vllm_config, options.get("aux_layers", ())),
        # The ranks of a mixture of experts exchange tokens in every step.
        num_in_lockstep=vllm_config.parallel_config.data_parallel_size if model.is_moe else 1,
        shares_host_memory=is_uva_available(),
        beside_head=vllm_config.speculative_config.method in HEAD_METHODS,
        watermarks=vllm_config.watermark_config is not None,
    )


def start_client(setup: Setup, *, greet: bool = True) -> HeadClient:
    """The blocking step's."""
    client = HeadClient(
        *(setup.endpoint, setup.vocabulary, setup.target, setup.num_in_lockstep),
        *(setup.spelling, setup.ending),
        **setup.given,
    )
    if greet:
        try:
            client.wait_ready(GREETING_TIMEOUT_S)
        except StarSDError as error:
            logger.warning(SERVING_ALONE, error)
    return client


def log_blocking(reason: str, level: int = logging.INFO) -> None:
    logger.log(level, "Using the blocking step, since %s.", reason)


class FaultLog:
    """Reports an exception of ours that the engine has been spared."""

    def __init__(self) -> None:
        self._next_report = 0.0

    def guard(self, function: Callable[..., object], *args: Any) -> bool:
        """Call it, and return whether that went well."""
        try:
            function(*args)
        except Exception as error:
            self.report(error)
            return False
        return True

    def report(self, error: Exception) -> None:
        if time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + FAULT_LOG_INTERVAL_S
            logger.error("Output is unaffected, but starsd failed with %s", without_text(error))


def _target(vllm_config: Any, aux_layers: Sequence[int]) -> Target:
    model = vllm_config.model_config
    config, dtype = model.hf_text_config.to_dict(), str(model.dtype).removeprefix("torch.")
    source = {"revision": model.revision, "cache_dir": vllm_config.load_config.download_dir}
    return describe(model.model, config, dtype, aux_layers, **source)


def _log_through_vllm() -> None:
    ours, theirs = logging.getLogger("starsd_vllm"), logging.getLogger("vllm")
    if theirs.handlers and not ours.handlers:
        ours.handlers, ours.propagate = list(theirs.handlers), False
        ours.setLevel(theirs.getEffectiveLevel())
