"""What a replica remembers of `forget`. Times are Unix times."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from starsd_vllm.protocol.cutoffs import LEASE_S, MAX_NAMES, Cutoff, Cutoffs

# An order stays in the table at least this long, so that it outlasts its command's wait.
MIN_KEPT_S = 10 * LEASE_S


class Erasure(NamedTuple):
    """An order, and what this replica did about it. `memory.gz` stores the fields in this order."""

    tenant: str
    name: bytes
    number: int  # as in `Cutoff`
    heard_at: float
    num_tokens: int
    num_keyless_tokens: int
    knows_scope: bool  # It had text or an engine, then or at an earlier erasure.
    delay_s: float = 0.0  # How long before `heard_at` the order was given.


class Erasures:
    def __init__(self) -> None:
        self.tables: defaultdict[str, Cutoffs] = defaultdict(Cutoffs)  # by tenant
        self._records: dict[tuple[str, bytes], Erasure] = {}

    def get(self, tenant: str, name: bytes) -> Erasure | None:
        return self._records.get((tenant, name))

    def add(self, erasures: list[Erasure]) -> None:
        """Their orders are in the tables, whose oldest may have made room for them."""
        self._records |= {(each.tenant, each.name): each for each in erasures}
        self._records = {
            (tenant, name): erasure
            for (tenant, name), erasure in self._records.items()
            if name in self.tables[tenant].by_name
        }

    def restore(self, erasures: list[Erasure], time: float) -> None:
        for tenant in {each.tenant for each in erasures}:
            cutoffs = [
                Cutoff(each.name, each.number, each.heard_at - each.delay_s)
                for each in erasures
                if each.tenant == tenant
            ]
            self.tables[tenant].merge(cutoffs, now=time, unix_now=time)
        self.add(erasures)

    def all(self) -> list[Erasure]:
        return list(self._records.values())

    def has_room(self, tenant: str, name: bytes, time: float) -> bool:
        by_name = self.tables[tenant].by_name
        if name in by_name or len(by_name) < MAX_NAMES:
            return True
        oldest = min(by_name.values(), key=lambda cutoff: cutoff.number)
        return self._records[tenant, oldest.name].heard_at < time - MIN_KEPT_S
