"""Each of numba's internals that we rely on. A release that changes one fails here."""

from __future__ import annotations

from typing import NamedTuple

import numba
import numpy as np
import pytest

from starsd_vllm.compiling import Compiler, by_reference, pointer_to


class Pair(NamedTuple):
    counts: np.ndarray
    weights: np.ndarray


words = pointer_to(numba.int64)


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    return Compiler({"Pair": by_reference(Pair(np.zeros(1, np.int64), np.zeros(1)))}, [])


def test_a_tuple_goes_by_reference_and_an_address_becomes_a_pointer(compiler):
    @compiler.entry
    def add(pair: Pair, address: int) -> float:
        pair.counts[1] += words(address)[2]
        return pair.weights[0]

    pair = Pair(np.array([0, 5]), np.array([0.5]))
    other = np.array([0, 0, 7])
    assert (add(pair, other.ctypes.data), pair.counts[1]) == (0.5, 12)
    assert "NRT_incref" not in next(iter(add.inspect_llvm().values()))


def test_an_inner_function_is_compiled_once_for_all_constants_and_an_entry_is_cached(
    compiler, tmp_path
):
    @compiler.inner
    def twice(number: int) -> int:
        return 2 * number

    @compiler.entry
    def total(number: int) -> int:
        return twice(1) + twice(np.int32(2)) + twice(number)

    assert (total(3), len(twice.signatures)) == (12, 1)
    assert list(tmp_path.glob("starsd/**/*.nbi"))
    with pytest.raises(TypeError):  # and nothing is compiled while we serve
        total("3")
