"""Ranks a pass's candidates with the noise that the target will sample with.

The target picks the token with the largest logit plus noise. We know the noise, but have only the
draft model's estimate of the logits. So a candidate's chance is a softmax over a weighted sum of
its log-probability and its noise, beside one more outcome for any other token. Those chances order
the candidates and become their confidences, so they also decide which branches are drafted.

How far to trust the noise depends on how well the model matches the target, and on settings such
as top-p that we do not see. So each engine has its own weights, which are fitted by logistic
regression to the tokens that it commits. Where the noise explains nothing, its weight falls to 0.

Weights that explain the tokens best need not pick the right one most often. So each engine also
counts how often their choice was right and how often the greedy one was, and drafts greedily for as
long as that does better.
"""

from __future__ import annotations

import math

import numpy as np

from starsd_vllm.drafting import noise
from starsd_vllm.models.interface import NUM_CANDIDATES
from starsd_vllm.sources.trees.compiled import inner
from starsd_vllm.sources.trees.state import NUM_FEATURES, Record, State

# An outcome's features: the model's log-probability, what the n-gram index has added to that, the
# noise, and whether it is the outcome that stands for any other token.
MODEL, INDEX, NOISE, IS_OTHER = range(NUM_FEATURES)
OTHER = NUM_CANDIDATES
# An engine's weights start here. These suit SmolLM2-135M-Instruct as a draft model for the 1.7B.
FIRST_WEIGHTS = np.array([1.1, 1.1, 0.9, 0.7])
MAX_WEIGHT = 4.0
# The first weights count for as much as about 40 tokens, and the fit remembers about 2,000.
FIRST_INFORMATION = 20.0
KEPT = 0.9995
# The noise's choice may fall behind the greedy one by this many tokens, as it can by chance.
MAX_LAG = 3.0
MIN_PROBABILITY = 1e-5
# The least chance of any other token, before the noise is known.
MIN_REST = 1e-3


def noise_scale(temperature: float) -> float:
    """Below temperature 1, the model's errors grow beside the noise, which then counts for less.

    With this exponent, the same weight fits best at temperature 1 and at 0.6 with top-p 0.95.
    """
    return min(temperature, 1.0) ** 1.5


@inner
def _log(probability: float, least: float) -> float:
    return math.log(min(probability, 1.0) if probability > least else least)  # It may be NaN.


@inner
def _weigh(state: State, slot: int, features: Record) -> None:
    """Put each outcome's chance, by the engine's weights, into `common.chances`."""
    changes = state.engines[state.statuses[slot].engine].weight_changes
    chances = state.common.chances
    total = 0.0
    for outcome in range(OTHER + 1):
        score = 0.0
        for feature in range(NUM_FEATURES):
            score += (FIRST_WEIGHTS[feature] + changes[feature]) * features[outcome, feature]
        chances[outcome] = math.exp(score)
        total += chances[outcome]
    for outcome in range(OTHER + 1):
        chances[outcome] /= total


@inner
def describe(
    state: State,
    slot: int,
    index: int,
    ids: Record,  # [NUM_CANDIDATES], after the n-gram index was mixed in
    probs: Record,
    model_ids: Record,  # the same, before that
    model_probs: Record,
) -> None:
    """Note the features for this guess's next place, and put its chances into `common.chances`."""
    session = state.sessions[slot]
    window = state.windows[slot]
    place = state.guesses[index].length
    outcomes = state.outcomes[index, place]
    features = outcomes.features
    stream = noise.stream_of(session.seed, window.num_skipped + window.length + place)
    rest = 1.0
    model_rest = 1.0
    for rank in range(NUM_CANDIDATES):
        # A token that only the index offers is less likely than the model's last.
        model_prob = model_probs[NUM_CANDIDATES - 1] / 2
        for model_rank in range(NUM_CANDIDATES):
            if model_ids[model_rank] == ids[rank]:
                model_prob = model_probs[model_rank]
        outcomes.tokens[rank] = ids[rank]
        features[rank, MODEL] = _log(model_prob, MIN_PROBABILITY)
        features[rank, INDEX] = _log(probs[rank], MIN_PROBABILITY) - features[rank, MODEL]
        features[rank, NOISE] = session.noise_scale * noise.gumbel(stream, ids[rank])
        rest -= probs[rank]
        model_rest -= model_probs[rank]
    features[OTHER, MODEL] = _log(model_rest, MIN_REST)
    features[OTHER, INDEX] = _log(rest, MIN_REST) - features[OTHER, MODEL]
    features[OTHER, IS_OTHER] = 1
    _weigh(state, slot, features)


@inner
def is_trusted(state: State, slot: int) -> bool:
    """Whether the noise has lately done at least as well as greedy drafts, for this engine."""
    return bool(state.engines[state.statuses[slot].engine].noise_lead >= -MAX_LAG)


@inner
def rank_of(chances: Record, candidate: int) -> int:
    """How many candidates come before this one. Equal ones keep their order."""
    rank = 0
    for other in range(candidate):
        rank += chances[other] >= chances[candidate]
    for other in range(candidate + 1, NUM_CANDIDATES):
        rank += chances[other] > chances[candidate]
    return rank


@inner
def learn(state: State, slot: int, outcomes: Record, token: int) -> None:
    """The target has said this token. Take one step of Newton's method, for each weight alone."""
    engine = state.engines[state.statuses[slot].engine]
    features = outcomes.features
    _weigh(state, slot, features)
    chances = state.common.chances
    actual = OTHER
    for rank in range(NUM_CANDIDATES - 1, -1, -1):
        if outcomes.tokens[rank] == token:
            actual = rank
    if actual != OTHER:
        engine.noise_lead = (
            KEPT * engine.noise_lead + (rank_of(chances, actual) == 0) - (actual == 0)
        )

    for feature in range(NUM_FEATURES):
        mean = 0.0
        mean_square = 0.0
        for outcome in range(OTHER + 1):
            mean += chances[outcome] * features[outcome, feature]
            mean_square += chances[outcome] * features[outcome, feature] ** 2
        information = KEPT * engine.information[feature] + mean_square - mean**2
        engine.information[feature] = information
        step = (features[actual, feature] - mean) / (FIRST_INFORMATION + information)
        weight = FIRST_WEIGHTS[feature] + engine.weight_changes[feature] + step
        least = -MAX_WEIGHT if feature == IS_OTHER else 0.0
        engine.weight_changes[feature] = (
            min(max(weight, least), MAX_WEIGHT) - FIRST_WEIGHTS[feature]
        )
