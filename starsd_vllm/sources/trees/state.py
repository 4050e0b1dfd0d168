"""All that a source knows of its sessions, in preallocated arrays of records.

A guess is one continuation of a history. Each session has a trunk, its likeliest
continuation, and may have branches. A session's text is its window and then a guess's tokens.
The first `num_computed` tokens of the trunk's text are in the session's slot of the cache, or will
be once the running pass has ended. `models/batch.py` shows where the branches lie in that slot.

Compiles this package's loops with numba. Their indices are checked.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from starsd_vllm.compiling import Compiler, by_reference
from starsd_vllm.cost import Cost
from starsd_vllm.models.batch import slot_len
from starsd_vllm.models.interface import NUM_CANDIDATES, NUM_TOP_TOKENS, Profile
from starsd_vllm.protocol.messages import MAX_DRAFT_LEN
from starsd_vllm.sources.interface import (
    MAX_ENGINES,
    MAX_SESSIONS,
    Records,
    SessionArrays,
    preallocate,
)

NONE = -1
MAX_BRANCHES = 14  # of a session
GUESSES_PER_SLOT = 1 + MAX_BRANCHES
# An accepted draft, the target's own token, and the next draft.
MAX_GUESS_LEN = 2 * MAX_DRAFT_LEN + 1
NUM_FEATURES = 4  # of an outcome: see shared_noise.py
NUM_LEVELS = 25  # of an engine's queues: see queues.py
# Each queue has a node of its own in `State.links`, after the sessions' nodes.
FIRST_QUEUE = MAX_SESSIONS

Record = Any  # one element of an array with named fields


def _record(*fields: tuple[Any, ...]) -> np.dtype[Any]:
    return np.dtype(list(fields), align=True)


GUESS = _record(
    ("length", "i4"),
    ("wanted_len", "i4"),
    ("chance", "f4"),  # that all its tokens are right
    ("running", "?"),  # the running pass is computing its next token
    # As in `Batch`. Both are 0 for a trunk.
    ("fork", "i4"),
    ("shift", "i4"),
    # At each place, its own token and then the runners-up.
    ("confidences", "u1", (MAX_GUESS_LEN, NUM_CANDIDATES)),
    ("tokens", "u4", (MAX_GUESS_LEN, NUM_CANDIDATES)),
)
# What may come at one place of a guess that uses noise: each token, and then any other.
OUTCOMES = _record(
    ("num_tokens", "i4"),
    ("tokens", "u4", (NUM_TOP_TOKENS,)),
    ("features", "f4", (NUM_TOP_TOKENS + 1, NUM_FEATURES)),
)
# What the target's noise depends on, for one row's candidates. NONE is a token that it lacks.
NOISE_KEYS = _record(
    ("index", "i8"),  # of the next token, in the engine's history
    ("ids", "i4", (NUM_CANDIDATES,)),
    ("model_ids", "i4", (NUM_TOP_TOKENS,)),
)
SESSION = _record(
    ("is_open", "?"),
    ("begun", "?"),  # its awaited draft has had a row
    ("level", "i4"),  # of the queue that it is in
    ("trunk", "i4"),
    ("num_branches", "i4"),
    ("free_cell", "i4"),  # where the next branch's cells begin, once there is a branch
    ("num_computed", "i4"),
    ("num_reading", "i4"),  # the trunk's tokens in the running pass
    ("last_row", "i4"),  # of its rows in the running pass, or NONE
    # Which of its two recurrent states is the newer, and after how many tokens that was saved.
    ("side", "i4"),
    ("saved_at", "i4"),
    ("prompt_len", "i4"),  # of its window, when that was opened or last slid
    ("logit_scale", "f4"),
    ("noise_scale", "f4"),  # 0 if its guesses use no noise
    ("seed", "i8"),
    ("k", "i4"),
    ("min_confidence", "f8"),
    # These five are for `sources.translation`:
    ("translator", "i8"),  # its pair's number, or 0 if the engine has the model's tokens
    ("engine_k", "i4"),  # k in the engine's tokens
    ("stretch", "f4"),  # how many of the model's tokens one of the engine's has lately become
    ("overhang", "i4"),  # the bytes of the window's last token that are only guessed
    ("last_token", "u4"),  # that the engine has committed in a step
    ("need", "f4"),  # for the model, as in `Blender.needs`
    ("useful_steps", "f4"),  # the sum of its needs so far
    ("draft_len", "i4"),  # of the draft that the engine is verifying, or NONE
    ("branches", "i4", (MAX_BRANCHES,)),  # its guesses other than the trunk. The live come first.
    ("num_forks", "u1", (MAX_DRAFT_LEN + 1,)),  # at each place of the trunk
    ("draft", "u4", (MAX_DRAFT_LEN,)),
)
ENGINE = _record(
    ("levels", "i4"),  # a bit for each of its queues that holds a session
    ("is_running", "?"),
    ("useful_steps", "f4"),  # of its recent answers, on average. 0 until one has ended.
    # For shared_noise.py: how far each weight has moved, and the Fisher information behind it.
    ("weight_changes", "f8", (NUM_FEATURES,)),
    ("information", "f8", (NUM_FEATURES,)),
    ("noise_lead", "f8"),  # how many more of its recent tokens the noise foresaw than greedy drafts
)
TURN = _record(("priority", "f8"), ("engine", "i4"))
# A row is tokens `start` to `end` of one guess's text. It becomes a span of the `Batch`.
ROW = _record(
    ("guess", "i4"),
    ("start", "i4"),
    ("end", "i4"),
    ("next", "i4"),  # the session's next row, or NONE
    ("predicts", "?"),
)
# A session of a pass. Its rows are a linked list, which outlasts it if it is closed meanwhile.
RUNNING = _record(("slot", "i4"), ("first_row", "i4"))
COMMON = _record(
    ("slot_len", "i8"),
    ("vocab_size", "i8"),
    ("is_recurrent", "?"),
    ("looks_ahead", "?"),
    ("reads_all_prompts", "?"),  # whether they are worth it or not
    ("max_rows", "i8"),
    ("max_tokens", "i8"),
    ("num_engines", "i8"),  # one more than the highest index so far
    ("num_open", "i8"),
    ("passes_without_prompt", "i8"),
    # Work is as in `estimate.py`, and these two are the `Estimate`'s.
    ("draft_context_work", "f8"),
    ("read_context_work", "f8"),
    # Of the newest pass:
    ("num_sessions", "i8"),
    ("num_rows", "i8"),
    ("num_tokens", "i8"),
    ("num_logits", "i8"),
    ("work", "f8"),
    ("awaited_work", "f8"),
    ("worth", "f8"),
    ("chances", "f8", (NUM_TOP_TOKENS + 1,)),  # scratch space for shared_noise.py
    # Totals:
    ("prefill_tokens", "i8"),
    ("reused_tokens", "i8"),
    ("draft_tokens", "i8"),
    ("seeded_draft_tokens", "i8"),
    ("queue_seconds", "f8"),
)


class State(NamedTuple):
    # These four are the `SessionArrays`'s:
    tokens: NDArray[np.uint32]
    windows: Records
    statuses: Records
    shares: Records

    common: Record
    sessions: Records
    guesses: Records  # GUESSES_PER_SLOT for each slot in turn
    outcomes: Records  # [guesses, MAX_GUESS_LEN]
    links: NDArray[np.int32]  # [nodes, 2]: see lists.py
    engines: Records
    turns: Records  # a heap
    # The newest pass's sessions, and their rows.
    running: Records
    rows: Records
    noise_keys: Records  # for each of its rows that predicts

    @classmethod
    def of(cls, session_arrays: SessionArrays, profile: Profile, max_rows: int) -> State:
        common = np.zeros(1, COMMON)[0]
        common["slot_len"] = slot_len(profile.max_len)
        common["vocab_size"] = profile.vocab_size
        common["is_recurrent"] = profile.is_recurrent
        common["max_rows"] = max_rows
        return cls(
            tokens=session_arrays.tokens,
            windows=session_arrays.windows,
            statuses=session_arrays.statuses,
            shares=session_arrays.shares,
            common=common,
            sessions=preallocate((profile.num_slots,), SESSION),
            guesses=preallocate((profile.num_slots * GUESSES_PER_SLOT,), GUESS),
            outcomes=preallocate((profile.num_slots * GUESSES_PER_SLOT, MAX_GUESS_LEN), OUTCOMES),
            links=preallocate((FIRST_QUEUE + MAX_ENGINES * NUM_LEVELS, 2), np.int32),
            engines=np.zeros(MAX_ENGINES, ENGINE),
            turns=np.zeros(MAX_ENGINES, TURN),
            running=np.zeros(max_rows, RUNNING),
            rows=np.zeros(max_rows, ROW),
            noise_keys=np.zeros(max_rows, NOISE_KEYS),
        )

    @classmethod
    def example(cls) -> State:
        """It has the types of any other."""
        profile = Profile(num_slots=1, max_len=1, vocab_size=1, cost=Cost(1, 1), device="", path="")
        return cls.of(SessionArrays.empty(num_slots=1, max_len=1), profile, max_rows=1)


TYPES = {
    "State": by_reference(State.example()),  # by value it would be over a hundred words
    "Slots": numba.int64[::1],
    "Counts": numba.int64[::1],
    "NDArray[np.int64]": numba.int64[:, ::1],
    "NDArray[np.int32]": numba.int32[:, ::1],
    "NDArray[np.float32]": numba.float32[:, ::1],
    "NDArray[np.float64]": numba.float64[::1],
    "NDArray[np.uint32]": numba.uint32[::1],
    "NDArray[np.uint8]": numba.uint8[::1],
}
SOURCES = ["sources/*.py", "sources/trees/*.py", "protocol/*.py", "cost.py"]
SOURCES += ["models/batch.py", "models/interface.py", "models/window.py", "drafting/noise.py"]

_COMPILER = Compiler(TYPES, SOURCES, boundscheck=True)
inner = _COMPILER.inner
entry = _COMPILER.entry
