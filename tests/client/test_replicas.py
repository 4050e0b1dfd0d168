"""Several real services, with the toy model."""

import random
import signal
import socket
import threading
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.launch import free_port
from starsd_vllm import StarSDError
from tests.support import toy
from tests.support.driver import Request, connect
from tests.support.waiting import eventually


def num_sessions(services):
    return [service.metric("starsd:num_sessions") for service in services]


def test_the_sessions_of_a_killed_replica_move(toy_service):
    services = [toy_service() for _ in range(2)]
    with connect([service.endpoint for service in services], timeout_ms=500) as client:
        client.wait_ready()
        requests = [Request(client, [tag, 2, 3], tag) for tag in range(8)]
        assert all(request.recovers() for request in requests)
        assert min(num_sessions(services)) >= 2
        services[0].kill()
        assert all(request.recovers() for request in requests)
        assert num_sessions(services[1:]) == [8]


def test_on_sigterm_a_replica_fails_its_probe_serves_its_sessions_and_then_stops(toy_service):
    service = toy_service("--drain-timeout-s", 600)
    with connect(service.endpoint) as client:
        request = Request(client)
        assert request.recovers()
        service.signal(signal.SIGTERM)
        assert eventually(lambda: request.step() and service.status()["state"] == "draining")
        with pytest.raises(urllib.error.HTTPError, match="503"):
            service.get("/health")
        assert all(request.step() for _ in range(20))
    assert service.process.wait(30) == 0


@pytest.mark.slow
def test_nine_steps_in_ten_have_model_drafts_through_a_rolling_restart(toy_service):
    services = [toy_service("--drain-timeout-s", 1) for _ in range(3)]

    def roll():
        for service in services:
            service.signal(signal.SIGTERM)
            assert service.process.wait(30) == 0
            service.start().wait_healthy()
            assert eventually(lambda service=service: service.metric("starsd:num_sessions"))

    rng = random.Random(0)
    histories = {}
    drafts = {}
    whole_steps = []
    endpoints = ",".join(service.endpoint for service in services)
    with connect(endpoints, timeout_ms=500) as client, ThreadPoolExecutor() as pool:
        client.wait_ready()
        rolling = pool.submit(roll)
        while not rolling.done():
            for tag in range(12):
                # Three requests never end, and so outlast the draining.
                if tag not in histories or (tag >= 3 and rng.random() < 0.05):
                    histories[tag] = rng.sample(range(1000), 20)
                    drafts[tag] = []
                    client.open(tag, histories[tag])
            new = {tag: toy.verify(histories[tag], drafts[tag], rng) for tag in histories}
            drafts = client.propose(new, k=4)
            for tag, history in histories.items():
                history += new[tag]
                assert drafts[tag] == toy.continuation(history, len(drafts[tag]))
            whole_steps.append(all(len(draft) == 4 for draft in drafts.values()))
            time.sleep(0.02)
        rolling.result()
    assert sum(whole_steps) >= 0.9 * len(whole_steps)


class TestAHostName:
    @pytest.fixture
    def dns(self, monkeypatch):
        """The hosts that drafts.test has. A lookup hangs while `open` is clear."""

        class Zone:
            hosts = ()
            open = threading.Event()

        def look_up(host, port, **options):
            assert threading.current_thread() is not threading.main_thread()
            Zone.open.wait()
            if not Zone.hosts:
                raise socket.gaierror("no such name")
            return [info for each in Zone.hosts for info in real(each, port, **options)]

        real = socket.getaddrinfo
        monkeypatch.setattr(
            socket,
            "getaddrinfo",
            lambda host, *a, **k: (look_up if host == "drafts.test" else real)(host, *a, **k),
        )
        monkeypatch.setattr("starsd_vllm.client.endpoint.REFRESH_S", 0.05)
        Zone.open.set()
        yield Zone
        Zone.open.set()

    def test_is_resolved_again_and_never_in_a_step(self, toy_service, dns, caplog):
        port = free_port()
        first, second = (toy_service(port=port, host=f"127.0.0.{i}") for i in (1, 2))
        dns.hosts = ["127.0.0.1"]
        with connect(f"drafts.test:{port}", timeout_ms=500) as client:

            def sessions_after_new_requests():
                for tag in range(6):
                    Request(client, [tag, 2, 3], tag).step()
                return num_sessions((first, second))

            assert eventually(lambda: sessions_after_new_requests() == [6, 0])
            dns.hosts = ["127.0.0.1", "127.0.0.2"]
            assert eventually(lambda: all(sessions_after_new_requests()))
            dns.hosts = ["127.0.0.2"]
            assert eventually(lambda: sessions_after_new_requests() == [0, 6])
            dns.hosts = []
            assert eventually(lambda: Request(client).step() and "not resolve" in caplog.text)
            dns.open.clear()
            time.sleep(0.1)
            assert Request(client).recovers()

    def test_that_does_not_resolve_is_named(self, dns):
        with connect("drafts.test:7400") as client, pytest.raises(StarSDError, match="not resolve"):
            client.wait_ready(0.3)
