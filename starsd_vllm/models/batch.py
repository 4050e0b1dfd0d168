"""The packed inputs of one forward pass, and where their tokens lie in the KV cache.

Slots and cells
---------------
The KV cache is a flat array of *cells*, each with one token's keys and values. A session's *slot*
is a fixed range of cells, so there is no block table.

A session has several *texts*, each of which is its window followed by one guess. The trunk's text
lies at the slot's start, with token i in cell i. A branch's text equals the trunk's before the
branch's *fork*, and shares those cells. Its tokens from the fork on have cells of their own,
further on in the slot: token i is in cell i + *shift*.

For example, the window is "a b c d", and the trunk guesses "e f". One branch guesses "x y" instead,
and another guesses "e z":

    cell        0   1   2   3   4   5   6   7   8   9  10  11
              +---+---+---+---+---+---+---+---+---+---+---+---+-- -
    token     | a | b | c | d | e | f |   |   | x | y |   | z |
              +---+---+---+---+---+---+---+---+---+---+---+---+-- -
              |     window    | trunk |       | branch 1  | branch 2

                text           fork   shift   cells
    trunk       a b c d e f    0      0       0 1 2 3 4 5
    branch 1    a b c d x y    4      4       0 1 2 3 8 9
    branch 2    a b c d e z    5      6       0 1 2 3 4 11

The tree mask
-------------
A token attends to the cells of its own text, up to and including its own cell. If one pass reads
all of the guessed tokens above, the mask is as follows, with # where the query sees the cell:

    cell        0   1   2   3   4   5   6   7   8   9  10  11
    query e     #   #   #   #   #   .   .   .   .   .   .   .
    query f     #   #   #   #   #   #   .   .   .   .   .   .
    query x     #   #   #   #   .   .   .   .   #   .   .   .
    query y     #   #   #   #   .   .   .   .   #   #   .   .
    query z     #   #   #   #   #   .   .   .   .   .   .   #

So all of a session's tokens in a pass attend to one range of cells, and the window is read once for
all of them. A batch holds no mask, since each row follows from its token's index, fork and shift.
The cells between the trunk and the first branch, here 6 and 7, are the *gap*, which attention
skips. Other unused cells, such as 10, are read and masked out, so no cell may ever hold a NaN.

Convolutions and recurrent layers
---------------------------------
These layers need only a session's latest inputs. Each slot has a *ring* of CELLS_PER_RING entries
for them, in which a token's entry is its cell modulo that length. A recurrent layer also saves its
state now and then. A pass loads that state, and goes on from there through the inputs in the ring.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# A slot has this many cells beyond the longest window, so that there are always some for branches.
BRANCH_CELLS = 128
# A slot's first cell is a multiple of this, since the C kernels store keys in blocks of this many.
CELL_ALIGNMENT = 16
# On a GPU, a *tile* of up to this many of a session's tokens shares one reading of its cells.
TILE_TOKENS = 16

# The length of a slot's ring of latest inputs.
CELLS_PER_RING = 128
# A convolution reads at most this many tokens before the current one.
MAX_LOOKBACK = 3
# A recurrent state is saved only after a multiple of this many tokens.
STATE_INTERVAL = 16
# A slot has two recurrent states, on *sides* 0 and 1. A pass reads one side and writes the other,
# so that the span that saves a state cannot race with the spans that load one.
STATES_PER_SLOT = 2

Ints = NDArray[np.int32]


def slot_len(max_len: int) -> int:
    """Return the number of cells in a slot, for windows of up to `max_len` tokens."""
    num_cells = max_len + BRANCH_CELLS
    return num_cells + -num_cells % CELL_ALIGNMENT


@dataclass(slots=True)
class Batch:
    """The tokens of one forward pass, packed without padding.

    A *span* is a run of consecutive tokens of one text, like one request's scheduled tokens in
    vLLM. The spans of one slot must be adjacent. Each layer stores the keys and values of all spans
    before any of them attends, so a span may depend on another span of the same pass.
    """

    token_ids: Ints  # [num_tokens]
    indices: Ints  # [num_tokens]: each token's index in its text, which decides its cell
    # [num_tokens]: what the position encoding uses. For a draft model these equal `indices`. For a
    # head they also count the tokens that have been dropped from the window.
    positions: Ints

    span_starts: Ints  # [num_spans + 1]: where each span begins in `token_ids`, and then the end
    slots: Ints  # [num_spans]
    first_cells: Ints  # [num_spans]: where the span's slot begins in the cache
    # Token i of a span's text is in its slot's cell i if i < fork, and else in cell i + shift.
    # Both are 0 for a trunk. A span's own tokens never come before its fork.
    forks: Ints  # [num_spans]
    shifts: Ints  # [num_spans]

    # Only recurrent layers use the next three. A span starts from the state on its slot's `side`,
    # which is the state after the text's first `loaded_at` tokens. If `loaded_at` is 0, the state
    # is zero and nothing is read. If `saved_at` is greater than `loaded_at`, the span writes the
    # state after `saved_at` tokens to the other side.
    #
    # Both counts are multiples of STATE_INTERVAL. `loaded_at` is at most the index of the span's
    # first token, and `saved_at` is at most one more than the index of its last token.
    sides: Ints  # [num_spans]
    loaded_at: Ints  # [num_spans]
    saved_at: Ints  # [num_spans]

    logit_spans: Ints  # [num_logits]: the spans that want their last token's logits, ascending
    logit_scales: NDArray[np.float32]  # [num_logits]: what multiplies the logits before the softmax

    @property
    def logit_indices(self) -> Ints:
        """[num_logits]: the index in `token_ids` of each token whose logits are wanted."""
        return self.span_starts[self.logit_spans + 1] - np.int32(1)

    @property
    def spans(self) -> NDArray[np.intp]:
        """[num_tokens]: the span that each token belongs to."""
        return np.repeat(np.arange(len(self.slots)), np.diff(self.span_starts))

    @property
    def session_starts(self) -> Ints:
        """[num_sessions + 1]: where each slot's tokens begin in `token_ids`, and then the end."""
        [first_spans] = np.diff(self.slots, prepend=-1, append=-1).nonzero()
        return self.span_starts[first_spans]

    def cells_before(self, count: int) -> Ints:
        """[count, num_tokens]: in row n, the cell of the token that is n before each in its text.

        Cells are counted from the slot's start, and are negative before the text's start.
        """
        spans = self.spans
        indices = self.indices - np.arange(count, dtype=np.int32)[:, None]
        return np.where(indices < self.forks[spans], indices, indices + self.shifts[spans])

    def ring_cells(self) -> Ints:
        """[1 + MAX_LOOKBACK, num_tokens]: like `cells_before`, but the entries in the rings.

        Entries are numbered through the rings of all slots, and are -1 before the text's start.
        """
        cells = self.cells_before(1 + MAX_LOOKBACK)
        in_rings = self.slots[self.spans] * CELLS_PER_RING + cells % CELLS_PER_RING
        return np.where(cells < 0, np.int32(-1), in_rings)


class Span(NamedTuple):
    """The tokens `text[start:end]`, as `make_batch` takes them. See `Batch` for the rest."""

    text: Sequence[int]
    start: int
    end: int
    slot: int = 0
    fork: int = 0
    shift: int = 0
    side: int = 0
    loaded_at: int = 0
    saved_at: int = 0
    wants_logits: bool = True


def make_batch(spans: Sequence[Span], max_len: int) -> Batch:
    """Pack spans for start-up's checks and timings, in slots for windows of `max_len` tokens."""

    def ints(values: Sequence[int]) -> Ints:
        return np.array(values, np.int32)

    indices = ints([index for span in spans for index in range(span.start, span.end)])
    lengths = [span.end - span.start for span in spans]
    slots = ints([span.slot for span in spans])
    logit_spans = ints([number for number, span in enumerate(spans) if span.wants_logits])
    return Batch(
        token_ids=ints([token for span in spans for token in span.text[span.start : span.end]]),
        indices=indices,
        positions=indices,
        span_starts=np.cumsum([0, *lengths], dtype=np.int32),
        slots=slots,
        first_cells=slots * np.int32(slot_len(max_len)),
        forks=ints([span.fork for span in spans]),
        shifts=ints([span.shift for span in spans]),
        sides=ints([span.side for span in spans]),
        loaded_at=ints([span.loaded_at for span in spans]),
        saved_at=ints([span.saved_at for span in spans]),
        logit_spans=logit_spans,
        logit_scales=np.ones(len(logit_spans), np.float32),
    )
