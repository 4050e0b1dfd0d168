"""What the service asks of `--learn`. This module imports no torch."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.memory.scopes import Key, Scopes
from starsd_vllm.protocol.scopes import CONTEXT_LEN

Weights = dict[str, NDArray[Any]]  # an `Adapter` on the host, by its fields' names

_MULTIPLIERS = np.array([random.Random(n).getrandbits(63) for n in range(CONTEXT_LEN)])
# The low bits of a sum of products are not well mixed, so a key leaves out this many.
_UNMIXED_BITS = 26


def context_keys(tails: NDArray[np.int64]) -> NDArray[np.int64]:
    """Hash n contexts, given as [CONTEXT_LEN, n] tokens, to n keys.

    A row is stored under the key of the tokens before its prediction. When the target commits a
    token after the same ones, the key finds the row again.
    """
    keys: NDArray[np.int64] = _MULTIPLIERS @ (tails + 1)
    return keys >> _UNMIXED_BITS


class BaseModel(NamedTuple):
    """The draft model that adapters are made for."""

    identity: str  # a digest of its weights: see `trainer.identity_of`
    vocab_size: int
    hidden_size: int
    shapes: dict[str, tuple[int, ...]]  # of an adapter's `Weights`


class Saved(NamedTuple):
    """An adapter that serves, with all that its file holds."""

    key: Key  # its scope
    time: float  # when it began to serve
    learned_since: float  # the time of the oldest text that has shaped it
    weights: Weights


class AdapterStatus(NamedTuple):
    """What the service reports about one scope's adapter."""

    key: Key
    is_serving: bool
    num_learned: int  # the tokens that it has trained on
    num_swaps: int  # how often its weights have begun to serve, or have been withdrawn
    # The part of the recent tokens that the plain model foresaw, and the part that whatever served
    # foresaw. It is None until there have been enough tokens.
    accuracies: tuple[float, float] | None


class Learning(Protocol):
    """One draft model's adapters. Scopes are given by their numbers, and times are Unix times."""

    base: BaseModel
    totals: dict[str, int]  # by the names in `sources/interface.py: LEARNING_TOTALS`
    num_changes: int  # how often the result of `contents` has changed

    def start(self, scopes: Scopes, join: Callable[[Key], int]) -> None:
        """Connect to the service's scopes. `join` holds a scope and returns its number."""

    def assign(self, slot: int, shared: int, own: int, trains: bool) -> None:
        """Say which adapters a session uses, when it opens or closes.

        It uses that of its `own` scope, or that of the wider scope `shared` while its own does not
        serve. With `trains`, its tokens train the adapter of `own`.
        """

    def commit(
        self,
        slots: NDArray[np.int64],
        hashes: NDArray[np.int64],
        tokens: NDArray[np.int64],
        times: NDArray[np.float64],
    ) -> None:
        """Report tokens that targets have said and that may be trained on.

        Each has its session's slot, the `context_keys` of the tokens before it, and the time at
        which its request began.
        """

    def forget(self, scopes: list[int]) -> None:
        """Erase these scopes' adapters and their training samples."""

    def keep_up(self, time: float) -> None:
        """Note the current time, and erase the adapters whose oldest text has expired."""

    def has_work(self) -> bool:
        """Whether `run_slice` has anything to do."""

    def run_slice(self) -> None:
        """Run the next short slice of training. Call this only while no pass is running."""

    def contents(self) -> list[Saved]:
        """The adapters that serve. Another thread may read the result.

        An adapter that has not changed since the last call is the same object again.
        """

    def restore(self, contents: list[Saved], time: float) -> None:
        """Let saved adapters serve, as many as there is capacity for. `time` is the current one."""

    def statuses(self) -> list[AdapterStatus]:
        """The status of each adapter that trains or serves. Any thread may call this."""
