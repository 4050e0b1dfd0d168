"""Every forward pass against `transformers`, on small models with random weights."""

import dataclasses
import functools
import os
import shlex
import subprocess
import sys

import pytest
import torch

from harness.launch import ROOT
from starsd_vllm import StarSDError
from starsd_vllm.cost import Cost
from starsd_vllm.models import fused_model, paths
from starsd_vllm.models.batch import BRANCH_CELLS, Span, make_batch, slot_len
from starsd_vllm.models.cache import bytes_of
from starsd_vllm.models.fused_model import FusedModel
from starsd_vllm.models.interface import NUM_TOP_TOKENS
from starsd_vllm.models.kernels import int8, native
from starsd_vllm.models.kernels.native import NativeLinear
from starsd_vllm.models.llama_weights import LlamaWeights
from starsd_vllm.models.native_runner import NativeRunner
from starsd_vllm.models.ops import Rotary
from starsd_vllm.models.runner import TorchRunner
from starsd_vllm.models.torch_ops import TorchOps
from starsd_vllm.models.transformers_model import TransformersModel
from tests.support import kernel_checks
from tests.support.tiny_models import (
    HYBRIDS,
    LLAMA_LIKE,
    MAX_LEN,
    allocate,
    logit_error,
    several_passes,
    tiny_model,
)

CPU = torch.device("cpu")
INT8 = paths.Settings(CPU, torch.float32, int8=True, kv_cache_memory_bytes=1 << 22)
SAMPLE = list(range(5, 60))
torch.set_num_threads(1)


def fused(model, quantized=False):
    return TorchRunner(
        FusedModel(model, CPU, torch.float32, int8.int8_linear if quantized else None)
    )


def generic(model, quantized=False):
    return TorchRunner(
        TransformersModel(model, CPU, torch.float32, int8.int8_linear if quantized else None)
    )


def in_c(model, isa=None, threads=1):
    best = native.instruction_set()
    if not native.find_compiler() or not best or (isa == "avx512" and best != isa):
        pytest.skip(f"needs a C compiler and a CPU with {isa or 'avx2'}")
    return NativeRunner(LlamaWeights(model), isa or best, threads)


@pytest.mark.parametrize("family", [*LLAMA_LIKE, "gemma3_text", "gemma4_text", "gpt2"])
@pytest.mark.parametrize(("quantized", "tolerance"), [(False, 1e-4), (True, 0.2)])
def test_the_attention_interface_gives_transformers_logits(family, quantized, tolerance):
    model = tiny_model(family)
    assert logit_error(model, generic(model, quantized)) < tolerance


@pytest.mark.parametrize("family", [*LLAMA_LIKE, "gemma3_text"])
@pytest.mark.parametrize(("quantized", "tolerance"), [(False, 1e-4), (True, 0.2)])
def test_the_fused_pass_gives_transformers_logits(family, quantized, tolerance):
    model = tiny_model(family)
    assert logit_error(model, fused(model, quantized)) < tolerance


@pytest.mark.parametrize("family", HYBRIDS)
@pytest.mark.parametrize(("quantized", "tolerance"), [(False, 1e-4), (True, 0.3)])
def test_a_hybrid_gives_transformers_logits(family, quantized, tolerance):
    model = tiny_model(family)
    assert logit_error(model, fused(model, quantized)) < tolerance


@pytest.mark.parametrize(
    ("family", "kind"), [*((name, FusedModel) for name in HYBRIDS), ("gpt2", TransformersModel)]
)
def test_a_pass_in_torch_can_use_the_c_passes_linear_layers(family, kind):
    in_c(tiny_model("llama"))
    model = tiny_model(family)
    linear = functools.partial(NativeLinear, native.instruction_set(), 2)
    runner = TorchRunner(kind(model, CPU, torch.float32, linear))
    assert logit_error(model, runner, lengths=(44, 5)) < 0.25


def test_a_compiler_without_openmp_is_named(tmp_path, monkeypatch, caplog):
    in_c(tiny_model("llama"))
    real = shlex.join(native.find_compiler())
    fake = tmp_path / "clang"
    fake.write_text(f'#!/bin/sh\ncase "$*" in *-fopenmp*) exit 1;; esac\nexec {real} "$@" -O0\n')
    fake.chmod(0o755)
    monkeypatch.setenv("CC", str(fake))
    assert native.build.__wrapped__("avx2").forward
    assert "clang has no OpenMP, so the C kernels run on one thread" in caplog.text


def test_the_delta_rule_equals_its_recurrence_when_tokens_repeat_too():
    assert kernel_checks.delta_rule_error(CPU, torch.float32, TorchOps) < 1e-4


@pytest.mark.parametrize("shape", kernel_checks.ATTENTION_SHAPES, ids=str)
def test_a_trees_attention_equals_that_of_each_text_alone(shape):
    assert kernel_checks.attention_error(*shape, CPU, torch.float32, TorchOps) < 1e-5


def test_a_nan_does_not_outlive_its_branch():
    assert not kernel_checks.is_spoiled_by_an_earlier_nan(CPU, torch.float32, TorchOps)


@pytest.mark.parametrize("family", ["granite", "opt"])
def test_what_a_model_does_around_its_output_layer_is_kept(family):
    model = tiny_model(family, logits_scaling=3.0, word_embed_proj_dim=48, ffn_dim=64)
    assert logit_error(model, generic(model)) < 1e-4


def test_gemmas_keys_may_be_its_values_too():
    model = tiny_model("gemma4_text", attention_k_eq_v=True, num_global_key_value_heads=1)
    assert logit_error(model, fused(model)) < 1e-4


@pytest.mark.parametrize("family", LLAMA_LIKE)
@pytest.mark.parametrize(("isa", "threads"), [("avx2", 1), ("avx512", 1), (None, 3)])
def test_the_c_pass_gives_transformers_logits(family, isa, threads):
    model = tiny_model(family)
    assert logit_error(model, in_c(model, isa, threads)) < 0.12


def test_the_c_passes_sliding_window_may_be_shorter_than_a_branch():
    model = tiny_model("mistral", sliding_window=3)
    assert logit_error(model, in_c(model)) < 0.12


@pytest.mark.slow
def test_the_c_pass_is_clean_under_address_sanitizer():
    in_c(tiny_model("llama"))
    compiler = native.find_compiler()
    runtime = subprocess.check_output([*compiler, "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("needs the compiler's libasan")
    env = os.environ | {
        "CC": shlex.join([*compiler, "-fsanitize=address"]),
        "LD_PRELOAD": f"{runtime} libstdc++.so.6",  # the second, so that torch can throw
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    command = [sys.executable, "-m", "tests.support.sanitized"]
    result = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[:4000]


def test_int8_works_once_torch_has_removed_its_quantized_tensors(monkeypatch):
    monkeypatch.delattr(torch, "_make_per_channel_quantized_tensor", raising=False)
    assert isinstance(int8.int8_linear(torch.ones(4, 4), None), int8.WeightOnlyLinear)
    model = tiny_model("qwen2")
    assert logit_error(model, fused(model, quantized=True)) < 0.1


@pytest.mark.parametrize(("make", "tolerance"), [(fused, 1e-4), (in_c, 0.25)])
def test_a_pass_gives_the_best_tokens_and_their_chances(make, tolerance):
    model = tiny_model("qwen3")
    for ids, chances, probs in several_passes(model, make(model)):
        assert chances == pytest.approx(probs[ids].tolist(), rel=tolerance)
        assert chances == pytest.approx(probs.topk(NUM_TOP_TOKENS).values.tolist(), rel=tolerance)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("make", [fused, functools.partial(in_c, isa="avx2"), in_c])
def test_a_branchs_logits_do_not_depend_on_any_cell_that_it_does_not_see(make, family):
    """They are equal to the last bit, which rounding to int8 could not hide."""
    runner = make(tiny_model(family))
    branches = [
        Span(range(99), fork, fork + 2, fork=fork, shift=cell - fork)
        for fork, cell in ((37, 270), (20, 301), (50, 275))
    ]

    def logits_beside(filling, other_text):
        allocate(runner)
        runner.cache[0].fill_(filling)
        runner.cache[1].fill_(filling)
        trunk = Span([*range(37), *other_text], 0, 50, wants_logits=False)
        runner.logits(make_batch([trunk], MAX_LEN))
        spans = [*branches[:2], branches[2]._replace(text=[*trunk.text, *other_text])]
        return runner.logits(make_batch(spans, MAX_LEN))[:2]

    assert torch.equal(logits_beside(0, range(13)), logits_beside(60_000, range(100, 113)))


class TestChoiceOfPath:
    def test_without_a_compiler_int8_runs_in_torch(self, monkeypatch):
        monkeypatch.setenv("CC", "no-such-compiler")
        assert paths.build_model(tiny_model("llama"), SAMPLE, INT8).profile.path == "fused int8"

    def test_a_tuned_path_with_wrong_logits_is_reported_and_left(self, monkeypatch, caplog):
        class WrongRotation(LlamaWeights):
            def __init__(self, model):
                super().__init__(model)
                self.inv_freq = -self.inv_freq

        monkeypatch.setattr(paths, "LlamaWeights", WrongRotation)
        monkeypatch.setattr(fused_model, "Rotary", lambda inv_freq, *more: Rotary(-inv_freq, *more))
        assert paths.build_model(tiny_model("llama"), SAMPLE, INT8).profile.path == "transformers"
        assert "Not using the fused int8 path: its logits differ" in caplog.text

    @pytest.mark.parametrize(
        ("family", "name"),
        [
            ("mamba", "MambaForCausalLM"),
            ("bloom", "BloomForCausalLM"),
            ("gemma2", "Gemma2ForCausalLM"),
            ("lfm2_moe", "Lfm2MoeForCausalLM"),
        ],
    )
    def test_an_architecture_that_we_cannot_run_is_refused_by_name(self, family, name):
        changes = {"layer_types": ["conv", "full_attention"]} if family == "lfm2_moe" else {}
        with pytest.raises(StarSDError, match=f"cannot run {name}"):
            paths.build_model(tiny_model(family, **changes), SAMPLE, INT8)


class TestSizes:
    @pytest.mark.parametrize("family", ["llama", *HYBRIDS])
    def test_the_slots_fill_the_caches_bytes_and_stay_within_them(self, family):
        model = paths.build_model(tiny_model(family), SAMPLE, INT8)
        profile = model.profile
        assert profile.path.startswith(("native int8", "fused int8"))
        assert profile.is_recurrent == (family in ("qwen3_5_text", "lfm2"))
        num_bytes = sum(tensor.nbytes for tensor in model.runner.cache.tensors.values())
        assert 0.95 * (1 << 22) < num_bytes <= 1 << 22
        slot_bytes = slot_len(profile.max_len) * bytes_of(model.runner.slabs, per_ring=False)
        slot_bytes += bytes_of(model.runner.slabs, per_ring=True)
        assert profile.num_slots == (1 << 22) // slot_bytes

    @pytest.mark.parametrize(
        ("context_s", "trained_len", "given", "expected"),
        [(1e-3, 4096, None, 256), (0, 4096, None, 1024), (0, 300, None, 300), (1, 4096, 999, 999)],
    )
    def test_the_window_follows_from_the_measured_cost_unless_it_is_given(
        self, context_s, trained_len, given, expected, monkeypatch
    ):
        monkeypatch.setattr(paths, "measure_cost", lambda *_: Cost(1e-3, 1e-5, context_s))
        model = tiny_model("qwen3", max_position_embeddings=trained_len)
        settings = dataclasses.replace(INT8, max_model_len=given, kv_cache_memory_bytes=1 << 24)
        assert paths.build_model(model, SAMPLE, settings).profile.max_len == expected

    def test_a_small_cache_shortens_the_default_window(self, monkeypatch):
        monkeypatch.setattr(paths, "measure_cost", lambda *_: Cost(1e-3, 1e-5))
        model = tiny_model("qwen3", max_position_embeddings=4096)
        profile = paths.build_model(model, SAMPLE, INT8).profile
        assert (profile.max_len, profile.num_slots >= 16) == (256, True)

    def test_a_recurrent_model_has_no_more_slots_than_rings(self, monkeypatch):
        monkeypatch.setattr(paths, "measure_cost", lambda *_: Cost(1e-3, 1e-5, context_s=1))
        model = paths.build_model(tiny_model("lfm2", max_position_embeddings=4096), SAMPLE, INT8)
        size = model.runner.cache.size
        assert model.profile.num_slots == size.num_rings < size.num_cells // slot_len(256)

    @pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
    def test_the_window_shrinks_until_one_slot_fits(self, family, caplog):
        slabs = fused(tiny_model(family)).slabs
        num_bytes = (80 + BRANCH_CELLS) * bytes_of(slabs, per_ring=False)
        num_bytes += bytes_of(slabs, per_ring=True)
        settings = paths.Settings(CPU, torch.float32, int8=False, kv_cache_memory_bytes=num_bytes)
        profile = paths.build_model(tiny_model(family), SAMPLE, settings).profile
        assert (profile.path, profile.num_slots, profile.max_len) == ("fused", 1, 80)
        assert "holds only 80 tokens" in caplog.text

    def test_a_cache_too_small_for_the_recurrent_state_is_refused(self):
        settings = dataclasses.replace(INT8, kv_cache_memory_bytes=1 << 18)
        with pytest.raises(StarSDError, match="needs at least"):
            paths.build_model(tiny_model("qwen3_5_text"), SAMPLE, settings)

    @pytest.mark.parametrize("given", [None, 200, 100_000])
    def test_a_window_ends_before_longrope_changes_its_angles(self, given, caplog):
        rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
        model = tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=96)
        settings = dataclasses.replace(INT8, int8=False, max_model_len=given)
        cached = paths.build_model(model, SAMPLE, settings)
        assert caplog.text.count("--max-model-len is lowered to 96") == bool(given)

        def error_at(length):
            """Of a text's last token, when most of the text was read while it was short."""
            text = [token % 200 for token in range(length)]
            for start, end in ((0, 90), (90, length)):
                [found] = cached.runner.logits(make_batch([Span(text, start, end)], MAX_LEN))
            expected = model(torch.tensor([text])).logits[0, -1]
            return (found - expected).norm() / expected.norm()

        assert error_at(cached.profile.max_len) < 1e-4
        assert error_at(cached.profile.max_len + 1) > 0.1

    def test_a_gpus_cache_takes_what_is_left_of_the_services_share(self):
        gib = 1 << 30
        assert paths.cuda_kv_bytes(77 * gib, 80 * gib, 3 * gib, 0.5) == 35 * gib
        assert paths.cuda_kv_bytes(10 * gib, 80 * gib, 3 * gib, 0.9) == 8 * gib
