"""Carries out the orders of `starsd control`: `pause` and `resume`, `scopes`, and `forget`.

Replicas know nothing of each other, and one may be down when an order is given. So engines carry
the newest orders between replicas: pauses in their steps, and cutoffs when they renew their leases.
`Pausing` and `Forgetting` therefore each take an order in two ways, from the command itself and
from an engine. `Forgetting` also erases the text of a tenant whose keys have all been revoked.
"""

from __future__ import annotations

import hmac
import logging
import math
from collections.abc import Callable, Iterable

from starsd_vllm.logs import plain
from starsd_vllm.memory.erasures import MIN_RETAINED_S
from starsd_vllm.memory.scope_logs import Memory, ScopeLog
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

# A tenant's text is erased once it has had no key for this long. A key is replaced by deleting it
# and making another, which must not cost the tenant its text.
REVOKED_S = LEASE_S

OPERATORS_KEY = Refusal(
    "key",
    "--all-tenants takes the service's own key, which is service.secret in its --keys folder. "
    "That key is good for nothing else.",
)
_TOO_MANY_NAMES = Refusal(
    "full",
    f"{MAX_NAMES} names were forgotten in the last {MIN_RETAINED_S / 60:.0f} minutes. "
    "Try again later.",
)
_HELD_FOR_A_TENANT = (
    "it has text of that name that was saved under --keys. Start it with those keys, and give "
    "that tenant's --key-file."
)


class Pausing:
    """Knows which tenants are paused.

    What an engine carries holds for its own tenant only, and the operator's order counts only with
    its signature. So a tenant can neither pause another, nor lift the operator's pause.
    """

    def __init__(
        self,
        memory: Memory,
        all_engines: Callable[[], list[Engine]],
        on_change: Callable[[Engine], None],
    ) -> None:
        """`on_change` is called for each engine that a new order holds for."""
        # The service's key, which signs the operator's orders. All replicas have the same one.
        self.secret = b""
        self._memory = memory
        self._all_engines = all_engines
        self._on_change = on_change

    def of(self, tenant: str) -> Pauses:
        """The orders that hold for a tenant. Guests follow those of the service's own user."""
        by_tenant = self._memory.pauses
        if not by_tenant:
            return NEVER_PAUSED
        own = by_tenant.get(KEYLESS if is_guest(tenant) else tenant, NEVER_PAUSED)
        return own.merged(by_tenant.get(OPERATOR, NEVER_PAUSED))

    def paused(self) -> list[str]:
        """The paused tenants, where `OPERATOR` stands for all. Any thread may call this."""
        return sorted(tenant for tenant in self._memory.pauses.copy() if self.of(tenant).is_paused)

    def obey(self, tenant: str, order: Pause) -> Paused | Refusal:
        """Carry out an order from `starsd control`, and return the reply."""
        # Under --keys, an order for all tenants takes the operator's key, and no other order does.
        if tenant != KEYLESS and order.all_tenants != (tenant == OPERATOR):
            return OPERATORS_KEY
        if order.all_tenants:
            tenant = OPERATOR
            known = [self.of(each).operator_order for each in self._memory.pauses]
            number = _order_number(order, newest_known=max(known, default=0))
            given = Pauses(operator_order=number, signature=self._sign(number))
        else:
            number = _order_number(order, newest_known=self.of(tenant).tenant_order)
            given = Pauses(tenant_order=number)
        num_engines = self._merge(tenant, given)
        return Paused(VERSION, num_engines, self.of(tenant))

    def hear(self, tenant: str, carried: Pauses) -> None:
        """Take in the orders that one of the tenant's engines carries. A guest's are ignored."""
        known = self.of(tenant)
        if known.merged(carried) == known or is_guest(tenant):
            return
        is_signed = hmac.compare_digest(carried.signature, self._sign(carried.operator_order))
        self._merge(tenant, carried if is_signed else Pauses(tenant_order=carried.tenant_order))

    def _sign(self, number: int) -> bytes:
        return hmac.digest(self.secret, number.to_bytes(8), "sha256")[:16]

    def _merge(self, tenant: str, given: Pauses) -> int:
        """Store any of these orders that are newer. Return how many engines they hold for."""
        engines = [
            engine
            for engine in self._all_engines()
            if tenant in (OPERATOR, engine.tenant) or is_guest(engine.tenant)
        ]
        count = sum(engine.is_real for engine in engines)
        before = self._memory.pauses.get(tenant, NEVER_PAUSED)
        after = before.merged(given)
        if after != before:
            self._memory.pauses[tenant] = after
            self._memory.num_changes += 1
            state = "paused" if self.of(tenant).is_paused else "not paused"
            logger.info("After an order, it is %s. Engines concerned: %d", state, count)
            for engine in engines:
                self._on_change(engine)
        return count


def _order_number(order: Pause, newest_known: int) -> int:
    """The number for a new order, which is odd for a pause and even for a resumption.

    It is never below the newest known one, which may have come from a clock that was ahead.
    """
    number = max(order.time, newest_known)
    is_odd = number % 2 == 1
    if is_odd != order.paused:
        number += 1
    return min(number, MAX_ORDER_NUMBER)


def list_scopes(
    memory: Memory, engines: list[Engine], tenant: str, order: ListScopes, now: float
) -> ScopeList:
    """The reply to `starsd control scopes`."""
    time = memory.time(now)
    listed = []
    for number, scope_log in memory.scope_logs.items():
        if scope_log.key.tenant != tenant:
            continue
        num_engines = sum(engine.scope == number for engine in engines)
        if entry := _list_scope(scope_log, order.scope, num_engines, time):
            listed.append(entry)
    return ScopeList(VERSION, sorted(listed, key=lambda each: each.name), memory.capacity)


def _list_scope(
    scope_log: ScopeLog, wanted: bytes, num_engines: int, time: float
) -> ListedScope | None:
    """One scope's entry, or None if it has nothing to show. `wanted` is the `ListScopes.scope`.

    Salts are secrets, so they are not listed. Their text only adds to that of their scope.
    """
    wants_all = wanted in (b"", scope_log.key.name)
    parts = {
        owner: part
        for owner, part in scope_log.log.parts.items()
        if wants_all or owner.narrowed == wanted
    }
    if not parts and not (wants_all and num_engines):
        return None
    # A part's `order` has the time and the id of each of its answers, the oldest first.
    newest = max((part.order[-1][0] for part in parts.values()), default=time)
    oldest = min(map(scope_log.log.oldest, parts), default=math.inf)
    return ListedScope(
        name=plain(scope_log.name) or unnamed(scope_log.key.name),
        tokenizer=scope_log.key.tokenizer,
        num_tokens=sum(part.num_tokens for part in parts.values()),
        newest_s=max(time - newest, 0),
        oldest_s=max(time - oldest, 0),
        num_engines=num_engines,
        num_inner=len({owner.narrowed for owner in parts} - {b""}),
    )


class Forgetting:
    """Erases text, and renews engines' leases, through which cutoffs travel in both directions."""

    def __init__(
        self, memory: Memory, registry: Registry, send: Callable[[bytes, ServiceMessage], None]
    ) -> None:
        """`send` queues a message for a peer."""
        self.folder = b""  # the identity of this replica's --state-dir, if it has one
        self._memory = memory
        self._registry = registry
        self._send = send
        self._revoked_at: dict[str, float] = {}  # by tenant, since when it has had no key

    def obey(self, tenant: str, order: Forget, now: float) -> Forgotten | Refusal:
        """Carry out an order from `starsd control`, and return the reply."""
        memory = self._memory
        time = memory.time(now)
        if memory.folders.note_gone(tenant, order.gone, time):
            memory.num_changes += 1
        if memory.erasures.can_take(tenant, order.name, time):
            self._forget(tenant, [Cutoff(order.name, order.number, time - order.age_s)], now)
        erasure = memory.erasures.get(tenant, order.name)
        if erasure is None:
            return _TOO_MANY_NAMES
        # Without keys, an order cannot reach text that was saved for a tenant under --keys.
        is_out_of_reach = tenant == KEYLESS and bool(memory.knows(order.name) - {KEYLESS})
        return Forgotten(
            VERSION,
            erasure.number,
            known_s=max(time - erasure.heard_at, 0),
            num_tokens=erasure.num_tokens,
            num_keyless_tokens=erasure.num_keyless_tokens,
            knows_scope=erasure.knows_scope,
            folder=self.folder,
            folders=memory.folders.listed(tenant, time),
            problem=_HELD_FOR_A_TENANT if is_out_of_reach else "",
        )

    def renew(self, engine: Engine, renew: Renew, now: float) -> None:
        """Take in an engine's cutoffs and folders, and send it a `Renewal`."""
        memory = self._memory
        engine.renew = renew
        others = [folder for folder in renew.folders if folder.identity != self.folder]
        if memory.folders.hear(engine.tenant, others, memory.time(now)):
            memory.num_changes += 1
        has_renewed_all = self._forget(engine.tenant, unpack_cutoffs(renew.cutoffs), now)
        if not has_renewed_all:
            self._send_renewal(engine, now)

    def note_tenants(self, tenants: set[str], service_key: bytes, now: float) -> None:
        """Note which tenants have keys, and erase the text of any that has had none for REVOKED_S.

        `service_key` is the digest of the service's own key. Text that was saved under another
        service's key, or without keys, is never erased for this reason.
        """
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
        """Carry out those of the cutoffs that are new to this replica. Return whether any was.

        In that case, each of the tenant's engines that holds a lease has been sent a `Renewal`.
        """
        erasures = self._memory.forget(tenant, cutoffs, now)
        if not erasures:
            return False
        num_tokens = sum(erasure.num_tokens for erasure in erasures)
        logger.info("Erased %d tokens. Names forgotten: %d", num_tokens, len(erasures))
        for engine in self._registry.all_engines():
            if engine.tenant == tenant:
                self._send_renewal(engine, now)
        return True

    def _send_renewal(self, engine: Engine, now: float) -> None:
        """Answer the engine's last `Renew`, if it has sent one."""
        if engine.renew is None:
            return
        ours = self._memory.erasures.tables[engine.tenant]
        renewal = Renewal(
            asked_at=engine.renew.asked_at,
            checksum=ours.checksum,
            cutoffs=b"" if engine.renew.checksum == ours.checksum else ours.pack(),
            time=self._memory.time(now),
            max_age_s=self._memory.max_age_s,
            folder=self.folder,
            gone=self._memory.folders.gone_among(engine.tenant, engine.renew.folders),
        )
        self._send(engine.peer, renewal)
