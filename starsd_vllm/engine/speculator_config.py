"""The config classes of the methods `starsd`, `starsd+mtp` and so on, for vLLM 0.34 and later.

vLLM asks a method's `SpeculatorConfig` to set up the speculative config, and to name the class that
each worker builds. `StarSDConfig` serves an engine with no head. For an engine with a head,
`BesideHeadConfig` lets vLLM set the head up as usual, and replaces only the class to build.
"""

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

# vLLM imports this module only if one of our methods is selected. It then does so in the
# scheduler's process too, which is where this wrapper is needed.
wrap_scheduler()


class StarSDConfig(SpeculatorConfig):
    """The method `starsd`, for an engine that has no head of its own."""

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
            # vLLM reports a ValueError as a mistake in its options.
            raise ValueError(str(error)) from None
        if aux_layers:
            _request_aux_layers(spec, aux_layers)

    @property
    def uses_aux_hidden_states(self) -> bool:
        draft = self.spec_config.draft_model_config
        return draft is not None and bool(getattr(draft.hf_config, LAYER_IDS, None))


def _request_aux_layers(spec: Any, aux_layers: list[int]) -> None:
    """Have the target output these layers' hidden states, for an EAGLE-3 head in the service."""
    # A target that cannot give its states then refuses the method "starsd", and not "ngram".
    spec.method = "starsd"
    target = spec.target_model_config
    depth = target.get_total_num_hidden_layers()
    if aux_layers[-1] > depth:
        raise ValueError(f"aux_layers goes beyond the target's {depth} layers.")
    # vLLM looks for the layers in the draft model's config, which so far is the target's own.
    draft = copy.copy(target)
    draft.hf_config = copy.copy(target.hf_config)
    setattr(draft.hf_config, LAYER_IDS, aux_layers)
    spec.draft_model_config = draft


def stock_head_config(spec: Any) -> Any:
    """Return the head's `SpeculatorConfig`, of the class that vLLM would choose without us."""
    stock_spec = copy.copy(spec)
    stock_spec.custom_method = None
    return type(stock_spec.speculator_config)(spec)


class BesideHeadConfig(SpeculatorConfig):
    """The base of the methods `starsd+METHOD`, under which vLLM sets up the head as for METHOD.

    vLLM adapts its own methods to the target and the checkpoint, but not a custom method. So this
    class holds no settings of a head. It hides our part of the speculative config, and asks vLLM.
    """

    speculator_class = SPECULATOR
    # vLLM checks a config against the next three attributes. `configure` has already had it check
    # against the head's own, so these values let everything pass.
    supported_options = frozenset(field.name for field in dataclasses.fields(SpeculativeConfig))
    projects_context_kv = True
    adaptive_verification_uses_draft_logits = False

    def __new__(cls, spec: Any) -> Any:
        """Return the head's own config object, changed only to name our speculator."""
        config = stock_head_config(spec)
        config.speculator_class = cls.speculator_class
        return config

    @classmethod
    def default_model(cls, spec: Any) -> None:
        """Name no model here. vLLM finds the head's checkpoint during `configure`."""

    @classmethod
    def configure(cls, spec: Any) -> None:
        """Run vLLM's set-up of the config again, with our fields hidden, and then restore them."""
        wrap_frontend()
        # `subfolder` is hidden too. vLLM has turned it into `model`, and would refuse to see both.
        names = ("custom_method", "speculator_options", "subfolder")
        hidden = {name: getattr(spec, name, None) for name in names}
        try:
            head_tokens = check_head(spec)
            k = spec.num_speculative_tokens
            # A head's limits on k apply only to the tokens that the head itself drafts.
            vars(spec).update(dict.fromkeys(hidden), num_speculative_tokens=head_tokens or k)
            spec.__post_init__()
            vars(spec).update(hidden, num_speculative_tokens=k or spec.num_speculative_tokens)
            check_speculative_config(spec)
            check_modules(spec, head_tokens, vllm_version())
        except StarSDError as error:
            # vLLM reports a ValueError as a mistake in its options.
            raise ValueError(str(error)) from None


# vLLM imports a config class by name, so each head's method has a subclass named after it.
globals().update(
    {method: type(method, (BesideHeadConfig,), {"base_method": method}) for method in HEAD_METHODS}
)
