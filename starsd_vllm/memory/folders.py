"""The state folders of a service's replicas, as one of them has heard of them.

A stopped replica keeps its text in its folder, and would serve that again. Replicas do not talk to
each other, so engines report the folders that they meet. `forget` then fails unless it has reached
each of them, or the operator says that one is gone for good.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from starsd_vllm.protocol.messages import MAX_FOLDERS, Folder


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
