"""The behaviour that both kinds of step share, with a real courier and service but no vLLM."""

import json
import logging
import os
import random
import signal
import time

import numpy as np
import psutil
import pytest
import torch

from harness.launch import free_port
from starsd_vllm import StarSDError
from starsd_vllm.cli import main
from starsd_vllm.drafting import kernels
from starsd_vllm.drafting.mixer import MIN_CHANCE
from starsd_vllm.engine import steps
from starsd_vllm.engine.verification import Verifier
from starsd_vllm.mailbox import self_check
from starsd_vllm.mailbox.__main__ import IDLE_POLL_S
from starsd_vllm.mailbox.host import Mailbox
from tests.support import toy
from tests.support.driver import connect, erase, recalls
from tests.support.liar import Liar
from tests.support.slots import Worker
from tests.support.waiting import eventually, has_no_sessions

pytestmark = pytest.mark.slow
# With these options, a step waits for the service's whole draft, and drafts nothing of its own.
EXACT = {"ngram": False, "min_confidence": 0, "timeout_ms": 10_000}
SEEDED = {"seed": np.int64(1), "temperature": 1.0}
either_step = pytest.mark.parametrize("overlap", [True, False], ids=["mailbox", "blocking"])


def nowhere():
    """Return an endpoint at which nothing listens."""
    return f"127.0.0.1:{free_port()}"


@pytest.fixture(autouse=True)
def no_long_greeting(monkeypatch):
    for module in ("mailbox_step", "startup"):
        monkeypatch.setattr(f"starsd_vllm.engine.{module}.GREETING_TIMEOUT_S", 0.3)


def answer(worker, *steps, **fields):
    """Run a whole request that commits these tokens in each step, and return its last draft."""
    worker.add("request", [1, 2, 3], **fields)
    for tokens in steps:
        draft = worker.step({"request": list(tokens)})["request"]
    if getattr(worker.steps.current, "courier", None):
        time.sleep(0.3)  # A real engine, too, learns of a request's end only a step later.
    worker.finish("request")
    return draft


def drafts_exactly(worker, k=4):
    """Run one step, and return whether every request got the toy model's own continuation."""
    drafts = worker.step({tag: [random.randrange(100)] for tag in worker.histories}, k)
    padding = [0] * (worker.k - k)
    return all(drafts[t] == toy.continuation(h, k) + padding for t, h in worker.histories.items())


@either_step
def test_the_services_drafts_arrive_with_the_steps_own_k_and_confidences(
    overlap, toy_service, capsys
):
    service = toy_service()
    with Worker(service.endpoint, overlap=overlap, name="ours", **EXACT) as worker:
        for tag in "ab":
            worker.add(tag, [5, 6, ord(tag)])
        assert eventually(lambda: drafts_exactly(worker, k=3))
        chances = worker.drafts.confidences[0].cumprod(0).tolist()
        assert chances == pytest.approx([0.75, 0.75**2, 0.75**3, MIN_CHANCE], rel=0.02)
        assert worker.step({"a": [1]}, k=0) == {"a": [0] * 4}
        assert sum(drafts_exactly(worker) for _ in range(10)) >= 9

        assert main(["top", service.url, "--once"]) == 0
        line, *_ = [line for line in capsys.readouterr().out.splitlines() if "ours" in line]
        name, _, _, _, _, num_requests, _, step, *_ = line.split()
        assert (name, num_requests, step) == ("ours", "2", "mailbox" if overlap else "blocking")
        for tag in "ab":
            worker.finish(tag)
        assert has_no_sessions(service)


@either_step
def test_the_service_hears_of_the_gain_of_a_pause_and_of_local_requests(overlap, toy_service):
    service = toy_service()

    def counts():
        return json.loads(service.get("/status"))["engines"]["ours"]

    def verifies():
        """Commit what the draft model would guess, and return whether a draft came."""
        return worker.step({"a": toy.continuation(worker.histories["a"], 5)})["a"] != [0] * 4

    with Worker(service.endpoint, overlap=overlap, name="ours", **EXACT) as worker:
        worker.add("local", [1, 2, 3], starsd="off")
        assert eventually(lambda: counts()["kept_requests"] == 1)
        time.sleep(1.1)
        assert eventually(lambda: worker.step({"local": [4]}) and counts()["silent_seconds"] < 1, 3)
        worker.finish("local")

        worker.add("a", [1, 2, 3])
        assert eventually(lambda: verifies() and counts()["compared_accepted_tokens"] >= 16)
        found = counts()
        assert found["accepted_model"] == found["accepted_tokens"] > 0
        assert found["alone_drafts"] > 2 * found["compared_drafts"]
        assert found["alone_accepted_tokens"] == 0
        assert found["outcome_used"] > 2

        assert main(["control", service.endpoint, "pause"]) == 0
        assert eventually(lambda: not verifies())
        worker.finish("a")
        worker.add("a", [4, 5])
        assert not verifies()
        assert main(["control", service.endpoint, "resume"]) == 0
        assert eventually(verifies)
        assert eventually(lambda: counts()["outcome_paused"] > 0)


@either_step
def test_a_preempted_request_goes_on_in_another_slot_and_its_whole_answer_is_stored_once(
    overlap, toy_service
):
    service = toy_service()
    with Worker(service.endpoint, overlap=overlap, scope="a", **EXACT) as worker:
        worker.add("a", [1, 2, 3])
        worker.step({"a": list(range(500, 505))})
        history = worker.slots.remove("a")
        worker.add("takes its slot", [7, 8, 9])
        worker.add("a", history, prompt_len=3)
        assert eventually(lambda: drafts_exactly(worker))
        assert eventually(lambda: service.metric("starsd:num_sessions") == 2)
        drafts_exactly(worker)
        count = len(worker.histories["a"]) - 3
        assert eventually(lambda: service.metric("starsd:memory_tokens") == 2 * count - 5)
        worker.finish("a")
        service.kill()
        worker.add("later", [9])
        assert worker.step({"later": [500]}) == {"later": [501, 502, 503, 504]}


@either_step
@pytest.mark.parametrize("verifier", Verifier)
def test_the_service_gets_a_seed_only_if_the_verifier_allows_that(overlap, toy_service, verifier):
    service = toy_service()
    with Worker(service.endpoint, overlap=overlap, **EXACT) as worker:
        worker.add("seeded", [1, 2, 3], verifier=verifier, **SEEDED)
        worker.add("greedy", [1, 2, 3], verifier=verifier, seed=1)
        assert eventually(lambda: all(worker.step({"seeded": [4], "greedy": [4]})["greedy"]))
        num_sessions = service.metric("starsd:num_sessions")
        num_seeded = service.metric("starsd:seeded_draft_tokens_total")
        assert num_seeded < service.metric("starsd:draft_tokens_total")
    assert num_sessions == (1 if verifier is Verifier.STOCK else 2)
    assert (num_seeded > 0) == (verifier is Verifier.SHARED_NOISE)


# For each kind of request: its fields, whether it reads the shared answers, and whether its own
# answer is added to them.
KINDS = {
    "ordinary": ({}, True, True),
    "greedy, with a seed": ({"seed": 1}, True, True),
    "with an image": ({"mm_features": ["image"]}, True, True),
    "narrowed": ({"starsd_scope": "customer-17"}, True, False),
    "with an adapter": ({"lora": "sql"}, False, False),
    "opted out": ({"starsd": "off"}, False, False),
    "opted out in other words": ({"starsd": "disabled"}, False, False),
    "seeded": (SEEDED, True, True),
    "seeded, under the stock verifier": (SEEDED | {"verifier": Verifier.STOCK}, False, False),
    "salted": ({"cache_salt": "s"}, True, False),
    "not to be stored": ({"store": False}, True, False),
    "through another frontend": ({"is_seen": False}, True, False),
}


@either_step
@pytest.mark.parametrize("scope", ["support", None])
def test_with_no_endpoint_each_kind_of_request_reads_and_writes_only_what_it_may(overlap, scope):
    with Worker(None, overlap=overlap, scope=scope) as worker:
        assert not psutil.Process().children()

        def answer(tokens, **fields):
            worker.add("request", [1], **fields)
            draft = worker.step({"request": list(tokens)})["request"]
            worker.finish("request")
            return draft

        answer(range(10, 15))
        for index, (kind, (fields, reads, writes)) in enumerate(KINDS.items()):
            own = range(100 + 10 * index, 105 + 10 * index)
            answer(own, **fields)
            has_read = answer([10], **fields) == [11, 12, 13, 14]
            has_written = answer(own[:1]) == list(own[1:])
            assert has_read == bool(scope and reads), kind
            assert has_written == bool(scope and writes), kind
            # Every request is drafted from its own history.
            assert answer([7, 8, 7], **fields) == [8, 7, 8, 7], kind


@either_step
def test_answers_reach_the_memory_of_their_requests_scope_and_forget_reaches_the_engine(
    overlap, memory_service
):
    service = memory_service()
    text = list(range(100, 140))
    with (
        Worker(service.endpoint, overlap=overlap, scope="a", **EXACT) as worker,
        connect(service.endpoint, scope="a", required=True) as other,
    ):

        def answer(tokens, **fields):
            worker.add("request", [1, 2, 3], **fields)
            for start in range(0, len(tokens), 5):
                draft = worker.step({"request": tokens[start : start + 5]})["request"]
            time.sleep(0.1)  # A real engine, too, learns of an end only a step later.
            worker.finish("request")
            return draft

        def has_tokens(count):
            return eventually(lambda: service.metric("starsd:memory_tokens") == count)

        answer(text, starsd_scope="customer-17")
        answer(text, lora="sql")
        assert has_tokens(80)
        assert not recalls(other, text)
        assert recalls(other, text, scope="customer-17")
        answer(text)
        assert has_tokens(120)
        assert recalls(other, text)

        erase(service.endpoint, "a")
        time.sleep(2 * IDLE_POLL_S)
        assert answer(text[:20]) != text[20:24]
        assert has_tokens(20)
        answer(text, queued_s=30)  # This request arrived before the order to forget.
        answer(text[:5])
        assert has_tokens(25)


@either_step
@pytest.mark.parametrize("has_service", [True, False], ids=["served", "alone"])
@pytest.mark.parametrize(
    "ending", [{"max_tokens": 8}, {"eos": 107}, {"stop": ["t107"]}, {"stop": ["x" * 999]}], ids=str
)
def test_nothing_is_stored_past_an_answers_end(overlap, ending, has_service, memory_service):
    service = memory_service() if has_service else None
    text = list(range(100, 111))
    num_stored = 8
    if ending == {"stop": ["x" * 999]}:
        # This stop string never comes. It is too long for the mailbox, which then stores nothing.
        num_stored = 0 if overlap else len(text)
    if overlap and "stop" in ending and not service:
        num_stored = 0  # There is no courier, and the device cannot find a stop string.
    endpoint = service.endpoint if service else None
    with Worker(endpoint, overlap=overlap, scope="a", **EXACT) as worker:
        answer(worker, text[:1], text[1:6], text[6:], **ending)
        assert answer(worker, text[:6]) == [*text[6:num_stored], 0, 0, 0, 0][:4]
    if service:
        assert eventually(lambda: service.metric("starsd:memory_tokens") == num_stored + 6)


@either_step
def test_an_engine_whose_machine_was_suspended_forgets_its_answers(overlap, monkeypatch):
    with Worker(nowhere(), overlap=overlap, scope="a") as worker:
        answer(worker, [100, 101, 102])
        assert answer(worker, [100]) == [101, 102, 0, 0]
        monkeypatch.setattr("time.time", lambda real=time.time: real() + 600)
        assert answer(worker, [100]) == [0] * 4


def test_an_answer_in_flight_does_not_return_with_a_new_courier(memory_service):
    service = memory_service()
    text = list(range(100, 130))
    with Worker(service.endpoint, overlap=True, scope="a", **EXACT) as worker:

        def say(tokens):
            for start in range(0, len(tokens), 5):
                worker.step({"a": tokens[start : start + 5]})

        worker.add("a", [1, 2, 3], starsd_scope="customer")
        say(text[:10])
        assert eventually(lambda: service.metric("starsd:memory_tokens") == 10)
        erase(service.endpoint, "customer")
        service.kill()
        os.kill(worker.steps.current.courier.pid, signal.SIGKILL)
        service.start().wait_healthy()
        assert eventually(lambda: worker.step({"a": []}) and service.metric("starsd:num_engines"))
        say(text[10:])
        answer(worker, [7, 8])
        worker.finish("a")
        assert eventually(lambda: service.metric("starsd:memory_tokens"))
        assert service.metric("starsd:memory_tokens") == 2


@either_step
def test_the_engines_own_answers_keep_to_the_services_age_limit(overlap, memory_service):
    service = memory_service("--memory-max-age", 6)
    with Worker(service.endpoint, overlap=overlap, scope="a", required=True, **EXACT) as worker:
        service.kill()
        began_at = time.monotonic()
        answer(worker, [100, 101, 102])
        time.sleep(max(0, began_at + 4 - time.monotonic()))
        answer(worker, [200, 201, 202])
        time.sleep(max(0, began_at + 6.3 - time.monotonic()))
        assert answer(worker, [100]) == [0] * 4
        assert answer(worker, [200]) == [201, 202, 0, 0]


@either_step
def test_a_required_service_that_is_absent_stops_the_engine(overlap, monkeypatch):
    for module in ("engine.mailbox_step", "client.draft_client"):
        monkeypatch.setattr(f"starsd_vllm.{module}.REQUIRED_TIMEOUT_S", 0.3)
    with pytest.raises(StarSDError, match=r"^the draft service at .* is unreachable"):
        Worker(nowhere(), overlap=overlap, required=True)


@pytest.fixture
def as_on_a_gpu(monkeypatch, caplog):
    """Make `overlap: auto` try the mailbox step, and record the log of its choice."""
    monkeypatch.setattr(steps, "_has_gpu", lambda drafts: True)
    caplog.set_level(logging.INFO, "starsd_vllm")


def test_auto_blocks_without_a_gpu(caplog):
    caplog.set_level(logging.INFO, "starsd_vllm")
    with Worker(nowhere()):
        on_gpu = torch.cuda.is_available()
        assert ("Using the mailbox step" in caplog.text) == on_gpu
        assert ("Using the blocking step, since this engine has no GPU" in caplog.text) != on_gpu


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        ("write_guesses", "the device did not see what was written"),
        ("release", "the device did not see what was written"),
        ("read_step", "what the device wrote to shared memory did not arrive"),
        ("draft", "the device's drafts differ from the host's"),
        ("courier", "the courier ended with status 1"),
    ],
)
def test_where_the_check_fails_auto_blocks_and_true_stops(
    broken, cause, as_on_a_gpu, monkeypatch, caplog
):
    monkeypatch.setattr(self_check, "ANSWERED_WAIT_S", 1.0)
    if broken == "courier":
        monkeypatch.setattr("sys.executable", "/bin/false")
    elif broken == "draft":
        # The kernels get some constants that are off by one, so they disagree with the host.
        table = [number + (at > 79) for at, number in enumerate(kernels.constants())]
        monkeypatch.setattr(kernels, "constants", lambda: table)
    else:
        monkeypatch.setattr(Mailbox, broken, lambda *arguments: None)
    with pytest.raises(StarSDError, match=f"overlap is true, but .*{cause}"):
        Worker(nowhere(), overlap=True)
    with Worker(nowhere()) as worker:
        worker.add("a", [7, 8])
        assert worker.step({"a": [7]}) == {"a": [8, 7, 8, 7]}
    [warning] = [r for r in caplog.records if "Using the blocking step" in r.message]
    assert warning.levelname == "WARNING"
    assert cause in warning.message


def test_on_rocm_auto_blocks_and_true_stops(as_on_a_gpu, monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(StarSDError, match=r"overlap is true, but .* this is ROCm"):
        Worker(nowhere(), overlap=True)
    with Worker(nowhere()):
        assert "Using the blocking step, since the mailbox cannot be used" in caplog.text


def test_a_head_makes_auto_block_even_if_its_service_comes_later(as_on_a_gpu, caplog):
    port = free_port()
    with Worker(f"127.0.0.1:{port}", timeout_ms=0) as worker:
        assert "Using the mailbox step" in caplog.text
        worker.add("in flight", [7, 8])
        with Liar(port, [], wants_states=True):
            assert eventually(lambda: worker.steps.current.courier.wants_states)
            worker.add("next", [1])
            assert "Using the blocking step, since the service runs an EAGLE head" in caplog.text
            assert worker.step({"in flight": [7]}) == {"in flight": [8, 7, 8, 7]}
            with pytest.raises(StarSDError, match=r"overlap is true, but .* EAGLE head"):
                Worker(f"127.0.0.1:{port}", overlap=True)
