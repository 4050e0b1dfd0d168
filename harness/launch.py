"""Starts draft services and vLLM engines as child processes, and reads their metrics.

A server's process starts when the server is constructed, so several can load at the same time:

    with Service(DRAFT_MODEL, log="service.log") as service:
        service.wait_healthy()
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# These variables let several CPU engines share a small machine. See patches/cpu-ops/env.sh.
FRUGAL_CPU_ENV = {"OMP_NUM_THREADS": "1", "STARSD_CPU_OPS_FORK": "1"}

# This opener ignores any proxy that the environment names.
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_ports_given = set()


def free_port():
    """Return a free port, but never the same one twice: its first user may not have bound it."""
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        if port not in _ports_given:
            _ports_given.add(port)
            return port


def has_gpu():
    """Ask torch in a child process, so that this process need not import it."""
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


def cpu_environment(venv=None):
    """Return this process's environment as it would be after sourcing patches/cpu-ops/env.sh."""
    dump = "import json, os; print(json.dumps(dict(os.environ)))"
    script = ROOT / "patches/cpu-ops/env.sh"
    command = ["sh", "-c", '. "$0" && "$1" -c "$2"', script, sys.executable, dump]
    # Each virtual environment gets its own cache. Two versions of vLLM would invalidate each
    # other's cache of model classes, which takes 20 s to fill.
    cache = {"VLLM_CACHE_ROOT": str(Path(venv or sys.prefix) / "vllm-cache")}
    return cache | json.loads(subprocess.check_output(command))


class Server:
    """A command that serves /health and /metrics, running in a process group of its own.

    Its output is appended to the file `log`, and `cpus` pins it to those CPUs. Leaving the `with`
    block stops the whole group.
    """

    def __init__(self, command, http_port, log, env=None, cpus=None, host="127.0.0.1", cwd=None):
        self.url = f"http://{host}:{http_port}"
        self.log = Path(log)
        taskset = ["taskset", "-c", ",".join(map(str, cpus))] if cpus else []
        self._command = [*taskset, *map(str, command)]
        self._env = env
        self._cwd = cwd
        self.start()

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self._command,
                env=self._env,
                cwd=self._cwd,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return self

    def get(self, route):
        with _opener.open(self.url + route, timeout=30) as response:
            return response.read().decode()

    def is_healthy(self):
        """Ask /health. If the process has exited, raise RuntimeError with the end of its log."""
        if self.process.poll() is not None:
            tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-40:])
            raise RuntimeError(f"{' '.join(self._command[:6])} has exited:\n{tail}")
        try:
            self.get("/health")
        except OSError:
            return False
        return True

    def wait_healthy(self, timeout_s=600):
        deadline = time.monotonic() + timeout_s
        while not self.is_healthy():
            if time.monotonic() > deadline:
                raise TimeoutError(f"not healthy after {timeout_s} s: see {self.log}")
            time.sleep(0.1)
        return self

    def metric(self, name, **labels):
        """Return the sum of the Prometheus samples that have this name and these labels."""
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.get("/metrics"))
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def client(self):
        """Return an OpenAI client for this server."""
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def signal(self, number):
        """Send a signal to the whole process group, if any of it is left."""
        try:
            os.killpg(self.process.pid, number)
        except ProcessLookupError:
            return

    def kill(self):
        self.signal(signal.SIGKILL)
        self.process.wait()

    def stop(self):
        """Give the main process 15 s to shut down, and then kill whatever is left of the group."""
        try:
            self.process.terminate()
            self.process.wait(timeout=15)
        except subprocess.TimeoutExpired:
            pass
        finally:
            self.kill()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.stop()


class Service(Server):
    """`starsd serve`, on free ports unless `port` is given. Engines connect to `endpoint`."""

    def __init__(
        self, model, *flags, log, port=None, host="127.0.0.1", module="starsd_vllm.cli", **options
    ):
        self.port = port or free_port()
        self.http_port = free_port()
        self.endpoint = f"tcp://{host}:{self.port}"
        command = [sys.executable, "-m", module, "serve", model, "--host", host, *flags]
        command += ["--port", self.port, "--http-port", self.http_port]
        super().__init__(command, self.http_port, log, host=host, **options)

    def status(self):
        return json.loads(self.get("/status"))


class Engine(Server):
    """`vllm serve` on a free port. Without `gpu`, it runs on patches/cpu-ops.

    With a `speculative_config` of None, it decodes plainly. `venv` is the virtual environment whose
    vLLM runs, by default this process's, and `env` has further environment variables.
    """

    def __init__(
        self, model, speculative_config, *flags, log, gpu=False, venv=None, env=(), **options
    ):
        self.model = str(model)
        port = free_port()
        program = Path(venv or sys.prefix) / "bin/vllm"
        command = [program, "serve", model, "--host", "127.0.0.1", "--port", port]
        if speculative_config:
            command += ["--speculative-config", json.dumps(speculative_config)]
        if not gpu:
            command += ["--dtype", "float32", "--enforce-eager"]
        base_env = os.environ if gpu else {**FRUGAL_CPU_ENV, **cpu_environment(venv)}
        super().__init__([*command, *flags], port, log, env={**base_env, **dict(env)}, **options)

    def speculation(self):
        """Return vLLM's own counts of the drafts it has verified and the tokens it has accepted."""
        num_drafts = self.metric("vllm:spec_decode_num_drafts_total")
        num_accepted = self.metric("vllm:spec_decode_num_accepted_tokens_total")
        return [num_drafts, num_accepted]

    def tokens_per_step(self, since=(0, 0)):
        """Return the mean tokens of a step that had a draft, since an earlier `speculation()`."""
        num_drafts, num_accepted = self.speculation()
        drafts_before, accepted_before = since
        return 1 + (num_accepted - accepted_before) / max(num_drafts - drafts_before, 1)
