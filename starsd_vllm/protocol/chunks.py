"""Chunks, which are the pieces in which answers travel and are stored, and batches of them.

A chunk repeats a few of the tokens that came before it, so that its n-grams can be indexed even if
the answer's other chunks come later or never. A batch is a list of chunks as it goes over the wire.

Each end holds a chunk's time on its own clock. A batch carries the offset from its writer's clock
to the replica's, so a replica can pass a batch on without rewriting it.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from starsd_vllm.protocol.codec import ProtocolError
from starsd_vllm.protocol.messages import (
    MAX_BATCH_BYTES,
    MAX_HISTORY_LEN,
    Length,
    LogPosition,
    Time,
)
from starsd_vllm.protocol.scopes import CONTEXT_LEN, Owner
from starsd_vllm.protocol.tokens import TOKEN_BYTES

MAX_CHUNK_TOKENS = 1024
# The most that a chunk takes in a batch, apart from its new tokens.
OVERHEAD_BYTES = 81 + CONTEXT_LEN * TOKEN_BYTES
# A batch is filled until it has this much. Its last chunk then still fits in MAX_BATCH_BYTES.
FULL_BATCH_BYTES = MAX_BATCH_BYTES - 2 * MAX_CHUNK_TOKENS * TOKEN_BYTES
# Chunks from before this time are dropped, so that a time stays a valid `Time` on any other clock.
_EARLIEST = -1e11

AnswerId = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Age = Annotated[float, Meta(ge=0)]


class Chunk(Struct, array_like=True, gc=False):
    """A run of one answer's tokens."""

    answer: AnswerId  # the answer's id, which is random and the same at every end
    start: Length  # the position in the answer of the chunk's first new token
    num_leading: Annotated[int, Meta(ge=0, le=CONTEXT_LEN)]  # the tokens that only give context
    tokens: bytes  # the leading tokens, and then the new ones
    time: Time  # when the request began, or a little earlier, on the clock of the end that has it
    owner: Owner
    # An answer that `starsd control load` read from a request log has the time of its loading as
    # its `time`. This field says how much earlier its request began, which is infinite if the
    # request log does not say. It is None for all other answers.
    age_at_load_s: Age | None = None

    @property
    def began_at(self) -> float:
        """When the request really began, which is the time that `forget` goes by.

        `--memory-max-age` and the order of a scope's log go by `time`.
        """
        return self.time - (self.age_at_load_s or 0.0)

    @property
    def size(self) -> int:
        """The number of new tokens."""
        return len(self.tokens) // TOKEN_BYTES - self.num_leading

    @property
    def end(self) -> int:
        """The position in the answer that follows the chunk's last token."""
        return self.start + len(self.tokens) // TOKEN_BYTES - self.num_leading

    @property
    def position(self) -> LogPosition:
        """The key by which a scope's log sorts the chunk."""
        return self.time, self.answer, self.start

    def part(self, start: int, end: int) -> Chunk:
        """The chunk for the answer's positions from `start` to `end`, with its leading tokens."""
        # These two are indices into `tokens`.
        first = self.num_leading + start - self.start
        stop = self.num_leading + end - self.start
        num_leading = min(first, CONTEXT_LEN)
        tokens = self.tokens[(first - num_leading) * TOKEN_BYTES : stop * TOKEN_BYTES]
        return replace(self, start=start, num_leading=num_leading, tokens=tokens)

    def split(self) -> list[Chunk]:
        """Cut the chunk into chunks of at most MAX_CHUNK_TOKENS new tokens each."""
        if len(self.tokens) <= MAX_CHUNK_TOKENS * TOKEN_BYTES:
            return [self]
        starts = range(self.start, self.end, MAX_CHUNK_TOKENS)
        return [self.part(start, start + MAX_CHUNK_TOKENS) for start in starts]


_BATCHES: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(tuple[Time, list[Chunk]])


def id_by_text(owner: Owner, tokens: bytes, seen: Counter[bytes]) -> int:
    """Derive an id from an answer's text, for an answer that has none.

    So a request log that is loaded twice gets the same ids both times. `seen` counts the texts so
    far, which gives each repeat of a text within one log an id of its own.
    """
    text_hash = hashlib.blake2b(repr(tuple(owner)).encode() + tokens, digest_size=8).digest()
    seen[text_hash] += 1
    return (int.from_bytes(text_hash) + seen[text_hash]) % 2**63


def extend(pieces: list[Chunk], chunk: Chunk) -> None:
    """Append a chunk to its answer's earlier ones, joined to the last if it follows and fits."""
    if pieces and pieces[-1].end == chunk.start:
        last = pieces[-1]
        tokens = last.tokens + chunk.tokens[chunk.num_leading * TOKEN_BYTES :]
        if len(tokens) <= MAX_CHUNK_TOKENS * TOKEN_BYTES:
            pieces[-1] = replace(last, tokens=tokens)
            return
    pieces.append(chunk)


def take(chunks: Iterator[Chunk], num_bytes: int) -> tuple[list[Chunk], LogPosition | None]:
    """Take chunks until they would fill `num_bytes` of a batch. The last one may go beyond that.

    Also return the log position of the first chunk that was not taken, or None if all were.
    """
    taken: list[Chunk] = []
    for chunk in chunks:
        if num_bytes <= 0:
            return taken, chunk.position
        taken.append(chunk)
        num_bytes -= OVERHEAD_BYTES + len(chunk.tokens)
    return taken, None


def write_batch(chunks: Iterable[Chunk], offset_s: float = 0.0) -> bytes:
    """Encode a batch. The replica's clock is `offset_s` ahead of the clock of the chunks' times."""
    listed = list(chunks)
    return msgspec.msgpack.encode((offset_s, listed)) if listed else b""


def read_batch(batch: bytes, offset_s: float, horizon: float, now: float) -> list[Chunk]:
    """Decode and check a batch, or raise ProtocolError.

    The replica's clock is `offset_s` ahead of ours. The chunks' times are converted to our clock,
    and are never later than `now`. Chunks from before the time `horizon` are left out.
    """
    try:
        writer_offset_s, chunks = _BATCHES.decode(batch) if batch else (0, [])
    except msgspec.DecodeError:
        raise ProtocolError("a batch of chunks is malformed") from None
    shift_s = writer_offset_s - offset_s
    horizon = max(horizon, _EARLIEST)
    for chunk in chunks:
        size = chunk.size
        if len(chunk.tokens) % TOKEN_BYTES or not 0 < size <= MAX_CHUNK_TOKENS:
            raise ProtocolError(f"a chunk must have from 1 to {MAX_CHUNK_TOKENS} whole tokens")
        if chunk.start + size > MAX_HISTORY_LEN:
            raise ProtocolError(f"an answer may have {MAX_HISTORY_LEN} tokens at most")
        chunk.time = min(chunk.time + shift_s, now)
    return [chunk for chunk in chunks if chunk.time >= horizon]
