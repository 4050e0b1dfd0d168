"""What an engine says of a request as it admits it, and what that request may share."""

import enum
import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from starsd_vllm.client.ending import Ending
from starsd_vllm.protocol.scopes import MAX_NAME_LEN, Owner, digest, salt_digest

# A higher one is passed on as this.
MAX_TEMPERATURE = 100.0


class Access(enum.IntFlag):
    """Without any of these, a request is drafted from its own history alone."""

    NONE = 0
    SERVICE = 1  # its tokens go to the service, which drafts for it
    READS_ANSWERS = 2  # its scope's answers draft for it
    WRITES = 4  # its answer may be kept, for its owner
    ALL = SERVICE | READS_ANSWERS | WRITES


def opts_out(vllm_xargs: Mapping[str, Any]) -> bool:
    """A value that we do not know means off."""
    return str(vllm_xargs.get("starsd", "on")).lower() not in ("on", "true", "yes", "1")


def owner_and_access(
    scope: str | None, salt: bytes = b"", adapter: bytes = b"", *, stores: bool = True
) -> tuple[Owner, Access]:
    """The owner of a request with this scope of its own, and the most access that it may have."""
    is_named = scope is not None and 0 < len(scope) <= MAX_NAME_LEN
    owner = Owner(adapter, digest(str(scope)) if is_named else b"", salt)
    access = Access.SERVICE | Access.READS_ANSWERS
    if stores and (is_named or scope is None):
        access |= Access.WRITES
    return owner, access


def new_answer_id() -> int:
    return int.from_bytes(os.urandom(8)) >> 1


class Admission(NamedTuple):
    """What is known of a request when it starts. It is made once, and passed on whole."""

    num_cached: int  # the service may reuse a cached prefix this far
    temperature: float
    access: Access
    prompt_len: int  # the rest of the history is the answer
    owner: Owner = Owner()
    ending: Ending = Ending()
    began_at: float = math.inf  # or when its session opens, if that is earlier
    answer: int = 0  # its id in the log, which stays through a preemption. 0 is for a new one.
    # The packed tokens that its client expects, or empty if those were refused. They never leave
    # the engine's process.
    prediction: bytes | None = None
    # Of the noise that it samples with. It is set only where drafts are verified by equality.
    seed: int | None = None

    @property
    def is_kept(self) -> bool:
        """It wants drafts, but stays in the engine. One that wants none has no `prompt_len`."""
        return Access.SERVICE not in self.access and self.prompt_len > 0

    def unwritten(self) -> "Admission":
        """The same, but nothing of its answer is kept."""
        return self._replace(access=self.access & ~Access.WRITES, ending=Ending())


def admitted(
    prompt_len: int,
    num_cached_tokens: int = 0,
    temperature: float = 0.0,
    *,
    remote: bool = True,
    scope: str | None = None,
    cache_salt: str | None = None,
    store: bool = True,
    seed: int | None = None,
) -> Admission:
    """A request with the arguments of `DraftClient.open`."""
    owner, access = owner_and_access(scope, salt_digest(cache_salt), stores=store)
    access = access if remote else Access.NONE
    seed = seed if temperature > 0 else None
    return Admission(num_cached_tokens, temperature, access, prompt_len, owner, seed=seed)
