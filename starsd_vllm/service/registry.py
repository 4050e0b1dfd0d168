"""The service's end of the handshake, and its record of each engine that it has welcomed.

An engine is known by its tenant and by the random tag in its hello, and not by its connection. So
it can reconnect and keep its sessions. A *peer* is ZeroMQ's routing id for one connection.
"""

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

# An engine's name is cut to this many characters.
MAX_NAME_LEN = 96
# Refused engines try again every second, so a refusal is logged at most this often.
REFUSAL_LOG_INTERVAL_S = 10.0
# /status lists this many of the most recently refused peers.
MAX_REFUSED = 16
# What the log and /status call a peer that is refused before its hello has been read.
UNNAMED = "an engine or an order"

_TOO_MANY_SCOPES = Refusal(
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
    identity: bytes  # its `Hello.tag`
    name: str
    weight: float  # as in `Hello`
    target: Target | None  # as in `Hello`
    step: str  # the kind of step that it runs, as in `Hello`
    index: int  # its row in the per-engine arrays. A later engine may get the same index.
    met_at: float  # when it was first welcomed
    model: str | None  # the name of the model that drafts for it, if any does
    translator: Translator | None  # set if that model has another tokenizer
    limits: Limits
    warning: str  # as in `Welcome`
    scope: int  # its scope's number in `Memory`, or NO_SCOPE, which is 0
    scope_name: str
    ngram: bool  # as in `Hello`
    heard_at: float = 0.0  # when its last message came
    stepped_at: float | None = None  # when its last step with updates came
    step_s: float = 0.0  # the time between its last two such steps
    peer: bytes = b""  # its current connection
    renew: Renew | None = None  # the last that it has sent since its welcome
    serial: int = 0  # its last `Step.serial`
    label: str = ""  # its label in the metrics, which `EngineTotals.join` sets
    counters: Counters = field(default_factory=Counters)  # the last that it has reported
    demand: RecentSum = field(default_factory=RecentSum)  # as `Fairness` counts it

    # Only `Sessions` changes these two.
    slots: dict[int, int] = field(default_factory=dict)  # each session's slot, by its number
    awaited: set[int] = field(default_factory=set)  # the slots whose drafts it is waiting for

    @property
    def is_real(self) -> bool:
        """False for `starsd check` and `starsd control load`, which say hello too."""
        return self.step != messages.CHECK

    @property
    def uses_index(self) -> bool:
        """Whether its guesses are mixed with n-gram matches, from its scope or its histories."""
        return bool(self.scope) or self.ngram


class Registry:
    """All the engines that the service knows."""

    def __init__(self, catalog: Catalog, memory: Memory, boot_id: bytes) -> None:
        self.all_models = (", ".join(catalog.sources) or MEMORY_ONLY)[: messages.MAX_TEXT_LEN]
        self.boot_id = boot_id
        self.draining = False
        # For `starsd top`: the cause and the time of each peer's last refusal, the oldest first.
        self.refused: dict[str, tuple[str, float]] = {}
        self._catalog = catalog
        self._memory = memory
        # By tenant and identity. The engine that has been silent for longest comes first.
        self._engines: OrderedDict[tuple[str, bytes], Engine] = OrderedDict()
        self._by_peer: dict[tuple[str, bytes], Engine] = {}  # by tenant and peer
        self._free_indices = list(reversed(range(MAX_ENGINES)))
        self._next_refusal_log = 0.0

    def __len__(self) -> int:
        return len(self._engines)

    def handshake(
        self, peer: bytes, tenant: str, hello: Hello, now: float
    ) -> Welcome | Refusal | None:
        """The reply to a hello, or None while the catalog holds the hello back for a translator."""
        whom = f"engine {plain(hello.name, MAX_NAME_LEN)}"
        known = self._engines.get((tenant, hello.tag))
        on_connection = self._by_peer.get((tenant, peer))
        outcome: Engine | Refusal | None
        if on_connection is not None and on_connection is not known:
            outcome = Refusal("protocol", "one connection carries one engine.")
        else:
            outcome = known or self._admit(peer, tenant, hello, now)
        if outcome is None or outcome is SEND_TOKENS:
            return outcome
        if isinstance(outcome, Refusal):
            self.log_refusal(whom, outcome, now)
            if hello.step != messages.CHECK:
                self.note_refused(whom, outcome, now)
            return outcome

        engine = outcome
        self.refused.pop(whom, None)
        self._by_peer.pop((tenant, engine.peer), None)
        self._by_peer[tenant, peer] = engine
        engine.peer = peer
        engine.serial = 0
        engine.renew = None
        self.hear_from(peer, tenant, now)
        return self._welcome(engine, resumed=known is not None)

    def log_refusal(self, whom: str, refusal: Refusal, now: float) -> None:
        """Log a refusal, unless another has been logged recently."""
        if now >= self._next_refusal_log:
            logger.warning("Refused %s: %s", whom, refusal.message)
            self._next_refusal_log = now + REFUSAL_LOG_INTERVAL_S

    def note_refused(self, whom: str, refusal: Refusal, now: float) -> None:
        """Record a refusal for /status, as the newest."""
        self.refused.pop(whom, None)
        self.refused[whom] = plain(refusal.message), now
        if len(self.refused) > MAX_REFUSED:
            del self.refused[next(iter(self.refused))]

    def hear_from(self, peer: bytes, tenant: str, now: float) -> Engine | None:
        """Note that a message has come on this connection. Return its engine, if it has one."""
        engine = self._by_peer.get((tenant, peer))
        if engine is not None:
            engine.heard_at = now
            self._engines.move_to_end((tenant, engine.identity))
        return engine

    def all_engines(self) -> list[Engine]:
        """The engines, the oldest first. The copy is atomic, so any thread may call this."""
        return sorted(list(self._by_peer.values()), key=lambda engine: engine.met_at)  # noqa: C414

    def real_engines(self) -> list[Engine]:
        return [engine for engine in self.all_engines() if engine.is_real]

    def expire(self, heard_before: float) -> None:
        """Remove the engines that were last heard before this time and have no sessions."""
        while self._engines:
            engine = next(iter(self._engines.values()))
            if engine.heard_at >= heard_before or engine.slots:
                break
            logger.info("Engine %s has been silent for long, and is forgotten.", engine.name)
            self.remove(engine)

    def remove(self, engine: Engine) -> None:
        """Drop the record of an engine that has no sessions. It must then say hello again."""
        del self._engines[engine.tenant, engine.identity]
        del self._by_peer[engine.tenant, engine.peer]
        self._free_indices.append(engine.index)
        self._memory.leave(engine.scope)

    def _welcome(self, engine: Engine, *, resumed: bool) -> Welcome:
        source = self._source_of(engine.model)
        return Welcome(
            version=messages.VERSION,
            boot_id=self.boot_id,
            model=(engine.model or self.all_models)[: messages.MAX_TEXT_LEN],
            limits=engine.limits,
            resumed=resumed,
            draining=self.draining,
            wants_states=bool(source and source.state_reader),
            has_model=source is not None,
            translates=engine.translator is not None,
            looks_ahead=bool(source and source.looks_ahead),
            warning=engine.warning,
        )

    def _source_of(self, model: str | None) -> Source | None:
        return None if model is None else self._catalog.sources[model]

    def _admit(self, peer: bytes, tenant: str, hello: Hello, now: float) -> Engine | Refusal | None:
        """Make a record for a new engine, or refuse it. None means that its hello is held back."""
        if hello.scope and is_guest(tenant):
            return OTHER_USER
        if len(hello.scope or "") > MAX_SCOPE_LEN:
            return Refusal("scope", f"a scope's name may have {MAX_SCOPE_LEN} characters at most.")
        choice = self._catalog.choose(peer, tenant, hello)
        if choice is None:
            return None
        if isinstance(choice, Refusal) and not _is_welcome_without_model(hello, choice):
            return choice
        if not self._ensure_free_index():
            return Refusal("full", f"it has {MAX_ENGINES} engines already. Add a replica.")
        scope = NO_SCOPE
        if hello.scope:
            scope = self._memory.join(Key(tenant, hello.fingerprint.digest, digest(hello.scope)))
            if not scope:
                return _TOO_MANY_SCOPES
            self._memory.scope_logs[scope].name = hello.scope

        if isinstance(choice, Choice):
            model, translator = choice
            warning = ""
        else:
            model = None
            translator = None
            warning = _warning(hello, choice)
        wants_whole_history = hello.ngram or translator is not None
        engine = Engine(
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
            limits=_limits(self._source_of(model), wants_whole_history=wants_whole_history),
            warning=warning,
            scope=scope,
            scope_name=hello.scope or "",
            ngram=hello.ngram,
        )
        self._engines[tenant, hello.tag] = engine
        translated = f", and gets translated drafts from {model}" if translator else ""
        logger.info("Engine %s connected%s.", engine.name, translated)
        return engine

    def _ensure_free_index(self) -> bool:
        """Free an index if none is free. Return whether one is.

        An engine without sessions loses nothing if its record is dropped.
        """
        if not self._free_indices:
            idle = next((engine for engine in self._engines.values() if not engine.slots), None)
            if idle is None:
                return False
            self.remove(idle)
        return True


def _limits(source: Source | None, *, wants_whole_history: bool) -> Limits:
    """The limits for an engine of this source.

    A model reads only its window of a history. An n-gram index or a translator wants all of it.
    """
    max_len = source.max_len if source else DEFAULT_LENS[0]
    max_history_len = source.blender.max_history_len if source and wants_whole_history else 0
    return Limits(
        max_frame_bytes=messages.MAX_FRAME_BYTES,
        max_model_len=max_len,
        max_opening_len=max(max_len, max_history_len),
        sink_len=SINK_LEN,
        max_draft_len=min(messages.MAX_DRAFT_LEN, max_len // 8),
        max_sessions=messages.MAX_SESSIONS_PER_ENGINE,
    )


def _is_welcome_without_model(hello: Hello, no_model: Refusal) -> bool:
    """Whether to welcome an engine for which the catalog has no model, for this cause.

    A service that has no models at all welcomes every engine. An engine with a scope still gains
    from the shared answers, so it is also welcome if the models' tokenizers or names do not fit.
    """
    codes = ("no_model", "tokenizer", "draft_model") if hello.scope else ("no_model",)
    return no_model.code in codes


def _warning(hello: Hello, no_model: Refusal) -> str:
    """The `Welcome.warning` for an engine without a model. It is empty if nothing is amiss."""
    if not hello.scope:
        warning = f"gives this engine no drafts: {no_model.message}"
    elif no_model.code != "no_model":
        warning = f"only passes on this scope's answers: {no_model.message}"
    else:
        warning = ""
    return warning[: messages.MAX_TEXT_LEN]
