"""Installs into clean environments outside the checkout, and runs the main job from them.

No image is built: each Dockerfile's COPY, pip and ENTRYPOINT lines are run in a new environment.
"""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from harness.launch import ROOT, Server, cpu_environment, free_port
from tests.engine.tiny import FLAGS, generate, greedy, prompt
from tests.support.driver import answer, connect
from tests.support.waiting import eventually

pytestmark = [pytest.mark.vllm, pytest.mark.matrix, pytest.mark.timeout(1800)]
UV = shutil.which("uv") or ROOT / ".venvs/uv/bin/uv"


class Environment:
    """A new virtual environment. Its packages are at our locked versions, unless `newest`."""

    def __init__(self, folder, *packages, newest=False):
        self.folder = folder
        self.python = folder / "bin/python"
        self.variables = {k: v for k, v in cpu_environment().items() if k != "PYTHONPATH"}
        self.variables |= {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
        subprocess.run([UV, "venv", "--seed", "--python", sys.executable, folder], check=True)
        if packages:
            pins = [] if newest else ["--constraints", ROOT / "requirements/dev.lock"]
            self.run(UV, "pip", "install", "--python", self.python, *pins, *packages)

    def run(self, *command):
        options = {"env": self.variables, "cwd": self.folder, "text": True}
        return subprocess.check_output(list(map(str, command)), **options)

    def packages(self):
        return set(self.run("python", "-m", "pip", "list", "--format=freeze").split())

    def follow(self, dockerfile, **build_args):
        """Run a Dockerfile's COPY and pip lines in this environment, and return its entry point."""
        text = (ROOT / "deploy" / dockerfile).read_text().replace("/src", f"{self.folder}/src")
        for name, default in re.findall(r"^ARG (\w+)=(.*)", text, re.M):
            text = text.replace(f"${name}", build_args.get(name, default))
        for line in re.findall(r"^COPY (.*)", text, re.M):
            *sources, target = line.split()
            (self.folder / "src").mkdir(exist_ok=True)
            self.run("cp", "-r", *(ROOT / source for source in sources), target)
        [install] = re.findall(r"^RUN (.*pip install.*)", text, re.M)
        self.run(*shlex.split(install))
        return json.loads(re.search(r"^ENTRYPOINT (.*)", text, re.M)[1])

    def start(self, command, port):
        return Server(command, port, self.folder / "log", env=self.variables, cwd=self.folder)


def built_source(kind, folder):
    """Return the URL from which pip installs us: a newly built wheel, or this git checkout."""
    if kind == "wheel":
        subprocess.run([UV, "build", "--wheel", "--out-dir", folder, ROOT], check=True)
        return next(folder.glob("*.whl")).as_uri()
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{ROOT.as_uri()}"


def test_the_memory_image_serves_without_torch(tmp_path):
    side = Environment(tmp_path / "memory")
    port = free_port()
    http_port = free_port()
    command = [*side.follow("Dockerfile", EXTRA="memory"), "--memory-only"]
    assert not any(each.startswith("torch") for each in side.packages())
    with side.start([*command, "--port", port, "--http-port", http_port], http_port) as service:
        service.wait_healthy()
        with connect(f"127.0.0.1:{port}", scope="a", required=True) as client:
            answer(client, [4, 5, 6])
        assert eventually(lambda: service.metric("starsd:memory_tokens") == 3)


@pytest.mark.parametrize("source", ["wheel", "git", "dockerfiles"])
def test_the_main_job_runs_and_vllms_packages_are_unchanged(source, models, tmp_path):
    engine_side = Environment(tmp_path / "engine", "vllm==0.36.0", ROOT / "patches/cpu-ops")
    before = engine_side.packages()
    if source == "dockerfiles":
        service_side = Environment(tmp_path / "service")
        starsd = service_side.follow("Dockerfile")
        vllm = engine_side.follow("Dockerfile.vllm")
    else:
        url = built_source(source, tmp_path)
        service_side = Environment(
            tmp_path / "service", f"starsd-vllm[service] @ {url}", newest=True
        )
        engine_side.run("python", "-m", "pip", "install", url)
        starsd = ["starsd", "serve"]
        vllm = ["vllm", "serve"]
    assert before < engine_side.packages()
    assert not any(each.startswith("vllm==") for each in service_side.packages())

    port = free_port()
    http_port = free_port()
    api_port = free_port()
    starsd += [models / "draft", "--port", port, "--http-port", http_port, "--device", "cpu"]
    with contextlib.ExitStack() as stack:
        service = stack.enter_context(service_side.start(starsd, http_port)).wait_healthy()
        assert "Not using" not in service.log.read_text()  # So the kernels' sources were shipped.
        # The engine starts with the flags that `starsd check` prints.
        report = engine_side.run(
            "starsd", "check", f"127.0.0.1:{port}", "--target", models / "target"
        )
        printed = shlex.split(next(line for line in report.splitlines() if "vllm serve" in line))
        assert printed[:2] == vllm
        printed += ["--dtype", "float32", "--enforce-eager"]
        printed += ["--host", "127.0.0.1", "--port", api_port]
        engine = stack.enter_context(engine_side.start([*printed, *FLAGS], api_port)).wait_healthy()
        assert generate(engine, prompt(20), 48) == greedy(models / "target", [prompt(20)], 48)
        assert engine.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
        assert service.metric("starsd:draft_tokens_total") > 0
    for side in (engine_side, service_side):
        shutil.rmtree(side.folder)
