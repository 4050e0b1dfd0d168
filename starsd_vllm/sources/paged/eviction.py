"""Decides who gives up pages when the KV cache is full.

Stale sessions yield first, and then those that got their pages last. So when the live sessions
exceed the cache, the oldest stay in it, and they do not evict each other in turn. An awaited draft
may take from older sessions too, but it is awaited only if it can be computed in time.
"""

from __future__ import annotations

from starsd_vllm.sources.paged import carries, guesses, lists, pages, queues
from starsd_vllm.sources.paged.compiled import inner
from starsd_vllm.sources.paged.state import BY_AGE, BY_SILENCE, EVICTED, HOLDERS, QUEUED, State

# A session that has been quiet for this long yields to any other.
STALE_S = 2.0


@inner
def make_room(state: State, slot: int, num_tokens: int, now: float) -> bool:
    """Reserve pages for that many tokens of the session's trunk, if it may have them.

    There is then also a carry for its next token.
    """
    if _is_short(state, slot, num_tokens, 0, 0):
        if state.sessions[slot].last_pass != state.common.pass_number:
            guesses.drop_branches(state, slot)
        # An eviction that cannot lead to a draft would be pure loss, so the first round counts.
        for evicts in range(int(state.statuses[slot].awaited), 2):
            if not _visit_victims(state, slot, num_tokens, now, evicts == 1):
                return False
    pages.reserve(state, slot, num_tokens)
    return True


@inner
def _is_short(state: State, slot: int, num_tokens: int, more_pages: int, more_carries: int) -> bool:
    lacks_pages = pages.shortfall(state, slot, num_tokens) > more_pages
    return lacks_pages or carries.shortfall(state, slot) > more_carries


@inner
def _visit_victims(state: State, slot: int, num_tokens: int, now: float, evicts: bool) -> bool:
    """Go through them in order, until their pages are enough. Return whether they are."""
    urgent, num_pages, num_carries = state.statuses[slot].awaited, 0, 0
    for order in (BY_SILENCE, BY_AGE):
        victim = lists.after(state.links[order], HOLDERS)
        while victim != HOLDERS and _is_short(state, slot, num_tokens, num_pages, num_carries):
            following = lists.after(state.links[order], victim)
            session, status = state.sessions[victim], state.statuses[victim]
            is_stale = status.heard_at < now - STALE_S
            if order == BY_SILENCE:
                if not is_stale:
                    break
            elif not urgent and (
                victim == slot or status.awaited or not state.sessions[slot].num_pages
            ):
                break
            # A draft that has begun needs no more pages, so one of the awaited always finishes.
            is_safe = session.last_pass == state.common.pass_number or (
                status.awaited and (session.begun or not urgent)
            )
            if victim != slot and not is_safe and is_stale == (order == BY_SILENCE):
                if evicts:
                    _evict(state, victim, slot, num_tokens)
                else:
                    num_pages += session.num_pages
                    num_carries += carries.num_held(state, victim)
            victim = following
    return not _is_short(state, slot, num_tokens, num_pages, num_carries)


@inner
def _evict(state: State, victim: int, slot: int, num_tokens: int) -> None:
    """Its tokens stay, to be read again. It is set aside until its next update."""
    session, common = state.sessions[victim], state.common
    # A recurrent state cannot be had again for an earlier page.
    loses_all = common.needs_states or common.num_carries > 0
    guesses.drop_branches(state, victim)
    common.evictions += 1
    session.has_claims = session.may_fork = False
    # Pages that it shares with others free nothing, so this may take several rounds.
    while session.num_pages and _is_short(state, slot, num_tokens, 0, 0):
        num_kept = session.num_pages - pages.shortfall(state, slot, num_tokens)
        pages.truncate(state, victim, 0 if loses_all else max(0, num_kept))
    queues.remove(state, victim)
    if common.needs_states:
        lists.push_back(state.links[QUEUED], EVICTED, victim)
    elif state.statuses[victim].awaited:
        queues.file(state, victim, False)
