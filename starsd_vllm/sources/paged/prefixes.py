"""Shares the pages of equal beginnings between a tenant's sessions.

A page's key covers its tokens, its place, and a checksum of the whole history before it. So a
chat's next turn finds its pages even after the window has left the chat's beginning.

A session reuses pages no further than its engine's own prefix cache hit, which honours cache salts.
It claims the pages of its prompt that it is going to read. Another that may reuse them lends its
turns to the claimant, so a prompt is read once however many sessions bring it.
"""

from __future__ import annotations

import zlib

import numpy as np

from starsd_vllm.models.batch import PAGE_SIZE
from starsd_vllm.sources.paged import carries, pages
from starsd_vllm.sources.paged.compiled import inner
from starsd_vllm.sources.paged.state import NO_CARRY, NONE, State

_ONES = 0xFFFFFFFF
_CRC_TABLE = np.array([zlib.crc32(bytes([byte]), _ONES) ^ _ONES for byte in range(256)], np.int64)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@inner
def publish(state: State, slot: int) -> None:
    """Offer the pages that are full of committed tokens. No pass may be writing to them."""
    session = state.sessions[slot]
    num_full = min(state.windows[slot].length, session.num_computed) // PAGE_SIZE
    if not state.common.needs_states:
        for index in range(max(session.num_published, _first_shared(state, slot)), num_full):
            place, tenant = state.places[slot, index], state.statuses[slot].tenant
            pages.publish(state, place.page, tenant, _key(state, slot, index))
            if place.carry != NO_CARRY:
                pages.publish(state, place.carry, tenant, ~_key(state, slot, index))
    session.num_published = num_full


@inner
def reuse(state: State, slot: int) -> None:
    """Skip the next pages, as far as they are published, and as far as a carry is."""
    session = state.sessions[slot]
    if session.num_reading or session.num_branches:
        return
    if not state.common.num_carries:
        _skip_to(state, slot, _num_reusable(state, slot))
        return
    tenant, end, carry = state.statuses[slot].tenant, 0, NONE
    for index in range(_next_page(state, slot), _num_reusable(state, slot)):
        if pages.find(state, tenant, _key(state, slot, index)) == NONE:
            break
        found = pages.find(state, tenant, ~_key(state, slot, index))
        if found != NONE:
            end, carry = index + 1, found
    if carry != NONE:
        _skip_to(state, slot, end)
        if session.num_computed == end * PAGE_SIZE:
            carries.resume_from(state, slot, carry)
        elif session.stale_sink:  # which took the room of a page on the way
            pages.truncate(state, slot, 0)


@inner
def _skip_to(state: State, slot: int, end: int) -> None:
    session = state.sessions[slot]
    for index in range(_next_page(state, slot), end):
        page = pages.find(state, state.statuses[slot].tenant, _key(state, slot, index))
        if page == NONE:
            return
        pages.hold(state, page)
        if session.num_computed < PAGE_SIZE and index == 1:  # the sink has moved, and is its own
            if pages.shortfall(state, slot, PAGE_SIZE):
                pages.release(state, page)
                return
            pages.reserve(state, slot, PAGE_SIZE)
            session.stale_sink = True
        if index < session.num_pages:
            pages.release(state, state.places[slot, index].page)
            state.places[slot, index].page = page
        else:
            pages.append(state, slot, page, NO_CARRY)
        state.common.reused_tokens += (index + 1) * PAGE_SIZE - session.num_computed
        session.num_computed = (index + 1) * PAGE_SIZE


@inner
def claim(state: State, slot: int) -> int:
    """Claim the unread pages of a new session. Return how many tokens others will read for it."""
    if state.common.needs_states:
        return 0
    state.sessions[slot].has_claims = True
    num_reusable, num_shared = _num_reusable(state, slot), 0
    for index in range(_next_page(state, slot), (state.windows[slot].length - 1) // PAGE_SIZE):
        other = _claimant(state, slot, index)
        # One that must read the page whatever happens takes over from one that need not.
        if other == NONE or num_reusable <= index < _num_reusable(state, other):
            pages.bucket_of(state, _key(state, slot, index)).claimant = slot
        elif index < num_reusable:
            num_shared += PAGE_SIZE
    return num_shared


@inner
def reader_for(state: State, slot: int) -> int:
    """The session that is to read this one's next page, if that is another."""
    index = _next_page(state, slot)
    return _claimant(state, slot, index) if index < _num_reusable(state, slot) else NONE


@inner
def num_shared(state: State, slot: int) -> int:
    """About how many of its unread tokens another session is reading."""
    if reader_for(state, slot) == NONE:
        return 0
    return _num_reusable(state, slot) * PAGE_SIZE - state.sessions[slot].num_computed


@inner
def _claimant(state: State, slot: int, index: int) -> int:
    """A bucket keeps only its last claim, and nobody withdraws one. So this checks it."""
    key = _key(state, slot, index)
    other = pages.bucket_of(state, key).claimant
    if other in (NONE, slot):
        return NONE
    session = state.sessions[other]
    holds = (
        session.has_claims
        and state.statuses[other].tenant == state.statuses[slot].tenant
        and (session.num_computed - session.num_reading) // PAGE_SIZE <= index < session.num_keys
        and state.places[other, index].key == key
    )
    return other if holds else NONE


@inner
def _first_shared(state: State, slot: int) -> int:
    return 1 if state.sessions[slot].offset else 0


@inner
def _next_page(state: State, slot: int) -> int:
    return max(state.sessions[slot].num_computed // PAGE_SIZE, _first_shared(state, slot))


@inner
def _num_reusable(state: State, slot: int) -> int:
    """The last token is always read, for its logits."""
    session = state.sessions[slot]
    num_tokens = min(session.num_cached - session.num_skipped, state.windows[slot].length - 1)
    return num_tokens // PAGE_SIZE


@inner
def _key(state: State, slot: int, index: int) -> np.uint64:
    session, window = state.sessions[slot], state.windows[slot]
    while session.num_keys <= index:
        start = session.num_keys * PAGE_SIZE
        if start == 0:
            session.checksum = 0
        elif start == PAGE_SIZE and window.num_skipped:
            session.checksum = window.checksum
        key = _mix(_mix(state.common.seed, state.statuses[slot].tenant), session.checksum)
        key = _mix(_mix(key, start + window.num_skipped * (start > 0)), start + session.offset)
        crc = session.checksum ^ _ONES
        for token in state.tokens[slot, start : start + PAGE_SIZE]:
            key = _mix(key, token)
            for shift in range(0, 32, 8):
                crc = _CRC_TABLE[(crc ^ token >> shift) & 0xFF] ^ crc >> 8
        state.places[slot, session.num_keys].key = key
        session.checksum = crc ^ _ONES
        session.num_keys += 1
    return state.places[slot, index].key


@inner
def _mix(key: np.uint64, value: int) -> np.uint64:
    key = (key ^ np.uint64(value)) * _MULTIPLIER
    return key ^ key >> np.uint64(29)
