"""An adapter scores the next token again, after the draft model has had its say.

It computes a correction to the last hidden state, and a token's score is its log-probability plus
what that correction adds to its logit. Only the model's own candidates are scored, and the
adapter's favourites: the tokens that its targets most often said when the model had not thought of
them. So neither an adapter nor its training runs the output layer, and the KV cache stays valid.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding

# On docstrings, code and JSON, rank 64 drafted 2% less, and rank 256 or more favourites no more.
RANK = 128
NUM_FAVOURITES = 256
MIN_PROBABILITY = 1e-9


class Adapter(NamedTuple):
    """The correction is gelu(hidden @ down + bias) @ up."""

    down: Tensor  # [hidden, RANK]
    bias: Tensor  # [RANK]
    up: Tensor  # [RANK, hidden]
    favourites: Tensor  # [NUM_FAVOURITES] distinct ids

    @classmethod
    def zeros(cls, output: Tensor, *count: int) -> Adapter:
        """One for this output layer, or a stack of so many."""
        vocab_size, size = output.shape
        shapes = (size, RANK), (RANK,), (RANK, size), (min(NUM_FAVOURITES, vocab_size),)
        *weights, ids = (torch.zeros((*count, *shape), device=output.device) for shape in shapes)
        return cls._make((*weights, ids.long()))


class PlainRows(NamedTuple):
    """What the plain model made of some places in a text."""

    hidden: Tensor  # [rows, hidden] in float32, over the temperature of `probs`
    ids: Tensor  # [rows, NUM_CANDIDATES], the best first
    probs: Tensor


def score(
    rows: PlainRows,
    output: Tensor,  # [vocabulary, hidden]
    corrections: Tensor,  # [rows, hidden]
    favourites: Tensor,  # [rows, NUM_FAVOURITES]
    logits: Tensor,  # of those, from the corrected hidden states
) -> tuple[Tensor, Tensor]:
    """The candidates and favourites, and their scores. One more score is for any other token."""
    vectors = embedding(rows.ids, output).float()  # [rows, NUM_CANDIDATES, hidden]
    log_probs = rows.probs.clamp_min(MIN_PROBABILITY).log()
    products = torch.stack((corrections, rows.hidden), 1) @ vectors.mT
    own = log_probs + products[:, 0]
    # We know both for the best candidate, and that turns any logit into a log-probability.
    shifts = log_probs[:, 0] - products[:, 1, 0]
    is_listed = (favourites[:, None] == rows.ids[:, :, None]).any(1)
    favoured = (logits + shifts[:, None]).masked_fill(is_listed, -torch.inf)
    others = (1 - rows.probs.sum(1, keepdim=True)).clamp_min(MIN_PROBABILITY).log()
    return torch.cat((rows.ids, favourites), 1), torch.cat((own, favoured, others), 1)
