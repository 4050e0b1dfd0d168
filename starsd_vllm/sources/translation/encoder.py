"""Turns tokens into bytes, and bytes into tokens, knowing nothing but how the tokens are spelled.

The `tokenizers` library cannot do this job. A service encodes a dozen guesses for each request's
step, within a few microseconds and from compiled loops, and one call of the library takes longer
than that. Those texts may also begin or end inside a character. And the library would have to run a
regular expression that an engine has sent.

A tokenizer first splits a text into *pieces*, such as words, and then merges each piece's bytes in
the order of the merged tokens' ids. We split wherever no token has the two adjacent bytes, which
changes no result. `_splits` adds the few rules by which real tokenizers forbid a merge that their
vocabulary would allow. Which of those apply is seen from the vocabulary.

The tokens always spell the text exactly, and nearly always are the real tokenizer's. Where they are
not, a draft is rejected, or the draft model reads an unusual spelling.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from starsd_vllm.compiling import Compiler, by_reference
from starsd_vllm.drafting.index import MIXER
from starsd_vllm.protocol.codec import ProtocolError
from starsd_vllm.protocol.messages import TokenBytes
from starsd_vllm.protocol.tokens import TOKEN_BYTES
from starsd_vllm.sources.interface import preallocate

Text = NDArray[np.uint8]
Tokens = NDArray[np.uint32]
Record = Any

ABSENT = -1
# Merging takes time with the square of a piece's length, so a longer piece is cut.
MAX_PIECE_LEN = 128
# Whether a piece ends depends on this many of the following bytes.
LOOK_AHEAD = 2
# Markers that do not fit in a tree of this size are read as ordinary text.
MAX_MARKER_NODES = 2048
MAX_MARKER_LEN = 64
# A token whose place in the table is further than this from its hash is never produced. So no
# vocabulary can make a look-up slow. With a table that is a third full, chance never does that.
MAX_PROBES = 64
# Building enters this many tokens at a time, which takes under a millisecond.
SLICE_TOKENS = 8192

LETTER, DIGIT, PUNCTUATION, SPACE, NEWLINE = range(5)
_ID_BITS = 20
_ID_MASK = (1 << _ID_BITS) - 1
_NO_MERGE = 1 << _ID_BITS
_widened: Any = np.int64


def _kind_of(byte: int) -> int:
    """All bytes beyond ASCII count as letters."""
    if byte in b"\r\n":
        return NEWLINE
    if byte in b" \t":
        return SPACE
    if bytes([byte]).isdigit():
        return DIGIT
    return LETTER if byte > 127 or bytes([byte]).isalpha() else PUNCTUATION


_KINDS = np.array([_kind_of(byte) for byte in range(256)], np.uint8)

RULES = np.dtype(
    [
        ("is_byte_level", "?"),
        ("longest_number", "i4"),  # the most digits in a token that has nothing else
        ("has_byte", "u1", (256,)),
        ("joins", "u1", (256, 256)),  # whether some token has these two bytes side by side
        # The markers, as a tree of their bytes. Node 0 is its root, and also stands for no child.
        ("num_nodes", "i4"),
        ("children", "i2", (MAX_MARKER_NODES, 256)),
        ("marker_ids", "i4", (MAX_MARKER_NODES,)),
        # Scratch space for one piece: where its parts start, and the id of each merged pair.
        ("part_starts", "i4", (MAX_PIECE_LEN + 1,)),
        ("merged_ids", "i4", (MAX_PIECE_LEN + 1,)),
    ],
    align=True,
)


class Encoder(NamedTuple):
    starts: NDArray[np.int32]  # [tokens + 1]: where each token lies in `joined`
    joined: Text
    # Open addressing. An entry has the top bits of a hash, and one more than its token's id.
    table: NDArray[np.int64]
    rules: Record

    @classmethod
    def empty(cls, num_tokens: int, num_bytes: int) -> Encoder:
        table_size = 1 << (3 * num_tokens).bit_length()
        return cls(
            starts=np.zeros(num_tokens + 1, np.int32),
            joined=np.zeros(num_bytes, np.uint8),
            table=np.zeros(table_size, np.int64),
            rules=preallocate((1,), RULES)[0],
        )


TYPES = {
    "Encoder": by_reference(Encoder.empty(1, 1)),
    "Text": numba.uint8[::1],
    "Tokens": numba.uint32[::1],
}
SOURCES = ["sources/translation/*.py", "drafting/index.py"]
_COMPILER = Compiler(TYPES, SOURCES, boundscheck=True)
_inner = _COMPILER.inner


@_inner
def length_of(encoder: Encoder, token: int) -> int:
    """An id beyond the vocabulary, as an image's placeholder may be, stands for no bytes."""
    if token + 1 >= len(encoder.starts):
        return 0
    return encoder.starts[token + 1] - encoder.starts[token]


@_inner
def spell_end(
    source: Encoder, token: int, count: int, reader: Encoder, text: Text, size: int
) -> int:
    """As `spell`, for the token's last `count` bytes."""
    if count:
        end = source.starts[token + 1]
        for at in range(end - count, end):
            text[size] = source.joined[at]
            size += reader.rules.has_byte[source.joined[at]]
    return size


@_inner
def spell(source: Encoder, token: int, reader: Encoder, text: Text, size: int) -> int:
    """Add the token's bytes to a text, less any that its reader lacks. Return the new size."""
    return spell_end(source, token, length_of(source, token), reader, text, size)


@_inner
def _place_of(encoder: Encoder, text: Text, start: int, end: int) -> tuple[int, int]:
    """Where the table has these bytes, or would have them, and their hash."""
    hashed = 0
    for at in range(start, end):
        hashed = (hashed + text[at] + 1) * MIXER
    hashed = (hashed ^ hashed >> 32) * MIXER >> _ID_BITS
    mask = len(encoder.table) - 1
    for probe in range(MAX_PROBES):
        place = (hashed >> _ID_BITS) + probe & mask
        entry = encoder.table[place]
        if entry == 0 or entry >> _ID_BITS == hashed:
            return place, hashed
    return _widened(ABSENT), hashed


@_inner
def find(encoder: Encoder, text: Text, start: int, end: int) -> int:
    """The token that is spelled with these bytes, or ABSENT."""
    place = _place_of(encoder, text, start, end)[0]
    return ABSENT if place == ABSENT else (encoder.table[place] & _ID_MASK) - 1


@_inner
def _marker_at(encoder: Encoder, text: Text, start: int, size: int) -> tuple[int, bool]:
    """The longest marker that starts here, or ABSENT, and whether more text could change that."""
    rules = encoder.rules
    marker = ABSENT
    node = 0
    for at in range(start, size):
        node = rules.children[node, text[at]]
        if not node:
            return marker, False
        if rules.marker_ids[node] != ABSENT:
            marker = rules.marker_ids[node]
    return marker, True


@_inner
def _splits(encoder: Encoder, text: Text, start: int, at: int, size: int) -> bool:
    """Whether a piece that began at `start` ends before `at`, though a token could span that."""
    rules = encoder.rules
    before = _KINDS[text[at - 1]]
    kind = _KINDS[text[at]]
    if kind == LETTER:
        # A word takes the mark before it, as in ".get", unless that belongs to a longer run.
        if before != PUNCTUATION or at - start < 2:
            return False
        return bool(PUNCTUATION <= _KINDS[text[at - 2]] <= SPACE)
    if kind == DIGIT:
        # From GPT-4 on, many tokenizers cut a number into threes, from the left.
        return bool(before == DIGIT and rules.longest_number == 3 and at - start >= 3)
    if kind < SPACE or before < SPACE:
        return False

    # From GPT-4 on, newlines end a piece, which may have begun with punctuation.
    ends_at_newlines = rules.joins[ord("."), ord("\n")]
    if ends_at_newlines and (kind == NEWLINE or before == NEWLINE):
        return bool(kind == SPACE)
    # A run of white space leaves its last byte to the next word. Where the text stops after a
    # newline, a word is the likeliest thing to follow.
    if at + 1 == size:
        return bool(kind == NEWLINE)
    following = _KINDS[text[at + 1]]
    if following == DIGIT and rules.longest_number == 1 and not ends_at_newlines:
        return False  # SentencePiece and SmolLM take the digits out first.
    return bool(following < SPACE)


@_inner
def always_splits(encoder: Encoder, left: int, right: int) -> bool:
    """Whether the texts before and after these two bytes can be encoded apart."""
    rules = encoder.rules
    are_known = rules.has_byte[left] and rules.has_byte[right]
    return bool(are_known and not rules.joins[left, right] and _KINDS[left] < SPACE)


@_inner
def _piece_end(encoder: Encoder, text: Text, start: int, size: int) -> tuple[int, bool]:
    """Where the piece ends, and whether a marker may yet turn out to start in it."""
    rules = encoder.rules
    limit = min(size, start + MAX_PIECE_LEN)
    is_open = False
    for at in range(start + 1, limit):
        if not rules.joins[text[at - 1], text[at]] or _splits(encoder, text, start, at, size):
            return at, is_open
        if rules.children[0, text[at]]:
            marker, may_change = _marker_at(encoder, text, at, size)
            if marker != ABSENT:
                return at, is_open
            is_open |= may_change
    return limit, is_open


@_inner
def _first_part_len(encoder: Encoder, text: Text, at: int, end: int) -> int:
    """SentencePiece starts from whole characters, and falls back on bytes for unknown ones."""
    if encoder.rules.is_byte_level or text[at] < 0xC0:
        return 1
    length = 2 + (text[at] >= 0xE0) + (text[at] >= 0xF0)
    is_known = at + length <= end and find(encoder, text, at, at + length) != ABSENT
    return length if is_known else 1


@_inner
def _note_pair(encoder: Encoder, text: Text, part: int, num_parts: int) -> None:
    """Look up what this part and the next would be merged to."""
    rules = encoder.rules
    token = ABSENT
    if part + 1 < num_parts:
        token = find(encoder, text, rules.part_starts[part], rules.part_starts[part + 2])
    rules.merged_ids[part] = _NO_MERGE if token == ABSENT else token


@_inner
def _merge(encoder: Encoder, text: Text, start: int, end: int) -> int:
    """Byte-pair encoding. Leave the tokens' starts in `part_starts`, and return their number."""
    starts = encoder.rules.part_starts
    merged_ids = encoder.rules.merged_ids
    num_parts = 0
    while start < end:
        starts[num_parts] = start
        start += _first_part_len(encoder, text, start, end)
        num_parts += 1
    starts[num_parts] = end
    for part in range(num_parts):
        _note_pair(encoder, text, part, num_parts)

    while True:
        best = 0
        for part in range(1, num_parts):
            if merged_ids[part] < merged_ids[best]:
                best = part
        if merged_ids[best] == _NO_MERGE:
            return num_parts
        for part in range(best + 1, num_parts):
            starts[part] = starts[part + 1]
            merged_ids[part] = merged_ids[part + 1]
        num_parts -= 1
        _note_pair(encoder, text, best, num_parts)
        if best:
            _note_pair(encoder, text, best - 1, num_parts)


@_inner
def encode(encoder: Encoder, text: Text, size: int, tokens: Tokens) -> tuple[int, int]:
    """Encode the text's first `size` bytes, for which `tokens` must have room one for one.

    Return the number of tokens, and how many of them are *settled*: no further text changes those.
    """
    count = 0
    num_settled = 0
    is_open = False
    start = 0
    while start < size:
        token, may_change = _marker_at(encoder, text, start, size)
        is_open |= may_change
        if token != ABSENT:
            end = start + length_of(encoder, token)
        else:
            end, may_change = _piece_end(encoder, text, start, size)
            is_open |= may_change
            token = find(encoder, text, start, end)

        if token != ABSENT:
            tokens[count] = token
            count += 1
        else:
            starts = encoder.rules.part_starts
            for part in range(_merge(encoder, text, start, end)):
                # Each part is a single byte or was found before, and `spell` has left no others.
                tokens[count] = find(encoder, text, starts[part], starts[part + 1])
                count += 1
        if end + LOOK_AHEAD <= size and not is_open:
            num_settled = count
        start = end
    return count, num_settled


@_inner
def _add_marker(encoder: Encoder, token: int) -> None:
    rules = encoder.rules
    length = length_of(encoder, token)
    if length > min(MAX_MARKER_LEN, MAX_MARKER_NODES - 1 - rules.num_nodes):
        return
    node = 0
    for byte in encoder.joined[encoder.starts[token] : encoder.starts[token + 1]]:
        if not rules.children[node, byte]:
            rules.num_nodes += 1
            rules.children[node, byte] = rules.num_nodes
            rules.marker_ids[rules.num_nodes] = ABSENT
        node = rules.children[node, byte]
    rules.marker_ids[node] = token


@_COMPILER.entry
def _add_tokens(encoder: Encoder, first: int, stop: int, is_marker: Text) -> None:
    """Of two tokens that are spelled alike, the later is kept: "A" comes after "<0x41>"."""
    rules = encoder.rules
    text = encoder.joined
    for token in range(first, stop):
        start = encoder.starts[token]
        end = encoder.starts[token + 1]
        place, hashed = _place_of(encoder, text, start, end)
        if start == end or place == ABSENT:
            continue
        encoder.table[place] = hashed << _ID_BITS | token + 1
        if is_marker[token]:
            _add_marker(encoder, token)
        if end - start == 1:
            rules.has_byte[text[start]] = True
        num_digits = 0
        for at in range(start, end):
            num_digits += _KINDS[text[at]] == DIGIT
            if at > start:
                rules.joins[text[at - 1], text[at]] = True
        if num_digits == end - start:
            rules.longest_number = max(rules.longest_number, num_digits)


def building(token_bytes: TokenBytes) -> Generator[None, None, Encoder]:
    """It yields after each slice of its work. Its time is linear in the vocabulary's size."""
    lengths = np.frombuffer(token_bytes.lengths, np.uint8)
    encoder = Encoder.empty(len(lengths), len(token_bytes.joined))
    lengths.cumsum(dtype=np.int32, out=encoder.starts[1:])
    yield
    if encoder.starts[-1] != len(token_bytes.joined) or len(token_bytes.markers) % TOKEN_BYTES:
        raise ProtocolError("the tokens' bytes must be as long as their lengths say")
    markers = np.frombuffer(token_bytes.markers, "<u4")
    if markers.max(initial=0) >= len(lengths):
        raise ProtocolError("a marker must be one of the tokens")
    is_marker = np.zeros(len(lengths), np.uint8)
    is_marker[markers] = True
    encoder.joined[:] = np.frombuffer(token_bytes.joined, np.uint8)
    encoder.rules["is_byte_level"] = token_bytes.is_byte_level
    for first in range(0, len(lengths), SLICE_TOKENS):
        yield
        _add_tokens(encoder, first, min(first + SLICE_TOKENS, len(lengths)), is_marker)
    return encoder
