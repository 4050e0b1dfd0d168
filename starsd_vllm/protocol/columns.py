"""Updates and tables in columns, which is how both ends work on them."""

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

# A session, and its table's start, tokens and confidences.
ReadTable = tuple[int, int, bytes, bytes]
NO_TABLE: ReadTable = (0, 0, b"", b"")

_WAITING = struct.pack("b", -1)


class UpdateArrays(NamedTuple):
    sessions: list[int]
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]
    draft_lengths: NDArray[np.int64]  # -1 if the engine is waiting
    tokens: NDArray[np.uint32]
    drafts: NDArray[np.uint32]


def _column(code: str, values: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(values)}{code}", *values)


def write_updates(
    sessions: Sequence[int],
    starts: Sequence[int],
    tokens: Sequence[bytes | bytearray],
    drafts: Sequence[bytes | None],
) -> Updates:
    return Updates(
        _column("Q", sessions),
        _column("I", starts),
        _column("H", [len(each) // TOKEN_BYTES for each in tokens]),
        _column("b", [-1 if each is None else len(each) // TOKEN_BYTES for each in drafts]),
        b"".join(tokens),
        b"".join(filter(None, drafts)),
    )


def echo() -> Updates:
    """No session has the number 0, so the service answers at once that it is lost."""
    return write_updates([0], [0], [b""], [b""])


def read_updates(updates: Updates) -> UpdateArrays:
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
    if (known := updates.draft_lengths.replace(_WAITING, b"")) and max(known) > MAX_DRAFT_LEN:
        raise ProtocolError(f"a draft may have {MAX_DRAFT_LEN} tokens at most")
    num_tokens = int(lengths.sum())
    num_drafted = sum(known)
    if (len(updates.tokens), len(updates.drafts)) != (
        num_tokens * TOKEN_BYTES,
        num_drafted * TOKEN_BYTES,
    ):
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
    return Tables(
        sessions.astype("<u8").tobytes(),
        starts.astype("<u4").tobytes(),
        ends.astype("<u4").tobytes(),
        tokens,
        confidences,
    )


def read_tables(tables: Tables) -> Iterator[ReadTable]:
    """Columns that don't fit each other have no tables."""
    count = len(tables.starts) // 4
    tokens = tables.tokens
    confidences = tables.confidences
    sizes = len(tables.sessions), len(tables.starts), len(tables.ends), len(tokens)
    fits = sizes == (8 * count, 4 * count, 4 * count, TOKEN_BYTES * len(confidences))
    if not fits or count > MAX_SESSIONS_PER_ENGINE:
        return iter(())
    ends = struct.unpack(f"<{count}I", tables.ends)
    if list(ends) != sorted(ends):  # or a small frame could make many large tables
        return iter(())
    bounds = list(itertools.pairwise((0, *ends)))
    return zip(
        struct.unpack(f"<{count}Q", tables.sessions),
        struct.unpack(f"<{count}I", tables.starts),
        [tokens[first * TOKEN_BYTES : end * TOKEN_BYTES] for first, end in bounds],
        [confidences[first:end] for first, end in bounds],
        strict=True,
    )
