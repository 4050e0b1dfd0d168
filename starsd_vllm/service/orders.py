"""Carries out `starsd control pause`, `resume` and `scopes`."""

from __future__ import annotations

import hmac
import logging
import math
from collections.abc import Callable

from starsd_vllm.logs import plain
from starsd_vllm.memory.scopes import KEYLESS
from starsd_vllm.memory.shelves import Memory
from starsd_vllm.protocol.cutoffs import MAX_ORDER_NUMBER
from starsd_vllm.protocol.messages import (
    NEVER_PAUSED,
    VERSION,
    ListedScope,
    ListScopes,
    Pause,
    Paused,
    Pauses,
    Refusal,
    ScopeList,
)
from starsd_vllm.protocol.scopes import unnamed
from starsd_vllm.security.keys import OPERATOR
from starsd_vllm.security.users import is_guest
from starsd_vllm.service.registry import Engine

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
    for number, shelf in memory.shelves.items():
        if shelf.key.tenant != tenant:
            continue
        is_whole = order.scope in (b"", shelf.key.name)
        parts = {o: p for o, p in shelf.log.parts.items() if is_whole or o.narrowed == order.scope}
        num_engines = sum(engine.scope == number for engine in engines)
        if parts or (is_whole and num_engines):
            listed.append(
                ListedScope(
                    plain(shelf.name) or unnamed(shelf.key.name),
                    shelf.key.tokenizer,
                    sum(part.num_tokens for part in parts.values()),
                    max(time - max((p.order[-1][0] for p in parts.values()), default=time), 0),
                    max(time - min(map(shelf.log.oldest, parts), default=math.inf), 0),
                    num_engines,
                    len({owner.narrowed for owner in parts} - {b""}),
                )
            )
    return ScopeList(VERSION, sorted(listed, key=lambda each: each.name), memory.capacity)
