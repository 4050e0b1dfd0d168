"""Measures a model's `Cost` at start-up, by timing a few passes.

Each term of the cost comes from two passes that differ in only one respect:

- The time for each token: a pass of one token, against a pass of prefill chunks.
- The time to read a context: rows of one token with short contexts, against rows with long ones.
- The time for each pair of tokens that attend: chunks at a text's start, against chunks at its end.

To `Cost`, a *row* is one reading of a slot. It serves one tile, which is up to TILE_TOKENS of a
session's tokens. This module imports no torch, so the simulator measures its device with it too.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from starsd_vllm.cost import Cost
from starsd_vllm.models.batch import (
    STATE_INTERVAL,
    TILE_TOKENS,
    Batch,
    Span,
    make_batch,
    slot_len,
)

# Each pass runs this many times, and its fastest time counts. The first round is also the warm-up.
NUM_ROUNDS = 3
# A long context has about a default window's length.
LONG_CONTEXT = 1024
SHORT_CONTEXT = STATE_INTERVAL
# A prefill chunk has this many tokens. That is a whole number of tiles, fits in a recurrent model's
# ring, and is no longer than the shortest window.
CHUNK = 64


class _Sizes(NamedTuple):
    """How many sessions are in a timed pass of chunks, and in one of single-token rows."""

    num_chunks: int
    num_rows: int


# With these numbers, the long rows read at least about as many bytes as a small model's weights
# have, so their time stands out from the noise.
_SIZES = {"cpu": _Sizes(num_chunks=1, num_rows=4), "cuda": _Sizes(num_chunks=4, num_rows=128)}


def measure_cost(
    seconds_of: Callable[[Batch], float], max_len: int, num_slots: int, device: str
) -> Cost:
    """Time some passes in a cache of `num_slots` slots for windows of `max_len`, and fit a cost.

    `seconds_of` runs a pass and returns its time. `device` is "cpu" or "cuda".
    """
    num_chunks = min(_SIZES[device].num_chunks, num_slots)
    num_rows = min(_SIZES[device].num_rows, num_slots)
    # Short and long rows both end at a multiple of STATE_INTERVAL, so that a recurrent layer goes
    # through equally many earlier tokens for each.
    context = min(LONG_CONTEXT, max_len) // STATE_INTERVAL * STATE_INTERVAL
    batches = {
        "token": _batch(1, num_tokens=1, context=1, max_len=max_len),
        "early chunks": _batch(num_chunks, num_tokens=CHUNK, context=CHUNK, max_len=max_len),
    }
    # With a shorter context, the differences between the passes would be mostly noise.
    has_context = context >= 2 * CHUNK
    if has_context:
        batches |= {
            "late chunks": _batch(num_chunks, num_tokens=CHUNK, context=context, max_len=max_len),
            "short rows": _batch(num_rows, num_tokens=1, context=SHORT_CONTEXT, max_len=max_len),
            "long rows": _batch(num_rows, num_tokens=1, context=context, max_len=max_len),
        }
    times = _fastest_times(seconds_of, batches)

    num_tokens = num_chunks * CHUNK
    num_tiles = num_tokens // TILE_TOKENS
    attention = Cost(fixed_s=0, token_s=0)
    if has_context:
        rows_s = times["long rows"] - times["short rows"]
        tiles_s = times["late chunks"] - times["early chunks"]
        attention = _attention_cost(
            row_s=rows_s / (num_rows * (context - SHORT_CONTEXT)),
            tile_s=tiles_s / (num_tiles * (context - CHUNK)),
        )

    # Without their attention, the one token and the early chunks differ only in their numbers of
    # tokens. Each tile of a chunk reads only as far as its own last token.
    mean_context = (TILE_TOKENS + CHUNK) / 2
    short_s = times["token"] - float(attention.pass_s(1, 1, 1))
    long_s = times["early chunks"] - float(attention.pass_s(num_tokens, num_tiles, mean_context))
    token_s = (long_s - short_s) / (num_tokens - 1)
    # These bounds keep a noisy timing from making the scheduler choose absurd sizes for its passes.
    token_s = min(max(token_s, short_s / 512), short_s / 5)
    return Cost(
        fixed_s=short_s - token_s,
        token_s=token_s,
        context_s=attention.context_s,
        pair_s=attention.pair_s,
    )


def num_timed_cells(max_len: int, num_slots: int, device: str) -> int:
    """Return how many of the cache's first cells `measure_cost` may read."""
    return min(_SIZES[device].num_rows, num_slots) * slot_len(max_len)


def _fastest_times(
    seconds_of: Callable[[Batch], float], batches: dict[str, Batch]
) -> dict[str, float]:
    """Time the batches in turns, so that a slow moment does not spoil all timings of one batch."""
    rounds = [
        {name: seconds_of(batch) for name, batch in batches.items()} for _ in range(NUM_ROUNDS)
    ]
    return {name: min(float(times[name]) for times in rounds) for name in batches}


def _attention_cost(row_s: float, tile_s: float) -> Cost:
    """Split the time of attention into reading and arithmetic.

    The arguments are what one more token of context costs a row of one token, and a full tile.
    """
    # However fast a row of one token reads, it still does one token's share of a tile's arithmetic.
    context_s = max(row_s, tile_s / TILE_TOKENS, 0.0)
    # A tile's time includes its reading. `Cost` overlaps reading with arithmetic by adding their
    # cubes, so the reading is taken out in the same way.
    pairs_s = math.cbrt(max(tile_s**3 - context_s**3, 0.0))
    return Cost(fixed_s=0, token_s=0, context_s=context_s, pair_s=pairs_s / TILE_TOKENS)


def _batch(num_sessions: int, *, num_tokens: int, context: int, max_len: int) -> Batch:
    """Make a batch in which each session reads the last `num_tokens` of a text of `context`."""
    text = [0] * context
    start = context - num_tokens
    loaded_at = start // STATE_INTERVAL * STATE_INTERVAL
    spans = [Span(text, start, context, slot, loaded_at=loaded_at) for slot in range(num_sessions)]
    return make_batch(spans, max_len)
