"""The interface between the service and a source, which is what makes one model's guesses.

The service owns the sessions: their tokens, their engines, and who waits for what. It keeps all of
that in `SessionArrays`, which the source reads in place. The source owns the model, its KV cache
and the guesses. A session is known to both by its *slot*, and an engine by its *index*.

For an engine's step, the service changes the arrays and then calls `commit`, `remaining_tokens` for
the drafts that the engine waits for, and `ask`. Independently of the steps, it runs passes with
`launch` and `collect`, and reads their results with `guesses`.

This module imports no torch or numba, so the service can be imported without them.
"""

from __future__ import annotations

import math
import mmap
import sys
from collections.abc import Generator
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from starsd_vllm.errors import StarSDError
from starsd_vllm.learning.interface import Learning
from starsd_vllm.memory.log import Index
from starsd_vllm.protocol.messages import (
    MAX_UPDATE_TOKENS,
    Hello,
    Open,
    Refusal,
    States,
    Target,
    TokenBytes,
)
from starsd_vllm.protocol.scopes import Owner
from starsd_vllm.sources.estimate import Estimate

# The most slots that a source may have, and the most engines that a service may have.
MAX_SESSIONS = 65536
MAX_ENGINES = 4096
# A session with more unread tokens than this counts as reading a prompt.
MAX_CATCH_UP = 16
# The most sessions that `guesses` takes at once. Their reply is at most 5 MB, so it fits a frame.
MAX_TABLES = 1024

# The counters in a `Report`, with their descriptions in /metrics and the manual.
TOTALS = {
    "prefill_tokens": (
        "Tokens that the draft models have read as prompts, for a new session or after its window "
        "slid."
    ),
    "reused_tokens": "Tokens of prompts that were found in the KV cache, and so were not read.",
    "draft_tokens": "Tokens that the draft models have drafted, including look-ahead.",
    "seeded_draft_tokens": "Tokens drafted for requests whose seed the service was told.",
    "queue_seconds": "Time from asking for an awaited draft until the pass for its first token.",
}
# The counters in `Learning.totals`, likewise.
LEARNING_TOTALS = {
    "learned_tokens": "Tokens of answers that adapters were trained on.",
    "adapter_swaps": "Times that a scope got a new adapter, or went back to the plain model.",
}

Slots = NDArray[np.int64]  # the slots of some sessions
Counts = NDArray[np.int64]  # usually one number for each of those sessions
Records = Any  # a NumPy array with named fields

# A session's window, which `models/window.py` defines.
WINDOW = np.dtype(
    [
        ("length", "i4"),  # the tokens of the sink and the tail together
        ("num_skipped", "i4"),  # the tokens between the sink and the tail
        ("num_committed", "i4"),  # the whole history's length, in its engine's tokens
        ("num_loose", "i4"),  # how many of the last tokens a translation may yet replace
    ]
)
# A session's status.
STATUS = np.dtype(
    [
        ("heard_at", "f8"),  # when a message last mentioned the session, or NaN if it is closed
        ("engine", "i4"),  # its engine's index
        ("awaited", "?"),  # whether its engine is waiting for its draft
    ],
    align=True,
)
# An engine's share. The service sets the weight and lets the usage fade. The source adds the work
# that it does to the usage, and among rows of one kind it next serves the one with the highest
# value * weight / usage.
SHARE = np.dtype([("weight", "f8"), ("usage", "f8")])

# MAP_NORESERVE, which the `mmap` module has only from Python 3.13 on.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0


def preallocate(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """An array of zeros that takes memory only for the pages that are used."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    except OSError as error:
        raise StarSDError(
            f"cannot reserve {size / 2**30:.1f} GiB of addresses, most of which would stay unused: "
            f"{error.strerror}. Lift `ulimit -v`."
        ) from None
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)


class SessionArrays(NamedTuple):
    """What the service knows of one model's sessions and their engines."""

    tokens: NDArray[np.uint32]  # [slots, max_len + MAX_UPDATE_TOKENS]: each session's window
    windows: Records  # [slots] of WINDOW
    statuses: Records  # [slots] of STATUS
    shares: Records  # [MAX_ENGINES] of SHARE

    @classmethod
    def empty(cls, num_slots: int, max_len: int) -> SessionArrays:
        # A window slides only after an update has been added to it, so it needs space for one.
        return cls(
            tokens=preallocate((num_slots, max_len + MAX_UPDATE_TOKENS), np.uint32),
            windows=preallocate((num_slots,), WINDOW),
            statuses=preallocate((num_slots,), STATUS),
            shares=preallocate((MAX_ENGINES,), SHARE),
        )


class Wanted(NamedTuple):
    """The drafts that an engine wants.

    A draft is complete at k tokens, or where the chance that all of its tokens are accepted falls
    below `min_confidence`.
    """

    k: int
    min_confidence: float


class Commits(NamedTuple):
    """The tokens that a step commits. Session i gets `tokens[ends[i] - counts[i] : ends[i]]`."""

    tokens: NDArray[np.uint32]
    counts: Counts
    ends: Counts


class Verifying(NamedTuple):
    """The drafts that an engine is verifying. Each session's is a run within `tokens`."""

    tokens: NDArray[np.uint32]
    starts: Counts
    lengths: Counts  # -1 where the engine has no draft yet, and waits for one


class Translated(NamedTuple):
    """An engine's step in the model's tokens. It is valid until the translator's next `update`."""

    slots: Slots  # the sessions that were translated. `counts` and `verifying` are for these.
    failed: Slots  # the other sessions, whose text was too long for one step
    # The tokens that have settled, so that no later text can change them: each session's count, and
    # all of them joined.
    counts: Counts
    tokens: NDArray[np.uint32]
    verifying: Verifying
    k: int  # how many of the model's tokens should make the engine's k


class RemainingTokens(NamedTuple):
    """For each session, what remains to be done until its draft is complete, in tokens."""

    # The tokens to draft: 0 if it is complete, and -1 if there can be no draft.
    num_to_draft: Counts
    num_to_read: Counts  # the tokens that must be read before the first can be drafted
    context: Counts  # the tokens that each drafted one attends to


class PassResult(NamedTuple):
    """What one pass has done."""

    guessed: Slots  # the sessions with new guesses
    completed: Slots  # those of them whose awaited draft is now complete
    num_tokens: int  # the tokens that it ran
    work: float  # its work, as `estimate.py` defines that
    awaited_work: float  # the part of that work that engines waited for
    num_engines: int  # the engines that had rows in it


class Report(NamedTuple):
    """A source's figures for /status and /metrics."""

    kv_cache_tokens: int  # how many tokens of windows its KV cache can hold
    kv_cache_usage_perc: float  # the fraction of its slots that have a session, from 0 to 1
    totals: dict[str, float]  # the counters of TOTALS


class Blender(Protocol):
    """The part of a source that mixes n-gram matches into its guesses.

    The matches come from a session's own history and from its scope's answers. The service opens
    here only the sessions that use either.
    """

    max_history_len: int  # Of a longer history, only this many of the last tokens are indexed.

    def new_index(self, now: float, capacity: int) -> Index:
        """An empty index for one scope's answers. `now` is on the clock of the answers' times."""

    def open(
        self, slot: int, tokens: bytes, reads_history: bool, index: Index | None, owner: Owner
    ) -> None:
        """Begin to mix for a session with this packed history.

        `reads_history` says whether its own history gives matches. `index` is its scope's, of which
        it reads the parts that `owner` may.
        """

    def close(self, slot: int) -> None:
        """Stop mixing for a session. This is called for every session, opened here or not."""

    def commit(self, slots: Slots, counts: Counts, tokens: NDArray[np.uint32]) -> None:
        """Add to each history its count of the tokens, which are joined in the slots' order."""


class StateReader(Protocol):
    """The part of a source that drafts from the target's hidden states, which engines then send."""

    def add_states(self, slot: int, record: States, states: bytes, target: Target) -> None:
        """Take in one frame of a session's states. `target` gives their shape and dtype."""


class Translator(Protocol):
    """Translates between a source's tokens and those of the engines with one other vocabulary."""

    def translate_opening(self, opening: Open) -> tuple[Open, int]:
        """Return the opening in the model's tokens, and its `num_loose`, as in WINDOW."""

    def adopt(self, slot: int) -> None:
        """Translate for this session from now on. The source has just opened it."""

    def update(
        self, slots: Slots, commits: Commits, verifying: Verifying, wanted: Wanted
    ) -> Translated:
        """Translate a step. This also adds its tokens to the windows, and tells the source."""

    def guesses(self, slots: Slots) -> tuple[Counts, bytes, bytes]:
        """As `Source.guesses`, but in the engine's tokens."""

    def new_index(self, now: float, capacity: int) -> Index:
        """As `Blender.new_index`, but for answers that come in the engine's tokens."""


class Source(Protocol):
    """One model's guesses: it follows the sessions, says what their drafts cost, and runs passes.

    The service changes the `SessionArrays` first, and then calls the source. Only closing a session
    goes the other way round. One pass runs at a time, and every method but `launch` and `collect`
    may be called while it runs.
    """

    cost: Estimate  # what its passes take
    max_len: int  # the longest window, including the guess that continues it
    num_slots: int  # the most sessions that it can hold
    overlaps: bool  # whether `launch` returns while the device is still working
    looks_ahead: bool  # whether it drafts past the draft that is being verified
    untranslatable: str  # why it can draft for no other tokenizer, or empty if it can
    details: dict[str, str]  # further fields for the model's part of /status
    learning: Learning | None  # set under `--learn`

    @property
    def state_reader(self) -> StateReader | None:
        """None unless the source drafts from the target's hidden states."""

    @property
    def blender(self) -> Blender: ...

    def start(self, session_arrays: SessionArrays) -> None:
        """Take the service's arrays. This is called once, before any session opens."""

    def refusal(self, hello: Hello) -> Refusal | None:
        """Why the source cannot draft for this engine without a translator, or None if it can."""

    def prepare(self, token_bytes: TokenBytes) -> Generator[None, None, Translator]:
        """Build a translator for a vocabulary, and yield after each millisecond or less of work."""

    def join(self, engine: int) -> None:
        """A new engine has this index. Forget what was learned of the last one that had it."""

    def open(self, slot: int, opening: Open, num_reusable: int) -> int:
        """Begin a session. Return how many tokens will have to be read for it.

        The window's first `num_reusable` tokens are those of the slot's last session, so the source
        may reuse their KV cache.
        """

    def close(self, slot: int) -> None: ...

    def commit(self, slots: Slots, counts: Counts) -> None:
        """Follow the windows, each of which has grown by its count of tokens."""

    def slide(self, slot: int) -> int:
        """Follow a window that has slid. Return how many of its tokens must be read again."""

    def remaining_tokens(self, slots: Slots, wanted: Wanted) -> RemainingTokens:
        """What each of these sessions still needs for a complete draft."""

    def ask(self, slots: Slots, wanted: Wanted, verifying: Verifying) -> None:
        """Queue each session's work: its draft, or look-ahead past the one being verified."""

    def busy(self) -> NDArray[np.bool_]:
        """For each engine's index, whether that engine has work queued or running.

        The array ends after the highest index that has had a session.
        """

    def urgency(self) -> float:
        """The highest value * weight / usage of any engine's next row. See SHARE."""

    def has_likely_work(self) -> bool:
        """Whether anything is queued other than look-ahead for unlikely outcomes."""

    def launch(self, now: float) -> float:
        """Start a pass with the most valuable rows. Return its work, or 0 if there are no rows."""

    def is_done(self) -> bool:
        """Whether the running pass has finished, so that `collect` would not block."""

    def collect(self) -> PassResult:
        """End the running pass, and add its tokens to the sessions' guesses."""

    def abandon(self) -> Slots:
        """Drop a pass that has raised. Return its sessions, which the service must close."""

    def guesses(self, slots: Slots) -> tuple[Counts, bytes, bytes]:
        """The sessions' tables, as the `ends`, `tokens` and `confidences` of `Tables`."""

    def report(self) -> Report:
        """The source's current figures. Any thread may call this."""
