"""The courier's loops over the mailbox's words, which `layout` describes. numba compiles them.

Reads and writes the mailbox's words, for the worker's host thread and for the courier.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
import numba
import numpy as np
from numpy.typing import NDArray

from starsd_vllm.client.choice import Rules
from starsd_vllm.client.pacing import WaitRule
from starsd_vllm.client.retention import Lease
from starsd_vllm.client.session import Admission
from starsd_vllm.compiling import Compiler
from starsd_vllm.mailbox import layout as lay
from starsd_vllm.mailbox.layout import (
    COMPLETE,
    FIELDS_MASK,
    FILLED,
    ID_BITS,
    ID_MASK,
    LAP_MASK,
    ORIGIN_SHIFT,
    POSITION_MASK,
    POSITION_SHIFT,
    STAMP_SHIFT,
    Words,
    stamp,
)
from starsd_vllm.protocol.columns import ReadTable
from starsd_vllm.protocol.guesses import MARK_ID
from starsd_vllm.protocol.tokens import TOKEN_BYTES

Ints = NDArray[np.int64]
Rows = NDArray[np.int64]
Columns = NDArray[np.int64]
Tables = NDArray[np.int64]
Tokens = NDArray[np.uint32]
Ids = NDArray[np.uint32]
Chances = NDArray[np.uint8]

_TYPES = {
    "Ints": numba.int64[:],
    "Rows": numba.int64[:, ::1],
    "Columns": numba.int64[:, :],  # a slice of each row
    "Tables": numba.int64[:, :, ::1],
    "Ids": numba.uint32[::1],
    "Tokens": numba.types.Array(numba.uint32, 1, "C", readonly=True),
    "Chances": numba.types.Array(numba.uint8, 1, "C", readonly=True),
}
_entry = Compiler(_TYPES, ["mailbox/host.py", "mailbox/layout.py", "protocol/guesses.py"]).entry


@_entry
def read_picks(
    words: Columns,  # [requests, k]
    ids: Ids,  # out: the drafts, one after another
    ends: Ints,  # out: where each draft ends in `ids`
    complete: Ints,  # out
    origins: Ints,  # out
) -> None:
    end = 0
    for row in range(len(words)):
        for word in words[row]:
            if word & FILLED:
                ids[end] = word & ID_MASK
                end += 1
        ends[row] = end
        complete[row] = words[row, 0] & COMPLETE
        origins[row] = words[row, 0] >> ORIGIN_SHIFT & 3


@_entry
def take_tokens(
    rings: Rows,
    acks: Ints,
    slots: Ints,
    generations: Ints,
    starts: Ints,
    counts: Ints,  # the most for each slot. Out: where its tokens end in `ids`.
    ids: Ids,  # out
) -> None:
    end = 0
    ring_len = rings.shape[1]
    for row in range(len(slots)):
        at = starts[row]
        ring = rings[slots[row]]
        while at < starts[row] + counts[row]:
            word = ring[at % ring_len]
            lap = at // ring_len & LAP_MASK
            if word >> ID_BITS != generations[row] << STAMP_SHIFT - ID_BITS | lap:
                break
            ids[end] = word & ID_MASK
            end += 1
            at += 1
        acks[slots[row]] = generations[row] << STAMP_SHIFT | at
        counts[row] = end


@_entry
def write_guesses(
    guesses: Tables,
    slots: Ints,
    generations: Ints,
    starts: Ints,
    sizes: Ints,
    ids: Tokens,
    chances: Chances,
) -> None:
    """Each guess goes in a row of its slot, as far as it fits."""
    at = 0
    _, num_rows, width = guesses.shape
    for n in range(len(slots)):
        table = guesses[slots[n]]
        end = at + sizes[n]
        for row in range(num_rows):
            while at < end and ids[at] != MARK_ID:
                at += 1
            at += at < end
            for column in range(width):
                word = 0
                if at < end and ids[at] <= ID_MASK:
                    position = starts[n] + column & POSITION_MASK
                    word = generations[n] << STAMP_SHIFT | position << POSITION_SHIFT
                    word = word | np.int64(chances[at]) << ID_BITS | np.int64(ids[at])
                    at += 1
                table[row, column] = word
        at = end


# Bounds the courier's time and memory in a step that brings many prompts.
MAX_READ_TOKENS = 1 << 18
_MIN_READ_TOKENS = 64
_FIELD_BYTES = STAMP_SHIFT // 8


class Description(NamedTuple):
    """What the courier is told of a request."""

    admission: Admission  # without its prediction
    num_tokens: int  # that it came with
    has_prediction: bool


_DESCRIPTIONS = msgspec.msgpack.Decoder(Description)


class Picks(NamedTuple):
    drafts: list[bytes]
    complete: list[bool]
    origins: list[int]  # in `ORIGINS`


class PostedStep(NamedTuple):
    """The arrays have an item for each of the batch's requests."""

    number: int
    k: int
    limit_s: float  # the device waits for at most this long
    beside_head: bool  # a head runs now, and then the device picks again
    slots: Words
    generations: Words
    lengths: Words
    sampled: NDArray[np.bool_]  # else its prompt is still being read
    picks: Picks


class Mailbox:
    """The host's view of the shared memory. `exchange_kernels` is the device's."""

    def __init__(self, arrays: Mapping[str, Words]) -> None:
        self._control = arrays["control"]
        self._descriptors = arrays["descriptors"]
        self._headers = arrays["headers"]
        self._records = arrays["records"]
        self._verdicts = arrays["verdicts"][:, 0]
        self._guesses = arrays["guesses"]
        self._tokens = arrays["tokens"]
        self._acks = arrays["acks"]
        self._tallies = arrays["tallies"]
        self._floats = self._control.view(np.float64)
        self._k: int = (self._records.shape[2] - 2) // 2

    # The worker.

    def describe(self, slot: int, generation: int, request: Admission, num_tokens: int) -> None:
        told = Description(request._replace(prediction=None), num_tokens, bool(request.prediction))
        data = _encoded(told) or _encoded(told._replace(admission=told.admission.unwritten()))
        fields = np.zeros((lay.DESCRIPTOR_WORDS, 8), np.uint8)
        fields[1:, :_FIELD_BYTES].flat[: len(data)] = np.frombuffer(data, np.uint8)
        words = fields.view("<i8")[:, 0]
        words[0] = len(data)
        self._descriptors[slot] = generation << STAMP_SHIFT | words

    def vacate(self, slot: int) -> None:
        self._descriptors[slot] = 0

    def announce(
        self, number: int, num_reqs: int, k: int, beside_head: bool, has_model: int
    ) -> bool:
        """Return whether the step may wait. The device decides, by the terms that it then finds."""
        limit_us = self._control.item(lay.WAIT_RULE) & lay.MAX_LIMIT_US if k and has_model else 0
        may_wait = limit_us > 0
        stamped = stamp(number) << STAMP_SHIFT
        header = stamped | beside_head << 25 | may_wait << 24 | k << 16 | num_reqs
        self._headers[number % lay.NUM_STEPS] = header
        self._control[lay.LAUNCHED] = number
        return may_wait

    def note_kept(self, num_new: int, num_running: int) -> None:
        self._control[lay.KEPT] += num_new
        self._control[lay.KEPT_RUNNING] = num_running

    def note_prediction(self, is_refused: bool) -> None:
        self._tallies[-1, lay.TALLIES.index("predictions")] += 1
        self._tallies[-1, lay.TALLIES.index("refused_predictions")] += is_refused

    def tallies(self) -> dict[str, int]:
        """The totals of `TALLIES`, over all slots. The courier reads them too."""
        totals = dict(zip(lay.TALLIES, self._tallies.sum(0).tolist(), strict=False))
        return totals | {"alone_drafts": totals["compared_drafts"]}

    def end_waits(self) -> None:
        """Release the device from any wait, when no courier is left to do that."""
        self._control[lay.WAIT_RULE] = 0
        self.release(self.launched)

    def lease(self) -> Lease:
        return Lease(self._floats.item(lay.RENEWED_AT), self._floats.item(lay.MAX_AGE))

    @property
    def has_model(self) -> int:
        return self._control.item(lay.HAS_MODEL)

    @property
    def fed(self) -> int:
        return self._control.item(lay.FED)

    def forget_guesses(self) -> None:
        self._guesses[:, 0, 0] = 0  # which has the table's stamp

    # The courier.

    @property
    def launched(self) -> int:
        return self._control.item(lay.LAUNCHED)

    @property
    def num_kept(self) -> int:
        return self._control.item(lay.KEPT)

    @property
    def runs_kept(self) -> bool:
        return self._control.item(lay.KEPT_RUNNING) > 0

    def generations(self) -> Words:
        """The generation of each slot's request, or 0 where none is described."""
        return self._descriptors[:, 0] >> STAMP_SHIFT

    def description(self, slot: int, generation: int) -> Description | None:
        """None if the slot has gone to another request."""
        words = self._descriptors[slot].astype("<i8")
        if (words >> STAMP_SHIFT != generation).any():
            return None
        data = words[1:, None].view(np.uint8)[:, :_FIELD_BYTES].tobytes()
        return _DESCRIPTIONS.decode(data[: words.item(0) & FIELDS_MASK])

    def read_step(self, number: int) -> PostedStep | None:
        """The step of that number, or None until the device has written all of it."""
        index = number % lay.NUM_STEPS
        expected = stamp(number)
        header = self._headers.item(index)
        verdict = self._verdicts.item(index)
        if not header >> 24 & 1:
            verdict = expected << STAMP_SHIFT
        first = self._records.item(index, 0, 0)
        if not header >> STAMP_SHIFT == verdict >> STAMP_SHIFT == first >> STAMP_SHIFT == expected:
            return None
        words = self._records[index, : header & lay.MAX_SLOTS, : 2 + self._k].copy()
        if (words >> STAMP_SHIFT != expected).any():
            return None
        words &= FIELDS_MASK
        return PostedStep(
            number,
            k=header >> 16 & 0xFF,
            limit_s=(verdict & FIELDS_MASK) / 1e6,
            beside_head=bool(header >> 25 & 1),
            slots=words[:, 0] >> lay.SLOT_SHIFT,
            generations=words[:, 0] >> 1 & lay.STAMP_MASK,
            lengths=words[:, 1],
            sampled=words[:, 0] & 1 > 0,
            picks=_picks(words[:, 2:]),
        )

    def read_second_picks(self, number: int, rows: Sequence[int]) -> Picks | None:
        """The device picks again for the incomplete rows after a wait, and all after a head."""
        words = self._records[number % lay.NUM_STEPS, list(rows), 2 + self._k :]
        return None if (words >> STAMP_SHIFT != stamp(number)).any() else _picks(words)

    def take_tokens(
        self, slots: Words, generations: Words, starts: Words, stops: Words
    ) -> list[bytes]:
        """Each history's tokens from its start on, as far as they have arrived."""
        counts = np.minimum(np.maximum(stops - starts, 0), self._tokens.shape[1])
        if (total := int(counts.sum())) > MAX_READ_TOKENS:
            share = MAX_READ_TOKENS // max(int((counts > _MIN_READ_TOKENS).sum()), 1)
            np.minimum(counts, max(_MIN_READ_TOKENS, share), out=counts)
            total = int(counts.sum())
        ids = np.empty(total, np.uint32)
        take_tokens(self._tokens, self._acks, slots, generations, starts, counts, ids)
        return _split(ids, counts)

    def forget_tokens(self) -> None:
        """Have the device post each history from its start."""
        self._acks[:] = 0

    def write_guesses(
        self, slots: Words, generations: Words, tables: Sequence[ReadTable], rules: Rules
    ) -> None:
        _, starts, tokens, confidences = zip(*tables, strict=True)
        scaled = int(rules.min_confidence * lay.CONFIDENCE_SCALE)
        self._control[lay.RULES + slots] = scaled << 8 | max(rules.max_len - 1, 0)
        firsts, sizes = np.array([starts, [*map(len, confidences)]])
        ids = b"".join(tokens)
        chances = np.frombuffer(b"".join(confidences), np.uint8)
        write_guesses(
            self._guesses, slots, generations, firsts, sizes, np.frombuffer(ids, "u4"), chances
        )

    def post_lease(self, lease: Lease) -> None:
        """The worker acts on it by its own clock, so a lease runs out even if its courier hangs."""
        self._floats[lay.RENEWED_AT] = lease.renewed_at
        self._floats[lay.MAX_AGE] = lease.max_age_s

    def post_wait_rule(self, number: int, wait_rule: WaitRule, has_model: bool = True) -> None:
        """They hold for that step only, so a courier that has stopped costs at most one wait."""
        limit_us = min(int(wait_rule.limit_s * 1e6), lay.MAX_LIMIT_US)
        fields = wait_rule.min_missing << lay.LIMIT_BITS | limit_us
        self._control[lay.WAIT_RULE] = stamp(number) << STAMP_SHIFT | fields
        self._control[lay.HAS_MODEL] = has_model

    def release(self, number: int) -> None:
        self._control[lay.RELEASED] = stamp(number)


def _encoded(description: Description) -> bytes:
    """Its MessagePack, or empty if that does not fit a descriptor."""
    try:
        data = msgspec.msgpack.encode(description)
    except UnicodeError:  # a stop string may have half of a surrogate pair
        return b""
    return data if len(data) <= (lay.DESCRIPTOR_WORDS - 1) * _FIELD_BYTES else b""


def _picks(words: Words) -> Picks:
    ids = np.empty(words.size, np.uint32)
    ends = np.empty(len(words), np.int64)
    complete = np.empty_like(ends)
    origins = np.empty_like(ends)
    read_picks(words, ids, ends, complete, origins)
    return Picks(_split(ids, ends), list(map(bool, complete.tolist())), origins.tolist())


def _split(ids: NDArray[np.uint32], ends: Words) -> list[bytes]:
    """The packed ids up to each end, from the end before it."""
    data = ids.tobytes()
    bounds = itertools.pairwise([0, *ends.tolist()])
    return [data[first * TOKEN_BYTES : end * TOKEN_BYTES] for first, end in bounds]
