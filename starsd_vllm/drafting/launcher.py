"""Launches a Triton kernel without Triton's dispatch, which is most of a launch's cost to the host.

All that we use of Triton's internals is here. tests/support/absent_gpu.py runs this module against
the real compiler and dispatch.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import triton

IS_INTERPRETED: bool = triton.knobs.runtime.interpret


class Launcher:
    """Launches one kernel, and caches its compiled specializations by a key that the caller gives.

    Triton inspects every argument of every launch to choose a specialization. Here only the key
    chooses. So the key must cover whatever Triton would specialize on and can differ between calls,
    such as the dtypes of the engine's tensors. Every other argument must be the same in each call,
    or be listed in the kernel's `do_not_specialize` or `do_not_specialize_on_alignment`.
    """

    def __init__(self, kernel: Any, num_warps: int) -> None:
        self._kernel = kernel
        self._num_warps = num_warps
        # Triton's interpreter compiles nothing, so under it the values are None.
        self._compiled: dict[Hashable, Any] = {}

    def __call__(self, num_programs: int, key: Hashable, *arguments: Any) -> None:
        """Launch the kernel with all its arguments, constexprs included, in their order."""
        grid = (num_programs, 1, 1)
        compiled = self._compiled.get(key)
        if compiled is None:
            self._compiled[key] = self._kernel[grid](*arguments, num_warps=self._num_warps)
        else:
            compiled[grid](*arguments)
