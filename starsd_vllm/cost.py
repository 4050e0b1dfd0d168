"""What a forward pass costs, for a target and for a draft model alike.

`evaluate.hardware` derives a cost from a model's config.json and a GPU's name. A running service
measures its own. An operator can also state one, as a fixed time and a time for each token.

The matrix products and attention overlap their reads with their arithmetic, so each takes about as
long as the slower of the two. All else is added. Measured kernels for experts overlap nothing.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

# Prompts are read in chunks of this many tokens, as by vLLM's scheduler.
PROMPT_CHUNK = 2048


@dataclass(frozen=True)
class Cost:
    """All times are in seconds. A *row* is one sequence in a pass, which reads its own KV cache."""

    fixed_s: float  # kernel launches, and the latency of the all-reduces
    token_s: float  # for each token: what nothing overlaps, such as the all-reduces' bytes
    context_s: float = 0.0  # to read one token's KV cache
    pair_s: float = 0.0  # for the operations of one token that attends to one other
    row_s: float = 0.0  # for each row, whatever its context, such as to read a recurrent state

    weights_s: float = 0.0  # to read the weights that every token uses
    matmul_s: float = 0.0  # for each token's operations on them

    experts_s: float = 0.0  # to read all the routed experts
    expert_share: float = 0.0  # the share of the experts that one token is routed to

    # Layers with a sliding window see this many tokens. `context_s` and `pair_s` leave them out.
    window: int = 0
    window_context_s: float = 0.0
    window_pair_s: float = 0.0

    # The cost of a pass over a prompt, where it differs. A prompt's tokens need no logits.
    prefill: Cost | None = None

    def pass_s(self, num_tokens: Any, num_rows: Any = 0, context: Any = 0) -> Any:
        """The time of a pass whose rows have `context` tokens each, on average. Arrays work too."""
        total_s = self.fixed_s + num_tokens * self.token_s + num_rows * self.row_s
        total_s = total_s + _overlapped(self.weights_s, num_tokens * self.matmul_s)
        attention_s = _overlapped(num_rows * self.context_s, num_tokens * self.pair_s)
        total_s = total_s + context * attention_s
        if self.window:
            window_s = _overlapped(
                num_rows * self.window_context_s, num_tokens * self.window_pair_s
            )
            total_s = total_s + np.minimum(context, self.window) * window_s
        if self.expert_share:
            total_s = total_s + self.experts_s * self._share_of_experts_read(num_tokens)
        return total_s

    def prompt_s(self, num_tokens: Any, context: Any = 0) -> Any:
        """What prompts add to passes that run anyway. Each token follows `context` others."""
        cost = self.prefill or self
        chunk_s = cost.pass_s(PROMPT_CHUNK, 1, context) - cost.pass_s(0)
        return num_tokens * chunk_s / PROMPT_CHUNK

    def _share_of_experts_read(self, num_tokens: Any) -> Any:
        """Routers have favourites, so this grows more slowly than if all experts were as likely.

        It is the exact mean if an expert's chance of being picked follows a Beta(1, b) law.
        """
        picks = num_tokens * self.expert_share
        return picks / (picks + 1 - self.expert_share)


def _overlapped(read_s: Any, compute_s: Any) -> Any:
    """A roofline with a round corner: where the two are equal, it is 26% above them."""
    return (read_s**3 + compute_s**3) ** (1 / 3)
