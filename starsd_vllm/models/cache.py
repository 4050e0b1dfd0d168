"""The tensors of the KV cache, and of the rings and states of recurrent layers.

A model lists what its layers store, as *slabs*, and `Cache` allocates those. The cache is a flat
array of cells, which `batch.py` divides into slots. Which session holds which slot is up to the
source.
"""

from __future__ import annotations

import contextlib
import math
import mmap
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from starsd_vllm.models.batch import CELLS_PER_RING


class Slab(NamedTuple):
    """Describes one tensor that a layer stores, as a `KVCacheSpec` does in vLLM.

    The tensor is [depth, num_cells, *shape], or with `per_ring` [depth, num_rings, *shape].
    """

    depth: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    per_ring: bool = False


def kv_slab(num_heads: int, head_dim: int, dtype: torch.dtype) -> Slab:
    """[2 * num_heads, num_cells, head_dim]: each KV head's keys, and then each one's values."""
    return Slab(depth=2 * num_heads, shape=(head_dim,), dtype=dtype)


def ring_slab(width: int, dtype: torch.dtype) -> Slab:
    """[1, num_rings, CELLS_PER_RING, width]: a layer's latest inputs for each slot."""
    return Slab(depth=1, shape=(CELLS_PER_RING, width), dtype=dtype, per_ring=True)


def bytes_of(slabs: Sequence[Slab], *, per_ring: bool) -> int:
    """Return the bytes of one cell, or with `per_ring` of one ring and its states, in all slabs."""
    counted = (slab for slab in slabs if slab.per_ring == per_ring)
    return sum(slab.depth * math.prod(slab.shape) * slab.dtype.itemsize for slab in counted)


class CacheSize(NamedTuple):
    """The size of a cache.

    It does not fix a slot's length, so the window can be chosen after passes have been timed.
    """

    num_cells: int  # a multiple of CELL_ALIGNMENT
    num_rings: int = 0  # A recurrent model has a ring for each slot, and other models have none.


class Cache:
    """The memory for a model's slabs. `cache[n]` is the tensor of the nth slab.

    Slabs that differ only in their depth follow each other in one allocation, so the C pass can
    find each layer's keys and values from one pointer and the layer's number.
    """

    def __init__(self, slabs: Sequence[Slab], size: CacheSize, device: torch.device) -> None:
        self.size = size
        self.device = device
        self.is_recurrent = any(slab.per_ring for slab in slabs)

        # A slab's *kind* is the slab without its depth. Each kind has one tensor.
        total_depths = Counter[Slab]()
        locations = []
        for slab in slabs:
            kind = slab._replace(depth=0)
            start = total_depths[kind]
            locations.append((kind, slice(start, start + slab.depth)))
            total_depths[kind] += slab.depth

        self.tensors: dict[Slab, Tensor] = {}
        for kind, depth in total_depths.items():
            length = size.num_rings if kind.per_ring else size.num_cells
            shape = (depth, length, *kind.shape)
            if device.type == "cpu":
                self.tensors[kind] = host_zeros(shape, kind.dtype)
            else:
                self.tensors[kind] = torch.zeros(shape, dtype=kind.dtype, device=device)
        self._views = [self.tensors[kind][rows] for kind, rows in locations]

    def __getitem__(self, slab: int) -> Tensor:
        """Return a slab's tensor: [depth, num_cells or num_rings, *shape]."""
        return self._views[slab]

    def zero_first_cells(self, count: int) -> None:
        for kind, tensor in self.tensors.items():
            if not kind.per_ring:
                tensor[:, :count].zero_()


def host_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocate zeros in host memory that is committed only when it is first written.

    The memory is in huge pages where the system allows it, because those stream faster.
    """
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
