"""Options as people type them, and one clear message for each mistake."""

import argparse
import socket
import subprocess
import sys

import pytest

from harness.launch import free_port
from starsd_vllm import StarSDError
from starsd_vllm.cli import serve
from starsd_vllm.cli.serve import read_config
from starsd_vllm.client.endpoint import parse_endpoint, parse_endpoints
from starsd_vllm.options import size
from tests.support.driver import answer, connect, recalls
from tests.support.waiting import eventually


def options(*words, env=()):
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    return serve.read_options(parser.parse_args(map(str, words)), dict(env))


def failure(*words):
    ports = ["--port", free_port(), "--http-port", free_port()]
    command = [sys.executable, "-m", "starsd_vllm.cli", "serve", *map(str, [*ports, *words])]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1
    [message] = [line for line in result.stderr.splitlines() if not line.startswith("INFO ")]
    assert message.startswith("starsd: error: ")
    return message


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["m", "--max-model-length", "9"], "Did you mean '--max-model-len'?"),
        (["m", "--port", "seven"], "--port must be a whole number from 1 to 65535"),
        (["m", "--max_num_seqs=0"], "--max-num-seqs must be a whole number"),
        (["m", "--host", "0.0.0.0"], "--insecure"),
        (["m", "--config", "/no/such.yaml"], "cannot read /no/such.yaml"),
        ([], "name a draft model"),
        (["m", "--memory-only"], "serves no draft model"),
        (["--memory-only", "--learn"], "--learn trains a draft model"),
        (["--memory-only", "--memory-max-age", "1 week"], "a time such as 90s"),
        pytest.param(["/no/such/model"], "there is no such folder", marks=pytest.mark.slow),
        pytest.param(
            ["HuggingFaceTB/no-such-model"], "cannot load the model", marks=pytest.mark.slow
        ),
    ],
)
def test_a_mistake_gets_one_line(words, message):
    assert message in failure(*words)


def test_the_memorys_bounds_take_units():
    found = options("--memory-only", "--memory-tokens", "2M", env={"STARSD_MEMORY_MAX_AGE": "7d"})
    assert (found.memory_tokens, found.memory_max_age) == (2 << 20, 7 * 86400)


def test_a_memory_only_service_needs_no_torch_and_no_compiler(memory_service, tmp_path):
    for name in ("numba", "torch", "transformers"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('not installed')")
    service = memory_service(env={"PYTHONPATH": str(tmp_path), "PATH": ""})
    with (
        connect(service.endpoint, scope="a") as writer,
        connect(service.endpoint, scope="a") as reader,
    ):
        writer.wait_ready()
        answer(writer, range(40))
        assert eventually(lambda: recalls(reader, range(40)))


@pytest.mark.parametrize("flag", ["--port", "--http-port"])
def test_a_port_in_use_gets_one_line(flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"{port} is already in use. Stop what uses it, or change {flag}." in failure(
            "m", flag, port
        )


def test_flags_win_over_variables_and_those_over_the_file(tmp_path):
    (tmp_path / "c.yaml").write_text("model: a\nthreads: 1\nport: 1\nhttp-port: 2\n")
    env = {"STARSD_THREADS": "2", "STARSD_PORT": "3", "STARSD_CONFIG": str(tmp_path / "c.yaml")}
    found = options("--threads", 3, "--no-lookahead", env=env)
    assert (found.model, found.threads, found.port, found.http_port) == ("a", 3, 3, 2)
    assert not found.lookahead


def test_the_variable_that_kubernetes_sets_for_a_service_named_starsd_is_ignored():
    assert options("m", env={"STARSD_PORT": "tcp://starsd:7400"}).port == 7400


CLEAN = "version: 1\nmodel: m\nmax-model-len: 2048\nkv-cache-memory-bytes: 2G\nrevision: 1234e56\n"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("-", "_").encode(),
        CLEAN.replace("2048", '" 2048"').replace("2G", "2 GiB").encode(),
        CLEAN.replace("version: 1\n", "# no version\nthreads:\n").encode(),
    ],
)
def test_a_config_file_may_be_saved_in_any_usual_way(tmp_path, data):
    (tmp_path / "c.yaml").write_bytes(data)
    flags = ["--max-model-len", 2048, "--kv-cache-memory-bytes", 2 << 30, "--revision", "1234e56"]
    assert options("--config", tmp_path / "c.yaml") == options("m", *flags)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: m\nthread: 2", "line 2: unknown option 'thread'. Did you mean 'threads'"),
        ("port: 1\nport: 2", "line 2: port is given twice"),
        ("version: 2", "reads version 1 only"),
        ("- model", "lines of the form"),
        ("model: [", "not valid YAML"),
    ],
)
def test_a_bad_config_file_is_named_by_line(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(StarSDError, match=message):
        options("--config", tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("text", "expected"),
    [("2G", 2 << 30), ("2g", 2 * 10**9), ("2GB", 2 * 10**9), ("1.5 MiB", 3 << 19), ("2e3", 2000)],
)
def test_sizes(text, expected):
    assert size(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" tcp://127.0.0.1:7400/ ", "tcp://127.0.0.1:7400"),
        ("Drafts.Example : 7400", "tcp://drafts.example:7400"),
        ("TCP://[0:0::1]:7400", "tcp://[::1]:7400"),
        ("ipc:///run/starsd.sock", "ipc:///run/starsd.sock"),
    ],
)
def test_endpoints(text, expected):
    assert str(parse_endpoint(text)) == expected


@pytest.mark.parametrize("given", ["a:1,b:2", " a:1 , tcp://b:2/, A:1,", ["a:1", "b:2"]])
def test_lists_of_endpoints(given):
    assert parse_endpoints(given) == [("a", 1), ("b", 2)]


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("http://host:7401", "Use tcp://"),
        ("a:1,host", "'host'.*tcp://HOST:PORT"),
        (",", "tcp://HOST:PORT"),
        ("host", "tcp://HOST:PORT"),
        ("tcp://*:7400", "tcp://HOST:PORT"),
        ("udp://host:1", "tcp://HOST:PORT"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "tcp://HOST:PORT"),
        (None, "tcp://HOST:PORT"),
        ("host:99999", "1 to 65535"),
        ("::1:7400", r"\[::1\]:7400"),
    ],
)
def test_a_bad_endpoint_names_the_fix(text, fix):
    with pytest.raises(StarSDError, match=fix):
        parse_endpoints(text)


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("starsd_vllm.cli", "torch vllm numpy zmq"),
        ("starsd_vllm.client.draft_client, starsd_vllm.service.server", "torch vllm transformers"),
    ],
)
def test_light_packages_import_nothing_heavy(modules, unwanted):
    code = f"import sys, {modules}; print(*set({unwanted.split()}) & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


@pytest.mark.parametrize(
    "overrides", ['{"a": {"b": 1}}', """'{"a": {"b": 1}}'""", "\n  a:\n    b: 1"]
)
@pytest.mark.parametrize("key", ["hf-overrides", "HF_Overrides"])
def test_vllms_own_forms_of_overrides_and_of_the_token_are_read(tmp_path, key, overrides):
    path = tmp_path / "c.yaml"
    path.write_text(f"hf-token: true\n{key}: {overrides}\n")
    assert read_config(path) == {"hf_token": None, "hf_overrides": {"a": {"b": 1}}}
