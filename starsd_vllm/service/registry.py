"""The handshake, and the engines that have passed it."""

from __future__ import annotations

import logging
from collections import OrderedDict
from dataclasses import dataclass, field

from msgspec.structs import replace

from starsd_vllm.logs import plain
from starsd_vllm.memory.scopes import MAX_ENGINE_SCOPES, NO_SCOPE, Key
from starsd_vllm.memory.shelves import Memory
from starsd_vllm.models.window import SINK_LEN
from starsd_vllm.protocol import messages
from starsd_vllm.protocol.messages import (
    Counters,
    Hello,
    Limits,
    Refusal,
    Renew,
    Target,
    Welcome,
)
from starsd_vllm.protocol.scopes import MAX_NAME_LEN as MAX_SCOPE_LEN
from starsd_vllm.protocol.scopes import digest
from starsd_vllm.recent import RecentSum
from starsd_vllm.security.users import is_guest
from starsd_vllm.sources.interface import Source
from starsd_vllm.sources.ledger import MAX_ENGINES

logger = logging.getLogger(__name__)


MAX_NAME_LEN = 96
# Refused engines try again every second.
REFUSAL_LOG_INTERVAL_S = 10.0
MAX_REFUSED = 16
# A peer that is refused before its hello is read has no name.
UNNAMED = "an engine or an order"

_NO_ROOM_FOR_SCOPE = Refusal(
    "scope",
    f"it has {MAX_ENGINE_SCOPES} scopes already, and this tenant has its share. Erase one that no "
    "engine uses with `starsd control`, or run another service.",
)
OTHER_USER = Refusal(
    "user",
    "it has no --keys, so only its own user may use a scope or give an order. Run both as one "
    "user, or start it with --keys, or with --insecure.",
)


@dataclass(eq=False)
class Engine:
    """An engine, as the service sees it."""

    tenant: str
    identity: bytes  # random, and the same on each of its connections
    name: str
    weight: float
    target: Target | None
    step: str  # the kind that it uses
    index: int  # in the ledger
    met_at: float
    has_model: bool  # whether the source drafts for it
    scope: int  # its number in the memory, or 0
    scope_name: str
    ngram: bool
    heard_at: float = 0.0
    stepped_at: float | None = None  # when its last updates came
    step_s: float = 0.0  # the time between its last two
    peer: bytes = b""  # its connection's routing id
    renew: Renew | None = None  # its last, if it has a scope
    serial: int = 0
    label: str = ""  # in the metrics
    counters: Counters = field(default_factory=Counters)
    demand: RecentSum = field(default_factory=RecentSum)  # see fairness.py

    # Only sessions.py changes these.
    slots: dict[int, int] = field(default_factory=dict)  # by the numbers that it gave its sessions
    awaited: set[int] = field(default_factory=set)  # slots

    @property
    def is_real(self) -> bool:
        """`starsd check` and `starsd control load` say hello too."""
        return self.step != messages.CHECK

    @property
    def mixes(self) -> bool:
        return bool(self.scope) or self.ngram


class Registry:
    """An engine is known by its tenant and its own random tag, so it can reconnect and go on."""

    def __init__(self, model: str, source: Source, memory: Memory, boot_id: bytes) -> None:
        self.model = model[: messages.MAX_TEXT_LEN]
        self.boot_id = boot_id
        self.draining = False
        self.limits = Limits(
            max_frame_bytes=messages.MAX_FRAME_BYTES,
            max_model_len=source.max_len,
            max_opening_len=source.max_len,
            sink_len=SINK_LEN,
            max_draft_len=min(messages.MAX_DRAFT_LEN, source.max_len // 8),
            max_sessions=messages.MAX_SESSIONS_PER_ENGINE,
        )
        self._source, self._memory = source, memory
        # By tenant and identity, the longest silent first.
        self._engines: OrderedDict[tuple[str, bytes], Engine] = OrderedDict()
        self._by_peer: dict[tuple[str, bytes], Engine] = {}
        self._free_indices = list(reversed(range(MAX_ENGINES)))
        self._next_refusal_log = 0.0
        # For `starsd top`: the cause and the time of each peer's last refusal, the oldest first.
        self.refused: dict[str, tuple[str, float]] = {}

    def greet(self, peer: bytes, tenant: str, hello: Hello, now: float) -> Welcome | Refusal:
        name = plain(hello.name, MAX_NAME_LEN)
        engine = self._engines.get((tenant, hello.tag))
        no_model = self._source.refusal(hello)
        refusal = OTHER_USER if hello.scope and is_guest(tenant) else _check_drafts(hello, no_model)
        if not refusal and self._by_peer.get((tenant, peer), engine) is not engine:
            refusal = Refusal("protocol", "one connection carries one engine.")
        if not refusal and engine is None and not self._make_room():
            refusal = Refusal("full", f"it has {MAX_ENGINES} engines already. Add a replica.")
        scope = NO_SCOPE
        if not refusal and engine is None and hello.scope:
            scope = self._memory.join(Key(tenant, hello.fingerprint.digest, digest(hello.scope)))
            refusal = None if scope else _NO_ROOM_FOR_SCOPE
            if scope:
                self._memory.shelves[scope].name = hello.scope
        if refusal:
            self.log_refusal(f"engine {name}", refusal, now)
            if hello.step != messages.CHECK:
                self.note_refused(f"engine {name}", refusal, now)
            return refusal
        self.refused.pop(f"engine {name}", None)
        resumed = engine is not None
        if engine is None:
            engine = self._engines[tenant, hello.tag] = Engine(
                tenant,
                hello.tag,
                name,
                hello.weight,
                hello.target,
                plain(hello.step, 16),
                index=self._free_indices.pop(),
                met_at=now,
                has_model=no_model is None,
                scope=scope,
                scope_name=hello.scope or "",
                ngram=hello.ngram,
            )
            logger.info("Engine %s connected.", name)
        self._by_peer.pop((tenant, engine.peer), None)
        self._by_peer[tenant, peer], engine.peer = engine, peer
        self.find(peer, tenant, now)
        engine.serial, engine.renew = 0, None
        return Welcome(
            messages.VERSION,
            self.boot_id,
            self.model,
            self.limits_of(engine),
            resumed,
            self.draining,
            wants_states=engine.has_model and self._source.state_reader is not None,
            has_model=engine.has_model,
            looks_ahead=self._source.looks_ahead,
            warning=_warning(hello, no_model)[: messages.MAX_TEXT_LEN],
        )

    def __len__(self) -> int:
        return len(self._engines)

    def log_refusal(self, whom: str, refusal: Refusal, now: float) -> None:
        if now >= self._next_refusal_log:
            logger.warning("Refused %s: %s", whom, refusal.message)
            self._next_refusal_log = now + REFUSAL_LOG_INTERVAL_S

    def note_refused(self, whom: str, refusal: Refusal, now: float) -> None:
        self.refused.pop(whom, None)
        self.refused[whom] = plain(refusal.message), now
        if len(self.refused) > MAX_REFUSED:
            del self.refused[next(iter(self.refused))]

    def find(self, peer: bytes, tenant: str, now: float) -> Engine | None:
        """The engine that has just been heard on this connection."""
        if (engine := self._by_peer.get((tenant, peer))) is not None:
            engine.heard_at = now
            self._engines.move_to_end((tenant, engine.identity))
        return engine

    def all_engines(self) -> list[Engine]:
        """Oldest first. The copy is atomic, so any thread may call this."""
        return sorted(list(self._by_peer.values()), key=lambda engine: engine.met_at)  # noqa: C414

    def real_engines(self) -> list[Engine]:
        return [engine for engine in self.all_engines() if engine.is_real]

    def expire(self, heard_before: float) -> None:
        while self._engines:
            engine = next(iter(self._engines.values()))
            if engine.heard_at >= heard_before or engine.slots:
                break
            logger.info("Engine %s has been silent for long, and is forgotten.", engine.name)
            self.remove(engine)

    def remove(self, engine: Engine) -> None:
        del self._engines[engine.tenant, engine.identity]
        del self._by_peer[engine.tenant, engine.peer]
        self._free_indices.append(engine.index)
        self._memory.leave(engine.scope)

    def limits_of(self, engine: Engine) -> Limits:
        """The index wants a whole history, and the model only its window."""
        if not (engine.has_model and engine.ngram):
            return self.limits
        longest = max(self._source.blender.max_history_len, self._source.max_len)
        return replace(self.limits, max_opening_len=longest)

    def _make_room(self) -> bool:
        """An engine without sessions loses nothing by being forgotten."""
        if not self._free_indices:
            idle = next((engine for engine in self._engines.values() if not engine.slots), None)
            if idle is None:
                return False
            self.remove(idle)
        return True


def _check_drafts(hello: Hello, no_model: Refusal | None) -> Refusal | None:
    """`no_model` is the source's refusal. Memory makes up for some of those."""
    if len(hello.scope or "") > MAX_SCOPE_LEN:
        return Refusal("scope", f"a scope's name may have {MAX_SCOPE_LEN} characters at most.")
    excused = ("no_model", "tokenizer") if hello.scope else ("no_model",)
    return no_model if no_model and no_model.code not in excused else None


def _warning(hello: Hello, no_model: Refusal | None) -> str:
    if no_model is None:
        return ""
    if not hello.scope:
        return f"gives this engine no drafts: {no_model.message}"
    return f"only passes on this scope's answers: {no_model.message}" * (
        no_model.code == "tokenizer"
    )
