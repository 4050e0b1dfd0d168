"""A mistake in an engine's options stops the engine early, with a message that names the fix."""

import json
import re
import subprocess

import pytest

from harness.launch import DRAFT_MODEL, cpu_environment
from tests.engine.conftest import venv_of
from tests.engine.test_offline import PROPOSER

pytestmark = pytest.mark.vllm
METHOD = {"method": "starsd", "model": "tcp://127.0.0.1:7400", "num_speculative_tokens": 4}


def run(version, program, *arguments):
    """Run a program from the environment of this vLLM, and capture its output."""
    command = [venv_of(version) / "bin" / program, *arguments]
    return subprocess.run(
        command, env=cpu_environment(venv_of(version)), capture_output=True, text=True, timeout=400
    )


@pytest.mark.parametrize(
    ("version", "config", "fix"),
    [("0.33", METHOD, '"method": "custom_class"'), ("0.36", PROPOSER, '"method": "starsd"')],
)
@pytest.mark.parametrize("way", ["serve", pytest.param("LLM", marks=pytest.mark.matrix)])
def test_the_wrong_adapter_names_the_right_one(version, config, fix, way):
    if way == "serve":
        result = run(
            version, "vllm", "serve", DRAFT_MODEL, "--speculative-config", json.dumps(config)
        )
    else:
        code = f"import vllm; vllm.LLM({DRAFT_MODEL!r}, speculative_config={config})"
        result = run(version, "python", "-c", code)
    assert result.returncode != 0
    last = result.stderr.strip().splitlines()[-1]
    assert f"On vLLM {version}" in last
    assert fix in last


def test_bad_options_are_named_before_any_model_loads_and_good_ones_report_a_method():
    cases = [
        ({"speculator_options": {"timeot_ms": 5}}, "Did you mean 'timeout_ms'?"),
        ({"model": "http://127.0.0.1:7401"}, "drafts do not travel over HTTP"),
        ({"rejection_sample_method": "fly"}, "lets drafts change the output"),
        ({"method": "starsd+mtp"}, 'Beside a head, "model" names the head'),
        (
            {"method": "starsd+eagle3", "model": None, "speculator_options": {"aux_layers": [1]}},
            "aux_layers is for a head that the service runs",
        ),
        (
            {"method": "starsd+dfly", "model": None, "speculator_options": {"head_tokens": 9}},
            '"num_speculative_tokens" must be at least that',
        ),
        ({"method": "starsd+dfly", "model": None}, "No DFly configuration is registered"),
    ]
    code = f"""
from vllm import EngineArgs
for config in {[{**METHOD, **changes} for changes, _ in cases]}:
    try:
        EngineArgs({DRAFT_MODEL!r}, speculative_config=config).create_engine_config()
    except ValueError as error:
        print(error)
for config in {[METHOD, {**METHOD, "speculator_options": {"aux_layers": [1]}}]}:
    arguments = EngineArgs({DRAFT_MODEL!r}, speculative_config=config)
    print("It reports", arguments.create_engine_config().speculative_config.method)
"""
    output = run("0.36", "python", "-c", code).stdout
    assert [message for _, message in cases if message not in output] == []
    assert re.findall("It reports (.*)", output) == ["ngram", "starsd"]


def test_unselected_plugins_import_nothing_heavy_and_change_nothing():
    code = """
import os, sys
del os.environ["STARSD_CPU_OPS"]
import starsd_cpu_ops, starsd_vllm.engine.plugin
starsd_cpu_ops.register()
assert not {"torch", "vllm", "zmq", "numpy"} & sys.modules.keys()
starsd_vllm.engine.plugin.register()
assert not {"starsd_vllm.client", "starsd_vllm.engine.speculator"} & sys.modules.keys()
assert "starsd_vllm.engine.wrappers" not in sys.modules
"""
    result = run("0.36", "python", "-c", code)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "version", ["0.36", *(pytest.param(v, marks=pytest.mark.matrix) for v in ("0.35", "0.34"))]
)
def test_the_interface_is_as_we_expect_and_a_change_is_named(version):
    code = """
import torch
import vllm.v1.worker.cpu_worker
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
from vllm.v1.worker.gpu.states import RequestState
from starsd_vllm.engine.versions import check_interface

states = RequestState(2, 16, 16, 4, 100, torch.device("cpu"))
check_interface(states)
print("intact")
del states.total_len
BaseSpeculator.add_request = lambda self, request: None
check_interface(states)
"""
    result = run(version, "python", "-c", code)
    assert "intact" in result.stdout, result.stderr
    changes = "BaseSpeculator.add_request takes (self, request); RequestState.total_len.gpu is gone"
    assert changes in result.stderr


@pytest.mark.matrix
def test_0_34_refuses_to_draft_beyond_a_head_of_several_modules(heads):
    config = {"method": "starsd+mtp", "speculator_options": {"head_tokens": 3}}
    code = f"""
from vllm import EngineArgs
for model, k in {[(str(heads / name), k) for name in ("mtp", "mtp-modules") for k in (3, 5)]}:
    config = {config} | {{"num_speculative_tokens": k}}
    EngineArgs(model, speculative_config=config).create_engine_config()
    print("It takes", k)
"""
    result = run("0.34", "python", "-c", code)
    assert re.findall(r"It takes (\d)", result.stdout) == ["3", "5", "3"]
    assert 'set "num_speculative_tokens" to 3' in result.stderr


def test_prompt_embeddings_are_refused_at_start_up_on_0_33():
    code = f"""
from vllm import EngineArgs
from starsd_vllm import RemoteProposer
arguments = EngineArgs({DRAFT_MODEL!r}, enable_prompt_embeds=True, speculative_config={PROPOSER})
arguments.additional_config = {{"starsd": {{"endpoint": "127.0.0.1:7400"}}}}
RemoteProposer(arguments.create_engine_config())
"""
    assert "With --enable-prompt-embeds" in run("0.33", "python", "-c", code).stderr
