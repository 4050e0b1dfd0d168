"""What every forward pass has in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from starsd_vllm.models.batch import Batch
from starsd_vllm.models.cache import Cache, CacheSize, Slab
from starsd_vllm.models.interface import Pass, Profile


class DeviceCandidates(NamedTuple):
    """A pass's results for the spans that want logits. The next pass may overwrite them."""

    hidden: Tensor  # [spans, hidden]: the output layer's input
    ids: Tensor  # [spans, NUM_TOP_TOKENS], as in `Candidates`
    probs: Tensor


class Runner(Protocol):
    """A model's forward pass over its cache."""

    slabs: Sequence[Slab]
    cache: Cache

    def allocate(self, size: CacheSize) -> None:
        """Make the cache. Nothing runs before this."""

    def logits(self, batch: Batch) -> Tensor:
        """[len(batch.logit_spans), vocabulary], from the same layers that `launch` runs."""

    def launch_on_device(self, batch: Batch) -> DeviceCandidates:
        """In place of `launch`, for a caller that has more work for the device."""

    def launch(self, batch: Batch) -> Pass: ...


class CachedModel:
    """A causal language model with its KV cache."""

    def __init__(self, runner: Runner, profile: Profile) -> None:
        self.runner = runner
        self.profile = profile

    def launch(self, batch: Batch) -> Pass:
        return self.runner.launch(batch)

    def launch_on_device(self, batch: Batch) -> DeviceCandidates:
        return self.runner.launch_on_device(batch)
