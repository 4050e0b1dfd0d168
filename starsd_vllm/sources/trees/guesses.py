"""A session's trunk and branches: which branch starts next, and what an outcome does to them.

The package's docstring has a picture. A branch is started only when the scheduler gives it its
first row, so look-ahead for which no pass has time costs nothing.

When a branch becomes the trunk, its keys and values are not moved to the trunk's cells. The trunk's
next row reads those few tokens again, which takes no pass of its own.

A `session` is one SESSION of state.py, and a `guess`, `trunk` or `branch` is one GUESS.
"""

from __future__ import annotations

from starsd_vllm.models.batch import CELLS_PER_RING, MAX_LOOKBACK
from starsd_vllm.models.interface import NUM_CANDIDATES
from starsd_vllm.sources.trees import shared_noise
from starsd_vllm.sources.trees.state import MAX_BRANCHES, NONE, Record, State, inner

# An outcome gets a branch only if it is likelier than this.
MIN_BRANCH_CHANCE = 0.005
# If a slot has too few cells for k tokens on every branch, the last branches get this many.
SHORT_BRANCH_LEN = 4


# Reading a session's guesses


@inner
def live_guess(state: State, slot: int, number: int) -> Record:
    """The session's trunk for number 0, and its branches for 1 to `num_branches`."""
    session = state.sessions[slot]
    guess_id = session.branches[number - 1] if number else session.trunk
    return state.guesses[guess_id]


@inner
def num_unread(state: State, slot: int) -> int:
    """How many tokens of the trunk's text no pass has read.

    Reading the last token is what predicts the next, so it stays unread until the next is wanted.
    """
    session = state.sessions[slot]
    return state.windows[slot].length + state.guesses[session.trunk].length - session.num_computed


@inner
def cell_limit(state: State, slot: int) -> int:
    """The first of the slot's cells that a pass must not write.

    A recurrent model must not overwrite the inputs that follow its saved state in their ring.
    """
    if state.common.is_recurrent:
        return min(
            state.common.slot_len, state.sessions[slot].saved_at - MAX_LOOKBACK + CELLS_PER_RING
        )
    return state.common.slot_len


@inner
def is_complete(guess: Record, k: int, min_confidence: float) -> bool:
    """Whether the guess is a whole draft: it has k tokens, or has become too unlikely to go on.

    The engine decides the same with `protocol.guesses.is_complete`, and the two must agree.
    """
    chance = 1.0
    for position in range(min(guess.length, k)):
        chance *= guess.confidences[position, 0] / 255
    return guess.length >= k or chance < min_confidence


@inner
def num_agreed(session: Record, trunk: Record) -> int:
    """For how many tokens the trunk says the same as the draft that the engine is verifying."""
    count = 0
    while count < min(trunk.length, session.draft_len):
        if trunk.tokens[count, 0] != session.draft[count]:
            break
        count += 1
    return count


# Starting branches


@inner
def _free_cell(state: State, slot: int) -> int:
    """Where the next branch's cells begin. The first lies past all that the trunk can need."""
    session = state.sessions[slot]
    if session.num_branches:
        return session.free_cell
    longest_trunk = max(2 * session.k + 1, state.guesses[session.trunk].length)
    return state.windows[slot].length + longest_trunk


@inner
def num_fork_positions(state: State, slot: int) -> int:
    """At how many of the trunk's first positions a new branch may start.

    An outcome is a part of the engine's draft and one more token. So a branch can foresee one only
    if the trunk agrees with that draft at all positions before the fork.
    """
    session = state.sessions[slot]
    if session.draft_len == NONE or session.num_branches == MAX_BRANCHES:
        return 0
    if _free_cell(state, slot) + min(session.k, SHORT_BRANCH_LEN) > cell_limit(state, slot):
        return 0
    trunk = state.guesses[session.trunk]
    return min(num_agreed(session, trunk) + 1, trunk.length)


@inner
def best_fork(state: State, slot: int) -> tuple[float, int]:
    """Choose the next branch, which is for the likeliest outcome that has none yet.

    Return that outcome's chance and the position of the fork, or 0 and NONE if no branch should
    start. At each position the runners-up get their branches in the order of their ranks, so the
    position also says which token is meant.
    """
    session = state.sessions[slot]
    trunk = state.guesses[session.trunk]
    best_chance = 0.0
    best_position = NONE
    prefix_chance = 1.0  # that the target accepts all of the draft before this position
    for position in range(num_fork_positions(state, slot)):
        rank = session.num_forks[position] + 1
        if rank < NUM_CANDIDATES:
            chance = prefix_chance * trunk.confidences[position, rank] / 255
            if chance > max(best_chance, MIN_BRANCH_CHANCE):
                best_chance = chance
                best_position = position
        prefix_chance *= trunk.confidences[position, 0] / 255
    return best_chance, best_position


@inner
def start_branch(state: State, slot: int) -> int:
    """Start the branch that `best_fork` chooses, which must exist. Return the id of its guess."""
    session = state.sessions[slot]
    chance, fork_position = best_fork(state, slot)
    guess_id = session.branches[session.num_branches]
    branch = state.guesses[guess_id]
    trunk = state.guesses[session.trunk]
    session.num_forks[fork_position] += 1
    for position in range(fork_position + 1):
        rank = session.num_forks[fork_position] if position == fork_position else 0
        branch.tokens[position, 0] = trunk.tokens[position, rank]
        branch.confidences[position, 0] = trunk.confidences[position, rank]
    branch.length = fork_position + 1
    branch.chance = chance

    # The branch needs a cell for each token that it drafts after its fork. It takes k, as far as
    # that leaves each of the later branches enough for a short one.
    first_cell = _free_cell(state, slot)
    branch.fork = state.windows[slot].length + fork_position
    branch.shift = first_cell - branch.fork
    num_later_branches = MAX_BRANCHES - 1 - session.num_branches
    num_available = cell_limit(state, slot) - first_cell - num_later_branches * SHORT_BRANCH_LEN
    num_cells = min(session.k, max(num_available, SHORT_BRANCH_LEN))
    branch.wanted_len = fork_position + 1 + num_cells
    session.free_cell = first_cell + num_cells
    session.num_branches += 1
    return guess_id


# Dropping guesses


@inner
def _clear(guess: Record) -> None:
    """Empty the guess. If the running pass is computing a token for it, that will be ignored."""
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
        for number in range(session.num_branches):
            _clear(state.guesses[session.branches[number]])
        session.num_branches = 0
        for position in range(len(session.num_forks)):
            session.num_forks[position] = 0


@inner
def drop_all(state: State, slot: int) -> None:
    """Drop the session's branches, and empty its trunk."""
    drop_branches(state, slot)
    _clear(state.guesses[state.sessions[slot].trunk])


# Applying an outcome


@inner
def commit(state: State, slot: int, count: int) -> None:
    """Apply a step's outcome, which the service has added as the window's last `count` tokens.

    The guess that foresaw all of them goes on as the trunk. If none did, the trunk is left empty.
    """
    session = state.sessions[slot]
    num_foreseen = _num_foreseen(state, slot, session.trunk, count)
    start = state.windows[slot].length - count
    if session.noise_scale:
        # The trunk's alternatives had the right context up to its first wrong token, inclusive.
        for position in range(min(num_foreseen + 1, count, state.guesses[session.trunk].length)):
            alternatives = state.alternatives[session.trunk, position]
            shared_noise.learn(state, slot, alternatives, state.tokens[slot, start + position])

    is_foreseen = num_foreseen == count
    if not is_foreseen:
        # From the trunk's first wrong token on, its cells hold a text that the target did not say.
        session.num_computed = min(session.num_computed, start + num_foreseen)
        for number in range(session.num_branches):
            if _num_foreseen(state, slot, session.branches[number], count) == count:
                _promote(state, slot, number)
                is_foreseen = True
                break
    drop_branches(state, slot)
    if is_foreseen:
        _advance_trunk(state, slot, count)
    else:
        _clear(state.guesses[session.trunk])


@inner
def _num_foreseen(state: State, slot: int, guess_id: int, count: int) -> int:
    """With how many of the window's last `count` tokens the guess begins."""
    guess = state.guesses[guess_id]
    start = state.windows[slot].length - count
    for position in range(min(guess.length, count)):
        if guess.tokens[position, 0] != state.tokens[slot, start + position]:
            return position
    return min(guess.length, count)


@inner
def _promote(state: State, slot: int, number: int) -> None:
    """Swap the trunk with `session.branches[number]`."""
    session = state.sessions[slot]
    old_trunk = session.trunk
    session.trunk = session.branches[number]
    session.branches[number] = old_trunk
    state.guesses[session.trunk].fork = 0
    state.guesses[session.trunk].shift = 0


@inner
def _advance_trunk(state: State, slot: int, count: int) -> None:
    """Remove the trunk's first `count` tokens, which have become part of the window."""
    session = state.sessions[slot]
    trunk = state.guesses[session.trunk]
    trunk.length -= count
    trunk.chance = 1
    for position in range(trunk.length):
        old = position + count
        for rank in range(NUM_CANDIDATES):
            trunk.tokens[position, rank] = trunk.tokens[old, rank]
            trunk.confidences[position, rank] = trunk.confidences[old, rank]
        trunk.chance *= trunk.confidences[position, 0] / 255
        if session.noise_scale:
            state.alternatives[session.trunk, position] = state.alternatives[session.trunk, old]
