"""Start-up's check, on passes that misread their batches as a faulty kernel would."""

import dataclasses

import numpy as np
import pytest

from starsd_vllm.models import batch as batches
from starsd_vllm.models import torch_ops
from starsd_vllm.models.self_check import LONG_LEN, MIN_MODEL_LEN, SelfCheck
from starsd_vllm.models.torch_ops import TorchOps
from tests.models.test_models import fused
from tests.support.tiny_models import allocate, tiny_model

# The most that start-up puts down to rounding in 16 bits.
TOLERANCE = 0.15


def misreading(**changes):
    """Each change is a function of the batch, and gives what the pass takes a field to be."""

    def inject(runner, monkeypatch):
        step = runner.step

        def faulty(batch):
            wrong = {name: change(batch).astype(np.int32) for name, change in changes.items()}
            return step(dataclasses.replace(batch, **wrong))

        monkeypatch.setattr(runner, "step", faulty)

    return inject


def attending(change):
    """`change` spoils the output of attention in place."""

    def inject(runner, monkeypatch):
        attend = TorchOps.attend

        def faulty(ops, heads, layer):
            output = attend(ops, heads, layer)
            change(output, ops.positions)
            return output

        monkeypatch.setattr(TorchOps, "attend", faulty)

    return inject


def reading_at_a_wrapped_offset(runner, monkeypatch):
    sessions_of = torch_ops._sessions_of

    def faulty(batch):
        return sessions_of(dataclasses.replace(batch, first_cells=batch.first_cells % 1024))

    monkeypatch.setattr(torch_ops, "_sessions_of", faulty)


def a_ring_that_does_not_wrap(runner, monkeypatch):
    cells_before = batches.Batch.cells_before

    def faulty(batch, count):
        return np.minimum(cells_before(batch, count), batches.CELLS_PER_RING - 1)

    monkeypatch.setattr(batches.Batch, "cells_before", faulty)


FAULTS = {
    "branches overwrite the trunk": ("qwen3", misreading(shifts=lambda b: 0 * b.shifts)),
    "branches see no trunk": ("qwen3", misreading(forks=lambda b: 0 * b.forks)),
    "the first spans' logits": ("qwen3", misreading(logit_spans=lambda b: b.logit_spans * 0)),
    "no second tile": ("qwen3", attending(lambda out, _: out[batches.TILE_TOKENS :].zero_())),
    "an offset that wraps round": ("qwen3", reading_at_a_wrapped_offset),
    "a ring that does not wrap": ("lfm2", a_ring_that_does_not_wrap),
    "no state is saved": ("qwen3_5_text", misreading(saved_at=lambda b: b.loaded_at)),
    "one side is always read": ("qwen3_5_text", misreading(sides=lambda b: 0 * b.sides)),
}


def errors_before_and_after(family, inject, monkeypatch, max_len):
    model = tiny_model(family)
    check = SelfCheck(model, list(range(60)), max_len)
    runner = fused(model)
    allocate(runner)
    before = check.error(runner)
    allocate(runner)
    inject(runner, monkeypatch)
    return before, check.error(runner)


@pytest.mark.parametrize("fault", FAULTS)
def test_start_up_notices_a_fault(fault, monkeypatch):
    family, inject = FAULTS[fault]
    before, after = errors_before_and_after(family, inject, monkeypatch, MIN_MODEL_LEN)
    assert before < 1e-4
    assert not after <= TOLERANCE


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
def test_a_gpus_start_up_notices_a_fault_past_the_first_block_of_cells(family, monkeypatch):
    inject = attending(lambda out, positions: out.masked_fill_(positions[:, None, None] > 128, 1))
    before, after = errors_before_and_after(family, inject, monkeypatch, LONG_LEN)
    assert before < 1e-4
    assert not after <= TOLERANCE
