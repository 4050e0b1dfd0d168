"""An adapter scores the next token again, after the draft model has scored it.

It computes a correction to the last hidden state, and a token's score is its log-probability plus
what that correction adds to its logit. Only the model's own candidates are scored, and the
adapter's *favourites*: the tokens that its targets most often said when those were not among the
candidates. So neither an adapter nor its training runs the whole output layer. An adapter changes
nothing inside the model, so the KV cache stays valid when adapters are swapped.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding

# On docstrings, code and JSON, rank 64 got 2% fewer tokens accepted. Neither rank 256 nor more
# favourites got any more.
RANK = 128
NUM_FAVOURITES = 256
# A probability is raised to this before its logarithm is taken.
MIN_PROBABILITY = 1e-9


class Adapter(NamedTuple):
    """An adapter's weights. The correction is gelu(hidden @ down + bias) @ up."""

    down: Tensor  # [hidden, RANK]
    bias: Tensor  # [RANK]
    up: Tensor  # [RANK, hidden]
    favourites: Tensor  # [NUM_FAVOURITES] distinct ids

    @classmethod
    def zeros(cls, output: Tensor, *stack_shape: int) -> Adapter:
        """Zeros for the output layer's weights, which are [vocabulary, hidden], on their device.

        With a `stack_shape`, each tensor gets those leading dimensions, and holds many adapters.
        """
        vocab_size, hidden_size = output.shape
        num_favourites = min(NUM_FAVOURITES, vocab_size)
        device = output.device
        return cls(
            down=torch.zeros((*stack_shape, hidden_size, RANK), device=device),
            bias=torch.zeros((*stack_shape, RANK), device=device),
            up=torch.zeros((*stack_shape, RANK, hidden_size), device=device),
            favourites=torch.zeros((*stack_shape, num_favourites), dtype=torch.long, device=device),
        )


class PlainRows(NamedTuple):
    """What the model computed for some rows, before any adapter."""

    hidden: Tensor  # [rows, hidden] in float32, divided by the temperature that `probs` has
    ids: Tensor  # [rows, NUM_CANDIDATES], the best first
    probs: Tensor  # [rows, NUM_CANDIDATES]


def score(
    rows: PlainRows,
    output: Tensor,  # [vocabulary, hidden]: the output layer's weights
    corrections: Tensor,  # [rows, hidden]
    favourites: Tensor,  # [rows, NUM_FAVOURITES]
    favourite_logits: Tensor,  # [rows, NUM_FAVOURITES], from the corrected hidden states
) -> tuple[Tensor, Tensor]:
    """Score each row's candidates and favourites. A softmax of the scores gives their chances.

    Return the tokens, as [rows, NUM_CANDIDATES + NUM_FAVOURITES], and their scores. The scores have
    one more column, for any other token. A favourite that is also a candidate scores only as that.
    """
    vectors = embedding(rows.ids, output).float()  # [rows, NUM_CANDIDATES, hidden]
    log_probs = rows.probs.clamp_min(MIN_PROBABILITY).log()
    # [rows, 2, NUM_CANDIDATES]: what the correction adds to each logit, and the plain logit.
    products = torch.stack((corrections, rows.hidden), 1) @ vectors.mT
    candidate_scores = log_probs + products[:, 0]

    # A row's logits and log-probabilities differ by a constant, which the best candidate reveals.
    shifts = log_probs[:, 0] - products[:, 1, 0]
    is_candidate = (favourites[:, None] == rows.ids[:, :, None]).any(1)
    favourite_scores = (favourite_logits + shifts[:, None]).masked_fill(is_candidate, -torch.inf)

    other_score = (1 - rows.probs.sum(1, keepdim=True)).clamp_min(MIN_PROBABILITY).log()
    tokens = torch.cat((rows.ids, favourites), 1)
    return tokens, torch.cat((candidate_scores, favourite_scores, other_score), 1)
