"""A real vLLM engine that runs jobs for a benchmark."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.support.common import ENGINE_CPUS
from harness.launch import ROOT, cpu_environment

K = 4
VENVS = {"0.33": ROOT / ".venvs/vllm-0.33", "0.36": ROOT / ".venv"}


def _on_cpus(version, cpus):
    """Its Python, its variables, and its arguments for `LLM`."""
    env = {**cpu_environment(VENVS[version]), "OMP_NUM_THREADS": str(len(cpus))}
    # One process: a second would spin on the same core while it waits.
    env |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_KVCACHE_SPACE": "2"}
    if version == "0.33":
        # As for a custom proposer. The other runner's kernels are interpreted here, and slow.
        env["VLLM_USE_V2_MODEL_RUNNER"] = "0"
    python = ["taskset", "-c", ",".join(map(str, cpus)), VENVS[version] / "bin/python"]
    return python, env, {"dtype": "float32", "enforce_eager": True, "block_size": 32}


@contextlib.contextmanager
def contender(args, speculative, *, gpu=False, version="0.33", cpus=ENGINE_CPUS, env=(), **more):
    """Yield a function that runs a job. Between jobs the engine is stopped, and takes no CPU.

    On a GPU it is this environment's vLLM, with its own defaults.
    """
    python, variables, llm = ([sys.executable], os.environ, {}) if gpu else _on_cpus(version, cpus)
    llm |= {"model": args.target, "max_model_len": 1024, "max_num_seqs": 32, **more}
    llm["enable_prefix_caching"] = False
    if speculative:
        llm["speculative_config"] = {**speculative, "num_speculative_tokens": K}
    env = {**variables, "PYTHONPATH": ROOT, **dict(env)}
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w") as log:
        results = Path(folder, "results")
        command = [*python, "-m", "benchmarks.support.vllm_worker"]
        options = {"stdout": log, "stderr": log, "text": True, "start_new_session": True}
        process = subprocess.Popen(
            [*command, json.dumps(llm), results], stdin=subprocess.PIPE, env=env, **options
        )

        def run(prompts, temperature=0, max_tokens=args.max_tokens):
            results.write_text("")
            os.killpg(process.pid, signal.SIGCONT)
            job = {"prompts": prompts, "temperature": temperature, "max_tokens": max_tokens}
            print(json.dumps(job), file=process.stdin, flush=True)
            while not results.read_text().endswith("\n"):
                if process.poll() is not None:
                    raise RuntimeError(Path(log.name).read_text()[-4000:])
                time.sleep(0.2)
            os.killpg(process.pid, signal.SIGSTOP)
            return json.loads(results.read_text())

        try:
            run([[1, 2, 3]], max_tokens=8)
            run([[1, 2, 3]], temperature=1, max_tokens=4)
            yield run
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
