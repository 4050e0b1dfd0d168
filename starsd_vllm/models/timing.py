"""Measures what a model's passes cost, from a few that start-up runs. This imports no torch.

A *row* of the cost is one reading of a slot, which serves up to TILE_TOKENS of a session's tokens.
Each term of the cost is the difference between two passes that differ in only that respect:

- One token against chunks of tokens gives the time for each token.
- Rows of one token, with short histories against long ones, give the time to read a history.
- Chunks at the start of a history against chunks at its end give the time for each pair of tokens.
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

# The fastest of these counts. The first round also warms the model up.
NUM_ROUNDS = 3
# The long histories have about a default window's length.
LONG_CONTEXT = 1024
SHORT_CONTEXT = STATE_INTERVAL
# A chunk is whole tiles, and fits in a recurrent model's ring. No window is shorter.
CHUNK = 64


class _Sizes(NamedTuple):
    num_chunks: int
    num_rows: int


# The long rows read about as many bytes as a small model's weights have, or more, so their time
# stands out from the noise.
_SIZES = {"cpu": _Sizes(num_chunks=1, num_rows=4), "cuda": _Sizes(num_chunks=4, num_rows=128)}


def measure_cost(
    seconds_of: Callable[[Batch], float], max_len: int, num_slots: int, device: str
) -> Cost:
    """`seconds_of` runs a pass and returns its time. `device` is "cpu" or "cuda"."""
    num_chunks = min(_SIZES[device].num_chunks, num_slots)
    num_rows = min(_SIZES[device].num_rows, num_slots)
    # Both kinds of row end at a multiple of this, so a recurrent layer replays as much for each.
    context = min(LONG_CONTEXT, max_len) // STATE_INTERVAL * STATE_INTERVAL
    batches = {
        "token": _batch(1, num_tokens=1, context=1, max_len=max_len),
        "early chunks": _batch(num_chunks, num_tokens=CHUNK, context=CHUNK, max_len=max_len),
    }
    # In a shorter window, the differences would be mostly noise.
    has_context = context >= 2 * CHUNK
    if has_context:
        batches |= {
            "late chunks": _batch(num_chunks, num_tokens=CHUNK, context=context, max_len=max_len),
            "short rows": _batch(num_rows, num_tokens=1, context=SHORT_CONTEXT, max_len=max_len),
            "long rows": _batch(num_rows, num_tokens=1, context=context, max_len=max_len),
        }
    # The passes take turns, so a slow moment of the machine does not spoil all timings of one.
    rounds = [{name: seconds_of(each) for name, each in batches.items()} for _ in range(NUM_ROUNDS)]
    times = {name: min(float(each[name]) for each in rounds) for name in batches}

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
    # Each tile of a chunk reads only as far as its own last token.
    mean_context = (TILE_TOKENS + CHUNK) / 2
    short_s = times["token"] - float(attention.pass_s(1, 1, 1))
    long_s = times["early chunks"] - float(attention.pass_s(num_tokens, num_tiles, mean_context))
    # The bounds keep a noisy timing from giving absurd sizes to the passes.
    token_s = min(max((long_s - short_s) / (num_tokens - 1), short_s / 512), short_s / 5)
    return Cost(
        fixed_s=short_s - token_s,
        token_s=token_s,
        context_s=attention.context_s,
        pair_s=attention.pair_s,
    )


def num_timed_cells(max_len: int, num_slots: int, device: str) -> int:
    """`measure_cost` reads no more than this many of the cache's first cells."""
    return min(_SIZES[device].num_rows, num_slots) * slot_len(max_len)


def _attention_cost(row_s: float, tile_s: float) -> Cost:
    """From what one more token of history costs a row of one token, and a row that is full."""
    # A row of one token does a pair's operations too, however fast it reads.
    context_s = max(row_s, tile_s / TILE_TOKENS, 0.0)
    # A full row reads as well, and `Cost` overlaps reading with arithmetic by adding their cubes.
    pairs_s = math.cbrt(max(tile_s**3 - context_s**3, 0.0))
    return Cost(fixed_s=0, token_s=0, context_s=context_s, pair_s=pairs_s / TILE_TOKENS)


def _batch(num_sessions: int, *, num_tokens: int, context: int, max_len: int) -> Batch:
    text = [0] * context
    start = context - num_tokens
    loaded_at = start // STATE_INTERVAL * STATE_INTERVAL
    spans = [Span(text, start, context, slot, loaded_at=loaded_at) for slot in range(num_sessions)]
    return make_batch(spans, max_len)
