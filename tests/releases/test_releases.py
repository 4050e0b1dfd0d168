"""This release against the earlier ones: the files that they wrote, and their code."""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness.launch import ROOT
from starsd_vllm import StarSDError
from starsd_vllm.cli import main, serve
from tests.service.test_memory import TEXT
from tests.service.test_state_dir import LATER
from tests.support import toy
from tests.support.driver import Request, answer, connect, forget, recalls
from tests.support.loading import record
from tests.support.waiting import eventually

HERE = Path(__file__).parent


def releases_with(name):
    folders = sorted(path.parent for path in HERE.glob(f"*/{name}"))
    return pytest.mark.parametrize("release", folders, ids=lambda folder: folder.name)


@releases_with("config.yaml")
def test_its_keys_config_and_bench_files_open(release, toy_service, capsys):
    service = toy_service("--keys", release / "keys")
    with connect(service.endpoint, key_file=release / "keys/test.key") as client:
        assert Request(client).recovers()
    serve.add_arguments(parser := argparse.ArgumentParser())
    options = serve.read_options(parser.parse_args(["--config", str(release / "config.yaml")]), {})
    assert (options.max_model_len, options.kv_cache_memory_bytes) == (4096, 4 << 30)
    folder = str(service.log.parent)
    assert (
        main(["plan", str(release / "bench.json"), "--draft-model", folder, "--engines", "2"]) == 0
    )
    assert "N_full" in capsys.readouterr().out


@releases_with("state-0")
def test_two_replicas_state_folders_open_whole_and_stay_so(release, memory_service, tmp_path):
    """In both, "a" was forgotten, and then got TEXT, LATER for a customer, and 10 of a LoRA's."""
    folders = [shutil.copytree(release / name, tmp_path / name) for name in ("state-0", "state-1")]
    replicas = [memory_service("--keys", release / "keys", "--state-dir", each) for each in folders]
    options = {"key_file": release / "keys/test.key", "scope": "a", "required": True}
    for is_rewritten in (False, True):
        with connect([each.endpoint for each in replicas], **options) as client:
            assert (recalls(client, TEXT), recalls(client, LATER)) == (True, False)
            assert recalls(client, LATER, scope="customer-17")
            counts = [each.metric("starsd:memory_tokens") for each in replicas]
            assert counts == [90 + 2 * is_rewritten] * 2
            answer(client, [7, 8])
        for each in replicas:
            each.stop()
            each.start().wait_healthy()


def test_an_order_that_0_4_0_saved_still_keeps_an_older_log_out(memory_service, load, tmp_path):
    release = HERE / "0.4.0"
    state = shutil.copytree(release / "state-0", tmp_path / "state")
    service = memory_service("--keys", release / "keys", "--state-dir", state)
    records = [record(range(700, 740), created=1.7e9), record(range(800, 805), created=time.time())]
    assert load(service.endpoint, *records, flags=["--key-file", release / "keys/test.key"]) == 0
    assert service.metric("starsd:memory_tokens") == 90 + 5


@releases_with("eval.json")
def test_eval_still_writes_its_fields(release, tmp_path):
    def fields(node, path=""):
        if not isinstance(node, dict):
            return {(path, type(node) if type(node) is not int else float)}
        return {each for key, value in node.items() for each in fields(value, f"{path}.{key}")}

    words = [release / "eval-log.jsonl", "--target", toy.save_tokenizer(tmp_path)]
    assert main(["eval", *map(str, words), "--json", str(tmp_path / "eval.json")]) == 0
    old, new = (json.loads((each / "eval.json").read_text()) for each in (release, tmp_path))
    assert fields(old) <= fields(new)
    assert new["version"] == old["version"]


THEIR_ENGINE = """
import sys, starsd_vllm
from starsd_vllm.cli import main
from tests.support.driver import answer, connect
assert starsd_vllm.__file__.startswith(sys.argv[2])
client = connect(sys.argv[1], ngram=True)
try:
    client.wait_ready()
except starsd_vllm.StarSDError as error:
    print(error)
assert answer(client, [7], [7, 8]) == [8, 7, 8, 7]
assert main(["control", sys.argv[1], "forget", "--scope", "a"]) == 1
"""


@pytest.mark.slow
def test_the_last_release_and_this_one_refuse_each_other_clearly(toy_service, tmp_path, capsys):
    commit = (max(HERE.glob("*/commit"))).read_text().strip()
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {commit}")
    subprocess.run(["tar", "-xC", tmp_path], input=archive.stdout, check=True)

    theirs = toy_service(cwd=tmp_path)
    with connect(theirs.endpoint, ngram=True) as client:
        with pytest.raises(StarSDError, match="different releases"):
            client.wait_ready()
        assert answer(client, [7], [7, 8]) == [8, 7, 8, 7]
    assert eventually(lambda: "different releases" in theirs.log.read_text())
    assert (forget(theirs.endpoint, "a"), main(["top", theirs.url, "--once"])) == (1, 1)
    assert capsys.readouterr().err.count("release") >= 2

    command = [sys.executable, "-c", THEIR_ENGINE, (ours := toy_service()).endpoint, tmp_path]
    assert b"different releases" in subprocess.check_output(command, cwd=tmp_path, timeout=120)
    assert "different releases" in ours.log.read_text()
