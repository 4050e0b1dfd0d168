"""Collects the target's hidden states in a blocking step, for a head that runs in the service."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from starsd_vllm.client.head_client import HeadClient
from starsd_vllm.engine.blocking_step import BlockingStep
from starsd_vllm.engine.drafts import Drafts

# A step that fits in this takes one copy. A long prompt's states are hundreds of megabytes, for
# which vLLM has left no room on the device, so they pass through it in pieces.
STAGING_BYTES = 16 << 20


class BlockingStepWithStates(BlockingStep):
    """It is the plain blocking step for as long as no replica serves a head."""

    _client: HeadClient

    def __init__(
        self,
        client: HeadClient,
        req_states: Any,
        drafts: Drafts,
        vocab_size: int,
        adaptive: bool,
        staging: Tensor,
    ) -> None:
        super().__init__(client, req_states, drafts, vocab_size, adaptive)
        self._staging = staging

    def propose(self, batch: Any, num_sampled: Tensor, k: int, hidden: Sequence[Tensor]) -> None:
        if not (hidden and self._client.wants_states):
            super().propose(batch, num_sampled, k, hidden)
            return
        states = HostStates(self._outcomes(batch, num_sampled), batch, hidden, self._staging)
        rows = self._follow(batch, states.table)
        for row in rows:
            # The target has not read the token that it has just sampled.
            start, data = states.before(row.number, row.length - row.has_sampled)
            self._client.add_states(row.req_id, start, data)
        self._draft(batch, rows, k)
        self._client.send_prompts()


def staging_buffer(device: torch.device) -> Tensor:
    """It is made at start-up, so vLLM counts it before it sizes its KV cache."""
    return torch.empty(STAGING_BYTES, dtype=torch.uint8, device=device)


class HostStates:
    """Which of the verified tokens are committed is known only after the copy, so it has all."""

    def __init__(self, table: Tensor, batch: Any, hidden: Sequence[Tensor], staging: Tensor):
        """`table` is int32, with a row for each request. `hidden` is by layer."""
        count = len(table)
        num_tokens = batch.num_tokens
        starts = batch.query_start_loc
        spans = torch.stack((starts[:count], starts[1 : count + 1], batch.seq_lens[:count]), 1)
        table = torch.cat((spans.int(), table), 1)
        size = self._state_bytes = sum(layer[0].nbytes for layer in hidden)
        header = table.nbytes
        on_host = torch.empty(header + num_tokens * size, dtype=torch.uint8)
        staging[:header] = table.view(torch.uint8).flatten()
        step = (len(staging) - header) // size
        for start in range(0, num_tokens, step):
            end = min(start + step, num_tokens)
            staged = staging[: header + (end - start) * size]
            states = staged[header:].view(hidden[0].dtype).view(end - start, -1)
            torch.cat([layer[start:end] for layer in hidden], 1, out=states)
            skipped = header if start else 0  # the table goes with the first piece
            on_host[skipped + start * size : header + end * size] = staged[skipped:]
        raw = on_host.numpy()
        rows = raw[:header].view(np.int32).reshape(table.shape)
        self.table: list[list[int]] = rows[:, 3:].tolist()
        self._spans = rows[:, :3].tolist()
        self._states = raw[header:].data

    def before(self, row: int, end: int) -> tuple[int, memoryview]:
        """The request's first position in this step, and its states from there to `end`."""
        first, last, seq_len = self._spans[row]
        start = seq_len - (last - first)
        last = min(last, first + max(0, end - start))
        return start, self._states[first * self._state_bytes : last * self._state_bytes]
