"""Shared memory with no name. It needs no /dev/shm, and is gone with the last process using it."""

from __future__ import annotations

import ctypes
import math
import mmap
import os

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.mailbox.layout import Layout

Words = NDArray[np.int64]

# Each array starts a cache line, so that no line has two writers.
_ALIGNMENT_WORDS = 16
_MFD_CLOEXEC = 1


class SharedMemory:
    def __init__(self, layout: Layout, fd: int | None = None) -> None:
        """New memory, or that which a parent passed on as `fd`."""
        starts, size = {}, 0
        for name, shape in layout.shapes.items():
            starts[name] = size
            size += math.ceil(math.prod(shape) / _ALIGNMENT_WORDS) * _ALIGNMENT_WORDS
        self.layout = layout
        self.fd = _create(8 * size) if fd is None else fd
        self.words: Words = np.frombuffer(mmap.mmap(self.fd, 8 * size), np.int64)
        self.arrays: dict[str, Words] = {
            name: self.words[starts[name] :][: math.prod(shape)].reshape(shape)
            for name, shape in layout.shapes.items()
        }

    def close(self) -> None:
        os.close(self.fd)


def _create(size: int) -> int:
    # Many builds of Python, such as conda's, lack os.memfd_create.
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"starsd-mailbox", _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    os.ftruncate(fd, size)
    return fd
