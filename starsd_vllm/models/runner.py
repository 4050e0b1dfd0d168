"""What every forward pass has in common."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from starsd_vllm.cost import Cost
from starsd_vllm.models.batch import Batch
from starsd_vllm.models.cache import Cache, CacheSize, Slab
from starsd_vllm.models.interface import Pass, Profile
from starsd_vllm.models.timing import measure_cost, num_timed_pages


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


def time_passes(run: Callable[[Batch], object], cache: Cache, size: CacheSize) -> Cost:
    """Warm up a model whose cache holds no session yet, and return what its passes cost."""

    def seconds_of(batch: Batch) -> float:
        start = time.perf_counter()
        run(batch)
        return time.perf_counter() - start

    device = cache.device.type
    # Host memory that was never written is all one page of zeros, which is too quick to read.
    cache.zero_first_pages(num_timed_pages(size.max_len, size.num_pages, device))
    return measure_cost(seconds_of, size.max_len, size.num_pages, device)


class PagedModel:
    """A causal language model with its KV cache."""

    def __init__(self, runner: Runner, profile: Profile) -> None:
        self.runner = runner
        self.profile = profile

    def launch(self, batch: Batch) -> Pass:
        return self.runner.launch(batch)

    def launch_on_device(self, batch: Batch) -> DeviceCandidates:
        return self.runner.launch_on_device(batch)
