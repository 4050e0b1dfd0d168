"""Compiles loops with numba as they are imported, and keeps the result for the next start.

All that we use of numba's internals is here, and tests/test_compiling.py checks each part.
"""

from __future__ import annotations

import hashlib
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import cgutils, datamodel, imputils, types
from numba.core.typing import templates
from numba.extending import NativeValue, intrinsic, register_model, typeof_impl, unbox

Function = TypeVar("Function", bound=Callable[..., Any])

# Nothing allocates, so numba need not count references to arrays.
_OPTIONS = {"_nrt": False, "no_cfunc_wrapper": True, "error_model": "numpy"}
_SCALARS = {"bool": numba.boolean, "int": numba.int64, "float": numba.float64}


class Compiler:
    def __init__(self, kinds: Mapping[str, Any], sources: Sequence[str], **options: Any) -> None:
        """`kinds` are types by annotation. `sources` match the files that the code uses.

        numba would notice changes to a function's own file only, so the cache is named after all.
        """
        self._types = _SCALARS | dict(kinds)
        self._options = _OPTIONS | options
        paths = []
        for pattern in sources:
            matches = list(Path(__file__).parent.glob(pattern))
            assert matches, f"{pattern} matches no file, so a change to it would go unnoticed"
            paths += matches
        digest = hashlib.sha256(
            b"".join(path.read_bytes() for path in sorted([*paths, Path(__file__)]))
        )
        home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        root = Path(os.environ.get("NUMBA_CACHE_DIR") or home)
        self._folder = str(root / "starsd" / digest.hexdigest()[:16])

    def inner(self, function: Function) -> Function:
        """For functions that only compiled code calls."""
        dispatcher = numba.njit(no_cpython_wrapper=True, **self._options)(function)
        declared = _annotations(function)
        resolve = dispatcher.get_call_template
        # Or it would be compiled anew for each width of integer and for each constant.
        dispatcher.get_call_template = lambda given, keywords: resolve(
            list(map(self._types.get, declared, given)), keywords
        )
        return cast(Function, dispatcher)

    def entry(self, function: Function) -> Function:
        """For functions that Python calls. They are compiled at import, and never while serving."""
        dispatcher = numba.njit(**self._options)(function)
        theirs = numba.config.CACHE_DIR
        numba.config.CACHE_DIR = self._folder
        try:
            dispatcher.enable_caching()
        except RuntimeError:  # no folder is writable, so each start compiles
            pass
        finally:
            numba.config.CACHE_DIR = theirs
        dispatcher.compile(tuple(self._types[name] for name in _annotations(function)))
        dispatcher.disable_compile()
        return cast(Function, dispatcher)


def pointer_to(item: Any) -> Any:
    """A function for compiled code, which turns an address into a pointer to such items."""

    def typed(context: Any, address: Any) -> Any:
        def cast_it(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

        return types.CPointer(item)(numba.int64), cast_it

    return intrinsic(typed)


def by_reference(example: Any) -> Any:
    """Have numba pass named tuples like this one as a single pointer. Return their type."""
    kind = _Reference(types.NamedTuple(list(map(numba.typeof, example)), type(example)))
    typeof_impl.register(type(example))(lambda value, context: kind)
    return kind


class _Reference(types.Type):
    def __init__(self, by_value: Any) -> None:
        self.by_value = by_value
        named = by_value.instance_class
        super().__init__(f"{named.__module__}.{named.__qualname__}")  # Types are equal by name.


@register_model(_Reference)
class _Pointer(datamodel.models.PrimitiveModel):
    def __init__(self, models: Any, kind: _Reference) -> None:
        super().__init__(models, kind, models[kind.by_value].get_value_type().as_pointer())


@unbox(_Reference)
def _unbox(kind: _Reference, value: Any, call: Any) -> NativeValue:
    """The copy lives on the stack until the call from Python returns."""
    fields = call.unbox(kind.by_value, value)
    pointer = cgutils.alloca_once_value(call.builder, fields.value)
    return NativeValue(pointer, fields.is_error, fields.cleanup)


@templates.infer_getattr
class _Fields(templates.AttributeTemplate):
    key = _Reference

    def generic_resolve(self, kind: _Reference, name: str) -> Any:
        return kind.by_value.types[kind.by_value.fields.index(name)]


@imputils.lower_getattr_generic(_Reference)
def _field(context: Any, builder: Any, kind: _Reference, pointer: Any, name: str) -> Any:
    return builder.load(cgutils.gep_inbounds(builder, pointer, 0, kind.by_value.fields.index(name)))


def _annotations(function: Function) -> list[str]:
    return [each.annotation for each in inspect.signature(function).parameters.values()]
