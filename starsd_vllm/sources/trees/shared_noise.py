"""Ranks a pass's candidates with the noise that the target will sample with.

The target picks the token with the largest logit plus noise. We know the noise, but have only the
draft model's estimate of the logits. So each position of a guess has *alternatives*: the likely
tokens, and one more that stands for any other token. An alternative's chance is a softmax over a
weighted sum of its log-probability and its noise. Those chances order the candidates and become
their confidences, so they also decide which branches are drafted.

How far to trust the noise depends on how well the model matches the target, and on settings such
as top-p that we do not see. So each engine has its own weights, which are fitted by logistic
regression to the tokens that it commits. Where the noise explains nothing, its weight falls to 0.

Weights that explain the tokens best need not pick the right one most often. So for each engine we
also count how often the weights' choice was right and how often the greedy one was, and draft
greedily for as long as that does better.

After a pass, `passes.py` calls `write_keys`, `describe` and `rank_alternatives` for each row. When
the target's token arrives, `guesses.commit` calls `learn`. An `alternatives` argument is one
ALTERNATIVES of state.py, and `keys` is one NOISE_KEYS.
"""

from __future__ import annotations

import math

import numpy as np

from starsd_vllm.drafting import noise
from starsd_vllm.models.interface import NUM_CANDIDATES, NUM_TOP_TOKENS
from starsd_vllm.sources.trees.state import NONE, NUM_FEATURES, Record, State, inner

# An alternative's features: the model's log-probability, what the n-gram index has added to that,
# the noise, and whether it is the alternative that stands for any other token.
MODEL, INDEX, NOISE, IS_OTHER = range(NUM_FEATURES)
# An engine's weights start here. These suit SmolLM2-135M-Instruct as a draft model for the 1.7B.
FIRST_WEIGHTS = np.array([1.1, 1.1, 0.9, 0.7])
MAX_WEIGHT = 4.0
# The Fisher information behind the first weights, which is that of about 100 tokens.
FIRST_INFORMATION = 60.0
# Each token multiplies the earlier ones' evidence by this, so the fit remembers about 2,000.
DECAY = 0.9995
# The noise's choice may fall behind the greedy one by this many tokens, as it can by chance.
MAX_LAG = 4.0
# The target draws a uniform number u for each token, and the noise multiplies the token's
# probability by at most 1 / u. The sampled token's product is usually near 1. A token whose product
# must be below this is ruled out.
MIN_ODDS = 0.02
# A smaller probability counts as this much when its logarithm is taken.
MIN_PROBABILITY = 1e-5
# The least chance of any other token, before the noise is known.
MIN_REST = 1e-3
# A token that the target's vocabulary lacks gets this uniform number, whose noise is the mean.
NEUTRAL_UNIFORM = 0.43


def noise_scale(temperature: float) -> float:
    """What a session's noise is multiplied by at this temperature.

    Below temperature 1, the model's errors are larger relative to the noise, which then counts for
    less. With this exponent, the same weight fits best at temperature 1 and at 0.6 with top-p 0.95.
    """
    return min(temperature, 1.0) ** 1.5


# Describing a position's alternatives


@inner
def write_keys(
    state: State,
    slot: int,
    guess_id: int,
    keys: Record,  # out
    ids: Record,  # [candidates]
    model_ids: Record,  # [top tokens]
) -> None:
    """Fill the keys for the guess's next position, if the engine has the model's own tokens.

    For other engines, `translation.outbound.write_noise_keys` does this.
    """
    keys.position = state.windows[slot].num_committed + state.guesses[guess_id].length
    for rank in range(NUM_CANDIDATES):
        keys.ids[rank] = ids[rank]
    for rank in range(len(model_ids)):
        keys.model_ids[rank] = model_ids[rank]


@inner
def _uniform(stream: int, target_id: int) -> float:
    """The random number that the target draws for a token. A smaller one means more noise."""
    return NEUTRAL_UNIFORM if target_id == NONE else noise.uniform(stream, target_id)


@inner
def _log(probability: float, floor: float) -> float:
    """The logarithm of a probability that is clamped from `floor` to 1. NaN counts as `floor`."""
    return math.log(min(probability, 1.0) if probability > floor else floor)


@inner
def _find(ids: Record, count: int, token: int) -> int:
    """The token's index among the first `count` of the array `ids`, or else `count`."""
    for i in range(count):
        if ids[i] == token:
            return i
    return count


@inner
def _set_log_probs(alternatives: Record, model_prob: float, prob: float, floor: float) -> None:
    """Set the features MODEL and INDEX of the alternative after those that are listed so far."""
    log_prob = _log(model_prob, floor)
    alternatives.features[alternatives.num_tokens, MODEL] = log_prob
    change = 0.0 if prob == model_prob else _log(prob, floor) - log_prob
    alternatives.features[alternatives.num_tokens, INDEX] = change


@inner
def _offer(
    alternatives: Record, token: int, model_prob: float, prob: float, uniform: float, scale: float
) -> None:
    """List the token, unless the noise has ruled it out or the list is full.

    The first token is always listed, since it is the greedy choice. The GPU's next pass waits for
    this function, so no logarithm is spent on a token that is left out.
    """
    count = alternatives.num_tokens
    may_win = prob > MIN_ODDS * uniform
    if count == 0 or (may_win and count < NUM_TOP_TOKENS):
        alternatives.tokens[count] = token
        _set_log_probs(alternatives, model_prob, prob, MIN_PROBABILITY)
        alternatives.features[count, NOISE] = scale * noise.gumbel(uniform)
        alternatives.features[count, IS_OTHER] = 0
        alternatives.num_tokens += 1


@inner
def describe(
    state: State,
    slot: int,
    guess_id: int,
    keys: Record,
    ids: Record,  # [at least NUM_CANDIDATES]. The first NUM_CANDIDATES have the index mixed in.
    probs: Record,  # as `ids`
    model_ids: Record,  # [top tokens], from the model alone, best first
    model_probs: Record,  # as `model_ids`
) -> None:
    """Record the alternatives for the guess's next position, with their features.

    They are the candidates, then the model's other top tokens, and last any other token.
    """
    session = state.sessions[slot]
    scale = session.noise_scale
    alternatives = state.alternatives[guess_id, state.guesses[guess_id].length]
    alternatives.num_tokens = 0
    stream = noise.stream_of(session.seed, keys.position)
    num_top = len(model_ids)
    # The probability of the tokens that have not been offered, with the index and without it.
    rest = 1.0
    model_rest = 1.0

    offered = 0  # a bit for each of the model's ranks whose token is among the candidates
    for rank in range(NUM_CANDIDATES):
        token = ids[rank]
        model_rank = rank if model_ids[rank] == token else _find(model_ids, num_top, token)
        offered |= 1 << model_rank
        # A token that only the index offers is less likely than the model's last.
        model_prob = model_probs[model_rank] if model_rank < num_top else model_probs[-1] / 2
        uniform = _uniform(stream, keys.ids[rank])
        _offer(alternatives, token, model_prob, probs[rank], uniform, scale)
        rest -= probs[rank]
        model_rest -= model_prob

    # The other tokens share what the candidates have left, in the model's proportions.
    share = max(rest, MIN_REST) / max(model_rest, MIN_REST)
    for model_rank in range(num_top):
        if not (offered >> model_rank) & 1:
            model_prob = model_probs[model_rank]
            prob = share * model_prob
            uniform = _uniform(stream, keys.model_ids[model_rank])
            _offer(alternatives, model_ids[model_rank], model_prob, prob, uniform, scale)
            rest -= prob
            model_rest -= model_prob

    _set_log_probs(alternatives, model_rest, rest, MIN_REST)
    alternatives.features[alternatives.num_tokens, NOISE] = 0
    alternatives.features[alternatives.num_tokens, IS_OTHER] = 1


# Ranking them


@inner
def is_trusted(state: State, slot: int) -> bool:
    """Whether the noise has lately done about as well as greedy drafts or better, on its engine."""
    return bool(state.engines[state.statuses[slot].engine].noise_lead >= -MAX_LAG)


@inner
def _compute_chances(state: State, slot: int, alternatives: Record) -> None:
    """Put each alternative's chance, by the engine's weights, into `common.chances`."""
    changes = state.engines[state.statuses[slot].engine].weight_changes
    chances = state.common.chances
    total = 0.0
    for i in range(alternatives.num_tokens + 1):
        score = 0.0
        for feature in range(NUM_FEATURES):
            weight = FIRST_WEIGHTS[feature] + changes[feature]
            score += weight * alternatives.features[i, feature]
        chances[i] = math.exp(score)
        total += chances[i]
    for i in range(alternatives.num_tokens + 1):
        chances[i] /= total


@inner
def _likeliest(chances: Record, count: int) -> int:
    """The index of the largest among the first `count` of the array `chances`."""
    best = 0
    for i in range(1, count):
        if chances[i] > chances[best]:
            best = i
    return best


@inner
def rank_alternatives(state: State, slot: int, guess_id: int) -> None:
    """Fill the guess's next position with the likeliest of the tokens that `describe` listed."""
    guess = state.guesses[guess_id]
    alternatives = state.alternatives[guess_id, guess.length]
    _compute_chances(state, slot, alternatives)
    chances = state.common.chances
    # There may be fewer tokens than ranks, and no branch must start at a rank that has none.
    for rank in range(NUM_CANDIDATES):
        guess.confidences[guess.length, rank] = 0
    for rank in range(min(alternatives.num_tokens, NUM_CANDIDATES)):
        best = _likeliest(chances, alternatives.num_tokens)
        guess.tokens[guess.length, rank] = alternatives.tokens[best]
        guess.confidences[guess.length, rank] = chances[best] * 255 + 0.5
        chances[best] = -1  # so that it is not picked again


# Fitting the weights


@inner
def learn(state: State, slot: int, alternatives: Record, token: int) -> None:
    """Update the engine's weights and its `noise_lead`, given the token that the target said.

    Each weight takes one step of Newton's method on the log-likelihood, as if it were the only one.
    """
    engine = state.engines[state.statuses[slot].engine]
    features = alternatives.features
    count = alternatives.num_tokens
    _compute_chances(state, slot, alternatives)
    chances = state.common.chances
    actual = _find(alternatives.tokens, count, token)  # which is `count` for any other token
    noise_was_right = actual == _likeliest(chances, count)
    greedy_was_right = actual == 0
    lead = int(noise_was_right) - int(greedy_was_right)
    engine.noise_lead = DECAY * engine.noise_lead + lead

    for feature in range(NUM_FEATURES):
        # The gradient is the actual token's feature less its mean. The curvature is its variance.
        mean = 0.0
        mean_square = 0.0
        for i in range(count + 1):
            mean += chances[i] * features[i, feature]
            mean_square += chances[i] * features[i, feature] ** 2
        information = DECAY * engine.information[feature] + mean_square - mean**2
        engine.information[feature] = information
        step = (features[actual, feature] - mean) / (FIRST_INFORMATION + information)
        weight = FIRST_WEIGHTS[feature] + engine.weight_changes[feature] + step
        min_weight = -MAX_WEIGHT if feature == IS_OTHER else 0.0
        weight = min(max(weight, min_weight), MAX_WEIGHT)
        engine.weight_changes[feature] = weight - FIRST_WEIGHTS[feature]
