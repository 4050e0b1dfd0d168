"""Follows the requests in the `RequestState` of vLLM 0.34 and later with a client's sessions."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from starsd_vllm.client.head_client import HeadClient
from starsd_vllm.engine.states import HostStates

# vLLM warms up on requests that it invents, such as _warmup_0_.
_INVENTED = re.compile(r"_\w*warmup\w*_")


@dataclass(slots=True)
class _Request:
    num_cached: int
    temperature: float = 0.0
    remote: bool = True
    # How many tokens the client has. At 0, the next step opens the session.
    length: int = 0


class Requests:
    def __init__(
        self,
        client: HeadClient,
        req_states: Any,
        k: int,
        *,
        vocab_size: int,
        reports_hits: bool,
        share_prefixes: bool,
    ) -> None:
        self._client = client
        self._states = req_states
        self._k = k
        self._vocab_size = vocab_size
        self._reports_hits = reports_hits
        self._share_prefixes = share_prefixes
        self._requests: dict[str, _Request] = {}
        self._recent = torch.arange(-k - 1, 0, device=req_states.total_len.gpu.device)

    def add(self, index: int, data: Any) -> None:
        """`data` is vLLM's NewRequestData, which 0.34 does not pass."""
        req_id = self._states.index_to_req_id[index]
        if _INVENTED.fullmatch(req_id):
            return
        # The count is the prefix cache's hit only at a request's first admission.
        if self._reports_hits and req_id not in self._requests:
            num_cached = int(self._states.num_computed_prefill_tokens[index])
        else:
            num_cached = int(self._states.prefill_len.np[index]) if self._share_prefixes else 0
        # A request stays in the engine until we have seen that it may leave.
        request = self._requests[req_id] = _Request(num_cached, remote=False)
        if data is None:
            request.remote = self._states.max_seq_len[index] - self._states.prompt_len.np[index] > 1
        elif data.sampling_params is not None:
            request.temperature = data.sampling_params.temperature
            request.remote = _may_leave(data)
            self._open(req_id, request, data.prefill_token_ids)

    def finish(self, req_ids: set[str]) -> None:
        for req_id in req_ids:
            self._requests.pop(req_id, None)
            self._client.release(req_id)

    def close(self) -> None:
        self._client.close()

    def propose(
        self, batch: Any, num_sampled: Tensor, k: int, adaptive: bool, hidden: Sequence[Tensor] = ()
    ) -> NDArray[np.int32]:
        """[2, requests, k]: the drafts' ids, and the bits of their float32 confidences."""
        history, slots = self._states.all_token_ids.gpu, batch.idx_mapping.long()
        lengths = self._states.total_len.gpu[slots][:, None]
        recent = history[slots[:, None], (lengths + self._recent).clamp_(0, history.shape[1] - 1)]
        table = torch.cat((num_sampled[:, None].int(), lengths, recent), dim=1)
        # The step's one copy to the host.
        states = HostStates(table, batch, hidden) if hidden and self._client.wants_states else None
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
                self._open(req_id, request, history[slot, : length - num_new].tolist())
            if states:  # the newest token has not been read yet
                self._client.add_states(req_id, *states.before(row, length - (values[0] > 0)))
            if values[0] > 0:  # else its prompt is still being read
                new_tokens[req_id] = values[len(values) - num_new :]
                request.length = length
                rows.append(row)

        drafts = np.zeros((2, batch.num_reqs, self._k), np.int32)
        if rows:
            drafts[:, rows] = self._draft(new_tokens, k, adaptive)
        if states:
            self._client.send_prompts()
        return drafts

    def _draft(self, new_tokens: dict[str, list[int]], k: int, adaptive: bool) -> NDArray[np.int32]:
        try:
            proposed = self._client.propose(new_tokens, k)
        except Exception:
            for req_id in new_tokens:
                self._requests[req_id].length = 0
            raise
        padding, drafts = [0] * self._k, np.zeros((2, len(proposed), self._k), np.int32)
        drafts[0] = [(draft + padding)[: self._k] for draft in proposed.values()]
        drafts[0, drafts[0] >= self._vocab_size] = 0
        if adaptive:
            confidences = [(self._client.confidences(tag) + padding)[: self._k] for tag in proposed]
            drafts[1] = np.array(confidences, np.float32).view(np.int32)
        return drafts

    def _open(self, req_id: str, request: _Request, tokens: list[int]) -> None:
        self._client.open(
            req_id, tokens, request.num_cached, request.temperature, remote=request.remote
        )
        request.length = len(tokens)


def _may_leave(data: Any) -> bool:
    """Whether the service should draft for this request."""
    params = data.sampling_params
    opted_out = str((params.extra_args or {}).get("starsd")).lower() in ("off", "false", "0")
    # Which sample a seed gives depends on the drafts, and the service's depend on timing.
    seeded = params.seed is not None and params.temperature > 0
    placeholders = bool(data.mm_features) or data.prompt_embeds is not None
    return not (opted_out or seeded or placeholders or params.max_tokens == 1)
