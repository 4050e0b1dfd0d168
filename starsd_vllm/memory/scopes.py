"""The scopes that a service knows, and their shares of its memory."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.protocol.scopes import Owner

NO_SCOPE = 0
MAX_ENGINE_SCOPES = 256
# Adapters', requests' and salts' scopes lie within an engine's. They have room of their own, so
# that requests can never crowd out an engine.
MAX_INNER_SCOPES = 4096
NUM_SCOPES = 1 + MAX_ENGINE_SCOPES + MAX_INNER_SCOPES
# The one tenant of a service without keys.
KEYLESS = ""


class Key(NamedTuple):
    """All but the tenant are digests. The last three are an `Owner`'s."""

    tenant: str
    tokenizer: bytes
    name: bytes
    adapter: bytes = b""
    narrowed: bytes = b""
    salt: bytes = b""

    @property
    def outer(self) -> Key:
        return Key(self.tenant, self.tokenizer, self.name)

    @property
    def owner(self) -> Owner:
        return Owner(self.adapter, self.narrowed, self.salt)

    @property
    def names(self) -> tuple[bytes, bytes, bytes]:
        """Those by which `forget` reaches its text."""
        return self.owner.names_in(self.name)

    def within(self, owner: Owner) -> Key:
        return Key(self.tenant, self.tokenizer, self.name, *owner)

    @property
    def wider(self) -> Key | None:
        """The next one that its requests read."""
        if self.salt:
            return self._replace(salt=b"")
        return self._replace(narrowed=b"") if self.narrowed else None


class Scopes:
    """A scope has a number for as long as an engine, a session, an inner scope or text holds it."""

    def __init__(self) -> None:
        self.keys: dict[int, Key] = {}
        self.numbers: dict[Key, int] = {}
        self._free_outer = list(range(MAX_ENGINE_SCOPES, 0, -1))
        self._free_inner = list(range(MAX_ENGINE_SCOPES + MAX_INNER_SCOPES, MAX_ENGINE_SCOPES, -1))
        self._num_holders = [0] * NUM_SCOPES
        self._outers, self._tenants, self._salted, self._last_uses = np.zeros(
            (4, NUM_SCOPES), np.int64
        )
        self._uses = itertools.count()
        self._tenant_numbers: dict[str, int] = {}

    def add(self, key: Key) -> int:
        """Return its number, or NO_SCOPE if none is free. Its outer scope must be held."""
        outer = self.numbers.get(key.outer, NO_SCOPE)
        if not (free := self._free_inner if outer else self._free_outer):
            return NO_SCOPE
        scope = self.numbers[key] = free.pop()
        self.keys[scope] = key
        self._outers[scope] = self.hold(outer) or scope
        self._tenants[scope] = self._tenant_number(key)
        self._salted[scope] = bool(key.salt)
        return scope

    def outer_of(self, scope: int) -> int:
        return int(self._outers[scope])

    def hold(self, scope: int) -> int:
        self._num_holders[scope] += 1
        self._last_uses[scope] = next(self._uses)
        return scope

    def release(self, scope: int) -> None:
        self._num_holders[scope] -= 1
        if scope and not self._num_holders[scope]:
            del self.numbers[self.keys.pop(scope)]
            outer = self._outers.item(scope)
            self._outers[scope] = NO_SCOPE
            (self._free_outer if outer == scope else self._free_inner).append(scope)
            if outer != scope:
                self.release(outer)

    def yielding_number(self, key: Key) -> int:
        """If no number is free for this key: the scope that must give up its own, if any must.

        Tenants share the numbers equally, then a tenant's engines' scopes, and then the salts and
        the names within one. The scope used longest ago yields, from the group that has the most.
        A name never pushes out one of its own group. A salt does, since many are used only once.
        """
        outer = self.numbers.get(key.outer, NO_SCOPE)
        if self._free_inner if outer else self._free_outer:
            return NO_SCOPE
        is_outer = self._outers == np.arange(NUM_SCOPES)
        members = np.flatnonzero((self._outers > 0) & (is_outer != bool(outer)))
        levels = [(self._tenants, self._tenant_number(key))]
        levels += [(self._outers, outer), (self._salted, int(bool(key.salt)))] * bool(outer)
        is_own = True
        for level, own in levels:
            counts = np.bincount(level[members], minlength=own + 1)
            is_own = is_own and counts.max() <= counts[own] + 1
            members = members[level[members] == (own if is_own else counts.argmax())]
        if not len(members) or (is_own and not key.salt):
            return NO_SCOPE
        return int(members[self._last_uses[members].argmin()])

    def yielding(
        self, sizes: NDArray[np.int64], oldest: NDArray[np.float64], capacity: int
    ) -> tuple[int, int]:
        """Of the scopes above their shares of tokens, the one with the oldest text, and that share.

        Tenants share equally, then a tenant's engines' scopes, and then those within one.
        """
        members = np.flatnonzero(sizes)
        share = capacity
        for level in (self._tenants, self._outers, np.arange(NUM_SCOPES)):
            groups = level[members]
            totals = np.bincount(groups, sizes[members])
            share //= int(np.count_nonzero(totals))
            above = members[totals[groups] > share]
            members = members[groups == level[above[oldest[above].argmin()]]]
        return members.item(), share

    def _tenant_number(self, key: Key) -> int:
        return self._tenant_numbers.setdefault(key.tenant, len(self._tenant_numbers))
