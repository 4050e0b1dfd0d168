"""A vLLM worker extension that writes a line to $DRAFTS for each history.

A line has the history, its draft, whether we changed the head's part, and the head's passes.
"""

import copy
import inspect
import json
import os
from unittest import mock

from vllm.config import CompilationConfig, replace
from vllm.config.compilation import CUDAGraphMode
from vllm.model_executor.models.mimo_mtp import MiMoMTP
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, CudaGraphManager
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from starsd_vllm.mailbox.head_kernels import CHOICES

_sample_tokens = GPUModelRunner.sample_tokens


def _counting(head):
    run = getattr(head, "_run_model", None)  # which an engine without its own head lacks
    return mock.patch.object(head, "_run_model", wraps=run, create=True)


def _is_changed(head, draft):
    """For a batch of one request."""
    if not (beside := hasattr(head, "starsd") and head.starsd._head_step):
        return False
    count = beside.head.num_tokens
    own = beside.mixed[0, CHOICES.value] if beside.head.mixes else head.draft_tokens[0]
    return own[:count].tolist() != draft[:count]


def _recording(self, *args, **kwargs):
    with _counting(head := self.speculator) as passes:
        output = _sample_tokens(self, *args, **kwargs)
        states = self.req_states
    with open(os.environ["DRAFTS"], "a") as file:
        for name, slot in states.req_id_to_index.items():
            length = int(states.total_len.gpu[slot])
            if length > states.prompt_len.np[slot] and "warmup" not in name:
                history = states.all_token_ids.gpu[slot, :length].tolist()
                draft = states.draft_tokens[slot].tolist()
                line = history, draft, _is_changed(head, draft), passes.call_count
                print(json.dumps(line), file=file)
                if cache := head.draft_logits:
                    counts = set(cache.values[slot].isfinite().sum(1).tolist())
                    print(f"{type(head).__name__} has {counts} finite logits")
    return output


def _run_any_module(self, input_ids, positions, hidden_states, inputs_embeds=None, spec_step_idx=0):
    """vLLM's MiMo can hold several MTP modules, but asserts that only the first is used."""
    return self.model(input_ids, positions, hidden_states, inputs_embeds, spec_step_idx)


GPUModelRunner.sample_tokens = _recording
MiMoMTP.forward = _run_any_module


class Extension:
    """vLLM imports this module in each worker to find this class."""

    def start_as_on_a_gpu(self):
        """Two parts of a start that an eager engine on a CPU leaves out. Return graphs' sizes."""
        runner = self.model_runner
        runner.profile_run()
        target = copy.copy(runner.vllm_config)
        head = replace(runner.speculator.vllm_config)
        graphs = CompilationConfig(cudagraph_mode=CUDAGraphMode.FULL_AND_PIECEWISE)
        model = copy.copy(target.model_config)
        sizes = []
        model.enforce_eager = False
        for config in (target, head):
            config.compilation_config = graphs
            config.model_config = model
            config._set_cudagraph_sizes()
            sizes.append(graphs.cudagraph_capture_sizes)
        return sizes

    def count_captured(self):
        """The head's passes and our calls in the graphs of a step, as vLLM would capture them."""
        head = self.model_runner.speculator
        one = BatchExecutionDescriptor(CUDAGraphMode.FULL, 1, 1)
        beside = head.starsd._head_step

        def run_once(manager, create_forward_fn, *_):
            warms_up = [False] * ("warmup" in inspect.signature(create_forward_fn).parameters)
            create_forward_fn(one, *warms_up)(CUDAGraphMode.NONE)

        with (
            mock.patch.object(CudaGraphManager, "capture", run_once),
            # As with an attention backend that allows one graph for all of the head's later passes.
            mock.patch.object(head, "supports_decode_metadata_update", True),
            mock.patch.object(head, "_update_draft_decode_metadata"),
            mock.patch.object(beside, "mix", wraps=beside.mix) as mixes,
            _counting(head) as passes,
        ):
            head.capture()
        return [passes.call_count, mixes.call_count]
