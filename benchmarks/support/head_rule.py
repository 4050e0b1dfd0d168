"""`mailbox/head_kernels.py` on the host, where it is fast enough for a replay.

tests/mailbox/test_head.py holds the two equal.
"""

from typing import NamedTuple

import numpy as np

from starsd_vllm.drafting import loops, mixer
from starsd_vllm.drafting.mixer import MAX_LOG_ODDS, MIN_LOG_PROB, NUM_LEVELS
from starsd_vllm.protocol.tokens import pack, unpack

_KINDS = np.zeros((loops.MAX_CANDIDATES, mixer.NUM_GROUPS + 1), np.int64)
_SCRATCH = np.zeros(loops.SCRATCH_SHAPE, np.int64)
_NO_MODEL = np.zeros((0, 1), np.int32), np.zeros((0, 1), np.float32)
_SPARE = np.zeros((1, loops.MAX_CANDIDATES), np.float32)


def continued(drafter, slot, tokens, k):
    """What the drafter adds to these tokens, up to k in all, and its confidences out of 255."""
    count = len(tokens)
    [(drafted, confidences, _)] = drafter.draft([slot], k, [(pack(tokens), b"\xff" * count)])
    return unpack(drafted)[count:], list(confidences[count:])


def swapped(drafter, slot, head_tokens, k):
    """Beside a head whose logits are hidden: the draft, and our confidences, or else None."""
    tokens = []
    confidences = []
    for theirs in head_tokens:
        ours, sure = continued(drafter, slot, tokens, len(tokens) + 1)
        swaps = bool(sure) and sure[0] >= mixer.MIN_SWAP
        tokens += ours if swaps else [theirs]
        confidences += sure if swaps else [None]
        if tokens[-1] != theirs:
            break
    more, sure = continued(drafter, slot, tokens, k)
    return tokens + more, confidences + sure


class Place(NamedTuple):
    """Of each candidate."""

    ids: np.ndarray
    log_probs: np.ndarray  # on the scale of the head's own
    chances: np.ndarray
    features: np.ndarray


class Weights:
    """One engine's."""

    def __init__(self):
        self.values = np.array(mixer.HEAD_WEIGHTS)
        self._squares = np.full_like(self.values, mixer.INITIAL_SQUARES)

    def mix(self, drafter, slot, tokens, log_probs_of):
        """The candidates that may follow these tokens. `log_probs_of` gives the head's opinion."""
        given = np.array(tokens, np.uint32), *_NO_MODEL, _KINDS, _SPARE, _SCRATCH
        count = loops.explain(drafter.states, slot, *given)
        ids = _SCRATCH[loops.TOKENS, :count].copy()
        kinds = _KINDS[:count]
        scores = np.append(mixer.ALONE[kinds].sum(1), mixer.ALONE[_KINDS[count, 0]])
        odds = mixer.ODDS[np.minimum(scores.max() - scores, len(mixer.ODDS) - 1)].astype(float)
        log_odds = np.log((odds[:-1] + 1) / (odds.sum() - odds[:-1] + 1))
        own, theirs = np.divmod(kinds[:, -1] - mixer.LEVEL_WEIGHTS_AT, NUM_LEVELS)
        heads = log_probs_of(ids)
        rest = 1 - np.exp(heads).sum()
        is_absent = heads == -np.inf
        heads = np.maximum(heads, MIN_LOG_PROB)
        log_odds = log_odds.clip(-MAX_LOG_ODDS, MAX_LOG_ODDS)
        columns = log_odds / 2, np.maximum(log_odds - 1, 0) / 2, -1 - heads / 2, is_absent
        features = np.stack([np.ones(count), *columns, own / 4, theirs / 4, np.zeros(count)], 1)
        odds = np.exp(log_probs := heads + features @ self.values)
        return Place(
            ids, log_probs, odds / (odds.sum() + max(rest, np.exp(MIN_LOG_PROB))), features
        )

    def learn(self, lessons):
        """From one step's places, each with the token that the target said there."""
        gradient = sum(
            ((each.ids == said) - each.chances) @ each.features for each, said in lessons
        )
        if np.any(gradient):
            self._squares = mixer.SQUARES_DECAY * self._squares + gradient**2
            self.values += (
                mixer.HEAD_LEARNING_RATE * gradient / np.sqrt(self._squares + mixer.INITIAL_SQUARES)
            )
