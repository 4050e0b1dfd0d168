"""The handshake, and the engines that have passed it."""

from __future__ import annotations

import logging
from collections import OrderedDict

from starsd_vllm.protocol import messages, target
from starsd_vllm.protocol.messages import Hello, Limits, Refusal, Target, Welcome
from starsd_vllm.protocol.text import plain
from starsd_vllm.protocol.vocabulary import Vocabulary
from starsd_vllm.service.engine import Engine
from starsd_vllm.service.window import HEAD_LEN

logger = logging.getLogger(__name__)

MAX_ENGINES = 4096
MAX_NAME_LEN = 96
# Refused engines try again every second.
REFUSAL_LOG_INTERVAL_S = 10.0


class Registry:
    def __init__(
        self, model: str, vocabulary: Vocabulary, head: Target | None, max_len: int, boot_id: bytes
    ) -> None:
        self.head = head  # the states that the drafter reads, if it is a head
        self.model = model[: messages.MAX_TEXT_LEN]
        self.boot_id = boot_id
        self.draining = False
        self.limits = Limits(
            max_frame_bytes=messages.MAX_FRAME_BYTES,
            max_model_len=max_len,
            head_len=HEAD_LEN,
            max_draft_len=min(messages.MAX_DRAFT_LEN, max_len // 8),
            max_sessions=messages.MAX_SESSIONS_PER_ENGINE,
        )
        # By tenant and tag, the longest silent first.
        self.engines: OrderedDict[tuple[str, bytes], Engine] = OrderedDict()
        self._by_peer: dict[tuple[str, bytes], Engine] = {}
        self._vocabulary = vocabulary
        self._next_refusal_log = 0.0

    def greet(self, peer: bytes, tenant: str, hello: Hello, now: float) -> Welcome | Refusal:
        name = plain(hello.name, MAX_NAME_LEN)
        engine = self.engines.get((tenant, hello.tag))
        refusal = self._check(hello)
        if not refusal and self._by_peer.get((tenant, peer), engine) is not engine:
            refusal = Refusal("protocol", "one connection carries one engine.")
        if not refusal and engine is None and not self._make_room():
            refusal = Refusal("full", f"it has {MAX_ENGINES} engines already. Add a replica.")
        if refusal:
            if now >= self._next_refusal_log:
                logger.warning("Refused engine %s: %s", name, refusal.message)
                self._next_refusal_log = now + REFUSAL_LOG_INTERVAL_S
            return refusal
        resumed = engine is not None
        if engine is None:
            engine = Engine(tenant, hello.tag, name, hello.weight, peer, met_at=now, heard_at=now)
            engine.target, engine.step = hello.target, plain(hello.step, 16)
            self.engines[tenant, hello.tag] = engine
            logger.info("Engine %s connected.", name)
        self._by_peer.pop((tenant, engine.peer), None)
        self._by_peer[tenant, peer], engine.peer = engine, peer
        self.find(peer, tenant, now)
        engine.serial = 0
        version = min(hello.version, messages.VERSION)
        return Welcome(
            version,
            self.boot_id,
            self.model,
            self.limits,
            resumed,
            self.draining,
            self.head is not None,
        )

    def find(self, peer: bytes, tenant: str, now: float) -> Engine | None:
        """The engine that has just been heard on this connection."""
        if (engine := self._by_peer.get((tenant, peer))) is not None:
            engine.heard_at = now
            self.engines.move_to_end((tenant, engine.tag))
        return engine

    def all_engines(self) -> list[Engine]:
        """Oldest first. The copy is atomic, so any thread may call this."""
        return sorted(list(self._by_peer.values()), key=lambda engine: engine.met_at)  # noqa: C414

    def expire(self, heard_before: float) -> None:
        while self.engines:
            engine = next(iter(self.engines.values()))
            if engine.heard_at >= heard_before or engine.sessions:
                break
            logger.info("Engine %s has been silent for long, and is forgotten.", engine.name)
            self.remove(engine)

    def remove(self, engine: Engine) -> None:
        del self.engines[engine.tenant, engine.tag], self._by_peer[engine.tenant, engine.peer]

    def _check(self, hello: Hello) -> Refusal | None:
        if hello.version < 1 or hello.min_version > messages.VERSION:
            return Refusal(
                "version",
                f"the engine speaks protocol versions {hello.min_version} to {hello.version}, and "
                f"the service 1 to {messages.VERSION}. Upgrade the older of the two.",
            )
        if not self._vocabulary.accepts(hello.fingerprint):
            return Refusal(
                "tokenizer",
                f"the engine's tokenizer ({plain(hello.tokenizer, 256)}) and the service's "
                f"({self._vocabulary.name}) give tokens different ids. Serve a draft model of "
                "the target's family.",
            )
        return target.check(hello.target, self.head) if self.head else None

    def _make_room(self) -> bool:
        """An engine without sessions loses nothing by being forgotten."""
        if len(self.engines) >= MAX_ENGINES:
            idle = next((engine for engine in self.engines.values() if not engine.sessions), None)
            if idle is None:
                return False
            self.remove(idle)
        return True
