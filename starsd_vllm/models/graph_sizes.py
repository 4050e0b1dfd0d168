"""The sizes of pass that a GPU replays from CUDA graphs. This imports no torch."""

from __future__ import annotations

import bisect

# The layers have a graph for each of these numbers of tokens. A large pass pays for every token of
# padding, so from 256 tokens on, padding is less than a fifth of a pass.
GRAPH_SIZES = (
    1,
    2,
    4,
    8,
    16,
    32,
    48,
    64,
    96,
    128,
    192,
    *range(256, 1024, 64),
    *range(1024, 2048 + 1, 128),
)
# The output layer has graphs of its own, of the same sizes up to this, for rows that want logits.
MAX_GRAPH_LOGITS = 1024


def padded(num_tokens: int) -> int:
    """The size that a pass runs at. Past the largest graph, it runs as it is and has no graph."""
    if num_tokens > GRAPH_SIZES[-1]:
        return num_tokens
    return GRAPH_SIZES[bisect.bisect_left(GRAPH_SIZES, num_tokens)]
