"""What the mailbox holds, word by word.

The host, the device and the courier all use it at once, and none of them may wait for a lock. Nor
can we rely on the order in which one party's stores reach another, since some of them cross the
PCIe bus. So a reader may see any mix of old and new words. We rely on one thing only: an aligned
64-bit word is read whole, either old or new.

Each word therefore proves by itself that it is current. Its top bits hold a *stamp*, which names
either its step or its *generation*. A generation counts the requests that one slot has had. A
reader knows which stamp it expects, and takes a word with any other as not written yet. For
example, the courier reads a step only once every word of its records has that step's stamp. A word
in a ring also says which lap it is from, and a word of a guess says which position it is for.

A table of guesses may be read while the courier is replacing it, and can then have tokens of both
versions. That is harmless, because the target verifies every draft.

Fields are listed from the top bits down, with their widths in bits:

array        writer   stamp       fields
descriptors  host     generation  a length, and then a `Description` in MessagePack, 5 bytes a word
headers      host     step        beside a head (1), may wait (1), k (8), requests (16)
records      device   step        word 0: slot (16), generation (23), sampled (1)
                                  word 1: the history's length
                                  k words for each of two picks: origin (2), complete (1),
                                  filled (1), id (22)
verdicts     device   step        how long it waits, in microseconds, or 0
tokens       device   generation  laps of the ring (18), id (22)
acks         courier  generation  how many tokens it has read
guesses      courier  generation  position in the history (10), confidence (8), id (22)
feed         courier  none        the entries of answers' tokens: see feed.py
tallies      device   none        for each slot, the totals of TALLIES. The host has one more row.
control      see the words below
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

STAMP_SHIFT = 40
FIELDS_MASK = (1 << STAMP_SHIFT) - 1
STAMP_MASK = (1 << 23) - 1
ID_BITS = 22
ID_MASK = (1 << ID_BITS) - 1
LAP_MASK = (1 << 18) - 1
POSITION_SHIFT = 30
POSITION_MASK = (1 << 10) - 1
FILLED = 1 << ID_BITS
COMPLETE = 2 << ID_BITS
ORIGIN_SHIFT = ID_BITS + 2  # an origin is its place in `ORIGINS`
SLOT_SHIFT = 24
MAX_SLOTS = (1 << 16) - 1
LIMIT_BITS = 24
MAX_LIMIT_US = (1 << LIMIT_BITS) - 1
CONFIDENCE_SCALE = 1 << 16

# The control words. WAIT_RULE has a step's stamp beside its fields, and FED and TAKEN an epoch's.
LAUNCHED = 0  # host: the number of the newest step
WAIT_RULE = 1  # courier: the drafts that must be missing (16), and the longest wait (24)
RELEASED = 2  # courier: the stamp of the step whose wait is over
KEPT = 3  # host: how many requests have stayed in the engine
KEPT_RUNNING = 4  # host: how many of those are running
RENEWED_AT = 5  # courier: this and the next are as in `Lease`, in float64
MAX_AGE = 6
HAS_MODEL = 7  # courier: whether guesses may come
FED = 8  # courier: how many entries have gone into the feed
TAKEN = 9  # device: how many have come out of it
# Courier, one for each slot: `min_confidence` in CONFIDENCE_SCALE, `max_len` - 1 (8).
RULES = 16

# What the worker counts, by the names of `Counters`. It compares only beside a head.
TALLIES = (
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
TALLY_WORDS = power_of_two(len(TALLIES))

# The host is a step or two ahead of the device. A courier further behind skips steps.
NUM_STEPS = 8
# A descriptor has about 500 bytes for a request's stop strings. With more, its answer is not kept.
DESCRIPTOR_WORDS = 128
# A service sends at most 15 rows: its draft and 14 branches.
NUM_GUESS_ROWS = 16
# All slots share this. A prompt that is longer than its slot's part passes in several steps.
TOKEN_RINGS_BYTES = 32 << 20
# The feed holds as many entries as four steps can take.
FEED_LEN = 1 << 17
Words = NDArray[np.int64]

# Each array starts a cache line, so that no line has two writers.
_ALIGNMENT_WORDS = 16
_MFD_CLOEXEC = 1


def stamp(number: int) -> int:
    """Never 0, which is what new memory holds."""
    return number % STAMP_MASK + 1


@dataclass(frozen=True)
class Layout:
    num_slots: int
    k: int
    ring_len: int  # a power of two
    feed_len: int = 1

    @classmethod
    def of(cls, num_slots: int, k: int, max_model_len: int, is_fed: bool) -> Layout:
        share = TOKEN_RINGS_BYTES // 8 // power_of_two(num_slots)
        return cls(num_slots, k, min(share, power_of_two(max_model_len)), FEED_LEN if is_fed else 1)

    @property
    def guess_len(self) -> int:
        """A row looks ahead: an accepted draft, the target's own token, and the next draft."""
        return power_of_two(2 * min(self.k, MAX_DRAFT_LEN) + 1)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            "control": (RULES + self.num_slots,),
            "descriptors": (self.num_slots, DESCRIPTOR_WORDS),
            "headers": (NUM_STEPS,),
            "records": (NUM_STEPS, self.num_slots, 2 + 2 * self.k),
            # The second word is padding, so that each verdict begins at a multiple of 16 bytes.
            "verdicts": (NUM_STEPS, 2),
            "tokens": (self.num_slots, self.ring_len),
            "acks": (self.num_slots,),
            "tallies": (self.num_slots + 1, TALLY_WORDS),
            "feed": (self.feed_len, ENTRY_WORDS),
            "guesses": (self.num_slots, NUM_GUESS_ROWS, self.guess_len),
        }


class SharedMemory:
    """It has no name, so it needs no /dev/shm, and is gone with the last process that uses it."""

    def __init__(self, layout: Layout, fd: int | None = None) -> None:
        """New memory, or that which a parent passed on as `fd`."""
        starts = {}
        size = 0
        for name, shape in layout.shapes.items():
            starts[name] = size
            size += math.ceil(math.prod(shape) / _ALIGNMENT_WORDS) * _ALIGNMENT_WORDS
        self.layout = layout
        self.fd = _create(8 * size) if fd is None else fd
        self.words: Words = np.frombuffer(mmap.mmap(self.fd, 8 * size), np.int64)
        self.arrays: dict[str, Words] = {
            name: self.words[starts[name] :][: math.prod(shape)].reshape(shape)
            for name, shape in layout.shapes.items()
        }

    def close(self) -> None:
        os.close(self.fd)


def _create(size: int) -> int:
    # Many builds of Python, such as conda's, lack os.memfd_create.
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"starsd-mailbox", _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    os.ftruncate(fd, size)
    return fd
