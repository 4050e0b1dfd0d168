"""Compares a forward pass with `transformers`' own, before any engine depends on it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from starsd_vllm.models.batch import Batch, Span, make_batch, pages_for
from starsd_vllm.models.cache import CacheSize
from starsd_vllm.models.inputs import MIN_PART_LEN
from starsd_vllm.models.runner import Runner

SAMPLE_TEXT = (
    "The lighthouse keeper climbed the stairs at dusk, as she had done for twenty years. She "
    "trimmed the wick, polished the lens, and wrote the day's weather in the log: rain from the "
    "west, a heavy swell, and two ships sheltering in the bay."
)
# The first text is read up to these lengths, a pass for each. There are three stages:
# chunks that cross a page, and then single tokens, beside a second text;
_CHUNKS, _BESIDE = (13, 27, 28, 29, 30, 32), (5, 6, 9, 10, 15, 16)
# tokens in a page that is copied to the cache's last and back, where an offset would overflow;
_COPIED = (42, 43, 44, 45, 46)
# and a history so long that a GPU splits it into parts.
_SPLIT = tuple(MIN_PART_LEN + more for more in (60, 61, 62, 63, 64))


class SelfCheck:
    def __init__(self, model: Any, sample: list[int], max_len: int) -> None:
        """The last stage is left out if it would take more than `max_len` tokens."""
        ends = (*_CHUNKS, *_COPIED, *_SPLIT * (max_len >= _SPLIT[-1]))
        sample = (sample * 2 * ends[-1])[: ends[-1] + _BESIDE[-1]]
        self._texts = sample[: ends[-1]], sample[:1] + sample[1 - _BESIDE[-1] :]
        self._expected: dict[tuple[int, int], torch.Tensor] = {}
        for number, (text, own) in enumerate(zip(self._texts, (ends, _BESIDE), strict=True)):
            with torch.no_grad():
                logits = model(torch.tensor([text], device=model.device), use_cache=False).logits[0]
            self._expected |= {(number, end): logits[end - 1].to("cpu", copy=True) for end in own}

    def error(self, runner: Runner, size: CacheSize) -> float:
        """The logits' mean error relative to their spread, in the worst stage. NaN stays NaN."""
        errors = []
        for stage in self._stages(size):
            found = torch.cat([runner.logits(batch) for batch, _ in stage])
            expected = torch.stack([self._expected[row] for _, rows in stage for row in rows])
            errors.append(((found - expected).std(1) / expected.float().std(1)).mean())
        return float(torch.stack(errors).max())

    def _stages(self, size: CacheSize) -> Iterator[list[tuple[Batch, list[tuple[int, int]]]]]:
        """Each pass, with the text and the length for each of its rows."""
        first, second = self._texts
        yield [
            (
                make_batch([Span(first, (0, 2), start, end), Span(second, (1,), before, beside)]),
                [(0, end), (1, beside)],
            )
            for start, end, before, beside in zip(
                (0, *_CHUNKS), _CHUNKS, (0, *_BESIDE), _BESIDE, strict=False
            )
        ]
        yield [(_moving(first, turn, size), [(0, end)]) for turn, end in enumerate(_COPIED)]
        pages = range(pages_for(len(first)))
        if _SPLIT[-1] == len(first) <= size.max_len and not 0 < size.num_carries < len(pages):
            yield [
                (make_batch([Span(first, pages, start, end)]), [(0, end)])
                for start, end in zip((0, *_SPLIT), _SPLIT, strict=False)
            ]


def _moving(text: list[int], turn: int, size: CacheSize) -> Batch:
    """The text's third page is page 1 in even turns, and the cache's last in odd ones."""
    start, end = (_CHUNKS[-1], *_COPIED)[turn : turn + 2]
    pages, carries = (1, size.num_pages - 1), (1, (size.num_carries or size.num_pages) - 1)
    batch = make_batch([Span(text, (0, 2, pages[turn % 2]), start, end)])
    batch.carry_table = np.array([[0, 2, carries[turn % 2]]], np.int32)
    if turn:
        batch.copies, batch.carry_copies = (
            np.array([[each[1 - turn % 2]], [each[turn % 2]]], np.int32)
            for each in (pages, carries)
        )
    return batch
