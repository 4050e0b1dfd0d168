"""Where either kind of step leaves its result."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Drafts(NamedTuple):
    """In the batch's order. vLLM verifies an empty place too, so that holds a valid id: 0."""

    ids: Tensor  # [max_num_seqs, k], int64
    confidences: Tensor  # the same, float32

    @classmethod
    def zeros(cls, max_num_seqs: int, k: int, device: torch.device) -> Drafts:
        ids = torch.zeros((max_num_seqs, k), dtype=torch.int64, device=device)
        return cls(ids, torch.zeros((max_num_seqs, k), device=device))
