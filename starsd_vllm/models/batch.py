"""The packed inputs of one forward pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PAGE_SIZE = 16
# A convolution reads at most this many tokens before its own.
REACH = 3
# Start-up's longest pass takes these, and one session's longest guess takes fewer.
MIN_CARRIES = 16

Ints = NDArray[np.int32]


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


@dataclass(slots=True)
class Batch:
    """A span is consecutive tokens of one text. Each layer stores all spans before any attends."""

    token_ids: Ints  # [tokens]
    positions: Ints  # [tokens]
    indices: Ints  # [tokens] in the span's row of the page table, as tokens
    slots: Ints  # [tokens] in the cache: page * PAGE_SIZE + place in the page
    span_starts: Ints  # [spans + 1] in `token_ids`
    page_table: Ints  # [spans, pages]
    # Each page's carry, from that of the token REACH before the span. Without carries, the page.
    carry_table: Ints
    # The first len(logit_scales) spans each want the logits of their last token.
    logit_scales: NDArray[np.float32]
    copies: Ints  # [2, copies]: pages to copy before the pass, and where to
    carry_copies: Ints

    @property
    def logit_indices(self) -> Ints:
        return self.span_starts[1 : len(self.logit_scales) + 1] - np.int32(1)

    @property
    def spans(self) -> NDArray[np.intp]:
        """The span that each token belongs to."""
        return np.repeat(np.arange(len(self.page_table)), np.diff(self.span_starts))

    def recent_slots(self) -> Ints:
        """[1 + REACH, tokens]: in the carries, each token and those before it. -1 for none."""
        indices = self.indices - np.arange(1 + REACH, dtype=np.int32)[:, None]
        slots = self.carry_table[self.spans, indices // PAGE_SIZE] * PAGE_SIZE + indices % PAGE_SIZE
        return np.where(indices < 0, np.int32(-1), slots)


class Span(NamedTuple):
    """Tokens `start` to `end` of a text whose first token has the position `offset`."""

    text: Sequence[int]
    pages: Sequence[int]
    start: int
    end: int
    offset: int = 0


def make_batch(spans: list[Span]) -> Batch:
    """A batch for start-up's checks. Every span wants logits, and a page's carry has its number."""
    page_table = np.zeros((len(spans), max(len(span.pages) for span in spans)), np.int32)
    columns = []
    for table_row, (text, pages, start, end, offset) in zip(page_table, spans, strict=True):
        table_row[: len(pages)] = pages
        columns += [
            (text[i], offset + i, i, pages[i // PAGE_SIZE] * PAGE_SIZE + i % PAGE_SIZE)
            for i in range(start, end)
        ]
    token_ids, positions, indices, slots = np.array(columns, np.int32).T.copy()
    starts = np.cumsum([0, *(span.end - span.start for span in spans)], dtype=np.int32)
    scales = np.ones(len(spans), np.float32)
    tables, copies = (page_table, page_table), np.zeros((2, 2, 0), np.int32)
    return Batch(token_ids, positions, indices, slots, starts, *tables, scales, *copies)
