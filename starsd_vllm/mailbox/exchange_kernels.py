"""The device's side of a mailbox step: post the step, draft, and wait for the service if that pays.

A step launches `exchange_kernel` once or twice, with one program for each request.

The first launch
----------------
Each program reads its slot's table of guesses, finds the guess that foresaw the tokens that the
target has just sampled, and drafts from that guess and the indexes. It posts the new tokens, the
draft and its counters to the mailbox. It also notes whether its draft is *missing*, which means
that a wait could improve it. vLLM has a valid draft for every request from here on.

The wait
--------
A wait stalls the whole batch, so it pays only if enough drafts are missing. The courier's wait rule
says how many that is, and how long the step may then wait. Counting the missing drafts needs a
barrier across all programs, and the end of the first launch is that barrier. So the wait is in a
second launch, which the host adds only while the courier allows waits at all.

All programs must come to the same decision, although the courier may change the rule at any moment.
So the last program of the first launch copies the rule and the time to the GPU's own memory, and
the second launch decides from that snapshot. A rule with another step's stamp means no wait.

The second launch posts the decision, from which the courier learns that the device is waiting. A
program whose draft is missing then polls the word RELEASED, until that has this step's stamp or the
GPU's own clock passes the deadline. Either way, it reads the guesses again and drafts again. The
other programs end at once.

Using host memory from a kernel
-------------------------------
- Every load from the mailbox crosses the bus. A program issues its loads of the ack, the guesses
  and their rules together, so that it waits for the bus once for all of them.
- Those loads are `volatile`, so that no cache answers them.
- Stores to the mailbox write through (`.wt`), so that the courier sees them while the device waits.
- Each program is one warp, whose threads all see the same value of a word that the courier is
  changing.

`layout` describes the mailbox's words. `drafting/kernels.py` defines *scored token*, and the
arguments `indexes`, `lookup`, `states`, `first_second`, READS_HISTORY, ANSWERS_LEN and LANES.
"""

# Triton reads annotations as it compiles, so these are not postponed.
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
    STATE_WORDS,
    draft,
    for_budget,
    tokens_at,
)
from starsd_vllm.drafting.launcher import IS_INTERPRETED
from starsd_vllm.drafting.prediction_kernels import TRUSTED_RUN, follow
from starsd_vllm.mailbox import layout

# A kernel may read only those globals that are constexprs.
STAMP_SHIFT = tl.constexpr(layout.STAMP_SHIFT)
LAP_MASK = tl.constexpr(layout.LAP_MASK)
POSITION_SHIFT = tl.constexpr(layout.POSITION_SHIFT)
POSITION_MASK = tl.constexpr(layout.POSITION_MASK)
RECORD_SLOT = tl.constexpr(layout.RECORD_SLOT)
RECORD_LENGTH = tl.constexpr(layout.RECORD_LENGTH)
FIRST_DRAFT = tl.constexpr(layout.FIRST_DRAFT)
FILLED = tl.constexpr(layout.FILLED)
COMPLETE = tl.constexpr(layout.COMPLETE)
ORIGIN_SHIFT = tl.constexpr(layout.ORIGIN_SHIFT)
SLOT_SHIFT = tl.constexpr(layout.SLOT_SHIFT)
GENERATION_SHIFT = tl.constexpr(layout.GENERATION_SHIFT)
MAX_SLOTS = tl.constexpr(layout.MAX_SLOTS)
LIMIT_BITS = tl.constexpr(layout.LIMIT_BITS)
MAX_LIMIT_US = tl.constexpr(layout.MAX_LIMIT_US)
MAX_LEN_BITS = tl.constexpr(layout.MAX_LEN_BITS)
MAX_LEN_MASK = tl.constexpr((1 << layout.MAX_LEN_BITS) - 1)
CONFIDENCE_SCALE = tl.constexpr(layout.CONFIDENCE_SCALE)
WAIT_RULE = tl.constexpr(layout.WAIT_RULE)
TAKEN = tl.constexpr(layout.TAKEN)
RULES = tl.constexpr(layout.RULES)
RELEASED = tl.constexpr(layout.RELEASED)
NUM_GUESS_ROWS = tl.constexpr(layout.NUM_GUESS_ROWS)
COUNTER_WORDS = tl.constexpr(layout.COUNTER_WORDS)
SURE = tl.constexpr(mixer.SURE)
# The bits of a guess's word that are a scored token.
SCORED_TOKEN_MASK = tl.constexpr((1 << layout.POSITION_SHIFT) - 1)
# The number of tokens that a program posts at once.
POST_BLOCK = tl.constexpr(256)

# A slot's *claim* is a word on the GPU that says which request holds the slot. From the top bits
# down, it has the generation (23), the request's flags (8), and how many tokens are posted (32).
FLAGS_SHIFT = tl.constexpr(32)
FLAGS_MASK = tl.constexpr(255)
COUNT_MASK = tl.constexpr((1 << 31) - 1)
# The flags are the request's `Access`, and one more bit for a temperature above 0.
ACCESS_MASK = tl.constexpr(int(Access.ALL))
SERVICE = tl.constexpr(int(Access.SERVICE))
SAMPLES = tl.constexpr(Access.ALL + 1)

# A request's *note* is what `exchange_kernel` leaves for the step's later launches.
IS_MISSING = tl.constexpr(0)  # whether it is incomplete, and the service could draft for it now
NUM_WANTED = tl.constexpr(1)  # how many draft tokens it wants: k, or 0 during prefill
IS_COMPLETE = tl.constexpr(2)  # whether its draft is complete
FIRST_SECOND = tl.constexpr(3)  # the step's `first_second`
IS_PREDICTED = tl.constexpr(4)  # whether its guess comes from its prediction
NOTE_WORDS = tl.constexpr(5)

# The two words of `wait_snapshot`.
SNAPSHOT_RULE = tl.constexpr(0)
SNAPSHOT_NS = tl.constexpr(1)


def _column(counter_name: str) -> tl.constexpr:
    return tl.constexpr(layout.COUNTER_NAMES.index(counter_name))


# The columns of `counters` that the device adds to.
DRAFTS = _column("drafts")
ACCEPTED_TOKENS = _column("accepted_tokens")
COMPARED_DRAFTS = _column("compared_drafts")
COMPARED_ACCEPTED_TOKENS = _column("compared_accepted_tokens")
ALONE_ACCEPTED_TOKENS = _column("alone_accepted_tokens")
PREDICTED_TOKENS = _column("predicted_tokens")
MISPREDICTED_TOKENS = _column("mispredicted_tokens")
AIDED_DRAFTS = _column("aided_drafts")
UNAIDED_DRAFTS = _column("unaided_drafts")
UNAIDED_ACCEPTED_TOKENS = _column("unaided_accepted_tokens")


@triton.jit(
    do_not_specialize=[
        "stride",
        "stamp",
        "k",
        "has_model",
        "first_second",
        "beside_head",
        "taken",
        "is_second_launch",
    ],
    do_not_specialize_on_alignment=["histories", "lengths", "slots", "num_sampled", "records"],
)
def exchange_kernel(
    # These change from step to step.
    histories: tl.tensor,  # [slots, stride]: vLLM's table of each request's tokens
    stride: tl.tensor,
    lengths: tl.tensor,  # [slots]: of the histories
    slots: tl.tensor,  # [requests]: each request's slot
    num_sampled: tl.tensor,  # [requests]: the tokens that the target has just added. 0 in prefill.
    stamp: tl.tensor,  # the step's
    k: tl.tensor,  # the most tokens to draft in this step
    has_model: tl.tensor,  # 1 if guesses may come
    first_second: tl.tensor,
    records: tl.tensor,  # out: [requests, FIRST_DRAFT + 2 * K]: this step's, in the mailbox
    beside_head: tl.tensor,  # 1 to draft nothing yet, and only find the guesses
    taken: tl.int64,  # the value for the control word TAKEN
    is_second_launch: tl.tensor,  # 1 to wait, and then draft again where a draft is missing
    # These are in the mailbox.
    rings: tl.tensor,  # out: [slots, RING_LEN]
    acks: tl.tensor,  # [slots]
    wait_decision: tl.tensor,  # out: [1]: this step's
    control: tl.tensor,  # in and out: [RULES + slots]
    guess_tables: tl.tensor,  # [slots, NUM_GUESS_ROWS, GUESS_LEN]
    posted_counters: tl.tensor,  # out: [slots, COUNTER_WORDS]
    # The rest are on the GPU.
    counters: tl.tensor,  # in and out: [slots, COUNTER_WORDS]: the GPU's copy of those
    head_choices: tl.tensor,  # [slots, LANES]: a head's own tokens in the last step, without us
    claims: tl.tensor,  # in and out: [slots]
    notes: tl.tensor,  # in and out: [requests, NOTE_WORDS]
    guesses: tl.tensor,  # out: [requests, LANES]: each request's guess, as scored tokens
    indexes: tl.tensor,  # [words]
    lookup: tl.tensor,  # [entries]
    states: tl.tensor,  # in and out: [slots, STATE_WORDS]
    wait_snapshot: tl.tensor,  # [2]: the first launch writes it, and the second reads it
    drafts: tl.tensor,  # out: [requests, K]
    confidences: tl.tensor,  # out: [requests, K]
    K: tl.constexpr,  # the largest k
    LANES: tl.constexpr,
    GUESS_LEN: tl.constexpr,
    READS_HISTORY: tl.constexpr,
    ANSWERS_LEN: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    RING_LEN: tl.constexpr,
    ROWS: tl.constexpr,  # a power of two that no batch's size exceeds
) -> None:
    """Draft for one request in each program. The module's docstring describes both launches."""
    row = tl.program_id(0)
    stamped = stamp.to(tl.int64) << STAMP_SHIFT
    must_draft = is_second_launch == 0
    if is_second_launch != 0:
        must_draft = _wait(control, wait_decision, wait_snapshot, notes, stamp, ROWS)
    if must_draft:
        slot = tl.load(slots + row).to(tl.int64)
        lanes = tl.arange(0, LANES)
        length = tl.minimum(tl.load(lengths + slot), stride).to(tl.int32)
        num_wanted = tl.where(tl.load(num_sampled + row) > 0, k, 0)
        claim = tl.load(claims + slot)
        state = states + slot * STATE_WORDS
        generation = claim >> STAMP_SHIFT
        uses_service = claim >> FLAGS_SHIFT & SERVICE != 0
        wants_guess = uses_service & (num_wanted > 0) & (has_model != 0)
        record = records + row * (FIRST_DRAFT + 2 * K)

        # Find the guess. The ack is needed only below, but crosses the bus with the guesses.
        ack = tl.load(acks + slot, uses_service, other=0, volatile=True)
        guess, is_complete = _read_guess(
            control, guess_tables, indexes, state, slot, generation, length, num_wanted,
            wants_guess, LANES, GUESS_LEN, VOCAB_SIZE,
        )  # fmt: skip
        # A prediction replaces the service's guess if it is trusted, or if there is no such guess.
        predicted, run, num_predicted, num_mispredicted = follow(indexes, state, length, LANES)
        has_prediction = tl.max(predicted) >= 0
        is_trusted = run >= TRUSTED_RUN
        is_predicted = has_prediction & (is_trusted | (tl.max(guess) < 0))
        guess = tl.where(is_predicted, tl.where(lanes < num_wanted, predicted, -1), guess)
        is_complete = tl.where(is_predicted, is_trusted, is_complete)

        # Draft. A prediction's tokens count as the engine's own, and not as the service's.
        num_to_draft = tl.where(beside_head != 0, 0, num_wanted)
        drafted, origin = draft(
            indexes, lookup, state, first_second, length, guess, num_to_draft,
            READS_HISTORY, ANSWERS_LEN, VOCAB_SIZE, LANES,
        )  # fmt: skip
        origin = tl.where(is_predicted & (origin == FROM_GUESS), FROM_HISTORY, origin)
        is_complete |= count_while(drafted >> ID_BITS >= SURE, lanes, LANES) >= num_wanted
        # A local request's tokens never reach the mailbox, not even in its drafts.
        draft_words = tl.where((drafted >= 0) & uses_service, drafted & ID_MASK | FILLED, 0)
        draft_words |= tl.where(is_complete, COMPLETE, 0) | origin << ORIGIN_SHIFT

        tl.store(guesses + row * LANES + lanes, guess)
        note = notes + row * NOTE_WORDS
        tl.store(note + IS_COMPLETE, is_complete.to(tl.int32))
        tl.store(note + IS_PREDICTED, is_predicted.to(tl.int32))
        # vLLM verifies an empty position too, so that needs a valid id. It gets 0.
        padded = tl.maximum(drafted, 0)
        at = row * K + lanes
        tl.store(drafts + at, padded & ID_MASK, lanes < K)
        tl.store(confidences + at, for_budget((padded >> ID_BITS) / 255, lanes), lanes < K)

        # Post the step.
        if is_second_launch == 0:
            num_posted = (claim & COUNT_MASK).to(tl.int32)
            if uses_service:
                num_posted = _post_tokens(
                    rings + slot * RING_LEN, ack, histories + slot * stride, indexes, state,
                    generation, num_posted, length, RING_LEN,
                )  # fmt: skip
                tl.store(claims + slot, claim >> FLAGS_SHIFT << FLAGS_SHIFT | num_posted)
            _count_step(
                posted_counters + slot * COUNTER_WORDS, counters + slot * COUNTER_WORDS,
                tl.load(head_choices + slot * LANES + lanes), indexes, state, length,
                tl.load(num_sampled + row), num_predicted, num_mispredicted, uses_service,
                num_wanted, LANES,
            )  # fmt: skip
            tl.store(state + ENTERED, length)  # `enter_kernel` leaves this to us.
            # The service cannot draft for a history that has not all been posted.
            is_missing = wants_guess & ~is_complete & (num_posted == length)
            tl.store(note + IS_MISSING, is_missing.to(tl.int32))
            tl.store(note + NUM_WANTED, num_wanted)
            tl.store(note + FIRST_SECOND, first_second)
            has_sampled = (tl.load(num_sampled + row) > 0).to(tl.int64)
            slot_word = stamped | slot << SLOT_SHIFT | generation << GENERATION_SHIFT | has_sampled
            tl.store(record + RECORD_SLOT, slot_word, cache_modifier=".wt")
            tl.store(record + RECORD_LENGTH, stamped | length, cache_modifier=".wt")
            if row == tl.num_programs(0) - 1:
                # `enter_kernel` has ended, so the courier may overwrite the entries that it took.
                tl.store(control + TAKEN, taken, cache_modifier=".wt")
                wait_rule = tl.load(control + WAIT_RULE, has_model != 0, other=0, volatile=True)
                tl.store(wait_snapshot + SNAPSHOT_RULE, wait_rule)
                tl.store(wait_snapshot + SNAPSHOT_NS, _now_ns())

        # Post the first draft or the final one. Beside a head, `finish_kernel` posts the final one.
        is_posted = (lanes < K) & (is_second_launch * beside_head == 0)
        posted_draft = record + FIRST_DRAFT + is_second_launch * K
        tl.store(posted_draft + lanes, stamped | draft_words, is_posted, cache_modifier=".wt")


@triton.jit
def count_while(holds: tl.tensor, lanes: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """How many lanes come before the first in which `holds` is false. Both tensors are [LANES]."""
    return tl.min(tl.where(holds, LANES, lanes))


# Reading the service's guess.


@triton.jit
def _read_guess(
    control: tl.tensor,
    guess_tables: tl.tensor,
    indexes: tl.tensor,
    state: tl.tensor,
    slot: tl.tensor,
    generation: tl.tensor,
    length: tl.tensor,
    k: tl.tensor,
    wants_guess: tl.tensor,
    LANES: tl.constexpr,
    GUESS_LEN: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The service's guess as [LANES] scored tokens, and whether it is complete.

    As in `choice.choose`, a guess is complete if the service would not add to it: it has its full
    length, or the chance that all of it is accepted is below the slot's minimum.
    """
    lanes = tl.arange(0, LANES)
    guess = tl.full((LANES,), -1, tl.int32)
    is_complete = wants_guess & ~wants_guess  # false, with the type that the branch gives it
    if wants_guess:
        rows = slot * NUM_GUESS_ROWS + tl.arange(0, NUM_GUESS_ROWS)[:, None]
        at = guess_tables + rows * GUESS_LEN + tl.arange(0, GUESS_LEN)[None, :]
        table = tl.load(at, volatile=True)
        rules = tl.load(control + RULES + slot, volatile=True)
        guess = _find_guess(table, indexes, state, generation, length, LANES, GUESS_LEN)
        full_len = tl.minimum(k, (rules & MAX_LEN_MASK) + 1)
        is_usable = (lanes < full_len) & (guess >= 0) & (guess & ID_MASK < VOCAB_SIZE)
        guess_len = count_while(is_usable, lanes, LANES)
        guess = tl.where(lanes < guess_len, guess, -1)
        chance = tl.min(tl.cumprod(tl.where(guess >= 0, (guess >> ID_BITS) / 255, 1.0), 0))
        is_full = guess_len == full_len
        is_complete = is_full | (chance * CONFIDENCE_SCALE < (rules >> MAX_LEN_BITS).to(tl.float32))
    return guess, is_complete


@triton.jit
def _find_guess(
    table: tl.tensor,  # [NUM_GUESS_ROWS, GUESS_LEN]: the words of the slot's table
    indexes: tl.tensor,
    state: tl.tensor,
    generation: tl.tensor,
    length: tl.tensor,
    LANES: tl.constexpr,
    GUESS_LEN: tl.constexpr,
) -> tl.tensor:
    """The rest of the first guess that foresaw the history, as [LANES] scored tokens, or all -1.

    All of a table's guesses begin at one position, and the history has grown by `lag` tokens since
    then. Say that the table has the rows "a b c d" and "a x y z". If the history has grown by
    "a x", the result is "y z".
    """
    rows = tl.arange(0, NUM_GUESS_ROWS)
    columns = tl.arange(0, GUESS_LEN)
    guess = tl.full((LANES,), -1, tl.int32)
    first = tl.sum(tl.where((rows[:, None] == 0) & (columns[None, :] == 0), table, 0))  # [0, 0]
    lag = ((length - (first >> POSITION_SHIFT)) & POSITION_MASK).to(tl.int32)
    if (first >> STAMP_SHIFT == generation) & (lag < GUESS_LEN) & (lag <= length):
        # A row ends at its first word that is for another request or position, or that differs from
        # the history.
        positions = length - lag + columns
        expected = generation << (STAMP_SHIFT - POSITION_SHIFT) | positions & POSITION_MASK
        is_valid = table >> POSITION_SHIFT == expected[None, :]
        is_same = table & ID_MASK == tokens_at(indexes, state, positions)[None, :]
        is_valid &= (columns[None, :] >= lag) | is_same
        row_lens = tl.min(tl.where(is_valid, GUESS_LEN, columns[None, :]), 1)

        is_chosen = rows == tl.min(tl.where(row_lens > lag, rows, NUM_GUESS_ROWS))
        in_guess = is_chosen[:, None] & (columns[None, :] < row_lens[:, None])
        at = lag + tl.arange(0, LANES)
        chosen_row = tl.sum(tl.where(in_guess, table, 0), 0)
        words = tl.gather(chosen_row, at % GUESS_LEN, 0)
        scored = (words & SCORED_TOKEN_MASK).to(tl.int32)
        guess = tl.where((words != 0) & (at < GUESS_LEN), scored, -1)
    return guess


# Posting to the mailbox.


@triton.jit
def _post_tokens(
    ring: tl.tensor,  # out: [RING_LEN]: the slot's
    ack: tl.tensor,  # the slot's word of `acks`
    history: tl.tensor,  # [length]: the slot's row of vLLM's table
    indexes: tl.tensor,
    state: tl.tensor,
    generation: tl.tensor,
    num_posted: tl.tensor,
    length: tl.tensor,
    RING_LEN: tl.constexpr,
) -> tl.tensor:
    """Add the history's new tokens to its ring, without overwriting any that are still unread.

    Return how many of the history's tokens are then posted. Later steps post the rest.
    """
    num_read = tl.where(ack >> STAMP_SHIFT == generation, ack & COUNT_MASK, 0).to(tl.int32)
    # A new courier starts again from 0, and may need tokens that the ring no longer has.
    start = tl.where(num_posted - num_read > RING_LEN, num_read, num_posted)
    stop = tl.minimum(length, num_read + RING_LEN)
    while start < stop:
        positions = start + tl.arange(0, POST_BLOCK)
        # vLLM's table is across the bus, so it is read only for the tokens that the index lacks.
        ids = tokens_at(indexes, state, positions)
        is_lacking = (ids == NO_TOKEN) | (positions < length - tl.load(state + CAPACITY))
        from_table = tl.load(history + positions, is_lacking & (positions < stop)) & ID_MASK
        ids = tl.where(is_lacking, from_table, ids)
        laps = (positions // RING_LEN & LAP_MASK).to(tl.int64)
        words = generation << STAMP_SHIFT | laps << ID_BITS | ids
        tl.store(ring + positions % RING_LEN, words, positions < stop, cache_modifier=".wt")
        start += POST_BLOCK
    return stop


@triton.jit
def _count_step(
    posted_counters: tl.tensor,  # out: [COUNTER_WORDS]: the slot's
    counters: tl.tensor,  # in and out: [COUNTER_WORDS]: the slot's
    head_choices: tl.tensor,  # [LANES] tokens
    indexes: tl.tensor,
    state: tl.tensor,
    length: tl.tensor,
    num_new: tl.tensor,  # the tokens that the target has just added
    num_predicted: tl.tensor,
    num_mispredicted: tl.tensor,
    uses_service: tl.tensor,
    num_wanted: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """Add one request's step to its slot's counters, which `Counters` describes.

    Beside a head, the new tokens also show how many of the head's own tokens the target would have
    accepted. The live gain compares our drafts with that.
    """
    lanes = tl.arange(0, LANES)
    start = length - num_new
    head_was_right = (lanes < num_new) & (tokens_at(indexes, state, start + lanes) == head_choices)
    num_head_accepted = count_while(head_was_right, lanes, LANES)
    num_accepted = num_new - 1  # The last new token is the target's own.
    has_sampled = num_new > 0
    follows_head = (start > 0) & (tl.load(state + HEAD_DRAFTED_AT) == start)
    is_compared = has_sampled & follows_head
    is_aided = follows_head | (uses_service & (tl.load(state + PREDICTION_LEN) == 0))
    gets_aided = (num_wanted > 0) & is_aided
    gets_unaided = (num_wanted > 0) & ~is_aided

    columns = tl.arange(0, COUNTER_WORDS)
    added = tl.zeros((COUNTER_WORDS,), tl.int32)
    added = tl.where(has_sampled & (columns == DRAFTS), 1, added)
    added = tl.where(has_sampled & (columns == ACCEPTED_TOKENS), num_accepted, added)
    added = tl.where(is_compared & (columns == COMPARED_DRAFTS), 1, added)
    added = tl.where(is_compared & (columns == COMPARED_ACCEPTED_TOKENS), num_accepted, added)
    added = tl.where(is_compared & (columns == ALONE_ACCEPTED_TOKENS), num_head_accepted, added)
    added = tl.where(columns == PREDICTED_TOKENS, num_predicted, added)
    added = tl.where(columns == MISPREDICTED_TOKENS, num_mispredicted, added)
    added = tl.where(gets_aided & (columns == AIDED_DRAFTS), 1, added)
    added = tl.where(gets_unaided & (columns == UNAIDED_DRAFTS), 1, added)
    added = tl.where(gets_unaided & (columns == UNAIDED_ACCEPTED_TOKENS), num_accepted, added)

    totals = tl.load(counters + columns) + added
    tl.debug_barrier()  # Every thread must have read the totals before any writes them.
    tl.store(counters + columns, totals)
    tl.store(posted_counters + columns, totals, cache_modifier=".wt")


# Waiting.


@triton.jit
def _wait(
    control: tl.tensor,
    wait_decision: tl.tensor,
    wait_snapshot: tl.tensor,
    notes: tl.tensor,
    stamp: tl.tensor,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Apply the wait rule, and wait if it says so. Return whether this program has waited.

    Every program computes the same decision, and posts it to the same word.
    """
    rows = tl.arange(0, ROWS)
    rule = tl.load(wait_snapshot + SNAPSHOT_RULE)
    missing = notes + IS_MISSING
    num_missing = tl.sum(tl.load(missing + rows * NOTE_WORDS, rows < tl.num_programs(0), other=0))
    is_current = rule >> STAMP_SHIFT == stamp
    min_missing = rule >> LIMIT_BITS & MAX_SLOTS
    limit_us = tl.where(is_current & (num_missing >= min_missing), rule & MAX_LIMIT_US, 0)
    tl.store(wait_decision, stamp.to(tl.int64) << STAMP_SHIFT | limit_us, cache_modifier=".wt")
    waits = (limit_us > 0) & (tl.load(missing + tl.program_id(0) * NOTE_WORDS) != 0)
    if waits:
        _spin(control, stamp, tl.load(wait_snapshot + SNAPSHOT_NS) + 1000 * limit_us)
    return waits


@triton.jit
def _spin(control: tl.tensor, stamp: tl.tensor, deadline_ns: tl.tensor) -> None:
    """Poll until the courier releases the step, or the deadline has passed."""
    waiting = deadline_ns > 0  # true, with the type that the loop gives it
    while waiting:
        _pause()
        waiting = (tl.load(control + RELEASED, volatile=True) != stamp) & (_now_ns() < deadline_ns)


if IS_INTERPRETED:

    def _now_ns() -> tl.tensor:
        return tl.full((), time.monotonic_ns(), tl.int64)

    def _pause() -> None:
        time.sleep(0.0005)  # The courier and the service may need this core.

else:

    @triton.jit
    def _now_ns() -> tl.tensor:
        return tl.extra.cuda.globaltimer()

    @triton.jit
    def _pause() -> None:
        """Sleep for about 2 microseconds, since hundreds of programs poll one word over the bus."""
        tl.inline_asm_elementwise(
            "nanosleep.u32 2000; mov.u32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1
        )
