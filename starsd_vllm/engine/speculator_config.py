"""The method `starsd`, as vLLM 0.34 and later configure it. Every vLLM process imports this."""

from __future__ import annotations

from typing import Any

from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from starsd_vllm.engine.settings import NO_ENDPOINT, check_speculative_config
from starsd_vllm.errors import StarSDError


class StarSDConfig(SpeculatorConfig):
    speculator_class = "starsd_vllm.engine.speculator.RemoteSpeculator"
    supported_options = frozenset({"speculator_options"})
    adaptive_verification_uses_draft_logits = False

    @classmethod
    def default_model(cls, spec: Any) -> str:
        return NO_ENDPOINT

    @classmethod
    def configure(cls, spec: Any) -> None:
        super().configure(spec)
        try:
            check_speculative_config(spec)
        except StarSDError as error:
            raise ValueError(str(error)) from None  # which vLLM reports as a mistake in its options
