"""Says what each session's next row is worth, and keeps the session in its engine's queue for that.

A session is filed again whenever it changes, so a pass never looks at those that it doesn't serve.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from starsd_vllm.sources.interface import MAX_CATCH_UP
from starsd_vllm.sources.paged import guesses, lists
from starsd_vllm.sources.paged.compiled import inner
from starsd_vllm.sources.paged.state import FIRST_QUEUE, NONE, NUM_LEVELS, QUEUED, State

# An engine's queues. The rest are for look-ahead, each worth 0.71 of the one before.
BEGUN_DRAFT, AWAITED_DRAFT, BEGUN_PROMPT, AWAITED_PROMPT, PROMPT, FIRST_AHEAD = range(6)
_MAX_AHEAD = 3.0
# A row's value for its work, in each queue. A draft that has begun comes first, so some finish
# under load. Look-ahead's values are for the work of a usual row, so that its queues still tell
# likely guesses from unlikely ones when all histories are long.
VALUES = np.array(
    [1e6, 1, 2, 2, 1, *(_MAX_AHEAD * 2 ** (-n / 2 - 0.25) for n in range(NUM_LEVELS - FIRST_AHEAD))]
)
# The kinds of work, as bits of `levels`.
DRAFTS = (1 << BEGUN_PROMPT) - 1
PROMPTS = (1 << FIRST_AHEAD) - 1 - DRAFTS
AHEAD = (1 << NUM_LEVELS) - (1 << FIRST_AHEAD)
URGENT_PROMPTS = PROMPTS - (1 << PROMPT)
# All but look-ahead that is worth less than a branch with a chance of about a quarter.
LIKELY = (1 << FIRST_AHEAD + 5) - 1
# What the model adds to one step of a request that needs it, on the same scale.
STEP_VALUE = 4.0


@inner
def row_work(state: State, num_tokens: int, context: float) -> float:
    """The work of one row, as in `estimate.py`. A row of few tokens still reads all its context."""
    common = state.common
    context_work = max(common.draft_context_work, num_tokens * common.read_context_work)
    return float(num_tokens + context * context_work)


@inner
def _prompt_value(state: State, slot: int, num_unread: int) -> float:
    """A prompt's value: the steps that the model would help with, over the work of reading it.

    An answer that has outlasted its engine's usual ones is taken to go on as long again. What the
    engine had in its prefix cache is free, since others are likely to bring it too.
    """
    session, window = state.sessions[slot], state.windows[slot]
    usual = state.engines[state.statuses[slot].engine].needy_steps
    if not usual or state.common.needs_states:
        return math.inf
    num_own = min(num_unread, window.length + window.num_skipped - session.num_cached)
    mean_context = window.length - num_own / 2
    work = num_own * (1 + mean_context * state.common.read_context_work)
    return float(STEP_VALUE * max(usual, session.needy_steps) / max(work, 1))


@inner
def next_row(state: State, slot: int) -> tuple[int, int]:
    """Its level, or NONE. Then its guess, or NONE for a branch that is yet to start."""
    session = state.sessions[slot]
    trunk, value, index = state.guesses[session.trunk], 0.0, NONE
    trunk_index: Any = np.int64(session.trunk)  # numba wants one width in all returned tuples
    if session.draft_len != NONE:
        trunk.wanted_len = guesses.num_agreed(session, trunk) + 1 + session.k
    else:
        complete = guesses.is_complete(trunk, session.k, session.min_confidence)
        trunk.wanted_len = 0 if complete else session.k
    context = state.windows[slot].length
    if not (session.num_reading or trunk.running):
        num_unread, wants = guesses.num_unread(state, slot), trunk.length < trunk.wanted_len
        if wants and state.statuses[slot].awaited:
            level = AWAITED_DRAFT if num_unread <= MAX_CATCH_UP else AWAITED_PROMPT
            return level - session.begun, trunk_index
        if wants and num_unread <= MAX_CATCH_UP:
            # A guess's first token is used up by the target's own, so depth comes first.
            value = trunk.chance * (1 + min(trunk.length, 2)) / row_work(state, num_unread, context)
            index = session.trunk
        elif num_unread > 1 and (wants or not trunk.length):
            value, index = _prompt_value(state, slot, num_unread), session.trunk
            if value * session.need >= VALUES[PROMPT]:
                return PROMPT, trunk_index
    branch_work = row_work(state, 1, context)
    for branch in range(session.num_branches):
        guess = state.guesses[session.branches[branch]]
        branch_value = 2 * guess.chance / branch_work
        if guess.length < guess.wanted_len and not guess.running and branch_value > value:
            value = branch_value
            index = session.branches[branch]
    fork_value = 2 * guesses.best_fork(state, slot)[0] / branch_work
    if fork_value > value:
        value, index = fork_value, NONE
    if value == 0 and index == NONE:
        return NONE, NONE
    value *= state.common.usual_work
    steps_down = int(2 * math.log2(_MAX_AHEAD / max(value * session.need, 1e-6)))
    return min(FIRST_AHEAD + max(steps_down, 0), NUM_LEVELS - 1), index


@inner
def file(state: State, slot: int, continues: bool) -> None:
    """Drafts and prompts are served in order, and one that `continues` stays first.

    Of look-ahead the newest goes first, since the oldest is about to be overtaken by its engine.
    """
    session, level = state.sessions[slot], next_row(state, slot)[0]
    goes_first = continues or level >= FIRST_AHEAD
    if level == session.level and not goes_first:
        return
    remove(state, slot)
    if level != NONE:
        engine, session.level = state.statuses[slot].engine, level
        state.engines[engine].levels |= 1 << level
        if goes_first:
            lists.push_front(state.links[QUEUED], _anchor(engine, level), slot)
        else:
            lists.push_back(state.links[QUEUED], _anchor(engine, level), slot)


@inner
def remove(state: State, slot: int) -> None:
    """It has no work until it is filed again."""
    session, engine = state.sessions[slot], state.statuses[slot].engine
    lists.unlink(state.links[QUEUED], slot)
    if session.level != NONE and first(state, engine, session.level) >= FIRST_QUEUE:
        state.engines[engine].levels &= ~(1 << session.level)
    session.level = NONE


@inner
def first(state: State, engine: int, level: int) -> int:
    return lists.after(state.links[QUEUED], _anchor(engine, level))


@inner
def best_level(state: State, engine: int, kind: int) -> int:
    levels, level = state.engines[engine].levels & kind, 0
    if not levels:
        return NONE
    while not levels >> level & 1:
        level += 1
    return level


@inner
def _anchor(engine: int, level: int) -> int:
    return FIRST_QUEUE + engine * NUM_LEVELS + level
