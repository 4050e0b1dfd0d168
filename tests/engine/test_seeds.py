"""The seeds that an engine gives to the requests that sample without one."""

from types import SimpleNamespace

import numpy as np
import pytest

from starsd_vllm.engine.verification import Verification, Verifier
from tests.support.slots import new_request


def verification_of(verifier):
    config = SimpleNamespace(parallel_config=SimpleNamespace(prefill_context_parallel_size=1))
    verification = Verification(config, has_service=True, gather=lambda text: [text])
    verification.verifier = verifier
    return verification


def seed_given(verification, req_id, **fields):
    data = new_request([1], **{"temperature": 1.0} | fields)
    params = data.sampling_params
    verification.give_seed(req_id, data)
    assert params.seed == fields.get("seed"), "a request's samples may share these parameters"
    return data.sampling_params.seed


def test_a_request_keeps_its_seed_until_it_has_finished():
    verification = verification_of(Verifier.SHARED_NOISE)
    first, other, resumed = (seed_given(verification, req_id) for req_id in "aba")
    verification.finish({"a"})
    assert first == resumed
    assert len({first, other, seed_given(verification, "a")}) == 3


def test_ranks_with_the_same_generator_give_the_same_seed():
    seeds = []
    for _ in range(2):
        np.random.seed(0)
        seeds.append(seed_given(verification_of(Verifier.SHARED_NOISE), "a"))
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
    assert seed_given(verification_of(verifier), "a", **fields) == fields.get("seed")
