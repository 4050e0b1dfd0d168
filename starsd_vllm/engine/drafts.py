"""The device tensors in which either kind of step leaves its drafts for vLLM."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Drafts(NamedTuple):
    """A step's drafts, with one row for each request in the batch's order.

    vLLM verifies all k positions of a row, even those that we left empty. An empty position
    therefore holds 0, which is a valid token id.
    """

    ids: Tensor  # [max_num_seqs, k], int64
    confidences: Tensor  # [max_num_seqs, k], float32

    @classmethod
    def zeros(cls, max_num_seqs: int, k: int, device: torch.device) -> Drafts:
        ids = torch.zeros((max_num_seqs, k), dtype=torch.int64, device=device)
        return cls(ids, torch.zeros((max_num_seqs, k), device=device))
