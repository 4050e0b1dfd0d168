"""Writes and reads the columns of `Updates` and `Tables`.

A step may have thousands of sessions. Both ends work on them a column at a time, so each field
travels as one packed array, and not in a record for each session.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.protocol.codec import ProtocolError
from starsd_vllm.protocol.messages import (
    MAX_DRAFT_LEN,
    MAX_HISTORY_LEN,
    MAX_SESSIONS_PER_ENGINE,
    MAX_UPDATE_TOKENS,
    Tables,
    Updates,
)
from starsd_vllm.protocol.tokens import TOKEN_BYTES

# One row of `Tables`: a session's number, and its table's start, tokens and confidences.
ReadTable = tuple[int, int, bytes, bytes]
NO_TABLE: ReadTable = (0, 0, b"", b"")

# The draft length of a session for which the engine is waiting.
_WAITING = struct.pack("b", -1)


class UpdateArrays(NamedTuple):
    """`Updates`, decoded and checked. The first four fields have an entry for each session."""

    sessions: list[int]
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]
    draft_lengths: NDArray[np.int64]  # -1 if the engine is waiting
    tokens: NDArray[np.uint32]
    drafts: NDArray[np.uint32]


def _column(code: str, values: Sequence[int]) -> bytes:
    """Pack numbers of the type that has this code in `struct`."""
    return struct.pack(f"<{len(values)}{code}", *values)


def write_updates(
    sessions: Sequence[int],
    starts: Sequence[int],
    tokens: Sequence[bytes | bytearray],
    drafts: Sequence[bytes | None],
) -> Updates:
    """Each argument has an entry for each session. A draft of None means that the engine waits."""
    draft_lengths = [-1 if draft is None else len(draft) // TOKEN_BYTES for draft in drafts]
    return Updates(
        sessions=_column("Q", sessions),
        starts=_column("I", starts),
        lengths=_column("H", [len(each) // TOKEN_BYTES for each in tokens]),
        draft_lengths=_column("b", draft_lengths),
        tokens=b"".join(tokens),
        drafts=b"".join(filter(None, drafts)),
    )


def echo() -> Updates:
    """Updates that get a reply at once: no session has the number 0, so it is reported as lost."""
    return write_updates(sessions=[0], starts=[0], tokens=[b""], drafts=[b""])


def read_updates(updates: Updates) -> UpdateArrays:
    """Decode and check an engine's updates, or raise ProtocolError."""
    count = len(updates.draft_lengths)
    sizes = len(updates.sessions), len(updates.starts), len(updates.lengths)
    if sizes != (8 * count, 4 * count, 2 * count) or not 0 < count <= MAX_SESSIONS_PER_ENGINE:
        raise ProtocolError(f"columns must be equally long, from 1 to {MAX_SESSIONS_PER_ENGINE}")
    sessions = np.frombuffer(updates.sessions, "<u8").tolist()
    starts = np.frombuffer(updates.starts, "<u4").astype(np.int64)
    lengths = np.frombuffer(updates.lengths, "<u2").astype(np.int64)
    draft_lengths = np.frombuffer(updates.draft_lengths, np.int8).astype(np.int64)

    if len(set(sessions)) < count:
        raise ProtocolError("a step may update each session once")
    if np.count_nonzero(lengths > MAX_UPDATE_TOKENS):
        raise ProtocolError(f"an update may have {MAX_UPDATE_TOKENS} tokens at most")
    if np.count_nonzero(starts + lengths > MAX_HISTORY_LEN):
        raise ProtocolError(f"a history may have {MAX_HISTORY_LEN} tokens at most")
    # These are read as unsigned bytes, so any negative length other than -1 counts as too long.
    given_lengths = updates.draft_lengths.replace(_WAITING, b"")
    if given_lengths and max(given_lengths) > MAX_DRAFT_LEN:
        raise ProtocolError(f"a draft may have {MAX_DRAFT_LEN} tokens at most")
    token_bytes = int(lengths.sum()) * TOKEN_BYTES
    draft_bytes = sum(given_lengths) * TOKEN_BYTES
    if len(updates.tokens) != token_bytes or len(updates.drafts) != draft_bytes:
        raise ProtocolError("tokens and drafts must be as long as their columns say")

    tokens = np.frombuffer(updates.tokens, "<u4")
    drafts = np.frombuffer(updates.drafts, "<u4").astype(np.uint32)
    return UpdateArrays(sessions, starts, lengths, draft_lengths, tokens, drafts)


def write_tables(
    sessions: NDArray[np.uint64],
    starts: NDArray[np.int64],
    ends: NDArray[np.int64],
    tokens: bytes,
    confidences: bytes,
) -> Tables:
    """The arguments are the fields of `Tables`."""
    return Tables(
        sessions=sessions.astype("<u8").tobytes(),
        starts=starts.astype("<u4").tobytes(),
        ends=ends.astype("<u4").tobytes(),
        tokens=tokens,
        confidences=confidences,
    )


def read_tables(tables: Tables) -> Iterator[ReadTable]:
    """Each session's table. If the columns do not fit each other, there are no tables."""
    count = len(tables.starts) // 4
    tokens = tables.tokens
    confidences = tables.confidences
    sizes = len(tables.sessions), len(tables.starts), len(tables.ends), len(tokens)
    fits = sizes == (8 * count, 4 * count, 4 * count, TOKEN_BYTES * len(confidences))
    if not fits or count > MAX_SESSIONS_PER_ENGINE:
        return iter(())
    ends = struct.unpack(f"<{count}I", tables.ends)
    # If tables could overlap, a small frame could make many large ones.
    if list(ends) != sorted(ends):
        return iter(())
    bounds = list(itertools.pairwise((0, *ends)))
    return zip(
        struct.unpack(f"<{count}Q", tables.sessions),
        struct.unpack(f"<{count}I", tables.starts),
        [tokens[first * TOKEN_BYTES : end * TOKEN_BYTES] for first, end in bounds],
        [confidences[first:end] for first, end in bounds],
        strict=True,
    )
