"""Loads the head that `starsd serve` was given."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import transformers

from starsd_vllm.errors import StarSDError
from starsd_vllm.models.eagle.cached_head import CachedHead
from starsd_vllm.models.eagle.checkpoint import read_checkpoint
from starsd_vllm.models.loading import explained, finish_loading, read_config, start_loading
from starsd_vllm.models.options import ModelOptions
from starsd_vllm.models.paths import Settings
from starsd_vllm.protocol.messages import Target
from starsd_vllm.protocol.target import describe, state_bytes
from starsd_vllm.protocol.tokenizer import load_tokenizer
from starsd_vllm.protocol.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


class LoadedHead(NamedTuple):
    model: CachedHead
    vocabulary: Vocabulary
    target: Target  # the states that it reads


def is_head(config: dict[str, Any]) -> bool:
    return "speculators_config" in config or "draft_vocab_size" in config


def target_of(options: ModelOptions) -> str | None:
    """The model that the head is for, or None if `options.model` is no head."""
    if options.target_model:
        return options.target_model
    name = str(options.model)
    config = read_config(name, options)
    # A head from `speculators` names its target.
    target = config.get("speculators_config", {}).get("verifier", {}).get("name_or_path")
    if not target and "draft_vocab_size" in config:
        raise StarSDError(f"{name} is an EAGLE head. Add --target-model, with the model it is for.")
    return str(target) if target else None


def load_head(options: ModelOptions) -> LoadedHead:
    """Call it only if `target_of` names a target."""
    settings = start_loading(options)
    loaded = _load(str(options.model), options, settings)
    finish_loading(loaded.model.profile)
    return loaded


def _load(name: str, options: ModelOptions, settings: Settings) -> LoadedHead:
    """The tokenizer's flags are for the target's, as a head has none."""
    given = read_config(name, options)
    target = target_of(options)
    assert target is not None
    theirs = options.for_another_model()
    with explained(target):
        place = theirs.locate(target, weights=True)
        config = transformers.AutoConfig.from_pretrained(place, **theirs.pretrained())
    tokenizer = load_tokenizer(target, replace(options, revision=None, code_revision=None))
    vocabulary = Vocabulary.of(tokenizer, options.tokenizer or target)
    with explained(name):
        checkpoint = read_checkpoint(
            options.locate(name, weights=True), given, place, config, options
        )
    layers = checkpoint.aux_layers
    described = describe(
        place, config.get_text_config().to_dict(), "float32", layers, **theirs.hub()
    )
    head = CachedHead(checkpoint, settings, state_bytes(described))
    logger.info("This head reads %s of %s.", f"layers {layers}" if layers else "the end", target)
    return LoadedHead(head, vocabulary, described)
