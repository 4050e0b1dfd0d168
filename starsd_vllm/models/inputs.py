"""A batch as the Triton kernels read it."""

from __future__ import annotations

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from starsd_vllm.models.batch import PAGE_SIZE, REACH, Batch

# Attention takes this many of a span's tokens at once: a tile.
TILE_TOKENS = 8
# A tile's history is split into parts, so that a few long rows still keep a whole GPU busy. Parts
# are no shorter than this, and splitting adds about as many as an H100 has multiprocessors.
MIN_PART_LEN = 256
MAX_SPLITS = 128
# Of a part: its tile's first token, that token's index, the tile's length, where its row of the
# page table starts, which part of the tile this is, and of how many. A span has the first four.
PART_FIELDS, SPAN_FIELDS = 6, 4
# Of a token whose history was split: its tile's first part, its place in the tile, and how many
# parts there are. For any other token, all are 0.
MERGE_FIELDS = 3


class Inputs:
    """Views of one buffer of a fixed size, which a CUDA graph can capture.

    `fill` pads a batch to fit. Padding has no slot, and no part or span covers it.
    """

    def __init__(
        self, num_tokens: int, num_spans: int, num_logits: int, width: int, device: torch.device
    ) -> None:
        """`width` is the most pages that a span has."""
        self.num_splits = min(MAX_SPLITS, math.ceil(num_tokens * width * PAGE_SIZE / MIN_PART_LEN))
        num_tiles = min(num_tokens, num_tokens // TILE_TOKENS + num_spans)
        self._shapes = [
            (2, num_tokens),
            (2, num_logits),
            (2 + REACH, num_tokens),
            (num_tiles + self.num_splits, PART_FIELDS),
            (num_tokens, MERGE_FIELDS),
            (num_spans, SPAN_FIELDS),
        ]
        # Rows stay aligned, or Triton would compile for each case.
        self._shapes[:3] = [(rows, size + -size % 4) for rows, size in self._shapes[:3]]
        self._starts = [0]
        for shape in self._shapes:
            self._starts.append(self._starts[-1] + math.prod(shape) + -math.prod(shape) % 4)
        self._size = self._starts[-1]
        self._buffer = torch.zeros(
            self._size + 2 * num_spans * width, dtype=torch.int32, device=device
        )
        tokens, logits, slots, self.parts, self.merges, self.spans = (
            self._buffer[start : start + math.prod(shape)].view(shape)
            for start, shape in zip(self._starts, self._shapes, strict=False)
        )
        self.token_ids, self.positions = tokens[:, :num_tokens]
        self.logit_indices = logits[0, :num_logits]
        self.logit_scales = logits[1, :num_logits].view(torch.float32)
        self.slots: Tensor = slots.fill_(-1)[0]
        self.recent_slots: Tensor = slots[1:]
        self.tables = self._buffer[self._size :]  # of pages, and then of carries

    def fits(self, batch: Batch) -> bool:
        has_spans = len(batch.page_table) <= len(self.spans)
        return has_spans and len(batch.token_ids) <= len(self.token_ids)

    def fill(self, batch: Batch) -> None:
        """With one copy. From pinned memory it joins the stream, and the host goes on."""
        count, (num_spans, width) = len(batch.token_ids), batch.page_table.shape
        all_tables = [batch.page_table]
        if batch.carry_table is not batch.page_table:
            all_tables.append(batch.carry_table)
        size = self._size + len(all_tables) * num_spans * width
        staged = torch.empty(size, dtype=torch.int32, pin_memory=self._buffer.is_cuda)
        host = staged.numpy()
        host[: self._size] = 0
        tokens, logits, slots, parts, merges, spans = (
            host[start : start + math.prod(shape)].reshape(shape)
            for start, shape in zip(self._starts, self._shapes, strict=False)
        )
        np.concatenate(all_tables, out=host[self._size :].reshape(-1, width))
        tokens[:, :count] = batch.token_ids, batch.positions
        logits[:, : len(batch.logit_scales)] = batch.logit_indices, batch.logit_scales.view("i4")
        slots[:] = -1
        slots[0, :count], slots[1:, :count] = batch.slots, batch.recent_slots()
        firsts, rows = batch.span_starts[:-1], np.arange(num_spans)
        carry_rows = (rows + (len(all_tables) - 1) * num_spans) * width
        spans.T[:, :num_spans] = (
            firsts, batch.indices[firsts], np.diff(batch.span_starts), carry_rows
        )  # fmt: skip
        planned = plan_parts(batch, self.num_splits)
        parts.T[:, : planned.shape[1]] = planned
        [split] = np.nonzero((planned[4] == 0) & (planned[5] > 1))
        tiles, places = np.nonzero(np.arange(TILE_TOKENS) < planned[2, split, None])
        split = split[tiles]
        merges.T[:, planned[0, split] + places] = split, places, planned[5, split]
        self._buffer[:size].copy_(staged, non_blocking=True)


def plan_parts(batch: Batch, num_splits: int) -> NDArray[np.intp]:
    """[PART_FIELDS, parts]. The longest histories come first, so the GPU starts with them.

    There are at most `num_splits` more parts than tiles. So at most twice as many belong to tiles
    that were split, and those are the first.
    """
    spans = batch.spans
    [firsts] = np.nonzero((np.arange(len(spans)) - batch.span_starts[spans]) % TILE_TOKENS == 0)
    spans, indices = spans[firsts], batch.indices[firsts]
    lengths = np.minimum(batch.span_starts[spans + 1] - firsts, TILE_TOKENS)
    ends = indices + lengths
    counts = -(-ends // max(MIN_PART_LEN, -(-ends.sum() // num_splits)))
    tiles = np.array([firsts, indices, lengths, spans * batch.page_table.shape[1], firsts, counts])
    order = np.argsort(-ends)
    counts = counts[order]
    parts = tiles[:, order].repeat(counts, 1)
    parts[4] = np.arange(parts.shape[1]) - (counts.cumsum() - counts).repeat(counts)
    return parts
