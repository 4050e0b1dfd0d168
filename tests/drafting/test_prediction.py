"""A request's prediction, through `DraftClient` and through both of an engine's steps."""

import inspect
import logging
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.launch import DRAFT_MODEL
from starsd_vllm import DraftClient
from starsd_vllm.client import counters
from starsd_vllm.drafting.prediction import MAX_TOKENS, in_both_line_endings
from starsd_vllm.engine.verification import Verifier
from starsd_vllm.evaluate.logs.rendering import Renderer
from starsd_vllm.protocol.tokens import num_common, pack
from tests.support import toy
from tests.support.driver import connect
from tests.support.slots import Worker

TEXT = list(range(100, 700))


@pytest.fixture(scope="module")
def client():
    with DraftClient(None, toy.VOCABULARY) as client:
        yield client


def test_drafts_begin_with_its_first_token(client):
    client.open(0, [1, 2, 3], prediction=TEXT)
    assert client.propose({0: []}, 4) == {0: TEXT[:4]}
    assert client.propose({0: TEXT[:5]}, 4) == {0: TEXT[5:9]}


@settings(max_examples=200)
@given(st.randoms(use_true_random=True), st.integers(0, 40), st.integers(0, 200), st.booleans())
def test_it_finds_its_place_within_three_tokens_of_any_edit(
    client, rng, inserted, deleted, at_once
):
    """The text has many words that repeat, but no three in a row do."""
    text = [word for at in range(300) for word in (rng.randrange(5), 10 + at)]
    cut = rng.randrange(len(text) - 210)
    said = text[:cut] + rng.choices(range(500, 900), k=inserted) + text[cut + deleted :][:3]
    client.open(0, [999], prediction=text)
    for tokens in [said] if at_once else [[token] for token in said]:
        draft = client.propose({0: tokens}, 4)[0]
    assert draft == text[cut + deleted + 3 :][:4]


@pytest.mark.parametrize(("ending", "num_extra"), [("\n", 0), ("\r\n", 3)], ids=["LF", "CRLF"])
def test_one_with_crlf_takes_about_as_few_steps_as_an_exact_one(ending, num_extra):
    encode = Renderer(DRAFT_MODEL, None).tokenizer.encode
    text = inspect.getsource(random.Random.shuffle) + inspect.getsource(random.Random.choice)
    answer = encode(text.replace("\n", ending))

    def num_steps(prediction):
        with DraftClient(None, DRAFT_MODEL) as client:
            client.open(0, [1], prediction=prediction)
            said = []
            at = 0
            count = 0
            while at < len(answer):
                draft = client.propose({0: said}, 16)[0]
                said = answer[at : at + num_common(pack(draft), pack(answer[at:])) + 1]
                at += len(said)
                count += 1
            return count

    with_crlf = in_both_line_endings(text.replace("\n", "\r\n"), encode)
    assert num_steps(with_crlf) <= num_steps(answer) + num_extra


def test_of_equal_lines_it_follows_the_one_that_it_has_reached(client):
    line = list(range(10, 40))
    text = [token for end in range(100, 110) for token in (*line, end)]
    client.open(0, [1], prediction=text)
    client.propose({0: text[: 31 * 5]}, 4)
    assert client.propose({0: [999, *line[1:5]]}, 32)[0][:26] == [*line[5:], 105]


@pytest.mark.parametrize(
    "prediction", ["text", [1.5], [-1], [toy.VOCAB_SIZE], [[1]], 7, [], [1] * (MAX_TOKENS + 1)]
)
def test_a_malformed_or_overlong_one_is_counted_and_ignored(client, prediction):
    before = client.stats()["refused_predictions"]
    client.open(0, [1, 2, 3, 4, 1], prediction=prediction)
    assert client.propose({0: [2]}, 2) == {0: [3, 4]}
    assert client.stats()["refused_predictions"] == before + 1


def test_a_wrong_one_is_counted_and_yields_to_the_history_and_the_service(toy_service):
    with connect(toy_service().endpoint, ngram=True) as client:
        client.wait_ready()
        # It stays in the engine, or a guess of the service's might arrive in time to stand.
        client.open(0, [*range(10, 40), *range(10, 30)], prediction=TEXT, remote=False)
        client.open(1, [7, 8], prediction=TEXT)
        client.propose({0: [30], 1: [9]}, 4)
        drafts = client.propose({0: [31], 1: [5]}, 4)
        assert drafts == {0: [32, 33, 34, 35], 1: toy.continuation([7, 8, 9, 5], 4)}
        assert (client.stats()["predicted_tokens"], client.stats()["mispredicted_tokens"]) == (0, 4)


@pytest.mark.slow
@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("verifier", [Verifier.STOCK, Verifier.EQUALITY])
def test_it_serves_one_request_unless_drafts_would_change_a_seeds_sample(overlap, verifier):
    with Worker(None, num_slots=2, overlap=overlap, scope="a") as worker:
        worker.add("a", [1], prediction=pack(TEXT))
        worker.add("seeded", [1], prediction=pack(TEXT), seed=1, temperature=1, verifier=verifier)
        drafts = worker.step({"a": TEXT[:1], "seeded": TEXT[:1]})
        expected = [0] * 4 if verifier is Verifier.STOCK else TEXT[1:5]
        assert drafts == {"a": TEXT[1:5], "seeded": expected}
        worker.finish("a")
        worker.add("next", [1])
        assert worker.step({"next": TEXT[:2]}) == {"next": [0] * 4}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_both_steps_follow_alike_and_log_the_same_counts(seed, caplog, monkeypatch):
    rng = random.Random(seed)
    text = rng.choices(range(1, 7), k=300)
    said = text[:40] + rng.choices(range(1, 9), k=9) + text[40:70] + text[200:240] + text[20:40]
    found = []
    caplog.set_level(logging.INFO)
    for overlap in (True, False):
        monkeypatch.setattr(counters, "INTERVAL_S", 1e-9)
        monkeypatch.setattr("starsd_vllm.mailbox.device.LEASE_INTERVAL_S", 0)
        with Worker(None, k=8, overlap=overlap) as worker:
            worker.add("a", [9], prediction=pack(text))
            worker.add("refused", [9], prediction=b"")
            found.append(drafts := [])
            for at in range(0, len(said), 5):
                drafts += worker.step({"a": said[at : at + 5]})["a"]
                drafts += [round(each, 3) for each in worker.drafts.confidences[0].tolist()]
        assert "over plain decoding, Predictions right: 100% of tokens" in caplog.text
        assert caplog.text.count("Predictions refused: 1") == 1
        caplog.clear()
    assert found[0] == pytest.approx(found[1], abs=0.002)
