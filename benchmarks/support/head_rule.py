"""A NumPy model of `mailbox/head_kernels.py`, which is fast enough for a replay on the host.

tests/mailbox/test_head.py checks that the two agree.
"""

from typing import NamedTuple

import numpy as np

from starsd_vllm.drafting import loops, mixer
from starsd_vllm.drafting.mixer import MAX_LOG_ODDS, MIN_LOG_PROB, NUM_LEVELS
from starsd_vllm.protocol.tokens import pack, unpack

_WEIGHT_INDICES = np.zeros((loops.MAX_CANDIDATES, mixer.NUM_GROUPS + 1), np.int64)
_SCRATCH = np.zeros(loops.SCRATCH_SHAPE, np.int64)
_NO_MODEL_IDS = np.zeros((0, 1), np.int32)
_NO_MODEL_PROBS = np.zeros((0, 1), np.float32)
_STRENGTHS = np.zeros((1, loops.MAX_CANDIDATES), np.float32)


def continued(drafter, slot, tokens, k):
    """Return the tokens that the drafter adds, up to k in all, and their confidences out of 255."""
    count = len(tokens)
    [(drafted, confidences, _)] = drafter.draft([slot], k, [(pack(tokens), b"\xff" * count)])
    return unpack(drafted)[count:], list(confidences[count:])


def swapped(drafter, slot, head_tokens, k):
    """Draft beside a head whose logits are hidden, and return the tokens and their confidences.

    Our token replaces the head's where the drafter is sure enough, and the head's later tokens are
    dropped if the two differ. A token that stays the head's has a confidence of None.
    """
    tokens = []
    confidences = []
    for theirs in head_tokens:
        ours, our_confidences = continued(drafter, slot, tokens, len(tokens) + 1)
        if our_confidences and our_confidences[0] >= mixer.MIN_SWAP:
            tokens += ours
            confidences += our_confidences
        else:
            tokens.append(theirs)
            confidences.append(None)
        if tokens[-1] != theirs:
            break
    more, our_confidences = continued(drafter, slot, tokens, k)
    return tokens + more, confidences + our_confidences


class Candidates(NamedTuple):
    """Our candidates at one position of a draft. Each array has an entry for each candidate."""

    ids: np.ndarray
    log_probs: np.ndarray  # on the scale of the head's own
    chances: np.ndarray
    features: np.ndarray


class Weights:
    """One engine's weights for the features that `mixer.HEAD_WEIGHTS` lists."""

    def __init__(self):
        self.values = np.array(mixer.HEAD_WEIGHTS)
        self._squares = np.full_like(self.values, mixer.INITIAL_SQUARES)

    def mix(self, drafter, slot, tokens, log_probs_of):
        """Score the candidates that may follow `tokens`.

        `log_probs_of(ids)` gives the head's log-probabilities of those ids.
        """
        drafted = np.array(tokens, np.uint32)
        count = loops.explain(
            drafter.states,
            slot,
            drafted,
            _NO_MODEL_IDS,
            _NO_MODEL_PROBS,
            _WEIGHT_INDICES,
            _STRENGTHS,
            _SCRATCH,
        )
        ids = _SCRATCH[loops.TOKENS, :count].copy()
        weight_indices = _WEIGHT_INDICES[:count]
        scores = np.append(
            mixer.ALONE[weight_indices].sum(1), mixer.ALONE[_WEIGHT_INDICES[count, 0]]
        )
        odds = mixer.ODDS[np.minimum(scores.max() - scores, len(mixer.ODDS) - 1)].astype(float)
        log_odds = np.log((odds[:-1] + 1) / (odds.sum() - odds[:-1] + 1))
        history_level, answers_level = np.divmod(
            weight_indices[:, -1] - mixer.LEVEL_WEIGHTS_AT, NUM_LEVELS
        )
        head_log_probs = log_probs_of(ids)
        rest = 1 - np.exp(head_log_probs).sum()
        is_absent = head_log_probs == -np.inf
        head_log_probs = np.maximum(head_log_probs, MIN_LOG_PROB)
        log_odds = log_odds.clip(-MAX_LOG_ODDS, MAX_LOG_ODDS)
        columns = [
            np.ones(count),
            log_odds / 2,
            np.maximum(log_odds - 1, 0) / 2,
            -1 - head_log_probs / 2,
            is_absent,
            history_level / 4,
            answers_level / 4,
            np.zeros(count),  # No candidate is a guess's token, since there are no guesses here.
        ]
        features = np.stack(columns, 1)
        log_probs = head_log_probs + features @ self.values
        odds = np.exp(log_probs)
        chances = odds / (odds.sum() + max(rest, np.exp(MIN_LOG_PROB)))
        return Candidates(ids, log_probs, chances, features)

    def learn(self, samples):
        """Train on one step's samples, each of which is `Candidates` and the target's token."""
        gradient = sum(
            ((each.ids == token) - each.chances) @ each.features for each, token in samples
        )
        if np.any(gradient):
            self._squares = mixer.SQUARES_DECAY * self._squares + gradient**2
            self.values += (
                mixer.HEAD_LEARNING_RATE * gradient / np.sqrt(self._squares + mixer.INITIAL_SQUARES)
            )
