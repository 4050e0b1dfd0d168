"""The cache's tensors. Which session holds which slot is the source's business."""

from __future__ import annotations

import contextlib
import math
import mmap
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from starsd_vllm.models.batch import RECENT_CELLS


class Slab(NamedTuple):
    """What one layer keeps in each cell, or else with each ring: `depth` arrays of one shape."""

    depth: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    per_ring: bool = False


def kv_slab(num_heads: int, head_dim: int, dtype: torch.dtype) -> Slab:
    """Each head's keys, and then each head's values."""
    return Slab(2 * num_heads, (head_dim,), dtype)


def ring_slab(width: int, dtype: torch.dtype) -> Slab:
    """A layer's latest inputs."""
    return Slab(1, (RECENT_CELLS, width), dtype, per_ring=True)


def bytes_of(slabs: Sequence[Slab], *, per_ring: bool) -> int:
    """The size of one ring with its states, or of one cell, over all layers."""
    own = (slab for slab in slabs if slab.per_ring == per_ring)
    return sum(slab.depth * math.prod(slab.shape) * slab.dtype.itemsize for slab in own)


class CacheSize(NamedTuple):
    """It does not fix a slot's length, so the window can be chosen after passes have been timed."""

    num_cells: int  # a multiple of CELL_ALIGNMENT
    num_rings: int = 0  # A recurrent model has one for each slot, and any other has none.


class Cache:
    """Slabs of one shape share a tensor, in which the C pass finds each layer by its number."""

    def __init__(self, slabs: Sequence[Slab], size: CacheSize, device: torch.device) -> None:
        self.size = size
        self.device = device
        self.is_recurrent = any(slab.per_ring for slab in slabs)
        depths = Counter[Slab]()
        places = []
        for slab in slabs:
            kind = slab._replace(depth=0)
            places.append((kind, slice(depths[kind], depths[kind] + slab.depth)))
            depths[kind] += slab.depth
        self.tensors: dict[Slab, Tensor] = {}
        for kind, depth in depths.items():
            shape = (depth, size.num_rings if kind.per_ring else size.num_cells, *kind.shape)
            self.tensors[kind] = (
                host_zeros(shape, kind.dtype)
                if device.type == "cpu"
                else torch.zeros(shape, dtype=kind.dtype, device=device)
            )
        self._views = [self.tensors[kind][place] for kind, place in places]

    def __getitem__(self, slab: int) -> Tensor:
        """[depth, cells or rings, *shape]"""
        return self._views[slab]

    def zero_first_cells(self, count: int) -> None:
        for kind, tensor in self.tensors.items():
            if not kind.per_ring:
                tensor[:, :count].zero_()


def host_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Memory that is committed when first used, in huge pages, which stream faster."""
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
