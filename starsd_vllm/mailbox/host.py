"""Reads and writes the mailbox's words on the CPU, for the worker's host thread and the courier.

`layout` describes the words, and `exchange_kernels` has the device's side. The loops that touch
every token of a step are compiled by numba, and are at the end of this file.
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
from starsd_vllm.mailbox import layout
from starsd_vllm.mailbox.layout import (
    COMPLETE,
    FIELDS_MASK,
    FILLED,
    FIRST_DRAFT,
    ID_BITS,
    ID_MASK,
    LAP_MASK,
    ORIGIN_MASK,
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

# The courier reads about this many tokens of a step at most. That bounds its time and memory when a
# step brings many prompts. The long prompts share the amount, and later steps read their rest.
MAX_READ_TOKENS = 1 << 18
# No request's share is smaller than this, so that prompts do not hold up the requests that decode.
_MIN_READ_TOKENS = 64
_FIELD_BYTES = STAMP_SHIFT // 8
_MAX_DESCRIPTION_BYTES = (layout.DESCRIPTOR_WORDS - 1) * _FIELD_BYTES
_PREDICTIONS_COLUMN = layout.COUNTER_NAMES.index("predictions")
_REFUSED_PREDICTIONS_COLUMN = layout.COUNTER_NAMES.index("refused_predictions")


class Description(NamedTuple):
    """What the worker tells the courier about a request."""

    admission: Admission  # without its prediction, which never leaves the worker
    num_tokens: int  # the length of its history when it took the slot
    has_prediction: bool


_DESCRIPTION_DECODER = msgspec.msgpack.Decoder(Description)


class PostedDrafts(NamedTuple):
    """Drafts that the device has posted. Each list has an item for each request."""

    drafts: list[bytes]  # packed tokens
    complete: list[bool]  # whether no wait could improve the draft
    origins: list[int]  # indices into `ORIGINS`


class PostedStep(NamedTuple):
    """A step as the host and the device have posted it. Each array has an item for each request."""

    number: int
    k: int
    limit_s: float  # The device waits for at most this long. At 0, it does not wait.
    beside_head: bool  # If so, a head runs next, and then every request gets a final draft.
    slots: Words
    generations: Words
    lengths: Words  # of the histories
    sampled: NDArray[np.bool_]  # False for a request that is still in prefill
    first_drafts: PostedDrafts


class Mailbox:
    """The CPU's view of the mailbox. The worker and the courier each have their own."""

    def __init__(self, arrays: Mapping[str, Words]) -> None:
        self._control = arrays["control"]
        self._control_floats = self._control.view(np.float64)
        self._descriptors = arrays["descriptors"]
        self._headers = arrays["headers"]
        self._records = arrays["records"]
        self._wait_decisions = arrays["wait_decisions"][:, 0]
        self._guesses = arrays["guesses"]
        self._tokens = arrays["tokens"]
        self._acks = arrays["acks"]
        self._counters = arrays["counters"]
        max_k = (self._records.shape[2] - FIRST_DRAFT) // 2
        self._final_draft: int = FIRST_DRAFT + max_k  # the word of a record at which that begins

    # The worker's side.

    def describe(self, slot: int, generation: int, request: Admission, num_tokens: int) -> None:
        """Tell the courier about the slot's new request. Its tokens will come from the device."""
        admission = request._replace(prediction=None)
        description = Description(admission, num_tokens, has_prediction=bool(request.prediction))
        data = _encode(description)
        if not data:
            # Without its stop strings the courier cannot tell where the answer ends, so the answer
            # is not stored.
            data = _encode(description._replace(admission=admission.unwritten()))
        word_bytes = np.zeros((layout.DESCRIPTOR_WORDS, 8), np.uint8)
        word_bytes[1:, :_FIELD_BYTES].flat[: len(data)] = np.frombuffer(data, np.uint8)
        words = word_bytes.view("<i8")[:, 0]
        words[0] = len(data)
        self._descriptors[slot] = generation << STAMP_SHIFT | words

    def vacate(self, slot: int) -> None:
        """Erase the slot's description, which tells the courier that its request has left."""
        self._descriptors[slot] = 0

    def announce(
        self, number: int, num_reqs: int, k: int, beside_head: bool, has_model: int
    ) -> bool:
        """Post a step's header. Return whether the step may wait, and so needs a second launch.

        The host runs ahead of the device, so the courier may not have posted this step's wait rule
        yet. The step may wait if the latest rule allows any wait. The device then decides, by the
        rule that it finds when the step runs.
        """
        limit_us = self._control.item(layout.WAIT_RULE) & layout.MAX_LIMIT_US
        may_wait = bool(k and has_model and limit_us)
        self._headers[number % layout.NUM_STEPS] = (
            stamp(number) << STAMP_SHIFT
            | beside_head << layout.BESIDE_HEAD_SHIFT
            | may_wait << layout.MAY_WAIT_SHIFT
            | k << layout.K_SHIFT
            | num_reqs
        )
        self._control[layout.LAUNCHED] = number
        return may_wait

    def note_local(self, num_new: int, num_running: int) -> None:
        """Count local requests, of which the courier gets no description."""
        self._control[layout.LOCAL_REQUESTS] += num_new
        self._control[layout.LOCAL_RUNNING] = num_running

    def note_prediction(self, is_refused: bool) -> None:
        """Count a request that came with a prediction, in the host's row of the counters."""
        self._counters[-1, _PREDICTIONS_COLUMN] += 1
        self._counters[-1, _REFUSED_PREDICTIONS_COLUMN] += is_refused

    def end_waits(self) -> None:
        """Prevent further waits and release the newest step, after the courier has ended.

        If the device is waiting in an earlier step, that wait lasts until its deadline.
        """
        self._control[layout.WAIT_RULE] = 0
        self.release(self.launched)

    def lease(self) -> Lease:
        """The scope's lease, as the courier last posted it."""
        return Lease(
            renewed_at=self._control_floats.item(layout.LEASE_RENEWED_AT),
            max_age_s=self._control_floats.item(layout.LEASE_MAX_AGE),
        )

    @property
    def has_model(self) -> int:
        """1 if guesses may come, and otherwise 0."""
        return self._control.item(layout.HAS_MODEL)

    @property
    def fed(self) -> int:
        """The control word FED: the feed's epoch, and how many entries it has been given."""
        return self._control.item(layout.FED)

    # Both sides.

    def counters(self) -> dict[str, int]:
        """The totals over all slots, by the names of `Counters`."""
        totals = dict(zip(layout.COUNTER_NAMES, self._counters.sum(0).tolist(), strict=False))
        # The head's own draft is judged once for each compared draft, so it needs no column.
        return totals | {"alone_drafts": totals["compared_drafts"]}

    def forget_guesses(self) -> None:
        """Make all tables of guesses invalid. The device checks a table's first word first."""
        self._guesses[:, 0, 0] = 0

    def read_step(self, number: int) -> PostedStep | None:
        """The step with this number, or None if not all of it has arrived or it is overwritten."""
        index = number % layout.NUM_STEPS
        expected = stamp(number)
        header = self._headers.item(index)
        if header >> STAMP_SHIFT != expected:
            return None
        limit_us = 0
        if header >> layout.MAY_WAIT_SHIFT & 1:  # Only then does the device post a decision.
            decision = self._wait_decisions.item(index)
            if decision >> STAMP_SHIFT != expected:
                return None
            limit_us = decision & FIELDS_MASK
        # A poll that comes before the device has posted anything ends here, without a copy.
        if self._records.item(index, 0, 0) >> STAMP_SHIFT != expected:
            return None
        # The stamps are checked on a copy, so that no word can change after its check.
        records = self._records[index, : header & layout.MAX_SLOTS, : self._final_draft].copy()
        if (records >> STAMP_SHIFT != expected).any():
            return None
        records &= FIELDS_MASK
        slot_words = records[:, layout.RECORD_SLOT]
        return PostedStep(
            number,
            k=header >> layout.K_SHIFT & 0xFF,
            limit_s=limit_us / 1e6,
            beside_head=bool(header >> layout.BESIDE_HEAD_SHIFT & 1),
            slots=slot_words >> layout.SLOT_SHIFT,
            generations=slot_words >> layout.GENERATION_SHIFT & layout.STAMP_MASK,
            lengths=records[:, layout.RECORD_LENGTH],
            sampled=slot_words & 1 > 0,
            first_drafts=_decode_drafts(records[:, FIRST_DRAFT:]),
        )

    # The courier's side.

    @property
    def launched(self) -> int:
        """The number of the newest step that the host has announced."""
        return self._control.item(layout.LAUNCHED)

    @property
    def num_local_requests(self) -> int:
        return self._control.item(layout.LOCAL_REQUESTS)

    @property
    def runs_local_requests(self) -> bool:
        return self._control.item(layout.LOCAL_RUNNING) > 0

    def generations(self) -> Words:
        """The generation of each slot's request, or 0 where none is described."""
        return self._descriptors[:, 0] >> STAMP_SHIFT

    def description(self, slot: int, generation: int) -> Description | None:
        """The slot's description, or None if some word of it is not of this generation.

        Either the description has not all arrived, or the slot has changed hands again.
        """
        words = self._descriptors[slot].astype("<i8")
        if (words >> STAMP_SHIFT != generation).any():
            return None
        num_bytes = words.item(0) & FIELDS_MASK
        data = words[1:, None].view(np.uint8)[:, :_FIELD_BYTES].tobytes()
        return _DESCRIPTION_DECODER.decode(data[:num_bytes])

    def read_final_drafts(self, number: int, rows: Sequence[int]) -> PostedDrafts | None:
        """The final drafts of these rows of a step's batch, or None until all have arrived.

        After a wait, only the rows that waited have a final draft. Beside a head, all rows do.
        """
        words = self._records[number % layout.NUM_STEPS, list(rows), self._final_draft :]
        if (words >> STAMP_SHIFT != stamp(number)).any():
            return None
        return _decode_drafts(words)

    def take_tokens(
        self, slots: Words, generations: Words, starts: Words, stops: Words
    ) -> list[bytes]:
        """Read each history from its start toward its stop, as far as its tokens have arrived.

        This also acknowledges the tokens, which lets the device overwrite them in their rings.
        """
        ring_len = self._tokens.shape[1]
        counts = np.minimum(np.maximum(stops - starts, 0), ring_len)
        total = int(counts.sum())
        if total > MAX_READ_TOKENS:
            num_long = int((counts > _MIN_READ_TOKENS).sum())
            share = max(MAX_READ_TOKENS // max(num_long, 1), _MIN_READ_TOKENS)
            np.minimum(counts, share, out=counts)
            total = int(counts.sum())
        ids = np.empty(total, np.uint32)
        _read_rings(self._tokens, self._acks, slots, generations, starts, counts, ids)
        return _split(ids, ends=counts)

    def forget_tokens(self) -> None:
        """Withdraw all acknowledgements, so that each history can be read again from its start."""
        self._acks[:] = 0

    def write_guesses(
        self, slots: Words, generations: Words, tables: Sequence[ReadTable], rules: Rules
    ) -> None:
        """Replace these slots' tables of guesses, and the rules for when a guess is complete."""
        _, starts, tokens, confidences = zip(*tables, strict=True)
        min_confidence = int(rules.min_confidence * layout.CONFIDENCE_SCALE)
        rules_word = min_confidence << layout.MAX_LEN_BITS | max(rules.max_len - 1, 0)
        self._control[layout.RULES + slots] = rules_word
        _write_tables(
            self._guesses,
            slots,
            generations,
            np.array(starts, np.int64),
            np.array(list(map(len, confidences)), np.int64),
            np.frombuffer(b"".join(tokens), np.uint32),
            np.frombuffer(b"".join(confidences), np.uint8),
        )

    def post_lease(self, lease: Lease) -> None:
        """Post the scope's lease.

        The worker acts on the lease by its own clock, so it runs out even if the courier hangs.
        """
        self._control_floats[layout.LEASE_RENEWED_AT] = lease.renewed_at
        self._control_floats[layout.LEASE_MAX_AGE] = lease.max_age_s

    def post_wait_rule(self, number: int, wait_rule: WaitRule, has_model: bool = True) -> None:
        """Post the wait rule for one step.

        The rule holds for that step only, so a courier that has stopped costs at most one wait.
        """
        limit_us = min(int(wait_rule.limit_s * 1e6), layout.MAX_LIMIT_US)
        fields = wait_rule.min_missing << layout.LIMIT_BITS | limit_us
        self._control[layout.WAIT_RULE] = stamp(number) << STAMP_SHIFT | fields
        self._control[layout.HAS_MODEL] = has_model

    def release(self, number: int) -> None:
        """End the device's wait in this step."""
        self._control[layout.RELEASED] = stamp(number)


def _encode(description: Description) -> bytes:
    """A description in MessagePack, or empty if it cannot be encoded or is too long."""
    try:
        data = msgspec.msgpack.encode(description)
    except UnicodeError:  # A stop string may contain half of a surrogate pair.
        return b""
    return data if len(data) <= _MAX_DESCRIPTION_BYTES else b""


def _decode_drafts(words: Words) -> PostedDrafts:
    """Decode the [requests, k] words of first drafts or of final drafts."""
    ids = np.empty(words.size, np.uint32)
    ends = np.empty(len(words), np.int64)
    complete = np.empty_like(ends)
    origins = np.empty_like(ends)
    _read_drafts(words, ids, ends, complete, origins)
    return PostedDrafts(_split(ids, ends), list(map(bool, complete.tolist())), origins.tolist())


def _split(ids: NDArray[np.uint32], ends: Words) -> list[bytes]:
    """Cut ids into packed runs. Each run stops at its end, and the next begins there."""
    data = ids.tobytes()
    bounds = itertools.pairwise([0, *ends.tolist()])
    return [data[first * TOKEN_BYTES : end * TOKEN_BYTES] for first, end in bounds]


# The compiled loops. The compiler finds each argument's type by the name in its annotation.
Ints = NDArray[np.int64]
Rows = NDArray[np.int64]
RowSlices = NDArray[np.int64]
Tables = NDArray[np.int64]
Tokens = NDArray[np.uint32]
Ids = NDArray[np.uint32]
Confidences = NDArray[np.uint8]
_TYPES = {
    "Ints": numba.int64[:],
    "Rows": numba.int64[:, ::1],
    "RowSlices": numba.int64[:, :],
    "Tables": numba.int64[:, :, ::1],
    "Ids": numba.uint32[::1],
    "Tokens": numba.types.Array(numba.uint32, 1, "C", readonly=True),
    "Confidences": numba.types.Array(numba.uint8, 1, "C", readonly=True),
}
_entry = Compiler(_TYPES, ["mailbox/host.py", "mailbox/layout.py", "protocol/guesses.py"]).entry


@_entry
def _read_drafts(
    words: RowSlices,  # [requests, k]
    ids: Ids,  # out: [requests * k]: the drafts, one after another
    ends: Ints,  # out: [requests]: where each draft ends in `ids`
    complete: Ints,  # out: [requests]: not 0 for a complete draft
    origins: Ints,  # out: [requests]
) -> None:
    end = 0
    for row in range(len(words)):
        for word in words[row]:
            if word & FILLED:
                ids[end] = word & ID_MASK
                end += 1
        ends[row] = end
        complete[row] = words[row, 0] & COMPLETE
        origins[row] = words[row, 0] >> ORIGIN_SHIFT & ORIGIN_MASK


@_entry
def _read_rings(
    rings: Rows,  # [slots, ring_len]
    acks: Ints,  # out: [slots]
    slots: Ints,  # [requests]
    generations: Ints,  # [requests]
    starts: Ints,  # [requests]: the first position to read
    counts: Ints,  # [requests]. In: the most tokens to read. Out: where they end in `ids`.
    ids: Ids,  # out: [sum of counts]
) -> None:
    """Read each ring up to the first word that has another generation or lap than expected."""
    end = 0
    ring_len = rings.shape[1]
    for row in range(len(slots)):
        position = starts[row]
        ring = rings[slots[row]]
        while position < starts[row] + counts[row]:
            word = ring[position % ring_len]
            lap = position // ring_len & LAP_MASK
            if word >> ID_BITS != generations[row] << (STAMP_SHIFT - ID_BITS) | lap:
                break
            ids[end] = word & ID_MASK
            end += 1
            position += 1
        acks[slots[row]] = generations[row] << STAMP_SHIFT | position
        counts[row] = end


@_entry
def _write_tables(
    guesses: Tables,  # out: [slots, NUM_GUESS_ROWS, guess_len]
    slots: Ints,  # [tables]
    generations: Ints,  # [tables]
    starts: Ints,  # [tables]: the position in the history at which a table's guesses begin
    sizes: Ints,  # [tables]: how many items of `ids` belong to each table
    ids: Tokens,  # [sum of sizes]: all guesses, with MARK_ID before each
    confidences: Confidences,  # [sum of sizes]
) -> None:
    """Write each guess to a row of its slot's table, and fill the rest of the table with 0.

    A guess is cut at the end of its row, or at an id that does not fit a word.
    """
    at = 0
    _, num_rows, guess_len = guesses.shape
    for n in range(len(slots)):
        table = guesses[slots[n]]
        end = at + sizes[n]
        for row in range(num_rows):
            # Skip whatever was cut from the last guess, and then the next guess's mark.
            while at < end and ids[at] != MARK_ID:
                at += 1
            if at < end:
                at += 1
            for column in range(guess_len):
                word = 0
                if at < end and ids[at] <= ID_MASK:  # A mark is larger, and so ends the guess.
                    position = (starts[n] + column) & POSITION_MASK
                    word = generations[n] << STAMP_SHIFT | position << POSITION_SHIFT
                    word = word | np.int64(confidences[at]) << ID_BITS | np.int64(ids[at])
                    at += 1
                table[row, column] = word
        at = end
