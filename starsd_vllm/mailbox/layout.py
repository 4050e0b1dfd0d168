"""The mailbox's layout, word by word, and why it needs no lock.

Memory order
------------
The host, the device and the courier all use the mailbox at once, and none of them may wait for a
lock. Nor can we rely on the order in which one party's stores to different words reach another,
since some of them cross the PCIe bus. So a reader may see any mix of old and new words. We rely
only on this: an aligned 64-bit word is read whole, and the stores to one word arrive in order.

So there is no "ready" flag that vouches for other words. Instead each word shows by itself whether
it is current. Bits 40 to 62 hold a *stamp*, and the 40 bits below hold its fields. A stamp names
either a step or a *generation*, which is a count that goes up whenever a slot changes hands. A
reader knows which stamp it expects, and treats a word with any other as not written yet.

For example, step 21 reuses the row that step 13 used. If the courier reads that row and finds even
one word that still has step 13's stamp, it drops what it has read, and tries again later.

Where a stamp alone cannot tell old from new, the word says more. A word in a ring of tokens has the
ring's lap, and a word of a guess has the position in the history that it is for.

tests/mailbox/test_interleaving.py runs the real kernels and courier while it delivers their stores
in a random order.

What the stamps do not cover
----------------------------
- The device may read a table of guesses while the courier replaces it, and so get tokens from both
  versions. All are for the right request and position, and the target verifies every draft.
- The *feed* is the ring that takes shared answers to the GPU. Its entries have no stamps. A stale
  or torn entry can spoil only drafts: the kernel keeps its bucket numbers in range, and the entry
  votes only if both its record and its label fit a request's owner key (see `drafting/index.py`).
- The counters, and the control words that have no stamp, each mean something alone. A stale one is
  merely an earlier value.

The arrays
----------
Fields are listed from the top bits down, with their widths in bits. The arrays with a step's stamp
have NUM_STEPS rows, which the steps use in turn. `Layout.shapes` gives all shapes.

array           writer   stamp       fields
descriptors     host     generation  word 0: a length in bytes
                                     the rest: a `Description` in MessagePack, 5 bytes a word
headers         host     step        beside a head (1), may wait (1), k (8), requests (16)
records         device   step        word 0: slot (16), generation (23), has sampled (1)
                                     word 1: the history's length
                                     k words for the first draft, and k for the final draft, each:
                                     origin (2), complete (1), filled (1), id (22)
wait_decisions  device   step        the longest that the step waits, in microseconds, or 0
tokens          device   generation  lap of the ring (18), id (22)
acks            courier  generation  how many of the slot's tokens the courier has read
guesses         courier  generation  position in the history (10), confidence (8), id (22)
feed            courier  none        entries for the index of answers: see `courier.Feed`
counters        device   none        for each slot, the running totals of COUNTER_NAMES. The host
                                     writes one more row.
control         see the constants below

Laps and positions are stored modulo their widths. Besides its writer, the host may clear the first
word of a table of guesses, which makes the whole table invalid.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import os
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.drafting.index import ENTRY_WORDS, power_of_two
from starsd_vllm.protocol.messages import MAX_DRAFT_LEN

Words = NDArray[np.int64]

STAMP_SHIFT = 40
STAMP_MASK = (1 << 23) - 1
FIELDS_MASK = (1 << STAMP_SHIFT) - 1
ID_BITS = 22
ID_MASK = (1 << ID_BITS) - 1

# A step's header.
BESIDE_HEAD_SHIFT = 25
MAY_WAIT_SHIFT = 24
K_SHIFT = 16
MAX_SLOTS = (1 << 16) - 1  # also the mask for a number of requests

# A request's record in a step. Its drafts begin at the word FIRST_DRAFT.
RECORD_SLOT, RECORD_LENGTH, FIRST_DRAFT = range(3)
SLOT_SHIFT = 24
GENERATION_SHIFT = 1
# A word of a draft. Every word of one draft has the same origin and the same COMPLETE bit.
FILLED = 1 << ID_BITS  # The draft has a token at this position.
COMPLETE = 2 << ID_BITS  # No wait could improve the draft.
ORIGIN_SHIFT = ID_BITS + 2  # The origin is an index into `ORIGINS`.
ORIGIN_MASK = 3

# A word of a ring of tokens, and a word of a guess.
LAP_MASK = (1 << 18) - 1
POSITION_SHIFT = 30
POSITION_MASK = (1 << 10) - 1

# The control words, each with its writer.
LAUNCHED = 0  # host: the number of the newest step
# courier: the `WaitRule` for the step whose stamp it has. Its fields are the number of drafts that
# must be missing (16), and the longest wait in microseconds (24).
WAIT_RULE = 1
LIMIT_BITS = 24
MAX_LIMIT_US = (1 << LIMIT_BITS) - 1
# courier: the stamp, unshifted, of the step whose wait is over. If the courier dies, the worker
# writes this word and WAIT_RULE instead.
RELEASED = 2
LOCAL_REQUESTS = 3  # host: how many local requests, which stay in the engine, there have been
LOCAL_RUNNING = 4  # host: how many local requests are running
LEASE_RENEWED_AT = 5  # courier: `Lease.renewed_at`, as a float64
LEASE_MAX_AGE = 6  # courier: `Lease.max_age_s`, as a float64
HAS_MODEL = 7  # courier: whether any replica has a draft model, so that guesses may come
# These two count the feed's entries since the start of the epoch whose stamp they have.
FED = 8  # courier: how many it has written
TAKEN = 9  # device: how many it has entered in its index
# courier: from here on, a word for each slot with the `Rules` for its guesses. Its fields are
# `min_confidence` times CONFIDENCE_SCALE, and `max_len` - 1 (8).
RULES = 16
MAX_LEN_BITS = 8
CONFIDENCE_SCALE = 1 << 16

# The columns of `counters`, each named after a field of `Counters`. The kernels and the host find
# a column by its name, so the order is free. The host counts `predictions` and
# `refused_predictions`, and the device the rest. It counts `compared_*` and `alone_*` only beside a
# head.
COUNTER_NAMES = (
    "drafts",
    "accepted_tokens",
    "compared_drafts",
    "compared_accepted_tokens",
    "alone_accepted_tokens",
    "predicted_tokens",
    "mispredicted_tokens",
    "predictions",
    "refused_predictions",
    "aided_drafts",
    "unaided_drafts",
    "unaided_accepted_tokens",
)
COUNTER_WORDS = power_of_two(len(COUNTER_NAMES))

# The number of steps that the mailbox holds. The host is a step or two ahead of the device. A
# courier that falls more than NUM_STEPS behind skips steps, but loses no running request's tokens,
# since those have rings of their own.
NUM_STEPS = 8
# This leaves about 500 bytes for a request's stop strings. With more, its answer is not stored.
DESCRIPTOR_WORDS = 128
# A service sends at most 15 guesses for a session: its trunk and 14 branches.
NUM_GUESS_ROWS = 16
# The size of all slots' rings together. A prompt that is longer than its ring passes through in
# several steps.
TOKEN_RINGS_BYTES = 32 << 20
# The feed holds as many entries as four steps can take.
FEED_LEN = 1 << 17

# Each array starts on a cache line, so that the writers of different arrays never share a line.
_ALIGNMENT_WORDS = 16
_WORD_BYTES = 8
_MFD_CLOEXEC = 1


def stamp(number: int) -> int:
    """The stamp of a step's number, or of any other count. It is never 0, as new memory is."""
    return number % STAMP_MASK + 1


@dataclass(frozen=True)
class Layout:
    """The sizes of a mailbox. The worker sends them to its courier, which maps the same memory."""

    num_slots: int
    k: int
    ring_len: int  # of each slot's ring of tokens, a power of two
    feed_len: int = 1

    @classmethod
    def of(cls, num_slots: int, k: int, max_model_len: int, is_fed: bool) -> Layout:
        """The layout for an engine. `is_fed` says whether a courier sends it a scope's answers."""
        share = TOKEN_RINGS_BYTES // _WORD_BYTES // power_of_two(num_slots)
        ring_len = min(share, power_of_two(max_model_len))
        return cls(num_slots, k, ring_len, feed_len=FEED_LEN if is_fed else 1)

    @property
    def guess_len(self) -> int:
        """The length of a guess: an accepted draft, the target's own token, and the next draft."""
        return power_of_two(2 * min(self.k, MAX_DRAFT_LEN) + 1)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            "control": (RULES + self.num_slots,),
            "descriptors": (self.num_slots, DESCRIPTOR_WORDS),
            "headers": (NUM_STEPS,),
            # A step's records are in the order of its batch, and not by slot.
            "records": (NUM_STEPS, self.num_slots, FIRST_DRAFT + 2 * self.k),
            # The second word is padding. Triton specializes a kernel on whether a pointer is a
            # multiple of 16 bytes, so each step's must be.
            "wait_decisions": (NUM_STEPS, 2),
            "tokens": (self.num_slots, self.ring_len),
            "acks": (self.num_slots,),
            "counters": (self.num_slots + 1, COUNTER_WORDS),
            "feed": (self.feed_len, ENTRY_WORDS),
            "guesses": (self.num_slots, NUM_GUESS_ROWS, self.guess_len),
        }


class SharedMemory:
    """A mailbox's memory, mapped into this process.

    It is an anonymous file, so it needs no /dev/shm and is gone with the last process that uses it.
    """

    def __init__(self, layout: Layout, fd: int | None = None) -> None:
        """Create the memory, or map the memory that a parent process has passed on as `fd`."""
        starts = {}
        num_words = 0
        for name, shape in layout.shapes.items():
            starts[name] = num_words
            num_words += math.ceil(math.prod(shape) / _ALIGNMENT_WORDS) * _ALIGNMENT_WORDS
        num_bytes = num_words * _WORD_BYTES
        self.layout = layout
        self.fd = _create_file(num_bytes) if fd is None else fd
        self.words: Words = np.frombuffer(mmap.mmap(self.fd, num_bytes), np.int64)
        self.arrays: dict[str, Words] = {
            name: self.words[starts[name] :][: math.prod(shape)].reshape(shape)
            for name, shape in layout.shapes.items()
        }

    def close(self) -> None:
        os.close(self.fd)


def _create_file(num_bytes: int) -> int:
    # Many builds of Python, such as conda's, lack os.memfd_create.
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"starsd-mailbox", _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    os.ftruncate(fd, num_bytes)
    return fd
