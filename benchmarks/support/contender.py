"""A real vLLM engine in processes of its own, which runs the jobs of vllm_worker.py."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

from harness.launch import ROOT

# The engine arguments that vLLM needs on a CPU, in addition to the variables of patches/cpu-ops.
ON_CPU = {"dtype": "float32", "enforce_eager": True, "block_size": 32}


class EngineError(Exception):
    """An engine has stopped. The message ends with the last lines of its log."""


class Contender:
    """A running engine. Its first job waits until it has started, and leaving `with` kills it."""

    def __init__(self, llm_arguments, env, log, python=(sys.executable,)):
        self._log = Path(log)
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs, self._log.open("w") as output:
            self._process = subprocess.Popen(
                [*python, "-m", "benchmarks.support.vllm_worker", str(theirs.fileno())],
                env=env,
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._send(llm_arguments)

    def begin(self, job, **arguments):
        """Start a job without waiting for it. `result` waits."""
        self._send((job, arguments))

    def result(self):
        # vLLM's own processes may inherit the pipe, and keep it open after the worker has died.
        while not self._pipe.poll(0.2):
            if self._process.poll() is not None:
                raise self._failure()
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise self._failure() from None

    def run(self, job, **arguments):
        self.begin(job, **arguments)
        return self.result()

    def signal(self, number):
        """Send a signal to all of the engine's processes."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.signal(signal.SIGKILL)
        self._process.wait()
        self._pipe.close()

    def _send(self, message):
        try:
            self._pipe.send(message)
        except ConnectionError:
            raise self._failure() from None

    def _failure(self):
        tail = self._log.read_text(errors="replace")[-4000:]
        return EngineError(f"The engine has stopped. The end of {self._log} is:\n{tail}")
