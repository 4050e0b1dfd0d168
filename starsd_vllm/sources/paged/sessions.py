"""What the service's news does to sessions, and what it may ask of them."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.models.batch import PAGE_SIZE
from starsd_vllm.protocol.guesses import MARK_ID
from starsd_vllm.sources.interface import Counts
from starsd_vllm.sources.ledger import Slots
from starsd_vllm.sources.paged import carries, guesses, lists, pages, prefixes, queues
from starsd_vllm.sources.paged.compiled import entry
from starsd_vllm.sources.paged.state import BY_SILENCE, EVICTED, HOLDERS, NONE, PAGES, QUEUED, State

# A draft that must evict costs more than its own tokens: its victim is read again later.
EVICTION_PENALTY = 4
# An answer's part in its engine's average.
ANSWER_WEIGHT = 0.05


@entry
def begin(state: State, slot: int, prompt_len: int, num_cached: int, logit_scale: float) -> int:
    """The slot's record is zeroed. Return how many tokens must be read for this session."""
    session, common = state.sessions[slot], state.common
    session.is_open, session.level, session.draft_len = True, NONE, NONE
    session.need = 1
    session.prompt_len, session.num_cached = prompt_len, num_cached
    session.logit_scale, session.trunk = logit_scale, guesses.new_guess(state)
    session.num_skipped = state.windows[slot].num_skipped
    session.offset = session.num_skipped * common.relative_positions
    common.num_engines = max(common.num_engines, state.statuses[slot].engine + 1)
    prefixes.reuse(state, slot)
    queues.file(state, slot, False)
    return guesses.num_unread(state, slot) - prefixes.claim(state, slot)


@entry
def end(state: State, slot: int) -> None:
    session = state.sessions[slot]
    if not session.is_open:
        return
    if not session.last_pass:  # the running pass may yet fail
        prefixes.publish(state, slot)
    session.is_open = session.has_claims = False
    engine = state.engines[state.statuses[slot].engine]
    weight = ANSWER_WEIGHT if engine.needy_steps else 1.0
    engine.needy_steps += weight * (session.needy_steps - engine.needy_steps)
    queues.remove(state, slot)
    guesses.drop_branches(state, slot)
    guesses.free_guess(state, session.trunk)
    pages.truncate(state, slot, 0)


@entry
def commit(state: State, slots: Slots, counts: Counts) -> None:
    for i, slot in enumerate(slots):
        if counts[i]:
            guesses.commit(state, slot, counts[i])


@entry
def slide(state: State, slot: int) -> None:
    """With relative positions the tail keeps its pages, and the sink moves up to meet it."""
    session, num_skipped = state.sessions[slot], state.windows[slot].num_skipped
    num_pages, session.num_skipped = (num_skipped - session.num_skipped) // PAGE_SIZE, num_skipped
    session.num_keys = 0
    guesses.drop_branches(state, slot)
    if not state.common.relative_positions:
        pages.truncate(state, slot, 0 if state.common.num_carries else 1)
        return
    pages.cut(state, slot, 1, num_pages)
    if session.num_pages:
        sink = state.places[slot, 0]
        if state.pages[sink.page].refs > 1 and not state.pools[PAGES].num_available:
            pages.truncate(state, slot, 0)
        else:
            pages.release(state, sink.page)
            pages.release_carry(state, sink)
            sink.page, session.stale_sink = pages.take(state, PAGES), True


@entry
def quote(
    state: State, slots: Slots, k: int, min_confidence: float, out: NDArray[np.int64]
) -> None:
    """Fill the four zeroed rows of `out`, as those of `Quote`."""
    for i, slot in enumerate(slots):
        trunk = state.guesses[state.sessions[slot].trunk]
        if guesses.is_complete(trunk, k, min_confidence):
            continue
        prefixes.reuse(state, slot)
        num_shared = prefixes.num_shared(state, slot)
        num_read = max(0, guesses.num_unread(state, slot) - 1 - num_shared)
        num_own = state.windows[slot].length - num_shared
        if pages.shortfall(state, slot, num_own) or carries.shortfall(state, slot):
            num_read = EVICTION_PENALTY * (num_read + k)
        out[0, i], out[1, i], out[2, i] = k - trunk.length, num_read, num_shared
        out[3, i] = state.windows[slot].length


@entry
def ask(
    state: State,
    slots: Slots,
    k: int,
    min_confidence: float,
    drafts: NDArray[np.uint32],
    starts: Counts,
    lengths: Counts,
    needs: NDArray[np.float64],
) -> None:
    common = state.common
    for i, slot in enumerate(slots):
        session, awaited = state.sessions[slot], state.statuses[slot].awaited
        # A head's draft starts from the target's newest state, so it cannot look ahead.
        session.k = k if awaited or not common.needs_states else 0
        session.min_confidence, session.begun = min_confidence, False
        session.need = needs[i]
        session.needy_steps += needs[i]
        session.draft_len = min(lengths[i], k) if common.looks_ahead else NONE
        session.may_fork = session.draft_len != NONE
        for place in range(session.draft_len):
            session.draft[place] = drafts[starts[i] + place]
        if session.num_pages:
            lists.push_back(state.links[BY_SILENCE], HOLDERS, slot)
        queues.file(state, slot, False)


@entry
def write_tables(
    state: State,
    slots: Slots,
    ends: Counts,
    tokens: NDArray[np.uint32],
    confidences: NDArray[np.uint8],
) -> int:
    """Fill the last three, as those of `Tables`. Return the length of the last two."""
    at = 0
    for i, slot in enumerate(slots):
        session = state.sessions[slot]
        for branch in range(-1, session.num_branches):
            guess = state.guesses[session.trunk if branch < 0 else session.branches[branch]]
            tokens[at], confidences[at] = MARK_ID, 0
            for place in range(guess.length):
                tokens[at + 1 + place] = guess.tokens[place, 0]
                confidences[at + 1 + place] = guess.confidences[place, 0]
            at += 1 + guess.length
        ends[i] = at
    return at


@entry
def restart(state: State, slot: int, old_length: int, num_forgotten_pages: int) -> None:
    """For a head whose window has changed: withdraw its draft, and forget its first pages."""
    session = state.sessions[slot]
    guesses.clear(state.guesses[session.trunk])
    session.num_computed, session.begun = min(session.num_computed, old_length), False
    if num_forgotten_pages:
        pages.cut(state, slot, 0, num_forgotten_pages)
    queues.file(state, slot, False)


@entry
def next_evicted(state: State) -> int:
    """Take a head's session that has lost its pages off their list, if there is one."""
    slot = lists.after(state.links[QUEUED], EVICTED)
    lists.unlink(state.links[QUEUED], slot)
    return NONE if slot == EVICTED else slot
