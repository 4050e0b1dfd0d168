"""What makes a replica erase text: an order, an engine's news of one, or a tenant's revocation."""

from __future__ import annotations

import logging
from collections.abc import Callable

from starsd_vllm.memory.erasures import MIN_KEPT_S
from starsd_vllm.memory.scopes import KEYLESS
from starsd_vllm.memory.shelves import Memory
from starsd_vllm.protocol.generations import LEASE_S, MAX_NAMES, Entries, unpack_entries
from starsd_vllm.protocol.messages import (
    VERSION,
    Forget,
    Forgotten,
    Refusal,
    Renew,
    Renewal,
    ServiceMessage,
)
from starsd_vllm.service.registry import Engine, Registry

logger = logging.getLogger(__name__)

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
        self._memory, self._registry, self._send = memory, registry, send
        self._revoked_at: dict[str, float] = {}

    def obey(self, tenant: str, order: Forget, now: float) -> Forgotten | Refusal:
        memory = self._memory
        if memory.erasures.has_room(tenant, order.scope, memory.time(now)):
            self._advance(tenant, [(order.scope, order.generation)], now)
        if (erasure := memory.erasures.get(tenant, order.scope)) is None:
            return _TOO_MANY
        is_elsewhere = tenant == KEYLESS and bool(memory.knows(order.scope) - {KEYLESS})
        return Forgotten(
            VERSION,
            erasure.generation,
            max(memory.time(now) - erasure.time, 0),
            erasure.num_tokens,
            erasure.num_keyless_tokens,
            erasure.knows_scope,
            problem=_HELD_FOR_A_TENANT if is_elsewhere else "",
        )

    def renew(self, engine: Engine, renew: Renew, now: float) -> None:
        engine.renew = renew
        if not self._advance(engine.tenant, unpack_entries(renew.generations), now):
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

    def _advance(self, tenant: str, entries: Entries, now: float) -> bool:
        """Return whether any was news. Then all of the tenant's engines have been told."""
        if not (erasures := self._memory.advance(tenant, entries, now)):
            return False
        num_tokens = sum(erasure.num_tokens for erasure in erasures)
        logger.info("Erased %d tokens. Names forgotten: %d", num_tokens, len(erasures))
        for engine in self._registry.all_engines():
            if engine.tenant == tenant:
                self._tell(engine, now)
        return True

    def _tell(self, engine: Engine, now: float) -> None:
        if renew := engine.renew:
            ours = self._memory.erasures.tables[engine.tenant]
            news = b"" if renew.checksum == ours.checksum else ours.packed
            times = self._memory.time(now), self._memory.max_age_s
            self._send(engine.peer, Renewal(renew.asked_at, ours.checksum, news, *times))
