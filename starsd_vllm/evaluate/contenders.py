"""Our ways of drafting, each as one drafter that stands for a whole fleet."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from starsd_vllm.client.connection import Network
from starsd_vllm.client.draft_client import DraftClient
from starsd_vllm.client.endpoint import Addresses
from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.engines import Engines
from starsd_vllm.evaluate.options import EvalOptions
from starsd_vllm.evaluate.replay import Proposer
from starsd_vllm.evaluate.verdict import MEMORY, MIX, MODEL
from starsd_vllm.protocol import codec
from starsd_vllm.protocol.vocabulary import Vocabulary
from starsd_vllm.service.core import Core
from starsd_vllm.service.options import ServiceOptions
from starsd_vllm.sources.interface import Source
from starsd_vllm.sources.loading import load_source

# By name: what starts a contender from an empty state, and stops it afterwards.
Contenders = dict[str, Callable[[], contextlib.AbstractContextManager[Proposer]]]
# Each step waits for whole drafts, and a prompt that has been read is not read again.
_PATIENT = {"timeout_ms": 3_600_000, "min_confidence": 0, "share_prefixes": True}


def in_this_process(options: EvalOptions, vocabulary: Vocabulary) -> Contenders:
    contenders: Contenders = {MEMORY: lambda: contextlib.nullcontext(Engines(vocabulary.size))}
    if not options.draft:
        return contenders
    # A draft model on a CPU may take minutes for one step's prompts.
    served = ServiceOptions(model=options.draft, lookahead=False, session_timeout_s=86400)
    served = dataclasses.replace(served, **vars(options.for_another_model()))
    if (source := load_source(served)).wants_states:
        raise StarSDError(f"--draft {options.draft} is a head. Use --head-acceptance.")
    return contenders | with_model(source, served, vocabulary)


def with_model(source: Source, served: ServiceOptions, vocabulary: Vocabulary) -> Contenders:
    @contextlib.contextmanager
    def start(**mixing: object) -> Iterator[Proposer]:
        with LocalClient(LocalService(source, served), vocabulary, **mixing) as client:
            yield cast(Proposer, client)

    with start():  # a mistake there shows before any replay
        return {MODEL: start, MIX: functools.partial(start, scope="replay")}


class LocalService:
    """It is the client's `Network` and its one `Transport`. It works when asked to receive."""

    problem = ""

    def __init__(self, source: Source, options: ServiceOptions) -> None:
        self.core = Core(source, options, time.time() - time.monotonic())
        self.unresolved: list[str] = []
        self._has_news, self._frames = False, deque[bytes]()
        self._addresses: Addresses = {"this process": ()}

    def send(self, frame: bytes, parts: Sequence[bytes] = ()) -> bool:
        self.core.receive(b"", "", [frame], time.monotonic())
        self._has_news = True
        return True

    def receive(self) -> bytes | None:
        if self._has_news:
            core, now, self._has_news = self.core, time.monotonic, False
            while core.launch(now()):
                while core.launched_at is not None:
                    core.collect(now())
                if core.num_failures:
                    raise StarSDError("a pass of the draft model has failed, as logged above.")
            self._frames += (codec.encode(message) for _, message in core.take_messages(now()))
            core.keep_up(now())
        return self._frames.popleft() if self._frames else None

    def addresses(self, now: float) -> Addresses:
        return self._addresses

    def connect(self, addresses: object) -> LocalService:
        return self

    def is_connected(self) -> bool:
        return True

    def diagnosis(self) -> str:
        return "it is in this process"

    def wait(self, transports: list[Any], timeout_s: float) -> None:
        """There is nobody to wait for."""

    def reset(self) -> None:
        self._frames.clear()

    def close(self) -> None:
        self._frames.clear()


class LocalClient(DraftClient):
    """It stands for a whole fleet, whose engines would all get the same from a shared service."""

    _sample_size = 0
    _lease_s = math.inf  # nothing can forget behind its back

    def __init__(self, service: LocalService, vocabulary: Vocabulary, **options: Any) -> None:
        self._service = service
        super().__init__("", vocabulary, **_PATIENT, **options)
        self.wait_ready()

    def _open_network(self, endpoint: str | Sequence[str] | None) -> Network:
        return self._service
