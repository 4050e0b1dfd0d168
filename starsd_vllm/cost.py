"""A model of how long a forward pass takes, for a target and for a draft model alike.

`evaluate.hardware` derives a `Cost` from a model's config.json and a GPU's name. A running service
measures its own. An operator can also state one, as a fixed time and a time for each token.

Matrix products and attention overlap their memory reads with their arithmetic, so each takes about
as long as the slower of the two. All other times are added up. That includes the time to read a
mixture's experts, because the kernels that have been measured overlap it with nothing.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

# Prompts are prefilled in chunks of this many tokens, as vLLM's scheduler does.
PROMPT_CHUNK = 2048


@dataclass(frozen=True)
class Cost:
    """The parts of a pass's time, in seconds.

    A *row* is one sequence in a pass, which reads its own KV cache.
    """

    fixed_s: float  # For each pass: kernel launches, and the latency of the all-reduces.
    token_s: float  # For each token: what nothing overlaps, such as the all-reduces' bytes.
    context_s: float = 0.0  # To read one token's KV cache.
    pair_s: float = 0.0  # For the arithmetic of one token that attends to one other.
    row_s: float = 0.0  # For each row, whatever its context, such as to read a recurrent state.

    weights_s: float = 0.0  # To read the weights that every token uses.
    matmul_s: float = 0.0  # For one token's arithmetic with those weights.

    experts_s: float = 0.0  # To read all the routed experts.
    expert_share: float = 0.0  # The fraction of the experts that one token is routed to.

    # Layers with a sliding window see at most this many tokens. `context_s` and `pair_s` leave
    # those layers out, and the next two fields give the same times for them.
    window: int = 0
    window_context_s: float = 0.0
    window_pair_s: float = 0.0

    # The cost of a prefill pass, if it differs, as it may since a prompt's tokens need no logits.
    prefill: Cost | None = None

    def pass_s(self, num_tokens: Any, num_rows: Any = 0, context: Any = 0) -> Any:
        """Return the time of a pass whose rows have `context` tokens each, on average.

        The arguments may be numbers or NumPy arrays.
        """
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
        """Return the time that prefilling these tokens adds to passes that would run anyway.

        Each token attends to `context` earlier ones, on average.
        """
        cost = self.prefill or self
        chunk_s = cost.pass_s(PROMPT_CHUNK, num_rows=1, context=context) - cost.pass_s(0)
        return num_tokens * chunk_s / PROMPT_CHUNK

    def _share_of_experts_read(self, num_tokens: Any) -> Any:
        """Return the fraction of the experts that at least one of a pass's tokens is routed to.

        Routers favour some experts, so this grows more slowly than if all were equally likely. The
        formula is the exact mean if an expert's chance of being picked has a Beta(1, b)
        distribution.
        """
        picks = num_tokens * self.expert_share
        return picks / (picks + 1 - self.expert_share)


def _overlapped(read_s: Any, compute_s: Any) -> Any:
    """Return a smooth maximum of the two times, which is a roofline with a rounded corner.

    Where the two are equal, the result is 26% above them.
    """
    return (read_s**3 + compute_s**3) ** (1 / 3)
