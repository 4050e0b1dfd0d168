"""How an index is laid out. Both forms of the drafter follow this.

An index is a ring of *records*, one for each token, and a table of *buckets*. A *place* counts the
tokens that have entered the ring. A bucket holds the last WAYS places that followed a context of 1,
2, 4 or 8 tokens, the latest first.

A record has its token, and a *print* of each longer and longer context before it. So one load says
how far a place matches, and an answer's tokens need not lie side by side. A bucket is only a hint:
a place votes if its prints fit, so a stale or colliding entry is harmless.

A history has a second table, for contexts of LONG_MATCH tokens. A long enumeration repeats every
short context many times, and the last few places with such a context are seldom the right ones. So
if that table has places that fit, they vote in the place of all of the history's others. A long
match is checked only as far as the prints reach. Its earlier tokens only choose its bucket.

Each history has an index of its own. A scope's answers share one, in which a *label* beside each
record says whose it is and when its request began. Every hash there starts from its owner's secret
*seed*, so text cannot be aimed at another owner's buckets, and 57 bits must agree before a place
votes.
"""

from __future__ import annotations

import functools
import hashlib
import math
import os
import random

from starsd_vllm.protocol.scopes import CONTEXT_LEN, Owner
from starsd_vllm.protocol.tokens import NO_TOKEN

WAYS = 8
# A match's *level* is how many of these context lengths it reaches.
LENGTHS = (1, 2, 3, 4, 6, 8, CONTEXT_LEN)
# The levels that have buckets.
INDEXED = (1, 2, 4, 6)
# With 8-byte records and labels, that makes 24 bytes for each token of a scope's answers.
TOKENS_PER_BUCKET = 4
# With this length, the longest answers of `benchmarks.rollouts` take about as many steps as under
# `suffix`. A scope has no such table, since its answers travel with only CONTEXT_LEN tokens.
LONG_MATCH = 32
TOKENS_PER_LONG_BUCKET = TOKENS_PER_BUCKET * len(INDEXED)

# A record, from the top bits down: a print of 20 bits, six of 4, and the token.
TOKEN_BITS = NO_TOKEN.bit_length()
PRINT_BITS = 4
FIRST_PRINT_SHIFT = TOKEN_BITS + PRINT_BITS * (len(LENGTHS) - 1)
# A label is the top bits of its owner's seed, and then a second.
SECOND_BITS = 27
LAST_SECOND = (1 << SECOND_BITS) - 1

# A context's hash is the seed, plus its tokens times these, the last token first. It is then mixed.
MULTIPLIERS = tuple(random.Random(n).getrandbits(63) | 1 for n in range(LONG_MATCH))
MIXER = 0x2545F4914F6CDD1D
# These bits of a hash choose its bucket. Its print comes from those above.
BUCKET_SHIFT = 13
BUCKET_BITS = 31

# A request reads its engine's scope, its own scope within that, and its salt's part of that.
NUM_SEEDS = 3
# Places are 32 bits wide. After this many, an index of answers counts from its last lap again.
MAX_PLACES = 1 << 30
MIN_HISTORY_TOKENS = 1 << 10
MAX_HISTORY_TOKENS = 1 << 20
# A history moves to a larger index once it has filled this part of its own.
MAX_FILL = 0.75
# An entry is what one token of an answer adds to an index: a record, a label and two words with a
# bucket in each half.
ENTRY_WORDS = 4
# Where a draft's first token came from.
FROM_HISTORY, FROM_ANSWERS, FROM_GUESS = range(3)
# Expired text stops voting at once, and is erased within this time.
SWEEP_S = 4.0


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def num_buckets(capacity: int) -> int:
    return -(-capacity // TOKENS_PER_BUCKET)


def num_words(capacity: int) -> int:
    """The words that an index's records and buckets take. Any labels come after them."""
    return capacity + num_buckets(capacity) * WAYS // 2


def num_history_words(capacity: int) -> int:
    """The same for a history, whose table of long contexts comes last."""
    return num_words(capacity) + capacity // TOKENS_PER_LONG_BUCKET * WAYS // 2


def history_capacity(length: int, least: int, most: int) -> int:
    """A capacity with room for this history to grow. Past `most`, its start is overwritten."""
    return min(max(1 << (length * 3 // 2).bit_length(), least), most)


class Labels:
    """Turns owners and times into the numbers that an index of answers has for them."""

    def __init__(self, now: float, key: bytes | None = None) -> None:
        self.now = now
        self.key = key or os.urandom(16)
        self._origin = math.floor(now) - LAST_SECOND // 2  # which allows two years either way
        self.seed = functools.lru_cache(1024)(self._seed)

    def read_by(self, owner: Owner) -> tuple[int, int, int]:
        """The seeds of what its requests read, the widest first. 0 stands for none."""
        adapter, narrowed, salt = owner
        return (
            self.seed(Owner(adapter)),
            self.seed(Owner(adapter, narrowed)) if narrowed else 0,
            self.seed(owner) if salt else 0,
        )

    def second(self, time: float) -> int:
        """The second in the labels of text whose request began at that time."""
        return int(min(max(time - self._origin, 1), LAST_SECOND))

    def first_allowed(self, horizon: float) -> int:
        """Text whose second is below this may be from before the horizon."""
        return math.ceil(min(max(horizon - self._origin, 1), LAST_SECOND + 1))

    def _seed(self, owner: Owner) -> int:
        digest = hashlib.blake2b(repr(tuple(owner)).encode(), digest_size=8, key=self.key).digest()
        return int.from_bytes(digest, signed=True) | 1


class Sweep:
    """Goes round a ring of answers as their horizon moves, so that no call erases much."""

    def __init__(self, labels: Labels) -> None:
        self.first_second = 1  # no earlier one votes
        self._labels = labels
        self._horizon = -math.inf
        self._place = 0

    def advance(self, horizon: float, capacity: int) -> list[slice]:
        """The places at which to erase what is from before `first_second`."""
        self.first_second = max(self._labels.first_allowed(horizon), self.first_second)
        if not horizon > self._horizon + SWEEP_S / 64:
            return []
        part = min((horizon - self._horizon) / SWEEP_S, 1.0)
        self._horizon = horizon
        start = self._place
        stop = self._place + math.ceil(part * capacity)
        self._place = stop % capacity
        return [slice(start, stop), *[slice(0, stop - capacity)] * (stop > capacity)]
