"""Measures what shared answers cost a `--memory-only` service on one core, and cost an engine.

The service and the sockets are real. The fleet is simulated: its engines send and ask for text as
real ones do, but decode nothing. The figures are the service's memory for each token when it is
full, the time that a new engine and a restarted service take to load the text, and the service's
CPU load under 32 and 256 engines. Lastly, one engine of each fleet is replaced by a real
`DraftClient`, whose steps are timed.
"""

import itertools
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import zmq
from msgspec.structs import replace

from benchmarks.support import recorded_logits
from benchmarks.support.common import arguments, running_service, save, show
from starsd_vllm import DraftClient
from starsd_vllm.client.connection import open_network
from starsd_vllm.client.link import hello_of
from starsd_vllm.client.log_sync import LIVE_BYTES_PER_S
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.client.session import new_answer_id
from starsd_vllm.memory.options import MemoryOptions
from starsd_vllm.protocol import codec
from starsd_vllm.protocol.chunks import Chunk, write_batch
from starsd_vllm.protocol.messages import MAX_LIVE_BYTES, Sync, Synced
from starsd_vllm.protocol.scopes import CONTEXT_LEN, Owner
from starsd_vllm.protocol.tokens import TOKEN_BYTES, unpack

SCOPE = "bench"
VOCABULARY = recorded_logits.vocabulary()
NUM_REQUESTS = 24
ANSWER_LEN = 400
STEP_S = 0.025
WARM_UP_S = 2
TEXT = (np.random.default_rng(0).zipf(1.2, 1 << 22) % VOCABULARY.size).astype("<u4").tobytes()


class SyncingEngine:
    """An engine that only syncs text. Each of its requests commits `rate` tokens a second."""

    def __init__(self, network, rate):
        [addresses] = network.addresses(0).values()
        self.transport = network.connect(addresses)
        self._rate = rate
        self.due_at = None
        self.sent_at = time.monotonic()
        self._cursor = None
        self._requests = [
            self._new_request(start) for start in np.random.randint(ANSWER_LEN, size=NUM_REQUESTS)
        ]
        hello = replace(hello_of(ClientOptions(scope=SCOPE), VOCABULARY), tag=os.urandom(16))
        while not self.transport.send(codec.encode(hello)):
            time.sleep(0.001)

    def receive_reply(self):
        """Take the service's reply, and return how many bytes of other engines' text it brought."""
        reply = codec.decode_from_service(self.transport.receive())
        if not isinstance(reply, Synced):
            self._cursor = None
            self.due_at = self.sent_at
            return 0
        self._cursor = reply.cursor
        self.due_at = self.sent_at + max(reply.interval_s, STEP_S)
        return sum(map(len, reply.live))

    def send(self, now):
        """Send the tokens that were committed since the last sync, and return their number."""
        seconds = now - self.sent_at
        chunks = []
        count = min(max(round(self._rate * seconds), 1), ANSWER_LEN)
        for at, (answer, began_at, start) in enumerate(self._requests):
            first = (answer % (1 << 21) + start) * TOKEN_BYTES
            tokens = TEXT[first : first + (CONTEXT_LEN + count) * TOKEN_BYTES]
            chunks.append(Chunk(answer, start, CONTEXT_LEN, tokens, began_at, Owner()))
            goes_on = start + count < ANSWER_LEN
            self._requests[at] = (
                (answer, began_at, start + count) if goes_on else self._new_request(0)
            )
        budget = int(min(LIVE_BYTES_PER_S * seconds, MAX_LIVE_BYTES))
        message = Sync(1, b"", write_batch(chunks), cursor=self._cursor, max_live_bytes=budget)
        self.transport.send(codec.encode(message))
        self.due_at = None
        self.sent_at = now
        return count * NUM_REQUESTS

    def _new_request(self, start):
        """Return a request as its answer's id, the time that it began, and its answer's length."""
        return new_answer_id(), time.time(), int(start)


def run_fleet(service, num_engines, rate, keep_running):
    """Run the engines while `keep_running(seconds)` is true, and return the service's figures.

    The seconds and the figures both count from the end of the warm-up.
    """
    network = open_network(service.endpoint, None)
    poller = zmq.Poller()
    engines = {
        each.transport.socket: each
        for each in (SyncingEngine(network, rate) for _ in range(num_engines))
    }
    for socket in engines:
        poller.register(socket, zmq.POLLIN)
    process = psutil.Process(service.process.pid)
    cpu_before_s = None
    num_tokens = 0
    num_bytes = 0
    started = time.monotonic() + WARM_UP_S
    while True:
        now = time.monotonic()
        seconds = now - started
        if not keep_running(seconds):
            break
        if cpu_before_s is None and seconds > 0:
            cpu_before_s = sum(process.cpu_times()[:2])
            num_tokens = 0
            num_bytes = 0
        num_bytes += sum(engines[socket].receive_reply() for socket, _ in poller.poll(2))
        num_tokens += sum(e.send(now) for e in engines.values() if e.due_at and e.due_at <= now)
    for engine in engines.values():
        engine.transport.close()
    cpu_s = sum(process.cpu_times()[:2]) - cpu_before_s
    return {
        "tokens_per_s": num_tokens / seconds,
        "sent_mib_per_s": num_bytes / seconds / 2**20,
        "service_cpu": cpu_s / seconds,
    }


def real_engine(endpoint, duration_s):
    """Measure the CPU time that a real client's thread takes for a step of 16 requests."""
    with DraftClient(endpoint, VOCABULARY, scope=SCOPE, memory_tokens="256k") as client:
        client.wait_ready()
        tokens = itertools.cycle(unpack(TEXT[: 1 << 18]))
        times = []
        for step in range(int((WARM_UP_S + duration_s) / STEP_S)):
            # All requests begin in the first step, and each is replaced once in 160 steps.
            new_tags = range(step % 160, 16, 160) if step else range(16)
            for tag in new_tags:
                client.open(tag, list(itertools.islice(tokens, 100)))
            new = {tag: list(itertools.islice(tokens, 2)) for tag in range(16)}
            started = time.thread_time()
            client.propose(new, 4)
            times.append(1000 * (time.thread_time() - started))
            time.sleep(STEP_S)
    times = times[int(WARM_UP_S / STEP_S) :]
    return {"mean_ms": statistics.mean(times), "p99_ms": float(np.percentile(times, 99))}


def main():
    parser = arguments(__doc__)
    parser.add_argument("--duration-s", type=float, default=10)
    parser.add_argument(
        "--rate", type=float, default=90, help="how many tokens a request commits in a second"
    )
    args = parser.parse_args()
    results = {}

    def note(label, figures):
        results[label] = figures
        show(label, figures)

    with tempfile.TemporaryDirectory() as folder:
        flags = "--state-dir", folder, "--drain-timeout-s", 0
        with running_service(*flags, model="--memory-only") as service:
            resident = psutil.Process(service.process.pid).memory_info
            empty = resident().rss
            while service.status()["memory_tokens"] < 0.99 * MemoryOptions().memory_tokens:
                run_fleet(service, 8, 4000, lambda seconds: seconds < 4)
            held = service.status()["memory_tokens"]
            note("full", {"tokens": held, "bytes_a_token": (resident().rss - empty) / held})
            started = time.monotonic()
            with DraftClient(service.endpoint, VOCABULARY, scope=SCOPE) as client:
                client.wait_ready()
                held = client._pool.local_log.log.num_tokens
            note("a new engine", {"tokens": held, "s": time.monotonic() - started})
        started = time.monotonic()
        with running_service(*flags, model="--memory-only") as service:
            note(
                "restart",
                {"tokens": service.status()["memory_tokens"], "s": time.monotonic() - started},
            )
            for size in (32, 256):
                fleet = run_fleet(
                    service, size, args.rate, lambda seconds: seconds < args.duration_s
                )
                note(f"{size} engines", fleet)
                service.stop()
                service.start().wait_healthy()
                with ThreadPoolExecutor(1) as pool:
                    real = pool.submit(real_engine, service.endpoint, args.duration_s)
                    run_fleet(service, size - 1, args.rate, lambda _, real=real: not real.done())
                note(f"an engine among {size}", real.result())
                service.stop()
                service.start().wait_healthy()
    save(args, "log_cost", results)


if __name__ == "__main__":
    main()
