"""The CUDA pass under Triton's interpreter. On a GPU, `pytest -m cuda` runs the same kernels."""

import collections
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from starsd_vllm.models import inputs as planning
from starsd_vllm.models import triton_runner
from starsd_vllm.models.batch import PAGE_SIZE, Span, make_batch, pages_for
from starsd_vllm.models.cache import CacheSize
from starsd_vllm.models.fused_model import FusedModel
from starsd_vllm.models.kernels import paged_attention, top_tokens
from starsd_vllm.models.kernels.carried import copy_pages
from starsd_vllm.models.self_check import SelfCheck
from starsd_vllm.models.transformers_model import TransformersModel
from starsd_vllm.models.triton_runner import TritonRunner
from tests.support import kernel_checks
from tests.support.tiny_models import HYBRIDS, allocate, logit_error, several_passes, tiny_model

CPU = torch.device("cpu")
interpreted = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1", reason="needs TRITON_INTERPRET=1"
)


def runner_for(model, graph_sizes):
    kind = TransformersModel if model.config.model_type == "gpt2" else FusedModel
    return TritonRunner(kind(model, CPU, torch.float32), graph_sizes)


@given(
    runs=st.lists(st.tuples(st.integers(0, 9000), st.integers(1, 20)), min_size=1, max_size=9),
    num_splits=st.integers(1, planning.MAX_SPLITS),
)
def test_every_token_is_in_one_tile_and_the_parts_fit_their_buffers(runs, num_splits):
    spans = [Span(range(10**4), range(pages_for(at + n)), at, at + n) for at, n in runs]
    batch = make_batch(spans)
    firsts, indices, lengths, _, numbers, counts = planning.plan_parts(batch, num_splits)
    tiles = numbers == 0
    covered = [range(at, at + n) for at, n in zip(firsts[tiles], lengths[tiles], strict=True)]
    assert sorted(token for tile in covered for token in tile) == list(range(len(batch.slots)))
    assert (batch.spans[firsts] == batch.spans[firsts + lengths - 1]).all()
    assert (batch.indices[firsts] == indices).all()
    assert numbers.tolist() == [number for count in counts[tiles] for number in range(count)]
    assert len(firsts) <= tiles.sum() + num_splits
    assert (counts[2 * num_splits :] == 1).all()
    assert (counts[tiles] > 1).sum() <= num_splits


def test_one_long_history_is_split_and_many_are_not():
    span = Span(range(8192), range(8192 // PAGE_SIZE), 8191, 8192)
    assert planning.plan_parts(make_batch([span]), planning.MAX_SPLITS).shape[1] == 32
    assert planning.plan_parts(make_batch([span] * 256), planning.MAX_SPLITS).shape[1] == 256


@pytest.mark.slow
@interpreted
class TestKernels:
    @pytest.mark.parametrize("shape", kernel_checks.ATTENTION_SHAPES, ids=str)
    def test_split_attention_equals_torchs(self, shape):
        assert kernel_checks.attention_error(*shape, CPU, torch.float32) < 1e-5

    def test_the_delta_rule_equals_its_recurrence_when_tokens_repeat_too(self):
        assert kernel_checks.delta_rule_error(CPU, torch.float32) < 1e-4

    def test_a_rotation_is_exact_far_into_a_history(self):
        assert kernel_checks.rotation_error(CPU, torch.float32) < 1e-5

    @pytest.mark.parametrize("vocab_size", [9, 211, 5000])
    def test_the_best_tokens_equal_torchs(self, vocab_size):
        kernel_checks.check_best_tokens(vocab_size, CPU, torch.float16)

    @pytest.mark.filterwarnings("ignore::RuntimeWarning")
    def test_logits_of_nan_still_give_ids_of_the_vocabulary(self):
        ids, _ = top_tokens.best_candidates(torch.full((1, 300), torch.nan), torch.ones(1))
        assert ((ids >= 0) & (ids < 300)).all()

    def test_forks_copy_their_pages_and_carries(self):
        kernel_checks.check_copies(CPU)


@pytest.mark.slow
@interpreted
@pytest.mark.usefixtures("nan_where_unwritten")
class TestPasses:
    @pytest.mark.parametrize("family", ["qwen2", "gpt2", *HYBRIDS])
    def test_they_give_transformers_logits_with_padding_and_past_the_last_graph(self, family):
        model = tiny_model(family)
        assert logit_error(model, runner_for(model, (1, 4, 8)), lengths=(44, 5)) < 1e-4

    @pytest.mark.parametrize(
        ("max_len", "module", "name", "faulty"),
        [
            (64, triton_runner, "copy_pages", lambda pages, at: None),
            (64, triton_runner, "copy_pages", lambda pages, at: copy_pages(pages, at % 39)),
            (512, paged_attention, "merge_kernel", mock.MagicMock()),
        ],
        ids=["no copy", "an offset that wraps round", "no merge"],
    )
    def test_start_up_notices_a_fault(self, max_len, module, name, faulty, monkeypatch):
        shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
        model = tiny_model("qwen3", max_position_embeddings=512, **shape)
        check, runner = SelfCheck(model, list(range(60)), max_len), runner_for(model, ())
        runner.allocate(size := CacheSize(40, max_len))
        assert check.error(runner, size) < 1e-4
        runner.allocate(size)
        monkeypatch.setattr(module, name, faulty)
        assert not check.error(runner, size) <= 0.15

    def test_they_give_the_best_tokens(self):
        model = tiny_model("qwen3", num_hidden_layers=1)
        for ids, chances, probs in several_passes(model, runner_for(model, (4, 8, 64))):
            assert ids == probs.topk(8).indices.tolist()
            assert chances == pytest.approx(probs[ids].tolist(), rel=1e-4)

    @pytest.mark.parametrize(("num_wanted", "expected"), [(0, []), (1, [1]), (2, [4])])
    def test_the_output_layer_runs_for_the_rows_that_want_logits(self, num_wanted, expected):
        runner, rows = runner_for(tiny_model("qwen3", num_hidden_layers=1), (1, 4, 16)), []
        logits = runner.model.logits
        runner.model.logits = lambda hidden: rows.append(len(hidden)) or logits(hidden)
        batch = make_batch([Span(range(5), pages, 0, 5) for pages in allocate(runner)[:3]])
        batch.logit_scales = np.ones(num_wanted, np.float32)
        assert len(runner.launch(batch).result().ids) == num_wanted
        assert rows == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "dtype", "num_gpus"),
    [("80", "float16", 1), ("90", "bfloat16", 2), ("100", "bfloat16", 1)],
    ids=["A100", "H100 and H200", "B200"],
)
def test_every_kernel_compiles_once_with_integers_that_fit_their_types(arch, dtype, num_gpus):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_triton", arch, dtype]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    names = "add_norm gated rotate_and_store attention merge summarize choose copy store convolve"
    counts = collections.Counter(result.stdout.splitlines())
    assert {f"{name}_kernel" for name in [*names.split(), "delta_rule"]} < set(counts)
    assert result.stdout.count("later passes\nfirst pass") == counts["first pass"] == 4 * num_gpus
