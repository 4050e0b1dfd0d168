"""Launches a Triton kernel without its dispatch, which is most of a launch's cost to the host.

All that we use of Triton's internals is here. tests/support/absent_gpu.py runs it against the real
compiler and dispatch.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import triton

IS_INTERPRETED: bool = triton.knobs.runtime.interpret


class Launcher:
    """Triton looks at every argument to choose among a kernel's compiled forms.

    Here only the caller's `form` chooses, such as the dtypes of the engine's tensors. So each other
    argument must be the same in every call, or be one that the kernel does not specialize on.
    """

    def __init__(self, kernel: Any, num_warps: int) -> None:
        self._kernel = kernel
        self._num_warps = num_warps
        self._compiled: dict[Hashable, Any] = {}  # None under the interpreter

    def __call__(self, num_programs: int, form: Hashable, *arguments: Any) -> None:
        grid = (num_programs, 1, 1)
        if (compiled := self._compiled.get(form)) is None:
            self._compiled[form] = self._kernel[grid](*arguments, num_warps=self._num_warps)
        else:
            compiled[grid](*arguments)
