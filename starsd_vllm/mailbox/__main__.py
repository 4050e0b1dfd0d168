"""The courier's process. A thread would compete with vLLM's scheduler for the GIL."""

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

# A device cannot wake a process, so the mailbox is polled: after this part of the time since the
# last step, within these bounds. A step is then seen within 2% of its length.
POLL_SHARE = 0.02
MIN_POLL_S = 0.0001
MAX_POLL_S = 0.05
# An idle engine with a scope must renew its lease. One whose requests all stay in the engine must
# not look silent.
IDLE_POLL_S = 0.5
CATCH_UP_POLL_S = 0.001
_PR_SET_PDEATHSIG = 1


class _ToWorker(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say(LogLine(record.levelno, record.getMessage()))


def _say(notice: Notice) -> None:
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
    local_log = None
    if options.scope:
        lease = Lease()
        feed = Feed(arrays, options.memory_tokens, Labels(*config.labels), lease)
        local_log = LocalLog(Retention(options.scope, lease), feed, options.memory_tokens)
    pool = Pool(network, config.hello, random.Random(), local_log)
    alone = None if config.beside_head else Alone(options, config.vocab_size, clock())
    comparison = GainSampler(MAILBOX_SAMPLE, alone)
    stepper = Stepper(
        options,
        pool,
        clock,
        num_in_lockstep=config.num_in_lockstep,
        comparison=comparison,
        spelling=config.spelling,
    )
    return Courier(mailbox, stepper, clock)


def _serve(config: CourierConfig) -> None:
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
    if wanted_states := wants_states(pool.replicas):
        _say(WantsStates())
    _say(Ready(problem))

    active_at = time.monotonic()
    while True:
        if courier.turn():
            active_at = time.monotonic()
        if not wanted_states and (wanted_states := wants_states(pool.replicas)):
            _say(WantsStates())
        pause_s = min(max(POLL_SHARE * (time.monotonic() - active_at), MIN_POLL_S), MAX_POLL_S)
        idle_s = IDLE_POLL_S if options.scope or mailbox.runs_kept else None
        timeout_s = idle_s if courier.is_idle else pause_s
        if courier.is_behind:
            timeout_s = min(pause_s, CATCH_UP_POLL_S)
        if select.select([sys.stdin], [], [], timeout_s)[0]:
            if not os.read(sys.stdin.fileno(), 1 << 16):
                break
            active_at = time.monotonic()
    courier.close()


def main() -> int:
    # The input would not end with a killed worker while one of its forks still had the pipe.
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
