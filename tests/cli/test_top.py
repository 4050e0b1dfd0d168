"""What `starsd top` leads with, against real services."""

import re

import pytest

from starsd_vllm import DraftClient, StarSDError
from starsd_vllm.cli import main, top
from starsd_vllm.security.keys import create_tenant
from tests.support import toy
from tests.support.driver import Request, connect
from tests.support.slots import Worker
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def shown(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")

    def shown(service):
        capsys.readouterr()
        assert main(["top", service.url, "--once"]) == 0
        return capsys.readouterr().out

    return shown


def work(service, **options):
    """Runs an engine that the service helps, and that then stops."""
    with connect(service.endpoint, name="old", required=True, **options) as client:
        request = Request(client)
        assert all(request.step() for _ in range(20))


def tokens_per_step(output):
    """The tokens per step of the engine "ours": with the service, and without it."""
    [(with_us, alone)] = re.findall(r"ours +\S+% +([\d.]+) +([\d.]+)", output)
    return float(with_us), float(alone)


@pytest.mark.parametrize("overlap", [True, False], ids=["mailbox", "blocking"])
def test_the_gain_counts_the_requests_that_stay_in_the_engine(toy_service, shown, overlap):
    service = toy_service()
    options = {"ngram": False, "min_confidence": 0, "timeout_ms": 10_000}
    with Worker(service.endpoint, overlap=overlap, name="ours", **options) as worker:
        worker.add("served", [1, 2, 3])
        worker.add("kept", [1, 2, 3], starsd="off")
        draft = []
        num_tokens = 0
        for _ in range(40):
            truth = toy.continuation(worker.histories["served"], 5)
            served = truth if draft == truth[:4] else truth[:1]
            draft = worker.step({"served": served, "kept": [4]})["served"]
            num_tokens += len(served) + 1
        assert num_tokens > 2 * 80
        expected = pytest.approx((num_tokens / 80, 1.0), rel=0.05)
        assert eventually(lambda: tokens_per_step(shown(service)) == expected)


def test_the_gain_counts_the_requests_with_a_prediction_on_both_sides(toy_service, shown):
    service = toy_service()
    with connect(service.endpoint, name="ours", required=True) as client:
        history = [1, 2, 3]
        client.open("served", history)
        client.open("predicted", [1, 2], prediction=list(range(100, 400)))
        for at in range(100, 350, 5):
            tokens = toy.continuation(history, 5)
            history += tokens
            client.propose({"served": tokens, "predicted": list(range(at, at + 5))}, 4)
    # Alone, the 500 tokens would take 250 steps of one request and 50 of the other.
    expected = pytest.approx((5, 500 / 300), rel=0.05)
    assert eventually(lambda: tokens_per_step(shown(service)) == expected)


def test_it_leads_with_a_refusal_until_that_engine_is_admitted(toy_service, shown):
    service = toy_service()
    work(service)
    with (
        DraftClient(service.endpoint, toy.OTHER_VOCABULARY, name="new") as client,
        pytest.raises(StarSDError),
    ):
        client.wait_ready(1)
    first_line = shown(service).splitlines()[0]
    assert re.match(r"The service refused engine new, \d+ s ago: .*different ids", first_line)
    with connect(service.endpoint, name="new", required=True):
        assert "refused" not in shown(service)


def test_it_leads_with_a_key_that_it_does_not_know(toy_service, shown, tmp_path):
    key = create_tenant(tmp_path / "keys", "a")
    unlisted = create_tenant(tmp_path / "keys", "b").rename(tmp_path / "b.key")
    service = toy_service("--keys", key.parent)
    work(service, key_file=key)
    with connect(service.endpoint, key_file=unlisted) as client, pytest.raises(StarSDError):
        client.wait_ready(1)
    assert re.match("The service refused .* is not in --keys", shown(service))


def test_it_does_not_say_that_it_helps_an_engine_that_has_stopped(toy_service, shown, monkeypatch):
    service = toy_service()
    work(service)
    monkeypatch.setattr(top, "SILENT_S", 0.2, raising=False)
    assert eventually(lambda: shown(service).startswith("No engine has reported for"), 3)


def test_it_does_not_say_that_a_resumed_service_is_paused(toy_service, shown):
    service = toy_service()
    with connect(service.endpoint, name="ours", required=True) as client:
        request = Request(client)
        assert main(["control", service.endpoint, "pause"]) == 0
        assert eventually(lambda: request.goes_without() and "No gain for ours" in shown(service))
    assert f"{service.url} is paused." in shown(service)

    assert main(["control", service.endpoint, "resume"]) == 0
    output = shown(service)
    assert "is paused" not in output
    assert "No gain for ours: the service was paused." in output


def test_a_check_that_is_refused_is_no_engine(toy_service, shown, tmp_path):
    service = toy_service()
    target = toy.save_tokenizer(tmp_path) / "tokenizer.json"
    target.write_text(re.sub(r'"t(\d)', r'"u\1', target.read_text()))
    assert main(["check", service.endpoint, "--target", str(tmp_path), "--timeout-s", "1"]) == 1
    assert service.metric("starsd:refusals_total") > 0
    assert shown(service).startswith("No engine has connected.")


def test_it_says_when_there_are_more_requests_than_the_cache_holds(toy_service, shown):
    service = toy_service("--max-model-len", "128", "--kv-cache-memory-bytes", "512")
    with connect(service.endpoint, name="ours", required=True) as client:
        requests = [Request(client, tag=tag) for tag in range(4)]
        for _ in range(10):
            assert [request.step() for request in requests] == [True, True, False, False]
    assert service.metric("starsd:max_sessions") == 2
    expected = "more requests than the KV cache holds, so 50.0% of the drafts"
    assert eventually(lambda: expected in shown(service))
