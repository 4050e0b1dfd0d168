"""A batch on the device, in the form that the Triton kernels read.

A CUDA graph reads fixed addresses, and has a fixed number of tokens. So each graph has one int32
buffer with a row for each of the batch's arrays, and a batch is padded and copied into that.
"""

from __future__ import annotations

import enum

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from starsd_vllm.models.batch import MAX_LOOKBACK, TILE_TOKENS, Batch
from starsd_vllm.models.cache import Cache


class Row(enum.IntEnum):
    """The rows of the buffer. They are described in `Batch`, unless a comment here says more.

    A pass has no more spans, tiles or logits than it has tokens, so one width suits every row.
    """

    # These rows have an entry for each token, even where `Batch` has one for each span.
    TOKEN_IDS = 0
    POSITIONS = enum.auto()
    INDICES = enum.auto()
    FORKS = enum.auto()
    SHIFTS = enum.auto()
    FIRST_CELLS = enum.auto()
    CELLS = enum.auto()  # the token's own cell in the whole cache, and -1 for padding

    # These rows have an entry for each token that wants logits.
    LOGIT_INDICES = enum.auto()
    LOGIT_SCALES = enum.auto()  # the bits of float32 values

    # These rows have the number of tiles or spans, then each one's first token, and then the end.
    TILES = enum.auto()
    SPANS = enum.auto()  # Only a recurrent model's buffer has this row and those below.

    # These rows have an entry for each span.
    SLOTS = enum.auto()
    SIDES = enum.auto()
    LOADED_AT = enum.auto()
    SAVED_AT = enum.auto()

    # The first of the 1 + MAX_LOOKBACK rows of `Batch.ring_cells`, with -1 for padding.
    RING_CELLS = enum.auto()


class Inputs:
    """One buffer for up to `num_tokens` tokens, and views of it, which a CUDA graph can capture.

    `fill` pads a batch to fit. A token of padding has no cell, and no tile or span covers it, so
    it never writes to the cache.
    """

    def __init__(self, num_tokens: int, num_logits: int, cache: Cache) -> None:
        self.num_tokens = num_tokens
        self._is_recurrent = cache.is_recurrent
        num_rows = Row.RING_CELLS + 1 + MAX_LOOKBACK if cache.is_recurrent else int(Row.SPANS)
        # TILES and SPANS need two more entries, for the count and the end. Rows are aligned to 16
        # bytes, because Triton would compile a kernel again for pointers that are not.
        width = num_tokens + 2
        width += -width % 4
        self._all_padding = np.zeros((num_rows, width), np.int32)
        self._all_padding[Row.CELLS] = -1
        self._all_padding[Row.RING_CELLS :] = -1
        self._buffer = torch.empty((num_rows, width), dtype=torch.int32, device=cache.device)
        # A graph's code runs once before there is a batch, and must not write to the cache then.
        self._buffer.copy_(self._new_host_buffer(), non_blocking=True)
        self.token_ids = self[Row.TOKEN_IDS][:num_tokens]
        self.positions = self[Row.POSITIONS][:num_tokens]
        self.logit_indices = self[Row.LOGIT_INDICES][:num_logits]
        self.logit_scales = self[Row.LOGIT_SCALES][:num_logits].view(torch.float32)
        self.ring_cells = self._buffer[Row.RING_CELLS :]

    def __getitem__(self, row: Row) -> Tensor:
        return self._buffer[row]

    def fill(self, batch: Batch) -> None:
        """Write a batch to the buffer.

        That takes one copy. It is from pinned memory, so it is queued and the host does not wait.
        """
        staged = self._new_host_buffer()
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
            Row.TILES: _with_count(tile_starts(batch)),
        }
        if self._is_recurrent:
            rows |= {
                Row.SPANS: _with_count(batch.span_starts),
                Row.SLOTS: batch.slots,
                Row.SIDES: batch.sides,
                Row.LOADED_AT: batch.loaded_at,
                Row.SAVED_AT: batch.saved_at,
            }
            host[Row.RING_CELLS :, : len(spans)] = batch.ring_cells()
        for row, values in rows.items():
            host[row, : len(values)] = values
        self._buffer.copy_(staged, non_blocking=True)

    def _new_host_buffer(self) -> Tensor:
        """Return a tensor on the host that has the buffer's shape, and holds only padding."""
        staged = torch.empty(
            self._all_padding.shape, dtype=torch.int32, pin_memory=self._buffer.is_cuda
        )
        staged.numpy()[:] = self._all_padding
        return staged


def tile_starts(batch: Batch) -> NDArray[np.intp]:
    """[num_tiles + 1]: where each tile begins in `token_ids`, and then the end.

    A tile is up to TILE_TOKENS of one session's tokens, which may belong to different spans.
    """
    starts = batch.session_starts
    # [num_tokens]: how many of its session's tokens come before each token in the batch
    offsets = np.arange(starts[-1]) - starts[:-1].repeat(starts[1:] - starts[:-1])
    [first_tokens] = np.nonzero(offsets % TILE_TOKENS == 0)
    return np.concatenate((first_tokens, starts[-1:]))


def _with_count(starts: NDArray[np.integer]) -> NDArray[np.int32]:
    """Put the number of ranges before their starts, as in the rows TILES and SPANS."""
    return np.concatenate(([len(starts) - 1], starts), dtype=np.int32)
