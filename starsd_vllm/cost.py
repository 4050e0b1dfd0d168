"""What a forward pass costs, for a target and for a draft model alike.

`evaluate.hardware` derives a cost from a model's config.json and a GPU's name. A running service
measures its own. An operator can also state one, as a fixed time and a time for each token.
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
    # The matrix products take the longer of these two.
    weights_s: float = 0.0  # to read the weights
    matmul_s: float = 0.0  # for each token's operations
    pair_s: float = 0.0  # for the operations of one token that attends to one other

    def pass_s(self, num_tokens: Any, num_rows: Any = 0, context: Any = 0) -> Any:
        """The time of a pass whose rows have `context` tokens each, on average. Arrays work too."""
        products_s = np.maximum(self.weights_s, num_tokens * self.matmul_s)
        attention_s = context * np.maximum(num_rows * self.context_s, num_tokens * self.pair_s)
        return self.fixed_s + num_tokens * self.token_s + products_s + attention_s

    def prompt_s(self, num_tokens: Any, context: Any = 0) -> Any:
        """What prompts add to passes that run anyway. Each token follows `context` others."""
        chunk_s = self.pass_s(PROMPT_CHUNK, 1, context) - self.pass_s(0)
        return num_tokens * chunk_s / PROMPT_CHUNK
