"""The methods `starsd`, `starsd+mtp` and so on, as vLLM 0.34 and later configure them."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

from vllm.config import SpeculativeConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from starsd_vllm.engine.settings import (
    NO_ENDPOINT,
    check_head,
    check_modules,
    check_speculative_config,
)
from starsd_vllm.engine.versions import HEAD_METHODS, vllm_version
from starsd_vllm.engine.wrappers import wrap_frontend, wrap_scheduler
from starsd_vllm.errors import StarSDError

SPECULATOR = "starsd_vllm.engine.speculator.Speculator"
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"

# vLLM imports this module only if it is selected, and then in the scheduler's process too.
wrap_scheduler()


class StarSDConfig(SpeculatorConfig):
    # Some targets allow only a list of methods. To a target, our drafts are like n-gram drafts.
    base_method = "ngram"
    speculator_class = SPECULATOR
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


def own_config(spec: Any) -> Any:
    """The head's `SpeculatorConfig`, of the class that it would have without us."""
    alone = copy.copy(spec)
    alone.custom_method = None
    return type(alone.speculator_config)(spec)


class BesideHeadConfig(SpeculatorConfig):
    """vLLM sets the head up itself, as under the head's own name.

    It does not specialize a custom method for the target or the checkpoint. So this class holds no
    settings: it asks vLLM about a configuration from which our part has been hidden.
    """

    speculator_class = SPECULATOR
    # `configure` has already run the checks that vLLM makes with these.
    supported_options = frozenset(field.name for field in dataclasses.fields(SpeculativeConfig))
    projects_context_kv = True
    adaptive_verification_uses_draft_logits = False

    def __new__(cls, spec: Any) -> Any:
        config = own_config(spec)
        config.speculator_class = cls.speculator_class
        return config

    @classmethod
    def default_model(cls, spec: Any) -> None:
        """`configure` finds it."""

    @classmethod
    def configure(cls, spec: Any) -> None:
        wrap_frontend()
        # vLLM has turned `subfolder` into `model` by now, and would refuse to see both.
        names = ("custom_method", "speculator_options", "subfolder")
        hidden = {name: getattr(spec, name, None) for name in names}
        try:
            head_tokens = check_head(spec)
            k = spec.num_speculative_tokens
            # A head's limits on k apply to the tokens that it drafts.
            vars(spec).update(dict.fromkeys(hidden), num_speculative_tokens=head_tokens or k)
            spec.__post_init__()
            vars(spec).update(hidden, num_speculative_tokens=k or spec.num_speculative_tokens)
            check_speculative_config(spec)
            check_modules(spec, head_tokens, vllm_version())
        except StarSDError as error:
            raise ValueError(str(error)) from None  # which vLLM reports as a mistake in its options


# vLLM finds each by its name.
globals().update(
    {method: type(method, (BesideHeadConfig,), {"base_method": method}) for method in HEAD_METHODS}
)
