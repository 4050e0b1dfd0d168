"""The service and a client in one thread, with no socket between them."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from starsd_vllm.client.connection import Network
from starsd_vllm.client.directory import Addresses
from starsd_vllm.client.draft_client import DraftClient
from starsd_vllm.errors import StarSDError
from starsd_vllm.protocol import codec
from starsd_vllm.protocol.vocabulary import Vocabulary
from starsd_vllm.service.core import Core
from starsd_vllm.service.options import ServiceOptions
from starsd_vllm.sources.interface import Source

# Each step waits for whole drafts, and a prompt that has been read is not read again.
_PATIENT = {"timeout_ms": 3_600_000, "min_confidence": 0, "share_prefixes": True}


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
