"""Decides which weights serve, by how often each was right on the same tokens."""

from __future__ import annotations

import enum
import math

import numpy as np
from numpy.typing import ArrayLike

# Harm is found by the end of the next trial, so in twice this many tokens.
NUM_TOKENS = 512
# A clear lead is this many tokens, and this many standard deviations of a lead by luck.
CLEAR_TOKENS = 12
CLEAR_DEVIATIONS = 2.5
# The plain model is the safe choice, so it needs only more than a few lucky guesses.
PLAIN_TOKENS = 4


class Entrant(enum.IntEnum):
    PLAIN = 0
    SERVING = 1
    CANDIDATE = 2


class Trial:
    def __init__(self) -> None:
        self._num_tokens = 0
        self._both_right = np.zeros((len(Entrant), len(Entrant)), np.int64)

    @property
    def is_over(self) -> bool:
        return self._num_tokens >= NUM_TOKENS

    def add(self, plain: ArrayLike, serving: ArrayLike, candidate: ArrayLike) -> None:
        """Whether each was right, token by token."""
        right = np.array([plain, serving, candidate], np.int64)
        self._both_right += right @ right.T
        self._num_tokens += right.shape[1]

    def share_right(self, entrant: Entrant) -> float:
        return float(self._both_right[entrant, entrant] / self._num_tokens)

    def winner(self, *, succeeds: bool) -> Entrant:
        """`succeeds`: the serving weights are an earlier candidate, so that any lead will do."""
        plain, serving, candidate = Entrant
        beats = self._lead(candidate, serving) > 0 if succeeds else self._clear(candidate, serving)
        if beats and self._clear(candidate, plain):
            return candidate
        return plain if self._lead(plain, serving) >= PLAIN_TOKENS else serving

    def _lead(self, a: Entrant, b: Entrant) -> int:
        return int(self._both_right[a, a] - self._both_right[b, b])

    def _clear(self, a: Entrant, b: Entrant) -> bool:
        right = self._both_right
        num_split = right[a, a] + right[b, b] - 2 * right[a, b]
        return self._lead(a, b) >= max(CLEAR_TOKENS, CLEAR_DEVIATIONS * math.sqrt(num_split))
