"""One real engine writes an answer, and another, of two tensor-parallel ranks, drafts from it.

The service has no model and `ngram` is off, so a request is fast only if an answer drafts for it.
"""

import contextlib
import signal
import time
from types import SimpleNamespace

import psutil
import pytest

from harness.launch import Service
from starsd_vllm.cli import main
from starsd_vllm.protocol.cutoffs import LEASE_S
from tests.engine.tiny import generate, greedy, prompt, start_engine
from tests.support.waiting import eventually, settled_memory

pytestmark = pytest.mark.vllm
OPTIONS = {"scope": "tests", "ngram": False}
# The tests ask for an answer in parts of this many tokens.
PART = 14


@pytest.fixture(scope="module")
def rig(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("log")
    target = models / "target"
    with contextlib.ExitStack() as stack:
        flags = "--memory-only", "--state-dir", folder / "state"
        service = stack.enter_context(Service(*flags, log=folder / "service.log"))

        def start(name, *flags, **options):
            more = {"log": folder / f"{name}.log", "options": OPTIONS | options}
            return stack.enter_context(
                start_engine("0.36", target, service.endpoint, *flags, **more)
            )

        writer = start("writer")
        reader = start("reader", "--tensor-parallel-size", 2, overlap=True)
        for server in (service, writer, reader):
            server.wait_healthy()
        assert eventually(lambda: service.metric("starsd:num_engines") == 2)
        yield SimpleNamespace(service=service, writer=writer, reader=reader, target=target)


@contextlib.contextmanager
def half_written(rig, text):
    """Freeze the writer in the middle of its answer to this prompt, while the block runs."""
    before = settled_memory(rig.service)
    with rig.writer.client().completions.create(
        model="tiny",
        prompt=text,
        max_tokens=600,
        temperature=0,
        stream=True,
        extra_body={"ignore_eos": True},
    ):
        assert eventually(lambda: rig.service.metric("starsd:memory_tokens") > before + 4 * PART)
        rig.writer.signal(signal.SIGSTOP)
        try:
            assert settled_memory(rig.service) < before + 600
            yield
        finally:
            rig.writer.signal(signal.SIGCONT)


def is_recalled(engine, target, text, part):
    """Ask for one part of a prompt's answer, and return whether an earlier answer drafted it.

    A test asks for a later part each time, so that the engine has not written that part itself.
    This also checks the output, which ranks with different drafts would change.
    """
    [answer] = greedy(target, [text], (part + 1) * PART)
    before = engine.speculation()
    assert generate(engine, text + answer[:-PART], PART) == [answer[-PART:]]
    return engine.tokens_per_step(since=before) > 2.5


def test_both_ranks_follow_an_answer_in_flight_and_a_forget(rig):
    text = prompt(20, "forgotten")
    with half_written(rig, text):
        assert is_recalled(rig.reader, rig.target, text, 0)
        assert main(["control", rig.service.endpoint, "forget", "--scope=tests", "--no-wait"]) == 0
        assert not is_recalled(rig.reader, rig.target, text, 1)
    assert not is_recalled(rig.reader, rig.target, text, 2)  # The writer has not restored it.


def test_an_answer_in_flight_drafts_without_the_service_until_the_lease_ends(rig):
    text = prompt(20, "leased")
    with half_written(rig, text):
        assert is_recalled(rig.reader, rig.target, text, 0)
        rig.service.stop()
        stopped_at = time.monotonic()
        assert is_recalled(rig.reader, rig.target, text, 1)
    assert "starsd failed" not in rig.reader.log.read_text() + rig.writer.log.read_text()
    rig.writer.kill()
    time.sleep(max(stopped_at + LEASE_S + 1 - time.monotonic(), 0))
    assert not is_recalled(rig.reader, rig.target, text, 2)


@pytest.mark.parametrize("overlap", [True, pytest.param(False, marks=pytest.mark.matrix)])
def test_with_no_endpoint_an_engine_drafts_alone_and_starts_no_courier(models, tmp_path, overlap):
    target = models / "target"
    text = prompt(20, "alone")
    more = {"log": tmp_path / "log", "options": OPTIONS | {"overlap": overlap}}
    with start_engine("0.36", target, "", **more) as engine:
        engine.wait_healthy()
        assert [is_recalled(engine, target, text, 0) for _ in range(2)] == [False, True]
        children = psutil.Process(engine.process.pid).children(recursive=True)
        assert not [each for each in children if "starsd_vllm.mailbox" in each.cmdline()]
