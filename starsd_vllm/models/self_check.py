"""Compares a forward pass's logits with `transformers`', before any engine depends on that pass.

The check drafts a small tree, with a trunk and two branches. The tree lies in the cache's last
slot, because an offset that can overflow will do so there. The check has *stages*, each of which is
a few passes that try one more feature. The worst stage counts, so that a fault in one feature is
not lost in an average.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from starsd_vllm.models.batch import CELLS_PER_RING, Batch, Span, make_batch, slot_len
from starsd_vllm.models.runner import Runner

SAMPLE_TEXT = (
    "The lighthouse keeper climbed the stairs at dusk, as she had done for twenty years. She "
    "trimmed the wick, polished the lens, and wrote the day's weather in the log: rain from the "
    "west, a heavy swell, and two ships sheltering in the bay."
)
# The smallest cache that is allowed has one slot for a window of this length, which is all that the
# check needs.
MIN_MODEL_LEN = 64
# With a text of this many tokens, the GPU's attention kernel loops over several blocks of cells.
LONG_LEN = 140

_SLOT_LEN = slot_len(MIN_MODEL_LEN)
# The tree's spans name this slot, and `_batch_for` moves them to the cache's last slot.
_TREE_SLOT = 1

# A stage is a list of passes, and a pass is a list of spans.
_Stage = list[list[Span]]


class SelfCheck:
    """Holds the logits that a `transformers` model gives, and compares runners with them."""

    def __init__(self, model: Any, sample: list[int], max_len: int) -> None:
        """`sample` is the tokens of a natural text. The long stage runs if `max_len` allows it."""
        self._stages = _stages(sample, has_long=max_len >= LONG_LEN)
        # The next token's logits, by a text and by how many of its tokens have been read.
        self._expected: dict[tuple[tuple[int, ...], int], Tensor] = {}
        spans = [span for stage in self._stages for spans in stage for span in spans]
        for text in dict.fromkeys(tuple(span.text) for span in spans):
            with torch.no_grad():
                logits = model(torch.tensor([text], device=model.device), use_cache=False).logits[0]
            for span in spans:
                if tuple(span.text) == text:
                    self._expected[text, span.end] = logits[span.end - 1].to("cpu", copy=True)

    def error(self, runner: Runner) -> float:
        """Return the logits' mean error in the worst stage, relative to their standard deviation.

        If any logit is NaN, so is the result.
        """
        size = runner.cache.size
        has_two_slots = size.num_cells >= 2 * _SLOT_LEN and size.num_rings != 1
        errors = []
        for stage in self._stages:
            # In a cache of one slot, the session beside the tree is left out.
            passes = [
                [span for span in spans if span.slot == _TREE_SLOT or has_two_slots]
                for spans in stage
            ]
            found = torch.cat([runner.logits(_batch_for(runner, spans)) for spans in passes])
            wanted = [span for spans in passes for span in spans if span.wants_logits]
            expected = torch.stack([self._expected[tuple(span.text), span.end] for span in wanted])
            errors.append(((found - expected).std(1) / expected.float().std(1)).mean())
        return float(torch.stack(errors).max())


def _batch_for(runner: Runner, spans: list[Span]) -> Batch:
    """Make a batch in which the tree has the cache's very last cells, and its last ring."""
    size = runner.cache.size
    batch = make_batch(spans, MIN_MODEL_LEN)
    in_tree = batch.slots == _TREE_SLOT
    batch.first_cells[in_tree] = size.num_cells - _SLOT_LEN
    if size.num_rings:
        batch.slots[in_tree] = size.num_rings - 1
    return batch


def _stages(sample: list[int], *, has_long: bool) -> list[_Stage]:
    tokens = list(itertools.islice(itertools.cycle(sample), LONG_LEN))
    text = tokens if has_long else tokens[:38]
    # The other texts differ from the trunk's only by leaving out a few tokens. Nonsense would give
    # a model huge activations. In torch's int8 layers those blur a whole pass, and that rounding
    # would look like a fault.
    other_text = text[:1] + text[2:9]
    left_text = text[:23] + text[27:33]
    right_text = text[:26] + text[28:33]

    def other(start: int, end: int) -> Span:
        return Span(other_text, start, end, slot=0)

    def trunk(start: int, end: int, loaded_at: int, saved_at: int = 0) -> Span:
        # The trunk has states after these numbers of tokens, on alternating sides.
        side = [0, 16, 32, 128].index(loaded_at) % 2
        return Span(text, start, end, _TREE_SLOT, side=side, loaded_at=loaded_at, saved_at=saved_at)

    def left(start: int, end: int) -> Span:
        return Span(left_text, start, end, _TREE_SLOT, fork=23, shift=77, side=1, loaded_at=16)

    def right(start: int, end: int) -> Span:
        # This branch starts two entries before the ring's end, so that it wraps around.
        shift = CELLS_PER_RING - 2 - 26
        return Span(right_text, start, end, _TREE_SLOT, fork=26, shift=shift, side=1, loaded_at=16)

    # A trunk of more than one tile saves a recurrent state and loads it, beside another session.
    trunk_stage = [
        [other(0, 3), trunk(0, 19, loaded_at=0, saved_at=16)],
        [other(3, 4), trunk(19, 20, loaded_at=16)],
        [other(4, 7), trunk(20, 21, loaded_at=16)],
        [other(7, 8), trunk(21, 22, loaded_at=16)],
    ]
    # Two branches fork from tokens that the trunk reads in the same pass, and go on in later
    # passes. In the last pass, the trunk saves a new state while they still load the old one.
    saving = trunk(28, 33, loaded_at=16, saved_at=32)
    branch_stage = [
        [trunk(22, 28, loaded_at=16)._replace(wants_logits=False), left(23, 25), right(26, 27)],
        [left(25, 26), right(27, 29)],
        [left(26, 28), right(29, 30)],
        [saving._replace(wants_logits=False), left(28, 29), right(30, 31)],
    ]
    # The trunk goes on, which shows that the branches left its cells and its new state intact.
    later_stage = [[trunk(start, start + 1, loaded_at=32)] for start in range(33, 38)]
    stages = [trunk_stage, branch_stage, later_stage]
    if has_long:
        decodes = [[trunk(start, start + 1, loaded_at=128)] for start in range(136, LONG_LEN)]
        stages.append([[trunk(38, 136, loaded_at=32, saved_at=128)], *decodes])
    return stages
