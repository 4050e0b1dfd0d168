"""What exit status 0 of `forget` and of `load` promises, against real services."""

import io
import random
import re
import resource
import shutil
import time

import pytest

from starsd_vllm.cli import main
from starsd_vllm.client.control import Loader
from starsd_vllm.memory.scopes import MAX_INNER_SCOPES
from starsd_vllm.protocol.tokens import pack
from tests.service.test_memory import TEXT
from tests.service.test_state_dir import LATER
from tests.support.driver import answer, connect, forget, recalls
from tests.support.loading import log_flags, record
from tests.support.waiting import eventually


@pytest.fixture
def service(memory_service, tmp_path):
    return memory_service("--state-dir", tmp_path / "state")


def holds(service, num_tokens):
    return eventually(lambda: service.metric("starsd:memory_tokens") == num_tokens)


def test_a_load_after_forget_keeps_older_and_untimed_records_out(service, load, capsys):
    theirs = {"vllm_xargs": {"starsd_scope": "customer-17"}}
    records = [
        record(TEXT, created=time.time() - 60, **theirs),
        record(range(500, 510), **theirs),
        record(range(600, 605)),
    ]
    assert load(service.endpoint, *records) == 0
    assert holds(service, 55)
    assert forget(service.endpoint, "customer-17") == 0
    service.kill()
    service.start().wait_healthy()
    capsys.readouterr()
    records.append(record(LATER, created=time.time(), **theirs))
    assert load(service.endpoint, *records) == 0
    assert holds(service, 45)
    said = capsys.readouterr().out
    assert re.search(r"Skipped 1 record.* line 1: its request began before a `forget`", said)
    assert re.search(r"Skipped 1 record.* line 2: it does not say when", said)
    with connect(service.endpoint, scope="a", required=True) as client:
        assert [recalls(client, each, scope="customer-17") for each in (TEXT, LATER)] == [0, 1]


@pytest.mark.parametrize("typed", [None, b"pepper\n", b"\xef\xbb\xbfpepper\r\n"], ids=repr)
def test_forget_erases_a_salts_text_in_every_scope(service, typed, tmp_path, monkeypatch, capsys):
    if typed:
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed)))
    command = ["control", service.endpoint, "forget", "--no-wait", "--cache-salt"]
    with (
        connect(service.endpoint, scope="a", required=True) as first,
        connect(service.endpoint, scope="b", required=True) as second,
    ):
        answer(first, TEXT, cache_salt="pepper")
        answer(second, TEXT, cache_salt="pepper", scope="customer")
        answer(first, LATER, cache_salt="paprika")
        answer(first, LATER, scope="pepper")
        assert holds(service, 160)
        assert main([*command, "-" if typed else "pepper"]) == 0
        assert holds(service, 80)
        assert not recalls(first, TEXT, cache_salt="pepper")
        assert not recalls(second, TEXT, cache_salt="pepper", scope="customer")
        assert recalls(first, LATER, cache_salt="paprika")
    assert pack(TEXT) not in (tmp_path / "state/memory.gz").read_bytes()
    assert "pepper" not in "".join(capsys.readouterr()) + service.log.read_text()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["forget", "--scope", "a", "--cache-salt", "s"], "either --scope or --cache-salt"),
        (["scopes", "--cache-salt", "s"], "are for forget"),
        (["forget", "--cache-salt", "-"], "has 2 lines"),
        (["forget", "--scope", "a", "--gone", "tcp://b:7400"], "a folder's id"),
    ],
)
def test_an_unclear_order_is_refused(words, cause, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"one\ntwo\n")))
    assert main(["control", "127.0.0.1:1", *words]) == 1
    assert cause in capsys.readouterr().err


def test_a_name_counts_exactly_as_it_is_written(service):
    with connect(service.endpoint, scope=" a", required=True) as client:
        answer(client, TEXT, scope="bob ")
        answer(client, LATER, scope="bob")
        assert holds(service, 80)
        assert forget(service.endpoint, "bob ") == 0
        assert not recalls(client, TEXT, scope="bob ")
        assert recalls(client, LATER, scope="bob")
        assert forget(service.endpoint, "a") == 0
        assert holds(service, 40)
        assert forget(service.endpoint, " a") == 0
        assert holds(service, 0)


def test_without_a_state_dir_no_wait_erases_but_promises_nothing(memory_service, capsys):
    service = memory_service()
    with connect(service.endpoint, scope="a", required=True) as client:
        answer(client, TEXT)
    assert forget(service.endpoint, "a") == 1
    assert holds(service, 0)
    assert "Run this without --no-wait" in capsys.readouterr().err


def test_forget_names_a_stopped_replica_until_it_is_reached_or_gone(
    service, memory_service, tmp_path, capsys
):
    other = memory_service("--state-dir", shutil.copytree(tmp_path / "state", tmp_path / "copy"))
    both = f"{service.endpoint},{other.endpoint}"
    with connect(both, scope="a", required=True) as client:
        answer(client, TEXT)
        assert holds(service, 40)
        assert holds(other, 40)
    for each in (service, other):
        each.stop()
    service.start().wait_healthy()
    assert forget(service.endpoint, "a") == 1
    [folder] = re.findall(f"{other.endpoint}: .* --gone (\\w+)", capsys.readouterr().err)
    other.start().wait_healthy()
    assert forget(both, "a") == 0
    assert holds(other, 0)
    other.stop()
    assert forget(service.endpoint, "a") == 1
    assert forget(service.endpoint, "a", "--gone", folder) == 0
    service.kill()
    assert forget(service.start().wait_healthy().endpoint, "b") == 0


@pytest.mark.parametrize("is_new", [True, False], ids=["a new folder", "the same folder"])
def test_an_order_erases_only_the_older_part_of_what_eval_has_saved(service, tmp_path, is_new):
    with connect(service.endpoint, scope="a", required=True) as client:
        records = [record(TEXT, created=time.time())]
        assert forget(service.endpoint, "a") == 0
        client.wait_ready()
        service.stop()
        if is_new:
            shutil.rmtree(tmp_path / "state")
        records.append(record(LATER, created=time.time()))
        flags = [*log_flags(tmp_path, records), "--state-dir", str(tmp_path / "state")]
        assert main(["eval", *flags]) == 0
        service.start().wait_healthy()
        assert eventually(lambda: recalls(client, LATER))
        assert not recalls(client, TEXT)
        assert holds(service, 40)


def test_what_load_has_confirmed_outlasts_a_kill_and_a_full_disk_fails_it(service, load, capsys):
    for text in (TEXT, LATER):  # The second comes before the next regular save is due.
        assert load(service.endpoint, record(text)) == 0
    service.kill()
    assert holds(service.start().wait_healthy(), 80)
    resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (4096, 4096))
    assert load(service.endpoint, record(list(range(1000)) * 2)) == 1
    assert "has not saved the answers" in capsys.readouterr().err


def test_load_fails_if_other_scopes_leave_it_no_room(memory_service, load, capsys):
    service = memory_service("--memory-tokens", 1000)
    with connect(service.endpoint, scope="b", required=True) as client:
        answer(client, list(range(500)))
    assert load(service.endpoint, record(range(900))) == 1
    assert "shares of --memory-tokens" in capsys.readouterr().err


def test_load_fails_if_there_is_no_room_for_another_salt(memory_service, load, capsys):
    endpoint = memory_service().endpoint
    assert load(endpoint, *(record(TEXT, cache_salt=str(n)) for n in range(MAX_INNER_SCOPES))) == 0
    assert load(endpoint, record(LATER, cache_salt="one more")) == 1
    assert "requests' scopes and salts" in capsys.readouterr().err


@pytest.mark.parametrize("first_load", ["of the old log", "killed"])
def test_a_running_engine_gets_all_of_a_load_that_repeats_an_earlier_one(
    service, load, monkeypatch, first_load
):
    rng = random.Random(0)
    old, new = ([record(rng.choices(range(900), k=1500)) for _ in range(90)] for _ in range(2))
    with connect(service.endpoint, scope="a", required=True) as client:
        answer(client, TEXT)
        if first_load == "killed":
            real = Loader.send

            def die_halfway(loader, chunks, on_progress):
                real(loader, chunks[: len(chunks) // 2], on_progress)
                raise KeyboardInterrupt

            monkeypatch.setattr(Loader, "send", die_halfway)
            assert load(service.endpoint, *new, *old) == 130
            monkeypatch.undo()
        else:
            assert load(service.endpoint, *old) == 0
        assert load(service.endpoint, *new, *old) == 0
        assert eventually(lambda: client._pool.local_log.log.num_tokens == 270_040)
