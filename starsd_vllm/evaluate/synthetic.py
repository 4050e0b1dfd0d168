"""Text and drafts for the simulator, where only a draft model's acceptance rate is known."""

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
MAX_PROMPT_LEN = 32_768
VOCAB_SIZE = 1 << 14
# The model's confidences follow a beta distribution with this concentration. Where its best token
# is wrong, these are the chances of its others. Both were chosen, not fitted. SmolLM2-135M on
# MT-Bench has a concentration of 1.6, and chances that begin 0.45, 0.17, 0.10 and 0.06.
CONCENTRATION = 2.0
OTHER_CHANCES = 0.36 * 0.55 ** np.arange(NUM_CANDIDATES - 1)


def tokens_per_step(acceptance: float, k: int) -> float:
    """The accepted tokens of a draft of k, and the target's own."""
    return sum(acceptance**depth for depth in range(k + 1))


def acceptance_of(found: float, k: int) -> float:
    """The inverse of `tokens_per_step`."""
    return bisect.bisect(range(1000), found, key=lambda p: tokens_per_step(p / 1000, k)) / 1000


def invented_pacer(acceptance: float, prompt_ratio: float, context: float, window: int) -> Pacer:
    """The tokens are random, so an engine's own drafter finds nothing in them.

    Each prompt has as many new tokens as `prompt_ratio` says. A prefix that all share fills it up
    to the `context`.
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
        candidates = _candidates(rng, output[1:], acceptance)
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
        own_run_ends=np.arange(traffic.num_places) + 1,
    )


def _candidates(rng: np.random.Generator, tokens: list[int], acceptance: float) -> Candidates:
    """A well calibrated model's, for each of these tokens."""
    mean = min(max(acceptance, 0.001), 0.999)
    best = rng.beta(CONCENTRATION * mean, CONCENTRATION * (1 - mean), len(tokens))
    probs = np.column_stack([best, np.outer(1 - best, OTHER_CHANCES)])
    ranks = (probs.cumsum(axis=1) < rng.random((len(tokens), 1))).sum(axis=1)
    ids = rng.integers(VOCAB_SIZE, size=(len(tokens), NUM_CANDIDATES))
    rows = np.flatnonzero(ranks < NUM_CANDIDATES)
    ids[rows, ranks[rows]] = np.array(tokens)[rows]
    return Candidates(ids.astype(np.int32), probs.astype(np.float32))
