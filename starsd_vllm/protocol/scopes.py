"""Says whose an answer is, and so which requests may draft from it.

Engines that name the same scope share their answers. Within that scope, each answer has an `Owner`.
The names of scopes, and cache salts, are stored and compared as digests.
"""

from __future__ import annotations

import hashlib
from typing import Annotated, NamedTuple

from msgspec import Meta

# The name that a service without a draft model reports as its model.
MEMORY_ONLY = "memory only"
# The most characters in a scope's name.
MAX_NAME_LEN = 128
DIGEST_BYTES = 10
# An answer is stored with this many of its prompt's last tokens, so that its start can be matched.
LEAD_IN = 8
# The longest n-gram that is matched in shared answers, and so the most context that a chunk needs.
CONTEXT_LEN = 16

# The digest of a name. It is empty if there is no name.
Digest = Annotated[bytes, Meta(max_length=DIGEST_BYTES)]


class Owner(NamedTuple):
    """The part of its engine's scope that a request writes. Each field narrows those before it.

    The request reads that part and the wider ones, except that a request for one LoRA adapter reads
    no text of another, or of the base model.
    """

    adapter: Digest = b""  # the request's LoRA adapter
    narrowed: Digest = b""  # the request's own scope
    salt: Digest = b""  # the request's `cache_salt`

    def names_in(self, scope: bytes) -> tuple[bytes, bytes, bytes]:
        """The names by which `forget` reaches this owner's text in that engine's scope."""
        return scope, self.narrowed, self.salt


def digest(name: str, kind: bytes = b"") -> bytes:
    """A name's digest. The same name gives unrelated digests under different kinds."""
    data = name.encode(errors="surrogatepass")
    return hashlib.blake2b(data, digest_size=DIGEST_BYTES, person=kind).digest()


def salt_digest(cache_salt: str | None) -> bytes:
    """A cache salt's digest. As in vLLM, an empty salt is the same as none."""
    return digest(cache_salt, b"cache_salt") if cache_salt else b""


def unnamed(name_digest: bytes) -> str:
    """How a scope is listed until an engine has told the service its name."""
    return f"({name_digest.hex()[:8]})"
