"""A pass's rows to the model's inputs, and its candidates back to the guesses."""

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
def _token(state: State, slot: int, row: Record, index: int) -> int:
    """The token at this index of the row's text."""
    place = index - state.windows[slot].length
    if place < 0:
        return state.tokens[slot, index]
    return state.guesses[row.guess].tokens[place, 0]


@entry
def pack(
    state: State,
    per_token: NDArray[np.int32],  # out: [NUM_TOKEN_FIELDS, tokens]
    per_span: NDArray[np.int32],  # out: [NUM_SPAN_FIELDS, spans + 1]
    logit_scales: NDArray[np.float32],  # out: [1, logits]
    tails: NDArray[np.int64],  # out: [any length, logits], the last tokens of each predicting row
) -> None:
    span = 0
    at = 0
    num_logits = 0
    for running in state.running[: state.common.num_sessions]:
        slot = running.slot
        session = state.sessions[slot]
        saved_at = session.saved_at
        number = running.first_row
        while number != NONE:
            row = state.rows[number]
            guess = state.guesses[row.guess]
            per_span[STARTS, span] = at
            per_span[SLOTS, span] = slot
            per_span[FORKS, span] = guess.fork
            per_span[SHIFTS, span] = guess.shift
            per_span[SIDES, span] = session.side
            per_span[LOADED_AT, span] = session.saved_at
            per_span[SAVED_AT, span] = session.saved_at
            if state.common.is_recurrent and row.guess == session.trunk:
                # A state cannot be rolled back, so it never includes a token that is only guessed.
                window = state.windows[slot]
                num_certain = min(row.end, window.length - window.num_loose)
                saved_at = num_certain // STATE_INTERVAL * STATE_INTERVAL
                per_span[SAVED_AT, span] = saved_at

            for index in range(row.start, row.end):
                token = _token(state, slot, row, index)
                # The target's vocabulary may be padded beyond ours.
                per_token[TOKEN_IDS, at] = token if token < state.common.vocab_size else 0
                per_token[INDICES, at] = index
                at += 1
            if row.predicts:
                per_span[LOGIT_SPANS, num_logits] = span
                logit_scales[0, num_logits] = session.logit_scale
                for back, index in enumerate(range(row.end - len(tails), row.end)):
                    token = _token(state, slot, row, index) if index >= 0 else NO_TOKEN
                    tails[back, num_logits] = token
                num_logits += 1
            span += 1
            number = row.next
        if saved_at > session.saved_at:
            session.saved_at = saved_at
            session.side = 1 - session.side
    per_span[STARTS, span] = at


@inner
def _extend(
    state: State,
    slot: int,
    index: int,
    keys: Record,  # This is one row of `noise_keys`, and the next four are one of `unpack`'s.
    ids: Record,
    probs: Record,
    model_ids: Record,
    model_probs: Record,
) -> None:
    guess = state.guesses[index]
    has_noise = state.sessions[slot].noise_scale > 0
    if has_noise:
        if not state.sessions[slot].translator:
            shared_noise.write_keys(state, slot, index, keys, ids, model_ids)
        shared_noise.describe(state, slot, index, keys, ids, probs, model_ids, model_probs)
    if has_noise and shared_noise.is_trusted(state, slot):
        shared_noise.rank_outcomes(state, slot, index)
    else:
        for rank in range(NUM_CANDIDATES):
            prob = probs[rank]  # which may be NaN
            guess.tokens[guess.length, rank] = ids[rank]
            guess.confidences[guess.length, rank] = min(prob, 1) * 255 + 0.5 if prob > 0 else 0
    guess.chance *= guess.confidences[guess.length, 0] / 255
    guess.length += 1
    guess.running = False


@entry
def unpack(
    state: State,
    ids: NDArray[np.int32],  # as in `Candidates`, with the n-gram index mixed in
    probs: NDArray[np.float32],
    model_ids: NDArray[np.int32],  # the same, of the model alone
    model_probs: NDArray[np.float32],
    guessed: Slots,  # out
    completed: Slots,  # out
) -> tuple[int, int, int]:
    """End the pass. Return the lengths of `guessed` and `completed`, and the number of engines."""
    common = state.common
    all_running = state.running[: common.num_sessions]
    num_logits = 0
    num_guessed = 0
    for running in all_running:
        slot = running.slot
        has_news = False
        number = running.first_row
        while number != NONE:
            row = state.rows[number]
            guess = state.guesses[row.guess]
            if row.predicts and guess.running:  # Otherwise an update has overtaken it.
                at = num_logits
                keys = state.noise_keys[at]
                _extend(
                    state, slot, row.guess, keys, ids[at], probs[at], model_ids[at], model_probs[at]
                )
                has_news = True
            num_logits += row.predicts
            common.seeded_draft_tokens += row.predicts and state.sessions[slot].noise_scale > 0
            number = row.next
        if has_news:
            guessed[num_guessed] = slot
            num_guessed += 1
    common.draft_tokens += num_logits

    # Backwards, so that the sessions that go on keep their order at the front of their queues.
    for running in all_running[::-1]:
        session = state.sessions[running.slot]
        session.num_reading = 0
        session.last_row = NONE
        if session.is_open:
            queues.file(state, running.slot, True)

    num_completed = 0
    for slot in guessed[:num_guessed]:
        session = state.sessions[slot]
        trunk = state.guesses[session.trunk]
        is_complete = guesses.is_complete(trunk, session.k, session.min_confidence)
        if state.statuses[slot].awaited and is_complete:
            completed[num_completed] = slot
            num_completed += 1
    num_engines = 0
    for engine in state.engines[: common.num_engines]:
        num_engines += engine.is_running
        engine.is_running = False
    return num_guessed, num_completed, num_engines
