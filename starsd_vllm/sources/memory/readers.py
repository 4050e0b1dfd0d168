"""What each session may read, and what that says of its next token."""

from __future__ import annotations

import numpy as np

from starsd_vllm.sources.ledger import MAX_SESSIONS, Ledger, Slots, preallocate
from starsd_vllm.sources.memory import contexts, mixer, repeats
from starsd_vllm.sources.memory.archive import Archive
from starsd_vllm.sources.memory.contexts import Floats, Ints
from starsd_vllm.sources.memory.mixer import Mixer, Witnesses
from starsd_vllm.sources.scopes import NO_SCOPE, NUM_SCOPES


class Readers:
    def __init__(self, ledger: Ledger, archive: Archive) -> None:
        self.mixer = Mixer(NUM_SCOPES)
        # By slot: its engine's scope or its adapter's, its own, and its salt's.
        self.scopes = preallocate((3, MAX_SESSIONS), np.int64)
        self.shared = self.scopes[0]
        self.reads_history = preallocate((MAX_SESSIONS,), np.bool_)
        self.repeats = repeats.Repeats()
        self._archive, self._tokens, self._lengths = (
            archive,
            ledger.tokens,
            ledger.windows["length"],
        )

    def open(self, slot: int, scopes: tuple[int, int, int], reads_history: bool) -> None:
        self.scopes[:, slot], self.reads_history[slot] = scopes, reads_history
        if reads_history:
            self.repeats.open(slot, self._tokens[slot, : self._lengths[slot]])

    def close(self, slot: int) -> list[int]:
        """Return the scopes that it read."""
        scopes: list[int] = self.scopes[:, slot].tolist()
        self.scopes[:, slot], self.reads_history[slot] = NO_SCOPE, False
        return scopes

    def detach(self, scope: int) -> int:
        """Its readers go on without it. Return how many there were."""
        found = np.nonzero(self.scopes == scope)
        self.scopes[found] = NO_SCOPE
        return len(found[0])

    def tails(self, slots: Slots, ends: Ints | None = None) -> Ints:
        """The tokens before these places of the windows, or else before their ends."""
        firsts = slots * self._tokens.shape[1]
        places = firsts + (self._lengths[slots] if ends is None else ends)
        return contexts.tails_before(self._tokens, places, firsts)

    def of(self, slots: Slots) -> Reading:
        return Reading(self, self._archive, slots)


class Reading:
    """For a batch of places, each in one of the sessions."""

    def __init__(self, readers: Readers, archive: Archive, slots: Slots) -> None:
        self._readers, self._counts, self._slots = readers, archive.counts, slots
        self._reads_history = readers.reads_history[slots]
        shared, narrowed, salted = levels = readers.scopes.take(slots, axis=1)
        # A request's own scope has weights of its own, since they too learn from its answer.
        self.scopes = np.where(salted, salted, np.where(narrowed, narrowed, shared))
        self._read = [
            (min(n, 1), archive.readable(each)) for n, each in enumerate(levels) if each.any()
        ]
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
