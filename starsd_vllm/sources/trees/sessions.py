"""What the service's news does to sessions, and what it may ask of them."""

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

# An answer's part in its engine's average.
ANSWER_WEIGHT = 0.05


@inner
def _rewind(state: State, slot: int, num_valid: int) -> None:
    """Withdraw all guesses. No more than the first `num_valid` cells still hold the text."""
    session = state.sessions[slot]
    guesses.withdraw_all(state, slot)
    session.num_computed = 0 if state.common.is_recurrent else min(session.num_computed, num_valid)
    session.saved_at = 0


@inner
def retract(state: State, slot: int, num_valid: int) -> None:
    """Loose tokens have changed. A recurrent state includes none of those, so it stays valid."""
    session = state.sessions[slot]
    guesses.withdraw_all(state, slot)
    session.num_computed = min(session.num_computed, num_valid, state.windows[slot].length - 1)


@entry
def begin(
    state: State, slot: int, num_reusable: int, logit_scale: float, noise_scale: float, seed: int
) -> int:
    """Return how many tokens must be read for this session.

    Its window begins with `num_reusable` tokens of the window that the slot had last.
    """
    common = state.common
    session = state.sessions[slot]
    session.is_open = True
    session.begun = False
    session.level = NONE
    session.last_row = NONE
    session.num_reading = 0
    session.prompt_len = state.windows[slot].length
    session.logit_scale = logit_scale
    session.noise_scale = noise_scale
    session.seed = seed
    session.translator = 0
    session.overhang = 0
    session.k = 0
    session.need = 1
    session.useful_steps = 0
    session.draft_len = NONE
    session.trunk = slot * GUESSES_PER_SLOT
    for branch in range(MAX_BRANCHES):
        session.branches[branch] = session.trunk + 1 + branch
    _rewind(state, slot, num_reusable)

    common.num_open += 1
    common.reused_tokens += session.num_computed
    common.num_engines = max(common.num_engines, state.statuses[slot].engine + 1)
    queues.file(state, slot, False)
    return guesses.num_unread(state, slot)


@entry
def end(state: State, slot: int) -> None:
    session = state.sessions[slot]
    if not session.is_open:
        # Its opening failed. The cells are still an earlier session's, whatever the window says.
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
def commit(state: State, slots: Slots, counts: Counts) -> None:
    for i, slot in enumerate(slots):
        if counts[i]:
            guesses.commit(state, slot, counts[i])


@entry
def slide(state: State, slot: int) -> int:
    """Return how many of the window's tokens must be read again, at their new positions."""
    _rewind(state, slot, SINK_LEN)
    state.sessions[slot].prompt_len = state.windows[slot].length
    return guesses.num_unread(state, slot)


@entry
def restart(state: State, slot: int, num_valid: int) -> None:
    """The window has changed after its first `num_valid` tokens. No draft is wanted for now."""
    session = state.sessions[slot]
    _rewind(state, slot, num_valid)
    session.begun = False
    session.k = 0
    queues.file(state, slot, False)


@entry
def quote(
    state: State, slots: Slots, k: int, min_confidence: float, out: NDArray[np.int64]
) -> None:
    """Fill the three zeroed rows of `out`, as those of `Quote`."""
    for i, slot in enumerate(slots):
        trunk = state.guesses[state.sessions[slot].trunk]
        if not guesses.is_complete(trunk, k, min_confidence):
            out[0, i] = k - trunk.length
            out[1, i] = max(0, guesses.num_unread(state, slot) - 1)
            out[2, i] = state.windows[slot].length


@entry
def ask(
    state: State,
    slots: Slots,
    k: int,
    min_confidence: float,
    drafts: NDArray[np.uint32],
    starts: Counts,
    lengths: Counts,
    needs: NDArray[np.float64],
) -> None:
    for i, slot in enumerate(slots):
        session = state.sessions[slot]
        if k != session.k:  # The branches' cells were laid out for the old one.
            guesses.drop_branches(state, slot)
        session.k = k
        session.min_confidence = min_confidence
        session.begun = False
        session.need = needs[i]
        session.useful_steps += needs[i]
        session.draft_len = min(lengths[i], k) if state.common.looks_ahead else NONE
        for place in range(session.draft_len):
            session.draft[place] = drafts[starts[i] + place]
        queues.file(state, slot, False)


@entry
def write_tables(
    state: State,
    slots: Slots,
    ends: Counts,
    tokens: NDArray[np.uint32],
    confidences: NDArray[np.uint8],
) -> int:
    """Fill the last three, as those of `Tables`. Return the length of the last two."""
    at = 0
    for i, slot in enumerate(slots):
        for number in range(1 + state.sessions[slot].num_branches):
            guess = guesses.numbered(state, slot, number)
            tokens[at] = MARK_ID
            confidences[at] = 0
            for place in range(guess.length):
                tokens[at + 1 + place] = guess.tokens[place, 0]
                confidences[at + 1 + place] = guess.confidences[place, 0]
            at += 1 + guess.length
        ends[i] = at
    return at
