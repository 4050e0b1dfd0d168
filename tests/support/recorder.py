"""A vLLM worker extension that writes each history, and the draft for it, to $DRAFTS."""

import json
import os

from vllm.v1.worker.gpu.model_runner import GPUModelRunner

_sample_tokens = GPUModelRunner.sample_tokens


def _recording(self, *args, **kwargs):
    output, states = _sample_tokens(self, *args, **kwargs), self.req_states
    with open(os.environ["DRAFTS"], "a") as file:
        for name, slot in states.req_id_to_index.items():
            length = int(states.total_len.gpu[slot])
            if length > states.prompt_len.np[slot] and "warmup" not in name:
                history = states.all_token_ids.gpu[slot, :length].tolist()
                print(json.dumps([history, states.draft_tokens[slot].tolist()]), file=file)
    return output


GPUModelRunner.sample_tokens = _recording


class Extension:
    """vLLM imports this module in each worker to find this class."""
