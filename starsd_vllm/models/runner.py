"""What every forward pass has in common."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from starsd_vllm.models.batch import Batch, Span, make_batch, pages_for
from starsd_vllm.models.cache import Cache, CacheSize, Slab
from starsd_vllm.models.interface import Pass, Profile


class DeviceCandidates(NamedTuple):
    """A pass's results for the spans that want logits. The next pass may overwrite them."""

    hidden: Tensor  # [spans, hidden]: the output layer's input
    ids: Tensor  # [spans, NUM_CANDIDATES], as in `Candidates`
    probs: Tensor


class Runner(Protocol):
    """A model's forward pass over a paged cache."""

    slabs: Sequence[Slab]
    cache: Cache

    def allocate(self, size: CacheSize) -> None:
        """Make the cache. Nothing runs before this."""

    def logits(self, batch: Batch) -> Tensor:
        """[len(batch.logit_scales), vocabulary], by the same code that `launch` runs."""

    def launch_on_device(self, batch: Batch) -> DeviceCandidates:
        """In place of `launch`, for a caller that has more work for the device."""

    def launch(self, batch: Batch) -> Pass: ...


def time_passes(
    run: Callable[[Batch], object], max_len: int, device: torch.device
) -> tuple[float, float]:
    """Warm up with passes of two sizes. Return a pass's fixed time, and that of each token."""
    many = min(max_len, 256 if device.type == "cuda" else 64)

    def seconds(num_tokens: int) -> float:
        batch = make_batch([Span([0] * many, range(pages_for(many)), 0, num_tokens)])
        start = time.perf_counter()
        run(batch)
        return time.perf_counter() - start

    short, long = (min(seconds(size) for _ in range(3)) for size in (1, many))
    # The bounds keep a noisy timing from giving absurd sizes to the passes.
    token_s = min(max((long - short) / (many - 1), short / 512), short / 5)
    return short - token_s, token_s


class PagedModel:
    """A causal language model with its KV cache."""

    def __init__(self, runner: Runner, profile: Profile) -> None:
        self.runner = runner
        self.profile = profile

    def launch(self, batch: Batch) -> Pass:
        return self.runner.launch(batch)

    def launch_on_device(self, batch: Batch) -> DeviceCandidates:
        return self.runner.launch_on_device(batch)
