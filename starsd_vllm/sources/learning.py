"""What the memory and the service ask of `--learn`. This imports no torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.learning.base import Base, Weights
from starsd_vllm.sources.ledger import Slots
from starsd_vllm.sources.scopes import Key, Scopes

# The keys of `Learning.totals`.
TOTALS = ("learned_tokens", "adapter_swaps")


class Saved(NamedTuple):
    """An adapter that serves."""

    key: Key
    time: float  # when it began to
    learned_since: float  # the time of the oldest text that has shaped it
    weights: Weights


class Standing(NamedTuple):
    key: Key
    is_serving: bool
    num_learned: int
    num_swaps: int
    shares_right: tuple[float, float] | None  # lately: the plain model's, and that of what served


class Learning(Protocol):
    """The memory calls it, since that decides whose an answer is. Times are Unix times."""

    base: Base
    totals: dict[str, int]
    num_changes: int  # of `contents`

    def start(self, scopes: Scopes, join: Callable[[Key], int]) -> None:
        """`join` holds a scope, as `Memory.join` does."""

    def assign(self, slot: int, shared: int, own: int, trains: bool) -> None:
        """A session has opened or closed. It may train `own`, and uses `shared` until that wins."""

    def commit(
        self,
        slots: Slots,
        hashes: NDArray[np.int64],
        tokens: NDArray[np.int64],
        times: NDArray[np.float64],
    ) -> None:
        """Tokens that are kept, with their longest contexts' hashes and their requests' times."""

    def forget(self, scopes: list[int]) -> None: ...

    def keep_up(self, time: float) -> None: ...

    def has_work(self) -> bool: ...

    def run_slice(self) -> None:
        """Call it only while no pass is running."""

    def contents(self) -> list[Saved]:
        """Another thread may read them. An adapter that has not changed is the same object."""

    def restore(self, contents: list[Saved], time: float) -> None: ...

    def standings(self) -> list[Standing]:
        """Any thread may call this."""
