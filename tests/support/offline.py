"""Runs a job through vLLM's `LLM` class. It is a script, so that it runs under any vLLM."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams


def main(job_file):
    job = json.loads(job_file.read_text())
    llm = LLM(dtype="float32", enforce_eager=True, disable_log_stats=False, **job["llm"])
    batches = []
    for batch in job["batches"]:
        params = [SamplingParams(**{"temperature": 0, **each}) for _, each in batch]
        outputs = llm.generate([prompt for prompt, _ in batch], params, use_tqdm=False)
        batches.append([[list(choice.token_ids) for choice in o.outputs] for o in outputs])
    counters = {m.name: m.value for m in llm.get_metrics() if hasattr(m, "value")}
    job_file.with_suffix(".out").write_text(json.dumps({"batches": batches, "counters": counters}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
