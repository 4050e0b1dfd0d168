"""Says what each session's next row is worth, and queues the session by that value.

Each engine has NUM_LEVELS queues, and a queue's number is its *level*. A session that has work is
in exactly one of them. It is queued again whenever it changes, so the scheduler never has to look
at the sessions that a pass does not serve.

The first five levels are for drafts that an engine waits for, and for prompts. The others sort
look-ahead by its value for each unit of work, in steps of a factor of 0.71. The package's docstring
gives the formula.

A session's first row in a pass reads its window, and its other rows then come cheap. So until it is
in the pass, a session is valued by all the rows that it has ready, and afterwards row by row.

A `session` is one SESSION of state.py, and a `trunk` or `branch` is one GUESS.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from starsd_vllm.models.interface import NUM_CANDIDATES
from starsd_vllm.sources.interface import MAX_CATCH_UP
from starsd_vllm.sources.trees import guesses, lists
from starsd_vllm.sources.trees.state import FIRST_QUEUE, NONE, NUM_LEVELS, Record, State, inner

# The levels. Among levels of one kind, the lowest goes first.
BEGUN_DRAFT = 0  # The engine waits for this draft, and the draft has had a row.
AWAITED_DRAFT = 1  # The engine waits for this draft, which has had no row yet.
BEGUN_PROMPT = 2  # These two are as the first two, but more than MAX_CATCH_UP tokens are unread.
AWAITED_PROMPT = 3
PROMPT = 4  # Nobody waits for this prompt, but it is worth reading.
FIRST_AHEAD = 5  # The most valuable look-ahead. All further levels are look-ahead too.

# Sets of levels, as masks for an engine's `levels`.
DRAFTS = (1 << BEGUN_DRAFT) | (1 << AWAITED_DRAFT)
URGENT_PROMPTS = (1 << BEGUN_PROMPT) | (1 << AWAITED_PROMPT)
PROMPTS = URGENT_PROMPTS | (1 << PROMPT)
AHEAD = (1 << NUM_LEVELS) - (1 << FIRST_AHEAD)
# All work except look-ahead that is worth less than a branch with a chance of about a quarter.
LIKELY = (1 << (FIRST_AHEAD + 5)) - 1

# What one more token of a branch is worth, if the target is sure to take that branch.
BRANCH_TOKEN_VALUE = 2.0
# What the model adds to one step of a request that needs it, on the same scale.
STEP_VALUE = 4.0
# The top of the first level of look-ahead. Each two levels further down halve the value.
_MAX_AHEAD_VALUE = 3.0

# For each level, what its rows are taken to be worth for each unit of their work. A level of
# look-ahead has the middle of its range.
VALUES = np.zeros(NUM_LEVELS)
VALUES[BEGUN_DRAFT] = 1e6  # These go before any engine's new drafts, so some finish under load.
VALUES[AWAITED_DRAFT] = 1
VALUES[BEGUN_PROMPT] = 2
VALUES[AWAITED_PROMPT] = 2
VALUES[PROMPT] = 1
VALUES[FIRST_AHEAD:] = [
    _MAX_AHEAD_VALUE * 2 ** (-steps_down / 2 - 0.25)
    for steps_down in range(NUM_LEVELS - FIRST_AHEAD)
]

# numba wants one width of integer in all the tuples that a function returns.
_int64: Any = np.int64


# What rows cost, and what they are worth


@inner
def row_work(state: State, slot: int, num_tokens: int, context: float) -> float:
    """The work that a row adds to the next pass, if its tokens attend to `context` tokens.

    A session's first row costs at least as much as reading that context once.
    """
    common = state.common
    context_work = num_tokens * common.read_context_work
    if state.sessions[slot].last_row == NONE:
        context_work = max(context_work, common.draft_context_work)
    return float(num_tokens + context * context_work)


@inner
def _prompt_value(state: State, slot: int, num_unread: int) -> float:
    """A prompt's value: the steps that the model would help with, over the work of reading it.

    The engine's recent answers say how many steps to expect. An answer that has outlasted those is
    taken to go on as long again. Until one of the engine's answers has ended, there is no estimate,
    and the value is infinite.
    """
    usual_steps = state.engines[state.statuses[slot].engine].useful_steps
    if not usual_steps or state.common.reads_all_prompts:
        return math.inf
    mean_context = state.windows[slot].length - num_unread / 2
    work = row_work(state, slot, num_unread, mean_context)
    return float(STEP_VALUE * max(usual_steps, state.sessions[slot].useful_steps) / work)


@inner
def _trunk_has_row(session: Record, trunk: Record) -> bool:
    """Whether the trunk has a row in the pass already. A guess can have only one."""
    return bool(session.num_reading or trunk.running)


@inner
def _trunk_value(session: Record, trunk: Record) -> float:
    """What the trunk's next token is worth as look-ahead, or 0 if it can have no row.

    An outcome has at least one token, so a trunk of one token leaves nothing for the next draft.
    Its second and third tokens are therefore worth more than its first.
    """
    if _trunk_has_row(session, trunk) or trunk.length >= trunk.wanted_len:
        return 0.0
    return float(trunk.chance * (1 + min(trunk.length, 2)))


@inner
def _branch_value(branch: Record) -> float:
    """What a live branch's next token is worth, or 0 if the branch can have no row."""
    if branch.running or branch.length >= branch.wanted_len:
        return 0.0
    return float(BRANCH_TOKEN_VALUE * branch.chance)


@inner
def _best_ahead(state: State, slot: int) -> tuple[float, int]:
    """The value of the session's best row of look-ahead, or 0 if it has none, and that row's guess.

    The guess is given by its id, or as NONE if it is a branch that is yet to start.
    """
    session = state.sessions[slot]
    trunk = state.guesses[session.trunk]
    value = _trunk_value(session, trunk)
    guess_id = _int64(session.trunk)
    for number in range(session.num_branches):
        branch_value = _branch_value(state.guesses[session.branches[number]])
        if branch_value > value:
            value = branch_value
            guess_id = _int64(session.branches[number])

    chance, fork_position = guesses.best_fork(state, slot)
    new_branch_value = BRANCH_TOKEN_VALUE * chance
    if new_branch_value > value:
        if session.num_computed >= state.windows[slot].length + fork_position:
            return new_branch_value, _int64(NONE)
        # A branch reads the trunk's cells before its fork, so the trunk must fill those first.
        if not _trunk_has_row(session, trunk):
            return new_branch_value, _int64(session.trunk)
    return value, guess_id


@inner
def _joint_value(state: State, slot: int, best_value: float, first_work: float) -> float:
    """The value for each unit of work of a session that has no row in the pass yet.

    Its best row is worth `best_value` and costs `first_work`, which includes reading the window.
    Each further row is counted as one unit of work. The rows that would come along are taken to be
    the trunk's, and those of branches that are worth at least a quarter of the best.
    """
    session = state.sessions[slot]
    trunk = state.guesses[session.trunk]
    min_value = best_value / 4
    total_value = _trunk_value(session, trunk)
    num_rows = int(total_value > 0)
    for number in range(session.num_branches):
        value = _branch_value(state.guesses[session.branches[number]])
        if value >= min_value:
            total_value += value
            num_rows += 1

    # The branches that `guesses.best_fork` has yet to choose count too.
    prefix_chance = 1.0
    for position in range(guesses.num_fork_positions(state, slot)):
        for rank in range(session.num_forks[position] + 1, NUM_CANDIDATES):
            value = BRANCH_TOKEN_VALUE * prefix_chance * trunk.confidences[position, rank] / 255
            if value < min_value:
                break
            total_value += value
            num_rows += 1
        prefix_chance *= trunk.confidences[position, 0] / 255
    total_work = first_work + max(num_rows - 1, 0)
    return max(best_value / first_work, total_value / total_work)


@inner
def _ahead_level(state: State, slot: int, value: float) -> int:
    """The level of look-ahead for this value for each unit of work, times the session's need."""
    value *= state.sessions[slot].need
    steps_down = int(2 * math.log2(_MAX_AHEAD_VALUE / max(value, 1e-6)))
    return min(FIRST_AHEAD + max(steps_down, 0), NUM_LEVELS - 1)


@inner
def _wanted_trunk_len(session: Record, trunk: Record) -> int:
    """How long the trunk should get in this step."""
    if session.draft_len != NONE:
        # Look-ahead covers the accepted tokens, the target's own token, and the next draft.
        return guesses.num_agreed(session, trunk) + 1 + session.k
    if guesses.is_complete(trunk, session.k, session.min_confidence):
        return 0
    return session.k


@inner
def next_row(state: State, slot: int) -> tuple[int, int]:
    """Decide what the session's next row is, and bring its trunk's `wanted_len` up to date.

    Return the row's level, or NONE if the session has no work. Also return the id of the row's
    guess, or NONE for a branch that is yet to start.
    """
    session = state.sessions[slot]
    trunk = state.guesses[session.trunk]
    trunk_id = _int64(session.trunk)
    trunk.wanted_len = _wanted_trunk_len(session, trunk)
    wants_token = trunk.length < trunk.wanted_len
    num_unread = guesses.num_unread(state, slot)
    if not _trunk_has_row(session, trunk):
        if wants_token and state.statuses[slot].awaited:
            if num_unread <= MAX_CATCH_UP:
                level = BEGUN_DRAFT if session.draft_begun else AWAITED_DRAFT
            else:
                level = BEGUN_PROMPT if session.draft_begun else AWAITED_PROMPT
            return _int64(level), trunk_id

        # A row that predicts may read up to MAX_CATCH_UP tokens on the way. A session with more
        # unread tokens than that counts as a prompt.
        max_unread = MAX_CATCH_UP if wants_token else 1
        if not trunk.length and num_unread > max_unread:
            value = _prompt_value(state, slot, num_unread)
            if value * session.need >= VALUES[PROMPT]:
                return _int64(PROMPT), trunk_id
            # A prompt that is not worth its work has to compete with look-ahead.
            return _ahead_level(state, slot, value), trunk_id

    value, guess_id = _best_ahead(state, slot)
    if value == 0:
        return _int64(NONE), trunk_id
    num_tokens = num_unread if guess_id == trunk_id else 1
    work = row_work(state, slot, num_tokens, state.windows[slot].length)
    if session.last_row == NONE:
        return _ahead_level(state, slot, _joint_value(state, slot, value, work)), guess_id
    return _ahead_level(state, slot, value / work), guess_id


# The queues


@inner
def _anchor(engine: int, level: int) -> int:
    """The queue's own node in `state.links`."""
    return FIRST_QUEUE + engine * NUM_LEVELS + level


@inner
def first(state: State, engine: int, level: int) -> int:
    """The slot at the front of the queue. For an empty queue the result is FIRST_QUEUE or more."""
    return lists.after(state.links, _anchor(engine, level))


@inner
def best_level(state: State, engine: int, mask: int) -> int:
    """The lowest of the levels in `mask` at which the engine has a session, or NONE."""
    levels = state.engines[engine].levels & mask
    if not levels:
        return NONE
    level = 0
    while not (levels >> level) & 1:
        level += 1
    return level


@inner
def remove(state: State, slot: int) -> None:
    """Take the session out of its queue. It gets no rows until it is queued again."""
    session = state.sessions[slot]
    engine = state.statuses[slot].engine
    lists.unlink(state.links, slot)
    if session.level != NONE and first(state, engine, session.level) >= FIRST_QUEUE:
        state.engines[engine].levels &= ~(1 << session.level)
    session.level = NONE


@inner
def requeue(state: State, slot: int, was_served: bool) -> None:
    """Put the session in the queue for its next row. Call this whenever the session has changed.

    Drafts and prompts are served in the order of their arrival, so a session that has just been
    served goes back to the front. Of look-ahead the newest goes first, since the oldest is about to
    be overtaken by its engine's next step.
    """
    session = state.sessions[slot]
    level = next_row(state, slot)[0]
    goes_first = was_served or level >= FIRST_AHEAD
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
