"""The courier's process, which `supervisor` starts as `python -m starsd_vllm.mailbox`.

The courier is a process because a thread would compete with vLLM's scheduler for the GIL. It reads
its config from stdin, maps the mailbox, and then calls `Courier.turn` until stdin is closed. Its
log goes to the worker, through stdout.
"""

from __future__ import annotations

import ctypes
import logging
import os
import random
import select
import signal
import sys
import time
from collections.abc import Callable, Mapping

import msgspec

from starsd_vllm.client.connection import Network, open_network
from starsd_vllm.client.head_client import wants_states
from starsd_vllm.client.live_gain import MAILBOX_SAMPLE, Alone, GainSampler
from starsd_vllm.client.local_log import LocalLog
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.client.pool import Pool
from starsd_vllm.client.retention import Lease, Retention
from starsd_vllm.client.stepper import Stepper
from starsd_vllm.drafting.index import Labels
from starsd_vllm.errors import StarSDError, without_text
from starsd_vllm.mailbox.courier import Courier, Feed
from starsd_vllm.mailbox.host import Mailbox
from starsd_vllm.mailbox.layout import SharedMemory, Words
from starsd_vllm.mailbox.supervisor import CourierConfig, LogLine, Notice, Ready, WantsStates
from starsd_vllm.options import from_mapping

# A GPU cannot wake a process, so the courier polls the mailbox. It sleeps for this fraction of the
# time since the last step, within the two bounds. So it sees a step within 2% of a step's length.
POLL_SHARE = 0.02
MIN_POLL_S = 0.0001
MAX_POLL_S = 0.05
# A courier with no requests sleeps until the worker wakes it, with two exceptions, in which it
# polls this often. An engine with a scope must renew its lease, and an engine that is running only
# local requests must not look silent to the service.
IDLE_POLL_S = 0.5
# The longest sleep while the courier is catching up with its scope's log.
CATCH_UP_POLL_S = 0.001
_PR_SET_PDEATHSIG = 1


class _ToWorker(logging.Handler):
    """Sends log records to the worker, which logs them as its own."""

    def emit(self, record: logging.LogRecord) -> None:
        _tell_worker(LogLine(record.levelno, record.getMessage()))


def _tell_worker(notice: Notice) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(notice) + b"\n")
    sys.stdout.buffer.flush()


def courier_of(
    config: CourierConfig,
    options: ClientOptions,
    arrays: Mapping[str, Words],
    mailbox: Mailbox,
    network: Network,
    clock: Callable[[], float],
) -> Courier:
    """Build a courier and its client. The simulator calls this with its own network and clock."""
    local_log = None
    if options.scope:
        lease = Lease()
        labels_time, labels_key = config.labels
        feed = Feed(arrays, options.memory_tokens, Labels(labels_time, labels_key), lease)
        local_log = LocalLog(Retention(options.scope, lease), feed, options.memory_tokens)
    pool = Pool(network, config.hello, random.Random(), local_log)
    # The live gain needs a baseline. Without a head, the courier replays the engine's own drafter.
    # Beside a head, the device counts the head's own tokens.
    alone = None if config.beside_head else Alone(options, config.vocab_size, clock())
    stepper = Stepper(
        options,
        pool,
        clock,
        num_in_lockstep=config.num_in_lockstep,
        gain_sampler=GainSampler(MAILBOX_SAMPLE, alone),
        spelling=config.spelling,
    )
    return Courier(mailbox, stepper, clock)


def _serve(config: CourierConfig) -> None:
    """Run the courier until the worker closes stdin."""
    options = ClientOptions(**from_mapping(ClientOptions, config.options))
    arrays = SharedMemory(config.layout, config.memory_fd).arrays
    mailbox = Mailbox(arrays)
    network = open_network(config.endpoint, options.key_file)
    courier = courier_of(config, options, arrays, mailbox, network, time.monotonic)
    pool = courier.pool
    problem = ""
    try:
        pool.wait_ready(config.greeting_timeout_s, time.monotonic)
    except StarSDError as error:
        problem = str(error)
    courier.turn()
    serves_head = wants_states(pool.replicas)
    if serves_head:
        _tell_worker(WantsStates())
    _tell_worker(Ready(problem))

    active_at = time.monotonic()
    while True:
        if courier.turn():
            active_at = time.monotonic()
        if not serves_head and wants_states(pool.replicas):
            serves_head = True
            _tell_worker(WantsStates())
        must_keep_in_touch = bool(options.scope) or mailbox.runs_local_requests
        timeout_s = _sleep_s(courier, time.monotonic() - active_at, must_keep_in_touch)
        readable, _, _ = select.select([sys.stdin], [], [], timeout_s)
        if readable:  # The worker has written a byte to wake us, or has closed the pipe.
            if not os.read(sys.stdin.fileno(), 1 << 16):
                break
            active_at = time.monotonic()
    courier.close()


def _sleep_s(courier: Courier, quiet_s: float, must_keep_in_touch: bool) -> float | None:
    """How long to sleep, `quiet_s` after the last step or waking. None is until the next waking."""
    poll_s = min(max(POLL_SHARE * quiet_s, MIN_POLL_S), MAX_POLL_S)
    if courier.is_behind:
        return min(poll_s, CATCH_UP_POLL_S)
    if not courier.is_idle:
        return poll_s
    return IDLE_POLL_S if must_keep_in_touch else None


def main() -> int:
    # Have Linux kill this process when the worker dies. The end of stdin is not enough, because a
    # fork of a killed worker may still hold the pipe open.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    logger = logging.getLogger("starsd_vllm")
    logger.addHandler(_ToWorker())
    logger.setLevel(logging.INFO)
    try:
        _serve(msgspec.json.decode(sys.stdin.buffer.readline(), type=CourierConfig))
    except StarSDError as error:
        logger.error("The courier cannot start: %s", error)
    except Exception as error:
        logger.error("Output is unaffected, but the courier failed with %s", without_text(error))
    else:
        return 0
    return 1


if __name__ == "__main__":
    sys.exit(main())
