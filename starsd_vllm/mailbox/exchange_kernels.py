"""The device's side of the mailbox: post a step's outcome, pick each draft, and wait.

Each block is one warp, whose threads all see the same value of a word that the courier is changing.
It reads all that it needs of the mailbox at once, so a step waits for the bus only once.
Stores to the mailbox write through (`.wt`), so that the courier sees them while the device waits.
"""

import time

import triton
import triton.language as tl

from starsd_vllm.client.session import Access
from starsd_vllm.drafting import mixer
from starsd_vllm.drafting.kernels import (
    CAPACITY,
    ENTERED,
    FROM_GUESS,
    FROM_HISTORY,
    HEAD_DRAFTED_AT,
    ID_BITS,
    ID_MASK,
    NO_TOKEN,
    PREDICTION_LEN,
    READER_WORDS,
    draft,
    for_budget,
    tokens_at,
)
from starsd_vllm.drafting.launcher import IS_INTERPRETED
from starsd_vllm.drafting.prediction_kernels import TRUSTED_RUN, follow
from starsd_vllm.mailbox import layout

STAMP_SHIFT = tl.constexpr(layout.STAMP_SHIFT)
LAP_MASK = tl.constexpr(layout.LAP_MASK)
POSITION_SHIFT = tl.constexpr(layout.POSITION_SHIFT)
POSITION_MASK = tl.constexpr(layout.POSITION_MASK)
WORD_MASK = tl.constexpr((1 << layout.POSITION_SHIFT) - 1)  # of a guess's confidence and id
FILLED = tl.constexpr(layout.FILLED)
COMPLETE = tl.constexpr(layout.COMPLETE)
ORIGIN_SHIFT = tl.constexpr(layout.ORIGIN_SHIFT)
SLOT_SHIFT = tl.constexpr(layout.SLOT_SHIFT)
MAX_SLOTS = tl.constexpr(layout.MAX_SLOTS)
LIMIT_BITS = tl.constexpr(layout.LIMIT_BITS)
MAX_LIMIT_US = tl.constexpr(layout.MAX_LIMIT_US)
CONFIDENCE_SCALE = tl.constexpr(layout.CONFIDENCE_SCALE)
WAIT_RULE = tl.constexpr(layout.WAIT_RULE)
TAKEN = tl.constexpr(layout.TAKEN)
RULES = tl.constexpr(layout.RULES)
RELEASED = tl.constexpr(layout.RELEASED)
NUM_GUESS_ROWS = tl.constexpr(layout.NUM_GUESS_ROWS)
SURE = tl.constexpr(mixer.SURE)
TALLY_WORDS = tl.constexpr(layout.TALLY_WORDS)
POST_BLOCK = tl.constexpr(256)
# A slot's claim is its generation (23 bits), its request's access (8), and the tokens posted (32).
ACCESS_SHIFT = tl.constexpr(32)
COUNT_MASK = tl.constexpr((1 << 31) - 1)
SERVICE = tl.constexpr(int(Access.SERVICE))
# Beside its access: the request's own temperature is above 0.
SAMPLES = tl.constexpr(Access.ALL + 1)
# What a request's first launch notes for later ones: whether a wait could improve its draft, how
# many tokens it wants, whether its draft is complete, the step's `first_second`, and whether its
# guess is a prediction's.
IS_MISSING, COUNT, IS_COMPLETE, FIRST_SECOND, IS_PREDICTED, NOTE_WORDS = map(tl.constexpr, range(6))


@triton.jit(
    do_not_specialize=[
        "stride",
        "stamp",
        "k",
        "has_model",
        "first_second",
        "beside_head",
        "taken",
        "again",
    ],
    do_not_specialize_on_alignment=["histories", "lengths", "slots", "num_sampled", "records"],
)
def exchange_kernel(
    histories: tl.tensor,  # [slots, stride]
    stride: tl.tensor,
    lengths: tl.tensor,  # [slots]
    slots: tl.tensor,  # [requests]
    num_sampled: tl.tensor,  # [requests]
    stamp: tl.tensor,
    k: tl.tensor,
    has_model: tl.tensor,  # whether guesses may come
    first_second: tl.tensor,  # as in `Sweep`
    records: tl.tensor,  # the mailbox's, for this step only
    beside_head: tl.tensor,  # 1 to draft nothing yet, and only find the guesses
    taken: tl.int64,  # for TAKEN
    again: tl.tensor,  # 1 to wait, and then pick again what is missing
    rings: tl.tensor,  # these six are the mailbox's too
    acks: tl.tensor,
    verdicts: tl.tensor,
    control: tl.tensor,
    guesses: tl.tensor,
    posted_tallies: tl.tensor,
    tallies: tl.tensor,  # the device's copy of those
    head_choices: tl.tensor,  # [slots, LANES]: the last draft of a head, as it was without us
    claims: tl.tensor,  # [slots]
    notes: tl.tensor,  # [requests, NOTE_WORDS]
    offers: tl.tensor,  # out: [requests, LANES], the words of the service's guess
    words: tl.tensor,  # these three are the drafter's
    table: tl.tensor,
    readers: tl.tensor,
    wait_rule: tl.tensor,  # [2]: WAIT_RULE and the time, as the first launch leaves them for the second
    drafts: tl.tensor,  # out: [requests, K]
    confidences: tl.tensor,  # out: [requests, K]
    K: tl.constexpr,
    LANES: tl.constexpr,
    GUESS_LEN: tl.constexpr,
    READS_HISTORY: tl.constexpr,
    NUM_ANSWERS: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    RING_LEN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    stamped = stamp.to(tl.int64) << STAMP_SHIFT
    goes_on = again == 0
    if again != 0:
        goes_on = _wait(control, verdicts, wait_rule, notes, stamp, ROWS)
    if goes_on:
        slot = tl.load(slots + row).to(tl.int64)
        lanes = tl.arange(0, LANES)
        length = tl.minimum(tl.load(lengths + slot), stride).to(tl.int32)
        count = tl.where(tl.load(num_sampled + row) > 0, k, 0)
        claim = tl.load(claims + slot)
        reader = readers + slot * READER_WORDS
        generation = claim >> STAMP_SHIFT
        remote = claim >> ACCESS_SHIFT & SERVICE != 0
        asks = remote & (count > 0) & (has_model != 0)
        record = records + row * (2 + 2 * K)
        ack = tl.load(acks + slot, remote, other=0, volatile=True)
        guess, complete = _read_guess(
            control, guesses, words, reader, slot, generation, length, count, asks,
            LANES, GUESS_LEN, VOCAB_SIZE,
        )  # fmt: skip
        expected, run, num_right, num_wrong = follow(words, reader, length, LANES)
        is_predicted = (tl.max(expected) >= 0) & ((run >= TRUSTED_RUN) | (tl.max(guess) < 0))
        guess = tl.where(is_predicted, tl.where(lanes < count, expected, -1), guess)
        complete = tl.where(is_predicted, run >= TRUSTED_RUN, complete)
        drafted, origin = draft(
            words, table, reader, first_second, length, guess, tl.where(beside_head != 0, 0, count),
            READS_HISTORY, NUM_ANSWERS, VOCAB_SIZE, LANES,
        )  # fmt: skip
        origin = tl.where(is_predicted & (origin == FROM_GUESS), FROM_HISTORY, origin)
        complete |= count_while(drafted >> ID_BITS >= SURE, lanes, LANES) >= count
        told = tl.where((drafted >= 0) & remote, drafted & ID_MASK | FILLED, 0)
        told |= tl.where(complete, COMPLETE, 0) | origin << ORIGIN_SHIFT
        tl.store(offers + row * LANES + lanes, guess)
        note = notes + row * NOTE_WORDS
        tl.store(note + IS_COMPLETE, complete.to(tl.int32))
        tl.store(note + IS_PREDICTED, is_predicted.to(tl.int32))
        # vLLM verifies an empty place too, so it needs a valid id.
        filled = tl.maximum(drafted, 0)
        at = row * K + lanes
        tl.store(drafts + at, filled & ID_MASK, lanes < K)
        tl.store(confidences + at, for_budget((filled >> ID_BITS) / 255, lanes), lanes < K)
        if again == 0:
            posted = (claim & COUNT_MASK).to(tl.int32)
            if remote:
                posted = _post(
                    rings + slot * RING_LEN, ack, histories + slot * stride, words, reader,
                    generation, posted, length, RING_LEN,
                )  # fmt: skip
                tl.store(claims + slot, claim >> ACCESS_SHIFT << ACCESS_SHIFT | posted)
            _tally(
                posted_tallies + slot * TALLY_WORDS, tallies + slot * TALLY_WORDS,
                tl.load(head_choices + slot * LANES + lanes), words, reader, length,
                tl.load(num_sampled + row), num_right, num_wrong, remote, count, LANES,
            )  # fmt: skip
            tl.store(reader + ENTERED, length)
            tl.store(note + IS_MISSING, (asks & ~complete & (posted == length)).to(tl.int32))
            tl.store(note + COUNT, count)
            tl.store(note + FIRST_SECOND, first_second)
            sampled = (tl.load(num_sampled + row) > 0).to(tl.int64)
            first = stamped | slot << SLOT_SHIFT | generation << 1 | sampled
            tl.store(record, first, cache_modifier=".wt")
            tl.store(record + 1, stamped | length, cache_modifier=".wt")
            if row == tl.num_programs(0) - 1:
                tl.store(control + TAKEN, taken, cache_modifier=".wt")
                tl.store(
                    wait_rule, tl.load(control + WAIT_RULE, has_model != 0, other=0, volatile=True)
                )
                tl.store(wait_rule + 1, _now_ns())
        # Beside a head, the second pick is the finished draft.
        is_told = (lanes < K) & (again * beside_head == 0)
        tl.store(record + 2 + again * K + lanes, stamped | told, is_told, cache_modifier=".wt")


@triton.jit
def _tally(
    posted: tl.tensor,
    tallies: tl.tensor,
    choices: tl.tensor,
    words: tl.tensor,
    reader: tl.tensor,
    length: tl.tensor,
    num_new: tl.tensor,
    num_right: tl.tensor,
    num_wrong: tl.tensor,
    remote: tl.tensor,
    k: tl.tensor,  # or 0, if this row gets no draft
    LANES: tl.constexpr,
) -> None:
    """In the order of `layout.TALLIES`. The new tokens judge the head's own draft too."""
    lanes = tl.arange(0, LANES)
    kinds = tl.arange(0, TALLY_WORDS)
    start = length - num_new
    is_right = (lanes < num_new) & (tokens_at(words, reader, start + lanes) == choices)
    counts = tl.where(kinds == 4, count_while(is_right, lanes, LANES), 1)
    counts = tl.where((kinds == 1) | (kinds == 3), num_new - 1, counts)
    is_compared = (start > 0) & (tl.load(reader + HEAD_DRAFTED_AT) == start)
    counts = tl.where((num_new > 0) & ((kinds < 2) | ((kinds < 5) & is_compared)), counts, 0)
    counts = tl.where(kinds == 5, num_right, tl.where(kinds == 6, num_wrong, counts))
    is_aided = is_compared | (remote & (tl.load(reader + PREDICTION_LEN) == 0))
    counts = tl.where((k > 0) & (kinds == tl.where(is_aided, 9, 10)), 1, counts)
    counts = tl.where((k > 0) & ~is_aided & (kinds == 11), num_new - 1, counts)
    totals = tl.load(tallies + kinds) + counts
    tl.debug_barrier()  # all of the block's threads have read them
    tl.store(tallies + kinds, totals)
    tl.store(posted + kinds, totals, cache_modifier=".wt")


@triton.jit
def _read_guess(
    control: tl.tensor,
    guesses: tl.tensor,
    words: tl.tensor,
    reader: tl.tensor,
    slot: tl.tensor,
    generation: tl.tensor,
    length: tl.tensor,
    k: tl.tensor,
    asks: tl.tensor,
    LANES: tl.constexpr,
    GUESS_LEN: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """As in `choice.choose`: the guess's words, and whether it is complete."""
    lanes = tl.arange(0, LANES)
    guess = tl.full((LANES,), -1, tl.int32)
    complete = asks & ~asks
    if asks:
        rows = slot * NUM_GUESS_ROWS + tl.arange(0, NUM_GUESS_ROWS)[:, None]
        at = guesses + rows * GUESS_LEN + tl.arange(0, GUESS_LEN)[None, :]
        offered = tl.load(at, volatile=True)
        rules = tl.load(control + RULES + slot, volatile=True)
        guess = _find(offered, words, reader, generation, length, LANES, GUESS_LEN)
        wanted = tl.minimum(k, (rules & 255) + 1)
        fits = (lanes < wanted) & (guess >= 0) & (guess & ID_MASK < VOCAB_SIZE)
        count = count_while(fits, lanes, LANES)
        guess = tl.where(lanes < count, guess, -1)
        chance = tl.min(tl.cumprod(tl.where(guess >= 0, (guess >> ID_BITS) / 255, 1.0), 0))
        complete = (count == wanted) | (chance * CONFIDENCE_SCALE < (rules >> 8).to(tl.float32))
    return guess, complete


@triton.jit
def _post(
    ring: tl.tensor,
    ack: tl.tensor,
    history: tl.tensor,
    words: tl.tensor,
    reader: tl.tensor,
    generation: tl.tensor,
    posted: tl.tensor,
    length: tl.tensor,
    RING_LEN: tl.constexpr,
) -> tl.tensor:
    """Add new tokens to the ring, as far as the courier has made room. Return the new count."""
    num_read = tl.where(ack >> STAMP_SHIFT == generation, ack & COUNT_MASK, 0).to(tl.int32)
    # A new courier needs tokens that the ring no longer has.
    start = tl.where(posted - num_read > RING_LEN, num_read, posted)
    stop = tl.minimum(length, num_read + RING_LEN)
    while start < stop:
        at = start + tl.arange(0, POST_BLOCK)
        # vLLM's table is across the bus, and the index seldom lacks a token.
        ids = tokens_at(words, reader, at)
        is_lacking = (ids == NO_TOKEN) | (at < length - tl.load(reader + CAPACITY))
        ids = tl.where(is_lacking, tl.load(history + at, is_lacking & (at < stop)) & ID_MASK, ids)
        laps = (at // RING_LEN & LAP_MASK).to(tl.int64)
        stamped = generation << STAMP_SHIFT | laps << ID_BITS | ids
        tl.store(ring + at % RING_LEN, stamped, at < stop, cache_modifier=".wt")
        start += POST_BLOCK
    return stop


@triton.jit
def _find(
    offered: tl.tensor,
    words: tl.tensor,
    reader: tl.tensor,
    generation: tl.tensor,
    length: tl.tensor,
    LANES: tl.constexpr,
    GUESS_LEN: tl.constexpr,
) -> tl.tensor:
    """The words of the first guess that has foreseen the history and goes on, or -1."""
    rows = tl.arange(0, NUM_GUESS_ROWS)
    columns = tl.arange(0, GUESS_LEN)
    guess = tl.full((LANES,), -1, tl.int32)
    first = tl.sum(tl.where((rows[:, None] == 0) & (columns[None, :] == 0), offered, 0))
    # The tokens committed since the table's start.
    lag = (length - (first >> POSITION_SHIFT) & POSITION_MASK).to(tl.int32)
    if (first >> STAMP_SHIFT == generation) & (lag < GUESS_LEN) & (lag <= length):
        positions = length - lag + columns
        expected = generation << STAMP_SHIFT - POSITION_SHIFT | positions & POSITION_MASK
        fits = offered >> POSITION_SHIFT == expected[None, :]
        is_same = offered & ID_MASK == tokens_at(words, reader, positions)[None, :]
        fits &= (columns[None, :] >= lag) | is_same
        row_lens = tl.min(tl.where(fits, GUESS_LEN, columns[None, :]), 1)
        chosen = rows == tl.min(tl.where(row_lens > lag, rows, NUM_GUESS_ROWS))
        kept = chosen[:, None] & (columns[None, :] < row_lens[:, None])
        at = lag + tl.arange(0, LANES)
        found = tl.gather(tl.sum(tl.where(kept, offered, 0), 0), at % GUESS_LEN, 0)
        fields = (found & WORD_MASK).to(tl.int32)
        guess = tl.where((found != 0) & (at < GUESS_LEN), fields, -1)
    return guess


@triton.jit
def count_while(holds: tl.tensor, lanes: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """How many lanes come before the first in which it does not hold."""
    return tl.min(tl.where(holds, LANES, lanes))


@triton.jit
def _wait(
    control: tl.tensor,
    verdicts: tl.tensor,
    wait_rule: tl.tensor,
    notes: tl.tensor,
    stamp: tl.tensor,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """All blocks come to the same verdict. Return whether this one has waited for its draft."""
    rows = tl.arange(0, ROWS)
    offer = tl.load(wait_rule)
    missing = notes + IS_MISSING
    num_missing = tl.sum(tl.load(missing + rows * NOTE_WORDS, rows < tl.num_programs(0), other=0))
    met = (offer >> STAMP_SHIFT == stamp) & (num_missing >= offer >> LIMIT_BITS & MAX_SLOTS)
    limit_us = tl.where(met, offer & MAX_LIMIT_US, 0)
    tl.store(verdicts, stamp.to(tl.int64) << STAMP_SHIFT | limit_us, cache_modifier=".wt")
    waits = (limit_us > 0) & (tl.load(missing + tl.program_id(0) * NOTE_WORDS) != 0)
    if waits:
        _spin(control, stamp, tl.load(wait_rule + 1) + 1000 * limit_us)
    return waits


@triton.jit
def _spin(control: tl.tensor, stamp: tl.tensor, deadline_ns: tl.tensor) -> None:
    """Until the courier releases the step, or the time is up."""
    waiting = deadline_ns > 0
    while waiting:
        _pause()
        waiting = (tl.load(control + RELEASED, volatile=True) != stamp) & (_now_ns() < deadline_ns)


if IS_INTERPRETED:

    def _now_ns() -> tl.tensor:
        return tl.full((), time.monotonic_ns(), tl.int64)

    def _pause() -> None:
        time.sleep(0.0005)  # the courier and the service may need this core

else:

    @triton.jit
    def _now_ns() -> tl.tensor:
        return tl.extra.cuda.globaltimer()

    @triton.jit
    def _pause() -> None:
        """Hundreds of blocks poll one word, across the bus."""
        tl.inline_asm_elementwise(
            "nanosleep.u32 2000; mov.u32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1
        )
