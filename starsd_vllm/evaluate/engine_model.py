"""One engine at one load: what its steps and prompts cost, and how many requests it can run."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from starsd_vllm.cost import Cost
from starsd_vllm.engine.draft_length import USUAL_K, max_batch_size
from starsd_vllm.engine.target_traits import OwnHead
from starsd_vllm.evaluate.workload import Workload


@dataclass(frozen=True, eq=False)
class EngineModel:
    cost: Cost  # of the target
    batch_size: int
    name: str = ""  # of the load
    workload: Workload = field(default_factory=Workload)
    prompt_token_ms: float = 0.0
    num_gpus: int = 1
    # By k, the most requests whose KV cache fits in its memory. Any others wait in its queue.
    max_requests: Callable[[int], int] = lambda k: sys.maxsize
    # Of a head or a draft model that runs in the engine, between the target's steps.
    drafter: Cost | None = None
    drafting_ms: float = 0.0  # set by `at`
    # These two follow from the target. A hybrid keeps a state for each position of a draft, so its
    # k stays short. vLLM runs the modules of an MTP head in whole rounds.
    is_hybrid: bool = False
    head: OwnHead = field(default_factory=lambda: OwnHead("mtp"))

    def at(self, k: int, head_tokens: int | None = None) -> EngineModel:
        """This engine with drafts of k tokens, all or `head_tokens` of them its `drafter`'s."""
        size = min(self.batch_size, self.max_requests(k))
        drafting_s = 0.0
        if self.drafter and k:
            context = self.workload.context
            # The first pass also reads the tokens that the target has just verified.
            drafting_s = self.drafter.pass_s(size * (k + 1), size, context)
            drafting_s += ((head_tokens or k) - 1) * self.drafter.pass_s(size, size, context)
        return replace(self, batch_size=size, drafting_ms=1000 * float(drafting_s))

    def allows(self, k: int, head_tokens: int | None = None) -> bool:
        """Whether vLLM takes this fixed k, with no cost that we leave out."""
        if head_tokens and self.head.usable_k(head_tokens) != head_tokens:
            return False
        if k <= (head_tokens or USUAL_K):
            return True
        return not self.is_hybrid and self.at(k).batch_size <= max_batch_size(k)

    def step_ms(self, num_drafted: Any) -> Any:
        """The time of a step with this many draft tokens in all. Arrays work too."""
        size = self.batch_size
        target_s = self.cost.pass_s(size + num_drafted, size, self.workload.context)
        return 1000 * target_s + self.drafting_ms

    def as_stated(self) -> tuple[float, float]:
        """The `--step-ms` and `--token-ms` that give its plain steps, and those at the usual k."""
        num_drafted = self.batch_size * USUAL_K
        token_ms = float(self.step_ms(num_drafted) - self.step_ms(0)) / num_drafted
        return float(self.step_ms(0)) - self.batch_size * token_ms, token_ms
