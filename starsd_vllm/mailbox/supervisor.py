"""Starts a worker's courier, passes on its log, and replaces it if it dies.

The two talk over pipes, in lines of JSON. Both run the same release, so that format may change.
"""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from starsd_vllm.client.session import Spelling
from starsd_vllm.mailbox.layout import Layout
from starsd_vllm.protocol.messages import Hello

logger = logging.getLogger(__name__)


START_TIMEOUT_S = 60.0
STOP_TIMEOUT_S = 2.0
# A courier that keeps dying is replaced less and less often.
MIN_RESTART_DELAY_S = 0.1
MAX_RESTART_DELAY_S = 30.0


class CourierConfig(Struct):
    """The courier's first line of input. Any later byte wakes it, and the input's end ends it."""

    endpoint: str | list[str]
    options: dict[str, Any]
    hello: Hello
    num_in_lockstep: int
    layout: Layout
    memory_fd: int
    greeting_timeout_s: float  # how long it waits for a welcome before it says Ready
    beside_head: bool
    spelling: Spelling
    vocab_size: int
    labels: tuple[float, bytes]  # the time and the key of the device's `Labels`


class Ready(Struct, tag=True):
    problem: str  # why no replica has welcomed it yet


class WantsStates(Struct, tag=True):
    """A replica serves a head. Hidden states do not pass through the mailbox."""


class LogLine(Struct, tag=True):
    level: int
    text: str


Notice = Ready | WantsStates | LogLine
_NOTICES = msgspec.json.Decoder(Notice)


class Supervisor:
    """Its thread sleeps on the courier's output, so it takes nothing from the engine's thread."""

    def __init__(self, config: CourierConfig, after_exit: Callable[[], None]) -> None:
        self.wants_states = False
        self._config = config
        self._after_exit = after_exit
        self._first_news: queue.SimpleQueue[Ready | OSError] = queue.SimpleQueue()
        self._was_ready = False
        self._stopping = threading.Event()
        self._lock = threading.Lock()  # of `_process`
        self._process: subprocess.Popen[bytes] | None = None  # once it has its config
        self._thread = threading.Thread(target=self._watch, name="starsd-supervisor", daemon=True)

    @property
    def pid(self) -> int | None:
        process = self._process
        return process.pid if process else None

    def start(self) -> str:
        """Return why no replica has welcomed the courier, if none has. Raises OSError."""
        self._thread.start()
        try:
            news = self._first_news.get(timeout=START_TIMEOUT_S)
        except queue.Empty:
            news = OSError(f"the courier did not start in {START_TIMEOUT_S:.0f} s")
        if isinstance(news, OSError):
            self.stop()
            raise news
        return news.problem

    def wake(self) -> None:
        with self._lock, contextlib.suppress(OSError):  # it has died, or has wakings to read
            if self._process and self._process.stdin and not self._process.stdin.closed:
                os.write(self._process.stdin.fileno(), b".")

    def stop(self) -> None:
        with self._lock:
            self._stopping.set()
            process = self._process
            if process and process.stdin:
                process.stdin.close()
        self._thread.join(STOP_TIMEOUT_S)
        if process:
            process.kill()

    def _watch(self) -> None:
        delay_s = MIN_RESTART_DELAY_S
        while not self._stopping.is_set():
            started = time.monotonic()
            try:
                problem = OSError(f"the courier ended with status {self._run()}")
            except OSError as error:
                problem = OSError(f"the courier cannot be started ({error})")
            self._after_exit()
            if self._stopping.is_set() or not self._was_ready:
                self._first_news.put(problem)
                return
            if time.monotonic() - started > MAX_RESTART_DELAY_S:
                delay_s = MIN_RESTART_DELAY_S
            logger.warning("Drafting without the service for a moment, since %s.", problem)
            self._stopping.wait(delay_s)
            delay_s = min(2 * delay_s, MAX_RESTART_DELAY_S)

    def _run(self) -> int:
        # vLLM's workers are daemonic, so `multiprocessing` would refuse them a child.
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "starsd_vllm.mailbox"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[self._config.memory_fd],
            env={
                **os.environ,
                "PYTHONPATH": os.pathsep.join(sys.path),
                "OPENBLAS_NUM_THREADS": "1",
            },
            process_group=0,  # so that Ctrl-C reaches only vLLM, which then stops us
        ) as process:
            assert process.stdin
            assert process.stdout
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(msgspec.json.encode(self._config) + b"\n")
            os.set_blocking(process.stdin.fileno(), False)
            with self._lock:
                if self._stopping.is_set():
                    process.kill()
                self._process = process
            with open(process.stdout.fileno(), "rb", closefd=False) as lines:
                for line in lines:
                    with contextlib.suppress(msgspec.DecodeError):  # some library has printed
                        self._hear(_NOTICES.decode(line))
            with self._lock:
                self._process = None
        return process.returncode

    def _hear(self, notice: Notice) -> None:
        if isinstance(notice, LogLine):
            logger.log(notice.level, "%s", notice.text)
        elif not isinstance(notice, Ready):
            self.wants_states = True
        elif not self._was_ready:
            self._was_ready = True
            self._config = msgspec.structs.replace(self._config, greeting_timeout_s=0.0)
            self._first_news.put(notice)
