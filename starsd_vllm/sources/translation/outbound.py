"""Translates from the model's tokens to the target's: guesses, and the keys of the target's noise.

A guess is translated as a text of its own, which begins with the session's overhang. So it starts
exactly where the target's last token ended. A `guess` is one GUESS of `trees/state.py`.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.models.interface import NUM_CANDIDATES
from starsd_vllm.protocol.guesses import MARK_ID
from starsd_vllm.protocol.tokens import NO_TOKEN
from starsd_vllm.sources.interface import Counts, Slots
from starsd_vllm.sources.translation.encoder import ABSENT, encode, length_of, spell, spell_end
from starsd_vllm.sources.translation.pair import SPARE_LEN, Pair, entry, inner
from starsd_vllm.sources.trees import guesses
from starsd_vllm.sources.trees.state import MAX_GUESS_LEN, NONE, Record, State

# The confidence of a token of the target's in which none of the model's tokens begins. Such a token
# only continues one that has begun earlier.
CONTINUATION_CHANCE = 0.9


@inner
def _encode_guess(state: State, pair: Pair, slot: int, guess: Record) -> int:
    """Put the overhang and the guess in `pair.tokens`, as the target's tokens. Count those.

    This also fills `pair.token_starts`. A guess is cut off once it has SPARE_LEN bytes.
    """
    last_token = state.tokens[slot, state.windows[slot].length - 1]
    overhang = state.sessions[slot].overhang
    size = spell_end(pair.model, last_token, overhang, pair.target, pair.text, 0)
    for position in range(guess.length):
        pair.token_starts[position] = size
        if size < SPARE_LEN:
            size = spell(pair.model, guess.tokens[position, 0], pair.target, pair.text, size)
    return encode(pair.target, pair.text, size, pair.tokens)[0]


@inner
def _write_guess(
    state: State,
    pair: Pair,
    slot: int,
    guess: Record,
    tokens: NDArray[np.uint32],  # out: [at least MAX_GUESS_LEN], the target's
    confidences: NDArray[np.uint8],  # out: one for each of `tokens`
) -> int:
    """Write one guess in the target's tokens, and return their number.

    A token's confidence is the product of those of the model's tokens that begin within it.
    """
    count = min(_encode_guess(state, pair, slot, guess), MAX_GUESS_LEN)
    position = 0  # in the model's guess
    end = 0  # of the target's token, in bytes
    for i in range(count):
        end += length_of(pair.target, pair.tokens[i])
        first_position = position
        chance = 1.0
        while position < guess.length and pair.token_starts[position] < end:
            chance *= guess.confidences[position, 0] / 255
            position += 1
        if position == first_position:
            chance = CONTINUATION_CHANCE
        tokens[i] = pair.tokens[i]
        confidences[i] = 255 * chance + 0.5
    return count


@inner
def _padded_trunk_len(state: State, slot: int) -> int:
    """The length to which the translated trunk must be padded, or 0 if it needs no padding.

    An engine that has no draft waits for k of its own tokens. A complete trunk may translate to
    fewer, and no more will come.
    """
    session = state.sessions[slot]
    trunk = state.guesses[session.trunk]
    is_complete = guesses.is_complete(trunk, session.k, session.min_confidence)
    return session.engine_k if is_complete and session.draft_len == NONE else 0


@entry
def write_tables(
    state: State,
    slots: Slots,  # [sessions]
    ends: Counts,  # out: [sessions], where each session's table ends in the next two
    tokens: NDArray[np.uint32],  # out: [capacity], each guess's tokens after a MARK_ID
    confidences: NDArray[np.uint8],  # out: [capacity], one for each of `tokens`
    pair: Pair,
) -> int:
    """Do what `trees.sessions.write_tables` does, but in the target's tokens."""
    size = 0
    for i, slot in enumerate(slots):
        for number in range(1 + state.sessions[slot].num_branches):
            guess = guesses.live_guess(state, slot, number)
            tokens[size] = MARK_ID
            confidences[size] = 0
            size += 1
            count = _write_guess(state, pair, slot, guess, tokens[size:], confidences[size:])
            size += count
            if number == 0:
                for _ in range(count, _padded_trunk_len(state, slot)):
                    tokens[size] = NO_TOKEN  # From here on, the engine's own drafter takes over.
                    confidences[size] = 0
                    size += 1
        ends[i] = size
    return size


@inner
def _noise_id(pair: Pair, token: int) -> int:
    """A token of the model's as NOISE_KEYS has it: the target's id for it, or else NONE."""
    if not 0 <= token < len(pair.target_ids):  # A model may have more logits than tokens.
        return NONE
    target_id = pair.target_ids[token]
    return NONE if target_id == ABSENT else target_id


@entry
def write_noise_keys(
    state: State,
    pair: Pair,
    ids: NDArray[np.int32],  # [logits, candidates], with the n-gram index mixed in
    model_ids: NDArray[np.int32],  # [logits, top tokens], from the model alone
) -> None:
    """Fill `state.noise_keys` for the rows of the pass that belong to this pair and use noise.

    The rows are in the order of `trees.passes.unpack`. A guess's next token is taken to begin a new
    token of the target's, and so has the position after the translated guess.
    """
    logit = 0
    for running in state.running[: state.common.num_sessions]:
        slot = running.slot
        session = state.sessions[slot]
        needs_keys = session.pair_number == pair.number and session.noise_scale > 0
        row_id = running.first_row
        while row_id != NONE:
            row = state.rows[row_id]
            if row.predicts:
                guess = state.guesses[row.guess_id]
                if needs_keys and guess.running:
                    keys = state.noise_keys[logit]
                    num_guessed = _encode_guess(state, pair, slot, guess)
                    keys.position = state.windows[slot].num_committed + num_guessed
                    for rank in range(NUM_CANDIDATES):
                        keys.ids[rank] = _noise_id(pair, ids[logit, rank])
                    for rank in range(model_ids.shape[1]):
                        keys.model_ids[rank] = _noise_id(pair, model_ids[logit, rank])
                logit += 1
            row_id = row.next
