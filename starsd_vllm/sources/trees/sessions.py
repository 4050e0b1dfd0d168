"""The compiled side of what the service does with sessions: open, update, ask, read and close.

The service changes a session's window in its `SessionArrays` first, and then calls the source. All
of these functions may be called while a pass is running. In a step, `commit` and `slide` leave the
queues as they are, since `ask` follows and queues the sessions again.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.models.window import SINK_LEN
from starsd_vllm.protocol.guesses import MARK_ID
from starsd_vllm.sources.interface import Counts, Slots
from starsd_vllm.sources.trees import guesses, queues
from starsd_vllm.sources.trees.state import (
    GUESSES_PER_SLOT,
    MAX_BRANCHES,
    NONE,
    State,
    entry,
    inner,
)

# Each answer that ends moves its engine's mean `useful_steps` this far toward its own.
ANSWER_WEIGHT = 0.05
# The rows of the array that `remaining_tokens` fills. Each is a field of `RemainingTokens`.
NUM_TO_DRAFT, NUM_TO_READ, CONTEXT, NUM_REMAINING_FIELDS = range(4)


@inner
def _rewind(state: State, slot: int, num_valid: int) -> None:
    """Drop all guesses, and trust no more than the slot's first `num_valid` cells.

    A recurrent state cannot be rolled back, so a recurrent model reads the whole window again.
    """
    session = state.sessions[slot]
    guesses.drop_all(state, slot)
    session.num_computed = 0 if state.common.is_recurrent else min(session.num_computed, num_valid)
    session.saved_at = 0


@inner
def retract(state: State, slot: int, num_valid: int) -> None:
    """Drop all guesses, since translation has changed the window after its first `num_valid`.

    Only loose tokens change (see `translation/translator.py`). A recurrent state includes none of
    those, so it stays valid. The window's last token is always read again, since reading it
    predicts the next.
    """
    session = state.sessions[slot]
    guesses.drop_all(state, slot)
    session.num_computed = min(session.num_computed, num_valid, state.windows[slot].length - 1)


@entry
def begin(
    state: State, slot: int, num_reusable: int, logit_scale: float, noise_scale: float, seed: int
) -> int:
    """Open a session, and return how many tokens must be read for it.

    Its window begins with `num_reusable` tokens of the window that the slot had last.
    """
    common = state.common
    session = state.sessions[slot]
    session.is_open = True
    session.draft_begun = False
    session.level = NONE
    session.last_row = NONE
    session.num_reading = 0
    session.prompt_len = state.windows[slot].length
    session.logit_scale = logit_scale
    session.noise_scale = noise_scale
    session.seed = seed
    session.pair_number = 0
    session.overhang = 0
    session.k = 0
    session.need = 1
    session.useful_steps = 0
    session.draft_len = NONE
    session.trunk = slot * GUESSES_PER_SLOT
    for number in range(MAX_BRANCHES):
        session.branches[number] = session.trunk + 1 + number
    _rewind(state, slot, num_reusable)

    common.num_open += 1
    common.reused_tokens += session.num_computed
    common.num_engines = max(common.num_engines, state.statuses[slot].engine + 1)
    queues.requeue(state, slot, False)
    return guesses.num_unread(state, slot)


@entry
def end(state: State, slot: int) -> None:
    """Close a session. The cells of its window stay, for the slot's next session to reuse."""
    session = state.sessions[slot]
    if not session.is_open:
        # The opening failed before `begin`. The slot has a new window, but its cells still hold an
        # earlier session's text, so none of them may be reused.
        session.num_computed = 0
        return
    session.is_open = False
    state.common.num_open -= 1
    engine = state.engines[state.statuses[slot].engine]
    weight = ANSWER_WEIGHT if engine.useful_steps else 1.0
    engine.useful_steps += weight * (session.useful_steps - engine.useful_steps)
    queues.remove(state, slot)
    # The running pass may yet fail, so the slot's next session cannot count on what that reads.
    num_certain = max(session.num_computed - session.num_reading, 0)
    _rewind(state, slot, min(num_certain, state.windows[slot].length))


@entry
def commit(
    state: State,
    slots: Slots,  # [sessions]
    counts: Counts,  # [sessions]: how many tokens the service has just added to each window
) -> None:
    """Apply each session's outcome to its guesses."""
    for i, slot in enumerate(slots):
        if counts[i]:
            guesses.commit(state, slot, counts[i])


@entry
def slide(state: State, slot: int) -> int:
    """Start over after the window has slid. Return how many of its tokens must be read again.

    Only the sink's tokens still have the indices at which they were read.
    """
    _rewind(state, slot, SINK_LEN)
    state.sessions[slot].prompt_len = state.windows[slot].length
    return guesses.num_unread(state, slot)


@entry
def restart(state: State, slot: int, num_valid: int) -> None:
    """Start over, since the window has changed after its first `num_valid` tokens.

    Nothing is drafted for the session until the next `ask`.
    """
    session = state.sessions[slot]
    _rewind(state, slot, num_valid)
    session.draft_begun = False
    session.k = 0
    queues.requeue(state, slot, False)


@entry
def remaining_tokens(
    state: State,
    slots: Slots,  # [sessions]
    k: int,
    min_confidence: float,
    out: NDArray[np.int64],  # out: [NUM_REMAINING_FIELDS, sessions], which the caller has zeroed
) -> None:
    """Say what it would take to complete each session's draft. A complete one keeps its zeros."""
    for i, slot in enumerate(slots):
        trunk = state.guesses[state.sessions[slot].trunk]
        if not guesses.is_complete(trunk, k, min_confidence):
            out[NUM_TO_DRAFT, i] = k - trunk.length
            # The last unread token belongs to the first drafted token's row.
            out[NUM_TO_READ, i] = max(0, guesses.num_unread(state, slot) - 1)
            out[CONTEXT, i] = state.windows[slot].length


@entry
def ask(
    state: State,
    slots: Slots,  # [sessions]
    k: int,
    min_confidence: float,
    drafts: NDArray[np.uint32],  # [tokens]: the drafts that the engine is verifying
    starts: Counts,  # [sessions]: where each session's draft begins in `drafts`
    lengths: Counts,  # [sessions]: each draft's length, or NONE if the engine has no draft yet
    needs: NDArray[np.float64],  # [sessions]: from `Blender.needs`
) -> None:
    """Record what the engine wants in this step, and queue each session's work."""
    for i, slot in enumerate(slots):
        session = state.sessions[slot]
        if k != session.k:  # The branches' cells were laid out for the old k.
            guesses.drop_branches(state, slot)
        session.k = k
        session.min_confidence = min_confidence
        session.draft_begun = False
        session.need = needs[i]
        session.useful_steps += needs[i]
        session.draft_len = min(lengths[i], k) if state.common.looks_ahead else NONE
        for position in range(session.draft_len):
            session.draft[position] = drafts[starts[i] + position]
        queues.requeue(state, slot, False)


@entry
def write_tables(
    state: State,
    slots: Slots,  # [sessions]
    ends: Counts,  # out: [sessions], where each session's table ends in the next two
    tokens: NDArray[np.uint32],  # out: [capacity], each guess's tokens after a MARK_ID
    confidences: NDArray[np.uint8],  # out: [capacity], one for each of `tokens`
) -> int:
    """Write the sessions' guesses as `protocol/guesses.py` describes. Return the length written."""
    size = 0
    for i, slot in enumerate(slots):
        for number in range(1 + state.sessions[slot].num_branches):
            guess = guesses.live_guess(state, slot, number)
            tokens[size] = MARK_ID
            confidences[size] = 0
            size += 1
            for position in range(guess.length):
                tokens[size + position] = guess.tokens[position, 0]
                confidences[size + position] = guess.confidences[position, 0]
            size += guess.length
        ends[i] = size
    return size
