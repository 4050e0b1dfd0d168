"""Reads a worker's set-up from vLLM, starts its client, and keeps our faults out of the engine."""

from __future__ import annotations

import copy
import dataclasses
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from starsd_vllm.client.draft_client import warn_if_too_long
from starsd_vllm.client.head_client import HeadClient
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.client.session import Ending, Spelling
from starsd_vllm.engine.settings import read_settings
from starsd_vllm.engine.versions import (
    HEAD_METHODS,
    NEWEST_TESTED,
    has_speculators,
    refused_requests,
    vllm_version,
)
from starsd_vllm.errors import StarSDError, first_line, without_text
from starsd_vllm.protocol.messages import Target
from starsd_vllm.protocol.target import describe
from starsd_vllm.protocol.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


# How long start-up waits for a service that is not `required`.
GREETING_TIMEOUT_S = 2.0
SERVING_ALONE = "Serving without model drafts, and trying again meanwhile: %s"
FAULT_LOG_INTERVAL_S = 60.0


@dataclass(frozen=True)
class Setup:
    """All that either kind of step needs to know of its engine."""

    endpoint: str | None
    given: dict[str, Any]  # the options that the operator set
    vocabulary: Vocabulary
    vocab_size: int  # the model's, which may be padded
    target: Target | None = None
    num_in_lockstep: int = 1  # the engines that stall when this one does, itself included
    shares_host_memory: bool = True  # a GPU under Confidential Computing does not
    beside_head: bool = False
    watermarks: bool = False
    # With a scope: its tokens' texts, and how a request ends if vLLM does not show us that.
    spelling: Spelling = field(default_factory=Spelling)
    ending: Ending = field(default_factory=Ending)

    @property
    def options(self) -> ClientOptions:
        return ClientOptions(**self.given)

    @property
    def courier_options(self) -> dict[str, Any]:
        """A head's draft leaves a wait little to gain."""
        never_waits = self.beside_head and self.options.timeout_ms == "auto"
        return self.given | {"timeout_ms": 0} if never_waits else self.given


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
    """The client of the blocking step. With `greet`, wait a moment for a welcome."""
    client = HeadClient(
        setup.endpoint,
        setup.vocabulary,
        setup.target,
        num_in_lockstep=setup.num_in_lockstep,
        spelling=setup.spelling,
        ending=setup.ending,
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
    config = model.hf_text_config.to_dict()
    dtype = str(model.dtype).removeprefix("torch.")
    source = {"revision": model.revision, "cache_dir": vllm_config.load_config.download_dir}
    return describe(model.model, config, dtype, aux_layers, **source)


def _log_through_vllm() -> None:
    ours = logging.getLogger("starsd_vllm")
    theirs = logging.getLogger("vllm")
    if theirs.handlers and not ours.handlers:
        ours.handlers = list(theirs.handlers)
        ours.propagate = False
        ours.setLevel(theirs.getEffectiveLevel())


def read_tokenizer(model_config: Any, *, has_scope: bool) -> tuple[Vocabulary, Spelling, Ending]:
    """The last two serve to cut the answers that are kept, so they take a scope."""
    from vllm.tokenizers import cached_tokenizer_from_config

    config = copy.copy(model_config)
    name = model_config.tokenizer
    config.skip_tokenizer_init = False
    try:
        tokenizer = cached_tokenizer_from_config(config)
        vocabulary = Vocabulary.of(tokenizer, name)
    except Exception as error:  # under --skip-tokenizer-init, a target need not have one
        logger.warning(
            "No draft model can be matched to this engine, since the tokenizer of %s cannot be "
            "read: %s. Name one with --tokenizer.",
            name,
            first_line(error),
        )
        tokenizer = None
        vocabulary = Vocabulary(name, {name: model_config.get_vocab_size() - 1})  # like no other's
    if not has_scope:
        return vocabulary, Spelling(), Ending()
    listed = model_config.try_get_generation_config().get("eos_token_id")
    stop_ids = {*(listed if isinstance(listed, list) else [listed])}
    stop_ids.add(getattr(tokenizer, "eos_token_id", None))
    try:
        spelling = Spelling() if tokenizer is None else spelling_of(tokenizer, vocabulary)
    except Exception as error:  # each family of tokenizers raises its own
        logger.warning("Answers with stop strings are not kept: %s.", first_line(error))
        spelling = Spelling()
    return vocabulary, spelling, Ending(model_config.max_model_len, frozenset(stop_ids - {None}))


def spelling_of(tokenizer: Any, vocabulary: Vocabulary) -> Spelling:
    """Each token is read after another, since some lose their space at the start of a text."""
    anchor = tokenizer.encode("a", add_special_tokens=False)
    start = len(tokenizer.decode(anchor))

    def text(token: int, *, skips: bool) -> str:
        return str(tokenizer.decode([*anchor, token], skip_special_tokens=skips)[start:])

    texts = tuple(text(token, skips=False) for token in range(vocabulary.size))
    return Spelling(texts, frozenset(t for t in vocabulary.special_ids if not text(t, skips=True)))
