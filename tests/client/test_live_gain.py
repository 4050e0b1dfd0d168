"""What an engine reports of the service's worth: the live gain, sources and outcomes."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import asdict

from benchmarks.support.conversations import replay
from starsd_vllm.client.live_gain import Alone, GainSampler, NamedCounts
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.client.session import Access, Admission, Session
from starsd_vllm.evaluate.conversation import Trace
from starsd_vllm.evaluate.replay import ReplayedRequest
from starsd_vllm.protocol.tokens import pack
from tests.client.test_alone import alone
from tests.support import toy
from tests.support.driver import connect
from tests.support.simulation import EXACT, Engine, World

texts = st.lists(st.integers(1, 3), min_size=1, max_size=60)


def session_of(prompt):
    return Session(bytearray(pack(prompt)), Admission(0, 0.0, Access.ALL, len(prompt)))


def comparison_of_one():
    return GainSampler(1, Alone(ClientOptions(), toy.VOCAB_SIZE, 0))


def rate(counts, prefix=""):
    return 1 + counts[f"{prefix}accepted_tokens"] / counts[f"{prefix}drafts"]


def nonzero(counters, prefix):
    found = asdict(counters).items()
    return {k.removeprefix(prefix): n for k, n in found if n and k.startswith(prefix)}


@given(texts, texts, st.integers(1, 6), st.randoms())
def test_however_the_real_steps_fall_the_count_alone_is_that_of_a_run_alone(prompt, text, k, rng):
    request = ReplayedRequest(text)
    num_drafts = 0
    with alone() as client:
        client.open(0, prompt)
        while request.position < len(text):
            request.draft = client.propose({0: request.verify()}, k)[0]
            num_drafts = num_drafts + 1

    comparison = comparison_of_one()
    session = session_of(prompt)
    counts = NamedCounts()
    at = 0
    size = 1
    comparison.begin(session)
    while at < len(text):
        session.history += pack(text[at : (at := at + size)])
        counts.update(comparison.follow(k))
        size = rng.randint(1, k + 1)
    counts.update(comparison.end(session))
    assert counts["alone_drafts"] == num_drafts
    for prefix in ("alone_", "compared_"):
        assert counts[f"{prefix}drafts"] + counts[f"{prefix}accepted_tokens"] == len(text)


@given(st.lists(st.integers(1, 12), min_size=1), st.integers(1, 6), st.randoms())
def test_drafts_that_a_budget_cuts_short_count_as_if_they_were_verified_whole(runs, k, rng):
    """Our drafts are all 7, so each other token ends a run."""
    text = [token for run in runs for token in [7] * (run - 1) + [8]]
    comparison = comparison_of_one()
    session = session_of([1])
    counts = NamedCounts()
    comparison.begin(session)
    request = ReplayedRequest([9, *text])
    session.draft = pack([7] * k)
    while request.position <= len(text):
        session.history += pack(request.verify(rng.randrange(k)))
        request.draft = [7] * k
        counts.update(comparison.follow(k))
    assert counts["compared_drafts"] == 1 + sum(-(-run // (k + 1)) for run in runs)


def test_an_answer_that_ends_within_a_draft_counts_its_last_step():
    comparison = comparison_of_one()
    session = session_of([1])
    counts = NamedCounts()
    comparison.begin(session)
    session.draft = pack([7] * 4)
    for tokens in ([9], [7, 7]):
        session.history += pack(tokens)
        counts.update(comparison.follow(4))
    counts.update(comparison.end(session))
    assert (counts["compared_drafts"], counts["compared_accepted_tokens"]) == (2, 1)


def test_steps_that_want_no_drafts_count_for_neither_side():
    comparison = comparison_of_one()
    session = session_of([1])
    counts = NamedCounts()
    comparison.begin(session)
    for token, k in enumerate([0, 0, 4, 4, 0, 0, 4, 0], 2):
        session.history += pack([token])
        counts.update(comparison.follow(k))
    assert +counts == {"compared_drafts": 3, "alone_drafts": 3}


def test_a_long_run_of_tokens_that_no_step_made_is_passed_over():
    comparison = comparison_of_one()
    session = session_of([1])
    counts = NamedCounts()
    comparison.begin(session)
    for tokens in ([2], range(10_000)):
        session.history += pack(tokens)
        counts.update(comparison.follow(4))
    assert +counts == {"compared_drafts": 2, "alone_drafts": 2}


@pytest.mark.slow
def test_the_figure_without_the_service_is_within_3_percent_of_a_real_run(memory_service):
    rng = random.Random(0)
    service = memory_service()
    phrases = [rng.choices(range(200), k=rng.randint(2, 12)) for _ in range(1600)]

    def text(count):
        return [token for phrase in rng.choices(phrases, k=count) for token in phrase]

    conversations = [[Trace(text(5), text(rng.randint(3, 15)))] for _ in range(2000)]
    with connect(service.endpoint, scope="a") as other:  # the rest of the fleet
        other.wait_ready()
        replay([[Trace([1], text(10))] for _ in range(800)], [other], 4)
    with connect(service.endpoint, scope="a", ngram=True) as served, alone(scope="a") as unserved:
        served.wait_ready()
        for client in (served, unserved):
            replay(conversations, [client], 4)
        live = served.stats()
        real = unserved.stats()
    assert live["compared_drafts"] < 0.4 * live["drafts"]
    assert rate(live, "compared_") == pytest.approx(rate(live), rel=0.03)
    assert rate(live, "alone_") == pytest.approx(rate(real), rel=0.03)
    assert rate(live) > 1.1 * rate(real)
    for name in ("alone_drafts", "alone_accepted_tokens"):
        assert service.metric(f"starsd:engine_{name}_total") >= live[name] > 0


def test_accepted_tokens_are_counted_by_where_their_draft_came_from():
    text = list(range(100, 130))
    engine = Engine(World(), **EXACT)
    engine.open("a", [1, 2, 3])
    engine.say("a", [*engine.say("a", [4])[:2], 999])
    assert nonzero(engine.counters, "accepted_") == {"tokens": 2, "model": 2}

    world = World(memory_only=True)
    Engine(world, scope="a", **EXACT).answer(text)
    engine = Engine(world, scope="a", **EXACT | {"ngram": True})
    engine.open("a", [1, 2, 3])
    for tokens in (text[:10], text[10:14]):
        engine.say("a", tokens)
    assert nonzero(engine.counters, "accepted_") == {"tokens": 3, "memory": 3}
    assert nonzero(engine.replica.counters, "accepted_") == {"tokens": 3, "memory": 3}


def test_each_draft_has_an_outcome_that_says_why_it_was_not_the_services():
    def outcomes(world, prompt, **options):
        engine = Engine(world, **EXACT | options)
        engine.open("a", prompt)
        engine.say("a", [7])
        return nonzero(engine.counters, "outcome_")

    assert outcomes(World(), [1, 2]) == {"used": 1}
    assert outcomes(World(), [1, 2], timeout_ms=0) == {"late": 1}
    assert outcomes(World(), 200, timeout_ms=1) == {"busy": 1}
    assert outcomes(World(), [7, 8] * 20, ngram=True) == {"weaker": 1}


def test_the_service_hears_later_of_the_drafts_that_went_without_it():
    (world := World()).paused = True
    engine = Engine(world, **EXACT)
    engine.open("a", [1, 2, 3])
    for _ in range(3):
        engine.step()
    world.paused = False
    engine.rate(0.1, 10)
    assert engine.drafts["a"] == toy.continuation(engine.histories["a"], 4)
    assert world.core.engine_totals.by_label["sim"].outcome_unreachable >= 3
