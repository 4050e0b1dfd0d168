"""A session's trunk and branches.

While an engine verifies a draft, its next history is the accepted part of that draft and one token
of the target's own. The trunk runs on past that point, and a branch starts at each other likely
outcome. A branch exists only from its first row on, so look-ahead that has no room costs nothing.
"""

from __future__ import annotations

from starsd_vllm.models.batch import PAGE_SIZE
from starsd_vllm.models.interface import NUM_CANDIDATES
from starsd_vllm.sources.paged import pages
from starsd_vllm.sources.paged.compiled import inner
from starsd_vllm.sources.paged.state import (
    CARRIES,
    MAX_ALL_BRANCHES,
    MAX_BRANCHES,
    NO_CARRY,
    NONE,
    PAGES,
    Record,
    State,
)

MIN_BRANCH_CHANCE = 0.005


@inner
def new_guess(state: State) -> int:
    common = state.common
    index = common.free_guess
    if index == NONE:
        index = common.num_guesses
        common.num_guesses += 1
    else:
        common.free_guess = state.guesses[index].next_free
    clear(state.guesses[index])
    return index


@inner
def free_guess(state: State, index: int) -> None:
    guess = state.guesses[index]
    for own in range(guess.num_pages):
        pages.release(state, guess.pages[own])
        if state.common.num_carries:
            pages.release(state, guess.carries[own])
    clear(guess)
    guess.next_free, state.common.free_guess = state.common.free_guess, index


@inner
def clear(guess: Record) -> None:
    """The running pass's token for it, if there is one, will be ignored."""
    guess.length = guess.wanted_len = guess.num_pages = 0
    guess.chance, guess.running = 1, False


@inner
def drop_branches(state: State, slot: int) -> None:
    session = state.sessions[slot]
    if session.num_branches:
        for branch in range(session.num_branches):
            free_guess(state, session.branches[branch])
        state.common.num_branches -= session.num_branches
        session.num_branches = 0
        for place in range(len(session.num_forks)):
            session.num_forks[place] = 0


@inner
def num_unread(state: State, slot: int) -> int:
    """The trunk's tokens that no pass has read. The last waits until the next is wanted."""
    session = state.sessions[slot]
    return state.windows[slot].length + state.guesses[session.trunk].length - session.num_computed


@inner
def is_complete(guess: Record, k: int, min_confidence: float) -> bool:
    """As `protocol.guesses.is_complete`."""
    chance = 1.0
    for place in range(min(guess.length, k)):
        chance *= guess.confidences[place, 0] / 255
    return guess.length >= k or chance < min_confidence


@inner
def num_agreed(session: Record, trunk: Record) -> int:
    """How far the trunk says the same as the draft that the engine is verifying."""
    count = 0
    while count < min(trunk.length, session.draft_len):
        if trunk.tokens[count, 0] != session.draft[count]:
            break
        count += 1
    return count


@inner
def best_fork(state: State, slot: int) -> tuple[float, int]:
    """The chance of the likeliest outcome that has no branch, and its place in the trunk."""
    session, common = state.sessions[slot], state.common
    trunk, best_chance, best_place, chance = state.guesses[session.trunk], 0.0, NONE, 1.0
    has_room = session.num_branches < MAX_BRANCHES and common.num_branches < MAX_ALL_BRANCHES
    if not (session.may_fork and has_room) or session.stale_sink:
        return best_chance, best_place
    # A branch copies a page before its pass begins, so what it needs must be computed by then.
    num_ready = session.num_computed - session.num_reading - state.windows[slot].length
    for place in range(min(num_agreed(session, trunk) + 1, trunk.length, num_ready + 1)):
        rank = session.num_forks[place] + 1
        if rank < NUM_CANDIDATES:
            outcome = chance * trunk.confidences[place, rank] / 255
            if outcome > max(best_chance, MIN_BRANCH_CHANCE):
                best_chance, best_place = outcome, place
        chance *= trunk.confidences[place, 0] / 255
    return best_chance, best_place


@inner
def fork(state: State, slot: int, place: int, chance: float) -> int:
    """Start the branch that `best_fork` found, if there are pages to spare. It evicts nobody."""
    session, start = state.sessions[slot], state.windows[slot].length + place
    num_pages = pages.pages_for(start + session.k) - start // PAGE_SIZE
    carries = state.common.num_carries > 0
    for pool in range(1 + carries):
        if state.pools[pool].num_available <= num_pages:
            return NONE
    index = new_guess(state)
    branch, trunk = state.guesses[index], state.guesses[session.trunk]
    session.num_forks[place] += 1
    for at in range(place + 1):
        rank = session.num_forks[place] if at == place else 0
        branch.tokens[at, 0] = trunk.tokens[at, rank]
        branch.confidences[at, 0] = trunk.confidences[at, rank]
    branch.length, branch.wanted_len, branch.chance = place + 1, place + 1 + session.k, chance
    branch.first_page, branch.num_pages = start // PAGE_SIZE, num_pages
    for own in range(num_pages):
        branch.pages[own] = pages.take(state, PAGES)
        branch.carries[own] = pages.take(state, CARRIES) if carries else NO_CARRY
    session.branches[session.num_branches] = index
    session.num_branches += 1
    state.common.num_branches += 1
    return index


@inner
def commit(state: State, slot: int, count: int) -> None:
    """Go on with the guess that foresaw most of the window's last `count` tokens."""
    session, start = state.sessions[slot], state.windows[slot].length - count
    num_foreseen, best = _num_foreseen(state, slot, session.trunk, count), NONE
    for branch in range(session.num_branches):
        more = _num_foreseen(state, slot, session.branches[branch], count)
        if more > num_foreseen:
            num_foreseen, best = more, branch
    if best != NONE:
        session.trunk, session.branches[best] = session.branches[best], session.trunk
        _take_pages(state, slot, start)
    drop_branches(state, slot)
    trunk = state.guesses[session.trunk]
    if num_foreseen < count:
        session.num_computed = min(session.num_computed, start + num_foreseen)
        clear(trunk)
        return
    trunk.length, trunk.chance = trunk.length - count, 1
    for place in range(trunk.length):
        for rank in range(NUM_CANDIDATES):
            trunk.tokens[place, rank] = trunk.tokens[place + count, rank]
            trunk.confidences[place, rank] = trunk.confidences[place + count, rank]
        trunk.chance *= trunk.confidences[place, 0] / 255


@inner
def _num_foreseen(state: State, slot: int, index: int, count: int) -> int:
    guess, start = state.guesses[index], state.windows[slot].length - count
    for place in range(min(guess.length, count)):
        if guess.tokens[place, 0] != state.tokens[slot, start + place]:
            return place
    return min(guess.length, count)


@inner
def _take_pages(state: State, slot: int, start: int) -> None:
    """The new trunk's own pages become the session's."""
    session = state.sessions[slot]
    trunk = state.guesses[session.trunk]
    pages.truncate(state, slot, trunk.first_page)
    for own in range(trunk.num_pages):
        pages.append(state, slot, trunk.pages[own], trunk.carries[own])
    trunk.num_pages = 0
    session.num_computed = start + trunk.length - 1 + trunk.running
