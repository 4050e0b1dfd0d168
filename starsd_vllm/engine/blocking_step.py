"""The blocking step of vLLM 0.34 and later, which drafts on the host.

In each step it copies every request's newest tokens to the host, asks the client for drafts, and
copies those drafts back to the device. The first copy waits for the target's pass to end. So,
unlike the mailbox step, this step keeps vLLM from preparing the next pass in the meantime.

If the service runs an EAGLE head, the same copy also brings the target's hidden states, which the
client sends on to the service.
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

# The size of the device buffer through which hidden states go to the host. A step whose states fit
# in it takes one copy. A long prompt's states are hundreds of megabytes, for which vLLM has left no
# free space on the device, so they go through the buffer in pieces.
STAGING_BYTES = 16 << 20


class Row(NamedTuple):
    """One request's part in a step."""

    batch_index: int
    request: Request
    length: int  # The history's length, including the new tokens.
    has_sampled: bool  # This is false while the request is still in prefill.
    new_tokens: list[int]


class BlockingStep:
    """Keeps a client's sessions in step with vLLM's requests, and fills `drafts` from it."""

    def __init__(
        self,
        client: EngineClient,
        req_states: Any,
        requests: RequestTable,
        drafts: Drafts,
        vocab_size: int,
        adaptive: bool,
    ) -> None:
        """The drafts' confidences are filled in only under `adaptive` verification."""
        self._client = client
        self._req_states = req_states
        self._requests = requests
        self._drafts = drafts
        self._k = drafts.ids.shape[1]
        self._vocab_size = vocab_size
        self._adaptive = adaptive
        # Added to a history's length, these give the positions of its last k + 1 tokens.
        self._tail_offsets = torch.arange(-self._k - 1, 0, device=drafts.ids.device)

    def begin(self, request: Request, num_tokens: int, tokens: list[int] | None) -> None:
        """Open a session for a new or resumed request.

        vLLM 0.34 gives no `tokens`, so there the request's first step opens the session.
        """
        request.num_client_tokens = 0
        if tokens is not None:
            self._open(request, tokens)

    def end(self, request: Request) -> None:
        self._client.release(request.req_id)

    def close(self) -> None:
        self._client.close()

    def propose(self, batch: Any, num_sampled: Tensor, k: int, hidden: Sequence[Tensor]) -> None:
        """Draft up to k tokens for each request of `batch`, which is vLLM's InputBatch."""
        # This is the step's one copy to the host.
        outcomes = self._outcomes(batch, num_sampled).tolist()
        self._draft(batch, self._read_rows(batch, outcomes), k)

    def _outcomes(self, batch: Any, num_sampled: Tensor) -> Tensor:
        """Gather on the device what the host needs of this step, as [requests, k + 3] int32.

        A row has the number of sampled tokens, the history's length, and its last k + 1 tokens.
        """
        histories = self._req_states.all_token_ids.gpu
        slots = batch.idx_mapping.long()
        lengths = self._req_states.total_len.gpu[slots][:, None]
        positions = (lengths + self._tail_offsets).clamp_(0, histories.shape[1] - 1)
        tails = histories[slots[:, None], positions]
        return torch.cat((num_sampled[:, None].int(), lengths, tails), dim=1)

    def _read_rows(self, batch: Any, outcomes: list[list[int]]) -> list[Row]:
        """Find each request's new tokens in its outcome.

        If the client has no session for a request, or the outcome's tokens cannot bring the session
        up to date, the session is opened again from the whole history on the device.
        """
        histories = self._req_states.all_token_ids.gpu
        max_len = histories.shape[1]
        rows = []
        for index, (req_id, outcome) in enumerate(zip(batch.req_ids, outcomes, strict=False)):
            request = self._requests.get(req_id)
            if request is None or request.admission is None:
                continue
            num_sampled = outcome[0]
            length = min(outcome[1], max_len)
            num_new = length - request.num_client_tokens
            can_continue = request.num_client_tokens and 0 <= num_new <= self._k + 1
            if not can_continue:
                num_new = min(max(num_sampled, 0), self._k + 1)
                slot = self._req_states.req_id_to_index[req_id]
                self._open(request, histories[slot, : length - num_new].tolist())
            new_tokens = outcome[len(outcome) - num_new :]
            rows.append(Row(index, request, length, num_sampled > 0, new_tokens))
        return rows

    def _draft(self, batch: Any, rows: list[Row], k: int) -> None:
        """Commit the new tokens, and put the next drafts on the device."""
        # The ids and the confidences share one array, so that they take one copy.
        drafts = np.zeros((2, batch.num_reqs, self._k), np.int32)
        sampled = [row for row in rows if row.has_sampled]
        for row in sampled:
            row.request.num_client_tokens = row.length
        if sampled:
            drafts[:, [row.batch_index for row in sampled]] = self._ask_client(sampled, k)
        on_device = torch.from_numpy(drafts).to(self._drafts.ids.device, non_blocking=True)
        self._drafts.ids[: batch.num_reqs] = on_device[0]
        if self._adaptive:
            self._drafts.confidences[: batch.num_reqs] = on_device[1].view(torch.float32)

    def _ask_client(self, rows: list[Row], k: int) -> NDArray[np.int32]:
        """Return [2, rows, k]: the drafts' ids, and the bits of their float32 confidences."""
        new_tokens = {row.request.req_id: row.new_tokens for row in rows}
        try:
            proposed = self._client.propose(new_tokens, k)
        except Exception:
            # We cannot tell which tokens the client took, so the next step reopens these sessions.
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


class BlockingStepWithStates(BlockingStep):
    """A blocking step that also sends the target's hidden states to a head in the service.

    While no replica serves a head, it behaves exactly as the plain blocking step.
    """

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
        rows = self._read_rows(batch, states.outcomes)
        for row in rows:
            # The token that the target has just sampled has no state yet, as no pass has read it.
            end = row.length - row.has_sampled
            start, data = states.before(row.batch_index, end)
            self._client.add_states(row.request.req_id, start, data)
        self._draft(batch, rows, k)
        self._client.send_prompts()


def staging_buffer(device: torch.device) -> Tensor:
    """Allocate the staging buffer. Do so at start-up, before vLLM sizes its KV cache."""
    return torch.empty(STAGING_BYTES, dtype=torch.uint8, device=device)


class HostStates:
    """A step's outcomes and hidden states, copied to the host together.

    The host learns which draft tokens were accepted only from this copy, so the copy has the states
    of all the step's tokens. It is a header, followed by one state for each token. The header has a
    row of int32 for each request: the request's span in the batch, and then its outcome.
    """

    # A span is the request's first row in the batch, the row after its last, and its `seq_len`.
    _SPAN_WIDTH = 3

    def __init__(self, outcomes: Tensor, batch: Any, hidden: Sequence[Tensor], staging: Tensor):
        """`outcomes` is [requests, any] int32. `hidden` has a [tokens, width] for each layer."""
        num_requests = len(outcomes)
        num_tokens = batch.num_tokens
        starts = batch.query_start_loc
        columns = starts[:num_requests], starts[1 : num_requests + 1], batch.seq_lens[:num_requests]
        header = torch.cat((torch.stack(columns, 1).int(), outcomes), 1)
        header_bytes = header.nbytes
        state_bytes = sum(layer[0].nbytes for layer in hidden)

        on_host = torch.empty(header_bytes + num_tokens * state_bytes, dtype=torch.uint8)
        staging[:header_bytes] = header.view(torch.uint8).flatten()
        piece_len = (len(staging) - header_bytes) // state_bytes
        for start in range(0, num_tokens, piece_len):
            end = min(start + piece_len, num_tokens)
            staged = staging[: header_bytes + (end - start) * state_bytes]
            states = staged[header_bytes:].view(hidden[0].dtype).view(end - start, -1)
            torch.cat([layer[start:end] for layer in hidden], 1, out=states)
            skipped = header_bytes if start else 0  # Only the first piece copies the header.
            first_byte = skipped + start * state_bytes
            on_host[first_byte : header_bytes + end * state_bytes] = staged[skipped:]

        raw = on_host.numpy()
        rows = raw[:header_bytes].view(np.int32).reshape(header.shape)
        self.outcomes: list[list[int]] = rows[:, self._SPAN_WIDTH :].tolist()
        self._spans = rows[:, : self._SPAN_WIDTH].tolist()
        self._states = raw[header_bytes:].data
        self._state_bytes = state_bytes

    def before(self, batch_index: int, end: int) -> tuple[int, memoryview]:
        """Return a request's first position in this step, and its states from there up to `end`."""
        first_row, end_row, seq_len = self._spans[batch_index]
        start = seq_len - (end_row - first_row)
        end_row = min(end_row, first_row + max(0, end - start))
        return start, self._states[first_row * self._state_bytes : end_row * self._state_bytes]
