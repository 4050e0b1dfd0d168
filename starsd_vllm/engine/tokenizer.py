"""What an engine must know of its target's tokens."""

from __future__ import annotations

import copy
import logging
from typing import Any

from starsd_vllm.client.ending import Ending, Spelling
from starsd_vllm.errors import first_line
from starsd_vllm.protocol.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


def read_tokenizer(model_config: Any, *, has_scope: bool) -> tuple[Vocabulary, Spelling, Ending]:
    """The last two serve to cut the answers that are kept, so they take a scope."""
    from vllm.tokenizers import cached_tokenizer_from_config

    config, name = copy.copy(model_config), model_config.tokenizer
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
