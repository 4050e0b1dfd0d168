"""Compiles our numba functions as their modules are imported, and caches the result on disk.

Nothing may compile while we serve, since that would stall a step for seconds. So a function's
parameter types come from its annotations, and it is compiled once, for exactly those types. A
module makes a `Compiler` that knows its types, and decorates each function with `entry` or `inner`.
The module must postpone its annotations, because the types are looked up by their text.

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

# Our compiled code never allocates, so numba need not count references to arrays.
_OPTIONS = {"_nrt": False, "no_cfunc_wrapper": True, "error_model": "numpy"}
_SCALARS = {"bool": numba.boolean, "int": numba.int64, "float": numba.float64}


class Compiler:
    """Provides the decorators for functions that share their types and their cache."""

    def __init__(self, kinds: Mapping[str, Any], sources: Sequence[str], **options: Any) -> None:
        """`kinds` maps the text of an annotation to its numba type. `options` are numba's.

        `sources` are glob patterns, relative to this package, of all the files whose code or
        constants the functions use.
        """
        self._types = _SCALARS | dict(kinds)
        self._options = _OPTIONS | options
        self._cache_dir = _cache_dir_for(sources)

    def inner(self, function: Function) -> Function:
        """Decorate a function that only compiled code calls, with positional arguments."""
        dispatcher = numba.njit(no_cpython_wrapper=True, **self._options)(function)
        declared = _annotations(function)
        resolve = dispatcher.get_call_template

        def resolve_as_declared(argument_types: Any, keywords: Any) -> Any:
            # Left alone, numba would compile the function again for each width of integer and for
            # each constant. An argument keeps its own type only if its annotation is unknown.
            return resolve(list(map(self._types.get, declared, argument_types)), keywords)

        dispatcher.get_call_template = resolve_as_declared
        return cast(Function, dispatcher)

    def entry(self, function: Function) -> Function:
        """Decorate a function that Python calls, and compile it at once or load it from the cache.

        A call whose arguments do not convert to its types raises TypeError, and compiles nothing.
        """
        dispatcher = numba.njit(**self._options)(function)
        # numba reads this global setting as caching is enabled, so we change it only meanwhile.
        previous_dir = numba.config.CACHE_DIR
        numba.config.CACHE_DIR = self._cache_dir
        try:
            dispatcher.enable_caching()
        except RuntimeError:  # No folder is writable, so every start compiles again.
            pass
        finally:
            numba.config.CACHE_DIR = previous_dir
        dispatcher.compile(tuple(self._types[name] for name in _annotations(function)))
        dispatcher.disable_compile()
        return cast(Function, dispatcher)


def _cache_dir_for(sources: Sequence[str]) -> str:
    """Return a folder that is named after the contents of all these files, and of this one.

    numba itself would notice a change only in the file that defines a function.
    """
    paths = [Path(__file__)]
    for pattern in sources:
        matches = list(Path(__file__).parent.glob(pattern))
        assert matches, f"{pattern} matches no file, so a change to it would go unnoticed"
        paths += matches
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths)))
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    root = Path(os.environ.get("NUMBA_CACHE_DIR") or user_cache)
    return str(root / "starsd" / digest.hexdigest()[:16])


def _annotations(function: Function) -> list[str]:
    return [each.annotation for each in inspect.signature(function).parameters.values()]


def pointer_to(item: Any) -> Any:
    """Return a function for compiled code, which turns an address into a pointer to such items."""

    def typed(context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

        return types.CPointer(item)(numba.int64), generate

    return intrinsic(typed)


def by_reference(example: Any) -> Any:
    """Make numba pass named tuples of this class as a single pointer, and return their numba type.

    By default, numba passes every field of a tuple in every call between compiled functions. The
    rest of this module implements the type.
    """
    kind = _Reference(types.NamedTuple(list(map(numba.typeof, example)), type(example)))
    typeof_impl.register(type(example))(lambda value, context: kind)
    return kind


class _Reference(types.Type):
    """The numba type of a pointer to a named tuple, whose own type is `by_value`."""

    def __init__(self, by_value: Any) -> None:
        self.by_value = by_value
        cls = by_value.instance_class
        # numba compares types by name, so each class of tuple needs its own.
        super().__init__(f"{cls.__module__}.{cls.__qualname__}")


@register_model(_Reference)
class _Pointer(datamodel.models.PrimitiveModel):
    """Tells numba to represent a `_Reference` as an LLVM pointer."""

    def __init__(self, models: Any, kind: _Reference) -> None:
        super().__init__(models, kind, models[kind.by_value].get_value_type().as_pointer())


@unbox(_Reference)
def _unbox(kind: _Reference, value: Any, call: Any) -> NativeValue:
    """Copy a Python tuple's fields to the stack, where they last until the call returns."""
    fields = call.unbox(kind.by_value, value)
    pointer = cgutils.alloca_once_value(call.builder, fields.value)
    return NativeValue(pointer, fields.is_error, fields.cleanup)


@templates.infer_getattr
class _Fields(templates.AttributeTemplate):
    """Tells numba the type of each field of a `_Reference`."""

    key = _Reference

    def generic_resolve(self, kind: _Reference, name: str) -> Any:
        return kind.by_value.types[kind.by_value.fields.index(name)]


@imputils.lower_getattr_generic(_Reference)
def _field(context: Any, builder: Any, kind: _Reference, pointer: Any, name: str) -> Any:
    """Generate the code that reads one field through the pointer."""
    index = kind.by_value.fields.index(name)
    return builder.load(cgutils.gep_inbounds(builder, pointer, 0, index))
