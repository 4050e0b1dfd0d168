"""The n-gram index: how it works, and the layout that both forms of the drafter follow.

The index answers one question: where did the last few tokens occur before, and what came next? It
has to grow by a few tokens in every step, within a fixed amount of memory, and also on a GPU.

Layout
------
An index is a ring of records and a hash table of buckets. The n-th token that enters the index has
*position* n, and its record is at n modulo the ring's capacity. The tokens just before a position
are its *context*.

A *record* is one 64-bit word. It holds the token, and a *fingerprint* (a few bits of a hash) of its
context at each of the LENGTHS, which are 1, 2, 3, 4, 6, 8 and 16 tokens. Comparing two records
therefore tells how far their contexts agree, without reading any neighbouring record. So the tokens
of an answer need not be adjacent in the ring, and many answers can grow at once.

A *bucket* holds the last BUCKET_SIZE positions whose context hashed to it, the latest first. Each
position is entered in four buckets, for its contexts of 1, 2, 4 and 8 tokens. A 0 in a bucket
stands for no position.

A lookup reads the four buckets of the current context. A position in one of them is a *match* if
its fingerprints agree with the context's for at least that bucket's length. So a bucket is only a
hint, and a stale or colliding position is harmless. The *level* of a match is the number of LENGTHS
at which it agrees. Each match votes for its own token, and `mixer` weighs the votes.

Example
-------
    position    0    1    2    3     4   5    6   7    8    9    10
    token       the  cat  sat  down  we  sat  up  the  cat  sat  ?

The bucket for "sat" holds positions 6 and 3. The bucket for "cat sat" holds position 3, and those
for the last 4 and 8 tokens are empty. Position 6 agrees for one token, so it votes for "up" at
level 1. Position 3 agrees for three tokens, so it votes for "down" at level 3, in both of its
buckets. The mixer drafts "down", and the next lookup is for the context "... cat sat down".

A history's index
-----------------
Each request has an index of its own history. That index has a second hash table, for contexts of
LONG_MATCH tokens. A long enumeration repeats every short context many times, and the last few
occurrences of such a context are seldom the right ones. So if the second table has any match, its
matches vote instead of all the history's others. A long match is checked only as far as the
fingerprints reach. Its earlier tokens only choose its bucket.

The index of answers
--------------------
All of a scope's shared answers are in one index, although a request may read only the text of some
owners (see `Owner`). Two things keep the owners apart:

- Every hash starts from a secret *owner key*, so text cannot be aimed at another owner's buckets.
- Each record has a *label*, which holds the top bits of the owner key and the second in which the
  record's request began. The second lets old text expire.

So 57 bits must agree before a position votes: 20 of the first fingerprint, and 37 of the label. A
history's index has no labels, and its key is 0.
"""

from __future__ import annotations

import functools
import hashlib
import math
import os
import random

from starsd_vllm.protocol.scopes import CONTEXT_LEN, Owner
from starsd_vllm.protocol.tokens import NO_TOKEN

# The number of positions in a bucket. Each takes 32 bits.
BUCKET_SIZE = 8
# The context lengths that have a fingerprint. A match at level n agrees for LENGTHS[n - 1] tokens.
LENGTHS = (1, 2, 3, 4, 6, 8, CONTEXT_LEN)
# The levels whose contexts have buckets: those of 1, 2, 4 and 8 tokens.
INDEXED_LEVELS = (1, 2, 4, 6)
# An index has one bucket for this many records. With 8-byte records and labels, a token of a
# scope's answers then takes 24 bytes.
TOKENS_PER_BUCKET = 4
# With this length, the longest answers of `benchmarks.rollouts` take about as many steps as under
# vLLM's `suffix`. The index of answers has no table for long matches, because answers travel with
# only CONTEXT_LEN tokens of context.
LONG_MATCH = 32
TOKENS_PER_LONG_BUCKET = TOKENS_PER_BUCKET * len(INDEXED_LEVELS)

# A record holds, from the top bits down: the fingerprint for level 1 (20 bits), those for levels 2
# to 7 (4 bits each), and the token (20 bits).
TOKEN_BITS = NO_TOKEN.bit_length()
FINGERPRINT_BITS = 4
FIRST_FINGERPRINT_SHIFT = TOKEN_BITS + FINGERPRINT_BITS * (len(LENGTHS) - 1)
# A label holds the top 37 bits of the owner key, and then a second as `Labels.second` counts it.
SECOND_BITS = 27
LAST_SECOND = (1 << SECOND_BITS) - 1

# A context is hashed in two stages, in 64-bit arithmetic. With n = 0 for its last token:
#     total = key + sum((token[n] + 1) * MULTIPLIERS[n])
#     hash = (total ^ total >> 32) * HASH_FINALIZER
# So one cumulative sum gives the totals for all lengths.
MULTIPLIERS = tuple(random.Random(n).getrandbits(63) | 1 for n in range(LONG_MATCH))
HASH_FINALIZER = 0x2545F4914F6CDD1D
# Bits 13 to 43 of a hash choose the bucket. The fingerprint comes from the bits above them.
BUCKET_SHIFT = 13
BUCKET_BITS = 31

# A request reads the text of up to three owners: its engine's scope, its own scope within that,
# and its cache salt's part of that.
MAX_READ_KEYS = 3
# Positions are 32 bits wide. Once an index of answers has counted this many, it subtracts whole
# laps of its ring from all of them.
MAX_POSITIONS = 1 << 30
# The bounds on the capacity of a history's index.
MIN_HISTORY_TOKENS = 1 << 10
MAX_HISTORY_TOKENS = 1 << 20
# A history moves to a larger index once it has filled this fraction of its present one.
MAX_FILL = 0.75
# An *entry* is all that one token adds to the index of answers, with the hashing already done. Its
# words are the record, the label, and two words with a bucket's number in each 32-bit half.
ENTRY_WORDS = 4
ENTRY_RECORD, ENTRY_LABEL, ENTRY_BUCKETS = range(3)
# A draft's *origin* says where its first token came from. These numbers index
# `client.session.ORIGINS`. There, and in the metrics, the three are called engine, memory and
# model.
FROM_HISTORY, FROM_ANSWERS, FROM_GUESS = range(3)
# Expired text stops voting at once, and is erased within this time.
SWEEP_S = 4.0
# A sweep erases nothing until its horizon has moved this far.
_MIN_SWEEP_STEP_S = SWEEP_S / 64


def power_of_two(at_least: int) -> int:
    """The smallest power of two that is at least this positive number."""
    return 1 << (at_least - 1).bit_length()


def num_buckets(capacity: int) -> int:
    """The number of buckets for short contexts, in an index of `capacity` tokens."""
    return -(-capacity // TOKENS_PER_BUCKET)


def num_words(capacity: int) -> int:
    """The 64-bit words that an index's records and its buckets for short contexts take."""
    return capacity + num_buckets(capacity) * BUCKET_SIZE // 2


def num_answers_words(capacity: int) -> int:
    """The size of an index of answers: its records, then its buckets, then its labels."""
    return num_words(capacity) + capacity


def num_history_words(capacity: int) -> int:
    """The size of a history's index: its records, then its short and its long contexts' buckets."""
    return num_words(capacity) + capacity // TOKENS_PER_LONG_BUCKET * BUCKET_SIZE // 2


def history_capacity(length: int, least: int, most: int) -> int:
    """The power of two that lets a history of this length grow by half, within the two bounds.

    A history that is longer than `most` overwrites its own start.
    """
    return min(max(1 << (length * 3 // 2).bit_length(), least), most)


class Labels:
    """Turns owners and times into the owner keys and seconds that an index of answers stores.

    Instances with the same `now` and `key` give the same numbers. That is how a courier computes
    entries for the index on its worker's GPU.
    """

    def __init__(self, now: float, key: bytes | None = None) -> None:
        """`key` is the secret from which all owner keys are derived. By default it is random."""
        self.now = now
        self.key = key or os.urandom(16)
        # `now` is in the middle of the range of seconds, which allows two years either way.
        self._origin = math.floor(now) - LAST_SECOND // 2
        self.owner_key = functools.lru_cache(1024)(self._derive_key)

    def keys_read_by(self, owner: Owner) -> tuple[int, int, int]:
        """The keys of the text that this owner's requests read, the widest first. 0 is no key."""
        adapter, narrowed, salt = owner
        return (
            self.owner_key(Owner(adapter)),
            self.owner_key(Owner(adapter, narrowed)) if narrowed else 0,
            self.owner_key(owner) if salt else 0,
        )

    def second(self, time: float) -> int:
        """The second in the labels of text whose request began at `time`. It is never 0."""
        return int(min(max(time - self._origin, 1), LAST_SECOND))

    def first_allowed(self, horizon: float) -> int:
        """The lowest second that may vote. Text with a lower one may be from before `horizon`."""
        return math.ceil(min(max(horizon - self._origin, 1), LAST_SECOND + 1))

    def _derive_key(self, owner: Owner) -> int:
        """An owner's key. It is odd, so that it is never the 0 that stands for no key."""
        digest = hashlib.blake2b(repr(tuple(owner)).encode(), digest_size=8, key=self.key).digest()
        return int.from_bytes(digest, signed=True) | 1


class Sweep:
    """Spreads the erasing of expired answers over time, so that no one call has much to erase.

    An answer expires when its request began before the *horizon*, a time that moves forward.
    Lookups skip expired text at once, by comparing each label with `first_second`. To erase the
    text too, the sweep goes once round the ring for every SWEEP_S that the horizon moves.
    """

    def __init__(self, labels: Labels) -> None:
        self.first_second = 1  # Text with an earlier second does not vote. This never decreases.
        self._labels = labels
        self._horizon = -math.inf
        self._next_record = 0

    def advance(self, horizon: float, capacity: int) -> list[slice]:
        """Move the horizon. Return the parts of the ring in which to erase expired text now."""
        self.first_second = max(self._labels.first_allowed(horizon), self.first_second)
        if not horizon > self._horizon + _MIN_SWEEP_STEP_S:
            return []
        fraction = min((horizon - self._horizon) / SWEEP_S, 1.0)
        self._horizon = horizon
        start = self._next_record
        stop = start + math.ceil(fraction * capacity)
        self._next_record = stop % capacity
        if stop > capacity:
            return [slice(start, stop), slice(0, stop - capacity)]
        return [slice(start, stop)]
