"""The adapter for vLLM 0.34 and later."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from starsd_vllm.engine.contract import check_interface
from starsd_vllm.engine.requests import Requests
from starsd_vllm.engine.settings import check_pipeline, read_settings
from starsd_vllm.engine.startup import FaultLog, start_client


class RemoteSpeculator(BaseSpeculator):
    """The first tensor-parallel rank talks to the service, and broadcasts whatever happens."""

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        check_interface(req_states)
        spec = vllm_config.speculative_config
        read_settings(spec, vllm_config.additional_config)  # a mistake stops all ranks alike
        check_pipeline(vllm_config)
        self._device = device
        self._k: int = spec.num_speculative_tokens
        self._group = get_tp_group()
        self._faults = FaultLog()
        self.enable_adaptive_verification: bool = spec.enable_adaptive_verification
        self.draft_token_confidence_probs = torch.zeros(
            (vllm_config.scheduler_config.max_num_seqs, self._k), device=device
        )
        self._requests: Requests | None = None
        if self._group.rank_in_group == 0:
            client, share_prefixes = start_client(vllm_config)
            self._requests = Requests(
                client,
                req_states,
                self._k,
                vocab_size=vllm_config.model_config.get_vocab_size(),
                # With a KV connector, the count of computed tokens is not the prefix cache's hit.
                reports_hits=vllm_config.kv_transfer_config is None,
                share_prefixes=share_prefixes,
            )

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """Nothing of ours runs on the device."""

    def capture(self) -> None:
        """Nothing of ours runs on the device."""

    def add_request(self, req_index: int, new_req_data: Any = None) -> None:
        self._guarded(Requests.add, req_index, new_req_data)

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        self._guarded(Requests.finish, finished_req_ids)

    def shutdown(self) -> None:
        self._guarded(Requests.close)
        super().shutdown()

    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Tensor,
        aux_hidden_states: list[Tensor] | None,
        num_sampled: Tensor,
        *args: Any,
        dummy_run: bool = False,
        num_speculative_tokens: int | None = None,
        **kwargs: Any,
    ) -> Tensor:
        # [ids, confidences' bits]. An empty slot is verified too, so it needs a valid id: 0.
        shape = (2, input_batch.num_reqs, self._k)
        if dummy_run:
            return torch.zeros(shape[1:], dtype=torch.int64, device=self._device)
        k = self._k if num_speculative_tokens is None else min(num_speculative_tokens, self._k)
        adaptive = self.enable_adaptive_verification
        hidden = aux_hidden_states or [last_hidden_states]
        found = self._guarded(Requests.propose, input_batch, num_sampled, k, adaptive, hidden)
        drafts = torch.from_numpy(np.zeros(shape, np.int32) if found is None else found)
        drafts = drafts.to(self._device, non_blocking=True)
        self._group.broadcast(drafts, src=0)
        if adaptive:
            self.draft_token_confidence_probs[: shape[1]] = drafts[1].view(torch.float32)
        return drafts[0].long()

    def _guarded(self, method: Any, *args: Any) -> Any:
        if self._requests is not None:
            try:
                return method(self._requests, *args)
            except Exception as error:
                self._faults.report(error)
        return None
