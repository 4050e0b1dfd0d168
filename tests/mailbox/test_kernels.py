"""The device's drafts, against those of the host's code."""

import math
import os
import random
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from harness.launch import ROOT
from starsd_vllm.client.choice import Rules, choose
from starsd_vllm.client.pacing import WaitRule
from starsd_vllm.client.retention import Lease
from starsd_vllm.client.session import ORIGINS, Access, Ending, Session, Spelling
from starsd_vllm.drafting import device as drafting_device
from starsd_vllm.drafting import index
from starsd_vllm.drafting.host import AnswerIndex, Drafter
from starsd_vllm.drafting.mixer import for_budget
from starsd_vllm.mailbox import device
from starsd_vllm.mailbox.device import Device
from starsd_vllm.protocol import guesses
from starsd_vllm.protocol.chunks import Chunk
from starsd_vllm.protocol.scopes import Owner
from starsd_vllm.protocol.tokens import NO_TOKEN, pack, unpack
from tests.drafting.test_host import ENUMERATION
from tests.mailbox.rig import Rig
from tests.support.interpreter import shuffled_blocks
from tests.support.toy import VOCAB_SIZE
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

RULES = Rules(32, 0.3)
OWNERS = [Owner(), Owner(), Owner(b"lora"), Owner(b"", b"customer"), Owner(b"", b"customer", b"s")]
TEXT = list(range(100, 140))


def give(rig, req_id, table, rules=RULES):
    slots = np.array([rig.slots.req_id_to_index[req_id]])
    rig.mailbox.write_guesses(slots, rig.mailbox.generations()[slots], [table], rules)


def feed(rig, tokens, age_s=0):
    rig.feed.add([Chunk(1, 0, 0, pack(tokens), time.monotonic() - age_s, Owner())])


def after(rig, token):
    rig.add("question", [1])
    draft = rig.step({"question": [token]})["question"]
    rig.finish("question")
    return draft


@pytest.mark.parametrize(
    ("seed", "max_k", "options"),
    [
        (0, 4, {"scope": "a"}),
        (1, 3, {}),
        (2, 2, {"scope": "a", "memory_tokens": 50}),
        (3, 8, {"scope": "a", "ngram": False}),
        (4, 3, {"scope": "a", "has_courier": False}),
        (5, 3, {"scope": "a", "has_courier": False, "memory_tokens": 9}),
    ],
)
def test_in_any_order_of_blocks_all_equals_the_hosts(seed, max_k, options, monkeypatch):
    """The rings are small, so that they wrap, and their buckets collide."""
    monkeypatch.setattr(drafting_device, "BLOCK", 16)
    monkeypatch.setattr(drafting_device, "MIN_HISTORY_TOKENS", 64)
    monkeypatch.setattr(drafting_device, "MAX_HISTORY_TOKENS", 64)
    rng = random.Random(seed)
    sessions = {}
    sources = set()
    phrases = [rng.choices(range(9), k=rng.randint(1, 20)) for _ in range(5)]

    def text(count):
        return [token for _ in range(count) for token in rng.choice(phrases)][-count:]

    with Rig(k=max_k, **options) as rig, shuffled_blocks(rng):
        ours = rig.device.drafter
        host = Drafter(VOCAB_SIZE, (64, 64))
        answers = AnswerIndex(ours.capacity, ours.labels) if ours.capacity else None
        for step in range(24):
            while len(sessions) < 3:
                access = rng.choice([Access.ALL] * 4 + [Access.ALL & ~Access.WRITES, Access.NONE])
                prompt = text(rng.randint(1, 100))
                owner = rng.choice(OWNERS)
                tag = rng.random()
                ending = Ending(len(prompt) + rng.randint(2, 40), frozenset(rng.choice([[], [8]])))
                rig.add(tag, prompt, access, owner=owner, ending=ending)
                request = rig.requests[tag]._replace(began_at=ours.labels.now)
                session = sessions[tag] = Session(bytearray(pack(prompt)), request)
                read = answers if access else None
                session.slot = host.open(pack(prompt), rig.options.ngram, read, owner)
            new = {tag: text(rng.randint(1, max_k + 1)) for tag in sessions}
            for tag, session in sessions.items():
                if session.remote and not ours.remembers and (rng.random() < 0.5 or not step):
                    rows = [
                        new[tag][: rng.randint(0, 9)] + text(rng.randint(1, max_k))
                        for _ in range(3)
                    ]
                    rows.sort(key=len, reverse=True)  # no service's guess hides a longer one
                    table = guesses.join((pack(row), rng.randbytes(len(row))) for row in rows)
                    session.table = (0, session.num_tokens, *table)
                    give(rig, tag, session.table)
                session.history += pack(new[tag])
                session.end.read(session.history, Spelling())
                host.append([session.slot], [pack(new[tag])])
            k = rng.choice([max_k, max_k, rng.randint(1, max_k)])
            drafts = rig.step(new, k)
            first_drafts = rig.mailbox.read_step(rig.mailbox.launched).first_drafts
            choose(sessions.values(), k, RULES, host)
            for row, (tag, session) in enumerate(sessions.items()):
                padding = [0] * (max_k - len(session.confidences))
                assert drafts[tag] == unpack(session.draft) + padding
                [told] = for_budget(np.array([[*session.confidences, *padding]]) / 255)
                assert rig.drafts.confidences[row].tolist() == pytest.approx(told, rel=1e-5)
                assert first_drafts.drafts[row] == session.draft * session.remote
                assert first_drafts.complete[row] == session.complete
                assert ORIGINS[first_drafts.origins[row]] == session.origin
                sources.add(bool(session.draft) and session.origin)
            writers = [each for each in sessions.values() if Access.WRITES in each.admission.access]
            chunks = [chunk for session in writers for chunk in session.take_chunks()]
            if answers and not ours.remembers:  # with another engine's, which takes several blocks
                chunks += [Chunk(1, 0, 3, pack(text(60)), ours.labels.now, rng.choice(OWNERS))]
                rig.feed.add(chunks)
            if answers:
                answers.add(chunks)
            for tag in new:
                if rng.random() < 0.2:
                    host.close(sessions.pop(tag).slot)
                    rig.finish(tag)
    assert len(sources - {False}) >= rig.options.ngram + (not ours.remembers) + (seed in (0, 3, 4))


def test_an_erasure_an_age_and_a_lapse_each_reach_the_devices_answers(monkeypatch):
    monkeypatch.setattr(device, "LEASE_INTERVAL_S", 0)
    with Rig(scope="a") as rig:

        def found():
            held = set((rig.device.drafter.words[:1024] & NO_TOKEN).tolist())
            return [(any(after(rig, first)), first in held) for first in (100, 200, 300)]

        for first, age_s in ((100, 500), (200, 100), (300, 0)):
            feed(rig, range(first, first + 9), age_s)
        after(rig, 1)
        assert found() == [(True, True)] * 3
        for lease, num_left in ((Lease(math.inf, max_age_s=200), 2), (Lease(), 1)):
            rig.mailbox.post_lease(lease)
            after(rig, 1)
            assert found() == [(False, False)] * (3 - num_left) + [(True, True)] * num_left
        rig.feed.clear(1024)
        assert eventually(lambda: not rig.device.drafter.words[:3072].any())  # though it is idle
        feed(rig, range(100, 109), age_s=500)
        after(rig, 1)
        assert found() == [(True, True), (False, False), (False, False)]


def test_a_step_takes_only_so_much_of_the_feed_and_makes_room_for_more(monkeypatch):
    monkeypatch.setattr(device, "STEP_TOKENS", 500)
    with Rig(scope="a", memory_tokens=4096) as rig:
        for _ in range(2):  # the second time, the feed wraps
            feed(rig, [7] * 1000)
            feed(rig, TEXT)
            rooms_left = [(after(rig, 100), rig.feed.free_space)[1] for _ in range(3)]
            assert rooms_left == [2048 - 540, 2048 - 40, 2048]
            assert after(rig, 100) == TEXT[1:5]


@pytest.mark.parametrize("has_courier", [True, False])
def test_places_start_again_before_they_would_overflow(has_courier, monkeypatch):
    monkeypatch.setattr(index, "MAX_POSITIONS", 150)
    with Rig(scope="a", ngram=False, memory_tokens=32, has_courier=has_courier) as rig:
        for first in range(100, 400, 24):
            text = list(range(first, first + 24))
            feed(rig, text)
            rig.add("a", [1])
            for start in range(0, 24, 8) if not has_courier else ():
                rig.step({"a": text[start : start + 8]}, k=0)
            rig.finish("a")
            assert after(rig, first + 18) == text[19:23]
        assert rig.device.drafter._cursors.max() < 200


def test_an_enumeration_goes_on_from_its_long_match():
    with Rig(max_len=512) as rig:
        for tag, first in (("long", ENUMERATION[-32]), ("short", 0)):
            rig.add(tag, [*ENUMERATION[:-32], first, *ENUMERATION[-31:-2]])
        drafts = rig.step(dict.fromkeys(rig.requests, ENUMERATION[-2:-1]))
        assert (drafts["long"][1], drafts["short"][1]) == (7, 9)


def test_a_long_history_moves_to_shared_room_unless_it_may_be_seeded(monkeypatch):
    monkeypatch.setattr(drafting_device, "MIN_HISTORY_TOKENS", 64)
    monkeypatch.setattr(drafting_device, "RESERVED_TOKENS", 4 * 64)
    monkeypatch.setattr(device, "GROWTH_STEPS", 2)
    with Rig(max_len=512) as rig:
        rig.add("long", list(range(300)))
        rig.add("seeded", list(range(300)), Access.NONE, temperature=1.0)
        rig.add("growing", [999])
        rig.step({"growing": list(range(300))})
        drafts = rig.step({tag: [100] for tag in rig.requests})
        assert list(drafts.values()) == [[101, 102, 103, 104], [0] * 4, [101, 102, 103, 104]]
        assert rig.step({"seeded": [290]})["seeded"] == [291, 292, 293, 294]


def test_steps_that_read_a_prompt_or_want_no_draft_give_valid_ids_and_miss_no_token():
    with Rig() as rig:
        rig.add("a", [5, 6, 7, 5])
        assert rig.step({"a": []}) == rig.step({"a": [8, 9]}, k=0) == {"a": [0] * 4}
        assert rig.step({"a": [8]}) == {"a": [9, 8, 9, 8]}


def test_ids_outside_the_vocabulary_end_a_match_and_a_guess():
    with Rig() as rig:
        rig.add("image", [5, 6, VOCAB_SIZE, 7])
        rig.add("liar", [1])
        give(rig, "liar", (0, 2, *guesses.join([(pack([3, 4, 2**32 - 1, 5]), b"\xff" * 4)])))
        assert rig.step({"image": [5], "liar": [2]}) == {
            "image": [6, 0, 0, 0],
            "liar": [3, 4, 0, 0],
        }


@pytest.mark.parametrize(
    ("steps_ahead", "min_missing", "waits"), [(1, 2, True), (1, 3, False), (0, 1, False)]
)
def test_the_device_waits_only_on_terms_that_are_met_and_current(steps_ahead, min_missing, waits):
    with Rig() as rig:
        for tag, access in enumerate([Access.ALL, Access.ALL, Access.NONE]):
            rig.add(tag, [1], access)
        rig.mailbox.post_wait_rule(steps_ahead, WaitRule(min_missing, 0.002))
        rig.step({tag: [2] for tag in range(3)})  # and returns, though nobody releases it
        assert rig.mailbox.read_step(1).limit_s == 0.002 * waits
        assert (rig.mailbox.read_final_drafts(1, [0, 1]) is not None) == waits


@pytest.mark.parametrize("arch", [80, 90, 100])
def test_the_kernels_compile_once_for_any_step(arch):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.absent_gpu", str(arch)]
    loaded = subprocess.check_output(command, env=env, cwd=ROOT, text=True).split()
    # Later set-ups share some of the earlier ones' kernels.
    step = "enter exchange"
    alone = "enter remember"
    mixing = "enter exchange learn sum mix finish apply"
    swapping = "finish apply rows"
    expected = f"{step} {alone} {step} {mixing} {swapping} edit"
    assert loaded == [f"{name}_kernel" for name in expected.split()]


def test_the_idle_pollers_thread_touches_no_gpu_but_its_ranks_own(monkeypatch):
    """A thread starts on GPU 0, and any call that leaves it there may make a context on that."""
    calls = []
    for name in ("set_device", "set_stream", "current_stream", "current_device", "stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *args, name=name: calls.append((name, *args)))
    stream = SimpleNamespace(device=torch.device("cuda:3"))
    monkeypatch.setattr(Device, "_current_stream", lambda device: stream)
    with Rig(scope="a") as rig:
        rig.device._tend()  # before any request, as in an idle engine
    assert calls[:2] == [("set_device", stream.device), ("set_stream", stream)]
    assert {name for name, *_ in calls} == {"set_device", "set_stream"}
