"""From the model's tokens to the target's: guesses, and the keys of the target's noise."""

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

# The chance of a token of the target's that only finishes one of the model's.
FINISHING_CHANCE = 0.9


@inner
def _encode_guess(state: State, pair: Pair, slot: int, guess: Record) -> int:
    """Put the overhang and the guess in `pair.tokens`, as the target's. Return their number."""
    last = state.tokens[slot, state.windows[slot].length - 1]
    size = spell_end(pair.model, last, state.sessions[slot].overhang, pair.target, pair.text, 0)
    for place in range(guess.length):
        pair.token_starts[place] = size
        if size < SPARE_LEN:
            size = spell(pair.model, guess.tokens[place, 0], pair.target, pair.text, size)
    return encode(pair.target, pair.text, size, pair.tokens)[0]


@inner
def _write_guess(
    state: State,
    pair: Pair,
    slot: int,
    guess: Record,
    tokens: NDArray[np.uint32],
    confidences: NDArray[np.uint8],
) -> int:
    """Return its length. A token is as likely as all the model's tokens that begin within it."""
    count = min(_encode_guess(state, pair, slot, guess), MAX_GUESS_LEN)
    place = 0
    end = 0
    for at in range(count):
        end += length_of(pair.target, pair.tokens[at])
        first = place
        chance = 1.0
        while place < guess.length and pair.token_starts[place] < end:
            chance *= guess.confidences[place, 0] / 255
            place += 1
        tokens[at] = pair.tokens[at]
        confidences[at] = 255 * (chance if place > first else FINISHING_CHANCE) + 0.5
    return count


@inner
def _least_trunk_len(state: State, slot: int) -> int:
    """An engine that has no draft waits for k tokens, and a complete trunk may make fewer."""
    session = state.sessions[slot]
    trunk = state.guesses[session.trunk]
    is_complete = guesses.is_complete(trunk, session.k, session.min_confidence)
    return session.engine_k if is_complete and session.draft_len == NONE else 0


@entry
def write_tables(
    state: State,
    slots: Slots,
    ends: Counts,
    tokens: NDArray[np.uint32],
    confidences: NDArray[np.uint8],
    pair: Pair,
) -> int:
    """As `trees.sessions.write_tables`, in the target's tokens."""
    at = 0
    for i, slot in enumerate(slots):
        for number in range(1 + state.sessions[slot].num_branches):
            guess = guesses.numbered(state, slot, number)
            tokens[at] = MARK_ID
            confidences[at] = 0
            at += 1
            count = _write_guess(state, pair, slot, guess, tokens[at:], confidences[at:])
            at += count
            if number == 0:
                for _ in range(count, _least_trunk_len(state, slot)):
                    tokens[at] = NO_TOKEN  # From here on, the engine's own drafter goes on.
                    confidences[at] = 0
                    at += 1
        ends[i] = at
    return at


@inner
def _target_id(pair: Pair, token: int) -> int:
    """A model may have more logits than its tokenizer has tokens."""
    return pair.target_ids[token] if 0 <= token < len(pair.target_ids) else ABSENT


@entry
def write_noise_keys(
    state: State, pair: Pair, ids: NDArray[np.int32], model_ids: NDArray[np.int32]
) -> None:
    """Fill `state.noise_keys` for this pair's rows of the pass. The ids are as for `unpack`.

    The next token of a guess is taken to begin one of the target's.
    """
    at = 0
    for running in state.running[: state.common.num_sessions]:
        slot = running.slot
        session = state.sessions[slot]
        is_ours = session.translator == pair.number and session.noise_scale > 0
        number = running.first_row
        while number != NONE:
            row = state.rows[number]
            guess = state.guesses[row.guess]
            if is_ours and row.predicts and guess.running:
                keys = state.noise_keys[at]
                num_guessed = _encode_guess(state, pair, slot, guess)
                keys.index = state.windows[slot].num_committed + num_guessed
                for rank in range(NUM_CANDIDATES):
                    keys.ids[rank] = _target_id(pair, ids[at, rank])
                for rank in range(model_ids.shape[1]):
                    keys.model_ids[rank] = _target_id(pair, model_ids[at, rank])
            at += row.predicts
            number = row.next
