"""The figures that the capacity models take."""

from __future__ import annotations

import bisect
from dataclasses import dataclass
from functools import cached_property

from starsd_vllm.sources.estimate import Estimate

MAX_PASS_TOKENS = 2048


def tokens_per_step(acceptance: float, k: int) -> float:
    """The accepted tokens of a draft of k, and the target's own."""
    return sum(acceptance**depth for depth in range(k + 1))


def acceptance_of(found: float, k: int) -> float:
    """The inverse of `tokens_per_step`."""
    return bisect.bisect(range(1000), found, key=lambda p: tokens_per_step(p / 1000, k)) / 1000


@dataclass(frozen=True)
class Deployment:
    k: int
    tokens_per_step: float  # with the draft model's full drafts
    ngram_tokens_per_step: float
    pass_s: float  # of one row
    row_s: float  # for each further row
    verify_s: float
    verify_s_per_token: float = 0.0
    link_s: float = 0.0  # a round trip
    sync_s: float = 0.0  # what an engine loses in a step by bringing its tokens to the host
    concurrency: int = 1
    prompt_ratio: float = 0.0  # prompt tokens for each output token
    state_bytes: int = 0  # for each token, if the service has a head
    link_bytes_per_s: float = 1.25e9
    prompt_s_per_token: float = 0.0  # in the target
    max_rows: int = 256  # of a draft pass

    @cached_property
    def cost(self) -> Estimate:
        return Estimate(
            max(self.pass_s - self.row_s, 0), self.row_s, self.max_rows, MAX_PASS_TOKENS
        )

    @property
    def step_s(self) -> float:
        """The target's time for a step with full drafts."""
        return self.target_s(self.k + 1, self.tokens_per_step)

    @property
    def state_s(self) -> float:
        """The link's time for one token's hidden states."""
        return self.state_bytes / self.link_bytes_per_s

    @property
    def round_trip_s(self) -> float:
        """With the states of the step's new tokens. Those of prompts travel between steps."""
        return self.link_s + self.concurrency * self.tokens_per_step * self.state_s

    @property
    def read_tokens(self) -> float:
        """What the service reads for a draft, beside its k tokens: its share of the prompt."""
        return self.prompt_ratio * self.tokens_per_step

    def target_s(self, num_verified: int, num_committed: float) -> float:
        """The time of a step, given each request's tokens. Prompts keep pace with the output."""
        prompt_s = num_committed * self.prompt_ratio * self.prompt_s_per_token
        return self.verify_s + self.concurrency * (
            num_verified * self.verify_s_per_token + prompt_s
        )

    def plain_rate(self) -> float:
        """One engine's tokens a second with no speculation."""
        return self.concurrency / self.target_s(1, 1)

    def ngram_rate(self) -> float:
        """The same with vLLM's own n-gram method."""
        tokens = self.ngram_tokens_per_step
        return self.concurrency * tokens / self.target_s(self.k + 1, tokens)

    def local_rate(self) -> float:
        """The same with a draft model of its own, as fast as the service's."""
        draft_s = self.k * self.cost.pass_s(self.concurrency)
        return self.concurrency * self.tokens_per_step / (self.step_s + draft_s)
