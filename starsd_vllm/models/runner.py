"""What every forward pass has in common: its interface and the KV cache's tensor."""

from __future__ import annotations

import contextlib
import math
import mmap
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from starsd_vllm.models.batch import PAGE_SIZE, Batch, Ints, Span, make_batch, pages_for
from starsd_vllm.models.interface import Pass
from starsd_vllm.models.transfer import upload


class KVShape(NamedTuple):
    num_layers: int
    num_heads: int
    head_dim: int
    dtype: torch.dtype

    @property
    def page_bytes(self) -> int:
        size = self.num_layers * 2 * self.num_heads * PAGE_SIZE * self.head_dim
        return size * self.dtype.itemsize

    def allocate(self, num_pages: int, device: torch.device) -> Tensor:
        """Zeros of [layers, 2, heads, pages, PAGE_SIZE, head_dim]."""
        shape = (self.num_layers, 2, self.num_heads, num_pages, PAGE_SIZE, self.head_dim)
        if device.type == "cpu":
            return host_zeros(shape, self.dtype)
        return torch.zeros(shape, dtype=self.dtype, device=device)


class Predictions(NamedTuple):
    """For each span that wants logits. They are on the device, and the next pass may reuse them."""

    hidden: Tensor  # [spans, hidden]: the output layer's input
    ids: Tensor  # [spans, NUM_CANDIDATES], as in `Candidates`
    probs: Tensor


class Runner(Protocol):
    """A model's forward pass over a paged cache."""

    kv_shape: KVShape
    kv: Tensor

    def allocate(self, num_pages: int, max_len: int) -> None:
        """Make `kv`. Nothing runs before this."""

    def logits(self, batch: Batch) -> Tensor:
        """[len(batch.logit_scales), vocabulary], by the same code that `launch` runs."""

    def predict(self, batch: Batch) -> Predictions:
        """In place of `launch`, for a caller that has more work for the device."""

    def launch(self, batch: Batch) -> Pass: ...


def copy_pages(kv: Tensor, copies: Ints) -> None:
    if copies.size:
        sources, targets = upload(copies.astype("int64"), kv.device)
        kv.index_copy_(3, targets, kv.index_select(3, sources))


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


def host_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Memory that is committed when first used, in huge pages, which stream faster."""
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
