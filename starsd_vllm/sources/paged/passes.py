"""A pass's rows to the model's inputs, and its candidates back to the guesses."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.models.batch import PAGE_SIZE
from starsd_vllm.models.interface import NUM_CANDIDATES
from starsd_vllm.protocol.tokens import NO_TOKEN
from starsd_vllm.sources.ledger import Slots
from starsd_vllm.sources.paged import carries, guesses, pages, prefixes, queues
from starsd_vllm.sources.paged.compiled import entry
from starsd_vllm.sources.paged.state import State


@entry
def pack(
    state: State,
    per_token: NDArray[np.int32],  # ids, positions, indices and slots, as in `Batch`
    per_span: NDArray[np.int32],  # each one's start and session, and then the copies, as in `Batch`
    page_table: NDArray[np.int32],
    carry_table: NDArray[np.int32],
    logit_scales: NDArray[np.float32],  # [1, spans]
) -> tuple[int, int]:
    """The rows that predict come first. Return how many they are, and how many copies."""
    span = at = num_predicting = num_copies = 0
    first_carry = state.common.num_pages
    for predicts in (True, False):
        for row in state.rows[: state.common.num_rows]:
            if row.predicts != predicts:
                continue
            session, guess = state.sessions[row.slot], state.guesses[row.guess]
            length, places = state.windows[row.slot].length, state.places[row.slot]
            for index in range(pages.pages_for(row.end)):
                own = index - guess.first_page if guess.num_pages else -1
                page_table[span, index] = guess.pages[own] if own >= 0 else places[index].page
                if state.common.num_carries:
                    carry = guess.carries[own] if own >= 0 else places[index].carry
                    carry_table[span, index] = carry - first_carry
            if row.copies:
                per_span[2, num_copies] = places[guess.first_page].page
                per_span[3, num_copies] = guess.pages[0]
                per_span[4, num_copies] = places[guess.first_page].carry - first_carry
                per_span[5, num_copies] = guess.carries[0] - first_carry
                num_copies += 1
            per_span[0, span], per_span[1, span] = at, row.slot
            logit_scales[0, span] = session.logit_scale
            for i in range(row.start, row.end):
                token = state.tokens[row.slot, i] if i < length else guess.tokens[i - length, 0]
                # The target's vocabulary may be padded beyond ours.
                per_token[0, at] = token if token < state.common.vocab_size else 0
                per_token[1, at], per_token[2, at] = session.offset + i, i
                per_token[3, at] = page_table[span, i // PAGE_SIZE] * PAGE_SIZE + i % PAGE_SIZE
                at += 1
            span += 1
            num_predicting += predicts
    per_span[0, span] = at
    return num_predicting, num_copies


@entry
def write_tails(state: State, tails: NDArray[np.int64]) -> None:
    """Fill a column with the last tokens of each row that predicts."""
    column = 0
    for row in state.rows[: state.common.num_rows]:
        if row.predicts:
            guess, length = state.guesses[row.guess], state.windows[row.slot].length
            for at, i in enumerate(range(row.end - len(tails), row.end)):
                if i >= length:
                    tails[at, column] = guess.tokens[i - length, 0]
                else:
                    tails[at, column] = state.tokens[row.slot, i] if i >= 0 else NO_TOKEN
            column += 1


@entry
def unpack(
    state: State,
    ids: NDArray[np.int32],
    probs: NDArray[np.float32],
    guessed: Slots,
    completed: Slots,
) -> tuple[int, int, int]:
    """End the pass. Return the lengths of `guessed` and `completed`, and the number of engines."""
    common, span, num_guessed, num_completed, num_engines = state.common, 0, 0, 0, 0
    rows = state.rows[: common.num_rows]
    for row in rows:
        session, guess = state.sessions[row.slot], state.guesses[row.guess]
        if row.predicts and guess.running:  # else an update has overtaken it
            for rank in range(NUM_CANDIDATES):
                prob = probs[span, rank]  # which may be NaN
                guess.tokens[guess.length, rank] = ids[span, rank]
                guess.confidences[guess.length, rank] = min(prob, 1) * 255 + 0.5 if prob > 0 else 0
            guess.chance *= guess.confidences[guess.length, 0] / 255
            guess.length, guess.running = guess.length + 1, False
            common.draft_tokens += 1
            if session.last_pass:
                session.last_pass, guessed[num_guessed] = 0, row.slot
                num_guessed += 1
        span += row.predicts
    # Backwards, so that the rows that go on keep their order at the front of their queues.
    for row in rows[::-1]:
        session = state.sessions[row.slot]
        session.num_reading = session.last_pass = 0
        if session.is_open:
            prefixes.publish(state, row.slot)
            carries.trim(state, row.slot)
            queues.file(state, row.slot, True)
    for slot in guessed[:num_guessed]:
        session = state.sessions[slot]
        if state.statuses[slot].awaited and guesses.is_complete(
            state.guesses[session.trunk], session.k, session.min_confidence
        ):
            completed[num_completed] = slot
            num_completed += 1
    for engine in state.engines[: common.num_engines]:
        num_engines += engine.is_running
        engine.is_running = False
    return num_guessed, num_completed, num_engines
