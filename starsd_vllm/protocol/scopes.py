"""Whose an answer is. Names and salts are kept and compared as digests."""

from __future__ import annotations

import hashlib
from typing import Annotated, NamedTuple

from msgspec import Meta

# The `model` of a service that has none.
MEMORY_ONLY = "memory only"
MAX_NAME_LEN = 128
DIGEST_BYTES = 10
# An answer is kept with this many of its prompt's last tokens, so that its first words are found.
LEAD_IN = 8
# The most tokens that predict the next one.
CONTEXT_LEN = 16

Digest = Annotated[bytes, Meta(max_length=DIGEST_BYTES)]  # or empty, for none


class Owner(NamedTuple):
    """The part of its engine's scope that a request writes. Each field narrows those before it.

    It reads that part and the wider ones, except that a LoRA adapter reads no other's text.
    """

    adapter: Digest = b""
    narrowed: Digest = b""  # the request's own scope
    salt: Digest = b""

    def names_in(self, scope: bytes) -> tuple[bytes, bytes, bytes]:
        """The names by which `forget` reaches its text in that engine's scope."""
        return scope, self.narrowed, self.salt


def digest(name: str, kind: bytes = b"") -> bytes:
    """Digests of different kinds have nothing in common."""
    data = name.encode(errors="surrogatepass")
    return hashlib.blake2b(data, digest_size=DIGEST_BYTES, person=kind).digest()


def salt_digest(cache_salt: str | None) -> bytes:
    """To vLLM, an empty salt is none."""
    return digest(cache_salt, b"cache_salt") if cache_salt else b""


def unnamed(name_digest: bytes) -> str:
    """How a scope is listed until an engine has told the service its name."""
    return f"({name_digest.hex()[:8]})"
