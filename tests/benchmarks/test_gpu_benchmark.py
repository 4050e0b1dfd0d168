"""`make gpu-report` and its parts, on a CPU. Their times then mean nothing."""

import json
import os
import subprocess
import sys
import tarfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks import gpu_report, real_vllm
from harness.launch import ROOT, cpu_environment
from starsd_vllm.evaluate.conversation import Trace, conversation_of

# What a machine that is set up for torch has, and the small wheels that our service needs.
TORCH_ONLY = ("torch", "triton", "numba", "transformers")
SMALL_WHEELS = ("msgpack", "msgspec", "prometheus-client", "pyzmq", "sortedcontainers", "waitress")
OURS = {"starsd-vllm", "starsd-cpu-ops"}


def with_requirements(names):
    found = set()
    waiting = list(names)
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name not in found:
            found.add(name)
            for required in map(Requirement, metadata.requires(name) or ()):
                if required.marker is None or required.marker.evaluate({"extra": ""}):
                    waiting.append(required.name)
    return found


@pytest.fixture
def torch_only(tmp_path):
    """An environment in which no process can import any other package."""
    allowed = with_requirements(TORCH_ONLY + SMALL_WHEELS) | OURS
    hidden = [
        module
        for module, packages in metadata.packages_distributions().items()
        if allowed.isdisjoint(map(canonicalize_name, packages))
        and module not in ("tests", "benchmarks", *sys.stdlib_module_names)
    ]
    assert "vllm" in hidden
    site = tmp_path / "site"
    site.mkdir()
    code = f"import sys; sys.modules.update(dict.fromkeys({hidden}))"
    (site / "sitecustomize.py").write_text(code)
    return cpu_environment() | {"PYTHONPATH": str(site)}


@pytest.mark.slow
def test_the_steps_and_kernels_are_timed_with_only_torch_and_triton(tmp_path, torch_only):
    command = [sys.executable, "-m", "benchmarks.gpu", "--out", tmp_path]
    subprocess.run(command, cwd=ROOT, env=torch_only, check=True)
    results = json.loads((tmp_path / "gpu.json").read_text())
    [steps] = results["steps"].values()
    assert "meets_goal" not in results  # only a GPU can say
    assert steps.pop("no speculator")["tokens_per_step"] == 1
    assert {"mailbox", "blocking"} < set(steps)
    assert all(figures["step_ms"] > 0 for figures in steps.values())
    assert steps["mailbox"]["tokens_per_step"] > 1.2
    assert [each["continued"] for name, each in results.items() if "head" in name] == [1, 1]
    assert results["kernels, 1 requests of 64 tokens"]["with_a_full_feed_us"] > 0
    short, long, too_large = results["pass"].values()
    assert min(short["ms"], short["transformers_over_ours"], long["ms"]) > 0
    assert list(too_large) == ["skipped"]
    assert results["attention"]["1 rows of 320 tokens, ours"]["error"] < 0.01
    assert results["learning"]["2 rows"]["one_adapter"] > 0
    assert results["learning"]["training"]["slice_ms"] > 0


@pytest.mark.matrix
def test_a_pass_is_timed_with_only_torch_and_triton(tmp_path, torch_only):
    command = [sys.executable, "-m", "benchmarks.gpu_report", "--tiny", "--out", tmp_path]
    subprocess.run([*command, "--parts", "device", "pass"], cwd=ROOT, env=torch_only, check=True)
    results = json.loads((tmp_path / "gpu-report/draft_pass.json").read_text())
    assert results["ms"]["ours, 2 long rows"] > 0


@pytest.mark.matrix
@pytest.mark.vllm
@pytest.mark.timeout(2400)
def test_the_whole_report_runs_at_tiny_sizes(tmp_path):
    # As a user's shell has it. An outer `make` or pytest would pass its settings on.
    inherited = ("MAKE", "MFLAGS", "PYTEST_", "TRITON_INTERPRET")
    env = {name: value for name, value in os.environ.items() if not name.startswith(inherited)}
    command = ["make", "gpu-report", "TINY=1", f"REPORT_DIR={tmp_path}", "LOG="]
    subprocess.run(command, cwd=ROOT, env=env, check=True)
    with tarfile.open(tmp_path / "gpu-report.tgz") as archive:

        def read(name):
            return archive.extractfile(f"gpu-report/{name}").read().decode()

        assert json.loads(read("parts.json"))["passed"] == dict.fromkeys(gpu_report.PARTS, True)
        assert " passed" in read("kernels.log")
        assert json.loads(read("gpu.json"))["pass"]
        assert json.loads(read("draft_pass.json"))["ratios"]["long context"] > 0
        assert json.loads(read("verification_cost.json")).keys() - {"machine"}
        results = json.loads(read("real_vllm.json"))

    assert results["traffic"] == {"conversations": 3, "left_out_as_too_long": 0}
    runs = {run["method"]: run for run in results["runs"]}
    assert [run["answer_tokens"] for run in runs.values()] == [3 * (20 + 12)] * 4
    # Each second turn finds its conversation's first two blocks of 32 tokens in the cache.
    assert runs["plain"]["cached_share_of_prompts"] == pytest.approx(64 / (48 + 71), abs=0.001)
    # Only a draft model with its real weights knows the first answers, and we know both.
    rates = [runs[name]["tokens_per_step"] for name in ("plain", "suffix", "draft_model", "starsd")]
    assert 1 == rates[0] < rates[1] < rates[2] < rates[3]
    assert [run["gpus"] for run in runs.values()] == [1, 1, 1, 2]
    verdict = results["verdict"]
    assert verdict["tokens_per_s_per_gpu"] == pytest.approx(verdict["tokens_per_s"] / 2, rel=0.01)


def test_a_part_that_fails_fails_the_report_and_does_not_stop_the_next(tmp_path, monkeypatch):
    parts = {"steps": ["-c", "raise SystemExit('out of memory')"], "pass": ["-c", "print('done')"]}
    monkeypatch.setattr(gpu_report, "commands", lambda out: parts)
    monkeypatch.setattr(gpu_report, "has_gpu", lambda: True)
    monkeypatch.setattr(sys, "argv", ["", "--out", str(tmp_path), "--parts", *parts])
    with pytest.raises(SystemExit, match=r"These parts failed: steps\."):
        gpu_report.main()
    with tarfile.open(tmp_path / "gpu-report.tgz") as archive:
        logs = [archive.extractfile(f"gpu-report/{name}.log").read() for name in parts]
    assert logs == [b"out of memory\n", b"done\n"]


def test_the_service_gets_a_gpu_of_its_own_if_one_is_left():
    gpus = ["4", "5", "6", "7"]
    assert real_vllm.place(gpus, 1, tensor_parallel_size=2) == (["4,5"], "6", False)
    assert real_vllm.place(gpus, 2, tensor_parallel_size=2) == (["4,5", "6,7"], "7", True)
    with pytest.raises(SystemExit, match="need 6 GPUs, and there are 4"):
        real_vllm.place(gpus, 3, tensor_parallel_size=2)


def test_a_conversation_is_replayed_whole_or_left_out():
    short = conversation_of([Trace([1], [2, 3]), Trace([1, 2, 3, 4], [5])])
    long = conversation_of([Trace([1], [2, 3]), Trace([1, 2, 3, 4], [5, 6])])
    chosen = real_vllm.choose([long, short, short, short], max_len=5, num_answer_tokens=4)
    assert chosen == ([short, short], 1)


def test_a_fleets_rate_is_over_its_slowest_engines_time_and_all_gpus():
    run = {"answers": 10, "answer_tokens": 310, "accepted_tokens": 200, "prompt_tokens": 50}
    figures = real_vllm.figures_of([{**run, "seconds": 1}, {**run, "seconds": 2}], num_gpus=5)
    assert figures["tokens_per_s"] == 310
    assert figures["tokens_per_s_per_gpu"] == 62
    assert figures["tokens_per_step"] == 3
