"""What both adapters need as a worker starts.

`read_setup` collects what the steps must know from vLLM's config and the target's tokenizer.
`start_client` starts the client of a blocking step. `FaultLog` keeps our exceptions out of vLLM.
"""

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
# After a fault has been logged, further ones go unlogged for this long.
FAULT_LOG_INTERVAL_S = 60.0


@dataclass(frozen=True)
class Setup:
    """All that either kind of step needs to know of its engine."""

    endpoint: str | None
    given_options: dict[str, Any]  # Only the options that the operator has set.
    vocabulary: Vocabulary
    vocab_size: int  # The model's, which may be padded beyond the tokenizer's.
    target: Target | None = None
    num_in_lockstep: int = 1  # How many engines stall when this one does, including itself.
    shares_host_memory: bool = True  # A GPU under Confidential Computing cannot read host memory.
    beside_head: bool = False  # Whether the engine has a head of its own.
    watermarks: bool = False
    # These two are set only with a scope, to find where an answer ends. They have each token's
    # text, and the way a request ends if vLLM does not show us its sampling parameters.
    spelling: Spelling = field(default_factory=Spelling)
    ending: Ending = field(default_factory=Ending)

    @property
    def options(self) -> ClientOptions:
        return ClientOptions(**self.given_options)

    @property
    def courier_options(self) -> dict[str, Any]:
        """The given options, except that `timeout_ms: auto` means 0 for an engine with a head.

        Such an engine has the head's draft in any case, so a wait has little to gain.
        """
        if self.beside_head and self.options.timeout_ms == "auto":
            return self.given_options | {"timeout_ms": 0}
        return self.given_options


def read_setup(vllm_config: Any) -> Setup:
    """Read the engine's set-up and log its limits. Only the rank that drafts calls this."""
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
    vocab_size = model.get_vocab_size()
    setup = Setup(endpoint, options, vocabulary, vocab_size, spelling=spelling, ending=ending)
    if not has_speculators():
        return setup
    from vllm.utils.platform_utils import is_uva_available

    return dataclasses.replace(
        setup,
        target=_describe_target(vllm_config, options.get("aux_layers", ())),
        # The data-parallel ranks of a mixture of experts exchange tokens in every step.
        num_in_lockstep=vllm_config.parallel_config.data_parallel_size if model.is_moe else 1,
        shares_host_memory=is_uva_available(),
        beside_head=vllm_config.speculative_config.method in HEAD_METHODS,
        watermarks=vllm_config.watermark_config is not None,
    )


def start_client(setup: Setup, *, greet: bool = True) -> HeadClient:
    """Start the client of a blocking step. With `greet`, wait briefly for a replica's welcome."""
    client = HeadClient(
        setup.endpoint,
        setup.vocabulary,
        setup.target,
        num_in_lockstep=setup.num_in_lockstep,
        spelling=setup.spelling,
        ending=setup.ending,
        **setup.given_options,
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
    """Logs exceptions in our code, which must never reach vLLM and fail its requests."""

    def __init__(self) -> None:
        self._next_report = 0.0

    def guard(self, function: Callable[..., object], *args: Any) -> bool:
        """Call the function, and report any exception. Return whether the call succeeded."""
        try:
            function(*args)
        except Exception as error:
            self.report(error)
            return False
        return True

    def report(self, error: Exception) -> None:
        """Log the error without its text, which may quote tokens, unless one was just logged."""
        if time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + FAULT_LOG_INTERVAL_S
            logger.error("Output is unaffected, but starsd failed with %s", without_text(error))


def _describe_target(vllm_config: Any, aux_layers: Sequence[int]) -> Target:
    model = vllm_config.model_config
    config = model.hf_text_config.to_dict()
    dtype = str(model.dtype).removeprefix("torch.")
    hub_options = {"revision": model.revision, "cache_dir": vllm_config.load_config.download_dir}
    return describe(model.model, config, dtype, aux_layers, **hub_options)


def _log_through_vllm() -> None:
    """Send our log to vLLM's handlers at vLLM's level, unless it has handlers of its own."""
    our_logger = logging.getLogger("starsd_vllm")
    vllm_logger = logging.getLogger("vllm")
    if vllm_logger.handlers and not our_logger.handlers:
        our_logger.handlers = list(vllm_logger.handlers)
        our_logger.propagate = False
        our_logger.setLevel(vllm_logger.getEffectiveLevel())


def read_tokenizer(model_config: Any, *, has_scope: bool) -> tuple[Vocabulary, Spelling, Ending]:
    """Return the target's vocabulary, its tokens' texts, and the default way a request ends.

    The last two serve only to find where a stored answer ends, so without a scope they are empty.
    """
    from vllm.tokenizers import cached_tokenizer_from_config

    config = copy.copy(model_config)
    name = model_config.tokenizer
    config.skip_tokenizer_init = False
    try:
        tokenizer = cached_tokenizer_from_config(config)
        vocabulary = Vocabulary.of(tokenizer, name)
    except Exception as error:  # Under --skip-tokenizer-init, a target need not have one.
        logger.warning(
            "No draft model can be matched to this engine, since the tokenizer of %s cannot be "
            "read: %s. Name one with --tokenizer.",
            name,
            first_line(error),
        )
        tokenizer = None
        # This placeholder has the right size, and matches no draft model's vocabulary.
        vocabulary = Vocabulary(name, {name: model_config.get_vocab_size() - 1})
    if not has_scope:
        return vocabulary, Spelling(), Ending()
    eos_ids = model_config.try_get_generation_config().get("eos_token_id")
    stop_ids = set(eos_ids) if isinstance(eos_ids, list) else {eos_ids}
    stop_ids.add(getattr(tokenizer, "eos_token_id", None))
    try:
        spelling = Spelling() if tokenizer is None else spelling_of(tokenizer, vocabulary)
    except Exception as error:  # Each family of tokenizers has its own exceptions.
        logger.warning("Answers with stop strings are not kept: %s.", first_line(error))
        spelling = Spelling()
    return vocabulary, spelling, Ending(model_config.max_model_len, frozenset(stop_ids - {None}))


def spelling_of(tokenizer: Any, vocabulary: Vocabulary) -> Spelling:
    """Find the text that each token adds to an answer, and which special tokens can be skipped.

    Each token is decoded after another, since some lose their leading space at the start of a text.
    """
    anchor = tokenizer.encode("a", add_special_tokens=False)
    start = len(tokenizer.decode(anchor))

    def text(token: int, *, skips: bool) -> str:
        return str(tokenizer.decode([*anchor, token], skip_special_tokens=skips)[start:])

    texts = tuple(text(token, skips=False) for token in range(vocabulary.size))
    skipped = frozenset(token for token in vocabulary.special_ids if not text(token, skips=True))
    return Spelling(texts, skipped)
