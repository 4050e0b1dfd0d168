"""The simulated fleet, and the pace that the verdict takes from it."""

import itertools
import random
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from starsd_vllm.client.choice import Rules
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.cost import Cost
from starsd_vllm.evaluate.conversation import Trace
from starsd_vllm.evaluate.simulator.device import (
    RecordedCandidates,
    RecordedModel,
    ReplicaSpec,
    keys_in,
)
from starsd_vllm.evaluate.simulator.engine import SimulatedEngine
from starsd_vllm.evaluate.simulator.fleet import SimulatedFleet, simulate
from starsd_vllm.evaluate.simulator.traffic import Answer, Traffic
from starsd_vllm.evaluate.synthetic import invented_pacer, tokens_per_step
from starsd_vllm.models.interface import Candidates
from starsd_vllm.protocol.guesses import MARK
from starsd_vllm.protocol.tokens import pack
from tests.mailbox.rig import Rig
from tests.support import toy


def test_the_simulated_device_posts_the_kernels_drafts():
    rng = random.Random(0)
    history = [1, 2, 3]
    simulated = SimulatedEngine(toy.VOCABULARY, 4, ClientOptions(), num_slots=1)
    with Rig(num_slots=1, ring_len=64) as rig:
        rig.add(0, history)
        simulated.open(0, history)
        mailboxes = (rig.mailbox, simulated.mailbox)
        seen = set()
        for number in range(1, 16):
            new, guess = (rng.choices(range(1, 4), k=rng.randint(1, 4)) for _ in range(2))
            tokens = MARK + pack(new[: rng.randint(len(new) - 1, len(new))] + guess)
            table = 1, len(history), tokens, rng.randbytes(len(tokens) // 4)
            for each in mailboxes:
                each.write_guesses(np.array([0]), each.generations(), [table], Rules(3, 0.2))
            history = history + new
            rig.step({0: new})
            simulated.propose({0: new}, 4)
            real, ours = (each.read_step(number).first_drafts[:3] for each in mailboxes)
            assert ours == real
            seen.add((*real[1], *real[2]))
    assert len(seen) > 2


@settings(max_examples=40)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=8), st.integers(1, 12))
def test_lanes_start_evenly_over_the_answers_and_know_the_position_of_each_token(lengths, count):
    positions = itertools.count()
    # Each token but an answer's first is its position in the whole log.
    outputs = [[999, *itertools.islice(positions, length)] for length in lengths]
    traffic = Traffic(Answer(pack([7]), pack(output)) for output in outputs)
    for number in range(count):
        requests = list(itertools.islice(traffic.lane(number, count), 10))
        assert requests[0].first_position == number * sum(lengths) // count
        for request in requests:
            assert request.output[1] == request.first_position
            assert (request.prompt + request.output)[1:] in outputs


FAST = Cost(0.002, 0.000004)
FLEET = SimulatedFleet(2, 8, 4, step_s=0.04)


def run_on(pacer, cost, fleet=FLEET, **more):
    replica = ReplicaSpec(cost, pacer.model.window, **{"num_slots": 64, **more})
    return simulate(fleet, pacer.traffic, pacer.model, replica, num_steps=30)


def share_of(pacer, *args, **more):
    return pacer.pace_of(run_on(pacer, *args, **more), 4).share


@pytest.mark.slow
def test_look_ahead_serves_a_fleet_with_hardly_a_wait():
    """The model's best token is right 70% of the time, and its second best at all other times."""
    rng = np.random.default_rng(0)
    answers = []
    parts = []
    for text in rng.integers(1000, size=(32, 68)):
        ids = rng.integers(1000, size=(59, 8))
        ids[np.arange(59), (rng.random(59) > 0.7).astype(int)] = text[9:]
        probs = np.array([[0.7, 0.24, *[0.01] * 6]] * 59, np.float32)
        parts.append((keys_in(text, np.arange(8, 67)), Candidates(ids.astype(np.int32), probs)))
        answers.append(Answer(pack(text[:8].tolist()), pack(text[8:].tolist())))
    model = RecordedModel(RecordedCandidates.of(parts), toy.VOCABULARY, window=512)
    replica = ReplicaSpec(FAST, model.window, num_slots=64)
    run = simulate(FLEET, Traffic(answers), model, replica, num_steps=75)
    assert run.num_tokens.mean() > 2.2
    assert run.totals["waits"] < 0.1 * run.totals["steps"]


@pytest.mark.slow
@pytest.mark.parametrize("context", [0, 3000], ids=["short", "of several windows"])
def test_engines_that_wait_for_every_draft_get_the_models_own_acceptance(context):
    pacer = invented_pacer(0.7, 0.1, context, 256)
    patient = ClientOptions(timeout_ms=60_000, min_confidence=0)
    run = run_on(
        pacer, FAST, SimulatedFleet(2, 16, 4, step_s=0.04, options=patient), looks_ahead=False
    )
    assert run.num_tokens.mean() == pytest.approx(tokens_per_step(0.7, 4), rel=0.05)
    assert pacer.pace_of(run, 4).share == pytest.approx(1, abs=0.02)
    assert run.waits_s.mean() > 4 * FAST.fixed_s


@pytest.mark.slow
def test_a_draft_model_adds_less_the_slower_it_is_and_never_costs_steps():
    pacer = invented_pacer(0.7, 0.1, 0, 512)
    shares = [share_of(pacer, Cost(seconds, seconds / 500)) for seconds in (1e-4, 0.012, 0.2)]
    assert shares == sorted(shares, reverse=True)
    assert shares[0] > 0.9
    assert 0 <= shares[-1] < 0.1


@pytest.mark.slow
def test_long_contexts_and_a_small_cache_each_cost_drafts():
    reading = Cost(0.002, 0.000004, context_s=2e-7)
    short = invented_pacer(0.7, 0.1, 0, 4096)
    long = invented_pacer(0.7, 0.1, 4000, 4096)
    assert share_of(long, reading) < share_of(short, reading) - 0.15
    unshared = invented_pacer(0.7, 4, 0, 4096)
    assert share_of(unshared, FAST, num_slots=4) < share_of(unshared, FAST) - 0.15


@pytest.mark.slow
def test_answers_of_one_token_may_leave_a_run_with_no_step():
    answers = [Answer(pack([7]), pack([1, 2])), *[Answer(pack([7]), pack([1]))] * 200]
    pacer = invented_pacer(0.7, 0.1, 0, 512)._replace(traffic=Traffic(answers))
    assert share_of(pacer, FAST) == 0


@pytest.mark.slow
def test_a_simulation_repeats_itself_and_leaves_no_thread():
    pacer = invented_pacer(0.7, 1, 0, 512)
    num_threads = threading.active_count()
    first, second = (run_on(pacer, Cost(0.008, 0.00004)) for _ in range(2))
    assert first.positions.tolist() == second.positions.tolist()
    assert first.gaps_s.tolist() == second.gaps_s.tolist()
    assert threading.active_count() == num_threads


@pytest.mark.slow
def test_the_recorder_gives_each_position_the_start_and_at_least_half_a_window(models):
    import torch
    from transformers import AutoModelForCausalLM

    from starsd_vllm.evaluate.simulator.recorder import Recorder
    from starsd_vllm.hub import HubOptions

    recorder = Recorder(str(models / "draft"), HubOptions(), torch.float32)
    text = random.Random(0).choices(range(3, 300), k=400)
    turns = [Trace(text[:10], text[10:30]), Trace(text[:50], text[50:120])]
    candidates = recorder.record([*turns, Trace(text[:300], text[300:])], max_len=128)
    model = AutoModelForCausalLM.from_pretrained(models / "draft", dtype=torch.float32)
    seen = {10: text[:11], 90: text[:91], 300: text[:16] + text[248:301]}
    for position, window in seen.items():
        expected = model(torch.tensor([window])).logits[0, -1].topk(3).indices
        found = candidates.look_up(keys_in(text, np.array([position])))
        assert found.ids[0, :3].tolist() == expected.tolist()
    assert len(candidates.keys) == 20 + 70 + 100
