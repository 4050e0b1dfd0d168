"""Who gives up its adapter's place, when there are more scopes than places."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from starsd_vllm.memory.scopes import Key

# A scope keeps its place through this much silence: if its adapter serves, and if it does not.
SERVING_GRACE_S, TRAINING_GRACE_S = 86400.0, 600.0


class Holder(NamedTuple):
    key: Key
    silent_s: float
    is_serving: bool


def yielding(holders: list[Holder], newcomer: Key) -> Holder | None:
    """Tenants share the places equally, and an engine's scope comes before a request's.

    Among equals the first to come stays, since scopes that took turns would learn nothing.
    """
    counts = Counter(holder.key.tenant for holder in holders)

    def must_yield(holder: Holder) -> bool:
        if holder.silent_s > (SERVING_GRACE_S if holder.is_serving else TRAINING_GRACE_S):
            return True
        if holder.key.tenant == newcomer.tenant:
            return bool(holder.key.narrowed and not newcomer.narrowed)
        return counts[holder.key.tenant] > counts[newcomer.tenant] + 1

    def worth(holder: Holder) -> tuple[bool, bool, float]:
        return not holder.key.narrowed, holder.is_serving, -holder.silent_s

    return min(filter(must_yield, holders), key=worth, default=None)
