"""Measures the courier's start-up time, its memory, and its time for one step.

The courier and the service are real, and the service runs a toy draft model. The GPU's side of the
mailbox runs under Triton's interpreter, and its time is not counted. Steps are timed for 1 and 256
requests.
"""

import os
import random
import statistics
import time

import psutil

from benchmarks.support.common import CPUS, arguments, running_service, save, show
from starsd_vllm import DraftClient
from starsd_vllm.client.connection import open_network
from starsd_vllm.client.link import hello_of
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.client.pool import Pool
from starsd_vllm.client.session import Spelling
from starsd_vllm.client.stepper import Stepper
from starsd_vllm.mailbox.courier import Courier
from starsd_vllm.mailbox.layout import FED, FIELDS_MASK, Layout, SharedMemory
from starsd_vllm.mailbox.supervisor import CourierConfig, Supervisor
from tests.support import toy
from tests.support.driver import answer
from tests.support.waiting import eventually

STEPS = 6


def hello(scope=None):
    return hello_of(ClientOptions(name="bench", scope=scope), toy.VOCABULARY)


def share_an_answer(endpoint, scope):
    with DraftClient(endpoint, toy.VOCABULARY, scope=scope) as client:
        client.wait_ready()
        answer(client, list(range(40)))


def process_costs(endpoint, scope=None):
    """Measure a courier process that has a mailbox for 1,024 requests.

    The time runs from the start of the process to the service's welcome. With a scope, the
    memory is measured once the courier has passed on an answer, which loads its compiled loops.
    """
    layout = Layout.of(num_slots=1024, k=4, max_model_len=1 << 17, is_fed=scope is not None)
    memory = SharedMemory(layout)
    runs = []
    config = CourierConfig(
        endpoint=endpoint,
        options={"scope": scope} if scope else {},
        hello=hello(scope),
        num_in_lockstep=1,
        layout=layout,
        memory_fd=memory.fd,
        greeting_timeout_s=10,
        beside_head=False,
        spelling=Spelling(),
        vocab_size=toy.VOCAB_SIZE,
        labels=(0, b"key"),
    )
    for _ in range(5):
        courier = Supervisor(config, lambda: None)
        started = time.perf_counter()
        assert not courier.start()
        start_s = time.perf_counter() - started
        if scope:
            is_fed = eventually(lambda: memory.arrays["control"][FED] & FIELDS_MASK, timeout_s=60)
            assert is_fed, "the courier passed on no answer"
        runs.append((start_s, psutil.Process(courier.pid).memory_info().rss))
        courier.stop()
    seconds, resident = map(statistics.median, zip(*runs, strict=True))
    return {"start_s": seconds, "own_mb": resident / 1e6, "mailbox_mb": memory.words.nbytes / 1e6}


def step_us(endpoint, num_requests):
    """Return the courier's median microseconds for a step, which takes it two turns.

    In the first turn it reads the step and reports it to the service. In the second, half a second
    later, it writes the service's look-ahead to the mailbox.
    """
    from tests.mailbox.rig import Rig

    rng = random.Random(0)
    times = []
    with Rig(num_requests, ring_len=256, ngram=False, timeout_ms=0) as rig:
        pool = Pool(open_network(endpoint, None), hello(), rng)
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
        results = process_costs(service.endpoint)
        share_an_answer(service.endpoint, scope="bench")
        results["with_a_scope"] = process_costs(service.endpoint, scope="bench")
        results["step_us"] = {size: step_us(service.endpoint, size) for size in (1, 256)}
    show("courier_cost", results)
    save(args, "courier_cost", results)


if __name__ == "__main__":
    main()
