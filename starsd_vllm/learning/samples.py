"""Training samples: rows that were drafted anyway, each with the token that the target said there.

A row waits in `Unconfirmed` from its pass until its target commits a token after the same context.
It then becomes a sample, and joins the `Samples` of its scope's adapter. A row whose context the
target never says is not confirmed, and is overwritten in time.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.models.interface import NUM_CANDIDATES, Candidates

NUM_UNCONFIRMED = 16384  # rows, for all adapters together
CAPACITY = 8192  # samples, for each adapter
# If training falls further behind than this, it skips to the newest samples. The skipped ones can
# still be drawn.
MAX_FRESH = 512

Records = Any  # a NumPy array with the named fields of `_records`


def _records(count: int, hidden_size: int) -> Records:
    fields = [
        ("key", "i8"),  # the key under which the row waits
        ("token", "i4"),  # what the target said, once the row is confirmed
        ("served", "i4"),  # the best candidate, after any adapter
        # These three are the plain model's, as in `PlainRows`.
        ("ids", "i4", (NUM_CANDIDATES,)),
        ("probs", "f4", (NUM_CANDIDATES,)),
        ("hidden", "f2", (hidden_size,)),
    ]
    return np.zeros(count, fields)


class Unconfirmed:
    """The rows whose targets have yet to say their tokens, in a hash table by key.

    A row overwrites any earlier one in the same bucket.
    """

    def __init__(self, hidden_size: int) -> None:
        self._records = _records(NUM_UNCONFIRMED, hidden_size)

    def add(
        self,
        keys: NDArray[np.int64],  # [rows]
        hidden: NDArray[Any],  # [rows, hidden]
        plain: Candidates,  # [rows, NUM_CANDIDATES]
        served: NDArray[np.int32],  # [rows]: the best candidate, after any adapter
    ) -> None:
        new = np.zeros(len(keys), self._records.dtype)
        new["key"] = keys
        new["hidden"] = hidden
        new["served"] = served
        new["ids"] = plain.ids
        new["probs"] = plain.probs
        self._records[keys % NUM_UNCONFIRMED] = new

    def confirm(
        self, keys: NDArray[np.int64], tokens: NDArray[np.int64]
    ) -> tuple[NDArray[np.bool_], Records]:
        """Look up the rows that predicted these tokens, by the keys of the tokens' contexts.

        Return whether each key has a row, and copies of those rows with their tokens filled in.
        """
        buckets = keys % NUM_UNCONFIRMED
        is_found = self._records["key"][buckets] == keys
        samples = self._records[buckets[is_found]]
        samples["token"] = tokens[is_found]
        return is_found, samples


class Samples:
    """One adapter's newest samples, in a ring.

    A sample is *fresh* until `take_fresh` has returned or skipped it, and `draw` never returns a
    fresh one. So a trial on fresh samples sees only tokens that no weights were trained on.
    """

    def __init__(self, hidden_size: int) -> None:
        self._records = _records(CAPACITY, hidden_size)
        # Samples are numbered from the first that was ever added. The ring has those from `_first`
        # up to `_end`, and those from `_first_fresh` on are fresh.
        self._first = 0
        self._first_fresh = 0
        self._end = 0
        self._random = np.random.default_rng(0)

    @property
    def num_fresh(self) -> int:
        return self._end - self._first_fresh

    def add(self, samples: Records) -> None:
        samples = samples[-CAPACITY:]
        self._records[_ring_indices(self._end, self._end + len(samples))] = samples
        self._end += len(samples)
        self._first = max(self._first, self._end - CAPACITY)
        self._first_fresh = max(self._first_fresh, self._end - MAX_FRESH)

    def take_fresh(self, count: int) -> Records:
        """Return the oldest fresh samples, at most `count`. They are no longer fresh afterwards."""
        start = self._first_fresh
        self._first_fresh = min(self._first_fresh + count, self._end)
        return self._records[_ring_indices(start, self._first_fresh)]

    def draw(self, count: int) -> Records:
        """Pick `count` samples at random from those that are not fresh, or none if all are."""
        if self._first == self._first_fresh:
            return self._records[:0]
        numbers = self._random.integers(self._first, self._first_fresh, count)
        return self._records[numbers % CAPACITY]


def _ring_indices(start: int, end: int) -> NDArray[np.int64]:
    return np.arange(start, end) % CAPACITY
