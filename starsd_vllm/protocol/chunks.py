"""Answers travel and are kept in chunks. A batch is a list of them, as it goes over the wire."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from starsd_vllm.protocol.codec import ProtocolError
from starsd_vllm.protocol.messages import MAX_BATCH_BYTES, MAX_HISTORY_LEN, Length, Position, Time
from starsd_vllm.protocol.scopes import CONTEXT_LEN, Owner
from starsd_vllm.protocol.tokens import TOKEN_BYTES

MAX_CHUNK_TOKENS = 1024
# The most that a chunk takes in a batch, beside its new tokens.
OVERHEAD_BYTES = 81 + CONTEXT_LEN * TOKEN_BYTES
# A batch is filled until it has this much, so that its last chunk still fits.
FULL_BATCH_BYTES = MAX_BATCH_BYTES - 2 * MAX_CHUNK_TOKENS * TOKEN_BYTES

AnswerId = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Age = Annotated[float, Meta(ge=0)]


class Chunk(Struct, array_like=True, gc=False):
    """An answer's tokens from `start` on, after the `num_leading` that came before them."""

    answer: AnswerId  # random, and the same wherever it is held
    start: Length
    num_leading: Annotated[int, Meta(ge=0, le=CONTEXT_LEN)]
    tokens: bytes
    time: Time  # when its request began, on its holder's clock, or a little earlier
    owner: Owner
    # An answer from a log has the time of its loading as its `time`. This is how much earlier its
    # request began, which is infinite if the log does not say. Other answers have None.
    age_at_load_s: Age | None = None

    @property
    def began_at(self) -> float:
        """What `forget` goes by. `--memory-max-age` and the log's order go by `time`."""
        return self.time - (self.age_at_load_s or 0.0)

    @property
    def size(self) -> int:
        return len(self.tokens) // TOKEN_BYTES - self.num_leading

    @property
    def end(self) -> int:
        return self.start + len(self.tokens) // TOKEN_BYTES - self.num_leading

    @property
    def position(self) -> Position:
        return self.time, self.answer, self.start

    def part(self, start: int, end: int) -> Chunk:
        """The tokens from `start` to `end`, which count from the answer's first."""
        first, last = (self.num_leading + each - self.start for each in (start, end))
        count = min(first, CONTEXT_LEN)
        tokens = self.tokens[(first - count) * TOKEN_BYTES : last * TOKEN_BYTES]
        return replace(self, start=start, num_leading=count, tokens=tokens)

    def split(self) -> list[Chunk]:
        """Cut it into chunks of at most MAX_CHUNK_TOKENS."""
        if len(self.tokens) <= MAX_CHUNK_TOKENS * TOKEN_BYTES:
            return [self]
        starts = range(self.start, self.end, MAX_CHUNK_TOKENS)
        return [self.part(start, start + MAX_CHUNK_TOKENS) for start in starts]


def id_by_text(owner: Owner, tokens: bytes, seen: Counter[bytes]) -> int:
    """An id for an answer without one. A log loaded twice gets the same ids, and repeats differ."""
    text = hashlib.blake2b(repr(tuple(owner)).encode() + tokens, digest_size=8).digest()
    seen[text] += 1
    return (int.from_bytes(text) + seen[text]) % 2**63


def extend(pieces: list[Chunk], chunk: Chunk) -> None:
    """Put it after an answer's pieces: into the last, if it goes on from there and fits."""
    if pieces and (last := pieces[-1]).end == chunk.start:
        tokens = last.tokens + chunk.tokens[chunk.num_leading * TOKEN_BYTES :]
        if len(tokens) <= MAX_CHUNK_TOKENS * TOKEN_BYTES:
            pieces[-1] = replace(last, tokens=tokens)
            return
    pieces.append(chunk)


def take(chunks: Iterator[Chunk], num_bytes: int) -> tuple[list[Chunk], Position | None]:
    """About that much of them, and the position of the next, if there is one."""
    taken: list[Chunk] = []
    for chunk in chunks:
        if num_bytes <= 0:
            return taken, chunk.position
        taken.append(chunk)
        num_bytes -= OVERHEAD_BYTES + len(chunk.tokens)
    return taken, None


def write_batch(chunks: Iterable[Chunk], offset_s: float = 0.0) -> bytes:
    """The replica's calendar is `offset_s` later than the chunks' clock."""
    listed = list(chunks)
    return msgspec.msgpack.encode((offset_s, listed)) if listed else b""


def read_batch(batch: bytes, offset_s: float, horizon: float, now: float) -> list[Chunk]:
    """A batch's chunks from the horizon on. Our clock is `offset_s` behind the replica's."""
    try:
        shift_s, chunks = _BATCHES.decode(batch) if batch else (0, [])
    except msgspec.DecodeError:
        raise ProtocolError("a batch of chunks is malformed") from None
    shift_s = shift_s - offset_s
    horizon = max(horizon, _EARLIEST)
    for chunk in chunks:
        size = chunk.size
        if len(chunk.tokens) % TOKEN_BYTES or not 0 < size <= MAX_CHUNK_TOKENS:
            raise ProtocolError(f"a chunk must have from 1 to {MAX_CHUNK_TOKENS} whole tokens")
        if chunk.start + size > MAX_HISTORY_LEN:
            raise ProtocolError(f"an answer may have {MAX_HISTORY_LEN} tokens at most")
        chunk.time = min(chunk.time + shift_s, now)
    return [chunk for chunk in chunks if chunk.time >= horizon]


_BATCHES: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(tuple[Time, list[Chunk]])
# So that a time stays valid on any other clock.
_EARLIEST = -1e11
