import json
import subprocess
import sys

import pytest

from harness.launch import ROOT, cpu_environment


@pytest.mark.slow
def test_its_small_form_runs_every_contender_without_vllm(tmp_path):
    code = "import sys; sys.modules['vllm'] = None; from benchmarks import gpu; gpu.main()"
    command = [sys.executable, "-c", code, "--out", tmp_path]
    subprocess.run(command, cwd=ROOT, env=cpu_environment(), check=True)
    results = json.loads((tmp_path / "gpu.json").read_text())
    [steps] = results["steps"].values()
    assert "meets_goal" not in results  # only a GPU can say
    assert steps.pop("no speculator")["tokens_per_step"] == 1
    assert {"mailbox", "blocking"} < set(steps)
    assert all(figures["step_ms"] > 0 for figures in steps.values())
    assert steps["mailbox"]["tokens_per_step"] > 1.2
    assert [each["continued"] for name, each in results.items() if "head" in name] == [1, 1]
    assert results["kernels, 1 requests of 64 tokens"]["with_a_full_feed_us"] > 0
    assert [each["ms"] > 0 for each in results["pass"].values()] == [True]
    assert results["attention"]["1 rows of 320 tokens, ours"]["error"] < 0.01
    assert results["learning"]["2 rows"]["one_adapter"] > 0
    assert results["learning"]["training"]["slice_ms"] > 0
