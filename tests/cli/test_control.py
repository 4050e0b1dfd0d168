"""`starsd control`, against real services."""

import random
import re

import psutil
import pytest

from harness.launch import free_port
from starsd_vllm.cli import main
from starsd_vllm.protocol.tokens import pack
from starsd_vllm.security.keys import create_tenant
from tests.cli.reading import tables_in
from tests.service.test_memory import TEXT
from tests.support.driver import Request, answer, connect, forget, in_this_process, recalls
from tests.support.loading import record
from tests.support.slots import Worker
from tests.support.waiting import eventually


def test_forget_erases_a_scope_from_each_replica_its_disk_and_the_engines(memory_service, tmp_path):
    folders = [tmp_path / name for name in "ab"]
    replicas = [memory_service("--state-dir", folder) for folder in folders]
    endpoint = ",".join(each.endpoint for each in replicas)
    others_text = list(range(500, 540))
    damaged = folders[0] / "memory.gz.damaged-1"
    damaged.write_bytes(pack(TEXT))

    def on_disk(text):
        return [pack(text) in (folder / "memory.gz").read_bytes() for folder in folders]

    with connect(endpoint, scope="a") as ours, connect(endpoint, scope="b") as other:
        assert eventually(
            lambda: (
                [recalls(c, TEXT) for c in (ours, other)]
                and all(each.metric("starsd:num_engines") == 2 for each in replicas)
            )
        )
        answer(ours, TEXT)
        answer(ours, [7] * 10, scope="customer-17")
        answer(other, others_text)
        assert eventually(lambda: [r.metric("starsd:memory_tokens") for r in replicas] == [90] * 2)
        assert forget(endpoint, "customer-17") == 0
        assert on_disk(TEXT) == [True] * 2
        assert on_disk([7] * 10) == [False] * 2
        assert not damaged.exists()
        assert recalls(ours, TEXT)

        assert forget(endpoint, "a") == 0
        assert on_disk(TEXT) == [False] * 2
        assert on_disk(others_text) == [True] * 2
        assert [each.metric("starsd:memory_tokens") for each in replicas] == [40] * 2
        assert not recalls(ours, TEXT)
        assert recalls(other, others_text)
        answer(ours, TEXT)
        assert recalls(ours, TEXT)


def test_with_keys_it_erases_only_the_scope_of_the_keys_tenant(memory_service, tmp_path, capsys):
    keys = [create_tenant(tmp_path / "keys", tenant) for tenant in "ab"]
    service = memory_service("--keys", tmp_path / "keys", "--state-dir", tmp_path / "state")
    with connect(service.endpoint, scope="a", key_file=keys[0], required=True) as client:
        answer(client, TEXT)
        assert forget(service.endpoint, "a", "--timeout-s", 0.5) == 1
        assert "key_file" in capsys.readouterr().err
        for key, said in ((keys[1], "another tenant's --key-file"), (keys[0], "erased 40 tokens")):
            assert recalls(client, TEXT)
            assert forget(service.endpoint, "a", "--key-file", key) == 0
            assert said in "".join(capsys.readouterr())
        assert eventually(lambda: not recalls(client, TEXT))


@pytest.mark.slow
def test_it_waits_out_the_lease_and_then_a_cut_off_engine_has_erased_its_copy(
    memory_service, capsys
):
    """The service has restarted with no state, at an address that the engines do not know."""
    lost = memory_service()
    with (
        connect(lost.endpoint, scope="a", required=True, timeout_ms=0) as client,
        Worker(lost.endpoint, overlap=True, scope="a", ngram=False, timeout_ms=0) as worker,
    ):

        def worker_says(tokens):
            worker.add("request", [1, 2, 3])
            draft = worker.step({"request": tokens})["request"]
            worker.finish("request")
            return draft

        answer(client, TEXT)
        worker_says(TEXT)
        assert eventually(lambda: worker_says(TEXT[:20]) == TEXT[20:24])
        courier = psutil.Process(worker.steps.current.courier.pid)
        courier.suspend()
        lost.kill()
        assert [answer(client, [], TEXT[:20]), worker_says(TEXT[:20])] == [TEXT[20:24]] * 2
        assert main(["control", memory_service().endpoint, "forget", "--scope", "a"]) == 0
        assert re.search("Waiting out the lease: [1-9][0-9]%", capsys.readouterr().err)
        # Neither has been called since.
        local_log = client._pool.local_log
        drafter = worker.steps.current.device.drafter
        assert local_log.log.num_tokens == 0
        assert not local_log.indexer.index._text[0].any()
        assert not drafter.words[: drafter.capacity].any()
        assert [answer(client, [], TEXT[:20]), worker_says(TEXT[:20])] == [[], [0] * 4]
        courier.resume()


def test_text_from_before_the_keys_is_erased_and_a_tenants_text_is_named_without_them(
    memory_service, tmp_path, capsys
):
    key = create_tenant(tmp_path / "keys", "ours")
    state = ["--state-dir", tmp_path / "state"]
    keys = ["--keys", tmp_path / "keys"]
    with (
        memory_service(*state) as service,
        connect(service.endpoint, scope="a", required=True) as c,
    ):
        answer(c, TEXT)
    with memory_service(*state, *keys) as service:
        assert forget(service.endpoint, "a", "--key-file", key) == 0
        assert "erased 40 tokens, 40 of them from before it had --keys" in capsys.readouterr().out
        assert pack(TEXT) not in (tmp_path / "state/memory.gz").read_bytes()
        with connect(service.endpoint, scope="a", key_file=key, required=True) as client:
            answer(client, TEXT)
    assert forget(memory_service(*state).endpoint, "a") == 1
    assert "saved under --keys" in capsys.readouterr().err


@pytest.mark.slow
def test_a_revoked_tenants_text_leaves_the_disk_even_if_the_service_was_down(tmp_path, monkeypatch):
    monkeypatch.setattr("starsd_vllm.service.orders.REVOKED_S", 0.2)
    keys = {tenant: create_tenant(tmp_path / "keys", tenant) for tenant in "ab"}
    texts = {"a": TEXT, "b": list(range(500, 540))}
    saved = tmp_path / "state/memory.gz"
    options = {"memory_only": True, "keys": tmp_path / "keys", "state_dir": tmp_path / "state"}
    with in_this_process(**options) as (port, _):
        for tenant, key in keys.items():
            with connect(f"127.0.0.1:{port}", scope="a", key_file=key, required=True) as c:
                answer(c, texts[tenant])
    assert all(pack(text) in saved.read_bytes() for text in texts.values())
    keys["a"].unlink()
    with in_this_process(**options):
        assert eventually(lambda: pack(TEXT) not in saved.read_bytes())
    assert pack(texts["b"]) in saved.read_bytes()


def test_it_fails_and_names_each_replica_that_it_cannot_reach(memory_service, tmp_path, capsys):
    service = memory_service("--state-dir", tmp_path)
    absent = f"127.0.0.1:{free_port()}"
    assert forget(f"{absent},{service.endpoint}", "a", "--timeout-s", 1) == 1
    out, err = capsys.readouterr()
    assert service.endpoint in out
    assert service.endpoint not in err
    assert absent in err


@pytest.mark.parametrize("words", [[], ["--scope", "x" * 129]])
def test_it_needs_a_scopes_name(words, capsys):
    assert main(["control", "127.0.0.1:1", "forget", *words]) == 1
    assert "--scope" in capsys.readouterr().err


def test_pause_and_resume_reach_each_replica_and_show_in_top(toy_service, capsys):
    replicas = [toy_service() for _ in range(2)]
    endpoint = ",".join(each.endpoint for each in replicas)
    with connect(endpoint) as client:
        request = Request(client)
        for order, outcome in (("pause", request.goes_without), ("resume", request.recovers)):
            assert main(["control", endpoint, order]) == 0
            assert capsys.readouterr().out.count(f"has {order}d") == 2
            assert outcome()
            assert main(["top", replicas[0].url, "--once"]) == 0
            assert ("is paused." in capsys.readouterr().out) == (order == "pause")


@pytest.mark.parametrize(("flags", "cause"), [(["--scope", "a"], "--scope"), ([], "everywhere")])
def test_pause_fails_rather_than_do_less_than_it_was_told(flags, cause, capsys):
    assert main(["control", f"127.0.0.1:{free_port()}", "pause", "--timeout-s", "0.1", *flags]) == 1
    assert cause in capsys.readouterr().err


def test_the_operator_pauses_all_tenants_with_the_services_key_and_a_kill_does_not_end_that(
    memory_service, tmp_path, capsys
):
    def control(*words):
        return main(["control", service.endpoint, *map(str, words), "--timeout-s", "2"])

    key = create_tenant(tmp_path / "keys", "a")
    own = tmp_path / "keys/service.secret"
    service = memory_service("--keys", key.parent, "--state-dir", tmp_path / "state")
    renamed = tmp_path / "tenant.secret"
    renamed.write_bytes(key.read_bytes())
    for wrong in (key, renamed):
        assert control("pause", "--all-tenants", "--key-file", wrong) == 1
    assert service.status()["paused"] == []
    assert control("pause", "--all-tenants", "--key-file", own) == 0
    service.kill()
    assert service.start().wait_healthy().status()["paused"] == ["all tenants"]
    assert control("resume", "--key-file", key) == 1
    assert "paused for all tenants" in capsys.readouterr().err
    assert main(["top", service.url, "--once"]) == 0
    assert "is paused for a, all tenants." in capsys.readouterr().out
    assert control("resume", "--all-tenants", "--key-file", own) == 0
    assert service.status()["paused"] == []


def test_scopes_lists_a_tenants_own_by_name_after_a_restart_and_shows_no_salt(
    memory_service, tmp_path, capsys
):
    def listed(*flags):
        assert (
            main(["control", service.endpoint, "scopes", "--key-file", str(keys[0]), *flags]) == 0
        )
        return [row for table in tables_in(capsys.readouterr().out) for row in table]

    keys = [create_tenant(tmp_path / "keys", tenant) for tenant in "ab"]
    service = memory_service("--keys", tmp_path / "keys", "--state-dir", tmp_path / "state")
    for key, scope in zip(keys, ("[/sql]", "theirs"), strict=True):
        with connect(service.endpoint, scope=scope, key_file=key, required=True) as client:
            answer(client, TEXT)
            answer(client, [7] * 10, scope="customer-17")
            answer(client, [8] * 5, cache_salt="secret")
    [row] = listed()
    expected = {"scope": "[/sql]", "tokens": "55", "engines": "1", "requests' scopes": "1"}
    assert row.items() >= expected.items()
    assert re.fullmatch(r"\d+s", row["oldest"])
    service.stop()
    service.start().wait_healthy()
    [row] = listed()
    assert row.items() >= {"scope": "[/sql]", "tokens": "55", "engines": "0"}.items()
    assert [row["tokens"] for row in listed("--scope", "customer-17")] == ["10"]
    assert listed("--scope", "secret") == listed("--scope", "theirs") == []


def test_load_fills_each_replica_and_a_running_engine_once_and_as_an_engine_would(
    memory_service, load
):
    rng = random.Random(0)
    replicas = [memory_service() for _ in range(2)]
    endpoint = ",".join(each.endpoint for each in replicas)
    texts = [rng.choices(range(3, 900), k=1500) for _ in range(100)]
    hidden = [rng.choices(range(3, 900), k=40) for _ in range(3)]
    fields = {"store": False}, {"vllm_xargs": {"starsd": "off"}}, {"cache_salt": "s"}
    records = [record(text, **each) for text, each in zip(hidden, fields, strict=True)]
    with connect(endpoint, scope="a", required=True) as client:
        answer(client, TEXT)
        for _ in range(2):
            assert load(endpoint, *records, *map(record, texts)) == 0
            assert [r.metric("starsd:memory_tokens") for r in replicas] == [150_080] * 2
        assert eventually(lambda: client._pool.local_log.log.num_tokens == 150_080)  # with no call
        assert all(recalls(client, text) for text in texts[::33])
        assert not any(recalls(client, text) for text in hidden)
        assert recalls(client, hidden[-1], cache_salt="s")


def test_a_load_that_cannot_be_whole_changes_nothing(memory_service, load, capsys):
    small = memory_service("--memory-tokens", 100)
    paused = memory_service()
    assert main(["control", paused.endpoint, "pause"]) == 0
    for more, records, tail, cause in [
        ("", [record(TEXT)] * 3, "", "--max-turns"),
        ("", [record(TEXT)], '\n{"prompt_token_ids": [1', "unusable"),
        ("", [record(TEXT, model=name) for name in "ab"], "", "--served-model-name"),
        ("", [record(TEXT, model="a-lora-adapter")], "", "--served-model-name"),
        (f",{paused.endpoint}", [record(TEXT)], "", "is paused"),
    ]:
        assert load(small.endpoint + more, *records, tail=tail) == 1
        assert cause in capsys.readouterr().err
    assert small.metric("starsd:memory_tokens") == 0
