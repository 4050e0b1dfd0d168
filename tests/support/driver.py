"""One request on a real `DraftClient`, with the toy target."""

import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor

from harness.launch import free_port
from starsd_vllm import DraftClient
from starsd_vllm.cli import main
from starsd_vllm.client.connection import open_network
from starsd_vllm.client.control import ForgetOrder
from starsd_vllm.protocol.scopes import digest
from starsd_vllm.service import server
from starsd_vllm.service.options import ServiceOptions
from starsd_vllm.sources.loading import load_source
from tests.support import toy
from tests.support.waiting import eventually


def connect(endpoint, **options):
    options = {"ngram": False, "min_confidence": 0, "timeout_ms": 20_000, **options}
    return DraftClient(endpoint, toy.VOCABULARY, **options)


class Request:
    def __init__(self, client, prompt=(1, 2, 3), tag="req"):
        self.client = client
        self.tag = tag
        self.history = list(prompt)
        self.draft = []
        self._rng = random.Random(0)
        client.open(tag, prompt)

    def step(self):
        """Whether the step got its whole draft. Any draft must continue the true history."""
        new = toy.verify(self.history, self.draft, self._rng)
        self.history += new
        self.draft = self.client.propose({self.tag: new}, k=4)[self.tag]
        assert self.draft == toy.continuation(self.history, 4)[: len(self.draft)]
        return len(self.draft) == 4

    def recovers(self):
        return eventually(lambda: all(self.step() for _ in range(5)))

    def goes_without(self):
        return eventually(lambda: not any(self.step() or self.draft for _ in range(5)))


def answer(client, tokens, prompt=(1, 2, 3), **request):
    """A whole request of one step. Return its draft."""
    client.open("whole", prompt, **request)
    draft = client.propose({"whole": tokens}, k=4)["whole"]
    client.release("whole")
    return draft


def recalls(client, text, **request):
    client.wait_ready()
    return answer(client, [], list(text[:20]), **request) == list(text[20:24])


def forget(endpoint, scope, *flags):
    return main(["control", endpoint, "forget", "--scope", scope, "--no-wait", *map(str, flags)])


def erase(endpoint, scope):
    """As `forget` begins. Without a --state-dir, the command itself would go on for a minute."""
    order = ForgetOrder(open_network(endpoint, None), digest(scope), time.time_ns(), time.monotonic)
    assert not order.begin(timeout_s=10).failures(waits=True)


@contextlib.contextmanager
def in_this_process(**options):
    """A real service on a thread, so that a test can patch it. Yields its two ports."""
    ports = {"port": free_port(), "http_port": free_port()}
    with (
        server.started(ServiceOptions(**ports, **options), load_source) as loop,
        ThreadPoolExecutor(1) as pool,
    ):
        done = pool.submit(loop.run)
        try:
            yield ports.values()
        finally:
            loop.stop(0)
            done.result()
