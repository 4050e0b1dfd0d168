"""Triton's interpreter, with its blocks in another order."""

import contextlib
import itertools
from unittest import mock

from triton.runtime.interpreter import interpreter_builder


@contextlib.contextmanager
def shuffled_blocks(rng):
    """It runs a launch's blocks one after the other, and so would hide any race between them."""
    order = []
    set_grid_idx = interpreter_builder.set_grid_idx

    def begin_block(*index):
        if not any(index):
            order[:] = itertools.product(*map(range, interpreter_builder.grid_dim))
            rng.shuffle(order)
        set_grid_idx(*order.pop())

    with mock.patch.object(interpreter_builder, "set_grid_idx", begin_block):
        yield
