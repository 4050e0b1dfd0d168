"""The packed inputs of one forward pass, and where their tokens lie in the cache.

The KV cache is a flat array of *cells*, each with one token's keys and values. A session's *slot*
is a fixed range of those. Its trunk lies at the slot's start, with token i in cell i. A branch
shares the trunk's cells up to its fork, and has a few cells of its own further on:

    cells of a slot:  | window | trunk's guess |  ...  | branch 1 | branch 2 |
    branch 2 sees:    |##########|                                |####|
                                 ^ fork                           ^ fork + shift

So all of a session's tokens in a pass attend to one range of cells, under a tree mask, and the
window is read once for all of them.

Convolutions and recurrent layers need only a session's latest inputs. Those lie in a ring of
RECENT_CELLS for each slot, in which a token's place is its cell modulo that length. A recurrent
layer also saves its state now and then, and goes on from there through the inputs in the ring.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# A slot has this many cells for branches, beyond the longest window.
BRANCH_CELLS = 128
# A slot's first cell is a multiple of this, since the C kernels keep this many keys side by side.
CELL_ALIGNMENT = 16
# On a GPU, this many of a session's tokens share one reading of its cells.
TILE_TOKENS = 16

RECENT_CELLS = 128
# A convolution reads at most this many tokens before its own.
REACH = 3
# A recurrent state is saved only after a multiple of this many tokens.
STATE_INTERVAL = 16
# A pass reads one of a slot's states and writes the other, so that its spans cannot race.
STATES_PER_SLOT = 2

Ints = NDArray[np.int32]


def slot_len(max_len: int) -> int:
    """The cells of one slot, for windows of this length."""
    num_cells = max_len + BRANCH_CELLS
    return num_cells + -num_cells % CELL_ALIGNMENT


@dataclass(slots=True)
class Batch:
    """A *span* is consecutive tokens of one text. The spans of one slot are adjacent.

    Each layer stores all spans before any attends, so a span may depend on another in its pass.
    """

    token_ids: Ints  # [tokens]
    indices: Ints  # [tokens] in their texts
    positions: Ints  # [tokens] for the position encoding. A draft model's are its `indices`.

    span_starts: Ints  # [spans + 1] in `token_ids`
    slots: Ints  # [spans]
    first_cells: Ints  # [spans] of those slots
    # Token i of a span's text is in its slot's cell i if i < fork, and else in cell i + shift.
    # Both are 0 for a trunk. A span's own tokens never come before its fork.
    forks: Ints  # [spans]
    shifts: Ints  # [spans]

    # For recurrent layers. A span starts from its slot's state number `side`, which is that after
    # the text's first `loaded_at` tokens. At 0 the state is zero, and nothing is read. If
    # `saved_at` is greater, the span writes the state after that many tokens to the other side.
    # Both are multiples of STATE_INTERVAL. `loaded_at` is at most the index of the span's first
    # token, and `saved_at` is at most one more than that of its last.
    sides: Ints  # [spans]
    loaded_at: Ints  # [spans]
    saved_at: Ints  # [spans]

    logit_spans: Ints  # [logits], in ascending order: the spans that want their last token's logits
    logit_scales: NDArray[np.float32]  # [logits]

    @property
    def logit_indices(self) -> Ints:
        """[logits] in `token_ids`"""
        return self.span_starts[self.logit_spans + 1] - np.int32(1)

    @property
    def spans(self) -> NDArray[np.intp]:
        """[tokens]: the span that each belongs to."""
        return np.repeat(np.arange(len(self.slots)), np.diff(self.span_starts))

    @property
    def session_starts(self) -> Ints:
        """[sessions + 1] in `token_ids`: where each slot's tokens begin."""
        [first_spans] = np.diff(self.slots, prepend=-1, append=-1).nonzero()
        return self.span_starts[first_spans]

    def cells_before(self, count: int) -> Ints:
        """[count, tokens]: within its slot, each token's cell and then those of earlier tokens.

        A token before its text's start has a negative cell.
        """
        spans = self.spans
        indices = self.indices - np.arange(count, dtype=np.int32)[:, None]
        return np.where(indices < self.forks[spans], indices, indices + self.shifts[spans])

    def recent_cells(self) -> Ints:
        """[1 + REACH, tokens]: the same, in the rings of all slots. It is -1 for no token."""
        cells = self.cells_before(1 + REACH)
        in_rings = self.slots[self.spans] * RECENT_CELLS + cells % RECENT_CELLS
        return np.where(cells < 0, np.int32(-1), in_rings)


class Span(NamedTuple):
    """Tokens `start` to `end` of a text. The other fields are as in `Batch`."""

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
    """A batch for start-up's checks, in slots for windows of `max_len` tokens."""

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
