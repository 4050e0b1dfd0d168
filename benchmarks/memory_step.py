"""What a memory-only service costs: the steps that one core carries, and the bytes for a token.

The service and the sockets are real. Answers are made of random phrases, of which some are common.
Each measured step waits for its drafts, and the memory is full, so old text is being erased.
"""

import itertools
import os
import tempfile
import time

import numpy as np
import psutil
from msgspec.structs import replace

from benchmarks import recorded_device
from benchmarks.common import arguments, running_service, save, show
from starsd_vllm import DraftClient
from starsd_vllm.client.connection import open_network
from starsd_vllm.client.link import hello_of
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.evaluate.conversation import Trace
from starsd_vllm.protocol import codec, columns
from starsd_vllm.protocol.messages import Answer, Open, Step
from starsd_vllm.protocol.tokens import TOKEN_BYTES, pack

PROMPT, ANSWER, K, WARM_UP_S = 256, 128, 4, 2
VOCABULARY = recorded_device.vocabulary()
BOOK = np.random.default_rng(0).zipf(1.2, (1 << 20, 8)) % VOCABULARY.size
OPTIONS = {"scope": "bench", "timeout_ms": 60_000, "min_confidence": 0, "required": True}


def phrases(seed):
    """Endless traces."""
    rng = np.random.default_rng(seed)
    while True:
        text = BOOK[rng.zipf(1.1, (PROMPT + ANSWER) // 4) % len(BOOK)].ravel().tolist()
        yield Trace(text[:PROMPT], text[PROMPT:][: rng.integers(ANSWER // 2, ANSWER * 3 // 2)])


def fill(client, service, num_tokens):
    """Each batch ends with a step that waits, so that no queue overflows."""
    traces = phrases(1)
    while num_tokens > 0:
        batch = dict(enumerate(itertools.islice(traces, 32)))
        for tag, trace in batch.items():
            client.open(tag, trace.prompt[-16:])
        client.propose({tag: trace.output for tag, trace in batch.items()}, 1)
        num_tokens -= sum(len(trace.output) for trace in batch.values())
    for tag in batch:
        client.release(tag)
    return service.status()["memory_tokens"]


class Asker:
    """An engine that costs less than the service does, so that a few of them keep it busy."""

    def __init__(self, network, traces, num_requests):
        [addresses] = network.addresses(0).values()
        self.transport, self.asked_at = network.connect(addresses), 0
        self._traces, self._size = traces, num_requests
        self._requests, self._numbers = {}, itertools.count(1)
        hello = hello_of(ClientOptions(scope=OPTIONS["scope"]), VOCABULARY)
        while not self.transport.send(codec.encode(replace(hello, tag=os.urandom(16)))):
            time.sleep(0.01)

    def step(self):
        """Each request commits 2 or 3 tokens, whatever its draft."""
        requests, step = self._requests, Step(k=K)
        for number in [n for n, (text, at) in requests.items() if at * TOKEN_BYTES >= len(text)]:
            del requests[number]
            step.releases.append(number)
        for prompt, output in itertools.islice(self._traces, self._size - len(requests)):
            requests[number := next(self._numbers)] = (pack(prompt + output), PROMPT)
            step.opens.append(Open(number, pack(prompt), 0, 0, 0, 0, generations=(0, 0)))
        starts, tokens = [at for _, at in requests.values()], []
        for number, (text, at) in requests.items():
            requests[number] = (text, end := at + 2 + number % 2)
            tokens.append(text[at * TOKEN_BYTES : end * TOKEN_BYTES])
        step.updates = columns.write_updates(list(requests), starts, tokens, [None] * len(starts))
        self.asked_at = time.monotonic()
        self.transport.send(codec.encode(step))


def carried(endpoint, traces, num_engines, num_requests, duration_s):
    """Request-steps a second, when each engine asks again as soon as it has its drafts."""
    network, waits, num_drafts = open_network(endpoint, None), [], 0
    askers = [Asker(network, traces, num_requests) for _ in range(num_engines)]
    started = time.monotonic() + WARM_UP_S
    while (seconds := time.monotonic() - started) < duration_s:
        network.wait([asker.transport for asker in askers], 0.1)
        for asker in askers:
            if frame := asker.transport.receive():
                if isinstance(answer := codec.decode_from_service(frame), Answer) and seconds > 0:
                    waits.append(time.monotonic() - asker.asked_at)
                    num_drafts += len(list(columns.read_tables(answer.tables)))
                asker.step()
    for asker in askers:
        asker.transport.close()
    p50, p99, longest = (1000 * np.quantile(waits, [0.5, 0.99, 1])).tolist()
    per_s = num_drafts / seconds
    return {"per_s": per_s, "wait_ms": p50, "p99_wait_ms": p99, "longest_wait_ms": longest}


def measure(num_tokens, duration_s):
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--memory-tokens", num_tokens, "--state-dir", folder, "--drain-timeout-s", 0]
        started = time.monotonic()
        with running_service(*flags, model="--memory-only") as service:
            figures = {"start_s": time.monotonic() - started}
            process = psutil.Process(service.process.pid)
            empty = process.memory_info().rss
            with DraftClient(service.endpoint, VOCABULARY, **OPTIONS) as client:
                held = fill(client, service, num_tokens)
            figures |= {"tokens": held, "bytes_a_token": (process.memory_info().rss - empty) / held}
            same = (Trace([7] * PROMPT, [7] * len(trace.output)) for trace in phrases(4))
            for name, traces, num_engines, num_requests in (
                ("1 engine of 16", phrases(2), 1, 16),
                ("16 engines of 16", phrases(3), 16, 16),
                ("16 engines of 64", phrases(4), 16, 64),
                ("16 engines of 64, one token", same, 16, 64),
            ):
                figures[name] = carried(
                    service.endpoint, traces, num_engines, num_requests, duration_s
                )
        started = time.monotonic()
        with running_service(*flags, model="--memory-only"):
            return figures | {"restart_s": time.monotonic() - started}


def main():
    parser = arguments(__doc__)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1 << 20, 16 << 20])
    parser.add_argument("--duration-s", type=float, default=10)
    args, results = parser.parse_args(), {}
    for num_tokens in args.tokens:
        results[label := f"{num_tokens} tokens"] = measure(num_tokens, args.duration_s)
        show(label, results[label])
    save(args, "memory_step", results)


if __name__ == "__main__":
    main()
