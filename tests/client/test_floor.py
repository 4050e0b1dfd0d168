"""The drafts that a client makes with no service."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.conversations import replay
from harness.launch import free_port
from starsd_vllm import DraftClient, StarSDError
from starsd_vllm.client.answers import LEAD_IN, Answers
from starsd_vllm.client.matching import Match, guess_wins
from starsd_vllm.evaluate.conversation import Trace
from starsd_vllm.evaluate.suffix import Suffix
from starsd_vllm.protocol.tokens import pack, unpack
from tests.support import toy

texts = st.lists(st.sampled_from([1, 2, 256, 65536]), max_size=30)


def alone(**options):
    return DraftClient(f"127.0.0.1:{free_port()}", toy.VOCABULARY, **options)


@given(st.lists(st.tuples(texts, texts), max_size=60), texts.filter(bool))
def test_a_match_in_the_answers_is_text_that_one_of_them_has(turns, history):
    """The ring is small, so most of the index is stale."""
    answers, kept = Answers(256), []
    for prompt, answer in turns:
        answers.add(pack(prompt + answer), len(prompt), 0)
        kept += [prompt[-LEAD_IN:] + answer] * (len(answer) > 1)
    length, following = answers.match(bytearray(pack(history)), 4)
    if length:
        text = history[-length:] + unpack(following)
        assert any(each[at:][: len(text)] == text for each in kept for at in range(len(each)))
    else:
        assert not kept or history[-1] not in kept[-1][-16:-1]


@pytest.mark.parametrize(
    ("guess", "confidences", "wins"),
    [
        ([], [], False),
        ([1, 2], [255, 255], False),
        ([1, 2, 3, 4], [0, 0, 0, 0], True),
        ([9], [128], True),  # a match of 3 goes on with even odds
        ([9], [120], False),
        ([1, 9], [0, 150], True),
        ([1, 9], [255, 140], False),
    ],
)
def test_the_likelier_draft_where_they_part_is_taken(guess, confidences, wins):
    match = Match(3, pack([1, 2, 3]))
    assert guess_wins(pack(guess), bytes(confidences), match, mixes=False) == wins


@pytest.mark.parametrize(("confidence", "wins"), [(40, True), (20, False)])
def test_a_service_that_has_weighed_the_match_wins_with_less(confidence, wins):
    assert guess_wins(pack([9]), bytes([confidence]), Match(3, pack([1])), mixes=True) == wins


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
            client.open("a", [900, 901, 902, 903, 904], **options)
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


def test_stats_count_the_drafts_and_what_was_accepted():
    with alone() as client:
        client.open("a", [1, 2, 3])
        before = client.stats()
        assert client.propose({"a": [1]}, 3) == {"a": [2, 3, 1]}
        client.propose({"a": [2, 3, 7]}, 3)
        counts = {"steps": 2, "drafts": 2, "misses": 2, "draft_tokens": 3, "accepted_tokens": 2}
        counts |= {"accepted_engine": 2, "outcome_unreachable": 2}
        counts |= {"compared_drafts": 2, "compared_accepted_tokens": 2}
        counts |= {"alone_drafts": 2, "alone_accepted_tokens": 2}
        assert client.stats() == before | counts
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
