"""The step that copies its outcome to the host and calls the client there, from vLLM 0.34 on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from starsd_vllm.client.access import Admission
from starsd_vllm.client.head_client import HeadClient
from starsd_vllm.drafting.mixer import for_budget
from starsd_vllm.engine.drafts import Drafts

# A step that fits in this takes one copy. A long prompt's states are hundreds of megabytes, for
# which vLLM has left no room on the device, so they pass through it in pieces.
STAGING_BYTES = 16 << 20


@dataclass(slots=True)
class _Request:
    admission: Admission
    # How many tokens the client has. At 0, the next step opens the session.
    length: int = 0


class BlockingStep:
    def __init__(
        self,
        client: HeadClient,
        req_states: Any,
        drafts: Drafts,
        vocab_size: int,
        adaptive: bool,
        staging: Tensor | None = None,
    ) -> None:
        """Only with a `staging` buffer can it send hidden states."""
        self._client, self._staging = client, staging
        self._states = req_states
        self._drafts = drafts
        self._k = drafts.ids.shape[1]
        self._vocab_size = vocab_size
        self._adaptive = adaptive
        self._requests: dict[str, _Request] = {}
        self._recent = torch.arange(-self._k - 1, 0, device=drafts.ids.device)

    def begin(
        self, req_id: str, slot: int, request: Admission, num_tokens: int, tokens: list[int] | None
    ) -> None:
        self._requests[req_id] = _Request(request)
        if tokens is not None:
            self._open(req_id, tokens)

    def end(self, req_id: str) -> None:
        self._requests.pop(req_id, None)
        self._client.release(req_id)

    def close(self) -> None:
        self._client.close()

    def propose(self, batch: Any, num_sampled: Tensor, k: int, hidden: Sequence[Tensor]) -> None:
        history, slots = self._states.all_token_ids.gpu, batch.idx_mapping.long()
        lengths = self._states.total_len.gpu[slots][:, None]
        recent = history[slots[:, None], (lengths + self._recent).clamp_(0, history.shape[1] - 1)]
        table = torch.cat((num_sampled[:, None].int(), lengths, recent), dim=1)
        # The step's one copy to the host.
        states = None
        if hidden and self._client.wants_states and self._staging is not None:
            states = HostStates(table, batch, hidden, self._staging)
        on_host = states.table if states else table.tolist()

        new_tokens, rows = {}, []
        for row, (req_id, values) in enumerate(zip(batch.req_ids, on_host, strict=False)):
            if (request := self._requests.get(req_id)) is None:
                continue
            length = min(values[1], history.shape[1])
            num_new = length - request.length
            if not (request.length and 0 <= num_new <= self._k + 1):
                num_new = min(max(values[0], 0), self._k + 1)
                slot = self._states.req_id_to_index[req_id]
                self._open(req_id, history[slot, : length - num_new].tolist())
            if states:  # the newest token has not been read yet
                self._client.add_states(req_id, *states.before(row, length - (values[0] > 0)))
            if values[0] > 0:  # else its prompt is still being read
                new_tokens[req_id] = values[len(values) - num_new :]
                request.length = length
                rows.append(row)

        drafts = np.zeros((2, batch.num_reqs, self._k), np.int32)
        if rows:
            drafts[:, rows] = self._draft(new_tokens, k)
        ids, bits = torch.from_numpy(drafts).to(history.device, non_blocking=True)
        self._drafts.ids[: batch.num_reqs] = ids
        if self._adaptive:
            self._drafts.confidences[: batch.num_reqs] = bits.view(torch.float32)
        if states:
            self._client.send_prompts()

    def _draft(self, new_tokens: dict[str, list[int]], k: int) -> NDArray[np.int32]:
        """[2, requests, k]: the drafts' ids, and the bits of their float32 confidences."""
        try:
            proposed = self._client.propose(new_tokens, k)
        except Exception:
            for req_id in new_tokens:
                self._requests[req_id].length = 0
            raise
        padding, drafts = [0] * self._k, np.zeros((2, len(proposed), self._k), np.int32)
        drafts[0] = [(draft + padding)[: self._k] for draft in proposed.values()]
        drafts[0, drafts[0] >= self._vocab_size] = 0
        if self._adaptive:
            confidences = [(self._client.confidences(tag) + padding)[: self._k] for tag in proposed]
            drafts[1] = for_budget(np.array(confidences, np.float32)).view(np.int32)
        return drafts

    def _open(self, req_id: str, tokens: list[int]) -> None:
        request = self._requests[req_id]
        self._client.admit(req_id, tokens, request.admission)
        request.length = len(tokens)


def staging_buffer(device: torch.device) -> Tensor:
    """It is made at start-up, so vLLM counts it before it sizes its KV cache."""
    return torch.empty(STAGING_BYTES, dtype=torch.uint8, device=device)


class HostStates:
    """Which of the verified tokens are committed is known only after the copy, so it has all."""

    def __init__(self, table: Tensor, batch: Any, hidden: Sequence[Tensor], staging: Tensor):
        """`table` is int32, with a row for each request. `hidden` is by layer."""
        count, num_tokens = len(table), batch.num_tokens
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
