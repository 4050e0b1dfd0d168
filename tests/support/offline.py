"""Runs jobs through vLLM's `LLM` class. It is a script, so that it runs under any vLLM.

Each job has a process of its own, but they share one import of vLLM.
"""

import json
import multiprocessing
import os
import sys
from pathlib import Path

from vllm import LLM, SamplingParams


def run(job_file):
    job = json.loads(job_file.read_text())
    with job_file.with_suffix(".log").open("w") as log:
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
    os.environ.update(job.get("env", {}))
    llm = LLM(dtype="float32", enforce_eager=True, disable_log_stats=False, **job["llm"])
    try:
        results = generate(llm, job)
        job_file.with_suffix(".out").write_text(json.dumps(results))
    finally:  # or this process would wait for the engine for ever
        llm.llm_engine.engine_core.shutdown()


def generate(llm, job):
    batches = []
    for batch in job["batches"]:
        params = [SamplingParams(**{"temperature": 0, **each}) for _, each in batch]
        outputs = llm.generate([prompt for prompt, _ in batch], params, use_tqdm=False)
        batches.append([[list(choice.token_ids) for choice in o.outputs] for o in outputs])
    counters = {m.name: m.value for m in llm.get_metrics() if hasattr(m, "value")}
    calls = {name: llm.collective_rpc(name) for name in job.get("calls", ())}
    return {"batches": batches, "counters": counters, **calls}


if __name__ == "__main__":
    exit_codes = []
    for job_file in sys.argv[1:]:
        process = multiprocessing.get_context("fork").Process(target=run, args=[Path(job_file)])
        process.start()
        process.join()
        exit_codes.append(process.exitcode)
    sys.exit(f"The jobs' exit codes are {exit_codes}." if any(exit_codes) else 0)
