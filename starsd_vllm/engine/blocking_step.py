"""The step that copies its outcome to the host and calls the client there, from vLLM 0.34 on.

Collects the target's hidden states in a blocking step, for a head that runs in the service.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from starsd_vllm.client.draft_client import EngineClient
from starsd_vllm.client.head_client import HeadClient
from starsd_vllm.drafting.mixer import for_budget
from starsd_vllm.engine.drafts import Drafts
from starsd_vllm.engine.request_table import Request, RequestTable


class Row(NamedTuple):
    """One request's part in a step."""

    number: int  # in the batch
    request: Request
    length: int  # of its history, with the new tokens
    has_sampled: bool  # else its prompt is still being read
    new_tokens: list[int]


class BlockingStep:
    def __init__(
        self,
        client: EngineClient,
        req_states: Any,
        requests: RequestTable,
        drafts: Drafts,
        vocab_size: int,
        adaptive: bool,
    ) -> None:
        self._client = client
        self._states = req_states
        self._drafts = drafts
        self._k = drafts.ids.shape[1]
        self._vocab_size = vocab_size
        self._adaptive = adaptive
        self._requests = requests
        self._recent = torch.arange(-self._k - 1, 0, device=drafts.ids.device)

    def begin(self, request: Request, num_tokens: int, tokens: list[int] | None) -> None:
        request.num_client_tokens = 0
        if tokens is not None:
            self._open(request, tokens)

    def end(self, request: Request) -> None:
        self._client.release(request.req_id)

    def close(self) -> None:
        self._client.close()

    def propose(self, batch: Any, num_sampled: Tensor, k: int, hidden: Sequence[Tensor]) -> None:
        # This is the step's one copy to the host.
        outcomes = self._outcomes(batch, num_sampled).tolist()
        self._draft(batch, self._follow(batch, outcomes), k)

    def _outcomes(self, batch: Any, num_sampled: Tensor) -> Tensor:
        """[requests, k + 3]: how many tokens each sampled, its length, and its last k + 1."""
        history = self._states.all_token_ids.gpu
        slots = batch.idx_mapping.long()
        lengths = self._states.total_len.gpu[slots][:, None]
        recent = history[slots[:, None], (lengths + self._recent).clamp_(0, history.shape[1] - 1)]
        return torch.cat((num_sampled[:, None].int(), lengths, recent), dim=1)

    def _follow(self, batch: Any, outcomes: list[list[int]]) -> list[Row]:
        """Find each request's new tokens. One that the client has lost track of opens again."""
        history = self._states.all_token_ids.gpu
        max_len = history.shape[1]
        rows = []
        for number, (req_id, values) in enumerate(zip(batch.req_ids, outcomes, strict=False)):
            request = self._requests.get(req_id)
            if request is None or request.admission is None:
                continue
            num_sampled = values[0]
            length = min(values[1], max_len)
            num_new = length - request.num_client_tokens
            if not (request.num_client_tokens and 0 <= num_new <= self._k + 1):
                num_new = min(max(num_sampled, 0), self._k + 1)
                slot = self._states.req_id_to_index[req_id]
                self._open(request, history[slot, : length - num_new].tolist())
            new_tokens = values[len(values) - num_new :]
            rows.append(Row(number, request, length, num_sampled > 0, new_tokens))
        return rows

    def _draft(self, batch: Any, rows: list[Row], k: int) -> None:
        """Commit the new tokens, and put the next drafts on the device."""
        drafts = np.zeros((2, batch.num_reqs, self._k), np.int32)
        sampled = [row for row in rows if row.has_sampled]
        for row in sampled:
            row.request.num_client_tokens = row.length
        if sampled:
            drafts[:, [row.number for row in sampled]] = self._ask_client(sampled, k)
        on_device = torch.from_numpy(drafts).to(self._drafts.ids.device, non_blocking=True)
        self._drafts.ids[: batch.num_reqs] = on_device[0]
        if self._adaptive:
            self._drafts.confidences[: batch.num_reqs] = on_device[1].view(torch.float32)

    def _ask_client(self, rows: list[Row], k: int) -> NDArray[np.int32]:
        """[2, requests, k]: the drafts' ids, and the bits of their float32 confidences."""
        new_tokens = {row.request.req_id: row.new_tokens for row in rows}
        try:
            proposed = self._client.propose(new_tokens, k)
        except Exception:
            for row in rows:
                row.request.num_client_tokens = 0
            raise
        padding = [0] * self._k
        drafts = np.zeros((2, len(proposed), self._k), np.int32)
        drafts[0] = [(draft + padding)[: self._k] for draft in proposed.values()]
        drafts[0, drafts[0] >= self._vocab_size] = 0
        if self._adaptive:
            confidences = [(self._client.confidences(tag) + padding)[: self._k] for tag in proposed]
            drafts[1] = for_budget(np.array(confidences, np.float32)).view(np.int32)
        return drafts

    def _open(self, request: Request, tokens: list[int]) -> None:
        assert request.admission is not None
        self._client.admit(request.req_id, tokens, request.admission)
        request.num_client_tokens = len(tokens)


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
        requests: RequestTable,
        drafts: Drafts,
        vocab_size: int,
        adaptive: bool,
        staging: Tensor,
    ) -> None:
        super().__init__(client, req_states, requests, drafts, vocab_size, adaptive)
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
            self._client.add_states(row.request.req_id, start, data)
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
