"""What the service keeps of all sessions and engines, in arrays that its source reads.

What the service asks of a source.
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

MAX_SESSIONS = 65536
MAX_ENGINES = 4096

# A session has a slot, and an engine an index, in these arrays.
Slots = NDArray[np.int64]
Records = Any  # a NumPy array with named fields

# As in `models/interface.py`.
WINDOW = np.dtype(
    [
        ("length", "i4"),  # of the sink and the tail
        ("num_skipped", "i4"),  # between them
        ("num_committed", "i4"),  # the whole history's length, in its engine's tokens
        ("num_loose", "i4"),  # its last tokens, which a translation may yet replace
    ]
)
STATUS = np.dtype(
    [
        ("heard_at", "f8"),
        ("engine", "i4"),
        ("awaited", "?"),  # its engine is waiting for its draft
    ],
    align=True,
)
# The service sets the weights and lets usage fade. A source adds the work that it does, and
# serves next the row with the highest value * weight / usage.
SHARE = np.dtype([("weight", "f8"), ("usage", "f8")])

_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # `mmap` names it from Python 3.13 on


def preallocate(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Zeros that take memory only where they are used."""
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
    tokens: NDArray[np.uint32]  # [slots, width]: each history's window
    windows: Records
    statuses: Records
    shares: Records

    @classmethod
    def empty(cls, num_slots: int, max_len: int) -> SessionArrays:
        """A window slides only after an update has been added to it."""
        return cls(
            preallocate((num_slots, max_len + MAX_UPDATE_TOKENS), np.uint32),
            preallocate((num_slots,), WINDOW),
            preallocate((num_slots,), STATUS),
            preallocate((MAX_ENGINES,), SHARE),
        )


Counts = NDArray[np.int64]

# A session with more unread tokens than this is reading a prompt.
MAX_CATCH_UP = 16
# The most sessions that `guesses` takes at once. Their reply is at most 5 MB, so it fits a frame.
MAX_TABLES = 1024
# The keys of a report's `totals`.
TOTALS = ("prefill_tokens", "reused_tokens", "draft_tokens", "seeded_draft_tokens", "queue_seconds")


class Wanted(NamedTuple):
    """A draft is complete at k tokens, or where its chance falls below the minimum."""

    k: int
    min_confidence: float


class Commits(NamedTuple):
    """Each session's history takes its count of the `tokens` that come before its end."""

    tokens: NDArray[np.uint32]
    counts: Counts
    ends: Counts


class Verifying(NamedTuple):
    """For each session, the part of `tokens` that its engine is verifying."""

    tokens: NDArray[np.uint32]
    starts: Counts
    lengths: Counts  # -1 if the engine has no draft yet


class Translated(NamedTuple):
    """An engine's step, in the model's tokens. It holds until the translator's next."""

    slots: Slots  # which the other arrays follow
    failed: Slots  # the rest, whose text was too long for one step
    # The tokens that have settled: each session's count, and all of them joined.
    counts: Counts
    tokens: NDArray[np.uint32]
    verifying: Verifying
    k: int  # so many should make the engine's k


class Quote(NamedTuple):
    """What each session's draft would take, in tokens."""

    num_drafted: Counts  # 0 if it is complete, and -1 if there can be none
    num_read: Counts  # before the first can be drafted
    context: Counts  # that each drafted token attends to


class PassResult(NamedTuple):
    """What one pass has done."""

    guessed: Slots  # the sessions with new guesses
    completed: Slots  # those of them whose awaited draft is now complete
    num_tokens: int
    work: float  # as in `estimate.py`
    awaited_work: float
    num_engines: int


class Report(NamedTuple):
    """The source's figures for the metrics of the same names."""

    kv_cache_tokens: int
    kv_cache_usage_perc: float
    totals: dict[str, float]


class Blender(Protocol):
    """It is told of the sessions whose guesses are mixed with their histories or their scopes."""

    max_history_len: int  # of a longer history, its index has only the end

    def new_index(self, now: float, capacity: int) -> Index:
        """An index for one scope's answers. `now` is on their clock."""

    def open(
        self, slot: int, tokens: bytes, reads_history: bool, index: Index | None, owner: Owner
    ) -> None: ...

    def close(self, slot: int) -> None: ...

    def commit(self, slots: Slots, counts: Counts, tokens: NDArray[np.uint32]) -> None:
        """Each history takes its count of the tokens."""


class StateReader(Protocol):
    """The part of a source that drafts from the target's hidden states, which engines then send."""

    def add_states(self, slot: int, record: States, states: bytes, target: Target) -> None: ...


class Translator(Protocol):
    """It stands between a source and the engines that have one other vocabulary."""

    def translate_opening(self, opening: Open) -> tuple[Open, int]:
        """Also return how many of its last tokens are loose, as in the ledger."""

    def adopt(self, slot: int) -> None:
        """The source has opened this session."""

    def update(
        self, slots: Slots, commits: Commits, verifying: Verifying, wanted: Wanted
    ) -> Translated:
        """It changes the ledger's windows, and tells the source of the commits."""

    def guesses(self, slots: Slots) -> tuple[Counts, bytes, bytes]:
        """As `Source.guesses`, in the engine's tokens."""

    def new_index(self, now: float, capacity: int) -> Index:
        """As `Blender.new_index`, for answers in the engine's tokens."""


class Source(Protocol):
    """It is told of opens, commits and closes, says what its work costs, and runs it.

    The service changes the ledger first, and then calls the source. All but `launch` and `collect`
    may be called while a pass is running.
    """

    cost: Estimate
    max_len: int
    num_slots: int  # the most sessions that it can hold
    # Whether `launch` returns while a device works.
    overlaps: bool
    looks_ahead: bool
    untranslatable: str  # why it can draft for no other tokenizer, if it cannot
    details: dict[str, str]  # for /status
    learning: Learning | None

    @property
    def state_reader(self) -> StateReader | None: ...

    @property
    def blender(self) -> Blender: ...

    def start(self, session_arrays: SessionArrays) -> None: ...

    def refusal(self, hello: Hello) -> Refusal | None:
        """Why it cannot draft for this engine without a translator."""

    def prepare(self, token_bytes: TokenBytes) -> Generator[None, None, Translator]:
        """It yields after each millisecond or less of its work."""

    def join(self, engine: int) -> None:
        """A new engine has this index. Forget what was learned of the last one that had it."""

    def open(self, slot: int, opening: Open, num_reusable: int) -> int:
        """Return how many tokens it will have to read for this session.

        It may skip the window's first `num_reusable`, which the slot's last session had too.
        """

    def close(self, slot: int) -> None: ...

    def commit(self, slots: Slots, counts: Counts) -> None:
        """Each history has that many new tokens."""

    def slide(self, slot: int) -> int:
        """The session's window has skipped more tokens. Return how many must be read again."""

    def quote(self, slots: Slots, wanted: Wanted) -> Quote: ...

    def ask(self, slots: Slots, wanted: Wanted, verifying: Verifying) -> None:
        """Queue each session's work: its draft, or the drafts that may follow its engine's."""

    def busy(self) -> NDArray[np.bool_]:
        """By an engine's index, whether it has work that is queued or running."""

    def urgency(self) -> float:
        """The highest value * weight / usage of any engine's next row, as in the ledger."""

    def has_likely_work(self) -> bool:
        """Whether more is queued than look-ahead for unlikely outcomes."""

    def launch(self, now: float) -> float:
        """Start a pass with the most valuable rows, if there are any. Return its work."""

    def is_done(self) -> bool: ...

    def collect(self) -> PassResult: ...

    def abandon(self) -> Slots:
        """After `launch` or `collect` has raised: the pass's sessions, which must be closed."""

    def guesses(self, slots: Slots) -> tuple[Counts, bytes, bytes]:
        """The sessions' tables, as the `ends`, `tokens` and `confidences` of `Tables`."""

    def report(self) -> Report:
        """Any thread may call this."""
