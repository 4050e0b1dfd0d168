"""Starts a worker's courier process, passes on its log, and replaces it if it dies.

The worker writes a `CourierConfig` to the courier's stdin, as one line of JSON. After that, any
byte on stdin wakes the courier, and closing stdin ends it. The courier writes a line of JSON to its
stdout for each `Notice`. Both ends run the same release, so these formats may change freely.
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
    """All that a courier needs to start."""

    endpoint: str | list[str]
    options: dict[str, Any]  # fields of `ClientOptions`
    hello: Hello
    num_in_lockstep: int  # how many engines stall while this one waits, itself included
    layout: Layout
    memory_fd: int  # the mailbox's memory, which the courier inherits
    greeting_timeout_s: float  # how long to wait for a replica's welcome before saying `Ready`
    beside_head: bool
    spelling: Spelling
    vocab_size: int
    labels: tuple[float, bytes]  # `now` and `key` of the GPU's `Labels`


class Ready(Struct, tag=True):
    """The courier has started, and follows the mailbox."""

    problem: str  # why no replica has welcomed it yet, or empty if one has


class WantsStates(Struct, tag=True):
    """A replica serves a head, which needs hidden states. Those cannot pass through the mailbox."""


class LogLine(Struct, tag=True):
    """A record of the courier's log."""

    level: int
    text: str


Notice = Ready | WantsStates | LogLine
_NOTICE_DECODER = msgspec.json.Decoder(Notice)


class Supervisor:
    """Keeps one courier running, from a thread of its own.

    The thread blocks on the courier's output, so it takes no time from the engine's thread.
    """

    def __init__(self, config: CourierConfig, after_exit: Callable[[], None]) -> None:
        """`after_exit` is called on that thread whenever a courier has ended or failed to start."""
        self.wants_states = False  # whether a courier has said `WantsStates`
        self._config = config
        self._after_exit = after_exit
        self._start_outcome: queue.SimpleQueue[Ready | OSError] = queue.SimpleQueue()
        self._was_ready = False
        self._stopping = threading.Event()
        self._lock = threading.Lock()  # guards `_process` and its stdin
        self._process: subprocess.Popen[bytes] | None = None  # set once it has been sent its config
        self._thread = threading.Thread(target=self._watch, name="starsd-supervisor", daemon=True)

    @property
    def pid(self) -> int | None:
        process = self._process
        return process.pid if process else None

    def start(self) -> str:
        """Start the first courier, and wait until it is ready. Raise OSError if it fails.

        Return why no replica has welcomed the courier yet, or an empty string if one has.
        """
        self._thread.start()
        try:
            outcome = self._start_outcome.get(timeout=START_TIMEOUT_S)
        except queue.Empty:
            outcome = OSError(f"the courier did not start in {START_TIMEOUT_S:.0f} s")
        if isinstance(outcome, OSError):
            self.stop()
            raise outcome
        return outcome.problem

    def wake(self) -> None:
        """Wake a courier that may be sleeping. This never blocks."""
        # The write fails if the courier has died, or if the pipe is already full of wakings.
        with self._lock, contextlib.suppress(OSError):
            if self._process and self._process.stdin and not self._process.stdin.closed:
                os.write(self._process.stdin.fileno(), b".")

    def stop(self) -> None:
        """Ask the courier to end, and kill it if it has not within STOP_TIMEOUT_S."""
        with self._lock:
            self._stopping.set()
            process = self._process
            if process and process.stdin:
                process.stdin.close()
        self._thread.join(STOP_TIMEOUT_S)
        if process:
            process.kill()

    def _watch(self) -> None:
        """Run one courier after another. If the first never becomes ready, none follows it."""
        delay_s = MIN_RESTART_DELAY_S
        while not self._stopping.is_set():
            started = time.monotonic()
            try:
                problem = OSError(f"the courier ended with status {self._run()}")
            except OSError as error:
                problem = OSError(f"the courier cannot be started ({error})")
            self._after_exit()
            if self._stopping.is_set() or not self._was_ready:
                self._start_outcome.put(problem)
                return
            if time.monotonic() - started > MAX_RESTART_DELAY_S:
                delay_s = MIN_RESTART_DELAY_S
            logger.warning("Drafting without the service for a moment, since %s.", problem)
            self._stopping.wait(delay_s)
            delay_s = min(2 * delay_s, MAX_RESTART_DELAY_S)

    def _run(self) -> int:
        """Run one courier to its end, and return its exit status."""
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
            process_group=0,  # so that Ctrl-C reaches only vLLM, which then stops the courier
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
                    # A line that is no notice has been printed by some library.
                    with contextlib.suppress(msgspec.DecodeError):
                        self._handle_notice(_NOTICE_DECODER.decode(line))
            with self._lock:
                self._process = None
        return process.returncode

    def _handle_notice(self, notice: Notice) -> None:
        if isinstance(notice, LogLine):
            logger.log(notice.level, "%s", notice.text)
        elif isinstance(notice, WantsStates):
            self.wants_states = True
        elif not self._was_ready:
            self._was_ready = True
            # A replacement does not wait for a welcome, since the engine is serving by then.
            self._config = msgspec.structs.replace(self._config, greeting_timeout_s=0.0)
            self._start_outcome.put(notice)
