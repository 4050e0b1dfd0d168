"""The host's form of the drafter, as loops that numba compiles.

`index` and `mixer` describe the rule, `host` owns the memory, and `kernels` is the GPU's form.

Each index is an array of its own, and one call serves hundreds of them, so the loops reach an index
through its address. Nothing here allocates or checks bounds. All working values are in `scratch`,
an array of SCRATCH_SHAPE that the caller provides.

To draft one token, `_vote` hashes the context, looks it up and lists the candidates, `_best` scores
them, and `_push` appends the winner to the context.
"""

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
    BUCKET_SIZE,
    ENTRY_BUCKETS,
    ENTRY_LABEL,
    ENTRY_RECORD,
    FINGERPRINT_BITS,
    FIRST_FINGERPRINT_SHIFT,
    FROM_ANSWERS,
    FROM_GUESS,
    FROM_HISTORY,
    HASH_FINALIZER,
    LAST_SECOND,
    LONG_MATCH,
    MAX_FILL,
    MAX_READ_KEYS,
    SECOND_BITS,
    TOKENS_PER_BUCKET,
    TOKENS_PER_LONG_BUCKET,
)
from starsd_vllm.drafting.mixer import (
    GUESS_ADVANTAGE,
    LEVEL_WEIGHTS_AT,
    MIN_PROBABILITY,
    MODEL_WEIGHT_AT,
    NUM_GROUPS,
    NUM_LEVELS,
    OTHER_WEIGHTS_AT,
    SCALE,
)
from starsd_vllm.protocol.tokens import NO_TOKEN

# An index is described by a *header* of three words: the address of its memory, its capacity in
# tokens, and the position that its next token will get. An address of 0 means that there is none.
ADDRESS, CAPACITY, ENTERED = range(3)
# The header of an index of answers has a fourth word, which is `Sweep.first_second`.
FIRST_SECOND = 3
ANSWERS_HEADER_WORDS = 4

# A slot's *state* begins with the header of its history's index. These words follow.
READS_HISTORY = 3  # whether matches in its own history vote
ANSWERS = 4  # the address of the header of the answers that it reads, or 0
READ_KEYS = 5  # the owner keys that it reads them with, as in `Labels.keys_read_by`
STATE_WORDS = READ_KEYS + MAX_READ_KEYS

# The columns of `draft`'s `outcomes`.
DRAFT_LEN, DRAFT_ORIGIN = range(2)

# The rows of `scratch`. The first two have a column for each token of the context, the last first.
_CONTEXT = 0
_SUMS = 1  # the hash's running total up to that token, without the key
_BUCKETS = 2  # by indexed level: the context's bucket
_MATCHES = 3  # by indexed level, then by rank in the bucket: level << 32 | token, or 0 for no match
_GROUP_SIZES = 4  # by group: how many matches vote
# The other rows have a column for each candidate.
TOKENS = 5
_VOTES = 6  # 4 bits for each group's votes, and above those a bit for each group's latest match
_HISTORY_LEVELS = 7  # the highest level among its matches in the history
_ANSWERS_LEVELS = 8  # the same in the answers
_SCORES = 9
_LATEST_SHIFT = 4 * NUM_GROUPS
# Each match may have a token of its own, and a draft model adds some more.
MAX_CANDIDATES = NUM_GROUPS * BUCKET_SIZE + 16
SCRATCH_SHAPE = (_SCORES + 1, MAX_CANDIDATES)

_LENGTHS = np.array(index.LENGTHS)
_INDEXED_LEVELS = np.array(index.INDEXED_LEVELS)
_MULTIPLIERS = np.array(index.MULTIPLIERS)
_ODDS = mixer.ODDS
_NUM_INDEXED = len(index.INDEXED_LEVELS)
_MAX_LEVEL = len(index.LENGTHS)
_LOW_HALF = (1 << 32) - 1
_FINGERPRINT_MASK = (1 << FINGERPRINT_BITS) - 1
_BUCKET_MASK = (1 << BUCKET_BITS) - 1

# The compiler finds each argument's type by the name in its annotation.
Ints = NDArray[np.int64]
Rows = NDArray[np.int64]
Weights = NDArray[np.int32]
Tokens = NDArray[np.uint32]
Confidences = NDArray[np.uint8]
Ids = NDArray[np.int32]
Probs = NDArray[np.float32]
_TYPES = {
    "Ints": numba.int64[::1],
    "Rows": numba.int64[:, ::1],
    "Weights": numba.int32[::1],
    "Tokens": numba.types.Array(numba.uint32, 1, "C", readonly=True),
    "Confidences": numba.types.Array(numba.uint8, 1, "C", readonly=True),
    "Ids": numba.int32[:, ::1],
    "Probs": numba.float32[:, ::1],
    "NDArray[np.uint32]": numba.uint32[:, ::1],
    "NDArray[np.uint8]": numba.uint8[:, ::1],
}
_COMPILER = Compiler(_TYPES, ["drafting/*.py", "protocol/scopes.py", "protocol/tokens.py"])
_inner = _COMPILER.inner
_entry = _COMPILER.entry

_int64: Any = np.int64
_int64_pointer = pointer_to(numba.int64)
_int32_pointer = pointer_to(numba.int32)


# Contexts and their hashes.


@_inner
def _load_context(scratch: Rows, state: Any) -> None:
    """Make the last LONG_MATCH tokens of a slot's history the context."""
    records = _int64_pointer(state[ADDRESS])
    length = state[ENTERED]
    mask = state[CAPACITY] - 1
    for back in range(LONG_MATCH):
        position = length - 1 - back
        scratch[_CONTEXT, back] = records[position & mask] & NO_TOKEN if position >= 0 else NO_TOKEN


@_inner
def _push(scratch: Rows, token: int) -> None:
    """Append a token to the context, which loses its oldest."""
    for back in range(LONG_MATCH - 1, 0, -1):
        scratch[_CONTEXT, back] = scratch[_CONTEXT, back - 1]
    scratch[_CONTEXT, 0] = min(token, NO_TOKEN)


@_inner
def _sum_context(scratch: Rows) -> None:
    """Fill `_SUMS`, which `_hash` reads, for the present context."""
    total = 0
    for back in range(LONG_MATCH):
        total += (scratch[_CONTEXT, back] + 1) * _MULTIPLIERS[back]
        scratch[_SUMS, back] = total


@_inner
def _hash(scratch: Rows, key: int, length: int) -> int:
    """The hash of the context's last `length` tokens."""
    total = scratch[_SUMS, length - 1] + key
    return (total ^ total >> 32) * HASH_FINALIZER


@_inner
def _bucket(scratch: Rows, key: int, length: int, num_buckets: int) -> int:
    """The bucket of the context's last `length` tokens."""
    bits = _hash(scratch, key, length) >> BUCKET_SHIFT & _BUCKET_MASK
    return bits * num_buckets >> BUCKET_BITS


@_inner
def _long_bucket(scratch: Rows, capacity: int) -> int:
    """The whole context's bucket in a history's index. Those buckets follow the short contexts'."""
    bucket = _bucket(scratch, 0, LONG_MATCH, capacity // TOKENS_PER_LONG_BUCKET)
    return capacity // TOKENS_PER_BUCKET + bucket


@_inner
def _hash_context(scratch: Rows, key: int, num_buckets: int) -> int:
    """Put the context's buckets in `_BUCKETS`, and return its fingerprints as a record has them."""
    fingerprints = _hash(scratch, key, 1) >> FIRST_FINGERPRINT_SHIFT << FIRST_FINGERPRINT_SHIFT
    for level in range(2, _MAX_LEVEL + 1):
        hashed = _hash(scratch, key, _LENGTHS[level - 1])
        top_bits = hashed >> (64 - FINGERPRINT_BITS) & _FINGERPRINT_MASK
        fingerprints |= top_bits << (FIRST_FINGERPRINT_SHIFT - FINGERPRINT_BITS * (level - 1))
    for group in range(_NUM_INDEXED):
        length = _LENGTHS[_INDEXED_LEVELS[group] - 1]
        scratch[_BUCKETS, group] = _bucket(scratch, key, length, num_buckets)
    return fingerprints


# Adding tokens to an index.


@_inner
def _parts(header: Any) -> tuple[Any, Any, Any, int]:
    """Pointers to an index's records, buckets and labels, and its number of buckets."""
    address = header[ADDRESS]
    capacity = header[CAPACITY]
    num_buckets = (capacity + TOKENS_PER_BUCKET - 1) // TOKENS_PER_BUCKET
    buckets = address + 8 * capacity  # A record has 8 bytes, and a position has 4.
    labels = buckets + 4 * BUCKET_SIZE * num_buckets
    return _int64_pointer(address), _int32_pointer(buckets), _int64_pointer(labels), num_buckets


@_inner
def _insert(buckets: Any, bucket: int, position: int) -> None:
    """Put a position at the front of a bucket, which loses its oldest."""
    first = bucket * BUCKET_SIZE
    for at in range(first + BUCKET_SIZE - 1, first, -1):
        buckets[at] = buckets[at - 1]
    buckets[first] = position


@_entry
def append(
    states: Rows,  # [slots, STATE_WORDS]
    slots: Ints,  # [rows]
    counts: Ints,  # [rows]: how many of the tokens belong to each row
    tokens: Tokens,  # [sum of counts]
    max_capacity: int,
    scratch: Rows,
) -> int:
    """Add new tokens to each row's history, and return -1.

    If some row's index would become too full and is smaller than `max_capacity`, add nothing to
    any, and return that row, so that the caller can enlarge its index and call again.
    """
    for row in range(len(slots)):
        capacity = states[slots[row], CAPACITY]
        is_full = states[slots[row], ENTERED] + counts[row] > MAX_FILL * capacity
        if is_full and capacity < max_capacity:
            return row
    first = 0
    for row in range(len(slots)):
        state = states[slots[row]]
        records, buckets, _, num_buckets = _parts(state)
        _load_context(scratch, state)
        for at in range(first, first + counts[row]):
            _sum_context(scratch)
            position = state[ENTERED]
            token = min(_int64(tokens[at]), NO_TOKEN)
            fingerprints = _hash_context(scratch, 0, num_buckets)
            records[position & (state[CAPACITY] - 1)] = fingerprints | token
            if position and state[READS_HISTORY]:
                for group in range(_NUM_INDEXED):
                    _insert(buckets, scratch[_BUCKETS, group], position)
                _insert(buckets, _long_bucket(scratch, state[CAPACITY]), position)
            _push(scratch, token)
            state[ENTERED] += 1
        first += counts[row]
    return -1


@_entry
def make_entries(
    chunks: Rows,  # [chunks, 4]: owner key, second, leading tokens, all tokens
    tokens: Tokens,  # the chunks' tokens, one chunk after another
    num_buckets: int,
    entries: Rows,  # out: [tokens that are not leading, ENTRY_WORDS]
    scratch: Rows,
) -> None:
    """Compute the entries for chunks of answers. A chunk's leading tokens serve only as context."""
    first = 0
    num_entries = 0
    for row in range(len(chunks)):
        key, second, num_leading, length = chunks[row]
        for back in range(LONG_MATCH):
            scratch[_CONTEXT, back] = NO_TOKEN
        for at in range(length):
            token = min(_int64(tokens[first + at]), NO_TOKEN)
            if at >= num_leading:
                _sum_context(scratch)
                fingerprints = _hash_context(scratch, key, num_buckets)
                entries[num_entries, ENTRY_RECORD] = fingerprints | token
                entries[num_entries, ENTRY_LABEL] = key >> SECOND_BITS << SECOND_BITS | second
                first_pair = scratch[_BUCKETS, 0] | scratch[_BUCKETS, 1] << 32
                second_pair = scratch[_BUCKETS, 2] | scratch[_BUCKETS, 3] << 32
                entries[num_entries, ENTRY_BUCKETS] = first_pair
                entries[num_entries, ENTRY_BUCKETS + 1] = second_pair
                num_entries += 1
            _push(scratch, token)
        first += length


@_entry
def enter(
    answers: Ints,  # [ANSWERS_HEADER_WORDS]
    entries: Rows,  # [tokens, ENTRY_WORDS]
) -> None:
    """Add entries to an index of answers. Once it is full, they overwrite its oldest records."""
    records, buckets, labels, _ = _parts(answers)
    for row in range(len(entries)):
        position = answers[ENTERED]
        at = position % answers[CAPACITY]
        records[at] = entries[row, ENTRY_RECORD]
        labels[at] = entries[row, ENTRY_LABEL]
        for group in range(_NUM_INDEXED):
            pair = entries[row, ENTRY_BUCKETS + group // 2]
            _insert(buckets, pair >> (group % 2 * 32) & _LOW_HALF, position)
        answers[ENTERED] += 1


# Finding matches, and counting their votes.


@_inner
def _level(difference: int) -> int:
    """How many fingerprints agree, from the first on, given the XOR of two records."""
    level = 0
    for n in range(_MAX_LEVEL):
        level += difference >> (FIRST_FINGERPRINT_SHIFT - FINGERPRINT_BITS * n) == 0
    return level


@_inner
def _look_up_long(scratch: Rows, state: Any, fingerprints: int, first_position: int) -> bool:
    """Put a history's long matches into all its groups in `_MATCHES`. Return whether it has any."""
    records, buckets, _, _ = _parts(state)
    first = _long_bucket(scratch, state[CAPACITY]) * BUCKET_SIZE
    has_match = False
    for rank in range(BUCKET_SIZE):
        position = buckets[first + rank]
        if position < first_position:
            break
        record = records[position & (state[CAPACITY] - 1)]
        if _level(record ^ fingerprints) == _MAX_LEVEL:
            has_match = True
            for group in range(_NUM_INDEXED):
                scratch[_MATCHES, group * BUCKET_SIZE + rank] = _MAX_LEVEL << 32 | record & NO_TOKEN
    return has_match


@_inner
def _look_up(scratch: Rows, header: Any, key: int, first_second: int) -> None:
    """Put the context's matches in one index into `_MATCHES`, and leave its other columns alone.

    A key of 0 means that the index is a history's.
    """
    records, buckets, labels, num_buckets = _parts(header)
    fingerprints = _hash_context(scratch, key, num_buckets)
    capacity = np.uint32(header[CAPACITY])
    is_history = key == 0
    # A history's positions count only while its ring still has their records. So it makes no
    # difference whether the overwritten start of a long history was ever entered.
    first_position = max(header[ENTERED] - header[CAPACITY], 1) if is_history else 1
    if is_history and _look_up_long(scratch, header, fingerprints, first_position):
        return
    for group in range(_NUM_INDEXED):
        for rank in range(BUCKET_SIZE):
            position = buckets[scratch[_BUCKETS, group] * BUCKET_SIZE + rank]
            if position < first_position:
                break
            at = np.uint32(position) % capacity
            level = _level(records[at] ^ fingerprints)
            if level < _INDEXED_LEVELS[group]:
                continue
            if not is_history:
                has_owner = (labels[at] ^ key) >> SECOND_BITS == 0
                if not has_owner or labels[at] & LAST_SECOND < first_second:
                    continue
            scratch[_MATCHES, group * BUCKET_SIZE + rank] = level << 32 | records[at] & NO_TOKEN


@_inner
def _candidate(scratch: Rows, num_candidates: int, token: int) -> int:
    """The token's column among the candidates. A new token gets the column `num_candidates`."""
    for column in range(num_candidates):
        if scratch[TOKENS, column] == token:
            return column
    scratch[TOKENS, num_candidates] = token
    scratch[_VOTES, num_candidates] = 0
    scratch[_HISTORY_LEVELS, num_candidates] = 0
    scratch[_ANSWERS_LEVELS, num_candidates] = 0
    return num_candidates


@_inner
def _vote(scratch: Rows, state: Any, vocab_size: int) -> int:
    """List the candidates that may follow the context, with their votes. Return their number."""
    _sum_context(scratch)
    num_candidates = 0
    for side in range(2):  # 0 is the history, and 1 is the answers
        for at in range(_NUM_INDEXED * BUCKET_SIZE):
            scratch[_MATCHES, at] = 0
        if side == 0 and state[READS_HISTORY]:
            _look_up(scratch, state, 0, 0)
        if side == 1 and state[ANSWERS]:
            answers = _int64_pointer(state[ANSWERS])
            # The widest owner comes first. So a match from a request's own scope replaces one from
            # its engine's scope that has the same group and rank.
            for at in range(READ_KEYS, READ_KEYS + MAX_READ_KEYS):
                if state[at] and answers[ADDRESS]:
                    _look_up(scratch, answers, state[at], answers[FIRST_SECOND])

        levels_row = _HISTORY_LEVELS + side
        for group_in_side in range(_NUM_INDEXED):
            group = side * _NUM_INDEXED + group_in_side
            group_size = 0
            for rank in range(BUCKET_SIZE):
                match = scratch[_MATCHES, group_in_side * BUCKET_SIZE + rank]
                token = match & _LOW_HALF
                if match and token < vocab_size:
                    column = _candidate(scratch, num_candidates, token)
                    num_candidates = max(num_candidates, column + 1)
                    is_latest = _int64(group_size == 0)
                    vote = 1 << (4 * group) | is_latest << (_LATEST_SHIFT + group)
                    scratch[_VOTES, column] += vote
                    scratch[levels_row, column] = max(scratch[levels_row, column], match >> 32)
                    group_size += 1
            scratch[_GROUP_SIZES, group] = group_size
    return num_candidates


# Scoring the candidates.


@_inner
def _weight_index(scratch: Rows, column: int, group: int) -> int:
    """Which weight a group adds to a candidate's score. Group NUM_GROUPS stands for its levels."""
    if group == NUM_GROUPS:
        history_level = scratch[_HISTORY_LEVELS, column]
        answers_level = scratch[_ANSWERS_LEVELS, column]
        return LEVEL_WEIGHTS_AT + history_level * NUM_LEVELS + answers_level
    votes = scratch[_VOTES, column]
    num_votes = votes >> (4 * group) & 15
    has_latest = votes >> (_LATEST_SHIFT + group) & 1
    # The flat index of [group, size, num_votes, has_latest] in `mixer.VOTES_SHAPE`.
    by_size = group * (BUCKET_SIZE + 1) + scratch[_GROUP_SIZES, group]
    return 2 * (by_size * (BUCKET_SIZE + 1) + num_votes) + has_latest


@_inner
def _other_weight_index(scratch: Rows, num_candidates: int) -> int:
    """Which weight is the score of all the tokens that are no candidate."""
    history_level = 0
    answers_level = 0
    for column in range(num_candidates):
        history_level = max(history_level, scratch[_HISTORY_LEVELS, column])
        answers_level = max(answers_level, scratch[_ANSWERS_LEVELS, column])
    return OTHER_WEIGHTS_AT + history_level * NUM_LEVELS + answers_level


@_inner
def _score(scratch: Rows, num_candidates: int, weights: Weights) -> None:
    """Fill `_SCORES`."""
    for column in range(num_candidates):
        score = 0
        for group in range(NUM_GROUPS + 1):
            score += weights[_weight_index(scratch, column, group)]
        scratch[_SCORES, column] = score


@_inner
def _odds(gap: int) -> int:
    """The odds of a score that lies `gap` below the highest."""
    return _int64(_ODDS[min(gap, len(_ODDS) - 1)])


@_inner
def _best(scratch: Rows, num_candidates: int, weights: Weights) -> tuple[int, int]:
    """The likeliest candidate's column, and its confidence. Among equals, the lowest id wins."""
    _score(scratch, num_candidates, weights)
    best = 0
    scores = scratch[_SCORES]
    for column in range(1, num_candidates):
        wins_tie = scratch[TOKENS, column] < scratch[TOKENS, best]
        if scores[column] + wins_tie > scores[best]:
            best = column
    other_score = weights[_other_weight_index(scratch, num_candidates)]
    top_score = max(scores[best], other_score)
    total = _odds(top_score - other_score)
    for column in range(num_candidates):
        total += _odds(top_score - scores[column])
    return best, (255 * _odds(top_score - scores[best]) + total // 2) // total


@_entry
def draft(
    states: Rows,  # [slots, STATE_WORDS]
    slots: Ints,  # [rows]
    guess_lens: Ints,  # [rows]
    guesses: Tokens,  # [sum of guess_lens]: the tokens that are expected to follow each history
    guess_confidences: Confidences,  # [sum of guess_lens]
    vocab_size: int,
    weights: Weights,  # [NUM_WEIGHTS]
    drafts: NDArray[np.uint32],  # out: [rows, k]
    confidences: NDArray[np.uint8],  # out: [rows, k]
    outcomes: Rows,  # out: [rows, 2]: each draft's length and origin
    scratch: Rows,
) -> None:
    """Draft up to k tokens for each row.

    A draft follows its guess until the drafter's own token is more than GUESS_ADVANTAGE times as
    likely, and the rest of the guess is then dropped. The draft ends where neither has a token.
    """
    first = 0
    for row in range(len(slots)):
        state = states[slots[row]]
        num_guessed = guess_lens[row]
        _load_context(scratch, state)
        outcomes[row, DRAFT_LEN] = 0
        outcomes[row, DRAFT_ORIGIN] = FROM_HISTORY
        for position in range(drafts.shape[1]):
            token = -1
            confidence = 0
            origin = FROM_GUESS
            if position < num_guessed and guesses[first + position] < vocab_size:
                token = _int64(guesses[first + position])
                confidence = _int64(guess_confidences[first + position])
            num_candidates = 0
            if confidence * GUESS_ADVANTAGE < 255:  # Otherwise no candidate could beat the guess.
                num_candidates = _vote(scratch, state, min(vocab_size, NO_TOKEN))
            if num_candidates:
                best, own_confidence = _best(scratch, num_candidates, weights)
                if scratch[TOKENS, best] == token:
                    confidence = max(confidence, own_confidence)
                elif token < 0 or own_confidence > confidence * GUESS_ADVANTAGE:
                    token = scratch[TOKENS, best]
                    confidence = own_confidence
                    num_guessed = 0
                    from_answers = scratch[_ANSWERS_LEVELS, best] > scratch[_HISTORY_LEVELS, best]
                    origin = FROM_ANSWERS if from_answers else FROM_HISTORY
            if token < 0:
                break
            if position == 0:
                outcomes[row, DRAFT_ORIGIN] = origin
            drafts[row, position] = token
            confidences[row, position] = confidence
            outcomes[row, DRAFT_LEN] = position + 1
            _push(scratch, token)
        first += guess_lens[row]


# Blending the votes with a draft model's probabilities.


@_inner
def _add_model(
    scratch: Rows,
    num_candidates: int,
    ids: Any,  # [n]: the model's likeliest tokens, the best first
    probs: Any,  # [n]
    strengths: Any,  # out: [MAX_CANDIDATES]
) -> tuple[int, float]:
    """Add a model's tokens to the candidates, and give every candidate a strength.

    A *strength* is the logarithm of the model's probability over the probability that is assumed
    for one token that the model has not listed. So such a token has the strength 0.

    Return the new number of candidates, and the strength of all unlisted tokens together.
    """
    rest = 1.0
    least = 1.0
    for at in range(len(ids)):
        # Unlike `max`, this comparison also replaces a NaN.
        least = probs[at] if probs[at] > MIN_PROBABILITY else MIN_PROBABILITY
        rest -= least
    rest = max(rest, MIN_PROBABILITY)
    unlisted = min(least, rest) / 4
    for column in range(MAX_CANDIDATES):
        strengths[column] = 0
    for at in range(len(ids) - 1, -1, -1):
        column = _candidate(scratch, num_candidates, ids[at])
        num_candidates = max(num_candidates, column + 1)
        probability = probs[at] if probs[at] > MIN_PROBABILITY else MIN_PROBABILITY
        strengths[column] = math.log(probability / unlisted)
    return num_candidates, math.log(rest / unlisted)


@_entry
def blend(
    states: Rows,  # [slots, STATE_WORDS]
    slots: Ints,  # [rows]: -1 for a row that is to stay as it is
    contexts: Rows,  # [LONG_MATCH, rows]: the tokens before each row's next one, the newest last
    vocab_size: int,
    weights: Weights,  # [NUM_WEIGHTS]
    ids: Ids,  # in and out: [rows, n]: the likeliest next tokens, the best first
    probs: Probs,  # in and out: [rows, n]
    float_scratch: Probs,  # [1, MAX_CANDIDATES]
    scratch: Rows,
) -> None:
    """Replace a model's likeliest tokens with the likeliest by the model and the votes together.

    A row for which the indexes have no match stays as it is.
    """
    strengths = float_scratch[0]
    odds = strengths  # Each candidate's odds overwrite its strength.
    for row in range(len(slots)):
        if slots[row] < 0:
            continue
        for back in range(LONG_MATCH):
            scratch[_CONTEXT, back] = min(contexts[LONG_MATCH - 1 - back, row], NO_TOKEN)
        num_voted = _vote(scratch, states[slots[row]], min(vocab_size, NO_TOKEN))
        if not num_voted:
            continue
        count, other_strength = _add_model(scratch, num_voted, ids[row], probs[row], strengths)
        _score(scratch, count, weights)
        other_weight = weights[_other_weight_index(scratch, count)]
        other_score = other_weight + weights[MODEL_WEIGHT_AT] * other_strength
        total = 1.0  # All odds are relative to those of the tokens that are no candidate.
        for column in range(count):
            score = scratch[_SCORES, column] + weights[MODEL_WEIGHT_AT] * strengths[column]
            odds[column] = math.exp((score - other_score) / SCALE)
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
    states: Rows,  # [slots, STATE_WORDS]
    slot: int,
    drafted: Tokens,  # tokens that follow the slot's history
    ids: Ids,  # [1, n]: a model's likeliest next tokens. With no model, [0, n].
    probs: Probs,  # as `ids`
    weight_indices: Rows,  # out: [MAX_CANDIDATES, NUM_GROUPS + 1]
    strengths: Probs,  # out: [1, MAX_CANDIDATES], only with a model
    scratch: Rows,  # out: the candidates, in the row TOKENS
) -> int:
    """Say which weights make up each candidate's score after `drafted`, for fitting the weights.

    Return the number of candidates. The entry after the last candidate's, in `weight_indices` and
    in `strengths`, is for all other tokens. It has only one weight.
    """
    _load_context(scratch, states[slot])
    for token in drafted:
        _push(scratch, token)
    count = _vote(scratch, states[slot], NO_TOKEN)
    if count and len(ids):
        count, other_strength = _add_model(scratch, count, ids[0], probs[0], strengths[0])
        strengths[0, count] = other_strength
    for column in range(count):
        for group in range(NUM_GROUPS + 1):
            weight_indices[column, group] = _weight_index(scratch, column, group)
    weight_indices[count, 0] = _other_weight_index(scratch, count)
    return count
