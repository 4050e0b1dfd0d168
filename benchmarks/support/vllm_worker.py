"""One contender of real_vllm.py. It runs in the environment of the vLLM under test.

It reads a job from each line of its input, and appends each result to a file.
"""

import json
import sys
import time
from pathlib import Path


class ReplayProposer:
    """Proposes drafts that were recorded earlier, and so cost nothing."""

    def __init__(self, vllm_config):
        self._drafts = json.loads(Path(vllm_config.additional_config["drafts"]).read_text())

    def load_model(self, model):
        pass

    def propose(self, sampled, lengths, tokens, slot_mappings=None):
        keys = (str(tokens[row, : lengths[row]].tolist()) for row in range(len(sampled)))
        return [self._drafts.get(key, []) for key in keys]


def main(llm_arguments, results):
    from vllm import LLM, SamplingParams

    llm = LLM(**json.loads(llm_arguments))
    for job in map(json.loads, sys.stdin):
        params = SamplingParams(temperature=job["temperature"], max_tokens=job["max_tokens"])
        prompts = [{"prompt_token_ids": prompt} for prompt in job["prompts"]]
        started = time.perf_counter()
        outputs = llm.generate(prompts, params, use_tqdm=False)
        result = {
            "seconds": time.perf_counter() - started,
            "outputs": [list(output.outputs[0].token_ids) for output in outputs],
        }
        with open(results, "a") as file:
            print(json.dumps(result), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
