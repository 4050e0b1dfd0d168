"""Our plugin under vLLM's offline `LLM` class, and the examples that use that class."""

import re
import subprocess

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from harness.launch import FRUGAL_CPU_ENV, ROOT, TARGET_MODEL, cpu_environment
from starsd_vllm.models.self_check import SAMPLE_TEXT
from tests.engine.conftest import run_offline, venv_of
from tests.engine.tiny import greedy, prompt
from tests.support.prompts import PROMPTS
from tests.support.tiny_target import VOCAB_SIZE, tiny_tokenizer

pytestmark = pytest.mark.vllm
PROPOSER = {
    "method": "custom_class",
    "model": "starsd_vllm.RemoteProposer",
    "num_speculative_tokens": 4,
}


@pytest.mark.parametrize(
    "version", ["0.33", *(pytest.param(v, marks=pytest.mark.matrix) for v in ("0.22", "0.21"))]
)
def test_output_equals_plain_decoding_at_two_tokens_a_step(version, service, tmp_path):
    # There are fewer slots than requests, whose lengths differ, so rows move and are reused.
    llm = {"model": TARGET_MODEL, "max_model_len": 512, "max_num_seqs": 3}
    llm["num_gpu_blocks_override"] = 16
    batches = [[[text, {"max_tokens": 20 + 4 * i}] for i, text in enumerate(PROMPTS * 2)]]
    plain_result = run_offline(version, tmp_path, plain={"llm": llm, "batches": batches})
    job = {"llm": {**llm, "speculative_config": PROPOSER}, "batches": batches}
    our_result = run_offline(
        version, tmp_path, ours={**job, "env": {"STARSD_ENDPOINT": service.endpoint}}
    )
    plain = plain_result("plain")
    ours = our_result("ours")
    assert ours["batches"] == plain["batches"]
    counters = ours["counters"]
    accepted = counters["vllm:spec_decode_num_accepted_tokens"]
    # vLLM counts no draft for a step without one, so count the steps from the tokens too.
    tokens = counters["vllm:generation_tokens"]
    assert tokens / (tokens - accepted) >= 2
    assert 1 + accepted / counters["vllm:spec_decode_num_drafts"] >= 2
    assert "refuses requests that use min_p, logit_bias" in ours["log"]


@pytest.mark.matrix
def test_a_gpt2_target_is_served_on_a_cpu(tmp_path):
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 64, "n_positions": 128, "vocab_size": VOCAB_SIZE}
    GPT2LMHeadModel(GPT2Config(initializer_range=0.2, **sizes)).save_pretrained(tmp_path / "gpt2")
    tiny_tokenizer(SAMPLE_TEXT).save_pretrained(tmp_path / "gpt2")
    llm = {"model": str(tmp_path / "gpt2"), "max_num_seqs": 1, "num_gpu_blocks_override": 8}
    llm["speculative_config"] = {"method": "starsd", "num_speculative_tokens": 2}
    batches = [[[{"prompt_token_ids": prompt(9)}, {"max_tokens": 8, "ignore_eos": True}]]]
    found = run_offline("0.36", tmp_path, job={"llm": llm, "batches": batches})("job")
    assert found["batches"] == [[greedy(tmp_path / "gpt2", [prompt(9)], 8)]]


@pytest.mark.matrix
def test_the_offline_example_runs(service):
    command = [venv_of("0.36") / "bin/python", ROOT / "examples/offline_llm.py", service.endpoint]
    before = service.metric("starsd:engine_accepted_tokens_total")
    subprocess.run(command, env={**cpu_environment(), "OMP_NUM_THREADS": "1"}, check=True)
    assert service.metric("starsd:engine_accepted_tokens_total") > before


@pytest.mark.matrix
def test_the_rollout_example_drafts_from_its_first_round_and_equals_plain_decoding():
    command = [venv_of("0.36") / "bin/python", ROOT / "examples/rollouts.py"]
    env = {
        **cpu_environment(),
        **FRUGAL_CPU_ENV,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ADDRESS": "local",
    }
    env["STARSD_CPU_OPS_RELOAD"] = "1"
    output = subprocess.check_output(command, env=env, text=True)
    first, second = map(float, re.findall(r"Round \d: ([\d.]+) tokens per step", output))
    assert second > 1.3 * first
    assert "16 of 16 samples equal plain decoding's" in output
