"""An engine's counters: its own totals, and those that it reports to each replica."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from starsd_vllm.client.replica import Replica
from starsd_vllm.client.session import Session, Source
from starsd_vllm.protocol.messages import Counters
from starsd_vllm.protocol.tokens import TOKEN_BYTES

_SERVED = Source.MODEL, Source.MEMORY


class Tally:
    def __init__(self) -> None:
        self.totals = Counters()
        # What concerns the whole engine, until any one replica can be told of it.
        self._unplaced: Counter[str] = Counter()

    def add(self, counts: Mapping[str, float]) -> None:
        _add(self.totals, counts)
        self._unplaced.update(counts)

    def place(self, replicas: list[Replica]) -> Replica | None:
        """Return the replica that reports for the whole engine."""
        chosen = next((r for r in replicas if r.link.limits and r.link.is_reachable), None)
        if chosen:
            _add(chosen.counters, self._unplaced)
            self._unplaced.clear()
        return chosen

    def note_accepted(
        self, counts: Mapping[tuple[str, Source], int], replicas: list[Replica]
    ) -> None:
        """The counts are by a replica's label and a source."""
        for (label, source), count in counts.items():
            for counters in (self.totals, *(r.counters for r in replicas if r.link.label == label)):
                _add(counters, {"accepted_tokens": count, f"accepted_{source}": count})

    def note_drafts(
        self, replica: Replica | None, sessions: list[Session], missing: list[Session], paused: bool
    ) -> None:
        """`missing` had no whole draft at hand. `paused` is whether any replica is."""
        is_up = bool(replica and replica.link.is_up)
        lacking = [session for session in missing if session.remote and not session.complete]
        num_tokens = sum([len(session.draft) for session in sessions]) // TOKEN_BYTES
        for counters in (self.totals, replica.counters) if replica else (self.totals,):
            counters.drafts += len(sessions)
            counters.hits += len(sessions) - len(missing)
            counters.misses += len(lacking) if is_up or not paused else 0
            counters.draft_tokens += num_tokens

        num_used = sum([session.source in _SERVED for session in sessions]) * is_up
        outcomes = {"outcome_used": num_used}
        if replica and is_up:
            lacking = [session for session in lacking if session.source not in _SERVED]
            num_busy = sum([replica.overloaded or session.declined for session in lacking])
            outcomes["outcome_busy"], outcomes["outcome_late"] = num_busy, len(lacking) - num_busy
            outcomes["outcome_weaker"] = len(sessions) - num_used - len(lacking)
        else:
            num_others = sum([session.remote for session in sessions]) - num_used
            outcomes["outcome_paused" if paused else "outcome_unreachable"] = num_others
        self.add(outcomes)


def _add(counters: Counters, counts: Mapping[str, float]) -> None:
    for name, count in counts.items():
        setattr(counters, name, getattr(counters, name) + count)
