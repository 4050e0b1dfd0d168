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
from starsd_vllm.models import fused_model, paths
from starsd_vllm.models.batch import Span, make_batch
from starsd_vllm.models.fused_model import FusedModel
from starsd_vllm.models.kernels import int8, native
from starsd_vllm.models.kernels.native_linear import NativeLinear
from starsd_vllm.models.llama_weights import LlamaWeights
from starsd_vllm.models.native_runner import NativeRunner
from starsd_vllm.models.ops import Rotary
from starsd_vllm.models.torch_ops import TorchOps
from starsd_vllm.models.torch_runner import TorchRunner
from starsd_vllm.models.transformers_model import TransformersModel
from tests.support.kernel_checks import delta_rule_error
from tests.support.tiny_models import (
    HYBRIDS,
    LLAMA_LIKE,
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
    model, linear = tiny_model(family), functools.partial(NativeLinear, native.instruction_set(), 2)
    assert logit_error(model, TorchRunner(kind(model, CPU, torch.float32, linear))) < 0.25


def test_a_compiler_without_openmp_is_named(tmp_path, monkeypatch, caplog):
    in_c(tiny_model("llama"))
    real, fake = shlex.join(native.find_compiler()), tmp_path / "clang"
    fake.write_text(f'#!/bin/sh\ncase "$*" in *-fopenmp*) exit 1;; esac\nexec {real} "$@" -O0\n')
    fake.chmod(0o755)
    monkeypatch.setenv("CC", str(fake))
    assert native.build.__wrapped__("avx2").forward
    assert "clang has no OpenMP, so the C kernels run on one thread" in caplog.text


def test_the_delta_rule_equals_its_recurrence_when_tokens_repeat_too():
    assert delta_rule_error(CPU, torch.float32, TorchOps) < 1e-4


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
        assert chances == pytest.approx(probs.topk(8).values.tolist(), rel=tolerance)


@pytest.mark.parametrize("make", [fused, generic, in_c])
def test_after_a_slide_the_sink_lies_next_to_the_tail(make):
    """With one layer, a token's keys depend on nothing before it, so the slide is exact."""
    model = tiny_model("llama", num_hidden_layers=1)
    runner = make(model)
    pages = allocate(runner)[0]
    runner.launch(make_batch([Span(range(100), pages, 0, 99)])).result()
    text, pages = [*range(16), *range(64, 100)], [pages[0], *pages[4:]]
    found, _ = runner.logits(
        make_batch([Span(text, pages, 51, 52, 48), Span(text, pages, 0, 16, 48)])
    )
    expected = model(torch.tensor([text])).logits[0, -1]
    assert (found - expected).norm() / expected.norm() < (0.06 if make is in_c else 1e-4)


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

    @pytest.mark.parametrize(("family", "relative"), [("gemma3_text", True), ("gpt2", False)])
    def test_only_rotary_models_keep_their_pages_across_a_slide(self, family, relative):
        paged = paths.build_model(tiny_model(family), SAMPLE, INT8)
        assert paged.profile.relative_positions == relative

    @pytest.mark.parametrize("family", ["llama", *HYBRIDS])
    def test_the_cache_stays_within_its_bytes(self, family):
        paged = paths.build_model(tiny_model(family), SAMPLE, INT8)
        assert paged.profile.path.startswith(("native int8", "fused int8"))
        num_bytes = sum(tensor.nbytes for tensor in paged.runner.cache.tensors.values())
        assert 0.95 * (1 << 22) < num_bytes <= 1 << 22

    def test_a_cache_too_small_for_the_recurrent_state_is_refused(self):
        settings = dataclasses.replace(INT8, kv_cache_memory_bytes=1 << 19)
        with pytest.raises(StarSDError, match="needs at least"):
            paths.build_model(tiny_model("qwen3_5_text"), SAMPLE, settings)

    def test_a_gpus_cache_takes_what_is_left_of_the_services_share(self):
        gib = 1 << 30
        assert paths.cuda_kv_bytes(77 * gib, 80 * gib, 3 * gib, 0.5) == 35 * gib
        assert paths.cuda_kv_bytes(10 * gib, 80 * gib, 3 * gib, 0.9) == 8 * gib
