"""Start-up's measurement of a cost, on devices whose times are known."""

import itertools

import numpy as np
import pytest

from starsd_vllm.cost import Cost
from starsd_vllm.models.batch import MIN_CARRIES
from starsd_vllm.models.timing import measure_cost, num_timed_pages

TRUE = Cost(fixed_s=1.3e-3, token_s=2e-5, context_s=4e-8, pair_s=3e-9)
# A `Cost` takes a little more than the slower of reading and computing, and a timing sees the sum.
ROUND_CORNER = 0.005
DEVICES = ["cpu", "cuda"]


def seconds_of(batch, cost=TRUE):
    contexts = batch.indices[batch.span_starts[1:] - 1] + 1
    return cost.pass_s(len(batch.token_ids), len(contexts), contexts.mean())


def terms(cost):
    return cost.fixed_s, cost.token_s, cost.context_s, cost.pair_s


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("max_len", "num_pages"), [(8192, 100_000), (8192, 512), (512, 40)])
def test_it_finds_every_term_of_a_devices_cost(device, max_len, num_pages):
    found = measure_cost(seconds_of, max_len, num_pages, device)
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
@pytest.mark.parametrize(("max_len", "num_pages"), [(64, 4), (64, 999), (528, 70), (8192, 9999)])
def test_the_timed_rows_fit_the_cache_and_share_no_pages(device, max_len, num_pages):
    def checked(batch):
        pages = batch.page_table.ravel()
        assert len(np.unique(pages)) == len(pages)
        assert pages.max() < num_timed_pages(max_len, num_pages, device) <= num_pages
        assert batch.carry_table.max() < MIN_CARRIES
        assert batch.indices.max() < max_len
        return seconds_of(batch)

    measure_cost(checked, max_len, num_pages, device)
