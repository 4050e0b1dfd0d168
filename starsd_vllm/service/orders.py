"""Carries out `starsd control pause`, `resume` and `scopes`.

What makes a replica erase text: an order, an engine's news of one, or a tenant's revocation.
"""

from __future__ import annotations

import hmac
import logging
import math
from collections.abc import Callable, Iterable

from starsd_vllm.logs import plain
from starsd_vllm.memory.erasures import MIN_KEPT_S
from starsd_vllm.memory.scope_logs import Memory
from starsd_vllm.memory.scopes import KEYLESS
from starsd_vllm.protocol.cutoffs import (
    LEASE_S,
    MAX_NAMES,
    MAX_ORDER_NUMBER,
    Cutoff,
    unpack_cutoffs,
)
from starsd_vllm.protocol.messages import (
    NEVER_PAUSED,
    VERSION,
    Forget,
    Forgotten,
    ListedScope,
    ListScopes,
    Pause,
    Paused,
    Pauses,
    Refusal,
    Renew,
    Renewal,
    ScopeList,
    ServiceMessage,
)
from starsd_vllm.protocol.scopes import unnamed
from starsd_vllm.security.keys import OPERATOR
from starsd_vllm.security.users import is_guest
from starsd_vllm.service.registry import Engine, Registry

logger = logging.getLogger(__name__)

OPERATORS_KEY = Refusal(
    "key",
    "--all-tenants takes the service's own key, which is service.secret in its --keys folder. "
    "That key is good for nothing else.",
)


class Pausing:
    """Replicas know nothing of each other, so engines carry the newest orders between them.

    What an engine carries holds for its own tenant only, and the operator's order needs its seal.
    So a tenant can neither pause another, nor lift the operator's pause.
    """

    def __init__(
        self,
        memory: Memory,
        all_engines: Callable[[], list[Engine]],
        on_change: Callable[[Engine], None],
    ) -> None:
        self.secret = b""  # the service's key, which all of its replicas have
        self._memory = memory
        self._all_engines = all_engines
        self._on_change = on_change

    def of(self, tenant: str) -> Pauses:
        """The service's own user pauses it for the other users too."""
        if not (pauses := self._memory.pauses):
            return NEVER_PAUSED
        own = pauses.get(KEYLESS if is_guest(tenant) else tenant, NEVER_PAUSED)
        return own.merged(pauses.get(OPERATOR, NEVER_PAUSED))

    def paused(self) -> list[str]:
        """The tenants, and `OPERATOR` for all. Any thread may call this."""
        return sorted(tenant for tenant in self._memory.pauses.copy() if self.of(tenant).is_paused)

    def obey(self, tenant: str, order: Pause) -> Paused | Refusal:
        if tenant != KEYLESS and order.all_tenants != (tenant == OPERATOR):
            return OPERATORS_KEY
        if order.all_tenants:
            tenant = OPERATOR
            known = [self.of(each).operators for each in self._memory.pauses]
            number = _number_of(order, max(known, default=0))
            news = Pauses(0, number, self._seal(number))
        else:
            news = Pauses(_number_of(order, self.of(tenant).tenants))
        return Paused(VERSION, self._merge(tenant, news), self.of(tenant))

    def hear(self, tenant: str, carried: Pauses) -> None:
        if self.of(tenant).merged(carried) != self.of(tenant) and not is_guest(tenant):
            is_sealed = hmac.compare_digest(carried.seal, self._seal(carried.operators))
            self._merge(tenant, carried if is_sealed else Pauses(carried.tenants))

    def _seal(self, number: int) -> bytes:
        return hmac.digest(self.secret, number.to_bytes(8), "sha256")[:16]

    def _merge(self, tenant: str, news: Pauses) -> int:
        """Return the number of engines that it holds for."""
        engines = [
            engine
            for engine in self._all_engines()
            if tenant in (OPERATOR, engine.tenant) or is_guest(engine.tenant)
        ]
        count = sum(engine.is_real for engine in engines)
        before = self._memory.pauses.get(tenant, NEVER_PAUSED)
        if (after := before.merged(news)) != before:
            self._memory.pauses[tenant] = after
            self._memory.num_changes += 1
            state = "paused" if self.of(tenant).is_paused else "not paused"
            logger.info("After an order, it is %s. Engines concerned: %d", state, count)
            for engine in engines:
                self._on_change(engine)
        return count


def _number_of(order: Pause, known: int) -> int:
    """It must be the newest, even if an earlier order came from a clock that was ahead."""
    number = max(order.time, known)
    return min(number + (number + order.paused) % 2, MAX_ORDER_NUMBER)


def list_scopes(
    memory: Memory, engines: list[Engine], tenant: str, order: ListScopes, now: float
) -> ScopeList:
    """Salts are secrets, so their text is only added to that of their scopes."""
    time = memory.time(now)
    listed = []
    for number, scope_log in memory.scope_logs.items():
        if scope_log.key.tenant != tenant:
            continue
        is_whole = order.scope in (b"", scope_log.key.name)
        parts = {
            o: p for o, p in scope_log.log.parts.items() if is_whole or o.narrowed == order.scope
        }
        num_engines = sum(engine.scope == number for engine in engines)
        if parts or (is_whole and num_engines):
            listed.append(
                ListedScope(
                    plain(scope_log.name) or unnamed(scope_log.key.name),
                    scope_log.key.tokenizer,
                    sum(part.num_tokens for part in parts.values()),
                    max(time - max((p.order[-1][0] for p in parts.values()), default=time), 0),
                    max(time - min(map(scope_log.log.oldest, parts), default=math.inf), 0),
                    num_engines,
                    len({owner.narrowed for owner in parts} - {b""}),
                )
            )
    return ScopeList(VERSION, sorted(listed, key=lambda each: each.name), memory.capacity)


# A key is replaced by deleting it and making another, which must not cost the tenant its text.
REVOKED_S = LEASE_S

_TOO_MANY = Refusal(
    "full",
    f"{MAX_NAMES} names were forgotten in the last {MIN_KEPT_S / 60:.0f} minutes. Try again later.",
)
_HELD_FOR_A_TENANT = (
    "it has text of that name that was saved under --keys. Start it with those keys, and give "
    "that tenant's --key-file."
)


class Forgetting:
    def __init__(
        self, memory: Memory, registry: Registry, send: Callable[[bytes, ServiceMessage], None]
    ) -> None:
        self.folder = b""  # the identity of this replica's --state-dir, if it has one
        self._memory = memory
        self._registry = registry
        self._send = send
        self._revoked_at: dict[str, float] = {}

    def obey(self, tenant: str, order: Forget, now: float) -> Forgotten | Refusal:
        memory = self._memory
        time = memory.time(now)
        if memory.folders.note_gone(tenant, order.gone, time):
            memory.num_changes += 1
        if memory.erasures.has_room(tenant, order.name, time):
            self._forget(tenant, [Cutoff(order.name, order.number, time - order.age_s)], now)
        erasure = memory.erasures.get(tenant, order.name)
        if erasure is None:
            return _TOO_MANY
        is_elsewhere = tenant == KEYLESS and bool(memory.knows(order.name) - {KEYLESS})
        return Forgotten(
            VERSION,
            erasure.number,
            known_s=max(time - erasure.heard_at, 0),
            num_tokens=erasure.num_tokens,
            num_keyless_tokens=erasure.num_keyless_tokens,
            knows_scope=erasure.knows_scope,
            folder=self.folder,
            folders=memory.folders.listed(tenant, time),
            problem=_HELD_FOR_A_TENANT if is_elsewhere else "",
        )

    def renew(self, engine: Engine, renew: Renew, now: float) -> None:
        memory = self._memory
        engine.renew = renew
        others = [folder for folder in renew.folders if folder.identity != self.folder]
        if memory.folders.hear(engine.tenant, others, memory.time(now)):
            memory.num_changes += 1
        if not self._forget(engine.tenant, unpack_cutoffs(renew.cutoffs), now):
            self._tell(engine, now)

    def note_tenants(self, tenants: set[str], service_key: bytes, now: float) -> None:
        """These have keys. Text stays if it was saved under another service's key, or none."""
        keyed = self._memory.keyed
        keyed |= dict.fromkeys(tenants, service_key)
        self._revoked_at = {
            tenant: self._revoked_at.get(tenant, now)
            for tenant, key in keyed.items()
            if key == service_key and tenant not in tenants
        }
        for tenant, revoked_at in self._revoked_at.items():
            if now >= revoked_at + REVOKED_S:
                del keyed[tenant]
                count = self._memory.erase_tenant(tenant)
                logger.info("Erased %d tokens of the tenant %s, which has no key.", count, tenant)

    def _forget(self, tenant: str, cutoffs: Iterable[Cutoff], now: float) -> bool:
        """Return whether any was news. Then all of the tenant's engines have been told."""
        erasures = self._memory.forget(tenant, cutoffs, now)
        if not erasures:
            return False
        num_tokens = sum(erasure.num_tokens for erasure in erasures)
        logger.info("Erased %d tokens. Names forgotten: %d", num_tokens, len(erasures))
        for engine in self._registry.all_engines():
            if engine.tenant == tenant:
                self._tell(engine, now)
        return True

    def _tell(self, engine: Engine, now: float) -> None:
        if engine.renew is None:
            return
        ours = self._memory.erasures.tables[engine.tenant]
        renewal = Renewal(
            engine.renew.asked_at,
            ours.checksum,
            cutoffs=b"" if engine.renew.checksum == ours.checksum else ours.pack(),
            time=self._memory.time(now),
            max_age_s=self._memory.max_age_s,
            folder=self.folder,
            gone=self._memory.folders.gone_among(engine.tenant, engine.renew.folders),
        )
        self._send(engine.peer, renewal)
