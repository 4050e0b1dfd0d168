"""The bytes that each token stands for, which is all that a service needs to translate it.

An ordinary token stands for its text in UTF-8, or for a part of a character. So does an added token
that users see, such as `<think>`. We call those *markers*, since a tokenizer finds them in a text
before it splits the rest into words.

A special token that starts or ends a turn of a chat stands for a byte that UTF-8 never uses. That
byte is the same in every vocabulary, so Llama's `<|eot_id|>` becomes Qwen's `<|im_end|>`. Any other
special token, such as an image's placeholder, stands for nothing and is left out.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Mapping

import msgspec

from starsd_vllm.protocol.messages import (
    MAX_TOKEN_LEN,
    MAX_TRANSLATED_BYTES,
    MAX_TRANSLATED_TOKENS,
    TokenBytes,
)
from starsd_vllm.protocol.tokens import pack

TURN_START = b"\xfe"
TURN_END = b"\xff"
_STARTS_OF_TURNS = (
    "<|im_start|>",  # Qwen and SmolLM
    "<|start_header_id|>",  # Llama 3
    "<|header_start|>",  # Llama 4
    "<start_of_turn>",  # Gemma
    "<|start|>",  # gpt-oss
    "[INST]",  # Mistral
)
_ENDS_OF_TURNS = (
    "<|im_end|>",  # Qwen and SmolLM
    "<|eot_id|>",  # Llama 3
    "<|eom_id|>",
    "<|eot|>",  # Llama 4
    "<|eom|>",
    "<end_of_turn>",  # Gemma
    "<|end|>",  # gpt-oss
    "<|return|>",
    "<|call|>",
    "[/INST]",  # Mistral
    "</s>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",  # DeepSeek
)
_ROLES = dict.fromkeys(_STARTS_OF_TURNS, TURN_START) | dict.fromkeys(_ENDS_OF_TURNS, TURN_END)

# A byte-level BPE writes each byte as a character, as GPT-2 does. A printable byte stands for
# itself, and the others get the characters from U+0100 on. BYTE_LEVEL is a table for `translate`.
_UNPRINTABLE_BYTES = [*range(33), *range(127, 161), 173]
BYTE_LEVEL = {byte: 256 + rank for rank, byte in enumerate(_UNPRINTABLE_BYTES)}
_FROM_BYTE_LEVEL = {character: byte for byte, character in BYTE_LEVEL.items()}
_IS_BYTE_LEVEL = re.compile("[!-~\xa1-\xac\xae-\u0143]+")
# SentencePiece writes a space like this.
_SPACE = "\u2581"
# It also has a piece for each byte, with which it spells a character that it does not know.
_FALLBACK = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
# A vocabulary counts as having a token for each byte if it has this many. It may lack the bytes
# that its training text never had.
_MIN_BYTES = 200


class UntranslatableError(Exception):
    """A tokenizer cannot be translated. The text completes "It cannot be translated, since"."""


def token_bytes_of(
    names: Mapping[int, str], hidden: Collection[int], markers: Collection[int]
) -> TokenBytes:
    """Work out each token's bytes, or raise UntranslatableError.

    `names` has each id's token as its tokenizer writes it. `hidden` has the ids of the added tokens
    that decoding skips, and `markers` has those of the added tokens that users see.
    """
    size = max(names) + 1
    if size > MAX_TRANSLATED_TOKENS:
        raise UntranslatableError(f"it has more than {MAX_TRANSLATED_TOKENS:,} tokens")
    added = {*hidden, *markers}
    is_byte_level = sum(name in _FALLBACK for name in names.values()) < _MIN_BYTES
    if is_byte_level:
        _check_byte_level([name for id_, name in names.items() if id_ not in added])

    spelled = [b""] * size
    for id_, name in names.items():
        if id_ in added and name in _ROLES:
            spelled[id_] = _ROLES[name]
        elif id_ not in hidden:
            data = _bytes_of(name, is_byte_level=is_byte_level, is_added=id_ in added)
            # The two highest bytes are reserved for the starts and ends of turns.
            if len(data) <= MAX_TOKEN_LEN and max(data, default=0) < TURN_START[0]:
                spelled[id_] = data

    joined = b"".join(spelled)
    if len(joined) > MAX_TRANSLATED_BYTES:
        raise UntranslatableError(f"its tokens have more than {MAX_TRANSLATED_BYTES:,} bytes")
    return TokenBytes(
        lengths=bytes(map(len, spelled)),
        joined=joined,
        markers=pack(sorted(id_ for id_ in markers if len(spelled[id_]) > 1)),
        is_byte_level=is_byte_level,
    )


def digest_of(token_bytes: TokenBytes) -> bytes:
    """The digest that stands for these bytes in a hello."""
    return hashlib.sha256(msgspec.msgpack.encode(token_bytes)).digest()[:16]


def _bytes_of(name: str, *, is_byte_level: bool, is_added: bool) -> bytes:
    """The bytes that a token stands for, from the way that its tokenizer writes it."""
    if not is_byte_level:
        return _FALLBACK.get(name) or _utf8(name.replace(_SPACE, " "))
    if is_added or not _IS_BYTE_LEVEL.fullmatch(name):
        return _utf8(name)
    return name.translate(_FROM_BYTE_LEVEL).encode("latin-1")


def _check_byte_level(ordinary: list[str]) -> None:
    """Raise UntranslatableError unless these ordinary tokens are those of a byte-level BPE.

    A multilingual WordPiece has most of GPT-2's characters too, but as letters among many others.
    So nearly all tokens must also consist of those characters alone.
    """
    fitting = list(filter(_IS_BYTE_LEVEL.fullmatch, ordinary))
    num_bytes = sum(len(name) == 1 for name in fitting)
    if num_bytes < _MIN_BYTES or len(fitting) < 0.99 * len(ordinary):
        raise UntranslatableError(
            "it is neither a byte-level BPE nor SentencePiece with byte fallback"
        )


def _utf8(name: str) -> bytes:
    return name.encode(errors="replace")
