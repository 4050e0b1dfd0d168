"""What the service asks of `--learn`. This imports no torch."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.memory.scopes import Key, Scopes
from starsd_vllm.protocol.scopes import CONTEXT_LEN

Weights = dict[str, NDArray[Any]]  # an `Adapter` on the host, by its fields' names
# The keys of `Learning.totals`.
TOTALS = ("learned_tokens", "adapter_swaps")

_MULTIPLIERS = np.array([random.Random(n).getrandbits(63) for n in range(CONTEXT_LEN)])


class Base(NamedTuple):
    """The draft model that adapters are made for."""

    identity: str
    vocab_size: int
    hidden_size: int
    shapes: dict[str, tuple[int, ...]]  # of its adapters' weights


def context_keys(tails: NDArray[np.int64]) -> NDArray[np.int64]:
    """[CONTEXT_LEN, n] tokens to n keys, by which a prediction finds the token that followed it."""
    keys: NDArray[np.int64] = _MULTIPLIERS @ (tails + 1)
    return keys >> 26  # the lower bits are not well mixed


class Saved(NamedTuple):
    """An adapter that serves."""

    key: Key
    time: float  # when it began to
    learned_since: float  # the time of the oldest text that has shaped it
    weights: Weights


class AdapterStatus(NamedTuple):
    key: Key
    is_serving: bool
    num_learned: int
    num_swaps: int
    shares_right: tuple[float, float] | None  # lately: the plain model's, and that of what served


class Learning(Protocol):
    """Times are Unix times."""

    base: Base
    totals: dict[str, int]
    num_changes: int  # of `contents`

    def start(self, scopes: Scopes, join: Callable[[Key], int]) -> None:
        """`join` holds a scope, as `Memory.join` does."""

    def assign(self, slot: int, shared: int, own: int, trains: bool) -> None:
        """A session has opened or closed. It may train `own`, and uses `shared` until that wins."""

    def commit(
        self,
        slots: NDArray[np.int64],
        hashes: NDArray[np.int64],
        tokens: NDArray[np.int64],
        times: NDArray[np.float64],
    ) -> None:
        """Tokens that are kept, with their `context_keys` and their requests' times."""

    def forget(self, scopes: list[int]) -> None: ...

    def keep_up(self, time: float) -> None: ...

    def has_work(self) -> bool: ...

    def run_slice(self) -> None:
        """Call it only while no pass is running."""

    def contents(self) -> list[Saved]:
        """Another thread may read them. An adapter that has not changed is the same object."""

    def restore(self, contents: list[Saved], time: float) -> None: ...

    def statuses(self) -> list[AdapterStatus]:
        """Any thread may call this."""
