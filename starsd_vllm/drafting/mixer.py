"""The mixer's weights, which turn the places' votes into a chance for each next token.

A *group* is one bucket's places that fit: there are four in the history, and four in the answers.
A candidate is a token that some place votes for. Its score adds one weight for each group, and one
for its longest matches. A softmax over the candidates and "any other token" gives the chances.
Scores and odds are integers, so the order of a sum does not matter, and both forms agree exactly.

`benchmarks.fit_mixer` writes weights.json.
"""

from __future__ import annotations

import json
from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.drafting.index import INDEXED, LENGTHS, WAYS

NUM_GROUPS = 2 * len(INDEXED)
NUM_LEVELS = len(LENGTHS) + 1
# By group: the places in it, those that vote for the candidate, and whether the latest one does.
VOTES_SHAPE = (NUM_GROUPS, WAYS + 1, WAYS + 1, 2)
# These two go by a level in the history and a level in the answers: the candidate's highest, and
# for any other token the highest of all.
LONGEST = int(np.prod(VOTES_SHAPE))
OTHER = LONGEST + NUM_LEVELS**2
# The place of the weight that multiplies a draft model's log-probability.
MODEL = OTHER + NUM_LEVELS**2
NUM_WEIGHTS = MODEL + 1
# A model that is surer than this is not trusted, so that long matches can still overrule it.
MIN_PROBABILITY = 5e-4

# A score of this much multiplies the odds by e.
SCALE = 32
# A candidate's odds, by how far its score lies below the best.
ODDS = np.rint((1 << 16) * np.exp(-np.arange(12 * SCALE) / SCALE)).astype(np.int32)

# A service's guess has been mixed with most of what the engine knows. So it stands, unless the
# engine's own token is this many times as likely.
GUESS_ADVANTAGE = 2
# No step waits for a better draft than a whole one whose confidences all reach this, out of 255.
SURE = 216
# vLLM sets a step's budget by the *previous* step's confidences, so a poor draft would leave a good
# one no room. It is told that every place has at least this chance, which only a small batch spends
# tokens on.
MIN_CHANCE = 0.01

# Inside a head, a candidate's log-probability becomes the head's, plus a weight for each of:
# 1, our log-odds, their part above 1, how unlikely the head finds it, whether the head's vocabulary
# lacks it, its level in the history and in the answers, and whether a service guessed it.
# Heads differ widely, so an engine fits these as it goes. They start where weak evidence changes
# little, and a long match overrules a head, as EAGLE-3's recorded drafts advise.
HEAD_WEIGHTS = (1.0, 0.6, 3.0, 1.1, 2.0, 0.0, 0.0, 0.0)
# Neither is trusted to be surer than this.
MIN_LOG_PROB = -8.0
MAX_LOG_ODDS = 6.0
# Adagrad's step, its first sum of squares, and how much of that sum a step keeps.
HEAD_RATE = 0.3
FIRST_SQUARES = 1.0
SQUARES_KEPT = 0.999
# The requests of a batch that it learns from.
NUM_TEACHERS = 16
# The confidence, out of 255, from which our token replaces that of a head whose logits are hidden.
# On EAGLE-3's recordings, 80% gains 0.6% more on code edits, and loses 0.4% on sums.
MIN_SWAP = 230

_FITTED = json.loads(resources.files(__package__).joinpath("weights.json").read_bytes())
ALONE, WITH_MODEL = (np.array(_FITTED[name], np.int32) for name in ("alone", "with_model"))


def for_budget(confidences: NDArray[np.floating[Any]]) -> NDArray[np.floating[Any]]:
    """What adaptive verification is told of these drafts, which are [requests, k]."""
    chances: NDArray[np.floating[Any]] = np.maximum(confidences.cumprod(axis=1), MIN_CHANCE)
    chances[:, 1:] /= chances[:, :-1].copy()
    return chances
