"""The handshake, and the engines that have passed it."""

from __future__ import annotations

import logging
from collections import OrderedDict
from dataclasses import dataclass, field

from starsd_vllm.logs import plain
from starsd_vllm.memory.scope_logs import Memory
from starsd_vllm.memory.scopes import MAX_ENGINE_SCOPES, NO_SCOPE, Key
from starsd_vllm.models.window import DEFAULT_LENS, SINK_LEN
from starsd_vllm.protocol import messages
from starsd_vllm.protocol.counters import Counters
from starsd_vllm.protocol.messages import Hello, Limits, Refusal, Renew, Target, Welcome
from starsd_vllm.protocol.scopes import MAX_NAME_LEN as MAX_SCOPE_LEN
from starsd_vllm.protocol.scopes import MEMORY_ONLY, digest
from starsd_vllm.recent import RecentSum
from starsd_vllm.security.users import is_guest
from starsd_vllm.service.catalog import SEND_TOKENS, Catalog, Choice
from starsd_vllm.sources.interface import MAX_ENGINES, Source, Translator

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
    model: str | None  # the one that drafts for it
    translator: Translator | None  # if that model has another tokenizer
    limits: Limits
    warning: str  # as in `Welcome`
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

    def __init__(self, catalog: Catalog, memory: Memory, boot_id: bytes) -> None:
        self.all_models = (", ".join(catalog.sources) or MEMORY_ONLY)[: messages.MAX_TEXT_LEN]
        self.boot_id = boot_id
        self.draining = False
        self._catalog = catalog
        self._memory = memory
        # By tenant and identity, the longest silent first.
        self._engines: OrderedDict[tuple[str, bytes], Engine] = OrderedDict()
        self._by_peer: dict[tuple[str, bytes], Engine] = {}
        self._free_indices = list(reversed(range(MAX_ENGINES)))
        self._next_refusal_log = 0.0
        # For `starsd top`: the cause and the time of each peer's last refusal, the oldest first.
        self.refused: dict[str, tuple[str, float]] = {}

    def greet(self, peer: bytes, tenant: str, hello: Hello, now: float) -> Welcome | Refusal | None:
        """None means that the catalog holds the hello back for now."""
        name = plain(hello.name, MAX_NAME_LEN)
        known = self._engines.get((tenant, hello.tag))
        outcome: Engine | Refusal | None
        if self._by_peer.get((tenant, peer), known) is not known:
            outcome = Refusal("protocol", "one connection carries one engine.")
        else:
            outcome = known or self._admit(peer, tenant, hello, now)
        if outcome is None or outcome is SEND_TOKENS:
            return outcome
        if isinstance(outcome, Refusal):
            self.log_refusal(f"engine {name}", outcome, now)
            if hello.step != messages.CHECK:
                self.note_refused(f"engine {name}", outcome, now)
            return outcome

        engine = outcome
        self.refused.pop(f"engine {name}", None)
        self._by_peer.pop((tenant, engine.peer), None)
        self._by_peer[tenant, peer] = engine
        engine.peer = peer
        engine.serial = 0
        engine.renew = None
        self.find(peer, tenant, now)
        source = None if engine.model is None else self._catalog.sources[engine.model]
        return Welcome(
            version=messages.VERSION,
            boot_id=self.boot_id,
            model=(engine.model or self.all_models)[: messages.MAX_TEXT_LEN],
            limits=engine.limits,
            resumed=known is not None,
            draining=self.draining,
            wants_states=bool(source and source.state_reader),
            has_model=source is not None,
            translates=engine.translator is not None,
            looks_ahead=bool(source and source.looks_ahead),
            warning=engine.warning,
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

    def _admit(self, peer: bytes, tenant: str, hello: Hello, now: float) -> Engine | Refusal | None:
        """Make a record for a new engine."""
        if hello.scope and is_guest(tenant):
            return OTHER_USER
        if len(hello.scope or "") > MAX_SCOPE_LEN:
            return Refusal("scope", f"a scope's name may have {MAX_SCOPE_LEN} characters at most.")
        choice = self._catalog.choose(peer, tenant, hello)
        if choice is None or (isinstance(choice, Refusal) and not _is_excused(choice, hello)):
            return choice
        if not self._make_room():
            return Refusal("full", f"it has {MAX_ENGINES} engines already. Add a replica.")
        scope = NO_SCOPE
        if hello.scope:
            scope = self._memory.join(Key(tenant, hello.fingerprint.digest, digest(hello.scope)))
            if not scope:
                return _NO_ROOM_FOR_SCOPE
            self._memory.scope_logs[scope].name = hello.scope

        model, translator = choice if isinstance(choice, Choice) else (None, None)
        source = None if model is None else self._catalog.sources[model]
        engine = self._engines[tenant, hello.tag] = Engine(
            tenant=tenant,
            identity=hello.tag,
            name=plain(hello.name, MAX_NAME_LEN),
            weight=hello.weight,
            target=hello.target,
            step=plain(hello.step, 16),
            index=self._free_indices.pop(),
            met_at=now,
            model=model,
            translator=translator,
            limits=_limits(source, wants_whole=hello.ngram or translator is not None),
            warning=_warning(hello, choice) if isinstance(choice, Refusal) else "",
            scope=scope,
            scope_name=hello.scope or "",
            ngram=hello.ngram,
        )
        translated = f", and gets translated drafts from {model}" if translator else ""
        logger.info("Engine %s connected%s.", engine.name, translated)
        return engine

    def _make_room(self) -> bool:
        """An engine without sessions loses nothing by being forgotten."""
        if not self._free_indices:
            idle = next((engine for engine in self._engines.values() if not engine.slots), None)
            if idle is None:
                return False
            self.remove(idle)
        return True


def _limits(source: Source | None, *, wants_whole: bool) -> Limits:
    """A model reads only its window. An index or a translator wants the whole history."""
    max_len = source.max_len if source else DEFAULT_LENS[0]
    max_history_len = source.blender.max_history_len if source and wants_whole else 0
    return Limits(
        max_frame_bytes=messages.MAX_FRAME_BYTES,
        max_model_len=max_len,
        max_opening_len=max(max_len, max_history_len),
        sink_len=SINK_LEN,
        max_draft_len=min(messages.MAX_DRAFT_LEN, max_len // 8),
        max_sessions=messages.MAX_SESSIONS_PER_ENGINE,
    )


def _is_excused(no_model: Refusal, hello: Hello) -> bool:
    """Whether the engine is welcome without a model. A scope's answers make up for some causes."""
    excused = ("no_model", "tokenizer", "draft_model") if hello.scope else ("no_model",)
    return no_model.code in excused


def _warning(hello: Hello, no_model: Refusal) -> str:
    if not hello.scope:
        warning = f"gives this engine no drafts: {no_model.message}"
    elif no_model.code != "no_model":
        warning = f"only passes on this scope's answers: {no_model.message}"
    else:
        warning = ""
    return warning[: messages.MAX_TEXT_LEN]
