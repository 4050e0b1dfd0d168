"""Keys and tenants, over real sockets."""

import json
import stat

import pytest

from starsd_vllm import StarSDError
from starsd_vllm.cli import main
from starsd_vllm.protocol.tokens import pack
from starsd_vllm.security import keys
from starsd_vllm.security.keys import Tenants, create_tenant
from tests.support.driver import Request, connect
from tests.support.proxy import Proxy
from tests.support.waiting import eventually

PROMPT = list(range(100, 300))


def keygen(folder, tenant):
    assert main(["keygen", str(folder), "--tenant", tenant]) == 0
    return folder / f"{tenant}.key"


@pytest.fixture
def folder(tmp_path):
    keygen(tmp_path / "keys", "alpha")
    return tmp_path / "keys"


def test_key_files_are_private_and_never_overwritten(folder, capsys):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert {stat.S_IMODE(path.stat().st_mode) for path in before} == {0o600}
    assert main(["keygen", str(folder), "--tenant", "alpha"]) == 1
    assert "delete it first" in capsys.readouterr().err
    assert main(["keygen", str(folder), "--tenant", "../outside"]) == 1
    keygen(folder, "beta")
    assert before.items() < {path: path.read_bytes() for path in folder.iterdir()}.items()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_survives_a_trip_through_windows(folder, tmp_path, encoding):
    copy = tmp_path / "copy.key"
    copy.write_bytes((folder / "alpha.key").read_text().replace("\n", "\r\n").encode(encoding))
    assert keys.read_engine_key(copy) == keys.read_engine_key(folder / "alpha.key")


def test_a_wrong_file_is_named_and_no_secret_is_shown(folder, tmp_path):
    data = json.loads((folder / "alpha.key").read_text())
    (tmp_path / "cut").write_text(json.dumps({**data, "secret_key": data["secret_key"][:-1]}))
    (tmp_path / "newer").write_text(json.dumps({**data, "version": 2}))
    (tmp_path / "text").write_text("hello")
    for path, message in {
        folder / keys.SERVICE_FILE: "is the service's own key",
        folder: "cannot read the key file",
        tmp_path / "cut": "no valid secret_key",
        tmp_path / "newer": "newer release",
        tmp_path / "text": "not a key file",
    }.items():
        with pytest.raises(StarSDError, match=message) as caught:
            connect("127.0.0.1:7400", key_file=path)
        assert data["secret_key"][:10] not in str(caught.value)


@pytest.mark.parametrize("encrypted", [True, False])
def test_prompts_are_unreadable_on_the_wire_only_with_keys(toy_service, folder, encrypted):
    service = toy_service(*["--keys", folder] * encrypted)
    key_file = folder / "alpha.key" if encrypted else None
    with Proxy(service.endpoint) as proxy, connect(proxy.endpoint, key_file=key_file) as client:
        assert Request(client, PROMPT).recovers()
        assert (pack(PROMPT[:8]) in proxy.seen) != encrypted


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("missing", "set key_file"),
        ("of another service", "this key_file is from its --keys folder"),
        ("for a service without keys", "this key_file is from its --keys folder"),
        ("not listed", "does not admit this key_file"),
    ],
)
def test_a_bad_key_is_explained(toy_service, folder, tmp_path, case, message):
    key_file = None if case == "missing" else keygen(tmp_path / "others", "alpha")
    if case == "not listed":
        key_file = keygen(folder, "beta").rename(tmp_path / "beta.key")
    service = toy_service(*["--keys", folder] * (case != "for a service without keys"))
    with (
        connect(service.endpoint, key_file=key_file) as client,
        pytest.raises(StarSDError, match=message),
    ):
        client.wait_ready(1)
    assert service.metric("starsd:num_engines") == 0


def test_a_tenant_is_added_and_revoked_while_the_service_runs(toy_service, folder, caplog):
    service = toy_service("--keys", folder)
    with (
        connect(service.endpoint, key_file=folder / "alpha.key") as alpha,
        connect(service.endpoint, key_file=keygen(folder, "beta"), timeout_ms=200) as beta,
    ):
        staying = Request(alpha, PROMPT)
        leaving = Request(beta, PROMPT)
        assert staying.recovers()
        assert leaving.recovers()
        (folder / "beta.key").unlink()
        assert eventually(lambda: service.metric("starsd:num_sessions") == 1)
        assert leaving.goes_without()
        assert "its key_file has been revoked" in caplog.text
        assert staying.step()


def test_the_key_names_the_tenant_and_prefixes_stay_with_it(toy_service, folder):
    keygen(folder, "beta")
    service = toy_service("--keys", folder)
    reused = []
    for tenant in ("alpha", "beta", "alpha"):
        with connect(service.endpoint, key_file=folder / f"{tenant}.key", name="same") as client:
            client.wait_ready()
            client.open("req", PROMPT, num_cached_tokens=len(PROMPT))
            assert client.propose({"req": [1]}, 4)["req"]
        reused.append(service.metric("starsd:reused_tokens_total"))
    assert reused == [0, 0, len(PROMPT) - 1]


def test_no_tenant_counts_as_gone_while_a_key_file_or_the_folder_cannot_be_read(tmp_path):
    key = create_tenant(folder := tmp_path / "keys", "search").rename(folder / "search-old.key")
    tenants = Tenants(folder)
    found = []
    for change in (
        int,
        lambda: key.write_text("{"),
        key.unlink,
        lambda: folder.rename(tmp_path / "x"),
    ):
        change()
        tenants.refresh()
        found.append(tenants.names)
    assert found == [{"search"}, None, set(), None]
