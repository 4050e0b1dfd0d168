"""A request's life cycle in the worker: admitted, preempted, resumed in another slot, finished."""

from unittest import mock

import pytest

from starsd_vllm.client.session import Access
from starsd_vllm.engine import steps
from starsd_vllm.engine.mailbox_step import MailboxStep
from starsd_vllm.engine.request_table import RequestTable
from starsd_vllm.mailbox import device, self_check
from tests.support import slots
from tests.support.slots import Worker


@pytest.fixture
def worker():
    """A worker with the blocking step, a scope and no service."""
    with Worker(None, overlap=False, scope="a") as worker:
        yield worker


@pytest.fixture
def mailbox_worker():
    """A worker with the mailbox step, whose device only records its calls."""
    with (
        mock.patch.object(device, "Device"),
        mock.patch.object(self_check, "check"),
        Worker(None, overlap=True) as worker,
    ):
        assert isinstance(worker.steps.current, MailboxStep)
        yield worker


def preempt(worker, req_id):
    """vLLM frees the slot, and does not tell the speculator. Return the request's history."""
    return worker.slots.remove(req_id)


def slot_calls(worker):
    """Return the device's `begin` and `end` calls since the last look, each with its slot."""
    recorder = worker.steps.current.device
    calls = [(name, args[0]) for name, args, _ in recorder.method_calls if name in ("begin", "end")]
    recorder.reset_mock()
    return calls


def test_a_request_has_one_record_until_it_finishes():
    requests = RequestTable()
    first = requests.add("a", 0)
    other = requests.add("takes its slot", 0)
    assert (first.slot, other.slot) == (None, 0)

    assert requests.add("a", 1) is first
    assert (first.slot, other.slot) == (1, 0)

    assert requests.finish(["never added", "a"]) == [first]
    assert list(requests) == [other]
    assert requests.add("a", 1) is not first


def test_a_resumed_request_keeps_its_age_and_its_answers_id_and_a_reused_id_does_not(worker):
    worker.add("a", [1, 2, 3], queued_s=30)
    first = worker.requests.get("a").admission
    history = preempt(worker, "a")
    worker.add("takes its slot", [4])
    worker.add("a", history)
    resumed = worker.requests.get("a").admission
    assert (resumed.began_at, resumed.answer) == (first.began_at, first.answer)

    worker.finish("a")
    worker.add("a", [1, 2, 3])
    later = worker.requests.get("a").admission
    assert later.began_at >= first.began_at + 30
    assert later.answer != first.answer


def test_an_id_that_is_added_again_is_drafted_from_its_new_history(worker, monkeypatch):
    """vLLM 0.34 passes no tokens with a request, so the next step must open the session again."""
    monkeypatch.setattr(slots, "new_request", lambda tokens: None)
    worker.add("a", [7, 8])
    assert worker.step({"a": [7]}) == {"a": [8, 7, 8, 7]}
    preempt(worker, "a")
    worker.add("a", [5, 6, 9])
    assert worker.step({"a": [5]}) == {"a": [6, 9, 5, 6]}


def test_the_mailbox_ends_a_slot_only_for_the_request_that_holds_it(mailbox_worker):
    worker = mailbox_worker
    worker.add("a", [1])
    worker.add("b", [1])
    preempt(worker, "a")
    preempt(worker, "b")
    assert slot_calls(worker) == [("begin", 0), ("begin", 1)]

    worker.add("a", [1])  # It gets the slot of "b", and leaves its own.
    assert slot_calls(worker) == [("end", 0), ("begin", 1)]
    worker.steps.finish(worker.requests.finish({"b"}))
    assert slot_calls(worker) == []
    worker.finish("a")
    assert slot_calls(worker) == [("end", 1)]


def test_a_local_request_is_counted_while_it_holds_a_slot(worker):
    worker.add("local", [1], starsd="off")
    assert worker.requests.num_local == 1
    preempt(worker, "local")
    worker.add("takes its slot", [1])
    assert worker.requests.num_local == 0
    worker.add("local", [1], starsd="off")
    assert worker.requests.num_local == 1
    worker.finish("local")
    assert worker.requests.num_local == 0


def test_after_a_fault_a_request_still_takes_over_its_slot_and_has_no_access(mailbox_worker):
    worker = mailbox_worker
    worker.add("earlier", [1])
    preempt(worker, "earlier")
    with (
        mock.patch.object(steps, "admit", side_effect=ZeroDivisionError),
        pytest.raises(ZeroDivisionError),  # which the speculator's guard would catch
    ):
        worker.add("a", [2])
    slot, admission, _ = worker.steps.current.device.begin.call_args.args
    assert (slot, admission.access) == (0, Access.NONE)
    assert worker.requests.get("earlier").slot is None
