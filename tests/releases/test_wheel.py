"""The wheel, installed outside the checkout with the newest and the oldest dependencies allowed."""

import os
import shutil
import subprocess
import sys

import pytest
import yaml

from harness.launch import ROOT
from tests.support import toy

pytestmark = pytest.mark.slow
UV = shutil.which("uv") or ROOT / ".venvs/uv/bin/uv"

USE_A_LOADED_TOKENIZER = """
import sys, tokenizers, starsd_vllm
assert starsd_vllm.__file__.startswith(sys.prefix)
tokenizer = tokenizers.Tokenizer.from_file("tokenizer.json")
tokenizer.add_special_tokens(["<only the engine has this>"])
with starsd_vllm.DraftClient(sys.argv[1], tokenizer, required=True, timeout_ms=20_000) as client:
    client.open("a", [1, 2])
    print(client.propose({"a": [3]}, 2)["a"])
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([UV, "build", "--quiet", "--wheel", "--out-dir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("resolution", ["highest", "lowest-direct"])
def test_check_and_the_client_work(resolution, wheel, toy_service, tmp_path):
    def run(*command):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True)

    programs = tmp_path / "venv/bin"
    run(UV, "venv", "--quiet", "--python", sys.executable, programs.parent)
    install = [UV, "pip", "install", "--quiet", "--python", programs / "python"]
    run(*install, "--only-binary=:all:", "--resolution", resolution, "-r", ROOT / "pyproject.toml")
    run(*install, wheel)

    assert run(programs / "starsd", "--version").split() == ["starsd", wheel.name.split("-")[1]]
    endpoint = toy_service().endpoint
    report = run(programs / "starsd", "check", endpoint, "--target", toy.save_tokenizer(tmp_path))
    assert "The tokenizer matches." in report
    (tmp_path / "log").write_text('{"prompt_token_ids": [1], "output_token_ids": [2, 3, 4]}')
    assert "Do not deploy" in run(programs / "starsd", "eval", "log", "--target", tmp_path)
    draft = run(programs / "python", "-c", USE_A_LOADED_TOKENIZER, endpoint)
    assert draft.strip() == str(toy.continuation([1, 2, 3], 2))


def test_the_stock_vllm_examples_init_container_installs_the_plugin(wheel, tmp_path):
    pod = yaml.safe_load((ROOT / "deploy/stock-vllm.yaml").read_text())["spec"]
    *shell, line = pod["initContainers"][0]["command"]
    line = line.replace("/plugin", f"{tmp_path}/plugin").replace("/wheel/", f"{wheel.parent}/")
    subprocess.run([UV, "venv", "-q", "--seed", "-p", sys.executable, tmp_path / "v"], check=True)
    env = os.environ | {"PATH": f"{tmp_path}/v/bin:{os.environ['PATH']}"}
    subprocess.run([*shell, line], env=env, check=True)
    code = "from importlib.metadata import *; print(*entry_points(group='vllm.general_plugins'))"
    env["PYTHONPATH"] = f"{tmp_path}{pod['containers'][0]['env'][0]['value']}"
    assert b"starsd" in subprocess.check_output(["python3", "-c", code], env=env, cwd=tmp_path)
    assert wheel.stat().st_size < 1 << 20  # a ConfigMap's limit
