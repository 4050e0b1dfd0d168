"""Triton's interpreter, with its blocks in another order."""

import contextlib
from unittest import mock

from triton.runtime.interpreter import interpreter_builder


@contextlib.contextmanager
def shuffled_blocks(rng):
    """It runs a launch's blocks one after the other, and so would hide any race between them."""
    order, set_grid_idx = [], interpreter_builder.set_grid_idx

    def begin_block(x, y, z):
        if not x:
            order[:] = rng.sample(range(count := interpreter_builder.grid_dim[0]), count)
        set_grid_idx(order[x], y, z)

    with mock.patch.object(interpreter_builder, "set_grid_idx", begin_block):
        yield
