"""Turns witnesses' votes into the chance of each next token, and learns what a vote is worth.

A witness names one token: the follower of a context in the session's history or in a scope, or one
of the draft model's candidates. A token's score is the sum of its witnesses' weights, and a softmax
over the named tokens and "any other" gives the chances. A witness's weight depends on its kind: the
context's length, and how often and how steadily that token followed it. The model's candidates also
get a bias each, since a scope has its own favourite words.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.models.candidates import NUM_CANDIDATES, Candidates
from starsd_vllm.sources.ledger import NO_TOKEN, preallocate
from starsd_vllm.sources.memory.contexts import LENGTHS, Floats, Ints
from starsd_vllm.sources.memory.counts import MAX_COUNT, WAYS

# A follower's grade says in which of these ranges its count lies, and its share of the context's.
_COUNTS, _SHARES = (1, 2, 3, 5, 9), (0, 0.51, 0.75, 1)
_NUM_GRADES = len(_COUNTS) * len(_SHARES)
_count, _total = np.indices((MAX_COUNT + 1, WAYS * MAX_COUNT + 1))
_GRADES = (np.digitize(_count, _COUNTS) - 1) * len(_SHARES)
_GRADES += np.digitize(_count / np.maximum(_total, 1), _SHARES) - 1

# Tokens share biases by their ids. At full strength, biases would follow the noise of varied chat.
NUM_BIASES, BIAS_STRENGTH = 1024, 0.6

# The kinds of witness. One that has nothing to say is SILENT, whose weight stays 0.
SILENT, _OTHER, _MODEL, _FIRST_REPEAT = range(4)
_FIRST_COUNT = _FIRST_REPEAT + len(LENGTHS)
_FIRST_BIAS = _FIRST_COUNT + 2 * len(LENGTHS) * _NUM_GRADES
_NUM_WEIGHTS = _FIRST_BIAS + NUM_BIASES
_REPEAT_KINDS = _FIRST_REPEAT + np.arange(len(LENGTHS))[:, None]
_COUNT_KINDS = np.arange(_FIRST_COUNT, _FIRST_BIAS, _NUM_GRADES).reshape(2, -1, 1)

# Adagrad's. Its sums of squares start above 0, so that the first steps are small, and fade over
# 2,000 steps, so that it follows a change of traffic.
LEARNING_RATE, MIN_SQUARES, KEPT_SQUARES = 0.2, 1.0, 1 - 1 / 2000
_MAX_SCORE = 80  # so that no exponential overflows
# A model that is surer than this is not trusted, so that long matches can still overrule it.
_MIN_PROBABILITY = 5e-4

_IS_EARLIER = np.tri(64, k=-1, dtype=np.bool_)[:, :, None]


def first_weights(*, with_model: bool) -> Floats:
    """What a scope starts from, and what serves without one.

    A model has read the session's history, so short contexts add little to it, but a whole long
    one outweighs it. Without a model, a token that one short context names starts at about 15%.
    """
    other, repeats, counts = (
        (0.0, (0, 0, 0.2, 0.3, 1.5, 4), (0.2, 0.3, 0.5, 0.8, 3, 5))
        if with_model
        else (2.7, (0.9, 1, 0.7, 0.7, 0.7, 1), (0.8, 0.9, 0.9, 0.9, 1, 1.2))
    )
    grades = [
        (1 + 0.4 * np.log(count)) * (0.1 + 0.9 * share**2)
        for count, share in itertools.product(_COUNTS, _SHARES)
    ]
    graded = np.outer(2 * counts, grades).ravel()
    return np.array([0, other, 1, *repeats, *graded, *[0] * NUM_BIASES], np.float32)


class Witnesses(NamedTuple):
    """Each array is [witnesses, places]. A witness of NO_TOKEN speaks for any other token."""

    tokens: Ints
    kinds: Ints


class Tally(NamedTuple):
    """Each array is [tokens, places]. A token that is listed twice counts at its first place."""

    tokens: NDArray[np.int32]
    scores: Floats
    is_first: NDArray[np.bool_]

    def chances(self) -> Floats:
        """That of any other token is first."""
        odds: Floats = np.exp(np.minimum(self.scores - self.scores[0], _MAX_SCORE))
        odds *= self.is_first
        odds /= np.add.reduce(odds)
        return odds


def of_nothing(num_places: int) -> Witnesses:
    return Witnesses(np.full((1, num_places), NO_TOKEN), np.full((1, num_places), _OTHER))


def of_repeats(followers: Ints, found: NDArray[np.bool_]) -> Witnesses:
    return Witnesses(followers, _REPEAT_KINDS * found)


def of_counts(followers: Ints, counts: Ints, totals: Ints, depth: int) -> Witnesses:
    """`depth` is 0 for the engine's scope, and 1 for a request's own or its salt's."""
    return Witnesses(followers, (_COUNT_KINDS[depth] + _GRADES[counts, totals]) * (counts > 0))


def together(groups: list[Witnesses]) -> Witnesses:
    """The first must be `of_nothing`."""
    tokens = np.concatenate([group.tokens for group in groups])
    kinds = np.concatenate([group.kinds for group in groups])
    tokens[kinds == SILENT] = NO_TOKEN
    return Witnesses(tokens, kinds)


class Mixer:
    """A scope has one set of weights for drafts with a model, and one for drafts without."""

    def __init__(self, num_scopes: int) -> None:
        shape = (num_scopes, 2, _NUM_WEIGHTS)
        self._weights, self._squares, self._gradients = (
            preallocate(shape, np.float32) for _ in range(3)
        )
        self._weights[0] = [first_weights(with_model=False), first_weights(with_model=True)]

    def start(self, scope: int, like: int = 0) -> None:
        self._weights[scope], self._squares[scope] = self._weights[like], MIN_SQUARES

    def tally(self, scopes: Ints, witnesses: Witnesses, *, for_model: bool = False) -> Tally:
        tokens, count = witnesses.tokens.astype(np.int32), len(witnesses.tokens)
        votes = self._weights.take(_firsts(scopes, for_model) + witnesses.kinds)
        agree = tokens[:, None] == tokens
        is_first = ~np.logical_or.reduce(agree & _IS_EARLIER[:count, :count], axis=1)
        return Tally(tokens, _summed(agree, votes) * is_first, is_first)

    def add_model(self, scopes: Ints, tally: Tally, candidates: Candidates) -> Tally:
        """This is the only part that a device must wait for, between two passes."""
        ids, firsts = candidates.ids.T.copy(), _firsts(scopes, True)
        votes = self._weights.take(firsts + _MODEL) * _strengths(candidates)
        votes[1:] += BIAS_STRENGTH * self._weights.take(firsts + _biases(ids))
        agree = ids[:, None] == tally.tokens
        scores = np.concatenate((tally.scores, votes[1:] + _summed(agree, tally.scores)))
        scores[0] += votes[0]
        is_first = np.ones(scores.shape, np.bool_)
        is_first[1:-NUM_CANDIDATES] = (tally.is_first & ~np.logical_or.reduce(agree))[1:]
        return Tally(np.concatenate((tally.tokens, ids)), scores, is_first)

    def learn(
        self, scopes: Ints, witnesses: Witnesses, outcomes: Ints, model: Candidates | None = None
    ) -> None:
        """One step of Adagrad on the log-likelihood of what the targets said."""
        tally, kinds = self.tally(scopes, witnesses, for_model=bool(model)), witnesses.kinds
        if model:
            tally = self.add_model(scopes, tally, model)
        tokens = tally.tokens
        said = np.where(np.logical_or.reduce(tokens == outcomes), outcomes, NO_TOKEN)
        errors = (tokens == said) - _summed(tokens[:, None] == tokens, tally.chances())
        errors[: len(kinds)] *= kinds != SILENT
        if model:
            of_model = np.vstack((errors[0], errors[len(kinds) :])) * _strengths(model)
            errors[len(kinds) :] *= BIAS_STRENGTH
            errors = np.vstack((errors, np.add.reduce(of_model)))
            kinds = np.vstack((kinds, _biases(model.ids.T), np.full(len(scopes), _MODEL)))
        places = _firsts(scopes, bool(model)) + kinds
        weights, squares, sums = map(np.ravel, (self._weights, self._squares, self._gradients))
        np.add.at(sums, places.ravel(), errors.ravel())
        gradients, sums[places] = sums.take(places), 0
        total = squares.take(places) + gradients**2
        weights[places] += LEARNING_RATE * gradients / np.sqrt(total)
        squares[places] = np.maximum(KEPT_SQUARES * total, MIN_SQUARES)


def _firsts(scopes: Ints, with_model: bool) -> Ints:
    """Where each scope's weights begin."""
    return (2 * scopes + with_model) * _NUM_WEIGHTS


def _biases(ids: NDArray[np.int32]) -> NDArray[np.int32]:
    return _FIRST_BIAS + (ids & NUM_BIASES - 1)


def _summed(agree: NDArray[np.bool_], values: Floats) -> Floats:
    """[a, b, places] and [b, places] to [a, places]"""
    sums: Floats = np.einsum("abn,bn->an", agree.astype(np.float32), values)
    return sums


def _strengths(candidates: Candidates) -> Floats:
    """The log-probability of any other token and of each candidate, over that of one left out.

    So with a weight of 1 and no other witnesses, the mixer gives the model's own chances.
    """
    probs = np.empty((1 + NUM_CANDIDATES, len(candidates.probs)), np.float32)
    np.fmax(candidates.probs.T, _MIN_PROBABILITY, out=probs[1:])  # a probability may be NaN
    probs[0] = np.fmax(1 - np.add.reduce(probs[1:]), _MIN_PROBABILITY)
    strengths: Floats = np.log(4 * probs / np.minimum(probs[-1], probs[0]))
    return strengths
