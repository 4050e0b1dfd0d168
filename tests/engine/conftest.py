"""Helpers for real vLLM engines. Each takes most of a minute to start, so tests share them."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness.launch import DRAFT_MODEL, FRUGAL_CPU_ENV, ROOT, Service, cpu_environment

# The real draft model's window. It is short, so that a test's prompt can outgrow it.
WINDOW = 128


def venv_of(version):
    """Return the virtual environment that `make` builds for this vLLM, or skip the test."""
    if version == "0.36":
        if importlib.util.find_spec("vllm") is None:
            pytest.skip("vLLM is not installed: run `make test`")
        return Path(sys.prefix)
    venv = ROOT / f".venvs/vllm-{version}"
    if not (venv / (".patched" if version == "0.21" else ".ready")).exists():
        pytest.skip(f"vLLM {version} is not installed: run `make test-matrix`")
    return venv


def run_offline(version, folder, **jobs):
    """Start tests/support/offline.py. Return a function that waits for a job's results by name."""
    for name, job in jobs.items():
        (folder / f"{name}.json").write_text(json.dumps(job))
    script = [venv_of(version) / "bin/python", ROOT / "tests/support/offline.py"]
    process = subprocess.Popen(
        [*script, *(folder / f"{name}.json" for name in jobs)],
        env={**cpu_environment(venv_of(version)), **FRUGAL_CPU_ENV, "PYTHONPATH": str(ROOT)},
        start_new_session=True,
    )

    def results(name):
        try:
            process.wait(1400)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # This ends vLLM's workers too.
        log = (folder / f"{name}.log").read_text()
        out = folder / f"{name}.out"
        assert (out.exists(), process.returncode) == (True, 0), log[-6000:]
        return {**json.loads(out.read_text()), "log": log}

    return results


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """A service with the real draft model."""
    log = tmp_path_factory.mktemp("service") / "service.log"
    flags = ["--device", "cpu", "--threads", "1", "--kv-cache-memory-bytes", "256M"]
    flags += ["--max-model-len", str(WINDOW)]
    with Service(DRAFT_MODEL, *flags, log=log) as service:
        yield service.wait_healthy()
