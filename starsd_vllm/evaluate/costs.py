"""What a step costs. Nothing here is timed, so a verdict is the same on every machine."""

from __future__ import annotations

from typing import Any, NamedTuple

from starsd_vllm.engine.draft_length import USUAL_K, max_batch_size
from starsd_vllm.engine.target_traits import OwnHead

# The default target, and its requests in flight on each engine.
STEP_MS, TOKEN_MS = 25.0, 0.06
LIGHT, MEDIUM, HEAVY, GIVEN = "light", "medium", "heavy", "given"
BATCH_SIZES = {LIGHT: 16, MEDIUM: 64, HEAVY: 256}
# A round trip to a draft model's service, without its passes.
ROUND_TRIP_MS = 1.0
# A larger fleet is taken to have a replica of that service for every so many engines.
ENGINES_PER_REPLICA = 8
# A draft model's pass, and each token in it.
PASS_MS, ROW_MS = 2.0, 0.004
# For each token that an engine's own head drafts. EAGLE-3 takes 2.14 ms for three on an H100.
HEAD_MS = 0.7
# A smaller gain in tokens a second is within the error of these costs.
MIN_GAIN = 1.05
# With fewer tokens of answers, a log or a scope says little of what a memory would gain.
ENOUGH_TOKENS = 10_000


class Load(NamedTuple):
    """One engine's batch, and what its steps cost."""

    name: str
    step_ms: float
    token_ms: float  # for each token that a step verifies, the requests' own among them
    batch_size: int
    # These two follow from the target. A hybrid keeps a state for each position of a draft, so its
    # k stays short. vLLM runs the modules of an MTP head in whole rounds.
    is_hybrid: bool = False
    head: OwnHead = OwnHead("mtp")

    def allows(self, k: int, head_tokens: int | None = None) -> bool:
        """Whether vLLM takes this fixed k, with no cost that we leave out."""
        if head_tokens and self.head.usable_k(head_tokens) != head_tokens:
            return False
        if k <= (head_tokens or USUAL_K):
            return True
        return not self.is_hybrid and self.batch_size <= max_batch_size(k)

    def verify_ms(self, num_drafted: Any) -> Any:
        """The time of a step with this many draft tokens in all."""
        return self.step_ms + self.token_ms * (self.batch_size + num_drafted)


def loads(step_ms: float | None, token_ms: float | None, batch_size: int | None) -> list[Load]:
    """Without `token_ms`, a token takes the same part of a step as by default."""
    if step_ms is None:
        step_ms = STEP_MS
    if token_ms is None:
        token_ms = TOKEN_MS * step_ms / STEP_MS
    sizes = {GIVEN: batch_size} if batch_size else BATCH_SIZES
    return [Load(name, step_ms, token_ms, size) for name, size in sizes.items()]
