"""Translates from the target's tokens to the model's.

`translate_history` handles a whole history, when its session opens. `update` handles each step's
new tokens, and the drafts that the engine is verifying. `translator.py` explains loose tokens and
the overhang.

A `guess` is one GUESS of `trees/state.py`. Most helpers pass their text and its tokens on in the
pair's scratch space, `pair.text` and `pair.tokens`.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.drafting.index import HASH_FINALIZER, power_of_two
from starsd_vllm.protocol.messages import MAX_DRAFT_LEN, MAX_UPDATE_TOKENS
from starsd_vllm.sources.interface import Counts, Slots
from starsd_vllm.sources.translation.encoder import (
    Text,
    Tokens,
    encode,
    length_of,
    spell,
    spell_end,
)
from starsd_vllm.sources.translation.pair import (
    MAX_LOOSE,
    Pair,
    always_splits,
    encode_for_model,
    entry,
    inner,
    spell_all,
    text_len,
)
from starsd_vllm.sources.trees import guesses, sessions
from starsd_vllm.sources.trees.state import NONE, Record, State

# Of a longer history, only the end is translated. This much holds the service up for a few
# milliseconds if it is English, and for up to 50 if it is Chinese, which takes many merges.
MAX_HISTORY_BYTES = 1 << 19
# A history's last segment has at least this many of the target's tokens, so that all loose tokens
# come from that segment.
LAST_SEGMENT_LEN = 4
# The cache of segments has a row for every so many tokens of the history.
TOKENS_PER_CACHE_ROW = 4
# A row has the hash of a segment's tokens, and where in the output its translation starts and ends.
HASH, START, END, NUM_CACHE_FIELDS = range(4)

# A session's `token_ratio` is a running mean over about this many of the target's tokens.
RATIO_TOKENS = 24
# The rows of the array that `update` fills. For each session they have the number of tokens that
# have settled, or NONE if it failed, and then the start and the length of its translated draft.
SETTLED_COUNTS, DRAFT_STARTS, DRAFT_LENGTHS, NUM_STEP_FIELDS = range(4)

_int64: Any = np.int64


# A whole history


def translate_history(
    pair: Pair, history: Tokens, num_cached: int
) -> tuple[NDArray[np.uint32], int, int]:
    """Translate a history, of which the engine had the first `num_cached` tokens in its cache.

    Return the model's tokens, which begin with its start token. Also return how many at the end are
    loose, and how many at the start depend on nothing but the cached tokens.
    """
    max_bytes = min(text_len(len(history)), MAX_HISTORY_BYTES)
    tokens = np.empty(1 + max_bytes, np.uint32)
    tokens[0] = pair.start_id
    text = np.empty(max_bytes, np.uint8)
    num_rows = power_of_two(len(history) // TOKENS_PER_CACHE_ROW + 1)
    segment_cache = np.zeros((num_rows, NUM_CACHE_FIELDS), np.int64)
    count, num_loose, num_from_cached = _translate_segments(
        pair, history, num_cached, text, segment_cache, tokens[1:]
    )
    return tokens[: 1 + count], num_loose, 1 + num_from_cached


@inner
def _translate_segment(
    pair: Pair,
    segment: Tokens,  # [any number], the target's
    text: Text,  # scratch space: [more than the segment's bytes]
    out: Tokens,  # out: [at least the segment's bytes], the model's
) -> tuple[int, int]:
    """Return the number of the model's tokens, and how many of them have settled."""
    size = 0
    for token in segment:
        size = spell(pair.target, token, pair.model, text, size)
    return encode_for_model(pair, text, size, out)


@entry
def _translate_segments(
    pair: Pair,
    history: Tokens,  # [any number], the target's
    num_cached: int,
    text: Text,  # scratch space: [max bytes]. Of a longer history, only the end is translated.
    segment_cache: NDArray[np.int64],  # zeroed scratch space: [a power of two, NUM_CACHE_FIELDS]
    tokens: Tokens,  # out: [max bytes], the model's
) -> tuple[int, int, int]:
    """The loop of `translate_history`. Return the number of tokens, and that function's two counts.

    A coding agent sends tens of thousands of tokens for each short answer, so this has to be quick.
    The history is cut into *segments*, wherever the model's tokenizer splits no matter what comes
    before or after. Most segments are one word, and a long text repeats most of its words. So each
    segment is encoded once, and its repeats are copied. The cache lasts only for this call.
    """
    start = len(history)
    size = 0
    while start and size + length_of(pair.target, history[start - 1]) < len(text):
        start -= 1
        size += length_of(pair.target, history[start])

    count = 0
    num_from_cached = 0
    hashed = 0  # of history[start:end]
    for end in range(start + 1, len(history) + 1 - LAST_SEGMENT_LEN):
        hashed = (hashed + _int64(history[end - 1]) + 1) * HASH_FINALIZER
        hashed ^= hashed >> 32
        if not always_splits(pair, history[end - 1], history[end]):
            continue
        row = segment_cache[hashed & (len(segment_cache) - 1)]
        if row[HASH] == hashed:
            for earlier in range(row[START], row[END]):
                tokens[count] = tokens[earlier]
                count += 1
        else:
            row[HASH] = hashed
            row[START] = count
            count += _translate_segment(pair, history[start:end], text, tokens[count:])[0]
            row[END] = count
        # The token after the segment has decided where it ends, so that one must be cached too.
        if end < num_cached:
            num_from_cached = count
        start = end
        hashed = 0

    num_last, num_settled = _translate_segment(pair, history[start:], text, tokens[count:])
    return count + num_last, num_last - num_settled, num_from_cached


# A step's new tokens and drafts


@inner
def _spell_loose(state: State, pair: Pair, slot: int) -> int:
    """Put the bytes of the window's loose tokens in `pair.text`. Count all but the overhang."""
    window = state.windows[slot]
    size = 0
    for index in range(window.length - window.num_loose, window.length):
        size = spell(pair.model, state.tokens[slot, index], pair.model, pair.text, size)
    return size - state.sessions[slot].overhang


@inner
def _num_unchanged(state: State, pair: Pair, slot: int, count: int) -> int:
    """With how many of the window's loose tokens the first `count` of `pair.tokens` begin."""
    window = state.windows[slot]
    first_loose = window.length - window.num_loose
    for i in range(min(window.num_loose, count)):
        if state.tokens[slot, first_loose + i] != pair.tokens[i]:
            return i
    return min(window.num_loose, count)


@inner
def _unsettled_token(state: State, slot: int, guess: Record, i: int) -> int:
    """Token number i of the window's loose tokens followed by the guess's."""
    window = state.windows[slot]
    position = i - window.num_loose
    if position < 0:
        return state.tokens[slot, window.length + position]
    return guess.tokens[position, 0]


@inner
def _could_follow(pair: Pair, last_target_token: int, model_token: int, overhang: int) -> bool:
    """Whether the target would have said its last token, had this overhang been coming next.

    After " the", a guess of " they" is wrong, since the target would have said " they" at once.
    After " Pyth", " Pythagorean" may well be right.
    """
    size = spell(pair.target, last_target_token, pair.target, pair.spare_text, 0)
    size = spell_end(pair.model, model_token, overhang, pair.target, pair.spare_text, size)
    count = encode(pair.target, pair.spare_text, size, pair.spare_tokens)[0]
    return bool(count and pair.spare_tokens[0] == last_target_token)


@inner
def _cover(
    state: State, pair: Pair, slot: int, guess: Record, size: int, num_settled: int
) -> tuple[int, int]:
    """Check whether the loose tokens and then this guess begin with `size` bytes of `pair.text`.

    They must also begin with the `num_settled` first of `pair.tokens`, and leave at most MAX_LOOSE
    after those. Return how many tokens cover the bytes, or NONE, and the last token's overhang.
    """
    num_known = state.windows[slot].num_loose + guess.length
    offset = 0
    for i in range(min(num_known, num_settled + MAX_LOOSE)):
        token = _unsettled_token(state, slot, guess, i)
        length = length_of(pair.model, token)
        if not length or (i < num_settled and token != pair.tokens[i]):
            return NONE, 0
        for byte in range(min(length, size - offset)):
            if pair.model.joined[pair.model.starts[token] + byte] != pair.text[offset + byte]:
                return NONE, 0
        offset += length
        if offset >= size:
            return i + 1, offset - size
    return NONE, 0


@inner
def _adopt_guess(
    state: State, pair: Pair, slot: int, size: int, num_settled: int, last_target_token: int
) -> tuple[int, int]:
    """If a guess foresaw `pair.text`, put that guess's tokens in `pair.tokens`.

    The model may know better than the encoder how the end of a text will be split. And the session
    can go on from a guess only if the window has that guess's own tokens. Return as `_cover` does.
    """
    for number in range(1 + state.sessions[slot].num_branches):
        guess = guesses.live_guess(state, slot, number)
        count, overhang = _cover(state, pair, slot, guess, size, num_settled)
        if count == NONE:
            continue
        if overhang:
            model_token = _unsettled_token(state, slot, guess, count - 1)
            if not _could_follow(pair, last_target_token, model_token, overhang):
                continue
        for i in range(num_settled, count):
            pair.tokens[i] = _unsettled_token(state, slot, guess, i)
        return count, overhang
    return NONE, 0


@inner
def _commit(
    state: State,
    pair: Pair,
    slot: int,
    new: Tokens,  # [at least 1], the target's
) -> int:
    """Add the target's new tokens to the session's window, and apply them to its guesses.

    Return how many of the model's tokens have settled, which are the first of `pair.tokens`. If the
    text is too long for one step, change nothing and return NONE.
    """
    window = state.windows[slot]
    session = state.sessions[slot]
    size = _spell_loose(state, pair, slot)
    size, is_whole = spell_all(pair, new, pair.text, size)
    count, num_settled = encode_for_model(pair, pair.text, size, pair.tokens)
    num_guessed, overhang = _adopt_guess(state, pair, slot, size, num_settled, new[-1])
    if num_guessed != NONE:
        count = num_guessed
    if not is_whole or count > MAX_UPDATE_TOKENS:
        return NONE

    # The `count` tokens replace the window's loose ones.
    first_loose = window.length - window.num_loose
    old_length = window.length
    num_valid = first_loose + _num_unchanged(state, pair, slot, count)
    for i in range(count):
        state.tokens[slot, first_loose + i] = pair.tokens[i]
    window.length = first_loose + count
    window.num_loose = count - num_settled
    window.num_committed += len(new)
    session.overhang = overhang
    session.last_token = new[-1]

    num_added = window.length - old_length
    surplus = num_added - session.token_ratio * len(new)
    session.token_ratio += surplus / (RATIO_TOKENS + len(new))
    if num_valid < old_length:
        sessions.retract(state, slot, num_valid)
    elif num_added:
        guesses.commit(state, slot, num_added)
    return num_settled


@inner
def _translate_draft(
    state: State,
    pair: Pair,
    slot: int,
    draft: Tokens,  # [at least 1], the target's
    out: Tokens,  # out: [at least MAX_DRAFT_LEN], the model's
) -> int:
    """Translate a draft as a continuation of the session's window, and return its length.

    A draft that would change the window's loose tokens agrees with no guess, and gets the length 0.
    """
    session = state.sessions[slot]
    # Where the tokenizer always splits before the draft, the loose tokens need not be encoded too.
    stands_alone = not session.overhang and always_splits(pair, session.last_token, draft[0])
    size = 0 if stands_alone else _spell_loose(state, pair, slot)
    size = spell_all(pair, draft, pair.text, size)[0]
    count = encode(pair.model, pair.text, size, pair.tokens)[0]
    num_loose = 0 if stands_alone else state.windows[slot].num_loose
    if num_loose and _num_unchanged(state, pair, slot, count) < num_loose:
        return 0
    length = min(count - num_loose, MAX_DRAFT_LEN)
    for position in range(length):
        out[position] = pair.tokens[num_loose + position]
    return length


@entry
def update(
    state: State,
    pair: Pair,
    slots: Slots,  # [sessions]
    k: int,  # in the target's tokens
    counts: Counts,  # [sessions]: how many new tokens each history has
    ends: Counts,  # [sessions]: where those end in `tokens`
    tokens: Tokens,  # [any number], the target's
    draft_starts: Counts,  # [sessions]: where each draft begins in `drafts`
    draft_lengths: Counts,  # [sessions]: NONE if the engine has no draft yet
    drafts: Tokens,  # [any number], the target's
    per_session: NDArray[np.int64],  # out: [NUM_STEP_FIELDS, sessions]
    settled: Tokens,  # out: [sessions * MAX_UPDATE_TOKENS], the newly settled tokens, joined
    model_drafts: Tokens,  # out: [sessions * MAX_DRAFT_LEN], the drafts in the model's tokens
) -> tuple[int, int, float]:
    """Apply one engine's step to its sessions' windows and guesses, and translate its drafts.

    Return the length used of `settled`, the number of sessions whose text was too long for one
    step, and the other sessions' mean `token_ratio`.
    """
    num_settled = 0
    num_failed = 0
    total_ratio = 0.0
    for i, slot in enumerate(slots):
        count = 0
        if counts[i]:
            count = _commit(state, pair, slot, tokens[ends[i] - counts[i] : ends[i]])
        per_session[SETTLED_COUNTS, i] = count
        if count == NONE:
            num_failed += 1
            continue
        for j in range(count):
            settled[num_settled] = pair.tokens[j]
            num_settled += 1

        state.sessions[slot].engine_k = k
        total_ratio += state.sessions[slot].token_ratio
        start = i * MAX_DRAFT_LEN
        length = draft_lengths[i]
        if length > 0:
            draft = drafts[draft_starts[i] : draft_starts[i] + length]
            length = _translate_draft(state, pair, slot, draft, model_drafts[start:])
        per_session[DRAFT_STARTS, i] = start
        per_session[DRAFT_LENGTHS, i] = length
    return num_settled, num_failed, total_ratio / max(len(slots) - num_failed, 1)
