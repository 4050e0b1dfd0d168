"""An engine's counters, and the line of statistics that it logs.

`protocol/counters.py` declares the counters. An engine has its own totals, and separate counts for
each replica, which that replica exports as metrics. The counts of a session's drafts go to that
session's replica. Counts for the engine as a whole go only to the first replica that is reachable,
so that sums over the replicas are right. The stepper adds `steps` and `wait_seconds` itself, for
every replica that has a session in the step.
"""

from __future__ import annotations

import copy
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import astuple

from starsd_vllm.client.replica import Replica
from starsd_vllm.client.session import Origin, Session
from starsd_vllm.protocol.counters import Counters, live_gain
from starsd_vllm.protocol.tokens import TOKEN_BYTES

logger = logging.getLogger(__name__)

INTERVAL_S = 10.0  # between two lines of statistics, as in vLLM
# The origins of the drafts that count as the service's.
_SERVED = Origin.MODEL, Origin.MEMORY


def _increase(counters: Counters, name: str, count: float) -> None:
    setattr(counters, name, getattr(counters, name) + count)


class EngineCounters:
    """Adds each count to the engine's totals, and to the counters of one replica."""

    def __init__(self) -> None:
        self.totals = Counters()
        # Counts for the engine as a whole wait here until `hand_over` finds a replica for them.
        self._pending: defaultdict[str, float] = defaultdict(int)

    def add(self, counts: Mapping[str, float]) -> None:
        """Add to the counters of these names, for the engine as a whole."""
        for name, count in counts.items():
            if count:  # Most counts are 0 in most steps, and the step's message waits for this.
                _increase(self.totals, name, count)
                self._pending[name] += count

    def hand_over(self, replicas: list[Replica]) -> Replica | None:
        """Move the pending counts to the first reachable replica, and return it if there is one."""
        for replica in replicas:
            if replica.link.limits and replica.link.is_reachable:
                for name, count in self._pending.items():
                    _increase(replica.counters, name, count)
                self._pending.clear()
                return replica
        return None

    def note_accepted(
        self, counts: Mapping[tuple[str, Origin], int], replicas: list[Replica]
    ) -> None:
        """Count accepted tokens. Each key is the label of a replica, and the origin of a draft."""
        for (label, origin), count in counts.items():
            at_replica = [replica.counters for replica in replicas if replica.link.label == label]
            for counters in (self.totals, *at_replica):
                counters.accepted_tokens += count
                _increase(counters, f"accepted_{origin}", count)

    def note_drafts(
        self, replica: Replica | None, sessions: list[Session], missing: list[Session], paused: bool
    ) -> None:
        """Count a step's drafts for the sessions of one replica, or for those that have none.

        The `missing` sessions had no complete draft before the step's wait. `paused` says whether
        any replica is paused.
        """
        is_up = bool(replica and replica.link.is_up)
        still_missing = [session for session in missing if session.remote and not session.complete]
        num_misses = 0 if paused and not is_up else len(still_missing)
        num_tokens = sum([len(session.draft) for session in sessions]) // TOKEN_BYTES
        for counters in (self.totals, replica.counters) if replica else (self.totals,):
            counters.drafts += len(sessions)
            counters.hits += len(sessions) - len(missing)
            counters.misses += num_misses
            counters.draft_tokens += num_tokens
        if replica and is_up:
            self.add(_outcomes(replica, sessions, still_missing))
        else:
            outcome = "outcome_paused" if paused else "outcome_unreachable"
            self.add({outcome: sum([session.remote for session in sessions])})


def _outcomes(
    replica: Replica, sessions: list[Session], still_missing: list[Session]
) -> dict[str, int]:
    """Count how many drafts came from a replica that is up, and why each of the others did not."""
    num_used = sum([session.origin in _SERVED for session in sessions])
    unserved = [session for session in still_missing if session.origin not in _SERVED]
    with_slot = [session for session in unserved if not session.was_turned_away]
    num_busy = sum([replica.overloaded or session.declined for session in with_slot])
    return {
        "outcome_used": num_used,
        "outcome_no_room": len(unserved) - len(with_slot),
        "outcome_busy": num_busy,
        "outcome_late": len(with_slot) - num_busy,
        "outcome_weaker": len(sessions) - num_used - len(unserved),
    }


class StatsLog:
    """Logs a line of statistics every `INTERVAL_S`, as long as the engine is drafting."""

    def __init__(self) -> None:
        self._last = Counters()  # the totals at the last line
        self._due_at: float | None = None

    def note(self, totals: Counters, replicas: Sequence[Replica] | None, now: float) -> None:
        """Log the line if it is due. `replicas` is None for an engine without an endpoint."""
        self._due_at = self._due_at or now + INTERVAL_S
        if now < self._due_at or totals.drafts == self._last.drafts:
            return
        pairs = zip(astuple(totals), astuple(self._last), strict=True)
        new = Counters(*(total - last for total, last in pairs))
        self._last = copy.copy(totals)
        self._due_at = now + INTERVAL_S
        logger.info("%s", _stats_line(new, replicas))


def _stats_line(new: Counters, replicas: Sequence[Replica] | None) -> str:
    """Describe the counts of one interval."""
    rate = 1 + new.accepted_tokens / new.drafts
    parts = [f"Tokens per step: {rate:.2f}"]
    if gain := live_gain(new):
        parts += [f"Gain: {gain.ratio - 1:+.0%}"]
    elif replicas is None:
        parts += [f"Gain: {rate - 1:+.0%} over plain decoding"]
    if replicas is not None:
        num_up = sum(replica.link.is_up for replica in replicas)
        parts.insert(0, f"Draft replicas up: {num_up} of {len(replicas)}")
        parts += [f"Avg wait: {1000 * new.wait_seconds / new.steps:.1f} ms"]
        parts += [f"Drafts at hand: {new.hits / new.drafts:.0%}"]
        parts += [f"Missed: {new.misses / new.drafts:.0%}"]
    if num_compared := new.predicted_tokens + new.mispredicted_tokens:
        parts += [f"Predictions right: {new.predicted_tokens / num_compared:.0%} of tokens"]
    if new.refused_predictions:
        parts += [f"Predictions refused: {new.refused_predictions}"]
    return ", ".join(parts)
