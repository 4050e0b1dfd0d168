"""The scopes' text, in pieces with the oldest first, and its counts."""

from __future__ import annotations

import bisect
import math
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from msgspec import Struct

from starsd_vllm.protocol.scopes import CONTEXT_LEN
from starsd_vllm.protocol.tokens import TOKEN_BYTES
from starsd_vllm.sources.memory import contexts
from starsd_vllm.sources.memory.contexts import Ints
from starsd_vllm.sources.memory.counts import NUM_STAMPS, Counts
from starsd_vllm.sources.scopes import NUM_SCOPES, Scopes

# Text is entered and erased this many tokens at a time, which takes a few milliseconds.
BATCH_TOKENS = 2048
# One message may bring this many before room is made.
_HEADROOM = 1 << 21


class Piece(Struct, frozen=True, gc=False):
    """Part of an answer, after the CONTEXT_LEN tokens that came before it."""

    time: float
    stamp: int
    tokens: bytes

    def __len__(self) -> int:
        return len(self.tokens) // TOKEN_BYTES - CONTEXT_LEN

    def split(self, count: int) -> tuple[Piece, Piece]:
        first = self.tokens[: (CONTEXT_LEN + count) * TOKEN_BYTES]
        rest = self.tokens[count * TOKEN_BYTES :]
        return Piece(self.time, self.stamp, first), Piece(self.time, self.stamp, rest)


class Archive:
    """An answer in flight is counted at once, and its text is filed later."""

    def __init__(self, scopes: Scopes, capacity: int) -> None:
        self.counts = Counts(NUM_SCOPES, capacity + _HEADROOM)
        self.pieces: dict[int, deque[Piece]] = {}  # of each scope with text
        self.num_tokens = 0
        self.num_changes = 0
        self.oldest_allowed = -math.inf  # of a piece's time
        self._scopes, self._capacity = scopes, capacity
        self._sizes = np.zeros(NUM_SCOPES, np.int64)
        self._oldest = np.full(NUM_SCOPES, math.inf)
        self._num_stamps = [0] * NUM_SCOPES
        self._uncounted: list[tuple[Ints, Ints, Ints, Ints]] = []
        self._grown: set[int] = set()  # the scopes, since room was last made

    def start(self, scope: int) -> None:
        self._num_stamps[scope] = 0

    def new_stamp(self, scope: int) -> int:
        """Where counts are equal, the follower with the higher stamp is drafted."""
        self._num_stamps[scope] += 1
        return self._num_stamps[scope] % NUM_STAMPS

    def count(self, scopes: Ints, hashes: Ints, followers: Ints, stamps: Ints) -> None:
        """The counts show them once `settle` has been called."""
        added = np.bincount(scopes)
        for scope in added.nonzero()[0].tolist():
            self._resize(scope, added.item(scope))
            self._grown.add(scope)
        self._uncounted.append((scopes, hashes, followers, stamps))

    @property
    def num_uncounted(self) -> int:
        return sum(len(scopes) for scopes, *_ in self._uncounted)

    def settle(self) -> None:
        if batches := self._uncounted:
            self._uncounted = []
            self.counts.add(*(np.concatenate(each, axis=-1) for each in zip(*batches, strict=True)))

    def file(self, scope: int, piece: Piece) -> None:
        """Its tokens have been counted."""
        pieces = self.pieces[scope]
        if pieces and piece.time < pieces[-1].time:
            bisect.insort(pieces, piece, key=operator.attrgetter("time"))
        else:
            pieces.append(piece)
        self._oldest[scope] = self.pieces[scope][0].time
        self.num_changes += 1

    def readable(self, scopes: Ints) -> Ints:
        """Erasing much text takes a while, and until then its scope reads as NO_SCOPE."""
        if self.oldest_allowed == -math.inf:
            return scopes
        return scopes * (self._oldest[scopes] >= self.oldest_allowed)

    def add(self, scope: int, pieces: Sequence[Piece]) -> None:
        """Count them, and file them."""
        self.count(*_pairs(scope, pieces))
        for piece in pieces:
            self.file(scope, piece)

    def make_room(self, file_all: Callable[[int], None]) -> None:
        """`file_all` files a scope's answers in flight."""
        while (excess := self.num_tokens - self._capacity) > 0:
            scope, share = self._scopes.yielding(self._sizes, self._oldest, self._capacity)
            if not self.pieces[scope]:
                file_all(scope)
            # A little more, so that not every step must erase. Only a scope's own new text may
            # take it below its share.
            count = min(excess + self._capacity // 256, BATCH_TOKENS)
            if scope not in self._grown:
                count = min(count, self._sizes.item(scope) - share)
            self._erase(scope, count, math.inf)
        self._grown.clear()

    def expire(self, before: float, max_tokens: int) -> None:
        """Engines' scopes have the lowest numbers, and come first, since all requests read them."""
        for scope in np.flatnonzero(self._oldest < before).tolist():
            while max_tokens > 0 and self._oldest[scope] < before:
                max_tokens -= max(self._erase(scope, BATCH_TOKENS, before), BATCH_TOKENS // 32)

    def clear(self, scope: int) -> int:
        """Return how many tokens it had."""
        self.settle()
        if size := self._sizes.item(scope):
            self._resize(scope, -size)
        return size

    def _erase(self, scope: int, count: int, before: float) -> int:
        self.settle()
        pieces, gone, num_gone = self.pieces[scope], [], 0
        while pieces and num_gone < count and pieces[0].time < before:
            piece = pieces.popleft()
            if len(piece) > count - num_gone:
                piece, rest = piece.split(count - num_gone)
                pieces.appendleft(rest)
            gone.append(piece)
            num_gone += len(piece)
        self._oldest[scope] = pieces[0].time if pieces else math.inf
        self.counts.erase(*_pairs(scope, gone))
        self._resize(scope, -num_gone)
        return num_gone

    def _resize(self, scope: int, change: int) -> None:
        size = self._sizes[scope] = self._sizes.item(scope) + change
        self.num_tokens += change
        self.num_changes += 1
        self.counts.fit(scope, size)
        if size == change:
            self.pieces[self._scopes.hold(scope)] = deque()
        elif not size:
            del self.pieces[scope]
            self._oldest[scope] = math.inf
            self._scopes.release(scope)


def in_batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, room = list[Piece](), BATCH_TOKENS
    for piece in pieces:
        while len(piece) >= room:
            first, piece = piece.split(room)
            yield [*batch, first]
            batch, room = [], BATCH_TOKENS
        if len(piece):
            batch.append(piece)
            room -= len(piece)
    if batch:
        yield batch


def _pairs(scope: int, pieces: Sequence[Piece]) -> tuple[Ints, Ints, Ints, Ints]:
    """For each token, as `Counts` takes them: its scope, its contexts, itself and its stamp."""
    text = np.frombuffer(b"".join(piece.tokens for piece in pieces), "<u4")
    lengths = np.array([len(piece) for piece in pieces])
    owners, places = contexts.spread((lengths + CONTEXT_LEN).cumsum() - lengths, lengths)
    return (
        np.full(len(places), scope),
        contexts.hash_contexts(contexts.tails_before(text, places)),
        contexts.as_followers(text[places]),
        np.array([piece.stamp for piece in pieces])[owners],
    )
