"""vLLM's real scheduling loop and our real speculator, on a simulated GPU's clock.

The device needs 30 ms for the prompt and 10 ms for each later step, and the host 2 ms to launch
one. A host that reads a tensor first waits for the device. As a program, this takes a service's
endpoint, and prints the times.
"""

import collections
import contextlib
import json
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from triton.runtime.interpreter import InterpretedFunction
from vllm.v1.engine.core import EngineCore

from harness.launch import free_port
from starsd_vllm.engine import speculator
from starsd_vllm.engine.startup import Setup
from tests.support import toy
from tests.support.slots import Slots, new_request

PREFILL_MS = 30
STEP_MS = 10
HOST_MS = 2
K = 4
READS = {"tolist", "item", "cpu", "numpy", "__array__", "__bool__", "__int__", "__index__"}


class TorchCalls(TorchFunctionMode):
    """Records the host's use of torch. What Triton's interpreter does is the device's."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        is_view = function.__name__ == "__getitem__" and result._base is not None
        self.names.append("view" if is_view else function.__name__)
        return result

    @contextlib.contextmanager
    def recording(self):
        def run(kernel, *args, real=InterpretedFunction.run, **kwargs):
            self.names.append(kernel.fn.__name__)
            with torch._C.DisableTorchFunction():
                return real(kernel, *args, **kwargs)

        with mock.patch.object(InterpretedFunction, "run", run), self:
            yield self.names


def make_speculator(slots, endpoint=None, **options):
    """Without an endpoint, its service is dead."""
    endpoint = endpoint or f"127.0.0.1:{free_port()}"
    num_slots = len(slots.max_seq_len)
    config = mock.Mock(additional_config={}, kv_transfer_config=None)
    config.speculative_config = SimpleNamespace(
        method=None, model=endpoint, num_speculative_tokens=K, enable_adaptive_verification=True
    )
    config.parallel_config.pipeline_parallel_size = 1
    config.parallel_config.prefill_context_parallel_size = 1
    config.scheduler_config.max_num_seqs = num_slots
    setup = Setup(endpoint, options, toy.VOCABULARY, toy.VOCAB_SIZE)
    one_rank = SimpleNamespace(
        rank_in_group=0, device_communicator=None, broadcast=lambda tensor, src: tensor
    )
    with (
        mock.patch.object(speculator, "read_setup", return_value=setup),
        mock.patch.object(speculator, "costs_of", return_value=()),
        mock.patch.object(speculator, "get_tp_group", return_value=one_rank),
    ):
        return speculator.Speculator(config, slots.device, slots)


def calls_in_propose(drafter, slots, new_tokens, **keywords):
    batch, num_sampled = slots.commit(new_tokens)
    with TorchCalls().recording() as names:
        drafter.propose(batch, None, None, None, None, num_sampled, **keywords)
    return names


def timeline(drafter, slots, num_steps=12):
    """When the first token is handed out, and the time between the later ones."""
    clock = SimpleNamespace(host=0, device=0)
    handed_out = []
    if drafter:
        drafter.add_request(slots.add("a", [1, 2, 3]), new_request([1, 2, 3]))

    def execute_model(scheduler_output, non_block):
        clock.host += HOST_MS
        clock.device = max(clock.device, clock.host) + (STEP_MS if clock.device else PREFILL_MS)

    def sample_tokens(grammar_output, non_block):
        if drafter and READS & set(calls_in_propose(drafter, slots, {"a": [4]})):
            clock.host = clock.device
        return clock.device  # in place of a future: when it is done

    def wait_for_output(done_at):
        clock.host = max(clock.host, done_at)
        return "output"

    core = mock.MagicMock(
        batch_queue=collections.deque(),
        batch_queue_size=2,
        deferred_step=None,
        is_mm_encoder_only=False,
        is_pooling_model=False,
        model_executor=SimpleNamespace(execute_model=execute_model, sample_tokens=sample_tokens),
        _wait_for_new_request=lambda queue: False,
        _wait_for_output=wait_for_output,
        log_error_detail=lambda output: contextlib.nullcontext(),
    )
    core.scheduler.schedule.return_value = SimpleNamespace(
        total_num_scheduled_tokens=1,
        pending_structured_output_tokens=False,
        has_structured_output_spec_decode=False,
    )
    while len(handed_out) < num_steps:
        if EngineCore.step_with_batch_queue(core)[0] is not None:
            handed_out.append(clock.host)
    step_ms = (handed_out[-1] - handed_out[0]) / (num_steps - 1)
    return {"first_token_ms": handed_out[0], "step_ms": step_ms}


def kinds_of_step(drafter, slots):
    """The host's calls in each kind of step. One request, "a", is running."""

    def admit(req_id, tokens, prompt_len=None):
        drafter.add_request(slots.add(req_id, tokens, prompt_len), new_request(tokens))

    calls = {"k=0": calls_in_propose(drafter, slots, {"a": [5]}, num_speculative_tokens=0)}
    batch, num_sampled = slots.commit({"a": []})
    with TorchCalls().recording() as calls["dummy run"]:
        drafter.propose(input_batch=batch, num_sampled=num_sampled, dummy_run=True)
    preempted = slots.remove("a")
    admit("_warmup_0_", [9] * 40)
    calls["warm-up, in a reused slot"] = calls_in_propose(drafter, slots, {"_warmup_0_": [5]})
    admit("a", preempted, 3)
    calls["a prompt, after preemption"] = calls_in_propose(drafter, slots, {"a": []})
    for tag in "bcd":
        admit(tag, [1, 2])
    calls["four requests"] = calls_in_propose(drafter, slots, {tag: [5] for tag in "abcd"})
    return calls


if __name__ == "__main__":
    results = {"none": timeline(None, None)}
    for name, overlap in (("mailbox", True), ("blocking", False)):
        drafter = make_speculator(slots := Slots(8, 128), sys.argv[1], overlap=overlap, scope="a")
        results[name] = timeline(drafter, slots)
        results[f"{name} calls"] = kinds_of_step(drafter, slots)
        drafter.shutdown()
    print(json.dumps(results))
