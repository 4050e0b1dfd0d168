"""What a replica must remember for `forget` to hold. All times are Unix times.

`Erasures` has the orders themselves, and what this replica did about each. An order is remembered
so that it also covers old text that turns up later, from an engine, a log or another replica.

`KnownFolders` has the state folders of the service's other replicas. A stopped replica still has
its text in its folder, and would serve that again. Replicas do not talk to each other, so engines
report the folders that they meet. `forget` then fails unless it has reached each of those folders,
or the operator says that one is gone for good.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from starsd_vllm.protocol.cutoffs import LEASE_S, MAX_NAMES, Cutoff, Cutoffs
from starsd_vllm.protocol.messages import MAX_FOLDERS, Folder

# A new order may push an old one out of a full table only after this long, so that every order
# outlasts the wait of the command that gave it.
MIN_RETAINED_S = 10 * LEASE_S


class Erasure(NamedTuple):
    """An order, and what this replica did about it. `memory.gz` stores the fields in this order."""

    tenant: str
    name: bytes  # the digest of a scope's name or of a salt
    number: int  # as in `Cutoff`
    heard_at: float  # when this replica first heard of the order
    num_tokens: int  # how many it erased then
    num_keyless_tokens: int  # how many of those were saved before the service had keys
    knows_scope: bool  # whether the name had text or an engine here, then or at an earlier order
    delay_s: float = 0.0  # how long before `heard_at` the order was given


class Erasures:
    """Each tenant's table of cutoffs, and an `Erasure` for every order in those tables."""

    def __init__(self) -> None:
        self.tables: defaultdict[str, Cutoffs] = defaultdict(Cutoffs)  # by tenant
        self._records: dict[tuple[str, bytes], Erasure] = {}  # by tenant and name

    def get(self, tenant: str, name: bytes) -> Erasure | None:
        return self._records.get((tenant, name))

    def add(self, erasures: list[Erasure]) -> None:
        """Record orders that are in `tables` already, and drop the records that they pushed out."""
        self._records |= {(each.tenant, each.name): each for each in erasures}
        self._records = {
            (tenant, name): erasure
            for (tenant, name), erasure in self._records.items()
            if name in self.tables[tenant].by_name
        }

    def restore(self, erasures: list[Erasure], time: float) -> None:
        """Rebuild the tables and the records from saved erasures."""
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

    def can_take(self, tenant: str, name: bytes, time: float) -> bool:
        """Whether the tenant's table can take an order for this name and lose no recent one."""
        by_name = self.tables[tenant].by_name
        if name in by_name or len(by_name) < MAX_NAMES:
            return True
        oldest = min(by_name.values(), key=lambda cutoff: cutoff.number)
        return self._records[tenant, oldest.name].heard_at < time - MIN_RETAINED_S


class KnownFolder(NamedTuple):
    """Another replica's state folder. `memory.gz` stores the fields in this order."""

    tenant: str
    identity: bytes
    label: str  # its replica's, as an engine knows it
    time: float  # when an engine last heard its replica, or when the folder was said to be gone
    is_gone: bool = False  # The operator has said that it is deleted.


class KnownFolders:
    """The state folders that each tenant's engines have reported to this replica."""

    def __init__(self) -> None:
        self._by_tenant: defaultdict[str, dict[bytes, KnownFolder]] = defaultdict(dict)

    def hear(self, tenant: str, folders: Iterable[Folder], time: float) -> bool:
        """Take in an engine's report. Return whether there is a change that must be saved.

        A folder that was said to be gone counts again if its replica has been heard since.
        """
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
        self._drop_excess(known)
        return has_changed

    def note_gone(self, tenant: str, identities: Iterable[bytes], time: float) -> bool:
        """Mark these folders as deleted. Return whether there is a change that must be saved."""
        known = self._by_tenant[tenant]
        news = [known[each] for each in identities if each in known and not known[each].is_gone]
        for folder in news:
            known[folder.identity] = folder._replace(time=time, is_gone=True)
        return bool(news)

    def gone_among(self, tenant: str, folders: Iterable[Folder]) -> list[bytes]:
        """The identities of those of an engine's folders that it need not report any more."""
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
    def _drop_excess(known: dict[bytes, KnownFolder]) -> None:
        """Stay within `MAX_FOLDERS`. Deleted folders go first, and then the longest silent."""
        if len(known) > MAX_FOLDERS:
            ranked = sorted(known.values(), key=lambda each: (not each.is_gone, each.time))
            for each in ranked[:-MAX_FOLDERS]:
                del known[each.identity]
