"""`starsd check` and `starsd top`, against real services."""

import itertools
import json
import re
import shlex
import signal
import subprocess
import sys

import pytest

from harness.launch import free_port
from starsd_vllm.cli import main
from starsd_vllm.engine import versions
from starsd_vllm.security.keys import create_tenant
from starsd_vllm.web import open_url
from tests.cli.reading import on_one_line, row_of
from tests.support import toy
from tests.support.driver import Request, answer, connect
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def check(tmp_path, capsys):
    target = toy.save_tokenizer(tmp_path)

    def run(endpoint, *flags):
        words = ["check", endpoint, "--target", target, "--timeout-s", 1, *flags]
        code = main(list(map(str, words)))
        return code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("version", "methods"),
    [((0, 35), ["starsd"]), ((0, 22), ["custom_class"]), (None, ["starsd", "custom_class"])],
)
def test_check_prints_the_flags_for_the_installed_vllm(
    toy_service, check, tmp_path, monkeypatch, version, methods
):
    monkeypatch.setattr(versions, "installed_version", lambda: version)
    key = create_tenant(tmp_path / "keys", "search")
    service = toy_service("--keys", key.parent)
    code, output = check(f"127.0.0.1:{service.port}", "--key-file", key)
    assert code == 0
    assert re.search(r"serves toy, with encryption.* takes \d+\.\d+ ms", output)
    commands = [shlex.split(line) for line in output.splitlines() if "vllm serve" in line]
    assert [json.loads(words[-1])["method"] for words in commands] == methods
    assert ('"enable_adaptive_verification": true' in output) == ("starsd" in methods)
    for words in commands:
        assert f"STARSD_KEY_FILE={key}" in words
        assert service.endpoint in " ".join(words)


def test_check_prints_the_line_for_a_targets_own_head_first(memory_service, check, tmp_path):
    endpoint = memory_service().endpoint
    plain = [("starsd", 4)]
    speculators = {"algorithm": "eagle3", "verifier": {"name_or_path": str(tmp_path)}}
    for name, config, expected in [
        ("config.json", {"num_nextn_predict_layers": 0, "text_config": None}, []),
        ("dflash/config.json", {}, [("starsd+dflash", 4)]),
        ("config.json", {"num_nextn_predict_layers": 1}, [("starsd+mtp", 4)]),
        ("config.json", {"text_config": {"mtp_num_hidden_layers": 3}}, [("starsd+mtp", 3)]),
        ("config.json", {"speculators_config": speculators}, [("starsd+eagle3", 4)]),
    ]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(config))
        lines = [line for line in check(endpoint)[1].splitlines() if "vllm serve" in line]
        configs = [json.loads(shlex.split(line)[-1]) for line in lines]
        counts = [c.get("speculator_options", {}).get("head_tokens", 4) for c in configs]
        assert list(zip([c["method"] for c in configs], counts, strict=True)) == expected + plain
    assert configs[0]["speculator_options"] == {"head_tokens": 4, "endpoint": endpoint}


def test_check_with_no_service_prints_a_k_for_each_batch_size_and_one_that_adapts(tmp_path, capsys):
    head = ["--head-method", "eagle3", "--head-model", "HEAD", "--num-speculative-tokens", "3"]
    assert main(["check", "--target", str(toy.save_tokenizer(tmp_path)), *head]) == 0
    lines = [
        line for line in capsys.readouterr().out.splitlines() if "--speculative-config" in line
    ]
    fixed, adapting, headless, _ = (json.loads(shlex.split(line)[-1]) for line in lines)
    common = {"method": "starsd+eagle3", "model": "HEAD", "speculator_options": {"head_tokens": 3}}
    schedule = [[1, 1, 11], [2, 2, 7], [3, 4, 5], [5, 8, 4], [9, 16, 3]]
    assert fixed == common | {
        "num_speculative_tokens": 11,
        "num_speculative_tokens_per_batch_size": schedule,
    }
    assert adapting == common | {"num_speculative_tokens": 16, "enable_adaptive_verification": True}
    assert headless == {"method": "starsd", "num_speculative_tokens": 3}


@pytest.mark.parametrize(("version", "lengths"), [((0, 34), [3]), ((0, 35), [11])])
def test_check_goes_on_past_a_head_of_several_modules_only_where_vllm_can(
    version, lengths, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("starsd_vllm.engine.versions.installed_version", lambda: version)
    (tmp_path / "config.json").write_text('{"num_nextn_predict_layers": 3}')
    assert main(["check", "--target", str(tmp_path)]) == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if '"starsd+mtp"' in line]
    configs = [json.loads(shlex.split(line)[-1]) for line in lines]
    assert [config["num_speculative_tokens"] for config in configs] == lengths
    assert not any("enable_adaptive_verification" in config for config in configs)


def test_check_fails_with_the_fix_for_each_bad_replica(toy_service, check, tmp_path):
    create_tenant(tmp_path / "keys", "search")
    good = toy_service()
    stranger = toy_service(model="other-toy")
    locked = toy_service("--keys", tmp_path / "keys")
    absent = f"127.0.0.1:{free_port()}"
    code, output = check(f"{good.endpoint},{stranger.endpoint},{locked.endpoint},{absent}")
    assert code == 1
    assert "vllm serve" not in output
    fixes = [
        "tokenizer matches",
        "the target's family",
        "set key_file",
        "`starsd serve` is running",
    ]
    assert all(fix in line for fix, line in zip(fixes, output.splitlines(), strict=True))


def test_check_names_a_scope_for_a_memory_only_service_and_no_two_teams_the_same(
    memory_service, check
):
    def printed_scope(*flags):
        code, output = check(endpoint, *flags)
        [command] = [shlex.split(line) for line in output.splitlines() if "vllm serve" in line]
        assert code == 0
        assert command[0].partition("=")[0] == "STARSD_SCOPE"
        return command[0].partition("=")[2]

    endpoint = memory_service().endpoint
    assert printed_scope("--scope", "a b") == "a b"
    assert printed_scope() != printed_scope()


def test_check_finds_an_allow_list_that_lacks_the_plugin(toy_service, check, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "lora_filesystem_resolver")
    code, output = check(toy_service().endpoint)
    assert code == 1
    assert "Add starsd to it" in output


def test_top_shows_each_engines_figures(toy_service, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    service = toy_service()
    with connect(service.endpoint, name="[/red]:smile:") as client:
        client.wait_ready()
        request = Request(client)
        assert all(request.step() for _ in range(20))
        assert eventually(lambda: service.metric("starsd:engine_steps_total") == 20)
        assert main(["top", service.url.removeprefix("http://"), "--once"]) == 0
    output = capsys.readouterr().out
    replica = row_of(output, service.url.removeprefix("http://"))
    assert replica.items() >= {"state": "ready", "engines": "1", "reqs": "1"}.items()
    assert re.fullmatch(r"\d+% \d+%", f"{replica['load']} {replica['KV cache']}")
    assert row_of(output, "toy")
    row = row_of(output, "[/red]:smile:")
    helps = output.startswith(f"The service helps: {row.pop('gain')} tokens a second")
    assert helps == ("No gain for" not in output)
    assert float(row.pop("with us")) == pytest.approx((len(request.history) - 3) / 20, rel=0.1)
    assert float(row.pop("wait ms")) >= 0
    # Nothing else has been counted, so there are no other columns.
    assert row == {
        "engine": "[/red]:smile:",
        "alone": "1.00",
        "reqs": "1",
        "shared tokens": "-",
        "step": "blocking",
        "from model": "100%",
        "used": "100%",
    }
    assert service.metric("starsd:wait_seconds_count") > 0
    assert service.metric("starsd:wait_seconds_sum") == pytest.approx(
        service.metric("starsd:engine_wait_seconds_total")
    )


def test_top_shows_how_predictions_fare(memory_service, capsys):
    service = memory_service()
    with connect(service.endpoint, scope="a", required=True) as client:
        client.open(0, [1, 2], prediction=[5, 6, 7, 8])
        client.propose({0: [5, 6, 7, 9]}, 4)
        name = "starsd:engine_predicted_tokens_total"
        assert eventually(lambda: client.propose({0: []}, 4) and service.metric(name))
        assert main(["top", service.url, "--once"]) == 0
    assert "Predictions foresaw 75% of their answers" in capsys.readouterr().out


def test_top_and_check_show_that_a_misspelt_scope_is_empty(
    memory_service, check, capsys, monkeypatch
):
    monkeypatch.setenv("COLUMNS", "100")
    service = memory_service()
    name = "vllm-7d9f8b6c5-x2k4p-1"
    with connect(service.endpoint, scope="sql", required=True) as seeded:
        answer(seeded, list(range(100, 140)))
    said = check(service.endpoint, "--scope", "SQL")[1]
    assert "the scope 'SQL' holds 0 tokens. This tenant has 'sql' (40) too." in said
    with connect(service.endpoint, scope="SQL", name=name, required=True) as client:
        client.open(0, [1, 2])
        tokens = itertools.count(100)
        assert eventually(
            lambda: (
                client.propose({0: [next(tokens) % 900]}, 4)
                and answer(client, [next(tokens) % 900, 5]) is not None
                and service.metric("starsd:engine_alone_drafts_total") > 3
                and service.metric("starsd:log_lag_seconds_count")
            )
        )
        assert main(["top", service.url, "--once"]) == 0
    output = capsys.readouterr().out
    assert re.match(r"The service is not helping: .* from only \d+ steps?\.", on_one_line(output))
    assert re.search(f"No gain for [^:]*{name}[^:]*: the scope holds little", on_one_line(output))
    assert "…" not in output


def test_a_reader_that_stops_early_gets_no_traceback(tmp_path):
    command = [sys.executable, "-m", "starsd_vllm.cli", "check", "--target"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, toy.save_tokenizer(tmp_path)], **pipes) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
        assert process.wait() == 141


def test_too_small_a_limit_on_addresses_is_named():
    ports = f"--port {free_port()} --http-port {free_port()}"
    serve = f"{sys.executable} -m tests.support.toy serve toy --max-model-len 64 {ports}"
    serve += " --kv-cache-memory-bytes 12M"  # which holds about 60,000 sessions
    done = subprocess.run(
        ["sh", "-c", f"ulimit -v {3 << 20}; exec {serve}"], capture_output=True, timeout=60
    )
    assert b"Lift `ulimit -v`" in done.stderr
    assert b"Traceback" not in done.stderr


def test_check_does_not_count_as_an_engine(toy_service, check):
    service = toy_service()
    with connect(service.endpoint, name="real") as client:
        client.wait_ready()
        assert check(service.endpoint)[0] == 0
        assert service.metric("starsd:num_engines") == 1
        assert b"starsd-check" not in open_url(f"{service.url}/status", 5).read()


def test_top_reaches_loopback_past_a_proxy_and_names_one_on_the_way(
    toy_service, monkeypatch, capsys
):
    service = toy_service()
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert main(["top", service.url, "--once"]) == 0
    assert main(["top", "http://service.invalid:7401", "--once"]) == 1
    assert "through http_proxy" in capsys.readouterr().err


def test_a_k_beyond_the_longest_draft_is_warned_of_once(toy_service, caplog):
    with connect(toy_service().endpoint) as client:
        client.wait_ready()
        client.open(0, [1, 2, 3])
        assert [len(client.propose({0: [4]}, 40)[0]) for _ in range(2)] == [32, 32]
    assert caplog.text.count("k is 40, and starsd drafts 32 tokens at most") == 1


def test_top_names_the_right_port(toy_service, capsys):
    service = toy_service()
    for url in (service.endpoint, f"127.0.0.1:{free_port()}"):
        assert main(["top", url, "--once"]) == 1
        assert "--http-port" in capsys.readouterr().err


def test_the_live_table_outlasts_its_service(toy_service, tmp_path):
    service = toy_service()
    screen = tmp_path / "screen"
    command = [sys.executable, "-m", "starsd_vllm.cli", "top", service.url, "--interval-s", "0.1"]
    with (
        screen.open("w") as file,
        subprocess.Popen(command, stdout=file, env={"FORCE_COLOR": "1", "TERM": "xterm"}) as top,
    ):
        try:
            assert eventually(lambda: "No engine has connected" in screen.read_text())
            service.kill()
            assert eventually(lambda: "cannot read" in screen.read_text())
        finally:
            top.send_signal(signal.SIGINT)
    assert top.returncode == 130
