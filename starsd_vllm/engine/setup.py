"""All that either kind of step needs to know of its engine."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from starsd_vllm.client.ending import Ending, Spelling
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.protocol.messages import Target
from starsd_vllm.protocol.vocabulary import Vocabulary

# How long start-up waits for a service that is not `required`.
GREETING_TIMEOUT_S = 2.0
SERVING_ALONE = "Serving without model drafts, and trying again meanwhile: %s"


@dataclass(frozen=True)
class Setup:
    endpoint: str | None
    given: dict[str, Any]  # the options that the operator set
    vocabulary: Vocabulary
    vocab_size: int  # the model's, which may be padded
    target: Target | None = None
    num_in_lockstep: int = 1  # the engines that stall when this one does, itself included
    shares_host_memory: bool = True  # a GPU under Confidential Computing does not
    beside_head: bool = False
    watermarks: bool = False
    # With a scope: its tokens' texts, and how a request ends if vLLM does not show us that.
    spelling: Spelling = field(default_factory=Spelling)
    ending: Ending = field(default_factory=Ending)

    @property
    def options(self) -> ClientOptions:
        return ClientOptions(**self.given)

    @property
    def courier_options(self) -> dict[str, Any]:
        """A head's draft leaves a wait little to gain."""
        never_waits = self.beside_head and self.options.timeout_ms == "auto"
        return self.given | {"timeout_ms": 0} if never_waits else self.given
