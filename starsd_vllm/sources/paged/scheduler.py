"""Picks the rows of the next pass: awaited drafts, then chunks of prompts, then look-ahead."""

from __future__ import annotations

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


@inner
def _add_row(state: State, slot: int, guess: int, start: int, end: int, predicts: bool) -> None:
    common, status = state.common, state.statuses[slot]
    row = state.rows[common.num_rows]
    row.slot, row.guess, row.start, row.end = slot, guess, start, end
    row.predicts, row.copies = predicts, False
    common.num_rows += 1
    common.num_tokens += end - start
    state.guesses[guess].running = predicts
    state.sessions[slot].last_pass = common.pass_number
    state.engines[status.engine].is_running = True


@inner
def _add_trunk(state: State, slot: int, room: int, now: float) -> bool:
    """Add a row of at most `room` tokens, if the session may have the pages."""
    common, session, status = state.common, state.sessions[slot], state.statuses[slot]
    trunk, length = state.guesses[session.trunk], state.windows[slot].length
    wants, num_unread = trunk.length < trunk.wanted_len, guesses.num_unread(state, slot)
    ahead = trunk.wanted_len - 1 if wants and status.awaited else trunk.length
    if not eviction.make_room(state, slot, length + ahead, now):
        return False
    count = carries.reserve(state, slot, min(num_unread - (not wants), room))
    if session.stale_sink:
        _add_row(state, slot, session.trunk, 0, PAGE_SIZE, False)
        session.stale_sink = False
        common.num_sinks += 1
        common.num_tokens -= PAGE_SIZE
    start = session.num_computed
    _add_row(state, slot, session.trunk, start, start + count, count == num_unread)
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
        state.rows[state.common.num_rows - 1].copies = is_new and (end - 1) % PAGE_SIZE > 0
    queues.file(state, slot, True)


@inner
def _serve(state: State, slot: int, room: int, now: float) -> bool:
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
def _fill(state: State, kind: int, limit: int, break_even: int, now: float) -> None:
    """Add rows of one kind, engine by engine, until the pass has `limit` tokens."""
    common, heap, size = state.common, state.turns, 0
    limit = min(limit, common.max_tokens)
    for engine in range(common.num_engines):
        level = queues.best_level(state, engine, kind)
        if level != NONE:
            heap[size].engine, heap[size].priority = engine, _priority(state, engine, level)
            size += 1
    for at in range(size // 2 - 1, -1, -1):
        _sift(heap, size, at, heap[at].engine, heap[at].priority)
    while (
        size and common.num_tokens < limit and common.num_rows - common.num_sinks < common.max_rows
    ):
        engine, before = heap[0].engine, common.num_tokens
        level = queues.best_level(state, engine, kind)
        # A row that is worth less than the pass's average would only hold up the others.
        goes_on = level != NONE and (
            kind != AHEAD or VALUES[level] * (break_even + before) >= common.worth
        )
        if goes_on:
            goes_on = _serve(state, queues.first(state, engine, level), limit - before, now)
            count = common.num_tokens - before
            state.shares[engine].usage += count
            common.worth += VALUES[level] * count * (kind == AHEAD)
            common.num_awaited_tokens += count * (level < queues.PROMPT)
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
def _fill_prompts(state: State, limit: int, break_even: int, now: float) -> None:
    num_rows = state.common.num_rows
    _fill(state, PROMPTS, limit, break_even, now)
    if state.common.num_rows > num_rows:
        state.common.passes_without_prompt = 0


@entry
def schedule(state: State, break_even: int, now: float) -> tuple[int, int, int]:
    """Fill `state.rows`. Return their number, their tokens, and the most pages that one reads."""
    common, waiting = state.common, _waiting(state)
    common.pass_number += 1
    common.num_rows = common.num_sinks = common.num_tokens = common.num_awaited_tokens = 0
    common.worth = 0
    # Work that nobody waits for must not make a wait much longer, now or for the next to ask.
    spare = break_even // 2 if waiting & DRAFTS else SPARE_PASSES * break_even
    if waiting & PROMPTS and common.passes_without_prompt >= MAX_PASSES_WITHOUT_PROMPT:
        alone = common.max_rows == 1
        _fill_prompts(state, SPARE_PASSES * break_even if alone else spare, break_even, now)
    _fill(state, DRAFTS, common.max_tokens, break_even, now)
    limit = common.num_tokens + max(spare, common.num_tokens // 4)
    if _waiting(state) & PROMPTS:
        common.passes_without_prompt += 1
        shares = waiting & AHEAD and not waiting & URGENT_PROMPTS
        own_limit = (common.num_tokens + limit) // 2 if shares else limit
        _fill_prompts(state, own_limit, break_even, now)
        _fill(state, DRAFTS, common.max_tokens, break_even, now)  # whose prompts were found
    _fill(state, AHEAD, min(limit, common.num_tokens + 2 * break_even), break_even, now)
    longest = 0
    for row in state.rows[: common.num_rows]:
        longest = max(longest, row.end)
    num_tokens = common.num_tokens + common.num_sinks * PAGE_SIZE
    return common.num_rows, num_tokens, pages.pages_for(longest)
