"""A draft model's likeliest next tokens, recorded once for each token of some answers.

The simulated device sees only what a real one would: the tokens in its KV cache, and their
positions. So a record is found by its position and the tokens that lead up to it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.models.interface import Candidates

# The tokens in a key. A default window always has as many in its tail.
KEY_TOKENS = 32
_MULTIPLIERS = np.random.default_rng(0).integers(1 << 64, size=KEY_TOKENS, dtype=np.uint64)

Keys = NDArray[np.uint64]


def keys_of(tails: NDArray[np.integer], positions: NDArray[np.integer]) -> Keys:
    """`tails` is [rows, KEY_TOKENS], with the newest token first. Zeros precede a text."""
    return np.asarray(tails.astype(np.uint64) @ _MULTIPLIERS + positions.astype(np.uint64))


def keys_in(text: Sequence[int], positions: NDArray[np.int64]) -> Keys:
    padded = np.pad(np.asarray(text, np.uint32), (KEY_TOKENS - 1, 0))
    windows = np.lib.stride_tricks.sliding_window_view(padded, KEY_TOKENS)
    return keys_of(windows[positions, ::-1], positions)


class RecordedCandidates(NamedTuple):
    keys: Keys  # sorted
    ids: NDArray[np.int32]  # [keys, NUM_CANDIDATES]
    probs: NDArray[np.float32]

    @classmethod
    def of(cls, parts: Iterable[tuple[Keys, Candidates]]) -> RecordedCandidates:
        all_keys, found = zip(*parts, strict=True)
        keys, rows = np.unique(np.concatenate(all_keys), return_index=True)
        ids = np.concatenate([each.ids for each in found])
        probs = np.concatenate([each.probs for each in found])
        return cls(keys, ids[rows], probs[rows])

    def look_up(self, keys: Keys) -> Candidates:
        """A guess that has left its answer has no record, and gets an unrelated one.

        No target accepts such a guess. But it looks as confident as any other, so the service
        cannot tell that it is wrong, and spends as much on it as it really would.
        """
        rows = self.keys.searchsorted(keys) % len(self.keys)
        return Candidates(self.ids[rows], self.probs[rows])
