"""This release against the earlier ones: what they said on the wire, and the files they wrote.

tests/releases/record.py makes a release's folder.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import msgpack
import pytest

from harness.launch import ROOT
from starsd_vllm.cli import main, serve
from starsd_vllm.protocol import codec
from starsd_vllm.protocol.messages import Answer, Welcome
from tests.releases.record import converse
from tests.support.driver import Request, connect, forget
from tests.support.simulation import World
from tests.support.waiting import eventually

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/wire.json"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def recorded(release, direction):
    frames = json.loads((release / "wire.json").read_text())["frames"]
    return [bytes.fromhex(frame) for way, frame in frames if way == direction]


def version_of(release):
    return codec.decode_from_service(recorded(release, "down")[0]).version


def test_the_service_drafts_for_its_recorded_engine(release):
    world, answers = World(lookahead=False), []
    for frame in recorded(release, "up"):
        world.core.receive(b"peer", "", [frame], world.now)
        while world.core.launch(world.now):
            world.now = world.pass_ends_at
            world.core.collect(world.now)
        answers += [message for _, message in world.core.take_messages(world.now)]
    expected = map(codec.decode_from_service, recorded(release, "down"))
    found, expected = (
        {
            (t.session, t.start): t.guesses
            for m in messages
            if isinstance(m, Answer)
            for t in m.tables
        }
        for messages in (answers, expected)
    )
    assert isinstance(answers[0], Welcome)
    assert len(expected) > 8
    assert found == expected
    assert not world.core.sessions


def test_the_client_drafts_from_its_recorded_service(release):
    drafts = json.loads((release / "wire.json").read_text())["drafts"]
    assert converse(recorded(release, "down"), version_of(release))[1] == drafts


@pytest.mark.parametrize("direction", ["up", "down"])
def test_our_messages_have_all_that_it_reads(release, direction):
    """It ignores the keys, and the last items of records, that it does not know."""

    def covers(new, old):
        if isinstance(old, dict):
            return all(key in new and covers(new[key], old[key]) for key in old)
        if isinstance(old, list):
            return len(new) >= len(old) and all(map(covers, new, old))
        return type(new) is type(old) or {type(new), type(old)} == {int, float}

    frames, _ = converse(version=version_of(release))
    ours = [bytes.fromhex(frame) for way, frame in frames if way == direction]
    for new, old in zip(ours, recorded(release, direction), strict=True):
        assert covers(msgpack.unpackb(new), msgpack.unpackb(old))


@pytest.mark.slow
def test_its_code_works_with_ours_over_sockets_in_both_directions(
    release, toy_service, memory_service, tmp_path
):
    commit = (release / "commit").read_text().strip()
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {commit}")
    subprocess.run(["tar", "-xC", tmp_path], input=archive.stdout, check=True)
    assert main(["keygen", str(tmp_path / "keys"), "--tenant", "a"]) == 0
    keys, key = ["--keys", tmp_path / "keys"], str(tmp_path / "keys/a.key")

    theirs, ours = toy_service(*keys, cwd=tmp_path), toy_service(*keys)
    with connect([theirs.endpoint, ours.endpoint], key_file=key) as client:
        client.wait_ready()
        assert all(Request(client, tag=tag).recovers() for tag in range(6))
        assert all(each.metric("starsd:num_sessions") for each in (theirs, ours))
    with connect(theirs.endpoint, key_file=key, scope="a") as client:
        request = Request(client)
        assert request.recovers()
        assert client.propose({request.tag: []}, k=0) == {request.tag: []}
        client.release(request.tag)
        assert eventually(lambda: not theirs.metric("starsd:num_sessions"))
    assert not theirs.metric("starsd:refusals_total")
    assert forget(theirs.endpoint, "a", "--key-file", key) == 0
    orders = ("pause", "resume")
    assert [main(["control", theirs.endpoint, o, "--key-file", key]) for o in orders] == [1, 0]
    code = f"""
import subprocess, sys
import starsd_vllm
from tests.support.driver import Request, connect
assert starsd_vllm.__file__.startswith({str(tmp_path)!r})
request = Request(connect({ours.endpoint!r}, key_file={key!r}))
assert request.recovers()
for order, outcome in (("pause", request.goes_without), ("resume", request.recovers)):
    words = ["control", {ours.endpoint!r}, order, "--key-file", {key!r}]
    subprocess.run([sys.executable, "-m", "starsd_vllm.cli", *words], cwd={str(ROOT)!r}, check=True)
    assert outcome()
client = connect({memory_service(*keys).endpoint!r}, key_file={key!r}, required=True)
assert Request(client).goes_without()
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, timeout=120)


def test_its_keys_config_and_bench_files_open(release, toy_service, capsys):
    service = toy_service("--keys", release / "keys")
    with connect(service.endpoint, key_file=release / "keys/test.key") as client:
        assert Request(client).recovers()
    serve.add_arguments(parser := argparse.ArgumentParser())
    options = serve.read_options(parser.parse_args(["--config", str(release / "config.yaml")]), {})
    assert (options.max_model_len, options.kv_cache_memory_bytes) == (4096, 4 << 30)
    folder = str(service.log.parent)
    assert main(["plan", str(release / "bench.json"), "--draft-model", folder]) == 0
    assert "N_full" in capsys.readouterr().out
