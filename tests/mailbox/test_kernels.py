"""The device's drafts, against those of the host's code."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest

from harness.launch import ROOT
from starsd_vllm.client import floor
from starsd_vllm.client.access import Access
from starsd_vllm.client.answers import Answers
from starsd_vllm.client.choice import Rules, choose
from starsd_vllm.client.session import History
from starsd_vllm.client.matching import guess_wins
from starsd_vllm.client.pacing import Terms
from starsd_vllm.client.session import Session
from starsd_vllm.mailbox import device
from starsd_vllm.protocol import guesses
from starsd_vllm.protocol.tokens import pack, unpack
from tests.mailbox.rig import CAPACITY, Rig
from tests.support.toy import VOCAB_SIZE

pytestmark = pytest.mark.slow


RULES = Rules(32, 0.3)


def give(rig, req_id, table, rules=RULES):
    slots = np.array([rig.slots.req_id_to_index[req_id]])
    rig.mailbox.write_guesses(slots, rig.mailbox.generations()[slots], [table], rules)


def guess_of(session, k, rules=RULES):
    choose([session], k, rules, floor=None)
    return session.draft, session.confidences


def on_host(host_floor, session, k, rules):
    """The draft, its confidences, and whether it is complete."""
    (tokens, confidences), match = guess_of(session, k, rules), host_floor.match(session, k)
    complete = session.complete or match.length >= rules.enough_match
    if not guess_wins(tokens, confidences, match, rules.mixes):
        tokens, confidences = match.following, match.confidences
    return unpack(tokens), list(confidences), complete


@pytest.mark.parametrize(
    ("seed", "max_k", "options", "mixes"),
    [
        (0, 4, {"scope": "a"}, True),
        (1, 3, {}, True),
        (2, 1, {"scope": "a"}, False),
        (3, 8, {"scope": "a", "ngram": False}, False),
    ],
)
def test_drafts_and_confidences_equal_the_hosts(seed, max_k, options, mixes, monkeypatch):
    monkeypatch.setattr(floor, "Answers", lambda: Answers(CAPACITY))
    monkeypatch.setattr(device, "SCAN_BLOCK", 32)
    monkeypatch.setattr(device, "REMEMBER_BLOCK", 32)
    rng, sessions, sources = random.Random(seed), {}, set()
    phrases = [rng.choices(range(6), k=rng.randint(1, 20)) for _ in range(5)]

    def text(count):
        return [token for _ in range(count) for token in rng.choice(phrases)][-count:]

    def chances(count):
        return bytes(byte * (byte > 30) for byte in rng.randbytes(count))

    with Rig(k=max_k, **options) as rig:
        host_floor, rules = floor.Floor(rig.options), {}  # a slot keeps the rules it was last told
        for step in range(30):
            while len(sessions) < 2:
                access, prompt = (
                    rng.choice([Access.ALL] * 3 + [Access.ALL & ~Access.WRITES, Access.NONE]),
                    text(rng.randint(1, 50)),
                )
                tag = step, len(sessions)
                rig.add(tag, prompt, access)
                sessions[tag] = Session(History(pack(prompt)), 0, 0, access, len(prompt))
            new = {tag: text(rng.randint(1, max_k + 1)) for tag in sessions}
            for tag, session in sessions.items():
                if session.remote and rng.random() < 0.7:
                    rows = [
                        new[tag][: rng.randint(0, 9)] + text(rng.randint(1, max_k))
                        for _ in range(3)
                    ]
                    rows.sort(key=len, reverse=True)  # no service's guess hides a longer one
                    table = guesses.join((pack(row), chances(len(row))) for row in rows)
                    session.table = (0, len(session.history), *table)
                    told = rules[rig.slots.req_id_to_index[tag]] = RULES._replace(mixes=mixes)
                    give(rig, tag, session.table, told)
                session.history.data += pack(new[tag])
            k = rng.choice([max_k, max_k, rng.randint(1, max_k)])
            drafts, picks = rig.step(new, k), rig.mailbox.read_step(rig.mailbox.launched).picks
            for row, (tag, session) in enumerate(sessions.items()):
                told = rules.get(rig.slots.req_id_to_index[tag], RULES)
                draft, confidences, complete = on_host(host_floor, session, k, told)
                padding = [0] * (max_k - len(draft))
                assert drafts[tag] == draft + padding
                found = (255 * rig.drafts.confidences[row]).round().tolist()
                assert found == confidences + padding
                if session.remote:
                    assert (unpack(picks.drafts[row]), picks.complete[row]) == (draft, complete)
                    guess, match = guess_of(session, k, told), host_floor.match(session, k)
                    is_served = guess[0] and guess_wins(*guess, match, told.mixes)
                    assert bool(picks.sources[row]) == bool(is_served)
                is_guess = pack(draft) == guess_of(session, k, told)[0]
                sources.add(bool(draft) and ("guess" if is_guess else "floor"))
            for tag in new:
                if rng.random() < 0.25:
                    host_floor.remember(sessions.pop(tag))
                    rig.finish(tag)
    assert sources >= {"guess", "floor"}


def test_the_oldest_answers_are_overwritten_and_a_long_one_keeps_its_end():
    with Rig(scope="a", ngram=False) as rig:

        def answer(tokens):
            rig.add("a", [1])
            rig.slots.append("a", list(tokens))
            rig.finish("a")

        def after(token):
            rig.add("q", [1])
            draft = rig.step({"q": [token]})["q"]
            rig.finish("q")
            return draft

        answer(range(100, 200))
        assert (after(120), after(150), after(197)) == (
            [0] * 4,
            [151, 152, 153, 154],
            [198, 199, 0, 0],
        )
        for _ in range(CAPACITY // 64):
            answer(range(300, 364))
        assert (after(150), after(310)) == ([0] * 4, [311, 312, 313, 314])


def test_a_history_longer_than_its_copy_is_matched_in_its_recent_part(monkeypatch):
    monkeypatch.setattr(device, "COPIES_BYTES", 2 * 64)
    with Rig(num_slots=1) as rig:
        rig.add("a", list(range(200)))
        assert rig.step({"a": [150]})["a"] == [151, 152, 153, 154]
        assert rig.step({"a": [100]})["a"] == [0] * 4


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
        rig.mailbox.post_terms(steps_ahead, Terms(min_missing, 0.002))
        rig.step({tag: [2] for tag in range(3)})  # and returns, though nobody releases it
        assert rig.mailbox.read_step(1).limit_s == 0.002 * waits
        assert (rig.mailbox.read_second_picks(1, [0, 1]) is not None) == waits


@pytest.mark.parametrize("arch", [80, 90, 100])
def test_the_kernels_compile_once_for_any_step(arch):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.absent_gpu", str(arch)]
    loaded = subprocess.check_output(command, env=env, cwd=ROOT, text=True).split()
    with_scope = ["match_kernel", "exchange_kernel", "wait_kernel", "remember_kernel"]
    beside_heads = ["swap_kernel", "choose_kernel", "swap_kernel", "sketch_kernel"]
    assert loaded == with_scope + with_scope[:2] + beside_heads  # later set-ups share the rest
