"""Start-up's measurement of a cost, on devices whose times are known."""

import itertools

import numpy as np
import pytest

from starsd_vllm.cost import Cost
from starsd_vllm.models.batch import CELLS_PER_RING, MAX_LOOKBACK, STATE_INTERVAL, TILE_TOKENS
from starsd_vllm.models.interface import graph_size
from starsd_vllm.models.timing import measure_cost, num_timed_cells

TRUE = Cost(fixed_s=1.3e-3, token_s=2e-5, context_s=4e-8, pair_s=3e-9)
# A `Cost` takes a little more than the slower of reading and computing, and a timing sees the sum.
ROUND_CORNER = 0.005
DEVICES = ["cpu", "cuda"]


def seconds_of(batch, cost=TRUE):
    contexts = [
        batch.indices[min(first + TILE_TOKENS, end) - 1] + 1
        for start, end in itertools.pairwise(batch.session_starts)
        for first in range(start, end, TILE_TOKENS)
    ]
    return cost.pass_s(len(batch.token_ids), len(contexts), np.mean(contexts))


def terms(cost):
    return cost.fixed_s, cost.token_s, cost.context_s, cost.pair_s


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("max_len", "num_slots"), [(8192, 1000), (1000, 3), (256, 1)])
def test_it_finds_every_term_of_a_devices_cost(device, max_len, num_slots):
    found = measure_cost(seconds_of, max_len, num_slots, device)
    assert terms(found) == pytest.approx(terms(TRUE), rel=ROUND_CORNER)


def test_a_device_that_reads_histories_for_free_has_no_cost_for_them():
    found = measure_cost(lambda batch: seconds_of(batch, Cost(1e-3, 1e-5)), 8192, 4096, "cuda")
    assert terms(found) == pytest.approx((1e-3, 1e-5, 0, 0))


def test_a_slow_start_and_a_later_stall_change_nothing():
    delays = itertools.chain([1] * 5, [0, 0, 0, 0, 1, 1, 1], itertools.repeat(0))
    found = measure_cost(lambda batch: seconds_of(batch) + next(delays), 8192, 4096, "cpu")
    assert terms(found) == pytest.approx(terms(TRUE), rel=ROUND_CORNER)


def test_long_rows_that_happen_to_be_quicker_give_no_negative_time():
    found = measure_cost(lambda batch: 0.01 - 1e-7 * batch.indices.max(), 8192, 4096, "cpu")
    assert (found.context_s, found.pair_s) == (0, 0)
    assert min(found.fixed_s, found.token_s) > 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("max_len", "num_slots"), [(64, 1), (64, 999), (530, 3), (8192, 999)])
def test_the_timed_passes_fit_the_cache_and_a_recurrent_models_rings(device, max_len, num_slots):
    def checked(batch):
        assert len(np.unique(batch.slots)) == len(batch.slots)
        assert batch.slots.max() < num_slots
        assert batch.indices.max() < max_len
        last_cell = batch.first_cells.max() + batch.indices.max()
        assert last_cell < num_timed_cells(max_len, num_slots, device)
        assert (batch.loaded_at % STATE_INTERVAL == 0).all()
        replayed = batch.indices - batch.loaded_at[batch.spans]
        assert 0 <= replayed.min() <= replayed.max() < CELLS_PER_RING - MAX_LOOKBACK
        return seconds_of(batch)

    measure_cost(checked, max_len, num_slots, device)


def test_a_pass_is_padded_to_the_next_graph_if_there_is_one():
    sizes = [1, 3, 256, 257, 1000, 1025, 2048, 2049]
    assert [graph_size(size) for size in sizes] == [1, 4, 256, 320, 1024, 1152, 2048, 2049]
