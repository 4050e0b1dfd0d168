"""What code without torch needs to know of adapters."""

from __future__ import annotations

from typing import Any, NamedTuple

from numpy.typing import NDArray

Weights = dict[str, NDArray[Any]]  # an `Adapter` on the host, by its fields' names


class Base(NamedTuple):
    """The draft model that adapters are made for."""

    identity: str
    vocab_size: int
    hidden_size: int
    shapes: dict[str, tuple[int, ...]]  # of its adapters' weights
