"""Serves an EAGLE head: `CachedHead` runs it over a KV cache, and `load_head` loads it.

A head's cache has the same slots as a draft model's. Its passes always run in plain torch, and have
ended when they return.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from starsd_vllm.errors import StarSDError
from starsd_vllm.models.batch import Batch, slot_len
from starsd_vllm.models.cache import Cache, kv_slab
from starsd_vllm.models.eagle.checkpoint import Checkpoint, read_checkpoint
from starsd_vllm.models.eagle.head import Head
from starsd_vllm.models.interface import NUM_TOP_TOKENS, Candidates, HiddenStates
from starsd_vllm.models.loading import (
    explain_load_errors,
    finish_loading,
    read_config,
    start_loading,
)
from starsd_vllm.models.ops import attend_with
from starsd_vllm.models.options import ModelOptions
from starsd_vllm.models.paths import Settings, cache_size, max_len_of, measure_profile
from starsd_vllm.models.torch_ops import TorchOps, best_candidates
from starsd_vllm.models.transfer import upload
from starsd_vllm.protocol.messages import Target
from starsd_vllm.protocol.target import describe, state_bytes
from starsd_vllm.protocol.vocabulary import Vocabulary, load_tokenizer

logger = logging.getLogger(__name__)


class CachedHead:
    """A `DraftHead`, whose methods `interface.py` describes."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings, state_bytes: int) -> None:
        """`state_bytes` is the size of the target's states for one token, in float32."""
        config = checkpoint.config
        self._device = settings.device
        self._dtype = settings.dtype
        weights = {
            name: weight.to(self._device, self._dtype)
            for name, weight in checkpoint.weights.items()
        }
        self._head = Head(config, weights, int8=settings.int8)
        self._token_ids = checkpoint.token_ids.to(self._device, torch.int32)
        slab = kv_slab(config.num_key_value_heads, config.head_dim, self._dtype)
        slabs = [slab] * config.num_hidden_layers
        longest = max_len_of(config, settings.max_model_len)
        self._cache = Cache(slabs, cache_size(slabs, longest, settings), self._device)

        def run_on_zeros(batch: Batch) -> None:
            lengths = np.diff(batch.span_starts).tolist()
            states = [HiddenStates(bytearray(count * state_bytes), "float32") for count in lengths]
            self.run(batch, states)

        self.profile = measure_profile(
            run_on_zeros,
            self._cache,
            settings,
            longest=longest,
            vocab_size=self._head.vocab_size,
            path="eagle int8" if settings.int8 else "eagle",
        )

    @torch.no_grad()
    def run(self, batch: Batch, inputs: list[HiddenStates | Any]) -> tuple[Candidates, list[Any]]:
        ops = TorchOps(batch, self._cache)
        features = self._features(inputs, np.diff(batch.span_starts).tolist())
        outputs = self._head.forward(ops.token_ids, ops.positions, features, attend_with(ops))
        outputs = outputs[upload(batch.logit_indices, self._device)]  # [num_logits, hidden_size]
        if not len(outputs):
            if outputs.is_cuda:
                # No copy to the host waits for this pass, and passes must not queue up.
                torch.cuda.synchronize()
            shape = (0, NUM_TOP_TOKENS)
            return Candidates(np.zeros(shape, np.int32), np.zeros(shape, np.float32)), []
        scales = upload(batch.logit_scales, self._device)
        head_ids, prob_bits = best_candidates(self._head.logits(outputs), scales)
        probs = prob_bits.view(torch.float32)
        candidates = Candidates(self._token_ids[head_ids].cpu().numpy(), probs.cpu().numpy())
        return candidates, [output[None].clone() for output in outputs]

    def drop_oldest(self, slot: int, count: int, num_kept: int) -> None:
        first_cell = slot * slot_len(self.profile.max_len)
        for tensor in self._cache.tensors.values():
            cells = tensor[:, first_cell:]
            # The two ranges may overlap, so the remaining cells are copied out first.
            cells[:, :num_kept] = cells[:, count : count + num_kept].clone()

    def _features(self, inputs: list[HiddenStates | Any], lengths: list[int]) -> Tensor:
        """Return the features of all spans in their order: [num_tokens, hidden_size].

        The target's states are turned into features together. An earlier output already is one.
        """
        states = [
            torch.frombuffer(span_input.data, dtype=getattr(torch, span_input.dtype))
            .view(length, -1)
            .to(self._dtype)
            for span_input, length in zip(inputs, lengths, strict=True)
            if isinstance(span_input, HiddenStates)
        ]
        converted: Iterator[Tensor] = iter(())
        if states:
            features = self._head.features(torch.cat(states).to(self._device))
            converted = iter(features.split([len(span_states) for span_states in states]))
        by_span = [
            next(converted) if isinstance(span_input, HiddenStates) else span_input
            for span_input in inputs
        ]
        return torch.cat(by_span)


class LoadedHead(NamedTuple):
    model: CachedHead
    vocabulary: Vocabulary
    target: Target  # describes the target's states that the head reads


def is_head(config: dict[str, Any]) -> bool:
    """Return whether a config.json shows a head. An original EAGLE's looks like a Llama's."""
    return "speculators_config" in config or "draft_vocab_size" in config


def target_of(options: ModelOptions) -> str | None:
    """Return the name of the head's target, or None if `options.model` is a draft model."""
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
    """Load the head that `starsd serve` was given. `target_of(options)` must not be None."""
    settings = start_loading(options)
    loaded = _load(str(options.model), options, settings)
    finish_loading(loaded.model.profile)
    return loaded


def _load(name: str, options: ModelOptions, settings: Settings) -> LoadedHead:
    config_json = read_config(name, options)
    target = target_of(options)
    assert target is not None
    target_options = options.for_another_model()
    with explain_load_errors(target):
        target_path = target_options.locate(target, weights=True)
        target_config = transformers.AutoConfig.from_pretrained(
            target_path, **target_options.pretrained()
        )
    # A head has no tokenizer, so the tokenizer's flags apply to the target's. The revisions that
    # were given are the head's, and do not.
    tokenizer = load_tokenizer(target, replace(options, revision=None, code_revision=None))
    vocabulary = Vocabulary.of(tokenizer, options.tokenizer or target)
    with explain_load_errors(name):
        checkpoint = read_checkpoint(
            options.locate(name, weights=True), config_json, target_path, target_config, options
        )
    layers = checkpoint.aux_layers
    text_config = target_config.get_text_config().to_dict()
    described = describe(target_path, text_config, "float32", layers, **target_options.hub())
    head = CachedHead(checkpoint, settings, state_bytes(described))
    what_it_reads = f"layers {layers}" if layers else "the end"
    logger.info("This head reads %s of %s.", what_it_reads, target)
    return LoadedHead(head, vocabulary, described)
