"""The methods `starsd+mtp` and so on. vLLM sets the head up itself, as under the head's own name.

vLLM does not specialize a custom method for the target or the checkpoint. So these classes hold no
settings: they ask vLLM about a configuration from which our part has been hidden.
"""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

from vllm.config import SpeculativeConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from starsd_vllm.engine.settings import check_head, check_speculative_config
from starsd_vllm.engine.wrappers import wrap_frontend, wrap_scheduler
from starsd_vllm.errors import StarSDError

# vLLM imports this module only if it is selected, and then in the scheduler's process too.
wrap_scheduler()


def own_config(spec: Any) -> Any:
    """The head's `SpeculatorConfig`, of the class that it would have without us."""
    alone = copy.copy(spec)
    alone.custom_method = None
    return type(alone.speculator_config)(spec)


class BesideHeadConfig(SpeculatorConfig):
    speculator_class = "starsd_vllm.engine.head_speculator.AnyHeadSpeculator"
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
            check_head(spec)
            vars(spec).update(dict.fromkeys(hidden))
            spec.__post_init__()
            vars(spec).update(hidden)
            check_speculative_config(spec)
        except StarSDError as error:
            raise ValueError(str(error)) from None  # which vLLM reports as a mistake in its options


class MTP(BesideHeadConfig):
    base_method = "mtp"


class EAGLE3(BesideHeadConfig):
    base_method = "eagle3"


class EAGLE(BesideHeadConfig):
    base_method = "eagle"


class DFLASH(BesideHeadConfig):
    base_method = "dflash"
