"""The drafts that a client makes with no service."""

import random
import threading
import time

import pytest

from benchmarks.support.conversations import replay
from starsd_vllm import DraftClient, StarSDError
from starsd_vllm.evaluate.conversation import Trace
from starsd_vllm.evaluate.suffix import Suffix
from tests.support import toy
from tests.support.driver import answer, recalls


def alone(**options):
    return DraftClient(None, toy.VOCABULARY, **options)


@pytest.mark.parametrize(
    ("scope", "opened", "reads", "joins"),
    [
        ("support", {}, True, True),
        ("support", {"scope": "customer-17"}, True, False),
        ("support", {"remote": False}, False, False),
        (None, {}, False, False),
        (None, {"scope": "customer-17"}, False, False),
    ],
)
def test_who_reads_and_who_joins_the_clients_answers(scope, opened, reads, joins):
    with alone(scope=scope, ngram=False) as client:

        def answer(tokens, k=2, **options):
            client.open("a", range(900, 910), **options)
            draft = client.propose({"a": tokens}, k)["a"]
            client.release("a")
            return draft

        answer([10, 11, 12], k=0)
        answer([20, 21, 22], **opened)
        assert answer([10], **opened) == [11, 12] * reads
        assert answer([20]) == [21, 22] * joins
        assert answer([900]) == []  # of a prompt, only the end is kept
        answer([30])
        assert 30 not in answer([])  # nor is an answer of one token


@pytest.mark.parametrize("scope", ["", 17, b"name"])
def test_a_scope_that_is_not_a_name_is_refused(scope):
    with alone() as client, pytest.raises(StarSDError, match="scope must be a name"):
        client.open("a", [1], scope=scope)


def test_it_is_ready_at_once_starts_nothing_and_has_no_lease(monkeypatch):
    threads = set(threading.enumerate())
    with alone(scope="a", required=True) as client:
        client.wait_ready(0)
        answer(client, text := list(range(100, 140)))
        monkeypatch.setattr("time.time", lambda real=time.time: real() + 600)
        client._stepper._clock = lambda: time.monotonic() + 500
        assert (client.propose({}, 4), recalls(client, text)) == ({}, True)
        assert set(threading.enumerate()) <= threads


def test_stats_count_the_drafts_and_what_was_accepted():
    with alone() as client:
        client.open("a", [1, 2, 3])
        before = client.stats()
        assert client.propose({"a": [1]}, 3) == {"a": [2, 3, 1]}
        client.propose({"a": [2, 3, 7]}, 3)
        counts = {"steps": 2, "drafts": 2, "hits": 2, "draft_tokens": 3, "accepted_tokens": 2}
        after = client.stats()
        assert after["step_seconds"] > 0
        assert after | {"step_seconds": 0} == before | counts | {"accepted_engine": 2}
        assert not any(before.values())


def test_with_a_scope_it_drafts_as_well_as_suffix_on_answers_made_of_common_phrases():
    rng = random.Random(0)
    phrases = [rng.choices(range(200), k=rng.randint(1, 9)) for _ in range(150)]

    def text(count):
        chosen = rng.choices(phrases, [1 / rank for rank in range(1, 151)], k=count)
        return [token for phrase in chosen for token in phrase]

    conversations = [[Trace(text(5), text(15))] for _ in range(150)]
    with alone(scope="a") as scoped, alone() as unscoped:
        ours, own_only, theirs = (
            replay(conversations, [drafter], 4)[0] for drafter in (scoped, unscoped, Suffix())
        )
    assert ours >= 0.98 * theirs > 1.3 * own_only
