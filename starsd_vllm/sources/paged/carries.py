"""Who holds which carry, for a model with recurrent layers.

A page's carry has those layers' state before the page, and their inputs within it. So any of its
tokens can be computed again, and a rejection costs nothing. A carry is about a hundred times as
large as a page, so a session holds only those of its last few pages. One that it has left behind
stays findable, and a prefix can be reused as far as such a page.
"""

from __future__ import annotations

from starsd_vllm.models.batch import PAGE_SIZE, REACH
from starsd_vllm.sources.paged import pages
from starsd_vllm.sources.paged.compiled import inner
from starsd_vllm.sources.paged.state import CARRIES, NO_CARRY, State


@inner
def shortfall(state: State, slot: int) -> int:
    """How many must be freed before the session can read one more token."""
    if not state.common.num_carries:
        return 0
    lacking = _lacks(state, slot, state.sessions[slot].num_computed // PAGE_SIZE)
    lacking += state.sessions[slot].stale_sink and _lacks(state, slot, 0)
    return max(0, lacking - state.pools[CARRIES].num_available)


@inner
def reserve(state: State, slot: int, count: int) -> int:
    """Take those for the next `count` tokens, as far as there are any. Return how far that is."""
    session = state.sessions[slot]
    if not state.common.num_carries:
        return count
    if session.stale_sink and _lacks(state, slot, 0):
        state.places[slot, 0].carry = pages.take(state, CARRIES)
    start = session.num_computed
    for index in range(start // PAGE_SIZE, pages.pages_for(start + count)):
        if _lacks(state, slot, index):
            if not state.pools[CARRIES].num_available:
                return index * PAGE_SIZE - start
            state.places[slot, index].carry = pages.take(state, CARRIES)
    return count


@inner
def trim(state: State, slot: int) -> None:
    """Let go of those that no rejection can lead back to. No pass may be reading them."""
    session, index = state.sessions[slot], _first_needed(state, slot)
    if not (state.common.num_carries and index):
        return
    # Later sessions are likeliest to share as much as this one's engine did, or its whole prompt.
    at_hit = (session.num_cached - session.num_skipped) // PAGE_SIZE
    at_prompt = (session.prompt_len - session.num_skipped) // PAGE_SIZE
    while index and not _lacks(state, slot, index - 1):
        carry = state.places[slot, index - 1].carry
        pages.release_carry(state, state.places[slot, index - 1])
        if index not in (at_hit, at_prompt):
            pages.demote(state, carry)
        index -= 1
    pages.release_carry(state, state.places[slot, 0])  # of a sink that was computed again


@inner
def resume_from(state: State, slot: int, carry: int) -> None:
    """The session has skipped to the end of the page whose published carry this is."""
    last = state.sessions[slot].num_computed // PAGE_SIZE - 1
    for index in range(last + 1):
        pages.release_carry(state, state.places[slot, index])
    pages.hold(state, carry)
    state.places[slot, last].carry = carry


@inner
def num_held(state: State, slot: int) -> int:
    first = index = _first_needed(state, slot)
    while not _lacks(state, slot, index):
        index += 1
    return index - first


@inner
def _first_needed(state: State, slot: int) -> int:
    num_settled = min(state.windows[slot].length, state.sessions[slot].num_computed)
    return max(0, num_settled - REACH) // PAGE_SIZE


@inner
def _lacks(state: State, slot: int, index: int) -> int:
    is_beyond = index >= state.sessions[slot].num_pages
    return int(is_beyond or state.places[slot, index].carry == NO_CARRY)
