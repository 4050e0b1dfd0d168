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
from starsd_vllm.models.interface import NUM_CANDIDATES, NUM_TOP_TOKENS
from starsd_vllm.sources.trees.state import NONE, NUM_FEATURES, Record, State, inner

# An outcome's features: the model's log-probability, what the n-gram index has added to that, the
# noise, and whether it is the outcome that stands for any other token.
MODEL, INDEX, NOISE, IS_OTHER = range(NUM_FEATURES)
# An engine's weights start here. These suit SmolLM2-135M-Instruct as a draft model for the 1.7B.
FIRST_WEIGHTS = np.array([1.1, 1.1, 0.9, 0.7])
MAX_WEIGHT = 4.0
# The first weights count for as much as about 100 tokens, and the fit remembers about 2,000.
FIRST_INFORMATION = 60.0
KEPT = 0.9995
# The noise's choice may fall behind the greedy one by this many tokens, as it can by chance.
MAX_LAG = 4.0
# The noise multiplies a token's probability by at most 1 / uniform, and the sampled token's product
# is usually near 1. A token whose product must be below this is ruled out.
MIN_ODDS = 0.02
MIN_PROBABILITY = 1e-5
# The least chance of any other token, before the noise is known.
MIN_REST = 1e-3
# A token that the target's vocabulary lacks gets this number, whose noise is the mean.
NEUTRAL_UNIFORM = 0.43


def noise_scale(temperature: float) -> float:
    """Below temperature 1, the model's errors grow beside the noise, which then counts for less.

    With this exponent, the same weight fits best at temperature 1 and at 0.6 with top-p 0.95.
    """
    return min(temperature, 1.0) ** 1.5


@inner
def _log(probability: float, least: float) -> float:
    return math.log(min(probability, 1.0) if probability > least else least)  # It may be NaN.


@inner
def _weigh(state: State, slot: int, outcomes: Record) -> None:
    """Put each outcome's chance, by the engine's weights, into `common.chances`."""
    changes = state.engines[state.statuses[slot].engine].weight_changes
    chances = state.common.chances
    total = 0.0
    for outcome in range(outcomes.num_tokens + 1):
        score = 0.0
        for feature in range(NUM_FEATURES):
            weight = FIRST_WEIGHTS[feature] + changes[feature]
            score += weight * outcomes.features[outcome, feature]
        chances[outcome] = math.exp(score)
        total += chances[outcome]
    for outcome in range(outcomes.num_tokens + 1):
        chances[outcome] /= total


@inner
def _find(ids: Record, count: int, token: int) -> int:
    """The token's index among the first `count` ids, or else `count`."""
    for at in range(count):
        if ids[at] == token:
            return at
    return count


@inner
def _add(outcomes: Record, token: int, model_prob: float, prob: float, added: float) -> None:
    at = outcomes.num_tokens
    outcomes.tokens[at] = token
    _set_features(outcomes, model_prob, prob, MIN_PROBABILITY)
    outcomes.features[at, NOISE] = added
    outcomes.features[at, IS_OTHER] = 0
    outcomes.num_tokens += 1


@inner
def _set_features(outcomes: Record, model_prob: float, prob: float, least: float) -> None:
    """Of the outcome that follows those so far."""
    log_prob = _log(model_prob, least)
    outcomes.features[outcomes.num_tokens, MODEL] = log_prob
    change = 0.0 if prob == model_prob else _log(prob, least) - log_prob
    outcomes.features[outcomes.num_tokens, INDEX] = change


@inner
def write_keys(
    state: State, slot: int, index: int, keys: Record, ids: Record, model_ids: Record
) -> None:
    """For a session whose engine has the model's own tokens. A translator writes the others'."""
    keys.index = state.windows[slot].num_committed + state.guesses[index].length
    for rank in range(NUM_CANDIDATES):
        keys.ids[rank] = ids[rank]
    for rank in range(len(model_ids)):
        keys.model_ids[rank] = model_ids[rank]


@inner
def _uniform(stream: int, token: int) -> float:
    return NEUTRAL_UNIFORM if token == NONE else noise.uniform(stream, token)


@inner
def describe(
    state: State,
    slot: int,
    index: int,
    keys: Record,
    ids: Record,  # The first NUM_CANDIDATES of these have had the n-gram index mixed in.
    probs: Record,
    model_ids: Record,  # The model's own, which may be more.
    model_probs: Record,
) -> None:
    """Note the outcomes of this guess's next place: the candidates, and then the model's others.

    The device is idle meanwhile, so no logarithm is spent on a token that the noise has ruled out.
    """
    session = state.sessions[slot]
    outcomes = state.outcomes[index, state.guesses[index].length]
    outcomes.num_tokens = 0
    stream = noise.stream_of(session.seed, keys.index)
    rest = 1.0
    model_rest = 1.0
    mixed = 0  # a bit for each of the model's tokens that is among the candidates
    for rank in range(NUM_CANDIDATES):
        at = rank if model_ids[rank] == ids[rank] else _find(model_ids, len(model_ids), ids[rank])
        mixed |= 1 << at
        # A token that only the index offers is less likely than the model's last.
        model_prob = model_probs[at] if at < len(model_ids) else model_probs[-1] / 2
        uniform = _uniform(stream, keys.ids[rank])
        if rank == 0 or probs[rank] > MIN_ODDS * uniform:
            added = session.noise_scale * noise.gumbel(uniform)
            _add(outcomes, ids[rank], model_prob, probs[rank], added)
        rest -= probs[rank]
        model_rest -= model_prob

    # The others share what the candidates have left, in the model's proportions.
    share = max(rest, MIN_REST) / max(model_rest, MIN_REST)
    for at in range(len(model_ids)):
        if not mixed >> at & 1:
            prob = share * model_probs[at]
            uniform = _uniform(stream, keys.model_ids[at])
            if prob > MIN_ODDS * uniform and outcomes.num_tokens < NUM_TOP_TOKENS:
                added = session.noise_scale * noise.gumbel(uniform)
                _add(outcomes, model_ids[at], model_probs[at], prob, added)
            rest -= prob
            model_rest -= model_probs[at]
    _set_features(outcomes, model_rest, rest, MIN_REST)
    outcomes.features[outcomes.num_tokens, NOISE] = 0
    outcomes.features[outcomes.num_tokens, IS_OTHER] = 1


@inner
def is_trusted(state: State, slot: int) -> bool:
    """Whether the noise has lately done at least as well as greedy drafts, for this engine."""
    return bool(state.engines[state.statuses[slot].engine].noise_lead >= -MAX_LAG)


@inner
def _likeliest(chances: Record, count: int) -> int:
    best = 0
    for outcome in range(1, count):
        if chances[outcome] > chances[best]:
            best = outcome
    return best


@inner
def rank_outcomes(state: State, slot: int, index: int) -> None:
    """Make the likeliest of the outcomes that `describe` has noted the guess's next candidates."""
    guess = state.guesses[index]
    outcomes = state.outcomes[index, guess.length]
    _weigh(state, slot, outcomes)
    chances = state.common.chances
    for rank in range(NUM_CANDIDATES):
        guess.confidences[guess.length, rank] = 0  # so no branch starts at a rank that has no token
    for rank in range(min(outcomes.num_tokens, NUM_CANDIDATES)):
        best = _likeliest(chances, outcomes.num_tokens)
        guess.tokens[guess.length, rank] = outcomes.tokens[best]
        guess.confidences[guess.length, rank] = chances[best] * 255 + 0.5
        chances[best] = -1


@inner
def learn(state: State, slot: int, outcomes: Record, token: int) -> None:
    """The target has said this token. Take one step of Newton's method, for each weight alone."""
    engine = state.engines[state.statuses[slot].engine]
    features = outcomes.features
    count = outcomes.num_tokens
    _weigh(state, slot, outcomes)
    chances = state.common.chances
    actual = _find(outcomes.tokens, count, token)
    lead = int(actual == _likeliest(chances, count)) - int(actual == 0)  # 0 is the greedy choice
    engine.noise_lead = KEPT * engine.noise_lead + lead

    for feature in range(NUM_FEATURES):
        mean = 0.0
        mean_square = 0.0
        for outcome in range(count + 1):
            mean += chances[outcome] * features[outcome, feature]
            mean_square += chances[outcome] * features[outcome, feature] ** 2
        information = KEPT * engine.information[feature] + mean_square - mean**2
        engine.information[feature] = information
        step = (features[actual, feature] - mean) / (FIRST_INFORMATION + information)
        weight = FIRST_WEIGHTS[feature] + engine.weight_changes[feature] + step
        least = -MAX_WEIGHT if feature == IS_OTHER else 0.0
        weight = min(max(weight, least), MAX_WEIGHT)
        engine.weight_changes[feature] = weight - FIRST_WEIGHTS[feature]
