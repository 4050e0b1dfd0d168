"""Each tenant's generations, and what this replica erased as each began. Times are Unix times."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from starsd_vllm.memory.scopes import Key
from starsd_vllm.protocol.generations import LEASE_S, MAX_NAMES, Generations

# A generation stays in the table at least this long, so that it outlasts its command's wait.
MIN_KEPT_S = 10 * LEASE_S


class Erasure(NamedTuple):
    tenant: str
    name: bytes
    generation: int
    time: float  # when this replica heard of it
    num_tokens: int
    num_keyless_tokens: int
    knows_scope: bool  # it had text or an engine, then or at an earlier erasure


class Erasures:
    def __init__(self) -> None:
        self.tables: defaultdict[str, Generations] = defaultdict(Generations)  # by tenant
        self._records: dict[tuple[str, bytes], Erasure] = {}

    def get(self, tenant: str, name: bytes) -> Erasure | None:
        return self._records.get((tenant, name))

    def add(self, erasures: list[Erasure]) -> None:
        """Their generations are in the tables, whose oldest may have made room for them."""
        self._records |= {(each.tenant, each.name): each for each in erasures}
        self._records = {
            (tenant, name): erasure
            for (tenant, name), erasure in self._records.items()
            if self.tables[tenant][name]
        }

    def restore(self, erasures: list[Erasure]) -> None:
        for tenant in {each.tenant for each in erasures}:
            self.tables[tenant].merge(
                (e.name, e.generation) for e in erasures if e.tenant == tenant
            )
        self.add(erasures)

    def all(self) -> list[Erasure]:
        return list(self._records.values())

    def are_current(self, key: Key, generations: tuple[int, int] | None) -> bool:
        """Whether text that carries these generations may be kept under this key."""
        table = self.tables[key.tenant]
        return generations is not None and (
            generations[0] >= table[key.name] and generations[1] >= table[key.narrowed]
        )

    def has_room(self, tenant: str, name: bytes, time: float) -> bool:
        by_name = self.tables[tenant].by_name
        if name in by_name or len(by_name) < MAX_NAMES:
            return True
        return self._records[tenant, min(by_name, key=by_name.__getitem__)].time < time - MIN_KEPT_S
