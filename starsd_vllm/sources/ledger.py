"""What the service keeps of all sessions and engines, in arrays that its source reads."""

from __future__ import annotations

import math
import mmap
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from starsd_vllm.errors import StarSDError
from starsd_vllm.protocol.messages import MAX_UPDATE_TOKENS

MAX_SESSIONS = 65536
MAX_ENGINES = 4096

# A session has a slot, and an engine an index, in these arrays.
Slots = NDArray[np.int64]
Records = Any  # a NumPy array with named fields

# As in `models/window.py`.
WINDOW = np.dtype(
    [
        ("length", "i4"),  # of the sink and the tail
        ("num_skipped", "i4"),  # between them
        ("num_committed", "i4"),  # the whole history's length, in its engine's tokens
        ("num_loose", "i4"),  # its last tokens, which a translation may yet replace
    ]
)
STATUS = np.dtype(
    [
        ("heard_at", "f8"),
        ("engine", "i4"),
        ("awaited", "?"),  # its engine is waiting for its draft
    ],
    align=True,
)
# The service sets the weights and lets usage fade. A source adds the work that it does, and
# serves next the row with the highest value * weight / usage.
SHARE = np.dtype([("weight", "f8"), ("usage", "f8")])

_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # `mmap` names it from Python 3.13 on


def preallocate(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Zeros that take memory only where they are used."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    except OSError as error:
        raise StarSDError(
            f"cannot reserve {size / 2**30:.1f} GiB of addresses, most of which would stay unused: "
            f"{error.strerror}. Lift `ulimit -v`."
        ) from None
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)


class Ledger(NamedTuple):
    tokens: NDArray[np.uint32]  # [slots, width]: each history's window
    windows: Records
    statuses: Records
    shares: Records

    @classmethod
    def empty(cls, num_slots: int, max_len: int) -> Ledger:
        """A window slides only after an update has been added to it."""
        return cls(
            preallocate((num_slots, max_len + MAX_UPDATE_TOKENS), np.uint32),
            preallocate((num_slots,), WINDOW),
            preallocate((num_slots,), STATUS),
            preallocate((MAX_ENGINES,), SHARE),
        )
