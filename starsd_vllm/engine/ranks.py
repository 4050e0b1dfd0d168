"""The tensor-parallel ranks of an engine. The first one drafts, and the others take its drafts."""

from __future__ import annotations

import torch
from torch import Tensor
from vllm.distributed import get_tp_group


class Ranks:
    def __init__(self, device: torch.device) -> None:
        """Every rank must make one, since that takes a broadcast."""
        self._group = group = get_tp_group()
        self.is_first: bool = group.rank_in_group == 0
        # The group's own broadcast would open a second NCCL communicator beside vLLM's.
        nccl = getattr(group.device_communicator, "pynccl_comm", None)
        self._sender = group if nccl is None or nccl.disabled else group.device_communicator
        # Whatever a first broadcast allocates must be there before vLLM sizes its KV cache.
        self.broadcast(torch.zeros(1, dtype=torch.int64, device=device))

    def broadcast(self, tensor: Tensor) -> None:
        """In place, from the first rank."""
        self._sender.broadcast(tensor, 0)

    def gather(self, text: str) -> list[str]:
        texts = [""] * self._group.world_size
        torch.distributed.all_gather_object(texts, text, self._group.cpu_group)
        return texts
