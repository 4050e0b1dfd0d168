"""The courier's loops over the mailbox's words, which `layout` describes. numba compiles them."""

from __future__ import annotations

import numba
import numpy as np
from numpy.typing import NDArray

from starsd_vllm.compiling import Compiler
from starsd_vllm.mailbox.layout import (
    COMPLETE,
    FILLED,
    ID_BITS,
    ID_MASK,
    LAP_MASK,
    ORIGIN_SHIFT,
    POSITION_MASK,
    POSITION_SHIFT,
    STAMP_SHIFT,
)
from starsd_vllm.protocol.guesses import MARK_ID

Ints = NDArray[np.int64]
Rows = NDArray[np.int64]
Columns = NDArray[np.int64]
Tables = NDArray[np.int64]
Tokens = NDArray[np.uint32]
Ids = NDArray[np.uint32]
Chances = NDArray[np.uint8]

_TYPES = {
    "Ints": numba.int64[:],
    "Rows": numba.int64[:, ::1],
    "Columns": numba.int64[:, :],  # a slice of each row
    "Tables": numba.int64[:, :, ::1],
    "Ids": numba.uint32[::1],
    "Tokens": numba.types.Array(numba.uint32, 1, "C", readonly=True),
    "Chances": numba.types.Array(numba.uint8, 1, "C", readonly=True),
}
_entry = Compiler(_TYPES, ["mailbox/l*.py", "protocol/guesses.py"]).entry


@_entry
def read_picks(
    words: Columns,  # [requests, k]
    ids: Ids,  # out: the drafts, one after another
    ends: Ints,  # out: where each draft ends in `ids`
    complete: Ints,  # out
    origins: Ints,  # out
) -> None:
    end = 0
    for row in range(len(words)):
        for word in words[row]:
            if word & FILLED:
                ids[end] = word & ID_MASK
                end += 1
        ends[row] = end
        complete[row] = words[row, 0] & COMPLETE
        origins[row] = words[row, 0] >> ORIGIN_SHIFT & 3


@_entry
def take_tokens(
    rings: Rows,
    acks: Ints,
    slots: Ints,
    generations: Ints,
    starts: Ints,
    counts: Ints,  # the most for each slot. Out: where its tokens end in `ids`.
    ids: Ids,  # out
) -> None:
    end = 0
    ring_len = rings.shape[1]
    for row in range(len(slots)):
        at = starts[row]
        ring = rings[slots[row]]
        while at < starts[row] + counts[row]:
            word = ring[at % ring_len]
            lap = at // ring_len & LAP_MASK
            if word >> ID_BITS != generations[row] << STAMP_SHIFT - ID_BITS | lap:
                break
            ids[end] = word & ID_MASK
            end += 1
            at += 1
        acks[slots[row]] = generations[row] << STAMP_SHIFT | at
        counts[row] = end


@_entry
def write_guesses(
    guesses: Tables,
    slots: Ints,
    generations: Ints,
    starts: Ints,
    sizes: Ints,
    ids: Tokens,
    chances: Chances,
) -> None:
    """Each guess goes in a row of its slot, as far as it fits."""
    at = 0
    _, num_rows, width = guesses.shape
    for n in range(len(slots)):
        table = guesses[slots[n]]
        end = at + sizes[n]
        for row in range(num_rows):
            while at < end and ids[at] != MARK_ID:
                at += 1
            at += at < end
            for column in range(width):
                word = 0
                if at < end and ids[at] <= ID_MASK:
                    position = starts[n] + column & POSITION_MASK
                    word = generations[n] << STAMP_SHIFT | position << POSITION_SHIFT
                    word = word | np.int64(chances[at]) << ID_BITS | np.int64(ids[at])
                    at += 1
                table[row, column] = word
        at = end
