"""From the target's tokens to the model's: each step's new tokens, and its drafts.

Translates a whole history, when its session opens.

A coding agent sends tens of thousands of tokens for each short answer, so this has to be quick. The
history is cut into *segments*, at the places where the model's tokenizer splits whatever comes
before or after. Most segments are one word, and a long text repeats most of its words. So each is
encoded once, and is then found again by its tokens. That table ends with the call.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.drafting.index import MIXER, power_of_two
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
    entry,
    inner,
    spell_all,
    text_len,
)
from starsd_vllm.sources.trees import guesses, sessions
from starsd_vllm.sources.trees.state import NONE, Record, State

# A session's `stretch` remembers about this many of the target's tokens.
STRETCH_TOKENS = 24
# The rows of the array that `update` fills.
SETTLED_COUNTS, DRAFT_STARTS, DRAFT_LENGTHS, NUM_STEP_FIELDS = range(4)


@inner
def _loose_text(state: State, pair: Pair, slot: int) -> int:
    """Put the committed bytes of the window's loose tokens in `pair.text`. Return their number."""
    window = state.windows[slot]
    size = 0
    for index in range(window.length - window.num_loose, window.length):
        size = spell(pair.model, state.tokens[slot, index], pair.model, pair.text, size)
    return size - state.sessions[slot].overhang


@inner
def _num_kept(state: State, pair: Pair, slot: int, count: int) -> int:
    """How many of the window's loose tokens are the first of the `count` in `pair.tokens`."""
    window = state.windows[slot]
    first = window.length - window.num_loose
    for at in range(min(window.num_loose, count)):
        if state.tokens[slot, first + at] != pair.tokens[at]:
            return at
    return min(window.num_loose, count)


@inner
def _token_with(state: State, slot: int, guess: Record, at: int) -> int:
    """Counting from the window's first loose token, and going on with this guess."""
    window = state.windows[slot]
    place = at - window.num_loose
    if place < 0:
        return state.tokens[slot, window.length + place]
    return guess.tokens[place, 0]


@inner
def _could_follow(pair: Pair, last: int, token: int, overhang: int) -> bool:
    """Whether the target would have ended its `last` token, had this overhang been coming.

    After " the", a guess of " they" is wrong. After " Pyth", " Pythagorean" may well be right.
    """
    size = spell(pair.target, last, pair.target, pair.spare_text, 0)
    size = spell_end(pair.model, token, overhang, pair.target, pair.spare_text, size)
    count = encode(pair.target, pair.spare_text, size, pair.spare_tokens)[0]
    return bool(count and pair.spare_tokens[0] == last)


@inner
def _cover(
    state: State, pair: Pair, slot: int, guess: Record, size: int, num_settled: int
) -> tuple[int, int]:
    """How many tokens it takes this guess to spell `pair.text`, or NONE, and their overhang."""
    num_known = state.windows[slot].num_loose + guess.length
    offset = 0
    for at in range(min(num_known, num_settled + MAX_LOOSE)):
        token = _token_with(state, slot, guess, at)
        length = length_of(pair.model, token)
        if not length or (at < num_settled and token != pair.tokens[at]):
            return NONE, 0
        for byte in range(min(length, size - offset)):
            if pair.model.joined[pair.model.starts[token] + byte] != pair.text[offset + byte]:
                return NONE, 0
        offset += length
        if offset >= size:
            return at + 1, offset - size
    return NONE, 0


@inner
def _take_guess(
    state: State, pair: Pair, slot: int, size: int, num_settled: int, last: int
) -> tuple[int, int]:
    """If a guess foresaw the text, put its tokens in `pair.tokens`. Return as `_cover` does.

    The model may know better than the encoder how the end of a text will be split. And only with
    the guess's own tokens can the session go on from that guess.
    """
    for number in range(1 + state.sessions[slot].num_branches):
        guess = guesses.numbered(state, slot, number)
        count, overhang = _cover(state, pair, slot, guess, size, num_settled)
        if count == NONE:
            continue
        if overhang:
            token = _token_with(state, slot, guess, count - 1)
            if not _could_follow(pair, last, token, overhang):
                continue
        for at in range(num_settled, count):
            pair.tokens[at] = _token_with(state, slot, guess, at)
        return count, overhang
    return NONE, 0


@inner
def _commit(state: State, pair: Pair, slot: int, new: Tokens) -> int:
    """Return how many of `pair.tokens` have settled, or NONE if they are too many for a step."""
    window = state.windows[slot]
    session = state.sessions[slot]
    size, is_whole = spell_all(pair, new, pair.text, _loose_text(state, pair, slot))
    count, num_settled = encode(pair.model, pair.text, size, pair.tokens)
    num_settled = max(num_settled, count - MAX_LOOSE)
    num_guessed, overhang = _take_guess(state, pair, slot, size, num_settled, new[-1])
    if num_guessed != NONE:
        count = num_guessed
    if not is_whole or count > MAX_UPDATE_TOKENS:
        return NONE

    first = window.length - window.num_loose
    old_length = window.length
    num_valid = first + _num_kept(state, pair, slot, count)
    for at in range(count):
        state.tokens[slot, first + at] = pair.tokens[at]
    window.length = first + count
    window.num_loose = count - num_settled
    window.num_committed += len(new)
    session.overhang = overhang
    session.last_token = new[-1]
    num_added = window.length - old_length
    session.stretch += (num_added - session.stretch * len(new)) / (STRETCH_TOKENS + len(new))
    if num_valid < old_length:
        sessions.retract(state, slot, num_valid)
    elif num_added:
        guesses.commit(state, slot, num_added)
    return num_settled


@inner
def _translate_draft(state: State, pair: Pair, slot: int, draft: Tokens, out: Tokens) -> int:
    """Return the length of `out`. A draft that changes the loose tokens agrees with no guess."""
    session = state.sessions[slot]
    stands_alone = not session.overhang and always_splits(pair, session.last_token, draft[0])
    size = 0 if stands_alone else _loose_text(state, pair, slot)
    size = spell_all(pair, draft, pair.text, size)[0]
    count = encode(pair.model, pair.text, size, pair.tokens)[0]
    num_loose = 0 if stands_alone else state.windows[slot].num_loose
    if num_loose and _num_kept(state, pair, slot, count) < num_loose:
        return 0
    length = min(count - num_loose, MAX_DRAFT_LEN)
    for at in range(length):
        out[at] = pair.tokens[num_loose + at]
    return length


@entry
def update(
    state: State,
    pair: Pair,
    slots: Slots,
    k: int,
    counts: Counts,  # Each history takes so many of `tokens`, which come before its end.
    ends: Counts,
    tokens: Tokens,
    draft_starts: Counts,  # These three are as in `Verifying`.
    draft_lengths: Counts,
    drafts: Tokens,
    per_session: NDArray[np.int64],  # out: [NUM_STEP_FIELDS, sessions]
    settled: Tokens,  # out: all that have settled, one session's after another's
    own_drafts: Tokens,  # out
) -> tuple[int, int, float]:
    """Return the length of `settled`, the number of sessions that failed, and the mean stretch."""
    num_settled = 0
    num_failed = 0
    total_stretch = 0.0
    for i, slot in enumerate(slots):
        count = 0
        if counts[i]:
            count = _commit(state, pair, slot, tokens[ends[i] - counts[i] : ends[i]])
        per_session[SETTLED_COUNTS, i] = count
        if count == NONE:
            num_failed += 1
            continue
        for at in range(count):
            settled[num_settled] = pair.tokens[at]
            num_settled += 1

        state.sessions[slot].engine_k = k
        total_stretch += state.sessions[slot].stretch
        start = i * MAX_DRAFT_LEN
        length = draft_lengths[i]
        if length > 0:
            draft = drafts[draft_starts[i] : draft_starts[i] + length]
            length = _translate_draft(state, pair, slot, draft, own_drafts[start:])
        per_session[DRAFT_STARTS, i] = start
        per_session[DRAFT_LENGTHS, i] = length
    return num_settled, num_failed, total_stretch / max(len(slots) - num_failed, 1)


# Of a longer history, only the end is translated. This much holds the service up for a few
# milliseconds if it is English, and for up to 50 if it is Chinese, which takes many merges.
MAX_HISTORY_BYTES = 1 << 19
# The last segment has at least this many tokens, so that all the loose ones are in it.
LAST_SEGMENT_LEN = 4
# The table has a row for so many tokens of the history. A row has a segment's hash, and where its
# translation starts and ends.
TOKENS_PER_ROW = 4
HASH, START, END = range(3)

_widened: Any = np.int64


def translate_history(
    pair: Pair, history: Tokens, num_cached: int
) -> tuple[NDArray[np.uint32], int, int]:
    """Return the model's tokens, how many are loose, and how many stand for the cached ones."""
    size = min(text_len(len(history)), MAX_HISTORY_BYTES)
    tokens = np.empty(1 + size, np.uint32)
    tokens[0] = pair.start_id
    text = np.empty(size, np.uint8)
    seen = np.zeros((power_of_two(len(history) // TOKENS_PER_ROW + 1), 3), np.int64)
    count, num_loose, num_cached = _translate(pair, history, num_cached, text, seen, tokens[1:])
    return tokens[: 1 + count], num_loose, 1 + num_cached


@inner
def _encode(pair: Pair, segment: Tokens, text: Text, out: Tokens) -> tuple[int, int]:
    size = 0
    for token in segment:
        size = spell(pair.target, token, pair.model, text, size)
    return encode(pair.model, text, size, out)


@entry
def _translate(
    pair: Pair,
    history: Tokens,
    num_cached: int,
    text: Text,  # scratch space. Of a history that would not fit, only the end is translated.
    seen: NDArray[np.int64],  # zeroed scratch space
    tokens: Tokens,  # out
) -> tuple[int, int, int]:
    first = len(history)
    size = 0
    while first and size + length_of(pair.target, history[first - 1]) < len(text):
        first -= 1
        size += length_of(pair.target, history[first])

    count = 0
    num_within = 0
    hashed = 0
    for end in range(first + 1, len(history) + 1 - LAST_SEGMENT_LEN):
        hashed = (hashed + _widened(history[end - 1]) + 1) * MIXER
        hashed ^= hashed >> 32
        if not always_splits(pair, history[end - 1], history[end]):
            continue
        row = seen[hashed & len(seen) - 1]
        if row[HASH] == hashed:
            for at in range(row[START], row[END]):
                tokens[count] = tokens[at]
                count += 1
        else:
            row[HASH] = hashed
            row[START] = count
            count += _encode(pair, history[first:end], text, tokens[count:])[0]
            row[END] = count
        if end < num_cached:  # The next token has decided where this segment ends.
            num_within = count
        first = end
        hashed = 0

    num_last, num_settled = _encode(pair, history[first:], text, tokens[count:])
    return count + num_last, min(num_last - num_settled, MAX_LOOSE), num_within
