"""The adapter for vLLM 0.22 to 0.33."""

from __future__ import annotations

import contextlib
from typing import Any

from starsd_vllm.engine.rows import RequestRows
from starsd_vllm.engine.settings import check_version, read_settings
from starsd_vllm.engine.startup import FaultLog, log_blocking, read_setup, start_client
from starsd_vllm.engine.versions import has_speculators, vllm_version, wrong_adapter
from starsd_vllm.errors import StarSDError


class RemoteProposer:
    """For `{"method": "custom_class", "model": "starsd_vllm.RemoteProposer"}`. vLLM builds it."""

    def __init__(self, vllm_config: Any) -> None:
        if has_speculators():
            raise wrong_adapter()
        from vllm.distributed import get_tp_group

        spec = vllm_config.speculative_config
        model = vllm_config.model_config
        # A mistake stops all ranks alike.
        _, options = read_settings(spec, vllm_config.additional_config)
        check_version(options, vllm_version(), has_lora=vllm_config.lora_config is not None)
        if model.enable_prompt_embeds:
            raise StarSDError(
                "With --enable-prompt-embeds, this vLLM would show us one request's tokens as "
                "another's. Leave it out, or use vLLM 0.35 or later."
            )
        self._group = get_tp_group()
        # Otherwise vLLM uses only the first rank's drafts.
        backend = vllm_config.parallel_config.distributed_executor_backend
        self._broadcasts = backend == "external_launcher"
        self._faults = FaultLog()
        self._rows: RequestRows | None = None
        if self._group.rank_in_group == 0:
            setup = read_setup(vllm_config)
            k = spec.num_speculative_tokens
            log_blocking("the mailbox needs vLLM 0.34 or later")
            client = start_client(setup)
            self._rows = RequestRows(client, k, setup.vocab_size, bool(setup.options.scope))

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """The draft model is the service's."""

    def propose(
        self,
        sampled_token_ids: list[list[int]],
        num_tokens_no_spec: Any,
        token_ids_cpu: Any,
        slot_mappings: Any = None,
    ) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in sampled_token_ids]
        if self._rows is not None:
            try:
                drafts = self._rows.propose(sampled_token_ids, num_tokens_no_spec, token_ids_cpu)
            except Exception as error:
                self._faults.report(error)
                with contextlib.suppress(Exception):
                    self._rows.clear()  # the next step opens every session anew
        if self._broadcasts:
            drafts = self._group.broadcast_object(drafts, src=0)
        return drafts
