"""What makes a replica erase text: an order, an engine's news of one, or a tenant's revocation."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable

from starsd_vllm.memory.erasures import MIN_KEPT_S
from starsd_vllm.memory.scopes import KEYLESS
from starsd_vllm.memory.shelves import Memory
from starsd_vllm.protocol.cutoffs import LEASE_S, MAX_NAMES, Cutoff, unpack_cutoffs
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
