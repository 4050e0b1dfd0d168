"""The courier as a process."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from harness.launch import ROOT
from tests.engine.test_steps import EXACT, drafts_exactly
from tests.support import toy
from tests.support.slots import Worker
from tests.support.waiting import eventually, has_no_sessions

pytestmark = pytest.mark.slow


@pytest.fixture
def service(toy_service):
    return toy_service("--max-model-len", 256)


@pytest.fixture
def worker(service):
    with Worker(service.endpoint, overlap=True, **EXACT) as worker:
        worker.add("a", [1, 2, 3])
        assert eventually(lambda: drafts_exactly(worker))
        yield worker


def courier_of(worker):
    return psutil.Process(worker.steps.current.courier.pid)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_it_is_small_sleeps_while_the_engine_is_idle_and_ends_with_it(worker, service):
    courier = courier_of(worker)
    memory = courier.memory_info()
    assert memory.rss - memory.shared < 100e6  # its worker has the same libraries
    paths = [area.path for area in courier.memory_maps()]
    assert any("starsd-mailbox" in path for path in paths)
    assert not any("torch" in path or path.startswith("/dev/shm") for path in paths)

    worker.finish("a")
    assert has_no_sessions(service)
    time.sleep(0.2)
    before = courier.num_ctx_switches(), courier.cpu_times()
    time.sleep(1)
    assert (courier.num_ctx_switches(), courier.cpu_times()) == before

    worker.add("b", [4, 5])
    assert eventually(lambda: drafts_exactly(worker))
    worker.steps.close()
    assert has_ended(courier)
    assert has_no_sessions(service)


def test_a_killed_one_is_replaced_and_requests_in_flight_get_drafts_again(worker, caplog):
    for _ in range(2):
        courier = courier_of(worker)
        courier.kill()
        assert eventually(lambda: drafts_exactly(worker) and worker.steps.current.courier.pid)
        assert has_ended(courier)
    assert "the courier ended with status -9" in caplog.text


def test_a_stopped_one_holds_up_one_step_at_most(service):
    with Worker(service.endpoint, overlap=True, **EXACT | {"timeout_ms": 300}) as worker:
        worker.add("a", [1, 2, 3])
        assert eventually(lambda: drafts_exactly(worker))
        (courier := courier_of(worker)).suspend()
        mailbox = worker.steps.current.device.mailbox
        limits = []
        for token in range(12):
            worker.step({"a": [token]})
            limits.append(mailbox.read_step(mailbox.launched).limit_s)
        courier.resume()
        assert limits[1:] == [0] * 11
        assert eventually(lambda: drafts_exactly(worker))


def test_look_ahead_gives_drafts_with_no_wait_at_all(service):
    with Worker(service.endpoint, overlap=True, **EXACT | {"timeout_ms": 0}) as worker:
        worker.add("a", [1, 2, 3])
        history = worker.histories["a"]
        hits = 0
        for _ in range(20):
            draft = worker.step({"a": toy.continuation(history, 2)})["a"]
            hits += draft[:2] == toy.continuation(history, 2)
            time.sleep(0.05)
        assert hits >= 8
        assert service.metric("starsd:awaited_drafts_total") == 0


KILLED_WORKER = """
import os, sys, time
from tests.support.slots import Worker
worker = Worker(sys.argv[1], overlap=True)
if not (fork := os.fork()):  # which keeps the courier's pipe open
    time.sleep(60)
print(worker.steps.current.courier.pid, fork, flush=True)
time.sleep(60)
"""


def test_it_ends_when_its_worker_is_killed(service):
    command = [sys.executable, "-c", KILLED_WORKER, service.endpoint]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as worker:
        courier_pid, fork_pid = map(int, worker.stdout.readline().split())
        courier = psutil.Process(courier_pid)
        worker.kill()
        try:
            assert eventually(lambda: has_ended(courier), 10)
        finally:
            os.kill(fork_pid, signal.SIGKILL)
