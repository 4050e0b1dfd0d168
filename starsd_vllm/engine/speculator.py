"""The adapter for vLLM 0.34 and later."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from starsd_vllm.engine.contract import check_interface
from starsd_vllm.engine.drafts import Drafts
from starsd_vllm.engine.ranks import Ranks
from starsd_vllm.engine.settings import (
    check_pipeline,
    check_version,
    read_settings,
    verifies_drafts,
)
from starsd_vllm.engine.startup import FaultLog, read_setup
from starsd_vllm.engine.steps import Steps
from starsd_vllm.engine.versions import vllm_version


class RemoteSpeculator(BaseSpeculator):
    """The first tensor-parallel rank talks to the service, and broadcasts whatever happens."""

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        check_interface(req_states)
        spec = vllm_config.speculative_config
        # A mistake stops all ranks alike.
        _, options = read_settings(spec, vllm_config.additional_config)
        check_version(options, vllm_version(), has_lora=vllm_config.lora_config is not None)
        check_pipeline(vllm_config)
        self._k: int = spec.num_speculative_tokens
        self._ranks = Ranks(device)
        self._faults = FaultLog()
        self.enable_adaptive_verification: bool = spec.enable_adaptive_verification
        self._drafts = Drafts.zeros(vllm_config.scheduler_config.max_num_seqs, self._k, device)
        self.draft_token_confidence_probs = self._drafts.confidences
        self._steps: Steps | None = None
        if self._ranks.is_first and verifies_drafts(spec):
            self._steps = Steps(
                read_setup(vllm_config),
                req_states,
                self._drafts,
                adaptive=self.enable_adaptive_verification,
                # With a KV connector, the count of computed tokens is not the prefix cache's hit.
                reports_hits=vllm_config.kv_transfer_config is None,
            )

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """Our few kernels are launched directly."""

    def capture(self) -> None:
        """Our few kernels are launched directly."""

    def add_request(self, req_index: int, new_req_data: Any = None) -> None:
        self._guarded(Steps.add, req_index, new_req_data)

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        self._guarded(Steps.finish, finished_req_ids)

    def shutdown(self) -> None:
        self._guarded(Steps.close)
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
        ids = self._drafts.ids[: input_batch.num_reqs]
        if dummy_run:
            return ids
        k = self._k if num_speculative_tokens is None else min(num_speculative_tokens, self._k)
        if self._steps is not None:
            hidden = aux_hidden_states or [last_hidden_states]
            step = (input_batch, num_sampled, k, hidden)
            if not self._faults.guard(self._steps.current.propose, *step):
                ids.zero_()  # it holds the last step's, in which vLLM may have written -1
        self._ranks.broadcast(ids)
        if self.enable_adaptive_verification:
            self._ranks.broadcast(self._drafts.confidences[: input_batch.num_reqs])
        return ids

    def _guarded(self, method: Any, *args: Any) -> None:
        if self._steps is not None:
            self._faults.guard(method, self._steps, *args)
