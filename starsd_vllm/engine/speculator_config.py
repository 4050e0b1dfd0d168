"""The method `starsd`, as vLLM 0.34 and later configure it."""

from __future__ import annotations

import copy
from typing import Any

from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from starsd_vllm.engine.settings import NO_ENDPOINT, check_speculative_config
from starsd_vllm.engine.wrappers import wrap_frontend, wrap_scheduler
from starsd_vllm.errors import StarSDError

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"

# vLLM imports this module only if it is selected, and then in the scheduler's process too.
wrap_scheduler()


class StarSDConfig(SpeculatorConfig):
    # Some targets allow only a list of methods. To a target, our drafts are like n-gram drafts.
    base_method = "ngram"
    speculator_class = "starsd_vllm.engine.speculator.RemoteSpeculator"
    supported_options = frozenset({"speculator_options"})
    adaptive_verification_uses_draft_logits = False

    @classmethod
    def default_model(cls, spec: Any) -> str:
        return NO_ENDPOINT

    @classmethod
    def configure(cls, spec: Any) -> None:
        super().configure(spec)
        wrap_frontend()
        try:
            aux_layers = sorted(set(check_speculative_config(spec).get("aux_layers", ())))
        except StarSDError as error:
            raise ValueError(str(error)) from None  # which vLLM reports as a mistake in its options
        if aux_layers:
            # So that a target that cannot give its states refuses us by name.
            spec.method = "starsd"
            target = spec.target_model_config
            if aux_layers[-1] > (depth := target.get_total_num_hidden_layers()):
                raise ValueError(f"aux_layers goes beyond the target's {depth} layers.")
            # vLLM looks for the layers in the draft's configuration.
            draft = spec.draft_model_config = copy.copy(target)
            draft.hf_config = copy.copy(target.hf_config)
            setattr(draft.hf_config, LAYER_IDS, aux_layers)

    @property
    def uses_aux_hidden_states(self) -> bool:
        draft = self.spec_config.draft_model_config
        return draft is not None and bool(getattr(draft.hf_config, LAYER_IDS, None))
