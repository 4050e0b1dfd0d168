"""A vLLM worker extension that records how much of each draft goes into the target's pass."""

from vllm.v1.worker.gpu.model_runner import GPUModelRunner

_prepare_inputs = GPUModelRunner.prepare_inputs
_steps = []


def _recording(self, *args, **kwargs):
    batch = _prepare_inputs(self, *args, **kwargs)
    if batch.num_draft_tokens_per_req is not None:
        prompt_lens = self.req_states.prompt_len.np[batch.idx_mapping_np].tolist()
        lengths = (batch.cu_num_logits.diff() - 1).tolist()
        rows = zip(prompt_lens, lengths, batch.num_draft_tokens_per_req, strict=True)
        _steps.append([[prompt_len, length] for prompt_len, length, offered in rows if offered])
    return batch


GPUModelRunner.prepare_inputs = _recording


class Extension:
    def verified_lengths(self):
        """Return, for each step, [prompt length, verified tokens] of each request with a draft."""
        return _steps
