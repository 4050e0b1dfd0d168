"""An engine, as the service sees it."""

from __future__ import annotations

from dataclasses import dataclass, field

from starsd_vllm.protocol.messages import Counters, Position, Renew, Target
from starsd_vllm.recent import RecentSum


@dataclass(eq=False)
class Engine:
    tenant: str
    identity: bytes  # random, and the same on each of its connections
    name: str
    weight: float
    target: Target | None
    step: str  # the kind that it uses
    # Its own place, and its tenant's, in the ledger.
    index: int
    tenant_index: int
    met_at: float
    has_model: bool  # whether the source drafts for it
    scope: int  # its number in the memory, or 0
    scope_name: str
    ngram: bool
    heard_at: float = 0.0
    peer: bytes = b""  # its connection's routing id
    renew: Renew | None = None  # its last, if it has a scope
    loaded: Position | None = None  # as in `Synced`, until it has been told
    serial: int = 0
    label: str = ""  # in the metrics
    counters: Counters = field(default_factory=Counters)
    demand: RecentSum = field(default_factory=RecentSum)  # see fairness.py

    # Only sessions.py changes these.
    slots: dict[int, int] = field(default_factory=dict)  # by the numbers that it gave its sessions
    awaited: set[int] = field(default_factory=set)  # slots

    @property
    def mixes(self) -> bool:
        return bool(self.scope) or self.ngram
