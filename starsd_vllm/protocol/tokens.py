"""Packs token ids into the form in which they travel, which is little-endian uint32."""

from __future__ import annotations

import functools
import struct
import sys
from array import array
from collections.abc import Iterable, Sequence

TOKEN_BYTES = 4
# The id that stands for no token. An index of shared answers holds no ids from this one on. The
# largest vocabularies have 2**18 ids.
NO_TOKEN = (1 << 20) - 1


@functools.lru_cache(maxsize=256)
def _format(num_tokens: int) -> struct.Struct:
    return struct.Struct(f"<{num_tokens}I")


def pack(tokens: Sequence[int]) -> bytes:
    """Pack ids. Anything but an integer from 0 to 2**32 - 1 raises struct.error."""
    if isinstance(tokens, array) and sys.byteorder == "little":
        return tokens.tobytes() if tokens.typecode == "I" else pack(tokens.tolist())
    return _format(len(tokens)).pack(*tokens)


def unpack(data: bytes | bytearray) -> list[int]:
    return list(_format(len(data) // TOKEN_BYTES).unpack(data))


def pack_each(sequences: Iterable[Sequence[int]]) -> list[bytes]:
    return [_format(len(tokens)).pack(*tokens) for tokens in sequences]


def unpack_each(packed: Iterable[bytes]) -> list[list[int]]:
    return [[*_format(len(data) // TOKEN_BYTES).unpack(data)] for data in packed]


def num_common(draft: bytes, tokens: bytes | bytearray) -> int:
    """The length of the common prefix of two packed sequences, in tokens."""
    size = min(len(draft), len(tokens))
    # Read as big-endian numbers, the two first differ at the highest bit of their XOR.
    difference = int.from_bytes(draft[:size]) ^ int.from_bytes(tokens[:size])
    return (8 * size - difference.bit_length()) // (8 * TOKEN_BYTES)
