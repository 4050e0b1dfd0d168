"""Real processes and sockets. `Request.step` checks every draft, whatever goes wrong."""

import os
import signal
import subprocess
import sys
import time

import msgpack
import pytest
import zmq

from harness.launch import free_port
from starsd_vllm.client import link
from starsd_vllm.protocol import codec, columns
from starsd_vllm.protocol.messages import VERSION, Hello, Open, Refusal, Step
from starsd_vllm.protocol.tokens import pack
from tests.support import toy
from tests.support.driver import Request, connect
from tests.support.proxy import Proxy
from tests.support.waiting import eventually, has_no_sessions


def test_a_service_that_is_absent_killed_and_then_another_model(toy_service, caplog):
    port = free_port()
    with connect(f"127.0.0.1:{port}", timeout_ms=200) as client:
        request = Request(client)
        assert request.goes_without()
        service = toy_service(port=port)
        assert request.recovers()
        service.kill()
        assert request.goes_without()
        service = toy_service(model="other-toy", port=port)
        assert eventually(lambda: request.step() or "give tokens different ids" in caplog.text)
        assert not request.draft
        service.kill()
        service = toy_service(port=port)
        assert request.recovers()
    assert has_no_sessions(service)


@pytest.mark.slow
def test_an_engine_whose_steps_outlast_the_silence_limit_still_connects(toy_service, monkeypatch):
    monkeypatch.setattr(link, "SILENCE_S", 0.3)
    with Proxy(toy_service().endpoint) as proxy:
        proxy.round_trip_s = 0.02  # so that a new socket cannot send at once
        with connect(proxy.endpoint) as client:
            request = Request(client)
            assert eventually(lambda: time.sleep(0.5) or request.step(), 10)


def test_a_paused_service(toy_service):
    service = toy_service()
    with connect(service.endpoint, timeout_ms=200) as client:
        request = Request(client)
        assert request.recovers()
        service.signal(signal.SIGSTOP)
        assert request.goes_without()
        for _ in range(3000):  # more than the queues hold
            request.step()
        service.signal(signal.SIGCONT)
        assert request.recovers()
    assert has_no_sessions(service)


def test_an_exception_in_a_pass_costs_no_other_engine_and_logs_no_token(toy_service):
    service = toy_service()
    with connect(service.endpoint) as good, connect(service.endpoint, timeout_ms=200) as bad:
        request = Request(good)
        assert request.recovers()
        bad.wait_ready()
        assert Request(bad, [1, toy.POISON, 2, 3]).goes_without()
        assert request.recovers()
    assert service.metric("starsd:failed_passes_total") >= 1
    assert "A pass failed with RuntimeError" in service.log.read_text()
    assert str(toy.POISON) not in service.log.read_text()
    assert has_no_sessions(service)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["slow", "cut", "half-open"])
def test_a_bad_link(toy_service, fault):
    service = toy_service("--session-timeout-s", 2)
    with Proxy(service.endpoint) as proxy, connect(proxy.endpoint, timeout_ms=100) as client:
        request = Request(client)
        assert request.recovers()
        if fault == "slow":
            proxy.round_trip_s = 0.6
            assert request.goes_without()
            proxy.round_trip_s = 0
        elif fault == "cut":
            proxy.cut()
        else:
            proxy.make_half_open()
            assert request.goes_without()
        assert request.recovers()
    assert has_no_sessions(service)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_the_sessions_of_a_killed_or_paused_engine_expire(toy_service, number):
    service = toy_service("--session-timeout-s", 0.5)
    code = f"""
from tests.support.driver import Request, connect
request = Request(connect({service.endpoint!r}))
print(request.recovers(), flush=True)
while True:
    request.step()
    request.history = request.history[-3:]
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as engine:
        try:
            assert engine.stdout.readline() == b"True\n"
            os.kill(engine.pid, number)
            assert has_no_sessions(service)
            if number == signal.SIGSTOP:
                os.kill(engine.pid, signal.SIGCONT)
                assert eventually(lambda: service.metric("starsd:num_sessions") == 1)
        finally:
            engine.kill()


class TestOneBadEngine:
    @pytest.fixture
    def service(self, toy_service):
        service = toy_service("--session-timeout-s", 2)
        with connect(service.endpoint) as client:
            request = Request(client)
            assert request.recovers()
            yield service
            assert request.recovers()
        assert has_no_sessions(service)
        assert "Traceback" not in service.log.read_text()

    @pytest.fixture
    def dealer(self, service):
        with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
            dealer.linger = 0
            dealer.rcvtimeo = 30_000
            dealer.rcvhwm = 1
            dealer.connect(service.endpoint)
            name = 'evil\n\x1b[31m"} 1\n' + "x" * 500
            hello = Hello(VERSION, b"12345678", name, 1, "toy", toy.VOCABULARY.fingerprint())
            dealer.send(codec.encode(hello))
            dealer.recv()
            yield dealer

    def test_that_never_reads_its_answers(self, service, dealer):
        opens = [Open(i, pack([i, 2, 3]), 0, 0, 0) for i in range(300)]
        dealer.send(codec.encode(Step(opens=opens)))
        updates = columns.write_updates(range(300), [3] * 300, [b""] * 300, [None] * 300)
        step = Step(updates=updates, k=16, due_s=100)
        for _ in range(1000):
            dealer.send(codec.encode(step))
        assert eventually(lambda: service.metric("starsd:awaited_drafts_total") >= 300_000, 120)

    def test_that_sends_junk(self, service, dealer):
        frames = [
            b"junk",
            b"\x91" * 10_000,
            msgpack.packb({"type": "step", "opens": 5}),
            codec.encode(Step(opens=[Open(1, b"odd", 0, 0, 0)])),
            codec.encode(Step(opens=[Open(1, pack(range(5000)), 0, 0, 0)])),
        ]
        for frame in frames:
            dealer.send_multipart([frame, b"a part too many"])
            while not isinstance(reply := codec.decode_from_service(dealer.recv()), Refusal):
                pass
            assert reply.code == "protocol"
        dealer.send(b"\x00" * (9 << 20))  # ZeroMQ drops the connection
        assert service.metric("starsd:refusals_total") == len(frames)

    def test_whose_name_is_not_plain_text(self, service, dealer):
        [name] = [name for name in service.status()["engines"] if name.startswith("evil")]
        assert name.isprintable()
        assert len(name) < 100
        assert service.metric("starsd:engine_silent_seconds", engine=name) > 0
        assert "\x1b" not in service.log.read_text()
