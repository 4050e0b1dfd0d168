import random

import numpy as np
import pytest
from benchmarks.support.simulated_device import SimulatedEngine
from benchmarks.support.simulated_fleet import Fleet, with_suffix, with_us

from benchmarks.support import recorded_device
from starsd_vllm.client.choice import Rules
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.evaluate.conversation import Trace
from starsd_vllm.protocol.guesses import MARK
from starsd_vllm.protocol.tokens import pack
from tests.mailbox.rig import Rig
from tests.support import toy


def test_the_simulated_device_posts_the_kernels_drafts():
    rng, history = random.Random(0), [1, 2, 3]
    simulated = SimulatedEngine(toy.VOCABULARY, 4, ClientOptions(), num_slots=1)
    with Rig(num_slots=1, ring_len=64) as rig:
        rig.add(0, history)
        simulated.open(0, history)
        mailboxes, seen = (rig.mailbox, simulated.mailbox), set()
        for number in range(1, 16):
            new, guess = (rng.choices(range(1, 4), k=rng.randint(1, 4)) for _ in range(2))
            tokens = MARK + pack(new[: rng.randint(len(new) - 1, len(new))] + guess)
            table = 1, len(history), tokens, rng.randbytes(len(tokens) // 4)
            for each in mailboxes:
                each.write_guesses(np.array([0]), each.generations(), [table], Rules(3, 0.2))
            history = history + new
            rig.step({0: new})
            simulated.propose({0: new}, 4)
            real, ours = (each.read_step(number).picks[:3] for each in mailboxes)
            assert ours == real
            seen.add((*real[1], *real[2]))
    assert len(seen) > 2


@pytest.mark.slow
def test_look_ahead_serves_a_simulated_fleet_with_hardly_a_wait(tmp_path):
    rng = np.random.default_rng(0)
    traces = [Trace(*(rng.integers(1000, size=n).tolist() for n in (8, 60))) for _ in range(8)]
    ids = rng.integers(1000, size=(8 * 60, 8))
    is_right = rng.random(len(ids)) < 0.7
    following = np.concatenate([np.roll(trace.output, -1) for trace in traces])
    ids[np.arange(len(ids)), 1 - is_right] = following
    log_probs = np.log([[0.7, 0.24, *[0.01] * 6]] * len(ids))
    np.savez(path := tmp_path / "drafts.npz", ids=ids, log_probs=log_probs, lengths=[(8, 60)] * 8)
    fleet = Fleet(2, 8, 20 * recorded_device.FIXED_S, 0.00006)
    suffix, _ = with_suffix(fleet, traces, 4, 3)
    ours = with_us(fleet, traces, path, 4, 3)
    assert suffix["tokens_per_step"] < 1.1 < 2.2 < ours["tokens_per_step"]
    assert ours["steps_that_wait"] < 0.1
