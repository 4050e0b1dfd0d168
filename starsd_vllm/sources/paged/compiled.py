"""Compiles this package's loops with numba."""

from __future__ import annotations

import hashlib
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

from starsd_vllm.sources.paged.by_reference import StateType

Function = TypeVar("Function", bound=Callable[..., Any])

# Indices are checked. Nothing allocates, so numba need not count references to arrays.
_OPTIONS = {"boundscheck": True, "_nrt": False, "no_cfunc_wrapper": True, "error_model": "numpy"}
_TYPES = {
    "State": StateType(),
    "bool": numba.boolean,
    "int": numba.int64,
    "float": numba.float64,
    "Slots": numba.int64[::1],
    "Counts": numba.int64[::1],
    "NDArray[np.int64]": numba.int64[:, ::1],
    "NDArray[np.int32]": numba.int32[:, ::1],
    "NDArray[np.float32]": numba.float32[:, ::1],
    "NDArray[np.uint32]": numba.uint32[::1],
    "NDArray[np.uint8]": numba.uint8[::1],
}


def _cache_folder() -> Path:
    """numba would notice changes to a function's own file only, so this is named after them all."""
    package = Path(__file__).parents[2]
    # The constants that the loops import are compiled into them.
    patterns = ["sources/*.py", "sources/paged/*.py", "protocol/*.py", "cost.py"]
    patterns += ["models/batch.py", "models/candidates.py"]
    paths = [path for pattern in patterns for path in package.glob(pattern)]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths)))
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.environ.get("NUMBA_CACHE_DIR") or home) / "starsd" / digest.hexdigest()[:16]


_CACHE_FOLDER = str(_cache_folder())


def _annotations(function: Function) -> list[str]:
    return [each.annotation for each in inspect.signature(function).parameters.values()]


def inner(function: Function) -> Function:
    """For functions that only compiled code calls."""
    dispatcher = numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)
    declared, resolve = _annotations(function), dispatcher.get_call_template
    # Or it would be compiled anew for each width of integer and for each constant.
    dispatcher.get_call_template = lambda types, keywords: resolve(
        list(map(_TYPES.get, declared, types)), keywords
    )
    return cast(Function, dispatcher)


def entry(function: Function) -> Function:
    """For functions that Python calls. They are compiled at import, and never while serving."""
    dispatcher = numba.njit(**_OPTIONS)(function)
    theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _CACHE_FOLDER
    try:
        dispatcher.enable_caching()
    except RuntimeError:  # no folder is writable, so each start compiles
        pass
    finally:
        numba.config.CACHE_DIR = theirs
    dispatcher.compile(tuple(_TYPES[name] for name in _annotations(function)))
    dispatcher.disable_compile()
    return cast(Function, dispatcher)
