"""Brings a step's tokens, and with them the target's hidden states, to the host in one copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


class HostStates:
    """Which of the verified tokens are committed is known only after the copy, so it has all."""

    def __init__(self, table: Tensor, batch: Any, hidden: Sequence[Tensor]) -> None:
        """`table` is int32, with a row for each request. `hidden` is by layer."""
        count = len(table)
        starts = batch.query_start_loc
        spans = torch.stack((starts[:count], starts[1 : count + 1], batch.seq_lens[:count]), 1)
        table = torch.cat((spans.int(), table), 1)
        states = torch.cat([layer[: batch.num_tokens] for layer in hidden], 1)
        raw = [each.view(torch.uint8).flatten() for each in (table, states)]
        on_host = torch.cat(raw).cpu().numpy()
        rows = on_host[: len(raw[0])].view(np.int32).reshape(table.shape)
        self.table: list[list[int]] = rows[:, 3:].tolist()
        self._spans = rows[:, :3].tolist()
        self._states = on_host[len(raw[0]) :].data
        self._state_bytes = len(raw[1]) // len(states)

    def before(self, row: int, end: int) -> tuple[int, memoryview]:
        """The request's first position in this step, and its states from there to `end`."""
        first, last, seq_len = self._spans[row]
        start = seq_len - (last - first)
        last = min(last, first + max(0, end - start))
        return start, self._states[first * self._state_bytes : last * self._state_bytes]
