"""A session's trunk and branches.

While an engine verifies a draft, its next history is the accepted part of that draft and one token
of the target's own. The trunk runs on past that point, and a branch starts at each other likely
outcome. A branch exists only from its first row on, so look-ahead that has no room costs nothing.

When the outcome arrives, the guess that foresaw it becomes the trunk. A branch's keys and values
are not moved. The trunk's next row reads those few tokens again, which takes no pass of its own.
"""

from __future__ import annotations

from starsd_vllm.models.batch import REACH, RECENT_CELLS
from starsd_vllm.models.interface import NUM_CANDIDATES
from starsd_vllm.sources.trees import shared_noise
from starsd_vllm.sources.trees.state import MAX_BRANCHES, NONE, Record, State, inner

MIN_BRANCH_CHANCE = 0.005
# Where a slot has no room for all branches at a draft's length, the last ones get this length.
SHORT_BRANCH_LEN = 4


@inner
def clear(guess: Record) -> None:
    """The running pass's token for it, if there is one, will be ignored."""
    guess.length = 0
    guess.wanted_len = 0
    guess.chance = 1
    guess.running = False
    guess.fork = 0
    guess.shift = 0


@inner
def drop_branches(state: State, slot: int) -> None:
    session = state.sessions[slot]
    if session.num_branches:
        for branch in range(session.num_branches):
            clear(state.guesses[session.branches[branch]])
        session.num_branches = 0
        for place in range(len(session.num_forks)):
            session.num_forks[place] = 0


@inner
def withdraw_all(state: State, slot: int) -> None:
    drop_branches(state, slot)
    clear(state.guesses[state.sessions[slot].trunk])


@inner
def numbered(state: State, slot: int, number: int) -> Record:
    """One of the session's live guesses: 0 is its trunk, and its branches follow."""
    session = state.sessions[slot]
    return state.guesses[session.branches[number - 1] if number else session.trunk]


@inner
def num_unread(state: State, slot: int) -> int:
    """The trunk's tokens that no pass has read. The last waits until the next is wanted."""
    session = state.sessions[slot]
    return state.windows[slot].length + state.guesses[session.trunk].length - session.num_computed


@inner
def cell_limit(state: State, slot: int) -> int:
    """A pass may write the slot's cells below this one.

    A recurrent model must not overwrite the inputs that follow its saved state in their ring.
    """
    if state.common.is_recurrent:
        return min(state.common.slot_len, state.sessions[slot].saved_at - REACH + RECENT_CELLS)
    return state.common.slot_len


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
def _free_cell(state: State, slot: int) -> int:
    """The branches' cells begin just past those that the trunk can need in this step."""
    session = state.sessions[slot]
    if session.num_branches:
        return session.free_cell
    longest_trunk = max(2 * session.k + 1, state.guesses[session.trunk].length)
    return state.windows[slot].length + longest_trunk


@inner
def num_fork_places(state: State, slot: int) -> int:
    """A branch may start at the trunk's first so many places."""
    session = state.sessions[slot]
    if session.draft_len == NONE or session.num_branches == MAX_BRANCHES:
        return 0
    if _free_cell(state, slot) + min(session.k, SHORT_BRANCH_LEN) > cell_limit(state, slot):
        return 0
    trunk = state.guesses[session.trunk]
    return min(num_agreed(session, trunk) + 1, trunk.length)


@inner
def best_fork(state: State, slot: int) -> tuple[float, int]:
    """The chance of the likeliest outcome that has no branch, and its place in the trunk."""
    session = state.sessions[slot]
    trunk = state.guesses[session.trunk]
    best_chance = 0.0
    best_place = NONE
    chance = 1.0  # that the target accepts the draft up to this place
    for place in range(num_fork_places(state, slot)):
        rank = session.num_forks[place] + 1
        if rank < NUM_CANDIDATES:
            outcome = chance * trunk.confidences[place, rank] / 255
            if outcome > max(best_chance, MIN_BRANCH_CHANCE):
                best_chance = outcome
                best_place = place
        chance *= trunk.confidences[place, 0] / 255
    return best_chance, best_place


@inner
def fork(state: State, slot: int) -> int:
    """Start the branch that `best_fork` finds, and return its guess."""
    session = state.sessions[slot]
    chance, place = best_fork(state, slot)
    index = session.branches[session.num_branches]
    branch = state.guesses[index]
    trunk = state.guesses[session.trunk]
    session.num_forks[place] += 1
    for at in range(place + 1):
        rank = session.num_forks[place] if at == place else 0
        branch.tokens[at, 0] = trunk.tokens[at, rank]
        branch.confidences[at, 0] = trunk.confidences[at, rank]
    branch.length = place + 1
    branch.chance = chance

    first_cell = _free_cell(state, slot)
    branch.fork = state.windows[slot].length + place
    branch.shift = first_cell - branch.fork
    num_later = MAX_BRANCHES - 1 - session.num_branches
    room = cell_limit(state, slot) - first_cell - num_later * SHORT_BRANCH_LEN
    num_cells = min(session.k, max(room, SHORT_BRANCH_LEN))
    branch.wanted_len = place + 1 + num_cells
    session.free_cell = first_cell + num_cells
    session.num_branches += 1
    return index


@inner
def commit(state: State, slot: int, count: int) -> None:
    """Go on with the guess that foresaw most of the window's last `count` tokens."""
    session = state.sessions[slot]
    num_foreseen = _num_foreseen(state, slot, session.trunk, count)
    start = state.windows[slot].length - count
    if session.noise_scale:
        for place in range(min(num_foreseen + 1, count, state.guesses[session.trunk].length)):
            outcomes = state.outcomes[session.trunk, place]
            shared_noise.learn(state, slot, outcomes, state.tokens[slot, start + place])
    if num_foreseen < count:  # The trunk's cells are wrong from there on.
        session.num_computed = min(session.num_computed, start + num_foreseen)
        for branch in range(session.num_branches):
            if _num_foreseen(state, slot, session.branches[branch], count) == count:
                _promote(state, slot, branch)
                num_foreseen = count
                break
    drop_branches(state, slot)

    trunk = state.guesses[session.trunk]
    if num_foreseen < count:
        clear(trunk)
        return
    trunk.length -= count
    trunk.chance = 1
    for place in range(trunk.length):
        for rank in range(NUM_CANDIDATES):
            trunk.tokens[place, rank] = trunk.tokens[place + count, rank]
            trunk.confidences[place, rank] = trunk.confidences[place + count, rank]
        trunk.chance *= trunk.confidences[place, 0] / 255
        if session.noise_scale:
            state.outcomes[session.trunk, place] = state.outcomes[session.trunk, place + count]


@inner
def _promote(state: State, slot: int, branch: int) -> None:
    session = state.sessions[slot]
    old_trunk = session.trunk
    session.trunk = session.branches[branch]
    session.branches[branch] = old_trunk
    state.guesses[session.trunk].fork = 0
    state.guesses[session.trunk].shift = 0


@inner
def _num_foreseen(state: State, slot: int, index: int, count: int) -> int:
    guess = state.guesses[index]
    start = state.windows[slot].length - count
    for place in range(min(guess.length, count)):
        if guess.tokens[place, 0] != state.tokens[slot, start + place]:
            return place
    return min(guess.length, count)
