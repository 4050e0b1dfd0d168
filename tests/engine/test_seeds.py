"""How an engine's ranks choose a verifier, and give seeds to the requests that have none."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from starsd_vllm.engine.request_table import Request, RequestTable
from starsd_vllm.engine.verification import Verification, Verifier
from tests.support.slots import new_request

CONFIG = SimpleNamespace(
    parallel_config=SimpleNamespace(prefill_context_parallel_size=1),
    speculative_config=SimpleNamespace(
        draft_sample_method="greedy", rejection_sample_method="standard"
    ),
)


def verification_of(verifier):
    """Return a single rank's verification, which has already chosen this verifier."""
    verification = Verification(CONFIG, has_service=True, gather=lambda value: [value])
    verification.verifier = verifier
    return verification


@pytest.mark.parametrize(
    ("second_rank", "expected"),
    [
        ({}, Verifier.SHARED_NOISE),
        ({"has_service": False}, Verifier.SHARED_NOISE),
        ({"knows_noise": False}, Verifier.EQUALITY),
        ({"problem": "out of memory"}, Verifier.STOCK),
    ],
)
def test_all_ranks_come_to_one_decision(second_rank, expected, monkeypatch):
    monkeypatch.setattr("starsd_vllm.engine.verification._why_stock", lambda config: "")
    monkeypatch.setattr("starsd_vllm.engine.verification._install", lambda runner, _: runner.found)
    barrier = threading.Barrier(2, timeout=10)
    values = [None, None]

    def decide(rank, has_service=True, knows_noise=True, problem=""):
        def gather(value):
            values[rank] = value
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            return gathered

        verification = Verification(CONFIG, has_service, gather)
        runner = SimpleNamespace(found=(problem, knows_noise), rejection_sampler=None)
        verification.choose_verifier(runner, logs=False)
        return verification.verifier

    with ThreadPoolExecutor(2) as pool:
        ranks = pool.submit(decide, 0), pool.submit(decide, 1, **second_rank)
    assert [rank.result() for rank in ranks] == [expected] * 2


def seed_given(verification, request, **fields):
    """Return the seed that vLLM's sampler would get for a request with these fields."""
    data = new_request([1], **{"temperature": 1.0} | fields)
    params = data.sampling_params
    verification.assign_seed(request, data)
    assert params.seed == fields.get("seed"), "a request's samples may share these parameters"
    return data.sampling_params.seed


def test_a_request_keeps_its_seed_until_it_has_finished():
    verification = verification_of(Verifier.SHARED_NOISE)
    requests = RequestTable()
    first = seed_given(verification, requests.add("a", 0))
    other = seed_given(verification, requests.add("takes its slot", 0))
    resumed = seed_given(verification, requests.add("a", 1))
    requests.finish({"a"})
    later = seed_given(verification, requests.add("a", 1))
    assert first == resumed
    assert len({first, other, later}) == 3


def test_ranks_with_the_same_generator_give_the_same_seed():
    seeds = []
    for _ in range(2):
        np.random.seed(0)
        seeds.append(seed_given(verification_of(Verifier.SHARED_NOISE), Request("a")))
    assert seeds[0] == seeds[1] is not None


@pytest.mark.parametrize(
    ("verifier", "fields"),
    [
        (Verifier.SHARED_NOISE, {"seed": 0}),
        (Verifier.SHARED_NOISE, {"temperature": 0}),
        (Verifier.EQUALITY, {}),
        (Verifier.STOCK, {}),
    ],
)
def test_other_requests_stay_as_they_are(verifier, fields):
    assert seed_given(verification_of(verifier), Request("a"), **fields) == fields.get("seed")
