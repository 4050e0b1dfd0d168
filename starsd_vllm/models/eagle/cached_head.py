"""A head with its KV cache.

Loads the head that `starsd serve` was given.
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
from starsd_vllm.models.loading import explained, finish_loading, read_config, start_loading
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
    def __init__(self, checkpoint: Checkpoint, settings: Settings, state_bytes: int) -> None:
        """`state_bytes` is the size of one token's states in float32."""
        config, weights, _, token_ids = checkpoint
        self._device = settings.device
        self._dtype = settings.dtype
        weights = {name: weight.to(self._device, self._dtype) for name, weight in weights.items()}
        self._head = Head(config, weights, int8=settings.int8)
        self._token_ids = token_ids.to(self._device, torch.int32)
        slab = kv_slab(config.num_key_value_heads, config.head_dim, self._dtype)
        slabs = [slab] * config.num_hidden_layers
        longest = max_len_of(config, settings.max_model_len)
        self._cache = Cache(slabs, cache_size(slabs, longest, settings), self._device)

        def run(batch: Batch) -> None:
            lengths = np.diff(batch.span_starts).tolist()
            states = [HiddenStates(bytearray(each * state_bytes), "float32") for each in lengths]
            self.run(batch, states)

        self.profile = measure_profile(
            run,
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
        outputs = outputs[upload(batch.logit_indices, self._device)]
        if not len(outputs):
            if outputs.is_cuda:
                torch.cuda.synchronize()  # passes must not queue up
            shape = (0, NUM_TOP_TOKENS)
            return Candidates(np.zeros(shape, np.int32), np.zeros(shape, np.float32)), []
        scales = upload(batch.logit_scales, self._device)
        ranks, bits = best_candidates(self._head.logits(outputs), scales)
        probs = bits.view(torch.float32)
        candidates = Candidates(self._token_ids[ranks].cpu().numpy(), probs.cpu().numpy())
        return candidates, [output[None].clone() for output in outputs]

    def drop_oldest(self, slot: int, count: int, num_kept: int) -> None:
        first_cell = slot * slot_len(self.profile.max_len)
        for tensor in self._cache.tensors.values():
            own = tensor[:, first_cell:]
            # The two ranges may overlap, so the kept cells are copied out first.
            own[:, :num_kept] = own[:, count : count + num_kept].clone()

    def _features(self, inputs: list[HiddenStates | Any], lengths: list[int]) -> Tensor:
        states = [
            torch.frombuffer(each.data, dtype=getattr(torch, each.dtype))
            .view(length, -1)
            .to(self._dtype)
            for each, length in zip(inputs, lengths, strict=True)
            if isinstance(each, HiddenStates)
        ]
        fresh: Iterator[Tensor] = iter(())
        if states:
            features = self._head.features(torch.cat(states).to(self._device))
            fresh = iter(features.split([len(each) for each in states]))
        return torch.cat(
            [next(fresh) if isinstance(each, HiddenStates) else each for each in inputs]
        )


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
