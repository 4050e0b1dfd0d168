"""Picks the rows of the next pass: awaited drafts, then chunks of prompts, then look-ahead.

A pass is sized by its work, as in `estimate.py`, so it takes fewer rows with long histories.
"""

from __future__ import annotations

import math

from starsd_vllm.models.batch import PAGE_SIZE
from starsd_vllm.sources.estimate import SPARE_PASSES
from starsd_vllm.sources.interface import MAX_CATCH_UP
from starsd_vllm.sources.ledger import Records
from starsd_vllm.sources.paged import carries, eviction, guesses, pages, prefixes, queues
from starsd_vllm.sources.paged.compiled import entry, inner
from starsd_vllm.sources.paged.queues import AHEAD, DRAFTS, PROMPTS, URGENT_PROMPTS, VALUES
from starsd_vllm.sources.paged.state import NONE, State

# After this many passes without a chunk of a prompt, one goes first.
MAX_PASSES_WITHOUT_PROMPT = 4
# An awaited row, on the scale of look-ahead's values. On a CPU, two leave room for hardly any.
AWAITED_VALUE = 12.0
# A row's part in the average that `usual_work` is.
ROW_WEIGHT = 0.02


@inner
def _add_row(state: State, slot: int, guess: int, start: int, end: int, predicts: bool) -> None:
    common, status = state.common, state.statuses[slot]
    row = state.rows[common.num_rows]
    row.slot, row.guess, row.start, row.end = slot, guess, start, end
    row.predicts, row.copies = predicts, False
    common.num_rows += 1
    if predicts:
        common.usual_work += ROW_WEIGHT * (queues.row_work(state, 1, end) - common.usual_work)
    state.guesses[guess].running = predicts
    state.sessions[slot].last_pass = common.pass_number
    state.engines[status.engine].is_running = True


@inner
def _count_row(state: State, num_tokens: int, context: int) -> None:
    state.common.num_tokens += num_tokens
    state.common.work += queues.row_work(state, num_tokens, context)


@inner
def _num_fitting(state: State, room: float, context: int) -> int:
    """How many tokens of a chunk take about `room` work. One always fits."""
    common = state.common
    num_tokens = room / (1 + context * common.read_context_work)
    return max(1, int(min(num_tokens, common.max_tokens - common.num_tokens)))


@inner
def _add_trunk(state: State, slot: int, room: float, now: float) -> bool:
    """Add a row of about `room` work at most, if the session may have the pages."""
    common, session, status = state.common, state.sessions[slot], state.statuses[slot]
    trunk, length = state.guesses[session.trunk], state.windows[slot].length
    wants, num_unread = trunk.length < trunk.wanted_len, guesses.num_unread(state, slot)
    ahead = trunk.wanted_len - 1 if wants and status.awaited else trunk.length
    if not eviction.make_room(state, slot, length + ahead, now):
        return False
    num_fitting = _num_fitting(state, room, session.num_computed)
    count = carries.reserve(state, slot, min(num_unread - (not wants), num_fitting))
    if session.stale_sink:
        _add_row(state, slot, session.trunk, 0, PAGE_SIZE, False)
        session.stale_sink = False
        common.num_sinks += 1
    start = session.num_computed
    _add_row(state, slot, session.trunk, start, start + count, count == num_unread)
    _count_row(state, count, start + count)
    session.num_computed, session.num_reading = start + count, count
    unread_prompt = session.prompt_len - state.windows[slot].num_skipped - start
    common.prefill_tokens += max(0, min(count, unread_prompt))
    if status.awaited:
        session.begun = True
        common.worth += AWAITED_VALUE
        if count == num_unread and not trunk.length:
            common.queue_seconds += now - status.heard_at
    queues.file(state, slot, True)
    return True


@inner
def _add_branch(state: State, slot: int, index: int) -> None:
    is_new = index == NONE
    if is_new:
        chance, place = guesses.best_fork(state, slot)
        index = guesses.fork(state, slot, place, chance)
    if index == NONE:
        state.sessions[slot].may_fork = False
    else:
        end = state.windows[slot].length + state.guesses[index].length
        _add_row(state, slot, index, end - 1, end, True)
        _count_row(state, 1, end)
        state.rows[state.common.num_rows - 1].copies = is_new and (end - 1) % PAGE_SIZE > 0
    queues.file(state, slot, True)


@inner
def _serve(state: State, slot: int, room: float, now: float) -> bool:
    """Give a turn to the first session of a queue. Return False if it must keep waiting there."""
    session = state.sessions[slot]
    prefixes.reuse(state, slot)
    level, index = queues.next_row(state, slot)
    if level != session.level:
        queues.file(state, slot, True)
        return True
    if index != session.trunk:
        _add_branch(state, slot, index)
        return True
    reader = slot
    while prefixes.reader_for(state, reader) != NONE:
        reader = prefixes.reader_for(state, reader)
        if state.sessions[reader].num_reading:
            return False
        prefixes.reuse(state, reader)
    if reader != slot and guesses.num_unread(state, reader) > 1:
        if _add_trunk(state, reader, room, now):
            return False
        state.sessions[reader].has_claims = False
        return True
    if _add_trunk(state, slot, room, now):
        return True
    if session.begun and state.statuses[slot].awaited:
        # It lacks a carry. If all such drafts kept theirs, none could go on.
        session.begun = False
        queues.file(state, slot, True)
        return True
    if state.statuses[slot].awaited:  # for the drafts that have begun
        return False
    queues.remove(state, slot)
    return True


@inner
def _priority(state: State, engine: int, level: int) -> float:
    """Proportional fairness: the best value for an engine's weight and recent usage."""
    share = state.shares[engine]
    return VALUES[level] * share.weight / (share.usage + MAX_CATCH_UP)


@inner
def _sift(heap: Records, size: int, at: int, engine: int, priority: float) -> None:
    """Put the engine at this place of the heap, or as far below it as it belongs."""
    while 2 * at + 1 < size:
        child = 2 * at + 1
        child += child + 1 < size and heap[child + 1].priority > heap[child].priority
        if heap[child].priority <= priority:
            break
        heap[at].engine, heap[at].priority = heap[child].engine, heap[child].priority
        at = child
    heap[at].engine, heap[at].priority = engine, priority


@inner
def _may_look_ahead(state: State, slot: int, value: float, limit: float, break_even: int) -> bool:
    """`value` is that of the session's next row, for each unit of its work."""
    common = state.common
    work = queues.row_work(state, 1, state.windows[slot].length)
    if common.awaited_work and common.work + work > limit:
        return False
    # A row that is worth less than the pass's average would only hold up the others.
    return bool(value * (break_even + common.work) >= common.worth)


@inner
def _fill(state: State, kind: int, limit: float, break_even: int, now: float) -> None:
    """Add rows of one kind, engine by engine, until the pass has `limit` work."""
    common, heap, size = state.common, state.turns, 0
    for engine in range(common.num_engines):
        level = queues.best_level(state, engine, kind)
        if level != NONE:
            heap[size].engine, heap[size].priority = engine, _priority(state, engine, level)
            size += 1
    for at in range(size // 2 - 1, -1, -1):
        _sift(heap, size, at, heap[at].engine, heap[at].priority)
    while (
        size
        and common.work < limit
        and common.num_tokens < common.max_tokens
        and common.num_rows - common.num_sinks < common.max_rows
    ):
        engine = heap[0].engine
        level = queues.best_level(state, engine, kind)
        goes_on = level != NONE
        if goes_on:
            slot = queues.first(state, engine, level)
            value = VALUES[level] / common.usual_work
            before = common.work
            goes_on = kind != AHEAD or _may_look_ahead(state, slot, value, limit, break_even)
            goes_on = goes_on and _serve(state, slot, limit - before, now)
            work = common.work - before
            state.shares[engine].usage += work
            common.worth += value * work * (kind == AHEAD)
            common.awaited_work += work * (level < queues.PROMPT)
            level = queues.best_level(state, engine, kind)
        if goes_on and level != NONE:
            _sift(heap, size, 0, engine, _priority(state, engine, level))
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
    """Fill `state.rows`. Return their number, their tokens, and the most pages that one reads."""
    common, waiting = state.common, _waiting(state)
    common.pass_number += 1
    common.num_rows = common.num_sinks = common.num_tokens = 0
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
        _fill(state, DRAFTS, math.inf, break_even, now)  # whose prompts were found
    _fill(state, AHEAD, min(limit, common.work + 2 * break_even), break_even, now)
    longest = 0
    for row in state.rows[: common.num_rows]:
        longest = max(longest, row.end)
    num_tokens = common.num_tokens + common.num_sinks * PAGE_SIZE
    return common.num_rows, num_tokens, pages.pages_for(longest)
