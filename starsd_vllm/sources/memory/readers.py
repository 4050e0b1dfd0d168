"""What each session may read, and what that says of its next token."""

from __future__ import annotations

import numpy as np

from starsd_vllm.sources.ledger import MAX_SESSIONS, Ledger, Slots, preallocate
from starsd_vllm.sources.memory import contexts, mixer, repeats
from starsd_vllm.sources.memory.contexts import Floats, Ints
from starsd_vllm.sources.memory.counts import Counts
from starsd_vllm.sources.memory.mixer import Mixer, Witnesses
from starsd_vllm.sources.scopes import NUM_SCOPES


class Readers:
    def __init__(self, ledger: Ledger, counts: Counts) -> None:
        self.mixer = Mixer(NUM_SCOPES)
        # By slot: its engine's scope or its adapter's, and its own.
        self.shared, self.narrowed = (preallocate((MAX_SESSIONS,), np.int64) for _ in range(2))
        self.reads_history = preallocate((MAX_SESSIONS,), np.bool_)
        self.repeats = repeats.Repeats()
        self._counts, self._tokens, self._lengths = counts, ledger.tokens, ledger.windows["length"]

    def open(self, slot: int, shared: int, narrowed: int, reads_history: bool) -> None:
        self.shared[slot], self.narrowed[slot] = shared, narrowed
        self.reads_history[slot] = reads_history
        if reads_history:
            self.repeats.open(slot, self._tokens[slot, : self._lengths[slot]])

    def tails(self, slots: Slots, ends: Ints | None = None) -> Ints:
        """The tokens before these places of the windows, or else before their ends."""
        firsts = slots * self._tokens.shape[1]
        places = firsts + (self._lengths[slots] if ends is None else ends)
        return contexts.tails_before(self._tokens, places, firsts)

    def of(self, slots: Slots) -> Reading:
        return Reading(self, self._counts, slots)


class Reading:
    """For a batch of places, each in one of the sessions."""

    def __init__(self, readers: Readers, counts: Counts, slots: Slots) -> None:
        self._readers, self._counts, self._slots = readers, counts, slots
        self._reads_history = readers.reads_history[slots]
        shared, narrowed = readers.shared[slots], readers.narrowed[slots]
        # A request's own scope has weights of its own, since they too learn from its answer.
        self.scopes = np.where(narrowed, narrowed, shared)
        self._read = [(n, each) for n, each in enumerate((shared, narrowed)) if each.any()]
        self._nothing = mixer.of_nothing(len(slots))

    def witnesses(self, hashes: Ints) -> Witnesses:
        followers, found = self._readers.repeats.look_up(self._slots, hashes)
        groups = [self._nothing, mixer.of_repeats(followers, found & self._reads_history)]
        for depth, scopes in self._read:
            groups.append(mixer.of_counts(*self._counts.look_up(scopes, hashes), depth))
        return mixer.together(groups)

    def chances(self, witnesses: Witnesses) -> Floats:
        """As `Tally.chances`, without that of any other token."""
        chances = self._readers.mixer.tally(self.scopes, witnesses).chances()
        chances[0] = 0
        return chances
