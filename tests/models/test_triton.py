"""The CUDA pass under Triton's interpreter. On a GPU, `pytest -m cuda` runs the same kernels."""

import collections
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from starsd_vllm.models.batch import TILE_TOKENS, Span, make_batch
from starsd_vllm.models.fused_model import FusedModel
from starsd_vllm.models.inputs import tile_starts
from starsd_vllm.models.interface import NUM_TOP_TOKENS
from starsd_vllm.models.kernels import recurrent, rowwise, tree_attention
from starsd_vllm.models.self_check import LONG_LEN, SelfCheck
from starsd_vllm.models.transformers_model import TransformersModel
from starsd_vllm.models.triton_runner import TritonRunner
from tests.support import kernel_checks
from tests.support.tiny_models import (
    HYBRIDS,
    MAX_LEN,
    allocate,
    logit_error,
    several_passes,
    tiny_model,
)

CPU = torch.device("cpu")
interpreted = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1", reason="needs TRITON_INTERPRET=1"
)


def runner_for(model, graph_sizes):
    kind = TransformersModel if model.config.model_type == "gpt2" else FusedModel
    return TritonRunner(kind(model, CPU, torch.float32), graph_sizes)


@given(st.lists(st.lists(st.integers(1, 20), min_size=1, max_size=9), min_size=1, max_size=5))
def test_a_sessions_tokens_fill_as_few_tiles_as_they_can_whatever_their_spans(sessions):
    spans = [Span(range(20), 0, n, slot) for slot, lengths in enumerate(sessions) for n in lengths]
    expected = [0]
    for lengths in sessions:
        start = expected.pop()
        end = start + sum(lengths)
        expected += [*range(start, end, TILE_TOKENS), end]
    assert tile_starts(make_batch(spans, MAX_LEN)).tolist() == expected


@pytest.mark.slow
@interpreted
class TestKernels:
    @pytest.mark.parametrize("shape", kernel_checks.ATTENTION_SHAPES, ids=str)
    def test_a_trees_attention_equals_that_of_each_text_alone(self, shape, monkeypatch):
        monkeypatch.setattr(tree_attention, "MAX_PROGRAMS", 3)  # so that one takes two tiles
        assert kernel_checks.attention_error(*shape, CPU, torch.float32) < 1e-5

    def test_the_delta_rule_equals_its_recurrence_when_tokens_repeat_too(self):
        assert kernel_checks.delta_rule_error(CPU, torch.float32) < 1e-4

    def test_a_rotation_is_exact_far_into_a_history(self):
        assert kernel_checks.rotation_error(CPU, torch.float32) < 1e-5

    @pytest.mark.parametrize("vocab_size", [17, 211, 5000])
    def test_the_best_tokens_equal_torchs(self, vocab_size):
        kernel_checks.check_best_tokens(vocab_size, CPU, torch.float16)

    @pytest.mark.filterwarnings("ignore::RuntimeWarning")
    def test_logits_of_nan_still_give_ids_of_the_vocabulary(self):
        ids, _ = rowwise.best_candidates(torch.full((1, 300), torch.nan), torch.ones(1))
        assert ((ids >= 0) & (ids < 300)).all()

    @pytest.mark.filterwarnings("ignore::RuntimeWarning")
    def test_a_nan_does_not_outlive_its_branch(self):
        assert not kernel_checks.is_spoiled_by_an_earlier_nan(CPU, torch.float32)


@pytest.mark.slow
@interpreted
@pytest.mark.usefixtures("nan_where_unwritten")
class TestPasses:
    @pytest.mark.parametrize("family", ["qwen2", "gpt2", *HYBRIDS])
    def test_they_give_transformers_logits_with_padding_and_past_the_last_graph(
        self, family, monkeypatch
    ):
        monkeypatch.setattr(recurrent, "MAX_PROGRAMS", 2)  # so that each takes several spans
        model = tiny_model(family)
        assert logit_error(model, runner_for(model, (1, 4, 8)), lengths=(44, 5)) < 1e-4

    def test_they_pass_start_ups_check(self):
        shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
        model = tiny_model("qwen3", **shape)
        runner = runner_for(model, ())
        allocate(runner)
        assert SelfCheck(model, list(range(60)), LONG_LEN).error(runner) < 1e-4

    def test_they_give_the_best_tokens(self):
        model = tiny_model("qwen3", num_hidden_layers=1)
        for ids, chances, probs in several_passes(model, runner_for(model, (4, 8, 64))):
            assert ids == probs.topk(NUM_TOP_TOKENS).indices.tolist()
            assert chances == pytest.approx(probs[ids].tolist(), rel=1e-4)

    @pytest.mark.parametrize(("num_wanted", "expected"), [(0, []), (1, [1]), (2, [4])])
    def test_the_output_layer_runs_for_the_rows_that_want_logits(self, num_wanted, expected):
        runner = runner_for(tiny_model("qwen3", num_hidden_layers=1), (1, 4, 16))
        rows = []
        logits = runner.model.logits
        runner.model.logits = lambda hidden: rows.append(len(hidden)) or logits(hidden)
        allocate(runner)
        spans = [Span(range(5), 0, 5, slot, wants_logits=slot < num_wanted) for slot in (2, 1, 0)]
        batch = make_batch(spans, MAX_LEN)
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
    names = "add_norm gated rotate_and_store attention summarize choose store convolve"
    counts = collections.Counter(result.stdout.splitlines())
    assert {f"{name}_kernel" for name in [*names.split(), "delta_rule"]} < set(counts)
    assert result.stdout.count("later passes\nfirst pass") == counts["first pass"] == 4 * num_gpus
