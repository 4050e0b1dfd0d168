"""From the target's tokens to the model's: each step's new tokens, and its drafts."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.protocol.messages import MAX_DRAFT_LEN, MAX_UPDATE_TOKENS
from starsd_vllm.sources.interface import Counts
from starsd_vllm.sources.ledger import Slots
from starsd_vllm.sources.translation.encoder import (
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
