"""Our code against parts of the real vLLM, without an engine.

Each test runs a program from tests/support in its own process, and checks what that prints.
"""

import json
import subprocess

import pytest

from harness.launch import ROOT, Service, cpu_environment
from tests.engine.conftest import venv_of

pytestmark = pytest.mark.vllm


def last_line_of(module, *arguments, **env):
    command = [venv_of("0.36") / "bin/python", "-m", f"tests.support.{module}", *arguments]
    return subprocess.check_output(command, env=cpu_environment() | env, cwd=ROOT).splitlines()[-1]


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    """The timings and the calls that tests/support/fake_clock.py finds.

    It gets a service, since an engine without a lease would also sweep its index in some steps.
    """
    with Service("--memory-only", log=tmp_path_factory.mktemp("service") / "log") as service:
        return json.loads(last_line_of("fake_clock", service.wait_healthy().endpoint))


def test_the_scheduling_loop_keeps_its_pace_with_the_mailbox_and_not_when_we_block(simulated):
    assert simulated["mailbox"] == simulated["none"] == {"first_token_ms": 32, "step_ms": 10}
    assert simulated["blocking"] == {"first_token_ms": 44, "step_ms": 12}


def test_propose_only_takes_views_and_launches_the_same_kernels_for_any_batch(simulated):
    for kind, calls in simulated["mailbox calls"].items():
        others = [name for name in calls if name not in ("view", "stride", "__get__")]
        expected = [] if kind == "dummy run" else ["enter_kernel", "exchange_kernel"]
        assert others == expected, kind
    # The recording does show a read from the device, where there is one.
    assert "tolist" in simulated["blocking calls"]["four requests"]


def test_our_model_of_suffix_drafts_as_vllms_kernels_do():
    assert int(last_line_of("vllm_suffix")) == 40


def test_our_model_of_adaptive_verification_trims_as_vllm_does():
    assert int(last_line_of("vllm_budget")) == 30


def test_with_a_head_vllms_sampler_keeps_the_targets_distribution_unless_we_break_a_rule():
    p_values = json.loads(last_line_of("vllm_sampler"))
    assert [name for name, p in p_values.items() if p < 0.001] == [
        "wrong: swapped only where the head drew another",
        "wrong: as confident as the drawn token was likely",
    ]


@pytest.fixture(scope="module")
def found():
    return json.loads(last_line_of("vllm_verifier"))


class TestVerificationByEquality:
    def test_it_commits_the_plain_samplers_tokens_in_any_order_of_blocks(self, found):
        assert found["wrong batches"] == []

    def test_it_samples_no_position_after_a_rejection(self, found):
        assert found["rows sampled"] == 1

    def test_our_noise_is_vllms(self, found):
        assert found["our noise is vLLM's"]

    def test_noisy_drafts_keep_the_distribution_unless_the_stock_verifier_gets_them(self, found):
        biased = [name for name, p in found["p-values"].items() if p < 0.001]
        assert biased == ["noisy drafts, stock verifier"]

    @pytest.mark.parametrize(
        "arch", ["90", *(pytest.param(each, marks=pytest.mark.matrix) for each in ("80", "100"))]
    )
    def test_its_kernels_compile_for_a_gpu(self, arch):
        names = json.loads(last_line_of("vllm_verifier", arch, TRITON_INTERPRET="0"))
        assert set(names) == {"sample_kernel", "accept_kernel"}
