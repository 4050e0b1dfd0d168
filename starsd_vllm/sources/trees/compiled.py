"""Compiles this package's loops with numba. Their indices are checked."""

from __future__ import annotations

import numba

from starsd_vllm.compiling import Compiler, by_reference
from starsd_vllm.sources.trees.state import State

TYPES = {
    "State": by_reference(State.example()),  # by value it would be over a hundred words
    "Slots": numba.int64[::1],
    "Counts": numba.int64[::1],
    "NDArray[np.int64]": numba.int64[:, ::1],
    "NDArray[np.int32]": numba.int32[:, ::1],
    "NDArray[np.float32]": numba.float32[:, ::1],
    "NDArray[np.float64]": numba.float64[::1],
    "NDArray[np.uint32]": numba.uint32[::1],
    "NDArray[np.uint8]": numba.uint8[::1],
}
SOURCES = ["sources/*.py", "sources/trees/*.py", "protocol/*.py", "cost.py"]
SOURCES += ["models/batch.py", "models/interface.py", "models/window.py", "drafting/noise.py"]

_COMPILER = Compiler(TYPES, SOURCES, boundscheck=True)
inner = _COMPILER.inner
entry = _COMPILER.entry
