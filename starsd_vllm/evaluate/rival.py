"""Replays `suffix` in processes of its own, while our contenders are replayed beside it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.recording import Recording, record
from starsd_vllm.evaluate.spool import Spool
from starsd_vllm.evaluate.suffix import Suffix

MAX_PROCESSES = 2  # each takes 20 MiB for an engine
# A shorter log is replayed before a process would have started.
MIN_TOKENS_FOR_PROCESSES = 20_000


class Fleet(NamedTuple):
    num_engines: int
    routing: str


@contextlib.contextmanager
def replaying_suffix(
    traffic: Spool, fleets: Sequence[Fleet], at_once: int
) -> Iterator[Callable[[Fleet], Recording]]:
    """Yields a function that gives a fleet's recording, and makes it if no process has begun to.

    The processes begin with the first fleet, so ask for the last one first.
    """
    if traffic.num_answer_tokens < MIN_TOKENS_FOR_PROCESSES:
        yield lambda fleet: _record(traffic, fleet, at_once)
        return
    processes = list[subprocess.Popen[bytes]]()
    lock = threading.Lock()

    def in_a_process(fleet: Fleet) -> Recording:
        pipe = subprocess.PIPE
        command = [sys.executable, "-m", __name__]
        with lock:
            process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, pass_fds=[traffic.objects.fd]
            )
            processes.append(process)
        output, _ = process.communicate(pickle.dumps((traffic, fleet, at_once)))
        if process.returncode:
            raise StarSDError(f"the replay of suffix ended with status {process.returncode}.")
        recording: Recording = pickle.loads(output)
        return recording

    with ThreadPoolExecutor(min(MAX_PROCESSES, max((os.cpu_count() or 1) - 1, 1))) as pool:
        futures = {fleet: pool.submit(in_a_process, fleet) for fleet in fleets}

        def recording_of(fleet: Fleet) -> Recording:
            future = futures.pop(fleet)
            return _record(traffic, fleet, at_once) if future.cancel() else future.result()

        try:
            yield recording_of
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            with lock:
                for process in processes:
                    process.kill()


def _record(traffic: Spool, fleet: Fleet, at_once: int) -> Recording:
    engines = [Suffix() for _ in range(fleet.num_engines)]
    recording = record(traffic, engines, at_once, fleet.routing, lambda part: None)
    return dataclasses.replace(recording, is_ours=False)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):  # the command has ended too
        pickle.dump(_record(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
