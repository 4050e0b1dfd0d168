"""All that a paged source knows, in preallocated arrays of records.

A guess is one continuation of a history. Each session has a trunk, the model's greedy
continuation, and may have branches. A session's text is its window and then a guess's tokens.
The first `num_computed` tokens of the trunk's text are in the session's pages, or will be once the
running pass has ended.
"""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.cost import Cost
from starsd_vllm.models.batch import PAGE_SIZE, pages_for
from starsd_vllm.models.interface import NUM_CANDIDATES, Profile
from starsd_vllm.protocol.messages import MAX_DRAFT_LEN
from starsd_vllm.sources.ledger import (
    MAX_ENGINES,
    MAX_SESSIONS,
    SINK_LEN,
    Ledger,
    Records,
    preallocate,
)

assert SINK_LEN == PAGE_SIZE

NONE = -1
MAX_BRANCHES = 14  # of a session
MAX_ALL_BRANCHES = 32768
# An accepted draft, the target's own token, and the next draft.
MAX_GUESS_LEN = 2 * MAX_DRAFT_LEN + 1
NUM_LEVELS = 25  # of an engine's queues: see queues.py

# The lists that a session can be in. Each list has a node of its own, after the sessions' nodes.
QUEUED, BY_AGE, BY_SILENCE = range(3)
HOLDERS = EVICTED = MAX_SESSIONS
FIRST_QUEUE = MAX_SESSIONS + 1

# The pools of the cache. Carries are numbered after the pages: see carries.py.
PAGES, CARRIES = range(2)
NO_CARRY = 0
_BRANCH_PAGES = pages_for(PAGE_SIZE - 1 + MAX_DRAFT_LEN)

Record = Any  # one element of an array with named fields


def _record(*fields: tuple[Any, ...]) -> np.dtype[Any]:
    return np.dtype(list(fields), align=True)


GUESS = _record(
    ("length", "i4"),
    ("wanted_len", "i4"),
    ("chance", "f4"),  # that all its tokens are right
    ("running", "?"),  # the running pass is computing its next token
    ("next_free", "i4"),
    # A branch reads its session's pages up to this one, and then its own.
    ("first_page", "i4"),
    ("num_pages", "i4"),
    ("pages", "i4", (_BRANCH_PAGES,)),
    ("carries", "i4", (_BRANCH_PAGES,)),
    # At each place, its own token and then the runners-up.
    ("confidences", "u1", (MAX_GUESS_LEN, NUM_CANDIDATES)),
    ("tokens", "u4", (MAX_GUESS_LEN, NUM_CANDIDATES)),
)
SESSION = _record(
    ("is_open", "?"),
    ("begun", "?"),  # its awaited draft has had a row, and has all the pages that it needs
    ("may_fork", "?"),
    ("stale_sink", "?"),  # the first page must be computed again, as the offset has changed
    ("has_claims", "?"),  # see prefixes.py
    ("level", "i4"),  # of the queue that it is in
    ("last_pass", "i8"),
    ("trunk", "i4"),
    ("num_branches", "i4"),
    ("num_pages", "i4"),
    ("num_computed", "i4"),
    ("num_reading", "i4"),  # the trunk's tokens in the running pass
    ("offset", "i4"),  # the position of the text's first token
    ("num_skipped", "i4"),  # the window's, as the pages know it
    ("prompt_len", "i4"),
    ("num_cached", "i4"),  # the engine's own prefix cache hit
    ("num_published", "i4"),
    ("num_keys", "i4"),
    ("checksum", "u4"),  # of the history before page `num_keys`
    ("logit_scale", "f4"),
    ("k", "i4"),
    ("min_confidence", "f8"),
    ("need", "f4"),  # for the model, as in `Blender.needs`
    ("needy_steps", "f4"),  # the sum of its needs so far
    ("draft_len", "i4"),  # of the draft that the engine is verifying, or NONE
    ("branches", "i4", (MAX_BRANCHES,)),
    ("num_forks", "u1", (MAX_DRAFT_LEN + 1,)),  # at each place of the trunk
    ("draft", "u4", (MAX_DRAFT_LEN,)),
)
# One page of a session, and the key under which it may be shared.
PLACE = _record(("key", "u8"), ("page", "i4"), ("carry", "i4"))
POOL = _record(("free_page", "i8"), ("num_available", "i8"))
PAGE = _record(
    ("key", "u8"),
    ("refs", "i4"),
    ("tenant", "i4"),
    ("next", "i4"),  # in its bucket if it is published, or else among the free pages
    ("is_published", "?"),
)
BUCKET = _record(("page", "i4"), ("claimant", "i4"))
ENGINE = _record(
    ("levels", "i4"),  # a bit for each of its queues that holds a session
    ("is_running", "?"),
    ("needy_steps", "f4"),  # of its recent answers, on average. 0 until one has ended.
)
TURN = _record(("priority", "f8"), ("engine", "i4"))
ROW = _record(
    ("slot", "i4"),
    ("guess", "i4"),
    ("start", "i4"),
    ("end", "i4"),
    ("predicts", "?"),
    ("copies", "?"),  # its guess's first page starts as a copy of its session's
)
COMMON = _record(
    ("max_len", "i8"),
    ("vocab_size", "i8"),
    ("num_pages", "i8"),
    ("num_carries", "i8"),
    ("relative_positions", "?"),
    # A head's pages come from states that are read once. So they can't be shared or made again.
    ("needs_states", "?"),
    ("looks_ahead", "?"),
    ("max_rows", "i8"),
    ("max_tokens", "i8"),
    ("seed", "u8"),
    ("num_engines", "i8"),  # one more than the highest index so far
    ("num_guesses", "i8"),  # the same
    ("num_branches", "i8"),
    ("free_guess", "i8"),
    ("passes_without_prompt", "i8"),
    # Work is as in `estimate.py`, and the first two are the `Estimate`'s.
    ("draft_context_work", "f8"),
    ("read_context_work", "f8"),
    ("usual_work", "f8"),  # of a drafted token, on average over recent rows
    # Of the newest pass:
    ("pass_number", "i8"),
    ("num_rows", "i8"),  # sinks included
    ("num_sinks", "i8"),
    ("num_tokens", "i8"),  # sinks left out
    ("work", "f8"),  # the same
    ("awaited_work", "f8"),
    ("worth", "f8"),
    # Totals:
    ("prefill_tokens", "i8"),
    ("reused_tokens", "i8"),
    ("draft_tokens", "i8"),
    ("evictions", "i8"),
    ("queue_seconds", "f8"),
)


class State(NamedTuple):
    # These four are the `Ledger`'s:
    tokens: NDArray[np.uint32]
    windows: Records
    statuses: Records
    shares: Records

    common: Record
    sessions: Records
    places: Records  # [slots, pages]
    guesses: Records
    links: NDArray[np.int32]  # [lists, nodes, 2]: see lists.py
    engines: Records
    turns: Records  # a heap
    rows: Records
    pools: Records
    pages: Records  # and carries
    buckets: Records
    idle_links: NDArray[np.int32]  # for each pool, the published pages that nobody holds

    @classmethod
    def of(cls, ledger: Ledger, profile: Profile, max_rows: int) -> State:
        num_pages, num_carries = profile.num_pages, profile.num_carries
        common, pages = np.zeros(1, COMMON)[0], np.zeros(num_pages + num_carries, PAGE)
        for name in ("max_len", "vocab_size", "num_pages", "num_carries", "relative_positions"):
            common[name] = getattr(profile, name)
        common["max_rows"], common["seed"] = max_rows, int.from_bytes(os.urandom(8))
        common["free_guess"] = NONE
        common["usual_work"] = 1
        pages["next"] = np.arange(1, len(pages) + 1)
        pages["next"][[num_pages - 1, -1]] = NONE
        return cls(
            *ledger,
            common=common,
            sessions=preallocate((MAX_SESSIONS,), SESSION),
            places=preallocate((MAX_SESSIONS, pages_for(profile.max_len)), PLACE),
            guesses=preallocate((MAX_SESSIONS + MAX_ALL_BRANCHES,), GUESS),
            links=preallocate((3, FIRST_QUEUE + MAX_ENGINES * NUM_LEVELS, 2), np.int32),
            engines=np.zeros(MAX_ENGINES, ENGINE),
            turns=np.zeros(MAX_ENGINES, TURN),
            rows=np.zeros(2 * max_rows, ROW),
            pools=np.array(
                [(0, num_pages), (num_pages if num_carries else NONE, num_carries)], POOL
            ),
            pages=pages,
            buckets=np.full(4 * len(pages) + 1024, NONE, BUCKET),
            idle_links=np.zeros((len(pages) + 2, 2), np.int32),
        )

    @classmethod
    def example(cls) -> State:
        """It has the types of any other."""
        return cls.of(Ledger.empty(0), Profile(1, 1, 1, True, Cost(1, 1), "", ""), 1)
