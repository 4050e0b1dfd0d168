"""The KV cache's accounts: who holds which page. The tensors are the model's.

Pages are reference-counted. Only full pages are shared, and a shared page is never written to.
A published page stays findable until its room is needed. Carries are a second pool, under the same
rules.
"""

from __future__ import annotations

import numpy as np

from starsd_vllm.models.batch import PAGE_SIZE
from starsd_vllm.sources.paged import lists
from starsd_vllm.sources.paged.compiled import inner
from starsd_vllm.sources.paged.state import (
    BY_AGE,
    BY_SILENCE,
    HOLDERS,
    NO_CARRY,
    NONE,
    PAGES,
    Record,
    State,
)


@inner
def pages_for(num_tokens: int) -> int:
    return (num_tokens + PAGE_SIZE - 1) // PAGE_SIZE


@inner
def take(state: State, pool: int) -> int:
    page = state.pools[pool].free_page
    if page != NONE:
        state.pools[pool].free_page = state.pages[page].next
    else:
        page = lists.after(state.idle_links, len(state.pages) + pool)
        lists.unlink(state.idle_links, page)
        _unpublish(state, page)
    state.pages[page].refs = 1
    state.pools[pool].num_available -= 1
    return page


@inner
def hold(state: State, page: int) -> None:
    """Take a further reference to a published page."""
    state.pools[_pool_of(state, page)].num_available -= state.pages[page].refs == 0
    state.pages[page].refs += 1
    lists.unlink(state.idle_links, page)


@inner
def release(state: State, page: int) -> None:
    record, pool = state.pages[page], _pool_of(state, page)
    record.refs -= 1
    if record.refs == 0:
        state.pools[pool].num_available += 1
        if record.is_published:
            lists.push_back(state.idle_links, len(state.pages) + pool, page)
        else:
            record.next, state.pools[pool].free_page = state.pools[pool].free_page, page


@inner
def demote(state: State, page: int) -> None:
    """If it is idle, it is the next to give up its room."""
    if state.pages[page].refs == 0 and state.pages[page].is_published:
        lists.push_front(state.idle_links, len(state.pages) + _pool_of(state, page), page)


@inner
def release_carry(state: State, place: Record) -> None:
    if place.carry != NO_CARRY:
        release(state, place.carry)
        place.carry = NO_CARRY


@inner
def _pool_of(state: State, page: int) -> int:
    return int(page >= state.common.num_pages)


@inner
def bucket_of(state: State, key: np.uint64) -> Record:
    return state.buckets[key % np.uint64(len(state.buckets))]


@inner
def find(state: State, tenant: int, key: np.uint64) -> int:
    page = bucket_of(state, key).page
    while page != NONE and not (
        state.pages[page].key == key and state.pages[page].tenant == tenant
    ):
        page = state.pages[page].next
    return page


@inner
def publish(state: State, page: int, tenant: int, key: np.uint64) -> None:
    record, bucket = state.pages[page], bucket_of(state, key)
    if not record.is_published and find(state, tenant, key) == NONE:
        record.is_published, record.key, record.tenant = True, key, tenant
        record.next, bucket.page = bucket.page, page


@inner
def _unpublish(state: State, page: int) -> None:
    record = state.pages[page]
    record.is_published, bucket = False, bucket_of(state, record.key)
    if bucket.page == page:
        bucket.page = record.next
        return
    previous = state.pages[bucket.page]
    while previous.next != page:
        previous = state.pages[previous.next]
    previous.next = record.next


@inner
def shortfall(state: State, slot: int, num_tokens: int) -> int:
    """How many pages must be freed before `reserve` can succeed."""
    lacking = pages_for(num_tokens) - state.sessions[slot].num_pages
    return max(0, lacking - state.pools[PAGES].num_available)


@inner
def reserve(state: State, slot: int, num_tokens: int) -> None:
    while state.sessions[slot].num_pages * PAGE_SIZE < num_tokens:
        append(state, slot, take(state, PAGES), NO_CARRY)


@inner
def append(state: State, slot: int, page: int, carry: int) -> None:
    session = state.sessions[slot]
    if session.num_pages == 0:
        lists.push_front(state.links[BY_AGE], HOLDERS, slot)
        lists.push_back(state.links[BY_SILENCE], HOLDERS, slot)
    place = state.places[slot, session.num_pages]
    place.page, place.carry = page, carry
    session.num_pages += 1


@inner
def truncate(state: State, slot: int, num_pages: int) -> None:
    """The last page goes first, since a prefix is found only through the pages before it."""
    session = state.sessions[slot]
    while session.num_pages > num_pages:
        session.num_pages -= 1
        release(state, state.places[slot, session.num_pages].page)
        release_carry(state, state.places[slot, session.num_pages])
    session.num_computed = min(session.num_computed, session.num_pages * PAGE_SIZE)
    session.num_published = min(session.num_published, session.num_pages)
    if session.num_pages == 0:
        session.stale_sink = False
        lists.unlink(state.links[BY_AGE], slot)
        lists.unlink(state.links[BY_SILENCE], slot)


@inner
def cut(state: State, slot: int, first: int, count: int) -> None:
    """Give up some pages from the middle. Those after them keep their positions."""
    session, places = state.sessions[slot], state.places[slot]
    session.offset += count * PAGE_SIZE
    if session.num_computed <= (first + count) * PAGE_SIZE:
        truncate(state, slot, 0)
        return
    for index in range(first, first + count):
        release(state, places[index].page)
        release_carry(state, places[index])
    session.num_pages -= count
    for index in range(first, session.num_pages):
        places[index].page = places[index + count].page
        places[index].carry = places[index + count].carry
    session.num_computed -= count * PAGE_SIZE
    session.num_published = max(0, session.num_published - count)
