"""Invents text and a draft model for the simulator, where only the acceptance rate is known.

`starsd plan` has no log, and `starsd bench` does not see its draft model's candidates. Here the
*acceptance* is the chance that a draft token is accepted, if those before it were.
"""

from __future__ import annotations

import bisect

import numpy as np

from starsd_vllm.evaluate.shared_model import Pacer
from starsd_vllm.evaluate.simulator.device import RecordedCandidates, RecordedModel, keys_in
from starsd_vllm.evaluate.simulator.traffic import Answer, Traffic
from starsd_vllm.models.interface import NUM_CANDIDATES, Candidates
from starsd_vllm.protocol.tokens import pack
from starsd_vllm.protocol.vocabulary import Vocabulary

NUM_ANSWERS = 32
ANSWER_LEN = 256
MAX_PROMPT_LEN = 32_768  # for a prompt's cached part and its new part, each
VOCAB_SIZE = 1 << 14
# The model's confidence in its best token follows a beta distribution with this concentration. If
# that token is wrong, OTHER_CHANCES has the chances of the other candidates. Both were chosen, not
# fitted. SmolLM2-135M on MT-Bench has a concentration of 1.6, and chances that begin 0.45, 0.17,
# 0.10 and 0.06.
CONCENTRATION = 2.0
OTHER_CHANCES = 0.36 * 0.55 ** np.arange(NUM_CANDIDATES - 1)


def tokens_per_step(acceptance: float, k: int) -> float:
    """The expected tokens of a step: those accepted of a draft of k, and the target's own."""
    return sum(acceptance**depth for depth in range(k + 1))


def acceptance_of(found: float, k: int) -> float:
    """The acceptance that gives `found` tokens per step, to a thousandth."""
    thousandths = bisect.bisect(range(1000), found, key=lambda n: tokens_per_step(n / 1000, k))
    return thousandths / 1000


def invented_pacer(acceptance: float, prompt_ratio: float, context: float, window: int) -> Pacer:
    """Make random answers, and a recorded model that has this acceptance on them.

    An engine's own drafter finds nothing in random tokens. Each prompt has `prompt_ratio` new
    tokens for each token of its answer. Before those comes a cached prefix that all prompts share,
    which brings the mean context of an answer's token up to `context`.
    """
    rng = np.random.default_rng(0)
    num_new = min(max(round(prompt_ratio * ANSWER_LEN), 1), MAX_PROMPT_LEN)
    num_cached = min(max(round(context - ANSWER_LEN / 2) - num_new, 0), MAX_PROMPT_LEN)
    prefix = rng.integers(VOCAB_SIZE, size=num_cached).tolist()
    answers = []
    parts = []
    ends_run = []
    for _ in range(NUM_ANSWERS):
        prompt = prefix + rng.integers(VOCAB_SIZE, size=num_new).tolist()
        output = rng.integers(VOCAB_SIZE, size=ANSWER_LEN).tolist()
        answers.append(Answer(pack(prompt), pack(output), num_cached))
        candidates = _draw_candidates(rng, output[1:], acceptance)
        positions = len(prompt) + np.arange(ANSWER_LEN - 1)
        parts.append((keys_in(prompt + output, positions), candidates))
        is_wrong = candidates.ids[:, 0] != output[1:]
        is_wrong[-1] = True  # An answer's last token ends a run too.
        ends_run.append(is_wrong)
    vocabulary = Vocabulary("invented", {str(id_): id_ for id_ in range(VOCAB_SIZE)})
    traffic = Traffic(answers)
    return Pacer(
        traffic=traffic,
        model=RecordedModel(RecordedCandidates.of(parts), vocabulary, window),
        full_run_ends=np.flatnonzero(np.concatenate(ends_run)) + 1,
        own_run_ends=np.arange(traffic.num_positions) + 1,
    )


def _draw_candidates(rng: np.random.Generator, tokens: list[int], acceptance: float) -> Candidates:
    """Draw a well calibrated model's candidates for each of these tokens.

    The true token takes each rank with just the probability that the model gives that rank, and may
    be none of the candidates. The other candidates are random.
    """
    mean = min(max(acceptance, 0.001), 0.999)
    best_probs = rng.beta(CONCENTRATION * mean, CONCENTRATION * (1 - mean), len(tokens))
    probs = np.column_stack([best_probs, np.outer(1 - best_probs, OTHER_CHANCES)])
    true_ranks = (probs.cumsum(axis=1) < rng.random((len(tokens), 1))).sum(axis=1)
    ids = rng.integers(VOCAB_SIZE, size=(len(tokens), NUM_CANDIDATES))
    rows = np.flatnonzero(true_ranks < NUM_CANDIDATES)
    ids[rows, true_ranks[rows]] = np.array(tokens)[rows]
    return Candidates(ids.astype(np.int32), probs.astype(np.float32))
