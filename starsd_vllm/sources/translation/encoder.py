"""Turns tokens into bytes, and bytes into tokens, knowing nothing but each token's bytes.

The `tokenizers` library cannot do this job. A service encodes a dozen guesses for each request's
step, within a few microseconds and from compiled loops, and one call of the library takes longer
than that. Those texts may also begin or end inside a character. And the library would have to run a
regular expression that an engine has sent.

A tokenizer first finds the *markers* in a text, which are added tokens such as `<think>`. It splits
the rest into *pieces*, such as words, and then merges each piece's bytes in the order of the merged
tokens' ids. We split wherever no token has the two adjacent bytes, which changes no result.
`_splits` adds the few rules by which real tokenizers forbid a merge that their vocabulary would
allow. The vocabulary itself shows which of those rules apply.

The tokens always have exactly the text's bytes, and nearly always are the real tokenizer's. Where
they are not, a draft is rejected, or the draft model reads an unusual split.

To *spell* a token is to append its bytes to a text. A `Text` is a buffer of [capacity] bytes, of
which the first `size` are in use, and `start`, `at` and `end` are offsets in it.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from starsd_vllm.compiling import Compiler, by_reference
from starsd_vllm.drafting.index import HASH_FINALIZER
from starsd_vllm.protocol.codec import ProtocolError
from starsd_vllm.protocol.messages import TokenBytes
from starsd_vllm.protocol.tokens import TOKEN_BYTES
from starsd_vllm.sources.interface import preallocate

Text = NDArray[np.uint8]
Tokens = NDArray[np.uint32]
Record = Any  # one element of an array with named fields

ABSENT = -1  # what a search returns if it finds nothing
# Merging takes time with the square of a piece's length, so a longer piece is cut.
MAX_PIECE_LEN = 128
# Whether a piece ends at some offset depends on this many bytes from there on.
PEEK_LEN = 2
# A marker that is too long, or that does not fit in a trie of this size, is read as ordinary text.
MAX_MARKER_NODES = 2048
MAX_MARKER_LEN = 64
# A token that would lie further than this from its first bucket is left out of the hash table, and
# is never produced. So no vocabulary can make a look-up slow. The table is at most a third full, so
# chance alone never leaves a token out.
MAX_PROBES = 64
# Building handles this many tokens at a time, which takes under a millisecond.
SLICE_TOKENS = 8192

# An entry of the hash table has this many low bits for a token's id, and a hash in the others.
_ID_BITS = 20
_ID_MASK = (1 << _ID_BITS) - 1
_NO_MERGE = 1 << _ID_BITS  # larger than any id, so every real merge comes before it
# In UTF-8, the least first bytes of characters that have two, three and four bytes.
_LEADS_TWO = 0xC0
_LEADS_THREE = 0xE0
_LEADS_FOUR = 0xF0
# numba wants one width of integer in all the tuples that a function returns.
_int64: Any = np.int64

# The kinds of bytes. White space comes last, so `kind < SPACE` means anything but white space.
LETTER, DIGIT, PUNCTUATION, SPACE, NEWLINE = range(5)


def _kind_of(byte: int) -> int:
    """A byte's kind. All bytes beyond ASCII count as letters."""
    if byte in b"\r\n":
        return NEWLINE
    if byte in b" \t":
        return SPACE
    if bytes([byte]).isdigit():
        return DIGIT
    return LETTER if byte > 127 or bytes([byte]).isalpha() else PUNCTUATION


_KINDS = np.array([_kind_of(byte) for byte in range(256)], np.uint8)

# What a vocabulary shows of how its tokenizer splits text.
RULES = np.dtype(
    [
        ("is_byte_level", "?"),  # whether merging starts from bytes, and not from whole characters
        ("longest_number", "i4"),  # the most digits in a token that has nothing else
        ("has_byte", "u1", (256,)),  # whether this byte alone is a token
        ("joins", "u1", (256, 256)),  # whether some token has these two bytes side by side
        # The next three are a trie of the markers' bytes. Node 0 is its root.
        ("num_nodes", "i4"),  # without the root
        ("children", "i2", (MAX_MARKER_NODES, 256)),  # [node, byte]: the next node, or 0 for none
        ("marker_ids", "i4", (MAX_MARKER_NODES,)),  # the marker that ends at this node, or ABSENT
        # The last two are scratch space for `_merge`, which cuts one piece into *parts*.
        ("part_starts", "i4", (MAX_PIECE_LEN + 1,)),  # each part's offset, and then the piece's end
        ("merged_ids", "i4", (MAX_PIECE_LEN + 1,)),  # the token of each part joined with the next
    ],
    align=True,
)


class Encoder(NamedTuple):
    """One vocabulary, in the form that the compiled functions take. `build` makes one."""

    starts: NDArray[np.int32]  # [tokens + 1]: token i is joined[starts[i] : starts[i + 1]]
    joined: Text  # all tokens' bytes
    # [a power of two]: a hash table with linear probing, from bytes to their token. An entry is
    # `hash << _ID_BITS | (id + 1)`, and an empty bucket has 0.
    table: NDArray[np.int64]
    rules: Record  # one RULES

    @classmethod
    def empty(cls, num_tokens: int, num_bytes: int) -> Encoder:
        """An encoder of zeros, with the capacity for so many tokens of so many bytes in all."""
        table_size = 1 << (3 * num_tokens).bit_length()
        return cls(
            starts=np.zeros(num_tokens + 1, np.int32),
            joined=np.zeros(num_bytes, np.uint8),
            table=np.zeros(table_size, np.int64),
            rules=preallocate((1,), RULES)[0],
        )


# The numba type that each annotation stands for, and the files that the compiled code depends on.
TYPES = {
    "Encoder": by_reference(Encoder.empty(1, 1)),
    "Text": numba.uint8[::1],
    "Tokens": numba.uint32[::1],
}
SOURCES = ["sources/translation/*.py", "drafting/index.py"]
_COMPILER = Compiler(TYPES, SOURCES, boundscheck=True)
_inner = _COMPILER.inner
_entry = _COMPILER.entry


# From tokens to bytes


@_inner
def length_of(encoder: Encoder, token: int) -> int:
    """The token's number of bytes. An id beyond the vocabulary, as an image may have, has none."""
    if token + 1 >= len(encoder.starts):
        return 0
    return encoder.starts[token + 1] - encoder.starts[token]


@_inner
def spell_end(
    source: Encoder, token: int, count: int, destination: Encoder, text: Text, size: int
) -> int:
    """Like `spell`, but append only the token's last `count` bytes."""
    if count:
        end = source.starts[token + 1]
        for at in range(end - count, end):
            text[size] = source.joined[at]
            size += destination.rules.has_byte[source.joined[at]]
    return size


@_inner
def spell(source: Encoder, token: int, destination: Encoder, text: Text, size: int) -> int:
    """Append the bytes of a token of `source` to a text, and return the text's new size.

    `destination` is the encoder that will read the text. Bytes that it cannot encode are left out.
    """
    return spell_end(source, token, length_of(source, token), destination, text, size)


# Looking up bytes


@_inner
def _probe(encoder: Encoder, text: Text, start: int, end: int) -> tuple[int, int]:
    """The bucket that has these bytes or would take them, or ABSENT, and then their hash.

    Only hashes are compared. They have 44 bits, and the top 24 choose the first bucket.
    """
    hashed = 0
    for at in range(start, end):
        hashed = (hashed + text[at] + 1) * HASH_FINALIZER
    hashed = ((hashed ^ (hashed >> 32)) * HASH_FINALIZER) >> _ID_BITS
    mask = len(encoder.table) - 1
    for probe in range(MAX_PROBES):
        bucket = ((hashed >> _ID_BITS) + probe) & mask
        entry = encoder.table[bucket]
        if entry == 0 or entry >> _ID_BITS == hashed:
            return bucket, hashed
    return _int64(ABSENT), hashed


@_inner
def find(encoder: Encoder, text: Text, start: int, end: int) -> int:
    """The token that has exactly these bytes, or ABSENT."""
    bucket = _probe(encoder, text, start, end)[0]
    if bucket == ABSENT:
        return ABSENT
    return (encoder.table[bucket] & _ID_MASK) - 1  # An empty bucket gives -1, which is ABSENT.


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


# Splitting a text into pieces


@_inner
def _splits(encoder: Encoder, text: Text, start: int, at: int, size: int) -> bool:
    """Whether a piece that began at `start` ends before `at`, though a token could span that."""
    rules = encoder.rules
    before = _KINDS[text[at - 1]]
    kind = _KINDS[text[at]]
    if kind == LETTER:
        # A word takes the punctuation mark before it, as in ".get", unless that mark follows a
        # space or another mark.
        if before != PUNCTUATION or at - start < 2:
            return False
        return bool(PUNCTUATION <= _KINDS[text[at - 2]] <= SPACE)
    if kind == DIGIT:
        # From GPT-4 on, many tokenizers cut a number into threes, from the left.
        return bool(before == DIGIT and rules.longest_number == 3 and at - start >= 3)
    if kind < SPACE or before < SPACE:
        return False

    # Both bytes are white space. From GPT-4 on, newlines end a piece, which may have begun with
    # punctuation. A token that has ".\n" shows that a tokenizer is of that sort.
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
    """Whether the text up to the byte `left` and the text from `right` on can be encoded apart.

    `left` must not be white space, since what follows a run of white space decides how it splits.
    """
    rules = encoder.rules
    are_known = rules.has_byte[left] and rules.has_byte[right]
    return bool(are_known and not rules.joins[left, right] and _KINDS[left] < SPACE)


@_inner
def _piece_end(encoder: Encoder, text: Text, start: int, size: int) -> tuple[int, bool]:
    """Where the piece from `start` ends, and whether more text could make a marker start in it."""
    rules = encoder.rules
    limit = min(size, start + MAX_PIECE_LEN)
    marker_pending = False
    for at in range(start + 1, limit):
        if not rules.joins[text[at - 1], text[at]] or _splits(encoder, text, start, at, size):
            return at, marker_pending
        if rules.children[0, text[at]]:  # Some marker begins with this byte.
            marker, may_change = _marker_at(encoder, text, at, size)
            if marker != ABSENT:
                return at, marker_pending
            marker_pending |= may_change
    return limit, marker_pending


# Merging a piece's bytes into tokens


@_inner
def _initial_part_len(encoder: Encoder, text: Text, at: int, end: int) -> int:
    """The length of the part that starts here, before any merge.

    A byte-level tokenizer starts from single bytes. SentencePiece starts from whole characters, and
    falls back on bytes for a character that has no token.
    """
    if encoder.rules.is_byte_level or text[at] < _LEADS_TWO:
        return 1
    length = 2 + (text[at] >= _LEADS_THREE) + (text[at] >= _LEADS_FOUR)
    is_known = at + length <= end and find(encoder, text, at, at + length) != ABSENT
    return length if is_known else 1


@_inner
def _look_up_merge(encoder: Encoder, text: Text, part: int, num_parts: int) -> None:
    """Set `merged_ids[part]` to the token of this part joined with the next, or to _NO_MERGE."""
    rules = encoder.rules
    token = ABSENT
    if part + 1 < num_parts:
        token = find(encoder, text, rules.part_starts[part], rules.part_starts[part + 2])
    rules.merged_ids[part] = _NO_MERGE if token == ABSENT else token


@_inner
def _merge(encoder: Encoder, text: Text, start: int, end: int) -> int:
    """Apply byte-pair encoding to one piece, always merging the two parts with the lowest id.

    Leave the offsets of the resulting tokens in `part_starts`, and return the number of tokens.
    """
    starts = encoder.rules.part_starts
    merged_ids = encoder.rules.merged_ids
    num_parts = 0
    at = start
    while at < end:
        starts[num_parts] = at
        at += _initial_part_len(encoder, text, at, end)
        num_parts += 1
    starts[num_parts] = end
    for part in range(num_parts):
        _look_up_merge(encoder, text, part, num_parts)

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
        _look_up_merge(encoder, text, best, num_parts)
        if best:
            _look_up_merge(encoder, text, best - 1, num_parts)


@_inner
def encode(
    encoder: Encoder,
    text: Text,  # [at least size], spelled with this encoder as the destination
    size: int,
    tokens: Tokens,  # out: [at least size], since each byte may become a token
) -> tuple[int, int]:
    """Encode the text's first `size` bytes.

    Return the number of tokens, and how many of them are *settled*: no further text changes those.
    """
    count = 0
    num_settled = 0
    marker_pending = False  # whether more text could complete a marker that has begun
    start = 0
    while start < size:
        token, may_change = _marker_at(encoder, text, start, size)
        marker_pending |= may_change
        if token != ABSENT:
            end = start + length_of(encoder, token)
        else:
            end, may_change = _piece_end(encoder, text, start, size)
            marker_pending |= may_change
            token = find(encoder, text, start, end)

        if token != ABSENT:
            tokens[count] = token
            count += 1
        else:
            starts = encoder.rules.part_starts
            for part in range(_merge(encoder, text, start, end)):
                # Each part has a token: either `_merge` has found it, or it is a single byte, and
                # `spell` lets in only the bytes that are tokens.
                tokens[count] = find(encoder, text, starts[part], starts[part + 1])
                count += 1
        if end + PEEK_LEN <= size and not marker_pending:
            num_settled = count
        start = end
    return count, num_settled


# Building an encoder


@_inner
def _add_marker(encoder: Encoder, token: int) -> None:
    """Add the token to the trie of markers, if it is sure to fit."""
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


@_entry
def _add_tokens(
    encoder: Encoder,
    first: int,
    stop: int,
    is_marker: Text,  # [tokens]: 1 for a marker, and else 0
) -> None:
    """Enter the tokens from `first` up to `stop` in the hash table and in the rules.

    Of two tokens with the same bytes, the later one wins. So "A" replaces SentencePiece's "<0x41>".
    """
    rules = encoder.rules
    text = encoder.joined
    for token in range(first, stop):
        start = encoder.starts[token]
        end = encoder.starts[token + 1]
        bucket, hashed = _probe(encoder, text, start, end)
        if start == end or bucket == ABSENT:
            continue
        encoder.table[bucket] = (hashed << _ID_BITS) | (token + 1)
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


def build(token_bytes: TokenBytes) -> Generator[None, None, Encoder]:
    """Build the encoder for a vocabulary, and yield after each slice of the work.

    The vocabulary may come from a peer, so it is checked. The time is linear in its size.
    """
    lengths = np.frombuffer(token_bytes.lengths, np.uint8)
    num_tokens = len(lengths)
    encoder = Encoder.empty(num_tokens, len(token_bytes.joined))
    lengths.cumsum(dtype=np.int32, out=encoder.starts[1:])
    yield
    if encoder.starts[-1] != len(token_bytes.joined) or len(token_bytes.markers) % TOKEN_BYTES:
        raise ProtocolError("the tokens' bytes must be as long as their lengths say")
    markers = np.frombuffer(token_bytes.markers, "<u4")
    if markers.max(initial=0) >= num_tokens:
        raise ProtocolError("a marker must be one of the tokens")
    is_marker = np.zeros(num_tokens, np.uint8)
    is_marker[markers] = True
    encoder.joined[:] = np.frombuffer(token_bytes.joined, np.uint8)
    encoder.rules["is_byte_level"] = token_bytes.is_byte_level
    for first in range(0, num_tokens, SLICE_TOKENS):
        yield
        _add_tokens(encoder, first, min(first + SLICE_TOKENS, num_tokens), is_marker)
    return encoder
