"""Compiles loops with numba as they are imported, and keeps the result for the next start."""

from __future__ import annotations

import hashlib
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# Nothing allocates, so numba need not count references to arrays.
_OPTIONS = {"_nrt": False, "no_cfunc_wrapper": True, "error_model": "numpy"}
_SCALARS = {"bool": numba.boolean, "int": numba.int64, "float": numba.float64}


class Compiler:
    def __init__(self, types: Mapping[str, Any], sources: Sequence[str], **options: Any) -> None:
        """`types` are by annotation. `sources` match the files whose code or constants are used.

        numba would notice changes to a function's own file only, so the cache is named after all.
        """
        self._types, self._options = _SCALARS | dict(types), _OPTIONS | options
        paths = [path for pattern in sources for path in Path(__file__).parent.glob(pattern)]
        digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths)))
        home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        root = Path(os.environ.get("NUMBA_CACHE_DIR") or home)
        self._folder = str(root / "starsd" / digest.hexdigest()[:16])

    def inner(self, function: Function) -> Function:
        """For functions that only compiled code calls."""
        dispatcher = numba.njit(no_cpython_wrapper=True, **self._options)(function)
        declared, resolve = _annotations(function), dispatcher.get_call_template
        # Or it would be compiled anew for each width of integer and for each constant.
        dispatcher.get_call_template = lambda types, keywords: resolve(
            list(map(self._types.get, declared, types)), keywords
        )
        return cast(Function, dispatcher)

    def entry(self, function: Function) -> Function:
        """For functions that Python calls. They are compiled at import, and never while serving."""
        dispatcher = numba.njit(**self._options)(function)
        theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, self._folder
        try:
            dispatcher.enable_caching()
        except RuntimeError:  # no folder is writable, so each start compiles
            pass
        finally:
            numba.config.CACHE_DIR = theirs
        dispatcher.compile(tuple(self._types[name] for name in _annotations(function)))
        dispatcher.disable_compile()
        return cast(Function, dispatcher)


def _annotations(function: Function) -> list[str]:
    return [each.annotation for each in inspect.signature(function).parameters.values()]
