"""A batch as the Triton kernels read it."""

from __future__ import annotations

import enum

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from starsd_vllm.models.batch import REACH, TILE_TOKENS, Batch
from starsd_vllm.models.cache import Cache


class Row(enum.IntEnum):
    """The rows of the buffer. A pass has no more spans, tiles or logits than it has tokens."""

    TOKEN_IDS = 0
    # These have an entry for each token.
    POSITIONS = enum.auto()
    INDICES = enum.auto()
    FORKS = enum.auto()
    SHIFTS = enum.auto()
    FIRST_CELLS = enum.auto()  # of its slot
    CELLS = enum.auto()  # in the whole cache, and -1 for padding

    LOGIT_INDICES = enum.auto()
    LOGIT_SCALES = enum.auto()

    # These have the number of tiles or spans, then each one's first token, and then the end.
    TILES = enum.auto()
    SPANS = enum.auto()  # Only a recurrent model has this row and those below.

    # These have an entry for each span.
    SLOTS = enum.auto()
    SIDES = enum.auto()
    LOADED_AT = enum.auto()
    SAVED_AT = enum.auto()

    RECENT_CELLS = enum.auto()  # the first of 1 + REACH rows, with -1 for padding


class Inputs:
    """Views of one buffer of a fixed size, which a CUDA graph can capture.

    `fill` pads a batch to fit. Padding has no cell, and no tile or span covers it.
    """

    def __init__(self, num_tokens: int, num_logits: int, cache: Cache) -> None:
        self.num_tokens = num_tokens
        self._is_recurrent = cache.is_recurrent
        num_rows = Row.RECENT_CELLS + 1 + REACH if cache.is_recurrent else int(Row.SPANS)
        # Rows stay aligned to 16 bytes, or Triton would compile for each case.
        width = num_tokens + 2
        width += -width % 4
        self._empty = np.zeros((num_rows, width), np.int32)
        self._empty[Row.CELLS] = -1
        self._empty[Row.RECENT_CELLS :] = -1
        self._buffer = torch.empty((num_rows, width), dtype=torch.int32, device=cache.device)
        # A graph runs once before it has a batch, and must then write nothing to the cache.
        self._buffer.copy_(self._staged(), non_blocking=True)
        self.token_ids = self[Row.TOKEN_IDS][:num_tokens]
        self.positions = self[Row.POSITIONS][:num_tokens]
        self.logit_indices = self[Row.LOGIT_INDICES][:num_logits]
        self.logit_scales = self[Row.LOGIT_SCALES][:num_logits].view(torch.float32)
        self.recent_cells = self._buffer[Row.RECENT_CELLS :]

    def __getitem__(self, row: Row) -> Tensor:
        return self._buffer[row]

    def fill(self, batch: Batch) -> None:
        """With one copy. From pinned memory it joins the stream, and the host goes on."""
        staged = self._staged()
        host = staged.numpy()
        spans = batch.spans
        first_cells = batch.first_cells[spans]
        shifts = batch.shifts[spans]
        rows = {
            Row.TOKEN_IDS: batch.token_ids,
            Row.POSITIONS: batch.positions,
            Row.INDICES: batch.indices,
            Row.FORKS: batch.forks[spans],
            Row.SHIFTS: shifts,
            Row.FIRST_CELLS: first_cells,
            Row.CELLS: first_cells + batch.indices + shifts,
            Row.LOGIT_INDICES: batch.logit_indices,
            Row.LOGIT_SCALES: batch.logit_scales.view(np.int32),
            Row.TILES: _counted(tile_starts(batch)),
        }
        if self._is_recurrent:
            rows |= {
                Row.SPANS: _counted(batch.span_starts),
                Row.SLOTS: batch.slots,
                Row.SIDES: batch.sides,
                Row.LOADED_AT: batch.loaded_at,
                Row.SAVED_AT: batch.saved_at,
            }
            host[Row.RECENT_CELLS :, : len(spans)] = batch.recent_cells()
        for row, values in rows.items():
            host[row, : len(values)] = values
        self._buffer.copy_(staged, non_blocking=True)

    def _staged(self) -> Tensor:
        """A batch that is all padding, on the host."""
        staged = torch.empty(self._empty.shape, dtype=torch.int32, pin_memory=self._buffer.is_cuda)
        staged.numpy()[:] = self._empty
        return staged


def tile_starts(batch: Batch) -> NDArray[np.intp]:
    """[tiles + 1] in `token_ids`. A tile is up to TILE_TOKENS of one session's tokens."""
    starts = batch.session_starts
    offsets = np.arange(starts[-1]) - starts[:-1].repeat(starts[1:] - starts[:-1])
    [firsts] = np.nonzero(offsets % TILE_TOKENS == 0)
    return np.concatenate((firsts, starts[-1:]))


def _counted(starts: NDArray[np.integer]) -> NDArray[np.int32]:
    return np.concatenate(([len(starts) - 1], starts), dtype=np.int32)
