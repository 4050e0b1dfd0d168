"""Numbers the scopes that a replica knows, and decides which must give way when space runs out.

An *outer* scope is the one that an engine names. An *inner* scope is the part of it that belongs to
a LoRA adapter, a request's own scope, a cache salt, or a combination of those. Each scope in use
has a small number, so that per-scope state can be held in arrays.

Both the numbers and the tokens of text are limited, and both are shared in the same way: equally
among tenants, then among a tenant's outer scopes, and then within an outer scope. A scope may use
what the others leave free, and gives that back when they need it.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.protocol.scopes import Owner

NO_SCOPE = 0
# Outer scopes have the numbers from 1 to this, and inner scopes have those that follow.
MAX_ENGINE_SCOPES = 256
# Inner scopes have numbers of their own, so that requests can never crowd out an engine.
MAX_INNER_SCOPES = 4096
NUM_SCOPES = 1 + MAX_ENGINE_SCOPES + MAX_INNER_SCOPES
# The one tenant of a service without keys.
KEYLESS = ""


class Key(NamedTuple):
    """Identifies a scope. `memory.gz` and adapters' files store the fields in this order.

    All fields but the tenant are digests. The last three are an `Owner`'s, and are empty in the key
    of an outer scope.
    """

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
        """The names by which `forget` reaches this scope's text."""
        return self.owner.names_in(self.name)

    def within(self, owner: Owner) -> Key:
        """The key of this owner's part of the same outer scope."""
        return Key(self.tenant, self.tokenizer, self.name, *owner)

    @property
    def wider(self) -> Key | None:
        """The next wider scope that this one's requests read too, if there is one."""
        if self.salt:
            return self._replace(salt=b"")
        return self._replace(narrowed=b"") if self.narrowed else None


class Scopes:
    """Gives each scope a number, and counts the references to it.

    A scope has its number for as long as an engine, a session, an inner scope or any text holds it.
    """

    def __init__(self) -> None:
        self.keys: dict[int, Key] = {}
        self.numbers: dict[Key, int] = {}
        self._free_outer = list(range(MAX_ENGINE_SCOPES, 0, -1))
        self._free_inner = list(range(MAX_ENGINE_SCOPES + MAX_INNER_SCOPES, MAX_ENGINE_SCOPES, -1))
        self._tenant_numbers: dict[str, int] = {}
        self._uses = itertools.count()

        # These are indexed by a scope's number.
        self._num_holders = [0] * NUM_SCOPES
        # The number of its outer scope. An outer scope has its own, and a free number has NO_SCOPE.
        self._outers = np.zeros(NUM_SCOPES, np.int64)
        self._tenants = np.zeros(NUM_SCOPES, np.int64)  # from `_tenant_numbers`
        self._salted = np.zeros(NUM_SCOPES, np.int64)  # 1 if it has a salt
        self._last_uses = np.zeros(NUM_SCOPES, np.int64)  # from `_uses`, at its last `hold`

    def add(self, key: Key) -> int:
        """Give a new scope a number and return that, or NO_SCOPE if none is free.

        An inner scope's outer scope must be held already.
        """
        outer = self.numbers.get(key.outer, NO_SCOPE)
        free = self._free_numbers(is_inner=bool(outer))
        if not free:
            return NO_SCOPE
        scope = free.pop()
        self.numbers[key] = scope
        self.keys[scope] = key
        self._outers[scope] = self.hold(outer) if outer else scope
        self._tenants[scope] = self._tenant_number(key)
        self._salted[scope] = bool(key.salt)
        return scope

    def outer_of(self, scope: int) -> int:
        return int(self._outers[scope])

    def hold(self, scope: int) -> int:
        """Add a reference to the scope, and return its number. NO_SCOPE is allowed."""
        self._num_holders[scope] += 1
        self._last_uses[scope] = next(self._uses)
        return scope

    def release(self, scope: int) -> None:
        """Drop a reference to the scope. The last one frees its number. NO_SCOPE is allowed."""
        self._num_holders[scope] -= 1
        if scope == NO_SCOPE or self._num_holders[scope]:
            return
        del self.numbers[self.keys.pop(scope)]
        outer = self._outers.item(scope)
        self._outers[scope] = NO_SCOPE
        is_inner = outer != scope
        self._free_numbers(is_inner).append(scope)
        if is_inner:
            self.release(outer)

    def scope_to_evict(self, key: Key) -> int:
        """The scope that must give up its number for this new key.

        The result is NO_SCOPE if a number is free, and also if the new scope must go without one.

        The candidates are narrowed level by level: to one tenant, and for an inner scope further to
        one outer scope, and then to either its salts or its names. At each level the largest group
        is chosen, except that the newcomer's own group is chosen while it is within one of that.
        In the final group, the scope that was used longest ago goes. But a name never pushes out a
        scope of its own group. A salt does, since many salts are used only once.
        """
        outer = self.numbers.get(key.outer, NO_SCOPE)
        is_inner = bool(outer)
        if self._free_numbers(is_inner):
            return NO_SCOPE
        are_in_use = self._outers != NO_SCOPE
        are_inner = self._outers != np.arange(NUM_SCOPES)
        candidates = np.flatnonzero(are_in_use & (are_inner == is_inner))
        # Each level has every scope's group, and the newcomer's group.
        levels = [(self._tenants, self._tenant_number(key))]
        if is_inner:
            levels += [(self._outers, outer), (self._salted, int(bool(key.salt)))]
        is_own_group = True
        for group_of, own_group in levels:
            counts = np.bincount(group_of[candidates], minlength=own_group + 1)
            is_own_group = is_own_group and counts.max() <= counts[own_group] + 1
            group = own_group if is_own_group else counts.argmax()
            candidates = candidates[group_of[candidates] == group]
        if not len(candidates) or (is_own_group and not key.salt):
            return NO_SCOPE
        return int(candidates[self._last_uses[candidates].argmin()])

    def scope_to_trim(
        self, sizes: NDArray[np.int64], oldest: NDArray[np.float64], capacity: int
    ) -> tuple[int, int]:
        """The scope that must give up tokens, and its fair share of the capacity.

        `sizes` and `oldest` have each scope's tokens and the time of its oldest text, by number.
        The sizes must add up to more than `capacity`.

        The candidates are narrowed to one tenant, one outer scope, and then one scope. At each
        level, the groups that have text get equal shares. Of those above their share, the one with
        the oldest text is chosen.
        """
        candidates = np.flatnonzero(sizes)
        share = capacity
        for group_of in (self._tenants, self._outers, np.arange(NUM_SCOPES)):
            groups = group_of[candidates]
            totals = np.bincount(groups, sizes[candidates])
            share //= int(np.count_nonzero(totals))
            above_share = candidates[totals[groups] > share]
            oldest_scope = above_share[oldest[above_share].argmin()]
            candidates = candidates[groups == group_of[oldest_scope]]
        return candidates.item(), share

    def _free_numbers(self, is_inner: bool) -> list[int]:
        return self._free_inner if is_inner else self._free_outer

    def _tenant_number(self, key: Key) -> int:
        return self._tenant_numbers.setdefault(key.tenant, len(self._tenant_numbers))
