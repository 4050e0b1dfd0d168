"""The scopes that a service knows, and their shares of its memory."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

NO_SCOPE = 0
MAX_ENGINE_SCOPES = 256
# Adapters' and requests' own scopes lie within an engine's. They have room of their own, so that
# requests can never crowd out an engine.
MAX_INNER_SCOPES, MAX_WITHIN_ONE = 4096, 1024
NUM_SCOPES = 1 + MAX_ENGINE_SCOPES + MAX_INNER_SCOPES


class Key(NamedTuple):
    """All but the tenant are digests."""

    tenant: str
    tokenizer: bytes
    name: bytes
    adapter: bytes = b""
    narrowed: bytes = b""

    @property
    def outer(self) -> Key:
        return Key(self.tenant, self.tokenizer, self.name)


class Scopes:
    """A scope has a number for as long as an engine, a session, an inner scope or text holds it."""

    def __init__(self) -> None:
        self.keys: dict[int, Key] = {}
        self.numbers: dict[Key, int] = {}
        self._free_outer = list(range(MAX_ENGINE_SCOPES, 0, -1))
        self._free_inner = list(range(NUM_SCOPES - 1, MAX_ENGINE_SCOPES, -1))
        self._num_holders = [0] * NUM_SCOPES
        self._outers = np.zeros(NUM_SCOPES, np.int64)
        self._tenants = np.zeros(NUM_SCOPES, np.int64)
        self._tenant_numbers: dict[str, int] = {}

    def add(self, key: Key) -> int:
        """Return its number, or NO_SCOPE past the limits. Its outer scope must be held."""
        outer = self.numbers.get(key.outer, NO_SCOPE)
        free = self._free_inner if outer else self._free_outer
        if not free or (outer and np.count_nonzero(self._outers == outer) > MAX_WITHIN_ONE):
            return NO_SCOPE
        scope = self.numbers[key] = free.pop()
        self.keys[scope] = key
        self._outers[scope] = self.hold(outer) or scope
        tenants = self._tenant_numbers
        self._tenants[scope] = tenants.setdefault(key.tenant, len(tenants))
        return scope

    def hold(self, scope: int) -> int:
        self._num_holders[scope] += 1
        return scope

    def release(self, scope: int) -> None:
        self._num_holders[scope] -= 1
        if scope and not self._num_holders[scope]:
            del self.numbers[self.keys.pop(scope)]
            outer, self._outers[scope] = self._outers.item(scope), NO_SCOPE
            (self._free_outer if outer == scope else self._free_inner).append(scope)
            if outer != scope:
                self.release(outer)

    def yielding(
        self, sizes: NDArray[np.int64], oldest: NDArray[np.float64], capacity: int
    ) -> tuple[int, int]:
        """Of the scopes above their shares, the one with the oldest text, and that share.

        Tenants share equally, then a tenant's engines' scopes, and then those within one.
        """
        members, share = np.flatnonzero(sizes), capacity
        for level in (self._tenants, self._outers, np.arange(NUM_SCOPES)):
            totals = np.bincount(groups := level[members], sizes[members])
            share //= int(np.count_nonzero(totals))
            above = members[totals[groups] > share]
            members = members[groups == level[above[oldest[above].argmin()]]]
        return members.item(), share
