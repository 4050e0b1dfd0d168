"""Picks the rows of the next pass: awaited drafts, then chunks of prompts, then look-ahead.

For each of those three kinds, the engines take turns. A turn goes to the engine whose best row has
the highest priority, and adds that one row. A heap keeps the engines in order meanwhile.

A pass is sized by its work, in the unit of `sources/estimate.py`, so it takes fewer sessions if
their windows are long. `break_even` is the work that takes as long as the fixed part of a pass, and
a `limit` is the work that the whole pass may reach.
"""

from __future__ import annotations

import math

from starsd_vllm.sources.estimate import SPARE_PASSES
from starsd_vllm.sources.interface import MAX_CATCH_UP, Records
from starsd_vllm.sources.trees import guesses, queues
from starsd_vllm.sources.trees.queues import AHEAD, DRAFTS, PROMPTS, URGENT_PROMPTS, VALUES
from starsd_vllm.sources.trees.state import NONE, State, entry, inner

# Once prompts have waited for this many passes, a chunk of one goes before the awaited drafts.
MAX_PASSES_WITHOUT_PROMPT = 4
# What an awaited row is worth, on the scale of look-ahead's values. On a CPU, hardly any look-ahead
# is worth holding up two such rows.
AWAITED_VALUE = 12.0

# The next two were chosen in the simulator, where a third more or less hardly changes the results.
# A pass's look-ahead takes at most this many times the pass's fixed cost.
LOOK_AHEAD_PASSES = 2
# Look-ahead goes on down to rows that are worth this part of the pass's average. A pass that
# stopped at the average would soon be over, but the next would pay its fixed cost for no better
# rows.
MIN_PART_OF_AVERAGE = 0.5


# Adding one row


@inner
def _add_row(state: State, slot: int, guess_id: int, start: int, end: int, predicts: bool) -> None:
    """Add a row that reads the guess's text from index `start` to `end`."""
    common = state.common
    session = state.sessions[slot]
    row = state.rows[common.num_rows]
    row.guess_id = guess_id
    row.start = start
    row.end = end
    row.next = NONE
    row.predicts = predicts
    common.work += queues.row_work(state, slot, end - start, end)

    if session.last_row == NONE:
        state.running[common.num_sessions].slot = slot
        state.running[common.num_sessions].first_row = common.num_rows
        common.num_sessions += 1
    else:
        state.rows[session.last_row].next = common.num_rows
    session.last_row = common.num_rows
    common.num_rows += 1
    common.num_tokens += end - start
    common.num_logits += predicts
    state.guesses[guess_id].running = predicts
    state.engines[state.statuses[slot].engine].is_running = True


@inner
def _num_fitting(state: State, slot: int, max_work: float) -> int:
    """How many of the trunk's unread tokens a row can read with about `max_work`: at least one."""
    common = state.common
    start = state.sessions[slot].num_computed
    num_tokens = max_work / (1 + start * common.read_context_work)
    if guesses.num_unread(state, slot) <= MAX_CATCH_UP:  # So few are not split over two passes.
        num_tokens = MAX_CATCH_UP
    num_tokens = min(max(num_tokens, 1), common.max_tokens - common.num_tokens)
    return int(min(num_tokens, guesses.cell_limit(state, slot) - start))


@inner
def _add_trunk_row(state: State, slot: int, max_work: float, now: float) -> None:
    """Add a row for the trunk's unread tokens, or for as many as take about `max_work`."""
    common = state.common
    session = state.sessions[slot]
    status = state.statuses[slot]
    trunk = state.guesses[session.trunk]
    num_unread = guesses.num_unread(state, slot)
    # Reading the last token predicts the next, so it is left unread if no more are wanted.
    num_to_read = num_unread if trunk.length < trunk.wanted_len else num_unread - 1
    count = min(num_to_read, _num_fitting(state, slot, max_work))
    start = session.num_computed
    predicts = count == num_unread
    _add_row(state, slot, session.trunk, start, start + count, predicts)
    session.num_computed = start + count
    session.num_reading = count
    common.prefill_tokens += max(0, min(count, session.prompt_len - start))
    if status.awaited:
        session.draft_begun = True
        common.worth += AWAITED_VALUE
        if predicts and not trunk.length:
            common.queue_seconds += now - status.heard_at


@inner
def _take_turn(state: State, engine: int, level: int, limit: float, now: float) -> None:
    """Give a row to the first session in one of the engine's queues, and charge the engine."""
    common = state.common
    slot = queues.first(state, engine, level)
    session = state.sessions[slot]
    work_before = common.work
    current_level, guess_id = queues.next_row(state, slot)
    # If the row's value has changed since it was queued, the session only moves to another queue.
    if current_level == session.level:
        if guess_id == session.trunk:
            _add_trunk_row(state, slot, limit - work_before, now)
        else:
            if guess_id == NONE:
                guess_id = guesses.start_branch(state, slot)
            end = state.windows[slot].length + state.guesses[guess_id].length
            _add_row(state, slot, guess_id, end - 1, end, True)
    queues.requeue(state, slot, True)

    work = common.work - work_before
    state.shares[engine].usage += work
    if level < queues.PROMPT:
        common.awaited_work += work
    if level >= queues.FIRST_AHEAD:
        common.worth += MIN_PART_OF_AVERAGE * VALUES[level] * work


# Deciding whose turn it is


@inner
def _priority(state: State, engine: int, value: float) -> float:
    """A row's value, times its engine's weight, over its engine's recent usage.

    This is proportional fairness. The constant keeps an idle engine's priority finite.
    """
    share = state.shares[engine]
    return value * share.weight / (share.usage + MAX_CATCH_UP)


@entry
def urgency(state: State) -> float:
    """The highest priority that any engine's next row has, or 0 if there is no work."""
    highest = 0.0
    for engine in range(state.common.num_engines):
        level = queues.best_level(state, engine, DRAFTS | PROMPTS | AHEAD)
        if level != NONE:
            value = AWAITED_VALUE if level < queues.PROMPT else VALUES[level]
            highest = max(highest, _priority(state, engine, value))
    return highest


@inner
def _sift_down(heap: Records, size: int, node: int, engine: int, priority: float) -> None:
    """Put the engine at this node of the heap, or as far below it as it belongs.

    `heap` is [at least `size`] of TURN, with the highest priority first.
    """
    while 2 * node + 1 < size:
        child = 2 * node + 1
        if child + 1 < size and heap[child + 1].priority > heap[child].priority:
            child += 1
        if heap[child].priority <= priority:
            break
        heap[node].engine = heap[child].engine
        heap[node].priority = heap[child].priority
        node = child
    heap[node].engine = engine
    heap[node].priority = priority


@inner
def _build_heap(state: State, mask: int) -> int:
    """Put the engines that have work at the levels in `mask` into `state.turns`. Count them."""
    heap = state.turns
    size = 0
    for engine in range(state.common.num_engines):
        level = queues.best_level(state, engine, mask)
        if level != NONE:
            heap[size].engine = engine
            heap[size].priority = _priority(state, engine, VALUES[level])
            size += 1
    for node in range(size // 2 - 1, -1, -1):
        _sift_down(heap, size, node, heap[node].engine, heap[node].priority)
    return size


# Filling a pass


@inner
def _is_full(state: State) -> bool:
    common = state.common
    return bool(common.num_tokens >= common.max_tokens or common.num_rows >= common.max_rows)


@inner
def _may_look_ahead(state: State, engine: int, level: int, limit: float, break_even: int) -> bool:
    """Whether the first session in this queue of look-ahead should get a row.

    A row makes the pass longer, and so holds up all the others. So its value for each unit of its
    work must be at least `common.worth` divided by the pass's whole work, including the fixed part.
    `common.worth` adds up AWAITED_VALUE for each awaited row, and MIN_PART_OF_AVERAGE of the value
    of each row of look-ahead.
    """
    common = state.common
    slot = queues.first(state, engine, level)
    work = queues.row_work(state, slot, 1, state.windows[slot].length)
    # The last row may take a pass over its limit only if no engine is waiting for that pass.
    if common.awaited_work and common.work + work > limit:
        return False
    return bool(VALUES[level] * (break_even + common.work) >= common.worth)


@inner
def _fill(state: State, mask: int, limit: float, break_even: int, now: float) -> None:
    """Add rows of one kind, turn by turn, until the pass has `limit` work or none are left.

    `mask` is DRAFTS, PROMPTS or AHEAD.
    """
    heap = state.turns
    size = _build_heap(state, mask)
    while size and state.common.work < limit and not _is_full(state):
        engine = heap[0].engine
        level = queues.best_level(state, engine, mask)
        if level != NONE:
            if mask != AHEAD or _may_look_ahead(state, engine, level, limit, break_even):
                _take_turn(state, engine, level, limit, now)
                level = queues.best_level(state, engine, mask)
            else:
                level = NONE

        if level == NONE:  # The engine gets no more turns.
            size -= 1
            _sift_down(heap, size, 0, heap[size].engine, heap[size].priority)
        else:
            _sift_down(heap, size, 0, engine, _priority(state, engine, VALUES[level]))


@inner
def _fill_prompts(state: State, limit: float, break_even: int, now: float) -> None:
    num_rows_before = state.common.num_rows
    _fill(state, PROMPTS, limit, break_even, now)
    if state.common.num_rows > num_rows_before:
        state.common.passes_without_prompt = 0


@inner
def _queued_levels(state: State) -> int:
    """A mask of the levels at which any engine has a session."""
    levels = 0
    for engine in range(state.common.num_engines):
        levels |= state.engines[engine].levels
    return levels


@entry
def schedule(state: State, break_even: int, now: float) -> tuple[int, int, int]:
    """Choose the next pass's rows, and put them in `state.rows` and `state.running`.

    Return the number of rows, the number of tokens that they read, and how many rows predict.
    """
    common = state.common
    common.num_sessions = 0
    common.num_rows = 0
    common.num_tokens = 0
    common.num_logits = 0
    common.work = 0
    common.awaited_work = 0
    common.worth = 0

    # Work that nobody waits for must not make a wait much longer, whether an engine is waiting
    # already or begins to during the pass.
    queued = _queued_levels(state)
    spare_work = break_even // 2 if queued & DRAFTS else SPARE_PASSES * break_even

    if queued & PROMPTS and common.passes_without_prompt >= MAX_PASSES_WITHOUT_PROMPT:
        # If a pass has only one row, no draft can share this one, so the chunk has its full size.
        chunk_work = SPARE_PASSES * break_even if common.max_rows == 1 else spare_work
        _fill_prompts(state, chunk_work, break_even, now)

    _fill(state, DRAFTS, math.inf, break_even, now)
    limit = common.work + max(spare_work, common.work // 4)

    if _queued_levels(state) & PROMPTS:
        common.passes_without_prompt += 1
        prompt_limit = limit
        if queued & AHEAD and not queued & URGENT_PROMPTS:
            # Nobody waits for these prompts, so they leave half of what is spare to look-ahead.
            prompt_limit = common.work + (limit - common.work) // 2
        _fill_prompts(state, prompt_limit, break_even, now)

    ahead_limit = min(limit, common.work + LOOK_AHEAD_PASSES * break_even)
    _fill(state, AHEAD, ahead_limit, break_even, now)
    return common.num_rows, common.num_tokens, common.num_logits
