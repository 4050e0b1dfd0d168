"""Compares a forward pass with `transformers`' own, before any engine depends on it.

It drafts a small tree in the cache's last slot, where an offset would overflow if any does. Each
*stage* is a few passes that try one more thing, so that a fault in it is not lost in an average.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from starsd_vllm.models.batch import RECENT_CELLS, Batch, Span, make_batch, slot_len
from starsd_vllm.models.runner import Runner

SAMPLE_TEXT = (
    "The lighthouse keeper climbed the stairs at dusk, as she had done for twenty years. She "
    "trimmed the wick, polished the lens, and wrote the day's weather in the log: rain from the "
    "west, a heavy swell, and two ships sheltering in the bay."
)
# The smallest cache has one slot for this window, and the check needs no more.
MIN_MODEL_LEN = 64
# With this many tokens, a GPU's attention takes more than one block of cells.
LONG_LEN = 140

_SLOT_LEN = slot_len(MIN_MODEL_LEN)
# The tree's spans are written with this slot, which stands for the cache's last.
_TREE = 1

# Its passes, each of which is a list of spans.
_Stage = list[list[Span]]


class SelfCheck:
    def __init__(self, model: Any, sample: list[int], max_len: int) -> None:
        """The last stage is left out if it would take more than `max_len` tokens."""
        self._stages = _stages(sample, has_long=max_len >= LONG_LEN)
        # By a text's tokens, and by how many of them have been read.
        self._expected: dict[tuple[tuple[int, ...], int], Tensor] = {}
        spans = [span for stage in self._stages for spans in stage for span in spans]
        for text in dict.fromkeys(tuple(span.text) for span in spans):
            with torch.no_grad():
                logits = model(torch.tensor([text], device=model.device), use_cache=False).logits[0]
            for span in spans:
                if tuple(span.text) == text:
                    self._expected[text, span.end] = logits[span.end - 1].to("cpu", copy=True)

    def error(self, runner: Runner) -> float:
        """The logits' mean error relative to their spread, in the worst stage. NaN stays NaN."""
        size = runner.cache.size
        has_two_slots = size.num_cells >= 2 * _SLOT_LEN and size.num_rings != 1
        errors = []
        for stage in self._stages:
            passes = [
                [span for span in spans if span.slot == _TREE or has_two_slots] for spans in stage
            ]
            found = torch.cat([runner.logits(_batch_for(runner, spans)) for spans in passes])
            rows = [span for spans in passes for span in spans if span.wants_logits]
            expected = torch.stack([self._expected[tuple(row.text), row.end] for row in rows])
            errors.append(((found - expected).std(1) / expected.float().std(1)).mean())
        return float(torch.stack(errors).max())


def _batch_for(runner: Runner, spans: list[Span]) -> Batch:
    """The tree gets the cache's very last cells and its last ring."""
    size = runner.cache.size
    batch = make_batch(spans, MIN_MODEL_LEN)
    in_tree = batch.slots == _TREE
    batch.first_cells[in_tree] = size.num_cells - _SLOT_LEN
    if size.num_rings:
        batch.slots[in_tree] = size.num_rings - 1
    return batch


def _stages(sample: list[int], *, has_long: bool) -> list[_Stage]:
    tokens = list(itertools.islice(itertools.cycle(sample), LONG_LEN))
    text = tokens if has_long else tokens[:38]
    # The other texts only leave out a few tokens. Nonsense gives a model huge activations, which
    # torch's int8 layers let blur a whole pass, and that rounding would look like a fault.
    other_text = text[:1] + text[2:9]
    left_text = text[:23] + text[27:33]
    right_text = text[:26] + text[28:33]

    def other(start: int, end: int) -> Span:
        return Span(other_text, start, end, slot=0)

    def trunk(start: int, end: int, loaded_at: int, saved_at: int = 0) -> Span:
        """Each state is saved to the side that the one before it is not on."""
        side = [0, 16, 32, 128].index(loaded_at) % 2
        return Span(text, start, end, _TREE, side=side, loaded_at=loaded_at, saved_at=saved_at)

    def left(start: int, end: int) -> Span:
        return Span(left_text, start, end, _TREE, fork=23, shift=77, side=1, loaded_at=16)

    def right(start: int, end: int) -> Span:
        """Its cells lie across the end of the ring."""
        shift = RECENT_CELLS - 2 - 26
        return Span(right_text, start, end, _TREE, fork=26, shift=shift, side=1, loaded_at=16)

    # A trunk of more than one tile saves its state and loads it, beside another session.
    trunk_stage = [
        [other(0, 3), trunk(0, 19, loaded_at=0, saved_at=16)],
        [other(3, 4), trunk(19, 20, loaded_at=16)],
        [other(4, 7), trunk(20, 21, loaded_at=16)],
        [other(7, 8), trunk(21, 22, loaded_at=16)],
    ]
    # Two branches fork from tokens of their own pass, and go on in later passes.
    saving = trunk(28, 33, loaded_at=16, saved_at=32)
    branch_stage = [
        [trunk(22, 28, loaded_at=16)._replace(wants_logits=False), left(23, 25), right(26, 27)],
        [left(25, 26), right(27, 29)],
        [left(26, 28), right(29, 30)],
        [saving._replace(wants_logits=False), left(28, 29), right(30, 31)],
    ]
    # The branches have left the trunk's cells and its new state unharmed.
    later_stage = [[trunk(start, start + 1, loaded_at=32)] for start in range(33, 38)]
    stages = [trunk_stage, branch_stage, later_stage]
    if has_long:
        singles = [[trunk(start, start + 1, loaded_at=128)] for start in range(136, LONG_LEN)]
        stages.append([[trunk(38, 136, loaded_at=32, saved_at=128)], *singles])
    return stages
