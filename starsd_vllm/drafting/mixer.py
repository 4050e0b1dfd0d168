"""The mixer, which turns the votes of an index's matches into a probability for each next token.

A lookup reads four buckets in the history's index and four in the index of answers (see `index`).
The matches from one bucket are a *group*, so there are eight groups. A *candidate* is a token that
at least one match votes for. A candidate's score is the sum of nine weights:

- One for each group. It is chosen by the group's size, by how many of its matches vote for the
  candidate, and by whether its latest match does.
- One that is chosen by the candidate's highest level in the history and in the answers.

One more score stands for all the tokens that are no candidate. A softmax over the scores gives the
probabilities. The drafter takes the likeliest candidate, and that candidate's probability, out of
255, is its *confidence*. Scores and odds are integers, so the order of a sum does not matter, and
the two forms of the drafter agree exactly.

This module holds the weights and the constants. `loops` and `kernels` do the arithmetic. The
weights are in weights.json, which `benchmarks.fit_mixer` writes.
"""

from __future__ import annotations

import json
from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.drafting.index import BUCKET_SIZE, INDEXED_LEVELS, LENGTHS

# The history's groups come first, and then those of the answers.
NUM_GROUPS = 2 * len(INDEXED_LEVELS)
NUM_LEVELS = len(LENGTHS) + 1  # Level 0 stands for no match.

# A set of weights is one flat array with four parts.
# 1. The groups' weights: [group, its size, its votes for the candidate, whether its latest is one].
VOTES_SHAPE = (NUM_GROUPS, BUCKET_SIZE + 1, BUCKET_SIZE + 1, 2)
# 2. The levels' weights: [the candidate's highest level in the history, and in the answers].
LEVEL_WEIGHTS_AT = int(np.prod(VOTES_SHAPE))
# 3. The score of all other tokens: [any match's highest level in the history, and in the answers].
OTHER_WEIGHTS_AT = LEVEL_WEIGHTS_AT + NUM_LEVELS**2
# 4. The one weight that multiplies a draft model's log-probability.
MODEL_WEIGHT_AT = OTHER_WEIGHTS_AT + NUM_LEVELS**2
NUM_WEIGHTS = MODEL_WEIGHT_AT + 1

_FITTED = json.loads(resources.files(__package__).joinpath("weights.json").read_bytes())
# The weights for the drafter on its own, and for blending votes with a draft model's candidates.
ALONE = np.array(_FITTED["alone"], np.int32)
WITH_MODEL = np.array(_FITTED["with_model"], np.int32)

# Adding this much to a score multiplies its odds by e.
SCALE = 32
# The softmax's exponential as a table: ODDS[n] is for a score that lies n below the highest.
ODDS = np.rint((1 << 16) * np.exp(-np.arange(12 * SCALE) / SCALE)).astype(np.int32)

# A draft model's probabilities are raised to at least this, so that a long match can overrule the
# model however sure it is.
MIN_PROBABILITY = 5e-4
# The service has already mixed most of what the engine knows into its guess. So a guessed token
# stands, unless the drafter's own token is more than this many times as likely.
GUESS_ADVANTAGE = 2
# No step waits to improve a full-length draft whose confidences all reach this, out of 255.
SURE = 216
# The floor that `for_budget` puts under the chance that a draft is accepted up to any position.
MIN_CHANCE = 0.01

# The remaining constants are for the drafter beside a head: see `mailbox/beside_head.py`.
#
# A candidate's log-probability is the head's, plus each of these features times its weight.
# `head_kernels._features` scales each feature first. Heads differ widely, so an engine fits the
# weights as it serves. They start at values with which weak evidence changes little and a long
# match overrules the head, as EAGLE-3's recorded drafts advise.
HEAD_WEIGHTS = (
    1.0,  # a constant 1
    0.6,  # the mixer's log-odds for the candidate
    3.0,  # the part of those log-odds that is above 1
    1.1,  # how unlikely the head finds the candidate
    2.0,  # whether the head's vocabulary lacks the candidate
    0.0,  # the candidate's highest level in the history
    0.0,  # its highest level in the answers
    0.0,  # whether it is the guess's token
)
# Neither the head's log-probabilities nor the mixer's log-odds are trusted beyond these bounds.
MIN_LOG_PROB = -8.0
MAX_LOG_ODDS = 6.0
# The weights are fitted by Adagrad. These are its learning rate, its initial sum of squared
# gradients, and the factor by which that sum decays in each training step.
HEAD_LEARNING_RATE = 0.3
INITIAL_SQUARES = 1.0
SQUARES_DECAY = 0.999
# The training samples come from the first rows of each batch, up to this many.
NUM_TRAINING_ROWS = 16
# If a head does not show its logits, our token replaces the head's from this confidence on, out of
# 255. That is 90%. On EAGLE-3's recordings, 80% gains 0.6% more on code edits, and loses 0.4% on
# GSM8K's arithmetic.
MIN_SWAP = 230


def for_budget(confidences: NDArray[np.floating[Any]]) -> NDArray[np.floating[Any]]:
    """Adjust drafts' confidences, which are [requests, k], for vLLM's adaptive verification.

    vLLM sets a step's token budget by the *previous* step's confidences, so a poor draft would
    leave no budget for a good one that follows it. So the confidences are raised until their
    running product is at least MIN_CHANCE. Only a small batch spends tokens on so low a chance.
    """
    chances: NDArray[np.floating[Any]] = np.maximum(confidences.cumprod(axis=1), MIN_CHANCE)
    chances[:, 1:] /= chances[:, :-1].copy()
    return chances
