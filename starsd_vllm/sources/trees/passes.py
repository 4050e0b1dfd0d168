"""Turns a pass's rows into the model's inputs, and the model's candidates into guessed tokens.

The scheduler adds rows in the order of their value, but a `Batch` needs each session's spans side
by side. So `pack` and `unpack` both go through the pass session by session, and through each
session's rows along their links. The nth predicting row in that order has the nth candidates.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.models.batch import STATE_INTERVAL
from starsd_vllm.models.interface import NUM_CANDIDATES
from starsd_vllm.protocol.tokens import NO_TOKEN
from starsd_vllm.sources.interface import Slots
from starsd_vllm.sources.trees import guesses, queues, shared_noise
from starsd_vllm.sources.trees.state import NONE, Record, State, entry, inner

# The rows of the arrays that `pack` fills. Each is a field of `Batch`.
TOKEN_IDS, INDICES, NUM_TOKEN_FIELDS = range(3)
STARTS, SLOTS, FORKS, SHIFTS, SIDES, LOADED_AT, SAVED_AT, LOGIT_SPANS, NUM_SPAN_FIELDS = range(9)


@inner
def _token_at(state: State, slot: int, row: Record, index: int) -> int:
    """The token at this index of the text that a ROW reads: the window, and then its guess."""
    position = index - state.windows[slot].length
    if position < 0:
        return state.tokens[slot, index]
    return state.guesses[row.guess_id].tokens[position, 0]


@entry
def pack(
    state: State,
    per_token: NDArray[np.int32],  # out: [NUM_TOKEN_FIELDS, tokens]
    per_span: NDArray[np.int32],  # out: [NUM_SPAN_FIELDS, spans + 1]
    logit_scales: NDArray[np.float32],  # out: [1, logits]
    tails: NDArray[np.int64],  # out: [any length, logits], each predicting row's last tokens
) -> None:
    """Write the scheduled rows as the fields of a `Batch`, with one span for each row.

    A *tail* here is the last tokens of a row's text, which the n-gram index looks up. It ends with
    its newest token, and has NO_TOKEN where it reaches before the text's start.
    """
    span = 0
    num_tokens = 0
    num_logits = 0
    for running in state.running[: state.common.num_sessions]:
        slot = running.slot
        session = state.sessions[slot]
        saved_at = session.saved_at
        row_id = running.first_row
        while row_id != NONE:
            row = state.rows[row_id]
            guess = state.guesses[row.guess_id]
            per_span[STARTS, span] = num_tokens
            per_span[SLOTS, span] = slot
            per_span[FORKS, span] = guess.fork
            per_span[SHIFTS, span] = guess.shift
            per_span[SIDES, span] = session.side
            per_span[LOADED_AT, span] = session.saved_at
            per_span[SAVED_AT, span] = session.saved_at
            if state.common.is_recurrent and row.guess_id == session.trunk:
                # A state cannot be rolled back, so it never includes a guessed or a loose token.
                window = state.windows[slot]
                num_certain = min(row.end, window.length - window.num_loose)
                saved_at = num_certain // STATE_INTERVAL * STATE_INTERVAL
                per_span[SAVED_AT, span] = saved_at

            for index in range(row.start, row.end):
                token = _token_at(state, slot, row, index)
                # The target's vocabulary may be padded beyond the model's.
                per_token[TOKEN_IDS, num_tokens] = token if token < state.common.vocab_size else 0
                per_token[INDICES, num_tokens] = index
                num_tokens += 1
            if row.predicts:
                per_span[LOGIT_SPANS, num_logits] = span
                logit_scales[0, num_logits] = session.logit_scale
                for offset, index in enumerate(range(row.end - len(tails), row.end)):
                    token = _token_at(state, slot, row, index) if index >= 0 else NO_TOKEN
                    tails[offset, num_logits] = token
                num_logits += 1
            span += 1
            row_id = row.next

        # All of this pass's spans load the old state. The next pass loads the one that it saves.
        if saved_at > session.saved_at:
            session.saved_at = saved_at
            session.side = 1 - session.side
    per_span[STARTS, span] = num_tokens


@inner
def _append_token(
    state: State,
    slot: int,
    guess_id: int,
    keys: Record,  # the row's NOISE_KEYS
    ids: Record,  # [candidates]. This and the next three are one row of `unpack`'s arguments.
    probs: Record,  # [candidates]
    model_ids: Record,  # [top tokens]
    model_probs: Record,  # [top tokens]
) -> None:
    """Add one position to the guess, with the best candidate as its token."""
    guess = state.guesses[guess_id]
    has_noise = state.sessions[slot].noise_scale > 0
    if has_noise:
        if not state.sessions[slot].pair_number:  # Otherwise a translator has written the keys.
            shared_noise.write_keys(state, slot, guess_id, keys, ids, model_ids)
        # The alternatives are needed for learning, even while the noise is not trusted.
        shared_noise.describe(state, slot, guess_id, keys, ids, probs, model_ids, model_probs)
    if has_noise and shared_noise.is_trusted(state, slot):
        shared_noise.rank_alternatives(state, slot, guess_id)
    else:
        for rank in range(NUM_CANDIDATES):
            prob = probs[rank]  # It may be NaN, which gets a confidence of 0.
            guess.tokens[guess.length, rank] = ids[rank]
            guess.confidences[guess.length, rank] = min(prob, 1) * 255 + 0.5 if prob > 0 else 0
    guess.chance *= guess.confidences[guess.length, 0] / 255
    guess.length += 1
    guess.running = False


@inner
def _find_completed(
    state: State,
    slots: Slots,  # [sessions]
    completed: Slots,  # out: [at least as many]
) -> int:
    """List the sessions whose engines wait for a draft that is complete. Return their number."""
    count = 0
    for slot in slots:
        session = state.sessions[slot]
        trunk = state.guesses[session.trunk]
        is_complete = guesses.is_complete(trunk, session.k, session.min_confidence)
        if state.statuses[slot].awaited and is_complete:
            completed[count] = slot
            count += 1
    return count


@inner
def _release_engines(state: State) -> int:
    """Note that no engine has a row in a running pass any longer. Return how many had one."""
    count = 0
    for engine in state.engines[: state.common.num_engines]:
        count += engine.is_running
        engine.is_running = False
    return count


@entry
def unpack(
    state: State,
    ids: NDArray[np.int32],  # [logits, candidates], best first, with the n-gram index mixed in
    probs: NDArray[np.float32],  # [logits, candidates]
    model_ids: NDArray[np.int32],  # [logits, top tokens], best first, from the model alone
    model_probs: NDArray[np.float32],  # [logits, top tokens]
    guessed: Slots,  # out: [logits], the sessions that have new tokens
    completed: Slots,  # out: [logits], those of them whose awaited draft is complete
) -> tuple[int, int, int]:
    """End the pass: add each predicted token to its guess, and queue the sessions again.

    Return the lengths used of `guessed` and `completed`, and the number of engines in the pass.
    """
    common = state.common
    all_running = state.running[: common.num_sessions]
    logit = 0
    num_guessed = 0
    for running in all_running:
        slot = running.slot
        has_new_token = False
        row_id = running.first_row
        while row_id != NONE:
            row = state.rows[row_id]
            if row.predicts:
                # A guess that is no longer running was dropped while the pass ran.
                if state.guesses[row.guess_id].running:
                    _append_token(
                        state,
                        slot,
                        row.guess_id,
                        state.noise_keys[logit],
                        ids[logit],
                        probs[logit],
                        model_ids[logit],
                        model_probs[logit],
                    )
                    has_new_token = True
                logit += 1
                if state.sessions[slot].noise_scale > 0:
                    common.seeded_draft_tokens += 1
            row_id = row.next
        if has_new_token:
            guessed[num_guessed] = slot
            num_guessed += 1
    common.draft_tokens += logit

    # Each session goes to the front of its queue, so going backwards keeps them in order.
    for running in all_running[::-1]:
        session = state.sessions[running.slot]
        session.num_reading = 0
        session.last_row = NONE
        if session.is_open:
            queues.requeue(state, running.slot, True)

    num_completed = _find_completed(state, guessed[:num_guessed], completed)
    num_engines = _release_engines(state)
    return num_guessed, num_completed, num_engines
