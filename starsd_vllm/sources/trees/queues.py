"""Says what each session's next row is worth, and keeps the session in its engine's queue for that.

A session is filed again whenever it changes, so a pass never looks at those that it doesn't serve.

A session's first row in a pass reads its window, and its other rows then come cheap. So until it is
in the pass, a session is valued by all the rows that it has ready, and afterwards row by row.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from starsd_vllm.models.interface import NUM_CANDIDATES
from starsd_vllm.sources.interface import MAX_CATCH_UP
from starsd_vllm.sources.trees import guesses, lists
from starsd_vllm.sources.trees.state import FIRST_QUEUE, NONE, NUM_LEVELS, Record, State, inner

# An engine's queues. The rest are for look-ahead, each worth 0.71 of the one before.
BEGUN_DRAFT, AWAITED_DRAFT, BEGUN_PROMPT, AWAITED_PROMPT, PROMPT, FIRST_AHEAD = range(6)
_MAX_AHEAD = 3.0
# A row's value for its work, in each queue. A draft that has begun comes first, so some finish
# under load.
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
# What one more token of a branch is worth, if the target is sure to take that branch.
TOKEN_VALUE = 2.0

_widened: Any = np.int64  # numba wants one width of integer in all the tuples that are returned


@inner
def row_work(state: State, slot: int, num_tokens: int, context: float) -> float:
    """The work that a row adds to the next pass, as in `estimate.py`."""
    common = state.common
    context_work = num_tokens * common.read_context_work
    if state.sessions[slot].last_row == NONE:
        context_work = max(context_work, common.draft_context_work)
    return float(num_tokens + context * context_work)


@inner
def _prompt_value(state: State, slot: int, num_unread: int) -> float:
    """A prompt's value: the steps that the model would help with, over the work of reading it.

    An answer that has outlasted its engine's usual ones is taken to go on as long again.
    """
    usual = state.engines[state.statuses[slot].engine].useful_steps
    if not usual or state.common.reads_all_prompts:
        return math.inf
    mean_context = state.windows[slot].length - num_unread / 2
    work = row_work(state, slot, num_unread, mean_context)
    return float(STEP_VALUE * max(usual, state.sessions[slot].useful_steps) / work)


@inner
def _is_in_pass(session: Record, trunk: Record) -> bool:
    return bool(session.num_reading or trunk.running)


@inner
def _trunk_value(session: Record, trunk: Record) -> float:
    """A guess's first token is used up by the target's own, so depth comes first."""
    if _is_in_pass(session, trunk) or trunk.length >= trunk.wanted_len:
        return 0.0
    return float(trunk.chance * (1 + min(trunk.length, 2)))


@inner
def _branch_value(branch: Record) -> float:
    if branch.running or branch.length >= branch.wanted_len:
        return 0.0
    return float(TOKEN_VALUE * branch.chance)


@inner
def _best_ahead(state: State, slot: int) -> tuple[float, int]:
    """The value of the session's best row of look-ahead, and its guess as in `next_row`."""
    session = state.sessions[slot]
    trunk = state.guesses[session.trunk]
    value = _trunk_value(session, trunk)
    index = _widened(session.trunk)
    for branch in range(session.num_branches):
        branch_value = _branch_value(state.guesses[session.branches[branch]])
        if branch_value > value:
            value = branch_value
            index = _widened(session.branches[branch])

    chance, place = guesses.best_fork(state, slot)
    if TOKEN_VALUE * chance > value:
        # A branch reads the trunk's cells before its fork, so the trunk may have to catch up.
        if session.num_computed >= state.windows[slot].length + place:
            return TOKEN_VALUE * chance, _widened(NONE)
        if not _is_in_pass(session, trunk):
            return TOKEN_VALUE * chance, _widened(session.trunk)
    return value, index


@inner
def _joint_value(state: State, slot: int, best_value: float, first_work: float) -> float:
    """The value for their work of the rows that would share one reading of the window.

    Those are taken to be the ones that are worth at least a quarter of the best.
    """
    session = state.sessions[slot]
    trunk = state.guesses[session.trunk]
    least = best_value / 4
    total = _trunk_value(session, trunk)
    count = int(total > 0)
    for branch in range(session.num_branches):
        value = _branch_value(state.guesses[session.branches[branch]])
        if value >= least:
            total += value
            count += 1
    chance = 1.0
    for place in range(guesses.num_fork_places(state, slot)):
        for rank in range(session.num_forks[place] + 1, NUM_CANDIDATES):
            value = TOKEN_VALUE * chance * trunk.confidences[place, rank] / 255
            if value < least:
                break
            total += value
            count += 1
        chance *= trunk.confidences[place, 0] / 255
    return max(best_value / first_work, total / (first_work + max(count - 1, 0)))


@inner
def _ahead_level(state: State, slot: int, value: float) -> int:
    value *= state.sessions[slot].need
    steps_down = int(2 * math.log2(_MAX_AHEAD / max(value, 1e-6)))
    return min(FIRST_AHEAD + max(steps_down, 0), NUM_LEVELS - 1)


@inner
def next_row(state: State, slot: int) -> tuple[int, int]:
    """Its level, or NONE. Then its guess, or NONE for a branch that is yet to start."""
    session = state.sessions[slot]
    trunk = state.guesses[session.trunk]
    trunk_index = _widened(session.trunk)
    if session.draft_len != NONE:
        trunk.wanted_len = guesses.num_agreed(session, trunk) + 1 + session.k
    else:
        complete = guesses.is_complete(trunk, session.k, session.min_confidence)
        trunk.wanted_len = 0 if complete else session.k
    wants = trunk.length < trunk.wanted_len
    num_unread = guesses.num_unread(state, slot)
    if not _is_in_pass(session, trunk):
        if wants and state.statuses[slot].awaited:
            level = AWAITED_DRAFT if num_unread <= MAX_CATCH_UP else AWAITED_PROMPT
            return level - session.begun, trunk_index
        if not trunk.length and num_unread > (MAX_CATCH_UP if wants else 1):
            value = _prompt_value(state, slot, num_unread)
            if value * session.need >= VALUES[PROMPT]:
                return _widened(PROMPT), trunk_index
            return _ahead_level(state, slot, value), trunk_index

    value, index = _best_ahead(state, slot)
    if value == 0:
        return _widened(NONE), trunk_index
    num_tokens = num_unread if index == trunk_index else 1
    work = row_work(state, slot, num_tokens, state.windows[slot].length)
    if session.last_row == NONE:
        return _ahead_level(state, slot, _joint_value(state, slot, value, work)), index
    return _ahead_level(state, slot, value / work), index


@inner
def file(state: State, slot: int, continues: bool) -> None:
    """Drafts and prompts are served in order, and one that `continues` stays first.

    Of look-ahead the newest goes first, since the oldest is about to be overtaken by its engine.
    """
    session = state.sessions[slot]
    level = next_row(state, slot)[0]
    goes_first = continues or level >= FIRST_AHEAD
    if level == session.level and not goes_first:
        return
    remove(state, slot)
    if level != NONE:
        engine = state.statuses[slot].engine
        session.level = level
        state.engines[engine].levels |= 1 << level
        if goes_first:
            lists.push_front(state.links, _anchor(engine, level), slot)
        else:
            lists.push_back(state.links, _anchor(engine, level), slot)


@inner
def remove(state: State, slot: int) -> None:
    """It has no work until it is filed again."""
    session = state.sessions[slot]
    engine = state.statuses[slot].engine
    lists.unlink(state.links, slot)
    if session.level != NONE and first(state, engine, session.level) >= FIRST_QUEUE:
        state.engines[engine].levels &= ~(1 << session.level)
    session.level = NONE


@inner
def first(state: State, engine: int, level: int) -> int:
    return lists.after(state.links, _anchor(engine, level))


@inner
def best_level(state: State, engine: int, kind: int) -> int:
    levels = state.engines[engine].levels & kind
    if not levels:
        return NONE
    level = 0
    while not levels >> level & 1:
        level += 1
    return level


@inner
def _anchor(engine: int, level: int) -> int:
    return FIRST_QUEUE + engine * NUM_LEVELS + level
