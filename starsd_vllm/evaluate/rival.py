"""Replays the logs for `suffix` in a process of its own, while ours are replayed beside it."""

from __future__ import annotations

import contextlib
import subprocess
import sys
from collections.abc import Callable, Iterator

import msgspec

from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.figures import Figures, count
from starsd_vllm.evaluate.replay import replay
from starsd_vllm.evaluate.spool import Spool
from starsd_vllm.evaluate.suffix import Suffix

Fleets = list[tuple[int, int, int]]  # each one's k, its engines, and its conversations in flight


@contextlib.contextmanager
def replaying_suffix(spool: Spool, fleets: Fleets) -> Iterator[Callable[[], Figures]]:
    """Yields a function that waits for the next fleet's figures."""
    command = [sys.executable, "-m", __name__, msgspec.json.encode((spool, fleets)).decode()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, pass_fds=[spool.fd]) as process:

        def next_figures() -> Figures:
            if not (process.stdout and (line := process.stdout.readline())):
                raise StarSDError(f"the replay of suffix ended with status {process.wait()}.")
            return msgspec.json.decode(line, type=Figures)

        try:
            yield next_figures
        finally:
            process.kill()


def _main(orders: str) -> None:
    spool, fleets = msgspec.json.decode(orders, type=tuple[Spool, Fleets])
    for k, num_engines, at_once in fleets:
        steps = replay(spool, [Suffix() for _ in range(num_engines)], k, at_once)
        print(msgspec.json.encode(count(steps, spool, lambda part: None)).decode(), flush=True)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):  # the command has ended too
        _main(sys.argv[1])
