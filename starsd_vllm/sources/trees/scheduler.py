"""Picks the rows of the next pass: awaited drafts, then chunks of prompts, then look-ahead.

A pass is sized by its work, as in `estimate.py`, so it takes fewer sessions with long windows.
"""

from __future__ import annotations

import math

from starsd_vllm.sources.estimate import SPARE_PASSES
from starsd_vllm.sources.interface import MAX_CATCH_UP, Records
from starsd_vllm.sources.trees import guesses, queues
from starsd_vllm.sources.trees.queues import AHEAD, DRAFTS, PROMPTS, URGENT_PROMPTS, VALUES
from starsd_vllm.sources.trees.state import NONE, State, entry, inner

# After this many passes without a chunk of a prompt, one goes first.
MAX_PASSES_WITHOUT_PROMPT = 4
# An awaited row, on the scale of look-ahead's values. On a CPU, two leave room for hardly any.
AWAITED_VALUE = 12.0
# These two were chosen in the simulator, where figures hardly change within a third either way.
# Look-ahead takes at most this many times a pass's fixed cost.
LOOK_AHEAD_PASSES = 2
# It goes on down to rows that are worth this part of the pass's average. A pass that stopped at the
# average would soon be over, but the next would have no better rows for its fixed cost.
LEAST_OF_AVERAGE = 0.5


@inner
def _add_row(state: State, slot: int, guess: int, start: int, end: int, predicts: bool) -> None:
    common = state.common
    session = state.sessions[slot]
    row = state.rows[common.num_rows]
    row.guess = guess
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
    state.guesses[guess].running = predicts
    state.engines[state.statuses[slot].engine].is_running = True


@inner
def _has_room(state: State) -> bool:
    common = state.common
    return bool(common.num_tokens < common.max_tokens and common.num_rows < common.max_rows)


@inner
def _num_fitting(state: State, slot: int, room: float) -> int:
    """How many more of the trunk's tokens take about `room` work. One always fits."""
    common = state.common
    start = state.sessions[slot].num_computed
    num_tokens = room / (1 + start * common.read_context_work)
    if guesses.num_unread(state, slot) <= MAX_CATCH_UP:  # too few to split over two passes
        num_tokens = MAX_CATCH_UP
    num_tokens = min(max(num_tokens, 1), common.max_tokens - common.num_tokens)
    return int(min(num_tokens, guesses.cell_limit(state, slot) - start))


@inner
def _add_trunk(state: State, slot: int, room: float, now: float) -> None:
    """Add a row of about `room` work at most."""
    common = state.common
    session = state.sessions[slot]
    status = state.statuses[slot]
    trunk = state.guesses[session.trunk]
    num_unread = guesses.num_unread(state, slot)
    wants = trunk.length < trunk.wanted_len
    count = min(num_unread - (not wants), _num_fitting(state, slot, room))
    start = session.num_computed
    predicts = count == num_unread
    _add_row(state, slot, session.trunk, start, start + count, predicts)
    session.num_computed = start + count
    session.num_reading = count
    common.prefill_tokens += max(0, min(count, session.prompt_len - start))
    if status.awaited:
        session.begun = True
        common.worth += AWAITED_VALUE
        if predicts and not trunk.length:
            common.queue_seconds += now - status.heard_at


@inner
def _serve(state: State, slot: int, room: float, now: float) -> None:
    """Give a turn to the first session of a queue."""
    session = state.sessions[slot]
    level, index = queues.next_row(state, slot)
    # Otherwise its value has changed since it was filed, and it only moves to another queue.
    if level == session.level:
        if index == session.trunk:
            _add_trunk(state, slot, room, now)
        else:
            if index == NONE:
                index = guesses.fork(state, slot)
            end = state.windows[slot].length + state.guesses[index].length
            _add_row(state, slot, index, end - 1, end, True)
    queues.file(state, slot, True)


@inner
def _priority(state: State, engine: int, value: float) -> float:
    """Proportional fairness: the best value for an engine's weight and recent usage."""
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
def _sift(heap: Records, size: int, at: int, engine: int, priority: float) -> None:
    """Put the engine at this place of the heap, or as far below it as it belongs."""
    while 2 * at + 1 < size:
        child = 2 * at + 1
        child += child + 1 < size and heap[child + 1].priority > heap[child].priority
        if heap[child].priority <= priority:
            break
        heap[at].engine = heap[child].engine
        heap[at].priority = heap[child].priority
        at = child
    heap[at].engine = engine
    heap[at].priority = priority


@inner
def _may_look_ahead(state: State, slot: int, value: float, limit: float, break_even: int) -> bool:
    """`value` is that of the session's next row, for each unit of its work."""
    common = state.common
    work = queues.row_work(state, slot, 1, state.windows[slot].length)
    if common.awaited_work and common.work + work > limit:
        return False
    # A row that is worth much less than the others would only hold them up.
    return bool(value * (break_even + common.work) >= common.worth)


@inner
def _fill(state: State, kind: int, limit: float, break_even: int, now: float) -> None:
    """Add rows of one kind, engine by engine, until the pass has `limit` work."""
    common = state.common
    heap = state.turns
    size = 0
    for engine in range(common.num_engines):
        level = queues.best_level(state, engine, kind)
        if level != NONE:
            heap[size].engine = engine
            heap[size].priority = _priority(state, engine, VALUES[level])
            size += 1
    for at in range(size // 2 - 1, -1, -1):
        _sift(heap, size, at, heap[at].engine, heap[at].priority)
    while size and common.work < limit and _has_room(state):
        engine = heap[0].engine
        level = queues.best_level(state, engine, kind)
        goes_on = level != NONE
        if goes_on:
            slot = queues.first(state, engine, level)
            value = VALUES[level]
            before = common.work
            goes_on = kind != AHEAD or _may_look_ahead(state, slot, value, limit, break_even)
            if goes_on:
                _serve(state, slot, limit - before, now)
            work = common.work - before
            state.shares[engine].usage += work
            common.worth += LEAST_OF_AVERAGE * value * work * (kind == AHEAD)
            common.awaited_work += work * (level < queues.PROMPT)
            level = queues.best_level(state, engine, kind)
        if goes_on and level != NONE:
            _sift(heap, size, 0, engine, _priority(state, engine, VALUES[level]))
        else:
            size -= 1
            _sift(heap, size, 0, heap[size].engine, heap[size].priority)


@inner
def _waiting(state: State) -> int:
    levels = 0
    for engine in range(state.common.num_engines):
        levels |= state.engines[engine].levels
    return levels


@inner
def _fill_prompts(state: State, limit: float, break_even: int, now: float) -> None:
    num_rows = state.common.num_rows
    _fill(state, PROMPTS, limit, break_even, now)
    if state.common.num_rows > num_rows:
        state.common.passes_without_prompt = 0


@entry
def schedule(state: State, break_even: int, now: float) -> tuple[int, int, int]:
    """Fill `state.rows`. Return their number, their tokens, and how many of them predict."""
    common = state.common
    waiting = _waiting(state)
    common.num_sessions = common.num_rows = common.num_tokens = common.num_logits = 0
    common.work = common.awaited_work = common.worth = 0
    # Work that nobody waits for must not make a wait much longer, now or for the next to ask.
    spare = break_even // 2 if waiting & DRAFTS else SPARE_PASSES * break_even
    if waiting & PROMPTS and common.passes_without_prompt >= MAX_PASSES_WITHOUT_PROMPT:
        alone = common.max_rows == 1
        _fill_prompts(state, SPARE_PASSES * break_even if alone else spare, break_even, now)
    _fill(state, DRAFTS, math.inf, break_even, now)
    limit = common.work + max(spare, common.work // 4)
    if _waiting(state) & PROMPTS:
        common.passes_without_prompt += 1
        shares = waiting & AHEAD and not waiting & URGENT_PROMPTS
        own_limit = common.work + (limit - common.work) // 2 if shares else limit
        _fill_prompts(state, own_limit, break_even, now)
    _fill(state, AHEAD, min(limit, common.work + LOOK_AHEAD_PASSES * break_even), break_even, now)
    return common.num_rows, common.num_tokens, common.num_logits
