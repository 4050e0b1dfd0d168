"""The KV cache's tensors. Which session holds which page is the source's business."""

from __future__ import annotations

import contextlib
import math
import mmap
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from starsd_vllm.models.batch import PAGE_SIZE, Batch
from starsd_vllm.models.transfer import upload


class Slab(NamedTuple):
    """What one layer keeps in each page, or else in each carry: `depth` arrays of one shape."""

    depth: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    carried: bool = False


def kv_slab(num_heads: int, head_dim: int, dtype: torch.dtype) -> Slab:
    """Each head's keys, and then each head's values."""
    return Slab(2 * num_heads, (PAGE_SIZE, head_dim), dtype)


def bytes_of(slabs: Sequence[Slab], *, carried: bool) -> int:
    """The size of one carry, or of one page, over all layers."""
    own = (slab for slab in slabs if slab.carried == carried)
    return sum(slab.depth * math.prod(slab.shape) * slab.dtype.itemsize for slab in own)


class CacheSize(NamedTuple):
    num_pages: int
    max_len: int
    num_carries: int = 0


# (tensor, [2, copies]) copies along the tensor's second dimension.
Copy = Callable[[Tensor, Tensor], None]


def copy_in_torch(tensor: Tensor, copies: Tensor) -> None:
    tensor.index_copy_(1, copies[1], tensor.index_select(1, copies[0]))


class Cache:
    """Slabs of one shape share a tensor, so that a page of all layers is copied at once."""

    def __init__(self, slabs: Sequence[Slab], size: CacheSize, device: torch.device) -> None:
        depths, places = Counter[Slab](), []
        for slab in slabs:
            kind = slab._replace(depth=0)
            places.append((kind, slice(depths[kind], depths[kind] + slab.depth)))
            depths[kind] += slab.depth
        self.device, self.tensors = device, dict[Slab, Tensor]()
        for kind, depth in depths.items():
            shape = (depth, size.num_carries if kind.carried else size.num_pages, *kind.shape)
            self.tensors[kind] = (
                host_zeros(shape, kind.dtype)
                if device.type == "cpu"
                else torch.zeros(shape, dtype=kind.dtype, device=device)
            )
        self._views = [self.tensors[kind][place] for kind, place in places]

    def __getitem__(self, slab: int) -> Tensor:
        """[depth, pages or carries, *shape]"""
        return self._views[slab]

    def zero_first_pages(self, count: int) -> None:
        for kind, tensor in self.tensors.items():
            if not kind.carried:
                tensor[:, :count].zero_()

    def copy_for(self, batch: Batch, copy: Copy = copy_in_torch) -> None:
        if batch.copies.size:
            for kind, tensor in self.tensors.items():
                copies = batch.carry_copies if kind.carried else batch.copies
                copy(tensor, upload(copies.astype("int64"), self.device))


def host_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Memory that is committed when first used, in huge pages, which stream faster."""
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
