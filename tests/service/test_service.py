"""The real service and client over real sockets, with the toy model."""

import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request

import numpy as np
import psutil
import pytest

from harness.launch import free_port
from starsd_vllm import DraftClient, StarSDError
from starsd_vllm.cli import main
from starsd_vllm.service import loop
from starsd_vllm.service.http import StatusServer
from tests.support import toy
from tests.support.driver import Request, connect, in_this_process
from tests.support.hosts import needs_ipv6
from tests.support.liar import Liar
from tests.support.simulation import World
from tests.support.waiting import eventually


def test_status_and_metrics_follow_an_engine(toy_service):
    service = toy_service()
    with connect(service.endpoint, name="edge-1") as client:
        client.wait_ready()
        request = Request(client, range(100))
        assert all(request.step() for _ in range(10))
        assert service.metric("starsd:num_sessions") == 1
        assert service.metric("starsd:kv_cache_usage_perc") > 0
        assert service.metric("starsd:prefill_tokens_total") == 100
    assert eventually(lambda: service.metric("starsd:num_sessions") == 0)
    assert service.metric("starsd:kv_cache_usage_perc") == 0
    assert service.metric("starsd:engine_steps_total", engine="edge-1") == 10
    status = service.status()
    assert status["state"] == "ready"
    assert status["engines"]["edge-1"]["accepted_tokens"] == len(request.history) - 100 - 10


def health_of(port):
    try:
        response = urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=30)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode().strip()


def test_health_is_503_while_loading_and_when_the_loop_stalls(monkeypatch):
    with contextlib.closing(StatusServer("127.0.0.1", port := free_port())) as http:
        assert health_of(port) == (503, "loading")
        http.attach(loop.Loop(World().core, router=None))
        assert health_of(port) == (200, "ready")
        monkeypatch.setattr(loop, "STALL_S", 0)
        assert health_of(port) == (503, "stalled")


def test_health_is_503_while_every_pass_fails_and_recovers_with_the_first_good_one(toy_service):
    service = toy_service()
    with connect(service.endpoint) as client:
        client.wait_ready()
        for count in range(1, loop.MAX_FAILED_PASSES + 1):
            assert health_of(service.http_port) == (200, "ready")
            client.open(count, [toy.POISON, 1, 2])
            assert eventually(lambda n=count: service.metric("starsd:failed_passes_total") == n)
        assert health_of(service.http_port) == (503, "failing")
        assert Request(client).recovers()
        assert health_of(service.http_port) == (200, "ready")


def test_idle_http_connections_keep_out_neither_probes_nor_engines(toy_service):
    service = toy_service()
    psutil.Process(service.process.pid).rlimit(psutil.RLIMIT_NOFILE, (256, 256))
    with contextlib.ExitStack() as stack:
        for _ in range(400):
            stack.enter_context(socket.create_connection(("127.0.0.1", service.http_port), 30))
        assert health_of(service.http_port) == (200, "ready")
        assert Request(stack.enter_context(connect(service.endpoint))).recovers()


def test_no_session_stays_after_a_client_releases_4096_and_closes(toy_service):
    service = toy_service("--max-model-len", "256")
    with connect(service.endpoint, timeout_ms=120_000) as client:
        client.wait_ready()
        for tag in range(4096):
            client.open(tag, [1, 2, 3])
        new = {tag: [] for tag in range(4096)}
        assert eventually(
            lambda: client.propose(new, k=1) and service.metric("starsd:num_sessions") == 4096
        )
        for tag in range(4096):
            client.release(tag)
    assert service.metric("starsd:num_sessions") == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_the_service_cleanly(toy_service, number):
    service = toy_service("--drain-timeout-s", 600)  # a silent session does not hold it up
    with connect(service.endpoint) as client:
        assert Request(client).recovers()
        service.signal(number)
        assert service.process.wait(30) == 0
    assert service.log.read_text().endswith("Stopped.\n")


@pytest.mark.parametrize("form", ["127.0.0.1:{port}", "tcp://localhost:{port}/", "ipc://{path}"])
def test_each_form_of_endpoint_connects(toy_service, tmp_path_factory, form):
    path = tmp_path_factory.mktemp("ipc") / "s"
    service = toy_service("--ipc-path", path)
    with connect(form.format(port=service.port, path=path)) as client:
        client.wait_ready()
        assert Request(client).step()


def test_the_http_port_in_place_of_the_draft_port_is_explained(toy_service):
    with (
        connect(f"127.0.0.1:{toy_service().http_port}") as client,
        pytest.raises(StarSDError, match="not its --http-port"),
    ):
        client.wait_ready(0.5)


def test_required_stops_an_engine_that_is_refused(toy_service):
    with pytest.raises(StarSDError, match=r"refuses this engine.*\(toy\).*\(other-toy\)"):
        connect(toy_service(model="other-toy").endpoint, required=True)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_parent_and_child_are_two_engines_after_a_fork(toy_service):
    service = toy_service()
    code = f"""
import os, sys
from tests.support.driver import Request, connect
client = connect({service.endpoint!r})
client.wait_ready()
child = os.fork()
request = Request(client)
works = request.recovers() and all(request.step() for _ in range(150))
if not child:
    os._exit(not works)
sys.exit(os.wait()[1] or not works)
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0
    assert service.log.read_text().count(" connected.") == 2


def test_share_prefixes_reuses_a_prompt_that_the_engine_had_not_cached(toy_service):
    service = toy_service()
    for share_prefixes, num_reused in ((False, 0), (False, 0), (True, 99)):
        with connect(service.endpoint, share_prefixes=share_prefixes) as client:
            client.wait_ready()
            assert Request(client, range(100)).step()
        assert service.metric("starsd:reused_tokens_total") == num_reused


class TestWithoutAService:
    @pytest.fixture
    def client(self):
        with socket.socket() as reserved:  # bound and not listening, so connections are refused
            reserved.bind(("127.0.0.1", 0))
            with DraftClient(f"127.0.0.1:{reserved.getsockname()[1]}", toy.VOCABULARY) as client:
                yield client

    def test_drafts_come_from_the_history(self, client):
        client.open("a", np.array([5, 6, 7, 8, 9, 5]))
        client.open("empty", [])
        assert client.propose({"a": [6], "empty": []}, k=3) == {"a": [7, 8, 9], "empty": []}
        assert client.propose({"a": [7]}, k=0) == {"a": []}

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            ({"prompt_token_ids": range(2**30 + 32)}, "may have 1073741824 tokens at most"),
            ({"num_cached_tokens": -1}, "num_cached_tokens must be"),
            ({"num_cached_tokens": math.nan}, "num_cached_tokens must be"),
            ({"temperature": math.nan}, "temperature must be"),
        ],
    )
    def test_a_bad_opening_is_named(self, client, arguments, message):
        with pytest.raises(StarSDError, match=message):
            client.open("a", **{"prompt_token_ids": [1], **arguments})

    def test_aux_layers_is_said_to_have_no_effect(self, caplog):
        DraftClient(f"127.0.0.1:{free_port()}", toy.VOCABULARY, aux_layers=[1, 2, 3]).close()
        assert "aux_layers has no effect" in caplog.text

    def test_a_callers_mistake_is_named_and_changes_nothing(self, client):
        client.open("a", [5, 6, 7, 5])
        for new, k, message in (
            ({"a": [9], "b": [1]}, 4, "no session has the tag 'b'"),
            ({"a": [-1]}, 4, "token ids must be"),
            ({"a": "text"}, 4, "token ids must be"),
            ({"a": [9]}, -1, "k must be"),
        ):
            with pytest.raises(StarSDError, match=message):
                client.propose(new, k)
        assert client.propose({"a": []}, k=2) == {"a": [6, 7]}

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            ({"timeout": 5}, "Did you mean 'timeout_ms'"),
            ({"min_confidence": 2}, "from 0 to 1, or auto"),
            ({"tokenizer": "/no/such/folder"}, "cannot load the tokenizer"),
        ],
    )
    def test_a_bad_argument_is_named(self, arguments, message):
        with pytest.raises(StarSDError, match=message):
            DraftClient("127.0.0.1:7400", **{"tokenizer": toy.VOCABULARY, **arguments})


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ([7, toy.VOCAB_SIZE, 8, 9], [7]),
        ([2**32 - 1, 7, 8, 9], []),  # -1
        (list(range(100)), [0, 1, 2, 3]),
    ],
)
def test_ids_outside_the_vocabulary_and_extra_tokens_are_discarded(row, expected):
    port = free_port()
    with Liar(port, row), connect(f"127.0.0.1:{port}") as client:
        client.wait_ready()
        client.open("a", [1, 2, 3])
        assert client.propose({"a": []}, k=4) == {"a": expected}


def test_an_infinite_num_cached_tokens_means_the_whole_prompt(toy_service):
    with connect(toy_service().endpoint) as client:
        client.wait_ready()
        client.open("a", [1, 2, 3], num_cached_tokens=math.inf)
        assert client.propose({"a": []}, k=4) == {"a": toy.continuation([1, 2, 3], 4)}


def test_the_limits_lie_above_a_million_token_prompt_and_1024_requests(toy_service):
    with connect(toy_service("--max-model-len", "1024").endpoint, timeout_ms=120_000) as client:
        client.wait_ready()
        prompts = {tag: [tag % 1000, 2, 3] for tag in range(1023)} | {"huge": [7] * 1_000_000}
        for tag, prompt in prompts.items():
            client.open(tag, prompt)
        drafts = client.propose({tag: [] for tag in prompts}, k=4)
    assert drafts == {tag: toy.continuation(prompt, 4) for tag, prompt in prompts.items()}


@needs_ipv6
@pytest.mark.parametrize(
    ("host", "has_ipv6", "reached_at"),
    [("::", True, ["127.0.0.1", "[::1]"]), ("::", False, ["127.0.0.1"]), ("::1", True, ["[::1]"])],
    ids=["dual stack", "IPv4 only", "IPv6 only"],
)
def test_both_ports_work_on_any_host(host, has_ipv6, reached_at, monkeypatch):
    monkeypatch.setattr("socket.has_dualstack_ipv6", lambda: has_ipv6)
    options = {"host": host, "insecure": True, "memory_only": True}
    with in_this_process(**options) as (port, http_port):
        for address in reached_at:
            connect(f"{address}:{port}", required=True).close()
            assert main(["top", f"http://{address}:{http_port}", "--once"]) == 0
        if has_ipv6:  # a name with both kinds of address
            infos = [(0, 0, 0, "", (each, port)) for each in ("127.0.0.1", "::1")]
            monkeypatch.setattr("socket.getaddrinfo", lambda *args, **kwargs: infos)
            assert main(["control", f"both:{port}", "pause"]) == 0
