"""All that a source knows of its sessions, in preallocated arrays of records.

The package's docstring explains trunks, branches, passes and rows. A guess's *text* is its
session's window followed by the guess's tokens. A *position* counts from the guess's first token,
and an *index* from the text's first. `models/batch.py` shows where the trunk and the branches lie
in the session's slot of the KV cache.

The decorators at the end compile this package's loops with numba, which checks their indices.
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

# Compiled code uses this in place of None. It must be -1, which is also the length that `Verifying`
# gives a draft that does not exist.
NONE = -1
MAX_BRANCHES = 14  # for each session
GUESSES_PER_SLOT = 1 + MAX_BRANCHES
# The longest guess has an accepted draft, the target's own token, and the next draft.
MAX_GUESS_LEN = 2 * MAX_DRAFT_LEN + 1
NUM_FEATURES = 4  # by which shared_noise.py scores a token
NUM_LEVELS = 25  # Each engine has this many queues, which queues.py describes.
# In `State.links`, a session's node is its slot. The queues' own nodes follow, from this one on.
FIRST_QUEUE = MAX_SESSIONS

Record = Any  # one element of an array with named fields


def _record(*fields: tuple[Any, ...]) -> np.dtype[Any]:
    return np.dtype(list(fields), align=True)


# A trunk or a branch. Its *id* is its index in `State.guesses`.
GUESS = _record(
    ("length", "i4"),  # its tokens so far, including those that a branch shares with the trunk
    ("wanted_len", "i4"),  # It is given rows until it has this length.
    ("chance", "f4"),  # the probability that all its tokens are right
    ("running", "?"),  # whether the running pass is computing its next token
    # Token i of its text is in cell i if i < fork, and else in cell i + shift. A trunk has 0 and 0.
    ("fork", "i4"),
    ("shift", "i4"),
    # These two are [position, rank]. Rank 0 is the guess's own token, and the runners-up follow,
    # best first. Up to and at its fork, a branch has only rank 0. A confidence is the chance, out
    # of 255, that the target says the token if it has said the guess's earlier ones.
    ("confidences", "u1", (MAX_GUESS_LEN, NUM_CANDIDATES)),
    ("tokens", "u4", (MAX_GUESS_LEN, NUM_CANDIDATES)),
)

# What the target may say at one position of a guess that uses shared noise.
ALTERNATIVES = _record(
    ("num_tokens", "i4"),  # how many of `tokens` are in use
    ("tokens", "u4", (NUM_TOP_TOKENS,)),  # The first is the one that a greedy draft would take.
    # One row for each token, and then a row that stands for any other token.
    ("features", "f4", (NUM_TOP_TOKENS + 1, NUM_FEATURES)),
)

# What the target hashes with the seed, to get the noise of one row's candidates. The ids are the
# target's, and NONE stands for a token that the target's vocabulary lacks.
NOISE_KEYS = _record(
    ("position", "i8"),  # that the predicted token will have in the engine's whole history
    ("ids", "i4", (NUM_CANDIDATES,)),  # the candidates, with the n-gram index mixed in
    ("model_ids", "i4", (NUM_TOP_TOKENS,)),  # the best tokens of the model alone
)

# One request. Lengths are in the model's tokens, unless a field says otherwise.
SESSION = _record(
    ("is_open", "?"),  # whether a request holds this slot
    ("draft_begun", "?"),  # whether the draft that its engine waits for has had a row
    ("level", "i4"),  # the number of the queue that it is in, or NONE if it has no work
    ("trunk", "i4"),  # the id of its trunk
    ("num_branches", "i4"),  # how many of `branches` are live
    ("free_cell", "i4"),  # where the next branch's cells begin. Only valid once there is a branch.
    # How many tokens of the trunk's text are in the KV cache, or will be once the running pass has
    # ended. The count outlasts the session, so that the slot's next one can reuse those cells.
    ("num_computed", "i4"),
    ("num_reading", "i4"),  # how many of those tokens the running pass is reading
    ("last_row", "i4"),  # the last of its rows in the running pass, or NONE if it has none
    ("side", "i4"),  # which of a recurrent model's two saved states is the newer: 0 or 1
    ("saved_at", "i4"),  # how many tokens that state includes
    # The window's length when it was opened or last slid. Reading up to there counts as prefill.
    ("prompt_len", "i4"),
    ("logit_scale", "f4"),  # one over the temperature at which the model's logits are read
    ("noise_scale", "f4"),  # what the target's noise is multiplied by, or 0 if no noise is used
    ("seed", "i8"),  # the seed of that noise
    ("k", "i4"),  # the length of draft that is wanted, or 0 if none is
    ("min_confidence", "f8"),  # A draft ends early where its chance falls below this.
    # The next five are for `sources.translation`.
    ("pair_number", "i8"),  # its `Pair.number`, or 0 if the engine has the model's own tokens
    ("engine_k", "i4"),  # k in the engine's tokens
    ("token_ratio", "f4"),  # how many of the model's tokens one of the engine's has lately become
    ("overhang", "i4"),  # how many bytes at the end of the window's last token are only guessed
    ("last_token", "u4"),  # the engine's last token, by its own id, or NO_TOKEN before any step
    ("need", "f4"),  # how much the model can add to the engine's drafts: see `Blender.needs`
    ("useful_steps", "f4"),  # the sum of `need` over its steps so far
    # The length of the draft that the engine is verifying. It is NONE if the engine has no draft
    # yet, or if this source does not look ahead.
    ("draft_len", "i4"),
    ("branches", "i4", (MAX_BRANCHES,)),  # the ids of the slot's other guesses, the live ones first
    ("num_forks", "u1", (MAX_DRAFT_LEN + 1,)),  # how many branches start at each trunk position
    ("draft", "u4", (MAX_DRAFT_LEN,)),  # the tokens that the engine is verifying
)

# What the source has learned about an engine. A new engine starts with all of these at 0.
_LEARNED = (
    # The mean `useful_steps` of its recent answers. It is 0 until an answer has ended.
    ("useful_steps", "f4"),
    # The next three are for shared_noise.py.
    ("weight_changes", "f8", (NUM_FEATURES,)),  # how far each weight has moved from its first value
    ("information", "f8", (NUM_FEATURES,)),  # the Fisher information behind each weight
    ("noise_lead", "f8"),  # how many more recent tokens the noise foresaw than greedy drafts did
)
LEARNED_FIELDS = [field[0] for field in _LEARNED]
ENGINE = _record(
    ("levels", "i4"),  # Bit n is set if its queue number n holds a session.
    ("is_running", "?"),  # whether it has a row in the running pass
    *_LEARNED,
)

# An engine's entry in the heap by which the scheduler decides whose row comes next.
TURN = _record(
    ("priority", "f8"),  # that of the engine's best row: see `scheduler._priority`
    ("engine", "i4"),  # its index in `State.engines`
)

# A row reads a range of one guess's text. It becomes one span of the model's `Batch`.
ROW = _record(
    ("guess_id", "i4"),  # the guess whose text it reads
    ("start", "i4"),  # the index of the first token that it reads
    ("end", "i4"),  # the index after the last
    ("next", "i4"),  # the same session's next row in `State.rows`, or NONE
    ("predicts", "?"),  # whether it reads to the text's end, and so gives the guess's next token
)

# A session that has rows in a pass. The record stays valid if the session is closed meanwhile.
RUNNING = _record(
    ("slot", "i4"),  # the session's slot
    ("first_row", "i4"),  # the first of its rows in `State.rows`, which `ROW.next` links
)

# What belongs to the source as a whole. Work is in the unit of `sources/estimate.py`.
COMMON = _record(
    ("slot_len", "i8"),  # the cells in each slot of the KV cache
    ("vocab_size", "i8"),  # the model's
    ("is_recurrent", "?"),  # whether the model has convolutions or recurrent layers
    ("looks_ahead", "?"),  # whether to draft past the draft that is being verified
    ("reads_all_prompts", "?"),  # whether to read a prompt even if its answer is not worth that
    ("max_rows", "i8"),  # the most rows in a pass
    ("max_tokens", "i8"),  # the most tokens in a pass
    ("num_engines", "i8"),  # one more than the highest index of an engine that has had a session
    ("num_open", "i8"),  # how many sessions are open
    ("passes_without_prompt", "i8"),  # for how many passes prompts have waited without a row
    # What each token of context adds to the work of a drafted token, and to that of a prompt's
    # token. Both are copied from the `Estimate`.
    ("draft_context_work", "f8"),
    ("read_context_work", "f8"),
    # The next seven describe the newest pass.
    ("num_sessions", "i8"),  # how much of `State.running` is in use
    ("num_rows", "i8"),  # how much of `State.rows` is in use
    ("num_tokens", "i8"),  # the tokens that its rows read
    ("num_logits", "i8"),  # how many of its rows predict
    ("work", "f8"),  # the work of all its rows
    ("awaited_work", "f8"),  # the work of the rows that engines are waiting for
    ("worth", "f8"),  # the value that a further row would delay: see `scheduler._may_look_ahead`
    ("chances", "f8", (NUM_TOP_TOKENS + 1,)),  # scratch space for shared_noise.py
    # The rest are totals for the metrics of the same names.
    ("prefill_tokens", "i8"),  # tokens of prompts, and of windows that slid, that were read
    ("reused_tokens", "i8"),  # tokens of prompts that were in their slots already
    ("draft_tokens", "i8"),  # tokens that were predicted
    ("seeded_draft_tokens", "i8"),  # those of them in sessions that use shared noise
    ("queue_seconds", "f8"),  # from asking for each awaited draft to the pass that began it
)


class State(NamedTuple):
    """The arrays on which every compiled function of this package works."""

    # These four are the service's `SessionArrays`.
    tokens: NDArray[np.uint32]  # [slots, width]: each session's window
    windows: Records  # [slots] of WINDOW
    statuses: Records  # [slots] of STATUS
    shares: Records  # [MAX_ENGINES] of SHARE

    common: Record  # one COMMON
    sessions: Records  # [slots] of SESSION
    guesses: Records  # [slots * GUESSES_PER_SLOT] of GUESS, one slot's after another's
    alternatives: Records  # [guesses, MAX_GUESS_LEN] of ALTERNATIVES
    links: NDArray[np.int32]  # [nodes, 2]: all engines' queues, as lists.py describes
    engines: Records  # [MAX_ENGINES] of ENGINE
    turns: Records  # [MAX_ENGINES] of TURN: scratch space for the scheduler's heap

    # These three describe the newest pass.
    running: Records  # [max_rows] of RUNNING
    rows: Records  # [max_rows] of ROW
    noise_keys: Records  # [max_rows] of NOISE_KEYS: for the rows that predict, in the batch's order

    @classmethod
    def of(cls, session_arrays: SessionArrays, profile: Profile, max_rows: int) -> State:
        """A state without sessions, for a model with this profile."""
        common = np.zeros(1, COMMON)[0]
        common["slot_len"] = slot_len(profile.max_len)
        common["vocab_size"] = profile.vocab_size
        common["is_recurrent"] = profile.is_recurrent
        common["max_rows"] = max_rows
        num_guesses = profile.num_slots * GUESSES_PER_SLOT
        return cls(
            tokens=session_arrays.tokens,
            windows=session_arrays.windows,
            statuses=session_arrays.statuses,
            shares=session_arrays.shares,
            common=common,
            sessions=preallocate((profile.num_slots,), SESSION),
            guesses=preallocate((num_guesses,), GUESS),
            alternatives=preallocate((num_guesses, MAX_GUESS_LEN), ALTERNATIVES),
            links=preallocate((FIRST_QUEUE + MAX_ENGINES * NUM_LEVELS, 2), np.int32),
            engines=np.zeros(MAX_ENGINES, ENGINE),
            turns=np.zeros(MAX_ENGINES, TURN),
            running=np.zeros(max_rows, RUNNING),
            rows=np.zeros(max_rows, ROW),
            noise_keys=np.zeros(max_rows, NOISE_KEYS),
        )

    @classmethod
    def example(cls) -> State:
        """A tiny state, from which numba learns the types that every state has."""
        profile = Profile(num_slots=1, max_len=1, vocab_size=1, cost=Cost(1, 1), device="", path="")
        return cls.of(SessionArrays.empty(num_slots=1, max_len=1), profile, max_rows=1)


# The numba type that each annotation stands for in a compiled function. An annotation thus also
# fixes an array's number of dimensions.
TYPES = {
    "State": by_reference(State.example()),  # By value, each call would copy over a hundred words.
    "Slots": numba.int64[::1],
    "Counts": numba.int64[::1],
    "NDArray[np.int64]": numba.int64[:, ::1],
    "NDArray[np.int32]": numba.int32[:, ::1],
    "NDArray[np.float32]": numba.float32[:, ::1],
    "NDArray[np.float64]": numba.float64[::1],
    "NDArray[np.uint32]": numba.uint32[::1],
    "NDArray[np.uint8]": numba.uint8[::1],
}
# The files whose code or constants end up in the compiled loops. A change to one compiles anew.
SOURCES = [
    "sources/*.py",
    "sources/trees/*.py",
    "protocol/*.py",
    "cost.py",
    "models/batch.py",
    "models/interface.py",
    "models/window.py",
    "drafting/noise.py",
]

_COMPILER = Compiler(TYPES, SOURCES, boundscheck=True)
inner = _COMPILER.inner  # for functions that only compiled code calls
entry = _COMPILER.entry  # for functions that Python calls
