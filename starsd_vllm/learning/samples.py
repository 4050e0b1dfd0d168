"""What is learned from: rows that were drafted anyway, and the tokens that targets said there."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.models.interface import NUM_CANDIDATES, Candidates

NUM_UNCONFIRMED = 16384  # for all adapters
CAPACITY = 8192  # for each
# If training falls further behind, it goes on from the newest. The others can still be drawn.
MAX_FRESH = 512

Records = Any  # a NumPy array with named fields


def _records(count: int, hidden_size: int) -> Records:
    fields = [
        ("key", "i8"),
        ("token", "i4"),  # the target's
        ("served", "i4"),  # the best candidate, after any adapter
        ("ids", "i4", (NUM_CANDIDATES,)),  # these three are the plain model's, as in `PlainRows`
        ("probs", "f4", (NUM_CANDIDATES,)),
        ("hidden", "f2", (hidden_size,)),
    ]
    return np.zeros(count, fields)


class Unconfirmed:
    """Rows by key, until a target gets to their places. A later row may take an earlier's room."""

    def __init__(self, hidden_size: int) -> None:
        self._records = _records(NUM_UNCONFIRMED, hidden_size)

    def add(
        self,
        keys: NDArray[np.int64],
        hidden: NDArray[Any],
        plain: Candidates,
        served: NDArray[np.int32],
    ) -> None:
        new = np.zeros(len(keys), self._records.dtype)
        new["key"] = keys
        new["hidden"] = hidden
        new["served"] = served
        new["ids"], new["probs"] = plain
        self._records[keys % NUM_UNCONFIRMED] = new

    def confirm(
        self, keys: NDArray[np.int64], tokens: NDArray[np.int64]
    ) -> tuple[NDArray[np.bool_], Records]:
        """Whether each key has a row, and those rows as samples."""
        at = keys % NUM_UNCONFIRMED
        found = self._records["key"][at] == keys
        samples = self._records[at[found]]
        samples["token"] = tokens[found]
        return found, samples


class Samples:
    """One adapter's newest. A sample is fresh until it is taken, and is never drawn before that."""

    def __init__(self, hidden_size: int) -> None:
        self._records = _records(CAPACITY, hidden_size)
        self._first = self._first_fresh = self._end = 0  # counted from the first ever added
        self._random = np.random.default_rng(0)

    @property
    def num_fresh(self) -> int:
        return self._end - self._first_fresh

    def add(self, samples: Records) -> None:
        samples = samples[-CAPACITY:]
        self._records[self._span(self._end, self._end + len(samples))] = samples
        self._end += len(samples)
        self._first = max(self._first, self._end - CAPACITY)
        self._first_fresh = max(self._first_fresh, self._end - MAX_FRESH)

    def take_fresh(self, count: int) -> Records:
        start = self._first_fresh
        self._first_fresh = min(self._first_fresh + count, self._end)
        return self._records[self._span(start, self._first_fresh)]

    def draw(self, count: int) -> Records:
        """At random. There are none if newer samples have pushed out all that were taken."""
        if self._first == self._first_fresh:
            return self._records[:0]
        return self._records[
            self._random.integers(self._first, self._first_fresh, count) % CAPACITY
        ]

    def _span(self, start: int, end: int) -> NDArray[np.int64]:
        return np.arange(start, end) % CAPACITY
