"""The courier's start-up time, memory, and time for a step. Triton's interpreter is the device."""

import os
import random
import statistics
import time

import psutil

from benchmarks.support.common import CPUS, arguments, running_service, save, show
from starsd_vllm.client.connection import open_network
from starsd_vllm.client.link import hello_of
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.client.pool import Pool
from starsd_vllm.client.session import Spelling
from starsd_vllm.client.stepper import Stepper
from starsd_vllm.mailbox.courier import Courier
from starsd_vllm.mailbox.layout import Layout, SharedMemory
from starsd_vllm.mailbox.supervisor import CourierConfig, Supervisor
from tests.support import toy

HELLO = hello_of(ClientOptions(name="bench"), toy.VOCABULARY)
STEPS = 6


def as_a_process(endpoint):
    """From its start to the service's welcome, with the mailbox of 1,024 requests."""
    layout = Layout.of(1024, 4, 1 << 17, False)
    memory = SharedMemory(layout)
    runs = []
    orders = CourierConfig(
        endpoint,
        {},
        HELLO,
        1,
        layout,
        memory.fd,
        10,
        False,
        Spelling(),
        toy.VOCAB_SIZE,
        (0, b"key"),
    )
    for _ in range(5):
        courier = Supervisor(orders, lambda: None)
        started = time.perf_counter()
        assert not courier.start()
        runs.append((time.perf_counter() - started, psutil.Process(courier.pid).memory_info().rss))
        courier.stop()
    seconds, resident = map(statistics.median, zip(*runs, strict=True))
    return {"start_s": seconds, "own_mb": resident / 1e6, "mailbox_mb": memory.words.nbytes / 1e6}


def step_us(endpoint, num_requests):
    """It reads the step, reports it, and later writes the service's look-ahead to the mailbox."""
    from tests.mailbox.rig import Rig

    rng = random.Random(0)
    times = []
    with Rig(num_requests, ring_len=256, ngram=False, timeout_ms=0) as rig:
        pool = Pool(open_network(endpoint, None), HELLO, rng)
        pool.wait_ready(10, time.monotonic)
        courier = Courier(rig.mailbox, Stepper(rig.options, pool, time.monotonic), time.monotonic)
        for tag in range(num_requests):
            rig.add(tag, rng.choices(range(toy.VOCAB_SIZE), k=100))
        drafts = {tag: [] for tag in rig.requests}
        for _ in range(STEPS):
            histories = rig.slots.histories
            drafts = rig.step({tag: toy.verify(histories[tag], drafts[tag], rng) for tag in drafts})
            times.append(0)
            for pause_s in (0.5, 0):
                started = time.perf_counter()
                courier.turn()
                times[-1] += time.perf_counter() - started
                time.sleep(pause_s)
        courier.close()
    return 1e6 * statistics.median(times[1:])


def main():
    args = arguments(__doc__).parse_args()
    os.environ["TRITON_INTERPRET"] = "1"
    flags = ("--max-model-len", "512", "--kv-cache-memory-bytes", "1M")
    with running_service(*flags, model="toy", module="tests.support.toy") as service:
        os.sched_setaffinity(0, CPUS)
        results = as_a_process(service.endpoint)
        results["step_us"] = {size: step_us(service.endpoint, size) for size in (1, 256)}
    show("courier_cost", results)
    save(args, "courier_cost", results)


if __name__ == "__main__":
    main()
