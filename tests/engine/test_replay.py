"""vLLM 0.36 with a real service: the steps that we predict for it, and adaptive verification.

Under trace replay, an engine gives a recorded answer, and accepts the drafts that equal it.
"""

import random
import statistics
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from starsd_vllm.client.options import ClientOptions
from starsd_vllm.cost import Cost
from starsd_vllm.evaluate.conversation import Trace
from starsd_vllm.evaluate.simulator.device import RecordedModel, ReplicaSpec
from starsd_vllm.evaluate.simulator.fleet import SimulatedFleet, simulate
from starsd_vllm.evaluate.simulator.recorder import Recorder
from starsd_vllm.evaluate.simulator.traffic import Answer, Traffic
from starsd_vllm.hub import HubOptions
from starsd_vllm.protocol.tokens import pack
from tests.engine.conftest import run_offline
from tests.engine.tiny import MAX_LEN, K, greedy, prompt, start_service

pytestmark = pytest.mark.vllm
# A step takes 10 ms, and 0.5 ms for each token. Only a likely token is then worth verifying.
STEP_MS = "1=10.5,64=42"
# The recorder names a request by its prompt's length, so no two of these are equal.
DECODED_LENS = (5, 18, 33, 70)
REPEATING_LEN = 41
RANDOM_LEN = 42
ANSWER_LEN = 30
# How far the service has looked ahead depends on the machine, so the engine waits for every draft.
PATIENT = {"timeout_ms": 60_000, "min_confidence": 0}


def predicted_steps(traces, draft_model, k):
    """Return the simulator's steps for all requests together, not counting their prefills."""
    recorder = Recorder(str(draft_model), HubOptions(), torch.float32)
    model = RecordedModel(recorder.record_whole(traces), recorder.vocabulary, recorder.max_len)
    traffic = Traffic(Answer(pack(prompt), pack(output)) for prompt, output in traces)
    fleet = SimulatedFleet(1, 1, k, step_s=0.02, options=ClientOptions(**PATIENT))
    replica = ReplicaSpec(Cost(0.002, 0.00001), model.window, num_slots=64)
    run = simulate(fleet, traffic, model, replica, num_steps=2 * traffic.num_positions)
    # The simulated engine repeats the answers in a cycle, so count the steps of one round.
    first, second, *_ = np.flatnonzero(run.positions == 0)
    return second - first


def recorded_traces(target):
    """Return answers whose start the draft model predicts well, and whose end repeats a part."""
    prompts = [prompt(length) for length in range(8, 104, 12)]
    traces = []
    for text, answer in zip(prompts, greedy(target, prompts, 24), strict=True):
        traces.append(Trace(text, answer + answer[4 : 4 + len(text) // 6]))
    return traces


def replayed(trace):
    """Return a request that makes the engine give this trace's answer."""
    params = {"trace_decode_token_ids": trace.output, "max_tokens": len(trace.output)}
    return [{"prompt_token_ids": trace.prompt}, params]


def decoded(text):
    """Return a request that the target answers by itself."""
    return [{"prompt_token_ids": text}, {"max_tokens": ANSWER_LEN, "ignore_eos": True}]


def job(target, endpoint, overlap, batches, **speculative):
    options = {"overlap": overlap, "required": True, **PATIENT}
    llm = {
        "model": str(target),
        "max_model_len": MAX_LEN,
        "max_num_seqs": 6,
        "max_num_batched_tokens": 64,
        "block_size": 32,
        "num_gpu_blocks_override": 48,
        "enable_trace_replay": True,
        "async_scheduling": overlap,
        "worker_extension_cls": "tests.engine.verified_lengths.Extension",
        "speculative_config": {
            "method": "starsd",
            "model": endpoint,
            "num_speculative_tokens": K,
            "speculator_options": options,
            **speculative,
        },
    }
    env = {
        "STARSD_CPU_OPS_ASYNC": str(int(overlap)),
        "STARSD_CPU_OPS_STEP_MS": STEP_MS,
        # All requests then arrive before the first step, and every run has the same batches.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }
    return {"llm": llm, "env": env, "batches": batches, "calls": ["verified_lengths"]}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(True, id="mailbox"),
        pytest.param(False, id="blocking", marks=pytest.mark.matrix),
    ],
)
def runs(request, models, tmp_path_factory):
    """Run an engine that verifies whole drafts, and then one with adaptive verification."""
    folder = tmp_path_factory.mktemp("replay")
    target = models / "target"
    traces = recorded_traces(target)
    cycle = prompt(7) * 20
    repeating = Trace(cycle[:REPEATING_LEN], cycle[REPEATING_LEN:][: 2 * ANSWER_LEN])
    unforeseeable = Trace(prompt(RANDOM_LEN), random.Random(0).sample(range(3, 300), 12))
    adaptive_batches = [
        [decoded(prompt(length)) for length in DECODED_LENS],
        [replayed(unforeseeable), replayed(repeating)],
    ]
    with start_service(models, "draft", folder) as service:
        endpoint = service.wait_healthy().endpoint
        results = run_offline(
            "0.36",
            folder,
            fixed=job(target, endpoint, request.param, [list(map(replayed, traces))]),
            adaptive=job(
                target, endpoint, request.param, adaptive_batches, enable_adaptive_verification=True
            ),
        )
        return SimpleNamespace(traces=traces, fixed=results("fixed"), adaptive=results("adaptive"))


def lengths_of(run, prompt_len):
    """Return how many draft tokens each step verified for the request with this prompt length."""
    [steps] = run["verified_lengths"]
    return [length for step in steps for name, length in step if name == prompt_len]


def test_an_engine_takes_the_predicted_steps(runs, models):
    assert runs.fixed["batches"] == [[[trace.output] for trace in runs.traces]]
    num_tokens = sum(len(trace.output) - 1 for trace in runs.traces)
    num_steps = num_tokens - runs.fixed["counters"]["vllm:spec_decode_num_accepted_tokens"]
    # With drafts that were all right or all wrong, a bad prediction could agree too.
    assert 1.5 < num_tokens / num_steps < K - 1
    predicted = predicted_steps(runs.traces, models / "draft", K)
    assert num_steps == pytest.approx(predicted, rel=0.02)


def test_under_adaptive_verification_the_output_is_plain_decodings(runs, models):
    expected = greedy(models / "target", [prompt(length) for length in DECODED_LENS], ANSWER_LEN)
    assert runs.adaptive["batches"][0] == [[answer] for answer in expected]
    # Those answers came from drafts of many lengths, and in fewer steps than plain decoding's.
    lengths = [length for name in DECODED_LENS for length in lengths_of(runs.adaptive, name)]
    assert len(set(lengths)) >= 4
    assert len(lengths) < 0.8 * len(DECODED_LENS) * ANSWER_LEN


def test_under_adaptive_verification_the_better_draft_gets_more_of_a_step(runs):
    [steps] = runs.adaptive["verified_lengths"]
    together = [step for step in map(dict, steps) if step.keys() == {REPEATING_LEN, RANDOM_LEN}]
    assert len(together) >= 8
    assert statistics.mean(step[REPEATING_LEN] for step in together) > K - 1
    assert statistics.mean(step[RANDOM_LEN] for step in together) < K / 2
