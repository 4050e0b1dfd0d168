"""The host's form of the drafter, as numba compiles it. `index` and `mixer` describe the rule."""

from __future__ import annotations

import math
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from starsd_vllm.compiling import Compiler, pointer_to
from starsd_vllm.drafting import index, mixer
from starsd_vllm.drafting.index import (
    BUCKET_BITS,
    BUCKET_SHIFT,
    FIRST_PRINT_SHIFT,
    FROM_ANSWERS,
    FROM_GUESS,
    FROM_HISTORY,
    LAST_SECOND,
    LONG_MATCH,
    MAX_FILL,
    MIXER,
    NUM_SEEDS,
    PRINT_BITS,
    SECOND_BITS,
    TOKENS_PER_BUCKET,
    TOKENS_PER_LONG_BUCKET,
    WAYS,
)
from starsd_vllm.drafting.mixer import (
    GUESS_ADVANTAGE,
    LONGEST,
    MIN_PROBABILITY,
    MODEL,
    NUM_GROUPS,
    NUM_LEVELS,
    OTHER,
    SCALE,
)
from starsd_vllm.protocol.tokens import NO_TOKEN

Ints = NDArray[np.int64]
Rows = NDArray[np.int64]
Weights = NDArray[np.int32]
Tokens = NDArray[np.uint32]
Chances = NDArray[np.uint8]
Ids = NDArray[np.int32]
Probs = NDArray[np.float32]

# An index is known by its first three words. Its memory holds the records, the buckets, and for
# answers the labels. An address of 0 means none.
ADDRESS, CAPACITY, ENTERED = range(3)
# Answers have a fourth: no place of an earlier second votes.
FIRST_SECOND = 3
# A reader is its history's index, and then these. ANSWERS is the address of those four words.
READS_HISTORY = 3
ANSWERS = 4
SEEDS = 5
READER_WORDS = SEEDS + NUM_SEEDS

_LENGTHS = np.array(index.LENGTHS)
_INDEXED = np.array(index.INDEXED)
_MULTIPLIERS = np.array(index.MULTIPLIERS)
_ODDS = mixer.ODDS
_NUM_INDEXED = len(index.INDEXED)
_NUM_PRINTS = len(index.LENGTHS)
_HALF = (1 << 32) - 1
_widened: Any = np.int64

# The rows of `scratch`, whose columns are tokens back, levels, ways, groups or candidates.
_TAIL, _SUMS, _BUCKETS, _FOUND, _SIZES, TOKENS, _VOTES, _HIGHEST, _SCORES = range(9)
_SCORES += 1  # `_HIGHEST` has a row for the history and one for the answers
MAX_CANDIDATES = NUM_GROUPS * WAYS + 16
SCRATCH_SHAPE = (_SCORES + 1, MAX_CANDIDATES)
# `_VOTES` has four bits for each group's count, and above those a bit for each group's latest.
_LATEST_SHIFT = 4 * NUM_GROUPS

_TYPES = {
    "Ints": numba.int64[::1],
    "Rows": numba.int64[:, ::1],
    "Weights": numba.int32[::1],
    "Tokens": numba.types.Array(numba.uint32, 1, "C", readonly=True),
    "Chances": numba.types.Array(numba.uint8, 1, "C", readonly=True),
    "Ids": numba.int32[:, ::1],
    "Probs": numba.float32[:, ::1],
    "NDArray[np.uint32]": numba.uint32[:, ::1],
    "NDArray[np.uint8]": numba.uint8[:, ::1],
}
_COMPILER = Compiler(_TYPES, ["drafting/*.py", "protocol/scopes.py", "protocol/tokens.py"])
_inner = _COMPILER.inner
_entry = _COMPILER.entry


# Each index is an array of its own and one call serves hundreds, so they are passed by address.
_words = pointer_to(numba.int64)
_halves = pointer_to(numba.int32)


@_inner
def _parts(words: Any) -> tuple[Any, Any, Any, int]:
    """An index's records, buckets and labels, and how many buckets it has."""
    address = words[ADDRESS]
    capacity = words[CAPACITY]
    count = (capacity + TOKENS_PER_BUCKET - 1) // TOKENS_PER_BUCKET
    buckets = address + 8 * capacity
    return _words(address), _halves(buckets), _words(buckets + 4 * WAYS * count), count


@_inner
def _push(scratch: Rows, token: int) -> None:
    for back in range(LONG_MATCH - 1, 0, -1):
        scratch[_TAIL, back] = scratch[_TAIL, back - 1]
    scratch[_TAIL, 0] = min(token, NO_TOKEN)


@_inner
def _load_tail(scratch: Rows, reader: Any) -> None:
    records = _words(reader[ADDRESS])
    length = reader[ENTERED]
    mask = reader[CAPACITY] - 1
    for back in range(LONG_MATCH):
        place = length - 1 - back
        scratch[_TAIL, back] = records[place & mask] & NO_TOKEN if place >= 0 else NO_TOKEN


@_inner
def _sum_tail(scratch: Rows) -> None:
    total = 0
    for back in range(LONG_MATCH):
        total += (scratch[_TAIL, back] + 1) * _MULTIPLIERS[back]
        scratch[_SUMS, back] = total


@_inner
def _hash(scratch: Rows, seed: int, length: int) -> int:
    total = scratch[_SUMS, length - 1] + seed
    return (total ^ total >> 32) * MIXER


@_inner
def _bucket(scratch: Rows, seed: int, length: int, num_buckets: int) -> int:
    bits = _hash(scratch, seed, length) >> BUCKET_SHIFT & (1 << BUCKET_BITS) - 1
    return bits * num_buckets >> BUCKET_BITS


@_inner
def _long_bucket(scratch: Rows, capacity: int) -> int:
    """In a history's index, counted from the first bucket of its short contexts."""
    bucket = _bucket(scratch, 0, LONG_MATCH, capacity // TOKENS_PER_LONG_BUCKET)
    return capacity // TOKENS_PER_BUCKET + bucket


@_inner
def _prints(scratch: Rows, seed: int, num_buckets: int) -> int:
    """A record without its token. This also finds the context's buckets."""
    prints = _hash(scratch, seed, 1) >> FIRST_PRINT_SHIFT << FIRST_PRINT_SHIFT
    for level in range(2, _NUM_PRINTS + 1):
        bits = _hash(scratch, seed, _LENGTHS[level - 1]) >> 64 - PRINT_BITS & (1 << PRINT_BITS) - 1
        prints |= bits << FIRST_PRINT_SHIFT - PRINT_BITS * (level - 1)
    for group in range(_NUM_INDEXED):
        length = _LENGTHS[_INDEXED[group] - 1]
        scratch[_BUCKETS, group] = _bucket(scratch, seed, length, num_buckets)
    return prints


@_inner
def _insert(buckets: Any, bucket: int, place: int) -> None:
    first = bucket * WAYS
    for way in range(first + WAYS - 1, first, -1):
        buckets[way] = buckets[way - 1]
    buckets[first] = place


@_inner
def _level(difference: int) -> int:
    level = 0
    for lower in range(_NUM_PRINTS):
        level += difference >> FIRST_PRINT_SHIFT - PRINT_BITS * lower == 0
    return level


@_inner
def _look_up_long(scratch: Rows, reader: Any, prints: int, first_place: int) -> bool:
    """Each place of a long match takes its way in every group. Return whether there is one."""
    records, buckets, _, _ = _parts(reader)
    first = _long_bucket(scratch, reader[CAPACITY]) * WAYS
    has_match = False
    for way in range(WAYS):
        place = buckets[first + way]
        if place < first_place:
            break
        record = records[place & reader[CAPACITY] - 1]
        if _level(record ^ prints) == _NUM_PRINTS:
            has_match = True
            for group in range(_NUM_INDEXED):
                scratch[_FOUND, group * WAYS + way] = _NUM_PRINTS << 32 | record & NO_TOKEN
    return has_match


@_inner
def _look_up(scratch: Rows, words: Any, seed: int, first_second: int) -> None:
    """Each place that fits takes its way in `_FOUND`, as its level and its token."""
    records, buckets, labels, num_buckets = _parts(words)
    prints = _prints(scratch, seed, num_buckets)
    capacity = np.uint32(words[CAPACITY])
    # A history's places end where its ring does, so it does not matter which earlier ones it had.
    first_place = max(words[ENTERED] - words[CAPACITY], 1) if seed == 0 else 1
    if seed == 0 and _look_up_long(scratch, words, prints, first_place):
        return
    for group in range(_NUM_INDEXED):
        for way in range(WAYS):
            place = buckets[scratch[_BUCKETS, group] * WAYS + way]
            if place < first_place:
                break
            at = np.uint32(place) % capacity
            level = _level(records[at] ^ prints)
            if level >= _INDEXED[group] and (
                seed == 0
                or (
                    (labels[at] ^ seed) >> SECOND_BITS == 0
                    and labels[at] & LAST_SECOND >= first_second
                )
            ):
                scratch[_FOUND, group * WAYS + way] = level << 32 | records[at] & NO_TOKEN


@_inner
def _candidate(scratch: Rows, count: int, token: int) -> int:
    """The token's column among the candidates. A new one gets the column `count`."""
    for column in range(count):
        if scratch[TOKENS, column] == token:
            return column
    scratch[TOKENS, count] = token
    scratch[_VOTES, count] = scratch[_HIGHEST, count] = scratch[_HIGHEST + 1, count] = 0
    return count


@_inner
def _vote(scratch: Rows, reader: Any, vocab_size: int) -> int:
    """Find the candidates that may follow the tail, and return how many there are."""
    _sum_tail(scratch)
    count = 0
    for side in range(2):  # the history, and then the answers
        for at in range(_NUM_INDEXED * WAYS):
            scratch[_FOUND, at] = 0
        if side == 0 and reader[READS_HISTORY]:
            _look_up(scratch, reader, 0, 0)
        if side == 1 and reader[ANSWERS]:
            answers = _words(reader[ANSWERS])
            # Matches from a request's own scope replace its engine's at the same bucket entry.
            for at in range(SEEDS, SEEDS + NUM_SEEDS):
                if reader[at] and answers[ADDRESS]:
                    _look_up(scratch, answers, reader[at], answers[FIRST_SECOND])
        for own in range(_NUM_INDEXED):
            group = side * _NUM_INDEXED + own
            size = 0
            for way in range(WAYS):
                found = scratch[_FOUND, own * WAYS + way]
                if found and found & _HALF < vocab_size:
                    column = _candidate(scratch, count, found & _HALF)
                    count = max(count, column + 1)
                    is_latest = _widened(size == 0)
                    scratch[_VOTES, column] += 1 << 4 * group | is_latest << _LATEST_SHIFT + group
                    highest = scratch[_HIGHEST + side, column]
                    scratch[_HIGHEST + side, column] = max(highest, found >> 32)
                    size += 1
            scratch[_SIZES, group] = size
    return count


@_inner
def _kind(scratch: Rows, column: int, group: int) -> int:
    """The weight that a group gives a candidate. One past the groups: that for its matches."""
    if group == NUM_GROUPS:
        return LONGEST + scratch[_HIGHEST, column] * NUM_LEVELS + scratch[_HIGHEST + 1, column]
    votes = scratch[_VOTES, column]
    row = (group * (WAYS + 1) + scratch[_SIZES, group]) * (WAYS + 1) + (votes >> 4 * group & 15)
    return 2 * row + (votes >> _LATEST_SHIFT + group & 1)


@_inner
def _other_kind(scratch: Rows, count: int) -> int:
    in_history = in_answers = 0
    for column in range(count):
        in_history = max(in_history, scratch[_HIGHEST, column])
        in_answers = max(in_answers, scratch[_HIGHEST + 1, column])
    return OTHER + in_history * NUM_LEVELS + in_answers


@_inner
def _score(scratch: Rows, count: int, weights: Weights) -> None:
    for column in range(count):
        score = 0
        for group in range(NUM_GROUPS + 1):
            score += weights[_kind(scratch, column, group)]
        scratch[_SCORES, column] = score


@_inner
def _odds(below: int) -> int:
    return _widened(_ODDS[min(below, len(_ODDS) - 1)])


@_inner
def _best(scratch: Rows, count: int, weights: Weights) -> tuple[int, int]:
    """The likeliest candidate, or the lowest id among equals, and its chance out of 255."""
    _score(scratch, count, weights)
    best = 0
    scores = scratch[_SCORES]
    for column in range(1, count):
        is_lower = scratch[TOKENS, column] < scratch[TOKENS, best]
        if scores[column] + is_lower > scores[best]:
            best = column
    other = weights[_other_kind(scratch, count)]
    top = max(scores[best], other)
    total = _odds(top - other)
    for column in range(count):
        total += _odds(top - scores[column])
    return best, (255 * _odds(top - scores[best]) + total // 2) // total


@_entry
def append(
    readers: Rows, slots: Ints, counts: Ints, tokens: Tokens, max_capacity: int, scratch: Rows
) -> int:
    """Each history takes its count of the tokens, or none does: return a row that must grow."""
    for row in range(len(slots)):
        capacity = readers[slots[row], CAPACITY]
        is_full = readers[slots[row], ENTERED] + counts[row] > MAX_FILL * capacity
        if is_full and capacity < max_capacity:
            return row
    first = 0
    for row in range(len(slots)):
        reader = readers[slots[row]]
        records, buckets, _, num_buckets = _parts(reader)
        _load_tail(scratch, reader)
        for at in range(first, first + counts[row]):
            _sum_tail(scratch)
            place = reader[ENTERED]
            token = min(_widened(tokens[at]), NO_TOKEN)
            records[place & reader[CAPACITY] - 1] = _prints(scratch, 0, num_buckets) | token
            if place and reader[READS_HISTORY]:
                for group in range(_NUM_INDEXED):
                    _insert(buckets, scratch[_BUCKETS, group], place)
                _insert(buckets, _long_bucket(scratch, reader[CAPACITY]), place)
            _push(scratch, token)
            reader[ENTERED] += 1
        first += counts[row]
    return -1


@_entry
def describe(chunks: Rows, tokens: Tokens, num_buckets: int, entries: Rows, scratch: Rows) -> None:
    """Each chunk is a seed, a second, how many of its tokens only lead in, and how many it has."""
    first = count = 0
    for row in range(len(chunks)):
        seed, second, num_leading, length = chunks[row]
        for back in range(LONG_MATCH):
            scratch[_TAIL, back] = NO_TOKEN
        for at in range(length):
            token = min(_widened(tokens[first + at]), NO_TOKEN)
            if at >= num_leading:
                _sum_tail(scratch)
                entries[count, 0] = _prints(scratch, seed, num_buckets) | token
                entries[count, 1] = seed >> SECOND_BITS << SECOND_BITS | second
                entries[count, 2] = scratch[_BUCKETS, 0] | scratch[_BUCKETS, 1] << 32
                entries[count, 3] = scratch[_BUCKETS, 2] | scratch[_BUCKETS, 3] << 32
                count += 1
            _push(scratch, token)
        first += length


@_entry
def enter(answers: Ints, entries: Rows) -> None:
    records, buckets, labels, _ = _parts(answers)
    for row in range(len(entries)):
        place = answers[ENTERED]
        at = place % answers[CAPACITY]
        records[at] = entries[row, 0]
        labels[at] = entries[row, 1]
        for group in range(_NUM_INDEXED):
            _insert(buckets, entries[row, 2 + group // 2] >> group % 2 * 32 & _HALF, place)
        answers[ENTERED] += 1


@_entry
def draft(
    readers: Rows,
    slots: Ints,
    guess_lens: Ints,
    guesses: Tokens,
    guess_chances: Chances,
    vocab_size: int,
    weights: Weights,
    drafts: NDArray[np.uint32],  # out: [requests, k]
    chances: NDArray[np.uint8],  # out: the same
    outcomes: Rows,  # out: each draft's length, and where it came from
    scratch: Rows,
) -> None:
    first = 0
    for row in range(len(slots)):
        reader = readers[slots[row]]
        num_guessed = guess_lens[row]
        _load_tail(scratch, reader)
        outcomes[row, 0] = 0
        outcomes[row, 1] = FROM_HISTORY
        for place in range(drafts.shape[1]):
            token = -1
            chance = 0
            origin = FROM_GUESS
            if place < num_guessed and guesses[first + place] < vocab_size:
                token = _widened(guesses[first + place])
                chance = _widened(guess_chances[first + place])
            may_lose = chance * GUESS_ADVANTAGE < 255
            count = _vote(scratch, reader, min(vocab_size, NO_TOKEN)) if may_lose else 0
            if count:
                best, own_chance = _best(scratch, count, weights)
                if scratch[TOKENS, best] == token:
                    chance = max(chance, own_chance)
                elif token < 0 or own_chance > chance * GUESS_ADVANTAGE:
                    token = scratch[TOKENS, best]
                    chance = own_chance
                    num_guessed = 0
                    is_recalled = scratch[_HIGHEST + 1, best] > scratch[_HIGHEST, best]
                    origin = FROM_ANSWERS if is_recalled else FROM_HISTORY
            if token < 0:
                break
            if place == 0:
                outcomes[row, 1] = origin
            drafts[row, place] = token
            chances[row, place] = chance
            outcomes[row, 0] = place + 1
            _push(scratch, token)
        first += guess_lens[row]


@_inner
def _add_model(
    scratch: Rows, count: int, ids: Any, probs: Any, strengths: Any
) -> tuple[int, float]:
    """Make its tokens candidates too. Return their count, and the strength of any other token.

    A strength is a log-probability, over that of one token that the model has left out.
    """
    rest = least = 1.0
    for at in range(len(ids)):
        least = probs[at] if probs[at] > MIN_PROBABILITY else MIN_PROBABILITY  # it may be NaN
        rest -= least
    rest = max(rest, MIN_PROBABILITY)
    left_out = min(least, rest) / 4
    for column in range(MAX_CANDIDATES):
        strengths[column] = 0
    for at in range(len(ids) - 1, -1, -1):
        column = _candidate(scratch, count, ids[at])
        count = max(count, column + 1)
        probability = probs[at] if probs[at] > MIN_PROBABILITY else MIN_PROBABILITY
        strengths[column] = math.log(probability / left_out)
    return count, math.log(rest / left_out)


@_entry
def blend(
    readers: Rows,
    slots: Ints,  # -1 for a row that stays as it is
    tails: Rows,  # [LONG_MATCH, rows], the newest last
    vocab_size: int,
    weights: Weights,
    ids: Ids,  # in and out: a model's likeliest tokens, the best first
    probs: Probs,
    spare: Probs,  # [1, MAX_CANDIDATES]
    scratch: Rows,
) -> None:
    odds = spare[0]
    for row in range(len(slots)):
        if slots[row] < 0:
            continue
        for back in range(LONG_MATCH):
            scratch[_TAIL, back] = min(tails[LONG_MATCH - 1 - back, row], NO_TOKEN)
        num_found = _vote(scratch, readers[slots[row]], min(vocab_size, NO_TOKEN))
        if not num_found:
            continue
        count, strength = _add_model(scratch, num_found, ids[row], probs[row], odds)
        _score(scratch, count, weights)
        other = weights[_other_kind(scratch, count)] + weights[MODEL] * strength
        total = 1.0
        for column in range(count):
            score = scratch[_SCORES, column] + weights[MODEL] * odds[column]
            odds[column] = math.exp((score - other) / SCALE)
            total += odds[column]
        for rank in range(ids.shape[1]):
            best = 0
            for column in range(1, count):
                if odds[column] > odds[best]:
                    best = column
            ids[row, rank] = scratch[TOKENS, best]
            probs[row, rank] = odds[best] / total
            odds[best] = 0


@_entry
def explain(
    readers: Rows,
    slot: int,
    drafted: Tokens,
    ids: Ids,
    probs: Probs,
    kinds: Rows,
    spare: Probs,
    scratch: Rows,
) -> int:
    """For fitting: the weights of each candidate that may follow a draft, and of any other token.

    Return the number of candidates. `spare` gets the strengths, if there are `ids`.
    """
    _load_tail(scratch, readers[slot])
    for token in drafted:
        _push(scratch, token)
    count = _vote(scratch, readers[slot], NO_TOKEN)
    if count and len(ids):
        count, strength = _add_model(scratch, count, ids[0], probs[0], spare[0])
        spare[0, count] = strength
    for column in range(count):
        for group in range(NUM_GROUPS + 1):
            kinds[column, group] = _kind(scratch, column, group)
    kinds[count, 0] = _other_kind(scratch, count)
    return count
