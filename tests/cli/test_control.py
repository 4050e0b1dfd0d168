"""`starsd control`, against real services."""

import pytest

from harness.launch import free_port
from starsd_vllm.cli import main
from starsd_vllm.protocol.tokens import pack
from starsd_vllm.security.keys import create_tenant
from tests.service.test_memory import TEXT
from tests.support.driver import Request, answer, connect, forget, recalls
from tests.support.waiting import eventually


def test_forget_erases_a_scope_from_each_replica_its_disk_and_the_engines(memory_service, tmp_path):
    folders = [tmp_path / name for name in "ab"]
    replicas = [memory_service("--state-dir", folder) for folder in folders]
    endpoint, others_text = ",".join(each.endpoint for each in replicas), list(range(500, 540))
    (damaged := folders[0] / "memory.gz.damaged-1").write_bytes(pack(TEXT))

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
        assert (on_disk(TEXT), on_disk([7] * 10)) == ([True] * 2, [False] * 2)
        assert not damaged.exists()
        assert recalls(ours, TEXT)

        assert forget(endpoint, "a") == 0
        assert (on_disk(TEXT), on_disk(others_text)) == ([False] * 2, [True] * 2)
        assert [each.metric("starsd:memory_tokens") for each in replicas] == [40] * 2
        assert (recalls(ours, TEXT), recalls(other, others_text)) == (False, True)
        answer(ours, TEXT)
        assert recalls(ours, TEXT)


def test_with_keys_it_erases_only_the_scope_of_the_keys_tenant(memory_service, tmp_path, capsys):
    keys = [create_tenant(tmp_path / "keys", tenant) for tenant in "ab"]
    service = memory_service("--keys", tmp_path / "keys")
    with connect(service.endpoint, scope="a", key_file=keys[0], required=True) as client:
        answer(client, TEXT)
        assert forget(service.endpoint, "a", "--timeout-s", 0.5) == 1
        assert "key_file" in capsys.readouterr().err
        for key, count in ((keys[1], 0), (keys[0], len(TEXT))):
            assert recalls(client, TEXT)
            assert forget(service.endpoint, "a", "--key-file", key) == 0
            assert f"has erased {count} tokens" in capsys.readouterr().out
        assert eventually(lambda: not recalls(client, TEXT))


def test_it_fails_and_names_each_replica_that_it_cannot_reach(memory_service, capsys):
    service, absent = memory_service(), f"127.0.0.1:{free_port()}"
    assert forget(f"{absent},{service.endpoint}", "a", "--timeout-s", 1) == 1
    out, err = capsys.readouterr()
    assert (service.endpoint in out, service.endpoint in err, absent in err) == (True, False, True)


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
            assert ("(paused)" in capsys.readouterr().out) == (order == "pause")


@pytest.mark.parametrize(("flags", "cause"), [(["--scope", "a"], "--scope"), ([], "everywhere")])
def test_pause_fails_rather_than_do_less_than_it_was_told(flags, cause, capsys):
    assert main(["control", f"127.0.0.1:{free_port()}", "pause", "--timeout-s", "0.1", *flags]) == 1
    assert cause in capsys.readouterr().err
