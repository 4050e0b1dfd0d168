"""The device's side of the mailbox: post a step's outcome, pick each draft, and wait.

Each runs as one warp, whose threads all see the same value of a word that the courier is changing.
Stores to the mailbox write through (`.wt`), so that the courier sees them while the device waits.
"""

import time

import triton
import triton.language as tl

from starsd_vllm.client import matching
from starsd_vllm.client.access import Access
from starsd_vllm.mailbox import layout
from starsd_vllm.mailbox.floor_kernels import ACCESS_SHIFT, COUNT_MASK

STAMP_SHIFT = tl.constexpr(layout.STAMP_SHIFT)
ID_BITS = tl.constexpr(layout.ID_BITS)
ID_MASK = tl.constexpr(layout.ID_MASK)
LAP_MASK = tl.constexpr(layout.LAP_MASK)
POSITION_SHIFT = tl.constexpr(layout.POSITION_SHIFT)
POSITION_MASK = tl.constexpr(layout.POSITION_MASK)
FILLED = tl.constexpr(layout.FILLED)
COMPLETE = tl.constexpr(layout.COMPLETE)
IS_GUESS = tl.constexpr(layout.IS_GUESS)
SLOT_SHIFT = tl.constexpr(layout.SLOT_SHIFT)
MAX_SLOTS = tl.constexpr(layout.MAX_SLOTS)
LIMIT_BITS = tl.constexpr(layout.LIMIT_BITS)
MAX_LIMIT_US = tl.constexpr(layout.MAX_LIMIT_US)
CONFIDENCE_SCALE = tl.constexpr(layout.CONFIDENCE_SCALE)
TERMS = tl.constexpr(layout.TERMS)
RULES = tl.constexpr(layout.RULES)
MIXES = tl.constexpr(layout.MIXES)
RELEASED = tl.constexpr(layout.RELEASED)
NUM_GUESS_ROWS = tl.constexpr(layout.NUM_GUESS_ROWS)
LONG_MATCH = tl.constexpr(matching.LONG_MATCH)
MAX_MATCH = tl.constexpr(matching.MAX_MATCH)
MIXED_ADVANTAGE = tl.constexpr(matching.MIXED_ADVANTAGE)
EVEN_ODDS_MATCH = tl.constexpr(matching.EVEN_ODDS_MATCH)
UNSEEN_MATCH = tl.constexpr(matching.UNSEEN_MATCH)
SERVICE = tl.constexpr(int(Access.SERVICE))
POST_BLOCK = tl.constexpr(256)


@triton.jit(
    do_not_specialize=["stride", "stamp", "k", "again"],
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
    again: tl.tensor,  # 1 after a wait: only pick, and only what is missing
    records: tl.tensor,  # these five are the mailbox's, with this step's records only
    control: tl.tensor,
    rings: tl.tensor,
    acks: tl.tensor,
    guesses: tl.tensor,
    claims: tl.tensor,  # [slots, 2], where the first counts the tokens posted
    matches: tl.tensor,  # [requests, LANES]
    match_lens: tl.tensor,  # [requests]
    missing: tl.tensor,  # [requests]: whether a wait could improve the draft
    drafts: tl.tensor,  # out: [requests, K]
    confidences: tl.tensor,  # out: [requests, K]
    K: tl.constexpr,
    LANES: tl.constexpr,
    RING_LEN: tl.constexpr,
    GUESS_LEN: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if (again == 0) | (tl.load(missing + row) != 0):
        slot = tl.load(slots + row).to(tl.int64)
        history = histories + slot * stride
        length = tl.minimum(tl.load(lengths + slot), stride).to(tl.int32)
        sampled = tl.load(num_sampled + row) > 0
        claim = tl.load(claims + 2 * slot)
        generation, posted = claim >> STAMP_SHIFT, (claim & COUNT_MASK).to(tl.int32)
        remote = claim >> ACCESS_SHIFT & SERVICE != 0
        record, stamped = records + row * (2 + 2 * K), stamp.to(tl.int64) << STAMP_SHIFT
        if again == 0:
            if remote:
                ring = rings + slot * RING_LEN
                posted = _post(ring, acks + slot, history, generation, posted, length, RING_LEN)
                tl.store(claims + 2 * slot, claim >> ACCESS_SHIFT << ACCESS_SHIFT | posted)
            first = stamped | slot << SLOT_SHIFT | generation << 1 | sampled.to(tl.int64)
            tl.store(record, first, cache_modifier=".wt")
            tl.store(record + 1, stamped | length, cache_modifier=".wt")

        lanes = tl.arange(0, LANES)
        draft, chances, complete, is_guess = pick(
            control, guesses, matches, match_lens, row, slot, claim, history, length, sampled, k,
            LANES, GUESS_LEN, VOCAB_SIZE,
        )  # fmt: skip
        # vLLM verifies an empty place too, so it needs a valid id.
        filled, at = draft >= 0, row * K + lanes
        tl.store(drafts + at, tl.where(filled, draft, 0), lanes < K)
        tl.store(confidences + at, tl.where(filled, chances / 255, 0.0), lanes < K)
        tl.store(missing + row, (~complete & (posted == length)).to(tl.int32))
        told = tl.where(filled & remote, FILLED | draft, 0) | tl.where(complete, COMPLETE, 0)
        told |= tl.where(is_guess, IS_GUESS, 0)
        tl.store(record + 2 + again * K + lanes, stamped | told, lanes < K, cache_modifier=".wt")


@triton.jit
def pick(
    control: tl.tensor,
    guesses: tl.tensor,
    matches: tl.tensor,
    match_lens: tl.tensor,
    row: tl.tensor,
    slot: tl.tensor,
    claim: tl.tensor,
    history: tl.tensor,
    length: tl.tensor,
    sampled: tl.tensor,
    k: tl.tensor,
    LANES: tl.constexpr,
    GUESS_LEN: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A draft, with -1 after its end, its confidences, and whether it is complete, and a guess."""
    lanes, generation = tl.arange(0, LANES), claim >> STAMP_SHIFT
    wanted = sampled & (lanes < k)
    asks = (claim >> ACCESS_SHIFT & SERVICE != 0) & sampled & (k > 0)
    guess, chances = tl.full((LANES,), -1, tl.int32), tl.zeros((LANES,), tl.int32)
    complete, mixes = ~asks, asks & ~asks
    if asks:
        table = guesses + slot * (NUM_GUESS_ROWS * GUESS_LEN)
        guess, chances = _find(table, history, generation, length, LANES, GUESS_LEN, VOCAB_SIZE)
        guess = tl.where(wanted, guess, -1)
        rules = tl.load(control + RULES + slot, volatile=True)
        complete = _is_complete(guess, chances, k, rules)
        mixes = rules & MIXES != 0
        guess = tl.where(mixes & (lanes >= count_while(chances > 0, lanes, LANES)), -1, guess)
    match, match_len = tl.load(matches + row * LANES + lanes), tl.load(match_lens + row)
    # An image's placeholders may lie outside the vocabulary.
    match = tl.where(lanes < count_while(wanted & (match < VOCAB_SIZE), lanes, LANES), match, -1)
    draft, chances, guess_wins = _choose(guess, chances, match, match_len, mixes, lanes, LANES)
    complete |= match_len >= tl.where(mixes, MAX_MATCH, LONG_MATCH)
    return draft, chances, complete, guess_wins & (tl.max(guess) >= 0)


@triton.jit
def _post(
    ring: tl.tensor,
    ack: tl.tensor,
    history: tl.tensor,
    generation: tl.tensor,
    posted: tl.tensor,
    length: tl.tensor,
    RING_LEN: tl.constexpr,
) -> tl.tensor:
    """Add new tokens to the ring, as far as the courier has made room. Return the new count."""
    word = tl.load(ack, volatile=True)
    num_read = tl.where(word >> STAMP_SHIFT == generation, word & COUNT_MASK, 0).to(tl.int32)
    # A new courier needs tokens that the ring no longer has.
    start = tl.where(posted - num_read > RING_LEN, num_read, posted)
    stop = tl.minimum(length, num_read + RING_LEN)
    while start < stop:
        at = start + tl.arange(0, POST_BLOCK)
        ids = tl.load(history + at, at < stop) & ID_MASK
        laps = (at // RING_LEN & LAP_MASK).to(tl.int64)
        words = generation << STAMP_SHIFT | laps << ID_BITS | ids
        tl.store(ring + at % RING_LEN, words, at < stop, cache_modifier=".wt")
        start += POST_BLOCK
    return stop


@triton.jit
def _find(
    table: tl.tensor,
    history: tl.tensor,
    generation: tl.tensor,
    length: tl.tensor,
    LANES: tl.constexpr,
    GUESS_LEN: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """As `guesses.find`: the tokens that follow the history, or -1, and their confidences."""
    guess, chances = tl.full((LANES,), -1, tl.int32), tl.zeros((LANES,), tl.int32)
    first = tl.load(table, volatile=True)
    # The tokens committed since the table's start.
    lag = (length - (first >> POSITION_SHIFT) & POSITION_MASK).to(tl.int32)
    if (first >> STAMP_SHIFT == generation) & (lag < GUESS_LEN) & (lag <= length):
        rows, columns = tl.arange(0, NUM_GUESS_ROWS), tl.arange(0, GUESS_LEN)
        positions = length - lag + columns
        committed = tl.load(history + positions, columns < lag)
        words = tl.load(table + rows[:, None] * GUESS_LEN + columns[None, :], volatile=True)
        expected = generation << STAMP_SHIFT - POSITION_SHIFT | positions & POSITION_MASK
        ids = words & ID_MASK
        fits = (words >> POSITION_SHIFT == expected[None, :]) & (ids < VOCAB_SIZE)
        fits &= (columns[None, :] >= lag) | (ids == committed[None, :])
        row_lens = tl.min(tl.where(fits, GUESS_LEN, columns[None, :]), 1)
        chosen = rows == tl.min(tl.where(row_lens > lag, rows, NUM_GUESS_ROWS))
        kept = chosen[:, None] & (columns[None, :] < row_lens[:, None])
        row = tl.sum(tl.where(kept, words, 0), 0)
        wanted = columns[None, :] == lag + tl.arange(0, LANES)[:, None]
        found = tl.sum(tl.where(wanted, row[None, :], 0), 1)
        guess = tl.where(found != 0, found & ID_MASK, -1).to(tl.int32)
        chances = (found >> ID_BITS & 255).to(tl.int32)
    return guess, chances


@triton.jit
def _is_complete(guess: tl.tensor, chances: tl.tensor, k: tl.tensor, rules: tl.tensor) -> tl.tensor:
    """As `guesses.is_complete`."""
    chance = tl.min(tl.cumprod(tl.where(guess >= 0, chances / 255, 1.0), 0))
    long_enough = tl.sum((guess >= 0).to(tl.int32)) >= tl.minimum(k, (rules & MIXES - 1) + 1)
    return long_enough | (chance * CONFIDENCE_SCALE < (rules >> 8).to(tl.float32))


@triton.jit
def _choose(
    guess: tl.tensor,
    chances: tl.tensor,
    match: tl.tensor,
    match_len: tl.tensor,
    mixes: tl.tensor,
    lanes: tl.tensor,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """As `matching.guess_wins`."""
    lengths = match_len + lanes + tl.where(match_len + lanes >= MAX_MATCH, UNSEEN_MATCH, 0)
    match_chances = 255 * lengths // (lengths + EVEN_ODDS_MATCH)
    is_likelier = chances * tl.where(mixes, MIXED_ADVANTAGE, 1) >= match_chances
    wins = (match < 0) | ((guess >= 0) & is_likelier)
    loses = (lanes == count_while((guess == match) & (guess >= 0), lanes, LANES)) & ~wins
    guess_wins = tl.sum(loses.to(tl.int32)) == 0
    draft = tl.where(guess_wins, guess, match)
    return draft, tl.where(guess_wins, chances, match_chances), guess_wins


@triton.jit
def count_while(holds: tl.tensor, lanes: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """How many lanes come before the first in which it does not hold."""
    return tl.min(tl.where(holds, LANES, lanes))


@triton.jit(do_not_specialize=["stamp", "num_reqs"], do_not_specialize_on_alignment=["verdict"])
def wait_kernel(
    control: tl.tensor,
    verdict: tl.tensor,
    missing: tl.tensor,
    stamp: tl.tensor,
    num_reqs: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """If the courier's terms are met, spin until it releases the step or their time is up."""
    rows = tl.arange(0, ROWS)
    num_missing = tl.sum(tl.load(missing + rows, rows < num_reqs, other=0))
    terms = tl.load(control + TERMS, volatile=True)
    met = (terms >> STAMP_SHIFT == stamp) & (num_missing >= terms >> LIMIT_BITS & MAX_SLOTS)
    limit_us = tl.where(met, terms & MAX_LIMIT_US, 0)
    tl.store(verdict, stamp.to(tl.int64) << STAMP_SHIFT | limit_us, cache_modifier=".wt")
    if limit_us == 0:  # the courier expects no second picks
        tl.store(missing + rows, 0, rows < num_reqs)
    else:
        spin(control, stamp, limit_us)


@triton.jit
def spin(control: tl.tensor, stamp: tl.tensor, limit_us: tl.tensor) -> None:
    deadline = _now_ns() + 1000 * limit_us
    waiting = limit_us > 0
    while waiting:
        waiting = (tl.load(control + RELEASED, volatile=True) != stamp) & (_now_ns() < deadline)


if triton.knobs.runtime.interpret:

    def _now_ns() -> tl.tensor:
        time.sleep(0.0005)  # the courier and the service may need this core
        return tl.full((), time.monotonic_ns(), tl.int64)

else:

    @triton.jit
    def _now_ns() -> tl.tensor:
        return tl.extra.cuda.globaltimer()
