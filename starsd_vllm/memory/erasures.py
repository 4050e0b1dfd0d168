"""What a replica remembers of `forget`. Times are Unix times.

The state folders of a service's replicas, as one of them has heard of them.

A stopped replica keeps its text in its folder, and would serve that again. Replicas do not talk to
each other, so engines report the folders that they meet. `forget` then fails unless it has reached
each of them, or the operator says that one is gone for good.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from starsd_vllm.protocol.cutoffs import LEASE_S, MAX_NAMES, Cutoff, Cutoffs
from starsd_vllm.protocol.messages import MAX_FOLDERS, Folder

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


class KnownFolder(NamedTuple):
    """`memory.gz` stores the fields in this order."""

    tenant: str
    identity: bytes
    label: str
    time: float  # the Unix time at which its replica was last heard, or it was said to be gone
    is_gone: bool = False


class KnownFolders:
    """`hear` and `note_gone` return whether there is a change that must be saved."""

    def __init__(self) -> None:
        self._by_tenant: defaultdict[str, dict[bytes, KnownFolder]] = defaultdict(dict)

    def hear(self, tenant: str, folders: Iterable[Folder], time: float) -> bool:
        """A folder that was said to be gone counts again if its replica has been heard since."""
        known = self._by_tenant[tenant]
        has_changed = False
        for folder in folders:
            heard_at = time - folder.silent_s
            last = known.get(folder.identity)
            if last is None or heard_at > last.time:
                known[folder.identity] = KnownFolder(
                    tenant, folder.identity, folder.label, heard_at
                )
                has_changed |= last is None or last.is_gone
        self._make_room(known)
        return has_changed

    def note_gone(self, tenant: str, identities: Iterable[bytes], time: float) -> bool:
        known = self._by_tenant[tenant]
        news = [known[each] for each in identities if each in known and not known[each].is_gone]
        for folder in news:
            known[folder.identity] = folder._replace(time=time, is_gone=True)
        return bool(news)

    def gone_among(self, tenant: str, folders: Iterable[Folder]) -> list[bytes]:
        known = self._by_tenant[tenant]
        identities = (folder.identity for folder in folders)
        return [each for each in identities if each in known and known[each].is_gone]

    def listed(self, tenant: str, time: float) -> list[Folder]:
        """The tenant's folders that may still hold text."""
        return [
            Folder(each.identity, each.label, silent_s=max(time - each.time, 0.0))
            for each in self._by_tenant[tenant].values()
            if not each.is_gone
        ]

    def all(self) -> list[KnownFolder]:
        return [each for known in self._by_tenant.values() for each in known.values()]

    def restore(self, folders: Iterable[KnownFolder]) -> None:
        for each in folders:
            self._by_tenant[each.tenant][each.identity] = each

    @staticmethod
    def _make_room(known: dict[bytes, KnownFolder]) -> None:
        """Those that are gone make room first, and then the longest silent."""
        if len(known) > MAX_FOLDERS:
            ranked = sorted(known.values(), key=lambda each: (not each.is_gone, each.time))
            for each in ranked[:-MAX_FOLDERS]:
                del known[each.identity]
