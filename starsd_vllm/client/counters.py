"""An engine's counters: its own totals, those for each replica, and the line that it logs."""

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


_SERVED = Origin.MODEL, Origin.MEMORY
INTERVAL_S = 10.0  # as vLLM's own


class EngineCounters:
    def __init__(self) -> None:
        self.totals = Counters()
        # Counts for the engine as a whole. They wait here until one replica can be told of them.
        self._unplaced: defaultdict[str, float] = defaultdict(int)

    def add(self, counts: Mapping[str, float]) -> None:
        # Most counts are 0 in most steps, and the step's message waits for this.
        for name, count in counts.items():
            if count:
                setattr(self.totals, name, getattr(self.totals, name) + count)
                self._unplaced[name] += count

    def place(self, replicas: list[Replica]) -> Replica | None:
        """Hand the whole engine's counts to one replica's report, and return that replica."""
        chosen = next((r for r in replicas if r.link.limits and r.link.is_reachable), None)
        if chosen:
            _add(chosen.counters, self._unplaced)
            self._unplaced.clear()
        return chosen

    def note_accepted(
        self, counts: Mapping[tuple[str, Origin], int], replicas: list[Replica]
    ) -> None:
        """The counts are by a replica's label and an origin."""
        for (label, origin), count in counts.items():
            for counters in (self.totals, *(r.counters for r in replicas if r.link.label == label)):
                _add(counters, {"accepted_tokens": count, f"accepted_{origin}": count})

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

        num_used = sum([session.origin in _SERVED for session in sessions]) * is_up
        outcomes = {"outcome_used": num_used}
        if replica and is_up:
            lacking = [session for session in lacking if session.origin not in _SERVED]
            held = [session for session in lacking if not session.has_no_room]
            num_busy = sum([replica.overloaded or session.declined for session in held])
            outcomes["outcome_no_room"] = len(lacking) - len(held)
            outcomes["outcome_busy"] = num_busy
            outcomes["outcome_late"] = len(held) - num_busy
            outcomes["outcome_weaker"] = len(sessions) - num_used - len(lacking)
        else:
            num_others = sum([session.remote for session in sessions]) - num_used
            outcomes["outcome_paused" if paused else "outcome_unreachable"] = num_others
        self.add(outcomes)


def _add(counters: Counters, counts: Mapping[str, float]) -> None:
    for name, count in counts.items():
        setattr(counters, name, getattr(counters, name) + count)


class StatsLog:
    def __init__(self) -> None:
        self._last = Counters()
        self._due_at: float | None = None

    def note(self, totals: Counters, replicas: Sequence[Replica] | None, now: float) -> None:
        """An engine with no endpoint has None for its replicas."""
        self._due_at = self._due_at or now + INTERVAL_S
        if now < self._due_at or totals.drafts == self._last.drafts:
            return
        new = Counters(*(a - b for a, b in zip(astuple(totals), astuple(self._last), strict=True)))
        self._last = copy.copy(totals)
        self._due_at = now + INTERVAL_S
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
        if num_followed := new.predicted_tokens + new.mispredicted_tokens:
            parts += [f"Predictions right: {new.predicted_tokens / num_followed:.0%} of tokens"]
        if new.refused_predictions:
            parts += [f"Predictions refused: {new.refused_predictions}"]
        logger.info("%s", ", ".join(parts))
